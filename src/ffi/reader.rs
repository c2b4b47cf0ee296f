//! Pull readers.

use super::boundary::*;
use super::engine::tmq_engine;
use super::inbox::Inbox;
use super::message::tmq_message;
use super::status::{Outcome, TMQ_ERR_BUSY, TMQ_ERR_INVALID, TMQ_NO_CURSOR, TMQ_OK, fail, tmq_status};
use crate::{Closer, Topic};
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, TryLockError};

/// One stream of messages from any number of channels and patterns, pulled at its own pace.
/// Messages arrive in the order of their timestamps, which keeps each publishing thread's order
/// across channels. A topic that is added from an earlier cursor replays from there.
pub struct tmq_reader;

pub(super) struct SharedReader {
    closer: Closer,
    inbox: Mutex<Inbox>,
}

impl Handle for tmq_reader {
    type Value = SharedReader;
    const NAME: &str = "the reader";
}

#[inline]
unsafe fn inbox<'a>(reader: *const tmq_reader) -> Outcome<MutexGuard<'a, Inbox>> {
    // SAFETY: the C rules.
    match unsafe { borrow(reader) }?.inbox.try_lock() {
        Ok(inbox) => Ok(inbox),
        Err(TryLockError::Poisoned(inbox)) => Ok(inbox.into_inner()),
        Err(TryLockError::WouldBlock) => Err(fail(TMQ_ERR_BUSY, "another thread is using the reader")),
    }
}

/// Makes a reader that follows nothing yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_new(engine: *const tmq_engine, reader: *mut *mut tmq_reader) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let (out, reader) = (Out::new(reader)?, borrow(engine)?.reader());
        out.set(SharedReader { closer: reader.closer(), inbox: Inbox::new(reader).into() });
        Ok(TMQ_OK)
    })
}

/// Follows a topic of any kind, named by any bytes, from the cursor `since`. If the reader follows it
/// already, nothing changes. A message that matches several topics arrives once for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_add(
    reader: *mut tmq_reader,
    kind: u32,
    name: *const c_void,
    name_len: usize,
    since: u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { inbox(reader)?.subscribe(topic(kind, bytes(name, name_len, "the name")?)?, since) })
}

/// Stops following a topic, if the reader does. Nothing more of it is received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_remove(
    reader: *mut tmq_reader,
    kind: u32,
    name: *const c_void,
    name_len: usize,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { Ok(inbox(reader)?.unsubscribe(topic(kind, bytes(name, name_len, "the name")?)?)) })
}

/// `tmq_reader_add` for a channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_subscribe(
    reader: *mut tmq_reader,
    channel: *const c_char,
    since: u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { inbox(reader)?.subscribe(string(channel, "the channel")?.into(), since) })
}

/// `tmq_reader_add` for a pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_psubscribe(
    reader: *mut tmq_reader,
    pattern: *const c_char,
    since: u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { inbox(reader)?.subscribe(Topic::Pattern(string(pattern, "the pattern")?), since) })
}

/// `tmq_reader_remove` for a channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_unsubscribe(reader: *mut tmq_reader, channel: *const c_char) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { Ok(inbox(reader)?.unsubscribe(string(channel, "the channel")?.into())) })
}

/// `tmq_reader_remove` for a pattern.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_punsubscribe(reader: *mut tmq_reader, pattern: *const c_char) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe { Ok(inbox(reader)?.unsubscribe(Topic::Pattern(string(pattern, "the pattern")?))) })
}

/// Checks where a receive's results go, and lets `take` fill the array.
#[inline]
unsafe fn receive(
    reader: *mut tmq_reader,
    messages: *mut tmq_message,
    capacity: usize,
    count: *mut usize,
    take: impl FnOnce(&mut Inbox, &mut [MaybeUninit<tmq_message>]) -> (tmq_status, usize),
) -> tmq_status {
    // SAFETY: the C rules. Nothing is assumed of what `messages` holds.
    boundary(|| unsafe {
        put(required(count, "count")?, 0);
        let first = required(messages, "the message")?.cast::<MaybeUninit<tmq_message>>();
        if capacity == 0 || capacity > isize::MAX as usize / size_of::<tmq_message>() {
            return Err(fail(TMQ_ERR_INVALID, format_args!("capacity is {capacity}")));
        }
        let (status, received) = take(&mut *inbox(reader)?, std::slice::from_raw_parts_mut(first, capacity));
        put(count, received);
        Ok(status)
    })
}

