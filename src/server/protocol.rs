//! The protocols, as an event loop sees them. They turn bytes into calls and back, and do no I/O.

use super::client::Client;
use super::failure::Failure;
use super::{http, janus, redis};
use crate::{Event, Polled, Receipt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Redis,
    Http,
    Janus,
}

impl Protocol {
    /// What to tell a client for which there is no room.
    pub(super) fn no_room(self) -> Vec<u8> {
        match self {
            Self::Redis => b"-ERR max number of clients reached\r\n".into(),
            Self::Http => http::no_room(),
            Self::Janus => Vec::new(),
        }
    }
}

/// One connection's protocol state.
pub(super) enum Session {
    Redis(redis::Session),
    Http(http::Session),
    Janus(janus::Session),
}

/// Why a session gets a turn.
pub(super) enum Cue<'a> {
    Opened,
    /// Input, starting with what it did not use before.
    Input(&'a [u8]),
    /// The time that it asked for has come.
    Alarm,
    /// What it was waiting for.
    News(&'a Polled),
    /// The socket has taken its replies, which it asked to hear of.
    Drained,
    /// The connection is about to be closed, for this reason or else because the server is stopping.
    Ending(Option<&'a Failure>),
}

impl Session {
    pub(super) fn new(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Redis => Self::Redis(redis::Session::default()),
            Protocol::Http => Self::Http(http::Session::default()),
            Protocol::Janus => Self::Janus(janus::Session::default()),
        }
    }

    /// Bytes of unfinished requests that it keeps.
    pub(super) fn held(&self) -> usize {
        match self {
            Self::Redis(session) => session.held(),
            Self::Http(session) => session.held(),
            Self::Janus(_) => 0,
        }
    }

    /// Returns how many bytes of input it has used.
    #[inline]
    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) -> usize {
        match self {
            Self::Redis(session) => session.act(client, cue),
            Self::Http(session) => session.act(client, cue),
            Self::Janus(session) => session.act(client, cue),
        }
    }
}

/// How a subscriber wants its messages. Those with the same topic and encoding share the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Redis(redis::Dialect),
    Janus,
    Events(http::EventFormat),
    WebSocket,
}

impl Encoding {
    pub(super) fn can_say_gap(self) -> bool {
        matches!(self, Self::Events(_) | Self::WebSocket)
    }

    #[inline]
    pub(super) fn encode(self, event: Event<'_>, to: &mut Vec<u8>) {
        match (self, event) {
            (Self::Redis(dialect), Event::Message(origin, message)) => dialect.message(origin, message, to),
            (Self::Janus, Event::Message(origin, message)) => janus::encode_message(origin, message, to),
            (Self::Redis(_) | Self::Janus, Event::Gap(..)) => unreachable!("their subscribers are closed instead"),
            (Self::Events(format), _) => format.encode(event, to),
            (Self::WebSocket, _) => http::encode_frame(event, to),
        }
    }
}

/// How to tell a publisher the outcome, which with a backplane comes after its turn.
pub(super) enum Ack {
    /// It cannot be told, or has asked not to be.
    None,
    Redis(redis::Answer),
    Http(http::Responder),
    /// With the request's id.
    WebSocket(Option<Box<serde_json::value::RawValue>>),
}

impl Ack {
    /// For `count` messages of one run.
    #[inline]
    pub(super) fn write(&self, outcome: Result<Receipt, &Failure>, count: usize, to: &mut Vec<u8>) {
        match (self, outcome) {
            (Self::None, Ok(_)) => {}
            (Self::None, Err(failure)) => log_limited!(Warn, "a publish that takes no reply has failed: {failure}"),
            (Self::Redis(answer), _) => (0..count).for_each(|_| answer.write(outcome, to)),
            (Self::Http(responder), _) => responder.acknowledge(outcome, to),
            (Self::WebSocket(id), _) => http::websocket::acknowledge(id.as_deref(), outcome, to),
        }
    }
}
