//! A heavy channel's messages: a lock-free chain of [segments](segment).
//!
//! A log has exactly one open [slot](slot), at its end, and every change is a compare-and-swap
//! on that slot:
//!
//! | change | the slot becomes |
//! |---|---|
//! | append | a message, with its timestamp |
//! | append to a full segment | a link to a new segment, which already holds the message |
//! | fence | open still, with a higher floor |
//! | trim the last segment | a link to a stub |
//! | close | closed |
//!
//! So a message gets its place and its timestamp in one step, and is complete when it appears.
//! A pusher that chose its timestamp before another's append or fence finds the slot changed, and
//! chooses again: nothing lands behind a cursor.
//!
//! `head` and `tail` move as in the Michael-Scott queue. `tail` may lag by one link, and whoever
//! notices moves it on. `head` never passes `tail`. The log has a lease on each segment from `head`
//! on, and gives it up when `head` leaves.
#![allow(unsafe_code)]

mod position;
mod segment;
mod shape;
mod slot;

pub(crate) use position::{Excerpt, Index, Next, Position, Run};
pub(crate) use segment::{End, Lease, Segment, record_words};
pub(crate) use shape::Growth;

use super::Timestamp;
use super::pool::Pool;
use super::sync::{AtomicPtr, Relaxed, SeqCst};
use super::sys::prefetch_shared;
use super::timeline::Stamps;
use crossbeam_epoch as epoch;
use crossbeam_utils::Backoff;
use segment::{Place, Unlinked};
use shape::Shape;
use slot::Slot;
use std::{ptr, sync::Arc};

pub(crate) struct Log {
    head: AtomicPtr<Segment>,
    tail: AtomicPtr<Segment>,
}

/// What an append needs from the engine.
pub(crate) struct Append<'a, G: Fn() -> Growth> {
    pub(crate) pool: &'a Arc<Pool>,
    pub(crate) growth: G,
    pub(crate) mark: u8,
}

pub(crate) enum Refused {
    Closed,
    OutOfMemory,
}

impl Log {
    /// A log that follows on from `first` messages, the last at `previous`. Fails if there is no memory.
    pub(crate) fn new(pool: &Arc<Pool>, first: u64, previous: Timestamp) -> Option<Self> {
        let place = Place { ordinal: 0, previous, first, start: previous };
        let stub = Unlinked::new(Shape::STUB, None, pool)?.link(place, 0, |_| true).ok()?;
        Some(Self { head: AtomicPtr::new(stub.address()), tail: AtomicPtr::new(stub.address()) })
    }

    /// Tries `lease` on what `pointer`, the head or the tail, points to, until it succeeds.
    #[inline(always)]
    fn enter<T>(pointer: &AtomicPtr<Segment>, lease: impl Fn(&Segment) -> Option<T>) -> T {
        let _guard = epoch::pin();
        loop {
            // SAFETY: a header is retired after head and tail have left it, and we are pinned.
            // For the same reason, a failure means that the pointer has moved.
            if let Some(leased) = lease(unsafe { &*pointer.load(SeqCst) }) {
                return leased;
            }
        }
    }

    /// Starts fetching the last segment's header.
    #[inline]
    pub(crate) fn prefetch_tail(&self) {
        let tail = self.tail.load(Relaxed).addr();
        [0, 64, size_of::<Segment>() - 1].into_iter().for_each(|offset| prefetch_shared(tail + offset));
    }

    /// Starts fetching where the next message will go.
    #[inline]
    pub(crate) fn prefetch_end(&self, _: &epoch::Guard) {
        // SAFETY: as in `enter`.
        unsafe { &*self.tail.load(SeqCst) }.prefetch_end();
    }

    pub(crate) fn head(&self) -> Lease {
        Self::enter(&self.head, Segment::lease)
    }

    /// The last segment or the one before it.
    fn newest(&self) -> Lease {
        Self::enter(&self.tail, Segment::lease)
    }

