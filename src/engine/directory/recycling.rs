//! Takes the memory of retired records to new ones.
//!
//! At the memory limit a channel retires for each that is made. The allocator would hand out a block
//! that has long left the cache, where the one that has just retired is still there.

use super::GROUP;
use crate::engine::channel::{Block, Channel};
use crate::engine::sync::{AtomicU64, AtomicUsize, MODEL_CHECKING, Relaxed, Stack};
use crossbeam_epoch::Guard;
use std::sync::Arc;

/// Fewer blocks than this are not worth the trip.
const LEAST_BLOCKS: usize = if MODEL_CHECKING { usize::MAX } else { 16 };
const MOST_BATCHES: usize = 4;

/// Closed records that no lookup finds any more. They are freed together, after this is dropped.
pub(crate) struct Retired<'g> {
    records: Vec<usize>,
    depot: &'g Arc<Depot>,
    count: &'g AtomicU64,
    pub(super) guard: &'g Guard,
}

/// Batches of blocks that any pusher may take.
#[derive(Default)]
pub(super) struct Depot {
    batches: Stack<Vec<Block>>,
    /// About how many there are.
    len: AtomicUsize,
}

/// One pusher's blocks.
#[derive(Default)]
pub(crate) struct Spares(Vec<Block>);

impl<'g> Retired<'g> {
    pub(super) fn new(depot: &'g Arc<Depot>, count: &'g AtomicU64, guard: &'g Guard) -> Self {
        Self { records: Vec::new(), depot, count, guard }
    }

    /// # Safety
    /// Only threads that are pinned now can reach the record, and nobody else frees it.
    #[inline]
    pub(super) unsafe fn add(&mut self, address: usize) {
        self.records.push(address);
    }
}

impl Drop for Retired<'_> {
    fn drop(&mut self) {
        if self.records.is_empty() {
            return;
        }
        self.count.fetch_add(self.records.len() as u64, Relaxed);
        let depot = (self.records.len() >= LEAST_BLOCKS).then(|| Arc::downgrade(self.depot));
        // SAFETY: the promise made to `add`.
        let blocks = std::mem::take(&mut self.records).into_iter().map(|address| unsafe { Channel::free(address) });
        self.guard.defer(move || match depot.and_then(|depot| depot.upgrade()) {
            Some(depot) if depot.len.fetch_add(1, Relaxed) < MOST_BATCHES => depot.batches.push(blocks.collect()),
            _ => blocks.for_each(drop),
        });
    }
}

impl Depot {
    fn take(&self) -> Vec<Vec<Block>> {
        self.len.store(0, Relaxed);
        self.batches.take()
    }

    pub(super) fn clear(&self) {
        if !self.batches.is_empty() {
            self.take();
        }
    }
}

impl Spares {
    #[inline]
    pub(super) fn take(&mut self, depot: &Depot) -> Option<Block> {
        if self.0.is_empty() && !depot.batches.is_empty() {
            self.0.extend(depot.take().into_iter().flatten());
        }
        if self.0.len().is_multiple_of(GROUP) {
            self.0.iter().rev().take(GROUP).for_each(Block::prefetch);
        }
        self.0.pop()
    }
}
