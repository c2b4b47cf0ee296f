//! What the engine really allocates, counted by the allocator: its bounds, and that it leaks nothing.
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Duration;
use support::*;
use tmq::{Config, Engine, NOW, OLDEST, Topic};

struct Counting;

static LIVE: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

/// With glibc's header and rounding.
fn cost(layout: Layout) -> isize {
    (layout.size() + 8).next_multiple_of(16) as isize
}

// SAFETY: every call is passed on to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(cost(layout), Relaxed) + cost(layout), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(cost(layout), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn live() -> isize {
    (0..200).for_each(|_| crossbeam_epoch::pin().flush());
    LIVE.load(Relaxed)
}

/// Runs `test` alone, and gives it the bytes in use at its start.
fn measured(test: impl FnOnce(isize)) {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock();
    let before = live();
    PEAK.store(before, Relaxed);
    test(before);
}

#[test]
fn a_million_channels_with_a_small_message_fit_by_default_and_cost_little_to_follow() {
    const COUNT: isize = 1_000_000;
    measured(|before| {
        let (engine, name) = (engine(), |n| format!("channel.{n:06}"));
        (0..COUNT).for_each(|n| _ = engine.push(&name(n), [0; 64]).unwrap());
        let (each, stats) = ((live() - before) / COUNT, engine.stats());
        let counted = stats.bytes as isize / COUNT;
        assert!(each <= 250 && each.abs_diff(counted) < 25, "{each} bytes, counted as {counted}");
        assert_eq!((stats.channels as isize, stats.evicted), (COUNT, 0));
        let mut readers = [engine.reader(), engine.reader()];
        for reader in &mut readers {
            let before = live();
            // Just past a power of two, where the reader's table has the most room to spare.
            (0..132_000).for_each(|n| _ = reader.subscribe(&name(n), NOW).unwrap());
            assert!((live() - before) / 132_000 <= 150, "{} bytes a subscription", (live() - before) / 132_000);
        }
    });
}

#[test]
fn floods_level_off_at_the_limit() {
    const LIMIT: isize = 64 << 20;
    for (channels, len, pushes) in [
        (1, 5, 10_000_000),
        (1000, 64, 3_000_000),
        (100_000, 64, 3_000_000),
        (usize::MAX, 5, 2_000_000),
        (10, 300_000, 1000),
    ] {
        measured(|before| {
            let (engine, payload) = (engine_with_memory(LIMIT as usize), vec![0; len]);
            engine.push_batch("quiet", &[""; 10]).unwrap();
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        (0..pushes / 2).for_each(|n| _ = engine.push(&(n % channels).to_le_bytes(), &payload).unwrap())
                    });
                }
            });
            let peak = PEAK.load(Relaxed) - before;
            assert!((LIMIT * 8 / 10..LIMIT * 5 / 4).contains(&peak), "{peak} bytes for {channels} channels");
            assert!(engine.poll("quiet", OLDEST, 100).unwrap().len() == 10);
        });
    }
}

#[test]
fn paused_readers_share_the_stored_bytes() {
    measured(|_| {
        let engine = engine();
        let mut readers: Vec<_> = (0..2000).map(|_| engine.reader()).collect();
        readers.iter_mut().for_each(|reader| _ = reader.subscribe("a", NOW).unwrap());
        let before = live();
        (0..100).for_each(|n| _ = engine.push("a", numbered(0, n, 5000)).unwrap());
        assert!(live() - before < 700_000);
        for reader in &mut readers {
            let mut seen = Sequences::default();
            reader.try_recv(1000).iter().for_each(|event| seen.see_event(event));
            assert_eq!(seen.total, 100);
        }
    });
}

