//! The command's allocator. The library leaves that choice to its host.
//!
//! mimalloc is the faster one, but it keeps each size on pages of its own. At the memory limit segments
//! drift from size to size, and a few that stay hold on to the pages of each size that the rest have left.
//! So blocks of a segment's size come from glibc, which joins free neighbours of any size.
#![allow(unsafe_code)]

use mimalloc::MiMalloc;
use std::alloc::{GlobalAlloc, Layout, System};

#[global_allocator]
static ALLOCATOR: BySize = BySize;

struct BySize;

/// The alignment tells segments from nearly all of the server's own blocks, which thus take no lock.
#[inline(always)]
fn is_like_segment(size: usize, align: usize) -> bool {
    cfg!(target_env = "gnu") && align == 16 && (1 << 10..=72 << 10).contains(&size)
}

/// Gives all threads one glibc arena, so that each can use what another has freed. Call it before they start.
pub(crate) fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no other thread is running.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

// SAFETY: a block's layout picks its allocator, so it goes back to the one that it came from. Each
// call passes the caller's promises on.
unsafe impl GlobalAlloc for BySize {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if is_like_segment(layout.size(), layout.align()) { System.alloc(layout) } else { MiMalloc.alloc(layout) }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if is_like_segment(layout.size(), layout.align()) {
                System.alloc_zeroed(layout)
            } else {
                MiMalloc.alloc_zeroed(layout)
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if is_like_segment(layout.size(), layout.align()) {
                System.dealloc(block, layout)
            } else {
                MiMalloc.dealloc(block, layout)
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. The caller promises that `size` makes a layout, and both blocks have the copied bytes.
        unsafe {
            if !is_like_segment(layout.size(), layout.align()) && !is_like_segment(size, layout.align()) {
                return MiMalloc.realloc(block, layout, size);
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            new
        }
    }
}
