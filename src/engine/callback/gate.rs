//! Lets one thread at a time run a subscriber's code, while no pusher waits.
//!
//! A thread that finds the gate busy leaves a mark and goes on. The thread inside cannot leave
//! while there is a mark: it rubs it out and works again. Only closing waits.
#![allow(unsafe_code)]

use crate::engine::sync::{AtomicUsize, SeqCst, UnsafeCell, per_thread, wait_a_little};
use crossbeam_utils::Backoff;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

const BUSY: usize = 1;
const AGAIN: usize = 2;
const CLOSED: usize = 4;

/// Callbacks that push run more callbacks. Past this depth they run elsewhere, to spare the stack.
const MAX_DEPTH: usize = 8;

pub(super) struct Gate<T> {
    state: AtomicUsize,
    /// Belongs to the thread that set `BUSY`. Dropped by the first to have it after `CLOSED`.
    value: UnsafeCell<Option<T>>,
}

// SAFETY: like a mutex, the gate gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Gate<T> {}

/// How a turn inside the gate ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// Nothing is left that another thread will not see to.
    Done,
    /// Work is left, and the caller must find someone to do it.
    Unfinished,
    /// The subscription is over.
    Close,
}

/// The gates that a thread is inside, outermost first.
struct Inside {
    depth: Cell<usize>,
    gates: [Cell<usize>; MAX_DEPTH],
}

per_thread! {
    static INSIDE: Inside = Inside { depth: Cell::new(0), gates: [const { Cell::new(0) }; MAX_DEPTH] };
}

impl<T> Gate<T> {
    pub(super) fn new(value: T) -> Self {
        Self { state: AtomicUsize::new(0), value: UnsafeCell::new(Some(value)) }
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.state.load(SeqCst) & CLOSED != 0
    }

    /// Runs `work`, or leaves it to the thread that is inside. `work` must not unwind.
    #[inline]
    pub(super) fn run(&self, work: impl FnMut(&mut T) -> Turn) -> Turn {
        let mark = |state| (state & CLOSED == 0).then_some(if state == 0 { BUSY } else { BUSY | AGAIN });
        if self.state.try_update(SeqCst, SeqCst, mark) == Ok(0) { self.run_inside(work) } else { Turn::Done }
    }

    /// Runs `set_up` and then `work` in a gate that no pusher knows of until `set_up` tells it.
    pub(super) fn run_first(&self, set_up: impl FnOnce(&mut T), work: impl FnMut(&mut T) -> Turn) -> Turn {
        if self.state.compare_exchange(0, BUSY, SeqCst, SeqCst).is_err() {
            return Turn::Close;
        }
        // SAFETY: this thread set `BUSY`.
        self.value.with_mut(|value| unsafe { &mut *value }.as_mut().map(set_up));
        self.run_inside(work)
    }

    #[inline]
    fn run_inside(&self, work: impl FnMut(&mut T) -> Turn) -> Turn {
        INSIDE.with(|inside| {
            let depth = inside.depth.get();
            let Some(record) = inside.gates.get(depth) else { return self.work_and_leave(|_| Turn::Unfinished) };
            record.set(self.id());
            inside.depth.set(depth + 1);
            let turn = self.work_and_leave(work);
            inside.depth.set(depth);
            turn
        })
    }

    #[inline]
    fn work_and_leave(&self, mut work: impl FnMut(&mut T) -> Turn) -> Turn {
        loop {
            // SAFETY: this thread set `BUSY`.
            let turn = self.value.with_mut(|value| unsafe { &mut *value }.as_mut().map_or(Turn::Close, &mut work));
            let leave = |state| match (turn, state) {
                (Turn::Done, BUSY) => Some(0),
                (Turn::Close, _) => Some(BUSY | CLOSED),
                _ if state & CLOSED != 0 => None,
                (Turn::Done, _) => Some(BUSY),
                (Turn::Unfinished, _) => Some(0),
            };
            match self.state.try_update(SeqCst, SeqCst, leave).map(leave) {
                Ok(Some(0)) => return turn,
                Ok(Some(BUSY)) => {}
                _ => {
                    self.drop_value_and_leave();
                    return Turn::Close;
                }
            }
        }
    }

    #[cold]
    fn drop_value_and_leave(&self) {
        // SAFETY: this thread set `BUSY`.
        let value = self.value.with_mut(|value| unsafe { (*value).take() });
        // A destructor is user code too, and may be running inside another thread's push.
        contain(|| drop(value));
        self.state.store(CLOSED, SeqCst);
    }

    /// After this no work starts. It also waits until the work in progress has ended and the value
    /// is dropped, unless that work is this thread's own, or is itself waiting for this thread.
    pub(super) fn close(&self) {
        let close = |state| Some(if state == 0 { BUSY | CLOSED } else { state | CLOSED });
        let before = self.state.try_update(SeqCst, SeqCst, close).unwrap_or_default();
        if before & BUSY == 0 {
            if before == 0 {
                self.drop_value_and_leave();
            }
            return;
        }
        let Some(_waiting) = Waiting::unless_circular(self.id()) else { return };
        let backoff = Backoff::new();
        while self.state.load(SeqCst) & BUSY != 0 {
            wait_a_little(&backoff);
        }
    }
}

/// Runs user code. Returns false if it panicked.
#[inline]
pub(super) fn contain(call: impl FnOnce()) -> bool {
    // Dropping what a panic carried is user code too.
    let dispose = |payload| catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    catch_unwind(AssertUnwindSafe(call)).map_err(dispose).is_ok()
}

/// Pairs of a gate that some thread is inside, and the gate that this thread is waiting for.
static WAITS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

/// One thread's entries in [`WAITS`].
struct Waiting {
    held: Vec<usize>,
}

impl Waiting {
    fn unless_circular(target: usize) -> Option<Self> {
        let held: Vec<_> = INSIDE.with(|inside| inside.gates[..inside.depth.get()].iter().map(Cell::get).collect());
        let mut waits = WAITS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut chain =
            std::iter::successors(Some(target), |gate| waits.iter().find(|wait| wait.0 == *gate).map(|wait| wait.1));
        if chain.any(|gate| held.contains(&gate)) {
            return None;
        }
        waits.extend(held.iter().map(|&gate| (gate, target)));
        Some(Self { held })
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITS.lock().unwrap_or_else(PoisonError::into_inner).retain(|wait| !self.held.contains(&wait.0));
    }
}
