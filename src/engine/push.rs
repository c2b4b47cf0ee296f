//! A push, from start to end: announce, append, tell the readers, run the callbacks, make room.

use super::burst::Burst;
use super::callback::{Audience, Fresh};
use super::channel::{Chain, Channel, Head};
use super::directory::Hint;
use super::heavy::Heavy;
use super::history::History;
use super::light::{Leased, Light, NOTICE_BYTES};
use super::log::{Append, Growth, Lease, Refused, record_words};
use super::patterns::Pattern;
use super::pushers::{Local, Pusher};
use super::shared::Shared;
use super::timeline::BurstClock;
use super::{Error, Name, Namespace, Result, Timestamp};
use crossbeam_epoch::Guard;
use std::sync::Arc;

/// A channel's segments may be this large, however little it has.
const SMALL_SEGMENT: usize = 1 << 10;

/// What a batch came to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    /// The timestamp of its last message.
    pub timestamp: Timestamp,
    /// How many subscriptions each message was for, patterns included.
    pub receivers: usize,
}

/// How a push finds its channel.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Named(Name<'a>),
    Held(&'a Channel),
}

/// What one step of a push has stored. With no message, the channel has changed its form, and the push starts again.
struct Step {
    messages: usize,
    bytes: usize,
    needs_room: bool,
    unfinished: Option<Unfinished>,
}

impl Step {
    /// The change of form may have taken memory.
    const AGAIN: Self = Self { messages: 0, bytes: 0, needs_room: true, unfinished: None };
}

/// What is left for when the thread is no longer pinned or announced, because it may take long.
enum Unfinished {
    Light { listeners: Option<Audience>, patterns: Vec<Arc<Pattern>>, message: Option<Leased>, sequence: u64 },
    Heavy { listeners: Option<Audience>, heavy: Option<Arc<Heavy>>, appended: Lease, messages: usize },
}

impl Shared {
    /// The name comes in parts because a struct would come through memory, which shows in a push.
    pub(crate) fn push_named(&self, namespace: Namespace, bytes: &[u8], mark: u8, payload: &[u8]) -> Result<Timestamp> {
        let name = Name { namespace, bytes };
        let hash = self.directory.hash(name);
        Ok(self.push::<false, 0>(Target::Named(name), hash, mark, &[payload], &mut Burst::new(self))?.0.timestamp)
    }

    pub(crate) fn push_held(&self, channel: &Channel, hash: u64, mark: u8, payload: &[u8]) -> Result<Timestamp> {
        Ok(self.push::<false, 0>(Target::Held(channel), hash, mark, &[payload], &mut Burst::new(self))?.0.timestamp)
    }

    /// Pushes `payloads`, which is not empty, to the channel whose name has `hash`. Counts receivers only
    /// if `COUNT`. Returns the stored bytes too. It may leave the thread pinned in `burst`, for the next.
    #[inline(always)]
    pub(crate) fn push<const COUNT: bool, const N: usize>(
        &self,
        target: Target<'_>,
        hash: u64,
        mark: u8,
        mut payloads: &[impl AsRef<[u8]>],
        burst: &mut Burst<'_, N>,
    ) -> Result<(Receipt, usize)> {
        if let Target::Named(name) = target {
            self.config.check_name(name)?;
        }
        for payload in payloads {
            self.config.check_message(payload.as_ref().len())?;
        }
        let (mut receipt, mut bytes, mut deferred) = (Receipt { timestamp: 0, receivers: 0 }, 0, None);
        let outcome = loop {
            let step = match self.store::<COUNT, N>(target, hash, mark, payloads, &mut receipt, burst) {
                Ok(step) => step,
                Err(error) => break Err(error),
            };
            (payloads, bytes) = (&payloads[step.messages..], bytes + step.bytes);
            match step.unfinished {
                // A light channel takes a batch one message at a time, and a waiter should get all of it.
                Some(light @ Unfinished::Light { .. }) if !payloads.is_empty() => {
                    deferred.replace(light).into_iter().for_each(|earlier| self.abandon(earlier))
                }
                Some(unfinished) => {
                    burst.interrupt();
                    self.finish(unfinished)
                }
                None => {}
            }
            if step.needs_room {
                self.make_room(receipt.timestamp);
            }
            if payloads.is_empty() {
                break Ok((receipt, bytes));
            }
        };
        if let Some(unfinished) = deferred {
            burst.interrupt();
            self.finish(unfinished);
        }
        outcome
    }

