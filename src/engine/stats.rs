//! What the engine counts.

use super::shared::Shared;
use super::sync::{AtomicU64, MODEL_CHECKING, Relaxed, SeqCst, per_thread};
use crossbeam_utils::CachePadded;
use std::cell::Cell;

/// An engine's figures. Each is exact once the engine is quiet; they are not read at one instant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Channels that have history, a handle or a subscriber.
    pub channels: usize,
    /// Pattern subscriptions.
    pub patterns: usize,
    /// Messages in memory.
    pub messages: u64,
    /// Bytes that count against `max_memory`.
    pub bytes: usize,
    /// Messages pushed since the start.
    pub pushed: u64,
    /// Messages freed for their age.
    pub expired: u64,
    /// Messages freed to stay within `max_memory`.
    pub evicted: u64,
    /// Gap notices given.
    pub gaps: u64,
    /// Callbacks that panicked.
    pub callback_panics: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) pushed: Pushed,
    pub(crate) expired: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) gaps: AtomicU64,
    pub(crate) callback_panics: AtomicU64,
}

const STRIPES: usize = if MODEL_CHECKING { 1 } else { 16 };

/// Counts pushes, without threads sharing a cache line.
#[derive(Default)]
pub(crate) struct Pushed {
    stripes: [CachePadded<std::sync::atomic::AtomicU64>; STRIPES],
    /// The number of the only thread that has pushed, 0 if none has, or `SEVERAL`.
    pusher: std::sync::atomic::AtomicUsize,
}

const SEVERAL: usize = usize::MAX;

per_thread! {
    static THREAD_NUMBER: Cell<usize> = Cell::new(0);
}

impl Pushed {
    /// Call it before appending. Returns this thread's counter.
    #[inline]
    pub(crate) fn enter(&self) -> &std::sync::atomic::AtomicU64 {
        let (thread, pusher) = (THREAD_NUMBER.with(Cell::get), self.pusher.load(SeqCst));
        let is_known = thread != 0 && (pusher == thread || pusher == SEVERAL);
        &self.stripes[if is_known { thread } else { self.add_pusher() } % STRIPES]
    }

    #[cold]
    fn add_pusher(&self) -> usize {
        static THREADS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
        let thread = THREAD_NUMBER.with(|number| {
            number.update(|number| if number == 0 { THREADS.fetch_add(1, Relaxed) } else { number });
            number.get()
        });
        if self.pusher.compare_exchange(0, thread, SeqCst, SeqCst).is_err() {
            self.pusher.store(SEVERAL, SeqCst);
        }
        thread
    }

    pub(crate) fn by_several_threads(&self) -> bool {
        self.pusher.load(SeqCst) == SEVERAL
    }

    fn sum(&self) -> u64 {
        self.stripes.iter().map(|stripe| stripe.load(Relaxed)).sum()
    }
}

impl Shared {
    pub(crate) fn stats(&self) -> Stats {
        self.directory.remove_retired();
        let counters = &self.counters;
        let (expired, evicted) = (counters.expired.load(Relaxed), counters.evicted.load(Relaxed));
        let pushed = counters.pushed.sum();
        Stats {
            channels: self.directory.len(),
            patterns: self.patterns.len(),
            messages: pushed.saturating_sub(expired + evicted),
            bytes: self.history.bytes(),
            pushed,
            expired,
            evicted,
            gaps: counters.gaps.load(Relaxed),
            callback_panics: counters.callback_panics.load(Relaxed),
        }
    }
}
