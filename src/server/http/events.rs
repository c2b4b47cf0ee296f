//! `/events`: Server-Sent Events.

use super::Session;
use super::request::{Head, parameters};
use super::response::Responder;
use super::stamper::{self, Stamper};
use crate::server::backlog::{Backlog, replay_token};
use crate::server::client::Client;
use crate::server::failure::{Outcome, Status};
use crate::server::json;
use crate::server::poll::parse_cursor;
use crate::server::protocol::{Cue, Encoding};
use crate::{Event, Gap, NOW, Namespace, Origin, Timestamp, Token, Topic};

/// Each has a cursor in the id of every event.
const MAX_CHANNELS: usize = 64;
/// The second tells nginx not to buffer.
const HEADERS: &str = "Content-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n\r\n";
const RETRY: &[u8] = b"retry: 1000\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::server) enum EventFormat {
    /// An event's data is the payload.
    Plain,
    /// An event's data is an object that names the channel.
    Json,
    /// The same, with ids left to a `Stamper`.
    Stamped,
}

impl EventFormat {
    pub(in crate::server) fn encode(self, event: Event<'_>, to: &mut Vec<u8>) {
        let (origin, cursor) = match event {
            Event::Message(origin, message) => (origin, message.timestamp),
            Event::Gap(origin, gap) => (origin, gap.timestamp),
        };
        if origin.pattern.is_none() {
            self.id(to, [(origin.token, cursor)]);
        }
        let event = match event {
            Event::Message(_, message) if self == Self::Plain && swells(message.data) => {
                Event::Gap(origin, Gap { timestamp: cursor, missed: Some(1) })
            }
            event => event,
        };
        match event {
            Event::Message(_, message) if self == Self::Plain => lines(to, &String::from_utf8_lossy(message.data)),
            Event::Message(_, message) => {
                to.extend_from_slice(b"data: {");
                json::origin(to, origin);
                json::message(to, message);
                to.push(b'}');
            }
            Event::Gap(_, gap) => {
                to.extend_from_slice(b"event: gap\ndata: {");
                json::origin(to, origin);
                json::gap(to, gap);
                to.push(b'}');
            }
        }
        to.extend_from_slice(b"\n\n");
    }

