//! Random histories, checked against a model that is one list of everything ever pushed.

use crate::support::*;
use proptest::prelude::*;
use proptest::test_runner::{Config as Runner, RngSeed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tmq::{Clock, Config, Engine, Event, Gap, NOW, OLDEST, Reader, Subscription, Timestamp, Topic};

const CHANNELS: [&str; 6] = ["a", "ab", "abc", "b", "bc", "c"];
const MAX_AGE: u64 = 10 * SECOND;

#[derive(Debug, Clone)]
enum Step {
    Push { channel: usize, count: usize, len: usize },
    Advance(u64),
    Expire,
    Now { channel: usize },
    Poll { channel: usize, since: usize, limit: usize },
    Subscribe { channel: usize, since: usize, callback: bool },
    Unsubscribe(usize),
    Read { subscriber: usize, limit: usize },
    ReadAll { limit: usize },
}

fn step() -> impl Strategy<Value = Step> {
    let (channel, any) = (0..CHANNELS.len(), 0..1000usize);
    let len = prop_oneof![4 => 16..40usize, 1 => 16..3000usize];
    prop_oneof![
        8 => (channel.clone(), prop_oneof![Just(1), 1..60usize], len).prop_map(|(channel, count, len)| Step::Push { channel, count, len }),
        3 => prop_oneof![0..2000u64, 0..MAX_AGE].prop_map(Step::Advance),
        1 => Just(Step::Expire),
        1 => channel.clone().prop_map(|channel| Step::Now { channel }),
        4 => (channel.clone(), any.clone(), 0..100usize).prop_map(|(channel, since, limit)| Step::Poll { channel, since, limit }),
        2 => (channel, any.clone(), prop::bool::ANY).prop_map(|(channel, since, callback)| Step::Subscribe { channel, since, callback }),
        1 => any.clone().prop_map(Step::Unsubscribe),
        3 => (any, 1..100usize).prop_map(|(subscriber, limit)| Step::Read { subscriber, limit }),
        2 => (1..100usize).prop_map(|limit| Step::ReadAll { limit }),
    ]
}

enum Seen {
    Message(Timestamp, u64),
    Gap(Gap),
}

impl From<Event<'_>> for Seen {
    fn from(event: Event<'_>) -> Self {
        match event {
            Event::Message(_, message) => Self::Message(message.timestamp, checked(message.data).1),
            Event::Gap(_, gap) => Self::Gap(gap),
        }
    }
}

#[derive(Default)]
struct ModelChannel {
    /// Each message's timestamp and number.
    messages: Vec<(Timestamp, u64)>,
    /// Each cursor that was given out, and how many messages precede it.
    cursors: Vec<(Timestamp, usize)>,
}

/// What one stream is owed.
struct Expectation {
    next: usize,
    /// Messages before this one were too old to replay when the stream began.
    replayable: usize,
    /// The stream began at a cursor so old that a gap is right even if nothing was missed.
    may_doubt: bool,
    /// A loss before the first message needs no notice.
    from_oldest: bool,
    may_evict: bool,
}

impl Expectation {
    fn see(&mut self, channel: &ModelChannel, seen: Seen) {
        let after = |timestamp| channel.messages.partition_point(|message| message.0 <= timestamp);
        if std::mem::take(&mut self.from_oldest) && self.may_evict {
            self.next = match seen {
                Seen::Message(timestamp, _) => after(timestamp - 1),
                Seen::Gap(gap) => after(gap.timestamp) - gap.missed.unwrap() as usize,
            };
        }
        match seen {
            Seen::Message(timestamp, number) => {
                assert!(self.next >= self.replayable, "replayed past max_age");
                assert_eq!((timestamp, number), channel.messages[self.next]);
                self.next += 1;
            }
            Seen::Gap(gap) => {
                let missed = after(gap.timestamp) - self.next;
                assert!(missed > 0 || self.may_doubt || self.may_evict, "false gap");
                assert!(gap.missed.is_none_or(|told| told == missed as u64 && told > 0), "{gap:?}, not {missed}");
                assert!(self.may_evict || self.next + missed == self.next.max(self.replayable), "lost too much");
                (self.next, self.may_doubt) = (self.next + missed, false);
            }
        }
    }

    fn see_end(&self, channel: &ModelChannel) {
        assert!(self.next == channel.messages.len() || (self.from_oldest && self.may_evict), "silent loss");
    }
}

enum Subscriber {
    Reader(Box<Reader>),
    Callback { _subscription: Subscription, seen: Arc<Mutex<Vec<Seen>>> },
}

struct World {
    engine: Engine,
    clock: Arc<ManualClock>,
    may_evict: bool,
    channels: [ModelChannel; CHANNELS.len()],
    pushed: u64,
    subscribers: Vec<(usize, Subscriber, Expectation)>,
    /// Follows the channels that start with `a` through a pattern, and the others by name.
    all: Reader,
    all_next: u64,
}

impl World {
    fn expect(&self, channel: usize, choice: usize) -> (Timestamp, Expectation) {
        let ModelChannel { messages, cursors } = &self.channels[channel];
        let cutoff = self.clock.now() / self.tick() * self.tick() - MAX_AGE;
        let replayable = messages.partition_point(|message| message.0 <= cutoff);
        let (since, next) = match choice % (cursors.len() + 2) {
            0 => (OLDEST, replayable),
            1 => (NOW, messages.len()),
            index => cursors[index - 2],
        };
        let (may_doubt, from_oldest) = (since != OLDEST && since <= cutoff, since == OLDEST);
        (since, Expectation { next, replayable, may_doubt, from_oldest, may_evict: self.may_evict })
    }