/// Receives up to `capacity` messages, waiting up to `timeout_ms` for the first. Nothing is copied:
/// they stay valid until the reader's next receive, or until it is freed.
///
/// - `TMQ_OK`: `*count` messages, at least one, and none of them a gap.
/// - `TMQ_GAP`: `*count` is 1, and `messages[0]` is the gap.
/// - `TMQ_TIMEOUT`, `TMQ_CLOSED` or a failure: `*count` is 0.
///
/// `TMQ_TIMEOUT` does not mean that the reader has caught up with a cursor: a push that is still
/// under way may have an earlier timestamp. `tmq_reader_recv_until` tells that.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_reader_recv_batch(
    reader: *mut tmq_reader,
    timeout_ms: i64,
    messages: *mut tmq_message,
    capacity: usize,
    count: *mut usize,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { receive(reader, messages, capacity, count, |inbox, out| inbox.receive(out, timeout(timeout_ms))) }
}

/// Like `tmq_reader_recv_batch`, for messages that are no later than `cursor`. It never waits.
/// Later messages stay for a later receive. A cursor in the future stands for the present.
///
/// In place of `TMQ_TIMEOUT` it returns `TMQ_CAUGHT_UP`, with `*count` 0, once the reader has
/// received every message up to `cursor`, or a gap for it.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_reader_recv_until(
    reader: *mut tmq_reader,
    cursor: u64,
    messages: *mut tmq_message,
    capacity: usize,
    count: *mut usize,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { receive(reader, messages, capacity, count, |inbox, out| inbox.receive_until(out, cursor)) }
}

/// One cursor for all of the reader's topics: after every message that you have received, and before
/// the rest. A reader that follows the same topics from there misses and repeats nothing, except that
/// while one topic replays what the others have passed, those would repeat.
///
/// Returns `TMQ_NO_CURSOR`, and leaves `*cursor` as it was, while a gap is waiting to be received or a
/// message has arrived for only some of the topics that it matches. Received messages stay valid.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_reader_cursor(reader: *mut tmq_reader, cursor: *mut u64) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = required(cursor, "cursor")?;
        let Some(cursor) = inbox(reader)?.cursor() else { return Ok(TMQ_NO_CURSOR) };
        put(out, cursor);
        Ok(TMQ_OK)
    })
}

/// `tmq_reader_recv_batch` for one message.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_reader_recv(
    reader: *mut tmq_reader,
    timeout_ms: i64,
    message: *mut tmq_message,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { tmq_reader_recv_batch(reader, timeout_ms, message, 1, &mut 0) }
}

/// `tmq_reader_recv` without waiting.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_reader_try_recv(reader: *mut tmq_reader, message: *mut tmq_message) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { tmq_reader_recv(reader, 0, message) }
}

/// A descriptor for poll, epoll or libuv. It is readable while something remains to receive, and once
/// the reader is closed. Now and then a receive may still find nothing. When edge-triggered, receive
/// until `TMQ_TIMEOUT`. It belongs to the reader: do not read, write or close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_fd(reader: *mut tmq_reader, fd: *mut c_int) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(required(fd, "fd")?, inbox(reader)?.descriptor()?);
        Ok(TMQ_OK)
    })
}

/// Wakes whoever is blocked on the reader. Every receive returns `TMQ_CLOSED` from now on.
/// Any thread may call it, at any time before `tmq_reader_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_close(reader: *mut tmq_reader) {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        // A copy, because whoever is woken may free the reader before this returns.
        borrow(reader)?.closer.clone().close();
        Ok(TMQ_OK)
    });
}

/// Frees a reader. If another thread may be receiving, close the reader and join that thread first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_reader_free(reader: *mut tmq_reader) {
    // SAFETY: the C rules.
    unsafe { free(reader) }
}
