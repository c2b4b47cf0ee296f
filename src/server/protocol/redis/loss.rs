//! Tells a plain subscriber that it has missed messages, before it is closed.
//!
//! Redis has no frame for that, and most clients reconnect without a word. No one frame reaches the application in
//! all of them without crashing some, so the notice depends on the library. `docs/slow-subscribers.md` has the trials.

use super::encode::{self, Dialect};
use crate::server::session::{CutOff, Encoder, Session};
use crate::{Message, Namespace, Origin, Token, mark};

/// Whoever subscribes to it gets the notice as a message there, which every client passes on.
const NOTICES: &[u8] = b"__tmq__:gap";

pub(super) fn tell(session: &mut Session<'_>, dialect: Dialect, cut_off: &CutOff) {
    let Some(name) = cut_off.names.first() else { return };
    let (text, timestamp) = (format!("GAP messages were lost: {}", cut_off.loss.cause()), session.engine().latest());
    let library = session.identity().library[0].clone();
    if cut_off.names.iter().any(|name| **name == *NOTICES) {
        let origin = Origin { namespace: Namespace::Plain, channel: NOTICES, pattern: None, token: Token(0) };
        dialect.message(origin, Message { timestamp, data: text.as_bytes(), mark: mark::NONE }, session.out);
    } else if library.starts_with("redis-py") {
        // It raises an error that nobody expects there, but yields a message of any type.
        dialect.push(session.out, 3);
        encode::bulk(session.out, "gap");
        encode::bulk(session.out, name);
        encode::integer(session.out, -1);
    } else if library.starts_with("ioredis") || library.starts_with("node-redis") {
        // No valid frame. They report that as they do a broken socket, where an error reply would be thrown.
        session.out.extend_from_slice(format!("{text}\r\n").as_bytes());
    } else {
        encode::error(session.out, text.as_bytes());
    }
}
