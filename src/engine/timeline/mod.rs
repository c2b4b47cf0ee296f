//! The engine's time.
//!
//! Timestamps order one channel through its log. Across channels they keep two rules. No two
//! messages have the same timestamp, so one number can be a cursor for many channels. And a push
//! that starts after another has returned gets a later timestamp, so readers can merge channels.
//!
//! The system clock in nanoseconds keeps both rules with no write that all pushers share. The
//! timestamps are dealt out to a few *lanes* by their remainder, and each pusher claims those of its
//! stripe's lane, just behind the clock. A timestamp that runs ahead of the clock (in a batch, or after a lost
//! race) is recorded in `floor`, which every push reads. With a coarser tick or an injected clock,
//! every timestamp is claimed from `floor` itself.

mod ahead;
mod burst_clock;

pub(crate) use burst_clock::BurstClock;

use super::sync::{AtomicU64, MODEL_CHECKING, Relaxed, SeqCst, monotonic_nanos, per_thread};
use super::{Config, OLDEST, Timestamp};
use ahead::Ahead;
use crossbeam_utils::CachePadded;
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A source of time, for tests and for engines whose order is decided elsewhere.
pub trait Clock: Send + Sync {
    /// Nanoseconds since the Unix epoch, above 0 and below 2⁶³. It may stand still, but never go back.
    fn now(&self) -> u64;
}

/// Also the nanoseconds between one lane's timestamps, so more lanes would put batches ahead of the clock.
const LANES: u64 = if MODEL_CHECKING { 2 } else { 8 };
/// The first stripes have a lane each, and claim with no atomic swap. The others share the rest.
const OWN_LANES: u64 = LANES / 2;
/// The most timestamps that a batch claims at once. It wastes those that it does not use.
const MOST_CLAIMED: usize = 128;

per_thread! {
    /// Keeps one thread's timestamps in order across lanes, on hardware whose clock moves in long steps.
    static LAST_READING: Cell<u64> = Cell::new(0);
}

/// The latest timestamp of the ended engines that could run ahead of the clock.
static ENDED_AT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

pub(crate) struct Timeline {
    injected: Option<Arc<dyn Clock>>,
    /// The wall clock is read once, for this. A later step changes neither order nor age.
    wall_minus_monotonic: u64,
    tick: u64,
    has_lanes: bool,
    /// Timestamps are decided elsewhere. See `replica`.
    pub(crate) is_assigned: bool,
    /// Any channel may lack messages from before this time.
    pub(crate) lost_before: AtomicU64,
    ahead: Ahead,
    floor: CachePadded<AtomicU64>,
    /// How many [`BurstClock`]s there are.
    bursts: CachePadded<AtomicU64>,
    /// The last timestamp that was claimed in each.
    lanes: [CachePadded<AtomicU64>; LANES as usize],
}

/// The timestamps of one append. They are claimed when first asked for.
pub(crate) struct Stamps<'a> {
    timeline: &'a Timeline,
    clock: u64,
    stripe: usize,
    next: Timestamp,
    /// How many are claimed, from `next` on.
    claimed: usize,
    /// How many messages still need one.
    wanted: usize,
}

impl Stamps<'_> {
    /// The next message's timestamp, which is later than `floor`.
    #[inline(always)]
    pub(crate) fn after(&mut self, floor: Timestamp) -> Timestamp {
        // No cursor is ahead of an assigned time, though a new holder may have moved the floor there.
        if self.claimed == 0 || (self.next <= floor && !self.timeline.is_assigned) {
            (self.next, self.claimed) = self.timeline.claim(self.clock, self.stripe as u64, floor, self.wanted);
        }
        self.next
    }

    /// Says that a message now has that timestamp.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.next += if self.timeline.has_lanes { LANES } else { 1 };
        (self.claimed, self.wanted) = (self.claimed - 1, self.wanted - 1);
    }

    /// Ends the append, whose last message got `timestamp`.
    #[inline(always)]
    pub(crate) fn finish(self, timestamp: Timestamp) {
        if timestamp > self.clock {
            self.timeline.raise(timestamp);
            self.timeline.ahead.note(self.clock, timestamp, || self.timeline.clock());
        }
    }
}

