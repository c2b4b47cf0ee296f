//! Loom's atomics, with `SeqCst` made to hold.
//!
//! Loom treats a `SeqCst` access as merely acquire-release, but honours a `SeqCst` fence. So each
//! such access gets fences here. Weaker accesses stay as weak as they are written.
//!
//! Loom also overlooks the race between a load and another thread's load-then-swap, because it
//! compares each access with the latest one only. So a `SeqCst` load is a swap that changes nothing.
//! The models thus check every order of steps, but not whether `SeqCst` could be weaker.

pub(crate) use loom::sync::atomic::fence;
use std::sync::atomic::Ordering::{self, SeqCst};

fn fenced<T>(order: Ordering, access: impl FnOnce() -> T) -> T {
    let fence_if_sequential = || (order == SeqCst).then(|| fence(SeqCst));
    fence_if_sequential();
    let result = access();
    fence_if_sequential();
    result
}

macro_rules! atomic {
    ($name:ident $(<$t:ident>)?, $value:ty $(, $update:ident)*) => {
        pub(crate) struct $name$(<$t>)?(loom::sync::atomic::$name$(<$t>)?);

        impl$(<$t>)? Default for $name$(<$t>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        #[allow(dead_code)]
        impl$(<$t>)? $name$(<$t>)? {
            pub(crate) fn new(value: $value) -> Self {
                Self(value.into())
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                if order != SeqCst {
                    return self.0.load(order);
                }
                let any = Default::default();
                self.compare_exchange(any, any, order, order).unwrap_or_else(|value| value)
            }

            pub(crate) fn store(&self, value: $value, order: Ordering) {
                fenced(order, || self.0.store(value, order))
            }

            pub(crate) fn compare_exchange(&self, old: $value, new: $value, order: Ordering, failure: Ordering) -> Result<$value, $value> {
                fenced(order, || self.0.compare_exchange(old, new, order, failure))
            }

            pub(crate) fn try_update(&self, order: Ordering, failure: Ordering, change: impl FnMut($value) -> Option<$value>) -> Result<$value, $value> {
                fenced(order, || self.0.try_update(order, failure, change))
            }

            $(pub(crate) fn $update(&self, value: $value, order: Ordering) -> $value {
                fenced(order, || self.0.$update(value, order))
            })*
        }
    };
}

atomic!(AtomicBool, bool, swap);
atomic!(AtomicPtr<T>, *mut T, swap);
atomic!(AtomicIsize, isize, fetch_add, fetch_sub);
atomic!(AtomicU32, u32, fetch_add, fetch_sub);
atomic!(AtomicUsize, usize, swap, fetch_add, fetch_sub, fetch_max);
atomic!(AtomicU64, u64, swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_max);

/// Loom has no atomic of this width. Each access is one step of a narrow one, and no thread runs in between.
#[derive(Default)]
pub(crate) struct AtomicU128 {
    step: AtomicBool,
    value: std::sync::Mutex<u128>,
}

impl AtomicU128 {
    pub(crate) fn new(value: u128) -> Self {
        Self { step: AtomicBool::new(false), value: value.into() }
    }

    pub(crate) fn load(&self, order: Ordering) -> u128 {
        self.fetch_update(order, order, |_| None).unwrap_or_else(|value| value)
    }

    pub(crate) fn store(&self, value: u128, order: Ordering) {
        let _ = self.fetch_update(order, order, |_| Some(value));
    }

    pub(crate) fn compare_exchange(&self, old: u128, new: u128, order: Ordering, _: Ordering) -> Result<u128, u128> {
        self.fetch_update(order, order, |value| (value == old).then_some(new))
    }

    pub(crate) fn fetch_update(
        &self,
        order: Ordering,
        _: Ordering,
        change: impl FnOnce(u128) -> Option<u128>,
    ) -> Result<u128, u128> {
        self.step.swap(false, order);
        let mut value = self.value.lock().unwrap();
        change(*value).map(|new| std::mem::replace(&mut *value, new)).ok_or(*value)
    }
}

loom::lazy_static! {
    static ref CLOCK: AtomicU64 = AtomicU64::new(0);
}

/// Moves on at every reading, so that a pusher who is overtaken has a stale one.
pub(crate) fn monotonic_nanos() -> u64 {
    advance_clock(10)
}

pub(crate) fn advance_clock(nanos: u64) -> u64 {
    CLOCK.fetch_add(nanos, SeqCst)
}
