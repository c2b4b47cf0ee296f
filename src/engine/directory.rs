//! Finds channels by name, and remembers roughly what retired ones had.

use super::channel::Channel;
use super::sync::{AtomicU64, MODEL_CHECKING, Opaque, SeqCst, Stack};
use super::{Name, Timestamp};
use foldhash::fast::RandomState;
use papaya::{Equivalent, HashMap, LocalGuard};
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

const BUCKETS: usize = if MODEL_CHECKING { 1 } else { 1 << 14 };

pub(crate) struct Directory {
    channels: HashMap<Key, (), RandomState>,
    opaque: Opaque,
    /// Closed, and still in `channels`. Removing one can wait for the table to grow, which a
    /// push to another channel must not do.
    retired: Stack<Arc<Channel>>,
    /// By hash of the name: no message of a retired channel, or of an earlier engine, is later.
    /// A name has three buckets, which it shares, and the earliest counts. So a loss can be
    /// overstated, if rarely, but never understated.
    forgotten: Box<[AtomicU64]>,
    hasher: RandomState,
}

struct Key(Arc<Channel>);

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Lookup(self.0.name()).hash(state);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.0.name() == other.0.name()
    }
}

impl Eq for Key {}

struct Lookup<'a>(Name<'a>);

impl Hash for Lookup<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.0.bytes);
    }
}

impl Equivalent<Key> for Lookup<'_> {
    #[inline]
    fn equivalent(&self, key: &Key) -> bool {
        key.0.is_named(self.0)
    }
}

impl Directory {
    pub(crate) fn new(started: Timestamp) -> Self {
        Self {
            channels: HashMap::with_hasher(RandomState::default()),
            opaque: Opaque::default(),
            retired: Stack::default(),
            forgotten: (0..BUCKETS).map(|_| AtomicU64::new(started)).collect(),
            hasher: RandomState::default(),
        }
    }

    #[inline]
    pub(crate) fn guard(&self) -> LocalGuard<'_> {
        self.channels.guard()
    }

    /// The channel may turn out to be closed.
    #[inline(always)]
    pub(crate) fn find<'g>(&self, name: Name<'_>, guard: &'g LocalGuard<'_>) -> Option<&'g Arc<Channel>> {
        self.opaque.touch();
        let (Key(channel), ()) = self.channels.get_key_value(&Lookup(name), guard)?;
        channel.fix_origin(|| self.forgotten(name));
        Some(channel)
    }

    pub(crate) fn get(&self, name: Name<'_>) -> Option<Arc<Channel>> {
        self.find(name, &self.guard()).cloned()
    }

    /// Adds a channel, unless its name is taken.
    pub(crate) fn insert(&self, channel: Channel) {
        self.opaque.touch();
        let _ = self.channels.pin().try_insert(Key(Arc::new(channel)), ());
    }

    /// Frees the name of a closed channel.
    pub(crate) fn remove(&self, closed: &Channel) {
        self.opaque.touch();
        let _ = self.channels.pin().remove_if(&Lookup(closed.name()), |key, ()| key.0.id == closed.id);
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
        self.channels.len()
    }

    pub(crate) fn filter(&self, keep: impl Fn(&Channel) -> bool) -> Vec<Arc<Channel>> {
        let channels = self.channels.pin();
        let kept = channels.keys().map(|key| &key.0).filter(|channel| keep(channel));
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
