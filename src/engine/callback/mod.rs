//! Subscribers whose code runs on the pushing thread.
//!
//! After its append, a pusher tries each subscription's [gate](gate). If it gets in, it delivers
//! whatever that subscription lacks: its own messages, and at most [`HELPING_LIMIT`] of others'.
//! What is left then goes to the callback worker, a thread of the engine's.

mod gate;
mod stream;
mod waiter;

pub(crate) use stream::Callback;

use super::Message;
use super::channel::{Channel, Held};
use super::patterns::Pattern;
use super::roster::{Members, Roster};
use super::shared::Shared;
use super::sync::{Acquire, AtomicBool, MODEL_CHECKING, Relaxed, SeqCst, Stack};
use crossbeam_epoch::Guard;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use waiter::Waiters;

/// The most messages of other pushes that one push delivers to one subscription.
const HELPING_LIMIT: usize = if MODEL_CHECKING { 1 } else { 256 };

/// A callback subscription or a waiter. Dropping it unsubscribes.
///
/// When the drop returns, the callback is not running, will not run again, and has been dropped.
/// The exception is a drop from inside a callback that would otherwise wait for itself: then the
/// call in progress goes on, no other starts, and the callback is dropped when that call returns.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription {
    subscriber: Arc<dyn Subscriber>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscriber.end();
    }
}

trait Subscriber: Send + Sync {
    /// Delivers what is due. Returns false if some of it is left.
    fn catch_up(&self, shared: &Shared) -> bool;

    fn end(&self);

    /// Set while the subscriber is on the callback worker's list.
    fn handed_over(&self) -> &AtomicBool;
}

/// A channel's callbacks and waiters.
#[derive(Default)]
pub(crate) struct Listeners {
    callbacks: Roster<Callback>,
    waiters: Waiters,
}

/// Keeps a channel's listeners within reach of a pusher that is no longer pinned.
pub(crate) enum Audience {
    /// A few callbacks and no waiter, which need nothing more of the channel.
    Few(Arc<Members<Callback>>),
    Channel(Held),
}

impl Channel {
    /// The user code that a push has to run, patterns apart. Give it to `run_callbacks` or `dismiss`.
    #[inline(always)]
    pub(crate) fn audience(&self, guard: &Guard) -> Option<Audience> {
        let Listeners { callbacks, waiters } = self.listeners.get()?;
        if !waiters.any() {
            if !callbacks.any_flagged() {
                return None;
            }
            if let Some(few) = callbacks.few() {
                return Some(Audience::Few(few));
            }
        }
        self.hold(guard).map(Audience::Channel)
    }

    /// Whether a callback has yet to have all of the first `sequence` messages.
    pub(crate) fn has_callback_before(&self, sequence: u64) -> bool {
        let is_before = |callback: &Callback| callback.position.load(Acquire) < sequence;
        self.listeners.get().is_some_and(|listeners| listeners.callbacks.any(&is_before))
    }

    fn waiters(&self) -> &Waiters {
        &self.listeners.get_or_default().waiters
    }
}

/// The last message that a pusher has just appended.
pub(crate) struct Fresh<'a> {
    pub(crate) message: Message<'a>,
    /// How many precede it in its channel.
    pub(crate) sequence: u64,
}

#[derive(Default)]
pub(crate) struct CallbackWorker {
    list: Stack<Arc<dyn Subscriber>>,
    pub(crate) thread: OnceLock<Thread>,
}

impl Shared {
    /// Runs the callbacks of a channel, then those of `patterns`, and then its waiters.
    pub(crate) fn run_callbacks<'a>(
        &self,
        audience: Option<Audience>,
        patterns: impl Iterator<Item = &'a Arc<Pattern>>,
        fresh: Option<&Fresh<'_>>,
        pushed: usize,
    ) {
        let limit = pushed + HELPING_LIMIT;
        let deliver = |callback: &Arc<Callback>, fresh| {
            if !callback.deliver(self, fresh, limit) {
                self.hand_over(Arc::clone(callback) as _);
            }
        };
        let channel = match &audience {
            Some(Audience::Channel(held)) => Some(&**held),
            Some(Audience::Few(few)) => {
                few.iter().flatten().for_each(|callback| deliver(callback, fresh));
                None
            }
            None => None,
        };
        if let Some(listeners) = channel.and_then(|channel| channel.listeners.get()) {
            listeners.callbacks.visit_flagged(None, &mut |callback| {
                deliver(callback, fresh);
                true
            });
        }
        patterns
            .filter_map(|pattern| pattern.callback.as_ref()?.upgrade())
            .for_each(|callback| deliver(&callback, None));
        if let Some(channel) = channel.filter(|channel| channel.waiters().any()) {
            self.fire_waiters(channel);
        }
        self.dismiss(audience);
    }

    #[inline]
    pub(crate) fn dismiss(&self, audience: Option<Audience>) {
        if let Some(Audience::Channel(held)) = audience {
            self.release(held);
        }
    }

    fn hand_over(&self, subscriber: Arc<dyn Subscriber>) {
        if !subscriber.handed_over().swap(true, SeqCst) {
            self.callback_worker.list.push(subscriber);
        }
        // Even if it was on the list: whoever put it there may have stalled before this.
        self.callback_worker.thread.get().inspect(|thread| thread.unpark());
    }

    /// Gives each subscriber on the callback worker's list one turn. Returns whether there were any.
    pub(crate) fn run_handed_over(&self) -> bool {
        let subscribers = self.callback_worker.list.take();
        let any = !subscribers.is_empty();
        for subscriber in subscribers {
            subscriber.handed_over().swap(false, SeqCst);
            if !subscriber.catch_up(self) {
                self.hand_over(subscriber);
            }
        }
        any
    }

    /// Runs a subscriber's code. Its panic is not the pusher's.
    #[inline]
    fn shielded(&self, call: impl FnOnce()) {
        if !gate::contain(call) {
            self.counters.callback_panics.fetch_add(1, Relaxed);
        }
    }
}
