//! What a protocol may do: authenticate, publish, subscribe and poll. Rights and limits are checked here.
//!
//! The event loop gives a connection's [`Protocol`] a turn for each [`Cue`], with a [`Session`] to act through.
//! A session has no socket. It writes replies to memory, and leaves whatever else it wants in its [`Turn`].
//!
//! A request that cannot be answered at once does one of two things:
//!
//! - It keeps a place for its [reply](pending), and later requests go on.
//! - It [waits](Wait). The protocol leaves the request unused, and gets it again when the wait is over.

mod connections;
mod peer;
mod pending;
mod poll;
mod publish;
mod rights;
mod services;
mod subscribe;
#[cfg(test)]
mod tests;

pub(crate) use connections::{ConnectionQuery, Description, Purpose};
pub(crate) use peer::{Identity, Peer, Transport, Wait};
pub(crate) use pending::{Answer, Request};
pub(crate) use poll::{MAX_COUNT, Poll, PollReply, parse_cursor};
pub(crate) use publish::Acknowledge;
pub(crate) use services::Services;

// Protocols import nothing else.
pub(crate) use crate::server::access::WRONG;
pub(crate) use crate::server::config::{Options, parse_duration, parse_origin, without_port};
pub(crate) use crate::server::delivery::{Counts, CutOff, Encoder, Encoding};
pub(crate) use crate::server::failure::{Failure, Outcome, Status};
pub(crate) use crate::server::net::KEEPALIVE;
pub(crate) use crate::server::observe::{Metric, resident_bytes};

use crate::server::access::Rights;
use crate::server::delivery::Delivery;
use crate::server::observe::Counters;
use crate::server::sequencer::Load;
use crate::{Engine, Polled};
use publish::PendingPublish;
use std::time::{Duration, Instant};

/// A protocol lets others have a turn once it has published or replied this much, or taken this long.
const BYTES_PER_TURN: usize = 1 << 20;
const LONGEST_TURN: Duration = Duration::from_micros(250);
const LOOKS_PER_READING: usize = 4;

/// One connection's protocol. It turns bytes into calls and back.
pub(crate) trait Protocol {
    /// Returns how many bytes of input it has used.
    fn act(&mut self, session: &mut Session<'_>, cue: Cue<'_>) -> usize;

    /// Bytes of unfinished requests that it keeps.
    fn held(&self) -> usize {
        0
    }
}

/// What a listener serves.
pub(crate) struct Service {
    pub(crate) scheme: &'static str,
    pub(crate) open: fn() -> Box<dyn Protocol>,
    /// What to tell a client for which there is no room.
    pub(crate) no_room: fn() -> Vec<u8>,
}

