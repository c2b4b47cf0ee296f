//! What the engine counts.

use super::pushers::Pushers;
use super::shared::Shared;
use super::sync::{AtomicU64, Relaxed};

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
    pub(crate) pushed: Pushers,
    pub(crate) expired: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) gaps: AtomicU64,
    pub(crate) callback_panics: AtomicU64,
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
