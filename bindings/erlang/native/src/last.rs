//! What `last` means for each channel: the cursor of its latest poll, subscribe or delivery.
//!
//! A channel with nothing to replay needs no entry, because all that is kept is then the same thing.
//! So there are about as many entries as channels with history.

use crate::terms::ShortBytes;
use papaya::{Equivalent, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use tmq::{Engine, Name, Namespace, OLDEST, Timestamp};

/// A channel's name as a map key.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct OwnedName(Namespace, ShortBytes);

impl OwnedName {
    pub(crate) fn new(name: Name<'_>) -> Self {
        Self(name.namespace, ShortBytes::from_slice(name.bytes))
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
pub(crate) struct Last(HashMap<OwnedName, AtomicU64, foldhash::fast::RandomState>);

fn has_history(engine: &Engine, name: Name<'_>) -> bool {
    engine.poll(name, OLDEST, 1).is_ok_and(|polled| !polled.is_empty())
}

impl Last {
    pub(crate) fn get(&self, name: Name<'_>) -> Timestamp {
        self.0.pin().get(&name).map_or(OLDEST, |last| last.load(SeqCst))
    }

    pub(crate) fn advance(&self, engine: &Engine, name: Name<'_>, cursor: Timestamp) {
        self.replace(engine, name, None, cursor.min(engine.latest()));
    }

    /// Advances, unless `before` is given and is no longer the channel's.
    pub(crate) fn replace(
        &self,
        engine: &Engine,
        name: Name<'_>,
        before: Option<Timestamp>,
        cursor: Timestamp,
    ) -> bool {
        let entries = self.0.pin();
        let last = match entries.get(&name) {
            Some(last) => last,
            None if has_history(engine, name) => entries.get_or_insert(OwnedName::new(name), OLDEST.into()),
            None => return true,
        };
        match before {
            Some(before) => last.compare_exchange(before, cursor, SeqCst, SeqCst).is_ok(),
            None => {
                last.fetch_max(cursor, SeqCst);
                true
            }
        }
    }

    pub(crate) fn forget_idle(&self, engine: &Engine) {
        let entries = self.0.pin();
        for (name, last) in &entries {
            // A later push and look would change the entry, which then stays.
            let seen = last.load(SeqCst);
            if !has_history(engine, name.get()) {
                let _ = entries.remove_if(name, |_, last| last.load(SeqCst) == seen);
            }
        }
    }
}
