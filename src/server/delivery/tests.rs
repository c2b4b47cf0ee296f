//! Seeded histories of subscribing, stalling and dropping frames, held against the list of what was pushed.

use super::*;
use crate::{Config, Message, NOW, Origin, Timestamp, glob_matches};
use std::collections::BTreeMap;
use std::io::{self, IoSlice};

const CHANNELS: [&str; 3] = ["a", "ab", "b"];
const TOPICS: [&str; 5] = ["a", "ab", "b", "a*", "*b"];
const CLIENTS: usize = 6;

/// A line of the topic, the timestamp and the payload, with this byte between them.
struct Lines(u8);

static LINES: Lines = Lines(b' ');

impl Encoder for Lines {
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        let timestamp = message.timestamp.to_string();
        to.extend([origin.pattern.unwrap_or(origin.channel), timestamp.as_bytes(), message.data].join(&self.0));
        to.push(b'\n');
    }

    fn can_say_gap(&self) -> bool {
        true
    }

    fn gap(&self, _: Origin<'_>, _: crate::Gap, _: Timestamp, to: &mut Vec<u8>) {
        to.extend(b"gap\n");
    }
}

fn topic(name: &str) -> Topic<'_> {
    if name.contains('*') { Topic::pattern(name) } else { name.into() }
}

struct World {
    engine: Engine,
    delivery: Delivery,
    random: fastrand::Rng,
    /// Each message's channel and length.
    pushed: BTreeMap<Timestamp, (&'static str, usize)>,
    received: [Vec<u8>; CLIENTS],
}

impl World {
    fn new(engine: Engine, limits: Limits, seed: u64) -> Self {
        let (mut delivery, random) = (Delivery::new(&engine, limits), fastrand::Rng::with_seed(seed));
        (0..CLIENTS).for_each(|key| delivery.add(key));
        Self { engine, delivery, random, pushed: BTreeMap::new(), received: Default::default() }
    }

    fn reply(&mut self, key: usize, line: String) {
        self.delivery.reply(key, &mut (line + "\n").into_bytes());
    }

    /// The socket takes up to `room` bytes.
    fn write(&mut self, key: usize, room: usize) {
        let take = |slices: &[IoSlice<'_>]| {
            let offered = Vec::from_iter(slices.iter().map(|slice| &slice[..])).concat();
            self.received[key].extend_from_slice(&offered[..room.min(offered.len())]);
            (room > 0).then(|| room.min(offered.len())).ok_or(io::ErrorKind::WouldBlock.into())
        };
        self.delivery.write(key, take).unwrap();
    }

    fn step(&mut self) {
        let (key, name) = (self.random.usize(..CLIENTS), TOPICS[self.random.usize(..TOPICS.len())]);
        match self.random.u8(..20) {
            0..5 => {
                let (channel, is_large) = (CHANNELS[self.random.usize(..3)], self.random.u8(..8) == 0);
                for _ in 0..self.random.usize(1..4) {
                    let len = self.random.usize(..if is_large { 100_000 } else { 3000 });
                    self.pushed.insert(self.engine.push(channel, vec![b'x'; len]).unwrap(), (channel, len));
                }
            }
            5 | 6 if !self.delivery.is_subscribed_to(key, topic(name)) => {
                let earlier = self.pushed.keys().nth(self.random.usize(..=2 * self.pushed.len()));
                let mut topics = [(topic(name), earlier.copied().unwrap_or(NOW))];
                self.delivery.subscribe(key, &mut topics, Encoding::of(&LINES)).unwrap();
                self.reply(key, format!("subscribed {} {name}", topics[0].1));
            }
            5..8 => {
                self.delivery.unsubscribe(key, topic(name));
                self.reply(key, format!("unsubscribed 0 {name}"));
            }
            8 => {
                self.delivery.catch_up();
                self.delivery.commit(key).inspect(|cursor| self.reply(key, format!("cursor {cursor} ")));
            }
            9 if self.random.bool() => self.delivery.release_memory(0),
            9 => self.delivery.commit_some(key),
            10 if self.random.bool() => self.delivery.drop_frames(key),
            10 => _ = self.delivery.drop_rest_of_frame(key),
            11 | 12 => _ = self.delivery.encode(self.random.usize(1..200_000)),
            13 => self.write(key, 0),
            _ => {
                let room = if self.random.bool() { usize::MAX } else { self.random.usize(1..70_000) };
                self.delivery.unblock(key);
                self.write(key, room);
            }
        }
    }

    /// The first message of a topic that is after `cursor`.
    fn next(&self, name: &str, cursor: Timestamp) -> Option<(Timestamp, usize)> {
        let mut later = self.pushed.range(cursor + 1..);
        later.find(|(_, (channel, _))| glob_matches(name.as_bytes(), channel.as_bytes())).map(|it| (*it.0, it.1.1))
    }

