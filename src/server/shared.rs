//! What a server's event loops share.

use super::Options;
use super::pressure::Pressure;
use crate::Engine;
use socket2::Socket;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Wake;

pub(super) struct Shared {
    pub(super) engine: Engine,
    pub(super) options: Options,
    pub(super) doors: Vec<Arc<Door>>,
    pub(super) pressure: Pressure,
    pub(super) stopping: AtomicBool,
    pub(super) slow_subscribers: AtomicU64,
}

/// The way to reach one event loop from another thread.
pub(super) struct Door {
    waker: mio::Waker,
    arrivals: Mutex<Vec<Socket>>,
}

impl Door {
    pub(super) fn new(waker: mio::Waker) -> Self {
        Self { waker, arrivals: Mutex::default() }
    }

    pub(super) fn knock(&self) {
        // It fails only if the loop is gone.
        let _ = self.waker.wake();
    }

    pub(super) fn send(&self, socket: Socket) {
        let mut arrivals = self.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
        arrivals.push(socket);
        let first = arrivals.len() == 1;
        drop(arrivals);
        if first {
            self.knock();
        }
    }

    pub(super) fn receive(&self) -> Vec<Socket> {
        std::mem::take(&mut self.arrivals.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Wake for Door {
    fn wake(self: Arc<Self>) {
        self.knock();
    }
}
