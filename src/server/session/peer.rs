//! What a session keeps from one turn to the next.

use super::pending::PendingReply;
use crate::Timestamp;
use crate::server::access::Rights;
use crate::server::delivery::Delivery;
use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// What a client says of itself, which others can see in `CLIENT LIST`.
#[derive(Clone, Default)]
pub(crate) struct Identity {
    pub(crate) name: Box<str>,
    /// Its library's name and version.
    pub(crate) library: [Box<str>; 2],
    pub(crate) last_command: &'static str,
    pub(crate) database: u8,
    pub(crate) is_resp3: bool,
}

/// What a session may ask of its connection's socket.
pub(crate) trait Transport {
    fn peer_address(&self) -> String;
    fn local_address(&self) -> String;
    fn descriptor(&self) -> RawFd;
    fn age(&self) -> Duration;
    /// How long ago the client last sent something.
    fn idle(&self) -> Duration;
    /// How long ago the client was last sent something.
    fn silence(&self) -> Duration;
    /// Whether the client may have sent something that its protocol has yet to see.
    fn has_unread_input(&self) -> bool;
    /// Whether the client has sent input that the server has put off reading.
    fn is_held_up(&self) -> bool;
    /// Breaks the connection if the client's machine has acknowledged nothing for `silence`.
    fn break_if_vanished(&self, silence: Duration) -> bool;
}

/// What a connection's input waits for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Wait {
    None,
    /// `Cue::PollEnded`.
    Poll,
    /// All of its pending replies.
    Replies,
    /// Its messages up to this cursor to be on their way.
    Messages(Timestamp),
}

/// The client of one connection.
pub(crate) struct Peer {
    id: u64,
    pub(super) identity: Identity,
    pub(super) rights: Arc<Rights>,
    pub(super) wait: Wait,
    pub(super) pending: VecDeque<PendingReply>,
    /// The number of its latest pending reply.
    pub(super) numbered: u64,
    /// A time by which its latest input had come, if a request has needed one.
    pub(super) input_time: Option<Timestamp>,
    /// Whether this node has caught up with the backplane since that input, if it has tried.
    pub(super) has_caught_up: Option<bool>,
}

impl Peer {
    pub(crate) fn new(id: u64, rights: Arc<Rights>) -> Self {
        let (identity, pending) = (Identity::default(), VecDeque::new());
        Self { id, identity, rights, wait: Wait::None, pending, numbered: 0, input_time: None, has_caught_up: None }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    pub(crate) fn rights(&self) -> &Rights {
        &self.rights
    }

    #[inline]
    pub(crate) fn wait(&self) -> Wait {
        self.wait
    }

    /// More has been read from its socket.
    #[inline]
    pub(crate) fn note_input(&mut self) {
        (self.input_time, self.has_caught_up) = (None, None);
    }

    /// Ends its wait for replies or messages, if they are there. Returns whether it did.
    #[inline]
    pub(crate) fn try_end_wait(&mut self, delivery: &Delivery, key: usize) -> bool {
        let is_over = match self.wait {
            Wait::None | Wait::Poll => false,
            Wait::Replies => self.pending.is_empty(),
            Wait::Messages(cursor) => delivery.has_sent(key, cursor),
        };
        if is_over {
            self.end_wait();
        }
        is_over
    }

    pub(crate) fn end_wait(&mut self) {
        self.wait = Wait::None;
    }
}
