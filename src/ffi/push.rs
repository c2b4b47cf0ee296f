//! Pushing by name.

use super::boundary::*;
use super::engine::tmq_engine;
use super::status::{Outcome, TMQ_OK, tmq_status};
use std::ffi::{c_char, c_void};

/// One payload of a batch.
#[repr(C)]
pub struct tmq_bytes {
    /// May be NULL if `len` is 0.
    pub data: *const c_void,
    /// In bytes.
    pub len: usize,
}

/// A `tmq_bytes` that has been checked.
#[repr(transparent)]
pub(super) struct Payload(tmq_bytes);

impl AsRef<[u8]> for Payload {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the C rules, for the call in which `payloads` made it.
        unsafe { bytes(self.0.data, self.0.len, "") }.unwrap_or_default()
    }
}

pub(super) unsafe fn payloads<'a>(first: *const tmq_bytes, count: usize) -> Outcome<&'a [Payload]> {
    // SAFETY: the C rules. The two types have one layout.
    unsafe {
        let payloads = items(first.cast::<Payload>(), count, "the batch")?;
        payloads.iter().try_for_each(|Payload(payload)| bytes(payload.data, payload.len, "a payload").map(drop))?;
        Ok(payloads)
    }
}

/// Appends a copy of a message to a channel, and runs the callbacks that are due.
/// `timestamp` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_push(
    engine: *const tmq_engine,
    channel: *const c_char,
    data: *const c_void,
    len: usize,
    timestamp: *mut u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(timestamp, borrow(engine)?.push(string(channel, "the channel")?, bytes(data, len, "the payload")?)?);
        Ok(TMQ_OK)
    })
}

/// Appends messages in order, faster than one by one. Other threads' pushes may land between them.
/// If one is too large, none is stored. `timestamp`, which may be NULL, gets that of the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_push_batch(
    engine: *const tmq_engine,
    channel: *const c_char,
    batch: *const tmq_bytes,
    count: usize,
    timestamp: *mut u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(timestamp, borrow(engine)?.push_batch(string(channel, "the channel")?, payloads(batch, count)?)?.timestamp);
        Ok(TMQ_OK)
    })
}
