//! The bytes of a stream of Server-Sent Events.
//!
//! Clients differ in what they keep when a connection breaks, so the format assumes the least:
//!
//! - Firefox and WebKit forget an id that comes without data. So a fresh id comes in a `heartbeat` event.
//! - Some libraries take an id as soon as its line ends. So the id is the last line of its event.
//! - WebKit and `eventsource` 2 keep half an event, and go on with it in the next stream. So a stream
//!   opens with a comment, which ends any half line, and then a heartbeat, which takes any data with it.
//! - Some HTTP libraries hold back a body that is not chunked. So each event is a chunk, which subscribers share.

use super::{chunked, stamper};
use crate::server::json;
use crate::{Event, Gap, Timestamp, Token};

const RETRY: &[u8] = b"retry: 1000\n";
const HEARTBEAT: &[u8] = b"event: heartbeat\ndata: {}\n";
/// About what an event adds to its payload, as plain text and as an object.
const PLAIN_BYTES: usize = 32;
const OBJECT_BYTES: usize = 88;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::server) struct EventFormat {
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
    /// The same, with ids left to a `Stamper`.
    Stamped,
}

impl EventFormat {
    pub(in crate::server) fn encode(self, event: Event<'_>, to: &mut Vec<u8>) {
        let is_plain = self.shape == Shape::Plain;
        let (origin, cursor) = match event {
            Event::Message(origin, message) => (origin, message.timestamp),
            Event::Gap(origin, gap) => (origin, gap.timestamp),
        };
        let id = [(origin.token, cursor)];
        let id = if origin.pattern.is_none() { &id[..] } else { &[] };
        match event {
            Event::Message(_, message) if is_plain && swells(message.data) => {
                self.encode(Event::Gap(origin, Gap { timestamp: cursor, missed: Some(1) }), to)
            }
            Event::Message(_, message) if is_plain => self.event(to, message.data.len() + PLAIN_BYTES, id, |to| {
                lines(to, &String::from_utf8_lossy(message.data))
            }),
            Event::Message(_, message) => {
                self.event(to, origin.channel.len() + message.data.len() + OBJECT_BYTES, id, |to| {
                    to.extend_from_slice(b"data: {");
                    json::origin(to, origin);
                    json::message(to, message);
                    to.extend_from_slice(b"}\n");
                })
            }
            Event::Gap(_, gap) => self.event(to, OBJECT_BYTES, id, |to| {
                to.extend_from_slice(b"event: gap\ndata: {");
                json::origin(to, origin);
                json::gap(to, gap);
                to.extend_from_slice(b"}\n");
            }),
        }
    }

    /// The start of a stream. Its id gives the client something to come back with before any message.
    pub(super) fn open(self, to: &mut Vec<u8>, cursors: &[(Token, Timestamp)]) {
        self.event(to, OBJECT_BYTES, cursors, |to| to.extend_from_slice(&[b":\n", RETRY, HEARTBEAT].concat()));
    }

    /// All of a stream that cannot start yet. It has no empty line, which would deliver half an event.
    pub(super) fn put_off(self, to: &mut Vec<u8>, reason: &str) {
        self.chunk(to, reason.len(), |to| to.extend_from_slice(&[b": ", reason.as_bytes(), b"\n", RETRY].concat()));
        self.end(to);
    }

    pub(super) fn heartbeat(self, to: &mut Vec<u8>, cursors: &[(Token, Timestamp)]) {
        self.event(to, OBJECT_BYTES, cursors, |to| to.extend_from_slice(HEARTBEAT));
    }

    pub(super) fn end(self, to: &mut Vec<u8>) {
        if self.is_chunked {
            to.extend_from_slice(chunked::LAST);
        }
    }

    /// The lines that `fields` writes, and then the id after these channels, if any, have come to these cursors.
    #[inline]
    fn event(self, to: &mut Vec<u8>, size: usize, cursors: &[(Token, Timestamp)], fields: impl FnOnce(&mut Vec<u8>)) {
        if self.shape == Shape::Stamped && !cursors.is_empty() {
            self.chunk(to, size, fields);
            cursors.iter().for_each(|&(token, cursor)| stamper::mark_cursor(to, token, cursor));
            return to.push(stamper::END);
        }
        self.chunk(to, size, |to| {
            fields(to);
            if let Some(&(_, cursor)) = cursors.first() {
                to.extend_from_slice(b"id: ");
                json::digits(to, cursor);
                to.push(b'\n');
            }
            to.push(b'\n');
        });
    }

    #[inline]
    pub(super) fn chunk(self, to: &mut Vec<u8>, size: usize, data: impl FnOnce(&mut Vec<u8>)) {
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
