//! Subscribers that pull, on their own thread and at their own pace.

mod batch;
mod bell;
mod pattern;
mod sources;

pub use batch::{Batch, Kept};
pub(crate) use bell::Bell;
pub(crate) use sources::Watcher;

use super::park::{Deadline, Pace};
use super::sync::SeqCst;
use super::{ChannelHandle, Engine, Error, Gap, NOW, Result, Timestamp, Token, Topic};
use bell::{Bells, Sleeper};
use foldhash::HashMap;
use pattern::FollowedPattern;
use slab::Slab;
use sources::{Part, Sources};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// One stream of events from any number of channels and patterns.
///
/// A reader is a set of positions in the shared logs. It has no queue, so one that falls behind
/// costs nothing until the memory limit takes what it has not read, and then it gets a gap. Each
/// publisher's messages arrive in the order of its pushes, across channels too.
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
    sources: Sources,
    subscriptions: Slab<Following>,
    tokens: HashMap<Box<[u8]>, Token>,
    patterns: usize,
    notices: Vec<(Token, Gap)>,
    /// The latest loss in all channels that it has noted.
    lost_before: Timestamp,
    bells: Bells,
    rung: Vec<usize>,
    pace: Pace,
    /// The latest batch.
    parts: Vec<Part>,
    engine: Engine,
}

enum Following {
    Channel { handle: ChannelHandle, source: usize },
    Pattern(FollowedPattern),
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

fn source_bell(source: usize) -> usize {
    2 * source
}

fn pattern_bell(token: Token) -> usize {
    2 * token.0 + 1
}

fn key(topic: Topic<'_>) -> Box<[u8]> {
    let kind = match topic {
        Topic::Pattern(_) => 0,
        Topic::Channel(name) => 1 + name.namespace as u8,
    };
    [&[kind], topic.bytes()].concat().into()
}

impl Reader {
    pub(crate) fn new(engine: Engine) -> Self {
        Self {
            sources: Sources::default(),
            subscriptions: Slab::new(),
            tokens: HashMap::default(),
            patterns: 0,
            notices: Vec::new(),
            lost_before: engine.shared().timeline.lost_before.load(SeqCst),
            bells: Bells::new(),
            rung: Vec::new(),
            pace: Pace::default(),
            parts: Vec::new(),
            engine,
        }
    }

    /// Follows `topic` from the cursor `since`. If the reader already follows it, nothing changes.
    ///
    /// A message that matches several of a reader's topics arrives once for each.
    ///
    /// A cursor is exact within its own channel. Across channels it is so only if one thread does all
    /// the pushing, so a pattern that starts from a timestamp otherwise begins with a gap.
    pub fn subscribe<'a>(&mut self, topic: impl Into<Topic<'a>>, since: Timestamp) -> Result<Token> {
        let topic = topic.into();
        self.engine.config().check_topic(topic)?;
        let key = key(topic);
        if let Some(&token) = self.tokens.get(&key) {
            return Ok(token);
        }
        let token = match topic {
            Topic::Pattern(glob) => self.add_pattern(glob, since, None),
            Topic::Channel(name) => {
                let mut handle = self.engine.channel(name)?;
                let token = Token(self.subscriptions.vacant_key());
                let cursor = self.engine.shared().start(&handle.channel, since);
                let bell = self.bells.bell(source_bell(self.sources.all.vacant_key()));
                let source = self.sources.add(Arc::clone(&handle.channel), token, cursor, bell, false);
                handle.set_weight(1);
                self.subscriptions.insert(Following::Channel { handle, source });
                token
            }
        };
        self.tokens.insert(key, token);
        Ok(token)
    }

