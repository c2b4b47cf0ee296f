//! Channel handles.

use super::boundary::*;
use super::engine::tmq_engine;
use super::poll::{poll, tmq_batch};
use super::push::{payloads, tmq_bytes};
use super::status::{TMQ_OK, tmq_status};
use crate::ChannelHandle;
use std::ffi::c_void;

/// One channel, looked up once: the fastest way to push, and the way to a name that is not a C string.
pub struct tmq_channel;

impl Handle for tmq_channel {
    type Value = ChannelHandle;
    const NAME: &str = "the channel";
}

/// `kind` is `TMQ_CHANNEL` or `TMQ_SHARD_CHANNEL`. The channel exists at least while it is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_open(
    engine: *const tmq_engine,
    kind: u32,
    name: *const c_void,
    name_len: usize,
    channel: *mut *mut tmq_channel,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(channel)?;
        out.set(borrow(engine)?.channel(one_channel(topic(kind, bytes(name, name_len, "the name")?)?)?)?);
        Ok(TMQ_OK)
    })
}

/// Frees the handle. The channel's history and subscribers stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_free(channel: *mut tmq_channel) {
    // SAFETY: the C rules.
    unsafe { free(channel) }
}

/// See `tmq_push`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_push(
    channel: *const tmq_channel,
    data: *const c_void,
    len: usize,
    timestamp: *mut u64,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { tmq_channel_push_marked(channel, 0, data, len, timestamp) }
}

/// Like `tmq_channel_push`, with a byte of your own that subscribers in this process get as `mark`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_push_marked(
    channel: *const tmq_channel,
    mark: u8,
    data: *const c_void,
    len: usize,
    timestamp: *mut u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(timestamp, borrow(channel)?.push_marked(mark, bytes(data, len, "the payload")?)?);
        Ok(TMQ_OK)
    })
}

/// See `tmq_push_batch`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_push_batch(
    channel: *const tmq_channel,
    batch: *const tmq_bytes,
    count: usize,
    timestamp: *mut u64,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(timestamp, borrow(channel)?.push_batch(payloads(batch, count)?)?.timestamp);
        Ok(TMQ_OK)
    })
}

/// See `tmq_now`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_now(channel: *const tmq_channel, cursor: *mut u64) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let channel = borrow(channel)?;
        put(required(cursor, "cursor")?, channel.engine().now(channel.name())?);
        Ok(TMQ_OK)
    })
}

/// See `tmq_poll`.
#[unsafe(no_mangle)]
#[must_use]
pub unsafe extern "C" fn tmq_channel_poll(
    channel: *const tmq_channel,
    since: u64,
    limit: usize,
    timeout_ms: i64,
    batch: *mut *mut tmq_batch,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let (out, channel) = (Out::new(batch)?, borrow(channel)?);
        poll(channel.engine(), channel.name().into(), since, limit, timeout_ms, out)
    })
}

/// See `tmq_subscriber_count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_channel_subscriber_count(channel: *const tmq_channel, count: *mut usize) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let channel = borrow(channel)?;
        put(required(count, "count")?, channel.engine().receivers(channel.name()));
        Ok(TMQ_OK)
    })
}
