//! How a segment is made, and put into a log.

use super::{BEGAN, FIELD, Lease, ONE_APPENDED, ONE_LEASE, Place, Record, SLOT_WORDS, Segment, record_words};
use crate::engine::Timestamp;
use crate::engine::log::shape::Shape;
use crate::engine::log::slot::{OFFSET_BITS, Slot};
use crate::engine::pool::{Body, Pool};
use crate::engine::sync::{AtomicU64, Relaxed};
use std::{mem, ptr::NonNull, sync::Arc};

/// A segment that only its maker can see, with its first message already in it.
pub(in crate::engine::log) struct Unlinked {
    lease: Lease,
}

impl Unlinked {
    /// `message` is `None` for a stub. Fails if there is no memory.
    pub(in crate::engine::log) fn new(shape: Shape, message: Option<(u8, &[u8])>, pool: &Arc<Pool>) -> Option<Self> {
        let Shape { capacity, room } = shape;
        let record = message.map_or(0, |(_, payload)| record_words(payload.len()));
        assert!(record <= room && capacity <= FIELD as usize && message.is_none() == (capacity == 0));
        let body = Body::new((capacity + 1) * SLOT_WORDS + room, pool)?;
        // Offsets have few bits, so a segment made for one huge record takes no other.
        let (reserved, room) = if room < 1 << OFFSET_BITS { (record, room) } else { (0, 0) };
        let state = AtomicU64::new(ONE_LEASE + reserved as u64);
        // SAFETY: the body has this many words of slots, and the records follow.
        let (slots, records) = (body.start.cast(), unsafe { body.start.add((capacity + 1) * SLOT_WORDS) });
        let bytes_per_message = body.words * 8 / capacity.max(1);
        let (place, address) = (Place::default(), NonNull::dangling());
        let segment =
            Arc::new(Segment { state, room, address, body, place, slots, records, capacity, bytes_per_message });
        let segment = Arc::into_raw(segment).cast_mut();
        // SAFETY: header and body are ours alone, and the body is large enough.
        let lease = unsafe {
            (*segment).address = NonNull::new_unchecked(segment);
            let mut lease = Lease { segment: (*segment).address, progress: 0 };
            for index in 0..=capacity {
                slots.add(index).write(AtomicU64::new(Slot::Open { floor: 0 }.pack()));
            }
            if let Some((mark, payload)) = message {
                let Record { offset } = lease.write(0, mark, payload);
                lease.word(0).store(Slot::Message { delay: 0, offset }.pack(), Relaxed);
                lease.progress = BEGAN + ONE_APPENDED + 1;
            }
            lease
        };
        Some(Self { lease })
    }

    /// Puts the segment at `place` and calls `publish`, which says whether it is now in a log.
    /// If so, the log has a lease, and the caller gets another.
    pub(in crate::engine::log) fn link(
        self,
        place: Place,
        floor: Timestamp,
        publish: impl FnOnce(*mut Segment) -> bool,
    ) -> Result<Lease, Self> {
        let address = self.lease.address();
        // SAFETY: nobody else can see the segment yet.
        unsafe { (*address).place = place };
        if self.lease.is_stub() {
            self.lease.word(0).store(Slot::Open { floor }.pack(), Relaxed);
        }
        let for_the_log = self.lease.clone();
        if !publish(address) {
            return Err(self);
        }
        mem::forget(for_the_log);
        Ok(self.lease)
    }
}
