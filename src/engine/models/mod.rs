//! Loom explores the interleavings of the engine's own code, on the timeline that ships.
//!
//! Chunks and segments hold two messages and trees have one member a node, so every rare path is near. The
//! collections from other crates are opaque to loom, and nothing is freed until a run ends; the
//! stress tests under AddressSanitizer cover reclamation.

mod appends;
mod bursts;
mod callbacks;
mod cursors;
mod lives;
mod losses;
mod readers;

use super::channel::Head;
use super::sync::{SeqCst, advance_clock};
use super::*;
use Setting::*;
use loom::thread::{self, JoinHandle};
use std::sync::Mutex;

/// No chunk takes this payload, so it makes its channel heavy.
const LARGE: &str = "a large message";

/// The engine that a model starts with.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Setting {
    /// Channels stay light.
    Light,
    /// Channel "a" is heavy from the start.
    Heavy,
    /// A channel's second message promotes it.
    Promoting,
    /// As `Light`, and the clock stays within one tick.
    Coarse,
    /// As `Light`, and the memory has room for one chunk and no segment.
    Full,
}

struct World {
    engine: Engine,
}

/// An event, without its origin.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Message(Timestamp),
    Gap(Option<u64>),
}

impl World {
    fn new(setting: Setting) -> Self {
        let max_memory = match setting {
            Heavy | Promoting => Config::default().max_memory,
            // Less than one heavy channel's share.
            Light | Coarse => 12 << 10,
            Full => 600,
        };
        let tick = if setting == Coarse { Duration::from_millis(1) } else { Config::default().tick };
        let world =
            Self { engine: Engine::start(Shared::new(Config { max_memory, tick, ..Config::default() })).unwrap() };
        if setting == Heavy {
            world.promote("a");
        }
        world
    }

    fn promote(&self, name: &str) {
        let handle = self.engine.channel(name).unwrap();
        self.engine.shared().promote(handle.channel(), &crossbeam_epoch::pin()).unwrap();
    }

    fn is_heavy(&self, name: &str) -> bool {
        let guard = &crossbeam_epoch::pin();
        self.engine
            .shared()
            .directory
            .get(name.into(), guard)
            .is_some_and(|it| matches!(it.head(guard), Head::Heavy(_)))
    }

    fn push(&self, channel: &str) -> Timestamp {
        self.engine.push(channel, channel).unwrap()
    }

    fn thread<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> JoinHandle<T> {
        let world = Self { engine: self.engine.clone() };
        spawn(move || work(&world))
    }

    /// A thread that pushes to each of `channels` in turn.
    fn pusher(&self, channels: &'static [&'static str]) -> JoinHandle<Vec<Timestamp>> {
        self.thread(move |world| channels.iter().map(|channel| world.push(channel)).collect())
    }

    fn reader(&self, topics: &[Topic<'_>], since: Timestamp) -> Reader {
        let mut reader = self.engine.reader();
        topics.iter().for_each(|&topic| _ = reader.subscribe(topic, since).unwrap());
        reader
    }

    /// The events after `since`, and the next cursor.
    fn poll<'a>(&self, topic: impl Into<Topic<'a>>, since: Timestamp) -> (Vec<Seen>, Timestamp) {
        let polled = self.engine.poll(topic, since, 100).unwrap();
        let gap = polled.gap.map(|gap| Seen::Gap(gap.missed));
        (gap.into_iter().chain(polled.messages().map(|it| Seen::Message(it.timestamp))).collect(), polled.cursor)
    }

    fn let_everything_age(&self) {
        advance_clock(100_000_000_000);
    }

    /// Takes the oldest chunk, as eviction would.
    fn evict_chunk(&self) {
        let shared = self.engine.shared();
        let chunk = shared.light.chunks().next().unwrap();
        shared.pushers.seal(&chunk);
        shared.release_chunk(&chunk, NOW, &shared.counters.evicted, |_| false);
    }

    /// Takes a heavy channel's oldest segment, as eviction would.
    fn evict_segment(&self) {
        let shared = self.engine.shared();
        let (_, heavy) = shared.history.scheduled().next().unwrap();
        let head = heavy.log.head();
        shared.trim(&heavy, &head, &head.end(), &shared.counters.evicted);
    }

    fn run_callback_worker(&self) {
        while self.engine.shared().run_handed_over() {}
    }

    /// With no subscriber left, expiry must bring every count back to nothing.
    fn assert_nothing_remains(&self) {
        self.let_everything_age();
        self.engine.expire();
        let stats = self.engine.stats();
        assert_eq!((stats.channels, stats.bytes, stats.expired + stats.evicted), (0, 0, stats.pushed));
    }
}

