//! A box that is filled on first use. Unlike `OnceLock`, no thread waits for another.
#![allow(unsafe_code)]

use super::{AtomicPtr, Relaxed, SeqCst};
use std::{marker::PhantomData, ptr, sync::Arc};

pub(crate) struct OnceBox<T> {
    value: AtomicPtr<T>,
    /// Shared like an `Arc`: any thread may make the value, read it or drop it.
    owns: PhantomData<Arc<T>>,
}

impl<T> Default for OnceBox<T> {
    fn default() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }
}

impl<T> OnceBox<T> {
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: once set, the box stays until `self` is dropped.
        unsafe { self.value.load(SeqCst).as_ref() }
    }

    pub(crate) fn get_or_default(&self) -> &T
    where
        T: Default,
    {
        loop {
            if let Some(value) = self.get() {
                return value;
            }
            let new = Box::into_raw(Box::default());
            if self.value.compare_exchange(ptr::null_mut(), new, SeqCst, SeqCst).is_err() {
                // SAFETY: `new` was never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl<T> Drop for OnceBox<T> {
    fn drop(&mut self) {
        let value = self.value.load(Relaxed);
        if !value.is_null() {
            // SAFETY: it came from `Box::into_raw`, and `&mut self` excludes every reader.
            drop(unsafe { Box::from_raw(value) });
        }
    }
}
