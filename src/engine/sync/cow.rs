//! A value that is read without waiting and changed by swapping in an altered copy.
#![allow(unsafe_code)]

use super::{AtomicPtr, Relaxed, SeqCst};
use crossbeam_epoch::{self as epoch, Guard};
use std::{marker::PhantomData, ptr, sync::Arc};

pub(crate) struct CopyOnWrite<T> {
    /// Null, or one count of an `Arc`. The epoch collector gives that count up after a swap.
    current: AtomicPtr<T>,
    owns: PhantomData<Arc<T>>,
}

impl<T> Default for CopyOnWrite<T> {
    fn default() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }
}

impl<T: Send + Sync + 'static> CopyOnWrite<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.current.load(SeqCst).is_null()
    }

    /// The value, for a look that runs no user code.
    #[inline]
    pub(crate) fn peek<'g>(&'g self, _: &'g Guard) -> Option<&'g T> {
        // SAFETY: a value that was current while the guard was pinned outlives the guard.
        unsafe { self.current.load(SeqCst).as_ref() }
    }

    /// The value, to keep for any length of time.
    #[inline]
    pub(crate) fn load(&self) -> Option<Arc<T>> {
        let _guard = epoch::pin();
        let current = self.current.load(SeqCst);
        // SAFETY: the pointer is from `Arc::into_raw`, and the guard keeps that count alive.
        (!current.is_null()).then(|| unsafe {
            Arc::increment_strong_count(current);
            Arc::from_raw(current)
        })
    }

    /// Replaces `old`, which `peek` gave, unless another thread has. Returns whether it did.
    pub(crate) fn replace(&self, old: Option<&T>, new: Option<T>, guard: &Guard) -> bool {
        let old = old.map_or(ptr::null_mut(), |old| ptr::from_ref(old).cast_mut());
        let new = new.map_or(ptr::null_mut(), |value| Arc::into_raw(Arc::new(value)).cast_mut());
        let replaced = self.current.compare_exchange(old, new, SeqCst, SeqCst);
        match replaced {
            // SAFETY: `old` is unlinked, so only threads that are pinned now can reach it.
            Ok(old) if !old.is_null() => unsafe { guard.defer_unchecked(move || release(old)) },
            Ok(_) => {}
            // SAFETY: `new` was never shared.
            Err(_) => unsafe { release(new) },
        }
        replaced.is_ok()
    }

    /// Replaces the value with what `change` makes of it, unless that is an error.
    /// `change` runs again whenever another thread got there first.
    pub(crate) fn update<E>(&self, mut change: impl FnMut(Option<&T>) -> Result<Option<T>, E>) -> Result<(), E> {
        let guard = epoch::pin();
        loop {
            let old = self.peek(&guard);
            if self.replace(old, change(old)?, &guard) {
                return Ok(());
            }
        }
    }
}

impl<T> Drop for CopyOnWrite<T> {
    fn drop(&mut self) {
        // SAFETY: `&mut self` excludes every reader.
        unsafe { release(self.current.load(Relaxed)) }
    }
}

/// # Safety
/// `value` is null, or a count from `Arc::into_raw` that nobody else will use.
unsafe fn release<T>(value: *mut T) {
    if !value.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Arc::from_raw(value) });
    }
}
