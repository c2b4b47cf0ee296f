//! Channels, their history and their subscribers. It knows no socket and no C.
//!
//! `docs/architecture.md` is the map, and each concurrent module opens with its protocol.

mod burst;
mod callback;
mod channel;
mod config;
mod directory;
mod error;
mod event;
mod eviction;
mod expiry;
mod fence;
mod glob;
mod handle;
mod heavy;
mod history;
mod inbox;
mod light;
mod listing;
mod log;
#[cfg(all(test, tmq_loom))]
mod models;
mod name;
mod odometer;
mod park;
mod patterns;
mod polled;
mod pool;
mod promotion;
mod push;
mod pushers;
mod reader;
mod removal;
mod replay;
#[cfg(feature = "server")]
pub(crate) mod replica;
mod roster;
mod shared;
mod stats;
mod sync;
pub(crate) mod sys;
mod timeline;
mod workers;

pub use burst::Push;
pub use callback::Subscription;
pub use config::Config;
pub use error::{Error, Limit, Result};
pub use event::{Event, Gap, Message, NOW, OLDEST, Origin, Timestamp, Token};
pub use glob::{cost as glob_cost, covers as glob_covers, matches as glob_matches};
pub use handle::ChannelHandle;
pub use listing::ChannelInfo;
pub use name::{Name, Namespace, Topic};
pub use polled::Polled;
pub use push::Receipt;
pub use reader::{Batch, Closer, Kept, Reader};
pub use stats::Stats;
pub use timeline::Clock;

use burst::Burst;
use callback::Callback;
use push::Target;
use shared::Shared;
use std::sync::Arc;
use std::time::Duration;
use sync::Relaxed;
use workers::Workers;

/// A set of channels. Clones are handles to the same engine, and any thread may use one.
///
/// The engine lives until the last clone, reader, subscription and channel handle is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Running>);

struct Running {
    workers: Workers,
    shared: Arc<Shared>,
    _last: CollectOnDrop,
}

/// Frees the engine's epoch garbage, which a leak checker would otherwise find.
struct CollectOnDrop;

impl Drop for CollectOnDrop {
    fn drop(&mut self) {
        // A flush frees a few bags that are two epochs old, and freeing one can fill another.
        (0..64).for_each(|_| crossbeam_epoch::pin().flush());
    }
}

impl Engine {
    /// Starts an engine, with one background thread that expires its history.
    pub fn new(config: Config) -> Result<Self> {
        config.validate()?;
        Self::start(Shared::new(config))
    }

    fn start(shared: Shared) -> Result<Self> {
        let shared = Arc::new(shared);
        Ok(Self(Arc::new(Running { workers: Workers::start(&shared)?, shared, _last: CollectOnDrop })))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    /// The settings that it started with.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// Changes how long messages can be replayed, those already pushed included.
    pub fn set_max_age(&self, max_age: Duration) {
        self.shared().max_age.store(timeline::nanos(max_age), Relaxed);
        self.0.workers.wake();
    }

    /// Appends a message to a channel, runs the callbacks that are due, and returns its timestamp.
    #[inline]
    pub fn push<'a>(&self, channel: impl Into<Name<'a>>, payload: impl AsRef<[u8]>) -> Result<Timestamp> {
        self.push_marked(channel, 0, payload)
    }

