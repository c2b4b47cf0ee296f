//! TinyMQ's own kind of subscription, which ends with its first delivery.
//!
//! The engine fires a waiter on the pushing thread. Inside a NIF call the delivery is collected, and
//! sent before that call returns. Elsewhere, and whenever that cannot be done, the sender thread sends it.

use crate::last::OwnedName;
use crate::nif_state::{NifState, Scheduler, WORK_PER_ITEM, warn_of_gap, work_to_decode};
use crate::sender_thread::Job;
use crate::subscriber::{Key, Subscriber};
use crate::terms::{self, Since, failure, microseconds};
use rustler::{Encoder, Env, NifResult, Term};
use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tmq::{Gap, Name, Polled};

pub(crate) struct Delivery {
    pub(crate) subscriber: Arc<Subscriber>,
    name: OwnedName,
    /// The wait that it ends. If that has been cancelled, it is not sent.
    wait: Option<u64>,
    /// What to call the channel in a gap message, if the subscriber can be told of gaps.
    label: Option<Box<[u8]>>,
    pub(crate) polled: Arc<Polled>,
}

thread_local! {
    static COLLECTED: RefCell<Option<Vec<Delivery>>> = const { RefCell::new(None) };
}

impl Delivery {
    /// The gap message, if one is due.
    pub(crate) fn gap<'a>(&self, env: Env<'a>) -> Option<Term<'a>> {
        let (gap, label): (Gap, _) = self.polled.gap.zip(self.label.as_ref())?;
        Some(terms::gap(env, terms::decode(env, label), gap))
    }

    pub(crate) fn has_gap(&self) -> bool {
        self.polled.gap.is_some() && self.label.is_some()
    }

    /// False if a gap is all that there is to say.
    pub(crate) fn has_messages(&self) -> bool {
        self.wait.is_some() || !self.polled.is_empty()
    }

    pub(crate) fn message<'a>(&self, nif: &NifState, env: Env<'a>, list: Term<'a>) -> Term<'a> {
        (nif.from(env), microseconds(self.polled.cursor), list).encode(env)
    }

    pub(crate) fn note_as_last(&self, nif: &NifState) {
        nif.last.advance(self.name.get(), self.polled.cursor);
    }

    /// Runs `send`, unless the wait was cancelled, and ends the wait if it succeeds. An unsubscribe
    /// and a new subscribe take the same lock, so they come wholly before or after.
    pub(crate) fn complete(&self, scheduler: Scheduler, send: impl FnOnce() -> bool) -> bool {
        let Some(wait) = self.wait else { return send() };
        let Some(mut waits) = self.subscriber.lock_waits(scheduler) else { return false };
        let Some(waits) = waits.as_mut().filter(|waits| waits.get(&self.name).is_some_and(|known| known.0 == wait))
        else {
            return true;
        };
        let sent = send();
        if sent {
            waits.remove(&self.name);
            if self.polled.gap.is_some() && self.label.is_none() {
                warn_of_gap(self.name.get());
            }
        }
        sent
    }
}

/// Runs `call`, and then sends the deliveries that it caused.
#[inline]
pub(crate) fn sending_what_fires<T>(nif: &NifState, env: Env<'_>, scheduler: Scheduler, call: impl FnOnce() -> T) -> T {
    COLLECTED.set(Some(Vec::new()));
    let result = call();
    if let Some(deliveries) = COLLECTED.take().filter(|deliveries| !deliveries.is_empty()) {
        send_all(nif, env, scheduler, deliveries);
    }
    result
}

fn send_all(nif: &NifState, env: Env<'_>, scheduler: Scheduler, deliveries: Vec<Delivery>) {
    let mut shared: Option<(Arc<Polled>, Term<'_>)> = None;
    scheduler.charge(env, deliveries.len() * WORK_PER_ITEM);
    for delivery in deliveries {
        if shared.as_ref().is_none_or(|shared| !Arc::ptr_eq(&shared.0, &delivery.polled)) {
            delivery.note_as_last(nif);
            // Another process may have pushed something huge at the same moment.
            let work = work_to_decode(&delivery.polled);
            let message = || delivery.message(nif, env, nif.list(env, &delivery.polled, work));
            shared = scheduler.allows(work / 2).then(|| (Arc::clone(&delivery.polled), message()));
        }
        let sent = match (&delivery.subscriber.key, &shared) {
            (Key::Local(pid), Some((_, message))) => delivery.complete(scheduler, || {
                // Sending also fails if this process has been killed meanwhile.
                let mut all = delivery.gap(env).into_iter().chain(delivery.has_messages().then_some(*message));
                all.all(|message| env.send(pid, message).is_ok())
            }),
            _ => false,
        };
        if !sent {
            nif.post(Job::Deliver(delivery));
        }
    }
}

impl NifState {
    pub(crate) fn wait(
        &self,
        env: Env<'_>,
        scheduler: Scheduler,
        name: Name<'_>,
        since: Since,
        pid: Term<'_>,
        label: Option<Box<[u8]>>,
    ) -> NifResult<u64> {
        static WAITS: AtomicU64 = AtomicU64::new(0);
        let subscriber = self.subscriber(env, pid);
        drop(subscriber.lock_waits(scheduler).ok_or_else(terms::heavy)?);
        let (polled, _) = self.look(scheduler, name, since, usize::MAX, label.is_some())?;
        let (cursor, must_wait) = (polled.cursor, polled.is_empty());
        if !must_wait || (polled.gap.is_some() && label.is_some()) {
            let (subscriber, label) = (Arc::clone(&subscriber), label.clone());
            let delivery =
                Delivery { subscriber, name: OwnedName::new(name), wait: None, label, polled: Arc::new(polled) };
            send_all(self, env, scheduler, vec![delivery]);
        }
        let register = || {
            let mut waits = subscriber.waits.lock();
            let Some(Entry::Vacant(entry)) = waits.as_mut().map(|waits| waits.entry(OwnedName::new(name))) else {
                return Ok(());
            };
            let (number, subscriber, owned) =
                (WAITS.fetch_add(1, Relaxed), Arc::clone(&subscriber), entry.key().clone());
            let fire = move |polled: &Polled| {
                fired(polled, |polled| Delivery { subscriber, name: owned, wait: Some(number), label, polled })
            };
            entry.insert((number, self.engine.wait(name, cursor, usize::MAX, fire)?));
            Ok(())
        };
        if must_wait {
            sending_what_fires(self, env, scheduler, register).map_err(failure)?;
        }
        Ok(microseconds(cursor))
    }
}

fn fired(polled: &Polled, delivery: impl FnOnce(Arc<Polled>) -> Delivery) {
    COLLECTED.with_borrow_mut(|collected| {
        let previous = collected.as_ref().and_then(|collected| collected.last()).map(|previous| &previous.polled);
        let same = previous.filter(|previous| {
            (previous.cursor, previous.len(), previous.gap) == (polled.cursor, polled.len(), polled.gap)
        });
        let delivery = delivery(same.map_or_else(|| Arc::new(polled.clone()), Arc::clone));
        match collected {
            Some(collected) => collected.push(delivery),
            None => _ = delivery.subscriber.jobs.clone().send(Job::Deliver(delivery)),
        }
    });
}
