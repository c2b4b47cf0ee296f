//! A lock-free set of addresses, found by hash.
//!
//! It is many small open-addressing arrays, so that rebuilding one takes microseconds. A probe reads a
//! bucket of slots at a time, which is one cache line and has no branch to mispredict. A slot goes from
//! empty to filled to deleted, and never back. Two threads that insert the same thing therefore meet
//! at the same empty slot.
//!
//! An array that has run out of empty slots is rebuilt: it is marked as leaving, the first empty slot of
//! each bucket is frozen, and a copy of the filled slots takes the array's place. A deletion that the copy
//! may have missed finds the mark afterwards, and is repeated in the copy. A writer that meets a frozen
//! slot or the mark does the whole rebuild itself, so it waits for nobody. Lookups take no notice of either.

use crate::engine::roster::set_bits;
use crate::engine::sync::{AtomicBool, AtomicU64, CopyOnWrite, MODEL_CHECKING, Relaxed, SeqCst};
use crate::engine::sys::prefetch_shared;
use crossbeam_epoch::Guard;

/// A slot is `address/16:44 0 tag:19`, where the tag is the low bits of the hash. An empty slot may be `FROZEN`.
const TAG_BITS: u32 = 19;
const TAG: u64 = (1 << TAG_BITS) - 1;
const FROZEN: u64 = 1 << TAG_BITS;
const EMPTY: u64 = 0;
const DELETED: u64 = 1;
const WIDTH: usize = if MODEL_CHECKING { 2 } else { 8 };
const LEAST_SLOTS: usize = if MODEL_CHECKING { 2 } else { 16 };
const ONE_DELETED: u64 = 1 << 32;

pub(super) struct Table {
    shards: Box<[CopyOnWrite<Shard>]>,
}

struct Shard {
    buckets: Box<[Bucket]>,
    /// `deleted:32 inserted:32`. They only decide when to rebuild, so a race may lose a count.
    counts: AtomicU64,
    /// Set before a rebuild reads the slots.
    is_leaving: AtomicBool,
}

/// Its slots are filled in order.
#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; WIDTH]);

/// What a bucket had a moment ago.
struct Look([u64; WIDTH]);

impl Bucket {
    #[inline(always)]
    fn look(&self) -> Look {
        Look(std::array::from_fn(|index| self.0[index].load(SeqCst)))
    }

    /// Ends insertions here, and returns all that the bucket has.
    fn freeze(&self) -> Look {
        loop {
            let look = self.look();
            let is_frozen =
                |at: usize| look.0[at] == FROZEN || self.0[at].compare_exchange(EMPTY, FROZEN, SeqCst, SeqCst).is_ok();
            if look.positions(|slot| slot == EMPTY).next().is_none_or(is_frozen) {
                return look;
            }
        }
    }
}

impl Look {
    #[inline(always)]
    fn without_first(mut self, seen: u64) -> Self {
        self.0[0] = if self.0[0] == seen { DELETED } else { self.0[0] };
        self
    }

    #[inline(always)]
    fn positions(&self, test: impl Fn(u64) -> bool) -> impl Iterator<Item = usize> {
        set_bits((0..WIDTH).fold(0, |bits, index| bits | u64::from(test(self.0[index] & !FROZEN)) << index))
    }

    #[inline(always)]
    fn candidates(&self, hash: u64) -> impl Iterator<Item = usize> {
        self.positions(move |slot| (slot ^ hash) & TAG == 0).filter_map(|index| address(self.0[index % WIDTH]))
    }

    /// If so, a probe goes on to the next bucket.
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.0[WIDTH - 1] & !FROZEN != EMPTY
    }
}

/// Whether a slot can hold `address`. Linux gives out higher ones only to a program that asks.
pub(super) fn can_hold(address: usize) -> bool {
    (address as u64) < 1 << 48
}

#[inline(always)]
fn address(slot: u64) -> Option<usize> {
    Some((slot >> (TAG_BITS + 1) << 4) as usize).filter(|&address| address != 0)
}

