//! How other threads reach an event loop.

use super::queries::Gathering;
use crate::server::net::Arrival;
use crate::server::session::{Answer, Service};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

pub(crate) enum Mail {
    /// With its id.
    Connection(Arrival<&'static Service>, u64),
    Answer(Address, Answer),
    Query(Arc<Gathering>),
    /// Has the allocator give back what this thread no longer uses.
    ReturnMemory(fn()),
}

/// A pending reply. The connection's id tells it from a later owner of the key.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(super) key: usize,
    pub(super) id: u64,
    pub(super) number: u64,
}

pub(crate) struct Mailbox {
    waker: mio::Waker,
    mail: Mutex<Vec<Mail>>,
}

impl Mailbox {
    pub(super) fn new(waker: mio::Waker) -> Self {
        Self { waker, mail: Mutex::default() }
    }

    fn mail(&self) -> MutexGuard<'_, Vec<Mail>> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn send(self: &Arc<Self>, item: Mail) {
        let mut mail = self.mail();
        mail.push(item);
        let is_first = mail.len() == 1;
        drop(mail);
        if is_first {
            self.wake_by_ref();
        }
    }

    pub(super) fn take(&self) -> Vec<Mail> {
        std::mem::take(&mut self.mail())
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // It fails only if the loop is gone.
        let _ = self.waker.wake();
    }
}
