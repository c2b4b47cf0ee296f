//! Serves an engine to network clients, on one `mio` event loop for each core.

#[macro_use]
mod logging;

mod access;
mod backlog;
mod census;
mod client;
mod connection;
mod event_loop;
mod failure;
mod fanout;
mod figures;
mod http;
mod janus;
mod json;
mod listener;
mod options;
mod poll;
mod pressure;
mod protocol;
mod redis;
mod shared;
mod tls;
mod wire;

pub use access::{AccessOptions, Grant, Secret};
pub use options::{EngineOptions, Options, parse_address, parse_duration};

use crate::Engine;
use crate::engine::sys;
use access::Access;
use event_loop::{DOOR, EventLoop};
use listener::Listener;
use pressure::Pressure;
use protocol::Protocol;
use shared::{Door, Shared};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;
use tls::Certificate;

/// The most that publishers may be ahead of the slowest event loop.
const MAX_WINDOW: usize = 8 << 20;

/// A running server. Dropping it sends subscribers what has been pushed, for up to five seconds,
/// and then closes their connections.
pub struct Server {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    addresses: Vec<SocketAddr>,
    urls: Vec<String>,
}

impl Server {
    /// Binds the listeners and starts the event loops.
    pub fn start(engine: &Engine, options: Options) -> io::Result<Self> {
        let access = Access::new(&options.access)?;
        let certificate = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
        let certificate = certificate.map(|(chain, key)| Certificate::load(chain, key)).transpose()?;
        let loops = options.threads.map_or_else(thread::available_parallelism, Ok)?.get();
        let buffer_share = options.buffer_share(loops, engine.config())?;
        let mut listeners = bind(&options, access.has_credentials() || options.access.no_auth)?;
        let addresses: Vec<_> = listeners.iter().filter_map(|listener| listener.address.as_socket()).collect();
        let urls = listeners.iter().map(Listener::url).collect();
        let is_redis = |listener: &&Listener| listener.protocol == Protocol::Redis;
        let port = listeners
            .iter()
            .filter(is_redis)
            .find_map(|listener| listener.address.as_socket())
            .map_or(0, |address| address.port());
        let polls = (0..loops).map(|_| mio::Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let door = |poll: &mio::Poll| Ok(Arc::new(Door::new(mio::Waker::new(poll.registry(), DOOR)?)));
        let doors = polls.iter().map(door).collect::<io::Result<Vec<_>>>()?;
        EventLoop::register(&polls[0], &listeners)?;
        let window = MAX_WINDOW.min(engine.config().max_memory / 16).min(options.max_lag / 8).min(buffer_share / 32);
        let shared = Arc::new(Shared {
            engine: engine.clone(),
            pressure: Pressure::new(window, &doors),
            stopping: false.into(),
            deaf: doors.iter().map(|_| false.into()).collect(),
            open: 0.into(),
            accepted: 0.into(),
            counters: doors.iter().map(|_| Default::default()).collect(),
            started: Instant::now(),
            port,
            access,
            certificate,
            buffer_share,
            options,
            doors,
        });
        let mut server = Self { shared, threads: Vec::new(), addresses, urls };
        let duties: Vec<_> = (0..loops).map(|index| Duty(Arc::clone(&server.shared), index)).collect();
        for (poll, duty) in polls.into_iter().zip(duties) {
            let (index, listeners) = (duty.1, std::mem::take(&mut listeners));
            server.threads.push(sys::spawn_deaf(&format!("tmq-loop-{index}"), move || {
                if let Err(error) = EventLoop::new(index, Arc::clone(&duty.0), poll, listeners).run() {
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

    /// Subscribers that were closed for being too far behind.
    pub fn slow_subscribers(&self) -> u64 {
        self.shared.total(|counters| &counters.slow_subscribers)
    }

    /// Its limits, in words.
    pub fn limits(&self) -> String {
        let Shared { engine, options, buffer_share, .. } = &*self.shared;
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
            size(options.max_lag),
            options.max_connections,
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
    listeners.extend(unix.as_ref().map(|path| Listener::unix(path, "--unix")).transpose()?);
    Ok(listeners)
}

/// One loop's part in the server. With a loop missing, clients would be left waiting, so all go together.
struct Duty(Arc<Shared>, usize);

impl Drop for Duty {
    fn drop(&mut self) {
        self.0.go_deaf(self.1);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.stop();
        self.wait();
    }
}