    fn check(&self, key: usize, context: &str) {
        let mut cursors = BTreeMap::new();
        let assert_sent = |cursors: &BTreeMap<&str, Timestamp>, until: Timestamp| {
            for (name, &cursor) in cursors {
                let next = self.next(name, cursor);
                assert!(next.is_none_or(|next| next.0 > until), "{context}: {name} lacks {next:?} at {until}");
            }
        };
        for line in str::from_utf8(&self.received[key]).unwrap().lines() {
            let [first, number, rest] = Vec::from_iter(line.splitn(3, ' '))[..] else {
                panic!("{context}: {line:.99}")
            };
            let number: Timestamp = number.parse().unwrap();
            match first {
                "subscribed" => _ = cursors.insert(rest, number),
                "unsubscribed" => _ = cursors.remove(rest),
                "cursor" => {
                    assert_sent(&cursors, number);
                    assert!(cursors.values().all(|&own| own <= number), "{context}: {cursors:?} is past {number}");
                }
                name => {
                    let expected = cursors.get(name).and_then(|&cursor| self.next(name, cursor));
                    assert_eq!(Some((number, rest.len())), expected, "{context}: {name}");
                    assert_sent(&cursors, number - 1);
                    cursors.insert(name, number);
                }
            }
        }
        assert_sent(&cursors, NOW);
    }
}

#[test]
fn every_subscriber_gets_each_message_once_and_in_order_whatever_is_dropped() {
    let mut has_shared_pages = false;
    for seed in 0..150 {
        let limits = Limits { burst: [1, 100_000, 8 << 20][seed as usize % 3], cache: 1 << 20, max_lag: None };
        let mut world = World::new(Engine::new(Config::default()).unwrap(), limits, seed);
        for _ in 0..500 {
            world.step();
            has_shared_pages |= world.delivery.due().is_some();
        }
        (0..CLIENTS).for_each(|key| world.delivery.unblock(key));
        while !world.delivery.catch_up() {}
        while let Some((key, _)) = world.delivery.next_turn() {
            world.write(key, usize::MAX);
        }
        assert_eq!(world.delivery.tally().behind, 0, "seed {seed}");
        for key in 0..CLIENTS {
            world.check(key, &format!("seed {seed}, client {key}"));
            world.delivery.remove(key);
        }
        world.delivery.release_memory(0);
        assert_eq!(
            (footprint(), world.delivery.tally().subscribers, world.engine.patterns()),
            (0, 0, 0),
            "seed {seed}"
        );
    }
    assert!(has_shared_pages);
}

#[test]
fn stalled_subscribers_hold_nothing_once_memory_is_short_even_in_the_middle_of_a_large_frame() {
    let engine = Engine::new(Config::default()).unwrap();
    let mut world = World::new(engine, Limits { burst: 8 << 20, cache: 0, max_lag: None }, 0);
    for (key, channel) in CHANNELS.into_iter().enumerate() {
        let mut topics = [(topic(channel), NOW)];
        world.delivery.subscribe(key, &mut topics, Encoding::of(&LINES)).unwrap();
        world.reply(key, format!("subscribed {} {channel}", topics[0].1));
        for _ in 0..2 {
            world.pushed.insert(world.engine.push(channel, vec![b'x'; 1 << 20]).unwrap(), (channel, 1 << 20));
        }
        world.delivery.catch_up();
        [1000, 0].into_iter().for_each(|room| world.write(key, room));
    }
    assert!(footprint() > 6 << 20, "{}", footprint());
    assert_eq!([0, 1, 2].map(|key| world.delivery.drop_rest_of_frame(key)), [true; 3]);
    world.delivery.release_memory(0);
    assert!(footprint() < 1000, "{}", footprint());
    for (key, channel) in CHANNELS.into_iter().enumerate() {
        world.delivery.unblock(key);
        world.write(key, 1000);
        assert!(world.delivery.drop_rest_of_frame(key), "it cannot be dropped a second time");
        while !world.delivery.is_drained(key) {
            world.write(key, usize::MAX);
        }
        world.check(key, channel);
    }
}

#[test]
fn pages_that_were_made_after_a_gap_do_not_hide_it_from_others() {
    let engine = Engine::new(Config { max_memory: 4 << 20, ..Config::default() }).unwrap();
    let mut world = World::new(engine, Limits { burst: 8 << 20, cache: 8 << 20, max_lag: None }, 0);
    let start = world.engine.cursor();
    let push = |world: &World, rounds| {
        for _ in 0..rounds {
            world.engine.push("a", [b'x'; 10_000]).unwrap();
            world.engine.push("b", [b'x'; 1000]).unwrap();
        }
    };
    let resume = |world: &mut World, key| {
        world.delivery.subscribe(key, &mut ["a", "b"].map(|it| (topic(it), start)), Encoding::of(&LINES)).unwrap();
    };
    push(&world, 100);
    // The second finds the first's pages, and so has checked for a gap of its own before there is one.
    for key in [2, 3, 3, 0, 0] {
        resume(&mut world, key);
        world.write(key, usize::MAX);
    }
    push(&world, 500);
    resume(&mut world, 1);
    for key in [1, 0] {
        while !world.delivery.is_drained(key) {
            world.write(key, usize::MAX);
        }
        assert!(str::from_utf8(&world.received[key]).unwrap().contains("gap\n"), "client {key}");
    }
}

#[test]
fn a_page_of_history_stays_small_when_large_messages_follow_small_ones_or_a_gap() {
    for (small, large, has_gap) in [(40, 100, false), (0, 1000, true)] {
        let engine = Engine::new(Config { max_memory: 16 << 20, ..Config::default() }).unwrap();
        let mut world = World::new(engine, Limits { burst: 8 << 20, cache: 0, max_lag: None }, 0);
        let start = world.engine.cursor();
        (0..small).for_each(|_| _ = world.engine.push("a", "x").unwrap());
        (0..large).for_each(|_| _ = world.engine.push("a", vec![b'x'; 20_000]).unwrap());
        world.delivery.subscribe(0, &mut [(topic("a"), start)], Encoding::of(&LINES)).unwrap();
        [1, 0].into_iter().for_each(|room| world.write(0, room));
        assert_eq!(world.received[0], if has_gap { b"g" } else { b"a" });
        let (own, frames) = (world.delivery.outbox_bytes(0), world.delivery.frame_memory(0));
        assert!(own < 100 && frames < 512 << 10, "{own} in the outbox and {frames} in frames");
    }
}
