//! The bytes of a stream of Server-Sent Events.
//!
//! Clients differ in what they keep when a connection breaks, so the format assumes the least:
//!
//! - Firefox and WebKit forget an id that comes without data. So a fresh id comes in a `heartbeat` event.
//! - Some libraries take an id as soon as its line ends. So the id is the last line of its event.
//! - WebKit and `eventsource` 2 keep half an event, and go on with it in the next stream. So a stream
//!   opens with a comment, which ends any half line, and then a heartbeat, which takes any data with it.
//! - Some HTTP libraries hold back a body that is not chunked. So each event is a chunk, which subscribers share.

use super::chunked;
use crate::server::protocol::json;
use crate::server::session::{Encoder, Encoding};
use crate::{Gap, Message, Origin, Timestamp};

const RETRY: &[u8] = b"retry: 1000\n";
const HEARTBEAT: &[u8] = b"event: heartbeat\ndata: {}\n";
/// About what an event adds to its payload, as plain text and as an object.
const PLAIN_BYTES: usize = 32;
const OBJECT_BYTES: usize = 88;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct EventFormat {
    pub(super) shape: Shape,
    /// HTTP/1.0 has no chunks.
    pub(super) is_chunked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// An event's data is the payload.
    Plain,
    /// An event's data is an object that names the channel.
    Json,
    /// The same, for several topics. A gap's id is the cursor before it, as its own holds only for its topic.
    Merged,
}

static FORMATS: [[EventFormat; 3]; 2] = {
    const fn shapes(is_chunked: bool) -> [EventFormat; 3] {
        let plain = EventFormat { shape: Shape::Plain, is_chunked };
        [plain, EventFormat { shape: Shape::Json, ..plain }, EventFormat { shape: Shape::Merged, ..plain }]
    }
    [shapes(false), shapes(true)]
};

impl Encoder for EventFormat {
    #[inline]
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        let Message { timestamp, data, .. } = message;
        match self.shape {
            Shape::Plain if swells(data) => self.gap(origin, Gap { timestamp, missed: Some(1) }, timestamp, to),
            Shape::Plain => self
                .event(to, data.len() + PLAIN_BYTES, Some(timestamp), |to| lines(to, &String::from_utf8_lossy(data))),
            Shape::Json | Shape::Merged => {
                self.event(to, origin.channel.len() + data.len() + OBJECT_BYTES, Some(timestamp), |to| {
                    to.extend_from_slice(b"data: {");
                    json::origin(to, origin);
                    json::message(to, message);
                    to.extend_from_slice(b"}\n");
                })
            }
        }
    }

    fn can_say_gap(&self) -> bool {
        true
    }

    fn gap(&self, origin: Origin<'_>, gap: Gap, before: Timestamp, to: &mut Vec<u8>) {
        self.event(to, OBJECT_BYTES, Some(if self.shape == Shape::Merged { before } else { gap.timestamp }), |to| {
            to.extend_from_slice(b"event: gap\ndata: {");
            json::origin(to, origin);
            json::gap(to, gap);
            to.extend_from_slice(b"}\n");
        })
    }
}

impl EventFormat {
    pub(super) fn encoding(self) -> Encoding {
        Encoding::of(&FORMATS[usize::from(self.is_chunked)][self.shape as usize])
    }

    /// The start of a stream. Its id gives the client something to come back with before any message.
    pub(super) fn open(self, to: &mut Vec<u8>, cursor: Timestamp) {
        self.event(to, OBJECT_BYTES, Some(cursor), |to| to.extend_from_slice(&[b":\n", RETRY, HEARTBEAT].concat()));
    }

    /// All of a stream that cannot start yet. It has no empty line, which would deliver half an event.
    pub(super) fn put_off(self, to: &mut Vec<u8>, reason: &str) {
        self.chunk(to, reason.len(), |to| to.extend_from_slice(&[b": ", reason.as_bytes(), b"\n", RETRY].concat()));
        self.end(to);
    }

    pub(super) fn heartbeat(self, to: &mut Vec<u8>, cursor: Option<Timestamp>) {
        self.event(to, OBJECT_BYTES, cursor, |to| to.extend_from_slice(HEARTBEAT));
    }

    pub(super) fn end(self, to: &mut Vec<u8>) {
        if self.is_chunked {
            to.extend_from_slice(chunked::LAST);
        }
    }

    /// The lines that `fields` writes, and then the id, if there is one.
    #[inline]
    fn event(self, to: &mut Vec<u8>, size: usize, id: Option<Timestamp>, fields: impl FnOnce(&mut Vec<u8>)) {
        self.chunk(to, size, |to| {
            fields(to);
            if let Some(cursor) = id {
                to.extend_from_slice(b"id: ");
                json::digits(to, cursor);
                to.push(b'\n');
            }
            to.push(b'\n');
        });
    }

    #[inline]
    fn chunk(self, to: &mut Vec<u8>, size: usize, data: impl FnOnce(&mut Vec<u8>)) {
        if self.is_chunked { chunked::write(to, size, data) } else { data(to) }
    }
}

/// Whether a payload has so many lines or broken characters that no subscriber could be sent it as plain text.
#[inline]
fn swells(data: &[u8]) -> bool {
    const MOST_ADDED: usize = 16 << 20;
    let added = || 6 * memchr::memchr2_iter(b'\r', b'\n', data).count() + 2 * data.utf8_chunks().count();
    data.len() > MOST_ADDED / 8 && added() > MOST_ADDED
}

/// Every line is a field of its own, so that no payload can start another field or end the event.
fn lines(to: &mut Vec<u8>, text: &str) {
    let mut rest = text.as_bytes();
    to.extend_from_slice(b"data: ");
    while let Some(end) = memchr::memchr2(b'\r', b'\n', rest) {
        to.extend_from_slice(&rest[..end]);
        to.extend_from_slice(b"\ndata: ");
        rest = &rest[end + 1 + usize::from(rest[end..].starts_with(b"\r\n"))..];
    }
    to.extend_from_slice(rest);
    to.push(b'\n');
}
