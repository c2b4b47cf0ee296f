//! What a protocol is given to work with, during its turn.

mod channels;

use super::access::Rights;
use super::connection::Connection;
use super::errand::Errand;
use super::fanout::{Fanout, Order};
use super::shared::{Counters, Shared};
use super::{http, redis};
use crate::{Engine, Namespace, Topic};
use slab::Slab;
use std::time::{Duration, Instant};

/// What others can see of a connection, in `CLIENT LIST`.
#[derive(Clone, Default)]
pub(super) struct Identity {
    pub(super) name: Box<str>,
    /// Its library's name and version.
    pub(super) library: [Box<str>; 2],
    /// To channels, patterns and shard channels.
    pub(super) subscriptions: [u32; 3],
    pub(super) last_command: &'static str,
    pub(super) database: u8,
    pub(super) dialect: redis::Dialect,
}

impl Identity {
    fn count_of(&mut self, topic: Topic<'_>) -> &mut u32 {
        &mut self.subscriptions[match topic {
            Topic::Pattern(_) => 1,
            Topic::Channel(name) => 2 * usize::from(name.namespace == Namespace::Shard),
        }]
    }
}

/// A session lets others have a turn once it has published or replied this much, or taken this long.
const BYTES_PER_TURN: usize = 1 << 20;
/// The replies that a client without credentials may leave unread before it must wait.
pub(super) const STRANGERS_REPLIES: usize = 16 << 10;
const LONGEST_TURN: Duration = Duration::from_micros(250);

/// One connection, during its session's turn.
pub(super) struct Client<'a> {
    /// Which event loop this is.
    pub(super) index: usize,
    pub(super) key: usize,
    pub(super) server: &'a Shared,
    pub(super) connections: &'a mut Slab<Connection>,
    pub(super) fanout: &'a mut Fanout,
    /// Replies that are not in the outbox yet.
    pub(super) out: &'a mut Vec<u8>,
    /// Set to close the connection once its output is sent.
    pub(super) closing: bool,
    pub(super) turn: Turn,
}

/// What a session's turn has come to.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) published: usize,
    replied: usize,
    started: Option<Instant>,
    /// It stopped early, and wants another turn even without new input.
    pub(super) yielded: bool,
    /// When to give it `Cue::Alarm`, if that has changed.
    pub(super) alarm: Option<Option<Instant>>,
    /// When the connection must end, if that has changed.
    pub(super) expiry: Option<Option<Instant>>,
    /// The place that is kept for a reply which is still being made.
    pub(super) kept: Option<Order>,
    pub(super) errand: Option<Box<Errand>>,
}

impl<'a> Client<'a> {
    pub(super) fn engine(&self) -> &'a Engine {
        &self.server.engine
    }

    pub(super) fn counters(&self) -> &'a Counters {
        &self.server.counters[self.index]
    }

    pub(super) fn id(&self) -> u64 {
        self.connections[self.key].id
    }

    #[inline]
    pub(super) fn identity(&mut self) -> &mut Identity {
        &mut self.connections[self.key].identity
    }

    #[inline]
    pub(super) fn rights(&self) -> &Rights {
        &self.connections[self.key].rights
    }

    pub(super) fn stamper(&mut self) -> &mut Option<Box<http::Stamper>> {
        &mut self.connections[self.key].wire.stamper
    }

    /// Whether a reply from an earlier turn is still to come.
    pub(super) fn is_owed_a_reply(&self) -> bool {
        self.connections[self.key].errand.is_some()
    }

    /// Whether it has sent input that the server has put off reading.
    pub(super) fn is_held_up(&self) -> bool {
        self.connections[self.key].listed
    }

    /// Whether it may have sent something that its session has yet to see.
    pub(super) fn has_unread_input(&self) -> bool {
        let connection = &self.connections[self.key];
        connection.readable || connection.unfinished
    }

    /// How long ago it was last sent a message or a reply.
    pub(super) fn silence(&self) -> Duration {
        self.connections[self.key].written.elapsed()
    }

    /// Ends the connection if its peer has acknowledged nothing for `silence`.
    pub(super) fn close_if_vanished(&mut self, silence: Duration) {
        self.closing |= self.connections[self.key].wire.break_if_vanished(silence);
    }

    pub(super) fn set_alarm(&mut self, after: Option<Duration>) {
        self.turn.alarm = Some(after.and_then(|after| Instant::now().checked_add(after)));
    }

    /// Asks for `Cue::Drained`.
    pub(super) fn await_drain(&mut self) {
        self.connections[self.key].awaits_drain = true;
    }

    /// Whether the session must leave the rest of its input for later.
    #[inline]
    pub(super) fn must_stop(&mut self) -> bool {
        let is_long = self.turn.started.get_or_insert_with(Instant::now).elapsed() > LONGEST_TURN;
        let most = if self.rights().is_authenticated { BYTES_PER_TURN } else { STRANGERS_REPLIES };
        self.turn.yielded = is_long || self.turn.replied + self.out.len() + self.turn.published > most;
        self.closing || self.turn.yielded || self.connections[self.key].wait.is_some()
    }

    /// Fixes the place of the replies so far: before any message that is not yet encoded.
    pub(super) fn commit_replies(&mut self) {
        if self.turn.kept.is_none() && !self.out.is_empty() {
            let order = self.fanout.next_order();
            self.commit_at(order);
        }
    }

    fn commit_at(&mut self, order: Order) {
        self.turn.replied += self.out.len();
        self.fanout.reply(self.key, order, self.out);
        self.out.clear();
    }

    /// The place for replies that must stay together from here on.
    fn keep_place(&mut self) -> Order {
        self.commit_replies();
        self.turn.kept.unwrap_or_else(|| self.fanout.next_order())
    }

    /// Keeps all that `reply` says together, ahead of any message that is encoded meanwhile.
    pub(super) fn as_one_reply(&mut self, reply: impl FnOnce(&mut Self)) {
        let order = self.keep_place();
        self.turn.kept = Some(order);
        reply(self);
        if !self.has_errand() {
            self.turn.kept = None;
            self.commit_at(order);
        }
    }

    /// Commits the replies, unless they must wait with an errand.
    pub(super) fn end_turn(&mut self) {
        if let (Some(errand), Some(_)) = (&mut self.turn.errand, self.turn.kept) {
            (errand.place, errand.replies) = (self.turn.kept, self.out.split_off(0));
        }
        self.commit_replies();
    }

    /// Puts every message that has been published before whatever is replied next.
    pub(super) fn catch_up(&mut self) {
        self.commit_replies();
        self.fanout.catch_up();
    }
}
