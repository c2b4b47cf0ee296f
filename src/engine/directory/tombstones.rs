//! What is remembered of retired channels: for each name, the time of its last message.
//!
//! A *tombstone* is the hash of a name and that time, so it is exact. Tombstones go into the newest of a
//! list of tables, and leave a whole table at a time. An old table is folded into buckets that names
//! share, where a loss can be overstated but never understated. Past the budget, the oldest table is
//! folded into one time for all names.

use crate::engine::Timestamp;
use crate::engine::sync::{
    AtomicBool, AtomicU64, AtomicU128, AtomicUsize, CopyOnWrite, MODEL_CHECKING, Relaxed, SeqCst,
};
use crate::engine::sys::prefetch;
use crossbeam_epoch::Guard;
use std::sync::Arc;

const BUCKETS: usize = if MODEL_CHECKING { 1 } else { 1 << 14 };
const LEAST_ENTRIES: usize = if MODEL_CHECKING { 2 } else { 32 };
/// Filling a larger table with zeroes would hold a push up, as each fresh page is a fault.
const MOST_ENTRIES: usize = 1 << 12;

pub(crate) struct Tombstones {
    /// Oldest first.
    tables: CopyOnWrite<Vec<Arc<Tombs>>>,
    bytes: AtomicUsize,
    budget: usize,
    /// A name has three, and the earliest counts.
    buckets: Box<[AtomicU64]>,
    /// Any name may have had messages up to this time, if only in an earlier engine.
    any_name: AtomicU64,
}

struct Tombs {
    /// `hash:64 time:64`, or 0.
    entries: Box<[AtomicU128]>,
    /// It only decides when the table is full, so a race may lose a count.
    count: AtomicUsize,
    latest: AtomicU64,
    /// Set before it is folded. Whoever adds to it afterwards must add again.
    is_leaving: AtomicBool,
}

impl Tombs {
    #[inline]
    fn home(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.entries.len() as u64) >> 32) as usize
    }

    #[inline]
    fn probe(&self, hash: u64) -> impl Iterator<Item = &AtomicU128> {
        let (before, after) = self.entries.split_at(self.home(hash));
        after.iter().chain(before)
    }

    fn bytes(&self) -> usize {
        16 * self.entries.len()
    }

    #[inline]
    fn add(&self, hash: u64, time: Timestamp) -> bool {
        if self.count.load(Relaxed) >= self.entries.len() * 3 / 4 {
            return false;
        }
        if self.latest.load(SeqCst) < time {
            self.latest.fetch_max(time, SeqCst);
        }
        let new = u128::from(hash) << 64 | u128::from(time);
        let raise = |old: u128| (old == 0 || old >> 64 == new >> 64).then(|| old.max(new));
        let old = self.probe(hash).find_map(|entry| entry.fetch_update(SeqCst, SeqCst, raise).ok());
        if old == Some(0) {
            self.count.store(self.count.load(Relaxed) + 1, Relaxed);
        }
        old.is_some() && !self.is_leaving.load(SeqCst)
    }

    fn get(&self, hash: u64) -> Option<Timestamp> {
        let mut entries = self.probe(hash).map(|entry| entry.load(SeqCst)).take_while(|&entry| entry != 0);
        entries.find(|entry| (entry >> 64) as u64 == hash).map(|entry| entry as u64)
    }
}

impl Tombstones {
    pub(super) fn new(started: Timestamp, budget: usize) -> Self {
        Self {
            tables: CopyOnWrite::default(),
            bytes: AtomicUsize::new(0),
            budget,
            buckets: (0..BUCKETS).map(|_| AtomicU64::new(0)).collect(),
            any_name: AtomicU64::new(started),
        }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn prefetch(&self, hash: u64, guard: &Guard) {
        if let Some(newest) = self.tables.peek(guard).and_then(|tables| tables.last()) {
            prefetch(newest.entries.as_ptr().wrapping_add(newest.home(hash)).addr());
        }
    }

    /// Spares each of many calls of `add`, whose times rise up to `time`, a write.
    pub(crate) fn expect(&self, time: Timestamp, guard: &Guard) {
        self.tables
            .peek(guard)
            .and_then(|tables| tables.last())
            .inspect(|newest| _ = newest.latest.fetch_max(time, SeqCst));
    }

    #[inline]
    pub(crate) fn add(&self, hash: u64, time: Timestamp, guard: &Guard) {
        loop {
            let tables = self.tables.peek(guard);
            if tables.and_then(|tables| tables.last()).is_some_and(|newest| newest.add(hash, time)) {
                return;
            }
            self.add_table(tables, guard);
        }
    }

    #[cold]
    fn add_table(&self, old: Option<&Vec<Arc<Tombs>>>, guard: &Guard) {
        let mut tables = old.cloned().unwrap_or_default();
        let most = (self.budget / 16 / 16).clamp(LEAST_ENTRIES, MOST_ENTRIES);
        let len = tables.last().map_or(LEAST_ENTRIES, |last| most.min(2 * last.entries.len()));
        tables.push(Arc::new(Tombs {
            entries: (0..len).map(|_| AtomicU128::new(0)).collect(),
            count: AtomicUsize::new(0),
            latest: AtomicU64::new(0),
            is_leaving: AtomicBool::new(false),
        }));
        while tables.len() > 1 && tables.iter().map(|table| table.bytes()).sum::<usize>() > self.budget {
            let oldest = tables.remove(0);
            oldest.is_leaving.store(true, SeqCst);
            self.any_name.fetch_max(oldest.latest.load(SeqCst), SeqCst);
        }
        self.replace(old, tables, guard);
    }

    fn replace(&self, old: Option<&Vec<Arc<Tombs>>>, new: Vec<Arc<Tombs>>, guard: &Guard) {
        self.tables.replace(old, Some(new), guard);
        self.bytes.store(self.tables.peek(guard).into_iter().flatten().map(|table| table.bytes()).sum(), Relaxed);
    }

    /// Folds the tables whose tombstones are all no later than `time`.
    pub(crate) fn fold_until(&self, time: Timestamp) {
        loop {
            let guard = &crossbeam_epoch::pin();
            let Some(tables) = self.tables.peek(guard) else { return };
            let Some(oldest) = tables.first().filter(|oldest| oldest.latest.load(SeqCst) <= time) else { return };
            oldest.is_leaving.store(true, SeqCst);
            for entry in oldest.entries.iter().map(|entry| entry.load(SeqCst)).filter(|&entry| entry != 0) {
                self.buckets((entry >> 64) as u64).for_each(|bucket| _ = bucket.fetch_max(entry as u64, SeqCst));
            }
            self.replace(Some(tables), tables[1..].into(), guard);
        }
    }

    fn buckets(&self, hash: u64) -> impl Iterator<Item = &AtomicU64> {
        [0, 16, 48].into_iter().take(BUCKETS).map(move |shift| &self.buckets[(hash >> shift) as usize % BUCKETS])
    }

    /// Whether the name has a tombstone that is later than `since`.
    pub(crate) fn has_later(&self, hash: u64, since: Timestamp, guard: &Guard) -> bool {
        let mut tables = self.tables.peek(guard).into_iter().flatten();
        tables.any(|table| table.latest.load(SeqCst) > since && table.get(hash) > Some(since))
    }

    /// The name had no later message than this, outside its tombstone. Ask for that first, as it may be folded meanwhile.
    pub(crate) fn folded(&self, hash: u64) -> Timestamp {
        self.buckets(hash).map(|bucket| bucket.load(SeqCst)).min().unwrap_or(0).max(self.any_name.load(SeqCst))
    }
}