    /// The last segment, and where it ends.
    pub(crate) fn tail(&self) -> (Lease, End) {
        loop {
            let tail = self.newest();
            let end = tail.end();
            match end.slot {
                Slot::Link { address } => self.move_tail(&tail, address),
                _ => return (tail, end),
            }
        }
    }

    /// Moves the tail on from `from`, unless it has moved. If it has not, the head has not passed
    /// `from` either, so the next segment is still in the log.
    fn move_tail(&self, from: &Lease, next: usize) {
        let next = ptr::with_exposed_provenance_mut(next);
        let _ = self.tail.compare_exchange(from.address(), next, SeqCst, SeqCst);
    }

    /// The segment that `lease`, of this log, links to at `address`, unless it has been trimmed.
    fn follow(&self, lease: &Lease, address: usize) -> Option<Lease> {
        let _guard = epoch::pin();
        // SAFETY: as in `enter`.
        let head = unsafe { &*self.head.load(SeqCst) };
        if head.place.ordinal > lease.place().ordinal + 1 {
            return None;
        }
        // SAFETY: the head had not left the next segment when we were already pinned.
        unsafe { &*ptr::with_exposed_provenance::<Segment>(address) }.lease()
    }

    /// Appends `first`, and as many of `rest` as go into the same segment without a struggle.
    /// Returns how many that is. `recent` is any lease at all, which is used again if it is on the tail.
    #[inline(always)]
    pub(crate) fn append<G: Fn() -> Growth>(
        &self,
        how: &Append<'_, G>,
        stamps: &mut Stamps<'_>,
        recent: Option<Lease>,
        first: &[u8],
        rest: &[impl AsRef<[u8]>],
    ) -> Result<(Lease, usize), Refused> {
        let (mut lease, mut count) = (self.append_one(how, stamps, recent, first)?, 1);
        stamps.advance();
        for payload in rest {
            let Some(record) = lease.add_record(how.mark, payload.as_ref()) else { break };
            let end = lease.end();
            let (Slot::Open { floor }, true) = (end.slot, end.index < lease.capacity()) else { break };
            let timestamp = stamps.after(floor.max(end.last));
            if !(lease.can_commit(&end, timestamp) && lease.commit(&end, record, timestamp)) {
                break;
            }
            stamps.advance();
            count += 1;
        }
        Ok((lease, count))
    }

    #[inline(always)]
    fn append_one<G: Fn() -> Growth>(
        &self,
        how: &Append<'_, G>,
        stamps: &mut Stamps<'_>,
        recent: Option<Lease>,
        payload: &[u8],
    ) -> Result<Lease, Refused> {
        // Kept across lost races: a large message that was copied for each would never win one.
        let mut next_segment = None;
        let backoff = Backoff::new();
        let mut recent = recent.filter(|lease| lease.address() == self.tail.load(SeqCst));
        loop {
            let (mut lease, record) = match recent.take() {
                Some(mut lease) => {
                    let record = lease.add_record(how.mark, payload);
                    (lease, record)
                }
                None => Self::enter(&self.tail, |tail| Lease::with_record(tail, how.mark, payload)),
            };
            loop {
                let end = lease.end();
                let floor = match end.slot {
                    Slot::Open { floor } => floor.max(end.last),
                    Slot::Link { address } => break self.move_tail(&lease, address),
                    _ => return Err(Refused::Closed),
                };
                let timestamp = stamps.after(floor);
                if let Some(record) = record.filter(|_| lease.can_commit(&end, timestamp)) {
                    if lease.commit(&end, record, timestamp) {
                        return Ok(lease);
                    }
                    backoff.spin();
                } else if let Some(appended) = self.roll(how, &lease, &end, timestamp, payload, &mut next_segment)? {
                    return Ok(appended);
                }
            }
        }
    }

