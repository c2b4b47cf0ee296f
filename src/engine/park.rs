//! Blocking the calling thread until it is woken or its time is up.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Looks for news this many times before sleeping, with [`PAUSES`] in between: some 20 µs in all.
const SPINS: u32 = 24;
/// Long enough that a looking reader leaves the pusher its cache lines most of the time.
const PAUSES: u32 = 32;

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Calls `arrange` with a waker that ends this thread's [`Deadline::park`].
pub(crate) fn with_waker<T>(arrange: impl FnOnce(&Waker) -> T) -> T {
    arrange(&Arc::new(Unparker(thread::current())).into())
}

pub(crate) struct Deadline {
    timeout: Option<Duration>,
    /// Read only once there is a need to wait.
    started: Option<Instant>,
    spins: u32,
}

impl Deadline {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, started: None, spins: 0 }
    }

    fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        Some(timeout.saturating_sub(self.started.get_or_insert_with(Instant::now).elapsed()))
    }

    pub(crate) fn has_passed(&mut self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// Waits a moment without sleeping. Returns false once that is no longer worth it.
    pub(crate) fn spin(&mut self) -> bool {
        if self.spins == SPINS {
            return false;
        }
        self.spins += 1;
        (0..PAUSES).for_each(|_| std::hint::spin_loop());
        true
    }

    /// May return early.
    pub(crate) fn park(&mut self) {
        self.left().map_or_else(thread::park, thread::park_timeout);
    }
}
