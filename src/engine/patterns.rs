//! Pattern subscriptions, and how each comes to know the channels that it matches.
//!
//! Every change to the set of patterns starts a new generation. A pusher, after it has appended,
//! compares its channel's generation with the engine's. If they differ, it tries the patterns that
//! are new to the channel, and *introduces* the channel to each that matches. The pattern's reader
//! then follows the channel's log like any other, from the time at which it subscribed.
//!
//! The channel's generation is raised last, so every pusher that finds it behind repeats the work
//! and none returns before it is done. Introducing twice does no harm.

use super::callback::Callback;
use super::channel::Channel;
use super::name::Label;
use super::reader::Bell;
use super::sync::{AtomicBool, AtomicU64, AtomicUsize, CopyOnWrite, OrderedMap, SeqCst, fence};
use super::{Name, Namespace, Timestamp, glob, roster::set_bits};
use foldhash::fast::RandomState;
use std::convert::Infallible;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError, Weak};

pub(crate) struct Pattern {
    pub(crate) glob: Label,
    /// How many patterns were added before it, and 1.
    serial: u64,
    pub(crate) weight: AtomicUsize,
    closed: AtomicBool,
    /// Channels that its reader has yet to take up, by id. A channel that retires withdraws
    /// itself, so a reader that has stalled holds on to nothing.
    pub(crate) introduced: OrderedMap<u64, Arc<Channel>>,
    /// The latest message of a channel that withdrew, or 0.
    pub(crate) lost: AtomicU64,
    pub(crate) bell: Bell,
    /// Who reads it, if that is a callback.
    pub(crate) callback: Option<Weak<Callback>>,
}

impl Pattern {
    pub(crate) fn introduce(&self, channel: &Arc<Channel>) {
        self.introduced.insert(channel.id, Arc::clone(channel));
        // Either `remove` finds this entry, or we find that it has been.
        fence(SeqCst);
        if self.closed.load(SeqCst) {
            self.introduced.remove(&channel.id);
        }
        self.bell.ring();
    }
}

/// Patterns are indexed by a literal prefix or suffix of at most this length.
const MAX_ANCHOR: usize = 31;

/// Which end of a name an anchor is at and how long it is, as a number below 64.
type AnchorKind = usize;

fn anchor_of_name(kind: AnchorKind, name: &[u8]) -> Option<&[u8]> {
    match kind.checked_sub(MAX_ANCHOR + 1) {
        None => name.get(..kind),
        Some(len) => name.get(name.len().checked_sub(len)?..),
    }
}

fn anchor_kind(glob: &[u8]) -> AnchorKind {
    let prefix = glob::literal_prefix(glob).len().min(MAX_ANCHOR);
    let suffix = glob::literal_suffix(glob).len().min(MAX_ANCHOR);
    if prefix >= suffix { prefix } else { MAX_ANCHOR + 1 + suffix }
}

pub(crate) struct Patterns {
    /// By the hash of the anchor, then by serial.
    index: OrderedMap<(u64, u64), Arc<Pattern>>,
    /// A bit for each kind of anchor that has been in use, and how many patterns have it now.
    kinds: AtomicU64,
    counts: [std::sync::atomic::AtomicUsize; 64],
    /// Every pattern up to this serial is in the index, or has been.
    serial: AtomicU64,
    generation: AtomicU64,
    /// Orders those who add. Removing, which a push may come to do, takes no lock.
    adding: Mutex<()>,
    hasher: RandomState,
}

impl Default for Patterns {
    fn default() -> Self {
        Self {
            index: OrderedMap::default(),
            kinds: AtomicU64::new(0),
            generation: AtomicU64::new(0),
            serial: AtomicU64::new(0),
            counts: std::array::from_fn(|_| 0.into()),
            adding: Mutex::new(()),
            hasher: RandomState::default(),
        }
    }
}

impl Patterns {
    /// A glob is its own example of a name with its anchor.
    fn hash(&self, kind: AnchorKind, name: &[u8]) -> Option<u64> {
        anchor_of_name(kind, name).map(|anchor| self.hasher.hash_one((kind, anchor)))
    }

    pub(crate) fn add(&self, glob: &[u8], bell: Bell, callback: Option<Weak<Callback>>) -> Arc<Pattern> {
        let _adding = self.adding.lock().unwrap_or_else(PoisonError::into_inner);
        let pattern = Arc::new(Pattern {
            glob: Label::new(glob),
            serial: self.serial.load(SeqCst) + 1,
            weight: AtomicUsize::new(1),
            closed: AtomicBool::new(false),
            introduced: OrderedMap::default(),
            lost: AtomicU64::new(0),
            bell,
            callback,
        });
        let kind = anchor_kind(glob);
        self.counts[kind].fetch_add(1, SeqCst);
        self.index.insert((self.hash(kind, glob).unwrap_or_default(), pattern.serial), Arc::clone(&pattern));
        self.kinds.fetch_or(1 << kind, SeqCst);
        self.serial.store(pattern.serial, SeqCst);
        self.generation.fetch_add(1, SeqCst);
        pattern
    }

    pub(crate) fn remove(&self, pattern: &Pattern) {
        pattern.weight.store(0, SeqCst);
        pattern.closed.store(true, SeqCst);
        fence(SeqCst);
        while let Some(entry) = pattern.introduced.at_or_after(&0) {
            entry.remove();
        }
        let kind = anchor_kind(&pattern.glob);
        self.counts[kind].fetch_sub(1, SeqCst);
        self.index.remove(&(self.hash(kind, &pattern.glob).unwrap_or_default(), pattern.serial));
        self.generation.fetch_add(1, SeqCst);
    }