    /// Tries once to append by linking a new segment at `end`.
    #[cold]
    fn roll<G: Fn() -> Growth>(
        &self,
        how: &Append<'_, G>,
        tail: &Lease,
        end: &End,
        timestamp: Timestamp,
        payload: &[u8],
        prepared: &mut Option<Unlinked>,
    ) -> Result<Option<Lease>, Refused> {
        let next = match prepared.take() {
            Some(next) => next,
            None => {
                let shape = Shape::after(tail, payload.len(), timestamp, (how.growth)());
                Unlinked::new(shape, Some((how.mark, payload)), how.pool).ok_or(Refused::OutOfMemory)?
            }
        };
        Ok(self.link(tail, end, next, timestamp).map_err(|next| *prepared = Some(next)).ok())
    }

    fn link(&self, tail: &Lease, end: &End, next: Unlinked, start: Timestamp) -> Result<Lease, Unlinked> {
        let Slot::Open { floor } = end.slot else { return Err(next) };
        let place = Place { ordinal: tail.place().ordinal + 1, first: end.sequence, previous: end.last, start };
        next.link(place, floor, |next| {
            let address = next.expose_provenance();
            let linked = tail.replace(end, Slot::Link { address });
            if linked {
                self.move_tail(tail, address);
            }
            linked
        })
    }

    /// Makes every later message later than `time`. Returns the end of the log at that moment, or
    /// `None` if the log is closed.
    pub(crate) fn fence(&self, time: Timestamp) -> Option<End> {
        loop {
            let (tail, end) = self.tail();
            let Slot::Open { floor } = end.slot else { return None };
            if floor.max(end.last) >= time || tail.replace(&end, Slot::Open { floor: time }) {
                return Some(end);
            }
        }
    }

    /// Makes a [`close`](Self::close) that is under way ask again. False if it has already happened.
    pub(crate) fn disturb_closing(&self) -> bool {
        loop {
            let (tail, end) = self.tail();
            let Slot::Open { floor } = end.slot else { return false };
            if !tail.is_stub() || tail.replace(&end, Slot::Open { floor: floor + 1 }) {
                return true;
            }
        }
    }

    /// Closes the log if it holds no message and `agree`, shown its end, says so.
    pub(crate) fn close(&self, agree: impl Fn(&End) -> bool) -> Option<End> {
        loop {
            let head = self.head();
            let end = head.end();
            if !head.is_stub() || !end.is_open() || !agree(&end) {
                return None;
            }
            if head.replace(&end, Slot::Closed) {
                return Some(end);
            }
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.tail().1.is_closed()
    }

    /// Removes `head`, a segment of this log, if it is still the first and still ends at `end`.
    pub(crate) fn trim(&self, head: &Lease, end: &End, pool: &Arc<Pool>) -> bool {
        let next = match end.slot {
            Slot::Link { address } => address,
            _ if head.is_stub() => return false,
            _ => {
                let stub = Unlinked::new(Shape::STUB, None, pool);
                let Some(Ok(stub)) = stub.map(|stub| self.link(head, end, stub, end.last)) else { return false };
                stub.address().expose_provenance()
            }
        };
        self.move_head(head, next)
    }

    fn move_head(&self, head: &Lease, next: usize) -> bool {
        self.move_tail(head, next);
        let next = ptr::with_exposed_provenance_mut(next);
        let moved = self.head.compare_exchange(head.address(), next, SeqCst, SeqCst).is_ok();
        if moved {
            // SAFETY: one thread moves the head off a segment, and the tail has left it too.
            unsafe { head.release_for_the_log() };
        }
        moved
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let mut next = self.head.load(Relaxed);
        // SAFETY: the log has a lease on every segment from the head on.
        while let Some(lease) = unsafe { next.as_ref() }.and_then(Segment::lease) {
            next = match lease.end().slot {
                Slot::Link { address } => ptr::with_exposed_provenance_mut(address),
                _ => ptr::null_mut(),
            };
            // SAFETY: each segment is visited once, and nobody can read the head or tail again.
            unsafe { lease.release_for_the_log() };
        }
    }
}
