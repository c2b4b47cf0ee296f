//! What leaves the history for its age. Whatever a subscriber has yet to read stays.

use super::Timestamp;
use super::heavy::Heavy;
use super::light::{Chunk, Entry};
use super::shared::Shared;
use super::sync::{Acquire, Relaxed, SeqCst};
use super::sys;
use std::sync::Arc;

/// Messages stay at least this long, whatever `max_age` is. It covers the moment between an append
/// and its delivery to waiters, whose positions nothing tracks.
const LEAST_RETENTION: u64 = 500_000_000;
/// Tombstones stay at least this long after the last message has left.
const LEAST_REMEMBERED: u64 = 60_000_000_000;

impl Shared {
    /// Messages up to this time are too old to replay.
    pub(crate) fn replay_cutoff(&self) -> Timestamp {
        self.timeline.older_than(self.max_age.load(Relaxed))
    }

    /// Nanoseconds for which a message that everyone has read stays in memory.
    pub(crate) fn retention(&self) -> u64 {
        self.max_age.load(Relaxed).max(LEAST_RETENTION)
    }

    /// Frees what is old and read. It looks only at what is old.
    pub(crate) fn expire(&self) {
        let retention = self.retention();
        let cutoff = self.timeline.older_than(retention);
        // Chunks are in order of age, but for one that each pusher may have been slow to begin.
        let mut young = 0..self.pushers.len();
        for chunk in self.light.chunks().take_while(|chunk| chunk.first() <= cutoff || young.next().is_some()) {
            if chunk.first() <= cutoff || chunk.used() == 0 {
                if chunk.is_open() {
                    self.pushers.seal(&chunk);
                }
                self.release_chunk(&chunk, cutoff, &self.counters.expired, |entry| self.is_awaited(&chunk, entry));
            }
        }
        for (due, heavy) in self.history.scheduled().take_while(|(due, _)| *due <= cutoff) {
            while self.trim_aged(&heavy, due, cutoff, |end| self.is_log_awaited(&heavy, end)) {}
        }
        let remembered = retention.saturating_add(retention.max(LEAST_REMEMBERED));
        self.directory.tombstones.fold_until(self.timeline.older_than(remembered));
        self.timeline.forget_older_than(remembered);
        self.directory.shrink();
    }

    /// Trims the oldest segment of a channel that is `due`, if it ended by `cutoff` and `keep`, told its end,
    /// does not want it. Otherwise the channel gets its next place in the schedule. Returns whether to ask again.
    pub(crate) fn trim_aged(
        &self,
        heavy: &Arc<Heavy>,
        due: Timestamp,
        cutoff: Timestamp,
        keep: impl Fn(u64) -> bool,
    ) -> bool {
        let head = heavy.log.head();
        let end = head.end();
        if end.is_closed() {
            self.history.unschedule(heavy, due);
        } else if head.is_stub() && end.is_open() {
            self.history.postpone(heavy, due, self.timeline.latest().max(cutoff + 1));
            self.close_log(heavy, &self.counters.expired);
        } else if end.last > cutoff {
            self.history.postpone(heavy, due, end.last);
        } else if head.is_stub() || !keep(end.sequence) {
            // If a race was lost, the log has changed.
            return self.trim(heavy, &head, &end, &self.counters.expired) || head.end() != end || !end.is_open();
        }
        false
    }

    fn is_awaited(&self, chunk: &Chunk, entry: &Entry<'_>) -> bool {
        let stored = match entry {
            Entry::Message(stored) => stored,
            // A notice that did not fit beside its message stays as long as that does.
            Entry::Notice(notice) => {
                let is_kept = |other: Arc<Chunk>| other.start + other.released.load(SeqCst) as u64 <= notice.message;
                return !chunk.contains(notice.message) && self.light.chunk(notice.message).is_some_and(is_kept);
            }
        };
        let (guard, timestamp) = (&crossbeam_epoch::pin(), stored.message.timestamp);
        let mut is_awaited = false;
        self.patterns.matching(stored.name, guard, |pattern| is_awaited |= pattern.inbox.awaits(timestamp));
        is_awaited
            || self.directory.get(stored.name, guard).is_some_and(|channel| {
                let gone = channel.gone();
                channel.readers.iter(guard).any(|seat| seat.inbox.awaits(timestamp))
                    || (timestamp > gone.time && channel.has_callback_before(gone.extend(stored.sequence)))
            })
    }

    /// Whether a subscriber has yet to have all of a heavy channel's first `sequence` messages.
    fn is_log_awaited(&self, heavy: &Heavy, sequence: u64) -> bool {
        let guard = &crossbeam_epoch::pin();
        let Some(channel) = self.channel_of(heavy, guard) else { return false };
        // In this order, because a reader joins the roster before it strikes off what told it to.
        heavy.matches.is_introducing(heavy)
            || channel.readers.iter(guard).any(|seat| seat.inbox.awaits_log(seat.key))
            || heavy.readers.any(&|watcher| watcher.position.load(Acquire) < sequence)
            || channel.has_callback_before(sequence)
    }

    /// Gives what has been freed back to the system.
    pub(crate) fn return_memory(&self) {
        // A flush frees a few bags that are two epochs old.
        (0..256).for_each(|_| crossbeam_epoch::pin().flush());
        sys::release_free_memory();
        self.after_shrinking.get().inspect(|call| call());
    }
}
