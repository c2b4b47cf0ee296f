//! Serves an engine to network clients, on one `mio` event loop for each core.
//!
//! Each folder imports only those after it in this list, which `make lint` checks:
//!
//! | Folder | Job |
//! |---|---|
//! | `protocol` | Turns bytes into calls and back. It imports only `session`. |
//! | `event_loop` | Sockets, turns and timers, and fair shares of reading and writing |
//! | `session` | What a protocol may do, with the checks of rights and limits |
//! | `delivery` | Subscriptions, frames and outboxes |
//! | `sequencer` | Gives a publish its place and its receipt, here or on the backplane |
//! | `access`, `net`, `observe`, `config` | Credentials, sockets and TLS, logs and metrics, and settings |

#[macro_use]
mod observe;

mod access;
mod config;
mod delivery;
mod event_loop;
mod failure;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod net;
mod protocol;
mod sequencer;
mod session;
mod shutdown;
#[cfg(test)]
mod tests;

pub use access::Grant;
pub use config::{
    AccessOptions, BackplaneOptions, EngineOptions, Options, Secret, ignore_empty_lists, parse_address, parse_duration,
};
pub use net::explain_tls_error;
pub(crate) use observe::DROPPED_LOG_LINES;
pub use observe::LogQueue;

use crate::engine::replica::Replica;
use crate::engine::sys;
use crate::{Config, Engine};
use event_loop::{EventLoop, Mail, Shared};
use net::Listener;
use session::{Service, Services};
use shutdown::ShutdownGuard;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;

/// A running server. Dropping it sends subscribers what has been pushed, for up to five seconds,
/// and then closes their connections.
pub struct Server {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    addresses: Vec<SocketAddr>,
    urls: Vec<String>,
}

impl Server {
    /// Serves an engine that the program uses too.
    pub fn start(engine: &Engine, options: Options) -> io::Result<Self> {
        if options.backplane.url.is_some() {
            let cause = "--backplane is only for `tmq serve`: a push in this process would bypass the shared order";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        Self::launch(engine, options, None)
    }

    /// Serves an engine of its own, which may follow a backplane.
    pub fn standalone(config: Config, options: Options) -> io::Result<Self> {
        if options.backplane.url.is_none() {
            return Self::start(&Engine::new(config).map_err(io::Error::other)?, options);
        }
        let replica = Replica::new(config).map_err(io::Error::other)?;
        Self::launch(&replica.engine.clone(), options, Some(replica))
    }

    /// Has each of the server's threads call `collect` after much history has been freed. It is for an
    /// allocator that gives memory back only when asked, as mimalloc does. An engine takes one such function.
    pub fn return_memory_with(&self, collect: fn()) {
        let mailboxes = self.shared.mailboxes.clone();
        let _ = self.shared.services.engine.shared().after_shrinking.set(Box::new(move || {
            collect();
            mailboxes.iter().for_each(|mailbox| mailbox.send(Mail::ReturnMemory(collect)));
        }));
    }

    fn launch(engine: &Engine, options: Options, replica: Option<Replica>) -> io::Result<Self> {
        let (mut shared, polls) = Shared::new(engine, options)?;
        let Services { options, access, port, .. } = &mut shared.services;
        let mut listeners = bind(options, access.has_credentials() || options.access.no_auth)?;
        EventLoop::register(&polls[0], &listeners)?;
        let addresses: Vec<_> = listeners.iter().filter_map(|listener| listener.address.as_socket()).collect();
        let urls = listeners.iter().map(|listener| listener.url(listener.service.scheme)).collect();
        let is_redis = std::ptr::eq(listeners[0].service, &protocol::REDIS);
        *port = addresses.first().filter(|_| is_redis).map_or(0, SocketAddr::port);
        let mut server = Self { shared: Arc::new(shared), threads: Vec::new(), addresses, urls };
        let Services { shutdown, sequencer, .. } = &server.shared.services;
        let guards = Vec::from_iter((0..polls.len()).map(|index| ShutdownGuard::new(shutdown, Some(index))));
        replica.map_or(Ok(()), |replica| sequencer.follow(replica, &mut server.threads))?;
        for (index, (poll, guard)) in polls.into_iter().zip(guards).enumerate() {
            let (shared, listeners) = (Arc::clone(&server.shared), std::mem::take(&mut listeners));
            server.threads.push(sys::spawn_without_signals(&format!("tmq-loop-{index}"), move || {
                let _guard = guard;
                if let Err(error) = EventLoop::new(index, shared, poll, listeners).run() {
                    log::error!("the server is stopping, because an event loop failed: {error}");
                }
            })?);
        }
        Ok(server)
    }

    /// Every listener, as in `redis://127.0.0.1:6379`.
    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    /// Its TCP listeners, those for Redis first and then those for HTTP. A port of 0 has been replaced by the real one.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// How many event loops it runs.
    pub fn threads(&self) -> usize {
        self.shared.mailboxes.len()
    }

    /// The port of its first TCP listener, or 0.
    pub fn port(&self) -> u16 {
        self.addresses.first().map_or(0, SocketAddr::port)
    }

    /// Its limits, in words.
    pub fn limits(&self) -> String {
        let services @ Services { engine, options, sizes, .. } = &self.shared.services;
        let size = |bytes: usize| match bytes.trailing_zeros() {
            20.. => format!("{}MiB", bytes >> 20),
            10.. => format!("{}KiB", bytes >> 10),
            _ => bytes.to_string(),
        };
        format!(
            "max-age={:?} max-memory={} max-buffers={} max-message={} max-lag={} max-connections={} max-subscriptions={}",
            engine.config().max_age,
            size(engine.config().max_memory),
            size(services.max_buffers()),
            size(engine.config().max_message),
            options.max_lag.map_or("none".into(), size),
            sizes.max_connections,
            options.max_subscriptions
        )
    }

    /// A way for another thread to stop it, or to have it reload.
    pub fn remote(&self) -> Remote {
        Remote(Arc::clone(&self.shared))
    }

    /// Blocks for as long as the server runs, which is until it is stopped or an event loop fails.
    pub fn wait(&mut self) {
        self.threads.drain(..).for_each(sys::join_unless_current);
    }
}

/// Controls a [`Server`] from another thread.
pub struct Remote(Arc<Shared>);

impl Remote {
    /// Has the server stop, as dropping it would. It does not wait.
    pub fn stop(&self) {
        self.0.services.shutdown.begin();
    }

