//! How a channel becomes heavy, and light again.
//!
//! Promotion copies the channel's messages into a new log, with their timestamps and sequence numbers,
//! and swaps that into the head. An append or a fence meanwhile makes the swap fail. The originals stay in
//! their chunks until those leave, so a reader that has notices of them loses nothing.
//!
//! A log that is empty closes, and whoever finds it closed makes the channel light again.

use super::channel::{Chain, Channel, Gone, Head, MAX_LIGHT_MESSAGES};
use super::heavy::Heavy;
use super::log::{Append, Growth, Lease, Log};
use super::shared::Shared;
use super::sync::{AtomicIsize, AtomicU64, MODEL_CHECKING, Relaxed, SeqCst};
use super::{Error, Result};
use crossbeam_epoch::Guard;
use std::sync::Arc;

/// A channel that has this many messages is promoted, while few channels are heavy.
const FEW_MESSAGES: usize = if MODEL_CHECKING { 2 } else { 8 };
/// More heavy channels than this would not fit in the processor's cache, and their segments would be short.
const FEW_CHANNELS: usize = 4096;
/// Nor are they few if each would have less of the memory than this.
const LEAST_SHARE: usize = 16 << 10;

pub(crate) struct HeavyCount {
    /// Signed, because a demotion can be counted before its promotion.
    now: AtomicIsize,
    few: isize,
    ids: AtomicU64,
}

impl HeavyCount {
    pub(crate) fn new(max_memory: usize) -> Self {
        Self {
            now: AtomicIsize::new(0),
            few: FEW_CHANNELS.min(max_memory / LEAST_SHARE) as isize,
            ids: AtomicU64::new(1),
        }
    }

    /// Whether a channel can have this many messages and stay light.
    #[inline(always)]
    pub(crate) fn allows_light(&self, messages: usize) -> bool {
        messages < FEW_MESSAGES || (messages <= MAX_LIGHT_MESSAGES && self.now.load(Relaxed) >= self.few)
    }
}

