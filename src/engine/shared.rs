//! The state behind every handle to one engine, and the life of its channels.

use super::callback::Courier;
use super::channel::Channel;
use super::directory::Directory;
use super::history::History;
use super::log::{Log, Pool};
use super::patterns::Patterns;
use super::stats::Counters;
use super::sync::{AtomicU64, Relaxed, SeqCst};
use super::timeline::{Timeline, nanos};
use super::{Config, Error, Name, Result};
use std::sync::Arc;

pub(crate) struct Shared {
    pub(crate) config: Config,
    /// In nanoseconds. It starts as `config.max_age`.
    pub(crate) max_age: AtomicU64,
    pub(crate) timeline: Timeline,
    pub(crate) directory: Directory,
    pub(crate) history: History,
    pub(crate) patterns: Patterns,
    pub(crate) pool: Arc<Pool>,
    pub(crate) courier: Courier,
    pub(crate) counters: Counters,
    channel_ids: AtomicU64,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Self {
        let timeline = Timeline::new(&config);
        Self {
            max_age: AtomicU64::new(nanos(config.max_age)),
            directory: Directory::new(timeline.settled()),
            history: History::default(),
            patterns: Patterns::default(),
            pool: Arc::default(),
            courier: Courier::default(),
            counters: Counters::default(),
            channel_ids: AtomicU64::new(0),
            timeline,
            config,
        }
    }

    /// Puts a channel under `name`, which has none or a closed one, unless another thread does first.
    #[cold]
    pub(crate) fn create(&self, name: Name<'_>) -> Result<()> {
        self.directory.remove_retired();
        if let Some(closed) = self.directory.get(name).filter(|channel| channel.log.is_closed()) {
            self.directory.remove(&closed);
        }
        let log = Log::new(&self.pool).ok_or(Error::OutOfMemory)?;
        let id = self.channel_ids.fetch_add(1, Relaxed);
        self.directory.insert(Channel::new(id, name, log, self.timeline.settled()));
        Ok(())
    }

    /// The channel called `name`, kept from retiring until [`release`](Self::release).
    pub(crate) fn hold(&self, name: Name<'_>) -> Result<Arc<Channel>> {
        self.config.check_name(name)?;
        loop {
            let Some(channel) = self.directory.get(name) else {
                self.create(name)?;
                continue;
            };
            // A retirer reads the open slot, sees no holder, and swaps the slot. If it read before
            // we counted ourselves, then either it fails on the slot that we disturb, or we fail.
            channel.holders.fetch_add(1, SeqCst);
            if channel.log.disturb_closing() {
                return Ok(channel);
            }
            self.create(name)?;
        }
    }

    pub(crate) fn release(&self, channel: &Arc<Channel>) {
        if channel.holders.fetch_sub(1, SeqCst) == 1 && self.retire(channel) {
            self.directory.remove_later(channel);
        }
    }

    /// Closes a channel that has no message and no holder. The caller frees its name.
    pub(crate) fn retire(&self, channel: &Channel) -> bool {
        // The last holder and the last trim both come here, and one sees what the other did.
        let closed = channel.log.close(|end| {
            let idle = channel.holders.load(SeqCst) == 0;
            if idle {
                // Before closing, so that the name's next life finds both done.
                self.timeline.raise(end.last);
                self.directory.forget(channel.name(), end.last);
            }
            idle
        });
        let Some(end) = closed else { return false };
        channel.matches.withdraw(channel, end.last);
        channel.ring_readers();
        true
    }
}

impl Drop for Shared {
    /// Frees the messages now. The channels themselves may wait in another thread's epoch garbage.
    fn drop(&mut self) {
        self.history.for_each_channel(|channel, _| {
            loop {
                let head = channel.log.head();
                if !channel.log.trim(&head, &head.end(), &self.pool) {
                    break;
                }
            }
        });
    }
}
