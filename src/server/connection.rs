//! One socket, and what is known of its state.

use super::access::Rights;
use super::client::Identity;
use super::errand::Errand;
use super::protocol::{Protocol, Session};
use super::wire::Wire;
use crate::Subscription;
use std::io;
use std::sync::Arc;
use std::time::Instant;

pub(super) struct Connection {
    pub(super) wire: Wire,
    pub(super) id: u64,
    pub(super) identity: Identity,
    pub(super) rights: Arc<Rights>,
    /// `None` during its turn, and once the connection is closing.
    pub(super) session: Option<Session>,
    /// Input that the session has not used yet. An idle connection has none.
    pub(super) unused: Vec<u8>,
    pub(super) phase: Phase,
    /// The socket may have input. Events come only on a change, so this is remembered.
    pub(super) readable: bool,
    /// The session has more to do with `unused` as it is.
    pub(super) unfinished: bool,
    /// The peer has said that it will send no more, though some may still be unread.
    pub(super) peer_closed: bool,
    /// Everything up to that point has been read.
    pub(super) at_end: bool,
    /// It is on one of the loop's lists of connections to serve.
    pub(super) listed: bool,
    /// Its session wants `Cue::Drained`.
    pub(super) awaits_drain: bool,
    /// The spell of congestion in which it last published, and how many bytes.
    pub(super) published: (u64, usize),
    pub(super) wait: Option<Wait>,
    pub(super) errand: Option<Box<Errand>>,
    /// Whether this node has caught up with the backplane since the last input, if it has tried.
    pub(super) has_caught_up: Option<bool>,
    /// By `Timer`.
    pub(super) deadlines: [Option<Instant>; 4],
    /// What its buffers were last counted as, in the loop's budget.
    pub(super) held: Held,
    pub(super) opened: Instant,
    /// When it last sent something, and when it was last sent something.
    pub(super) active: Instant,
    pub(super) written: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Its session's alarm or, once it is closing, the end of its time.
    Alarm,
    /// The end of its token, or of its time to authenticate.
    Expiry,
    Errand,
    /// When to look whether its peer still acknowledges what is written.
    Liveness,
}

/// Bytes in buffers that are one connection's alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    /// Of requests that are not complete.
    pub(super) input: usize,
    pub(super) output: usize,
}

pub(super) struct Wait {
    pub(super) number: u64,
    pub(super) _waiter: Subscription,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Sends what is left, and discards input.
    Draining,
    /// Has sent everything, and discards input until the peer closes. Closing with input unread
    /// would reset the connection, and the peer could lose the error that explains it.
    Lingering,
}

impl Connection {
    pub(super) fn new(wire: Wire, protocol: Protocol, id: u64, rights: Arc<Rights>, now: Instant) -> Self {
        Self {
            wire,
            id,
            identity: Identity::default(),
            rights,
            session: Some(Session::new(protocol)),
            unused: Vec::new(),
            phase: Phase::Open,
            readable: false,
            unfinished: false,
            peer_closed: false,
            at_end: false,
            listed: false,
            awaits_drain: false,
            published: (0, 0),
            wait: None,
            errand: None,
            has_caught_up: None,
            deadlines: [None; 4],
            held: Held::default(),
            opened: now,
            active: now,
            written: now,
        }
    }

    /// Reads once into `buffer`, if there may be input. An error is an end like any other.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> usize {
        if !self.readable {
            return 0;
        }
        let len = match self.wire.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                return 0;
            }
            read => read.unwrap_or(0),
        };
        (self.at_end, self.has_caught_up) = (len == 0, None);
        self.peer_closed |= self.wire.has_ended();
        // A short read has emptied the socket, and saves the call that would say so.
        self.readable = len == buffer.len() || (self.peer_closed && !self.at_end);
        len
    }
}
