//! Subscribers that pull, on their own thread and at their own pace.

mod batch;
mod bell;
mod merge;
mod named;
mod pattern;
#[cfg(feature = "server")]
mod relay;
mod sources;
mod unread;

pub use batch::{Batch, Kept};
pub(crate) use bell::Bell;
pub(crate) use sources::Watcher;

use super::inbox::Key;
use super::park::{Deadline, Pace};
use super::replay::Reach;
use super::sync::SeqCst;
use super::{Engine, Error, Gap, NOW, Result, Timestamp, Token, Topic};
use batch::Part;
use bell::{Bells, Sleeper};
use foldhash::HashMap;
use named::{Named, SeatedInbox};
use pattern::{FollowedPattern, Scan};
use slab::Slab;
use sources::Sources;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use unread::{Leases, Unread};

/// One stream of events from any number of channels and patterns.
///
/// A reader is a set of positions in the shared history. One that falls behind holds no copies, and
/// gets a gap when the memory limit takes what it has not read. Messages arrive in the order of their
/// timestamps, which keeps each publisher's order across channels.
///
/// ```
/// use tmq::{Engine, Event, NOW, Topic};
///
/// let engine = Engine::new(Default::default())?;
/// let mut reader = engine.reader();
/// reader.subscribe(Topic::pattern("price.*"), NOW)?;
/// engine.push("price.gold", "2650")?;
/// for event in reader.recv(100, None)?.iter() {
///     match event {
///         Event::Message(origin, message) => assert_eq!((origin.channel, message.data), (&b"price.gold"[..], &b"2650"[..])),
///         Event::Gap(_, gap) => panic!("missed {:?} messages", gap.missed),
///     }
/// }
/// # Ok::<(), tmq::Error>(())
/// ```
pub struct Reader {
    subscriptions: Slab<Following>,
    /// Made with its first channel.
    inbox: Option<SeatedInbox>,
    /// The channels in which it found no seat, by their address.
    unseated: HashMap<usize, Token>,
    patterns: HashMap<Box<[u8]>, Token>,
    /// How many subscriptions it has had.
    added: u32,
    sources: Sources,
    unread: Unread,
    scans: BinaryHeap<Reverse<Scan>>,
    gaps: VecDeque<(Token, Gap)>,
    /// The latest horizon. It knows of every message up to there, but for those that are left to scan.
    known_until: Timestamp,
    /// The timestamp of the last message that it delivered.
    delivered: Timestamp,
    /// The latest loss in all channels that it has noted.
    lost_before: Timestamp,
    bells: Bells,
    rung: Vec<usize>,
    pace: Pace,
    /// The latest batch.
    parts: Vec<Part>,
    leases: Leases,
    engine: Engine,
}

enum Following {
    Channel(Named),
    Pattern(Box<FollowedPattern>),
}

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// How many subscribers a subscription counts as.
    weight: u32,
    reach: Reach,
    /// A pattern's place among those that match one message. By default it comes last.
    rank: Option<u32>,
}

impl Default for Terms {
    fn default() -> Self {
        Self { weight: 1, reach: Reach::MaxAge, rank: None }
    }
}

/// Closes a reader from another thread.
#[derive(Clone)]
pub struct Closer(Arc<Sleeper>);

impl Closer {
    /// Wakes the reader. [`Reader::recv`] fails from now on, and [`Reader::sleep`] refuses.
    pub fn close(&self) {
        self.0.closed.store(true, SeqCst);
        self.0.wake();
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.0.closed.load(SeqCst)
    }
}

const NAMES_BELL: usize = 0;

fn source_bell(source: usize) -> usize {
    2 * source + 2
}

fn pattern_bell(token: Token) -> usize {
    2 * token.0 + 1
}

/// In a rank: a channel's own subscription gets each message before any pattern does, as in Redis.
const FOR_PATTERN: u32 = 1 << 31;

#[inline(always)]
fn is_for_pattern(key: Key) -> bool {
    key.rank & FOR_PATTERN != 0
}

impl Reader {
    pub(crate) fn new(engine: Engine) -> Self {
        Self {
            subscriptions: Slab::new(),
            inbox: None,
            unseated: HashMap::default(),
            patterns: HashMap::default(),
            added: 0,
            sources: Sources::default(),
            unread: Unread::default(),
            scans: BinaryHeap::new(),
            gaps: VecDeque::new(),
            known_until: 0,
            delivered: 0,
            lost_before: engine.shared().timeline.lost_before.load(SeqCst).max(1),
            bells: Bells::new(),
            rung: Vec::new(),
            pace: Pace::default(),
            parts: Vec::new(),
            leases: Leases::default(),
            engine,
        }
    }

