//! A process that subscribes. It is monitored once, from its first subscription until it exits.

use crate::helper_queue::{Lane, Task};
use crate::last::OwnedName;
use crate::nif_state::{NifState, Scheduler};
use crate::sender_thread::Job;
use crate::stream::Stream;
use crate::terms;
use parking_lot::{Mutex, MutexGuard};
use rustler::{Encoder, Env, LocalPid, Monitor, Resource, ResourceArc, Term};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;
use tmq::{Subscription, Topic};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Local(LocalPid),
    /// In the external term format.
    Remote(Arc<[u8]>),
}

impl Key {
    fn new(pid: Term<'_>) -> Self {
        pid.decode().map_or_else(|_| Self::Remote(pid.to_binary().as_slice().into()), Self::Local)
    }

    pub(crate) fn lane(&self) -> Lane {
        if matches!(self, Self::Local(_)) { Lane::Local } else { Lane::Remote }
    }
}

impl Encoder for Key {
    fn encode<'a>(&self, env: Env<'a>) -> Term<'a> {
        match self {
            Self::Local(pid) => pid.encode(env),
            Self::Remote(encoded) => terms::decode(env, encoded),
        }
    }
}

type Waits = foldhash::HashMap<OwnedName, (u64, Subscription)>;

pub(crate) struct Subscriber {
    pub(crate) key: Key,
    pub(crate) jobs: mpsc::Sender<Job>,
    /// Its one-shot subscriptions, each with a number. `None` once the process has gone.
    pub(crate) waits: Mutex<Option<Waits>>,
    /// Its persistent ones.
    pub(crate) stream: Mutex<Option<Stream>>,
    /// The sender thread has a job to serve its stream.
    pub(crate) posted: AtomicBool,
    monitor: OnceLock<ResourceArc<Watch>>,
}

/// The VM drops a monitor together with its resource.
struct Watch(Weak<Subscriber>);

#[rustler::resource_impl]
impl Resource for Watch {
    fn down<'a>(&'a self, _: Env<'a>, _: LocalPid, _: Monitor) {
        self.0.upgrade().inspect(Subscriber::report_down);
    }
}

/// An upper bound on the processes that one push can wake, which is cheap to read.
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Subscriber {
    pub(crate) fn count() -> usize {
        COUNT.load(Relaxed)
    }

    /// Fails on a normal scheduler if another thread is busy copying a large message to it.
    pub(crate) fn lock_waits(&self, scheduler: Scheduler) -> Option<MutexGuard<'_, Option<Waits>>> {
        match scheduler {
            Scheduler::Normal => self.waits.try_lock_for(Duration::from_micros(500)),
            Scheduler::Dirty => Some(self.waits.lock()),
        }
    }

    /// Leaves the cleaning up, which may be long, to the sender thread.
    pub(crate) fn report_down(self: &Arc<Self>) {
        let _ = self.jobs.send(Job::Down(Arc::clone(self)));
    }

    pub(crate) fn leave(&self, topic: Topic<'_>) {
        if let Topic::Channel(name) = topic {
            let wait = self.waits.lock().as_mut().and_then(|waits| waits.remove(&OwnedName::new(name)));
            drop(wait);
        }
        if let Some(stream) = &mut *self.stream.lock() {
            stream.leave(topic);
        }
    }

    pub(crate) fn end(&self) {
        let waits = self.waits.lock().take();
        COUNT.fetch_sub(usize::from(waits.is_some()), Relaxed);
        drop((waits, self.stream.lock().take()));
    }
}

impl NifState {
    pub(crate) fn find(&self, pid: Term<'_>) -> Option<Arc<Subscriber>> {
        self.subscribers.pin().get(&Key::new(pid)).cloned()
    }

    pub(crate) fn subscriber(&self, env: Env<'_>, pid: Term<'_>) -> Arc<Subscriber> {
        if let Some(known) = self.find(pid) {
            return known;
        }
        let new = Arc::new(Subscriber {
            key: Key::new(pid),
            jobs: self.jobs.clone(),
            waits: Mutex::new(Some(Default::default())),
            stream: Mutex::default(),
            posted: false.into(),
            monitor: OnceLock::new(),
        });
        COUNT.fetch_add(1, Relaxed);
        if let Err(taken) = self.subscribers.pin().try_insert(new.key.clone(), Arc::clone(&new)) {
            new.end();
            return Arc::clone(taken.current);
        }
        match &new.key {
            Key::Remote(_) => self.post(Job::Task(Lane::Remote, Task::Watch(new.key.clone()))),
            Key::Local(pid) => {
                let watch = new.monitor.get_or_init(|| ResourceArc::new(Watch(Arc::downgrade(&new))));
                if env.monitor(watch, pid).is_none() {
                    new.report_down();
                }
            }
        }
        new
    }

    pub(crate) fn remove(&self, subscriber: &Arc<Subscriber>) {
        let _ = self.subscribers.pin().remove_if(&subscriber.key, |_, known| Arc::ptr_eq(known, subscriber));
        subscriber.end();
    }
}
