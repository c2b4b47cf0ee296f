//! A run of one channel's messages in one allocation.
//!
//! The body is `capacity + 1` slots, then the records that they point to. The spare slot can only
//! be fenced or linked. A record is a word of length and mark, then the payload.
//!
//! A pusher reserves room for its record, writes it, and only then fills a slot. Reserving
//! promises nothing to anyone, so a pusher that stops half-way costs some bytes and no more.
//!
//! The body lives as long as there is a [`Lease`] on it, and the log has one while the segment is
//! in it. The header lives on through an epoch, so that a thread which has just found it can still
//! try for a lease. A stalled thread thus holds one body, not every body retired since it stalled.
#![allow(unsafe_code)]

mod unlinked;

pub(super) use unlinked::Unlinked;

use super::slot::{MAX_DELAY, OFFSET_BITS, Slot};
use crate::engine::pool::{Body, FULL_WORDS};
use crate::engine::sync::{Acquire, AtomicU64, Relaxed, SeqCst};
use crate::engine::sys::prefetch;
use crate::engine::{Message, Timestamp};
use crossbeam_epoch as epoch;
use crossbeam_utils::Backoff;
use std::ops::{Range, RangeInclusive};
use std::ptr::{self, NonNull};
use std::{slice, sync::Arc};

const FIELD_BITS: u32 = OFFSET_BITS + 1;
const FIELD: u64 = (1 << FIELD_BITS) - 1;
const ONE_APPENDED: u64 = 1 << FIELD_BITS;
const ONE_LEASE: u64 = 1 << (2 * FIELD_BITS);
const BEGAN: u64 = 1 << (2 * FIELD_BITS);
const ROOM_SHIFT: u32 = 2 * FIELD_BITS + 1;
const STREAK_SHIFT: u32 = ROOM_SHIFT + 2 * OFFSET_BITS;
/// A lease reserves for one more record each time, up to this many more, and up to this many words.
const LONGEST_STREAK: u64 = 15;
const MOST_ROOM: usize = 256;

/// The fields that readers use, from `place.first` on, are a cache line away from `state`, which pushers keep writing.
#[repr(C)]
pub(crate) struct Segment {
    /// `leases:34 appended:15 reserved:15`. `reserved` counts words of record room. `appended`
    /// counts messages that their pusher has told of, so the first open slot is no earlier. Once `leases`
    /// is 0 it stays 0.
    state: AtomicU64,
    /// Words of records that can be reserved.
    room: usize,
    /// This header, as `Arc::into_raw` gave it. `retire` takes that count back.
    address: NonNull<Segment>,
    body: Body,
    pub(super) place: Place,
    slots: NonNull<AtomicU64>,
    records: NonNull<u64>,
    capacity: usize,
    bytes_per_message: usize,
}

// SAFETY: the body is shared only through leases. Its slots are atomic, and each record is written
// by the one thread that reserved it, before the slot that publishes it is filled.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

/// Where a segment stands in its log. Fixed once it is linked.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Place {
    /// Segments before this one.
    pub(super) ordinal: u64,
    /// The timestamp of the last message before this one's first, or 0.
    pub(super) previous: Timestamp,
    /// Messages before this one's first.
    pub(super) first: u64,
    /// The timestamp of this one's first message.
    pub(super) start: Timestamp,
}

/// Room for one record, already written.
#[derive(Clone, Copy)]
pub(super) struct Record {
    offset: usize,
}

#[inline]
pub(crate) fn record_words(len: usize) -> usize {
    1 + len.div_ceil(8)
}

impl Segment {
    #[inline]
    pub(crate) fn lease(&self) -> Option<Lease> {
        self.lease_and_reserve(0).map(|(lease, _)| lease)
    }

    /// Takes a lease, unless the body is gone, and in the same step `words` of room if they fit.
    #[inline]
    fn lease_and_reserve(&self, words: usize) -> Option<(Lease, Option<usize>)> {
        let (state, room) = self.reserve(words..=words, 0..0, ONE_LEASE)?;
        Some((Lease { segment: self.address, progress: (state / ONE_APPENDED) & FIELD }, room.map(|room| room.start)))
    }

