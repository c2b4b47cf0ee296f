//! Callbacks and waiters against the pushes that run them.

use super::*;
use loom::sync::atomic::AtomicBool;

type Record = Arc<Mutex<Vec<Seen>>>;

fn subscribe(world: &World, topic: Topic<'_>, since: Timestamp) -> (Record, Subscription) {
    let seen = Record::default();
    let record = seen.clone();
    (seen, world.engine.subscribe(topic, since, move |event| record.lock().unwrap().push(event.into())).unwrap())
}

fn wait(world: &World, since: Timestamp) -> (Record, Subscription) {
    let seen = Record::default();
    let record = seen.clone();
    let note = move |polled: &Polled| *record.lock().unwrap() = in_order(polled.messages().map(|it| it.timestamp));
    (seen, world.engine.wait("a", since, 1, note).unwrap())
}

#[test]
fn subscribe_against_push() {
    model(&[Light, Heavy, Promoting], 2, |world| {
        let zero = world.push("a");
        let pusher = world.pusher(&["a", "a"]);
        let (seen, _subscription) = subscribe(world, "a".into(), zero);
        let pushed = pusher.join().unwrap();
        world.run_callback_worker();
        assert_eq!(*seen.lock().unwrap(), in_order(pushed));
    });
}

fn two_pushers_against_one_callback(world: &World, topic: Topic<'_>) {
    let (seen, _subscription) = subscribe(world, topic, NOW);
    let pusher = world.pusher(&["a"]);
    let pushed = [world.push("a"), pusher.join().unwrap()[0]];
    world.run_callback_worker();
    assert_eq!(*seen.lock().unwrap(), in_order(pushed));
}

#[test]
fn two_pushers_against_one_callback_by_name() {
    model(&[Light, Heavy], 2, |world| two_pushers_against_one_callback(world, "a".into()));
}

#[test]
fn two_pushers_against_one_callback_by_pattern() {
    model(&[Light], 2, |world| two_pushers_against_one_callback(world, everything()));
}

#[test]
fn unsubscribe_against_push() {
    model(&[Light, Heavy], 2, |world| {
        let ended = Arc::new(AtomicBool::new(false));
        let in_callback = ended.clone();
        let subscription = world.engine.subscribe("a", NOW, move |_| assert!(!in_callback.load(SeqCst))).unwrap();
        let pusher = world.pusher(&["a"]);
        drop(subscription);
        assert_eq!(Arc::strong_count(&ended), 1);
        ended.store(true, SeqCst);
        pusher.join().unwrap();
        assert_eq!(world.engine.stats().callback_panics, 0);
    });
}

#[test]
fn wait_against_push() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        let pusher = world.pusher(&["a"]);
        let (seen, _waiter) = wait(world, zero);
        let pushed = pusher.join().unwrap();
        assert_eq!(*seen.lock().unwrap(), in_order(pushed));
    });
}

#[test]
fn two_pushers_against_two_waiters() {
    model(&[Light], 2, |world| {
        let waiters = [wait(world, NOW), wait(world, NOW)];
        let pusher = world.pusher(&["a"]);
        let first = world.push("a").min(pusher.join().unwrap()[0]);
        world.run_callback_worker();
        waiters.iter().for_each(|(seen, _)| assert_eq!(*seen.lock().unwrap(), in_order([first])));
    });
}
