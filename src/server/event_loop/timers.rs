//! The times that connections are waiting for.

use super::connection::State;
use super::{EventLoop, Stage};
use crate::engine::sys;
use crate::server::failure::Status;
use crate::server::net::{LONGEST_SILENCE, LOOK_AFTER};
use crate::server::session::Cue;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Its protocol's alarm or, once it is closing, the end of its time.
    Alarm,
    /// The end of its token, or of its time to authenticate.
    Expiry,
    Poll,
    /// When its first pending reply is overdue.
    Reply,
    /// When to look whether its client still acknowledges what is written.
    Liveness,
}

const TIMERS: [Timer; 5] = [Timer::Alarm, Timer::Expiry, Timer::Poll, Timer::Reply, Timer::Liveness];

/// One connection's, by `Timer`: nanoseconds since `Timers::start`, which take half the room of an `Instant`.
#[derive(Default)]
pub(super) struct Deadlines([Option<NonZeroU64>; TIMERS.len()]);

impl Deadlines {
    #[inline]
    pub(super) fn has(&self, timer: Timer) -> bool {
        self.0[timer as usize].is_some()
    }
}

pub(super) struct Timers {
    start: Instant,
    /// With the connection's key.
    queue: BTreeSet<(NonZeroU64, usize, Timer)>,
}

impl Timers {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), queue: BTreeSet::new() }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.queue.first().map(|first| self.start + Duration::from_nanos(first.0.get()))
    }
}

impl EventLoop {
    pub(super) fn set_deadline(&mut self, key: usize, timer: Timer, deadline: Option<Instant>) {
        let nanos = deadline.map(|deadline| deadline.saturating_duration_since(self.timers.start).as_nanos());
        let nanos = nanos.map(|nanos| NonZeroU64::MIN.saturating_add(nanos.try_into().unwrap_or(u64::MAX)));
        if let Some(old) = std::mem::replace(&mut self.connections[key].deadlines.0[timer as usize], nanos) {
            self.timers.queue.remove(&(old, key, timer));
        }
        self.timers.queue.extend(nanos.map(|nanos| (nanos, key, timer)));
    }

    pub(super) fn clear_deadlines(&mut self, key: usize) {
        TIMERS.into_iter().for_each(|timer| self.set_deadline(key, timer, None));
    }

    pub(super) fn keep_time(&mut self) {
        while let Some(&(_, key, timer)) = self.timers.queue.first().filter(|_| self.timers.due() <= Some(self.now)) {
            self.set_deadline(key, timer, None);
            let connection = &self.connections[key];
            match (timer, &connection.state) {
                (Timer::Expiry, _) => {
                    let is_token = connection.peer.rights().is_authenticated;
                    let cause = if is_token { "the token has expired" } else { "no credentials came in time" };
                    self.dismiss(key, Some(&Status::Unauthenticated.because(cause)));
                }
                (Timer::Poll, _) => self.interrupt(key, Cue::PollEnded(None)),
                (Timer::Reply, _) => self.check_pending(key),
                (Timer::Liveness, _) => {
                    let wire = &connection.link.wire;
                    if sys::has_unacknowledged(&wire.socket) && !wire.break_if_vanished(LONGEST_SILENCE) {
                        self.set_deadline(key, timer, Some(self.now + LOOK_AFTER));
                    }
                }
                (Timer::Alarm, State::Open(_)) if !matches!(self.stage, Stage::Closing(_)) => {
                    self.interrupt(key, Cue::Alarm)
                }
                (Timer::Alarm, _) => self.end_closing_time(key),
            }
        }
    }
}