#[test]
fn names_that_are_touched_once_leave_nothing_behind() {
    measured(|before| {
        let (engine, clock) = engine_with_clock(Config::default());
        for round in 0..10 {
            for n in 0..100_000 {
                let name = format!("{round}.{n}");
                match n % 5 {
                    0 => _ = engine.push(&name, "x").unwrap(),
                    1 => _ = engine.poll(&name, OLDEST, 1).unwrap(),
                    2 => _ = engine.now(&name).unwrap(),
                    3 => _ = engine.subscribe(&name, NOW, |_| ()).unwrap(),
                    _ => _ = engine.reader().subscribe(&name, NOW).unwrap(),
                }
            }
            clock.advance(61 * SECOND);
            engine.expire();
            eventually("memory is back", || engine.stats().channels == 0 && live() - before < 3 << 20);
        }
    });
}

#[test]
fn churn_on_a_quiet_channel_does_not_pile_up() {
    measured(|before| {
        let engine = engine();
        let (_held, mut reader) = (engine.channel("a").unwrap(), engine.reader());
        for _ in 0..100_000 {
            drop(engine.wait("a", NOW, 1, |_| ()).unwrap());
            drop(engine.subscribe("a", NOW, |_| ()).unwrap());
            for topic in ["a".into(), Topic::pattern("*")] {
                let token = reader.subscribe(topic, NOW).unwrap();
                reader.unsubscribe(token);
            }
        }
        assert!(live() - before < 200_000, "{} bytes", live() - before);
    });
}

#[test]
fn a_busy_engine_gives_everything_back() {
    let work = |engine: &Engine, seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut reader, mut subscriptions) = (engine.reader(), Vec::new());
        for n in 0..30_000 {
            let name = random.u8(..40).to_string();
            let topic = if random.bool() { Topic::from(&name) } else { Topic::pattern("1*") };
            match random.u8(..16) {
                0 => subscriptions.push(engine.subscribe(topic, NOW, |_| ()).unwrap()),
                1 => subscriptions.push(engine.wait(&name, NOW, 10, |_| ()).unwrap()),
                2 => subscriptions.truncate(subscriptions.len() / 2),
                3 => _ = reader.subscribe(topic, OLDEST).unwrap(),
                4 => _ = reader.find(topic).map(|token| reader.unsubscribe(token)),
                5 => _ = reader.try_recv(100),
                6 => _ = engine.poll(&name, OLDEST, 100).unwrap(),
                _ => _ = engine.push(&name, numbered(0, n, random.usize(..2000))).unwrap(),
            }
        }
    };
    let run = move || {
        let engine =
            Engine::new(Config { max_memory: 256 << 10, max_age: Duration::ZERO, ..Config::default() }).unwrap();
        let spawn = |seed| {
            let engine = engine.clone();
            std::thread::spawn(move || work(&engine, seed))
        };
        (0..4).map(spawn).collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
    };
    measured(|before| {
        std::thread::spawn(run).join().unwrap();
        // Any one kind of object that leaked would come to far more than the test harness's own noise.
        eventually("everything is freed", || live() - before < 20_000);
    });
}

#[test]
fn what_patterns_keep_for_each_channel_counts_against_the_limit() {
    measured(|before| {
        let engine = engine_with_memory(16 << 20);
        let mut reader = engine.reader();
        (1..=50).for_each(|n| _ = reader.subscribe(Topic::pattern(&"*".repeat(n)), NOW).unwrap());
        for n in 0..15_000 {
            engine.push(&n.to_string(), "x").unwrap();
            assert_eq!(drain(&mut reader).len(), 50);
        }
        assert!(live() - before < 22 << 20, "{} bytes", live() - before);
    });
}

#[test]
fn an_idle_engine_gives_its_memory_back_to_the_system() {
    let resident = || {
        let pages: usize =
            std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        pages * 4096
    };
    for channels in [1, usize::MAX] {
        measured(|_| {
            let (engine, clock) = engine_with_clock(Config { max_age: Duration::from_secs(1), ..Config::default() });
            (0..900_000).for_each(|n| _ = engine.push(&(n % channels).to_le_bytes(), [0; 150]).unwrap());
            let (full, counted) = (resident(), engine.stats().bytes);
            clock.advance(2 * SECOND);
            eventually("most is back", || resident() + counted * 3 / 4 < full);
        });
    }
}
