//! Replies that wait for another thread. Each keeps its place in the outbox, so later requests can go on.

use super::{ConnectionQuery, Description, Peer, Session, Wait};
use crate::Receipt;
use crate::server::failure::Outcome;
use crate::server::sequencer::{Batch, in_doubt};
use std::time::{Duration, Instant};

/// What the event loop is to ask of other threads.
pub(crate) enum Request {
    Publish(Batch),
    Query(ConnectionQuery),
}

pub(crate) enum Answer {
    Receipts(Outcome<Vec<Receipt>>),
    Connections(Vec<Description>),
    /// None came in time.
    Overdue,
}

impl Answer {
    pub(super) fn receipts(self) -> Outcome<Vec<Receipt>> {
        if let Self::Receipts(receipts) = self { receipts } else { Err(in_doubt()) }
    }
}

type Finish = Box<dyn FnOnce(&mut Peer, Answer, &mut Vec<u8>)>;

pub(super) struct PendingReply {
    number: u64,
    due: Instant,
    /// Bytes that it keeps, or has handed on.
    size: usize,
    finish: Finish,
}

impl Peer {
    /// Writes the reply that was waiting for `answer`. Returns false if there is none any more.
    pub(crate) fn finish(&mut self, number: u64, answer: Answer, to: &mut Vec<u8>) -> bool {
        let place = self.pending.iter().position(|pending| pending.number == number);
        let Some(pending) = place.and_then(|place| self.pending.remove(place)) else { return false };
        if self.pending.is_empty() {
            self.pending.shrink_to(4);
        }
        (pending.finish)(self, answer, to);
        true
    }

    /// The number of its first pending reply, and when that is due.
    pub(crate) fn first_pending(&self) -> Option<(u64, Instant)> {
        self.pending.front().map(|pending| (pending.number, pending.due))
    }

    /// How many replies are pending, and their bytes.
    #[inline]
    pub(crate) fn pending(&self) -> (usize, usize) {
        (self.pending.len(), self.pending.iter().map(|pending| pending.size).sum())
    }
}

impl Session<'_> {
    /// Keeps a place after the replies that have been flushed, for what `finish` writes once `request` is answered.
    pub(super) fn defer(&mut self, request: Request, patience: Duration, size: usize, finish: Finish) {
        self.peer.numbered += 1;
        let (number, due) = (self.peer.numbered, Instant::now() + patience);
        self.delivery.reserve(self.key, number);
        self.peer.pending.push_back(PendingReply { number, due, size, finish });
        self.turn.requests.push((number, due, request));
    }

    /// Whether a reply is still to come.
    #[inline]
    pub(crate) fn is_owed_a_reply(&self) -> bool {
        self.publishes.is_some() || !self.peer.pending.is_empty()
    }

    /// For a request that must see the effects of the earlier ones. If true, the protocol leaves it unused.
    #[inline]
    pub(crate) fn must_wait_for_replies(&mut self) -> bool {
        let must = self.is_owed_a_reply();
        if must {
            self.peer.wait = Wait::Replies;
        }
        must
    }
}
