//! The safe subset of `crossbeam-skiplist`: keys are never replaced, and there are no ranges.
//!
//! The skip list's loads are only consume-ordered, so on ARM a later load could overtake a search. A caller
//! that misses an entry must see all that was done before its removal, so every search ends in a fence.

use super::{Acquire, MODEL_CHECKING, Opaque, fence};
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
    #[inline(always)]
    fn search<'a, T>(&'a self, search: impl FnOnce(&'a SkipMap<K, V>) -> T) -> T {
        self.opaque.touch();
        let found = search(&self.entries);
        // For loom, the touch has done this.
        if !MODEL_CHECKING {
            fence(Acquire);
        }
        found
    }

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
        self.search(|entries| entries.contains_key(key))
    }

    pub(crate) fn at_or_after(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.search(|entries| entries.lower_bound(Bound::Included(key)))
    }

    /// The entries in order. Of those that come or go meanwhile, it may show some.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Entry<'_, K, V>> {
        std::iter::successors(self.search(SkipMap::front), |entry| self.search(|_| entry.next()))
    }

    pub(crate) fn get(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.search(|entries| entries.get(key))
    }

    pub(crate) fn at_or_before(&self, key: &K) -> Option<Entry<'_, K, V>> {
        self.search(|entries| entries.upper_bound(Bound::Included(key)))
    }
}
