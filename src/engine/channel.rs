//! Everything that belongs to one channel.

use super::callback::{Callback, Waiters};
use super::history::Weight;
use super::log::Log;
use super::name::Label;
use super::patterns::Matches;
use super::reader::Watcher;
use super::roster::Roster;
use super::sync::{Acquire, AtomicU64, AtomicUsize, SeqCst};
use super::{Name, Namespace, Timestamp};
use std::ops::Range;

/// One life of a name. After it retires, a push to the name makes another, with a new `id`.
///
/// The fields that every push reads come first, to share cache lines.
#[repr(C)]
pub(crate) struct Channel {
    pub(crate) name: Label,
    pub(crate) namespace: Namespace,
    /// Earlier lives of the name may have had messages up to this time. 0 until first needed.
    origin: AtomicU64,
    pub(crate) log: Log,
    pub(crate) matches: Matches,
    pub(crate) waiters: Waiters,
    pub(crate) readers: Roster<Watcher>,
    pub(crate) callbacks: Roster<Callback>,
    /// The summed weight of the named subscriptions.
    pub(crate) subscribers: AtomicUsize,
    /// Handles and named subscriptions, which keep it from retiring.
    pub(crate) holders: AtomicUsize,
    pub(crate) weight: Weight,
    pub(crate) id: u64,
    /// Earlier than all of its messages.
    pub(crate) born: Timestamp,
}

impl Channel {
    pub(crate) fn new(id: u64, name: Name<'_>, log: Log, born: Timestamp) -> Self {
        Self {
            id,
            namespace: name.namespace,
            name: Label::new(name.bytes),
            log,
            born,
            origin: AtomicU64::new(0),
            holders: AtomicUsize::new(0),
            subscribers: AtomicUsize::new(0),
            readers: Roster::default(),
            callbacks: Roster::default(),
            waiters: Waiters::default(),
            matches: Matches::default(),
            weight: Weight::default(),
        }
    }

    #[inline]
    pub(crate) fn name(&self) -> Name<'_> {
        Name { namespace: self.namespace, bytes: &self.name }
    }

    #[inline]
    pub(crate) fn is_named(&self, name: Name<'_>) -> bool {
        let (own, other) = (&*self.name, name.bytes);
        // Two words cover most names, and calling `memcmp` is a twentieth of a push.
        let same_ends = || own.first_chunk::<8>() == other.first_chunk() && own.last_chunk::<8>() == other.last_chunk();
        self.namespace == name.namespace
            && own.len() == other.len()
            && if matches!(own.len(), 8..=16) { same_ends() } else { own == other }
    }

    pub(crate) fn origin(&self) -> Timestamp {
        self.origin.load(SeqCst)
    }

    /// Fixes the origin, before the first use of a channel that is already in the directory. Asked
    /// any earlier, `forgotten` could miss a whole life of the name that came and went meanwhile.
    #[inline]
    pub(crate) fn fix_origin(&self, forgotten: impl FnOnce() -> Timestamp) {
        if self.origin() == 0 {
            let _ = self.origin.compare_exchange(0, forgotten(), SeqCst, SeqCst);
        }
    }

    /// Tells every sleeping reader that the log has changed.
    #[inline]
    pub(crate) fn ring_readers(&self) {
        if self.readers.any_flagged() {
            self.readers.visit_flagged(&mut |watcher| {
                watcher.bell.ring();
                false
            });
        }
    }

    /// Whether a push has user code to run.
    #[inline]
    pub(crate) fn has_callbacks(&self) -> bool {
        self.callbacks.any_flagged() || self.waiters.any() || self.matches.has_callbacks()
    }

    /// Subscriptions that a push would reach now, through patterns too.
    pub(crate) fn receivers(&self) -> usize {
        self.subscribers.load(SeqCst) + self.matches.weight()
    }

    /// Whether a subscriber's next message may be one of `sequences`.
    pub(crate) fn is_awaited(&self, sequences: Range<u64>) -> bool {
        // In this order, because a reader joins the roster before it takes the introduction.
        self.matches.is_introducing(self)
            || self.readers.any(&|watcher| sequences.contains(&watcher.position.load(Acquire)))
            || self.callbacks.any(&|callback| sequences.contains(&callback.position.load(Acquire)))
    }
}