    /// Reserves as many of `words` as fit, unless even the least do not, and adds `change` to the state.
    /// It takes `unused` back first, if nobody has reserved since. Returns the state before, and the room.
    #[inline(always)]
    fn reserve(
        &self,
        words: RangeInclusive<usize>,
        unused: Range<usize>,
        change: u64,
    ) -> Option<(u64, Option<Range<usize>>)> {
        let backoff = Backoff::new();
        loop {
            let state = self.state.load(Acquire);
            if state < ONE_LEASE {
                return None;
            }
            let start =
                Some((state & FIELD) as usize).filter(|&reserved| reserved != unused.end).unwrap_or(unused.start);
            let room = (start + words.start() <= self.room).then(|| start..self.room.min(start + words.end()));
            let new = (state & !FIELD) + change + room.as_ref().map_or(start, |room| room.end) as u64;
            if self.state.compare_exchange(state, new, Acquire, Relaxed).is_ok() {
                return Some((state, room));
            }
            backoff.spin();
        }
    }

    #[inline]
    pub(super) fn prefetch_end(&self) {
        let state = self.state.load(Relaxed);
        let record = self.records.addr().get() + 8 * (state & FIELD) as usize;
        [self.slots.addr().get() + 8 * ((state / ONE_APPENDED) & FIELD) as usize, record, record + 64]
            .into_iter()
            .for_each(prefetch);
    }
}

/// Keeps a segment's messages readable. It is small enough to travel in registers.
pub(crate) struct Lease {
    segment: NonNull<Segment>,
    /// `streak:5 room:28 began:1 appended:15 known_filled:15`. Every slot before `known_filled` holds a
    /// message. `appended` counts those of this lease that the segment has not been told of, and `began`
    /// says that the segment's first is one. `streak` counts its reservations.
    progress: u64,
}

// SAFETY: a lease is a counted reference to a `Segment`, which is `Send` and `Sync`.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

/// The first slot of a segment that holds no message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct End {
    pub(super) index: usize,
    pub(super) slot: Slot,
    /// Messages in the log before this point.
    pub(crate) sequence: u64,
    /// The timestamp of the last of those, or 0.
    pub(crate) last: Timestamp,
}

impl End {
    /// Whether this is the end of the whole log, and more can come.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.slot, Slot::Open { .. })
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.slot == Slot::Closed
    }
}

const SLOT_WORDS: usize = size_of::<AtomicU64>().div_ceil(8);

impl Lease {
    /// Like [`Segment::lease`], and copies `payload` in if there is room for it.
    #[inline]
    pub(super) fn with_record(segment: &Segment, mark: u8, payload: &[u8]) -> Option<(Self, Option<Record>)> {
        let (lease, offset) = segment.lease_and_reserve(record_words(payload.len()))?;
        // SAFETY: the room was reserved just now, for this payload.
        let record = offset.map(|offset| unsafe { lease.write(offset, mark, payload) });
        Some((lease, record))
    }

    /// Copies `payload` in if there is room for it. A lease that keeps doing so reserves for several at once.
    #[inline(always)]
    pub(super) fn add_record(&mut self, mark: u8, payload: &[u8]) -> Option<Record> {
        let words = record_words(payload.len());
        if self.room().len() < words {
            self.reserve_more(words)?;
        }
        let room = self.room();
        self.set_room(room.start + words..room.end);
        // SAFETY: this lease reserved the room, and has now taken it off its own.
        Some(unsafe { self.write(room.start, mark, payload) })
    }

    /// Also tells the segment of the messages that this lease has appended.
    #[inline]
    fn reserve_more(&mut self, words: usize) -> Option<()> {
        let streak = self.progress >> STREAK_SHIFT;
        let wanted = (words * (1 + streak as usize)).min(MOST_ROOM).max(words);
        let reserved = self.segment().reserve(words..=wanted, self.room(), self.appended() * ONE_APPENDED);
        let (state, room) = reserved.expect("a lease keeps the body");
        let known_filled = (self.progress & FIELD).max((state / ONE_APPENDED) & FIELD);
        self.progress = (streak + 1).min(LONGEST_STREAK) << STREAK_SHIFT | self.progress & BEGAN | known_filled;
        self.set_room(room?);
        Some(())
    }

