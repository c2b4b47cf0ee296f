//! `/ws`: requests and events as JSON objects. In a binary frame, a newline and the payload follow the object.

pub(in crate::server) mod frames;
mod requests;

use super::Session;
use super::request::Head;
use crate::server::backlog::Backlog;
use crate::server::client::Client;
use crate::server::failure::{Failure, Outcome, Status};
use crate::server::json;
use crate::server::poll::parse_cursor;
use crate::server::protocol::{Ack, Cue, Encoding};
use crate::{Event, NOW, Receipt, Timestamp, Topic};
use frames::{Assembler, Frame, Kind, Violation};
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
pub(in crate::server) struct Socket {
    assembler: Assembler,
    /// The channels that are being replayed.
    backlog: Option<Box<Backlog>>,
    /// The replay goes on with `Cue::Drained`.
    awaits_drain: bool,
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

pub(super) fn open(client: &mut Client<'_>, head: &Head<'_>) -> Outcome<Session> {
    if !head.wants_websocket || head.websocket_version != "13" {
        return Err(Status::UpgradeRequired.because(
            "this path is for WebSocket, version 13; a proxy must use HTTP/1.1, and pass on Upgrade and Connection",
        ));
    }
    client.check_any_right()?;
    if head.websocket_key.len() != 24 {
        return Err(Status::Invalid.because("Sec-WebSocket-Key must be 16 bytes in base64"));
    }
    let _ = write!(
        client.out,
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {}\r\n\r\n",
        tungstenite::handshake::derive_accept_key(head.websocket_key.as_bytes())
    );
    client.identity().last_command = "ws";
    client.set_alarm(Some(client.server.options.heartbeat));
    Ok(Session::WebSocket(Box::default()))
}

impl Socket {
    pub(super) fn held(&self) -> usize {
        self.assembler.fragments.len() + self.postponed.as_ref().map_or(0, |requests| requests.held())
    }

    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) {
        match cue {
            Cue::Drained => {
                self.awaits_drain = false;
                self.advance(client);
            }
            Cue::Alarm => {
                self.check_peer(client);
                if !client.closing {
                    beat(client);
                }
            }
            Cue::Ending(None) => close(client, CloseCode::Away, "the server is stopping"),
            Cue::Ending(Some(failure)) => fail(client, failure),
            _ => {}
        }
    }

