//! The server's metrics. They are gathered when asked for, and cost the loops nothing until then.

use super::log_queue::DROPPED_LOG_LINES;
use crate::Engine;
use crate::server::config::kibibytes;
use crossbeam_utils::CachePadded;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Its name, its meaning and its value. A name that ends in `_total` only ever grows.
pub(crate) type Metric = (&'static str, &'static str, u64);

pub(crate) struct Metrics {
    pub(crate) started: Instant,
    /// One for each event loop.
    pub(crate) loops: Vec<CachePadded<Counters>>,
    /// Connections ever accepted. Each takes its number from this.
    pub(crate) accepted: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) connections: Counter,
    pub(crate) subscribed: Counter,
    pub(crate) behind: Counter,
    pub(crate) waiting: Counter,
    pub(crate) commands: Counter,
    pub(crate) deliveries: Counter,
    pub(crate) bytes_in: Counter,
    pub(crate) bytes_out: Counter,
    pub(crate) slow_subscribers: Counter,
    pub(crate) refusals: Counter,
    pub(crate) turned_away: Counter,
    pub(crate) shed: Counter,
    pub(crate) panics: Counter,
    pub(crate) buffered: Counter,
}

/// Written by one loop, so it needs no atomic addition.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }

    #[inline]
    pub(crate) fn set(&self, value: usize) {
        self.0.store(value as u64, Relaxed);
    }
}

impl Metrics {
    pub(crate) fn new(loops: usize) -> Self {
        Self { started: Instant::now(), loops: (0..loops).map(|_| Default::default()).collect(), accepted: 0.into() }
    }

    pub(crate) fn total(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.loops.iter().fold(0, |total, counters| total.wrapping_add(counter(counters).0.load(Relaxed)))
    }

    #[rustfmt::skip]
    pub(crate) fn list(&self, engine: &Engine, is_healthy: bool, max_buffers: usize) -> Vec<Metric> {
        let (stats, sum) = (engine.stats(), |counter: fn(&Counters) -> &Counter| self.total(counter));
        vec![
            ("uptime_seconds", "Time since the server started", self.started.elapsed().as_secs()),
            ("messages_published_total", "Messages published", stats.pushed),
            ("messages_delivered_total", "Messages queued for subscribers, once for each", sum(|of| &of.deliveries)),
            ("messages_expired_total", "Messages freed for their age", stats.expired),
            ("messages_evicted_total", "Messages freed to stay within max-memory", stats.evicted),
            ("gaps_total", "Gap notices that the engine gave", stats.gaps),
            ("requests_total", "Commands and requests", sum(|of| &of.commands)),
            ("received_bytes_total", "Bytes read from clients", sum(|of| &of.bytes_in)),
            ("sent_bytes_total", "Bytes written to clients", sum(|of| &of.bytes_out)),
            ("connections_total", "Connections accepted", self.accepted.load(Relaxed)),
            ("slow_subscribers_total", "Subscribers closed because their messages were gone, or for max-lag", sum(|of| &of.slow_subscribers)),
            ("refusals_total", "Requests refused for their credentials, origin or number", sum(|of| &of.refusals)),
            ("refused_connections_total", "Connections refused because of max-connections", sum(|of| &of.turned_away)),
            ("shed_connections_total", "Connections closed to stay within max-buffers", sum(|of| &of.shed)),
            ("panics_total", "Connections closed because serving them panicked", sum(|of| &of.panics)),
            ("log_lines_dropped_total", "Log lines that standard error did not take", DROPPED_LOG_LINES.load(Relaxed)),
            ("connections", "Open connections", sum(|of| &of.connections)),
            ("subscribers", "Connections with a subscription", sum(|of| &of.subscribed)),
            ("subscribers_behind", "Subscribers that read from history", sum(|of| &of.behind)),
            ("long_polls", "Connections that wait in a poll", sum(|of| &of.waiting)),
            ("channels", "Channels with history or a subscriber", stats.channels as u64),
            ("history_messages", "Messages that can be replayed", stats.messages),
            ("history_bytes", "Memory that counts against max-memory", stats.bytes as u64),
            ("history_limit_bytes", "max-memory", engine.config().max_memory as u64),
            ("healthy", "1, or 0 while the backplane is unavailable", is_healthy.into()),
            ("buffer_bytes", "Memory that counts against max-buffers", sum(|of| &of.buffered)),
            ("buffer_limit_bytes", "max-buffers", max_buffers as u64),
            ("resident_bytes", "Resident memory of the process", resident_bytes()),
        ]
    }
}

pub(crate) fn resident_bytes() -> u64 {
    (kibibytes("/proc/self/status", "VmRSS:").unwrap_or(0) as u64) << 10
}
