//! Many servers with one order, which a stream in Redis or Valkey decides.
//!
//! A publish goes to the [writer], which adds all that has gathered to the stream as one [entry]. The
//! [follower] of every node reads the stream and pushes to its own engine. The publish is acknowledged
//! when its own node has done so. Nothing is ever sent twice: whatever is in doubt fails.
//!
//! An idle writer adds empty entries. They move every node's time on, and show that the way round works.
//! Every entry also says how far its sender has delivered, for the other nodes' [back-pressure](credit).

mod check;
mod credit;
mod entry;
mod follower;
mod link;
mod trouble;
mod writer;

pub(crate) use entry::Batch;

use super::{Callback, Pressure};
use crate::Engine;
use crate::engine::replica::Replica;
use crate::engine::sys;
use crate::server::config::BackplaneOptions;
use crate::server::failure::{Failure, Outcome, Status};
use crate::server::shutdown::{Shutdown, ShutdownGuard};
use check::check;
use credit::Credit;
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

/// Who waits for a batch.
struct Ticket {
    callback: Callback,
    runs: usize,
    due: Instant,
}

/// An entry of this node's that has not come back yet.
struct Sent {
    number: u64,
    due: Instant,
    bytes: usize,
    tickets: Vec<Ticket>,
}

impl Sent {
    fn fail(self, failure: &Failure) {
        self.tickets.into_iter().for_each(|ticket| (ticket.callback)(Err(failure.clone())));
    }
}

struct State {
    queue: VecDeque<(Ticket, Batch)>,
    queued_bytes: usize,
    sent: VecDeque<Sent>,
    credit: Credit,
    /// When the follower last had more to do than it could. Nothing is overdue for that reason.
    busy_at: Option<Instant>,
    /// Until when the latest entry that came back in time vouches for the backplane.
    healthy_until: Option<Instant>,
    /// The trouble that was logged last, if nothing has come back since.
    trouble: Option<String>,
}

impl State {
    fn deadline(&self, due: Instant) -> Instant {
        self.busy_at.map_or(due, |busy| due.max(busy + PATIENCE))
    }

    fn is_healthy(&self, now: Instant) -> bool {
        self.healthy_until.is_some_and(|end| now < self.deadline(end))
    }
}

pub(super) struct Backplane {
    engine: Engine,
    pressure: Arc<Pressure>,
    shutdown: Arc<Shutdown>,
    max_size: usize,
    link: Link,
    /// Tells this node's entries from the others'.
    node: u64,
    state: Mutex<State>,
    has_work: Condvar,
    /// It has once read the stream to its end, so what comes now is live.
    is_warm: AtomicBool,
}

/// How long a batch may take to come back.
pub(crate) fn time_for(bytes: usize) -> Duration {
    PATIENCE + TIME_PER_BYTE * bytes.try_into().unwrap_or(u32::MAX)
}

pub(crate) fn in_doubt() -> Failure {
    Status::Unavailable.because("the backplane did not answer; the message may or may not have been stored")
}

fn away() -> Failure {
    Status::Unavailable.because("the backplane is unavailable")
}

impl Backplane {
    /// Fails if the backplane is there and a setting is wrong. One that is away may yet come.
    pub(super) fn new(
        engine: &Engine,
        options: &BackplaneOptions,
        pressure: &Arc<Pressure>,
        shutdown: &Arc<Shutdown>,
    ) -> io::Result<Self> {
        let link = Link::new(options)?;
        match link.connect().and_then(|mut connection| check(&link, &mut connection)) {
            Err(trouble) if trouble.is_lasting => return Err(io::Error::other(trouble.text)),
            Ok(Some(max_memory)) if max_memory / 2 < options.max_size => log::warn!(
                "the backplane's maxmemory is less than twice --backplane-max-size; publishes fail while it is full"
            ),
            _ => {}
        }
        let node = RandomState::new().hash_one(std::process::id());
        let state = State {
            queue: VecDeque::new(),
            queued_bytes: 0,
            sent: VecDeque::new(),
            credit: Credit::new(options.max_size),
            busy_at: None,
            healthy_until: None,
            trouble: None,
        };
        Ok(Self {
            engine: engine.clone(),
            pressure: Arc::clone(pressure),
            shutdown: Arc::clone(shutdown),
            max_size: options.max_size,
            link,
            node,
            state: state.into(),
            has_work: Condvar::new(),
            is_warm: false.into(),
        })
    }

