//! A count of an `Arc` that can be given up early, for a value in a collection that frees late.
#![allow(unsafe_code)]

use super::{AtomicBool, SeqCst};
use std::sync::{Arc, Weak};

pub(crate) struct Counted<T> {
    value: Weak<T>,
    has_count: AtomicBool,
}

impl<T> Counted<T> {
    pub(crate) fn new(value: Arc<T>) -> Self {
        let counted = Self { value: Arc::downgrade(&value), has_count: AtomicBool::new(true) };
        let _ = Arc::into_raw(value);
        counted
    }

    /// The value, while this or anyone else has a count of it.
    #[inline]
    pub(crate) fn get(&self) -> Option<Arc<T>> {
        self.value.upgrade()
    }

    pub(crate) fn release(&self) {
        if self.has_count.swap(false, SeqCst) {
            // SAFETY: `new` left this count, and one thread gets here.
            unsafe { Arc::decrement_strong_count(self.value.as_ptr()) }
        }
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.release();
    }
}
