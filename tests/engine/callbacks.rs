use crate::support::*;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;
use tmq::{Engine, NOW, OLDEST, Subscription, Topic};

type Seen = Arc<Mutex<Vec<String>>>;
type Slot = Arc<Mutex<Option<Subscription>>>;

fn record<'a>(engine: &Engine, topic: impl Into<Topic<'a>>, since: u64) -> (Seen, Subscription) {
    let seen = Seen::default();
    let sink = seen.clone();
    (seen, engine.subscribe(topic, since, move |event| sink.lock().unwrap().push(describe(event))).unwrap())
}

fn topics() -> [Topic<'static>; 2] {
    ["a".into(), Topic::pattern("a*")]
}

#[test]
fn replay_is_done_by_subscribe_and_a_batch_by_its_push() {
    for topic in topics() {
        let engine = engine();
        let many: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
        engine.push_batch("a", &many[..5000]).unwrap();
        let (seen, subscription) = record(&engine, topic, OLDEST);
        assert_eq!(*seen.lock().unwrap(), many[..5000]);
        engine.push_batch("a", &many[5000..]).unwrap();
        drop(subscription);
        engine.push("a", "too late").unwrap();
        assert_eq!(*seen.lock().unwrap(), many);
        assert_eq!(Arc::strong_count(&seen), 1);
    }
}

#[test]
fn a_gap_comes_first() {
    for topic in topics() {
        let engine = engine();
        engine.push("a", "1").unwrap();
        assert_eq!(*record(&engine, topic, 1).0.lock().unwrap(), ["gap ?", "1"]);
    }
}

#[test]
fn pushes_from_a_callback_keep_one_order_for_everyone() {
    let engine = engine();
    let inner = engine.clone();
    let (before, _before) = record(&engine, "a", NOW);
    let echo = move |event: tmq::Event<'_>| {
        if describe(event) == "ping" {
            inner.push("a", "pong").unwrap();
        }
    };
    let _echo = engine.subscribe("a", NOW, echo).unwrap();
    let (after, _after) = record(&engine, "a", NOW);
    engine.push("a", "ping").unwrap();
    assert_eq!(*before.lock().unwrap(), ["ping", "pong"]);
    assert_eq!(*after.lock().unwrap(), ["ping", "pong"]);
}

#[test]
fn one_push_does_a_bounded_share_of_an_endless_echo() {
    for topic in topics() {
        let engine = engine();
        let (inner, pusher) = (engine.clone(), thread::current().id());
        let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
        let tally = counts.clone();
        let echo = move |_: tmq::Event<'_>| {
            tally[usize::from(thread::current().id() == pusher)].fetch_add(1, SeqCst);
            inner.push("a", "again").unwrap();
        };
        let _echo = engine.subscribe(topic, NOW, echo).unwrap();
        engine.push("a", "first").unwrap();
        assert_eq!(counts[1].load(SeqCst), 257);
        eventually("the callback worker goes on", || counts[0].load(SeqCst) > 10_000);
    }
}

#[test]
fn a_long_chain_of_callbacks_does_not_overflow_the_stack() {
    let engine = engine();
    let link = |n: usize| {
        let inner = engine.clone();
        engine.subscribe(&n.to_string(), NOW, move |_| _ = inner.push(&(n + 1).to_string(), "x").unwrap()).unwrap()
    };
    let _chain: Vec<_> = (0..20_000).map(link).collect();
    let (seen, _end) = record(&engine, "20000", NOW);
    engine.push("0", "x").unwrap();
    eventually("the end is reached", || seen.lock().unwrap().len() == 1);
}

#[test]
fn a_callback_may_end_its_own_subscription_and_start_another() {
    for topic in topics() {
        let engine = engine();
        let (slot, seen) = (Slot::default(), Seen::default());
        let (inner, own, sink) = (engine.clone(), slot.clone(), seen.clone());
        let replace = move |event: tmq::Event<'_>| {
            sink.lock().unwrap().push(describe(event));
            let (replayed, successor) = record(&inner, "a", OLDEST);
            sink.lock().unwrap().append(&mut replayed.lock().unwrap());
            *own.lock().unwrap() = Some(successor);
        };
        *slot.lock().unwrap() = Some(engine.subscribe(topic, NOW, replace).unwrap());
        engine.push_batch("a", &["1", "2"]).unwrap();
        assert_eq!(*seen.lock().unwrap(), ["1", "1", "2"]);
        assert_eq!(Arc::strong_count(&seen), 1);
    }
}