impl From<Event<'_>> for Seen {
    fn from(event: Event<'_>) -> Self {
        match event {
            Event::Message(_, message) => Self::Message(message.timestamp),
            Event::Gap(_, gap) => Self::Gap(gap.missed),
        }
    }
}

fn everything() -> Topic<'static> {
    Topic::pattern("*")
}

fn drain(reader: &mut Reader) -> Vec<Seen> {
    reader.try_recv(100).iter().map(Seen::from).collect()
}

fn drain_until(reader: &mut Reader, cursor: Timestamp) -> Vec<Seen> {
    std::iter::from_fn(|| Some(reader.recv_until(cursor, 100)?.iter().map(Seen::from).collect::<Vec<_>>()))
        .flatten()
        .collect()
}

/// The stream of whoever loses none of `pushed`.
fn in_order(pushed: impl IntoIterator<Item = Timestamp>) -> Vec<Seen> {
    let mut pushed = Vec::from_iter(pushed);
    pushed.sort_unstable();
    assert!(pushed.is_sorted_by(|one, next| one < next), "two messages share a timestamp");
    pushed.into_iter().map(Seen::Message).collect()
}

/// One channel's stream has each message once and in order, or a gap just where some are missing.
fn assert_exact(seen: &[Seen], pushed: &[Timestamp]) {
    fn fits(seen: &[Seen], rest: &[Seen]) -> bool {
        match seen {
            [] => rest.is_empty(),
            [Seen::Gap(missed), seen @ ..] => (1..=rest.len())
                .any(|count| missed.is_none_or(|missed| missed == count as u64) && fits(seen, &rest[count..])),
            [message, seen @ ..] => rest.first() == Some(message) && fits(seen, &rest[1..]),
        }
    }
    assert!(fits(seen, &in_order(pushed.iter().copied())), "saw {seen:?} of {pushed:?}");
}

/// A pattern's stream is in order, and a gap comes before it passes a message. The gap may be early.
fn assert_no_silent_loss(seen: &[Seen], pushed: &[Timestamp]) {
    let all = in_order(pushed.iter().copied());
    let (mut rest, mut has_had_gap) = (&all[..], false);
    for event in seen {
        match rest.iter().position(|message| message == event) {
            Some(skipped) if skipped == 0 || has_had_gap => rest = &rest[skipped + 1..],
            _ if matches!(event, Seen::Gap(_)) => has_had_gap = true,
            _ => panic!("saw {seen:?} of {pushed:?}"),
        }
    }
    assert!(rest.is_empty() || has_had_gap, "saw {seen:?} of {pushed:?}");
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Checks `run` in each setting. `LOOM_MAX_PREEMPTIONS` overrides `preemptions`, for a deeper search.
fn model(settings: &[Setting], preemptions: usize, run: fn(&World)) {
    // The epoch collector is global, and must not run one model's destructors inside another.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    for &setting in settings {
        println!("{setting:?}");
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
        builder.max_branches = 20_000;
        builder.check(move || {
            let main = spawn(move || {
                let nothing_is_freed = crossbeam_epoch::pin();
                run(&World::new(setting));
                drop(nothing_is_freed);
                (0..40).for_each(|_| crossbeam_epoch::pin().flush());
            });
            main.join().unwrap();
        });
    }
}
