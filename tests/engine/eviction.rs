//! The three rules of eviction.

use crate::support::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use tmq::{Config, Event, NOW, OLDEST, Topic};

#[test]
fn a_flood_does_not_erase_quiet_channels() {
    for stalled_reader in [false, true] {
        let limit = 8 << 20;
        let engine = engine_with_memory(limit);
        let mut reader = engine.reader();
        if stalled_reader {
            reader.subscribe("flood", NOW).unwrap();
        }
        (0..10_000).for_each(|n| _ = engine.push(&format!("quiet {}", n % 100), [0; 100]).unwrap());
        for _ in 0..2000 {
            engine.push_batch("flood", &["12345"; 1000]).unwrap();
            assert!(engine.stats().bytes <= limit);
        }
        assert!(engine.stats().bytes > limit * 9 / 10);
        assert!((0..100).all(|n| engine.poll(&format!("quiet {n}"), OLDEST, 1000).unwrap().len() == 100));
        if stalled_reader {
            let evicted = engine.stats().evicted;
            let seen = drain(&mut reader);
            assert_eq!((&seen[0], seen.len() as u64), (&format!("gap {evicted}"), 2_000_001 - evicted));
        }
    }
}

#[test]
fn a_stalled_reader_does_not_let_a_flood_take_the_memory() {
    let engine = engine_with_memory(8 << 20);
    let mut stalled = engine.reader();
    stalled.subscribe("flood", NOW).unwrap();
    (0..900).for_each(|n| _ = engine.push(&n.to_string(), [0; 3500]).unwrap());
    (0..1000).for_each(|_| _ = engine.push_batch("flood", &[[0; 100]; 500]).unwrap());
    assert_eq!(engine.stats().channels, 901);
}

#[test]
fn other_channels_coming_and_going_are_no_gap_to_a_poller() {
    let engine = engine_with_memory(1 << 20);
    let mut cursor = engine.now("quiet").unwrap();
    for round in 0..20 {
        (0..50).for_each(|n| _ = engine.push(&format!("{round}.{n}"), [0; 100_000]).unwrap());
        let polled = engine.poll("quiet", cursor, 1).unwrap();
        assert_eq!(polled.gap, None);
        cursor = polled.cursor;
    }
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| engine.poll_wait("quiet", cursor, 1, Duration::from_secs(1)).unwrap());
        eventually("it waits", || engine.subscribers("quiet") == 1 || waiting.is_finished());
        (0..60_000).for_each(|n| _ = engine.push(&n.to_string(), "").unwrap());
        assert_eq!(waiting.join().unwrap().gap, None);
    });
}

#[test]
fn a_reader_that_keeps_up_gets_no_gap_when_small_channels_fill_the_memory() {
    let (engine, _clock) = engine_with_clock(Config { max_memory: 4 << 20, ..Config::default() });
    (0..40_000).for_each(|n| _ = engine.push(&format!("small {n}"), "").unwrap());
    assert!(engine.stats().evicted > 0);
    for (topic, name) in [("a".into(), "a"), (Topic::pattern("b*"), "b")] {
        let mut reader = engine.reader();
        reader.subscribe(topic, NOW).unwrap();
        let (mut seen, mut sent) = (Sequences::default(), 0);
        for (count, len) in [(1000, 100), (5, 100_000), (1, 3 << 20), (1000, 16)] {
            for _ in 0..count {
                engine.push(name, numbered(0, sent, len)).unwrap();
                sent += 1;
            }
            while seen.total < sent {
                reader.try_recv(1000).iter().for_each(|event| seen.see_event(event));
            }
        }
    }
}

#[test]
fn a_stalled_pattern_reader_is_told_of_channels_that_came_and_went() {
    let engine = engine_with_memory(1 << 20);
    let mut reader = engine.reader();
    reader.subscribe(Topic::pattern("*"), NOW).unwrap();
    (0..20_000).for_each(|n| _ = engine.push(&n.to_string(), "x").unwrap());
    assert!(engine.stats().channels < 7000);
    let batch = reader.try_recv(1);
    assert!(matches!(batch.iter().next(), Some(Event::Gap(origin, _)) if origin.pattern == Some(b"*")));
    assert_eq!(drain(&mut reader).len() as u64, engine.stats().messages);
}

#[test]
fn at_the_limit_a_new_pattern_gets_its_message_among_channels_of_any_weight() {
    let (engine, mut random) = (engine_with_memory(64 << 10), fastrand::Rng::with_seed(1));
    for round in 0..20_000 {
        let (name, payload) = (random.usize(..80).to_string(), "x".repeat(random.usize(..100)));
        let mut reader = engine.reader();
        reader.subscribe(tmq::Topic::pattern(&name), tmq::NOW).unwrap();
        engine.push(&name, &payload).unwrap();
        assert_eq!(drain(&mut reader), [payload], "round {round}");
    }
}

