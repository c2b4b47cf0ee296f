//! The engine's time.
//!
//! Timestamps order one channel through its log. Across channels they keep one rule: a push that
//! starts after another has returned gets a later timestamp. Readers merge channels by it.
//!
//! The system clock in nanoseconds keeps the rule with no shared write, as long as a timestamp
//! is just a clock reading. One that runs ahead of the clock (in a batch, or after a lost race)
//! is recorded in `floor`, which every push reads. With a coarser tick or an injected clock,
//! readings can tie, so every timestamp is recorded.

use super::sync::{AtomicU64, SeqCst, per_thread};
use super::{Config, Timestamp, sys};
use crossbeam_utils::CachePadded;
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A source of time, for tests and for engines whose order is decided elsewhere.
pub trait Clock: Send + Sync {
    /// Nanoseconds since the Unix epoch, above 0 and below 2⁶³. It may stand still, but never go back.
    fn now(&self) -> u64;
}

per_thread! {
    /// Keeps one thread's readings distinct on hardware whose clock moves in long steps.
    static LAST_READING: Cell<u64> = Cell::new(0);
}

/// The latest timestamp of the ended engines that could run ahead of the clock.
static ENDED_AT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

pub(crate) struct Timeline {
    injected: Option<Arc<dyn Clock>>,
    /// The wall clock is read once, for this. A later step changes neither order nor age.
    wall_minus_monotonic: u64,
    tick: u64,
    readings_can_tie: bool,
    /// Timestamps are decided elsewhere. See `replica`.
    pub(crate) is_assigned: bool,
    /// Any channel may lack messages from before this time.
    pub(crate) lost_before: AtomicU64,
    floor: CachePadded<AtomicU64>,
}

/// A pusher's view of the time.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) clock: u64,
    /// The least timestamp that the message may have.
    pub(crate) earliest: Timestamp,
}

impl Timeline {
    pub(crate) fn new(config: &Config) -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos);
        let tick = nanos(config.tick);
        let timeline = Self {
            injected: config.clock.clone(),
            wall_minus_monotonic: wall.wrapping_sub(sys::monotonic_nanos()),
            tick,
            readings_can_tie: tick > 1 || config.clock.is_some(),
            is_assigned: false,
            lost_before: AtomicU64::new(0),
            floor: AtomicU64::new(0).into(),
        };
        // Above `OLDEST`, whatever the clock says.
        timeline.raise(timeline.clock().max(tick));
        if timeline.can_run_ahead() {
            timeline.raise(timeline.after(ENDED_AT.load(SeqCst)));
        }
        timeline
    }

    /// Whether pushes can come faster than the system clock ticks.
    fn can_run_ahead(&self) -> bool {
        self.tick > 1 && self.injected.is_none()
    }

    /// The clock, rounded down to a tick.
    #[inline]
    pub(crate) fn clock(&self) -> u64 {
        self.round_down(match &self.injected {
            Some(clock) => clock.now(),
            None => sys::monotonic_nanos().wrapping_add(self.wall_minus_monotonic),
        })
    }

    #[inline]
    fn round_down(&self, time: u64) -> u64 {
        // A division by a constant is several times faster.
        match self.tick {
            1 => time,
            1000 => time - time % 1000,
            tick => time - time % tick,
        }
    }

    /// The first tick after `time`.
    #[inline]
    pub(crate) fn after(&self, time: u64) -> Timestamp {
        self.round_down(time) + self.tick
    }

    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        let clock = self.clock();
        let mut earliest = clock.max(self.floor.load(SeqCst) + self.tick);
        if !self.readings_can_tie {
            let reading = clock.wrapping_sub(self.wall_minus_monotonic);
            if LAST_READING.with(|last| last.replace(reading)) == reading {
                earliest = earliest.max(clock + 1);
            }
        }
        Stamp { clock, earliest }
    }

    /// Ends a push that was given `timestamp`.
    #[inline]
    pub(crate) fn record(&self, stamp: Stamp, timestamp: Timestamp) {
        if self.readings_can_tie || timestamp > stamp.clock {
            self.raise(timestamp);
        }
    }

    /// Makes every push that starts from now on later than `timestamp`.
    pub(crate) fn raise(&self, timestamp: Timestamp) {
        if timestamp > self.floor.load(SeqCst) {
            self.floor.fetch_max(self.round_down(timestamp), SeqCst);
        }
    }

    /// A timestamp that every push which starts from now on exceeds.
    #[inline]
    pub(crate) fn settled(&self) -> Timestamp {
        self.clock().saturating_sub(self.tick).max(self.floor.load(SeqCst))
    }

    /// Whether any channel may lack messages after the cursor `since`.
    pub(crate) fn has_lost_since(&self, since: Timestamp) -> bool {
        self.is_assigned && since < self.lost_before.load(SeqCst)
    }

    /// A timestamp that no push which has returned exceeds.
    pub(crate) fn latest(&self) -> Timestamp {
        self.clock().max(self.floor.load(SeqCst))
    }
}

impl Drop for Timeline {
    /// So that the next engine takes this one's cursors for old, and never for its own.
    fn drop(&mut self) {
        if self.can_run_ahead() {
            ENDED_AT.fetch_max(self.floor.load(SeqCst), SeqCst);
        }
    }
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
