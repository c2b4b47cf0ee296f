//! What a heavy channel has beyond its record: a log of its own, and those who follow that.

use super::history::Footprint;
use super::log::Log;
use super::name::Label;
use super::patterns::Matches;
use super::reader::Watcher;
use super::roster::Roster;
use super::sync::{AtomicU64, AtomicUsize};
use super::{Name, Namespace, Timestamp};
use crossbeam_epoch::Guard;

/// One spell of being heavy. It ends when the log is empty and closes; the next has a new `id`.
///
/// The fields that every push reads come first, to share a cache line.
#[repr(C)]
pub(crate) struct Heavy {
    pub(crate) log: Log,
    pub(crate) matches: Matches,
    pub(crate) readers: Roster<Watcher>,
    /// Readers that found no seat in the record. They keep the channel heavy.
    pub(crate) holders: AtomicUsize,
    pub(crate) footprint: Footprint,
    /// Its place in the history's order of age.
    pub(crate) due: AtomicU64,
    pub(crate) id: u64,
    /// Earlier than all of the channel's messages.
    pub(crate) born: Timestamp,
    name: Label,
    namespace: Namespace,
}

impl Heavy {
    pub(crate) fn new(id: u64, name: Name<'_>, log: Log, born: Timestamp, due: Timestamp) -> Self {
        Self {
            log,
            matches: Matches::default(),
            readers: Roster::default(),
            holders: AtomicUsize::new(0),
            footprint: Footprint::default(),
            due: AtomicU64::new(due),
            id,
            born,
            name: Label::new(name.bytes),
            namespace: name.namespace,
        }
    }

    #[inline]
    pub(crate) fn name(&self) -> Name<'_> {
        Name { namespace: self.namespace, bytes: &self.name }
    }

    /// Tells every sleeping reader that the log has changed.
    #[inline]
    pub(crate) fn ring_readers(&self, guard: &Guard) {
        if self.readers.any_flagged() {
            self.readers.visit_flagged(Some(guard), &mut |watcher| {
                watcher.bell.ring();
                false
            });
        }
    }
}
