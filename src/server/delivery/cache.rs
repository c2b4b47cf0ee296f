//! The pages that have lately been made from history, for others who replay the same stretch.

use super::page::Page;
use super::position::Position;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Long enough for clients that reconnect with back-off after the same outage.
const LIFETIME: Duration = Duration::from_secs(2);

/// All of one view's frames after `from` and up to `to`. None is a gap.
#[derive(Clone)]
pub(super) struct Stretch {
    pub(super) page: Rc<Page>,
    pub(super) from: Position,
    pub(super) to: Position,
}

/// A view's version, and where a stretch ends.
type Key = (u64, Position);

pub(super) struct Cache {
    stretches: BTreeMap<Key, Stretch>,
    /// Oldest first, each with the end of its time.
    queue: VecDeque<(Instant, Key)>,
    bytes: usize,
    max_bytes: usize,
}

impl Cache {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { stretches: BTreeMap::new(), queue: VecDeque::new(), bytes: 0, max_bytes }
    }

    /// A view's first stretch that ends after `position`. It may also begin after it.
    pub(super) fn next(&self, version: u64, position: Position) -> Option<&Stretch> {
        let (key, stretch) = self.stretches.range((Excluded((version, position)), Unbounded)).next()?;
        (key.0 == version).then_some(stretch)
    }

    pub(super) fn insert(&mut self, version: u64, stretch: Stretch) {
        let key = (version, stretch.to);
        self.bytes += stretch.page.len();
        match self.stretches.insert(key, stretch) {
            Some(replaced) => self.bytes -= replaced.page.len(),
            None => self.queue.push_back((Instant::now() + LIFETIME, key)),
        }
        while self.bytes > self.max_bytes {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let oldest = self.queue.pop_front().and_then(|(_, key)| self.stretches.remove(&key));
        self.bytes -= oldest.map_or(0, |stretch| stretch.page.len());
    }

    /// When there is next something to expire.
    pub(super) fn due(&self) -> Option<Instant> {
        self.queue.front().map(|oldest| oldest.0)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while self.due().is_some_and(|due| due <= now) {
            self.drop_oldest();
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.max_bytes);
    }
}
