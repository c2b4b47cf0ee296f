//! Finding the backplane, and connecting to it.

use super::PATIENCE;
use crate::server::Secret;
use crate::server::options::parse_size;
use redis::io::tcp::TcpSettings;
use redis::{Connection, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo, RedisResult};
use std::io;
use std::time::Duration;

/// A Sentinel that is silent must not keep us from the next for long.
const SENTINEL_PATIENCE: Duration = Duration::from_millis(300);

/// Where many servers get one order from.
#[derive(clap::Args, Debug, Clone)]
#[command(next_help_heading = "Many servers")]
#[non_exhaustive]
pub struct BackplaneOptions {
    /// Share channels and cursors with other servers through this Redis or Valkey: `redis[s]://[USER:PASSWORD@]HOST[:PORT]`
    #[arg(long = "backplane", env = "TMQ_BACKPLANE", value_name = "URL", hide_env_values = true)]
    pub url: Option<Secret>,

    /// A Sentinel to ask for the master that is named in place of HOST; may be repeated
    #[arg(
        long = "backplane-sentinel",
        env = "TMQ_BACKPLANE_SENTINEL",
        value_name = "URL",
        hide_env_values = true,
        value_delimiter = ',',
        requires = "url"
    )]
    pub sentinels: Vec<Secret>,

    /// The start of its keys. Servers with the same prefix are one cluster
    #[arg(
        long = "backplane-prefix",
        env = "TMQ_BACKPLANE_PREFIX",
        value_name = "TEXT",
        default_value = "tmq",
        requires = "url"
    )]
    pub prefix: String,

    /// The most that it keeps
    #[arg(long = "backplane-max-size", env = "TMQ_BACKPLANE_MAX_SIZE", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size, requires = "url")]
    pub max_size: usize,
}

pub(super) struct Link {
    master: ConnectionInfo,
    sentinels: Vec<ConnectionInfo>,
    /// The stream, its state, and its checkpoints.
    pub(super) keys: [String; 3],
}

fn parse(url: Option<&Secret>, flag: &str) -> io::Result<ConnectionInfo> {
    let url = Secret::read(url, None, flag)?.unwrap_or_default();
    let url = if url.contains("://") { url } else { format!("redis://{url}") };
    // Not quoted, because it may have a password.
    let unusable =
        |_| io::Error::other(format!("{flag} must be a URL such as redis://HOST:PORT or rediss://USER:PASSWORD@HOST"));
    Ok(url.into_connection_info().map_err(unusable)?.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

fn open(info: ConnectionInfo, patience: Duration) -> RedisResult<Connection> {
    let connection = redis::Client::open(info)?.get_connection_with_timeout(patience)?;
    connection.set_read_timeout(Some(patience))?;
    connection.set_write_timeout(Some(patience))?;
    Ok(connection)
}

impl Link {
    pub(super) fn new(options: &BackplaneOptions) -> io::Result<Self> {
        let sentinels = options.sentinels.iter().map(|url| parse(Some(url), "--backplane-sentinel"));
        Ok(Self {
            master: parse(options.url.as_ref(), "--backplane")?,
            sentinels: sentinels.collect::<io::Result<_>>()?,
            keys: ["stream", "state", "checkpoints"].map(|key| format!("{}:{key}", options.prefix.trim())),
        })
    }

    /// Fails for what waiting would not mend.
    pub(super) fn check(&self) -> io::Result<()> {
        let read =
            |(mut connection, _)| redis::cmd("XREAD").arg("STREAMS").arg(&self.keys[0]).arg("$").exec(&mut connection);
        match self.connect().and_then(read) {
            Err(error)
                if error.kind() == ErrorKind::AuthenticationFailed
                    || matches!(error.code(), Some("NOAUTH" | "NOPERM")) =>
            {
                Err(io::Error::other(format!("--backplane {self} refuses these credentials: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// A connection to the master, and the id of that run of it.
    pub(super) fn connect(&self) -> RedisResult<(Connection, String)> {
        let mut outcome = None;
        for sentinel in &self.sentinels {
            if outcome.insert(self.ask(sentinel).and_then(Self::connect_to)).is_ok() {
                break;
            }
        }
        outcome.unwrap_or_else(|| Self::connect_to(self.master.clone()))
    }

    fn ask(&self, sentinel: &ConnectionInfo) -> RedisResult<ConnectionInfo> {
        let mut address = self.master.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            let mut connection = open(sentinel.clone(), SENTINEL_PATIENCE)?;
            let found: Option<_> =
                redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(&*host).query(&mut connection)?;
            (*host, *port) = found.ok_or((ErrorKind::Client, "the Sentinel knows no master of that name"))?;
        }
        Ok(self.master.clone().set_addr(address))
    }

    fn connect_to(master: ConnectionInfo) -> RedisResult<(Connection, String)> {
        let mut connection = open(master, PATIENCE)?;
        let info: redis::InfoDict = redis::cmd("INFO").query(&mut connection)?;
        match (info.get::<String>("role").as_deref(), info.get("run_id")) {
            (Some("master"), Some(run)) => Ok((connection, run)),
            _ => Err((ErrorKind::Client, "INFO does not show a master with a run_id").into()),
        }
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.master.addr().fmt(f)
    }
}
