//! Order, cursors and gaps, as polls show them.

use crate::support::*;
use std::time::{Duration, SystemTime};
use tmq::{Config, Engine, NOW, Name, Namespace, OLDEST};

#[test]
fn timestamps_are_wall_clock_nanoseconds() {
    let wall = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let before = wall();
    let timestamp = engine().push("a", "").unwrap();
    assert!((before - SECOND..wall() + SECOND).contains(&timestamp));
}

#[test]
fn timestamps_increase_across_channels_while_the_clock_stands_still() {
    for tick in [1, 1000] {
        let (engine, _clock) = engine_with_clock(Config { tick: Duration::from_nanos(tick), ..Config::default() });
        let timestamps: Vec<_> = (0..1000).map(|n| engine.push(&format!("{}", n % 7), "").unwrap()).collect();
        assert!(timestamps.is_sorted_by(|a, b| a < b) && timestamps.iter().all(|timestamp| timestamp % tick == 0));
    }
}

#[test]
fn microsecond_cursors_are_exact() {
    let engine = Engine::new(Config { tick: Duration::from_micros(1), ..Config::default() }).unwrap();
    for n in 0..20_000 {
        let now = engine.now("a").unwrap();
        assert_eq!(now % 1000, 0);
        engine.push("a", n.to_string()).unwrap();
        assert_eq!(texts(&engine.poll("a", now, 10).unwrap()), [n.to_string()]);
    }
}

#[test]
fn every_kind_of_cursor_resumes_rightly() {
    let (engine, clock) = engine_with_clock(Config::default());
    let mut timestamps = Vec::new();
    for payload in ["1", "2", "3", "4"] {
        timestamps.push(engine.push("a", payload).unwrap());
        clock.advance(20 * SECOND - 1000);
    }
    let resume = |since| {
        let polled = engine.poll("a", since, 10).unwrap();
        (polled.gap.map(|gap| gap.missed), texts(&polled).join(" "), polled.cursor)
    };
    let last = timestamps[3];
    assert_eq!(resume(timestamps[1] + 5), (None, "3 4".into(), last), "between two messages");
    assert_eq!(resume(timestamps[0]), (None, "2 3 4".into(), last), "old, but nothing was missed");
    assert_eq!(resume(timestamps[0] - 1), (Some(Some(1)), "2 3 4".into(), last), "expired");
    assert_eq!(resume(1), (Some(None), "2 3 4".into(), last), "older than the engine");
    assert_eq!(resume(last + 3600 * SECOND), (Some(None), "2 3 4".into(), last), "in the future");
    assert_eq!(resume(OLDEST), (None, "2 3 4".into(), last));
    let (gap, messages, now) = resume(NOW);
    assert_eq!((gap, messages.as_str()), (None, ""));
    engine.push("a", "5").unwrap();
    assert_eq!((resume(now).1, resume(last).1), ("5".into(), "5".into()));
}

#[test]
fn an_empty_poll_returns_a_fresh_cursor() {
    let (engine, clock) = engine_with_clock(Config::default());
    engine.push("there", "").unwrap();
    for channel in ["there", "absent"] {
        let mut cursor = engine.now(channel).unwrap();
        for _ in 0..10 {
            clock.advance(30 * SECOND);
            engine.expire();
            let polled = engine.poll(channel, cursor, 10).unwrap();
            assert!(!polled.has_news() && polled.cursor > cursor + 29 * SECOND);
            cursor = polled.cursor;
        }
    }
}

#[test]
fn a_cursor_from_before_a_restart_is_a_gap() {
    let before = engine();
    let cursor = before.push("a", "1").unwrap();
    before.push("a", "missed").unwrap();
    std::thread::sleep(Duration::from_millis(1));
    let after = engine();
    assert!(after.poll("a", cursor, 10).unwrap().gap.is_some());
    after.push("a", "2").unwrap();
    let polled = after.poll("a", cursor, 10).unwrap();
    assert_eq!((polled.gap.is_some(), texts(&polled)), (true, vec!["2".into()]));
    let mut reader = after.reader();
    reader.subscribe("a", cursor).unwrap();
    assert_eq!(drain(&mut reader), ["gap ?", "2"]);
}