    pub(crate) fn len(&self) -> usize {
        set_bits(self.kinds.load(SeqCst)).map(|kind| self.counts[kind].load(SeqCst)).sum()
    }

    pub(crate) fn distinct(&self) -> usize {
        let entries = std::iter::successors(self.index.at_or_after(&(0, 0)), |entry| entry.next());
        entries.map(|entry| entry.value().glob.to_vec()).collect::<foldhash::HashSet<_>>().len()
    }

    /// The patterns that match `name` and have a serial above `known`.
    pub(crate) fn matching(&self, name: Name<'_>, known: u64) -> Vec<Arc<Pattern>> {
        let kinds = if name.namespace == Namespace::Plain { self.kinds.load(SeqCst) } else { 0 };
        let mut found = Vec::new();
        let kinds = set_bits(kinds).filter(|&kind| self.counts[kind].load(SeqCst) > 0);
        for hash in kinds.filter_map(|kind| self.hash(kind, name.bytes)) {
            let mut next = self.index.at_or_after(&(hash, known + 1));
            while let Some(entry) = next.filter(|entry| entry.key().0 == hash) {
                if glob::matches(&entry.value().glob, name.bytes) {
                    found.push(Arc::clone(entry.value()));
                }
                next = entry.next();
            }
        }
        found
    }

    #[inline]
    fn is_stale(&self, matches: &Matches) -> bool {
        matches.generation.load(SeqCst) != self.generation.load(SeqCst)
    }

    /// Whether a pusher may be about to introduce a channel to a pattern.
    pub(crate) fn has_new_match(&self, channel: &Channel) -> bool {
        self.is_stale(&channel.matches)
            && !self.matching(channel.name(), channel.matches.serial.load(SeqCst)).is_empty()
    }

    /// Brings a channel's matches up to date, and introduces it to the new ones. False if they were.
    #[inline]
    pub(crate) fn refresh(&self, channel: &Arc<Channel>) -> bool {
        let stale = self.is_stale(&channel.matches);
        if stale {
            self.refresh_stale(channel);
        }
        stale
    }

    #[cold]
    fn refresh_stale(&self, channel: &Arc<Channel>) {
        let (generation, serial) = (self.generation.load(SeqCst), self.serial.load(SeqCst));
        let new = self.matching(channel.name(), channel.matches.serial.load(SeqCst));
        channel.matches.update(&new);
        new.iter().for_each(|pattern| pattern.introduce(channel));
        channel.matches.serial.fetch_max(serial, SeqCst);
        channel.matches.generation.fetch_max(generation, SeqCst);
    }
}

/// The patterns that one channel matches.
#[derive(Default)]
pub(crate) struct Matches {
    /// It is as up to date as this generation.
    generation: AtomicU64,
    patterns: CopyOnWrite<Matched>,
    /// Patterns up to this serial need not be tried again.
    serial: AtomicU64,
}

pub(crate) struct Matched {
    pub(crate) patterns: Vec<Arc<Pattern>>,
    has_callbacks: bool,
}

impl Matches {
    /// Adds `new`, and drops those that have ended.
    pub(crate) fn update(&self, new: &[Arc<Pattern>]) {
        if new.is_empty() && !self.any(|pattern| pattern.closed.load(SeqCst)) {
            return;
        }
        let Ok(()) = self.patterns.update(|old| {
            let all = old.iter().flat_map(|old| &old.patterns).chain(new);
            let mut patterns: Vec<_> = all.filter(|pattern| !pattern.closed.load(SeqCst)).cloned().collect();
            patterns.sort_by_key(|pattern| pattern.serial);
            patterns.dedup_by_key(|pattern| pattern.serial);
            let has_callbacks = patterns.iter().any(|pattern| pattern.callback.is_some());
            Ok::<_, Infallible>((!patterns.is_empty()).then_some(Matched { patterns, has_callbacks }))
        });
    }

    #[inline]
    fn look<T: Default>(&self, look: impl FnOnce(&Matched) -> T) -> T {
        if self.patterns.is_empty() {
            return T::default();
        }
        self.patterns.peek(&crossbeam_epoch::pin()).map(look).unwrap_or_default()
    }

    fn any(&self, test: impl Fn(&Pattern) -> bool) -> bool {
        self.look(|matched| matched.patterns.iter().any(|pattern| test(pattern)))
    }

    pub(crate) fn len(&self) -> usize {
        self.look(|matched| matched.patterns.len())
    }

    pub(crate) fn load(&self) -> Option<Arc<Matched>> {
        self.patterns.load()
    }

    #[inline]
    pub(crate) fn has_callbacks(&self) -> bool {
        self.look(|matched| matched.has_callbacks)
    }

    #[inline]
    pub(crate) fn weight(&self) -> usize {
        self.look(|matched| matched.patterns.iter().map(|pattern| pattern.weight.load(SeqCst)).sum())
    }

    /// Whether some pattern's reader has yet to take `channel` up.
    pub(crate) fn is_introducing(&self, channel: &Channel) -> bool {
        self.any(|pattern| pattern.introduced.contains(&channel.id))
    }

    /// Takes back the introductions of a channel that retired after a message at `last`.
    pub(crate) fn withdraw(&self, channel: &Channel, last: Timestamp) {
        for pattern in self.load().iter().flat_map(|matched| &matched.patterns) {
            if pattern.introduced.remove(&channel.id) {
                pattern.lost.fetch_max(last, SeqCst);
                pattern.bell.ring();
            }
        }
    }
}
