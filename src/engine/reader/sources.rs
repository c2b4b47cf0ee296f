//! The heavy channels' logs that a reader follows, in the order of their next messages.

use super::batch::Part;
use super::bell::Bell;
use crate::engine::Timestamp;
use crate::engine::heavy::Heavy;
use crate::engine::inbox::Key;
use crate::engine::log::{Next, Position};
use crate::engine::roster::Seat;
use crate::engine::shared::Shared;
use crate::engine::sync::{AtomicU64, MODEL_CHECKING, Release};
use slab::Slab;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

/// Up to this many sources are looked at directly, which costs their pushers nothing.
const FEW: usize = if MODEL_CHECKING { 1 } else { 4 };

/// A reader, as one channel sees it.
pub(crate) struct Watcher {
    pub(crate) bell: Bell,
    /// Messages of the channel that it has had. Age does not take the others from it.
    pub(crate) position: AtomicU64,
}

/// One log, followed for one subscription.
pub(super) struct Source {
    pub(super) heavy: Arc<Heavy>,
    pub(super) owner: Key,
    pub(super) position: Position,
    /// The timestamp of the last message that it gave. The position may have passed lost ones since.
    pub(super) taken: Timestamp,
    watcher: Arc<Watcher>,
    seat: Seat,
    state: State,
    /// Its owner's rank, and then a number that tells it from earlier sources with its key.
    rank: u64,
    /// Whether it is in `Sources::holding`.
    holding: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// In `Sources::watched`.
    Watched,
    /// In `Sources::queue`.
    Queued,
    /// In neither. Its bell will ring.
    Flagged,
    /// Its log has closed. In `Sources::finished`.
    Finished,
    /// Only the latest batch needs it. In `Sources::spent`.
    Spent,
}

impl Drop for Source {
    fn drop(&mut self) {
        self.heavy.readers.leave(self.seat);
    }
}

/// The lists hold keys into `all`. An entry that disagrees with its source's state or rank is left
/// over from a source that was removed, and is skipped.
#[derive(Default)]
pub(super) struct Sources {
    pub(super) all: Slab<Source>,
    /// Those that had nothing when last looked at, and are looked at for each batch.
    watched: Vec<usize>,
    /// Those with something, by its timestamp (0 for a gap) and their rank.
    queue: BinaryHeap<Reverse<(Timestamp, u64, usize)>>,
    finished: Vec<usize>,
    spent: Vec<usize>,
    /// Those that hold on to segments.
    holding: Vec<usize>,
    added: u32,
}

impl Sources {
    /// Follows a log from `position`. What is there already is in the queue when this returns.
    pub(super) fn add(
        &mut self,
        shared: &Shared,
        heavy: Arc<Heavy>,
        owner: Key,
        position: Position,
        bell: Bell,
    ) -> usize {
        let watcher = Arc::new(Watcher { bell, position: AtomicU64::new(position.sequence()) });
        let (seat, mut position) = (heavy.readers.join(&watcher), position.in_log(heavy.id));
        let next = position.peek(&shared.history.of(&heavy));
        position.release_all();
        self.added = self.added.wrapping_add(1);
        let rank = u64::from(owner.rank) << 32 | u64::from(self.added % u32::MAX);
        let key = self.all.insert(Source {
            heavy,
            owner,
            position,
            taken: 0,
            watcher,
            seat,
            state: State::Watched,
            rank,
            holding: false,
        });
        self.place(key, next);
        key
    }

    pub(super) fn remove(&mut self, key: usize) -> Source {
        let source = self.all.remove(key);
        if self.queue.len() > 2 * self.all.len() + FEW {
            self.queue.retain(|&Reverse((_, rank, key))| self.all.get(key).is_some_and(|source| source.rank == rank));
        }
        // A reader that subscribes and unsubscribes, but never reads, must not grow.
        if self.watched.len() > 2 * self.all.len() + FEW {
            self.watched.retain(|&key| self.all.contains(key));
            self.watched.sort_unstable();
            self.watched.dedup();
        }
        source
    }

    /// A source whose log has closed, and which has given all that it had. Each comes once.
    #[inline]
    pub(super) fn next_finished(&mut self) -> Option<usize> {
        loop {
            let key = self.finished.pop()?;
            if let Some(source) = self.all.get_mut(key).filter(|source| source.state == State::Finished) {
                source.state = State::Spent;
                self.spent.push(key);
                return Some(key);
            }
        }
    }

