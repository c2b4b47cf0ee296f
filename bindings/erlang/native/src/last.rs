//! What `last` means for each channel: the cursor of its latest poll, subscribe or delivery.
//!
//! An entry outlives its channel's history, because only the cursor tells whether an expired message was
//! seen. A channel with history always keeps its entry, or its messages would repeat. The other entries
//! are *idle*, and share a budget. Past it the oldest are forgotten, and `last` is `OLDEST` again for those.

use crate::terms::ShortBytes;
use papaya::{Equivalent, HashMap};
use parking_lot::Mutex;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use tmq::{Engine, NOW, Name, Namespace, OLDEST, Timestamp};

/// The bytes of idle entries that are never forgotten.
const IDLE_BUDGET: usize = 16 << 20;
/// About what an entry takes, beyond its name.
const ENTRY_BYTES: usize = 128;
/// The cursor of an entry that is being removed, so that no update goes into it and is lost.
const FORGOTTEN: Timestamp = NOW;

/// A channel's name as a map key.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct OwnedName(Namespace, ShortBytes);

impl OwnedName {
    pub(crate) fn new(name: Name<'_>) -> Self {
        Self(name.namespace, ShortBytes::from(name.bytes))
    }

    pub(crate) fn get(&self) -> Name<'_> {
        Name { namespace: self.0, bytes: &self.1 }
    }
}

impl Hash for OwnedName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.get().hash(state);
    }
}

impl Equivalent<OwnedName> for Name<'_> {
    fn equivalent(&self, key: &OwnedName) -> bool {
        *self == key.get()
    }
}

#[derive(Default)]
pub(crate) struct Last {
    entries: HashMap<OwnedName, AtomicU64, foldhash::fast::RandomState>,
    bytes: AtomicUsize,
    bytes_after_sweep: AtomicUsize,
    sweeping: Mutex<()>,
}

fn entry_bytes(name: Name<'_>) -> usize {
    ENTRY_BYTES + name.bytes.len()
}

impl Last {
    pub(crate) fn get(&self, name: Name<'_>) -> Timestamp {
        self.entries.pin().get(&name).map(|last| last.load(SeqCst)).filter(|&last| last != FORGOTTEN).unwrap_or(OLDEST)
    }

    pub(crate) fn advance(&self, name: Name<'_>, cursor: Timestamp) {
        self.replace(name, None, cursor);
    }

    /// Advances, unless `before` is given and is no longer the channel's.
    pub(crate) fn replace(&self, name: Name<'_>, before: Option<Timestamp>, cursor: Timestamp) -> bool {
        let entries = self.entries.pin();
        let next = |last: Timestamp| match before {
            Some(before) => (last == before).then_some(cursor),
            None => Some(last.max(cursor)),
        };
        loop {
            let last =
                entries.get(&name).unwrap_or_else(|| match entries.try_insert(OwnedName::new(name), OLDEST.into()) {
                    Ok(new) => {
                        self.bytes.fetch_add(entry_bytes(name), SeqCst);
                        new
                    }
                    Err(taken) => taken.current,
                });
            match last.try_update(SeqCst, SeqCst, next) {
                Ok(FORGOTTEN) | Err(FORGOTTEN) => self.remove_forgotten(name),
                result => return result.is_ok(),
            }
        }
    }

    fn remove_forgotten(&self, name: Name<'_>) {
        let _ = self.entries.pin().remove_if(&name, |_, last| last.load(SeqCst) == FORGOTTEN);
    }

    /// Whether the entries have doubled since the last sweep.
    fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) > 2 * self.bytes_after_sweep.load(SeqCst).max(IDLE_BUDGET)
    }

    /// If not, call `make_room` before a look. Callers then cannot add entries faster than they are swept.
    pub(crate) fn has_room_for(&self, name: Name<'_>) -> bool {
        !self.is_full() || self.entries.pin().contains_key(&name)
    }

    /// Sweeps if it is full, which is too slow for a normal scheduler.
    pub(crate) fn make_room(&self, engine: &Engine) {
        if self.is_full() {
            let _sweeping = self.sweeping.lock();
            if self.is_full() {
                self.sweep(engine);
            }
        }
    }

    pub(crate) fn forget_idle(&self, engine: &Engine) {
        let _sweeping = self.sweeping.lock();
        if self.bytes.load(SeqCst) > IDLE_BUDGET {
            self.sweep(engine);
        }
    }

    fn sweep(&self, engine: &Engine) {
        let entries = self.entries.pin();
        // Before the listing: a later push and look changes the entry, which then stays.
        let mut idle: Vec<_> = entries.iter().map(|(name, last)| (name.get(), last, last.load(SeqCst))).collect();
        // A poll of each would count as a gap in the engine's metrics.
        let channels = engine.channels();
        let with_history: foldhash::HashSet<_> = channels
            .iter()
            .filter(|channel| channel.messages > 0)
            .map(|channel| Name { namespace: channel.namespace, bytes: &channel.name })
            .collect();
        idle.retain(|(name, ..)| !with_history.contains(name));
        idle.sort_unstable_by_key(|&(.., seen)| std::cmp::Reverse(seen));
        let mut idle_bytes = 0;
        for (name, last, seen) in idle {
            idle_bytes += entry_bytes(name);
            if idle_bytes > IDLE_BUDGET && last.compare_exchange(seen, FORGOTTEN, SeqCst, SeqCst).is_ok() {
                self.bytes.fetch_sub(entry_bytes(name), SeqCst);
                self.remove_forgotten(name);
            }
        }
        self.bytes_after_sweep.store(self.bytes.load(SeqCst), SeqCst);
    }
}