    /// Returns how much of `input` it used.
    pub(super) fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) -> usize {
        let (limit, mut used) = (client.engine().config().max_message + MAX_OVERHEAD, 0);
        self.unanswered = self.unanswered.map(|_| 0);
        let mut next = self.postponed.take().map(|requests| *requests);
        loop {
            if let Some(requests) = next.take() {
                let (object, payload) = requests.first();
                if client.server.backplane.is_some() && client.must_await(cursor_of(object)) {
                    next = Some(requests);
                    break;
                }
                self.request(client, object, payload);
                let len = object.len();
                next = requests.after(len);
            } else {
                match self.assembler.take(&input[used..], limit) {
                    Ok(None) => break,
                    Ok(Some(Frame { len, message })) => {
                        (next, used) = (message.and_then(|(kind, bytes)| Self::handle(client, kind, bytes)), used + len)
                    }
                    Err(Violation(code, reason)) => break close(client, code, reason),
                }
                if next.is_some() {
                    continue;
                }
            }
            if client.closing || (next.is_none() && used == input.len()) || client.must_stop() {
                break;
            }
        }
        self.postponed = next.map(Box::new);
        self.advance(client);
        used
    }

    /// Answers a control message, and returns the requests of any other.
    fn handle(client: &mut Client<'_>, kind: Kind, bytes: Vec<u8>) -> Option<Requests> {
        match kind {
            Kind::Text | Kind::Binary => match Requests::new(kind, bytes) {
                Ok(requests) => return requests,
                Err(error) => refuse(client.out, None, &malformed(&error)),
            },
            Kind::Ping => frames::write(client.out, Kind::Pong, 0, |to| to.extend_from_slice(&bytes)),
            Kind::Pong => {}
            Kind::Close => {
                frames::write(client.out, Kind::Close, 0, |to| {
                    to.extend_from_slice(bytes.get(..2).unwrap_or_default())
                });
                client.closing = true;
            }
        }
        None
    }

    fn request(&mut self, client: &mut Client<'_>, object: &[u8], payload: Option<&[u8]>) {
        client.counters().commands.add(1);
        let (id, outcome) = match serde_json::from_slice::<Request<'_>>(object) {
            Ok(Request { id: Some(id), .. }) if id.get().len() > MAX_ID => {
                (None, Err(Status::Invalid.because(format_args!("an id may have {MAX_ID} bytes"))))
            }
            Ok(Request { action: Action::Heartbeat, .. }) => return self.unanswered = Some(0),
            Ok(request) => (request.id, self.run(client, &request, payload)),
            Err(error) => (serde_json::from_slice(object).ok().and_then(|OnlyId { id }| id), Err(malformed(&error))),
        };
        if let Err(failure) = outcome {
            refuse(client.out, id.filter(|id| id.get().len() <= MAX_ID), &failure);
        }
    }

    fn run(&mut self, client: &mut Client<'_>, request: &Request<'_>, payload: Option<&[u8]>) -> Outcome {
        let topic = match (&request.channel, &request.pattern) {
            (Some(channel), None) => Topic::from(channel.0.as_bytes()),
            (None, Some(pattern)) if request.since.is_none() => Topic::Pattern(pattern.0.as_bytes()),
            (None, Some(_)) => return Err(Status::Invalid.because("a pattern cannot start from a cursor")),
            _ => return Err(Status::Invalid.because("a request needs either a channel or a pattern")),
        };
        match (&request.action, topic) {
            (Action::Subscribe, _) => {
                let cursor = self.subscribe(client, topic, request.since.map_or(Ok(NOW), since)?)?;
                confirm(client.out, "subscribed", request.id, topic, cursor);
            }
            (Action::Unsubscribe, _) => {
                if let (Some(backlog), Topic::Channel(name)) = (&mut self.backlog, topic) {
                    backlog.remove(name.bytes);
                }
                client.unsubscribe(topic);
                confirm(client.out, "unsubscribed", request.id, topic, None);
            }
            (Action::Publish, Topic::Channel(channel)) => {
                let data = payload.xor(request.data.as_ref().map(|data| data.0.as_bytes()));
                let data =
                    data.ok_or_else(|| Status::Invalid.because("a publish needs either data or a binary payload"))?;
                client.publish(channel, 0, &[data], Ack::WebSocket(request.id.map(RawValue::to_owned)));
            }
            _ => return Err(Status::Invalid.because("a publish needs a channel")),
        }
        Ok(())
    }

    /// Returns the cursor that it starts from, for a channel that is new to this connection.
    fn subscribe(&mut self, client: &mut Client<'_>, topic: Topic<'_>, since: Timestamp) -> Outcome<Option<Timestamp>> {
        let Topic::Channel(name) = topic else {
            // The channels that are being replayed will need their room.
            if let Some(backlog) = &self.backlog {
                client.admit(topic, backlog.len())?;
            }
            return client.subscribe(topic, Encoding::WebSocket).map(|()| None);
        };
        if client.subscription(topic).is_some() || self.backlog.as_ref().is_some_and(|backlog| backlog.has(name.bytes))
        {
            let refusal = || Status::Invalid.because("it is subscribed already; unsubscribe to start from a cursor");
            (since == NOW).then_some(None).ok_or_else(refusal)
        } else if since == NOW && self.backlog.is_none() {
            Ok(client.subscribe_after(&[(topic, 0)], Encoding::WebSocket)?.pop())
        } else {
            // Through a replay that is under way too, so that a publisher's order holds across them.
            self.backlog.get_or_insert_with(|| Box::new(Backlog::new(client))).add(client, name.bytes, since).map(Some)
        }
    }

    /// TCP shows whether the next hop is there. Only its own heartbeats show a client that is behind a proxy.
    /// Pings would not do: a slow client finds one only after all that it has yet to read.
    fn check_peer(&mut self, client: &mut Client<'_>) {
        // The silence may have begun just after a heartbeat.
        client.close_if_vanished(client.server.options.heartbeat * u32::from(MAX_UNANSWERED - 1));
        self.unanswered = self.unanswered.map(|count| if client.has_unread_input() { 0 } else { count + 1 });
        if self.unanswered == Some(MAX_UNANSWERED) {
            close(client, CloseCode::Policy, "the client's heartbeats have stopped");
        }
    }

    fn advance(&mut self, client: &mut Client<'_>) {
        // The channels of a list are replayed together, so the replay waits for the list's end.
        if self.awaits_drain || self.postponed.is_some() || client.closing {
            return;
        }
        match self.backlog.as_mut().map(|backlog| backlog.advance(client, Encoding::WebSocket)) {
            Some(Ok(true)) => self.backlog = None,
            Some(Ok(false)) => self.awaits_drain = true,
            Some(Err(failure)) => fail(client, &failure),
            None => {}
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

fn close(client: &mut Client<'_>, code: CloseCode, reason: &str) {
    frames::write_close(client.out, code, reason);
    client.closing = true;
}

fn fail(client: &mut Client<'_>, failure: &Failure) {
    let code = match failure.status {
        Status::Unavailable => CloseCode::Again,
        Status::TooLarge => CloseCode::Size,
        _ => CloseCode::Policy,
    };
    close(client, code, &failure.text);
}

fn beat(client: &mut Client<'_>) {
    let interval = client.server.options.heartbeat;
    client.set_alarm(Some(interval));
    let channels = client.topics(|topic| matches!(topic, Topic::Channel(_)));
    let fresh = |name: &Vec<u8>| Some((String::from_utf8_lossy(name).into(), client.cursor(name)?.to_string().into()));
    let cursors: serde_json::Map<_, _> = channels.iter().filter_map(fresh).collect();
    let (interval, cursors) = (interval.as_secs_f64(), serde_json::Value::from(cursors));
    object(client.out, "heartbeat", None, |to| _ = write!(to, r#""interval":{interval},"cursors":{cursors}"#));
}

fn object(to: &mut Vec<u8>, kind: &str, id: Id<'_>, members: impl FnOnce(&mut Vec<u8>)) {
    frames::write(to, Kind::Text, 0, |to| {
        let _ = write!(to, r#"{{"type":"{kind}","#);
        id.into_iter().for_each(|id| _ = write!(to, r#""id":{id},"#));
        members(to);
        to.push(b'}');
    });
}

pub(in crate::server) fn acknowledge(id: Id<'_>, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
    match outcome {
        Ok(receipt) if id.is_some() => object(to, "published", id, |to| json::receipt(to, receipt)),
        Ok(_) => {}
        Err(failure) => refuse(to, id, failure),
    }
}

fn confirm(to: &mut Vec<u8>, kind: &str, id: Id<'_>, topic: Topic<'_>, cursor: Option<Timestamp>) {
    object(to, kind, id, |to| {
        json::bytes(to, if matches!(topic, Topic::Pattern(_)) { "pattern" } else { "channel" }, topic.bytes());
        if let Some(cursor) = cursor {
            to.push(b',');
            json::cursor(to, cursor);
        }
    });
}

fn refuse(to: &mut Vec<u8>, id: Id<'_>, failure: &Failure) {
    object(to, "error", id, |to| {
        let _ = write!(to, r#""status":{},"error":"#, failure.status as u16);
        json::string(to, &failure.text);
    });
}

pub(in crate::server) fn encode_frame(event: Event<'_>, to: &mut Vec<u8>) {
    match event {
        Event::Message(origin, message) => {
            let text = json::as_text(message.data);
            let size = origin.channel.len() + message.data.len() + 72;
            frames::write(to, if text.is_some() { Kind::Text } else { Kind::Binary }, size, |to| {
                to.extend_from_slice(br#"{"type":"message","#);
                json::origin(to, origin);
                json::cursor(to, message.timestamp);
                if let Some(text) = text {
                    to.extend_from_slice(br#","data":"#);
                    json::string(to, text);
                    to.push(b'}');
                } else {
                    to.extend_from_slice(b"}\n");
                    to.extend_from_slice(message.data);
                }
            });
        }
        Event::Gap(origin, gap) => object(to, "gap", None, |to| {
            json::origin(to, origin);
            json::gap(to, gap);
        }),
    }
}