#[test]
fn new_names_erase_neither_quiet_rooms_nor_what_a_poller_is_about_to_read() {
    let engine = engine_with_memory(8 << 20);
    let start = engine.cursor();
    (0..2000).for_each(|n| _ = engine.push(&format!("room.{}", n % 100), [0; 100]).unwrap());
    let mut cursor = engine.now("polled").unwrap();
    for round in 0..200 {
        engine.push("polled", round.to_string()).unwrap();
        (0..1000).for_each(|n| _ = engine.push(&format!("reply.{round}.{n}"), [0; 100]).unwrap());
        let polled = engine.poll("polled", cursor, 10).unwrap();
        assert_eq!((polled.gap, texts(&polled)), (None, vec![round.to_string()]));
        cursor = polled.cursor;
    }
    assert!(engine.stats().evicted > 150_000);
    for (topic, count) in [("room.7".into(), 20), (Topic::pattern("room.*"), 2000)] {
        let polled = engine.poll(topic, start, usize::MAX).unwrap();
        assert_eq!((polled.gap, polled.len()), (None, count));
    }
}

#[test]
fn the_newest_quarter_stays_whatever_channels_it_is_on() {
    const LIMIT: usize = 4 << 20;
    for (channels, len) in
        [(1, 100), (30, 100), (300, 100), (3000, 100), (usize::MAX, 100), (50, 3000), (usize::MAX, 20_000)]
    {
        let (engine, mut random) = (engine_with_memory(LIMIT), fastrand::Rng::with_seed(1));
        // Beyond its payload, a message counts for its name and header, and perhaps for a new channel.
        let in_a_quarter = LIMIT / 4 / (len + if channels < 300 { 64 } else { 220 });
        for round in 0..20 {
            let (cursor, names) =
                (engine.cursor(), Vec::from_iter((0..in_a_quarter).map(|_| random.usize(..channels).to_string())));
            names.iter().for_each(|name| _ = engine.push(name, vec![0; len]).unwrap());
            let polled = engine.poll(Topic::pattern("*"), cursor, usize::MAX).unwrap();
            assert_eq!((polled.gap, polled.len()), (None, in_a_quarter), "{channels} channels, round {round}");
            assert!(engine.stats().bytes <= LIMIT);
        }
        assert!(engine.stats().evicted > 0);
    }
}

#[test]
fn threads_that_evict_at_once_take_nothing_from_a_reader_that_is_a_little_behind() {
    const ROUNDS: usize = 300;
    let (engine, read) = (engine_with_memory(4 << 20), AtomicUsize::new(0));
    let mut reader = engine.reader();
    reader.subscribe("quiet", NOW).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (engine, read) = (&engine, &read);
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    // Together, no more than 800 KB ahead of the reader.
                    eventually("the reader goes on", || read.load(SeqCst) + 2 >= round);
                    engine.push("quiet", numbered(thread, round as u64, 16)).unwrap();
                    (0..150).for_each(|n| _ = engine.push(&format!("{thread}.{round}.{n}"), [0; 64]).unwrap());
                }
            });
        }
        let mut seen = Sequences::default();
        while seen.total < 4 * ROUNDS as u64 {
            reader.recv(1, Some(PATIENCE)).unwrap().iter().for_each(|event| seen.see_event(event));
            read.store(seen.fewest(4) as usize, SeqCst);
        }
    });
    assert!(engine.stats().evicted > 100_000);
}

#[test]
fn what_only_a_stalled_reader_keeps_goes_first() {
    // Light channels, and heavy ones.
    for len in [100, 9000] {
        let (engine, clock) = engine_with_clock(Config { max_memory: 8 << 20, ..Config::default() });
        let mut stalled = engine.reader();
        stalled.subscribe(Topic::pattern("job.*"), NOW).unwrap();
        let mut cursors = std::collections::VecDeque::new();
        for second in 0..900 {
            cursors.push_back(engine.now("other").unwrap());
            engine.push_batch("other", &[[0; 1000]; 50]).unwrap();
            (0..20_000 / (len + 200))
                .for_each(|n| _ = engine.push(&format!("job.{second}.{n}"), vec![0; len]).unwrap());
            clock.advance(SECOND);
            if let Some(cursor) = cursors.pop_front_if(|_| second >= 58) {
                let polled = engine.poll("other", cursor, usize::MAX).unwrap();
                assert_eq!((polled.gap, polled.len()), (None, 59 * 50), "second {second}");
            }
            if second % 5 == 0 {
                engine.expire();
            }
        }
        assert_eq!(drain(&mut stalled)[0], "gap ?");
    }
}

#[test]
fn an_idle_pattern_reader_costs_a_prompt_one_nothing() {
    let (engine, mut random) = (engine_with_memory(16 << 20), fastrand::Rng::with_seed(1));
    let (mut prompt, mut idle, mut seen) = (engine.reader(), engine.reader(), Sequences::default());
    (0..5000).for_each(|n| _ = prompt.subscribe(&n.to_string(), NOW).unwrap());
    idle.subscribe(Topic::pattern("*"), NOW).unwrap();
    for first in (0..400_000).step_by(1000) {
        (first..first + 1000)
            .for_each(|n| _ = engine.push(&random.usize(..5000).to_string(), numbered(0, n, 100)).unwrap());
        while seen.total < first + 1000 {
            prompt.try_recv(1000).iter().for_each(|event| seen.see_event(event));
        }
    }
    assert!(engine.stats().evicted > 0 && drain(&mut idle)[0].starts_with("gap"));
}
