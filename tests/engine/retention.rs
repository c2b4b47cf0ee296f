//! Expiry.

use crate::support::*;
use std::time::Duration;
use tmq::{Config, Engine, NOW, OLDEST, Topic};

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
fn a_stalled_reader_keeps_what_it_has_not_read_and_no_more() {
    for topic in ["own".into(), Topic::pattern("own*")] {
        let (engine, clock) = engine_with_clock(Config::default());
        let mut reader = engine.reader();
        reader.subscribe(topic, NOW).unwrap();
        engine.push("own", "1").unwrap();
        (0..50_000).for_each(|n| _ = engine.push(&n.to_string(), [0; 100]).unwrap());
        engine.push("own", "2").unwrap();
        clock.advance(3600 * SECOND);
        engine.expire();
        assert!(engine.stats().bytes < 400_000, "{:?}", engine.stats());
        assert_eq!(drain(&mut reader), ["1", "2"]);
    }
}
