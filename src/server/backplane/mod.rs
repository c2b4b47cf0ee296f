//! Many servers with one order, which a stream in Redis or Valkey decides.
//!
//! A publish goes to the [writer], which adds all that has gathered to the stream as one [entry]. The
//! [follower] of every node reads the stream and pushes to its own engine. The publish is acknowledged
//! when its own node has done so. Nothing is ever sent twice: whatever is in doubt fails.
//!
//! An idle writer adds empty entries. They move every node's time on, and show that the way round works.

mod check;
pub(super) mod entry;
mod follower;
mod link;
mod trouble;
mod writer;

use super::config::BackplaneOptions;
use super::failure::{Failure, Outcome, Status};
use super::shared::{Mail, Shared};
use crate::Receipt;
use crate::engine::replica::Replica;
use crate::engine::sys;
use check::check;
use entry::Batch;
use link::Link;
use redis::{Connection, RedisResult};
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use trouble::Trouble;

/// How long anything waits for the backplane.
const PATIENCE: Duration = Duration::from_secs(1);
/// A large batch has this much more time for each byte.
const TIME_PER_BYTE: Duration = Duration::from_nanos(60);
const HEARTBEAT: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_millis(100);

/// Where the answer to a batch goes.
pub(super) struct Ticket {
    pub(super) event_loop: usize,
    pub(super) key: usize,
    pub(super) errand: u64,
    pub(super) runs: usize,
    pub(super) due: Instant,
}

impl Ticket {
    fn answer(self, server: &Shared, receipts: Outcome<Vec<Receipt>>) {
        server.doors[self.event_loop].send(Mail::Receipts { key: self.key, errand: self.errand, receipts });
    }
}

/// An entry of this node's that has not come back yet.
struct Sent {
    number: u64,
    due: Instant,
    tickets: Vec<Ticket>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<(Ticket, Batch)>,
    sent: VecDeque<Sent>,
    /// Until when the latest entry that came back in time vouches for the backplane.
    healthy_until: Option<Instant>,
    /// The trouble that was logged last, if nothing has come back since.
    trouble: Option<String>,
}

pub(super) struct Backplane {
    link: Link,
    /// Tells this node's entries from the others'.
    node: u64,
    state: Mutex<State>,
    has_work: Condvar,
    /// It has once read the stream to its end, so what comes now is live.
    is_warm: AtomicBool,
}

pub(super) fn time_for(bytes: usize) -> Duration {
    PATIENCE + TIME_PER_BYTE * bytes.try_into().unwrap_or(u32::MAX)
}

pub(super) fn in_doubt() -> Failure {
    Status::Unavailable.because("the backplane did not answer; the message may or may not have been stored")
}

fn away() -> Failure {
    Status::Unavailable.because("the backplane is unavailable")
}

impl Backplane {
    /// Fails if the backplane is there and a setting is wrong. One that is away may yet come.
    pub(super) fn new(options: &BackplaneOptions) -> io::Result<Self> {
        let link = Link::new(options)?;
        match link.connect().and_then(|mut connection| check(&link, &mut connection)) {
            Err(trouble) if trouble.is_lasting => return Err(io::Error::other(trouble.text)),
            Ok(Some(max_memory)) if max_memory / 2 < options.max_size => log::warn!(
                "the backplane's maxmemory is less than twice --backplane-max-size; publishes fail while it is full"
            ),
            _ => {}
        }
        let node = RandomState::new().hash_one(std::process::id());
        Ok(Self { link, node, state: Mutex::default(), has_work: Condvar::new(), is_warm: false.into() })
    }

    /// Starts its threads, and waits until the node has its history or has met trouble.
    pub(super) fn start(
        &self,
        server: &Arc<Shared>,
        replica: Replica,
        threads: &mut Vec<JoinHandle<()>>,
    ) -> io::Result<()> {
        let (for_writer, for_follower) = (super::Duty::helper(server), super::Duty::helper(server));
        threads.push(sys::spawn_without_signals("tmq-writer", move || writer::run(for_writer.server()))?);
        threads
            .push(sys::spawn_without_signals("tmq-follower", move || follower::run(for_follower.server(), replica))?);
        while !self.is_warm.load(SeqCst) && self.state().trouble.is_none() && !server.stopping.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn check_health(&self) -> Outcome {
        self.state().healthy_until.filter(|&end| Instant::now() < end).map(drop).ok_or_else(away)
    }

    /// Before that, a subscriber would take history for news.
    pub(super) fn check_warm(&self) -> Outcome {
        self.is_warm.load(SeqCst).then_some(()).ok_or_else(away)
    }

    /// The ticket's loop is sent `Mail::Receipts`, unless it is overdue first.
    pub(super) fn submit(&self, server: &Shared, ticket: Ticket, batch: Batch) {
        if let Err(failure) = self.check_health() {
            return ticket.answer(server, Err(failure));
        }
        self.state().queue.push_back((ticket, batch));
        self.has_work.notify_one();
    }

    /// A backplane that was away at the start is checked when it comes. A node that works is not stopped by a check.
    fn connect(&self) -> Result<Connection, Trouble> {
        let mut connection = self.link.connect()?;
        if !self.is_warm.load(SeqCst) {
            check(&self.link, &mut connection)?;
        }
        Ok(connection)
    }

    fn note_trouble(&self, server: &Shared, trouble: Trouble) {
        let mut state = self.state();
        state.healthy_until = None;
        state.queue.drain(..).for_each(|(ticket, _)| ticket.answer(server, Err(away())));
        if state.trouble.as_ref().is_none_or(|logged| trouble.is_lasting && *logged != trouble.text) {
            log_limited!(Error, "the backplane is unavailable: {}", trouble.text);
            state.trouble = Some(trouble.text);
        }
    }

    /// Entry `number` of this node has been pushed. Returns who waits for it.
    fn came_back(&self, number: u64) -> Vec<Ticket> {
        let (mut state, now) = (self.state(), Instant::now());
        let Some(sent) = state.sent.iter().position(|sent| sent.number == number).and_then(|at| state.sent.remove(at))
        else {
            return Vec::new();
        };
        if now < sent.due {
            state.healthy_until = Some(now + PATIENCE + 2 * HEARTBEAT);
            self.is_warm.store(true, SeqCst);
            if state.trouble.take().is_some() {
                log_limited!(Info, "the backplane at {} is available", self.link);
            }
        }
        sent.tickets
    }
}

/// Runs `work` on one connection after another, until the server has stopped. `work` says when it has
/// got anywhere. A connection that did is replaced at once, and that alone is no trouble.
fn stay_connected(server: &Shared, mut work: impl FnMut(Connection, &mut bool) -> RedisResult<()>) {
    while let Some(backplane) = while_needed(server) {
        let mut has_worked = false;
        let outcome = backplane.connect().and_then(|connection| {
            work(connection, &mut has_worked).map_err(|error| Trouble::from(error).at("--backplane", &backplane.link))
        });
        if let (Err(error), false, Some(_)) = (outcome, has_worked, while_needed(server)) {
            backplane.note_trouble(server, error);
            std::thread::sleep(RETRY);
        }
    }
}

/// The backplane of a server whose threads call this, until all of its loops have stopped taking input.
fn while_needed(server: &Shared) -> Option<&Backplane> {
    server.backplane.as_ref().filter(|_| !server.is_deaf())
}