    /// Words that it has reserved and not written.
    #[inline(always)]
    fn room(&self) -> Range<usize> {
        let field = |shift: u32| (self.progress >> shift & FIELD >> 1) as usize;
        field(ROOM_SHIFT)..field(ROOM_SHIFT + OFFSET_BITS)
    }

    #[inline(always)]
    fn set_room(&mut self, room: Range<usize>) {
        let packed = (room.end as u64) << OFFSET_BITS | room.start as u64;
        self.progress = self.progress & !(((1 << (2 * OFFSET_BITS)) - 1) << ROOM_SHIFT) | packed << ROOM_SHIFT;
    }

    /// # Safety
    /// The caller alone has `record_words(payload.len())` words at `offset`.
    #[inline]
    unsafe fn write(&self, offset: usize, mark: u8, payload: &[u8]) -> Record {
        // SAFETY: the caller's promise.
        unsafe {
            let record = self.segment().records.add(offset);
            record.write((payload.len() as u64) << 8 | u64::from(mark));
            ptr::copy_nonoverlapping(payload.as_ptr(), record.add(1).cast().as_ptr(), payload.len());
        }
        // Segments come round through the whole history, so the next records' lines are cold.
        let next = self.segment().records.as_ptr().wrapping_add(offset + record_words(payload.len()));
        prefetch(next.wrapping_add(16).addr());
        prefetch(next.wrapping_add(24).addr());
        Record { offset }
    }

    /// Makes `record`, which this lease wrote, the message at `end`, if `end` is still open.
    #[inline]
    pub(super) fn commit(&mut self, end: &End, record: Record, timestamp: Timestamp) -> bool {
        let slot = Slot::Message { delay: timestamp - self.start(), offset: record.offset };
        let committed = self.replace(end, slot);
        if committed {
            prefetch(self.segment().slots.as_ptr().wrapping_add(end.index + 24).addr());
            self.progress = (self.progress & !FIELD) + ONE_APPENDED + end.index as u64 + 1;
        }
        committed
    }

    #[inline]
    pub(super) fn can_commit(&self, end: &End, timestamp: Timestamp) -> bool {
        end.index < self.segment().capacity && timestamp - self.start() <= MAX_DELAY
    }

    /// The one compare-and-swap that every change to a log comes down to.
    #[inline]
    pub(super) fn replace(&self, end: &End, slot: Slot) -> bool {
        end.is_open() && self.word(end.index).compare_exchange(end.slot.pack(), slot.pack(), SeqCst, SeqCst).is_ok()
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index <= self.segment().capacity);
        // SAFETY: the slot is in bounds and initialised, and the lease keeps the body.
        unsafe { self.segment().slots.add(index).as_ref() }
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> Slot {
        Slot::unpack(self.word(index).load(SeqCst))
    }

    #[inline]
    pub(super) fn timestamp(&self, index: usize) -> Option<Timestamp> {
        match self.slot(index) {
            Slot::Message { delay, .. } => Some(self.start() + delay),
            _ => None,
        }
    }

    /// The timestamp of the message before slot `index`, or 0.
    #[inline]
    pub(crate) fn timestamp_before(&self, index: usize) -> Timestamp {
        let within = index.checked_sub(1).and_then(|index| self.timestamp(index));
        within.unwrap_or_else(|| self.place().previous)
    }

