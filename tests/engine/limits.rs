//! What is refused, and what is counted.

use crate::support::*;
use std::time::Duration;
use tmq::{Config, Engine, NOW, OLDEST, Topic};

#[test]
fn each_limit_is_refused_by_name() {
    let engine = Engine::new(Config { max_message: 10, max_name: 3, max_pattern: 2, ..Config::default() }).unwrap();
    let mut reader = engine.reader();
    let refusals = [
        (engine.push("a", [0; 11]).err(), "message of 11 bytes is too large: max-message allows 10"),
        (engine.push("four", "").err(), "channel name of 4 bytes is too large: max-name allows 3"),
        (engine.now("four").err(), "max-name"),
        (engine.channel("four").err(), "max-name"),
        (engine.wait("four", NOW, 1, |_| ()).err(), "max-name"),
        (engine.subscribe(Topic::pattern("a.*"), NOW, |_| ()).err(), "max-pattern"),
        (reader.subscribe(Topic::pattern("a.*"), NOW).err(), "max-pattern"),
        (engine.push_batch("a", &["fits", "does not fit"]).err(), "max-message"),
        (engine_with_memory(1 << 20).push("a", vec![0; 1 << 20]).err(), "max-memory"),
        (Engine::new(Config { max_memory: 0, ..Config::default() }).err(), "max-memory"),
        (Engine::new(Config { tick: Duration::ZERO, ..Config::default() }).err(), "tick"),
    ];
    for (error, expected) in refusals {
        assert!(error.as_ref().is_some_and(|error| error.to_string().contains(expected)), "{error:?}");
    }
    assert_eq!((engine.stats().pushed, engine.stats().channels), (0, 0));
    engine.push("abc", [0; 10]).unwrap();
}

#[test]
fn the_largest_message_that_is_accepted_is_kept() {
    let engine = engine_with_memory(1 << 20);
    let largest = (0..1 << 20).rev().find(|&len| engine.config().check_message(len).is_ok()).unwrap();
    let name = [b'n'; 4096];
    engine.push(&name, vec![0; largest]).unwrap();
    assert_eq!(engine.poll(&name, OLDEST, 1).unwrap().len(), 1);
}

#[test]
fn subscribers_are_counted() {
    let engine = engine();
    let (mut reader, mut patterns) = (engine.reader(), engine.reader());
    let token = reader.subscribe("a", NOW).unwrap();
    patterns.subscribe(Topic::pattern("a*"), NOW).unwrap();
    patterns.subscribe(Topic::pattern("b*"), NOW).unwrap();
    let callback = engine.subscribe("a", NOW, |_| ()).unwrap();
    let _waiter = engine.wait("a", NOW, 1, |_| ()).unwrap();
    assert_eq!((engine.subscribers("a"), engine.receivers("a"), engine.receivers("b")), (3, 4, 1));
    assert_eq!(engine.push_batch("a", &["x"]).unwrap().receivers, 4);
    reader.set_weight(token, 10);
    assert_eq!(engine.push_batch("a", &["x"]).unwrap().receivers, 12);
    drop((reader, patterns, callback));
    assert_eq!(engine.push_batch("a", &["x"]).unwrap().receivers, 0);
}

#[test]
fn channels_are_listed_and_messages_counted() {
    let (engine, clock) = engine_with_clock(Config::default());
    let _subscription = engine.subscribe("empty", NOW, |_| ()).unwrap();
    engine.channel("full").unwrap().push_batch(&["1", "2", "3"]).unwrap();
    let mut channels = engine.channels();
    channels.sort_by(|a, b| a.name.cmp(&b.name));
    let listed: Vec<_> = channels.iter().map(|info| (text(&info.name), info.subscribers, info.messages)).collect();
    assert_eq!(listed, [("empty".into(), 1, 0), ("full".into(), 0, 3)]);
    let stats = engine.stats();
    assert_eq!((stats.channels, stats.messages, stats.pushed), (2, 3, 3));
    assert!(channels[0].bytes == 0 && (100..stats.bytes).contains(&channels[1].bytes), "{channels:?} {stats:?}");
    clock.advance(61 * SECOND);
    engine.expire();
    eventually("expiry", || engine.stats().channels == 1);
    let stats = engine.stats();
    assert_eq!((stats.messages, stats.expired, stats.bytes), (0, 3, 0));
}

#[test]
fn pushes_from_many_threads_are_all_counted() {
    let engine = engine();
    std::thread::scope(|scope| {
        (0..100).for_each(|_| _ = scope.spawn(|| (0..2000).for_each(|_| _ = engine.push("a", ""))))
    });
    assert_eq!(engine.stats().pushed, 200_000);
}

#[test]
fn a_subscriber_that_leaves_as_soon_as_it_has_the_message_is_counted() {
    struct Leave(std::sync::Mutex<Option<tmq::Reader>>);
    impl std::task::Wake for Leave {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.lock().unwrap().take();
        }
    }
    let engine = engine();
    let mut reader = engine.reader();
    reader.subscribe("a", NOW).unwrap();
    let leave = std::sync::Arc::new(Leave(None.into()));
    assert!(reader.sleep(&leave.clone().into()));
    *leave.0.lock().unwrap() = Some(reader);
    assert_eq!((engine.push_batch("a", &["x"]).unwrap().receivers, engine.subscribers("a")), (1, 0));
}

#[test]
fn the_heaviest_channels_are_listed_first_and_each_once() {
    let engine = engine();
    for (name, count) in [("light", 1), ("heaviest", 3000), ("less light", 5), ("heavy", 50)] {
        (0..count).for_each(|_| _ = engine.push(name, [0; 100]).unwrap());
    }
    let listed: Vec<_> = engine.heaviest().map(|info| (text(&info.name), info.messages)).collect();
    assert_eq!(
        listed,
        [("heaviest", 3000), ("heavy", 50), ("less light", 5), ("light", 1)].map(|(name, count)| (name.into(), count))
    );
}

#[test]
fn each_of_many_pushes_has_its_own_outcome() {
    let engine = Engine::new(Config { max_message: 10, ..Config::default() }).unwrap();
    let (names, mut reader) = (Vec::from_iter((0..200).map(|n| (n % 70).to_string())), engine.reader());
    reader.subscribe(Topic::pattern("*"), NOW).unwrap();
    let payloads = Vec::from_iter((0..200).map(|n| [if n == 100 { "x".repeat(11) } else { n.to_string() }]));
    let pushes: Vec<_> =
        names.iter().zip(&payloads).map(|(name, payloads)| tmq::Push { channel: name.into(), payloads }).collect();
    let receivers: Vec<_> =
        engine.push_each(&pushes).into_iter().map(|outcome| outcome.ok().map(|it| it.receivers)).collect();
    assert_eq!(receivers, Vec::from_iter((0..200).map(|n| (n != 100).then_some(1))));
    assert_eq!(drain(&mut reader), Vec::from_iter((0..200).filter(|&n| n != 100).map(|n| n.to_string())));
}
