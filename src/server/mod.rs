//! Serves an engine to network clients, on one `mio` event loop for each core.

mod backlog;
mod census;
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
mod wire;

pub use options::{EngineOptions, Options, parse_address, parse_duration};

use crate::Engine;
use crate::engine::sys;
use event_loop::{DOOR, EventLoop};
use listener::Listener;
use pressure::Pressure;
use protocol::Protocol;
use shared::{Door, Shared};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Instant;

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
        let mut listeners = bind(&options)?;
        let addresses: Vec<_> = listeners.iter().filter_map(|listener| listener.address.as_socket()).collect();
        let urls = listeners.iter().map(Listener::url).collect();
        let is_redis = |listener: &&Listener| listener.protocol == Protocol::Redis;
        let port = listeners
            .iter()
            .filter(is_redis)
            .find_map(|listener| listener.address.as_socket())
            .map_or(0, |address| address.port());
        let loops = options.threads.map_or_else(thread::available_parallelism, Ok)?.get();
        let polls = (0..loops).map(|_| mio::Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let door = |poll: &mio::Poll| Ok(Arc::new(Door::new(mio::Waker::new(poll.registry(), DOOR)?)));
        let doors = polls.iter().map(door).collect::<io::Result<Vec<_>>>()?;
        EventLoop::register(&polls[0], &listeners)?;
        let window = MAX_WINDOW.min(engine.config().max_memory / 16).min(options.max_lag / 8);
        let shared = Arc::new(Shared {
            engine: engine.clone(),
            pressure: Pressure::new(window, &doors),
            stopping: false.into(),
            accepted: 0.into(),
            counters: doors.iter().map(|_| Default::default()).collect(),
            started: Instant::now(),
            port,
            options,
            doors,
        });
        let mut server = Self { shared, threads: Vec::new(), addresses, urls };
        for (index, poll) in polls.into_iter().enumerate() {
            let (shared, listeners) = (Arc::clone(&server.shared), std::mem::take(&mut listeners));
            server.threads.push(sys::spawn_deaf(&format!("tmq-loop-{index}"), move || {
                // A server with a loop missing would leave its clients waiting, so all go together.
                let _stop = StopAll(&shared);
                if let Err(error) = EventLoop::new(index, Arc::clone(&shared), poll, listeners).run() {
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

    /// Blocks for as long as the server runs, which is until an event loop fails.
    pub fn wait(&mut self) {
        self.threads.drain(..).for_each(sys::join_unless_current);
    }
}

fn bind(options: &Options) -> io::Result<Vec<Listener>> {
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
            listeners.push(Listener::tcp(address, protocol, flag)?);
        }
    }
    listeners.extend(unix.as_ref().map(|path| Listener::unix(path, "--unix")).transpose()?);
    Ok(listeners)
}

struct StopAll<'a>(&'a Shared);

impl Drop for StopAll<'_> {
    fn drop(&mut self) {
        self.0.stopping.store(true, SeqCst);
        self.0.doors.iter().for_each(|door| door.knock());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(StopAll(&self.shared));
        self.wait();
    }
}
