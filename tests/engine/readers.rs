use crate::support::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;
use tmq::{Config, Error, Event, NOW, OLDEST, Topic};

#[test]
fn a_message_arrives_once_for_each_topic_with_the_channel_first() {
    let engine = engine();
    let mut reader = engine.reader();
    let topics = [Topic::pattern("n*"), "news".into(), Topic::pattern("*s"), "news".into()];
    let tokens = topics.map(|topic| reader.subscribe(topic, NOW).unwrap());
    assert_eq!((tokens[1], reader.find("news"), reader.find("n*")), (tokens[3], Some(tokens[1]), None));
    engine.push_batch("news", &["1", "2"]).unwrap();
    let batch = reader.try_recv(10);
    let seen = batch.iter().map(|event| match event {
        Event::Message(origin, message) => {
            format!("{} {}", text(origin.pattern.unwrap_or(origin.channel)), text(message.data))
        }
        Event::Gap(..) => panic!(),
    });
    assert_eq!(seen.collect::<Vec<_>>(), ["news 1", "n* 1", "*s 1", "news 2", "n* 2", "*s 2"]);
}

#[test]
fn unsubscribe_is_final() {
    let engine = engine();
    for topic in ["a".into(), Topic::pattern("a*")] {
        let mut reader = engine.reader();
        let token = reader.subscribe(topic, NOW).unwrap();
        engine.push_batch("a", &["1", "2"]).unwrap();
        assert_eq!(reader.try_recv(1).len(), 1);
        assert!(reader.unsubscribe(token) && !reader.unsubscribe(token));
        reader.subscribe("b", NOW).unwrap();
        engine.push("a", "3").unwrap();
        assert!(drain(&mut reader).is_empty());
    }
}

#[test]
fn a_pattern_replays_in_the_order_of_the_pushes() {
    let (engine, clock) = engine_with_clock(Config::default());
    let start = engine.now("a").unwrap();
    engine.push("b", "old").unwrap();
    clock.advance(40 * SECOND);
    let cursor = engine.push("a", "1").unwrap();
    engine.push("b", "2").unwrap();
    engine.push("a", "3").unwrap();
    clock.advance(40 * SECOND);
    let replay = |since| {
        let mut reader = engine.reader();
        reader.subscribe(Topic::pattern("*"), since).unwrap();
        drain(&mut reader).join(" ")
    };
    assert_eq!(replay(cursor), "2 3");
    assert_eq!(replay(OLDEST), "gap ? 1 2 3");
    assert_eq!(replay(start), "gap ? 1 2 3");
    assert_eq!(replay(cursor + 3600 * SECOND), "gap ? 1 2 3");
    clock.advance(40 * SECOND);
    engine.expire();
    eventually("channels retire", || engine.stats().channels == 0);
    assert_eq!(replay(cursor), "gap ?");
}

#[test]
fn recv_times_out_and_closing_wakes_it() {
    let engine = engine();
    let mut reader = engine.reader();
    reader.subscribe("a", NOW).unwrap();
    assert!(reader.recv(1, Some(Duration::from_millis(5))).unwrap().is_empty());
    let closer = reader.closer();
    let blocked = std::thread::spawn(move || reader.recv(1, None).err());
    std::thread::sleep(Duration::from_millis(20));
    closer.close();
    assert_eq!(blocked.join().unwrap(), Some(Error::Closed));
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_sleeper_is_woken_once_and_its_waker_released() {
    let engine = engine();
    let wakes = Arc::<Wakes>::default();
    let mut reader = engine.reader();
    (0..5000).for_each(|n| _ = reader.subscribe(&n.to_string(), NOW).unwrap());
    for round in 1..=3 {
        assert!(reader.sleep(&Waker::from(wakes.clone())));
        (4000..4100).for_each(|n| _ = engine.push(&n.to_string(), "x").unwrap());
        assert!(!reader.sleep(Waker::noop()));
        assert_eq!((wakes.0.load(SeqCst), drain(&mut reader).len()), (round, 100));
    }
    assert!(reader.sleep(&Waker::from(wakes.clone())));
    drop(reader);
    assert_eq!(Arc::strong_count(&wakes), 1);
}

#[test]
fn a_batch_outlives_the_eviction_of_its_messages() {
    let engine = engine_with_memory(1 << 20);
    let mut reader = engine.reader();
    reader.subscribe("a", NOW).unwrap();
    (0..1000).for_each(|n| _ = engine.push("a", numbered(0, n, 200)).unwrap());
    let batch = reader.try_recv(1000);
    (0..50_000).for_each(|_| _ = engine.push("a", [0xff; 200]).unwrap());
    let mut seen = Sequences::default();
    batch.iter().for_each(|event| seen.see_event(event));
    assert_eq!(seen.total, 1000);
}

#[test]
fn a_poll_of_a_pattern_pages_through_its_channels_and_waits_for_more() {
    let engine = engine();
    let (mut cursor, mut seen) = (engine.cursor(), Vec::new());
    let name = |n: usize| format!("{}.{}", ["room", "other"][n % 2], if n.is_multiple_of(3) { 0 } else { n });
    (0..5000).for_each(|n| _ = engine.push(&name(n), n.to_string()).unwrap());
    while seen.len() < 2500 {
        let polled = engine.poll(Topic::pattern("room.*"), cursor, 97).unwrap();
        assert_eq!((polled.gap, polled.len()), (None, 97.min(2500 - seen.len())));
        seen.extend(polled.messages_with_channels().map(|(channel, message)| (text(channel), text(message.data))));
        cursor = polled.cursor;
    }
    assert_eq!(seen, Vec::from_iter((0..5000).step_by(2).map(|n| (name(n), n.to_string()))));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| engine.poll_wait(Topic::pattern("room.*"), cursor, 10, PATIENCE).unwrap());
        eventually("it waits", || engine.receivers("room.new") == 1);
        engine.push("room.new", "next").unwrap();
        assert_eq!(texts(&waiting.join().unwrap()), ["next"]);
    });
    assert_eq!(engine.patterns(), 0);
}

#[test]
fn a_reader_has_no_cursor_between_the_deliveries_of_one_message() {
    let engine = engine();
    let mut reader = engine.reader();
    ["a".into(), Topic::pattern("*")].into_iter().for_each(|topic| _ = reader.subscribe(topic, NOW).unwrap());
    let timestamp = engine.push("a", "1").unwrap();
    assert!(reader.resume_cursor().unwrap() < timestamp);
    assert_eq!((reader.try_recv(1).len(), reader.resume_cursor()), (1, None));
    assert!(reader.try_recv(1).len() == 1 && reader.resume_cursor().unwrap() >= timestamp);
}
