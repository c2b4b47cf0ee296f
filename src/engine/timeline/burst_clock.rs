//! One reading of the clock for a burst of pushes.
//!
//! A push of the burst takes its time from the one before it, so it may be behind the clock. That would
//! break the promise of [`Timeline::settled`], which therefore raises the floor while any burst is under
//! way. A burst counts itself before it reads the clock, and `settled` reads the count after the clock.
//! So either the burst's reading is the later one, or its pushes find the floor raised. A push reads the
//! floor at the point where a lone push reads the clock, so fences treat both alike.

use super::{LANES, Timeline};
use crate::engine::sync::SeqCst;
use std::cell::Cell;

/// The time of a burst. Drop it before user code can learn of the burst's timestamps.
pub(crate) struct BurstClock<'a> {
    timeline: &'a Timeline,
    /// The time of the latest push, or 0.
    time: Cell<u64>,
}

impl Timeline {
    /// Only the system clock in nanoseconds has timestamps to spare between two readings.
    pub(crate) fn burst_clock(&self) -> Option<BurstClock<'_>> {
        self.has_lanes.then(|| {
            self.bursts.fetch_add(1, SeqCst);
            BurstClock { timeline: self, time: Cell::new(0) }
        })
    }
}

impl BurstClock<'_> {
    /// The time of the next push, which is far enough on to keep the burst in order across lanes.
    #[inline(always)]
    pub(super) fn next(&self) -> u64 {
        let last = self.time.get();
        // Behind the floor, each push would have to raise it.
        let reading = if last > self.timeline.floor() { 0 } else { self.timeline.read_clock() };
        self.time.set(reading.max(last + LANES));
        self.time.get()
    }
}

impl Drop for BurstClock<'_> {
    fn drop(&mut self) {
        // Pushes are slower than their steps, but the clock may not show that yet.
        if self.timeline.clock() <= self.time.get() + LANES {
            self.timeline.raise(self.time.get());
        }
        self.timeline.bursts.fetch_sub(1, SeqCst);
    }
}
