//! Pattern subscriptions, and how each hears of the channels that it matches.
//!
//! A push to a light channel searches the patterns, and leaves a notice with each match. So a pattern
//! keeps nothing for a light channel.
//!
//! A heavy channel remembers its matches. Every change to the set of patterns starts a new generation.
//! A pusher, after it has appended, compares its channel's generation with the engine's. If they
//! differ, it tries the patterns that are new to the channel, and *introduces* the channel to each that
//! matches. The pattern's reader then follows the channel's log. The channel's generation is raised last,
//! so every pusher that finds it behind repeats the work, and none returns before it is done.

mod losses;
mod trie;

use super::callback::Callback;
use super::heavy::Heavy;
use super::inbox::{Inbox, Key};
use super::name::Label;
use super::reader::Bell;
use super::sync::{AtomicBool, AtomicU64, AtomicUsize, CopyOnWrite, OrderedMap, SeqCst, fence};
use super::{Name, Namespace, Timestamp, glob};
use crossbeam_epoch::Guard;
use crossbeam_utils::CachePadded;
use losses::Losses;
use std::convert::Infallible;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use trie::Node;

pub(crate) struct Pattern {
    pub(crate) glob: Label,
    /// How many patterns were added before it, and 1.
    serial: u64,
    pub(crate) key: Key,
    pub(crate) weight: AtomicUsize,
    closed: AtomicBool,
    /// Who reads it, if that is a callback.
    pub(crate) callback: Option<Weak<Callback>>,
    /// Apart from the glob, which the reader uses for each message while pushers write here.
    pub(crate) inbox: CachePadded<Inbox>,
    /// Heavy channels that its reader has yet to take up, by id. One whose log closes withdraws
    /// itself, so a reader that has stalled holds on to nothing.
    pub(crate) introduced: OrderedMap<u64, Arc<Heavy>>,
}

impl Pattern {
    pub(crate) fn introduce(&self, heavy: &Arc<Heavy>) {
        self.introduced.insert(heavy.id, Arc::clone(heavy));
        // Either `remove` finds this entry, or we find that it has been.
        fence(SeqCst);
        if self.closed.load(SeqCst) {
            self.introduced.remove(&heavy.id);
        }
        self.inbox.bell.ring();
    }

    pub(crate) fn matches(&self, name: Name<'_>) -> bool {
        name.namespace == Namespace::Plain && glob::matches(&self.glob, name.bytes)
    }
}

pub(crate) struct Patterns {
    index: CopyOnWrite<Node<Arc<Pattern>>>,
    /// Above 0, so that a channel that has just become heavy is behind.
    generation: AtomicU64,
    /// Every pattern up to this serial is in the index, or has been.
    serial: AtomicU64,
    len: AtomicUsize,
    /// Orders those who add. Removing, which a push may come to do, takes no lock.
    adding: Mutex<()>,
    pub(crate) losses: Losses,
}

/// The patterns that matched a name in one version of the index.
pub(crate) struct Tally<'g> {
    pub(crate) weight: usize,
    root: Option<&'g Node<Arc<Pattern>>>,
    count: usize,
    last: Option<&'g Arc<Pattern>>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self {
            index: CopyOnWrite::default(),
            generation: AtomicU64::new(1),
            serial: AtomicU64::new(0),
            len: AtomicUsize::new(0),
            adding: Mutex::new(()),
            losses: Losses::default(),
        }
    }
}

impl Patterns {
    pub(crate) fn add(
        &self,
        glob: &[u8],
        key: Key,
        weight: usize,
        bell: Bell,
        callback: Option<Weak<Callback>>,
    ) -> Arc<Pattern> {
        let _adding = self.adding.lock().unwrap_or_else(PoisonError::into_inner);
        let pattern = Arc::new(Pattern {
            glob: Label::new(glob),
            serial: self.serial.load(SeqCst) + 1,
            key,
            weight: AtomicUsize::new(weight),
            closed: AtomicBool::new(false),
            callback,
            inbox: Inbox::new(bell).into(),
            introduced: OrderedMap::default(),
        });
        self.len.fetch_add(1, SeqCst);
        self.file(&pattern, Some(&pattern));
        self.serial.store(pattern.serial, SeqCst);
        self.generation.fetch_add(1, SeqCst);
        pattern
    }

    pub(crate) fn remove(&self, pattern: &Pattern) {
        pattern.weight.store(0, SeqCst);
        pattern.closed.store(true, SeqCst);
        fence(SeqCst);
        pattern.introduced.iter().for_each(|entry| _ = entry.remove());
        self.len.fetch_sub(1, SeqCst);
        self.file(pattern, None);
        self.generation.fetch_add(1, SeqCst);
    }

