//! The word on which a channel's appends, fences, promotion and closing all compete.
//!
//! ```text
//! 0 floor:63  charged:1 newest:54 end:9    Light
//! 1 0:63      address:64                   Heavy, or Closed if that is 0
//! ```
//!
//! `newest` links to the last message, and `end` is the low bits of how many there have been. The next
//! message must be later than `floor`. The word never has the same value twice, so
//! a pusher whose swap succeeds has chosen its timestamp after every append and fence.
//!
//! `charged` says that the record counts against the memory limit, as it does while it has light messages.
//!
//! A second word, `gone`, says how many of the oldest messages have left. It moves on before their
//! memory is freed, so a link that leads nowhere is always explained there.

use super::Channel;
use crate::engine::Timestamp;
use crate::engine::heavy::Heavy;
use crate::engine::light::Link;
use crate::engine::sync::{Relaxed, SeqCst};
use crossbeam_epoch::Guard;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::{ptr, sync::Arc};

const END_BITS: u32 = 9;
const END: u64 = (1 << END_BITS) - 1;
pub(crate) const LINK_BITS: u32 = 63 - END_BITS;
const CHARGED: u128 = 1 << 63;
/// Fewer than `end` can tell apart.
pub(crate) const MAX_LIGHT_MESSAGES: usize = 256;
const CLOSED: u128 = 1 << 127;

pub(crate) enum Head<'g> {
    Light(Chain),
    Heavy(HeavyRef<'g>),
    Closed,
}

/// A light channel at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Chain {
    word: u128,
    pub(crate) gone: Gone,
}

/// The messages that have left a channel.
#[derive(Clone, Copy)]
pub(crate) struct Gone {
    /// The last one's timestamp. With none, earlier lives of the name had no message after this.
    pub(crate) time: Timestamp,
    /// How many there are.
    pub(crate) sequence: u64,
}

impl Gone {
    pub(super) fn pack(self) -> u128 {
        u128::from(self.time) << 64 | u128::from(self.sequence)
    }

    fn unpack(word: u128) -> Self {
        Self { time: (word >> 64) as u64, sequence: word as u64 }
    }

    /// The count of messages whose low bits are `sequence`, for a message that has not left.
    #[inline]
    pub(crate) fn extend(self, sequence: u32) -> u64 {
        self.sequence + u64::from(sequence.wrapping_sub(self.sequence as u32))
    }

    /// The last one's timestamp, or 0.
    pub(crate) fn previous(self) -> Timestamp {
        if self.sequence == 0 { 0 } else { self.time }
    }
}

fn light(floor: Timestamp, newest: Link, end: u64) -> u128 {
    u128::from(floor) << 64 | u128::from(newest << END_BITS | end & END)
}

impl Chain {
    #[inline(always)]
    pub(crate) fn floor(&self) -> Timestamp {
        (self.word >> 64) as u64
    }

    #[inline(always)]
    pub(crate) fn newest(&self) -> Link {
        (self.word & !CHARGED) as u64 >> END_BITS
    }

    #[inline(always)]
    pub(crate) fn is_charged(&self) -> bool {
        self.word & CHARGED != 0
    }

    /// How many messages it has now.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        ((self.word as u64).wrapping_sub(self.gone.sequence) & END) as usize
    }

    /// How many it has had.
    #[inline(always)]
    pub(crate) fn end(&self) -> u64 {
        self.gone.sequence + self.len() as u64
    }
}

/// The head's own count of a heavy log, lent while the thread is pinned.
pub(crate) struct HeavyRef<'g>(ManuallyDrop<Arc<Heavy>>, PhantomData<&'g Heavy>);

impl std::ops::Deref for HeavyRef<'_> {
    type Target = Arc<Heavy>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Heavy> {
        &self.0
    }
}

fn heavy_word(heavy: &Arc<Heavy>) -> u128 {
    CLOSED | Arc::as_ptr(heavy).expose_provenance() as u128
}

/// # Safety
/// `word` is from `heavy_word`, and a count of that `Arc` is the caller's to use.
#[inline(always)]
unsafe fn heavy_of(word: u128) -> Arc<Heavy> {
    // SAFETY: the caller's promise.
    unsafe { Arc::from_raw(ptr::with_exposed_provenance(word as usize)) }
}