    /// Reads the certificate and its key again, for new connections. If that fails, the old ones stay.
    pub fn reload(&self) -> io::Result<()> {
        self.0.certificate.as_ref().ok_or_else(|| io::Error::other("there is no --tls-cert"))?.reload()
    }
}

fn bind(options: &Options, may_leave_loopback: bool) -> io::Result<Vec<Listener<&'static Service>>> {
    let Options { http, unix, .. } = options;
    let none_named = protocol::TABLE.iter().all(|entry| (entry.addresses)(options).is_empty()) && unix.is_none();
    let mut listeners = Vec::new();
    for protocol::Entry { service, flag, addresses, default_port, has_tls } in protocol::TABLE {
        let default = default_port.filter(|_| none_named).map(|port| (Ipv4Addr::LOCALHOST, port).into());
        for address in addresses(options).iter().copied().chain(default) {
            if !may_leave_loopback && !address.ip().to_canonical().is_loopback() {
                return Err(io::Error::other(format!(
                    "{flag} {address} is not loopback, and anyone who reaches it could publish and subscribe; \
                     set --password, --jwt-secret or --jwt-public-key, or accept that with --no-auth"
                )));
            }
            let mut listener = Listener::tcp(address, service, flag)?;
            listener.has_tls = options.tls_cert.is_some() && has_tls;
            listeners.push(listener);
        }
    }
    listeners.extend(
        unix.as_ref().map(|path| Listener::unix(path, options.unix_mode, &protocol::REDIS, "--unix")).transpose()?,
    );
    if options.tls_cert.is_some() && !listeners.iter().any(|listener| listener.has_tls) {
        return Err(io::Error::other("--tls-cert needs --listen or --http; the Unix socket and Janus have no TLS"));
    }
    let is_for_http = !options.allow_origin.is_empty() || !options.allow_host.is_empty();
    if is_for_http && http.is_empty() && !none_named {
        log::warn!("--allow-origin and --allow-host have no effect without --http");
    }
    Ok(listeners)
}

impl Drop for Server {
    fn drop(&mut self) {
        self.remote().stop();
        self.wait();
    }
}