    pub(super) fn are_all_flagged(&self) -> bool {
        self.watched.is_empty()
    }

    pub(super) fn rang(&mut self, key: usize) {
        if let Some(source) = self.all.get_mut(key).filter(|source| source.state == State::Flagged) {
            source.state = State::Watched;
            self.watched.push(key);
        }
    }

    /// Lets go of what the last batch pointed into. Unless `all`, a few positions keep their place.
    #[inline]
    pub(super) fn release(&mut self, all: bool) {
        while let Some(key) = self.spent.pop() {
            self.remove(key);
        }
        let keep = !all && self.holding.len() <= FEW;
        self.holding.retain(|&key| {
            let Some(source) = self.all.get_mut(key) else { return false };
            if keep {
                source.position.release_passed()
            } else {
                source.position.release_all()
            }
            source.holding &= keep;
            keep
        });
    }

    /// Queues the watched sources that have something. Flags the rest, if `all` or they are many.
    #[inline]
    pub(super) fn gather(&mut self, shared: &Shared, all: bool) {
        let flag = all || self.watched.len() > FEW;
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&key| {
            let Some(source) = self.all.get_mut(key).filter(|source| source.state == State::Watched) else {
                return false;
            };
            let index = shared.history.of(&source.heavy);
            let mut next = source.position.peek(&index);
            if next == Next::End && flag {
                source.heavy.readers.flag(source.seat);
                next = source.position.peek(&index);
            }
            if flag {
                source.position.release_all();
            }
            match next {
                Next::End if flag => source.state = State::Flagged,
                Next::End => self.hold(key),
                _ => {
                    self.place(key, next);
                    if !flag {
                        self.hold(key);
                    }
                }
            }
            next == Next::End && !flag
        });
        self.watched = watched;
    }

    #[inline]
    fn hold(&mut self, key: usize) {
        if !std::mem::replace(&mut self.all[key].holding, true) {
            self.holding.push(key);
        }
    }

    /// Files a source under what it has next.
    #[inline]
    fn place(&mut self, key: usize, next: Next) {
        let source = &mut self.all[key];
        source.state = State::Queued;
        match next {
            Next::Message(timestamp) => self.queue.push(Reverse((timestamp, source.rank, key))),
            Next::Gap => self.queue.push(Reverse((0, source.rank, key))),
            Next::End => {
                source.state = State::Watched;
                self.watched.push(key);
            }
            Next::Closed => {
                source.state = State::Finished;
                self.finished.push(key);
            }
        }
    }

    /// The timestamp (0 for a gap) and the rank of the next thing that is known of.
    #[inline]
    pub(super) fn next(&mut self) -> Option<(Timestamp, u64)> {
        loop {
            let &Reverse((timestamp, rank, key)) = self.queue.peek()?;
            if self.all.get(key).is_some_and(|source| source.rank == rank) {
                return Some((timestamp, rank));
            }
            self.queue.pop();
        }
    }

    /// Takes that thing: a gap, or up to `limit` messages that are no later than `horizon` and come before
    /// both `rival` and the other sources'. Returns its source too.
    #[inline]
    pub(super) fn take(
        &mut self,
        shared: &Shared,
        limit: usize,
        horizon: Timestamp,
        rival: Option<(Timestamp, u64)>,
    ) -> Option<(&Source, Part)> {
        let Reverse((_, rank, key)) = self.queue.pop()?;
        let others = [self.next(), rival].into_iter().flatten();
        let until =
            others.map(|(timestamp, other)| timestamp.saturating_sub(u64::from(other < rank))).fold(horizon, u64::min);
        let source = &mut self.all[key];
        let index = shared.history.of(&source.heavy);
        source.position.peek(&index);
        let part = match source.position.take_gap() {
            Some(gap) => Some(Part::LogGap { source: key, gap }),
            None => Some(source.position.take(limit, until))
                .filter(|run| run.len() > 0)
                .map(|run| Part::Run { source: key, run }),
        };
        source.watcher.position.store(source.position.sequence(), Release);
        source.taken = source.position.previous();
        let next = source.position.peek(&index);
        self.hold(key);
        self.place(key, next);
        Some((&self.all[key], part?))
    }
}
