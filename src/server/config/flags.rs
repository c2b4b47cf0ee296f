//! The flags of `tmq serve`, in the order of its help.

use super::flag::{Flag, Kind, ignore_empty_lists, impl_args};
use super::values::{
    format_size, parse_address, parse_count, parse_duration, parse_glob, parse_host, parse_interval, parse_lag,
    parse_mode, parse_origin, parse_size, parse_switch, parse_threads,
};
use super::{EngineOptions, Options, Secret};
use clap::{Args, Command, FromArgMatches, value_parser};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

/// A kind of value, from its placeholder, its parser and, if a field of the kind has a default, its format.
macro_rules! kind {
    ($name:literal, $parser:expr) => {
        Kind { describe: |arg| arg.value_name($name).value_parser($parser), format: None }
    };
    ($name:literal, $parser:expr, $format:expr) => {
        Kind { format: Some($format), ..kind!($name, $parser) }
    };
}

const ADDRESS: Kind<SocketAddr> = kind!("ADDR", parse_address);
const COUNT: Kind<usize> = kind!("N", parse_count, usize::to_string);
const GLOB: Kind<String> = kind!("GLOB", parse_glob);
const HOST: Kind<String> = kind!("NAME", parse_host);
const INTERVAL: Kind<Duration> = kind!("TIME", parse_interval, |time| format!("{time:?}"));
const LAG: Kind<usize> = kind!("SIZE", parse_lag);
const MODE: Kind<u32> = kind!("MODE", parse_mode);
const ORIGIN: Kind<String> = kind!("ORIGIN", parse_origin);
const PATH: Kind<PathBuf> = kind!("PATH", value_parser!(PathBuf));
const SIZE: Kind<usize> = kind!("SIZE", parse_size, |&bytes| format_size(bytes));
const TEXT: Kind<String> = kind!("TEXT", value_parser!(String), String::clone);
const THREADS: Kind<NonZeroUsize> = kind!("N", parse_threads);
const TIME: Kind<Duration> = kind!("TIME", parse_duration, |time| format!("{time:?}"));
const SECRET: Kind<Secret> = Kind {
    describe: |arg| arg.value_name("SECRET").value_parser(value_parser!(Secret)).hide_env_values(true),
    format: None,
};
/// `--flag` alone means yes.
const SWITCH: Kind<bool> = Kind {
    describe: |arg| {
        arg.value_name("YES")
            .value_parser(parse_switch)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("yes")
    },
    format: None,
};

fn server_flags() -> impl Iterator<Item = Flag<Options>> {
    let flags = [
        Flag::<Options>::new("listen", ADDRESS, |it| &mut it.listen)
            .help("Where to speak the Redis protocol; may be repeated [default: 127.0.0.1:6379, if no listener is named]"),
        Flag::<Options>::new("unix", PATH, |it| &mut it.unix)
            .help("A Unix socket on which to speak the Redis protocol"),
        Flag::<Options>::new("unix-mode", MODE, |it| &mut it.unix_mode)
            .requires("unix")
            .help("That socket's permissions, in octal, such as 660; a client needs write permission [default: by the umask]"),
        Flag::<Options>::new("http", ADDRESS, |it| &mut it.http)
            .help("Where to serve HTTP, with SSE, WebSocket and the console; may be repeated [default: 127.0.0.1:8080, if no listener is named]"),
        Flag::<Options>::new("allow-origin", ORIGIN, |it| &mut it.allow_origin)
            .help("Let the pages of this origin, such as `https://example.com`, use the server; may be repeated, or be *"),
        Flag::<Options>::new("allow-host", HOST, |it| &mut it.allow_host)
            .help("A name under which a server without credentials may be reached, beside localhost and addresses; may be repeated"),
        Flag::<Options>::new("heartbeat", INTERVAL, |it| &mut it.heartbeat)
            .help("How often SSE, WebSocket and TMQ.SUBSCRIBE clients get a fresh cursor, which also keeps proxies open"),
        Flag::<Options>::new("request-timeout", INTERVAL, |it| &mut it.request_timeout)
            .help("How long a client has to authenticate, to send an HTTP head, and to send each 64 KiB of a body"),
        Flag::<Options>::new("idle-timeout", INTERVAL, |it| &mut it.idle_timeout)
            .help("How long an HTTP connection may be idle between requests; keep it above your proxy's"),
        Flag::<Options>::new("janus", ADDRESS, |it| &mut it.janus)
            .help("Where to speak the Janus protocol, usually port 8081; may be repeated"),
        Flag::<Options>::new("threads", THREADS, |it| &mut it.threads)
            .help("Event loops to run [default: one for each available core, or fewer to fit in memory]"),
        Flag::<Options>::new("max-lag", LAG, |it| &mut it.max_lag)
            .help("Close a subscriber that is further behind than this [default: none; a slow subscriber falls back on history]"),
        Flag::<Options>::new("max-buffers", SIZE, |it| &mut it.max_buffers)
            .help("Memory for the buffers of all connections together [default: 256MiB for each thread, or less to fit in memory]"),
        Flag::<Options>::new("max-connections", COUNT, |it| &mut it.max_connections)
            .help("The most connections [default: 100000, or fewer to fit in memory]"),
        Flag::<Options>::new("max-subscriptions", COUNT, |it| &mut it.max_subscriptions)
            .help("The most subscriptions of one connection"),
        Flag::<Options>::new("tls-cert", PATH, |it| &mut it.tls_cert)
            .requires("tls-key")
            .help("Speak TLS on --listen and --http, with this certificate chain in PEM"),
        Flag::<Options>::new("tls-key", PATH, |it| &mut it.tls_key)
            .requires("tls-cert")
            .help("The certificate's private key, in PEM"),
    ];
    flags.into_iter().chain(access_flags()).chain(backplane_flags())
}

