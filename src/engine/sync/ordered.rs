//! The safe subset of `crossbeam-skiplist`: keys are never replaced, and there are no ranges.

use super::Opaque;
use crossbeam_skiplist::{SkipMap, map::Entry};
use std::ops::Bound;

pub(crate) struct OrderedMap<K, V> {
    entries: SkipMap<K, V>,
    opaque: Opaque,
}

impl<K, V> Default for OrderedMap<K, V> {
    fn default() -> Self {
        Self { entries: SkipMap::new(), opaque: Opaque::default() }
    }
}

impl<K: Ord + Send + 'static, V: Send + 'static> OrderedMap<K, V> {
    /// Adds an entry, unless the key is present.
    pub(crate) fn insert(&self, key: K, value: V) {
        self.opaque.touch();
        self.entries.get_or_insert(key, value);
    }

    /// Removes an entry. Of several threads that try, one gets `true`.
    pub(crate) fn remove(&self, key: &K) -> bool {
        self.opaque.touch();
        self.entries.get(key).is_some_and(|entry| entry.remove())
    }

    pub(crate) fn contains(&self, key: &K) -> bool {
        self.opaque.touch();
        self.entries.contains_key(key)
    }

    pub(crate) fn at_or_after(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.opaque.touch();
        self.entries.lower_bound(Bound::Included(key))
    }

    /// The entries in order. Of those that come or go meanwhile, it may show some.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Entry<'_, K, V>> {
        self.opaque.touch();
        std::iter::successors(self.entries.front(), |entry| {
            self.opaque.touch();
            entry.next()
        })
    }

    pub(crate) fn get(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.opaque.touch();
        self.entries.get(key)
    }

    pub(crate) fn at_or_before(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.opaque.touch();
        self.entries.upper_bound(Bound::Included(key))
    }
}