    #[inline(always)]
    fn store<const COUNT: bool, const N: usize>(
        &self,
        target: Target<'_>,
        hash: u64,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
        receipt: &mut Receipt,
        burst: &Burst<'_, N>,
    ) -> Result<Step> {
        let (hint, guard) = (burst.ahead.hint(burst.index), burst.ahead.pin());
        let clock = burst.clock.as_ref().filter(|_| N > 0);
        if let (Target::Named(_), Hint::Unknown) = (target, hint) {
            self.directory.prefetch_slot(hash, guard);
        }
        let mut pusher = self.pushers.announce(hash);
        let (channel, head) = match target {
            Target::Named(name) => self.open(name, hash, hint, Some(&mut pusher), guard)?,
            Target::Held(channel) => (channel, channel.head(guard)),
        };
        match head {
            Head::Heavy(heavy) => {
                self.store_heavy::<COUNT>(pusher, clock, channel, &heavy, mark, payloads, receipt, guard)
            }
            Head::Light(chain) => {
                self.store_light::<COUNT>(pusher, clock, channel, chain, mark, payloads, receipt, guard)
            }
            Head::Closed => Ok(Step::AGAIN),
        }
    }

    #[inline(always)]
    #[expect(clippy::too_many_arguments)]
    fn store_light<const COUNT: bool>(
        &self,
        mut pusher: Pusher<'_>,
        clock: Option<&BurstClock<'_>>,
        channel: &Channel,
        mut chain: Chain,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
        receipt: &mut Receipt,
        guard: &Guard,
    ) -> Result<Step> {
        let (name, payload) = (channel.name(), payloads[0].as_ref());
        let stays_light = |chain: &Chain| self.heavy_count.allows_light(chain.len() + payloads.len());
        let mut bytes = Light::size(name, payload.len());
        if !(self.light.takes(bytes) && stays_light(&chain)) {
            drop(pusher);
            // A push that fails must not leave a new, empty channel behind: nothing else would retire it.
            self.promote(channel, guard).inspect_err(|_| self.retire_one(channel, guard))?;
            return Ok(Step::AGAIN);
        }
        // Before the append, or a subscriber could get the message and leave without being counted.
        let tally = COUNT.then(|| self.patterns.tally(name, guard));
        if let Some(tally) = &tally {
            receipt.receivers = channel.subscribers() + tally.weight;
        }
        let (mut stamps, local) = (self.timeline.stamps(clock, pusher.stripe(), 1), pusher.local());
        let (writer, pool) = (&mut local.writer, &self.pool);
        let chunk_before = writer.as_ref().map(|writer| writer.chunk.start);
        let appended = self
            .light
            .append(writer, pool, channel, &mut chain, &mut stamps, (mark, payload), guard, stays_light)
            .inspect_err(|_| self.retire_one(channel, guard))?;
        let Some(message @ (link, timestamp)) = appended else { return Ok(Step::AGAIN) };
        stamps.finish(timestamp);
        receipt.timestamp = timestamp;
        let (listeners, mut patterns) = (channel.audience(guard), Vec::new());
        for seat in channel.readers.iter(guard) {
            self.light.notify(writer, pool, message, seat.inbox, seat.key);
            bytes += NOTICE_BYTES;
        }
        self.patterns.matching_again(name, tally, guard, |pattern| {
            self.light.notify(writer, pool, message, &pattern.inbox, pattern.key);
            bytes += NOTICE_BYTES;
            patterns.extend(pattern.callback.is_some().then(|| Arc::clone(pattern)));
        });
        let own_chunk = writer.as_ref().map(|writer| &writer.chunk);
        let has_opened = own_chunk.map(|chunk| chunk.start) != chunk_before;
        let unfinished = (listeners.is_some() || !patterns.is_empty()).then(|| {
            let chunk = own_chunk.filter(|chunk| chunk.contains(link)).cloned().or_else(|| self.light.chunk(link));
            (listeners, patterns, chunk)
        });
        let charged = if chain.is_charged() { 0 } else { channel.bytes() };
        local.charged += charged;
        bytes += charged;
        let needs_room = self.count_stored(local, bytes, timestamp) || has_opened;
        pusher.count(1);
        let unfinished = unfinished.map(|(listeners, patterns, chunk)| Unfinished::Light {
            listeners,
            patterns,
            message: chunk.map(|chunk| Leased { chunk, link }),
            sequence: chain.end(),
        });
        Ok(Step { messages: 1, bytes, needs_room, unfinished })
    }

