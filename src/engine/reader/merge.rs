//! Merges all that a reader follows into one stream, by timestamp.
//!
//! The merge stops at the *horizon*: a time that was made an exact cursor (see `fence`) before the reader
//! last looked for news. Every message up to it is therefore in sight, and no other can join them. So the
//! stream is in the order of the timestamps, which keeps each publisher's order, and a delivered timestamp
//! is a cursor for all of the reader's topics. Later messages wait for the next batch.

use super::batch::Part;
use super::unread::Entry;
use super::{Following, NAMES_BELL, Reader};
use crate::engine::inbox::Inbox;
use crate::engine::sync::{Release, SeqCst};
use crate::engine::sys::prefetch;
use crate::engine::{Gap, NOW, Timestamp, Token};
use crossbeam_epoch::Guard;

/// A batch ends once the memory that it keeps comes to about this much.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// The subscriptions of this many light messages are fetched into the cache together.
const LOOK_AHEAD: usize = 32;
/// Fewer subscriptions than this stay in the cache by themselves.
const MANY_SUBSCRIPTIONS: usize = 1024;

impl Reader {
    /// Makes `time`, which is settled, the horizon.
    pub(super) fn settle(&mut self, time: Timestamp, guard: &Guard) {
        let mut unnoticed = Vec::new();
        self.engine.shared().fence_all(time, guard, |channel| unnoticed.push(channel));
        for channel in unnoticed {
            self.token_of(channel, guard).inspect(|&token| self.look_at_channel(token, self.known_until, guard));
            if !self.patterns.is_empty() {
                self.look_for_patterns(channel, guard);
            }
        }
        self.look_for_news(false);
        self.known_until = self.known_until.max(time);
    }

    #[inline]
    pub(super) fn look_for_news(&mut self, flag_all: bool) {
        self.note_loss();
        if self.bells.any_rung() {
            let mut rung = std::mem::take(&mut self.rung);
            self.bells.take_rung(&mut rung);
            for bell in rung.drain(..) {
                match bell {
                    NAMES_BELL => self.open_inbox(&crossbeam_epoch::pin()),
                    _ if bell % 2 == 0 => self.sources.rang(bell / 2 - 1),
                    _ => self.open_pattern(Token(bell / 2), &crossbeam_epoch::pin()),
                }
            }
            self.rung = rung;
        }
        self.sources.gather(self.engine.shared(), flag_all);
    }

    /// Takes an inbox's notices. Returns false if some have left the history.
    pub(super) fn collect(&mut self, inbox: &Inbox) -> bool {
        inbox.newest.load(SeqCst) == 0 || {
            self.bells.sleeper.progress.hold_from(0);
            self.unread.collect(&self.engine.shared().light, inbox)
        }
    }

    /// Call it after reading the time, so that no later message or cursor overtakes the notice.
    #[inline]
    pub(super) fn note_loss(&mut self) {
        let timeline = &self.engine.shared().timeline;
        if timeline.has_lost_since(self.lost_before) {
            self.lost_before = timeline.lost_before.load(SeqCst);
            for (token, following) in &self.subscriptions {
                let timestamp = match following {
                    Following::Channel(named) => self.position(named).map_or(1, |(_, previous)| previous.max(1)),
                    Following::Pattern(_) => self.lost_before,
                };
                self.gaps.push_back((Token(token), Gap { timestamp, missed: None }));
            }
        }
    }

    /// Deals with the sources whose logs have closed.
    #[inline]
    fn leave_closed_logs(&mut self) {
        while let Some(key) = self.sources.next_finished() {
            let source = &self.sources.all[key];
            let token = Token(source.owner.token as usize);
            match &mut self.subscriptions[token.0] {
                Following::Pattern(followed) => _ = followed.sources.remove(&source.heavy.id),
                Following::Channel(_) => self.leave_log(token, key, &crossbeam_epoch::pin()),
            }
        }
    }

