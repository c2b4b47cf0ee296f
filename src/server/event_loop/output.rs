//! Encoding what is new, and the sweep that writes it.

use super::EventLoop;
use crate::server::connection::{Held, Phase, Timer};
use crate::server::liveness::LOOK_AFTER;
use crate::server::protocol::Cue;

/// Input is looked at again after this many writes, or this many bytes written.
const WRITES_PER_TURN: usize = 4;
const BYTES_PER_TURN: usize = 1 << 20;
const BATCHES_PER_TURN: usize = 8;

/// One pass over the queue, after which every socket has been offered what was there at its start.
#[derive(Default)]
pub(super) struct Round {
    /// Everything published up to this total had been encoded at its start.
    total: u64,
    /// The same for the next round.
    next_total: u64,
    /// `Fanout::encoded` at its start.
    encoded: u64,
    writes_left: usize,
}

impl EventLoop {
    pub(super) fn owes_report(&self) -> bool {
        self.round.total != self.round.next_total || self.server.pressure.is_asked(self.index)
    }

    /// Returns whether more may be left.
    pub(super) fn encode(&mut self) -> bool {
        // Pushers in this process feel no back-pressure. Their excess waits in the log.
        let unsent = self.fanout.encoded - self.round.encoded;
        if unsent > 2 * self.server.pressure.window && !self.fanout.queue.is_empty() {
            return true;
        }
        let total = self.server.pressure.published();
        let limit = self.fanout.encoded + self.server.pressure.window;
        let done = (0..BATCHES_PER_TURN).any(|_| self.fanout.encoded < limit && !self.fanout.pump(None));
        if done {
            self.round.next_total = total;
        }
        !done
    }

    /// Writes to the next few connections in the queue.
    pub(super) fn sweep(&mut self) {
        let round = &mut self.round;
        if round.writes_left == 0 {
            (round.total, round.encoded, round.writes_left) =
                (round.next_total, self.fanout.encoded, self.fanout.queue.len());
        }
        let mut bytes = 0;
        for _ in 0..WRITES_PER_TURN {
            let Some(key) = self.fanout.next_in_queue() else { break };
            let queued = self.fanout.queue.len();
            bytes += self.write(key);
            // The round lasts until everyone who can take more has had all.
            let requeued = self.fanout.queue.len() > queued;
            self.round.writes_left =
                if requeued { self.fanout.queue.len() } else { self.round.writes_left.saturating_sub(1) };
            if bytes >= BYTES_PER_TURN {
                break;
            }
        }
        if self.round.writes_left == 0 {
            self.server.pressure.report(self.index, self.round.total);
        }
    }

    /// On a quiet loop, a message for one subscriber need not wait for its publisher's reply.
    pub(super) fn deliver_first(&mut self) {
        if self.ready.is_empty() && self.fanout.queue.is_empty() && !self.encode() && self.fanout.queue.len() == 1 {
            self.sweep();
        }
    }

    /// Lets one connection make its next page. More would hold up the live messages.
    pub(super) fn turn_a_page(&mut self) {
        if let Some(key) = self.drained.pop_front().filter(|&key| self.connections.contains(key)) {
            self.give_turn(key, Cue::Drained);
            self.write(key);
        }
    }

    /// Writes once to a connection. Returns the bytes written.
    pub(super) fn write(&mut self, key: usize) -> usize {
        let Some(connection) = self.connections.get_mut(key) else { return 0 };
        let flushed = if connection.wire.unsent() > 0 { connection.wire.flush() } else { Ok(()) };
        let written = flushed.and_then(|()| self.fanout.write(key, |slices| connection.wire.write(slices)));
        let failed = written.is_err();
        let written = written.unwrap_or_else(|_| {
            // It has gone, but what it published before that is still there to read.
            (connection.peer_closed, connection.readable) = (true, true);
            self.fanout.abandon(key);
            0
        });
        let held = Held { output: connection.wire.unsent(), ..connection.held };
        self.budget.replace(key, std::mem::replace(&mut connection.held, held), held);
        if written > 0 {
            connection.written = self.now;
            self.server.counters[self.index].bytes_out.add(written);
        }
        if written > 0 && connection.deadlines[Timer::Liveness as usize].is_none() {
            self.set_deadline(key, Timer::Liveness, Some(self.now + LOOK_AFTER));
        }
        let connection = &mut self.connections[key];
        if connection.awaits_drain && self.fanout.reply_lag(key) == 0 {
            connection.awaits_drain = false;
            self.drained.push_back(key);
        }
        let has_more = self.fanout.has_output(key) || connection.errand.is_some() || (held.output > 0 && !failed);
        if connection.phase != Phase::Open && !has_more {
            let was_draining = std::mem::replace(&mut connection.phase, Phase::Lingering) == Phase::Draining;
            if was_draining && connection.wire.end().is_err() { self.close(key) } else { self.linger(key) }
        }
        self.list(key);
        written
    }
}
