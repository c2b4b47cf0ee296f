//! A reader's wake-ups and its order.

use super::*;
use loom::sync::atomic::AtomicBool;
use std::task::{Wake, Waker};

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

fn sleep_against_wake(world: &World, topic: Topic<'_>) {
    // Takes the roster's first seat, so that the sleeper's flags span two levels.
    let _other = world.reader(&["a".into()], NOW);
    let mut reader = world.reader(&[topic], NOW);
    let pusher = world.pusher(&["a", "a"]);
    let woken = Arc::new(Flag(AtomicBool::new(false)));
    let mut seen = Vec::new();
    while !reader.sleep(&Waker::from(woken.clone())) {
        seen.extend(drain(&mut reader));
    }
    let pushed = pusher.join().unwrap();
    assert!(seen.len() == 2 || woken.0.load(SeqCst), "asleep for good after {seen:?}");
    seen.extend(drain(&mut reader));
    assert_eq!(seen, in_order(pushed));
}

#[test]
fn sleep_against_wake_on_a_channel() {
    model(&[Light, Heavy, Promoting], 2, |world| sleep_against_wake(world, "a".into()));
}

#[test]
fn sleep_against_wake_on_a_pattern() {
    model(&[Light, Heavy, Promoting], 2, |world| sleep_against_wake(world, everything()));
}

#[test]
fn a_reader_joins_against_push() {
    model(&[Light, Promoting], 2, |world| {
        let zero = world.push("a");
        let pusher = world.pusher(&["a"]);
        let mut reader = world.reader(&["a".into()], OLDEST);
        let one = pusher.join().unwrap()[0];
        assert_eq!(drain(&mut reader), in_order([zero, one]));
    });
}

#[test]
fn a_stalled_ringer_does_not_reorder_another_publisher() {
    model(&[Light, Heavy], 2, |world| {
        let mut reader = world.reader(&["a".into(), "b".into()], NOW);
        assert!(reader.sleep(Waker::noop()));
        let pusher = world.pusher(&["a"]);
        let own = [world.push("a"), world.push("b")];
        let mut seen = drain(&mut reader);
        assert!(seen.contains(&Seen::Message(own[1])));
        let other = pusher.join().unwrap();
        seen.extend(drain(&mut reader));
        assert_eq!(seen, in_order(own.into_iter().chain(other)));
    });
}

#[test]
fn a_batch_does_not_run_ahead_into_a_publishers_later_channel() {
    model(&[Light, Heavy], 2, |world| {
        if world.is_heavy("a") {
            world.promote("b");
        }
        let mut reader = world.reader(&["a".into(), "b".into()], NOW);
        let zero = world.push("b");
        let pusher = world.pusher(&["a", "b"]);
        let mut seen = drain(&mut reader);
        let pushed = pusher.join().unwrap();
        seen.extend(drain(&mut reader));
        assert_eq!(seen, [zero, pushed[0], pushed[1]].map(Seen::Message));
    });
}

#[test]
fn a_channel_gets_a_message_before_a_pattern_does() {
    model(&[Light, Heavy], 2, |world| {
        // The pattern takes a log's first seat, and so is rung first.
        let mut reader = world.reader(&[everything()], NOW);
        let zero = world.push("a");
        assert_eq!(drain(&mut reader), in_order([zero]));
        reader.subscribe("a", NOW).unwrap();
        assert!(drain(&mut reader).is_empty());
        let pusher = world.pusher(&["a"]);
        let mut by_pattern =
            |seen: &mut Vec<bool>| seen.extend(reader.try_recv(10).runs().map(|(origin, _)| origin.pattern.is_some()));
        let mut seen = Vec::new();
        by_pattern(&mut seen);
        pusher.join().unwrap();
        by_pattern(&mut seen);
        assert_eq!(seen, [false, true]);
    });
}

/// The reader goes from a log to notices, and "b" makes it keep to a horizon.
#[test]
fn a_reader_follows_its_channel_through_demotion() {
    model(&[Heavy], 2, |world| {
        let mut reader = world.reader(&["a".into(), "b".into()], NOW);
        assert!(reader.sleep(Waker::noop()));
        let pusher = world.thread(|world| {
            world.let_everything_age();
            world.engine.expire();
            assert!(!world.is_heavy("a"));
            [world.push("a"), world.push("b")]
        });
        let mut seen = drain_until(&mut reader, NOW);
        let pushed = pusher.join().unwrap();
        seen.extend(drain(&mut reader));
        assert_eq!(seen, in_order(pushed));
    });
}

#[test]
fn a_reader_without_a_seat_against_demotion() {
    model(&[Heavy], 2, |world| {
        let _seated = [(); 2].map(|()| world.reader(&["a".into()], NOW));
        world.let_everything_age();
        let expiry = world.thread(|world| world.engine.expire());
        let mut reader = world.reader(&["a".into()], NOW);
        expiry.join().unwrap();
        assert!(world.is_heavy("a"));
        let one = world.push("a");
        assert_eq!(drain(&mut reader), in_order([one]));
    });
}
