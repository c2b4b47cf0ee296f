//! What a server's event loops share.

use super::Options;
use super::census::Inquiry;
use super::pressure::Pressure;
use super::protocol::Protocol;
use crate::{Engine, Polled};
use crossbeam_utils::CachePadded;
use socket2::Socket;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::Instant;

pub(super) struct Shared {
    pub(super) engine: Engine,
    pub(super) options: Options,
    /// The port of the first Redis listener, or 0.
    pub(super) port: u16,
    pub(super) started: Instant,
    pub(super) doors: Vec<Arc<Door>>,
    /// One for each loop.
    pub(super) counters: Vec<CachePadded<Counters>>,
    pub(super) pressure: Pressure,
    pub(super) stopping: AtomicBool,
    /// Connections ever accepted. Each takes its number from this.
    pub(super) accepted: AtomicU64,
}

impl Shared {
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
    Connection {
        socket: Socket,
        protocol: Protocol,
        id: u64,
    },
    /// What a connection was waiting for. `wait` tells it from that of an earlier owner of the key.
    News {
        key: usize,
        wait: u64,
        polled: Polled,
    },
    Inquiry(Inquiry),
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
