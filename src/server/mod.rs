//! Serves an engine to network clients, on one `mio` event loop for each core.

#[macro_use]
mod logging;

mod access;
mod backlog;
mod backplane;
mod census;
mod client;
mod config;
mod connection;
mod errand;
mod event_loop;
mod failure;
mod fanout;
mod figures;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod http;
mod janus;
mod json;
mod listener;
mod liveness;
mod log_queue;
mod poll;
mod pressure;
mod protocol;
mod redis;
mod shared;
mod tls;
mod wire;

pub use access::Grant;
pub use config::{
    AccessOptions, BackplaneOptions, EngineOptions, Options, Secret, ignore_empty_lists, parse_address, parse_duration,
};
pub(crate) use log_queue::DROPPED_LOG_LINES;
pub use log_queue::LogQueue;
pub use tls::explain_tls_error;

use crate::engine::replica::Replica;
use crate::engine::sys;
use crate::{Config, Engine};
use event_loop::EventLoop;
use listener::Listener;
use protocol::Protocol;
use shared::Shared;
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
        let doors = self.shared.doors.clone();
        let _ = self.shared.engine.shared().after_shrinking.set(Box::new(move || {
            collect();
            doors.iter().for_each(|door| door.send(shared::Mail::ReturnMemory(collect)));
        }));
    }

    fn launch(engine: &Engine, options: Options, replica: Option<Replica>) -> io::Result<Self> {
        let (mut shared, polls) = Shared::new(engine, options)?;
        let mut listeners = bind(&shared.options, shared.access.has_credentials() || shared.options.access.no_auth)?;
        EventLoop::register(&polls[0], &listeners)?;
        let addresses: Vec<_> = listeners.iter().filter_map(|listener| listener.address.as_socket()).collect();
        let urls = listeners.iter().map(Listener::url).collect();
        shared.port =
            addresses.first().filter(|_| listeners[0].protocol == Protocol::Redis).map_or(0, SocketAddr::port);
        let (shared, loops) = (Arc::new(shared), polls.len());
        let mut server = Self { shared, threads: Vec::new(), addresses, urls };
        let duties: Vec<_> = (0..loops).map(|index| Duty(Arc::clone(&server.shared), Some(index))).collect();
        if let Some((backplane, replica)) = server.shared.backplane.as_ref().zip(replica) {
            backplane.start(&server.shared, replica, &mut server.threads)?;
        }
        for (index, (poll, duty)) in polls.into_iter().zip(duties).enumerate() {
            let listeners = std::mem::take(&mut listeners);
            server.threads.push(sys::spawn_without_signals(&format!("tmq-loop-{index}"), move || {
                if let Err(error) = EventLoop::new(index, Arc::clone(duty.server()), poll, listeners).run() {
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
        self.shared.doors.len()
    }

    /// The port of its first TCP listener, or 0.
    pub fn port(&self) -> u16 {
        self.addresses.first().map_or(0, SocketAddr::port)
    }

    /// Its limits, in words.
    pub fn limits(&self) -> String {
        let Shared { engine, options, buffer_share, max_connections, .. } = &*self.shared;
        let size = |bytes: usize| match bytes.trailing_zeros() {
            20.. => format!("{}MiB", bytes >> 20),
            10.. => format!("{}KiB", bytes >> 10),
            _ => bytes.to_string(),
        };
        format!(
            "max-age={:?} max-memory={} max-buffers={} max-message={} max-lag={} max-connections={} max-subscriptions={}",
            engine.config().max_age,
            size(engine.config().max_memory),
            size(buffer_share * self.threads()),
            size(engine.config().max_message),
            size(options.max_lag.unwrap_or(64 << 20)),
            max_connections,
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
        self.0.stop();
    }

    /// Reads the certificate and its key again, for new connections. If that fails, the old ones stay.
    pub fn reload(&self) -> io::Result<()> {
        self.0.certificate.as_ref().ok_or_else(|| io::Error::other("there is no --tls-cert"))?.reload()
    }
}

fn bind(options: &Options, may_leave_loopback: bool) -> io::Result<Vec<Listener>> {
    let Options { listen, http, janus, unix, .. } = options;
    let none_named = listen.is_empty() && http.is_empty() && janus.is_empty() && unix.is_none();
    let mut listeners = Vec::new();
    for (named, protocol, flag, default_port) in [
        (listen, Protocol::Redis, "--listen", Some(6379)),
        (http, Protocol::Http, "--http", Some(8080)),
        (janus, Protocol::Janus, "--janus", None),
    ] {
        let default = default_port.filter(|_| none_named).map(|port| (Ipv4Addr::LOCALHOST, port).into());
        for address in named.iter().copied().chain(default) {
            if !may_leave_loopback && !address.ip().to_canonical().is_loopback() {
                return Err(io::Error::other(format!(
                    "{flag} {address} is not loopback, and anyone who reaches it could publish and subscribe; \
                     set --password, --jwt-secret or --jwt-public-key, or accept that with --no-auth"
                )));
            }
            let mut listener = Listener::tcp(address, protocol, flag)?;
            listener.has_tls = options.tls_cert.is_some() && protocol != Protocol::Janus;
            listeners.push(listener);
        }
    }
    listeners.extend(unix.as_ref().map(|path| Listener::unix(path, options.unix_mode, "--unix")).transpose()?);
    if options.tls_cert.is_some() && !listeners.iter().any(|listener| listener.has_tls) {
        return Err(io::Error::other("--tls-cert needs --listen or --http; the Unix socket and Janus have no TLS"));
    }
    let is_for_http = !options.allow_origin.is_empty() || !options.allow_host.is_empty();
    if is_for_http && http.is_empty() && !none_named {
        log::warn!("--allow-origin and --allow-host have no effect without --http");
    }
    Ok(listeners)
}

/// One thread's part in the server, and which loop it is, if it is one. With a thread missing,
/// clients would be left waiting, so all go together.
struct Duty(Arc<Shared>, Option<usize>);

impl Duty {
    fn helper(server: &Arc<Shared>) -> Self {
        Self(Arc::clone(server), None)
    }

    fn server(&self) -> &Arc<Shared> {
        &self.0
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        self.1.map_or_else(|| self.0.stop(), |index| self.0.go_deaf(index));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stop();
        self.wait();
    }
}