impl Timeline {
    pub(crate) fn new(config: &Config) -> Self {
        let wall = if MODEL_CHECKING { 1 << 40 } else { SystemTime::UNIX_EPOCH.elapsed().map_or(0, nanos) };
        let tick = nanos(config.tick);
        let timeline = Self {
            injected: config.clock.clone(),
            wall_minus_monotonic: wall.wrapping_sub(monotonic_nanos()),
            tick,
            has_lanes: tick == 1 && config.clock.is_none(),
            is_assigned: false,
            lost_before: AtomicU64::new(0),
            ahead: Ahead::default(),
            floor: AtomicU64::new(0).into(),
            bursts: Default::default(),
            lanes: Default::default(),
        };
        // Above `OLDEST`, whatever the clock says.
        timeline.raise(timeline.clock().max(tick));
        // Loom must see the same steps in every run.
        if timeline.can_run_ahead() && !MODEL_CHECKING {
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
            None => monotonic_nanos().wrapping_add(self.wall_minus_monotonic),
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
    fn after(&self, time: u64) -> Timestamp {
        self.round_down(time) + self.tick
    }

    /// The clock, for a push.
    #[inline(always)]
    fn read_clock(&self) -> u64 {
        let clock = self.clock();
        let reading = clock.wrapping_sub(self.wall_minus_monotonic);
        if self.has_lanes && reading.wrapping_sub(LAST_READING.with(|last| last.replace(reading))) <= LANES {
            self.raise(clock);
        }
        clock
    }

    /// Takes the time for an append of `count` messages, by the pusher that has `stripe`.
    #[inline(always)]
    pub(crate) fn stamps(&self, burst: Option<&BurstClock<'_>>, stripe: usize, count: usize) -> Stamps<'_> {
        let clock = match burst {
            Some(burst) => burst.next(),
            None => self.read_clock(),
        };
        Stamps { timeline: self, clock, stripe, next: 0, claimed: 0, wanted: count }
    }

    /// For the copy of a message that has `timestamp`.
    pub(crate) fn stamp_again(&self, timestamp: Timestamp) -> Stamps<'_> {
        Stamps { timeline: self, clock: timestamp, stripe: 0, next: timestamp, claimed: 1, wanted: 1 }
    }

    /// Claims at least one of the `wanted` timestamps after `floor`. Returns the first, and how many.
    #[inline(always)]
    fn claim(&self, clock: u64, stripe: u64, floor: Timestamp, wanted: usize) -> (Timestamp, usize) {
        if self.has_lanes {
            let lane = if stripe < OWN_LANES { stripe } else { OWN_LANES + stripe % (LANES - OWN_LANES) };
            let (word, count) = (&self.lanes[lane as usize], wanted.min(MOST_CLAIMED));
            let least = (clock - LANES).max(floor.max(self.floor.load(SeqCst)) + 1);
            let first = |last: u64| (least + lane.wrapping_sub(least) % LANES).max(last + LANES);
            let claim = |last| first(last) + (count as u64 - 1) * LANES;
            let last = if stripe < OWN_LANES {
                let last = word.load(Relaxed);
                word.store(claim(last), Relaxed);
                last
            } else {
                word.try_update(SeqCst, SeqCst, |last| Some(claim(last))).unwrap_or_default()
            };
            (first(last), count)
        } else if self.is_assigned {
            (self.floor.load(SeqCst) + 1, wanted)
        } else {
            let first = |last: u64| clock.max(self.after(last.max(floor)));
            let (Ok(last) | Err(last)) = self.floor.try_update(SeqCst, SeqCst, |last| Some(first(last)));
            (first(last), 1)
        }
    }

    /// Makes every push that starts from now on later than `timestamp`.
    #[inline]
    pub(crate) fn raise(&self, timestamp: Timestamp) {
        if timestamp > self.floor() {
            self.floor.fetch_max(self.round_down(timestamp), SeqCst);
        }
    }

    /// The latest time that it was raised to.
    #[inline]
    pub(crate) fn floor(&self) -> Timestamp {
        self.floor.load(SeqCst)
    }

    /// A timestamp that every push which starts from now on exceeds, even in a burst that is under way.
    #[inline]
    pub(crate) fn settled(&self) -> Timestamp {
        let time = self.clock().saturating_sub(if self.has_lanes { LANES + 1 } else { self.tick });
        if self.bursts.load(SeqCst) > 0 {
            self.raise(time);
        }
        time.max(self.floor())
    }

    /// A timestamp that no push which has returned exceeds.
    pub(crate) fn latest(&self) -> Timestamp {
        self.clock().max(self.floor())
    }

    /// Messages up to this timestamp were pushed at least `age` ago, by the clock.
    pub(crate) fn older_than(&self, age: u64) -> Timestamp {
        let then = self.clock().saturating_sub(age);
        then.max(self.ahead.reached_by(then))
    }

    /// Frees what `older_than` needs only for ages above `age`.
    pub(crate) fn forget_older_than(&self, age: u64) {
        self.ahead.forget_before(self.clock().saturating_sub(age));
    }

    /// Whether any channel may lack messages after the cursor `since`.
    pub(crate) fn has_lost_since(&self, since: Timestamp) -> bool {
        self.is_assigned && since != OLDEST && since < self.lost_before.load(SeqCst)
    }
}

impl Drop for Timeline {
    /// So that the next engine takes this one's cursors for old, and never for its own.
    fn drop(&mut self) {
        if self.can_run_ahead() {
            ENDED_AT.fetch_max(self.floor(), SeqCst);
        }
    }
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
