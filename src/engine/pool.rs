//! Memory for the bodies of segments and chunks.
//!
//! Bodies of the full size are reused. That keeps a busy channel out of the allocator, and keeps
//! memory that one thread frees from lying idle in an arena that another thread cannot use.
#![allow(unsafe_code)]

use crate::engine::sync::{AtomicPtr, MODEL_CHECKING, Relaxed, SeqCst};
use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// The size, in words, to which segments grow.
pub(crate) const FULL_WORDS: usize = (64 << 10) / 8;

#[derive(Default)]
pub(crate) struct Pool {
    spare: [AtomicPtr<u64>; if MODEL_CHECKING { 0 } else { 8 }],
}

/// Uninitialised words, which stay allocated until [`Body::free`].
pub(crate) struct Body {
    pub(crate) start: NonNull<u64>,
    pub(crate) words: usize,
    pool: Option<Arc<Pool>>,
}

/// The `tmq` command's allocator knows bodies by this alignment.
const ALIGN: usize = 16;

fn layout(words: usize) -> Option<Layout> {
    Layout::from_size_align(words.checked_mul(8)?, ALIGN).ok()
}

impl Body {
    pub(crate) fn new(words: usize, pool: &Arc<Pool>) -> Option<Self> {
        assert!(words > 0);
        let pool = (words == FULL_WORDS).then(|| Arc::clone(pool));
        let spares = pool.iter().flat_map(|pool| &pool.spare);
        let reused = spares
            .filter(|spare| !spare.load(Relaxed).is_null())
            .find_map(|spare| NonNull::new(spare.swap(ptr::null_mut(), SeqCst)));
        let start = match reused {
            Some(start) => start,
            // SAFETY: the size is not zero.
            None => NonNull::new(unsafe { alloc::alloc(layout(words)?) })?.cast(),
        };
        Some(Self { start, words, pool })
    }

    /// # Safety
    /// Call it once, after the last use of the memory.
    pub(crate) unsafe fn free(&self) {
        let start = self.start.as_ptr();
        let mut spares = self.pool.iter().flat_map(|pool| &pool.spare);
        if !spares.any(|spare| spare.compare_exchange(ptr::null_mut(), start, SeqCst, Relaxed).is_ok()) {
            // SAFETY: the caller's promise.
            unsafe { deallocate(start, self.words) }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for start in self.spare.iter().map(|spare| spare.load(Relaxed)) {
            if !start.is_null() {
                // SAFETY: a spare body belongs to the pool alone.
                unsafe { deallocate(start, FULL_WORDS) }
            }
        }
    }
}

/// # Safety
/// `start` is from `Body::new(words)`, and unused.
unsafe fn deallocate(start: *mut u64, words: usize) {
    // SAFETY: the caller's promise; `Body::new` checked this very layout.
    unsafe { alloc::dealloc(start.cast(), Layout::from_size_align_unchecked(words * 8, ALIGN)) }
}
