//! The logs that a reader follows, merged into one stream by timestamp.
//!
//! A publisher's later push has a later timestamp (see `timeline`), so merging keeps its order, as
//! long as we never take a message while an earlier one of that publisher is out of sight. Hence
//! the *horizon*, read before we look for news. A message no later than the horizon belongs to a
//! push that had started by then. Its publisher's earlier pushes had therefore returned, bells rung,
//! and we find them all. Later messages wait for the next batch.

use super::bell::Bell;
use crate::engine::channel::Channel;
use crate::engine::log::{Cursor, Next, Run};
use crate::engine::roster::Seat;
use crate::engine::shared::Shared;
use crate::engine::sync::{AtomicU64, MODEL_CHECKING, Release};
use crate::engine::{Gap, Timestamp, Token};
use slab::Slab;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

/// Up to this many sources are looked at directly, which costs their pushers nothing.
const FEW: usize = if MODEL_CHECKING { 1 } else { 4 };
/// A batch ends once its messages come to about this much.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// In a rank: a channel's own subscription gets each message before any pattern does, as in Redis.
const FOR_PATTERN: u64 = 1 << 63;

/// A reader, as one channel sees it.
pub(crate) struct Watcher {
    pub(crate) bell: Bell,
    /// Messages of the channel that it has had. Age does not take the others from it.
    pub(crate) position: AtomicU64,
}

/// One channel, followed for one subscription.
pub(super) struct Source {
    pub(super) channel: Arc<Channel>,
    pub(super) token: Token,
    pub(super) cursor: Cursor,
    watcher: Arc<Watcher>,
    seat: Seat,
    state: State,
    /// Of two sources on one channel, the lower gets a message first.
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
    /// Its channel has retired. In `Sources::finished`.
    Finished,
}

impl Drop for Source {
    fn drop(&mut self) {
        self.channel.readers.leave(self.seat);
    }
}

/// A stretch of a batch.
pub(super) enum Part {
    Messages {
        source: usize,
        run: Run,
    },
    Gap {
        source: usize,
        gap: Gap,
    },
    /// A loss that no log shows, such as a pattern's in channels that are gone.
    Notice {
        token: Token,
        gap: Gap,
    },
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
    pub(super) finished: Vec<usize>,
    /// Those that hold on to segments.
    holding: Vec<usize>,
    /// The source that follows a channel by name, by the channel's id.
    by_name: foldhash::HashMap<u64, usize>,
    added: u64,
}

impl Sources {
    pub(super) fn add(
        &mut self,
        channel: Arc<Channel>,
        token: Token,
        mut cursor: Cursor,
        bell: Bell,
        for_pattern: bool,
    ) -> usize {
        let watcher = Arc::new(Watcher { bell, position: AtomicU64::new(cursor.sequence()) });
        let seat = channel.readers.join(&watcher);
        cursor.release_all();
        self.added += 1;
        let rank = if for_pattern { FOR_PATTERN } else { 0 } | self.added;
        if !for_pattern {
            self.by_name.insert(channel.id, self.all.vacant_key());
        }
        let key = self.all.insert(Source {
            channel,
            token,
            cursor,
            watcher,
            seat,
            state: State::Watched,
            rank,
            holding: false,
        });
        self.watched.push(key);
        key
    }

    pub(super) fn remove(&mut self, key: usize) -> Source {
        let source = self.all.remove(key);
        if source.rank & FOR_PATTERN == 0 {
            self.by_name.remove(&source.channel.id);
        }
        // A reader that subscribes and unsubscribes, but never reads, must not grow.
        if self.watched.len() > 2 * self.all.len() + FEW {
            self.watched.retain(|&key| self.all.contains(key));
            self.watched.sort_unstable();
            self.watched.dedup();
        }
        source
    }

    pub(super) fn is_finished(&self, key: usize) -> bool {
        self.all.get(key).is_some_and(|source| source.state == State::Finished)
    }

    pub(super) fn rang(&mut self, key: usize) {
        if let Some(source) = self.all.get_mut(key).filter(|source| source.state == State::Flagged) {
            source.state = State::Watched;
            self.watched.push(key);
        }
    }

    /// Lets go of what the last batch pointed into. Unless `all`, a few cursors keep their place.
    #[inline]
    pub(super) fn release(&mut self, all: bool) {
        let keep = !all && self.holding.len() <= FEW;
        self.holding.retain(|&key| {
            let Some(source) = self.all.get_mut(key) else { return false };
            if keep {
                source.cursor.release_passed()
            } else {
                source.cursor.release_all()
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
            let index = shared.history.of(&source.channel);
            let mut next = source.cursor.peek(&index);
            if next == Next::End && flag {
                source.channel.readers.flag(source.seat);
                next = source.cursor.peek(&index);
            }
            if flag {
                source.cursor.release_all();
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

    /// A push rings one source at a time, so a pattern's may show a message before the channel's own
    /// does. This looks at that one too, and returns how far the pattern's may go.
    fn let_name_go_first(&mut self, shared: &Shared, for_pattern: usize) -> Timestamp {
        let named = self.by_name.get(&self.all[for_pattern].channel.id).copied();
        let Some(key) = named.filter(|&key| self.all[key].state != State::Queued) else { return Timestamp::MAX };
        self.hold(key);
        let source = &mut self.all[key];
        let (next, passed) = (source.cursor.peek(&shared.history.of(&source.channel)), source.cursor.previous());
        if next != Next::End {
            self.place(key, next);
        }
        passed
    }

    /// The timestamp of the next thing that is known of.
    #[inline]
    pub(super) fn earliest(&self) -> Option<Timestamp> {
        self.queue.peek().map(|Reverse((timestamp, ..))| *timestamp)
    }

    /// Adds up to `limit` events to `parts`, none later than `horizon`. Returns how many.
    #[inline]
    pub(super) fn merge(&mut self, shared: &Shared, horizon: Timestamp, limit: usize, parts: &mut Vec<Part>) -> usize {
        let (mut count, mut bytes) = (0, 0);
        while count < limit && bytes < MAX_BATCH_BYTES && self.earliest().is_some_and(|earliest| earliest <= horizon) {
            let Some(Reverse((_, rank, key))) = self.queue.pop() else { break };
            if self.all.get(key).is_none_or(|source| source.rank != rank) {
                continue;
            }
            let horizon =
                if rank & FOR_PATTERN == 0 { horizon } else { horizon.min(self.let_name_go_first(shared, key)) };
            let source = &mut self.all[key];
            let index = shared.history.of(&source.channel);
            let mut next = source.cursor.peek(&index);
            if next != Next::Gap {
                let until = self.queue.peek().map_or(horizon, |&Reverse((timestamp, other, _))| {
                    horizon.min(timestamp.saturating_sub(u64::from(other < rank)))
                });
                let run = source.cursor.take(limit - count, until);
                if run.len() > 0 {
                    count += run.len();
                    bytes += run.len() * source.cursor.bytes_per_message();
                    parts.push(Part::Messages { source: key, run });
                }
            } else if let Some(gap) = source.cursor.take_gap() {
                shared.count_gap(true);
                count += 1;
                parts.push(Part::Gap { source: key, gap });
            }
            source.watcher.position.store(source.cursor.sequence(), Release);
            next = source.cursor.peek(&index);
            self.hold(key);
            self.place(key, next);
        }
        count
    }
}