    fn tick(&self) -> u64 {
        self.engine.config().tick.as_nanos() as u64
    }

    fn push(&mut self, channel: usize, count: usize, len: usize) {
        let payloads: Vec<_> = (0..count as u64).map(|n| numbered(0, self.pushed + n, len)).collect();
        let last = self.engine.push_batch(CHANNELS[channel], &payloads).unwrap().timestamp;
        let tick = self.tick();
        let model = &mut self.channels[channel];
        for earlier in (0..count as u64).rev() {
            let timestamp = last - earlier * tick;
            assert!(model.cursors.iter().all(|cursor| cursor.0 < timestamp), "landed behind a cursor");
            model.messages.push((timestamp, self.pushed));
            self.pushed += 1;
        }
        model.cursors.push((last, model.messages.len()));
        assert!(self.engine.stats().bytes <= self.engine.config().max_memory);
    }

    fn poll(&mut self, channel: usize, since: usize, limit: usize) {
        let (since, mut expected) = self.expect(channel, since);
        let polled = self.engine.poll(CHANNELS[channel], since, limit).unwrap();
        let model = &mut self.channels[channel];
        polled.gap.into_iter().for_each(|gap| expected.see(model, Seen::Gap(gap)));
        polled
            .messages()
            .for_each(|message| expected.see(model, Seen::Message(message.timestamp, checked(message.data).1)));
        assert!(polled.len() <= limit);
        if polled.len() < limit {
            expected.see_end(model);
        }
        let passed = model.messages.partition_point(|message| message.0 <= polled.cursor);
        assert!(passed == expected.next || (expected.from_oldest && self.may_evict));
        model.cursors.push((polled.cursor, passed));
    }

    fn subscribe(&mut self, channel: usize, since: usize, callback: bool) {
        let (since, expected) = self.expect(channel, since);
        let subscriber = if callback {
            let seen = Arc::<Mutex<Vec<Seen>>>::default();
            let sink = seen.clone();
            let record = move |event: Event<'_>| sink.lock().unwrap().push(event.into());
            Subscriber::Callback {
                _subscription: self.engine.subscribe(CHANNELS[channel], since, record).unwrap(),
                seen,
            }
        } else {
            let mut reader = self.engine.reader();
            reader.subscribe(CHANNELS[channel], since).unwrap();
            Subscriber::Reader(Box::new(reader))
        };
        self.subscribers.push((channel, subscriber, expected));
    }

    fn read(&mut self, subscriber: usize, limit: usize) {
        let (channel, subscriber, expected) = &mut self.subscribers[subscriber];
        let (seen, at_end) = match subscriber {
            Subscriber::Callback { seen, .. } => (std::mem::take(&mut *seen.lock().unwrap()), true),
            Subscriber::Reader(reader) => {
                let batch = reader.try_recv(limit);
                (batch.iter().map(Seen::from).collect(), batch.len() < limit)
            }
        };
        seen.into_iter().for_each(|seen| expected.see(&self.channels[*channel], seen));
        if at_end {
            expected.see_end(&self.channels[*channel]);
        }
    }

    fn read_all(&mut self, limit: usize) {
        let batch = self.all.try_recv(limit);
        for seen in batch.iter().map(Seen::from) {
            match seen {
                Seen::Message(_, number) => {
                    assert!(number == self.all_next || (self.may_evict && number > self.all_next));
                    self.all_next = number + 1;
                }
                Seen::Gap(_) => assert!(self.may_evict),
            }
        }
        assert!(batch.len() == limit || self.may_evict || self.all_next == self.pushed);
    }

    fn take(&mut self, step: Step) {
        let subscribers = self.subscribers.len();
        match step {
            Step::Push { channel, count, len } => self.push(channel, count, len),
            Step::Advance(nanos) => self.clock.advance(nanos),
            Step::Expire => self.engine.expire(),
            Step::Now { channel } => self.poll(channel, 1, 0),
            Step::Poll { channel, since, limit } => self.poll(channel, since, limit),
            Step::Subscribe { channel, since, callback } => self.subscribe(channel, since, callback),
            Step::Unsubscribe(_) | Step::Read { .. } if subscribers == 0 => {}
            Step::Unsubscribe(subscriber) => drop(self.subscribers.swap_remove(subscriber % subscribers)),
            Step::Read { subscriber, limit } => self.read(subscriber % subscribers, limit),
            Step::ReadAll { limit } => self.read_all(limit),
        }
    }
}

proptest! {
    #![proptest_config(Runner { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runner::default() })]

    #[test]
    fn the_engine_agrees_with_the_model(
        steps in prop::collection::vec(step(), 1..200),
        tick in prop_oneof![Just(1), Just(1000)],
        may_evict: bool,
    ) {
        let (engine, clock) = engine_with_clock(Config {
            max_age: Duration::from_nanos(MAX_AGE),
            max_memory: if may_evict { 64 << 10 } else { 256 << 20 },
            tick: Duration::from_nanos(tick),
            ..Config::default()
        });
        let mut all = engine.reader();
        for topic in [Topic::pattern("a*"), "b".into(), "bc".into(), "c".into()] {
            all.subscribe(topic, NOW).unwrap();
        }
        let channels = Default::default();
        let mut world = World { engine, clock, may_evict, channels, pushed: 0, subscribers: Vec::new(), all, all_next: 0 };
        steps.into_iter().for_each(|step| world.take(step));
        (0..world.subscribers.len()).for_each(|subscriber| world.read(subscriber, usize::MAX));
    }
}
