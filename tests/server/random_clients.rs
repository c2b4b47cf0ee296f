//! Clients of every protocol stall, read, resume, subscribe and unsubscribe at random, while publishers run.
//!
//! Each channel has one publisher, which numbers its messages. A client keeps, for each of its topics and each
//! channel that the topic covers, the numbers that may come next. `TMQ_TEST_SEED` picks other random choices.

use crate::follower::Protocol::*;
use crate::follower::*;
use crate::server::*;
use crate::support::*;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

const CHANNELS: [&str; 6] = ["a0", "a1", "a2", "b0", "b1", "b2"];
const TOPICS: [&str; 9] = ["a0", "a1", "a2", "b0", "b1", "b2", "a*", "b*", "*"];
/// Few sets, so that several clients start with the same one.
const SETS: [&[&str]; 4] = [&["a0"], &["a0", "a1", "b0"], &["a0", "a*"], &["b1", "*"]];
const PUBLISHERS: usize = 3;
/// After this many bytes, publishers send only tiny messages and clients finish.
const VOLUME: u64 = 20 << 20;

struct Run {
    server: Server,
    may_lose: bool,
    /// For each channel, how many messages have been sent, and how many acknowledged.
    sent: [AtomicU64; 6],
    acknowledged: [AtomicU64; 6],
    bytes: AtomicU64,
    losses: AtomicU64,
    is_over: AtomicBool,
}

fn snapshot(counts: &[AtomicU64; 6]) -> [u64; 6] {
    counts.each_ref().map(|count| count.load(SeqCst))
}

fn run_publisher(run: &Run, index: usize, mut random: fastrand::Rng) {
    let mut client = run.server.connect();
    while !run.is_over.load(SeqCst) {
        let burst = Vec::from_iter((0..random.usize(1..12)).map(|_| index + PUBLISHERS * random.usize(..2)));
        for &channel in &burst {
            let longest = if run.bytes.load(SeqCst) > VOLUME { 1 } else { [100, 100, 4000, 30_000][random.usize(..4)] };
            let data = payload(run.sent[channel].fetch_add(1, SeqCst), random.usize(..longest));
            run.bytes.fetch_add(data.len() as u64, SeqCst);
            client.send(publish(CHANNELS[channel], data.as_bytes()));
        }
        for channel in burst {
            let reply = client.reply();
            assert!(reply.parse::<u64>().is_ok(), "a publish got {reply}");
            run.acknowledged[channel].fetch_add(1, SeqCst);
        }
        thread::sleep(Duration::from_millis(random.u64(..16)));
    }
}

/// The numbers that one topic's next message on one channel may have.
#[derive(Debug)]
struct Expected {
    least: u64,
    most: u64,
    /// A gap notice stands for any messages before this one.
    excused: u64,
}

struct Subscriber<'a> {
    run: &'a Run,
    random: fastrand::Rng,
    follower: Follower,
    expected: BTreeMap<(String, usize), Expected>,
}

impl<'a> Subscriber<'a> {
    fn connect(run: &'a Run, protocol: Protocol, mut random: fastrand::Rng) -> Self {
        let topics = SETS[random.usize(..if protocol == Janus { 2 } else { SETS.len() })];
        let before = snapshot(&run.acknowledged);
        let follower = Follower::live(&run.server, protocol, topics);
        let mut this = Self { run, random, follower, expected: BTreeMap::new() };
        topics.iter().for_each(|topic| this.begin(topic, before, snapshot(&run.sent)));
        this
    }

    fn begin(&mut self, topic: &str, least: [u64; 6], most: [u64; 6]) {
        for at in (0..6).filter(|&at| covers(topic, CHANNELS[at])) {
            self.expected.insert((topic.into(), at), Expected { least: least[at], most: most[at], excused: 0 });
        }
    }

