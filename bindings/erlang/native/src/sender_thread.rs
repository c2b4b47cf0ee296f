//! The thread that sends whatever no NIF call does. No scheduler waits for it, and it cannot be killed.

use crate::helper_queue::{Lane, Task};
use crate::nif_state::{NifState, Scheduler};
use crate::once::Delivery;
use crate::subscriber::{Key, Subscriber};
use crate::terms::Decoded;
use parking_lot::Mutex;
use rustler::{Env, OwnedEnv, Term};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const TIDY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) enum Job {
    Serve(Arc<Subscriber>),
    Deliver(Delivery),
    Down(Arc<Subscriber>),
    Task(Lane, Task),
    Stop,
}

pub(crate) struct SenderThread {
    pub(crate) nif: Arc<NifState>,
    env: OwnedEnv,
    decoded: Decoded,
}

pub(crate) fn spawn(nif: Arc<NifState>, jobs: mpsc::Receiver<Job>) -> std::io::Result<JoinHandle<()>> {
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    let run = move || SenderThread { nif, env: OwnedEnv::new(), decoded: Decoded::new(1 << 15) }.run(&jobs);
    thread::Builder::new().name("tmq-sender".into()).spawn(run)
}

impl SenderThread {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        let mut tidy_at = Instant::now() + TIDY_INTERVAL;
        loop {
            let now = Instant::now();
            if now >= tidy_at {
                self.tidy();
                // However many channels there are, this takes a small part of the time.
                tidy_at = Instant::now() + TIDY_INTERVAL.max(now.elapsed() * 100);
            }
            match jobs.recv_timeout(tidy_at.saturating_duration_since(now)) {
                Ok(Job::Serve(subscriber)) => subscriber.serve(&mut self),
                Ok(Job::Deliver(delivery)) => self.deliver(&delivery),
                Ok(Job::Down(subscriber)) => self.nif.remove(&subscriber),
                Ok(Job::Task(lane, task)) => self.nif.helper_queue(lane).add(task, &mut self.env),
                Ok(Job::Stop) => return,
                Err(_) => {}
            }
            // A pattern's deliveries add an entry for each channel.
            self.nif.last.make_room(&self.nif.engine);
        }
    }

    fn tidy(&mut self) {
        self.decoded.clear();
        self.nif.decoded.iter().for_each(|decoded| decoded.lock().clear());
        self.nif.last.forget_idle(&self.nif.engine);
    }

    fn deliver(&mut self, delivery: &Delivery) {
        let (nif, key) = (Arc::clone(&self.nif), &delivery.subscriber.key);
        // Made before the subscriber's lock is taken, because a scheduler may want that lock.
        let mut messages = Vec::new();
        if delivery.has_gap() {
            messages.push(OwnedMessage::new(|env| delivery.gap(env).expect("it has one")));
        }
        if delivery.has_messages() {
            messages.push(OwnedMessage::new(|env| {
                delivery.message(&nif, env, self.decoded.list(env, delivery.polled.len(), delivery.polled.messages()))
            }));
        }
        delivery.note_as_last(&nif);
        delivery.complete(Scheduler::Dirty, || {
            messages.into_iter().for_each(|message| self.dispatch(key, message));
            true
        });
    }

    pub(crate) fn send(&mut self, to: &Key, make: impl for<'a> FnOnce(Env<'a>, &mut Decoded) -> Term<'a>) {
        match to {
            // If the process has gone, its monitor says so.
            Key::Local(pid) => _ = self.env.send_and_clear(pid, |env| make(env, &mut self.decoded)),
            Key::Remote(_) => {
                let message = OwnedMessage::new(|env| make(env, &mut self.decoded));
                self.dispatch(to, message);
            }
        }
    }

    fn dispatch(&mut self, to: &Key, OwnedMessage { mut env, message }: OwnedMessage) {
        match to {
            Key::Local(pid) => _ = env.send_and_clear(pid, |env| message.load(env)),
            Key::Remote(_) => self
                .nif
                .helper_queue(Lane::Remote)
                .add(Task::Send(to.clone(), OwnedMessage { env, message }), &mut self.env),
        }
    }
}

/// A message that is ready to be sent.
pub(crate) struct OwnedMessage {
    env: OwnedEnv,
    message: rustler::env::SavedTerm,
}

impl OwnedMessage {
    fn new(make: impl for<'a> FnOnce(Env<'a>) -> Term<'a>) -> Self {
        let env = OwnedEnv::new();
        let message = env.run(|inside| env.save(make(inside)));
        Self { env, message }
    }

    pub(crate) fn copy<'a>(&self, to: Env<'a>) -> Term<'a> {
        self.env.run(|env| self.message.load(env).in_env(to))
    }
}

/// Passes the library's log to OTP's, at most ten lines a second.
struct Logger(Mutex<Option<Instant>>);

static LOGGER: Logger = Logger(Mutex::new(None));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let (mut paid_until, now) = (self.0.lock(), Instant::now());
        let next = paid_until.map_or(now, |paid| paid.max(now)) + Duration::from_millis(100);
        if let (true, Ok(nif)) = (next <= now + Duration::from_secs(2), NifState::get()) {
            *paid_until = Some(next);
            nif.post(Job::Task(Lane::Local, Task::Log(record.level(), record.args().to_string())));
        }
    }

    fn flush(&self) {}
}
