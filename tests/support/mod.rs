//! Helpers that several test programs share.
#![allow(dead_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use tmq::{Clock, Config, Engine, Event, Polled, Reader};

pub const SECOND: u64 = 1_000_000_000;
/// How long a test waits for what must happen. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct ManualClock(AtomicU64);

impl ManualClock {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(1_700_000_000 * SECOND)))
    }

    pub fn advance(&self, nanos: u64) {
        self.0.fetch_add(nanos, SeqCst);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

pub fn engine() -> Engine {
    Engine::new(Config::default()).unwrap()
}

pub fn engine_with_memory(max_memory: usize) -> Engine {
    Engine::new(Config { max_memory, ..Config::default() }).unwrap()
}

pub fn engine_with_clock(config: Config) -> (Engine, Arc<ManualClock>) {
    let clock = ManualClock::new();
    (Engine::new(Config { clock: Some(clock.clone()), ..config }).unwrap(), clock)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Repeats `background` on another thread until `foreground` returns or panics.
pub fn beside<T>(mut background: impl FnMut() + Send, foreground: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                background();
            }
        });
        let _stop = SetOnDrop(&is_over);
        foreground()
    })
}

/// Sets a flag also when a test panics, so that threads which wait for the flag end.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: impl AsRef<str>) {
    let (text, part) = (text.as_ref(), part.as_ref());
    assert!(text.contains(part), "{part:?} is not in: {text:.4000}");
}

#[track_caller]
pub fn assert_lacks(text: impl AsRef<str>, part: impl AsRef<str>) {
    let (text, part) = (text.as_ref(), part.as_ref());
    assert!(!text.contains(part), "{part:?} is in: {text:.4000}");
}

#[track_caller]
pub fn assert_starts_with(text: impl AsRef<str>, start: impl AsRef<str>) {
    let (text, start) = (text.as_ref(), start.as_ref());
    assert!(text.starts_with(start), "{start:?} does not start: {text:.4000}");
}

#[track_caller]
pub fn assert_ends_with(text: impl AsRef<str>, end: impl AsRef<str>) {
    let (text, end) = (text.as_ref(), end.as_ref());
    assert!(text.ends_with(end), "\"{end:.200}\" does not end these {} bytes: {text:.4000}", text.len());
}

#[track_caller]
pub fn assert_less<T: PartialOrd + std::fmt::Debug>(less: T, more: T) {
    assert!(less < more, "{less:?} is not less than {more:?}");
}

/// `assert_eq!` for payloads that are too long to print. It shows where they begin to differ.
#[track_caller]
pub fn assert_same_bytes(got: impl AsRef<[u8]>, expected: impl AsRef<[u8]>) {
    let (got, expected) = (got.as_ref(), expected.as_ref());
    if got != expected {
        let at = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let [ours, theirs] = [got, expected].map(|bytes| bytes[at..bytes.len().min(at + 60)].escape_ascii());
        panic!("{} bytes, not {}; from byte {at} \"{ours}\", not \"{theirs}\"", got.len(), expected.len());
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn texts(polled: &Polled) -> Vec<String> {
    polled.messages().map(|message| text(message.data)).collect()
}

/// A message's payload, or `gap N`, or `gap ?`.
pub fn describe(event: Event<'_>) -> String {
    match event {
        Event::Message(_, message) => text(message.data),
        Event::Gap(_, gap) => gap.missed.map_or("gap ?".into(), |missed| format!("gap {missed}")),
    }
}

pub fn drain(reader: &mut Reader) -> Vec<String> {
    let mut seen = Vec::new();
    loop {
        let batch = reader.try_recv(1000);
        if batch.is_empty() {
            return seen;
        }
        seen.extend(batch.iter().map(describe));
    }
}

/// A payload of at least 16 bytes, all of which follow from the publisher and its sequence number.
pub fn numbered(publisher: usize, sequence: u64, len: usize) -> Vec<u8> {
    let mut payload = [(publisher as u64).to_le_bytes(), sequence.to_le_bytes()].concat();
    payload.resize(len.max(16), filler(publisher, sequence, len.max(16)));
    payload
}

fn filler(publisher: usize, sequence: u64, len: usize) -> u8 {
    (publisher as u64 * 31 + sequence * 7 + len as u64) as u8
}

/// The publisher and sequence number of an intact [`numbered`] payload.
#[track_caller]
pub fn checked(payload: &[u8]) -> (usize, u64) {
    let word = |at: usize| u64::from_le_bytes(payload[at..at + 8].try_into().unwrap());
    let (publisher, sequence) = (word(0) as usize, word(8));
    let filler = filler(publisher, sequence, payload.len());
    assert!(payload[16..].iter().all(|&byte| byte == filler), "corrupt payload");
    (publisher, sequence)
}

/// Checks that each publisher's messages arrive once and in order.
#[derive(Default)]
pub struct Sequences {
    next: Vec<u64>,
    pub total: u64,
}

impl Sequences {
    #[track_caller]
    pub fn see(&mut self, payload: &[u8]) {
        let (publisher, sequence) = checked(payload);
        self.next.resize(self.next.len().max(publisher + 1), 0);
        assert_eq!(sequence, self.next[publisher], "publisher {publisher}");
        self.next[publisher] += 1;
        self.total += 1;
    }

    /// The count of the one that it has had least from, among the first `publishers`.
    pub fn fewest(&self, publishers: usize) -> u64 {
        (0..publishers).map(|publisher| self.next.get(publisher).copied().unwrap_or(0)).min().unwrap_or(0)
    }

    #[track_caller]
    pub fn see_event(&mut self, event: Event<'_>) {
        match event {
            Event::Message(_, message) => self.see(message.data),
            Event::Gap(..) => panic!("{event:?}"),
        }
    }
}
