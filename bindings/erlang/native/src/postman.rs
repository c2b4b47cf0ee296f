//! The thread that sends whatever no NIF call does. No scheduler waits for it, and it cannot be killed.

use crate::chores::{Chore, Lane};
use crate::hub::{Hub, Scheduler};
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
    Chore(Lane, Chore),
    Stop,
}

pub(crate) struct Postman {
    pub(crate) hub: Arc<Hub>,
    env: OwnedEnv,
    decoded: Decoded,
}

pub(crate) fn spawn(hub: Arc<Hub>, jobs: mpsc::Receiver<Job>) -> std::io::Result<JoinHandle<()>> {
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
    let run = move || Postman { hub, env: OwnedEnv::new(), decoded: Decoded::new(1 << 15) }.run(&jobs);
    thread::Builder::new().name("tmq-postman".into()).spawn(run)
}

impl Postman {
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
                Ok(Job::Down(subscriber)) => self.hub.remove(&subscriber),
                Ok(Job::Chore(lane, chore)) => self.hub.chores(lane).add(chore, &mut self.env),
                Ok(Job::Stop) => return,
                Err(_) => {}
            }
            // A pattern's deliveries add an entry for each channel.
            self.hub.last.make_room(&self.hub.engine);
        }
    }

    fn tidy(&mut self) {
        self.decoded.clear();
        self.hub.decoded.iter().for_each(|decoded| decoded.lock().clear());
        self.hub.last.forget_idle(&self.hub.engine);
    }

    fn deliver(&mut self, delivery: &Delivery) {
        let (hub, key) = (Arc::clone(&self.hub), &delivery.subscriber.key);
        // Made before the subscriber's lock is taken, because a scheduler may want that lock.
        let mut parcels = Vec::new();
        if delivery.has_gap() {
            parcels.push(Parcel::new(|env| delivery.gap(env).expect("it has one")));
        }
        if delivery.has_messages() {
            parcels.push(Parcel::new(|env| {
                delivery.message(&hub, env, self.decoded.list(env, delivery.polled.len(), delivery.polled.messages()))
            }));
        }
        delivery.note_as_last(&hub);
        delivery.complete(Scheduler::Dirty, || {
            parcels.into_iter().for_each(|parcel| self.dispatch(key, parcel));
            true
        });
    }

    pub(crate) fn send(&mut self, to: &Key, make: impl for<'a> FnOnce(Env<'a>, &mut Decoded) -> Term<'a>) {
        match to {
            // If the process has gone, its monitor says so.
            Key::Local(pid) => _ = self.env.send_and_clear(pid, |env| make(env, &mut self.decoded)),
            Key::Remote(_) => {
                let parcel = Parcel::new(|env| make(env, &mut self.decoded));
                self.dispatch(to, parcel);
            }
        }
    }

    fn dispatch(&mut self, to: &Key, Parcel { mut env, message }: Parcel) {
        match to {
            Key::Local(pid) => _ = env.send_and_clear(pid, |env| message.load(env)),
            Key::Remote(_) => {
                self.hub.chores(Lane::Remote).add(Chore::Send(to.clone(), Parcel { env, message }), &mut self.env)
            }
        }
    }
}

/// A message that is ready to be sent.
pub(crate) struct Parcel {
    env: OwnedEnv,
    message: rustler::env::SavedTerm,
}

impl Parcel {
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
        if let (true, Ok(hub)) = (next <= now + Duration::from_secs(2), Hub::get()) {
            *paid_until = Some(next);
            hub.post(Job::Chore(Lane::Local, Chore::Log(record.level(), record.args().to_string())));
        }
    }

    fn flush(&self) {}
}
