//! How large the next segment is, and how it is divided between slots and records.

use super::segment::{Lease, record_words};
use crate::engine::pool::FULL_WORDS;
use crate::engine::sync::MODEL_CHECKING;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// Messages that it can hold.
    pub(super) capacity: usize,
    /// Words for their records.
    pub(super) room: usize,
}

/// What the channel's owner knows about how much room is worth taking.
pub(crate) struct Growth {
    /// A segment that filled within this many nanoseconds is followed by a larger one.
    pub(crate) quick: u64,
    /// What is known to be coming.
    pub(crate) expected_bytes: usize,
    /// No segment is made larger than this, unless one message needs it.
    pub(crate) max_bytes: usize,
}

const LEAST_WORDS: usize = 16;

impl Shape {
    /// A segment that holds nothing. It is the end of a log whose messages are all gone.
    pub(super) const STUB: Self = Self { capacity: 0, room: 0 };

    /// The shape that follows `last`, for a first message of `len` bytes pushed at `now`.
    pub(super) fn after(last: &Lease, len: usize, now: u64, growth: Growth) -> Self {
        let record = record_words(len);
        if MODEL_CHECKING {
            return Self { capacity: 2, room: 2 * record };
        }
        let (count, used) = last.usage();
        let filled = (count + used).next_power_of_two();
        let wanted = if now.saturating_sub(last.start()) < growth.quick { filled * 2 } else { filled / 2 };
        let most = 1 << (growth.max_bytes / 8).clamp(LEAST_WORDS, FULL_WORDS).ilog2();
        let words = wanted.max((growth.expected_bytes / 8).next_power_of_two()).clamp(LEAST_WORDS, most);
        if record > words / 8 {
            // Few fit, so a round size would waste much. One spare slot takes a small straggler.
            let capacity = (words / (record + 1)).max(1);
            return Self { capacity: capacity + 1, room: capacity * record + (record / 16).min(64) };
        }
        let typical = (used + record) / (count + 1);
        let capacity = (words / (typical + 1)).clamp(4, words / 2);
        Self { capacity, room: words - capacity - 1 }
    }
}
