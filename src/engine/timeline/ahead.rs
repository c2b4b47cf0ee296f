//! Tells the real age of timestamps that ran ahead of the clock.
//!
//! The clock is cut into short periods. For each period in which timestamps were well ahead, a mark
//! says how far they had come before it.

use crate::engine::Timestamp;
use crate::engine::sync::{AtomicU64, OrderedMap, SeqCst};

/// Nanoseconds by which a timestamp can be ahead and still pass for its message's time.
const TOLERANCE: u64 = 1 << 20;
const PERIOD: u64 = 1 << 23;

#[derive(Default)]
pub(super) struct Ahead {
    /// The latest timestamp that was well ahead.
    reached: AtomicU64,
    /// By period: what `reached` was before it.
    marks: OrderedMap<u64, Timestamp>,
    /// The latest period that has a mark.
    marked: AtomicU64,
}

impl Ahead {
    /// `reading` is the pusher's, which is stale if the pusher has stalled. So the clock is read again before it counts.
    #[inline]
    pub(super) fn note(&self, reading: u64, timestamp: Timestamp, read_clock: impl FnOnce() -> u64) {
        let clock = if timestamp > reading + TOLERANCE { read_clock() } else { reading };
        if timestamp > clock + TOLERANCE {
            let period = clock / PERIOD;
            if self.marked.load(SeqCst) < period {
                self.marks.insert(period, self.reached.load(SeqCst));
                self.marked.fetch_max(period, SeqCst);
            }
            self.reached.fetch_max(timestamp, SeqCst);
        }
    }

    /// A timestamp that had been given out when the clock showed `clock`, or 0.
    pub(super) fn reached_by(&self, clock: u64) -> Timestamp {
        // First, because a pusher makes its mark before it raises this.
        let reached = self.reached.load(SeqCst);
        if reached <= clock {
            return 0;
        }
        self.marks.at_or_after(&(clock / PERIOD)).map_or(reached, |mark| *mark.value())
    }

    pub(super) fn forget_before(&self, clock: u64) {
        while let Some(mark) = self.marks.at_or_after(&0).filter(|mark| *mark.key() < clock / PERIOD) {
            mark.remove();
        }
    }
}
