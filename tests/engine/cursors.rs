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
    assert_eq!(resume(OLDEST), (Some(Some(1)), "2 3 4".into(), last), "the beginning is missing");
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

#[test]
fn the_oldest_cursor_is_a_gap_only_if_the_beginning_is_gone() {
    for count in [1, 7, 8, 300] {
        let (engine, clock) = engine_with_clock(Config::default());
        let from_the_start = |topic: tmq::Topic<'_>| {
            let (polled, mut reader) = (engine.poll(topic, OLDEST, 1000).unwrap(), engine.reader());
            reader.subscribe(topic, OLDEST).unwrap();
            let seen = drain(&mut reader);
            assert_eq!(polled.gap.is_some(), seen.first().is_some_and(|first| first.starts_with("gap")));
            assert_eq!(texts(&polled), Vec::from_iter(seen.into_iter().skip_while(|it| it.starts_with("gap"))));
            (polled.gap.is_some(), polled.len())
        };
        let both = || ["room".into(), tmq::Topic::pattern("room*")].map(from_the_start);
        assert_eq!(both(), [(false, 0); 2]);
        (0..count).for_each(|_| _ = engine.push("room", "early").unwrap());
        assert_eq!(both(), [(false, count); 2]);
        clock.advance(40 * SECOND);
        engine.push("room", "late").unwrap();
        clock.advance(40 * SECOND);
        assert_eq!(both(), [(true, 1); 2], "too old, though still in memory");
        engine.expire();
        assert_eq!(both(), [(true, 1); 2], "freed");
        clock.advance(40 * SECOND);
        engine.expire();
        eventually("it has retired", || engine.stats().channels == 0);
        assert_eq!(both(), [(true, 0); 2], "retired");
        engine.push("room", "again").unwrap();
        assert_eq!(both(), [(true, 1); 2], "in its next life");
        assert_eq!(from_the_start("another".into()), (false, 0));
    }
}

#[test]
fn a_young_cursor_gets_a_gap_only_if_it_missed_something_however_many_channels_retire() {
    let ((engine, clock), mut random) =
        (engine_with_clock(Config { max_memory: 16 << 20, ..Config::default() }), fastrand::Rng::with_seed(1));
    let (cursor, mut last) = (engine.cursor(), vec![0; 60_000]);
    for _ in 0..30_000 {
        let channel = random.usize(..last.len());
        last[channel] = engine.push(&format!("user.{channel}"), &[0; 4000][..random.usize(..4000)]).unwrap();
        clock.advance(SECOND / 1000);
    }
    let mut gaps = 0;
    for (channel, &last) in last.iter().enumerate() {
        let name = format!("user.{channel}");
        assert_eq!(engine.poll(&name, last.max(cursor), 10).unwrap().gap, None, "{name}");
        let polled = engine.poll(&name, cursor, 10).unwrap();
        assert_eq!(polled.has_news(), last != 0, "{name}");
        gaps += usize::from(polled.gap.is_some());
    }
    assert!(gaps > 15_000, "{gaps}");
}

#[test]
fn past_what_is_remembered_of_retired_channels_a_gap_may_be_false_but_is_never_missing() {
    let engine = engine_with_memory(1 << 20);
    let cursor = engine.cursor();
    (0..50_000).for_each(|n| _ = engine.push(&n.to_string(), "x").unwrap());
    assert!((0..50_000).all(|n| engine.poll(&n.to_string(), cursor, 1).unwrap().has_news()));
    assert!(engine.poll("never", cursor, 1).unwrap().gap.is_some());
}

#[test]
fn age_is_by_the_clock_when_timestamps_run_ahead_of_it() {
    let (tick, max_age) = (std::time::Duration::from_millis(1), std::time::Duration::from_secs(2));
    let (engine, clock) = engine_with_clock(Config { tick, max_age, ..Config::default() });
    for round in 0..10 {
        // Five seconds of timestamps in each second.
        (0..5000)
            .for_each(|n| _ = engine.push(&format!("c{}", if n % 2 == 0 { 0 } else { n }), round.to_string()).unwrap());
        clock.advance(SECOND + SECOND / 20);
        engine.expire();
        for (name, count) in [("c0", 2500), ("c1", 1)] {
            assert_eq!(texts(&engine.poll(name, OLDEST, usize::MAX).unwrap()), vec![round.to_string(); count]);
        }
    }
    clock.advance(SECOND);
    engine.expire();
    assert!(engine.latest() > tmq::Clock::now(&*clock) + 30 * SECOND);
    eventually("all has expired", || engine.stats().channels == 0);
}
