//! The first few readers of a channel, in one word of its record.
//!
//! A single reader sits in the word itself. More sit in a copy-on-write array that the word points to.

use crate::engine::inbox::{Inbox, Key};
use crate::engine::sync::{AtomicU128, MODEL_CHECKING, Relaxed, SeqCst};
use crossbeam_epoch::Guard;
use std::ptr;

/// Each costs every light push a notice. Further readers make the channel heavy, where they cost nothing.
const MAX_SEATS: usize = if MODEL_CHECKING { 2 } else { 16 };
const ARRAY: u128 = 1;

/// `key:64 inbox:64` for one reader, `len:64 address:63 1` for an array, or 0.
#[derive(Default)]
pub(crate) struct Seats(AtomicU128);

/// One reader's subscription.
#[derive(Clone, Copy)]
pub(crate) struct Seat<'g> {
    pub(crate) inbox: &'g Inbox,
    pub(crate) key: Key,
}

fn array(word: u128) -> Option<*mut [u128]> {
    let start = ptr::with_exposed_provenance_mut((word - (word & ARRAY)) as usize);
    (word & ARRAY != 0).then(|| ptr::slice_from_raw_parts_mut(start, (word >> 64) as usize))
}

/// # Safety
/// Nobody uses the word's array again.
unsafe fn free(word: u128) {
    // SAFETY: an array is a leaked box; the rest is the caller's promise.
    drop(array(word).map(|array| unsafe { Box::from_raw(array) }));
}

/// The seats in `word`, which was loaded under the guard.
#[inline(always)]
fn unpack(word: u128, _: &Guard) -> impl Iterator<Item = u128> {
    // SAFETY: a replaced array is freed through the epoch collector, and we are pinned.
    let several = array(word).map_or(&[][..], |array| unsafe { &*array });
    (word != 0 && several.is_empty()).then_some(word).into_iter().chain(several.iter().copied())
}

impl Seats {
    #[inline(always)]
    pub(crate) fn iter<'g>(&self, guard: &'g Guard) -> impl Iterator<Item = Seat<'g>> + use<'g> {
        unpack(self.0.load(SeqCst), guard).map(|seat| Seat {
            // SAFETY: the promise made to `join`, and we were pinned when it was seated.
            inbox: unsafe { &*ptr::with_exposed_provenance(seat as usize) },
            key: Key::unpack((seat >> 64) as u64),
        })
    }

    /// Returns false if there is no room.
    ///
    /// # Safety
    /// The inbox must `leave`, and then outlive every thread that is pinned.
    pub(crate) unsafe fn join(&self, Seat { inbox, key }: Seat<'_>, guard: &Guard) -> bool {
        let seat = u128::from(key.pack()) << 64 | ptr::from_ref(inbox).expose_provenance() as u128;
        self.update(guard, |word| {
            (unpack(word, guard).count() < MAX_SEATS).then(|| pack(unpack(word, guard).chain([seat])))
        })
    }

    pub(crate) fn leave(&self, inbox: &Inbox, guard: &Guard) {
        let is_other = |&seat: &u128| seat as usize != ptr::from_ref(inbox).addr();
        self.update(guard, |word| Some(pack(unpack(word, guard).filter(is_other))));
    }

    fn update(&self, guard: &Guard, change: impl Fn(u128) -> Option<u128>) -> bool {
        loop {
            let old = self.0.load(SeqCst);
            let Some(new) = change(old) else { return false };
            if self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok() {
                if old & ARRAY != 0 {
                    // SAFETY: the array is unlinked, so only threads that are pinned now can reach it.
                    unsafe { guard.defer_unchecked(move || free(old)) };
                }
                return true;
            }
            // SAFETY: `new` was never shared.
            unsafe { free(new) };
        }
    }
}

fn pack(mut seats: impl Iterator<Item = u128>) -> u128 {
    match (seats.next(), seats.next()) {
        (Some(first), Some(second)) => {
            let array = Box::into_raw([first, second].into_iter().chain(seats).collect::<Box<[u128]>>());
            (array.len() as u128) << 64 | array.expose_provenance() as u128 | ARRAY
        }
        (one, _) => one.unwrap_or(0),
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        // SAFETY: `&mut self` excludes every reader.
        unsafe { free(self.0.load(Relaxed)) }
    }
}