    /// # Panics
    /// If one of the slots holds no message.
    #[inline]
    pub(crate) fn messages(&self, slots: Range<usize>) -> impl ExactSizeIterator<Item = Message<'_>> {
        let &Segment { slots: first, records, capacity, place: Place { start, .. }, .. } = self.segment();
        // SAFETY: the slots are initialised, and the lease keeps the body.
        let all = unsafe { slice::from_raw_parts(first.as_ptr(), capacity) };
        all[slots].iter().map(move |slot| {
            let Slot::Message { delay, offset } = Slot::unpack(slot.load(Acquire)) else { panic!("not a message") };
            // SAFETY: the record was complete before its slot was filled, and never changes.
            let (header, data) = unsafe {
                let record = records.add(offset);
                let header = record.read();
                (header, slice::from_raw_parts(record.add(1).cast().as_ptr(), (header >> 8) as usize))
            };
            Message { timestamp: start + delay, data, mark: header as u8 }
        })
    }

    #[inline]
    pub(crate) fn end(&self) -> End {
        let mut index = self.known_filled();
        loop {
            match self.slot(index) {
                Slot::Message { .. } => index += 1,
                slot => {
                    let (sequence, last) = (self.first() + index as u64, self.timestamp_before(index));
                    return End { index, slot, sequence, last };
                }
            }
        }
    }

    #[inline]
    pub(super) fn segment(&self) -> &Segment {
        // SAFETY: the header is retired only after the last lease is gone.
        unsafe { self.segment.as_ref() }
    }

    pub(super) fn address(&self) -> *mut Segment {
        self.segment.as_ptr()
    }

    #[inline]
    pub(super) fn place(&self) -> &Place {
        &self.segment().place
    }

    /// The sequence number of the segment's first message.
    #[inline]
    pub(crate) fn first(&self) -> u64 {
        self.place().first
    }

    #[inline]
    pub(crate) fn start(&self) -> Timestamp {
        self.place().start
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.segment().capacity
    }

    /// Whether it is small enough to be kept in case it is needed again.
    #[inline]
    pub(crate) fn is_small(&self) -> bool {
        self.segment().body.words <= FULL_WORDS
    }

    pub(crate) fn is_stub(&self) -> bool {
        self.segment().capacity == 0
    }

    #[inline]
    pub(super) fn known_filled(&self) -> usize {
        (self.progress & FIELD) as usize
    }

    #[inline]
    fn appended(&self) -> u64 {
        (self.progress / ONE_APPENDED) & FIELD
    }

    /// The slot of the message that it has just appended.
    #[inline]
    pub(crate) fn last_appended(&self) -> usize {
        self.known_filled() - 1
    }

    /// Whether this lease appended the segment's first message, and so linked it.
    #[inline]
    pub(crate) fn began_segment(&self) -> bool {
        self.progress & BEGAN != 0
    }

    /// The header, counted. It does not keep the body.
    pub(crate) fn header(&self) -> Arc<Segment> {
        // SAFETY: the address is from `Arc::into_raw`, and a lease keeps that count.
        unsafe {
            Arc::increment_strong_count(self.address());
            Arc::from_raw(self.address())
        }
    }

    /// Bytes that the segment occupies.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Segment>() + self.segment().body.words * 8
    }

    /// About how many bytes each of its messages takes.
    #[inline]
    pub(super) fn bytes_per_message(&self) -> usize {
        self.segment().bytes_per_message
    }

    /// About how many messages it holds, and how many words their records take.
    pub(super) fn usage(&self) -> (usize, usize) {
        (self.end().index, (self.segment().state.load(Relaxed) & FIELD) as usize)
    }

    /// Gives up the lease that the log has had since [`Unlinked::link`].
    ///
    /// # Safety
    /// Call it once for each linked segment, after the log's head and tail have left it.
    pub(super) unsafe fn release_for_the_log(&self) {
        self.segment().state.fetch_sub(ONE_LEASE, SeqCst);
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        let state = self.segment().state.fetch_add(ONE_LEASE, Relaxed);
        if state > u64::MAX / 2 {
            // As `Arc` does: only leaking billions of leases gets here.
            std::process::abort();
        }
        Self { segment: self.segment, progress: self.progress & FIELD }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if !self.room().is_empty() {
            self.segment().reserve(0..=0, self.room(), 0);
        }
        let change = (self.appended() * ONE_APPENDED).wrapping_sub(ONE_LEASE);
        if self.segment().state.fetch_add(change, SeqCst) < 2 * ONE_LEASE {
            // SAFETY: that was the last lease.
            unsafe { retire(self.segment) }
        }
    }
}

/// # Safety
/// The segment's last lease has just been given up.
#[cold]
unsafe fn retire(segment: NonNull<Segment>) {
    // SAFETY: no lease can be taken any more, so nobody uses the body. The log no longer points to
    // the header, so only threads that are pinned now can reach it without a count of their own.
    unsafe {
        segment.as_ref().body.free();
        epoch::pin().defer_unchecked(move || drop(Arc::from_raw(segment.as_ptr())));
    }
}
