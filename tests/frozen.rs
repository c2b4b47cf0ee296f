//! A thread that stops anywhere in the engine stops no other thread's push or poll.
#![allow(unsafe_code)]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use support::*;
use tmq::{Clock, Config, Engine, NOW, OLDEST, Topic};

thread_local! {
    static ALLOCATING: Cell<bool> = const { Cell::new(false) };
    static STOP_AT_THE_CLOCK: Cell<bool> = const { Cell::new(false) };
}

/// The system allocator has locks of its own, which is the promise's stated exception.
struct Marked;

// SAFETY: every call is passed on to the system allocator.
unsafe impl GlobalAlloc for Marked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATING.set(true);
        // SAFETY: the caller's promise.
        let pointer = std::hint::black_box(unsafe { System.alloc(layout) });
        ALLOCATING.set(false);
        pointer
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATING.set(true);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(std::hint::black_box(pointer), layout) };
        std::hint::black_box(());
        ALLOCATING.set(false);
    }
}

#[global_allocator]
static ALLOCATOR: Marked = Marked;

const RUNNING: u8 = 0;
const ASKED: u8 = 1;
const FROZEN: u8 = 2;
const THAWING: u8 = 3;
static VICTIM: AtomicU8 = AtomicU8::new(RUNNING);

extern "C" fn freeze(_: libc::c_int) {
    if !ALLOCATING.get() {
        VICTIM.store(FROZEN, SeqCst);
        while VICTIM.load(SeqCst) == FROZEN {
            thread::yield_now();
        }
    }
    VICTIM.store(RUNNING, SeqCst);
}

fn wait_while(state: u8) -> u8 {
    while VICTIM.load(SeqCst) == state {
        thread::yield_now();
    }
    VICTIM.load(SeqCst)
}

#[test]
fn a_thread_frozen_at_random_instructions_stops_nobody() {
    // Two heavy channels, and then so many that they are light.
    [1, 400].into_iter().for_each(freeze_at_random);
}

fn freeze_at_random(spread: u64) {
    let name = move |family: usize, n: u64| format!("{}{}", ["a", "b"][family % 2], n % spread);
    let len = if spread == 1 { 300 } else { 100 };
    // SAFETY: the handler touches only atomics and a thread-local that needs no set-up.
    unsafe { libc::signal(libc::SIGUSR1, freeze as extern "C" fn(libc::c_int) as libc::sighandler_t) };
    let engine = engine_with_memory(256 << 10);
    let mut reader = engine.reader();
    (0..spread).for_each(|n| _ = reader.subscribe(&name(0, n), NOW).unwrap());
    reader.subscribe(Topic::pattern("b*"), NOW).unwrap();
    let _callback = engine.subscribe("a0", NOW, |_| ()).unwrap();
    let (stop, started) = (Arc::new(AtomicBool::new(false)), Arc::new(Barrier::new(2)));
    let victim = thread::spawn({
        let (engine, stop, started) = (engine.clone(), stop.clone(), started.clone());
        move || {
            for n in (0u64..).take_while(|_| !stop.load(SeqCst)) {
                (0..8).for_each(|k| _ = engine.push(&name(k, n * 8 + k as u64 / 2), numbered(1, n, len)).unwrap());
                engine.push(&n.to_string(), "a new channel").unwrap();
                drop(engine.poll("a0", OLDEST, 10).unwrap());
                drop(
                    engine.subscribe(if n % 2 == 0 { "a0".into() } else { Topic::pattern("*") }, NOW, |_| ()).unwrap(),
                );
                drop(engine.wait("b0", NOW, 1, |_| ()).unwrap());
                if n == 0 {
                    started.wait();
                }
            }
        }
    });
    started.wait();
    let (mut freezes, mut sent, mut seen) = (0, 0, Sequences::default());
    while freezes < 1500 {
        thread::sleep(std::time::Duration::from_micros(20));
        VICTIM.store(ASKED, SeqCst);
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(victim.as_pthread_t(), libc::SIGUSR1) };
        if wait_while(ASKED) != FROZEN {
            continue;
        }
        drain(&mut reader);
        // Enough to fill segments, and to evict.
        for family in 0..100 {
            let name = &name(family, sent / 2);
            let cursor = if family % 4 < 2 { engine.now(name).unwrap() } else { engine.cursor() };
            engine.push(name, numbered(0, sent, len)).unwrap();
            engine.push(&format!("new {sent}"), "").unwrap();
            sent += 1;
            assert_eq!(engine.poll(name, cursor, 10).unwrap().len(), 1);
            reader.try_recv(10).iter().for_each(|event| seen.see_event(event));
            assert_eq!(seen.total, sent);
        }
        VICTIM.store(THAWING, SeqCst);
        wait_while(THAWING);
        freezes += 1;
    }
    stop.store(true, SeqCst);
    victim.join().unwrap();
    assert!(engine.stats().evicted > 0 && engine.stats().bytes <= 256 << 10);
}

/// Holds one pusher between reading the time and appending.
struct Trap {
    clock: Arc<ManualClock>,
    barrier: Barrier,
}

impl Clock for Trap {
    fn now(&self) -> u64 {
        let now = self.clock.now();
        if STOP_AT_THE_CLOCK.replace(false) {
            self.barrier.wait();
            self.barrier.wait();
        }
        now
    }
}

#[test]
fn a_pusher_frozen_with_an_old_time_does_not_land_behind_a_cursor() {
    let trap = Arc::new(Trap { clock: ManualClock::new(), barrier: Barrier::new(2) });
    let engine = Engine::new(Config { clock: Some(trap.clone()), ..Config::default() }).unwrap();
    engine.push("a", "before").unwrap();
    let cursor = thread::scope(|scope| {
        scope.spawn(|| {
            STOP_AT_THE_CLOCK.set(true);
            engine.push("a", "slow").unwrap()
        });
        trap.barrier.wait();
        trap.clock.advance(SECOND);
        let cursor = engine.now("a").unwrap();
        trap.barrier.wait();
        cursor
    });
    assert_eq!(texts(&engine.poll("a", cursor, 10).unwrap()), ["slow"]);
}