    /// The next light message to deliver, and the index of its lease. It drops repeats and notes losses.
    #[inline(always)]
    fn next_light(&mut self) -> Option<(Entry, usize)> {
        loop {
            let entry = self.unread.first()?;
            let token = Token(entry.key.token as usize);
            let expected = match self.subscriptions.get(token.0) {
                Some(Following::Channel(named))
                    if named.rank == entry.key.rank && named.source().is_none() && named.previous < entry.timestamp =>
                {
                    Some(named.sequence as u32).map(|sequence| sequence.wrapping_add(1))
                }
                Some(Following::Pattern(followed))
                    if followed.pattern.key == entry.key && followed.delivered < entry.timestamp =>
                {
                    None
                }
                _ => {
                    self.unread.pop();
                    continue;
                }
            };
            match (self.leases.find(&self.engine.shared().light, entry.link), expected) {
                (Some(lease), _)
                    if expected.is_none_or(|it| it == self.leases.0[lease].message(entry.link).sequence) =>
                {
                    return Some((entry, lease));
                }
                (lease, _) => self.recover(token, entry, lease.is_some(), expected.is_some()),
            }
        }
    }

    /// The first entry's message has left the history, or else is not the next of its channel.
    #[cold]
    fn recover(&mut self, token: Token, entry: Entry, is_readable: bool, is_named: bool) {
        let guard = &crossbeam_epoch::pin();
        if !is_readable {
            self.unread.pop();
        }
        let gaps = self.gaps.len();
        if is_named {
            // A loss is the usual cause, and then the messages that remain are in the queue already.
            self.look_at_channel(token, NOW, guard);
            if is_readable && self.gaps.len() == gaps {
                self.look_at_channel(token, 0, guard);
            }
        } else {
            self.miss(token, entry.timestamp, guard);
        }
        self.leave_closed_logs();
    }

    /// The timestamp of the next thing that it knows of, or 0 for a gap.
    #[inline]
    pub(super) fn earliest(&mut self) -> Option<Timestamp> {
        self.leave_closed_logs();
        let light = self.next_light().map(|(entry, _)| entry.timestamp);
        let scan = self.scans.peek().map(|scan| scan.0.first);
        [light, self.sources.next().map(|next| next.0), scan, self.gaps.front().map(|_| 0)].into_iter().flatten().min()
    }

    /// Tells expiry which light messages it still wants.
    #[inline]
    pub(super) fn publish_progress(&mut self) {
        let wanted = [self.unread.first().map(|entry| entry.timestamp), self.scans.peek().map(|scan| scan.0.first)];
        let (progress, from) = (&self.bells.sleeper.progress, wanted.into_iter().flatten().fold(NOW, u64::min));
        if progress.unread_from.load(crate::engine::sync::Relaxed) != from {
            progress.delivered.store(self.delivered, Release);
            progress.unread_from.store(from, Release);
        }
    }

    /// Makes a batch of up to `limit` events, none later than `until`. Returns how many.
    pub(super) fn fill(&mut self, limit: usize, until: Option<Timestamp>) -> usize {
        self.bells.stay_awake();
        self.parts.clear();
        self.leases.0.clear();
        self.sources.release(false);
        let is_one_channel = self.subscriptions.len() == 1 && self.patterns.is_empty();
        let len = if is_one_channel && until.is_none() && !self.engine.shared().timeline.is_assigned {
            // One channel has its order with no horizon.
            self.look_for_news(false);
            self.merge(NOW, limit)
        } else {
            self.fill_to_a_horizon(limit, until)
        };
        self.publish_progress();
        len
    }

    fn fill_to_a_horizon(&mut self, limit: usize, until: Option<Timestamp>) -> usize {
        // Each log pins for itself, which is nearly free inside this.
        let guard = &crossbeam_epoch::pin();
        loop {
            self.look_for_news(false);
            // A fence takes cache lines from the pushers, so a reader with no news makes none.
            let Some(wanted) = until.or_else(|| self.earliest()) else { return 0 };
            let timeline = &self.engine.shared().timeline;
            let mut horizon = timeline.settled();
            if wanted > horizon {
                // A message is there at that time, or else it is the caller's cursor, which may be in the future.
                timeline.raise(if until.is_some() { wanted.min(timeline.latest()) } else { wanted });
                horizon = timeline.settled();
            }
            self.settle(horizon, guard);
            let len = self.merge(horizon.min(until.unwrap_or(NOW)), limit);
            if len > 0 || limit == 0 || until.is_some() {
                return len;
            }
        }
    }