    /// The subscription to `topic`, if there is one.
    pub fn find<'a>(&self, topic: impl Into<Topic<'a>>) -> Option<Token> {
        self.tokens.get(&key(topic.into())).copied()
    }

    /// What a subscription follows.
    pub fn topic(&self, token: Token) -> Option<Topic<'_>> {
        Some(match self.subscriptions.get(token.0)? {
            Following::Channel { handle, .. } => Topic::Channel(handle.name()),
            Following::Pattern(followed) => Topic::Pattern(&followed.pattern.glob),
        })
    }

    /// The freshest cursor that is after all that it has received of a channel, and before the rest.
    /// There is none for a pattern, nor while a gap is waiting to be received.
    pub fn cursor(&mut self, token: Token) -> Option<Timestamp> {
        let &Following::Channel { source: key, .. } = self.subscriptions.get(token.0)? else { return None };
        let settled = self.engine.shared().timeline.settled();
        self.note_loss();
        let source = Some(&self.sources.all[key]).filter(|_| self.notices.is_empty())?;
        let passed = (!source.cursor.has_gap()).then(|| source.cursor.previous().max(source.channel.origin()))?;
        if source.channel.log.fence(settled)?.sequence == source.cursor.sequence() {
            return Some(passed.max(settled));
        }
        // So that the next batch has the rest, even if its pusher has yet to ring.
        self.sources.rang(key);
        Some(passed)
    }

    /// Ends a subscription: nothing more of it is received. Returns whether there was one.
    pub fn unsubscribe(&mut self, token: Token) -> bool {
        let Some(topic) = self.topic(token) else { return false };
        self.tokens.remove(&key(topic));
        self.notices.retain(|notice| notice.0 != token);
        match self.subscriptions.remove(token.0) {
            Following::Channel { source, .. } => drop(self.sources.remove(source)),
            Following::Pattern(followed) => {
                self.engine.shared().patterns.remove(&followed.pattern);
                self.patterns -= 1;
                followed.sources.into_values().for_each(|source| drop(self.sources.remove(source)));
            }
        }
        true
    }

    /// Makes a subscription count as `weight` subscribers, for a reader that passes its events on.
    pub fn set_weight(&mut self, token: Token, weight: usize) {
        match self.subscriptions.get_mut(token.0) {
            Some(Following::Channel { handle, .. }) => handle.set_weight(weight),
            Some(Following::Pattern(followed)) => followed.pattern.weight.store(weight, SeqCst),
            None => {}
        }
    }

    /// Takes up to `limit` events without waiting.
    ///
    /// The batch is empty only if every push that had returned before the call has been received.
    pub fn try_recv(&mut self, limit: usize) -> Batch<'_> {
        let len = self.fill(limit);
        Batch { reader: self, len }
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
            let len = self.fill(limit);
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
        self.look_for_news(true);
        self.sources.earliest().is_none() && self.notices.is_empty() && self.bells.sleep(waker)
    }

    /// Lets go of the latest batch's memory, for a reader that will not receive for some time.
    pub fn release(&mut self) {
        self.sources.release(true);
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

    #[inline]
    fn look_for_news(&mut self, flag_all: bool) {
        if self.bells.any_rung() {
            let mut rung = std::mem::take(&mut self.rung);
            self.bells.take_rung(&mut rung);
            for bell in rung.drain(..) {
                if bell % 2 == 0 { self.sources.rang(bell / 2) } else { self.take_up(Token(bell / 2), false) }
            }
            self.rung = rung;
        }
        self.sources.gather(self.engine.shared(), flag_all);
        self.drop_finished();
    }

    /// Call it after reading the time, so that no later message or cursor overtakes the notice.
    #[inline]
    fn note_loss(&mut self) {
        let timeline = &self.engine.shared().timeline;
        if timeline.has_lost_since(self.lost_before) {
            self.lost_before = timeline.lost_before.load(SeqCst);
            for (token, following) in &self.subscriptions {
                let timestamp = match *following {
                    Following::Channel { source, .. } => self.sources.all[source].cursor.previous().max(1),
                    Following::Pattern(_) => self.lost_before,
                };
                self.notices.push((Token(token), Gap { timestamp, missed: None }));
            }
        }
    }

    fn fill(&mut self, limit: usize) -> usize {
        self.bells.stay_awake();
        self.parts.clear();
        self.sources.release(false);
        // Each log pins for itself, which is nearly free inside this.
        let _guard = (self.sources.all.len() > 1).then(crossbeam_epoch::pin);
        loop {
            let timeline = &self.engine.shared().timeline;
            let one_log = self.patterns == 0 && self.sources.all.len() <= 1 && !timeline.is_assigned;
            let horizon = if one_log { NOW } else { timeline.settled() };
            self.note_loss();
            self.look_for_news(false);
            let shared = self.engine.shared();
            let gaps = self.notices.drain(..limit.min(self.notices.len()));
            self.parts.extend(gaps.inspect(|_| shared.count_gap(true)).map(|(token, gap)| Part::Notice { token, gap }));
            let len = self.parts.len();
            let len = len + self.sources.merge(shared, horizon, limit - len, &mut self.parts);
            match self.sources.earliest() {
                // Only something just past the horizon: move the horizon there.
                Some(earliest) if len == 0 && limit > 0 => shared.timeline.raise(earliest),
                _ => return len,
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        for (_, following) in &self.subscriptions {
            if let Following::Pattern(followed) = following {
                self.engine.shared().patterns.remove(&followed.pattern);
            }
        }
    }
}
