//! What a server's event loops share.

use super::Options;
use super::access::Access;
use super::backplane::Backplane;
use super::census::Inquiry;
use super::config::Sizes;
use super::event_loop::DOOR;
use super::failure::Outcome;
use super::listener::Arrival;
use super::pressure::Pressure;
use super::tls::Certificate;
use crate::{Engine, Polled, Receipt};
use crossbeam_utils::CachePadded;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::Instant;

/// The most that publishers may be ahead of the slowest event loop.
const MAX_WINDOW: usize = 8 << 20;

pub(super) struct Shared {
    pub(super) engine: Engine,
    pub(super) options: Options,
    pub(super) access: Access,
    pub(super) backplane: Option<Backplane>,
    pub(super) certificate: Option<Certificate>,
    /// Each loop's part of `max_buffers`.
    pub(super) buffer_share: usize,
    pub(super) max_connections: usize,
    /// The port of the first Redis listener, or 0.
    pub(super) port: u16,
    pub(super) started: Instant,
    pub(super) doors: Vec<Arc<Door>>,
    /// One for each loop.
    pub(super) counters: Vec<CachePadded<Counters>>,
    pub(super) pressure: Pressure,
    pub(super) stopping: AtomicBool,
    /// Loops that take no more input, because the server is stopping.
    pub(super) deaf: Vec<AtomicBool>,
    /// Connections that have been accepted and not closed.
    pub(super) open: AtomicUsize,
    /// Connections ever accepted. Each takes its number from this.
    pub(super) accepted: AtomicU64,
}

impl Shared {
    /// Also returns what each loop is to wait on.
    pub(super) fn new(engine: &Engine, options: Options) -> io::Result<(Self, Vec<mio::Poll>)> {
        let certificate = options.tls_cert.as_deref().zip(options.tls_key.as_deref());
        let Sizes { threads, buffer_share, max_connections } = Sizes::new(&options, engine.config())?;
        let polls = (0..threads).map(|_| mio::Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let door = |poll: &mio::Poll| Ok(Arc::new(Door::new(mio::Waker::new(poll.registry(), DOOR)?)));
        let doors = polls.iter().map(door).collect::<io::Result<Vec<_>>>()?;
        let window = MAX_WINDOW
            .min(engine.config().max_memory / 16)
            .min(options.max_lag.unwrap_or(64 << 20) / 8)
            .min(buffer_share / 32);
        let shared = Self {
            engine: engine.clone(),
            access: Access::new(&options.access)?,
            certificate: certificate.map(|(chain, key)| Certificate::load(chain, key)).transpose()?,
            backplane: options.backplane.url.is_some().then(|| Backplane::new(&options.backplane)).transpose()?,
            buffer_share,
            max_connections,
            port: 0,
            started: Instant::now(),
            counters: doors.iter().map(|_| Default::default()).collect(),
            pressure: Pressure::new(window, &doors),
            stopping: false.into(),
            deaf: doors.iter().map(|_| false.into()).collect(),
            open: 0.into(),
            accepted: 0.into(),
            options,
            doors,
        };
        Ok((shared, polls))
    }

    /// Loop `index` takes no more input, and the server is to stop.
    pub(super) fn go_deaf(&self, index: usize) {
        self.deaf[index].store(true, SeqCst);
        self.stop();
    }

    pub(super) fn check_health(&self) -> Outcome {
        self.backplane.as_ref().map_or(Ok(()), Backplane::check_health)
    }

    pub(super) fn is_deaf(&self) -> bool {
        self.deaf.iter().all(|deaf| deaf.load(SeqCst))
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.doors.iter().for_each(|door| door.knock());
    }

    pub(super) fn total(&self, counter: impl Fn(&Counters) -> &Counter) -> u64 {
        self.counters.iter().fold(0, |total, counters| total.wrapping_add(counter(counters).0.load(Relaxed)))
    }
}

#[derive(Default)]
pub(super) struct Counters {
    pub(super) connections: Counter,
    pub(super) subscribed: Counter,
    pub(super) waiting: Counter,
    pub(super) commands: Counter,
    pub(super) deliveries: Counter,
    pub(super) bytes_in: Counter,
    pub(super) bytes_out: Counter,
    pub(super) slow_subscribers: Counter,
    pub(super) refusals: Counter,
    pub(super) turned_away: Counter,
    pub(super) shed: Counter,
    pub(super) panics: Counter,
    pub(super) buffered: Counter,
}

/// Written by one loop, so it needs no atomic addition.
#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(super) fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }

    #[inline]
    pub(super) fn set(&self, value: usize) {
        self.0.store(value as u64, Relaxed);
    }
}

pub(super) enum Mail {
    Connection(Arrival, u64),
    /// What a connection was waiting for. `wait` tells it from that of an earlier owner of the key.
    News {
        key: usize,
        wait: u64,
        polled: Polled,
    },
    /// The outcome of a connection's errand, run by run.
    Receipts {
        key: usize,
        errand: u64,
        receipts: Outcome<Vec<Receipt>>,
    },
    /// The backplane may have lost messages.
    Loss,
    Inquiry(Inquiry),
    /// Has the allocator give back what this thread no longer uses.
    ReturnMemory(fn()),
}

/// The way to reach one event loop from another thread.
pub(super) struct Door {
    waker: mio::Waker,
    mail: Mutex<Vec<Mail>>,
}

impl Door {
    pub(super) fn new(waker: mio::Waker) -> Self {
        Self { waker, mail: Mutex::default() }
    }

    pub(super) fn knock(&self) {
        // It fails only if the loop is gone.
        let _ = self.waker.wake();
    }

    pub(super) fn mail(&self) -> MutexGuard<'_, Vec<Mail>> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn send(&self, item: Mail) {
        let mut mail = self.mail();
        mail.push(item);
        let first = mail.len() == 1;
        drop(mail);
        if first {
            self.knock();
        }
    }
}

impl Wake for Door {
    fn wake(self: Arc<Self>) {
        self.knock();
    }
}
