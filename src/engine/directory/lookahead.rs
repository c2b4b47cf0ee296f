//! Fetches the channels of a group of look-ups into the cache together.
//!
//! A look-up among many channels waits for memory twice: for its slot, and then for its record. Most of
//! each wait is address translation, which overlaps with other fetches but not with a push, because
//! atomic swaps and the clock wait for it. So a whole group is fetched first, and then used.

use super::{Directory, RECORD_LINES, record};
use crate::engine::channel::Channel;
use crate::engine::sync::MODEL_CHECKING;
use crate::engine::sys::prefetch_shared;
use crossbeam_epoch::Guard;
use std::cell::{Cell, OnceCell};

/// So many channels are fetched together.
pub(crate) const GROUP: usize = if MODEL_CHECKING { 2 } else { 64 };
const UNKNOWN: usize = 0;
const ABSENT: usize = 1;

/// Remembers up to `N` look-ups, and keeps the thread pinned for the records that they found.
pub(crate) struct Lookahead<'d, const N: usize> {
    directory: &'d Directory,
    guard: OnceCell<Guard>,
    /// `UNKNOWN`, `ABSENT`, or an address that was found under `guard`.
    found: [Cell<usize>; N],
}

/// What a probe found by the hash alone. It may be out of date, or another name's channel.
#[derive(Clone, Copy)]
pub(crate) enum Hint<'g> {
    Unknown,
    Absent,
    Likely(&'g Channel),
}

impl<'d, const N: usize> Lookahead<'d, N> {
    #[inline(always)]
    pub(crate) fn new(directory: &'d Directory) -> Self {
        Self { directory, guard: OnceCell::new(), found: [const { Cell::new(UNKNOWN) }; N] }
    }

    #[inline(always)]
    pub(crate) fn pin(&self) -> &Guard {
        self.guard.get_or_init(crossbeam_epoch::pin)
    }

    /// Also forgets the records, which may be freed from now on.
    #[inline(always)]
    pub(crate) fn unpin(&mut self) {
        self.found = [const { Cell::new(UNKNOWN) }; N];
        self.guard.take();
    }

    /// Starts fetching up to `N` channels. Their hints replace the earlier ones, in the same order.
    #[inline]
    pub(crate) fn fetch(&self, hashes: &[u64]) {
        let (table, guard, found) = (&self.directory.all, self.pin(), &self.found[..hashes.len()]);
        hashes.iter().for_each(|&hash| table.prefetch(hash, guard));
        found.iter().zip(hashes).for_each(|(found, &hash)| found.set(table.first(hash, guard).unwrap_or(ABSENT)));
        // Without a branch, which would be a guess for each channel.
        let (mut records, mut len) = ([0; N], 0);
        for address in found.iter().map(Cell::get) {
            records[len % N] = address;
            len += usize::from(address != ABSENT);
        }
        // One line of each comes first, so that more pages are translated at a time.
        let [first, rest @ ..] = RECORD_LINES;
        records[..len].iter().for_each(|address| prefetch_shared(address + first));
        records[..len].iter().for_each(|address| rest.iter().for_each(|offset| prefetch_shared(address + offset)));
    }

    #[inline(always)]
    pub(crate) fn hint(&self, index: usize) -> Hint<'_> {
        match self.found.get(index).map_or(UNKNOWN, Cell::get) {
            UNKNOWN => Hint::Unknown,
            ABSENT => Hint::Absent,
            address => Hint::Likely(record(address, self.pin())),
        }
    }
}