    /// Like [`push`](Self::push), with a byte that subscribers get as [`Message::mark`].
    #[inline]
    pub fn push_marked<'a>(
        &self,
        channel: impl Into<Name<'a>>,
        mark: u8,
        payload: impl AsRef<[u8]>,
    ) -> Result<Timestamp> {
        let Name { namespace, bytes } = channel.into();
        self.shared().push_named(namespace, bytes, mark, payload.as_ref())
    }

    /// Appends messages in order, faster than one by one. Other pushes may land between them.
    ///
    /// If one is too large, none is stored. An empty batch returns what [`now`](Self::now) would.
    pub fn push_batch<'a>(&self, channel: impl Into<Name<'a>>, payloads: &[impl AsRef<[u8]>]) -> Result<Receipt> {
        self.push_batch_marked(channel, 0, payloads)
    }

    /// Like [`push_batch`](Self::push_batch), with a [`Message::mark`] for all.
    pub fn push_batch_marked<'a>(
        &self,
        channel: impl Into<Name<'a>>,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
    ) -> Result<Receipt> {
        Ok(self.push_counted(channel.into(), mark, payloads)?.0)
    }

    /// Also returns the bytes that the messages count for in eviction.
    #[inline]
    pub(crate) fn push_counted(
        &self,
        name: Name<'_>,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
    ) -> Result<(Receipt, usize)> {
        let shared = self.shared();
        self.push_many(Target::Named(name), shared.directory.hash(name), mark, payloads, &mut Burst::<0>::new(shared))
    }

    #[inline]
    fn push_many<const N: usize>(
        &self,
        target: Target<'_>,
        hash: u64,
        mark: u8,
        payloads: &[impl AsRef<[u8]>],
        burst: &mut Burst<'_, N>,
    ) -> Result<(Receipt, usize)> {
        if payloads.is_empty() {
            let name = match target {
                Target::Named(name) => name,
                Target::Held(channel) => channel.name(),
            };
            return Ok((Receipt { timestamp: self.now(name)?, receivers: self.receivers(name) }, 0));
        }
        self.shared().push::<true, N>(target, hash, mark, payloads, burst)
    }

    /// A handle that pushes to a channel without looking its name up.
    pub fn channel<'a>(&self, channel: impl Into<Name<'a>>) -> Result<ChannelHandle> {
        ChannelHandle::new(self, channel.into())
    }

    /// A cursor after every message that a channel has had, and before every later one.
    pub fn now<'a>(&self, channel: impl Into<Name<'a>>) -> Result<Timestamp> {
        Ok(self.poll(channel.into(), NOW, 0)?.cursor)
    }

    /// The same for all channels and patterns at once, however many threads push.
    pub fn cursor(&self) -> Timestamp {
        let (shared, now) = (self.shared(), self.latest());
        shared.timeline.raise(now);
        shared.fence_all(now, &crossbeam_epoch::pin(), |_| ());
        now
    }

    /// A time that no push which has returned exceeds, on any channel. Unlike [`cursor`](Self::cursor),
    /// it is no cursor: a push that is under way, or that starts within a tick, may get an earlier timestamp.
    pub fn latest(&self) -> Timestamp {
        self.shared().timeline.latest()
    }

    /// Up to `limit` messages of a channel or a pattern that are later than the cursor `since`. It does not wait.
    pub fn poll<'a>(&self, topic: impl Into<Topic<'a>>, since: Timestamp, limit: usize) -> Result<Polled> {
        self.poll_wait(topic, since, limit, Duration::ZERO)
    }

    /// Like [`poll`](Self::poll), but waits up to `timeout` for a message or a gap.
    pub fn poll_wait<'a>(
        &self,
        topic: impl Into<Topic<'a>>,
        since: Timestamp,
        limit: usize,
        timeout: Duration,
    ) -> Result<Polled> {
        let topic = topic.into();
        self.config().check_topic(topic)?;
        match topic {
            Topic::Pattern(glob) => Ok(self.reader().poll_pattern(glob, since, limit, timeout)),
            Topic::Channel(name) => {
                let polled = self.shared().poll(name, since, limit);
                let is_over = polled.has_news() || timeout.is_zero() || limit == 0;
                if is_over { Ok(polled) } else { self.await_news(name, polled.cursor, limit, timeout) }
            }
        }
    }

    fn await_news(&self, name: Name<'_>, since: Timestamp, limit: usize, timeout: Duration) -> Result<Polled> {
        // The reader is only an alarm. It also keeps the channel, and its news, from expiring.
        let mut alarm = self.reader();
        alarm.subscribe(name, NOW)?;
        let (handle, shared) = (self.channel(name)?, self.shared());
        let mut position = shared.start(handle.channel(), since);
        position.release_all();
        let mut deadline = park::Deadline::new(Some(timeout));
        while !deadline.has_passed() {
            let news = shared.read(handle.channel(), position.clone(), limit);
            if news.has_news() {
                shared.count_gap(news.gap.is_some());
                return Ok(news);
            }
            deadline.sleep(|waker| alarm.sleep(waker));
        }
        Ok(shared.poll(name, since, limit))
    }

    /// Calls `callback` with every event of `topic` after the cursor `since`.
    ///
    /// What is already there is replayed before this returns. Later events arrive on a pushing
    /// thread, or on the engine's callback worker thread if a pusher has done its share. Calls come in
    /// order and never overlap. A callback may push, subscribe and unsubscribe. It holds up the
    /// push that runs it, so slow work belongs in a [`Reader`]. If it panics, the panic is counted
    /// and the subscription goes on.
    pub fn subscribe<'a>(
        &self,
        topic: impl Into<Topic<'a>>,
        since: Timestamp,
        callback: impl FnMut(Event<'_>) + Send + 'static,
    ) -> Result<Subscription> {
        let mut subscription = None;
        self.subscribe_announced(topic, since, callback, |announced| subscription = Some(announced))?;
        Ok(subscription.expect("success announces"))
    }

    /// Like [`subscribe`](Self::subscribe), but hands the subscription to `announce` before the first
    /// call, so that the callback can end it during the replay.
    pub fn subscribe_announced<'a>(
        &self,
        topic: impl Into<Topic<'a>>,
        since: Timestamp,
        callback: impl FnMut(Event<'_>) + Send + 'static,
        announce: impl FnOnce(Subscription),
    ) -> Result<()> {
        self.0.workers.start_callback_worker(&self.0.shared)?;
        Callback::subscribe(self, topic.into(), since, Box::new(callback), announce)
    }

    /// Calls `callback` once, with up to `limit` messages after the cursor `since`: at once if there
    /// are any or there is a gap, and otherwise from the next push.
    pub fn wait<'a>(
        &self,
        channel: impl Into<Name<'a>>,
        since: Timestamp,
        limit: usize,
        callback: impl FnOnce(&Polled) + Send + 'static,
    ) -> Result<Subscription> {
        let mut subscription = None;
        self.wait_announced(channel, since, limit, callback, |announced| subscription = Some(announced))?;
        Ok(subscription.expect("success announces"))
    }

    /// Like [`wait`](Self::wait), but hands the subscription to `announce` before the call.
    pub fn wait_announced<'a>(
        &self,
        channel: impl Into<Name<'a>>,
        since: Timestamp,
        limit: usize,
        callback: impl FnOnce(&Polled) + Send + 'static,
        announce: impl FnOnce(Subscription),
    ) -> Result<()> {
        self.0.workers.start_callback_worker(&self.0.shared)?;
        self.shared().wait(self.channel(channel)?, since, limit, Box::new(callback), announce);
        Ok(())
    }

    /// A reader that follows nothing yet.
    pub fn reader(&self) -> Reader {
        Reader::new(self.clone())
    }

    /// Subscriptions and waiters on a channel by name.
    pub fn subscribers<'a>(&self, channel: impl Into<Name<'a>>) -> usize {
        self.shared().directory.get(channel.into(), &crossbeam_epoch::pin()).map_or(0, |channel| channel.subscribers())
    }

    /// Pattern subscriptions.
    pub fn patterns(&self) -> usize {
        self.shared().patterns.len()
    }

    /// Subscriptions that a push to a channel would reach, by name or by pattern.
    pub fn receivers<'a>(&self, channel: impl Into<Name<'a>>) -> usize {
        let name = channel.into();
        self.subscribers(name) + self.shared().patterns.tally(name, &crossbeam_epoch::pin()).weight
    }

    /// How many different globs those subscriptions have.
    pub fn distinct_patterns(&self) -> usize {
        self.shared().patterns.distinct()
    }

    /// The engine's metrics.
    pub fn stats(&self) -> Stats {
        self.shared().stats()
    }

    /// Frees expired messages and idle channels now. The engine does so by itself every few seconds.
    pub fn expire(&self) {
        self.shared().expire();
    }
}
