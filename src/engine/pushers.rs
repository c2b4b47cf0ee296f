//! What the engine keeps for each pushing thread, so that threads share no write: its count of
//! pushes, and the channel that it is busy with.
#![allow(unsafe_code)]

use super::channel::Channel;
use super::sync::{MODEL_CHECKING, Relaxed, SeqCst, per_thread};
use crossbeam_utils::CachePadded;
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

const STRIPES: usize = if MODEL_CHECKING { 1 } else { 32 };

#[derive(Default)]
pub(crate) struct Pushers([CachePadded<Stripe>; STRIPES]);

/// The first thread to come to a stripe owns it for good, and counts with no atomic addition.
#[derive(Default)]
struct Stripe {
    /// A thread's number, or 0.
    owner: AtomicUsize,
    by_owner: AtomicU64,
    by_others: AtomicU64,
    has_others: AtomicBool,
    /// The last channel in which the owner began a segment. A thread that mostly pushes to one name
    /// finds it here without a look-up, and one that does not seldom pays to change it.
    favourite: Cell<Option<Arc<Channel>>>,
}

// SAFETY: only the owner touches `favourite`, and no two threads ever have the same number.
unsafe impl Sync for Stripe {}

per_thread! {
    static THREAD_NUMBER: Cell<usize> = Cell::new(0);
}

/// This thread's way to its stripe.
#[derive(Clone, Copy)]
pub(crate) struct Pusher<'a> {
    stripe: &'a Stripe,
    is_owner: bool,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl Pusher<'_> {
    /// Taken, not borrowed, because a waker may push while it is in use.
    #[inline]
    pub(crate) fn take_favourite(self) -> Option<Arc<Channel>> {
        self.is_owner.then(|| self.stripe.favourite.take())?
    }

    #[inline]
    pub(crate) fn set_favourite(self, channel: Option<Arc<Channel>>) {
        if self.is_owner {
            self.stripe.favourite.set(channel);
        }
    }

    #[inline]
    pub(crate) fn count(self, count: u64) {
        if self.is_owner {
            self.stripe.by_owner.store(self.stripe.by_owner.load(Relaxed) + count, Relaxed);
        } else {
            self.stripe.by_others.fetch_add(count, Relaxed);
        }
    }
}

impl Pushers {
    /// Call it before appending, so that whoever sees the message knows of its thread.
    #[inline]
    pub(crate) fn enter(&self) -> Pusher<'_> {
        let thread = THREAD_NUMBER.with(Cell::get);
        let stripe = &self.0[thread % STRIPES];
        if thread != 0 && stripe.owner.load(Relaxed) == thread {
            Pusher { stripe, is_owner: true, stays_on_its_thread: PhantomData }
        } else {
            self.enter_as_stranger()
        }
    }

    fn enter_as_stranger(&self) -> Pusher<'_> {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        let thread = THREAD_NUMBER.with(|number| {
            number.update(|number| if number == 0 { THREADS.fetch_add(1, Relaxed) } else { number });
            number.get()
        });
        let stripe = &self.0[thread % STRIPES];
        let is_owner = stripe.owner.fetch_update(SeqCst, SeqCst, |owner| (owner == 0).then_some(thread)).is_ok();
        if !is_owner && !stripe.has_others.load(SeqCst) {
            stripe.has_others.store(true, SeqCst);
        }
        Pusher { stripe, is_owner, stays_on_its_thread: PhantomData }
    }

    pub(crate) fn by_several_threads(&self) -> bool {
        let threads =
            |stripe: &Stripe| usize::from(stripe.owner.load(SeqCst) != 0) + usize::from(stripe.has_others.load(SeqCst));
        self.0.iter().map(|stripe| threads(stripe)).sum::<usize>() > 1
    }

    pub(crate) fn sum(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.by_owner.load(Relaxed) + stripe.by_others.load(Relaxed)).sum()
    }
}
