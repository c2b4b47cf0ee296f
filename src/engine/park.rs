//! How a thread waits for messages: spinning, sleeping, and pacing itself.

use super::sys;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

/// How long to look for news before sleeping. Waking a sleeper takes about as long.
const SPIN: Duration = Duration::from_micros(20);
/// The time between looks, which leaves the pusher its cache lines for a few messages.
const PAUSE: Duration = Duration::from_nanos(500);

/// Not `thread::park`, whose token belongs to the host, and whose handle a C thread never frees.
#[derive(Default)]
struct Woken(AtomicU32);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(1, SeqCst);
        sys::futex_wake(&self.0);
    }
}

pub(crate) struct Deadline {
    timeout: Option<Duration>,
    /// Read only once there is a need to wait.
    started: Option<Instant>,
}

impl Deadline {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, started: None }
    }

    fn elapsed(&mut self) -> Duration {
        self.started.get_or_insert_with(Instant::now).elapsed()
    }

    #[inline]
    pub(crate) fn has_passed(&mut self) -> bool {
        self.timeout.is_some_and(|timeout| timeout.is_zero() || self.elapsed() >= timeout)
    }

    /// Waits a moment without sleeping. Returns false once that is no longer worth it.
    pub(crate) fn spin(&mut self) -> bool {
        let until = self.elapsed() + PAUSE;
        while until < SPIN && self.elapsed() < until {
            std::hint::spin_loop();
        }
        until < SPIN
    }

    /// Sleeps if `arrange`, given a waker, says so. May return early.
    pub(crate) fn sleep(&mut self, arrange: impl FnOnce(&Waker) -> bool) {
        let woken = Arc::<Woken>::default();
        if arrange(&Arc::clone(&woken).into()) {
            sys::futex_wait(&woken.0, 0, self.timeout.map(|timeout| timeout.saturating_sub(self.elapsed())));
        }
    }
}

/// Keeps a reader off the heels of a busy pusher.
///
/// Each look at the end of a log takes cache lines from the pusher, which then runs at a fraction of
/// its speed. So a reader that keeps finding a little looks less often, and finds more.
#[derive(Default)]
pub(crate) struct Pace {
    /// Consecutive looks that found something, but not all that they could take.
    streak: u32,
    last: Option<Instant>,
}

impl Pace {
    const INTERVAL: Duration = Duration::from_micros(10);

    #[inline]
    pub(crate) fn before_looking(&self) {
        while self.last.is_some_and(|last| last.elapsed() < Self::INTERVAL) {
            std::hint::spin_loop();
        }
    }

    #[inline]
    pub(crate) fn after_finding(&mut self, found: usize, limit: usize) {
        if found == 0 {
            self.streak = 0;
        } else if found < limit {
            self.streak = self.streak.saturating_add(1);
        }
        self.last = (self.streak > 2 && found < limit).then(Instant::now);
    }
}
