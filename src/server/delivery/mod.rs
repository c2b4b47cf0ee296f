//! Gets messages and replies to one event loop's connections. It knows an [`Encoder`], no protocol, and no socket.
//!
//! A subscriber is a position in the engine's history, and encoded frames are a cache of that history.
//! Subscribers with the same topics and encoding share a [view](views), and with it their frames.
//!
//! ```text
//!                  a message comes               too far behind, or memory is short
//!     caught up  ------------------>    live    ------------------------------------>   history
//!         ^      <------------------                                                     |   ^
//!         |        all is written                    reaches the loop's position         |   | subscribes
//!         +------------------------------------------------------------------------------+   | from a cursor
//! ```
//!
//! - [Live](live): the loop's one reader encodes each message once for each encoding, and adds it to the
//!   feed of each view that wants it. Only members that had caught up are touched, so the work for each
//!   message falls as the load rises.
//! - [History](replay): the subscriber has a reader of its own, and gets a page whenever its socket has
//!   taken the last. Others of its view find those pages in a [cache]. Its frames can be [dropped](shedding)
//!   at any time, and it then holds nothing but its position.
//!
//! # The order of replies and messages
//!
//! A connection is sent its [outbox] first, and then its frames. So a reply overtakes the frames that are
//! unsent, unless they are *committed* first, which moves them into the outbox. Committed frames cannot be
//! dropped any more, so only a few are. For more, the reply's request waits until they have been written.

mod backlog;
mod cache;
mod encoding;
mod feed;
mod footprint;
mod history;
mod live;
mod outbox;
mod page;
mod polls;
mod position;
mod replay;
mod replies;
mod run;
mod schedule;
mod shedding;
mod subscriber;
mod subscriptions;
#[cfg(test)]
mod tests;
mod topics;
mod views;
mod writing;

pub(crate) use encoding::{Encoder, Encoding};
pub(crate) use footprint::footprint;
pub(crate) use polls::Body;
pub(crate) use shedding::{CutOff, Loss};
pub(crate) use views::Counts;

use crate::{Engine, Topic};
use cache::Cache;
use foldhash::HashSet;
use outbox::Piece;
use page::Tail;
use polls::Polls;
use position::Position;
use schedule::Schedule;
use std::task::Waker;
use std::time::Instant;
use subscriber::Subscriber;
use topics::Topics;
use views::Views;

pub(crate) struct Limits {
    /// The most bytes that are encoded in one call, and about the most that are committed for one connection.
    pub(crate) burst: usize,
    /// The most bytes of pages that are kept for replays.
    pub(crate) cache: usize,
    pub(crate) max_lag: Option<usize>,
}

/// Connections are known by their keys, which are small numbers.
pub(crate) struct Delivery {
    limits: Limits,
    topics: Topics,
    views: Views,
    subscribers: Vec<Subscriber>,
    /// The feeds have every frame up to here, and none after.
    position: Position,
    /// By encoding: for the frames that several views want.
    tails: Vec<(usize, Tail)>,
    cache: Cache,
    polls: Polls,
    schedule: Schedule,
    /// The position at the start of the schedule's round.
    round_goal: Position,
    /// The subscribers that may be falling too far behind, because their sockets are full.
    watched: HashSet<usize>,
    /// About how many bytes have been added to the feeds, ever and when `watched` was last looked at.
    encoded: usize,
    lags_checked: usize,
    /// While a reply is made in parts: its connection, and what must wait for its end.
    open_reply: Option<(usize, Vec<Piece>)>,
    cut_off: Vec<CutOff>,
    /// Room in which short slices are joined for a write.
    scratch: Vec<u8>,
    tally: Tally,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    /// Frames that have been queued, once for each connection.
    pub(crate) deliveries: usize,
    /// Connections with a subscription, and those of them that read from history.
    pub(crate) subscribers: usize,
    pub(crate) behind: usize,
    pub(crate) long_polls: usize,
}

impl Delivery {
    pub(crate) fn new(engine: &Engine, limits: Limits) -> Self {
        Self {
            topics: Topics::new(engine),
            views: Views::default(),
            subscribers: Vec::new(),
            position: Position::default(),
            tails: Vec::new(),
            cache: Cache::new(limits.cache),
            polls: Polls::default(),
            schedule: Schedule::default(),
            round_goal: Position::default(),
            watched: HashSet::default(),
            encoded: 0,
            lags_checked: 0,
            open_reply: None,
            cut_off: Vec::new(),
            scratch: Vec::new(),
            tally: Tally::default(),
            limits,
        }
    }

    pub(crate) fn add(&mut self, key: usize) {
        self.subscribers.resize_with(self.subscribers.len().max(key + 1), Subscriber::default);
    }

    pub(crate) fn remove(&mut self, key: usize) {
        self.end_poll(key);
        self.leave_all(key);
        self.watched.remove(&key);
        self.cut_off.retain(|cut_off| cut_off.key != key);
        self.subscribers[key] = Subscriber::default();
    }

    pub(crate) fn tally(&self) -> Tally {
        self.tally
    }

    /// The summed `glob_cost` of the loop's patterns, if it followed `topic` too.
    pub(crate) fn pattern_cost_with(&self, topic: Topic<'_>, cost: usize) -> usize {
        self.topics.pattern_cost + if cost > 0 && self.topics.reader.find(topic).is_none() { cost } else { 0 }
    }

    /// Arranges for `waker` to be woken by the next message. Returns false if there is work already.
    pub(crate) fn sleep(&mut self, waker: &Waker) -> bool {
        self.schedule.len() == 0 && self.cut_off.is_empty() && !self.polls.has_news() && self.topics.reader.sleep(waker)
    }

    /// When [`wake`](Self::wake) has something to do.
    pub(crate) fn due(&self) -> Option<Instant> {
        self.cache.due()
    }

    pub(crate) fn wake(&mut self, now: Instant) {
        self.topics.reader.stay_awake();
        self.cache.expire(now);
    }
}
