//! A push, from start to end: append, tell the readers, run the callbacks, make room.

use super::callback::Fresh;
use super::channel::Channel;
use super::history::History;
use super::log::{Append, Growth, Lease, Refused};
use super::shared::Shared;
use super::{Error, Name, Namespace, Result, Timestamp};
use std::sync::Arc;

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
    Held(&'a Arc<Channel>),
}

impl Shared {
    /// The name comes in parts because a struct would come through memory, which shows in a push.
    pub(crate) fn push_named(&self, namespace: Namespace, bytes: &[u8], mark: u8, payload: &[u8]) -> Result<Timestamp> {
        self.push::<false>(Target::Named(Name { namespace, bytes }), mark, &[payload]).map(|receipt| receipt.timestamp)
    }

    pub(crate) fn push_held(&self, channel: &Arc<Channel>, mark: u8, payload: &[u8]) -> Result<Timestamp> {
        self.push::<false>(Target::Held(channel), mark, &[payload]).map(|receipt| receipt.timestamp)
    }

    /// Pushes `payloads`, which is not empty. Counts receivers only if `COUNT`.
    #[inline(always)]
    pub(crate) fn push<const COUNT: bool>(
        &self,
        target: Target<'_>,
        mark: u8,
        mut payloads: &[impl AsRef<[u8]>],
    ) -> Result<Receipt> {
        if let Target::Named(name) = target {
            self.config.check_name(name)?;
        }
        for payload in payloads {
            self.config.check_message(payload.as_ref().len())?;
        }
        let (pusher, mut receipt) = (self.counters.pushed.enter(), Receipt { timestamp: 0, receivers: 0 });
        while let Some((first, rest)) = payloads.split_first() {
            let first = first.as_ref();
            let stored = match target {
                Target::Held(channel) => self.store::<COUNT>(channel, mark, first, rest, &mut receipt),
                Target::Named(name) => {
                    let favourite = pusher.take_favourite();
                    let stored = match &favourite {
                        Some(channel) if channel.is_named(name) => {
                            self.store::<COUNT>(channel, mark, first, rest, &mut receipt)
                        }
                        _ => match self.directory.find(name, &self.directory.guard()) {
                            Some(channel) => self.store::<COUNT>(channel, mark, first, rest, &mut receipt),
                            None => Err(Refused::Closed),
                        },
                    };
                    // It may be the one that has closed.
                    pusher.set_favourite(favourite.filter(|_| stored.is_ok()));
                    stored
                }
            };
            match (stored, target) {
                (Ok((appended, unfinished)), _) => {
                    payloads = &payloads[appended.appended()..];
                    pusher.count(appended.appended() as u64);
                    // Only now, because no guard is held across callbacks or eviction. Wakers do run under one.
                    if let Some(channel) = unfinished {
                        let began_segment = appended.began_segment();
                        self.finish(&channel, appended);
                        if began_segment {
                            pusher.set_favourite(Some(channel));
                        }
                    }
                }
                (Err(Refused::Closed), Target::Named(name)) => self.create(name)?,
                (Err(Refused::Closed), Target::Held(_)) => unreachable!("a held channel does not retire"),
                (Err(Refused::OutOfMemory), _) => return Err(Error::OutOfMemory),
            }
        }
        Ok(receipt)
    }

    /// Appends and tells the readers. Returns the channel too if there is more to do.
    #[inline(always)]
    fn store<const COUNT: bool>(
        &self,
        channel: &Arc<Channel>,
        mark: u8,
        first: &[u8],
        rest: &[impl AsRef<[u8]>],
        receipt: &mut Receipt,
    ) -> std::result::Result<(Lease, Option<Arc<Channel>>), Refused> {
        let mut rematched = false;
        if COUNT {
            // Before the append, or a subscriber could get the message and leave without being counted.
            rematched = self.patterns.refresh(channel);
            receipt.receivers = channel.receivers();
        }
        // Read after the channel was found, so it is later than any cursor given out in its absence.
        let stamp = self.timeline.stamp();
        let growth = || Growth {
            quick: self.retention() / 4,
            max_bytes: History::weight(channel).min(self.config.max_memory / 64),
        };
        let how = Append { timeline: &self.timeline, pool: &self.pool, growth, earliest: stamp.earliest, mark };
        let appended = channel.log.append(&how, first, rest)?;
        receipt.timestamp = appended.timestamp_before(appended.last_appended() + 1);
        self.timeline.record(stamp, receipt.timestamp);
        rematched |= self.patterns.refresh(channel);
        channel.ring_readers();
        let unfinished = appended.began_segment() || rematched || channel.has_callbacks();
        Ok((appended, unfinished.then(|| Arc::clone(channel))))
    }

    fn finish(&self, channel: &Arc<Channel>, appended: Lease) {
        if appended.began_segment() {
            self.history.add(channel, &appended);
            self.drop_stub(channel);
        } else if History::has_new_matches(channel) {
            self.history.charge(channel, 0);
        }
        let index = appended.last_appended();
        if let Some(message) = appended.messages(index..index + 1).next().filter(|_| channel.has_callbacks()) {
            let sequence = appended.first() + index as u64;
            self.run_callbacks(channel, &Fresh { sequence, message, count: appended.appended() });
        }
        self.make_room();
    }
}
