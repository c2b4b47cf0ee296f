//! Expiry and eviction.

use crate::support::*;
use std::time::Duration;
use tmq::{Config, Engine, Event, NOW, OLDEST, Topic};

#[test]
fn age_limits_replay_only() {
    let (engine, clock) = engine_with_clock(Config { max_age: Duration::ZERO, ..Config::default() });
    let (mut by_name, mut by_pattern) = (engine.reader(), engine.reader());
    by_name.subscribe("a", NOW).unwrap();
    by_pattern.subscribe(Topic::pattern("*"), NOW).unwrap();
    engine.push("a", "1").unwrap();
    engine.push("b", "2").unwrap();
    clock.advance(3600 * SECOND);
    engine.expire();
    assert!(engine.poll("a", OLDEST, 10).unwrap().is_empty());
    assert_eq!(drain(&mut by_name), ["1"]);
    assert_eq!(drain(&mut by_pattern), ["1", "2"]);
    engine.expire();
    eventually("what was read is freed", || engine.stats().bytes == 0 && engine.stats().channels == 1);
    engine.push("b", "3").unwrap();
    assert_eq!(drain(&mut by_pattern), ["3"]);
}

#[test]
fn max_age_can_change() {
    let (engine, clock) = engine_with_clock(Config::default());
    engine.push("a", "1").unwrap();
    clock.advance(10 * SECOND);
    engine.set_max_age(Duration::from_secs(5));
    assert!(engine.poll("a", OLDEST, 10).unwrap().is_empty());
    eventually("it is freed", || engine.stats().channels == 0);
}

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
    (0..1300).for_each(|n| _ = engine.push(&n.to_string(), [0; 3500]).unwrap());
    (0..1000).for_each(|_| _ = engine.push_batch("flood", &[[0; 100]; 500]).unwrap());
    assert_eq!(engine.stats().channels, 1301);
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
    (0..20_000).for_each(|n| _ = engine.push(&format!("small {n}"), "").unwrap());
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
    assert!(engine.stats().channels < 2000);
    let batch = reader.try_recv(1);
    assert!(matches!(batch.iter().next(), Some(Event::Gap(origin, _)) if origin.pattern == Some(b"*")));
    assert_eq!(drain(&mut reader).len() as u64, engine.stats().messages);
}

#[test]
fn idle_channels_vanish_with_no_further_call() {
    let engine = Engine::new(Config { max_age: Duration::from_millis(10), ..Config::default() }).unwrap();
    let mut pattern = engine.reader();
    pattern.subscribe(Topic::pattern("*"), NOW).unwrap();
    (0..1000).for_each(|n| _ = engine.push(&n.to_string(), "x").unwrap());
    assert_eq!(drain(&mut pattern).len(), 1000);
    eventually("channels retire", || engine.stats().channels == 0);
    assert_eq!((engine.stats().bytes, drain(&mut pattern).len()), (0, 0));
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
