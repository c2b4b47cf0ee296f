//! Reading from connections, and giving their protocols turns.

use super::connection::{Input, State};
use super::timers::Timer;
use super::{EventLoop, Stage};
use crate::server::session::{Cue, Session, Transport, Turn, Wait};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

pub(super) const READ_BYTES: usize = 128 << 10;
/// A connection that has sent this much at once is heavy.
const HEAVY_BYTES: usize = 4096;
/// Reads are this short while light connections are active, which keeps their wait short.
const SHORT_READ: usize = 16 << 10;
/// Light connections count as active for this long after one was served.
const COMPANY: Duration = Duration::from_millis(100);
/// How long the light connections are served in one turn of the loop, and then the heavy ones.
const SLICES: [Duration; 2] = [Duration::from_millis(1), Duration::from_micros(200)];
/// A connection's input waits while it has this many replies pending, or this many bytes in them.
const MAX_PENDING: (usize, usize) = (32, 1 << 20);

/// The connections with input to act on: the light ones, and the heavy ones.
#[derive(Default)]
pub(super) struct Ready([VecDeque<usize>; 2]);

impl Ready {
    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().all(VecDeque::is_empty)
    }
}

/// How long one turn of the loop has spent on input.
#[derive(Default)]
pub(super) struct InputTime {
    pub(super) all: Duration,
    /// On input that published nothing.
    pub(super) without_publishes: Duration,
}

impl EventLoop {
    /// Puts a connection on a list to be served, if there is a reason to.
    #[inline]
    pub(super) fn list(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.link.is_unfinished |= connection.peer.try_end_wait(&self.delivery, key);
        let is_due = match connection.peer.wait() {
            Wait::None => connection.link.has_unread_input(),
            Wait::Poll => connection.link.has_hung_up,
            Wait::Replies | Wait::Messages(_) => false,
        };
        if is_due && !std::mem::replace(&mut connection.link.is_listed, true) {
            self.ready.0[usize::from(connection.is_heavy)].push_back(key);
        }
    }

    /// Takes connections that were listed, and have been put off, back.
    pub(super) fn relist(&mut self, keys: Vec<usize>) {
        for key in keys {
            if let Some(connection) = self.connections.get(key) {
                self.ready.0[usize::from(connection.is_heavy)].push_back(key);
            }
        }
    }

    pub(super) fn serve_ready(&mut self) -> InputTime {
        let (mut time, mut last) = (InputTime::default(), self.now);
        for (list, slice) in SLICES.into_iter().enumerate() {
            let end = time.all + slice;
            for _ in 0..self.ready.0[list].len() {
                let Some(key) = self.ready.0[list].pop_front_if(|_| time.all < end) else { break };
                let has_published = self.serve(key);
                self.keep_budget();
                let now = Instant::now();
                let took = now - std::mem::replace(&mut last, now);
                time.all += took;
                time.without_publishes += if has_published { Duration::ZERO } else { took };
            }
        }
        time
    }

    /// Reads once from a connection, acts on it, and answers. Returns whether it has published.
    fn serve(&mut self, key: usize) -> bool {
        let Some(connection) = self.connections.get_mut(key).filter(|it| it.link.is_listed) else { return false };
        let (peer, mut room) = (&connection.peer, READ_BYTES);
        if connection.is_open() {
            let (pending, unread) = (peer.pending(), self.delivery.outbox_bytes(key));
            if self.stage != Stage::Serving {
                return false;
            }
            if peer.wait() == Wait::Poll && connection.link.has_hung_up {
                // Nobody is left to wait for.
                connection.link.is_listed = false;
                self.begin_closing(key);
                self.write(key);
                return false;
            }
            let asks_too_fast = pending.0 >= MAX_PENDING.0
                || pending.1 >= MAX_PENDING.1
                || unread > self.shared.services.max_unread(peer.rights());
            if peer.wait() != Wait::None || asks_too_fast {
                // The next write to it, or answer for it, lists it again.
                connection.link.is_listed = false;
                self.delivery.reschedule(key);
                return false;
            }
            let allowed = self.throttle.room(key, &connection.usage, connection.held.input);
            let Some(allowed) = allowed.and_then(|allowed| Some(allowed.min(self.room_to_read(key)?))) else {
                self.delivery.reschedule(key);
                return false;
            };
            room = room.min(allowed).min(self.longest_read(key));
        }
        self.connections[key].link.is_listed = false;
        let before = self.published;
        self.read_and_act(key, room);
        let has_published = self.published != before;
        if has_published && self.connections.get(key).is_some_and(|connection| connection.link.is_unfinished) {
            // It is in the middle of a pipeline. One write will do for the replies to all of that.
            self.list(key);
            if self.connections[key].link.is_listed {
                return true;
            }
        } else if has_published {
            self.deliver_first();
        }
        self.write(key);
        has_published
    }

