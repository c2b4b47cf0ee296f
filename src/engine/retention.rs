//! What leaves the history, and when: by age, and to stay within the memory limit.

use super::Timestamp;
use super::channel::Channel;
use super::history::History;
use super::log::{End, Lease};
use super::shared::Shared;
use super::sync::{AtomicU64, Relaxed};
use std::sync::Arc;

/// Messages stay at least this long, whatever `max_age` is. It covers the moment between an append
/// and its delivery to waiters and new patterns, whose positions the log does not track.
const LEAST_RETENTION: u64 = 500_000_000;
/// A subscriber keeps up if what it has yet to read is younger than this.
const KEEPING_UP: u64 = 2_000_000_000;
/// For each channel that it passes over, an eviction frees this many more bytes, so that the next
/// push need not pass over them all again.
const FREED_PER_SKIP: usize = 1024;

impl Shared {
    /// Messages up to this time are too old to replay.
    pub(crate) fn replay_cutoff(&self) -> Timestamp {
        self.timeline.clock().saturating_sub(self.max_age.load(Relaxed))
    }

    /// Nanoseconds for which a message that everyone has read stays in memory.
    pub(crate) fn retention(&self) -> u64 {
        self.max_age.load(Relaxed).max(LEAST_RETENTION)
    }

    /// Frees what is old and read. Returns a time at or before the start of all that remains.
    pub(crate) fn expire(&self) -> Timestamp {
        let now = self.timeline.clock();
        let cutoff = now.saturating_sub(self.retention());
        let mut oldest = now;
        self.history.for_each_channel(|channel, mut start| {
            while start <= cutoff {
                let head = channel.log.head();
                let end = head.end();
                let due = head.is_stub() || (end.last <= cutoff && !channel.is_awaited(0..end.sequence));
                if !(due && self.trim(channel, &head, &end, &self.counters.expired)) {
                    start = if head.is_stub() { now } else { head.start() };
                    break;
                }
            }
            oldest = oldest.min(start);
        });
        self.directory.remove_retired();
        oldest
    }

    /// Evicts until the history is within its limit.
    #[inline]
    pub(crate) fn make_room(&self) {
        if self.history.bytes() > self.config.max_memory {
            self.evict(self.config.max_memory / 4);
            self.evict(0);
        }
    }

    /// Takes the oldest segment of the heaviest channel, again and again.
    ///
    /// Among many quiet channels, the heaviest is the one that was just pushed to. So a channel
    /// whose subscribers keep up is passed over, while such channels weigh less than `allowance`.
    fn evict(&self, allowance: usize) {
        let limit = self.config.max_memory;
        let young = self.timeline.clock().saturating_sub(KEEPING_UP);
        let (mut rank, mut spared, mut goal) = (u64::MAX, 0, limit);
        while self.history.bytes() > goal {
            // Each step pins for itself, which is nearly free inside this.
            let _guard = crossbeam_epoch::pin();
            let Some((found, channel)) = self.history.heaviest(rank) else { return };
            let head = channel.log.head();
            let end = head.end();
            let weight = History::weight(&channel);
            // One message can outweigh the allowance, and it must still arrive.
            let affordable = spared + weight <= allowance || (spared == 0 && allowance > 0 && end.is_open());
            let awaited = || {
                // In the order in which a new pattern comes to read a channel, so that no step is missed.
                self.patterns.has_new_match(&channel)
                    || channel.is_awaited(head.first()..end.sequence)
                    || channel.waiters.any()
            };
            if affordable && !head.is_stub() && end.last > young && awaited() {
                spared += weight;
                goal = (goal - FREED_PER_SKIP).max(limit - limit / 16);
                rank = found - 1;
            } else if !self.trim(&channel, &head, &end, &self.counters.evicted)
                && (head.is_stub() || head.end() == end && end.is_open())
            {
                // No race was lost, so there is nothing here to take.
                rank = found - 1;
            }
        }
    }

    /// Removes the empty segment that a channel's first message leaves behind it.
    pub(crate) fn drop_stub(&self, channel: &Arc<Channel>) {
        let head = channel.log.head();
        if head.is_stub() {
            channel.log.trim(&head, &head.end(), &self.pool);
        }
    }

    /// Removes `head` from its channel, and retires the channel if that was the last of it.
    fn trim(&self, channel: &Arc<Channel>, head: &Lease, end: &End, counter: &AtomicU64) -> bool {
        if !channel.log.trim(head, end, &self.pool) {
            return false;
        }
        if !head.is_stub() {
            counter.fetch_add(end.sequence - head.first(), Relaxed);
            self.history.remove(channel, head);
        }
        if self.retire(channel) {
            self.directory.remove_later(channel);
        }
        true
    }
}
