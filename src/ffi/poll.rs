//! Cursors and polls.

use super::boundary::*;
use super::engine::tmq_engine;
use super::message::{TMQ_UNKNOWN, tmq_message};
use super::status::{Outcome, TMQ_GAP, TMQ_OK, tmq_status};
use crate::{Engine, Event, Namespace, Origin, Polled, Token, Topic};
use std::ffi::{c_char, c_void};
use std::time::Duration;

/// The cursor before all that is kept. It yields a gap first if earlier messages have expired or
/// been evicted.
pub const TMQ_OLDEST: u64 = 0;
/// The cursor after all that has been pushed.
pub const TMQ_NOW: u64 = 0xFFFF_FFFF_FFFF_FFFF;
/// A timeout that never passes. Any negative number means the same.
#[allow(dead_code, reason = "for the header")]
pub const TMQ_FOREVER: i64 = -1;

const _: () = assert!(TMQ_OLDEST == crate::OLDEST && TMQ_NOW == crate::NOW);

/// What a poll found. Only the library makes these, and later versions may add fields.
#[repr(C)]
pub struct tmq_batch {
    /// How many bytes of this struct the library has filled.
    pub size: usize,
    /// 0, or how many messages are missing before the first one here, or `TMQ_UNKNOWN`.
    /// For a pattern, they may be missing among these messages too.
    pub missed: u64,
    /// Oldest first, each with its channel. None is a gap.
    pub messages: *const tmq_message,
    /// How many there are.
    pub count: usize,
    /// Poll on from this to miss and repeat nothing. It is fresh even if there was no message.
    pub cursor: u64,
}

/// A batch, and then what it points to.
#[repr(C)]
struct OwnedBatch {
    batch: tmq_batch,
    _memory: (Vec<tmq_message>, Polled, Option<Vec<u8>>),
}

pub(super) fn poll(
    engine: &Engine,
    topic: Topic<'_>,
    since: u64,
    limit: usize,
    timeout_ms: i64,
    out: Out<tmq_batch>,
) -> Outcome {
    let limit = if limit == 0 { usize::MAX } else { limit };
    let polled = engine.poll_wait(topic, since, limit, timeout(timeout_ms).unwrap_or(Duration::MAX))?;
    let (namespace, glob) = match topic {
        Topic::Channel(name) => (name.namespace, None),
        Topic::Pattern(glob) => (Namespace::Plain, Some([glob, &[0]].concat())),
    };
    let pattern = glob.as_ref().map(|glob| &glob[..glob.len() - 1]);
    let mut messages = Vec::with_capacity(polled.len());
    polled.messages_with_channels().for_each(|(channel, message)| {
        let origin = Origin { namespace, channel, pattern, token: Token::default() };
        messages.push(tmq_message::new(Event::Message(origin, message)));
    });
    let missed = polled.gap.map_or(0, |gap| gap.missed.unwrap_or(TMQ_UNKNOWN));
    let batch = tmq_batch {
        size: size_of::<tmq_batch>(),
        missed,
        messages: messages.as_ptr(),
        count: messages.len(),
        cursor: polled.cursor,
    };
    out.set_pointer(Box::into_raw(Box::new(OwnedBatch { batch, _memory: (messages, polled, glob) })).cast());
    Ok(if missed == 0 { TMQ_OK } else { TMQ_GAP })
}

/// A cursor after every message that `channel` has had, and before every later one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_now(engine: *const tmq_engine, channel: *const c_char, cursor: *mut u64) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(required(cursor, "cursor")?, borrow(engine)?.now(string(channel, "the channel")?)?);
        Ok(TMQ_OK)
    })
}

/// Like `tmq_now`, for all channels and patterns at once, however many threads push.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_cursor(engine: *const tmq_engine, cursor: *mut u64) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(required(cursor, "cursor")?, borrow(engine)?.cursor());
        Ok(TMQ_OK)
    })
}

/// Gets the messages after the cursor `since`, without copying them: up to `limit`, or all if that
/// is 0. If there are none it waits up to `timeout_ms`, and the batch may then be empty.
///
/// Returns `TMQ_GAP` in place of `TMQ_OK` if messages were missed. Either way, free the batch.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_poll(
    engine: *const tmq_engine,
    channel: *const c_char,
    since: u64,
    limit: usize,
    timeout_ms: i64,
    batch: *mut *mut tmq_batch,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(batch)?;
        poll(borrow(engine)?, string(channel, "the channel")?.into(), since, limit, timeout_ms, out)
    })
}

/// Like `tmq_poll`, for every channel that matches a glob. It may scan all history after `since`.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_ppoll(
    engine: *const tmq_engine,
    pattern: *const c_char,
    since: u64,
    limit: usize,
    timeout_ms: i64,
    batch: *mut *mut tmq_batch,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(batch)?;
        poll(borrow(engine)?, Topic::Pattern(string(pattern, "the pattern")?), since, limit, timeout_ms, out)
    })
}

/// Like `tmq_poll`, for a topic of any kind, named by any bytes.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_poll_topic(
    engine: *const tmq_engine,
    kind: u32,
    name: *const c_void,
    name_len: usize,
    since: u64,
    limit: usize,
    timeout_ms: i64,
    batch: *mut *mut tmq_batch,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(batch)?;
        poll(borrow(engine)?, topic(kind, bytes(name, name_len, "the name")?)?, since, limit, timeout_ms, out)
    })
}

/// Frees a batch. Its messages were valid until now, even if the engine was freed first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_batch_free(batch: *mut tmq_batch) {
    if !batch.is_null() {
        boundary(|| {
            // SAFETY: the C rules. A batch is the first field of the box that `poll` made.
            drop(unsafe { Box::from_raw(batch.cast::<OwnedBatch>()) });
            Ok(TMQ_OK)
        });
    }
}