/// The log in `word`, which was loaded from a head under the guard.
#[inline(always)]
fn lend(word: u128, _: &Guard) -> Option<HeavyRef<'_>> {
    // SAFETY: the head's count is given up through the epoch collector, and we are pinned.
    (word > CLOSED).then(|| HeavyRef(ManuallyDrop::new(unsafe { heavy_of(word) }), PhantomData))
}

impl Channel {
    #[inline(always)]
    pub(crate) fn head<'g>(&'g self, guard: &'g Guard) -> Head<'g> {
        let mut word = self.head.load(SeqCst);
        while word < CLOSED {
            let chain = Chain { word, gone: self.gone() };
            // `end` can only be told from a `gone` of the same moment.
            word = self.head.load(SeqCst);
            if word == chain.word {
                return Head::Light(chain);
            }
        }
        lend(word, guard).map_or(Head::Closed, Head::Heavy)
    }

    /// Its log, if it is heavy.
    #[inline(always)]
    pub(crate) fn heavy<'g>(&'g self, guard: &'g Guard) -> Option<HeavyRef<'g>> {
        lend(self.head.load(SeqCst), guard)
    }

    #[inline(always)]
    pub(crate) fn gone(&self) -> Gone {
        Gone::unpack(self.gone.load(SeqCst))
    }

    /// A cursor before all of its messages, and after those of the name's earlier lives.
    pub(crate) fn beginning(&self) -> Timestamp {
        let gone = self.gone();
        if gone.sequence == 0 { gone.time } else { self.born.load(SeqCst).max(1) }
    }

    /// Notes that the messages up to `gone` have left. Returns how many of them is news.
    #[inline]
    pub(crate) fn note_gone(&self, gone: Gone) -> u64 {
        let later = |word| (Gone::unpack(word).time < gone.time).then_some(gone.pack());
        self.gone.fetch_update(SeqCst, SeqCst, later).map_or(0, |word| gone.sequence - Gone::unpack(word).sequence)
    }

    #[inline(always)]
    fn replace(&self, chain: &Chain, word: u128) -> bool {
        self.head.compare_exchange(chain.word, word, SeqCst, SeqCst).is_ok()
    }

    /// Makes the message at `link` the newest. Like the calls below, it fails if `chain` is out of date.
    #[inline(always)]
    pub(crate) fn append(&self, chain: &Chain, link: Link, timestamp: Timestamp) -> bool {
        self.replace(chain, light(timestamp, link, chain.end() + 1) | CHARGED)
    }

    pub(crate) fn raise_floor(&self, chain: &Chain, floor: Timestamp) -> bool {
        floor <= chain.floor() || self.replace(chain, light(floor, chain.newest(), chain.end()) | chain.word & CHARGED)
    }

    pub(crate) fn discharge(&self, chain: &Chain) -> bool {
        self.replace(chain, chain.word & !CHARGED)
    }

    pub(crate) fn close(&self, chain: &Chain) -> bool {
        self.replace(chain, CLOSED)
    }

    pub(crate) fn make_heavy(&self, chain: &Chain, heavy: &Arc<Heavy>) -> bool {
        let count = Arc::clone(heavy);
        self.replace(chain, heavy_word(heavy)).then(|| std::mem::forget(count)).is_some()
    }

    /// Replaces `heavy`, whose messages are all noted as gone, unless another thread has.
    pub(crate) fn make_light(&self, heavy: &Arc<Heavy>, floor: Timestamp, guard: &Guard) -> bool {
        let word = heavy_word(heavy);
        // No message has such a link, and it tells this word from any before the promotion.
        let empty = light(floor, 1 << (LINK_BITS - 1) | heavy.id, self.gone().sequence);
        let replaced = self.head.compare_exchange(word, empty, SeqCst, SeqCst).is_ok();
        if replaced {
            // SAFETY: the swap gave us the head's count, and only threads that are pinned now can reach it.
            unsafe { guard.defer_unchecked(move || drop(heavy_of(word))) };
        }
        replaced
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let word = self.head.load(Relaxed);
        if word > CLOSED {
            // SAFETY: the head has a count, and `&mut self` excludes every other user.
            drop(unsafe { heavy_of(word) });
        }
    }
}
