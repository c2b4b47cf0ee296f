//! `/events`: Server-Sent Events.

use super::Http;
use super::event_format::{EventFormat, Shape};
use super::request::{Head, parameters};
use super::response::Responder;
use crate::server::session::{Cue, Outcome, Session, Status, parse_cursor};
use crate::{Timestamp, Topic};

const MAX_CHANNELS: usize = 64;
/// The second tells nginx not to buffer.
const HEADERS: &str = "Content-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n";

pub(in crate::server::protocol) struct Stream(EventFormat);

struct Query {
    channels: Vec<Vec<u8>>,
    patterns: Vec<Vec<u8>>,
    /// One for all topics, or one for each channel.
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
    let cursors = since.split(|&byte| byte == b'.').map(parse_cursor).collect::<Outcome<Vec<_>>>()?;
    let shape = match (channels.len(), patterns.len()) {
        (0, 0) => return Err(Status::Invalid.because("name a channel or a pattern, as in /events?channel=news")),
        (count, _) if cursors.len() != count && cursors.len() != 1 => {
            return Err(Status::Invalid.because("the cursor is from a stream with other channels"));
        }
        (1, 0) if !as_json => Shape::Plain,
        (1, 0) => Shape::Json,
        _ => Shape::Merged,
    };
    Ok(Query { channels, patterns, cursors, format: EventFormat { shape, is_chunked: head.is_1_1 } })
}

/// Writes the head. Returns the responder of a connection that ends with this response.
fn begin(session: &mut Session<'_>, responder: &Responder, format: EventFormat) -> Responder {
    let responder = Responder { keep_alive: false, ..responder.clone() };
    responder.begin(session.out, Status::Ok, HEADERS);
    session.out.extend_from_slice(if format.is_chunked { b"Transfer-Encoding: chunked\r\n\r\n" } else { b"\r\n" });
    responder
}

pub(super) fn open(session: &mut Session<'_>, head: &Head<'_>, responder: &Responder) -> Outcome<Http> {
    let Query { channels, patterns, cursors, format } = parse_query(head)?;
    if cursors.iter().any(|&since| session.must_wait_for_cursor(since)) {
        return Ok(Http::Postponed);
    }
    if let Err(failure) = cursors.iter().try_for_each(|&since| session.check_cursor(since)) {
        // An EventSource gives up for good on an error status, but comes back after a stream that ends.
        let responder = begin(session, responder, format);
        if !responder.head_only {
            format.put_off(session.out, &failure.text);
        }
        return Ok(super::answered(session, &responder));
    }
    let earliest = |cursors: &mut dyn Iterator<Item = Timestamp>| cursors.min().unwrap_or_default();
    let for_patterns = earliest(&mut cursors.iter().copied());
    let channels = channels.iter().map(Topic::from).zip(cursors.iter().copied().cycle());
    let mut topics = Vec::from_iter(channels.chain(patterns.iter().map(|glob| (Topic::Pattern(glob), for_patterns))));
    if responder.head_only {
        session.admit(topics.iter().map(|topic| topic.0))?;
        let responder = begin(session, responder, format);
        return Ok(super::answered(session, &responder));
    }
    session.subscribe(&mut topics, format.encoding())?;
    begin(session, responder, format);
    format.open(session.out, earliest(&mut topics.iter().map(|topic| topic.1)));
    session.identity().last_command = "sse";
    session.set_alarm(Some(session.options().heartbeat));
    Ok(Http::Events(Stream(format)))
}

impl Stream {
    pub(super) fn act(&self, session: &mut Session<'_>, cue: Cue<'_>) {
        match cue {
            Cue::Ending(_) => {
                self.0.end(session.out);
                session.close();
            }
            Cue::Alarm => {
                session.set_alarm(Some(session.options().heartbeat));
                if !session.has_unsent_replies() {
                    let cursor = session.catch_up();
                    self.0.heartbeat(session.out, cursor);
                }
            }
            _ => {}
        }
    }
}
