//! The settings and their defaults.

use super::Secret;
use super::sizing::Budget;
use crate::Config;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

/// A server's own settings. Each field is the flag of `tmq serve` with the same name.
///
/// Start from [`Options::default`], which does not read the environment:
///
/// ```
/// use tmq::server::{Options, Server};
///
/// let engine = tmq::Engine::new(tmq::Config::default())?;
/// let options = Options { listen: vec!["127.0.0.1:0".parse()?], ..Options::default() };
/// let server = Server::start(&engine, options)?;
/// println!("listening on port {}", server.port());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// If no listener is named, the server speaks the Redis protocol on `127.0.0.1:6379` and HTTP on `127.0.0.1:8080`.
#[derive(Debug, Clone)]
pub struct Options {
    /// Where to speak the Redis protocol.
    pub listen: Vec<SocketAddr>,
    /// A Unix socket on which to speak the Redis protocol.
    pub unix: Option<PathBuf>,
    /// That socket's permissions. `None` leaves them to the umask.
    pub unix_mode: Option<u32>,
    /// Where to serve HTTP, with SSE, WebSocket and the console.
    pub http: Vec<SocketAddr>,
    /// The origins whose pages may use the server, spelt as in the `Origin` header, or `*`.
    pub allow_origin: Vec<String>,
    /// Host names, without a port, under which a server without credentials may be reached.
    pub allow_host: Vec<String>,
    /// How often a client that follows cursors gets a fresh one.
    pub heartbeat: Duration,
    /// How long a client has to authenticate, to send an HTTP head, and to send each 64 KiB of a body.
    pub request_timeout: Duration,
    /// How long an HTTP connection may be idle between requests.
    pub idle_timeout: Duration,
    /// Where to speak the Janus protocol.
    pub janus: Vec<SocketAddr>,
    /// Event loops to run. `None` is one for each available core, or fewer to fit in memory.
    pub threads: Option<NonZeroUsize>,
    /// Close a subscriber that is more than this many bytes behind. With `None`, it falls back on history.
    pub max_lag: Option<usize>,
    /// Bytes for the buffers of all connections together. `None` chooses a size that fits in memory.
    pub max_buffers: Option<usize>,
    /// The most connections. `None` chooses a number that fits in memory.
    pub max_connections: Option<usize>,
    /// The most subscriptions of one connection.
    pub max_subscriptions: usize,
    /// A certificate chain in PEM. With `tls_key`, it turns on TLS for `listen` and `http`.
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM.
    pub tls_key: Option<PathBuf>,
    /// Who may do what.
    pub access: AccessOptions,
    /// Where many servers get one order from.
    pub backplane: BackplaneOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            unix: None,
            unix_mode: None,
            http: Vec::new(),
            allow_origin: Vec::new(),
            allow_host: Vec::new(),
            heartbeat: Duration::from_secs(15),
            request_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(75),
            janus: Vec::new(),
            threads: None,
            max_lag: None,
            max_buffers: None,
            max_connections: None,
            max_subscriptions: 100_000,
            tls_cert: None,
            tls_key: None,
            access: AccessOptions::default(),
            backplane: BackplaneOptions::default(),
        }
    }
}

/// Who may do what. By default every client may do everything, and the server listens only on loopback.
#[derive(Debug, Clone, Default)]
pub struct AccessOptions {
    /// A password that grants everything.
    pub password: Option<Secret>,
    /// A file with the password.
    pub password_file: Option<PathBuf>,
    /// Accept tokens that are signed with this secret, of at least 32 bytes.
    pub jwt_secret: Option<Secret>,
    /// A file with that secret.
    pub jwt_secret_file: Option<PathBuf>,
    /// Accept tokens that any public key in this PEM file verifies.
    pub jwt_public_key: Option<PathBuf>,
    /// Accept only tokens that name this audience. `None` accepts only those that name none.
    pub jwt_audience: Option<String>,
    /// Globs of the channels that anyone may subscribe to.
    pub public: Vec<String>,
    /// Listen beyond loopback even without credentials.
    pub no_auth: bool,
}

/// Where many servers get one order from. By default there is no backplane.
#[derive(Debug, Clone)]
pub struct BackplaneOptions {
    /// The Redis or Valkey to share, as `redis[s]://[USER:PASSWORD@]HOST[:PORT]`.
    pub url: Option<Secret>,
    /// The URLs of Sentinels to ask for the master that `url` names in place of a host.
    pub sentinels: Vec<Secret>,
    /// A client certificate chain in PEM, for a backplane or Sentinel that wants one.
    pub client_cert: Option<PathBuf>,
    /// That certificate's private key, in PEM.
    pub client_key: Option<PathBuf>,
    /// The start of the backplane's keys. Servers with the same prefix are one cluster.
    pub prefix: String,
    /// The most bytes that the backplane keeps.
    pub max_size: usize,
}

impl Default for BackplaneOptions {
    fn default() -> Self {
        Self {
            url: None,
            sentinels: Vec::new(),
            client_cert: None,
            client_key: None,
            prefix: "tmq".into(),
            max_size: 256 << 20,
        }
    }
}

/// The settings of the engine under a server. Unlike a [`Config`], they can leave sizes to be fitted to memory.
#[derive(Debug, Clone)]
pub struct EngineOptions {
    /// How long a message can be replayed.
    pub max_age: Duration,
    /// Bytes of history, with its channels and index. `None` chooses a size that fits in memory.
    pub max_memory: Option<usize>,
    /// Bytes in a message. `None` chooses a size that fits in memory.
    pub max_message: Option<usize>,
    /// Bytes in a channel name.
    pub max_name: usize,
    /// Bytes in a pattern.
    pub max_pattern: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        let Config { max_age, max_name, max_pattern, .. } = Config::default();
        Self { max_age, max_memory: None, max_message: None, max_name, max_pattern }
    }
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
