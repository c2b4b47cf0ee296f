//! Tells which messages are among the newest so many bytes, whatever channels they are on.
//!
//! Pushers report their bytes now and then. Each time that the total passes a *step*, the timestamp of
//! that moment goes into a ring.

use super::Timestamp;
use super::sync::{AtomicU64, MODEL_CHECKING, SeqCst};

const STEPS_IN_THE_LIMIT: usize = if MODEL_CHECKING { 4 } else { 128 };
/// A quarter of the limit, and one step for the bytes that are reported late.
pub(crate) const PROTECTED_STEPS: u64 = STEPS_IN_THE_LIMIT as u64 / 4 + 1;
const RING: u64 = 2 * PROTECTED_STEPS;

pub(crate) struct Odometer {
    step: u64,
    /// A pusher reports once it has this many bytes.
    pub(crate) report_bytes: usize,
    total: AtomicU64,
    marks: [AtomicU64; RING as usize],
}

impl Odometer {
    pub(crate) fn new(max_memory: usize) -> Self {
        let step = max_memory / STEPS_IN_THE_LIMIT;
        let (report_bytes, marks) = ((step / 16).min(16 << 10), std::array::from_fn(|_| AtomicU64::new(0)));
        Self { step: step as u64, report_bytes, total: AtomicU64::new(0), marks }
    }

    /// Adds bytes whose last message has `timestamp`.
    pub(crate) fn report(&self, bytes: usize, timestamp: Timestamp) {
        let before = self.total.fetch_add(bytes as u64, SeqCst);
        for step in (before / self.step + 1..=(before + bytes as u64) / self.step).rev().take(RING as usize) {
            self.marks[(step % RING) as usize].fetch_max(timestamp, SeqCst);
        }
    }

    /// At least `steps` of bytes were pushed after every message that is earlier than this.
    pub(crate) fn before(&self, steps: u64) -> Timestamp {
        loop {
            let Some(step) = (self.total.load(SeqCst) / self.step).checked_sub(steps) else { return 0 };
            // A mark that a stalled pusher has yet to write is too early, which is safe.
            let mark = self.marks[(step % RING) as usize].load(SeqCst);
            if self.total.load(SeqCst) / self.step < step + RING {
                return mark;
            }
        }
    }
}