    fn file(&self, pattern: &Pattern, value: Option<&Arc<Pattern>>) {
        let key = trie::key(&pattern.glob, pattern.serial);
        let Ok(()) = self.index.update(|root| Ok::<_, Infallible>(Node::with(root, &key, value)));
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    pub(crate) fn distinct(&self) -> usize {
        let (root, mut globs) = (self.index.load(), foldhash::HashSet::default());
        root.iter().for_each(|root| root.for_each(&mut |pattern| _ = globs.insert(&*pattern.glob)));
        globs.len()
    }

    /// Shows `visit` the patterns that match `name`.
    #[inline(always)]
    pub(crate) fn matching<'g>(&'g self, name: Name<'_>, guard: &'g Guard, visit: impl FnMut(&'g Arc<Pattern>)) {
        search(self.index.peek(guard), name, visit);
    }

    /// Counts those patterns, and sums their weight.
    #[inline(always)]
    pub(crate) fn tally<'g>(&'g self, name: Name<'_>, guard: &'g Guard) -> Tally<'g> {
        let mut tally = Tally { weight: 0, root: self.index.peek(guard), count: 0, last: None };
        search(tally.root, name, |pattern| {
            tally.weight += pattern.weight.load(SeqCst);
            (tally.count, tally.last) = (tally.count + 1, Some(pattern));
        });
        tally
    }

    /// Like [`matching`](Self::matching), with no search if an `earlier` tally of the name has the whole answer.
    #[inline(always)]
    pub(crate) fn matching_again<'g>(
        &'g self,
        name: Name<'_>,
        earlier: Option<Tally<'g>>,
        guard: &'g Guard,
        visit: impl FnMut(&'g Arc<Pattern>),
    ) {
        let root = self.index.peek(guard);
        // While the guard lasts, no other version of the index can get the same address.
        match earlier.filter(|tally| tally.count <= 1 && tally.root.map(ptr::from_ref) == root.map(ptr::from_ref)) {
            Some(tally) => tally.last.into_iter().for_each(visit),
            None => search(root, name, visit),
        }
    }

    #[inline(always)]
    pub(crate) fn is_stale(&self, heavy: &Heavy) -> bool {
        heavy.matches.generation.load(SeqCst) != self.generation.load(SeqCst)
    }

    /// Brings a channel's matches up to date, and introduces it to the new ones.
    pub(crate) fn refresh(&self, heavy: &Arc<Heavy>, guard: &Guard) {
        let (generation, serial) = (self.generation.load(SeqCst), self.serial.load(SeqCst));
        let (known, mut new) = (heavy.matches.serial.load(SeqCst), Vec::new());
        self.matching(heavy.name(), guard, |pattern| new.extend((pattern.serial > known).then(|| Arc::clone(pattern))));
        heavy.matches.update(&new);
        new.iter().for_each(|pattern| pattern.introduce(heavy));
        heavy.matches.serial.fetch_max(serial, SeqCst);
        heavy.matches.generation.fetch_max(generation, SeqCst);
    }
}

#[inline(always)]
fn search<'g>(root: Option<&'g Node<Arc<Pattern>>>, name: Name<'_>, mut visit: impl FnMut(&'g Arc<Pattern>)) {
    if let Some(root) = root.filter(|_| name.namespace == Namespace::Plain) {
        root.search(name.bytes, &mut |pattern| {
            if (trie::is_exact(&pattern.glob) && !name.bytes.is_empty()) || pattern.matches(name) {
                visit(pattern);
            }
        });
    }
}

/// The patterns that one heavy channel matches.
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
    /// Whether no refresh has finished yet.
    pub(crate) fn is_new(&self) -> bool {
        self.generation.load(SeqCst) == 0
    }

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

    /// Whether some pattern's reader has yet to take `heavy` up.
    pub(crate) fn is_introducing(&self, heavy: &Heavy) -> bool {
        self.any(|pattern| pattern.introduced.contains(&heavy.id))
    }

    /// Takes back the introductions of a channel whose log closed after a message at `last`.
    pub(crate) fn withdraw(&self, heavy: &Heavy, last: Timestamp) {
        for pattern in self.load().iter().flat_map(|matched| &matched.patterns) {
            if pattern.introduced.contains(&heavy.id) {
                // First, so that the loss is never out of the reader's sight.
                pattern.inbox.report_loss(last);
                pattern.introduced.remove(&heavy.id);
            }
        }
    }
}