    /// Reads one item, and checks it if it is a message or a gap. Returns any other.
    fn read(&mut self) -> Option<Item> {
        let (item, protocol) = (self.follower.next(), self.follower.protocol);
        match &item {
            Item::Message { topic, channel, number, .. } => {
                let key = (topic.clone(), CHANNELS.iter().position(|name| name == channel).unwrap());
                let next = self.expected.get_mut(&key).unwrap_or_else(|| panic!("{protocol:?} got {item:?}"));
                let is_next = (next.least..=next.most.max(next.excused)).contains(number);
                assert!(is_next, "{protocol:?} got {item:?}, and not {next:?}");
                (next.least, next.most) = (number + 1, number + 1);
            }
            Item::Gap { topic, .. } => {
                assert!(self.run.may_lose, "{protocol:?} got {item:?}, though history has everything");
                self.run.losses.fetch_add(1, SeqCst);
                for ((_, at), next) in self.expected.iter_mut().filter(|(key, _)| key.0 == *topic) {
                    next.excused = self.run.sent[*at].load(SeqCst);
                }
            }
            _ => return Some(item),
        }
        None
    }

    fn read_message(&mut self) -> Result<(), Item> {
        self.read().map_or(Ok(()), Err)
    }

    fn read_answer(&mut self) -> Item {
        let started = Instant::now();
        loop {
            assert!(started.elapsed() < PATIENCE, "{:?} gets no answer", self.follower.protocol);
            if let Some(item) = self.read() {
                return item;
            }
        }
    }

    fn has_reached(&self, counts: [u64; 6]) -> bool {
        self.expected.iter().all(|((_, at), next)| next.most.max(next.excused) >= counts[*at])
    }

    fn catch_up(&mut self) -> Result<(), Item> {
        let counts = snapshot(&self.run.acknowledged);
        while !self.has_reached(counts) {
            self.read_message()?;
        }
        Ok(())
    }

    fn stall(&self, bytes: u64) {
        let until = VOLUME.min(self.run.bytes.load(SeqCst) + bytes);
        eventually("more is published", || self.run.bytes.load(SeqCst) >= until);
    }

    /// Sends a request, and reads up to its answer. RESP answers after all that was published before.
    fn ask(&mut self, send: impl FnOnce(&mut Follower), answer: Item) -> Result<(), Item> {
        let (before, protocol) = (snapshot(&self.run.acknowledged), self.follower.protocol);
        send(&mut self.follower);
        let item = self.read_answer();
        if item != answer {
            return Err(item);
        }
        let is_in_order = protocol == WebSocket || self.has_reached(before);
        assert!(is_in_order, "{protocol:?} got {item:?} before {before:?}, at {:?}", self.expected);
        Ok(())
    }

    fn toggle(&mut self, topic: &str) -> Result<(), Item> {
        if !self.follower.cursors.contains_key(topic) {
            // Now and then from the beginning, which is in the past of all the other topics.
            let from_start = self.follower.protocol != Redis && !topic.contains('*') && self.random.u8(..4) == 0;
            let before = snapshot(&self.run.acknowledged);
            self.follower.subscribe(&[(topic, from_start.then_some(0))]);
            match self.read_answer() {
                Item::Subscribed { topic: name, .. } if name == topic && from_start => {
                    self.begin(topic, [0; 6], [0; 6])
                }
                Item::Subscribed { topic: name, .. } if name == topic => {
                    self.begin(topic, before, snapshot(&self.run.sent))
                }
                other => return Err(other),
            }
        } else if self.follower.cursors.len() > 1 {
            self.ask(|follower| follower.unsubscribe(topic), Item::Unsubscribed(topic.into()))?;
            self.expected.retain(|key, _| key.0 != topic);
        }
        Ok(())
    }

    /// An event stream has one id for all topics, so it can resume only after the last copy of a message.
    fn read_to_last_copy(&mut self) -> Result<(), Item> {
        let mut copies = 0;
        loop {
            let before = Vec::from_iter(self.expected.values().map(|next| next.least));
            self.read_message()?;
            let moved = self.expected.iter().zip(before).find(|((_, next), least)| next.least != *least);
            let Some((((_, at), next), _)) = moved else { continue };
            let mut others = self.expected.iter().filter(|(key, _)| key.1 == *at);
            if others.all(|(_, other)| other.least == next.least) {
                return Ok(());
            }
            copies += 1;
            assert!(copies < 100_000, "the topics never agree: {:?}", self.expected);
        }
    }

