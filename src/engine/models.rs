//! Loom explores the interleavings of the engine's own code, through its public API.
//!
//! Segments hold two messages and trees have one member a node, so every rare path is near. The
//! collections from other crates are opaque to loom, and nothing is freed until a run ends; the
//! stress tests under AddressSanitizer cover reclamation.

use super::*;
use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use loom::thread;
use std::sync::Mutex;
use std::task::{Wake, Waker};

/// Moves on at every reading, so that a pusher who is overtaken has a stale one.
struct Ticking(AtomicU64);

impl Clock for Ticking {
    fn now(&self) -> u64 {
        self.0.fetch_add(10, Relaxed)
    }
}

struct World {
    engine: Engine,
    clock: Arc<Ticking>,
}

impl World {
    fn pusher(&self, pushes: &'static [(&'static str, &'static str)]) -> thread::JoinHandle<Vec<Timestamp>> {
        let engine = self.engine.clone();
        spawn(move || pushes.iter().map(|(channel, payload)| engine.push(channel, payload).unwrap()).collect())
    }

    fn poll(&self, since: Timestamp) -> Vec<(Timestamp, String)> {
        let polled = self.engine.poll("a", since, 100).unwrap();
        assert_eq!(polled.gap, None);
        polled.messages().map(|message| (message.timestamp, text(message))).collect()
    }

    fn let_everything_age(&self) {
        self.clock.0.fetch_add(100_000_000_000, Relaxed);
    }

    fn run_courier(&self) {
        while self.engine.shared().run_handed_over() {}
    }
}

fn text(message: Message<'_>) -> String {
    String::from_utf8(message.data.into()).unwrap()
}

fn describe(event: Event<'_>) -> String {
    match event {
        Event::Message(_, message) => text(message),
        Event::Gap(..) => "gap".into(),
    }
}

