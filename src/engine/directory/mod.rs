//! Finds channels by name, and remembers what retired ones had. It owns every record.
#![allow(unsafe_code)]

mod lookahead;
mod recycling;
mod table;
mod tombstones;

pub(crate) use lookahead::{GROUP, Hint, Lookahead};
pub(crate) use recycling::{Retired, Spares};

use super::channel::{Channel, Head};
use super::sync::{AtomicU64, MODEL_CHECKING, SeqCst};
use super::sys::prefetch_shared;
use super::timeline::Timeline;
use super::{Error, Name, Result, Timestamp};
use crossbeam_epoch::Guard;
use foldhash::fast::RandomState;
use recycling::Depot;
use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use table::Table;
use tombstones::Tombstones;

/// An offset in each cache line of a record whose name is short.
const RECORD_LINES: [usize; 3] = [0, 64, size_of::<Channel>() + 15];
/// Tombstones may take one part in this many of the memory limit.
const TOMBSTONE_SHARE: usize = 16;

pub(crate) struct Directory {
    all: Table,
    /// Those that have had a subscriber, so that listing them need not walk the others.
    subscribed: Table,
    pub(crate) tombstones: Tombstones,
    depot: Arc<Depot>,
    hasher: RandomState,
}

/// The record at an address that was found in one of the tables under the guard.
#[inline(always)]
fn record(address: usize, _: &Guard) -> &Channel {
    // SAFETY: a record is freed through the epoch collector after it has left the tables.
    unsafe { Channel::at(address) }
}

impl Directory {
    pub(crate) fn new(started: Timestamp, max_memory: usize) -> Self {
        // About a thousand channels to a shard, when they fill the memory.
        let shards = if MODEL_CHECKING { 1 } else { (max_memory >> 18).clamp(1 << 10, 1 << 16) };
        Self {
            all: Table::new(shards),
            subscribed: Table::new(shards),
            tombstones: Tombstones::new(started, max_memory / TOMBSTONE_SHARE),
            depot: Arc::default(),
            hasher: RandomState::default(),
        }
    }

    /// Never below 2³², which leaves small numbers free for other meanings.
    #[inline(always)]
    pub(crate) fn hash(&self, name: Name<'_>) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        // Loom must see the same steps in every run.
        let hash = if MODEL_CHECKING {
            name.bytes.iter().map(|&byte| u64::from(byte)).sum()
        } else {
            hasher.write(name.bytes);
            hasher.finish()
        };
        (hash ^ name.namespace as u64) | 1 << 32
    }

    #[inline(always)]
    pub(crate) fn prefetch_slot(&self, hash: u64, guard: &Guard) {
        self.all.prefetch(hash, guard);
    }

    /// The channel that has the name, and its head, which is not `Closed`.
    #[inline(always)]
    pub(crate) fn find<'g>(&self, name: Name<'_>, hash: u64, guard: &'g Guard) -> Option<(&'g Channel, Head<'g>)> {
        self.all.find(hash, guard, |address| {
            RECORD_LINES.iter().for_each(|offset| prefetch_shared(address + offset));
            record(address, guard).open_as(name, guard)
        })
    }

    /// Like [`find`](Self::find), but it need not find a channel that was made after the `hint`.
    #[inline(always)]
    pub(crate) fn find_with<'g>(
        &self,
        hint: Hint<'g>,
        name: Name<'_>,
        hash: u64,
        guard: &'g Guard,
    ) -> Option<(&'g Channel, Head<'g>)> {
        match hint {
            Hint::Absent => return None,
            Hint::Likely(channel) => {
                if let found @ Some(_) = channel.open_as(name, guard) {
                    return found;
                }
            }
            Hint::Unknown => {}
        }
        self.find(name, hash, guard)
    }

    pub(crate) fn get<'g>(&self, name: Name<'_>, guard: &'g Guard) -> Option<&'g Channel> {
        Some(self.find(name, self.hash(name), guard)?.0)
    }

    /// Shows `visit` every channel that has `hash`, and seldom another.
    pub(crate) fn for_each_with_hash<'g>(&self, hash: u64, guard: &'g Guard, mut visit: impl FnMut(&'g Channel)) {
        self.all.find(hash, guard, |address| {
            visit(record(address, guard));
            None::<()>
        });
    }

    /// Makes a channel, unless another thread does first, and says whether it did. The result may close at any moment.
    #[inline]
    pub(crate) fn create<'g>(
        &self,
        name: Name<'_>,
        hash: u64,
        timeline: &Timeline,
        spares: Option<&mut Spares>,
        guard: &'g Guard,
    ) -> Result<(&'g Channel, bool)> {
        let new =
            Channel::allocate(name, spares.and_then(|spares| spares.take(&self.depot))).ok_or(Error::OutOfMemory)?;
        let is_same = |other| record(other, guard).open_as(name, guard).is_some();
        // A life of the name raises the floor before it closes.
        let prepare = || record(new, guard).begin_after(timeline.floor());
        let found = table::can_hold(new).then(|| self.all.insert(hash, new, guard, is_same, prepare));
        if found != Some(new) {
            // SAFETY: it was never shared.
            drop(unsafe { Channel::free(new) });
        }
        Ok((record(found.ok_or(Error::OutOfMemory)?, guard), found == Some(new)))
    }

    /// Notes that a channel, which the caller holds, has a subscriber.
    #[inline]
    pub(crate) fn list(&self, channel: &Channel) {
        if !channel.is_listed.load(SeqCst) {
            let (hash, own) = (self.hash(channel.name()), channel.address());
            self.subscribed.insert(hash, own, &crossbeam_epoch::pin(), |other| other == own, || ());
            channel.is_listed.store(true, SeqCst);
        }
    }

    /// Takes out a channel that this thread has closed.
    #[inline]
    pub(crate) fn remove(&self, channel: &Channel, hash: u64, retired: &mut Retired<'_>) {
        if channel.is_listed.load(SeqCst) {
            self.subscribed.remove(hash, channel.address(), retired.guard);
        }
        self.all.remove(hash, channel.address(), retired.guard);
        // SAFETY: one thread closes a channel, which then has no holder. It has left the tables.
        unsafe { retired.add(channel.address()) };
    }

    pub(crate) fn retired<'g>(&'g self, count: &'g AtomicU64, guard: &'g Guard) -> Retired<'g> {
        Retired::new(&self.depot, count, guard)
    }

    pub(crate) fn shrink(&self) {
        self.depot.clear();
        self.all.shrink();
        self.subscribed.shrink();
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Channel, &Guard)) {
        self.all.for_each(|address, guard| visit(record(address, guard), guard));
    }

    pub(crate) fn for_each_subscribed(&self, mut visit: impl FnMut(&Channel)) {
        self.subscribed.for_each(|address, guard| {
            Some(record(address, guard)).filter(|channel| channel.subscribers() > 0).map(&mut visit);
        });
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // SAFETY: the engine has ended, so nobody holds a channel or looks one up.
        self.all.for_each(|address, _| drop(unsafe { Channel::free(address) }));
    }
}
