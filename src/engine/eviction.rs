//! What leaves the history to keep it within the memory limit.
//!
//! 1. First goes what is past its age, and is kept only for a subscriber that has stalled.
//! 2. The newest quarter of the limit never goes, whatever channels it is on.
//! 3. Beyond that the heaviest channel gives way. All light channels count as one, and go oldest first.
//!
//! The pusher that passes the limit evicts, and several may at once. No rule asks who is subscribed.

use super::history::History;
use super::odometer::PROTECTED_STEPS;
use super::shared::Shared;
use super::sync::{AtomicU64, SeqCst};
use super::{NOW, Timestamp};

/// For each channel that it passes over, an eviction frees this many more bytes, so that the next
/// push need not pass over them all again.
const FREED_PER_SKIP: usize = 1024;

impl Shared {
    /// Evicts until the history is within its limit. The message at `pushed` stays in any case.
    #[inline]
    pub(crate) fn make_room(&self, pushed: Timestamp) {
        if self.bytes() > self.config.max_memory {
            self.evict(pushed);
        }
    }

    #[inline(never)]
    fn evict(&self, pushed: Timestamp) {
        let mut steps = PROTECTED_STEPS;
        loop {
            let protected = self.odometer.before(steps);
            if self.evict_before(protected) {
                return;
            }
            // If the quarter has moved on, this thread has stalled, and others took what it looked for.
            if self.odometer.before(steps) == protected {
                // The newest quarter and a huge message do not fit together, so the quarter must shrink.
                if steps == 0 {
                    self.evict_before(pushed);
                    return;
                }
                steps /= 2;
            }
        }
    }

    /// Evicts among the messages before `protected`. Returns whether that was enough.
    fn evict_before(&self, protected: Timestamp) -> bool {
        let (limit, latest) = (self.config.max_memory, protected.saturating_sub(1));
        let aged = self.timeline.older_than(self.retention()).min(latest);
        while self.bytes() > limit && self.evict_chunk(aged, &self.counters.expired) {}
        for (due, heavy) in self.history.scheduled().take_while(|(due, _)| *due <= aged && self.bytes() > limit) {
            while self.bytes() > limit && self.trim_aged(&heavy, due, aged, |_| false) {}
        }
        let (mut rank, mut goal, mut has_chunks) = (u64::MAX, limit, true);
        while self.bytes() > goal {
            // Each step pins for itself, which is nearly free inside this.
            let _guard = crossbeam_epoch::pin();
            let heaviest = self.history.heaviest(rank);
            if has_chunks && heaviest.as_ref().is_none_or(|(_, heavy)| History::footprint(heavy) <= self.light.bytes())
            {
                has_chunks = self.evict_chunk(latest, &self.counters.evicted);
                continue;
            }
            let Some((found, heavy)) = heaviest else { return self.bytes() <= limit };
            let head = heavy.log.head();
            let end = head.end();
            if !head.is_stub() && end.last > latest {
                goal = goal.saturating_sub(FREED_PER_SKIP).max(limit - limit / 16);
                rank = found - 1;
            } else if !self.trim(&heavy, &head, &end, &self.counters.evicted)
                && (head.is_stub() || head.end() == end && end.is_open())
            {
                // No race was lost, so there is nothing here to take.
                rank = found - 1;
            }
        }
        true
    }

    /// Evicts the oldest chunk that has nothing after `latest`. Returns whether there was one.
    fn evict_chunk(&self, latest: Timestamp, counter: &AtomicU64) -> bool {
        // Chunks are in order of age, but for one that each pusher may have been slow to fill.
        let unclaimed = self.light.chunks().filter(|chunk| !chunk.is_claimed.load(SeqCst));
        for chunk in unclaimed.take(self.pushers.len() + 1).filter(|chunk| chunk.last() <= latest) {
            if chunk.is_open() {
                self.pushers.seal(&chunk);
            }
            if !chunk.is_open() && chunk.last() <= latest {
                if !chunk.is_claimed.swap(true, SeqCst) {
                    self.release_chunk(&chunk, NOW, counter, |_| false);
                }
                return true;
            }
        }
        false
    }
}
