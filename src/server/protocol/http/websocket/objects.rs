//! The objects that the server sends.

use super::Id;
use super::frames::{self, Kind};
use crate::server::protocol::json;
use crate::server::session::{Acknowledge, Encoder, Failure};
use crate::{Gap, Message, Origin, Receipt, Timestamp, Topic};
use serde_json::value::RawValue;
use std::io::Write;

pub(super) fn object(to: &mut Vec<u8>, kind: &str, id: Id<'_>, members: impl FnOnce(&mut Vec<u8>)) {
    frames::write(to, Kind::Text, 0, |to| {
        let _ = write!(to, r#"{{"type":"{kind}","#);
        id.into_iter().for_each(|id| _ = write!(to, r#""id":{id},"#));
        members(to);
        to.push(b'}');
    });
}

/// The answer to a publish that had this id.
#[derive(Clone)]
pub(super) struct Published(pub(super) Option<Box<RawValue>>);

impl Acknowledge for Published {
    fn write(&self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
        match (outcome, self.0.as_deref()) {
            (Ok(_), None) => {}
            (Ok(receipt), id) => object(to, "published", id, |to| json::receipt(to, receipt)),
            (Err(failure), id) => refuse(to, id, failure),
        }
    }
}

pub(super) fn confirm(to: &mut Vec<u8>, kind: &str, id: Id<'_>, topic: Topic<'_>, cursor: Option<Timestamp>) {
    object(to, kind, id, |to| {
        json::bytes(to, if matches!(topic, Topic::Pattern(_)) { "pattern" } else { "channel" }, topic.bytes());
        if let Some(cursor) = cursor {
            to.push(b',');
            json::cursor(to, cursor);
        }
    });
}

pub(super) fn refuse(to: &mut Vec<u8>, id: Id<'_>, failure: &Failure) {
    object(to, "error", id, |to| {
        let _ = write!(to, r#""status":{},"error":"#, failure.status as u16);
        json::string(to, &failure.text);
    });
}

pub(super) struct Events {
    /// About what an object adds to a message and its channel's name.
    overhead: usize,
}

pub(super) static EVENTS: Events = Events { overhead: 72 };

impl Encoder for Events {
    #[inline]
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        let text = json::as_text(message.data);
        let size = origin.channel.len() + message.data.len() + self.overhead;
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

    fn can_say_gap(&self) -> bool {
        true
    }

    fn gap(&self, origin: Origin<'_>, gap: Gap, _: Timestamp, to: &mut Vec<u8>) {
        object(to, "gap", None, |to| {
            json::origin(to, origin);
            json::gap(to, gap);
        });
    }
}
