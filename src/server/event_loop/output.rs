//! Encoding what is new, and the sweep that writes it.

use super::connection::{Held, State};
use super::input::InputTime;
use super::timers::Timer;
use super::{EventLoop, Stage};
use crate::server::net::LOOK_AFTER;
use crate::server::session::Cue;
use std::time::{Duration, Instant};

/// A sweep makes this many writes, or writes this many bytes, before it looks at the time.
const LEAST_WRITES: usize = 4;
const LEAST_BYTES: usize = 256 << 10;
const ENCODED_PER_TURN: usize = 1 << 20;
/// Until a round is this old, publishes may take longer than the writes, which makes the writes larger.
const PATIENCE: Duration = Duration::from_millis(25);

/// One pass over the waiting connections, after which every socket has been offered what there was at its start.
pub(super) struct Round {
    start: Instant,
    /// The total of the gauge of deliveries that had been encoded at its start.
    total: u64,
    /// The same for the next round.
    next_total: u64,
}

impl Round {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), total: 0, next_total: 0 }
    }
}

impl EventLoop {
    pub(super) fn owes_report(&self) -> bool {
        let pressure = self.shared.services.sequencer.pressure();
        self.round.total != self.round.next_total
            || pressure.read.is_asked(self.index)
            || pressure.offered.is_asked(self.index)
    }

    /// Returns whether that was all there is.
    pub(super) fn encode(&mut self) -> bool {
        let pressure = self.shared.services.sequencer.pressure();
        let totals = (pressure.read.total(), pressure.offered.total());
        let is_done = self.delivery.encode(ENCODED_PER_TURN);
        if is_done {
            pressure.read.report(self.index, totals.0);
            self.round.next_total = totals.1;
        }
        is_done
    }

    /// Tells the connections that were waiting for what has been encoded.
    pub(super) fn bring_news(&mut self) {
        if !self.awaiting_encoding.is_empty() {
            self.delivery.catch_up();
        }
        while let Some((_, key)) = self.awaiting_encoding.pop_front_if(|first| self.delivery.has_encoded(first.0)) {
            self.list(key);
        }
        while let Some((key, news)) = self.delivery.next_news() {
            self.interrupt(key, Cue::PollEnded(news.as_deref()));
        }
        while let Some(cut_off) = self.delivery.next_cut_off() {
            self.tell_of_loss(&cut_off);
        }
    }

    /// Writes to the next connections, for about as long as the input has taken.
    pub(super) fn sweep(&mut self, input: &InputTime) {
        if self.delivery.is_round_over() {
            (self.round.start, self.round.total) = (self.now, self.round.next_total);
            self.delivery.begin_round();
        }
        let share = if self.now - self.round.start > PATIENCE { input.all } else { input.without_publishes };
        let (end, mut bytes) = (self.now + input.all + share, 0);
        for writes in 0.. {
            if (writes >= LEAST_WRITES || bytes >= LEAST_BYTES) && (share.is_zero() || Instant::now() >= end) {
                break;
            }
            let Some((key, is_owed)) = self.delivery.next_turn() else { break };
            bytes += self.write(key);
            if is_owed {
                self.delivery.keep_in_round(key);
            }
        }
        if self.delivery.is_round_over() {
            self.shared.services.sequencer.pressure().offered.report(self.index, self.round.total);
        }
    }

    /// On a quiet loop, a message for one subscriber need not wait for its publisher's reply.
    pub(super) fn deliver_first(&mut self) {
        if self.ready.is_empty() && self.delivery.waiting() == 0 && self.encode() && self.delivery.waiting() == 1 {
            self.sweep(&InputTime::default());
        }
    }

    /// Writes once to a connection, which may be gone on return. Returns the bytes written.
    pub(super) fn write(&mut self, key: usize) -> usize {
        let Some(connection) = self.connections.get_mut(key) else { return 0 };
        let link = &mut connection.link;
        let flushed = if link.wire.unsent() > 0 { link.wire.flush() } else { Ok(()) };
        let written = flushed.and_then(|()| self.delivery.write(key, |slices| link.wire.write(slices)));
        let has_failed = written.is_err();
        let written = written.unwrap_or_else(|_| {
            // It has gone, but what it published before that is still there to read.
            link.note_readable(true);
            self.delivery.abandon(key);
            0
        });
        let held = Held { output: link.wire.unsent(), ..connection.held };
        self.budget.replace(key, std::mem::replace(&mut connection.held, held), held);
        if written > 0 {
            link.written = self.now;
            self.shared.services.metrics.loops[self.index].bytes_out.add(written);
        }
        if written > 0 && !connection.deadlines.has(Timer::Liveness) {
            self.set_deadline(key, Timer::Liveness, Some(self.now + LOOK_AFTER));
        }
        match self.connections[key].state {
            State::Open(_) if matches!(self.stage, Stage::Closing(_)) && !self.delivery.is_behind(key) => {
                self.dismiss(key, None)
            }
            State::Open(_) => {}
            _ if self.delivery.is_drained(key) && (held.output == 0 || has_failed) => self.linger(key),
            _ => {}
        }
        self.list(key);
        written
    }
}
