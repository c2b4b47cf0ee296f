//! The engine's concurrency building blocks.
//!
//! Every atomic comes through here, so that loom checks the code that ships.

mod counted;
mod cow;
#[cfg(tmq_loom)]
mod modelled;
mod once_box;
mod ordered;
mod stack;

pub(crate) use counted::Counted;
pub(crate) use cow::CopyOnWrite;
pub(crate) use once_box::OnceBox;
pub(crate) use ordered::OrderedMap;
pub(crate) use stack::Stack;

#[cfg(tmq_loom)]
pub(crate) use modelled::*;
#[cfg(not(tmq_loom))]
pub(crate) use {
    super::sys::monotonic_nanos,
    portable_atomic::AtomicU128,
    std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence},
};

pub(crate) use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// True under loom, where thresholds shrink so that rare paths run.
pub(crate) const MODEL_CHECKING: bool = cfg!(tmq_loom);

/// Stands for the synchronisation inside a collection that loom cannot see into.
#[derive(Default)]
pub(crate) struct Opaque(#[cfg(tmq_loom)] AtomicUsize);

impl Opaque {
    #[inline(always)]
    pub(crate) fn touch(&self) {
        #[cfg(tmq_loom)]
        self.0.fetch_add(1, SeqCst);
    }
}

/// Declares a thread-local without a destructor, one per model thread under loom.
macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(tmq_loom))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $value });
        #[cfg(tmq_loom)]
        loom::thread_local!($(#[$doc])* static $name: $type = $value);
    };
}
pub(crate) use per_thread;

/// Gives way to another thread that this one is waiting for.
pub(crate) fn wait_a_little(backoff: &crossbeam_utils::Backoff) {
    if MODEL_CHECKING {
        #[cfg(tmq_loom)]
        loom::thread::yield_now();
    } else if backoff.is_completed() {
        std::thread::sleep(std::time::Duration::from_micros(200));
    } else {
        backoff.snooze();
    }
}

#[cfg(tmq_loom)]
pub(crate) use loom::cell::UnsafeCell;

/// `std`'s cell behind loom's interface.
#[cfg(not(tmq_loom))]
#[derive(Default)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(tmq_loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
