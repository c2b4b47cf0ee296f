//! What the engine counts.

use super::shared::Shared;
use super::sync::{AtomicU64, Relaxed};

/// An engine's metrics. Each is exact once the engine is quiet; they are not read at one instant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Channels that have history, a handle or a subscriber.
    pub channels: usize,
    /// Pattern subscriptions.
    pub patterns: usize,
    /// Messages in memory.
    pub messages: u64,
    /// Bytes of history, with its channels and index.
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
    /// Channels that were made other than by a push, and channels that have retired.
    pub(crate) made: AtomicU64,
    pub(crate) retired: AtomicU64,
    pub(crate) expired: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) gaps: AtomicU64,
    pub(crate) callback_panics: AtomicU64,
    /// By namespace: channels that have a subscriber. It may be below zero for a moment.
    pub(crate) subscribed: [AtomicU64; 3],
}

impl Shared {
    pub(crate) fn stats(&self) -> Stats {
        let counters = &self.counters;
        let (expired, evicted) = (counters.expired.load(Relaxed), counters.evicted.load(Relaxed));
        let retired = counters.retired.load(Relaxed);
        let pushed = self.pushers.pushed();
        Stats {
            channels: (self.pushers.made() + counters.made.load(Relaxed)).saturating_sub(retired) as usize,
            patterns: self.patterns.len(),
            messages: pushed.saturating_sub(expired + evicted),
            bytes: self.history.bytes() + self.light.bytes(),
            pushed,
            expired,
            evicted,
            gaps: counters.gaps.load(Relaxed),
            callback_panics: counters.callback_panics.load(Relaxed),
        }
    }
}
