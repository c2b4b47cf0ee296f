//! The pushes that are under way.
//!
//! A push takes a free *stripe* by announcing its channel there, and only then reads the clock. It gives
//! the stripe up when it has told the readers. Whoever reads the clock first and then looks at the
//! stripes therefore finds every push that could still land, or be noticed, behind that reading.
//! In a burst, the timeline's floor stands in for the clock (see `timeline::burst_clock`).
//!
//! A stripe also has what would otherwise be a write that pushers share: a chunk, and some counts.
#![allow(unsafe_code)]

use super::directory::Spares;
use super::light::{Chunk, Writer};
use super::log::Lease;
use super::sync::{AtomicU64, MODEL_CHECKING, OnceBox, Relaxed, Release, SeqCst, UnsafeCell, per_thread};
use crossbeam_utils::CachePadded;
use std::cell::Cell;

const BLOCK: usize = if MODEL_CHECKING { 2 } else { 4 };
const FREE: u64 = 0;
const SEALING: u64 = 1;

/// It grows to the most pushes that there have been at once.
#[derive(Default)]
pub(crate) struct Pushers {
    stripes: [CachePadded<Stripe>; BLOCK],
    more: OnceBox<Pushers>,
}

struct Stripe {
    /// The hash of a channel's name, `FREE` or `SEALING`.
    announced: AtomicU64,
    pushed: AtomicU64,
    made: AtomicU64,
    local: UnsafeCell<Local>,
}

// SAFETY: `local` belongs to the thread that took the stripe, as with a mutex.
unsafe impl Sync for Stripe {}

impl Default for Stripe {
    fn default() -> Self {
        Self {
            announced: AtomicU64::new(FREE),
            pushed: AtomicU64::new(0),
            made: AtomicU64::new(0),
            local: UnsafeCell::new(Local::default()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Local {
    pub(crate) writer: Option<Writer>,
    /// The segment of the last heavy push. If the next goes there too, it need not take a lease and give it up.
    pub(crate) segment: Option<Lease>,
    pub(crate) spares: Spares,
    /// Bytes that have been pushed, and bytes of records that have been charged, since the last report.
    pub(crate) stored: usize,
    pub(crate) charged: usize,
}

per_thread! {
    /// The stripe that this thread last found free.
    static PREFERRED: Cell<usize> = Cell::new(0);
}

/// A stripe that is taken until this is dropped.
pub(crate) struct Pusher<'a>(&'a Stripe, usize);

impl Pusher<'_> {
    #[inline(always)]
    pub(crate) fn stripe(&self) -> usize {
        self.1
    }

    #[inline(always)]
    pub(crate) fn local(&mut self) -> &mut Local {
        // SAFETY: this has the stripe, and is borrowed for as long as the result.
        self.0.local.with_mut(|local| unsafe { &mut *local })
    }

    #[inline(always)]
    pub(crate) fn count(&self, messages: usize) {
        self.0.pushed.store(self.0.pushed.load(Relaxed) + messages as u64, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn count_channel(&self) {
        self.0.made.store(self.0.made.load(Relaxed) + 1, Relaxed);
    }
}

impl Drop for Pusher<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.announced.store(FREE, Release);
    }
}

impl Pushers {
    #[inline(always)]
    fn take(&self, index: usize, announced: u64) -> Option<Pusher<'_>> {
        let stripe = self.stripes.get(index).map_or_else(|| self.later_stripe(index), |stripe| &**stripe);
        stripe.announced.compare_exchange(FREE, announced, SeqCst, SeqCst).ok().map(|_| Pusher(stripe, index))
    }

    fn later_stripe(&self, index: usize) -> &Stripe {
        &(0..index / BLOCK).fold(self, |block, _| block.more.get_or_default()).stripes[index % BLOCK]
    }

    #[inline]
    fn stripes(&self) -> impl Iterator<Item = &Stripe> {
        std::iter::successors(Some(self), |block| block.more.get()).flat_map(|block| &block.stripes).map(|it| &**it)
    }

    #[inline(always)]
    pub(crate) fn announce(&self, hash: u64) -> Pusher<'_> {
        self.take(PREFERRED.with(Cell::get), hash).unwrap_or_else(|| self.announce_elsewhere(hash))
    }

    /// Looks onwards, so that threads which push at the same time end up on stripes of their own.
    #[cold]
    fn announce_elsewhere(&self, hash: u64) -> Pusher<'_> {
        let (taken, count) = (PREFERRED.with(Cell::get), self.len());
        let mut others = (taken + 1..count).chain(0..taken).chain(count..);
        let found = others.find_map(|index| self.take(index, hash));
        let pusher = found.expect("there is no end to the stripes");
        PREFERRED.with(|preferred| preferred.set(pusher.stripe()));
        pusher
    }

    /// The hashes of the channels that pushes are under way to.
    #[inline]
    pub(crate) fn announced(&self) -> impl Iterator<Item = u64> {
        self.stripes().map(|stripe| stripe.announced.load(SeqCst)).filter(|&hash| hash > SEALING)
    }

    /// Seals a chunk, unless a push is writing to it now.
    pub(crate) fn seal(&self, chunk: &Chunk) {
        for mut pusher in (0..self.len()).filter_map(|index| self.take(index, SEALING)) {
            pusher.local().writer.take_if(|writer| writer.chunk.start == chunk.start);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.stripes().count()
    }

    /// How many channels pushes have made.
    pub(crate) fn made(&self) -> u64 {
        self.stripes().map(|stripe| stripe.made.load(Relaxed)).sum()
    }

    pub(crate) fn pushed(&self) -> u64 {
        self.stripes().map(|stripe| stripe.pushed.load(Relaxed)).sum()
    }
}