fn filled(hash: u64, address: usize) -> u64 {
    (address as u64) >> 4 << (TAG_BITS + 1) | hash & TAG
}

impl Shard {
    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (((hash & TAG) * self.buckets.len() as u64) >> TAG_BITS) as usize
    }

    /// Every bucket once, from the hash's own on.
    #[inline(always)]
    fn probe(&self, hash: u64) -> impl Iterator<Item = &Bucket> {
        let (before, after) = self.buckets.split_at(self.home(hash));
        after.iter().chain(before)
    }

    /// See [`Table::insert`]. Fails if the shard is frozen or full.
    #[inline(always)]
    fn insert(&self, hash: u64, new: usize, is_same: impl Fn(usize) -> bool, prepare: impl Fn()) -> Option<usize> {
        for bucket in self.probe(hash) {
            loop {
                let look = bucket.look();
                if let Some(same) = look.candidates(hash).find(|&other| is_same(other)) {
                    return Some(same);
                }
                let Some(empty) = look.positions(|slot| slot == EMPTY).next() else { break };
                if look.0[empty] == FROZEN {
                    return None;
                }
                prepare();
                if bucket.0[empty].compare_exchange(EMPTY, filled(hash, new), SeqCst, SeqCst).is_ok() {
                    self.count(1);
                    return Some(new);
                }
            }
        }
        None
    }

    fn slots(&self) -> impl Iterator<Item = &AtomicU64> {
        self.buckets.iter().flat_map(|bucket| &bucket.0)
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.buckets.len() * WIDTH
    }

    #[inline(always)]
    fn count(&self, change: u64) {
        self.counts.store(self.counts.load(Relaxed) + change, Relaxed);
    }

    fn len(&self) -> usize {
        let counts = self.counts.load(Relaxed);
        (counts as u32).saturating_sub((counts / ONE_DELETED) as u32) as usize
    }
}

impl Table {
    pub(super) fn new(shards: usize) -> Self {
        Self { shards: (0..shards).map(|_| CopyOnWrite::default()).collect() }
    }

    #[inline(always)]
    fn index(&self, hash: u64) -> usize {
        (((hash >> 40) * self.shards.len() as u64) >> 24) as usize
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64, guard: &Guard) {
        if let Some(shard) = self.shards[self.index(hash)].peek(guard) {
            prefetch_shared(shard.buckets.as_ptr().wrapping_add(shard.home(hash)).addr());
        }
    }

    /// Shows `visit` the addresses that may have `hash`, until it returns something.
    #[inline(always)]
    pub(super) fn find<T>(&self, hash: u64, guard: &Guard, mut visit: impl FnMut(usize) -> Option<T>) -> Option<T> {
        for bucket in self.shards[self.index(hash)].peek(guard)?.probe(hash) {
            // With few channels it is always this one, and the branch is free.
            let first = bucket.0[0].load(SeqCst);
            if let Some(found) = address(first).filter(|_| (first ^ hash) & TAG == 0).and_then(&mut visit) {
                return Some(found);
            }
            let look = bucket.look().without_first(first);
            let found = look.candidates(hash).find_map(&mut visit);
            if found.is_some() || !look.is_full() {
                return found;
            }
        }
        None
    }

    /// The first address that may have `hash`.
    #[inline(always)]
    pub(super) fn first(&self, hash: u64, guard: &Guard) -> Option<usize> {
        for bucket in self.shards[self.index(hash)].peek(guard)?.probe(hash) {
            let look = bucket.look();
            let found = look.candidates(hash).next();
            if found.is_some() || !look.is_full() {
                return found;
            }
        }
        None
    }

