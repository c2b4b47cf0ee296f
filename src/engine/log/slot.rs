//! The word on which appends, fences and closing all compete.

use crate::engine::Timestamp;

/// Bits of a record's offset, which counts 8-byte words.
pub(super) const OFFSET_BITS: u32 = 14;
/// A message can be this many nanoseconds, about three days, later than its segment's start.
pub(super) const MAX_DELAY: u64 = (1 << 48) - 1;

const FILLED: u64 = 1 << 63;
const MESSAGE: u64 = FILLED;
const LINK: u64 = FILLED | 1 << 62;

/// A slot starts `Open`. It may be fenced any number of times, and is then filled once, for good.
///
/// ```text
/// 0  floor:63             Open
/// 10 delay:48 offset:14   Message
/// 11 address / 4:62       Link, or Closed if that is 0
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Slot {
    /// Empty. Whatever fills it must be later than `floor`.
    Open { floor: Timestamp },
    /// A message `delay` after the segment's start, whose record is at `offset`.
    Message { delay: u64, offset: usize },
    /// The log goes on in the segment at `address`.
    Link { address: usize },
    /// The log has ended, and the channel is light again.
    Closed,
}

impl Slot {
    #[inline(always)]
    pub(super) fn pack(self) -> u64 {
        match self {
            Self::Open { floor } => floor & !FILLED,
            Self::Message { delay, offset } => MESSAGE | delay << OFFSET_BITS | offset as u64,
            Self::Link { address } => LINK | address as u64 >> 2,
            Self::Closed => LINK,
        }
    }

    #[inline(always)]
    pub(super) fn unpack(word: u64) -> Self {
        if word & LINK == MESSAGE {
            let offset = (word & ((1 << OFFSET_BITS) - 1)) as usize;
            Self::Message { delay: word >> OFFSET_BITS & MAX_DELAY, offset }
        } else if word & FILLED == 0 {
            Self::Open { floor: word }
        } else if word == LINK {
            Self::Closed
        } else {
            Self::Link { address: (word << 2) as usize }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extremes_survive_packing() {
        for slot in [
            Slot::Open { floor: 0 },
            Slot::Open { floor: i64::MAX as u64 },
            Slot::Message { delay: 0, offset: 0 },
            Slot::Message { delay: MAX_DELAY, offset: (1 << OFFSET_BITS) - 1 },
            Slot::Link { address: 8 },
            Slot::Link { address: usize::MAX - 7 },
            Slot::Closed,
        ] {
            assert_eq!(Slot::unpack(slot.pack()), slot);
        }
    }
}
