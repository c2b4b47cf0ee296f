//! The state behind every handle to one engine, and the life of its channels.

use super::callback::CallbackWorker;
use super::channel::{Channel, Head, Held};
use super::directory::{Directory, Hint, Retired};
use super::history::History;
use super::light::Light;
use super::odometer::Odometer;
use super::patterns::Patterns;
use super::pool::Pool;
use super::promotion::HeavyCount;
use super::pushers::{Pusher, Pushers};
use super::stats::Counters;
use super::sync::{AtomicU64, Relaxed};
use super::timeline::{Timeline, nanos};
use super::{Config, Name, Result, Timestamp};
use crossbeam_epoch::Guard;
use std::sync::{Arc, OnceLock};

pub(crate) struct Shared {
    pub(crate) config: Config,
    /// In nanoseconds. It starts as `config.max_age`.
    pub(crate) max_age: AtomicU64,
    /// An earlier engine may have had messages up to this time.
    pub(crate) started: Timestamp,
    pub(crate) timeline: Timeline,
    pub(crate) directory: Directory,
    pub(crate) pushers: Pushers,
    pub(crate) light: Light,
    pub(crate) history: History,
    pub(crate) heavy_count: HeavyCount,
    pub(crate) odometer: Odometer,
    pub(crate) patterns: Patterns,
    pub(crate) pool: Arc<Pool>,
    pub(crate) callback_worker: CallbackWorker,
    pub(crate) counters: Counters,
    /// Called by the housekeeper when much memory has been freed.
    pub(crate) after_shrinking: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Shared {
    pub(crate) fn new(config: Config) -> Self {
        let timeline = Timeline::new(&config);
        let started = timeline.floor();
        Self {
            max_age: AtomicU64::new(nanos(config.max_age)),
            directory: Directory::new(started, config.max_memory),
            pushers: Pushers::default(),
            light: Light::new(config.max_memory),
            history: History::default(),
            heavy_count: HeavyCount::new(config.max_memory),
            odometer: Odometer::new(config.max_memory),
            patterns: Patterns::default(),
            pool: Arc::default(),
            callback_worker: CallbackWorker::default(),
            counters: Counters::default(),
            after_shrinking: OnceLock::new(),
            started,
            timeline,
            config,
        }
    }

    /// All that counts against the memory limit.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.history.bytes() + self.light.bytes() + self.directory.tombstones.bytes()
    }

    /// The channel called `name`, which is made if there is none, and its head. It may close at any moment.
    #[inline(always)]
    pub(crate) fn open<'g>(
        &self,
        name: Name<'_>,
        hash: u64,
        hint: Hint<'g>,
        mut pusher: Option<&mut Pusher<'_>>,
        guard: &'g Guard,
    ) -> Result<(&'g Channel, Head<'g>)> {
        if let Some(found) = self.directory.find_with(hint, name, hash, guard) {
            return Ok(found);
        }
        let spares = pusher.as_mut().map(|pusher| &mut pusher.local().spares);
        let (channel, is_new) = self.directory.create(name, hash, &self.timeline, spares, guard)?;
        match pusher {
            _ if !is_new => {}
            Some(pusher) => pusher.count_channel(),
            None => _ = self.counters.made.fetch_add(1, Relaxed),
        }
        Ok((channel, channel.head(guard)))
    }

    /// The channel called `name`, kept from retiring until [`release`](Self::release).
    pub(crate) fn hold(&self, name: Name<'_>, hash: u64) -> Result<Held> {
        self.config.check_name(name)?;
        let guard = &crossbeam_epoch::pin();
        loop {
            if let Some(held) = self.open(name, hash, Hint::Unknown, None, guard)?.0.hold(guard) {
                return Ok(held);
            }
        }
    }

    #[inline]
    pub(crate) fn release(&self, held: Held) {
        let Err(held) = held.end_unless_last() else { return };
        let guard = &crossbeam_epoch::pin();
        if let Some(channel) = held.end(guard) {
            self.retire_one(channel, guard);
        }
    }

    /// Changes the weight of a subscription to a channel that it holds.
    #[inline]
    pub(crate) fn reweigh(&self, channel: &Channel, from: u32, to: u32) {
        if from != to {
            self.directory.list(channel);
            let before = channel.reweigh(from, to);
            let change = i64::from(before.wrapping_add(to).wrapping_sub(from) > 0) - i64::from(before > 0);
            if change != 0 {
                self.counters.subscribed[channel.name().namespace as usize]
                    .fetch_add(change as u64, super::sync::Relaxed);
            }
        }
    }

    pub(crate) fn retire_one(&self, channel: &Channel, guard: &Guard) {
        let freed = self.retire(
            channel,
            self.directory.hash(channel.name()),
            &mut self.directory.retired(&self.counters.retired, guard),
            guard,
        );
        if freed > 0 {
            self.light.charge(-(freed as isize));
        }
    }

    /// Closes a channel if it has no message and no holder. Returns the bytes that it no longer counts for.
    ///
    /// Whoever takes the last message or the last hold comes here, and one sees what the other did.
    #[inline]
    pub(crate) fn retire(&self, channel: &Channel, hash: u64, retired: &mut Retired<'_>, guard: &Guard) -> usize {
        loop {
            let Head::Light(chain) = channel.head(guard) else { return 0 };
            if chain.len() > 0 {
                return 0;
            }
            let freed = if chain.is_charged() { channel.bytes() } else { 0 };
            if channel.holders() > 0 {
                if freed == 0 || channel.discharge(&chain) {
                    return freed;
                }
                continue;
            }
            // Before closing, so that the name's next life finds both done.
            if chain.gone.sequence > 0 {
                self.timeline.raise(chain.gone.time);
                self.directory.tombstones.add(hash, chain.gone.time, guard);
            }
            if channel.close(&chain) {
                self.directory.remove(channel, hash, retired);
                return freed;
            }
        }
    }
}

impl Drop for Shared {
    /// Frees the messages now. The logs themselves may wait in another thread's epoch garbage.
    fn drop(&mut self) {
        for (_, heavy) in self.history.scheduled() {
            loop {
                let head = heavy.log.head();
                if !heavy.log.trim(&head, &head.end(), &self.pool) {
                    break;
                }
            }
        }
    }
}
