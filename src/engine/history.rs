//! The books on heavy channels: where each segment is, how many bytes each channel takes, and when it next expires.
//!
//! A segment is entered here just after it is linked, and removed just after it is trimmed. The
//! logs are right without these entries, so a thread that stalls in between only slows a search.

use super::Timestamp;
use super::channel::Channel;
use super::heavy::Heavy;
use super::log::{Index, Lease, Log, Segment};
use super::sync::{AtomicIsize, AtomicU64, OrderedMap, Relaxed, SeqCst, fence};
use crossbeam_utils::CachePadded;
use std::sync::Arc;

/// What a segment costs beyond itself: its index entry, and the allocator's headers.
const SEGMENT_OVERHEAD: usize = 144;
/// The same for a channel: its record, and its entries in the directory, the ranking and the schedule.
const CHANNEL_OVERHEAD: usize = size_of::<Channel>() + size_of::<Heavy>() + 320;

/// What a pattern's reader keeps for each channel that it follows.
const MATCH_OVERHEAD: usize = 320;

const MATCH_BITS: u32 = 20;
const MATCHES: i64 = (1 << MATCH_BITS) - 1;
const TICKET_BITS: u32 = 54;

#[derive(Default)]
pub(crate) struct History {
    /// Every segment, under its channel's id and its first timestamp.
    segments: OrderedMap<(u64, Timestamp), (Arc<Segment>, Arc<Heavy>)>,
    /// Every channel with history, under its [`Footprint::rank`].
    ranking: OrderedMap<u64, Arc<Heavy>>,
    /// Every heavy channel, under its id and a time that is no later than the end of its oldest segment.
    /// A race can leave it a second entry, which moves on until it meets the first.
    schedule: OrderedMap<(Timestamp, u64), Arc<Heavy>>,
    tickets: AtomicU64,
    bytes: CachePadded<AtomicIsize>,
}

#[derive(Default)]
pub(crate) struct Footprint {
    /// `bytes:44 matches:20`. The bytes of its segments are signed, because a trim can be booked
    /// before its append.
    size: AtomicU64,
    /// `class:10 ticket:54`, or 0 if unranked. Footprints within an eighth of each other share a class,
    /// so few changes move a channel. Tickets are unique and count down: the longest in a class is first.
    rank: AtomicU64,
}

/// A channel's log together with its entries in the history.
pub(crate) struct Indexed<'a> {
    history: &'a History,
    channel: &'a Heavy,
}

impl Index for Indexed<'_> {
    #[inline]
    fn log(&self) -> &Log {
        &self.channel.log
    }

    fn segment_at(&self, time: Timestamp) -> Option<Lease> {
        let entry = self.history.segments.at_or_before(&(self.channel.id, time))?;
        (entry.key().0 == self.channel.id).then(|| entry.value().0.lease())?
    }
}

impl History {
    #[inline]
    pub(crate) fn of<'a>(&'a self, channel: &'a Heavy) -> Indexed<'a> {
        Indexed { history: self, channel }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(SeqCst).max(0) as usize
    }

    pub(crate) fn footprint(channel: &Heavy) -> usize {
        with_overhead(channel, channel.footprint.size.load(SeqCst)).max(0) as usize
    }

    pub(crate) fn has_new_matches(channel: &Heavy) -> bool {
        channel.footprint.size.load(SeqCst) as i64 & MATCHES != matches(channel)
    }

    /// Books a segment that was just linked.
    pub(crate) fn add(&self, channel: &Arc<Heavy>, lease: &Lease) {
        let key = (channel.id, lease.start());
        self.segments.insert(key, (lease.header(), Arc::clone(channel)));
        // Either a trim finds the entry, or we find that the trim has been.
        fence(SeqCst);
        if channel.log.head().first() > lease.first() {
            self.segments.remove(&key);
        }
        self.charge(channel, (lease.bytes() + SEGMENT_OVERHEAD) as isize);
    }

    /// Books a segment that was just trimmed.
    pub(crate) fn remove(&self, channel: &Arc<Heavy>, lease: &Lease) {
        fence(SeqCst);
        self.segments.remove(&(channel.id, lease.start()));
        self.charge(channel, -((lease.bytes() + SEGMENT_OVERHEAD) as isize));
    }

    /// Adds `bytes` to a channel's footprint, and counts its matches anew.
    pub(crate) fn charge(&self, channel: &Arc<Heavy>, bytes: isize) {
        let matches = matches(channel);
        let changed = |size: u64| ((size as i64 & !MATCHES) + ((bytes as i64) << MATCH_BITS) + matches) as u64;
        let before = channel.footprint.size.try_update(SeqCst, SeqCst, |size| Some(changed(size))).unwrap_or_default();
        self.bytes.fetch_add(with_overhead(channel, changed(before)) - with_overhead(channel, before), SeqCst);
        // Whoever swaps a rank out removes its entry, so one entry remains however threads race.
        loop {
            let class = class(Self::footprint(channel));
            if channel.footprint.rank.load(SeqCst) >> TICKET_BITS == class {
                return;
            }
            let mut rank = 0;
            if class != 0 {
                rank = class << TICKET_BITS | !self.tickets.fetch_add(1, Relaxed) & ((1 << TICKET_BITS) - 1);
                self.ranking.insert(rank, Arc::clone(channel));
            }
            let old = channel.footprint.rank.swap(rank, SeqCst);
            if old != 0 {
                self.ranking.remove(&old);
            }
        }
    }

    /// The heaviest channel whose rank is at most `rank`, and its rank.
    pub(crate) fn heaviest(&self, rank: u64) -> Option<(u64, Arc<Heavy>)> {
        self.ranking.at_or_before(&rank).map(|entry| (*entry.key(), Arc::clone(entry.value())))
    }

    pub(crate) fn schedule(&self, channel: &Arc<Heavy>) {
        self.schedule.insert((channel.due.load(SeqCst), channel.id), Arc::clone(channel));
    }

    /// Moves a channel's entry to a later time. It is never out of the schedule meanwhile.
    pub(crate) fn postpone(&self, channel: &Arc<Heavy>, from: Timestamp, to: Timestamp) {
        channel.due.fetch_max(to, SeqCst);
        self.schedule(channel);
        self.unschedule(channel, from);
    }

    pub(crate) fn unschedule(&self, channel: &Heavy, due: Timestamp) {
        self.schedule.remove(&(due, channel.id));
    }

    /// Every heavy channel with its time in the schedule, the earliest first.
    pub(crate) fn scheduled(&self) -> impl Iterator<Item = (Timestamp, Arc<Heavy>)> {
        self.schedule.iter().map(|entry| (entry.key().0, Arc::clone(entry.value())))
    }
}

/// A channel counts only while it has history. Without any, it is there for a handle or a subscriber.
fn with_overhead(channel: &Heavy, size: u64) -> isize {
    let (segments, matches) = ((size as i64 >> MATCH_BITS) as isize, (size as i64 & MATCHES) as usize);
    segments
        + if segments > 0 {
            (CHANNEL_OVERHEAD + 2 * channel.name().bytes.len() + matches * MATCH_OVERHEAD) as isize
        } else {
            0
        }
}

fn matches(channel: &Heavy) -> i64 {
    (channel.matches.len() as i64).min(MATCHES)
}

/// The leading four bits of `footprint`, and their position.
fn class(footprint: usize) -> u64 {
    let Some(log) = footprint.checked_ilog2() else { return 0 };
    u64::from(log) << 3 | (footprint as u64 * 8) >> log & 7
}
