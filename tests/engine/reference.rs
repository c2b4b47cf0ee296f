//! Random histories, checked against a model that is one list of everything ever pushed.

use crate::support::*;
use proptest::prelude::*;
use proptest::test_runner::{Config as Runner, RngSeed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tmq::{Clock, Config, Engine, Event, Gap, NOW, OLDEST, Reader, Subscription, Timestamp, Topic, glob_matches};

const CHANNELS: usize = 48;
const PATTERNS: [&str; 5] = ["*", "even.*", "odd.1*", "*2", "*.?"];
const MAX_AGE: u64 = 10 * SECOND;
/// By this much a message may outlive `max_age`, when timestamps run ahead of the clock.
const SLACK: u64 = SECOND / 100;
/// The most that a message can count for beyond its payload: its header, its channel and its notices.
const OVERHEAD: usize = 200 + 24 * MOST_TOPICS;
const MOST_TOPICS: usize = 24;

fn name(channel: usize) -> String {
    format!("{}.{channel}", ["even", "odd"][channel % 2])
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Wanted {
    Channel(usize),
    Pattern(usize),
}

impl Wanted {
    fn matches(self, channel: usize) -> bool {
        match self {
            Self::Channel(own) => own == channel,
            Self::Pattern(index) => glob_matches(PATTERNS[index].as_bytes(), name(channel).as_bytes()),
        }
    }

    fn with<T>(self, call: impl FnOnce(Topic<'_>) -> T) -> T {
        match self {
            Self::Channel(channel) => call(Topic::from(&name(channel))),
            Self::Pattern(index) => call(Topic::pattern(PATTERNS[index])),
        }
    }
}

#[derive(Debug, Clone)]
enum Step {
    Push {
        channel: usize,
        count: usize,
        len: usize,
    },
    /// One message to each of these channels.
    Scatter {
        channels: Vec<usize>,
        len: usize,
    },
    Advance(u64),
    Expire,
    TakeCursor,
    Poll {
        topic: Wanted,
        since: usize,
        limit: usize,
    },
    Callback {
        topic: Wanted,
        since: usize,
    },
    Reader {
        topics: Vec<Wanted>,
        since: usize,
    },
    Leave(usize),
    Read {
        subscriber: usize,
        limit: usize,
    },
    Resume(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (channel, any) = (prop_oneof![0..4usize, 0..CHANNELS].boxed(), 0..1000usize);
    let topic =
        prop_oneof![2 => channel.clone().prop_map(Wanted::Channel), 1 => (0..PATTERNS.len()).prop_map(Wanted::Pattern)]
            .boxed();
    let len = prop_oneof![6 => 16..90usize, 1 => 16..3000usize].boxed();
    let count = prop_oneof![4 => Just(1), 2 => 1..10usize, 1 => 1..60usize];
    prop_oneof![
        8 => (channel.clone(), count, len).prop_map(|(channel, count, len)| Step::Push { channel, count, len }),
        4 => (prop::collection::vec(0..CHANNELS, 1..60), 16..90usize).prop_map(|(channels, len)| Step::Scatter { channels, len }),
        3 => prop_oneof![0..2000u64, 0..MAX_AGE].prop_map(Step::Advance),
        1 => Just(Step::Expire),
        2 => Just(Step::TakeCursor),
        4 => (topic.clone(), any.clone(), 0..100usize).prop_map(|(topic, since, limit)| Step::Poll { topic, since, limit }),
        1 => (topic.clone(), any.clone()).prop_map(|(topic, since)| Step::Callback { topic, since }),
        2 => (prop::collection::vec(topic, 1..8), any.clone()).prop_map(|(topics, since)| Step::Reader { topics, since }),
        1 => any.clone().prop_map(Step::Leave),
        5 => (any.clone(), 1..100usize).prop_map(|(subscriber, limit)| Step::Read { subscriber, limit }),
        2 => any.prop_map(Step::Resume),
    ]
}

enum Seen {
    Message { timestamp: Timestamp, number: usize, channel: String },
    Gap(Gap),
}

impl Seen {
    fn message(channel: &[u8], message: tmq::Message<'_>) -> Self {
        Self::Message { timestamp: message.timestamp, number: checked(message.data).1 as usize, channel: text(channel) }
    }
}

impl From<Event<'_>> for Seen {
    fn from(event: Event<'_>) -> Self {
        match event {
            Event::Message(origin, message) => Self::message(origin.channel, message),
            Event::Gap(_, gap) => Self::Gap(gap),
        }
    }
}

struct Pushed {
    channel: usize,
    timestamp: Timestamp,
    clock: u64,
    /// The bytes of all that came before it.
    offset: usize,
}

struct Model {
    /// A message's number is its place here.
    messages: Vec<Pushed>,
    bytes: usize,
    max_memory: usize,
}

impl Model {
    fn after(&self, cursor: Timestamp) -> usize {
        self.messages.partition_point(|message| message.timestamp <= cursor)
    }

    fn may_be_evicted(&self, number: usize) -> bool {
        self.messages.get(number).is_some_and(|message| self.bytes - message.offset > self.max_memory / 4)
    }
}

/// What one subscription is owed.
struct Stream {
    topic: Wanted,
    /// The number after its last message, or at first after its cursor; and the first that it has not passed.
    delivered: usize,
    next: usize,
    /// The clock when it began, and how many messages there were.
    began: (u64, usize),
    /// Its cursor was so old that a gap is right even if nothing was missed.
    may_doubt: bool,
    /// A pattern has had a gap, which stands for holes among the messages that were pushed by then.
    told_until: usize,
}

impl Stream {
    fn is_aged(&self, model: &Model, number: usize, slack: u64) -> bool {
        number < self.began.1 && model.messages[number].clock + MAX_AGE + slack <= self.began.0
    }

    fn may_lose(&self, model: &Model, number: usize) -> bool {
        self.is_aged(model, number, 0) || model.may_be_evicted(number)
    }

    /// Passes, as lost, the messages before `end`. Returns how many of them are its own.
    fn pass(&mut self, model: &Model, end: usize, is_told: bool) -> usize {
        let lost: Vec<_> =
            (self.next..end).filter(|&number| self.topic.matches(model.messages[number].channel)).collect();
        for &number in &lost {
            assert!(is_told || number < self.told_until, "{:?} lost {number} in silence", self.topic);
            assert!(
                self.may_lose(model, number),
                "{:?} lost {number}, which is young and in the newest quarter",
                self.topic
            );
        }
        self.next = self.next.max(end);
        lost.len()
    }

    fn see(&mut self, model: &Model, seen: Seen) {
        match (seen, self.topic) {
            (Seen::Message { timestamp, number, channel }, _) => {
                let pushed = &model.messages[number];
                assert_eq!((timestamp, channel), (pushed.timestamp, name(pushed.channel)));
                assert!(
                    number >= self.next && self.topic.matches(pushed.channel),
                    "{:?} got {number} at {}",
                    self.topic,
                    self.next
                );
                assert!(!self.is_aged(model, number, SLACK), "{number} was replayed past max_age");
                self.pass(model, number, false);
                (self.delivered, self.next) = (number + 1, number + 1);
            }
            (Seen::Gap(gap), Wanted::Channel(_)) => {
                let missed = self.pass(model, model.after(gap.timestamp), true);
                assert!(missed > 0 || std::mem::take(&mut self.may_doubt), "false gap for {:?}", self.topic);
                assert!(gap.missed.is_none_or(|told| told == missed as u64 && told > 0), "{gap:?}, not {missed}");
            }
            (Seen::Gap(gap), Wanted::Pattern(_)) => {
                assert!(model.after(gap.timestamp) <= self.delivered, "resuming from the gap would skip messages");
                // A pattern cannot tell whether what has left would have matched.
                let any_lost = (self.delivered..model.messages.len()).any(|number| self.may_lose(model, number));
                assert!(any_lost || self.may_doubt, "false gap for {:?}", self.topic);
                self.told_until = model.messages.len();
            }
        }
    }

    fn see_cursor(&mut self, model: &Model, cursor: Timestamp) {
        let end = model.after(cursor);
        assert!(
            (end..self.delivered).all(|number| !self.topic.matches(model.messages[number].channel)),
            "{cursor} would repeat"
        );
        self.pass(model, end, false);
    }
}

enum Subscriber {
    Reader(Box<Reader>),
    Callback { _subscription: Subscription, seen: Arc<Mutex<Vec<Seen>>> },
}

struct World {
    engine: Engine,
    clock: Arc<ManualClock>,
    model: Model,
    /// Each is a cursor for every topic.
    cursors: Vec<Timestamp>,
    /// A reader's streams are in the order of its tokens.
    subscribers: Vec<(Subscriber, Vec<Stream>)>,
}

impl World {
    fn now(&self) -> u64 {
        let tick = self.engine.config().tick.as_nanos() as u64;
        self.clock.now() / tick * tick
    }

    fn pick(&self, choice: usize) -> Timestamp {
        match choice % 8 {
            0 => OLDEST,
            1 => NOW,
            2..5 => self.cursors[self.cursors.len() - 1 - choice / 8 % self.cursors.len().min(4)],
            _ => self.cursors[choice / 8 % self.cursors.len()],
        }
    }

    fn stream(&self, topic: Wanted, since: Timestamp) -> Stream {
        let next = self.model.after(since);
        let is_old =
            since != OLDEST && (since.saturating_add(MAX_AGE) <= self.now() || self.model.may_be_evicted(next));
        Stream {
            topic,
            delivered: next,
            next,
            began: (self.now(), self.model.messages.len()),
            may_doubt: is_old,
            told_until: 0,
        }
    }

    fn push(&mut self, channel: usize, count: usize, len: usize) {
        let first = self.model.messages.len() as u64;
        let payloads: Vec<_> = (0..count as u64).map(|n| numbered(0, first + n, len)).collect();
        let last = self.engine.push_batch(&name(channel), &payloads).unwrap().timestamp;
        let (tick, clock) = (self.engine.config().tick.as_nanos() as u64, self.now());
        for timestamp in (0..count as u64).rev().map(|earlier| last - earlier * tick) {
            assert!(self.cursors.iter().all(|cursor| *cursor < timestamp), "landed behind a cursor");
            self.model.messages.push(Pushed { channel, timestamp, clock, offset: self.model.bytes });
            self.model.bytes += len + OVERHEAD;
        }
        assert!(self.engine.stats().bytes <= self.model.max_memory);
        // A callback must be checked before later pushes make its losses look fair.
        (0..self.subscribers.len()).for_each(|subscriber| self.read(subscriber, 0));
    }

    fn poll(&mut self, topic: Wanted, since: Timestamp, limit: usize) {
        let mut stream = self.stream(topic, since);
        let polled = topic.with(|topic| self.engine.poll(topic, since, limit)).unwrap();
        polled.gap.into_iter().for_each(|gap| stream.see(&self.model, Seen::Gap(gap)));
        polled
            .messages_with_channels()
            .for_each(|(channel, message)| stream.see(&self.model, Seen::message(channel, message)));
        assert!(polled.len() <= limit);
        stream.see_cursor(&self.model, polled.cursor);
        if polled.len() < limit {
            stream.see_cursor(&self.model, NOW);
        }
        // With one pushing thread, a cursor for one topic is one for all.
        if polled.cursor != OLDEST {
            self.cursors.push(polled.cursor);
        }
    }

    fn has_room_for(&self, topics: usize) -> bool {
        self.subscribers.iter().map(|subscriber| subscriber.1.len()).sum::<usize>() + topics <= MOST_TOPICS
    }

    fn add_callback(&mut self, topic: Wanted, since: Timestamp) {
        let (stream, seen) = (self.stream(topic, since), Arc::<Mutex<Vec<Seen>>>::default());
        let sink = seen.clone();
        let record = move |event: Event<'_>| sink.lock().unwrap().push(event.into());
        let _subscription = topic.with(|topic| self.engine.subscribe(topic, since, record)).unwrap();
        self.subscribers.push((Subscriber::Callback { _subscription, seen }, vec![stream]));
    }

    fn add_reader(&mut self, topics: Vec<Wanted>, since: Timestamp) {
        let (mut reader, mut streams) = (self.engine.reader(), Vec::new());
        for topic in topics {
            if topic.with(|topic| reader.subscribe(topic, since)).unwrap().0 == streams.len() {
                streams.push(self.stream(topic, since));
            }
        }
        self.subscribers.push((Subscriber::Reader(Box::new(reader)), streams));
    }

    fn read(&mut self, subscriber: usize, limit: usize) {
        let (subscriber, streams) = &mut self.subscribers[subscriber];
        let is_at_end = match subscriber {
            Subscriber::Callback { seen, .. } => {
                seen.lock().unwrap().drain(..).for_each(|seen| streams[0].see(&self.model, seen));
                true
            }
            Subscriber::Reader(_) if limit == 0 => false,
            Subscriber::Reader(reader) => {
                let (batch, mut last) = (reader.try_recv(limit), 0);
                for event in batch.iter() {
                    let (Event::Message(origin, _) | Event::Gap(origin, _)) = event;
                    if let Event::Message(_, message) = event {
                        assert!(std::mem::replace(&mut last, message.timestamp) <= message.timestamp, "out of order");
                    }
                    streams[origin.token.0].see(&self.model, event.into());
                }
                assert!(batch.len() <= limit);
                batch.is_empty()
            }
        };
        if is_at_end {
            streams.iter_mut().for_each(|stream| stream.see_cursor(&self.model, NOW));
        }
    }

    /// Replaces a reader with one that starts from its cursor.
    fn resume(&mut self, subscriber: usize) {
        let (Subscriber::Reader(reader), streams) = &mut self.subscribers[subscriber] else { return };
        let Some(cursor) = reader.resume_cursor() else { return };
        streams.iter_mut().for_each(|stream| stream.see_cursor(&self.model, cursor));
        let topics = self.subscribers.swap_remove(subscriber).1.iter().map(|stream| stream.topic).collect();
        self.add_reader(topics, cursor);
    }

    fn take(&mut self, step: Step) {
        let subscribers = self.subscribers.len();
        match step {
            Step::Push { channel, count, len } => self.push(channel, count, len),
            Step::Scatter { channels, len } => channels.into_iter().for_each(|channel| self.push(channel, 1, len)),
            Step::Advance(nanos) => self.clock.advance(nanos),
            Step::Expire => self.engine.expire(),
            Step::TakeCursor => self.cursors.push(self.engine.cursor()),
            Step::Poll { topic, since, limit } => self.poll(topic, self.pick(since), limit),
            Step::Callback { topic, since } if self.has_room_for(1) => self.add_callback(topic, self.pick(since)),
            Step::Reader { topics, since } if self.has_room_for(topics.len()) => {
                self.add_reader(topics, self.pick(since))
            }
            Step::Leave(subscriber) if subscribers > 0 => drop(self.subscribers.swap_remove(subscriber % subscribers)),
            Step::Read { subscriber, limit } if subscribers > 0 => self.read(subscriber % subscribers, limit),
            Step::Resume(subscriber) if subscribers > 0 => self.resume(subscriber % subscribers),
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(Runner { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runner::default() })]

    #[test]
    fn the_engine_agrees_with_the_model(
        steps in prop::collection::vec(step(), 1..250),
        tick in prop_oneof![Just(1), Just(1000)],
        max_memory in prop_oneof![Just(64 << 10), Just(128 << 10), Just(256 << 20)],
    ) {
        let (max_age, tick) = (Duration::from_nanos(MAX_AGE), Duration::from_nanos(tick));
        let (engine, clock) = engine_with_clock(Config { max_age, max_memory, tick, ..Config::default() });
        let (model, cursors) = (Model { messages: Vec::new(), bytes: 0, max_memory }, vec![engine.cursor()]);
        let mut world = World { engine, clock, model, cursors, subscribers: Vec::new() };
        steps.into_iter().for_each(|step| world.take(step));
        for subscriber in 0..world.subscribers.len() {
            while world.subscribers[subscriber].1.iter().any(|stream| stream.next < world.model.messages.len()) {
                world.read(subscriber, usize::MAX);
            }
        }
        // The housekeeper may be at work.
        eventually("the counts agree", || {
            let (stats, channels) = (world.engine.stats(), world.engine.channels());
            (stats.channels, stats.messages) == (channels.len(), channels.iter().map(|it| it.messages).sum())
        });
        world.subscribers.clear();
        world.clock.advance(2 * MAX_AGE);
        world.engine.expire();
        eventually("nothing is left", || (world.engine.stats().channels, world.engine.stats().bytes) == (0, 0));
    }
}