    fn longest_read(&self, key: usize) -> usize {
        match self.light_served {
            // A long request takes no turn until it is whole.
            _ if self.connections[key].unused.len() > SHORT_READ => READ_BYTES,
            Some((other, at)) if other != key && self.now < at + COMPANY => SHORT_READ,
            _ => READ_BYTES,
        }
    }

    fn read_and_act(&mut self, key: usize, room: usize) {
        let connection = &mut self.connections[key];
        let is_resuming = std::mem::take(&mut connection.link.is_unfinished);
        let len = if is_resuming { 0 } else { connection.link.read(&mut self.input[..room]) };
        if connection.link.input == Input::Ended {
            return self.begin_closing(key);
        }
        if !connection.is_open() || (len == 0 && !is_resuming) {
            return;
        }
        if !is_resuming {
            connection.peer.note_input();
        }
        (connection.link.active, connection.is_heavy) = (self.now, len + connection.unused.len() >= HEAVY_BYTES);
        if !connection.is_heavy {
            self.light_served = Some((key, self.now));
        }
        let (mut unused, input) = (std::mem::take(&mut connection.unused), std::mem::take(&mut self.input));
        self.counters().bytes_in.add(len);
        if unused.is_empty() {
            let used = self.give_turn(key, Cue::Input(&input[..len]));
            unused.extend_from_slice(&input[used..len]);
        } else {
            unused.extend_from_slice(&input[..len]);
            let used = self.give_turn(key, Cue::Input(&unused));
            unused.drain(..used);
            // The room is kept only while more is coming, which spares a row of large requests their growing.
            if unused.capacity() > 2 * unused.len()
                && (unused.is_empty() || !self.connections[key].link.has_unread_input())
            {
                unused.shrink_to_fit();
            }
        }
        self.input = input;
        if self.connections[key].is_open() {
            self.connections[key].unused = unused;
            self.count_input(key);
        }
    }

    /// Gives a protocol a turn that its own input did not cause.
    pub(super) fn interrupt(&mut self, key: usize, cue: Cue<'_>) {
        if matches!(cue, Cue::PollEnded(_)) {
            self.set_deadline(key, Timer::Poll, None);
            self.connections[key].peer.end_wait();
            self.connections[key].link.is_unfinished = true;
            self.give_turn(key, cue);
            // Only now, so that the channel cannot retire under the poll's cursor.
            self.delivery.end_poll(key);
        } else {
            self.give_turn(key, cue);
        }
        // Not written now: thousands can be due at once, and the sweep takes turns with input.
        self.delivery.reschedule(key);
        if self.connections[key].is_open() { self.list(key) } else { _ = self.write(key) }
    }

    /// Returns how much of its input the protocol used.
    pub(super) fn give_turn(&mut self, key: usize, cue: Cue<'_>) -> usize {
        let connection = &mut self.connections[key];
        let State::Open(protocol) = &mut connection.state else { return 0 };
        let (place, delivery) = ((&self.shared.services, self.index), (&mut self.delivery, key));
        let mut session = Session::new(place, delivery, &mut connection.peer, &connection.link, &mut self.replies);
        let outcome = catch_unwind(AssertUnwindSafe(|| (protocol.act(&mut session, cue), session.end_turn())));
        let Ok((used, turn)) = outcome else {
            self.counters().panics.add(1);
            log_limited!(Error, "closing {}, because serving it panicked", self.connections[key].link.wire.peer());
            self.replies.clear();
            self.delivery.end_reply();
            self.delivery.abandon(key);
            self.begin_closing(key);
            return 0;
        };
        self.replies.shrink_to(READ_BYTES);
        self.carry_out(key, turn);
        used
    }

    fn carry_out(&mut self, key: usize, turn: Turn) {
        let (connection, sequencer) = (&mut self.connections[key], &self.shared.services.sequencer);
        connection.link.is_unfinished |= turn.has_yielded;
        connection.is_heavy |= turn.has_yielded;
        if let Wait::Messages(cursor) = connection.peer.wait()
            && !self.delivery.has_encoded(cursor)
        {
            self.awaiting_encoding.push_back((cursor, key));
        }
        if turn.load.bytes > 0 {
            self.published += 1;
            sequencer.add_load(self.index, turn.load);
            let released =
                self.throttle.charge(&mut connection.usage, turn.load, sequencer.pressure().congestion(self.index));
            self.relist(released);
        }
        for (timer, change) in
            [(Timer::Alarm, turn.alarm), (Timer::Expiry, turn.expiry), (Timer::Poll, turn.poll_end.map(Some))]
        {
            change.inspect(|&deadline| self.set_deadline(key, timer, deadline));
        }
        if !turn.requests.is_empty() {
            self.send_requests(key, turn.requests);
        }
        if turn.is_closing {
            self.begin_closing(key);
        }
    }
}
