//! The promises of order and exact cursors, on both sides of each threshold at which the engine changes
//! its way, with more threads than cores. `docs/architecture.md` lists the thresholds.

use crate::support::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use tmq::{Config, Engine, Event, NOW, Push, Reader, Timestamp, Topic};

#[derive(Debug, Clone, Copy)]
struct Load {
    channels: usize,
    /// Bytes in a message.
    len: usize,
    threads: usize,
    /// Messages from each thread.
    each: u64,
    batch: u64,
    /// Whether a batch is a burst, with a channel for each message.
    is_burst: bool,
    /// A callback interrupts a burst, whose other pushes then go one by one.
    has_callback: bool,
    /// Readers that follow every channel by name, and never read.
    bystanders: usize,
    tick: u64,
}

const USUAL: Load = Load {
    channels: 6,
    len: 16,
    threads: 4,
    each: 4000,
    batch: 1,
    is_burst: false,
    has_callback: true,
    bystanders: 0,
    tick: 1,
};

fn name(channel: usize) -> String {
    format!("c{channel}")
}

impl Load {
    fn total(self) -> u64 {
        self.each * self.threads as u64
    }

    fn reader(self, engine: &Engine, by_pattern: bool, since: Timestamp) -> Reader {
        let mut reader = engine.reader();
        match by_pattern {
            true => _ = reader.subscribe(Topic::pattern("c*"), since).unwrap(),
            false => (0..self.channels).for_each(|channel| _ = reader.subscribe(&name(channel), since).unwrap()),
        }
        reader
    }

    fn publish(self, engine: &Engine, thread: usize) {
        let mut random = fastrand::Rng::with_seed(thread as u64);
        for first in (0..self.each).step_by(self.batch as usize) {
            let payloads =
                Vec::from_iter((first..self.each.min(first + self.batch)).map(|n| numbered(thread, n, self.len)));
            if self.is_burst {
                let names = Vec::from_iter(payloads.iter().map(|_| name(random.usize(..self.channels))));
                let pushes = names
                    .iter()
                    .zip(payloads.chunks(1))
                    .map(|(name, payloads)| Push { channel: name.into(), payloads });
                assert!(engine.push_each(&Vec::from_iter(pushes)).iter().all(Result::is_ok));
            } else {
                engine.push_batch(&name(random.usize(..self.channels)), &payloads).unwrap();
            }
            if random.u8(..32) == 0 {
                thread::yield_now();
            }
        }
    }

    /// A reader that is replaced again and again: from its cursor, or from its last message's timestamp.
    fn resume_at_random(self, engine: &Engine, by_pattern: bool, mut cursor: Timestamp) {
        let (mut random, mut seen, mut last) = (fastrand::Rng::with_seed(1), Sequences::default(), 0);
        while seen.total < self.total() {
            let mut reader = self.reader(engine, by_pattern, cursor);
            for _ in 0..random.usize(1..4 + self.channels / 20) {
                for event in reader.recv(random.usize(1..200), Some(Duration::from_millis(1))).unwrap().iter() {
                    seen.see_event(event);
                    let Event::Message(_, message) = event else { continue };
                    assert!(std::mem::replace(&mut last, message.timestamp) < message.timestamp, "{self:?}");
                }
            }
            cursor = if random.bool() { reader.resume_cursor().unwrap() } else { cursor.max(last) };
        }
    }

    /// Once a reader has caught up with a cursor, nothing more comes that is not later.
    fn catch_up_again_and_again(self, engine: &Engine, mut reader: Reader) {
        let (mut seen, mut passed) = (Sequences::default(), 0);
        while seen.total < self.total() {
            let cursor = engine.cursor();
            while let Some(batch) = reader.recv_until(cursor, 100) {
                for event in batch.iter() {
                    seen.see_event(event);
                    assert!(
                        matches!(event, Event::Message(_, it) if passed < it.timestamp && it.timestamp <= cursor),
                        "{self:?}"
                    );
                }
            }
            passed = cursor;
            thread::yield_now();
        }
    }

    fn poll_the_pattern(self, engine: &Engine, mut cursor: Timestamp) {
        let mut seen = Sequences::default();
        while seen.total < self.total() {
            let polled = engine.poll_wait(Topic::pattern("c*"), cursor, 500, PATIENCE).unwrap();
            assert!(polled.gap.is_none() && !polled.is_empty(), "{self:?}: {polled:?}");
            polled.messages().for_each(|message| seen.see(message.data));
            cursor = polled.cursor;
        }
    }

