//! Tells when publishers must be slowed.
//!
//! Publishers add their bytes to a total, and each event loop reports how much of that total it has dealt with.
//! The server is congested while the slowest loop is more than a window behind. There are two such gauges:
//!
//! - All bytes, until each loop has *read* them. History must not evict what a loop has yet to read.
//! - The bytes that have receivers, until each loop has *offered* them to its sockets. A socket that refuses
//!   bytes has been offered them, so a slow subscriber slows nobody.

use crate::{Push, Receipt};
use crossbeam_utils::CachePadded;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::Waker;

/// What some publishes ask of the server, in bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Load {
    /// Of their frames, or what they take in history if that is more.
    pub(crate) bytes: usize,
    /// Those of them that have receivers.
    heard: usize,
    /// The same, once for each receiver.
    pub(crate) deliveries: usize,
}

impl Load {
    /// For publishes whose receivers are not known yet.
    pub(super) fn add_unheard(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// `pushed` is the receipt, and what the messages take in history.
    #[inline]
    pub(super) fn add(&mut self, push: &Push<'_, &[u8]>, pushed: (Receipt, usize)) {
        const PER_MESSAGE: usize = 64;
        let frames = push.payloads.iter().map(|payload| payload.len() + push.channel.bytes.len() + PER_MESSAGE);
        let (bytes, receivers) = (frames.sum::<usize>().max(pushed.1), pushed.0.receivers);
        self.bytes += bytes;
        self.heard += if receivers > 0 { bytes } else { 0 };
        self.deliveries = self.deliveries.saturating_add(bytes.saturating_mul(receivers));
    }
}

/// Whom the server cannot keep up with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Congestion {
    None,
    /// Those whose messages have receivers here.
    Deliveries,
    /// All publishers.
    Publishes,
}

pub(crate) struct Pressure {
    pub(crate) window: usize,
    pub(crate) read: Gauge,
    pub(crate) offered: Gauge,
    is_backplane_full: AtomicBool,
}

impl Pressure {
    pub(crate) fn new(window: usize, loops: &[Waker]) -> Self {
        Self {
            window,
            read: Gauge::new(window, loops),
            offered: Gauge::new(window, loops),
            is_backplane_full: false.into(),
        }
    }

    pub(super) fn add(&self, event_loop: usize, load: Load) {
        self.read.add(event_loop, load.bytes);
        self.offered.add(event_loop, load.heard);
    }

    /// Unless there is none, the loop is woken when that may have changed.
    pub(crate) fn congestion(&self, event_loop: usize) -> Congestion {
        if self.is_backplane_full.load(SeqCst) || self.read.is_congested(event_loop) {
            Congestion::Publishes
        } else if self.offered.is_congested(event_loop) {
            Congestion::Deliveries
        } else {
            Congestion::None
        }
    }

    pub(super) fn set_backplane_full(&self, is_full: bool) {
        if self.is_backplane_full.swap(is_full, SeqCst) && !is_full {
            self.wake_loops();
        }
    }

    pub(super) fn wake_loops(&self) {
        self.read.loops.iter().for_each(|own| own.waker.wake_by_ref());
    }
}

pub(crate) struct Gauge {
    window: u64,
    loops: Vec<CachePadded<Reading>>,
}

/// One event loop's part of a gauge.
struct Reading {
    waker: Waker,
    added: AtomicU64,
    done: AtomicU64,
    /// It has been asked to report. A loop with nothing to deliver would otherwise sleep on.
    asked: AtomicBool,
    /// It has paused publishers, and wants to hear of any progress.
    waiting: AtomicBool,
}

impl Gauge {
    fn new(window: usize, loops: &[Waker]) -> Self {
        let reading = |waker: &Waker| Reading {
            waker: waker.clone(),
            added: 0.into(),
            done: 0.into(),
            asked: false.into(),
            waiting: false.into(),
        };
        Self { window: window as u64, loops: loops.iter().map(|waker| reading(waker).into()).collect() }
    }

    fn add(&self, event_loop: usize, bytes: usize) {
        if bytes > 0 {
            self.loops[event_loop].added.fetch_add(bytes as u64, SeqCst);
        }
    }

    pub(crate) fn total(&self) -> u64 {
        self.loops.iter().map(|own| own.added.load(SeqCst)).sum()
    }

    /// A loop has dealt with everything up to `total`, an earlier result of [`Self::total`].
    pub(crate) fn report(&self, event_loop: usize, total: u64) {
        let own = &self.loops[event_loop];
        if own.done.load(SeqCst) == total && !own.asked.load(SeqCst) {
            return;
        }
        own.done.store(total, SeqCst);
        // If that is not enough, those who wait are woken below and ask again.
        own.asked.store(false, SeqCst);
        for (index, other) in self.loops.iter().enumerate() {
            if other.waiting.load(SeqCst) && other.waiting.swap(false, SeqCst) && index != event_loop {
                other.waker.wake_by_ref();
            }
        }
    }

    pub(crate) fn is_asked(&self, event_loop: usize) -> bool {
        self.loops[event_loop].asked.load(SeqCst)
    }

    fn is_congested(&self, event_loop: usize) -> bool {
        let is_behind = || self.backlog(self.window / 2, Some(event_loop)).0 > self.window;
        is_behind() && {
            self.loops[event_loop].waiting.store(true, SeqCst);
            is_behind()
        }
    }

    /// The same for a publisher that is no loop, and is not woken.
    pub(super) fn is_behind(&self) -> bool {
        self.backlog(self.window / 2, None).0 > self.window
    }

    /// The total that every loop has dealt with. If that `is_urgent`, those that are behind at all are asked to report.
    pub(super) fn done(&self, is_urgent: bool) -> u64 {
        let (behind, total) = self.backlog(if is_urgent { 0 } else { u64::MAX }, None);
        total - behind
    }

    /// How far the slowest loop is behind, and the total. Loops that are behind by more than `slack` are asked to report.
    fn backlog(&self, slack: u64, asker: Option<usize>) -> (u64, u64) {
        let total = self.total();
        let behind = |(index, other): (usize, &CachePadded<Reading>)| {
            let behind = total.saturating_sub(other.done.load(SeqCst));
            if behind > slack && Some(index) != asker && !other.asked.swap(true, SeqCst) {
                other.waker.wake_by_ref();
            }
            behind
        };
        (self.loops.iter().enumerate().map(behind).max().unwrap_or_default(), total)
    }
}
