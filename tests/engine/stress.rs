//! Real threads, with every payload checked. `make sanitize` runs these under AddressSanitizer.

use crate::support::*;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;
use tmq::{Config, Engine, Event, NOW, OLDEST, Topic};

const PUBLISHERS: usize = 4;

/// Pushes `count` numbered messages, in random sizes and batches, to random ones of `channels`.
fn publish(engine: &Engine, publisher: usize, channels: usize, count: u64) {
    let mut random = fastrand::Rng::with_seed(publisher as u64);
    let mut sent = 0;
    while sent < count {
        let batch = if random.u8(..8) == 0 { random.u64(1..20).min(count - sent) } else { 1 };
        let mut len = || if random.u16(..1000) == 0 { random.usize(..150_000) } else { random.usize(..100) };
        let payloads: Vec<_> = (sent..sent + batch).map(|n| numbered(publisher, n, len())).collect();
        engine.push_batch(&format!("c{}", random.usize(..channels)), &payloads).unwrap();
        sent += batch;
    }
}

#[test]
fn every_kind_of_subscriber_sees_one_order() {
    const EACH: u64 = 60_000;
    let (engine, total) = (engine(), EACH * PUBLISHERS as u64);
    let called = Arc::new(Mutex::new(Vec::new()));
    let sink = called.clone();
    let record = move |event: Event<'_>| match event {
        Event::Message(_, message) => sink.lock().unwrap().push((message.timestamp, checked(message.data))),
        Event::Gap(..) => panic!(),
    };
    let subscription = engine.subscribe("c0", NOW, record).unwrap();
    let (mut reader, start) = (engine.reader(), engine.now("c0").unwrap());
    reader.subscribe("c0", NOW).unwrap();
    thread::scope(|scope| {
        let engine = &engine;
        (0..PUBLISHERS).for_each(|publisher| _ = scope.spawn(move || publish(engine, publisher, 1, EACH)));
        scope.spawn(|| {
            let mut seen = Sequences::default();
            while seen.total < total {
                let batch = reader.recv(100, Some(PATIENCE)).unwrap();
                assert!(!batch.is_empty());
                batch.iter().for_each(|event| seen.see_event(event));
            }
        });
        let (mut cursor, mut seen) = (start, Sequences::default());
        while seen.total < total {
            let polled = engine.poll("c0", cursor, 100).unwrap();
            assert_eq!(polled.gap, None);
            polled.messages().for_each(|message| seen.see(message.data));
            cursor = polled.cursor;
        }
    });
    let log = engine.poll("c0", OLDEST, usize::MAX).unwrap();
    let log: Vec<_> = log.messages().map(|message| (message.timestamp, checked(message.data))).collect();
    assert!(log.is_sorted_by(|a, b| a.0 < b.0));
    eventually("the callback has all", || called.lock().unwrap().len() == log.len());
    drop(subscription);
    assert!(*called.lock().unwrap() == log && engine.stats().callback_panics == 0);
}

#[test]
fn a_publishers_order_holds_across_channels() {
    const EACH: u64 = 40_000;
    for (channels, tick) in [(2, 1), (3, 1000), (50, 1), (20_000, 1)] {
        let engine = Engine::new(Config { tick: Duration::from_nanos(tick), ..Config::default() }).unwrap();
        let total = EACH * PUBLISHERS as u64;
        let (mut by_name, mut by_pattern) = (engine.reader(), engine.reader());
        (0..channels.min(50)).for_each(|n| _ = by_name.subscribe(&format!("c{n}"), NOW).unwrap());
        by_name.subscribe(Topic::pattern("c[5-9]?"), NOW).unwrap();
        by_name.subscribe(Topic::pattern("c???*"), NOW).unwrap();
        by_pattern.subscribe(Topic::pattern("*"), NOW).unwrap();
        let (called, mut seen) = (Arc::new(AtomicU64::new(0)), Sequences::default());
        let count = called.clone();
        let check = move |event: Event<'_>| {
            seen.see_event(event);
            count.store(seen.total, SeqCst);
        };
        let _subscription = engine.subscribe(Topic::pattern("c*"), NOW, check).unwrap();
        thread::scope(|scope| {
            let engine = &engine;
            (0..PUBLISHERS).for_each(|publisher| _ = scope.spawn(move || publish(engine, publisher, channels, EACH)));
            for reader in [&mut by_name, &mut by_pattern] {
                scope.spawn(move || {
                    let mut seen = Sequences::default();
                    while seen.total < total {
                        let batch = reader.recv(64, Some(PATIENCE)).unwrap();
                        assert!(!batch.is_empty());
                        batch.iter().for_each(|event| seen.see_event(event));
                    }
                });
            }
        });
        eventually("the callback has all", || called.load(SeqCst) == total);
    }
}

#[test]
fn a_subscriber_resumes_five_hundred_times_without_a_seam() {
    let engine = engine_with_memory(2 << 30);
    let stop = AtomicBool::new(false);
    let state = Arc::new(Mutex::new((engine.now("a").unwrap(), Sequences::default())));
    let see = |state: &Mutex<(u64, Sequences)>, event: Event<'_>| {
        let Event::Message(_, message) = event else { panic!("{event:?}") };
        let mut state = state.lock().unwrap();
        state.0 = message.timestamp;
        state.1.see(message.data);
    };
    thread::scope(|scope| {
        for publisher in 0..2 {
            let (engine, stop) = (&engine, &stop);
            scope.spawn(move || {
                for n in (0..5_000_000).take_while(|_| !stop.load(SeqCst)) {
                    engine.push("a", numbered(publisher, n, 16)).unwrap();
                }
            });
        }
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..500 {
            let cursor = state.lock().unwrap().0;
            if round % 2 == 0 {
                let state = state.clone();
                let _subscription = engine.subscribe("a", cursor, move |event| see(&state, event)).unwrap();
                thread::sleep(Duration::from_micros(random.u64(..200)));
            } else {
                let mut reader = engine.reader();
                reader.subscribe("a", cursor).unwrap();
                reader.try_recv(5000).iter().take(random.usize(..5000)).for_each(|event| see(&state, event));
            }
        }
        stop.store(true, SeqCst);
    });
    let (cursor, last) = (state.lock().unwrap().0, state.clone());
    drop(engine.subscribe("a", cursor, move |event| see(&last, event)).unwrap());
    assert_eq!((state.lock().unwrap().1.total, engine.stats().callback_panics), (engine.stats().pushed, 0));
}