    fn run(self) {
        let (tick, max_age) = (Duration::from_nanos(self.tick), Duration::from_secs(3600));
        let engine = &Engine::new(Config { tick, max_age, ..Config::default() }).unwrap();
        let _bystanders = Vec::from_iter((0..self.bystanders).map(|_| self.reader(engine, false, NOW)));
        let (start, called) = (engine.cursor(), std::sync::Arc::new(AtomicUsize::new(0)));
        let (count, mut seen) = (called.clone(), Sequences::default());
        let check = move |event: Event<'_>| _ = (seen.see_event(event), count.fetch_add(1, SeqCst));
        let _callback = self.has_callback.then(|| engine.subscribe(Topic::pattern("c*"), NOW, check).unwrap());
        thread::scope(|scope| {
            for by_pattern in [false, true] {
                let reader = self.reader(engine, by_pattern, NOW);
                scope.spawn(move || self.catch_up_again_and_again(engine, reader));
                scope.spawn(move || self.resume_at_random(engine, by_pattern, start));
            }
            scope.spawn(move || self.poll_the_pattern(engine, start));
            (0..self.threads).for_each(|thread| _ = scope.spawn(move || self.publish(engine, thread)));
        });
        eventually("the callback has all", || !self.has_callback || called.load(SeqCst) as u64 == self.total());
    }
}

#[test]
fn around_the_number_of_logs_that_a_reader_watches_directly() {
    [1, 2, 4, 5, 33].into_iter().for_each(|channels| Load { channels, ..USUAL }.run());
}

#[test]
fn around_the_number_of_messages_that_makes_a_channel_heavy() {
    // About 2, 8 and 16 messages to a channel.
    [8000, 2000, 1000].into_iter().for_each(|channels| Load { channels, ..USUAL }.run());
    [7, 8, 129].into_iter().for_each(|batch| Load { channels: 1000, batch, ..USUAL }.run());
}

#[test]
fn around_the_most_messages_of_a_light_channel_once_many_are_heavy() {
    for count in [255, 256, 257, 600] {
        let engine = &engine();
        (0..4096).for_each(|n| _ = engine.push_batch(&n.to_string(), &[""; 8]).unwrap());
        let (load, start) = (Load { channels: 1, threads: 3, each: count / 3, ..USUAL }, engine.cursor());
        thread::scope(|scope| {
            (0..load.threads).for_each(|thread| _ = scope.spawn(move || load.publish(engine, thread)));
            load.resume_at_random(engine, count % 2 == 0, start);
        });
        (load.total()..count).for_each(|n| _ = engine.push("c0", numbered(3, n - load.total(), 16)).unwrap());
        let (polled, mut seen) = (engine.poll("c0", start, usize::MAX).unwrap(), Sequences::default());
        polled.messages().for_each(|message| seen.see(message.data));
        assert_eq!((polled.gap, seen.total), (None, count));
        let is_heavy = engine.heaviest().next().is_some_and(|channel| *channel.name == *b"c0");
        assert_eq!(is_heavy, count > 256);
    }
}

#[test]
fn around_the_largest_light_message_and_the_largest_segment() {
    [8164, 8166, 65_000, 70_000].into_iter().for_each(|len| Load { channels: 300, len, each: 200, ..USUAL }.run());
}

#[test]
fn around_the_number_of_readers_that_a_light_channel_seats() {
    [0, 14, 15, 16, 40]
        .into_iter()
        .for_each(|bystanders| Load { channels: 500, bystanders, each: 1000, ..USUAL }.run());
}

#[test]
fn around_the_number_of_pushers_that_have_timestamps_of_their_own() {
    [1, 5, 9, 40]
        .into_iter()
        .for_each(|threads| Load { channels: 3000, threads, each: 16_000 / threads as u64, ..USUAL }.run());
}

#[test]
fn in_bursts_that_share_a_reading_of_the_clock() {
    let bursts = Load { is_burst: true, has_callback: false, batch: 100, ..USUAL };
    for channels in [6, 3000] {
        Load { channels, ..bursts }.run();
        Load { channels, threads: 9, each: 2000, ..bursts }.run();
        Load { channels, has_callback: true, ..bursts }.run();
    }
}

#[test]
fn with_a_coarse_tick() {
    [6, 3000].into_iter().for_each(|channels| Load { channels, tick: 1000, ..USUAL }.run());
}