#[test]
fn a_cursor_into_a_retired_channel_is_a_gap_if_it_missed_anything() {
    let (engine, clock) = engine_with_clock(Config::default());
    let (first, last) = (engine.push("a", "1").unwrap(), engine.push("a", "missed").unwrap());
    clock.advance(61 * SECOND);
    engine.expire();
    assert_eq!(engine.stats().channels, 0);
    for _ in ["absent", "alive again"] {
        let polled = engine.poll("a", first, 10).unwrap();
        assert!(polled.gap.is_some());
        assert_eq!(engine.poll("a", polled.cursor, 10).unwrap().gap, None);
        assert_eq!(engine.poll("a", last, 10).unwrap().gap, None);
        engine.push("a", "2").unwrap();
    }
}

#[test]
fn names_and_payloads_are_any_bytes() {
    let engine = engine();
    engine.push("", "").unwrap();
    engine.push_marked(b"\0\xff", 7, b"\0\r\n").unwrap();
    assert_eq!(texts(&engine.poll("", OLDEST, 10).unwrap()), [""]);
    let polled = engine.poll(b"\0\xff", OLDEST, 10).unwrap();
    let message = polled.messages().next().unwrap();
    assert_eq!((message.data, message.mark, message.data.as_ptr().addr() % 8), (&b"\0\r\n"[..], 7, 0));
}

#[test]
fn namespaces_and_engines_are_apart() {
    let (engine, other) = (engine(), engine());
    let shard = Name { namespace: Namespace::Shard, bytes: b"a" };
    let mut everything = engine.reader();
    everything.subscribe(tmq::Topic::pattern("*"), NOW).unwrap();
    engine.push("a", "plain").unwrap();
    engine.push(shard, "shard").unwrap();
    assert_eq!(texts(&engine.poll(shard, OLDEST, 10).unwrap()), ["shard"]);
    assert_eq!(drain(&mut everything), ["plain"]);
    assert!(other.poll("a", OLDEST, 10).unwrap().is_empty());
}

#[test]
fn messages_days_apart_keep_their_timestamps() {
    let (engine, clock) = engine_with_clock(Config { max_age: Duration::MAX, ..Config::default() });
    let push = |_| {
        clock.advance(2 * 86_400 * SECOND);
        engine.push("a", "").unwrap()
    };
    let pushed: Vec<_> = (0..100).map(push).collect();
    let polled = engine.poll("a", OLDEST, 1000).unwrap();
    assert_eq!(polled.messages().map(|message| message.timestamp).collect::<Vec<_>>(), pushed);
}

#[test]
fn every_size_comes_back_whole() {
    let engine = engine();
    let sizes = (4..24).flat_map(|power| [(1 << power) - 9, (1 << power) - 8, 1 << power, 16, (1 << power) + 1]);
    let sent: Vec<_> = sizes.zip(0..).map(|(len, n)| numbered(0, n, len)).collect();
    engine.push_batch("a", &sent).unwrap();
    assert!(engine.poll("a", OLDEST, usize::MAX).unwrap().messages().map(|message| message.data).eq(&sent));
}

#[test]
fn cursors_that_ran_ahead_of_the_clock_are_old_to_the_next_engine() {
    let config = Config { tick: Duration::from_micros(1), ..Config::default() };
    let cursor = Engine::new(config.clone()).unwrap().push_batch("a", &[""; 50_000]).unwrap().timestamp;
    let next = Engine::new(config).unwrap();
    assert!(next.push("a", "1").unwrap() > cursor);
    let polled = next.poll("a", cursor, 10).unwrap();
    assert!(polled.gap.is_some() && texts(&polled) == ["1"]);
}

#[test]
fn names_that_differ_in_one_byte_are_different_channels() {
    let engine = engine();
    for len in 1..40 {
        for at in 0..len {
            let (mut name, plain) = (vec![b'a'; len], vec![b'a'; len]);
            name[at] = b'b';
            // Large, so that each push begins a segment and its channel is the one that the thread remembers.
            engine.push(&plain, [0; 70_000]).unwrap();
            engine.push(&name, "").unwrap();
            assert_eq!(engine.poll(&name, OLDEST, 10).unwrap().len(), 1);
        }
    }
}