    /// The line with the id, after these channels have come to these cursors.
    #[inline]
    fn id(self, to: &mut Vec<u8>, cursors: impl IntoIterator<Item = (Token, Timestamp)>) {
        for (token, cursor) in cursors {
            if self == Self::Stamped {
                stamper::mark_cursor(to, token, cursor);
            } else {
                to.extend_from_slice(b"id: ");
                json::digits(to, cursor);
                to.push(b'\n');
            }
        }
        if self == Self::Stamped {
            to.push(stamper::ID);
        }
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
}

pub(in crate::server) struct Stream {
    format: EventFormat,
    channels: Vec<Vec<u8>>,
    replay: Option<Box<Replay>>,
}

/// The channels on their way to the live stream, and the patterns that follow once they are there.
struct Replay {
    backlog: Backlog,
    patterns: Vec<Vec<u8>>,
    is_resumed: bool,
}

struct Query {
    channels: Vec<Vec<u8>>,
    patterns: Vec<Vec<u8>>,
    /// One for all channels, or one for each.
    cursors: Vec<Timestamp>,
    format: EventFormat,
}

fn parse_query(head: &Head<'_>) -> Outcome<Query> {
    let (mut channels, mut patterns, mut since, mut as_json) = (Vec::new(), Vec::new(), b"now".to_vec(), false);
    for (name, value) in parameters(head.query) {
        match name {
            "channel" if !channels.contains(&value) => channels.push(value),
            "pattern" if !patterns.contains(&value) => patterns.push(value),
            "since" => since = value,
            "format" if value.eq_ignore_ascii_case(b"json") => as_json = true,
            "format" => return Err(Status::Invalid.because("the only format is json")),
            _ => {}
        }
        if channels.len().max(patterns.len()) > MAX_CHANNELS {
            let limit = format_args!("a stream may have {MAX_CHANNELS} channels and as many patterns; /ws takes more");
            return Err(Status::Invalid.because(limit));
        }
    }
    let since = if head.last_event_id.is_empty() { &since } else { head.last_event_id.as_bytes() };
    let cursors = since.split(|&byte| byte == stamper::SEPARATOR).map(parse_cursor).collect::<Outcome<Vec<_>>>()?;
    let format = match (channels.len(), patterns.len()) {
        (0, 0) => return Err(Status::Invalid.because("name a channel or a pattern, as in /events?channel=news")),
        (count, _) if cursors.len() != count && cursors.len() != 1 => {
            return Err(Status::Invalid.because("the cursor is from a stream with other channels"));
        }
        (1, 0) if !as_json => EventFormat::Plain,
        (0 | 1, _) => EventFormat::Json,
        _ => EventFormat::Stamped,
    };
    Ok(Query { channels, patterns, cursors, format })
}

pub(super) fn open(client: &mut Client<'_>, head: &Head<'_>, responder: &Responder) -> Outcome<Session> {
    let Query { channels, patterns, cursors, format } = parse_query(head)?;
    if cursors.iter().any(|&since| client.must_await(since)) {
        return Ok(Session::Postponed);
    }
    if let Err(failure) = cursors.iter().try_for_each(|&since| client.check_cursor(since)) {
        // An EventSource gives up for good on an error status, but comes back after a stream that ends.
        let responder = Responder { keep_alive: false, ..responder.clone() };
        responder.begin(client.out, Status::Ok, HEADERS);
        client.out.extend_from_slice(&[RETRY, b": ", failure.text.as_bytes(), b"\n\n"].concat());
        return Ok(super::answered(client, &responder));
    }
    let mut backlog = Backlog::new(client);
    let mut starts = Vec::new();
    for (place, (channel, &since)) in channels.iter().zip(cursors.iter().cycle()).enumerate() {
        starts.push((replay_token(place), backlog.add(client, channel, since)?));
    }
    for (earlier, pattern) in patterns.iter().enumerate() {
        client.admit(Topic::Pattern(pattern), channels.len() + earlier)?;
    }
    client.identity().last_command = "sse";
    Responder { keep_alive: false, ..responder.clone() }.begin(client.out, Status::Ok, HEADERS);
    if format == EventFormat::Stamped {
        *client.stamper() = Some(Box::new(Stamper::new(channels.len())));
    }
    // An id at once, so that the client has something to come back with before any message.
    let now = client.engine().latest();
    client.out.extend_from_slice(RETRY);
    format.id(client.out, if channels.is_empty() { vec![(Token(0), now)] } else { starts });
    client.out.push(b'\n');
    client.set_alarm(Some(client.server.options.heartbeat));
    let mut stream =
        Stream { format, channels, replay: Some(Box::new(Replay { backlog, patterns, is_resumed: cursors != [NOW] })) };
    stream.act(client, Cue::Drained);
    Ok(Session::Events(Box::new(stream)))
}

impl Stream {
    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) {
        match cue {
            // It is too late for a status. The client will come back, and be told then.
            Cue::Drained => client.closing |= self.advance(client).is_err(),
            Cue::Alarm => self.beat(client),
            _ => {}
        }
    }

    fn advance(&mut self, client: &mut Client<'_>) -> Outcome {
        let encoding = Encoding::Events(self.format);
        let Some(Replay { backlog, patterns, is_resumed }) = self.replay.as_deref_mut() else { return Ok(()) };
        if backlog.advance(client, encoding)? {
            let tokens = self.channels.iter().filter_map(|channel| client.subscription(channel.into())).collect();
            if let Some(stamper) = client.stamper() {
                stamper.tokens = tokens;
            }
            for pattern in patterns {
                client.subscribe(Topic::Pattern(pattern), encoding)?;
                if *is_resumed {
                    let origin =
                        Origin { namespace: Namespace::Plain, channel: b"", pattern: Some(pattern), token: Token(0) };
                    self.format.encode(
                        Event::Gap(origin, Gap { timestamp: client.engine().latest(), missed: None }),
                        client.out,
                    );
                }
            }
            self.replay = None;
        }
        Ok(())
    }

    fn beat(&self, client: &mut Client<'_>) {
        client.set_alarm(Some(client.server.options.heartbeat));
        if self.replay.is_none() {
            let fresh = |(place, channel): (usize, &Vec<u8>)| Some((replay_token(place), client.cursor(channel)?));
            let cursors: Vec<_> = self.channels.iter().enumerate().filter_map(fresh).collect();
            self.format.id(client.out, cursors);
        }
        client.out.extend_from_slice(b":\n\n");
    }
}
