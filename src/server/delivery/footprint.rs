//! Counts the memory that delivery holds. None of it leaves its thread, so the count is one event loop's.

use std::cell::Cell;

thread_local! {
    static FOOTPRINT: Cell<usize> = const { Cell::new(0) };
}

/// Bytes in this thread's pages, and in the lists that point into them.
pub(crate) fn footprint() -> usize {
    FOOTPRINT.get()
}

/// One object's part of the footprint, for as long as it lives.
#[derive(Default)]
pub(super) struct Charge(usize);

impl Charge {
    #[inline]
    pub(super) fn set(&mut self, bytes: usize) {
        if bytes != self.0 {
            FOOTPRINT.set(FOOTPRINT.get() + bytes - std::mem::replace(&mut self.0, bytes));
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
