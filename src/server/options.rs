//! The options of `tmq serve`. Each is a flag and a `TMQ_*` variable.

use super::http::{parse_host, parse_origin};
use super::sizing::Budget;
use super::{AccessOptions, BackplaneOptions};
use crate::Config;
use clap::{Args, Command, FromArgMatches};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A server's own settings.
#[derive(Args, Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// Where to speak the Redis protocol; may be repeated [default: 127.0.0.1:6379, if no listener is named]
    #[arg(long, env = "TMQ_LISTEN", value_name = "ADDR", value_delimiter = ',', value_parser = parse_address)]
    pub listen: Vec<SocketAddr>,

    /// A Unix socket on which to speak the Redis protocol
    #[arg(long, env = "TMQ_UNIX", value_name = "PATH")]
    pub unix: Option<PathBuf>,

    /// That socket's permissions, in octal, such as 660; a client needs write permission [default: by the umask]
    #[arg(long, env = "TMQ_UNIX_MODE", value_name = "MODE", requires = "unix", value_parser = parse_mode)]
    pub unix_mode: Option<u32>,

    /// Where to serve HTTP, with SSE, WebSocket and the console; may be repeated [default: 127.0.0.1:8080, if no listener is named]
    #[arg(long, env = "TMQ_HTTP", value_name = "ADDR", value_delimiter = ',', value_parser = parse_address)]
    pub http: Vec<SocketAddr>,

    /// Let the pages of this origin, such as `https://example.com`, use the server; may be repeated, or be *
    #[arg(long, env = "TMQ_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin)]
    pub allow_origin: Vec<String>,

    /// A name under which a server without credentials may be reached, beside localhost and addresses; may be repeated
    #[arg(long, env = "TMQ_ALLOW_HOST", value_name = "NAME", value_delimiter = ',', value_parser = parse_host)]
    pub allow_host: Vec<String>,

    /// How often SSE and WebSocket clients get a fresh cursor, which also keeps proxies open
    #[arg(long, env = "TMQ_HEARTBEAT", value_name = "TIME", default_value = "15s", value_parser = parse_interval)]
    pub heartbeat: Duration,

    /// How long a client has to authenticate, to send an HTTP head, and to send each 64 KiB of a body
    #[arg(long, env = "TMQ_REQUEST_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = parse_interval)]
    pub request_timeout: Duration,

    /// How long an HTTP connection may be idle between requests; keep it above your proxy's
    #[arg(long, env = "TMQ_IDLE_TIMEOUT", value_name = "TIME", default_value = "75s", value_parser = parse_interval)]
    pub idle_timeout: Duration,

    /// Where to speak the Janus protocol, usually port 8081; may be repeated
    #[arg(long, env = "TMQ_JANUS", value_name = "ADDR", value_delimiter = ',', value_parser = parse_address)]
    pub janus: Vec<SocketAddr>,

    /// Event loops to run [default: one for each available core, or fewer to fit in memory]
    #[arg(long, env = "TMQ_THREADS", value_name = "N", value_parser = parse_threads)]
    pub threads: Option<NonZeroUsize>,

    /// Close a subscriber that is further behind than this
    #[arg(long, env = "TMQ_MAX_LAG", value_name = "SIZE", default_value = "64MiB", value_parser = parse_lag)]
    pub max_lag: usize,

    /// Memory for the buffers of all connections together [default: 256MiB for each thread, or less to fit in memory]
    #[arg(long, env = "TMQ_MAX_BUFFERS", value_name = "SIZE", value_parser = parse_size)]
    pub max_buffers: Option<usize>,

    /// The most connections [default: 100000, or fewer to fit in memory]
    #[arg(long, env = "TMQ_MAX_CONNECTIONS", value_name = "N", value_parser = parse_count)]
    pub max_connections: Option<usize>,

    /// The most subscriptions of one connection
    #[arg(long, env = "TMQ_MAX_SUBSCRIPTIONS", value_name = "N", default_value = "100000", value_parser = parse_count)]
    pub max_subscriptions: usize,

    /// Speak TLS on --listen and --http, with this certificate chain in PEM
    #[arg(long, env = "TMQ_TLS_CERT", value_name = "PATH", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, env = "TMQ_TLS_KEY", value_name = "PATH", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Who may do what.
    #[command(flatten)]
    pub access: AccessOptions,

    /// Where many servers get one order from.
    #[command(flatten)]
    pub backplane: BackplaneOptions,
}

