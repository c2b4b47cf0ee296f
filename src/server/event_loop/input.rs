//! Reading from connections, and giving their sessions turns.

use super::{EventLoop, Stage};
use crate::Polled;
use crate::server::client::{Client, STRANGERS_REPLIES, Turn};
use crate::server::connection::{Phase, Timer};
use crate::server::fanout::Loss;
use crate::server::protocol::Cue;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(super) const READ_BYTES: usize = 128 << 10;
/// What a connection may still publish in one spell of congestion, so that a flood does not hold
/// up a trickle.
const TRICKLE_BYTES: usize = 2048;

/// This loop's part in back-pressure.
#[derive(Default)]
pub(super) struct Throttle {
    congested: bool,
    /// Counts spells of congestion.
    spell: u64,
    /// Bytes that have been published in this one.
    trickled: usize,
    /// Connections with input that must wait for its end.
    paused: Vec<usize>,
}

impl EventLoop {
    /// Puts a connection on the list to be served, if there is a reason to.
    pub(super) fn list(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let due = if connection.errand.is_some() {
            false
        } else if connection.wait.is_some() {
            connection.peer_closed
        } else {
            connection.readable || connection.unfinished
        };
        if due && !std::mem::replace(&mut connection.listed, true) {
            self.ready.push_back(key);
        }
    }

    /// Reads once from a connection, acts on it, and answers.
    pub(super) fn serve(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key).filter(|connection| connection.listed) else { return };
        let (is_open, throttle, window) =
            (connection.phase == Phase::Open, &mut self.throttle, self.server.pressure.window as usize);
        let has_had_its_share = connection.published.0 == throttle.spell && connection.published.1 > TRICKLE_BYTES;
        if is_open && self.stage != Stage::Serving {
            return;
        }
        if is_open && throttle.congested && (has_had_its_share || throttle.trickled > window) {
            return throttle.paused.push(key);
        }
        let room = if throttle.congested { TRICKLE_BYTES } else { READ_BYTES.min(window) };
        let most_replies = if connection.rights.is_authenticated {
            self.server.options.max_lag.unwrap_or(64 << 20) / 2
        } else {
            STRANGERS_REPLIES
        };
        if connection.errand.is_some() {
            connection.listed = false;
        } else if connection.wait.is_some() {
            connection.listed = false;
            // If it has hung up, nobody is left to wait for.
            if connection.peer_closed {
                self.begin_closing(key);
            }
        } else if is_open && self.fanout.reply_lag(key) > most_replies {
            // It asks faster than it reads. The next write to it lists it again.
            connection.listed = false;
            return;
        } else {
            let Some(affordable) = self.room_to_read(key) else { return };
            self.connections[key].listed = false;
            let before = self.connections[key].published;
            self.read_and_act(key, room.min(affordable));
            if self.connections.get(key).is_some_and(|connection| connection.published != before) {
                self.deliver_first();
            }
        }
        self.write(key);
    }

    fn read_and_act(&mut self, key: usize, room: usize) {
        let connection = &mut self.connections[key];
        let resuming = std::mem::take(&mut connection.unfinished);
        let len = if resuming { 0 } else { connection.read(&mut self.input[..room]) };
        if connection.at_end {
            return self.begin_closing(key);
        }
        if connection.phase != Phase::Open || (len == 0 && !resuming) {
            return;
        }
        connection.active = self.now;
        let (mut unused, input) = (std::mem::take(&mut connection.unused), std::mem::take(&mut self.input));
        self.counters().bytes_in.add(len);
        if unused.is_empty() {
            let used = self.give_turn(key, Cue::Input(&input[..len]));
            unused.extend_from_slice(&input[used..len]);
        } else {
            unused.extend_from_slice(&input[..len]);
            let used = self.give_turn(key, Cue::Input(&unused));
            if used > 0 {
                unused = unused[used..].into();
            }
        }
        self.input = input;
        if self.connections[key].phase == Phase::Open {
            self.connections[key].unused = unused;
            self.count_input(key);
        }
    }

    pub(super) fn bring_news(&mut self, key: usize, wait: u64, polled: &Polled) {
        if self
            .connections
            .get(key)
            .and_then(|connection| connection.wait.as_ref())
            .is_some_and(|own| own.number == wait)
        {
            self.interrupt(key, Cue::News(polled));
        }
    }

    /// Gives a session a turn that its own input did not cause. That ends its wait and its alarm.
    pub(super) fn interrupt(&mut self, key: usize, cue: Cue<'_>) {
        self.set_deadline(key, Timer::Alarm, None);
        // Kept until the session has acted, so that the channel cannot retire under its cursor.
        let wait = self.connections[key].wait.take();
        self.waiting -= usize::from(wait.is_some());
        self.give_turn(key, cue);
        self.connections[key].unfinished |= wait.is_some();
        // Not written now: thousands can be due at once, and the sweep takes turns with input.
        self.fanout.enqueue(key);
        self.list(key);
    }

    /// Returns how much of its input the session used.
    pub(super) fn give_turn(&mut self, key: usize, cue: Cue<'_>) -> usize {
        let Some(mut session) = self.connections[key].session.take() else { return 0 };
        let mut client = Client {
            index: self.index,
            key,
            server: &self.server,
            connections: &mut self.connections,
            fanout: &mut self.fanout,
            out: &mut self.replies,
            closing: false,
            turn: Turn::default(),
        };
        let Ok(used) = catch_unwind(AssertUnwindSafe(|| session.act(&mut client, cue))) else {
            self.counters().panics.add(1);
            log_limited!(Error, "closing {}, because serving it panicked", self.connections[key].wire.peer());
            self.replies.clear();
            self.waiting += usize::from(self.connections[key].wait.is_some());
            self.fanout.cut_short(key, Loss::Killed);
            self.begin_closing(key);
            return 0;
        };
        client.end_turn();
        let Client { closing, turn, .. } = client;
        self.replies.shrink_to(READ_BYTES);
        let connection = &mut self.connections[key];
        connection.session = Some(session);
        connection.unfinished |= turn.yielded;
        self.waiting += usize::from(connection.wait.is_some());
        if turn.published > 0 {
            let earlier = if connection.published.0 == self.throttle.spell { connection.published.1 } else { 0 };
            connection.published = (self.throttle.spell, earlier.saturating_add(turn.published));
            self.throttle.trickled += if self.throttle.congested { turn.published } else { 0 };
            self.server.pressure.add_published(self.index, turn.published);
            self.feel_pressure();
        }
        if let Some(alarm) = turn.alarm {
            self.set_deadline(key, Timer::Alarm, alarm);
        }
        if let Some(expiry) = turn.expiry {
            self.set_deadline(key, Timer::Expiry, expiry);
        }
        if let Some(errand) = turn.errand {
            self.begin_errand(key, errand);
        }
        if closing {
            self.begin_closing(key);
        }
        used
    }

    pub(super) fn feel_pressure(&mut self) {
        let (throttle, congested) = (&mut self.throttle, self.server.pressure.is_congested(self.index));
        if std::mem::replace(&mut throttle.congested, congested) && !congested {
            (throttle.spell, throttle.trickled) = (throttle.spell + 1, 0);
            self.ready.extend(throttle.paused.drain(..));
        }
    }
}