fn drain(reader: &mut Reader) -> Vec<String> {
    reader.try_recv(100).iter().map(describe).collect()
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

fn model(preemptions: usize, run: fn(&World)) {
    // The epoch collector is global, and must not run one model's destructors inside another.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 20_000;
    builder.check(move || {
        let main = spawn(move || {
            let nothing_is_freed = crossbeam_epoch::pin();
            let clock = Arc::new(Ticking(AtomicU64::new(1000)));
            let engine = Engine::new(Config { clock: Some(clock.clone()), ..Config::default() }).unwrap();
            run(&World { engine, clock });
            drop(nothing_is_freed);
            (0..40).for_each(|_| crossbeam_epoch::pin().flush());
        });
        main.join().unwrap();
    });
}

#[test]
fn append_against_append() {
    model(2, |world| {
        let zero = world.engine.push("a", "0").unwrap();
        let (one, other) = (world.pusher(&[("a", "1"), ("a", "2")]), world.pusher(&[("a", "3")]));
        let (one, other) = (one.join().unwrap(), other.join().unwrap());
        let mut expected = vec![(one[0], "1".to_string()), (one[1], "2".into()), (other[0], "3".into())];
        expected.sort();
        assert!(zero < expected[0].0 && one[0] < one[1] && !one.contains(&other[0]));
        assert_eq!(world.poll(zero), expected);
    });
}

/// Whatever `cursor` returns, with the count of messages that it saw, reading on yields the rest.
fn append_against(world: &World, cursor: impl Fn(&Engine) -> (Timestamp, usize)) {
    let before = world.poll(OLDEST).len();
    let pusher = world.pusher(&[("a", "1")]);
    let (cursor, seen) = cursor(&world.engine);
    let pushed = pusher.join().unwrap()[0];
    assert_eq!(seen - before + world.poll(cursor).len(), 1);
    assert_eq!(pushed > cursor, seen == before);
}

fn poll_all(engine: &Engine) -> (Timestamp, usize) {
    let polled = engine.poll("a", OLDEST, 100).unwrap();
    (polled.cursor, polled.len())
}

#[test]
fn append_against_now() {
    model(3, |world| {
        world.engine.push("a", "0").unwrap();
        append_against(world, |engine| {
            let now = engine.now("a").unwrap();
            let polled = engine.poll("a", OLDEST, 100).unwrap();
            (now, polled.messages().filter(|message| message.timestamp <= now).count())
        });
    });
}

#[test]
fn append_against_an_empty_poll() {
    model(3, |world| {
        let _handle = world.engine.channel("a").unwrap();
        append_against(world, poll_all);
    });
}

#[test]
fn creation_against_an_empty_poll() {
    model(3, |world| append_against(world, poll_all));
}

fn recorder() -> (Arc<Mutex<Vec<String>>>, impl FnMut(Event<'_>) + Send) {
    let seen = Arc::<Mutex<Vec<String>>>::default();
    (seen.clone(), move |event| seen.lock().unwrap().push(describe(event)))
}

#[test]
fn subscribe_against_push() {
    model(3, |world| {
        let zero = world.engine.push("a", "0").unwrap();
        let pusher = world.pusher(&[("a", "1"), ("a", "2")]);
        let (seen, record) = recorder();
        let _subscription = world.engine.subscribe("a", zero, record).unwrap();
        pusher.join().unwrap();
        world.run_courier();
        assert_eq!(*seen.lock().unwrap(), ["1", "2"]);
    });
}

#[test]
fn two_pushers_against_one_callback() {
    model(2, |world| {
        let (seen, record) = recorder();
        let _subscription = world.engine.subscribe("a", NOW, record).unwrap();
        let pushers = [world.pusher(&[("a", "1")]), world.pusher(&[("a", "2")])];
        pushers.into_iter().for_each(|pusher| drop(pusher.join().unwrap()));
        world.run_courier();
        let in_the_log: Vec<_> = world.poll(OLDEST).into_iter().map(|(_, payload)| payload).collect();
        assert_eq!(*seen.lock().unwrap(), in_the_log);
    });
}

#[test]
fn unsubscribe_against_push() {
    model(3, |world| {
        let ended = Arc::new(AtomicBool::new(false));
        let in_callback = ended.clone();
        let subscription = world.engine.subscribe("a", NOW, move |_| assert!(!in_callback.load(SeqCst))).unwrap();
        let pusher = world.pusher(&[("a", "1")]);
        drop(subscription);
        assert_eq!(Arc::strong_count(&ended), 1);
        ended.store(true, SeqCst);
        pusher.join().unwrap();
        assert_eq!(world.engine.stats().callback_panics, 0);
    });
}

#[test]
fn wait_against_push() {
    model(3, |world| {
        let zero = world.engine.push("a", "0").unwrap();
        let pusher = world.pusher(&[("a", "1")]);
        let received = Arc::new(AtomicUsize::new(0));
        let count = received.clone();
        let _waiter =
            world.engine.wait("a", zero, 10, move |polled| _ = count.fetch_add(polled.len(), SeqCst)).unwrap();
        pusher.join().unwrap();
        assert_eq!(received.load(SeqCst), 1);
    });
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

fn sleep_against_wake(world: &World, topic: Topic<'_>) {
    // Takes the roster's first seat, so that the sleeper's flags span two levels.
    let mut other = world.engine.reader();
    other.subscribe("a", NOW).unwrap();
    let mut reader = world.engine.reader();
    reader.subscribe(topic, NOW).unwrap();
    let pusher = world.pusher(&[("a", "1"), ("a", "2")]);
    let woken = Arc::new(Flag(AtomicBool::new(false)));
    let mut seen = Vec::new();
    while !reader.sleep(&Waker::from(woken.clone())) {
        seen.extend(drain(&mut reader));
    }
    pusher.join().unwrap();
    assert!(seen.len() == 2 || woken.0.load(SeqCst), "asleep for good after {seen:?}");
    seen.extend(drain(&mut reader));
    assert_eq!(seen, ["1", "2"]);
}

#[test]
fn sleep_against_wake_on_a_channel() {
    model(3, |world| sleep_against_wake(world, "a".into()));
}

#[test]
fn sleep_against_wake_on_a_pattern() {
    model(2, |world| sleep_against_wake(world, Topic::pattern("*")));
}

#[test]
fn a_stalled_ringer_does_not_reorder_another_publisher() {
    model(2, |world| {
        let mut reader = world.engine.reader();
        reader.subscribe("a", NOW).unwrap();
        reader.subscribe("b", NOW).unwrap();
        assert!(drain(&mut reader).is_empty());
        let pushers = [world.pusher(&[("a", "other")]), world.pusher(&[("a", "1"), ("b", "2")])];
        let mut seen = drain(&mut reader);
        pushers.into_iter().for_each(|pusher| drop(pusher.join().unwrap()));
        seen.extend(drain(&mut reader));
        assert_eq!(seen.len(), 3);
        seen.retain(|payload| payload != "other");
        assert_eq!(seen, ["1", "2"]);
    });
}

#[test]
fn a_batch_does_not_run_ahead_into_a_publishers_later_channel() {
    model(2, |world| {
        let mut reader = world.engine.reader();
        reader.subscribe("a", NOW).unwrap();
        reader.subscribe("b", NOW).unwrap();
        world.engine.push("b", "0").unwrap();
        let pusher = world.pusher(&[("a", "1"), ("b", "2")]);
        let mut seen = drain(&mut reader);
        pusher.join().unwrap();
        seen.extend(drain(&mut reader));
        assert_eq!(seen, ["0", "1", "2"]);
    });
}

#[test]
fn a_channel_gets_a_message_before_a_pattern_does() {
    model(2, |world| {
        let mut reader = world.engine.reader();
        reader.subscribe(Topic::pattern("*"), NOW).unwrap();
        // The pattern takes the first seat, and so is rung first.
        world.engine.push("a", "0").unwrap();
        assert_eq!(drain(&mut reader), ["0"]);
        reader.subscribe("a", NOW).unwrap();
        assert!(drain(&mut reader).is_empty());
        let pusher = world.pusher(&[("a", "1")]);
        let mut by_pattern =
            |seen: &mut Vec<bool>| seen.extend(reader.try_recv(10).runs().map(|(origin, _)| origin.pattern.is_some()));
        let mut seen = Vec::new();
        by_pattern(&mut seen);
        pusher.join().unwrap();
        by_pattern(&mut seen);
        assert_eq!(seen, [false, true]);
    });
}

#[test]
fn retirement_against_push() {
    model(3, |world| {
        let zero = world.engine.push("a", "0").unwrap();
        world.let_everything_age();
        let pusher = world.pusher(&[("a", "1")]);
        world.engine.expire();
        let one = pusher.join().unwrap()[0];
        assert_eq!(world.poll(zero), [(one, "1".into())]);
        assert!(world.engine.poll("a", zero - 1, 100).unwrap().gap.is_some());
        assert_eq!(world.engine.stats().channels, 1);
    });
}

#[test]
fn retirement_against_subscribe() {
    model(3, |world| {
        let handle = world.engine.channel("a").unwrap();
        let dropper = spawn(move || drop(handle));
        let mut reader = world.engine.reader();
        reader.subscribe("a", NOW).unwrap();
        dropper.join().unwrap();
        world.engine.push("a", "1").unwrap();
        assert_eq!(drain(&mut reader), ["1"]);
    });
}

#[test]
fn the_last_holder_against_the_last_trim() {
    model(3, |world| {
        let handle = world.engine.channel("a").unwrap();
        handle.push("0").unwrap();
        world.let_everything_age();
        let dropper = spawn(move || drop(handle));
        world.engine.expire();
        dropper.join().unwrap();
        let stats = world.engine.stats();
        assert_eq!((stats.channels, stats.bytes), (0, 0));
    });
}
