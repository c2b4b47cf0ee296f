//! `/ws`: requests and events as JSON objects. In a binary frame, a newline and the payload follow the object.

mod frames;
mod objects;
mod requests;

use super::Http;
use super::request::Head;
use crate::server::protocol::json;
use crate::server::session::{Cue, Encoding, Failure, Outcome, Session, Status, parse_cursor};
use crate::{NOW, Timestamp, Topic, mark};
use frames::{Assembler, Frame, Kind, Violation};
use objects::{EVENTS, Published, confirm, object, refuse};
use requests::Requests;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::io::Write;
use tungstenite::protocol::frame::coding::CloseCode;

/// What a client's message may have beside a payload.
const MAX_OVERHEAD: usize = 256 << 10;
const MAX_ID: usize = 256;
/// A peer that has vanished is closed within this many heartbeats.
const MAX_UNANSWERED: u8 = 3;

#[derive(Default)]
pub(in crate::server::protocol) struct Socket {
    assembler: Assembler,
    /// The rest of a long list, or a request that waits for this node to catch up with the backplane.
    postponed: Option<Box<Requests>>,
    /// Heartbeats since the last input, once the client has sent a heartbeat of its own.
    unanswered: Option<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Subscribe,
    Unsubscribe,
    Publish,
    Heartbeat,
}

/// Serde borrows a `Cow` only where it is a field's whole type.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request<'a> {
    #[serde(rename = "type")]
    action: Action,
    #[serde(borrow)]
    id: Id<'a>,
    channel: Option<Text<'a>>,
    pattern: Option<Text<'a>>,
    since: Option<&'a RawValue>,
    data: Option<Text<'a>>,
}

type Id<'a> = Option<&'a RawValue>;

/// What can be saved of a request that makes no sense.
#[derive(Deserialize)]
struct OnlyId<'a> {
    #[serde(borrow)]
    id: Id<'a>,
}

pub(super) fn open(session: &mut Session<'_>, head: &Head<'_>) -> Outcome<Http> {
    if !head.wants_websocket || head.websocket_version != "13" {
        return Err(Status::UpgradeRequired.because(
            "this path is for WebSocket, version 13; a proxy must use HTTP/1.1, and pass on Upgrade and Connection",
        ));
    }
    session.check_any_right()?;
    if head.websocket_key.len() != 24 {
        return Err(Status::Invalid.because("Sec-WebSocket-Key must be 16 bytes in base64"));
    }
    let _ = write!(
        session.out,
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        tungstenite::handshake::derive_accept_key(head.websocket_key.as_bytes())
    );
    session.identity().last_command = "ws";
    session.set_alarm(Some(session.options().heartbeat));
    Ok(Http::WebSocket(Box::default()))
}

impl Socket {
    pub(super) fn held(&self) -> usize {
        self.assembler.fragments.len() + self.postponed.as_ref().map_or(0, |requests| requests.held())
    }

    pub(super) fn act(&mut self, session: &mut Session<'_>, cue: Cue<'_>) {
        match cue {
            Cue::Alarm => {
                self.check_peer(session);
                if !session.is_closing() {
                    beat(session);
                }
            }
            Cue::Ending(None) => close(session, CloseCode::Away, "the server is stopping"),
            Cue::Ending(Some(failure)) => fail(session, failure),
            _ => {}
        }
    }

    /// Returns how much of `input` it used.
    pub(super) fn receive(&mut self, session: &mut Session<'_>, input: &[u8]) -> usize {
        let (limit, mut used) = (session.engine().config().max_message + MAX_OVERHEAD, 0);
        self.unanswered = self.unanswered.map(|_| 0);
        let mut next = self.postponed.take().map(|requests| *requests);
        loop {
            if let Some(requests) = next.take() {
                let (object, payload) = requests.first();
                if session.services().sequencer.is_remote() && session.must_wait_for_cursor(cursor_of(object)) {
                    next = Some(requests);
                    break;
                }
                session.expect_more_subscriptions(requests.is_list);
                self.request(session, object, payload);
                let len = object.len();
                next = requests.after(len);
            } else {
                match self.assembler.take(&input[used..], limit) {
                    Ok(None) => break,
                    Ok(Some(Frame { len, message })) => {
                        (next, used) =
                            (message.and_then(|(kind, bytes)| Self::handle(session, kind, bytes)), used + len)
                    }
                    Err(Violation(code, reason)) => break close(session, code, reason),
                }
                if next.is_some() {
                    continue;
                }
            }
            if session.is_closing() || (next.is_none() && used == input.len()) || session.must_stop() {
                break;
            }
        }
        // The topics of a list are replayed together, so the replay waits for the list's end.
        session.expect_more_subscriptions(next.is_some());
        self.postponed = next.map(Box::new);
        used
    }

    /// Answers a control message, and returns the requests of any other.
    fn handle(session: &mut Session<'_>, kind: Kind, bytes: Vec<u8>) -> Option<Requests> {
        match kind {
            Kind::Text | Kind::Binary => match Requests::new(kind, bytes) {
                Ok(requests) => return requests,
                Err(error) => refuse(session.out, None, &malformed(&error)),
            },
            Kind::Ping => frames::write(session.out, Kind::Pong, 0, |to| to.extend_from_slice(&bytes)),
            Kind::Pong => {}
            Kind::Close => {
                frames::write(session.out, Kind::Close, 0, |to| {
                    to.extend_from_slice(bytes.get(..2).unwrap_or_default())
                });
                session.close();
            }
        }
        None
    }

