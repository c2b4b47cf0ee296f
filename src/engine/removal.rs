//! How messages leave the history, for expiry and eviction alike.

use super::Timestamp;
use super::channel::{Channel, Gone, Head};
use super::directory::{GROUP, Lookahead};
use super::heavy::Heavy;
use super::light::{Chunk, Entry, Link, Stored};
use super::log::{End, Lease};
use super::shared::Shared;
use super::sync::{AtomicU64, Relaxed, SeqCst};
use crossbeam_epoch::Guard;
use std::sync::Arc;

impl Shared {
    /// Notes a chunk's messages as gone, up to the first that is later than `until` or that `keep` wants.
    /// Frees the chunk if that is all of them and it is sealed. Every step can be repeated by any thread.
    pub(crate) fn release_chunk(
        &self,
        chunk: &Chunk,
        until: Timestamp,
        counter: &AtomicU64,
        keep: impl Fn(&Entry<'_>) -> bool,
    ) {
        let is_sealed = !chunk.is_open();
        let mut end = chunk.start + chunk.used() as Link;
        let (mut links, mut hashes) = (Vec::new(), Vec::new());
        for (link, entry) in chunk.entries(chunk.released.load(SeqCst)) {
            if matches!(entry, Entry::Message(stored) if stored.message.timestamp > until) || keep(&entry) {
                end = end.min(link);
                break;
            }
            if let Entry::Message(stored) = entry {
                links.push(link);
                hashes.push(self.directory.hash(stored.name));
            }
        }
        if links.is_empty() && end < chunk.start + chunk.used() as Link {
            return;
        }
        let (announced, ahead) =
            (self.pushers.announced().collect::<Vec<_>>(), Lookahead::<GROUP>::new(&self.directory));
        let guard = ahead.pin();
        let (mut retired, mut gone, mut freed) = (self.directory.retired(&self.counters.retired, guard), 0, 0);
        // One time for all, or each message would write its own to these.
        let last = chunk.last().min(until);
        self.timeline.raise(last);
        self.directory.tombstones.expect(last, guard);
        for (links, hashes) in links.chunks(GROUP).zip(hashes.chunks(GROUP)) {
            hashes.iter().for_each(|&hash| self.directory.tombstones.prefetch(hash, guard));
            ahead.fetch(hashes);
            for (index, (&link, &hash)) in links.iter().zip(hashes).enumerate() {
                let stored = chunk.message(link);
                // A channel that was made after the fetch is a later life of the name.
                let found = self.directory.find_with(ahead.hint(index), stored.name, hash, guard);
                if let Some(channel) = self.lose(&stored, last, found, announced.contains(&hash), guard) {
                    let sequence = channel.gone().extend(stored.sequence);
                    gone += channel.note_gone(Gone { time: stored.message.timestamp, sequence });
                    freed += self.retire(channel, hash, &mut retired, guard);
                }
            }
        }
        drop(retired);
        // A thread hands its garbage over by the count of objects, and this was one for a whole chunk.
        guard.flush();
        counter.fetch_add(gone, Relaxed);
        self.light.charge(-(freed as isize));
        let released = (end - chunk.start) as usize;
        chunk.released.fetch_max(released, SeqCst);
        if is_sealed && released == chunk.used() {
            self.light.remove(chunk);
        }
    }

    /// Tells the patterns that a message is leaving, with others up to `last`.
    /// Returns its channel, unless that has it elsewhere or is gone.
    #[inline(always)]
    fn lose<'g>(
        &self,
        stored: &Stored<'_>,
        last: Timestamp,
        found: Option<(&'g Channel, Head<'g>)>,
        is_announced: bool,
        guard: &'g Guard,
    ) -> Option<&'g Channel> {
        let (name, timestamp) = (stored.name, stored.message.timestamp);
        if let Some((channel, Head::Heavy(heavy))) = &found {
            // Its readers must know of the copy before they miss the original.
            if heavy.matches.is_new() {
                self.refresh(channel, heavy, guard);
            }
            return None;
        }
        self.patterns.losses.note(name, last);
        if is_announced {
            // A stalled pusher may owe notices of this channel's messages, which no fence will find now.
            self.patterns.matching(name, guard, |pattern| pattern.inbox.report_loss(timestamp));
        }
        Some(found?.0)
    }

    /// Removes the empty segment that a log's first message leaves behind it.
    pub(crate) fn drop_stub(&self, heavy: &Heavy) {
        let head = heavy.log.head();
        if head.is_stub() {
            heavy.log.trim(&head, &head.end(), &self.pool);
        }
    }

    /// Removes `head` from its log, and closes the log if that was the last of it.
    pub(crate) fn trim(&self, heavy: &Arc<Heavy>, head: &Lease, end: &End, counter: &AtomicU64) -> bool {
        if !heavy.log.trim(head, end, &self.pool) {
            return false;
        }
        if !head.is_stub() {
            let gone = Gone { time: end.last, sequence: end.sequence };
            counter
                .fetch_add(self.channel_of(heavy, &crossbeam_epoch::pin()).map_or(0, |it| it.note_gone(gone)), Relaxed);
            self.history.remove(heavy, head);
        }
        self.close_log(heavy, counter);
        true
    }
}