    #[inline(always)]
    fn merge(&mut self, horizon: Timestamp, limit: usize) -> usize {
        let (mut count, mut bytes, mut fetched) = (0, 0, 0);
        while count < limit && (count == 0 || bytes + self.leases.bytes() < MAX_BATCH_BYTES) {
            self.leave_closed_logs();
            if fetched == 0 && self.subscriptions.len() >= MANY_SUBSCRIPTIONS {
                fetched = self.prefetch_subscriptions(LOOK_AHEAD.min(limit - count));
            }
            let (light, heavy) = (self.next_light(), self.sources.next());
            let rival = light.map(|(entry, _)| entry.order());
            let next = [rival, heavy].into_iter().flatten().min();
            let scan = self.scans.peek().map(|scan| scan.0.first);
            if scan.is_some_and(|first| first <= horizon && next.is_none_or(|next| first <= next.0)) {
                // Before the gaps, so that those of one stretch of time make one notice.
                self.scan(&crossbeam_epoch::pin());
            } else if let Some((token, gap)) = self.gaps.pop_front() {
                if let Following::Pattern(followed) = &mut self.subscriptions[token.0] {
                    followed.has_gap = false;
                }
                self.engine.shared().count_gap(true);
                self.parts.push(Part::Gap { token, gap });
                count += 1;
            } else if next.is_none_or(|next| next.0 > horizon) {
                break;
            } else if let Some((entry, lease)) = light.filter(|_| next == rival) {
                self.take_light(entry, lease);
                (count, fetched) = (count + 1, fetched.saturating_sub(1));
            } else {
                let (shared, horizon) = (self.engine.shared(), scan.map_or(horizon, |first| horizon.min(first - 1)));
                let Some((source, mut part)) = self.sources.take(shared, limit - count, horizon, rival) else {
                    continue;
                };
                if let Part::Run { run, .. } = &part {
                    (count, bytes) = (count + run.len(), bytes + run.len() * source.position.bytes_per_message());
                    self.delivered = source.taken;
                    if let (true, Following::Pattern(followed)) =
                        (super::is_for_pattern(source.owner), &mut self.subscriptions[source.owner.token as usize])
                    {
                        followed.delivered = followed.delivered.max(source.taken);
                    }
                } else {
                    if let (Part::LogGap { gap, .. }, Following::Pattern(followed)) =
                        (&mut part, &self.subscriptions[source.owner.token as usize])
                    {
                        // Resuming from the end of one channel's loss would skip the other channels' messages.
                        gap.timestamp = followed.delivered.max(1);
                    }
                    shared.count_gap(true);
                    count += 1;
                }
                self.parts.push(part);
            }
        }
        count
    }

    #[inline(always)]
    fn take_light(&mut self, entry: Entry, lease: usize) {
        let token = Token(entry.key.token as usize);
        match &mut self.subscriptions[token.0] {
            Following::Channel(named) => (named.sequence, named.previous) = (named.sequence + 1, entry.timestamp),
            Following::Pattern(followed) => followed.delivered = entry.timestamp,
        }
        self.parts.push(Part::Light { token, lease, link: entry.link });
        self.delivered = entry.timestamp;
        self.unread.pop();
    }

    /// Starts fetching the subscriptions of up to `most` light messages. Returns how many.
    fn prefetch_subscriptions(&mut self, most: usize) -> usize {
        let Some(first) = self.unread.first().map(|entry| entry.key.token as usize) else { return 0 };
        let Some(own) = self.subscriptions.get(first).map(|own| std::ptr::from_ref(own).addr()) else { return 0 };
        let next = self.unread.iter().take(most);
        let len = next.len();
        for entry in next {
            // Slab's own look-up would read the entry.
            let start =
                own.wrapping_add((entry.key.token as usize).wrapping_sub(first).wrapping_mul(size_of::<Following>()));
            [0, size_of::<Following>() - 1].into_iter().for_each(|offset| prefetch(start.wrapping_add(offset)));
        }
        len
    }
}