    /// Adds `new`, unless an address `is_same`. Returns whichever is then in the table.
    /// `prepare` runs when nothing the same can have come and gone between it and the insertion.
    pub(super) fn insert(
        &self,
        hash: u64,
        new: usize,
        guard: &Guard,
        is_same: impl Fn(usize) -> bool,
        prepare: impl Fn(),
    ) -> usize {
        let index = self.index(hash);
        loop {
            let shard = self.shards[index].peek(guard);
            let has_room = |shard: &&Shard| (shard.counts.load(Relaxed) as u32 as usize) < shard.capacity() * 3 / 4;
            if let Some(found) = shard.filter(has_room).and_then(|shard| shard.insert(hash, new, &is_same, &prepare)) {
                return found;
            }
            self.rebuild(index, shard, 1, guard);
        }
    }

    /// When this returns, no lookup that starts later finds `address`. One thread removes each address.
    pub(super) fn remove<'g>(&'g self, hash: u64, address: usize, guard: &'g Guard) {
        let (index, entry) = (self.index(hash), filled(hash, address));
        while let Some(shard) = self.shards[index].peek(guard) {
            let in_bucket =
                |bucket: &'g Bucket| bucket.look().positions(|slot| slot == entry).next().map(|at| &bucket.0[at]);
            let Some(slot) = shard.probe(hash).find_map(in_bucket) else { return };
            // Only this thread removes the address, and nothing else changes a filled slot.
            slot.store(DELETED, SeqCst);
            if !shard.is_leaving.load(SeqCst) {
                shard.count(ONE_DELETED);
                return;
            }
            self.rebuild(index, Some(shard), 0, guard);
        }
    }

    /// Replaces `old` with a copy that has room for at least `more`, unless another thread does first.
    #[cold]
    fn rebuild(&self, index: usize, old: Option<&Shard>, more: usize, guard: &Guard) {
        let (mut entries, mut len) = (vec![0; old.map_or(0, Shard::capacity)], 0);
        old.inspect(|old| old.is_leaving.store(true, SeqCst));
        for bucket in old.into_iter().flat_map(|old| &old.buckets) {
            for entry in bucket.freeze().0 {
                entries[len] = entry;
                len += usize::from(address(entry).is_some());
            }
        }
        entries.truncate(len);
        let new = (entries.len() + more > 0).then(|| {
            // Shards differ in size, or they would all be rebuilt at the same moment.
            let len = LEAST_SLOTS.max((entries.len() + more) * (32 + index % 16) / 16);
            let buckets = (0..len.div_ceil(WIDTH)).map(|_| Bucket::default()).collect();
            let new =
                Shard { buckets, counts: AtomicU64::new(entries.len() as u64), is_leaving: AtomicBool::new(false) };
            let mut used = vec![0u8; new.buckets.len()];
            for &entry in &entries {
                let mut bucket = new.home(entry);
                while usize::from(used[bucket]) == WIDTH {
                    bucket = (bucket + 1) % used.len();
                }
                new.buckets[bucket].0[usize::from(used[bucket])].store(entry, Relaxed);
                used[bucket] += 1;
            }
            new
        });
        self.shards[index].replace(old, new, guard);
    }

    /// Rebuilds the shards that are mostly empty.
    pub(super) fn shrink(&self) {
        for (index, shard) in self.shards.iter().enumerate().filter(|(_, shard)| !shard.is_empty()) {
            let guard = &crossbeam_epoch::pin();
            let is_sparse = |shard: &&Shard| shard.len() == 0 || LEAST_SLOTS.max(8 * shard.len()) < shard.capacity();
            if let Some(shard) = shard.peek(guard).filter(is_sparse) {
                self.rebuild(index, Some(shard), 0, guard);
            }
        }
    }

    /// Shows `visit` every address. It pins for one shard at a time.
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, &Guard)) {
        for shard in self.shards.iter().filter(|shard| !shard.is_empty()) {
            let guard = &crossbeam_epoch::pin();
            let slots = shard.peek(guard).into_iter().flat_map(Shard::slots);
            slots.filter_map(|slot| address(slot.load(SeqCst))).for_each(|address| visit(address, guard));
        }
    }
}