#[test]
fn a_blocked_callback_holds_up_only_its_pusher_and_its_unsubscribe() {
    let engine = engine();
    let (entered, release, running) =
        (Arc::new(Barrier::new(2)), Arc::new(Barrier::new(2)), Arc::new(AtomicBool::new(false)));
    let inside = (entered.clone(), release.clone(), running.clone());
    let block = move |event: tmq::Event<'_>| {
        if describe(event) != "1" {
            return;
        }
        assert!(!inside.2.swap(true, SeqCst));
        inside.0.wait();
        inside.1.wait();
        thread::sleep(Duration::from_millis(50));
        inside.2.store(false, SeqCst);
    };
    let blocked = engine.subscribe("a", NOW, block).unwrap();
    let (seen, _other) = record(&engine, "a", NOW);
    thread::scope(|scope| {
        scope.spawn(|| engine.push("a", "1").unwrap());
        entered.wait();
        engine.push("a", "2").unwrap();
        assert_eq!(*seen.lock().unwrap(), ["1", "2"]);
        let ending = scope.spawn(|| {
            drop(blocked);
            assert!(!running.load(SeqCst) && Arc::strong_count(&running) == 1);
        });
        thread::sleep(Duration::from_millis(50));
        assert!(!ending.is_finished());
        release.wait();
    });
}

#[test]
fn two_callbacks_may_unsubscribe_each_other() {
    let engine = engine();
    let both_inside = Arc::new(Barrier::new(2));
    let slots = [Slot::default(), Slot::default()];
    for (index, channel) in ["a", "b"].into_iter().enumerate() {
        let (both_inside, other) = (both_inside.clone(), slots[1 - index].clone());
        let end_other = move |_: tmq::Event<'_>| {
            both_inside.wait();
            drop(other.lock().unwrap().take());
        };
        *slots[index].lock().unwrap() = Some(engine.subscribe(channel, NOW, end_other).unwrap());
    }
    thread::scope(|scope| {
        scope.spawn(|| engine.push("a", "").unwrap());
        scope.spawn(|| engine.push("b", "").unwrap());
    });
    assert_eq!(Arc::strong_count(&both_inside), 1);
}

#[test]
fn a_panic_stays_inside_its_callback() {
    let engine = engine();
    let _panicking = engine.subscribe("a", NOW, |_| std::panic::resume_unwind(Box::new(()))).unwrap();
    let (seen, _other) = record(&engine, "a", NOW);
    engine.push_batch("a", &["1", "2"]).unwrap();
    assert_eq!((seen.lock().unwrap().len(), engine.stats().callback_panics), (2, 2));
}

#[test]
fn a_hundred_thousand_subscribers_each_get_a_message() {
    let engine = engine();
    let count = Arc::new(AtomicUsize::new(0));
    let subscribe = |_| {
        let count = count.clone();
        engine.subscribe("a", NOW, move |_| _ = count.fetch_add(1, SeqCst)).unwrap()
    };
    let subscriptions: Vec<_> = (0..100_000).map(subscribe).collect();
    engine.push("a", "").unwrap();
    drop(subscriptions);
    assert_eq!((count.load(SeqCst), Arc::strong_count(&count), engine.subscribers("a")), (100_000, 1, 0));
}

#[test]
fn a_slow_callback_with_a_backlog_holds_another_up_for_one_call() {
    for slow_topic in ["slow".into(), Topic::pattern("slow*")] {
        let (engine, slow_calls, fast_calls) =
            (engine(), Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(Vec::new())));
        let is_worker = || thread::current().name() == Some("tmq-callbacks");
        // Each pushes a backlog from inside its first call, which is more than that push will deliver.
        let (inner, calls) = (engine.clone(), slow_calls.clone());
        let slow = move |event: tmq::Event<'_>| match describe(event).as_str() {
            "first" => _ = inner.push_batch("slow", &["backlog"; 2000]).unwrap(),
            _ if is_worker() => _ = (thread::sleep(Duration::from_millis(10)), calls.fetch_add(1, SeqCst)),
            _ => {}
        };
        let (inner, calls, sink) = (engine.clone(), slow_calls.clone(), fast_calls.clone());
        let fast = move |event: tmq::Event<'_>| match describe(event).as_str() {
            "first" => _ = inner.push_batch("fast", &["backlog"; 260]).unwrap(),
            _ => sink.lock().unwrap().push((is_worker(), calls.load(SeqCst))),
        };
        let _subscriptions =
            [engine.subscribe(slow_topic, NOW, slow).unwrap(), engine.subscribe("fast", NOW, fast).unwrap()];
        engine.push("slow", "first").unwrap();
        eventually("the callback worker is busy", || slow_calls.load(SeqCst) > 0);
        engine.push("fast", "first").unwrap();
        let handed_over = slow_calls.load(SeqCst);
        eventually("the fast one has all", || fast_calls.lock().unwrap().len() == 260);
        let (_, waited) = *fast_calls.lock().unwrap().iter().find(|call| call.0).unwrap();
        assert!(waited <= handed_over + 1, "{waited} slow calls, from {handed_over}");
    }
}
