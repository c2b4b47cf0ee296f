//! `/events`: Server-Sent Events.

use super::Session;
use super::event_format::{EventFormat, Shape};
use super::request::{Head, parameters};
use super::response::Responder;
use super::stamper::{self, Stamper};
use crate::server::backlog::{Backlog, replay_token};
use crate::server::client::Client;
use crate::server::failure::{Outcome, Status};
use crate::server::poll::parse_cursor;
use crate::server::protocol::{Cue, Encoding};
use crate::{Event, Gap, NOW, Namespace, Origin, Timestamp, Token, Topic};

/// Each has a cursor in the id of every event.
const MAX_CHANNELS: usize = 64;
/// The second tells nginx not to buffer.
const HEADERS: &str = "Content-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n";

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
    let mut last_id = head.last_event_id.as_bytes().to_vec();
    for (name, value) in parameters(head.query) {
        match name {
            "channel" if !channels.contains(&value) => channels.push(value),
            "pattern" if !patterns.contains(&value) => patterns.push(value),
            "since" => since = value,
            // Polyfills send the id so, to spare a preflight.
            _ if name.eq_ignore_ascii_case("lastEventId") && head.last_event_id.is_empty() => last_id = value,
            "format" if value.eq_ignore_ascii_case(b"json") => as_json = true,
            "format" => return Err(Status::Invalid.because("the only format is json")),
            _ => {}
        }
        if channels.len().max(patterns.len()) > MAX_CHANNELS {
            let limit = format_args!("a stream may have {MAX_CHANNELS} channels and as many patterns; /ws takes more");
            return Err(Status::Invalid.because(limit));
        }
    }
    let since = if last_id.is_empty() { since } else { last_id };
    let cursors = since.split(|&byte| byte == stamper::SEPARATOR).map(parse_cursor).collect::<Outcome<Vec<_>>>()?;
    let shape = match (channels.len(), patterns.len()) {
        (0, 0) => return Err(Status::Invalid.because("name a channel or a pattern, as in /events?channel=news")),
        (count, _) if cursors.len() != count && cursors.len() != 1 => {
            return Err(Status::Invalid.because("the cursor is from a stream with other channels"));
        }
        (1, 0) if !as_json => Shape::Plain,
        (0 | 1, _) => Shape::Json,
        _ => Shape::Stamped,
    };
    Ok(Query { channels, patterns, cursors, format: EventFormat { shape, is_chunked: head.is_1_1 } })
}

/// Writes the head. Returns the responder of a connection that ends with this response.
fn begin(client: &mut Client<'_>, responder: &Responder, format: EventFormat) -> Responder {
    let responder = Responder { keep_alive: false, ..responder.clone() };
    responder.begin(client.out, Status::Ok, HEADERS);
    client.out.extend_from_slice(if format.is_chunked { b"Transfer-Encoding: chunked\r\n\r\n" } else { b"\r\n" });
    responder
}

pub(super) fn open(client: &mut Client<'_>, head: &Head<'_>, responder: &Responder) -> Outcome<Session> {
    let Query { channels, patterns, cursors, format } = parse_query(head)?;
    if cursors.iter().any(|&since| client.must_await(since)) {
        return Ok(Session::Postponed);
    }
    if let Err(failure) = cursors.iter().try_for_each(|&since| client.check_cursor(since)) {
        // An EventSource gives up for good on an error status, but comes back after a stream that ends.
        let responder = begin(client, responder, format);
        if !responder.head_only {
            format.put_off(client.out, &failure.text);
        }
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
    let responder = begin(client, responder, format);
    if responder.head_only {
        return Ok(super::answered(client, &responder));
    }
    client.identity().last_command = "sse";
    if format.shape == Shape::Stamped {
        *client.stamper() = Some(Box::new(Stamper::new(channels.len(), format)));
    }
    if channels.is_empty() {
        starts.push((Token(0), client.engine().latest()));
    }
    format.open(client.out, &starts);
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
            Cue::Drained if self.advance(client).is_err() => self.end(client),
            Cue::Ending(_) => self.end(client),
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
        let live = if self.replay.is_none() { &self.channels[..] } else { &[] };
        let fresh = |(place, channel): (usize, &Vec<u8>)| Some((replay_token(place), client.cursor(channel)?));
        let cursors: Vec<_> = live.iter().enumerate().filter_map(fresh).collect();
        self.format.heartbeat(client.out, &cursors);
    }

    fn end(&self, client: &mut Client<'_>) {
        self.format.end(client.out);
        client.closing = true;
    }
}