impl Shared {
    /// Makes a light channel heavy, unless another thread does first.
    #[cold]
    pub(crate) fn promote(&self, channel: &Channel, guard: &Guard) -> Result<()> {
        while let Head::Light(mut chain) = channel.head(guard) {
            let Some((log, segments)) = self.copy(&chain)? else { continue };
            let due = segments.first().map_or_else(|| self.timeline.floor(), Lease::start);
            let id = self.heavy_count.ids.fetch_add(1, Relaxed);
            let born = if chain.end() == 0 { self.timeline.settled() } else { channel.born.load(SeqCst) };
            let heavy = Arc::new(Heavy::new(id, channel.name(), log, born, due));
            // A fence spoils the swap but not the copy, and fences can come faster than copies are made.
            loop {
                heavy.log.fence(chain.floor());
                if channel.make_heavy(&chain, &heavy) {
                    channel.born.fetch_max(born, SeqCst);
                    self.heavy_count.now.fetch_add(1, Relaxed);
                    self.light.charge(if chain.is_charged() { -(channel.bytes() as isize) } else { 0 });
                    self.refresh(channel, &heavy, guard);
                    segments.iter().for_each(|segment| self.history.add(&heavy, segment));
                    self.drop_stub(&heavy);
                    return Ok(());
                }
                match channel.head(guard) {
                    Head::Light(now) if now.newest() == chain.newest() => chain = now,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// A log with the chain's messages, and its segments. There is none if a message has left meanwhile.
    fn copy(&self, chain: &Chain) -> Result<Option<(Log, Vec<Lease>)>> {
        let Some(newest_first) = self.light.newest_first(chain).collect::<Option<Vec<_>>>() else { return Ok(None) };
        let log = Log::new(&self.pool, chain.gone.sequence, chain.gone.previous()).ok_or(Error::OutOfMemory)?;
        let bytes = newest_first.iter().map(|leased| Self::heavy_size(leased.get().message.data)).sum::<usize>();
        let growth = || Growth { quick: 0, expected_bytes: bytes, max_bytes: self.largest_segment(3 * bytes) };
        let mut segments = Vec::new();
        for message in newest_first.iter().rev().map(|leased| leased.get().message) {
            let (how, stamps) = (
                Append { pool: &self.pool, growth, mark: message.mark },
                &mut self.timeline.stamp_again(message.timestamp),
            );
            let (lease, _) = log.append(&how, stamps, None, message.data, &[[]; 0]).map_err(|_| Error::OutOfMemory)?;
            // A clone, because only a lease that is dropped tells the segment of its append.
            segments.extend(lease.began_segment().then(|| lease.clone()));
        }
        Ok(Some((log, segments)))
    }

    /// Does what a heavy channel's pushers must have done before they return: tells those who follow it,
    /// by name or by a pattern, of its log. Any thread may repeat it.
    #[cold]
    pub(crate) fn refresh(&self, channel: &Channel, heavy: &Arc<Heavy>, guard: &Guard) {
        if heavy.matches.is_new() {
            self.history.schedule(heavy);
            channel.readers.iter(guard).for_each(|seat| seat.inbox.report_promotion(seat.key));
        }
        self.patterns.refresh(heavy, guard);
    }

    /// Returns whether there was anything to do.
    #[inline(always)]
    pub(crate) fn refresh_if_stale(&self, channel: &Channel, heavy: &Arc<Heavy>, guard: &Guard) -> bool {
        self.patterns.is_stale(heavy).then(|| self.refresh(channel, heavy, guard)).is_some()
    }

    /// The channel whose log `heavy` still is.
    pub(crate) fn channel_of<'g>(&self, heavy: &Heavy, guard: &'g Guard) -> Option<&'g Channel> {
        let (channel, head) = self.directory.find(heavy.name(), self.directory.hash(heavy.name()), guard)?;
        matches!(head, Head::Heavy(own) if own.id == heavy.id).then_some(channel)
    }

    /// Makes a channel that the caller holds heavy, and keeps it so until [`release_heavy`](Self::release_heavy).
    pub(crate) fn hold_heavy(&self, channel: &Channel, guard: &Guard) -> Result<()> {
        loop {
            let Head::Heavy(heavy) = channel.head(guard) else {
                self.promote(channel, guard)?;
                continue;
            };
            // As in `Channel::hold`.
            heavy.holders.fetch_add(1, SeqCst);
            if heavy.log.disturb_closing() {
                self.make_room(0);
                return Ok(());
            }
            self.demote(channel, &heavy, guard);
        }
    }

    pub(crate) fn release_heavy(&self, heavy: &Arc<Heavy>) {
        if heavy.holders.fetch_sub(1, SeqCst) == 1 {
            self.close_log(heavy, &self.counters.expired);
        }
    }

    /// Closes a log that has no message and no holder. `counter` gets the messages that no trim has counted yet.
    pub(crate) fn close_log(&self, heavy: &Arc<Heavy>, counter: &AtomicU64) {
        let guard = &crossbeam_epoch::pin();
        let closed = heavy.log.close(|end| {
            let Some(channel) = self.channel_of(heavy, guard).filter(|_| heavy.holders.load(SeqCst) == 0) else {
                return false;
            };
            // Before closing, so that whoever finds it closed finds these done.
            self.refresh_if_stale(channel, heavy, guard);
            self.timeline.raise(end.last);
            self.patterns.losses.note(heavy.name(), end.last);
            counter.fetch_add(channel.note_gone(Gone { time: end.last, sequence: end.sequence }), Relaxed);
            true
        });
        if let Some(end) = closed {
            heavy.matches.withdraw(heavy, end.last);
            self.history.unschedule(heavy, heavy.due.load(SeqCst));
            self.channel_of(heavy, guard).inspect(|channel| self.demote(channel, heavy, guard));
        }
    }

    /// Makes a channel whose log has closed light again, unless another thread has.
    #[cold]
    pub(crate) fn demote(&self, channel: &Channel, closed: &Arc<Heavy>, guard: &Guard) {
        // First, because a fence cannot find the log afterwards, and a stalled pusher may not have rung.
        closed.ring_readers(guard);
        // The log's floor went with its open slot. No fence was later than this.
        if channel.make_light(closed, self.timeline.settled(), guard) {
            self.heavy_count.now.fetch_sub(1, Relaxed);
            self.retire_one(channel, guard);
        }
    }

    /// The channel's head, which is no log that had closed.
    pub(crate) fn open_head<'g>(&self, channel: &'g Channel, guard: &'g Guard) -> Head<'g> {
        loop {
            match channel.head(guard) {
                Head::Heavy(heavy) if heavy.log.is_closed() => self.demote(channel, &heavy, guard),
                head => return head,
            }
        }
    }
}
