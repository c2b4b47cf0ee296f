//! `INFO` and `CONFIG GET`: the metrics that apply here, under Redis's names, and our own.

use super::commands::{Arguments, Outcome};
use super::{Dialect, encode, handshake, is};
use crate::server::session::{KEEPALIVE, Services, Session, resident_bytes};
use crate::{Namespace, Topic};
use std::sync::atomic::Ordering::Relaxed;

/// The release whose protocol this is. Clients choose their features by it.
pub(super) const REDIS_VERSION: &str = "8.0.0";

type Fields = Vec<(&'static str, String)>;

macro_rules! fields {
    ($($name:literal: $value:expr),* $(,)?) => { vec![$(($name, $value.to_string())),*] };
}

type Section = (&'static str, fn(&Services) -> Fields);

const SECTIONS: [Section; 9] = [
    ("Server", about_the_server),
    ("Clients", clients),
    ("Memory", memory),
    ("Persistence", |_| fields!["loading": 0, "aof_enabled": 0]),
    ("Stats", traffic),
    ("Replication", |_| fields!["role": "master", "connected_slaves": 0]),
    ("Cluster", |_| fields!["cluster_enabled": 0]),
    ("Tmq", history),
    ("Keyspace", |_| fields![]),
];

/// The sections that tell of other clients' doings.
const PRIVATE: [&str; 4] = ["Clients", "Memory", "Stats", "Tmq"];

fn about_the_server(server: &Services) -> Fields {
    let uptime = server.metrics.started.elapsed().as_secs();
    fields![
        "redis_version": REDIS_VERSION,
        "tmq_version": env!("CARGO_PKG_VERSION"),
        "redis_mode": "standalone",
        "arch_bits": usize::BITS,
        "process_id": std::process::id(),
        "tcp_port": server.port,
        "uptime_in_seconds": uptime,
        "uptime_in_days": uptime / 86_400,
    ]
}

fn clients(server: &Services) -> Fields {
    fields![
        "connected_clients": server.metrics.total(|counters| &counters.connections),
        "maxclients": server.sizes.max_connections,
        "blocked_clients": server.metrics.total(|counters| &counters.waiting),
        "pubsub_clients": server.metrics.total(|counters| &counters.subscribed),
    ]
}

fn memory(server: &Services) -> Fields {
    fields![
        "used_memory": server.engine.stats().bytes,
        "maxmemory": server.engine.config().max_memory,
        "used_memory_rss": resident_bytes(),
    ]
}

fn traffic(server: &Services) -> Fields {
    fields![
        "total_connections_received": server.metrics.accepted.load(Relaxed),
        "total_commands_processed": server.metrics.total(|counters| &counters.commands),
        "total_net_input_bytes": server.metrics.total(|counters| &counters.bytes_in),
        "total_net_output_bytes": server.metrics.total(|counters| &counters.bytes_out),
        "rejected_connections": server.metrics.total(|counters| &counters.turned_away),
        "pubsub_channels": server.engine.subscribed_channels(Namespace::Plain),
        "pubsub_patterns": server.engine.distinct_patterns(),
        "pubsubshard_channels": server.engine.subscribed_channels(Namespace::Shard),
        "client_output_buffer_limit_disconnections": server.metrics.total(|counters| &counters.slow_subscribers),
    ]
}

fn history(server: &Services) -> Fields {
    let stats = server.engine.stats();
    fields![
        "tmq_threads": server.sizes.threads,
        "tmq_channels": stats.channels,
        "tmq_messages": stats.messages,
        "tmq_pushed": stats.pushed,
        "tmq_expired": stats.expired,
        "tmq_evicted": stats.evicted,
        "tmq_gaps": stats.gaps,
    ]
}

pub(super) fn info(session: &mut Session<'_>, dialect: Dialect, wanted: Arguments<'_>) -> Outcome {
    let is_wanted = |title| {
        let is_named = |word: &&[u8]| [title, "all", "default", "everything"].iter().any(|name| is(word, name));
        (wanted.is_empty() || wanted.iter().any(is_named)) && (session.rights().is_admin || !PRIVATE.contains(&title))
    };
    let section = |(title, fields): &Section| {
        let lines: String =
            fields(session.services()).iter().map(|(name, value)| format!("{name}:{value}\r\n")).collect();
        format!("# {title}\r\n{lines}")
    };
    let sections: Vec<_> = SECTIONS.iter().filter(|section| is_wanted(section.0)).map(section).collect();
    dialect.text(session.out, &sections.join("\r\n"));
    Ok(())
}

pub(super) fn config_get(session: &mut Session<'_>, dialect: Dialect, globs: Arguments<'_>) -> Outcome {
    let limits = session.engine().config();
    globs.iter().try_for_each(|glob| limits.check_topic(Topic::Pattern(glob)))?;
    let mut settings = fields![
        "appendonly": "no",
        "databases": handshake::DATABASES,
        "maxclients": session.services().sizes.max_connections,
        "maxmemory": limits.max_memory,
        "notify-keyspace-events": "",
        "port": session.services().port,
        "proto-max-bulk-len": limits.max_message,
        "save": "",
        "tcp-keepalive": KEEPALIVE.as_secs(),
        "timeout": 0,
    ];
    settings
        .retain(|(name, _)| globs.iter().any(|glob| crate::glob_matches(&glob.to_ascii_lowercase(), name.as_bytes())));
    dialect.map(session.out, settings.len());
    settings.iter().flat_map(|(name, value)| [*name, value]).for_each(|word| encode::bulk(session.out, word));
    Ok(())
}
