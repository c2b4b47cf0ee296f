//! `INFO` and `CONFIG GET`: the figures that apply here, under Redis's names, and our own.

use super::commands::{Arguments, Outcome};
use super::{encode, handshake, is};
use crate::server::client::Client;
use crate::server::figures::resident_bytes;
use crate::server::listener::KEEPALIVE;
use crate::server::shared::Shared;
use crate::{Namespace, Topic};
use std::sync::atomic::Ordering::Relaxed;

/// The release whose protocol this is. Clients choose their features by it.
pub(super) const REDIS_VERSION: &str = "8.0.0";

type Fields = Vec<(&'static str, String)>;

macro_rules! fields {
    ($($name:literal: $value:expr),* $(,)?) => { vec![$(($name, $value.to_string())),*] };
}

type Section = (&'static str, fn(&Shared) -> Fields);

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
const FIGURES: [&str; 4] = ["Clients", "Memory", "Stats", "Tmq"];

fn about_the_server(server: &Shared) -> Fields {
    let uptime = server.started.elapsed().as_secs();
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

fn clients(server: &Shared) -> Fields {
    fields![
        "connected_clients": server.total(|counters| &counters.connections),
        "maxclients": server.max_connections,
        "blocked_clients": server.total(|counters| &counters.waiting),
        "pubsub_clients": server.total(|counters| &counters.subscribed),
    ]
}

fn memory(server: &Shared) -> Fields {
    fields![
        "used_memory": server.engine.stats().bytes,
        "maxmemory": server.engine.config().max_memory,
        "used_memory_rss": resident_bytes(),
    ]
}

fn traffic(server: &Shared) -> Fields {
    let (mut channels, mut shard_channels) = (0, 0);
    server.engine.for_each_subscribed(|name| {
        channels += usize::from(name.namespace == Namespace::Plain);
        shard_channels += usize::from(name.namespace == Namespace::Shard);
    });
    fields![
        "total_connections_received": server.accepted.load(Relaxed),
        "total_commands_processed": server.total(|counters| &counters.commands),
        "total_net_input_bytes": server.total(|counters| &counters.bytes_in),
        "total_net_output_bytes": server.total(|counters| &counters.bytes_out),
        "rejected_connections": server.total(|counters| &counters.turned_away),
        "pubsub_channels": channels,
        "pubsub_patterns": server.engine.distinct_patterns(),
        "pubsubshard_channels": shard_channels,
        "client_output_buffer_limit_disconnections": server.total(|counters| &counters.slow_subscribers),
    ]
}

fn history(server: &Shared) -> Fields {
    let stats = server.engine.stats();
    fields![
        "tmq_threads": server.doors.len(),
        "tmq_channels": stats.channels,
        "tmq_messages": stats.messages,
        "tmq_pushed": stats.pushed,
        "tmq_expired": stats.expired,
        "tmq_evicted": stats.evicted,
        "tmq_gaps": stats.gaps,
    ]
}

pub(super) fn info(client: &mut Client<'_>, wanted: Arguments<'_>) -> Outcome {
    let is_wanted = |title| {
        let is_named = |word: &&[u8]| [title, "all", "default", "everything"].iter().any(|name| is(word, name));
        (wanted.is_empty() || wanted.iter().any(is_named)) && (client.rights().is_admin || !FIGURES.contains(&title))
    };
    let section = |(title, fields): &Section| {
        let lines: String = fields(client.server).iter().map(|(name, value)| format!("{name}:{value}\r\n")).collect();
        format!("# {title}\r\n{lines}")
    };
    let sections: Vec<_> = SECTIONS.iter().filter(|section| is_wanted(section.0)).map(section).collect();
    client.identity().dialect.text(client.out, &sections.join("\r\n"));
    Ok(())
}

pub(super) fn config_get(client: &mut Client<'_>, globs: Arguments<'_>) -> Outcome {
    let limits = client.engine().config();
    globs.iter().try_for_each(|glob| limits.check_topic(Topic::Pattern(glob)))?;
    let mut settings = fields![
        "appendonly": "no",
        "databases": handshake::DATABASES,
        "maxclients": client.server.max_connections,
        "maxmemory": limits.max_memory,
        "notify-keyspace-events": "",
        "port": client.server.port,
        "proto-max-bulk-len": limits.max_message,
        "save": "",
        "tcp-keepalive": KEEPALIVE.as_secs(),
        "timeout": 0,
    ];
    settings
        .retain(|(name, _)| globs.iter().any(|glob| crate::glob_matches(&glob.to_ascii_lowercase(), name.as_bytes())));
    client.identity().dialect.map(client.out, settings.len());
    settings.iter().flat_map(|(name, value)| [*name, value]).for_each(|word| encode::bulk(client.out, word));
    Ok(())
}
