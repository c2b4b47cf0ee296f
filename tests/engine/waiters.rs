use crate::support::*;
use std::sync::mpsc;
use std::time::Duration;
use tmq::{Config, NOW, Polled};

#[test]
fn a_waiter_fires_once_at_once_or_before_the_next_push_returns() {
    let engine = engine();
    let (sender, received) = mpsc::channel::<Polled>();
    let wait = |since, limit| {
        let sender = sender.clone();
        engine.wait("a", since, limit, move |polled| sender.send(polled.clone()).unwrap()).unwrap()
    };
    let _waiters = [wait(NOW, 10), wait(NOW, 1)];
    assert!(received.try_recv().is_err());
    engine.push_batch("a", &["1", "2"]).unwrap();
    let (all, limited) = (received.try_recv().unwrap(), received.try_recv().unwrap());
    assert_eq!((texts(&all).join(" "), texts(&limited).join(" ")), ("1 2".into(), "1".into()));
    engine.push("a", "3").unwrap();
    assert!(received.try_recv().is_err());
    let _again = wait(limited.cursor, 10);
    assert_eq!(texts(&received.try_recv().unwrap()), ["2", "3"]);
    let _stale = wait(1, 10);
    assert!(received.try_recv().unwrap().gap.is_some());
    assert_eq!(engine.subscribers("a"), 0);
}

#[test]
fn waiters_that_give_up_do_not_disturb_one_that_stays() {
    let (engine, clock) = engine_with_clock(Config { max_age: Duration::ZERO, ..Config::default() });
    let (sender, received) = mpsc::channel();
    let _stays = engine.wait("a", NOW, 10, move |polled| sender.send(texts(polled)).unwrap()).unwrap();
    for _ in 0..1000 {
        drop(engine.wait("a", NOW, 10, |_| panic!()).unwrap());
        clock.advance(SECOND);
    }
    engine.push("a", "1").unwrap();
    assert_eq!((received.try_recv().unwrap(), engine.stats().callback_panics), (vec!["1".into()], 0));
}

#[test]
fn two_hundred_threads_with_short_timeouts_get_every_message() {
    let engine = engine();
    let start = engine.now("a").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..200 {
            scope.spawn(|| {
                let (mut cursor, mut seen) = (start, Sequences::default());
                while seen.total < 100 {
                    let polled = engine.poll_wait("a", cursor, 1000, Duration::from_millis(1)).unwrap();
                    assert_eq!(polled.gap, None);
                    polled.messages().for_each(|message| seen.see(message.data));
                    cursor = polled.cursor;
                }
            });
        }
        for n in 0..100 {
            engine.push("a", numbered(0, n, 16)).unwrap();
            std::thread::sleep(Duration::from_millis(n % 5));
        }
    });
    assert_eq!(engine.subscribers("a"), 0);
}

#[test]
fn no_poll_sleeps_through_a_push_that_races_with_it() {
    let engine = engine();
    let start = engine.now("ping").unwrap();
    let play = |mine: &str, theirs: &str| {
        let mut cursor = start;
        for _ in 0..20_000 {
            engine.push(mine, "").unwrap();
            let began = std::time::Instant::now();
            cursor = engine.poll_wait(theirs, cursor, 1, PATIENCE).unwrap().cursor;
            assert!(began.elapsed() < PATIENCE);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play("ping", "pong"));
        play("pong", "ping");
    });
}

#[test]
fn a_blocked_waiter_does_not_strand_the_others() {
    let engine = engine();
    let (barrier, (sender, received)) = (std::sync::Arc::new(std::sync::Barrier::new(2)), mpsc::channel());
    let inside = barrier.clone();
    let _blocked = engine.wait("a", NOW, 10, move |_| _ = (inside.wait(), inside.wait())).unwrap();
    let _other = engine.wait("a", NOW, 10, move |polled| sender.send(texts(polled)).unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| engine.push("a", "1").unwrap());
        barrier.wait();
        engine.push("a", "2").unwrap();
        let seen = received.try_recv();
        barrier.wait();
        assert_eq!(seen.unwrap(), ["1", "2"]);
    });
}
