//! The server's figures. They are gathered when asked for, and cost the loops nothing until then.

use super::DROPPED_LOG_LINES;
use super::config::kibibytes;
use super::shared::{Counter, Counters, Shared};
use std::sync::atomic::Ordering::Relaxed;

/// Its name, its meaning and its value. A name that ends in `_total` only ever grows.
pub(super) type Figure = (&'static str, &'static str, u64);

#[rustfmt::skip]
pub(super) fn figures(server: &Shared) -> Vec<Figure> {
    let (stats, sum) = (server.engine.stats(), |counter: fn(&Counters) -> &Counter| server.total(counter));
    vec![
        ("uptime_seconds", "Time since the server started", server.started.elapsed().as_secs()),
        ("messages_published_total", "Messages published", stats.pushed),
        ("messages_delivered_total", "Messages queued for subscribers, once for each", sum(|of| &of.deliveries)),
        ("messages_expired_total", "Messages freed for their age", stats.expired),
        ("messages_evicted_total", "Messages freed to stay within max-memory", stats.evicted),
        ("gaps_total", "Gap notices that the engine gave", stats.gaps),
        ("requests_total", "Commands and requests", sum(|of| &of.commands)),
        ("received_bytes_total", "Bytes read from clients", sum(|of| &of.bytes_in)),
        ("sent_bytes_total", "Bytes written to clients", sum(|of| &of.bytes_out)),
        ("connections_total", "Connections accepted", server.accepted.load(Relaxed)),
        ("slow_subscribers_total", "Subscribers closed for falling behind", sum(|of| &of.slow_subscribers)),
        ("refusals_total", "Requests refused for their credentials, origin or number", sum(|of| &of.refusals)),
        ("refused_connections_total", "Connections refused because of max-connections", sum(|of| &of.turned_away)),
        ("shed_connections_total", "Connections closed to stay within max-buffers", sum(|of| &of.shed)),
        ("panics_total", "Connections closed because serving them panicked", sum(|of| &of.panics)),
        ("log_lines_dropped_total", "Log lines that standard error did not take", DROPPED_LOG_LINES.load(Relaxed)),
        ("connections", "Open connections", sum(|of| &of.connections)),
        ("subscribers", "Connections with a subscription", sum(|of| &of.subscribed)),
        ("long_polls", "Connections that wait in a poll", sum(|of| &of.waiting)),
        ("channels", "Channels with history or a subscriber", stats.channels as u64),
        ("history_messages", "Messages that can be replayed", stats.messages),
        ("history_bytes", "Memory that counts against max-memory", stats.bytes as u64),
        ("history_limit_bytes", "max-memory", server.engine.config().max_memory as u64),
        ("healthy", "1, or 0 while the backplane is unavailable", server.check_health().is_ok().into()),
        ("buffer_bytes", "Memory that counts against max-buffers", sum(|of| &of.buffered)),
        ("buffer_limit_bytes", "max-buffers", (server.buffer_share * server.doors.len()) as u64),
        ("resident_bytes", "Resident memory of the process", resident_bytes()),
    ]
}

pub(super) fn resident_bytes() -> u64 {
    (kibibytes("/proc/self/status", "VmRSS:").unwrap_or(0) as u64) << 10
}