    /// Starts its threads, and waits until the node has its history or has met trouble.
    pub(super) fn start(self: &Arc<Self>, replica: Replica, threads: &mut Vec<JoinHandle<()>>) -> io::Result<()> {
        let mut spawn = |name, run: Box<dyn FnOnce(&Self) + Send>| {
            let (backplane, guard) = (Arc::clone(self), ShutdownGuard::new(&self.shutdown, None));
            let thread = sys::spawn_without_signals(name, move || {
                let _guard = guard;
                run(&backplane);
            });
            thread.map(|thread| threads.push(thread))
        };
        spawn("tmq-writer", Box::new(writer::run))?;
        spawn("tmq-follower", Box::new(|backplane| follower::run(backplane, replica)))?;
        while !self.is_warm.load(SeqCst) && self.state().trouble.is_none() && !self.shutdown.has_begun() {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn check_health(&self) -> Outcome {
        self.state().is_healthy(Instant::now()).then_some(()).ok_or_else(away)
    }

    pub(super) fn check_warm(&self) -> Outcome {
        self.is_warm.load(SeqCst).then_some(()).ok_or_else(away)
    }

    pub(super) fn submit(&self, batch: Batch, due: Instant, callback: Callback) {
        let (mut state, now) = (self.state(), Instant::now());
        if !state.is_healthy(now) {
            return callback(Err(away()));
        }
        state.queued_bytes += batch.bytes.len();
        state.queue.push_back((Ticket { callback, runs: batch.runs, due }, batch));
        self.update_pressure(&mut state, now);
    }

    pub(super) fn flush(&self) {
        self.has_work.notify_one();
    }

    pub(super) fn deadline(&self, due: Instant) -> Instant {
        self.state().deadline(due)
    }

    /// Publishers wait while a window of their bytes is on its way, or some node is too far behind.
    fn update_pressure(&self, state: &mut State, now: Instant) {
        let on_its_way = state.queued_bytes + state.sent.iter().map(|sent| sent.bytes).sum::<usize>();
        self.pressure.set_backplane_full(on_its_way > self.pressure.window || state.credit.is_exhausted(now));
    }

    /// Its threads run until all event loops have stopped taking input.
    fn is_needed(&self) -> bool {
        !self.shutdown.has_all_input_stopped()
    }

    /// A backplane that was away at the start is checked when it comes. A node that works is not stopped by a check.
    fn connect(&self) -> Result<Connection, Trouble> {
        let mut connection = self.link.connect()?;
        if !self.is_warm.load(SeqCst) {
            check(&self.link, &mut connection)?;
        }
        Ok(connection)
    }

    fn note_trouble(&self, trouble: Trouble) {
        let mut state = self.state();
        state.healthy_until = None;
        state.queue.drain(..).for_each(|(ticket, _)| (ticket.callback)(Err(away())));
        state.queued_bytes = 0;
        // Publishers must get to their refusals.
        self.pressure.set_backplane_full(false);
        if state.trouble.as_ref().is_none_or(|logged| trouble.is_lasting && *logged != trouble.text) {
            log_limited!(Error, "the backplane is unavailable: {}", trouble.text);
            state.trouble = Some(trouble.text);
        }
    }

    /// Entry `number` of this node has been pushed. Returns who waits for it.
    fn came_back(&self, number: u64) -> Vec<Ticket> {
        let (mut state, now) = (self.state(), Instant::now());
        // The stream has a node's entries in order, so the earlier ones are lost.
        while let Some(lost) = state.sent.pop_front_if(|sent| sent.number < number) {
            lost.fail(&in_doubt());
        }
        let Some(sent) = state.sent.pop_front_if(|sent| sent.number == number) else { return Vec::new() };
        if !state.queue.is_empty() {
            self.flush();
        }
        if now < state.deadline(sent.due) {
            state.healthy_until = Some(now + PATIENCE + 2 * HEARTBEAT);
            self.is_warm.store(true, SeqCst);
            if state.trouble.take().is_some() {
                log_limited!(Info, "the backplane at {} is available", self.link);
            }
        }
        sent.tickets
    }

    /// Runs `work` on one connection after another, until the server has stopped. `work` says when it has
    /// got anywhere. A connection that did is replaced at once, and that alone is no trouble.
    fn stay_connected(&self, mut work: impl FnMut(Connection, &mut bool) -> RedisResult<()>) {
        while self.is_needed() {
            let mut has_worked = false;
            let outcome = self.connect().and_then(|connection| {
                work(connection, &mut has_worked).map_err(|error| Trouble::from(error).at("--backplane", &self.link))
            });
            if let (Err(error), false, true) = (outcome, has_worked, self.is_needed()) {
                self.note_trouble(error);
                std::thread::sleep(RETRY);
            }
        }
    }
}