    /// The error is an item that nothing asked for.
    fn step(&mut self) -> Result<(), Item> {
        let protocol = self.follower.protocol;
        let takes_requests = matches!(protocol, Redis | Cursors | WebSocket);
        match self.random.u8(..10) {
            0 | 1 => {
                let bytes = self.random.u64(..4 << 20);
                self.stall(bytes);
            }
            2 => self.catch_up()?,
            3 | 4 if WITH_CURSORS.contains(&protocol) => {
                if protocol == Events {
                    self.read_to_last_copy()?;
                }
                self.follower.resume(&self.run.server);
            }
            5 | 6 if takes_requests => {
                let topic = TOPICS[self.random.usize(..TOPICS.len())];
                self.toggle(topic)?;
            }
            7 if takes_requests => self.ask(Follower::ping, Item::Pong)?,
            _ => (0..self.random.usize(..40)).try_for_each(|_| self.read_message())?,
        }
        Ok(())
    }

    /// Only a client without cursors may be closed, and only when history is too small. It then starts afresh.
    fn start_again(&mut self, mut item: Item) {
        let protocol = self.follower.protocol;
        let is_allowed = match protocol {
            Redis => item != Item::Closed,
            Janus => item == Item::Closed,
            _ => false,
        };
        assert!(self.run.may_lose && is_allowed, "{protocol:?} got {item:?}: {}", self.run.server.log());
        while item != Item::Closed {
            item = self.follower.next();
            assert!(!matches!(item, Item::Message { .. }), "{item:?} came after the notice");
        }
        self.run.losses.fetch_add(1, SeqCst);
        *self = Self::connect(self.run, protocol, self.random.fork());
    }

    fn run(mut self, first_stall: u64) {
        self.stall(first_stall);
        let mut steps = 0;
        while self.run.bytes.load(SeqCst) < VOLUME || steps < 10 {
            self.step().unwrap_or_else(|item| self.start_again(item));
            steps += 1;
        }
        while let Err(item) = self.catch_up() {
            self.start_again(item);
        }
    }
}

/// Returns how many losses were reported.
fn run_with(flags: &str, may_lose: bool) -> u64 {
    let seed = std::env::var("TMQ_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("TMQ_TEST_SEED={seed}");
    let run = &Run {
        server: Server::with_all(&format!("--max-message 64kb --heartbeat 500ms {flags}")),
        may_lose,
        sent: Default::default(),
        acknowledged: Default::default(),
        bytes: 0.into(),
        losses: 0.into(),
        is_over: false.into(),
    };
    let mut random = fastrand::Rng::with_seed(seed);
    let subscribers =
        Vec::from_iter((0..20).map(|index| Subscriber::connect(run, PROTOCOLS[index % 5], random.fork())));
    let mut most_behind = 0;
    thread::scope(|scope| {
        let _stop = SetOnDrop(&run.is_over);
        for (index, random) in (0..PUBLISHERS).map(|index| (index, random.fork())) {
            scope.spawn(move || run_publisher(run, index, random));
        }
        // One client of each protocol begins with a stall that is long enough to fall back.
        let first_stall = |index| if index < 5 { VOLUME * 3 / 4 } else { 0 };
        let threads =
            Vec::from_iter((0..).zip(subscribers).map(|(index, it)| scope.spawn(move || it.run(first_stall(index)))));
        while !threads.iter().all(|thread| thread.is_finished()) {
            most_behind = most_behind.max(run.server.metric("subscribers_behind"));
            thread::sleep(Duration::from_millis(20));
        }
    });
    assert_ne!(most_behind, 0, "nobody read from history");
    assert_eq!(["shed_connections_total", "panics_total"].map(|name| run.server.metric(name)), [0, 0]);
    run.server.await_metric("subscribers", 0);
    run.server.await_metric("subscribers_behind", 0);
    run.losses.load(SeqCst)
}

#[test]
fn nothing_is_lost_repeated_or_reordered_while_history_has_room() {
    for flags in ["--threads 1 --max-buffers 2mb", "--threads 5 --max-buffers 5mb"] {
        assert_eq!(run_with(flags, false), 0, "{flags}");
    }
}

#[test]
fn every_loss_is_reported_when_history_is_small() {
    assert_ne!(run_with("--threads 2 --max-buffers 2mb --max-memory 2mb", true), 0, "nothing was lost");
}
