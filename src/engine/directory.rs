//! Finds channels by name, and remembers roughly what retired ones had.

use super::channel::Channel;
use super::sync::{AtomicU64, MODEL_CHECKING, Opaque, SeqCst, Stack};
use super::{Name, Timestamp};
use foldhash::fast::RandomState;
use papaya::{Equivalent, HashMap, LocalGuard, ResizeMode};
use std::hash::{BuildHasher, BuildHasherDefault, Hash, Hasher};
use std::sync::Arc;

/// A table that grows holds up the thread which makes it grow. Many small ones keep that short.
const TABLES: usize = if MODEL_CHECKING { 1 } else { 64 };
const BUCKETS: usize = if MODEL_CHECKING { 1 } else { 1 << 14 };

pub(crate) struct Directory {
    /// They share one collector, which dropping any of them empties. So they must only ever go together.
    tables: [Table; TABLES],
    opaque: Opaque,
    /// Closed, and still in `tables`. Removing one can wait for the table to grow, which a
    /// push to another channel must not do.
    retired: Stack<Arc<Channel>>,
    /// By hash of the name: no message of a retired channel, or of an earlier engine, is later.
    /// A name has three buckets, which it shares, and the earliest counts. So a loss can be
    /// overstated, if rarely, but never understated.
    forgotten: Box<[AtomicU64]>,
    hasher: RandomState,
}

type Table = HashMap<Key, (), BuildHasherDefault<Prehashed>>;

/// A channel and the hash of its name, so that growing a table does not visit the channels.
struct Key(Arc<Channel>, u64);
struct Lookup<'a>(Name<'a>, u64);

#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("keys write their hash as a number")
    }

    #[inline]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.1);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.1 == other.1 && self.0.name() == other.0.name()
    }
}

impl Eq for Key {}

impl Hash for Lookup<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.1);
    }
}

impl Equivalent<Key> for Lookup<'_> {
    #[inline]
    fn equivalent(&self, key: &Key) -> bool {
        self.1 == key.1 && key.0.is_named(self.0)
    }
}

/// A table's number. The last gets twice as many names as the first, or all would grow at the same moment.
#[inline(always)]
fn uneven_share(hash: u16) -> usize {
    let hash = u64::from(hash);
    (hash * ((4 << 16) - hash) * TABLES as u64 / (3 << 32)) as usize
}

impl Directory {
    pub(crate) fn new(started: Timestamp) -> Self {
        let collector = Arc::new(seize::Collector::new());
        let table = |_| {
            HashMap::builder()
                .hasher(Default::default())
                .shared_collector(Arc::clone(&collector))
                .resize_mode(ResizeMode::Blocking)
                .build()
        };
        Self {
            tables: std::array::from_fn(table),
            opaque: Opaque::default(),
            retired: Stack::default(),
            forgotten: (0..BUCKETS).map(|_| AtomicU64::new(started)).collect(),
            hasher: RandomState::default(),
        }
    }

    #[inline(always)]
    fn locate<'a>(&self, name: Name<'a>) -> (&Table, Lookup<'a>) {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(name.bytes);
        let hash = hasher.finish();
        // A table uses the lowest bits and the highest.
        (&self.tables[uneven_share((hash >> 40) as u16)], Lookup(name, hash))
    }

    /// It serves for every table.
    #[inline]
    pub(crate) fn guard(&self) -> LocalGuard<'_> {
        self.tables[0].guard()
    }

    /// The channel may turn out to be closed.
    #[inline(always)]
    pub(crate) fn find<'g>(&self, name: Name<'_>, guard: &'g LocalGuard<'_>) -> Option<&'g Arc<Channel>> {
        self.opaque.touch();
        let (table, lookup) = self.locate(name);
        let (Key(channel, _), ()) = table.get_key_value(&lookup, guard)?;
        channel.fix_origin(|| self.forgotten(name));
        Some(channel)
    }

    pub(crate) fn get(&self, name: Name<'_>) -> Option<Arc<Channel>> {
        self.find(name, &self.guard()).cloned()
    }

    /// Adds a channel, unless its name is taken.
    pub(crate) fn insert(&self, channel: Channel) {
        self.opaque.touch();
        let (table, Lookup(_, hash)) = self.locate(channel.name());
        let _ = table.pin().try_insert(Key(Arc::new(channel), hash), ());
    }

    /// Frees the name of a closed channel.
    pub(crate) fn remove(&self, closed: &Channel) {
        self.opaque.touch();
        let (table, lookup) = self.locate(closed.name());
        let _ = table.pin().remove_if(&lookup, |key, ()| key.0.id == closed.id);
    }

    pub(crate) fn remove_later(&self, closed: &Arc<Channel>) {
        self.retired.push(Arc::clone(closed));
    }

    pub(crate) fn remove_retired(&self) {
        if !self.retired.is_empty() {
            self.retired.take().iter().for_each(|closed| self.remove(closed));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.tables.iter().map(Table::len).sum()
    }

    pub(crate) fn filter(&self, keep: impl Fn(&Channel) -> bool) -> Vec<Arc<Channel>> {
        let guard = self.guard();
        let kept =
            self.tables.iter().flat_map(|table| table.keys(&guard)).map(|key| &key.0).filter(|channel| keep(channel));
        kept.inspect(|channel| channel.fix_origin(|| self.forgotten(channel.name()))).cloned().collect()
    }

    fn buckets(&self, name: Name<'_>) -> impl Iterator<Item = &AtomicU64> {
        let hash = self.hasher.hash_one(name);
        [0, 21, 42].into_iter().take(BUCKETS).map(move |shift| &self.forgotten[(hash >> shift) as usize % BUCKETS])
    }

    pub(crate) fn forget(&self, name: Name<'_>, last: Timestamp) {
        self.buckets(name).for_each(|bucket| _ = bucket.fetch_max(last, SeqCst));
    }

    /// A cursor before this may have missed messages of a channel that is gone.
    pub(crate) fn forgotten(&self, name: Name<'_>) -> Timestamp {
        self.buckets(name).map(|bucket| bucket.load(SeqCst)).min().unwrap_or_default()
    }

    /// The same, for any name at all.
    pub(crate) fn forgotten_anywhere(&self) -> Timestamp {
        self.forgotten.iter().map(|bucket| bucket.load(SeqCst)).max().unwrap_or_default()
    }
}