    #[inline(always)]
    #[expect(clippy::too_many_arguments)]
    fn store_heavy<const COUNT: bool>(
        &self,
        mut pusher: Pusher<'_>,
        clock: Option<&BurstClock<'_>>,
        channel: &Channel,
        heavy: &Arc<Heavy>,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
        receipt: &mut Receipt,
        guard: &Guard,
    ) -> Result<Step> {
        let mut rematched = false;
        if COUNT {
            rematched = self.refresh_if_stale(channel, heavy, guard);
            receipt.receivers = channel.subscribers() + heavy.matches.weight();
        }
        let mut stamps = self.timeline.stamps(clock, pusher.stripe(), payloads.len());
        let growth = || {
            // A batch's messages are all equally new, so they may share a segment however little came before.
            let expected_bytes =
                payloads.iter().take(8192).map(|payload| Self::heavy_size(payload.as_ref())).sum::<usize>();
            let max_bytes = self.largest_segment(History::footprint(heavy).max(3 * expected_bytes));
            Growth { quick: self.retention() / 4, expected_bytes, max_bytes }
        };
        let how = Append { pool: &self.pool, growth, mark };
        let (appended, messages) = match heavy.log.append(
            &how,
            &mut stamps,
            pusher.local().segment.take(),
            payloads[0].as_ref(),
            &payloads[1..],
        ) {
            Ok(appended) => appended,
            Err(Refused::OutOfMemory) => return Err(Error::OutOfMemory),
            Err(Refused::Closed) => {
                self.demote(channel, heavy, guard);
                return Ok(Step::AGAIN);
            }
        };
        let timestamp = appended.timestamp_before(appended.last_appended() + 1);
        stamps.finish(timestamp);
        receipt.timestamp = timestamp;
        rematched |= self.refresh_if_stale(channel, heavy, guard);
        heavy.ring_readers(guard);
        let bytes = payloads[..messages].iter().map(|payload| Self::heavy_size(payload.as_ref())).sum();
        let needs_room = self.count_stored(pusher.local(), bytes, timestamp) || appended.began_segment() || rematched;
        pusher.count(messages);
        let listeners = channel.audience(guard);
        let needs_log = appended.began_segment() || rematched || heavy.matches.has_callbacks();
        let has_more = needs_log || listeners.is_some();
        if !has_more {
            pusher.local().segment = Some(appended).filter(Lease::is_small);
            return Ok(Step { messages, bytes, needs_room, unfinished: None });
        }
        let unfinished =
            Some(Unfinished::Heavy { listeners, heavy: needs_log.then(|| Arc::clone(heavy)), appended, messages });
        Ok(Step { messages, bytes, needs_room, unfinished })
    }

    /// The bytes that a message takes in a segment.
    #[inline(always)]
    pub(crate) fn heavy_size(payload: &[u8]) -> usize {
        8 * (1 + record_words(payload.len()))
    }

    /// A segment leaves whole, so it is a small part of its channel's `footprint`. Otherwise the segments
    /// that hold the newest quarter of the memory could fill all of it.
    pub(crate) fn largest_segment(&self, footprint: usize) -> usize {
        (footprint / 3).max(SMALL_SEGMENT).min(self.config.max_memory / 64)
    }

    /// Returns whether it has reported to the shared counts.
    #[inline(always)]
    fn count_stored(&self, local: &mut Local, bytes: usize, timestamp: Timestamp) -> bool {
        local.stored += bytes;
        let is_due = local.stored >= self.odometer.report_bytes;
        if is_due {
            self.odometer.report(std::mem::take(&mut local.stored), timestamp);
            self.light.charge(std::mem::take(&mut local.charged) as isize);
        }
        is_due
    }

    /// For one that a later one replaces.
    fn abandon(&self, (Unfinished::Light { listeners, .. } | Unfinished::Heavy { listeners, .. }): Unfinished) {
        self.dismiss(listeners);
    }

    #[inline(never)]
    fn finish(&self, unfinished: Unfinished) {
        match unfinished {
            Unfinished::Light { listeners, patterns, message, sequence } => {
                let fresh = message.as_ref().map(|leased| Fresh { sequence, message: leased.get().message });
                self.run_callbacks(listeners, patterns.iter(), fresh.as_ref(), 1);
            }
            Unfinished::Heavy { listeners, heavy, appended, messages } => {
                match &heavy {
                    Some(heavy) if appended.began_segment() => {
                        self.history.add(heavy, &appended);
                        self.drop_stub(heavy);
                    }
                    Some(heavy) if History::has_new_matches(heavy) => self.history.charge(heavy, 0),
                    _ => {}
                }
                let matched =
                    heavy.filter(|heavy| heavy.matches.has_callbacks()).and_then(|heavy| heavy.matches.load());
                let index = appended.last_appended();
                let sequence = appended.first() + index as u64;
                let fresh = appended.messages(index..index + 1).next().map(|message| Fresh { sequence, message });
                let patterns = matched.iter().flat_map(|matched| &matched.patterns);
                self.run_callbacks(listeners, patterns, fresh.as_ref(), messages);
            }
        }
    }
}