fn access_flags() -> impl Iterator<Item = Flag<Options>> {
    let flags = [
        Flag::<Options>::new("password", SECRET, |it| &mut it.access.password)
            .value_name("PASSWORD")
            .help("A password that grants everything"),
        Flag::<Options>::new("password-file", PATH, |it| &mut it.access.password_file).help("A file with the password"),
        Flag::<Options>::new("jwt-secret", SECRET, |it| &mut it.access.jwt_secret)
            .help("Accept tokens that are signed with this secret, of at least 32 bytes"),
        Flag::<Options>::new("jwt-secret-file", PATH, |it| &mut it.access.jwt_secret_file)
            .help("A file with that secret"),
        Flag::<Options>::new("jwt-public-key", PATH, |it| &mut it.access.jwt_public_key)
            .help("Accept tokens that any public key in this file verifies: RSA, P-256, P-384 or Ed25519, in PEM"),
        Flag::<Options>::new("jwt-audience", TEXT, |it| &mut it.access.jwt_audience)
            .value_name("NAME")
            .help("Accept only tokens that name this audience [default: only those that name none]"),
        Flag::<Options>::new("public", GLOB, |it| &mut it.access.public)
            .help("Let anyone subscribe to the channels that match; may be repeated"),
        Flag::<Options>::new("no-auth", SWITCH, |it| &mut it.access.no_auth)
            .help("Listen beyond loopback even without credentials"),
    ];
    flags.into_iter().map(|flag| flag.under("Access"))
}

fn backplane_flags() -> impl Iterator<Item = Flag<Options>> {
    let flags = [
        Flag::<Options>::new("backplane", SECRET, |it| &mut it.backplane.url)
            .value_name("URL")
            .help("Share channels and cursors with other servers through this Redis or Valkey: `redis[s]://[USER:PASSWORD@]HOST[:PORT]`"),
        Flag::<Options>::new("backplane-sentinel", SECRET, |it| &mut it.backplane.sentinels)
            .value_name("URL")
            .requires("backplane")
            .help("A Sentinel to ask for the master that is named in place of HOST; may be repeated"),
        Flag::<Options>::new("backplane-tls-cert", PATH, |it| &mut it.backplane.client_cert)
            .requires("backplane")
            .requires("backplane-tls-key")
            .help("A client certificate chain in PEM, for a backplane or Sentinel that wants one"),
        Flag::<Options>::new("backplane-tls-key", PATH, |it| &mut it.backplane.client_key)
            .requires("backplane-tls-cert")
            .help("That certificate's private key, in PEM"),
        Flag::<Options>::new("backplane-prefix", TEXT, |it| &mut it.backplane.prefix)
            .requires("backplane")
            .help("The start of its keys. Servers with the same prefix are one cluster"),
        Flag::<Options>::new("backplane-max-size", SIZE, |it| &mut it.backplane.max_size)
            .requires("backplane")
            .help("The most that it keeps"),
    ];
    flags.into_iter().map(|flag| flag.under("Many servers"))
}

fn engine_flags() -> impl Iterator<Item = Flag<EngineOptions>> {
    let flags = [
        Flag::<EngineOptions>::new("max-age", TIME, |it| &mut it.max_age).help("How long a message can be replayed"),
        Flag::<EngineOptions>::new("max-memory", SIZE, |it| &mut it.max_memory)
            .help("Memory for history, with its channels and index [default: 256MiB, or less to fit in memory]"),
        Flag::<EngineOptions>::new("max-message", SIZE, |it| &mut it.max_message)
            .help("The longest message [default: 32MiB, or less to fit in memory]"),
        Flag::<EngineOptions>::new("max-name", SIZE, |it| &mut it.max_name).help("The longest channel name"),
        Flag::<EngineOptions>::new("max-pattern", SIZE, |it| &mut it.max_pattern).help("The longest pattern"),
    ];
    flags.into_iter().map(|flag| flag.under("History"))
}

impl_args!(Options, server_flags);
impl_args!(EngineOptions, engine_flags);

impl Options {
    /// Parses flags as `tmq serve` does, for a server on an engine that already runs.
    pub fn from_flags(flags: &[String]) -> Result<Self, String> {
        for name in engine_flags().map(|flag| format!("--{}", flag.arg.get_id())) {
            if flags.iter().any(|flag| flag.split('=').next() == Some(&name)) {
                return Err(format!("{name} is a setting of the engine; give it when the engine is made"));
            }
        }
        let command = Self::augment_args(Command::new("tmq serve").no_binary_name(true).disable_help_flag(true));
        let options = ignore_empty_lists(command)
            .try_get_matches_from(flags)
            .and_then(|matches| Self::from_arg_matches(&matches));
        options.map_err(|error| {
            let text = error.to_string();
            let words: Vec<_> = text.split("\n\n").next().unwrap_or_default().split_whitespace().skip(1).collect();
            words.join(" ")
        })
    }
}