impl Options {
    /// Parses flags as `tmq serve` does, for a server on an engine that already runs.
    pub fn from_flags(flags: &[String]) -> Result<Self, String> {
        let of_the_engine = EngineOptions::augment_args(Command::new("engine"));
        for name in of_the_engine.get_arguments().filter_map(clap::Arg::get_long) {
            if flags.iter().any(|flag| flag.split('=').next() == Some(&format!("--{name}"))) {
                return Err(format!("--{name} is a setting of the engine; give it when the engine is made"));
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

/// The settings of the engine under a server.
#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "History")]
pub struct EngineOptions {
    /// How long a message can be replayed
    #[arg(long, env = "TMQ_MAX_AGE", value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    max_age: Duration,

    /// Memory for history, with its channels and index [default: 256MiB, or less to fit in memory]
    #[arg(long, env = "TMQ_MAX_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<usize>,

    /// The longest message [default: 32MiB, or less to fit in memory]
    #[arg(long, env = "TMQ_MAX_MESSAGE", value_name = "SIZE", value_parser = parse_size)]
    max_message: Option<usize>,

    /// The longest channel name
    #[arg(long, env = "TMQ_MAX_NAME", value_name = "SIZE", default_value = "4KiB", value_parser = parse_size)]
    max_name: usize,

    /// The longest pattern
    #[arg(long, env = "TMQ_MAX_PATTERN", value_name = "SIZE", default_value = "1KiB", value_parser = parse_size)]
    max_pattern: usize,
}

impl EngineOptions {
    /// The settings for the engine under a server with `options`. Defaults fit in the memory that the process may use.
    pub fn into_config(self, options: &Options) -> Config {
        let (Self { max_age, max_memory, max_message, max_name, max_pattern }, budget) = (self, Budget::new(options));
        let max_memory = max_memory.unwrap_or_else(|| budget.default_max_memory());
        let max_message = max_message.unwrap_or_else(|| budget.default_max_message(max_memory));
        Config { max_age, max_memory, max_message, max_name, max_pattern, ..Config::default() }
    }
}

/// A file that `flag` names, without the byte order marks that some editors add.
pub(super) fn read(file: &Path, flag: &str) -> io::Result<String> {
    let explain =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot read {flag} {}: {error}", file.display()));
    std::fs::read_to_string(file).map(|text| text.replace('\u{feff}', "")).map_err(explain)
}

/// Takes an empty variable for an empty list. An empty secret is still an error.
pub fn ignore_empty_lists(command: Command) -> Command {
    command.mut_args(|flag| {
        let is_empty = flag
            .get_env()
            .and_then(std::env::var_os)
            .is_some_and(|value| value.as_encoded_bytes().trim_ascii().is_empty());
        if is_empty && flag.get_value_delimiter().is_some() { flag.env(None) } else { flag }
    })
}

/// As in Redis's configuration, `mb` is 1024 × 1024.
pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let size =
        parse_size::Config::new().with_binary().parse_size(text.trim()).ok().and_then(|size| size.try_into().ok());
    size.ok_or_else(|| "expected a size such as 4096, 512KiB or 64mb".into())
}

fn parse_lag(text: &str) -> Result<usize, String> {
    Some(parse_size(text)?).filter(|&size| size >= 64 << 10).ok_or_else(|| "it must be at least 64KiB".into())
}

fn parse_count(text: &str) -> Result<usize, String> {
    text.trim()
        .replace('_', "")
        .parse()
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| "expected a number above 0".into())
}

fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text.trim().trim_start_matches("0o"), 8).ok().filter(|&mode| mode <= 0o777);
    mode.ok_or_else(|| "expected permissions in octal, such as 660 or 0666".into())
}

fn parse_threads(text: &str) -> Result<NonZeroUsize, String> {
    let threads = text.trim().parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= 1024);
    threads.ok_or_else(|| "expected a number from 1 to 1024".into())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(10)..=Duration::from_secs(86_400);
    Some(parse_duration(text)?).filter(|time| range.contains(time)).ok_or_else(|| "it must be from 10ms to 24h".into())
}

/// A time such as `500ms`, `90s` or `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text).ok());
    duration.ok_or_else(|| "expected a time such as 500ms, 90s or 1h".into())
}

/// `HOST:PORT`, or a port alone, which means loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    if let Ok(port) = text.parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let expected =
        |cause: &dyn std::fmt::Display| format!("{cause}; expected an address such as 127.0.0.1:6379 or [::1]:6379");
    if text.starts_with(':') && !text.starts_with("::") {
        // To some programs this means every interface, and to others loopback.
        return Err(expected(&"the host is missing"));
    }
    let addresses = text.to_socket_addrs().map_err(|error| expected(&error))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| expected(&"the host has no address"))
}
