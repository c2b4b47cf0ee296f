//! The options that say where the backplane is.

use crate::server::Secret;
use crate::server::options::parse_size;
use std::path::PathBuf;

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

    /// A client certificate chain in PEM, for a backplane or Sentinel that wants one
    #[arg(long = "backplane-tls-cert", env = "TMQ_BACKPLANE_TLS_CERT", value_name = "PATH", requires_all = ["url", "client_key"])]
    pub client_cert: Option<PathBuf>,

    /// That certificate's private key, in PEM
    #[arg(long = "backplane-tls-key", env = "TMQ_BACKPLANE_TLS_KEY", value_name = "PATH", requires = "client_cert")]
    pub client_key: Option<PathBuf>,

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
