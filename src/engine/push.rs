//! A push, from start to end: append, tell the readers, run the callbacks, make room.

use super::callback::Fresh;
use super::channel::Channel;
use super::history::History;
use super::log::{Append, Appended, Growth, Refused};
use super::shared::Shared;
use super::{Error, Name, Result, Timestamp};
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
    /// Pushes `payloads`, which is not empty. Counts receivers only if `COUNT`.
    #[inline]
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
        let mut receipt = Receipt { timestamp: 0, receivers: 0 };
        while let Some((first, rest)) = payloads.split_first() {
            let mut guard = None;
            let channel = match target {
                Target::Held(channel) => channel,
                Target::Named(name) => match self.directory.find(name, guard.insert(self.directory.guard())) {
                    Some(channel) => channel,
                    None => {
                        self.create(name)?;
                        continue;
                    }
                },
            };
            let appended = match self.store(channel, mark, first.as_ref(), rest) {
                Ok(appended) => appended,
                Err(Refused::OutOfMemory) => return Err(Error::OutOfMemory),
                Err(Refused::Closed) => {
                    self.directory.remove(channel);
                    continue;
                }
            };
            payloads = &payloads[appended.count..];
            receipt = Receipt { timestamp: appended.timestamp, receivers: if COUNT { channel.receivers() } else { 0 } };
            if appended.new_segment.is_some() || channel.has_callbacks() {
                // No guard is held across user code or eviction.
                let channel = Arc::clone(channel);
                drop(guard);
                self.finish(&channel, appended);
            }
        }
        Ok(receipt)
    }

    #[inline]
    fn store(
        &self,
        channel: &Arc<Channel>,
        mark: u8,
        first: &[u8],
        rest: &[impl AsRef<[u8]>],
    ) -> std::result::Result<Appended, Refused> {
        // Read after the channel was found, so it is later than any cursor given out in its absence.
        let stamp = self.timeline.stamp();
        let growth = || Growth {
            quick: self.retention() / 4,
            max_bytes: History::weight(channel).min(self.config.max_memory / 64),
        };
        let how = Append { timeline: &self.timeline, pool: &self.pool, growth, earliest: stamp.earliest, mark };
        let appended = channel.log.append(&how, first, rest)?;
        self.timeline.record(stamp, appended.timestamp);
        self.counters.pushed.add(appended.count as u64);
        self.patterns.refresh(channel);
        channel.ring_readers();
        Ok(appended)
    }

    fn finish(&self, channel: &Arc<Channel>, mut appended: Appended) {
        let new_segment = appended.new_segment.take();
        let grew = new_segment.is_some();
        if let Some(segment) = new_segment {
            self.history.add(channel, &appended.lease, segment);
            self.drop_stub(channel);
        }
        if channel.has_callbacks() {
            let fresh = Fresh {
                sequence: appended.lease.first() + appended.index as u64,
                message: appended.lease.message(appended.index),
                count: appended.count,
            };
            self.run_callbacks(channel, &fresh);
        }
        if grew {
            self.make_room();
        }
    }
}