/// Why a protocol gets a turn.
pub(crate) enum Cue<'a> {
    Opened,
    /// Input, starting with what it did not use before.
    Input(&'a [u8]),
    /// The time that it asked for has come.
    Alarm,
    /// Its long poll is over, with these messages or else with whatever a new poll finds.
    PollEnded(Option<&'a Polled>),
    /// It has missed messages, and its encoding cannot say so. The connection is about to be closed.
    Lost(&'a CutOff),
    /// The connection is about to be closed, for this reason or else because the server is stopping.
    Ending(Option<&'a Failure>),
}

/// One connection, during its protocol's turn.
pub(crate) struct Session<'a> {
    /// Replies that are not in the outbox yet.
    pub(crate) out: &'a mut Vec<u8>,
    services: &'a Services,
    event_loop: usize,
    delivery: &'a mut Delivery,
    key: usize,
    peer: &'a mut Peer,
    transport: &'a dyn Transport,
    /// The publishes of this turn that wait for the backplane, and have not been submitted.
    publishes: Option<PendingPublish>,
    replied: usize,
    started: Option<Instant>,
    /// Calls of `must_stop`.
    looks: usize,
    turn: Turn,
}

/// What a turn leaves for the event loop to do.
#[derive(Default)]
pub(crate) struct Turn {
    pub(crate) load: Load,
    /// It stopped early, and wants another turn even without new input.
    pub(crate) has_yielded: bool,
    /// The connection is to be closed once its output is sent.
    pub(crate) is_closing: bool,
    /// When to give it `Cue::Alarm`, if that has changed.
    pub(crate) alarm: Option<Option<Instant>>,
    /// When the connection must end, if that has changed.
    pub(crate) expiry: Option<Option<Instant>>,
    /// When its long poll ends, if it has begun one.
    pub(crate) poll_end: Option<Instant>,
    /// Each with the number of the reply that waits for it, and when that is due.
    pub(crate) requests: Vec<(u64, Instant, Request)>,
}

impl<'a> Session<'a> {
    /// `key` is the connection's in `delivery`, which is that of loop `event_loop`.
    pub(crate) fn new(
        (services, event_loop): (&'a Services, usize),
        (delivery, key): (&'a mut Delivery, usize),
        peer: &'a mut Peer,
        transport: &'a dyn Transport,
        out: &'a mut Vec<u8>,
    ) -> Self {
        let turn = Turn::default();
        Self {
            out,
            services,
            event_loop,
            delivery,
            key,
            peer,
            transport,
            publishes: None,
            replied: 0,
            started: None,
            looks: 0,
            turn,
        }
    }

    pub(crate) fn end_turn(mut self) -> Turn {
        if self.turn.is_closing {
            // What was encoded for it is still sent, and a protocol's last words must be last.
            self.delivery.settle(self.key);
            self.delivery.leave_all(self.key);
        }
        self.flush();
        self.turn
    }

    pub(crate) fn services(&self) -> &'a Services {
        self.services
    }

    pub(crate) fn engine(&self) -> &'a Engine {
        &self.services.engine
    }

    pub(crate) fn options(&self) -> &'a Options {
        &self.services.options
    }

    fn counters(&self) -> &'a Counters {
        &self.services.metrics.loops[self.event_loop]
    }

    #[inline]
    pub(crate) fn count_requests(&self, count: usize) {
        self.counters().commands.add(count);
    }

    pub(crate) fn id(&self) -> u64 {
        self.peer.id()
    }

    #[inline]
    pub(crate) fn identity(&mut self) -> &mut Identity {
        &mut self.peer.identity
    }

    #[inline]
    pub(crate) fn rights(&self) -> &Rights {
        self.peer.rights()
    }

    pub(crate) fn transport(&self) -> &dyn Transport {
        self.transport
    }

    /// Has the connection closed once its output is sent.
    pub(crate) fn close(&mut self) {
        self.turn.is_closing = true;
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.turn.is_closing
    }

    pub(crate) fn set_alarm(&mut self, after: Option<Duration>) {
        self.turn.alarm = Some(after.and_then(|after| Instant::now().checked_add(after)));
    }

    /// Whether the protocol must leave the rest of its input for later.
    #[inline]
    pub(crate) fn must_stop(&mut self) -> bool {
        // Reading the clock costs as much as a short request, but much less than a batch of publishes.
        self.looks += 1;
        let is_time_to_look = self.looks % LOOKS_PER_READING == 1 || self.turn.load.bytes > 0;
        let is_long = is_time_to_look && self.started.get_or_insert_with(Instant::now).elapsed() > LONGEST_TURN;
        let most = if self.rights().is_authenticated { BYTES_PER_TURN } else { services::ANONYMOUS_REPLIES };
        self.turn.has_yielded = is_long || self.replied() + self.turn.load.bytes > most;
        self.turn.is_closing || self.turn.has_yielded || self.peer.wait != Wait::None
    }

    /// Bytes of replies in this turn.
    pub(crate) fn replied(&self) -> usize {
        self.replied + self.out.len()
    }

    /// Whether earlier replies have yet to be sent.
    pub(crate) fn has_unsent_replies(&self) -> bool {
        self.delivery.outbox_bytes(self.key) > 0
    }

    /// Fixes the place of the replies so far, and leaves `out` empty.
    #[inline]
    pub(crate) fn flush(&mut self) {
        self.replied += self.out.len();
        match self.publishes.take() {
            Some(publishes) => self.submit(publishes),
            None => self.delivery.reply(self.key, self.out),
        }
    }

    /// Keeps all that `reply` says together, ahead of any message that is encoded meanwhile.
    pub(crate) fn as_one_reply(&mut self, reply: impl FnOnce(&mut Self)) {
        self.delivery.begin_reply(self.key);
        reply(self);
        self.flush();
        self.delivery.end_reply();
    }
}