#[test]
fn under_eviction_every_message_is_delivered_or_counted_in_a_gap() {
    [8, 3000].into_iter().for_each(deliver_or_count);
}

fn deliver_or_count(channels: usize) {
    const EACH: u64 = 100_000;
    let engine = engine_with_memory(256 << 10);
    let mut readers = [engine.reader(), engine.reader()];
    for reader in &mut readers {
        (0..channels).for_each(|n| _ = reader.subscribe(&format!("c{n}"), NOW).unwrap());
    }
    thread::scope(|scope| {
        let engine = &engine;
        (0..PUBLISHERS).for_each(|publisher| _ = scope.spawn(move || publish(engine, publisher, channels, EACH)));
        for reader in &mut readers {
            scope.spawn(move || {
                let (mut accounted, mut next) = (0, [0; PUBLISHERS]);
                while accounted < EACH * PUBLISHERS as u64 {
                    let batch = reader.recv(50, Some(PATIENCE)).unwrap();
                    assert!(!batch.is_empty());
                    for event in batch.iter() {
                        accounted += match event {
                            Event::Gap(_, gap) => gap.missed.unwrap(),
                            Event::Message(_, message) => {
                                let (publisher, sequence) = checked(message.data);
                                assert!(std::mem::replace(&mut next[publisher], sequence + 1) <= sequence);
                                1
                            }
                        };
                    }
                }
                assert!(accounted == EACH * PUBLISHERS as u64 && reader.try_recv(1).is_empty());
            });
        }
    });
    let stats = engine.stats();
    assert!(stats.evicted > 0 && stats.bytes <= 256 << 10);
    assert_eq!(stats.messages, engine.channels().iter().map(|channel| channel.messages).sum::<u64>());
}

#[test]
fn channels_that_retire_all_the_time_lose_nothing_in_silence() {
    let (engine, clock) = engine_with_clock(Config { max_age: Duration::from_secs(1), ..Config::default() });
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(SeqCst) {
                clock.advance(SECOND / 2);
                engine.expire();
            }
        });
        let work = |publisher: usize| {
            let name = format!("c{}", publisher % 2);
            for n in 0..20_000 {
                let (cursor, mut reader) = (engine.now(&name).unwrap(), engine.reader());
                if n % 2 == 0 {
                    reader.subscribe(&name, NOW).unwrap();
                }
                let timestamp = engine.push(&name, numbered(publisher, n, 16)).unwrap();
                let polled = engine.poll(&name, cursor, usize::MAX).unwrap();
                let later = engine.poll(&name, polled.cursor, 0).unwrap();
                let found = polled.messages().any(|message| message.timestamp == timestamp);
                assert!(timestamp > cursor && (found || polled.gap.is_some() || later.gap.is_some()));
                assert!(n % 2 == 1 || !drain(&mut reader).is_empty());
            }
        };
        let workers: Vec<_> = (0..3).map(|publisher| scope.spawn(move || work(publisher))).collect();
        let results: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        stop.store(true, SeqCst);
        assert!(results.iter().all(Result::is_ok));
    });
    clock.advance(3600 * SECOND);
    engine.expire();
    eventually("nothing is left", || engine.stats().channels == 0 && engine.stats().bytes == 0);
}

#[test]
fn under_eviction_a_pattern_has_a_gap_before_each_hole() {
    const EACH: u64 = 100_000;
    for channels in [8, 300, usize::MAX] {
        let engine = engine_with_memory(256 << 10);
        let mut reader = engine.reader();
        reader.subscribe(Topic::pattern("c*"), NOW).unwrap();
        // A hole must begin before the time of the latest gap.
        let (mut next, mut told_until, mut holes) = ([0; PUBLISHERS], 0, 0);
        thread::scope(|scope| {
            let engine = &engine;
            let pushers = Vec::from_iter(
                (0..PUBLISHERS).map(|publisher| scope.spawn(move || publish(engine, publisher, channels, EACH))),
            );
            let mut last = [0; PUBLISHERS];
            loop {
                let is_over = pushers.iter().all(|pusher| pusher.is_finished());
                let batch = reader.try_recv(50);
                for event in batch.iter() {
                    let Event::Message(_, message) = event else {
                        told_until = engine.latest();
                        continue;
                    };
                    let (publisher, sequence) = checked(message.data);
                    assert!(
                        sequence == next[publisher] || (sequence > next[publisher] && last[publisher] < told_until)
                    );
                    holes += usize::from(sequence > next[publisher]);
                    (next[publisher], last[publisher]) = (sequence + 1, message.timestamp);
                }
                if is_over && batch.is_empty() {
                    return assert!(
                        (0..PUBLISHERS).all(|publisher| next[publisher] == EACH || last[publisher] < told_until)
                    );
                }
            }
        });
        assert!(holes > 0, "nothing was evicted from under the reader");
    }
}