    /// The token and the key of the next subscription.
    fn next_key(&mut self, is_pattern: bool) -> (Token, Key) {
        self.added = (self.added + 1) % FOR_PATTERN;
        let (token, rank) = (self.subscriptions.vacant_key(), self.added | if is_pattern { FOR_PATTERN } else { 0 });
        (Token(token), Key { token: u32::try_from(token).expect("no memory has room for so many"), rank })
    }

    /// Follows `topic` from the cursor `since`. If the reader already follows it, nothing changes.
    ///
    /// A message that matches several of a reader's topics arrives once for each.
    pub fn subscribe<'a>(&mut self, topic: impl Into<Topic<'a>>, since: Timestamp) -> Result<Token> {
        self.subscribe_on(topic.into(), since, Terms::default())
    }

    fn subscribe_on(&mut self, topic: Topic<'_>, since: Timestamp, terms: Terms) -> Result<Token> {
        self.engine.config().check_topic(topic)?;
        match topic {
            Topic::Channel(name) => self.add_channel(name, since, terms),
            Topic::Pattern(glob) => Ok(self.find(topic).unwrap_or_else(|| self.add_pattern(glob, since, terms, None))),
        }
    }

    /// The subscription to `topic`, if there is one.
    pub fn find<'a>(&self, topic: impl Into<Topic<'a>>) -> Option<Token> {
        match topic.into() {
            Topic::Pattern(glob) => self.patterns.get(glob).copied(),
            Topic::Channel(name) => {
                let guard = &crossbeam_epoch::pin();
                self.token_of(self.engine.shared().directory.get(name, guard)?, guard)
            }
        }
    }

    /// What a subscription follows.
    pub fn topic(&self, token: Token) -> Option<Topic<'_>> {
        Some(match self.subscriptions.get(token.0)? {
            Following::Channel(named) => Topic::Channel(named.channel.name()),
            Following::Pattern(followed) => Topic::Pattern(&followed.pattern.glob),
        })
    }

    /// The freshest cursor that is after all that it has received of one topic, and before the rest.
    /// There is none while a gap is waiting to be received.
    pub fn cursor(&mut self, token: Token) -> Option<Timestamp> {
        if let Following::Pattern(followed) = self.subscriptions.get(token.0)? {
            let delivered = followed.delivered;
            return Some(self.before_the_next()?.max(delivered));
        }
        let (settled, guard) = (self.engine.shared().timeline.settled(), &crossbeam_epoch::pin());
        self.note_loss();
        let (shared, Following::Channel(named)) = (self.engine.shared(), &self.subscriptions[token.0]) else {
            return None;
        };
        let (sequence, previous) = self.position(named).filter(|_| self.gaps.is_empty())?;
        let passed = previous.max(named.channel.beginning());
        // Its pusher may not have recorded a timestamp that is ahead of the clock yet.
        shared.timeline.raise(if passed > settled { passed } else { 0 });
        if shared.fence(&named.channel, settled, guard)? == sequence {
            return Some(passed.max(settled));
        }
        // So that the next batch has the rest, even if its pusher has yet to ring.
        self.look_at_channel(token, self.known_until, guard);
        self.gaps.is_empty().then_some(passed)
    }

    /// One cursor for all of its topics: after every message that it has received, and before the rest.
    /// A reader that subscribes to them from there goes on with no loss and no repeat.
    ///
    /// There is none while a gap is waiting to be received, or while a message has arrived for only some
    /// of the topics that it matches. While one topic replays what the others have passed, they would repeat.
    pub fn resume_cursor(&mut self) -> Option<Timestamp> {
        self.before_the_next().filter(|cursor| cursor + 1 != self.delivered)
    }

    /// An exact cursor that is before the next message, unless a gap is next.
    fn before_the_next(&mut self) -> Option<Timestamp> {
        let timeline = &self.engine.shared().timeline;
        timeline.raise(self.delivered);
        let horizon = timeline.settled();
        self.settle(horizon, &crossbeam_epoch::pin());
        // A chunk that is left to scan may begin before the last message, with nothing for this reader.
        while self.scans.peek().is_some_and(|scan| scan.0.first <= self.delivered) {
            self.scan(&crossbeam_epoch::pin());
        }
        let next = self.earliest().unwrap_or(NOW);
        self.publish_progress();
        Some(horizon.min(next.checked_sub(1)?))
    }

    /// Ends a subscription: nothing more of it is received. Returns whether there was one.
    pub fn unsubscribe(&mut self, token: Token) -> bool {
        let Some(following) = self.subscriptions.try_remove(token.0) else { return false };
        self.gaps.retain(|gap| gap.0 != token);
        self.end(token, following);
        if self.unread.has_doubled() {
            let rank = |token: u32| match self.subscriptions.get(token as usize)? {
                Following::Channel(named) => Some(named.rank),
                Following::Pattern(followed) => Some(followed.pattern.key.rank),
            };
            self.unread.forget(|key| rank(key.token) != Some(key.rank));
        }
        true
    }

    fn end(&mut self, token: Token, following: Following) {
        match following {
            Following::Channel(named) => self.remove_channel(token, named),
            Following::Pattern(followed) => self.remove_pattern(token, *followed),
        }
    }

    /// Makes a subscription count as `weight` subscribers, for a reader that passes its events on.
    pub fn set_weight(&mut self, token: Token, weight: usize) {
        match self.subscriptions.get_mut(token.0) {
            Some(Following::Channel(named)) => {
                let before = std::mem::replace(&mut named.weight, weight.try_into().unwrap_or(u32::MAX));
                self.engine.shared().reweigh(&named.channel, before, named.weight);
            }
            Some(Following::Pattern(followed)) => followed.pattern.weight.store(weight, SeqCst),
            None => {}
        }
    }

    /// Takes up to `limit` events without waiting.
    ///
    /// An empty batch does not mean that the reader has caught up with any cursor: a push that is still
    /// under way may have an earlier timestamp. [`recv_until`](Self::recv_until) tells that.
    pub fn try_recv(&mut self, limit: usize) -> Batch<'_> {
        let len = self.fill(limit, None);
        Batch { reader: self, len }
    }

    /// Takes up to `limit` events, but at least one, that are no later than `cursor`. It does not wait.
    /// `None` means that it has caught up: it has received every message up to `cursor`, or a gap for it.
    ///
    /// A cursor that is in the future stands for the present.
    pub fn recv_until(&mut self, cursor: Timestamp, limit: usize) -> Option<Batch<'_>> {
        let len = self.fill(limit.max(1), Some(cursor));
        (len > 0).then_some(Batch { reader: self, len })
    }

    /// Takes up to `limit` events, waiting for the first. The batch is empty if `timeout` passes.
    ///
    /// While messages come without pause, it gathers them for up to 10 µs, which spares the pusher.
    pub fn recv(&mut self, limit: usize, timeout: Option<Duration>) -> Result<Batch<'_>> {
        let mut deadline = Deadline::new(timeout);
        let len = loop {
            if self.bells.sleeper.closed.load(SeqCst) {
                return Err(Error::Closed);
            }
            self.pace.before_looking();
            let len = self.fill(limit, None);
            self.pace.after_finding(len, limit);
            if len > 0 || limit == 0 || deadline.has_passed() {
                break len;
            }
            if !deadline.spin() {
                deadline.sleep(|waker| self.sleep(waker));
            }
        };
        Ok(Batch { reader: self, len })
    }

    /// Arranges for `waker` to be woken, once, when there is something to receive: the way into an
    /// event loop or an async runtime. Returns false, and arranges nothing, if there may be already.
    ///
    /// The waker runs on a pushing thread, and must not block or panic. Receiving or subscribing
    /// ends the arrangement.
    pub fn sleep(&mut self, waker: &Waker) -> bool {
        self.release();
        let is_idle = loop {
            self.look_for_news(true);
            // Looking for the earliest may start to follow a log, which must then be flagged too.
            let has_news = self.earliest().is_some();
            if has_news || self.sources.are_all_flagged() {
                break !has_news;
            }
        };
        self.release();
        self.publish_progress();
        is_idle && self.bells.sleep(waker)
    }

    /// Whether the latest receive has left something that it found.
    pub(crate) fn knows_of_more(&mut self) -> bool {
        let knows = self.earliest().is_some();
        self.publish_progress();
        knows
    }

    /// Lets go of the latest batch's memory, for a reader that will not receive for some time.
    pub fn release(&mut self) {
        self.sources.release(true);
        self.leases.0.clear();
    }

    /// Ends a [`sleep`](Self::sleep), which spares pushers the cost of waking.
    pub fn stay_awake(&self) {
        self.bells.stay_awake();
    }

    /// A way to close this reader from another thread.
    pub fn closer(&self) -> Closer {
        Closer(Arc::clone(&self.bells.sleeper))
    }

    /// The engine that it reads from.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        std::mem::take(&mut self.subscriptions)
            .into_iter()
            .for_each(|(token, following)| self.end(Token(token), following));
    }
}
