//! Slows publishers when an event loop cannot keep up with them.
//!
//! The loops count the bytes that they publish. Each also reports how much of that total it has
//! offered to all of its sockets. While the slowest loop is more than a window behind, every loop
//! stops reading from its busy publishers. A socket that refuses bytes has been offered them, so a
//! slow subscriber slows nobody.

use super::shared::Door;
use crate::Name;
use crossbeam_utils::CachePadded;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// What publishing costs, in bytes: the frames that the loops make, or what the history has `stored` if that is
/// more. A loop is then never as far behind as eviction would need it to be.
#[inline]
pub(super) fn cost(channel: Name<'_>, payloads: &[&[u8]], stored: usize) -> usize {
    const PER_MESSAGE: usize = 64;
    payloads.iter().map(|payload| payload.len() + channel.bytes.len() + PER_MESSAGE).sum::<usize>().max(stored)
}

pub(super) struct Pressure {
    pub(super) window: u64,
    loops: Vec<CachePadded<Gauge>>,
}

struct Gauge {
    door: Arc<Door>,
    published: AtomicU64,
    offered: AtomicU64,
    /// It has been asked to report. A loop with nothing to deliver would otherwise sleep on.
    asked: AtomicBool,
    /// It has paused publishers, and wants to hear of any progress.
    waiting: AtomicBool,
}

impl Pressure {
    pub(super) fn new(window: usize, doors: &[Arc<Door>]) -> Self {
        let gauge = |door: &Arc<Door>| Gauge {
            door: Arc::clone(door),
            published: 0.into(),
            offered: 0.into(),
            asked: false.into(),
            waiting: false.into(),
        };
        Self { window: window as u64, loops: doors.iter().map(|door| gauge(door).into()).collect() }
    }

    pub(super) fn add_published(&self, index: usize, bytes: usize) {
        self.loops[index].published.fetch_add(bytes as u64, SeqCst);
    }

    pub(super) fn published(&self) -> u64 {
        self.loops.iter().map(|gauge| gauge.published.load(SeqCst)).sum()
    }

    /// Loop `index` has offered everything up to `total`, an earlier result of [`Self::published`].
    pub(super) fn report(&self, index: usize, total: u64) {
        let own = &self.loops[index];
        if own.offered.load(SeqCst) == total && !own.asked.load(SeqCst) {
            return;
        }
        own.offered.store(total, SeqCst);
        // If that is not enough, those who wait are woken below and ask again.
        own.asked.store(false, SeqCst);
        for (other, gauge) in self.loops.iter().enumerate() {
            if gauge.waiting.load(SeqCst) && gauge.waiting.swap(false, SeqCst) && other != index {
                gauge.door.knock();
            }
        }
    }

    pub(super) fn is_asked(&self, index: usize) -> bool {
        self.loops[index].asked.load(SeqCst)
    }

    /// Whether loop `index` must pause its publishers. If so, it is woken when that may have changed.
    pub(super) fn is_congested(&self, index: usize) -> bool {
        if self.backlog(index) <= self.window {
            return false;
        }
        self.loops[index].waiting.store(true, SeqCst);
        self.backlog(index) > self.window
    }

    /// The same for a publisher that is no loop, and is not woken.
    pub(super) fn is_behind(&self) -> bool {
        self.backlog(usize::MAX) > self.window
    }

    fn backlog(&self, index: usize) -> u64 {
        let total = self.published();
        let behind = |(other, gauge): (usize, &CachePadded<Gauge>)| {
            let behind = total.saturating_sub(gauge.offered.load(SeqCst));
            if behind > self.window / 2 && other != index && !gauge.asked.swap(true, SeqCst) {
                gauge.door.knock();
            }
            behind
        };
        self.loops.iter().enumerate().map(behind).max().unwrap_or_default()
    }
}