    fn request(&mut self, session: &mut Session<'_>, object: &[u8], payload: Option<&[u8]>) {
        session.count_requests(1);
        let (id, outcome) = match serde_json::from_slice::<Request<'_>>(object) {
            Ok(Request { id: Some(id), .. }) if id.get().len() > MAX_ID => {
                (None, Err(Status::Invalid.because(format_args!("an id may have {MAX_ID} bytes"))))
            }
            Ok(Request { action: Action::Heartbeat, .. }) => return self.unanswered = Some(0),
            Ok(request) => (request.id, self.run(session, &request, payload)),
            Err(error) => (serde_json::from_slice(object).ok().and_then(|OnlyId { id }| id), Err(malformed(&error))),
        };
        if let Err(failure) = outcome {
            refuse(session.out, id.filter(|id| id.get().len() <= MAX_ID), &failure);
        }
    }

    fn run(&mut self, session: &mut Session<'_>, request: &Request<'_>, payload: Option<&[u8]>) -> Outcome {
        let topic = match (&request.channel, &request.pattern) {
            (Some(channel), None) => Topic::from(channel.0.as_bytes()),
            (None, Some(pattern)) => Topic::Pattern(pattern.0.as_bytes()),
            _ => return Err(Status::Invalid.because("a request needs either a channel or a pattern")),
        };
        match (&request.action, topic) {
            (Action::Subscribe, _) => {
                let (is_new, mut topics) =
                    (!session.is_subscribed_to(topic), [(topic, request.since.map_or(Ok(NOW), since)?)]);
                session.subscribe(&mut topics, Encoding::of(&EVENTS))?;
                confirm(session.out, "subscribed", request.id, topic, is_new.then_some(topics[0].1));
            }
            (Action::Unsubscribe, _) => {
                session.unsubscribe(topic);
                confirm(session.out, "unsubscribed", request.id, topic, None);
            }
            (Action::Publish, Topic::Channel(channel)) => {
                let data = payload.xor(request.data.as_ref().map(|data| data.0.as_bytes()));
                let data =
                    data.ok_or_else(|| Status::Invalid.because("a publish needs either data or a binary payload"))?;
                session.publish(channel, mark::NONE, data, Published(request.id.map(RawValue::to_owned)));
            }
            _ => return Err(Status::Invalid.because("a publish needs a channel")),
        }
        Ok(())
    }

    /// TCP shows whether the next hop is there. Only its own heartbeats show a client that is behind a proxy.
    /// Pings would not do: a slow client finds one only after all that it has yet to read.
    fn check_peer(&mut self, session: &mut Session<'_>) {
        // The silence may have begun just after a heartbeat.
        if session.transport().break_if_vanished(session.options().heartbeat * u32::from(MAX_UNANSWERED - 1)) {
            session.close();
        }
        self.unanswered =
            self.unanswered.map(|count| if session.transport().has_unread_input() { 0 } else { count + 1 });
        if self.unanswered == Some(MAX_UNANSWERED) {
            close(session, CloseCode::Policy, "the client's heartbeats have stopped");
        }
    }
}

fn malformed(error: &serde_json::Error) -> Failure {
    Status::Invalid.because(format_args!("the request is malformed: {:.300}", error.to_string()))
}

fn since(value: &RawValue) -> Outcome<Timestamp> {
    match value.get().as_bytes() {
        cursor @ b"0" | [b'"', cursor @ .., b'"'] => parse_cursor(cursor),
        _ => Err(Status::Invalid.because("a cursor must be a string, because a JavaScript number would round it")),
    }
}

/// The cursor in a request, or 0.
fn cursor_of(object: &[u8]) -> Timestamp {
    let request = serde_json::from_slice::<Request<'_>>(object).ok();
    request.and_then(|request| since(request.since?).ok()).unwrap_or(0)
}

fn close(session: &mut Session<'_>, code: CloseCode, reason: &str) {
    frames::write_close(session.out, code, reason);
    session.close();
}

fn fail(session: &mut Session<'_>, failure: &Failure) {
    let code = match failure.status {
        Status::Unavailable => CloseCode::Again,
        Status::TooLarge => CloseCode::Size,
        _ => CloseCode::Policy,
    };
    close(session, code, &failure.text);
}

fn beat(session: &mut Session<'_>) {
    let interval = session.options().heartbeat;
    session.set_alarm(Some(interval));
    if session.has_unsent_replies() {
        return;
    }
    let cursor = session.catch_up();
    let channels = session.topics().filter(|topic| matches!(topic, Topic::Channel(_)));
    let fresh = |topic: Topic<'_>| Some((String::from_utf8_lossy(topic.bytes()).into(), cursor?.to_string().into()));
    let cursors = serde_json::Value::from(serde_json::Map::from_iter(channels.map_while(fresh)));
    object(session.out, "heartbeat", None, |to| {
        let _ = write!(to, r#""interval":{},"cursors":{cursors}"#, interval.as_secs_f64());
        if let Some(cursor) = cursor {
            to.push(b',');
            json::cursor(to, cursor);
        }
    });
}
