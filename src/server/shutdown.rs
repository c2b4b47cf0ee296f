//! How a server's threads stop together.
//!
//! 1. Somebody calls [`Shutdown::begin`], or a thread of the server ends.
//! 2. Each event loop stops accepting and reading. It waits for the replies that it still owes, and then says
//!    that its input has stopped.
//! 3. Once all have, no publish can be acknowledged any more. The backplane's threads end, and each loop sends
//!    its subscribers all that was published, and closes them. That has a deadline.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Waker;

pub(crate) struct Shutdown {
    has_begun: AtomicBool,
    /// For each event loop: a way to wake it, and whether its input has stopped.
    loops: Vec<(Waker, AtomicBool)>,
}

impl Shutdown {
    pub(crate) fn new(loops: &[Waker]) -> Self {
        Self { has_begun: false.into(), loops: loops.iter().map(|waker| (waker.clone(), false.into())).collect() }
    }

    pub(crate) fn begin(&self) {
        self.has_begun.store(true, SeqCst);
        self.loops.iter().for_each(|(waker, _)| waker.wake_by_ref());
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }

    pub(crate) fn stop_input(&self, event_loop: usize) {
        if !self.loops[event_loop].1.swap(true, SeqCst) {
            self.begin();
        }
    }

    pub(crate) fn has_all_input_stopped(&self) -> bool {
        self.loops.iter().all(|(_, has_stopped)| has_stopped.load(SeqCst))
    }
}

/// Stops the server when its thread ends, or never starts. With a thread missing, clients would be left waiting.
pub(crate) struct ShutdownGuard {
    shutdown: Arc<Shutdown>,
    /// Which event loop the thread is, if it is one.
    event_loop: Option<usize>,
}

impl ShutdownGuard {
    pub(crate) fn new(shutdown: &Arc<Shutdown>, event_loop: Option<usize>) -> Self {
        Self { shutdown: Arc::clone(shutdown), event_loop }
    }
}

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        self.event_loop.map_or_else(|| self.shutdown.begin(), |index| self.shutdown.stop_input(index));
    }
}
