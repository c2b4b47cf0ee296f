//! One connection. It goes through three states, and never back:
//!
//! ```text
//! Open  ---- it ends, or is ended ---->  Draining  ---- all is written ---->  Lingering  ---->  closed
//! ```
//!
//! Only an open connection has a protocol and subscriptions. Its input may [wait](crate::server::session::Wait).
//! The other two states discard input, and end at a deadline if the client does not go along.

use super::throttle::Usage;
use super::timers::Deadlines;
use crate::server::net::Wire;
use crate::server::session::{Peer, Protocol, Transport};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

pub(super) struct Connection {
    pub(super) state: State,
    pub(super) link: Link,
    pub(super) peer: Peer,
    /// Input that the protocol has not used yet. An idle connection has none.
    pub(super) unused: Vec<u8>,
    /// Its last turn was a long one, so it waits behind those whose turns are short.
    pub(super) is_heavy: bool,
    pub(super) usage: Usage,
    pub(super) deadlines: Deadlines,
    /// What its buffers were last counted as, in the loop's budget.
    pub(super) held: Held,
}

pub(super) enum State {
    Open(Box<dyn Protocol>),
    /// Sends what is left.
    Draining,
    /// Has sent everything, and waits until the client closes. Closing with input unread
    /// would reset the connection, and the client could lose the error that explains it.
    Lingering,
}

/// A socket, and what is known of it. Events come only on a change, so they are remembered.
pub(super) struct Link {
    pub(super) wire: Wire,
    pub(super) input: Input,
    /// The client has said that it will send no more, though some may still be unread.
    pub(super) has_hung_up: bool,
    /// The protocol has more to do with the unused input as it is.
    pub(super) is_unfinished: bool,
    /// It is on one of the loop's lists of connections to serve.
    pub(super) is_listed: bool,
    opened: Instant,
    /// When it last sent something, and when it was last sent something.
    pub(super) active: Instant,
    pub(super) written: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    Empty,
    Readable,
    Ended,
}

/// Bytes in buffers that are one connection's alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    /// Of requests that are not complete.
    pub(super) input: usize,
    pub(super) output: usize,
}

impl Connection {
    pub(super) fn new(wire: Wire, protocol: Box<dyn Protocol>, peer: Peer, now: Instant) -> Self {
        let link = Link {
            wire,
            input: Input::Empty,
            has_hung_up: false,
            is_unfinished: false,
            is_listed: false,
            opened: now,
            active: now,
            written: now,
        };
        Self {
            state: State::Open(protocol),
            link,
            peer,
            unused: Vec::new(),
            is_heavy: false,
            usage: Usage::default(),
            deadlines: Deadlines::default(),
            held: Held::default(),
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open(_))
    }
}

impl Link {
    pub(super) fn note_readable(&mut self, has_hung_up: bool) {
        self.has_hung_up |= has_hung_up;
        if self.input == Input::Empty {
            self.input = Input::Readable;
        }
    }

    /// Reads once into `buffer`, if there may be input. An error is an end like any other.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> usize {
        if self.input != Input::Readable {
            return 0;
        }
        let len = match self.wire.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.input = Input::Empty;
                return 0;
            }
            read => read.unwrap_or(0),
        };
        self.has_hung_up |= self.wire.has_ended();
        if len == 0 {
            self.input = Input::Ended;
        } else if len < buffer.len() && !self.has_hung_up {
            // A short read has emptied the socket, and saves the call that would say so.
            self.input = Input::Empty;
        }
        len
    }
}

impl Transport for Link {
    fn peer_address(&self) -> String {
        self.wire.peer()
    }

    fn local_address(&self) -> String {
        self.wire.local()
    }

    fn descriptor(&self) -> RawFd {
        self.wire.socket.as_raw_fd()
    }

    fn age(&self) -> Duration {
        self.opened.elapsed()
    }

    fn idle(&self) -> Duration {
        self.active.elapsed()
    }

    fn silence(&self) -> Duration {
        self.written.elapsed()
    }

    #[inline]
    fn has_unread_input(&self) -> bool {
        self.input == Input::Readable || self.is_unfinished
    }

    fn is_held_up(&self) -> bool {
        self.is_listed
    }

    fn break_if_vanished(&self, silence: Duration) -> bool {
        self.wire.break_if_vanished(silence)
    }
}
