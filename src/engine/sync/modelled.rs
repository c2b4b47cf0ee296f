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

            pub(crate) fn fetch_update(&self, order: Ordering, failure: Ordering, change: impl FnMut($value) -> Option<$value>) -> Result<$value, $value> {
                fenced(order, || self.0.fetch_update(order, failure, change))
            }

            $(pub(crate) fn $update(&self, value: $value, order: Ordering) -> $value {
                fenced(order, || self.0.$update(value, order))
            })*
        }
    };
}

atomic!(AtomicBool, bool, swap);
atomic!(AtomicPtr<T>, *mut T, swap);
atomic!(AtomicIsize, isize, fetch_add);
atomic!(AtomicUsize, usize, swap, fetch_add, fetch_sub);
atomic!(AtomicU64, u64, swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_max);
