//! Finding the backplane, and connecting to it.

use super::PATIENCE;
use super::trouble::{Trouble, is_reset};
use crate::server::config::{BackplaneOptions, Secret, read};
use crate::server::net::read_certified_key;
use redis::io::tcp::TcpSettings;
use redis::{ClientTlsConfig, Connection, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult};
use std::io;
use std::time::Duration;

/// A Sentinel that is silent must not keep us from the next for long.
const SENTINEL_PATIENCE: Duration = Duration::from_millis(300);

pub(super) struct Link {
    master: ConnectionInfo,
    sentinels: Vec<ConnectionInfo>,
    /// The stream, its state, and its checkpoints.
    pub(super) keys: [String; 3],
}

/// No error quotes the URL, because it may have a password.
fn parse(url: Option<&Secret>, flag: &str) -> io::Result<ConnectionInfo> {
    let url = Secret::read(url, None, flag)?.unwrap_or_default();
    let (scheme, rest) = url.split_once("://").unwrap_or(("redis", &url));
    let unusable = || {
        io::Error::other(format!(
            "{flag} must be a URL such as redis://HOST:PORT or rediss://USER:PASSWORD@HOST; \
             in a password, percent-encode / as %2F, ? as %3F, # as %23, % as %25 and a comma as %2C"
        ))
    };
    // Such a URL can be valid, with a part of the password as its host or port.
    let has_raw_password = rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(['/', '?', '#']));
    if has_raw_password && !scheme.contains("unix") {
        return Err(unusable());
    }
    let info = format!("{scheme}://{rest}").into_connection_info().map_err(|_| unusable())?;
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

/// Gives the client certificate, if there is one, to each server that is reached over TLS.
fn add_certificate<'a>(
    options: &BackplaneOptions,
    servers: impl Iterator<Item = &'a mut ConnectionInfo>,
) -> io::Result<()> {
    let Some((chain, key)) = options.client_cert.as_deref().zip(options.client_key.as_deref()) else { return Ok(()) };
    read_certified_key(chain, key, "--backplane-tls")?;
    let (client_cert, client_key) =
        (read(chain, "--backplane-tls-cert")?.into(), read(key, "--backplane-tls-key")?.into());
    let certificates =
        redis::TlsCertificates { client_tls: Some(ClientTlsConfig { client_cert, client_key }), root_cert: None };
    let secure: Vec<_> = servers.filter(|server| matches!(server.addr(), ConnectionAddr::TcpTls { .. })).collect();
    if secure.is_empty() {
        return Err(io::Error::other("--backplane-tls-cert needs a rediss:// URL"));
    }
    for server in secure {
        let client = redis::Client::build_with_tls(server.clone(), certificates.clone()).map_err(io::Error::other)?;
        *server = client.get_connection_info().clone();
    }
    Ok(())
}

fn open(info: ConnectionInfo, patience: Duration) -> RedisResult<Connection> {
    let connection = redis::Client::open(info)?.get_connection_with_timeout(patience)?;
    connection.set_read_timeout(Some(patience))?;
    connection.set_write_timeout(Some(patience))?;
    Ok(connection)
}

impl Link {
    pub(super) fn new(options: &BackplaneOptions) -> io::Result<Self> {
        let mut master = parse(options.url.as_ref(), "--backplane")?;
        let sentinels = options.sentinels.iter().map(|url| parse(Some(url), "--backplane-sentinel"));
        let mut sentinels = sentinels.collect::<io::Result<Vec<_>>>()?;
        if !sentinels.is_empty() && matches!(master.addr(), ConnectionAddr::Unix(_)) {
            return Err(io::Error::other("with --backplane-sentinel, --backplane must be redis[s]://MASTER-NAME"));
        }
        add_certificate(options, sentinels.iter_mut().chain([&mut master]))?;
        let keys = ["stream", "state", "checkpoints"].map(|key| format!("{}:{key}", options.prefix.trim()));
        Ok(Self { master, sentinels, keys })
    }

    /// A connection to the master. If no Sentinel leads to one, a wrong setting is reported before an outage.
    pub(super) fn connect(&self) -> Result<Connection, Trouble> {
        let mut troubles = Vec::new();
        for sentinel in &self.sentinels {
            let master = self.ask(sentinel).map_err(|trouble| trouble.at("--backplane-sentinel", sentinel.addr()));
            match master.and_then(|master| Self::connect_to(&master)) {
                Ok(connection) => return Ok(connection),
                Err(trouble) => troubles.push(trouble),
            }
        }
        troubles
            .into_iter()
            .max_by_key(|trouble| trouble.is_lasting)
            .map_or_else(|| Self::connect_to(&self.master), Err)
    }

    fn ask(&self, sentinel: &ConnectionInfo) -> Result<ConnectionInfo, Trouble> {
        let mut address = self.master.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            let mut connection = open(sentinel.clone(), SENTINEL_PATIENCE)?;
            let found: Option<_> =
                redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(&*host).query(&mut connection)?;
            let unknown =
                || Trouble::lasting(format!("knows no master named {host:?}, which is the HOST of --backplane"));
            (*host, *port) = found.ok_or_else(unknown)?;
        }
        Ok(self.master.clone().set_addr(address))
    }

    fn connect_to(master: &ConnectionInfo) -> Result<Connection, Trouble> {
        let connect = || -> RedisResult<_> {
            let mut connection = open(master.clone(), PATIENCE)?;
            let info: redis::InfoDict = redis::cmd("INFO").arg("replication").query(&mut connection)?;
            Ok((connection, info.get::<String>("role")))
        };
        // A server that refuses our certificate says why and resets the connection. The reset can hide the reason.
        let outcome = std::iter::repeat_with(connect).take(2).find(|outcome| !outcome.as_ref().is_err_and(is_reset));
        match outcome.unwrap_or_else(connect) {
            // It may be about to be promoted.
            Ok((_, Some(role))) if role != "master" => Err(Trouble::passing("is a replica, and not the master")),
            outcome => outcome.map(|(connection, _)| connection).map_err(Trouble::from),
        }
        .map_err(|trouble| trouble.at("--backplane", master.addr()))
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.master.addr().fmt(f)
    }
}
