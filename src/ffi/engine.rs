//! Engines: their options, their figures and their channels.

use super::boundary::*;
use super::status::{TMQ_OK, tmq_status};
use crate::{Config, Engine, Namespace};
use std::ffi::{c_char, c_void};
use std::time::Duration;

/// A set of channels. A process may have several.
pub struct tmq_engine;

impl Handle for tmq_engine {
    type Value = Engine;
    const NAME: &str = "the engine";
}

/// For `max_age_ms`: deliver live, and replay nothing.
#[allow(dead_code, reason = "for the header")]
pub const TMQ_NO_REPLAY: i64 = -1;

/// An engine's settings. Zero means the default.
#[repr(C)]
#[derive(Default)]
pub struct tmq_options {
    /// `sizeof(tmq_options)`.
    pub size: usize,
    /// How long a message can be replayed, or `TMQ_NO_REPLAY`. Default 60,000.
    pub max_age_ms: i64,
    /// Bytes of history, with its channels and index. Default 256 MiB, at least 64 KiB.
    pub max_memory: usize,
    /// Bytes in a message. Default 32 MiB, at most 2 GiB.
    pub max_message: usize,
    /// Bytes in a channel name. Default 4 KiB.
    pub max_name: usize,
    /// Bytes in a pattern. Default 1 KiB.
    pub max_pattern: usize,
    /// Timestamps are multiples of this. Default 1, at most 1,000,000.
    pub tick_ns: u64,
}

impl From<tmq_options> for Config {
    fn from(options: tmq_options) -> Self {
        let default = Self::default();
        let or = |given, default| if given == 0 { default } else { given };
        Self {
            max_age: if options.max_age_ms == 0 { default.max_age } else { max_age(options.max_age_ms) },
            max_memory: or(options.max_memory, default.max_memory),
            max_message: or(options.max_message, default.max_message),
            max_name: or(options.max_name, default.max_name),
            max_pattern: or(options.max_pattern, default.max_pattern),
            tick: Duration::from_nanos(options.tick_ns).max(default.tick),
            ..default
        }
    }
}

fn max_age(milliseconds: i64) -> Duration {
    timeout(milliseconds).unwrap_or_default()
}

/// An engine's figures.
#[repr(C)]
pub struct tmq_stats {
    /// Set it to `sizeof(tmq_stats)` before the call.
    pub size: usize,
    /// Channels that have history, a handle or a subscriber.
    pub channels: u64,
    /// Pattern subscriptions.
    pub patterns: u64,
    /// Messages in memory.
    pub messages: u64,
    /// Bytes that count against `max_memory`.
    pub bytes: u64,
    /// Messages pushed since the start.
    pub pushed: u64,
    /// Messages freed for their age.
    pub expired: u64,
    /// Messages freed to stay within `max_memory`.
    pub evicted: u64,
    /// Gap notices given.
    pub gaps: u64,
}

/// One channel, as `tmq_engine_channels` shows it. Later versions may add fields.
#[repr(C)]
pub struct tmq_channel_info {
    /// How many bytes of this struct the library has filled.
    pub size: usize,
    /// The name, with a zero byte after it.
    pub name: *const c_char,
    /// Its length.
    pub name_len: usize,
    /// Subscriptions to it by name.
    pub subscribers: usize,
    /// Messages in memory.
    pub messages: u64,
    /// Bytes that it counts against `max_memory`.
    pub bytes: u64,
    /// `TMQ_CHANNEL` or `TMQ_SHARD_CHANNEL`.
    pub kind: u32,
}

/// Is shown one channel.
pub type tmq_channel_visitor = Option<unsafe extern "C" fn(user: *mut c_void, channel: *const tmq_channel_info)>;

/// The version of the library in use, such as "1.2.3". `TMQ_VERSION` is that of the header.
#[unsafe(no_mangle)]
pub extern "C" fn tmq_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Starts an engine. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_new(options: *const tmq_options, engine: *mut *mut tmq_engine) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(engine)?;
        let options = if options.is_null() { tmq_options::default() } else { read_sized(options, "tmq_options")? };
        settle_in();
        out.set(Engine::new(options.into())?);
        Ok(TMQ_OK)
    })
}

/// Frees the handle. The engine stops when its channels, subscriptions, readers and servers are
/// freed too; until then those go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_free(engine: *mut tmq_engine) {
    // SAFETY: the C rules.
    unsafe { free(engine) }
}

/// Changes how long messages can be replayed. Here 0 means not at all, like `TMQ_NO_REPLAY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_set_max_age(engine: *const tmq_engine, max_age_ms: i64) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        borrow(engine)?.set_max_age(max_age(max_age_ms));
        Ok(TMQ_OK)
    })
}

/// Fills `stats`, whose `size` must be set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_stats(engine: *const tmq_engine, stats: *mut tmq_stats) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let crate::Stats { channels, patterns, messages, bytes, pushed, expired, evicted, gaps, .. } =
            borrow(engine)?.stats();
        let (channels, patterns, bytes) = (channels as u64, patterns as u64, bytes as u64);
        let figures = tmq_stats { size: 0, channels, patterns, messages, bytes, pushed, expired, evicted, gaps };
        write_sized(stats, &figures, "tmq_stats")?;
        Ok(TMQ_OK)
    })
}

/// Shows `visit` every channel that has history, a handle or a subscriber, in no order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_engine_channels(
    engine: *const tmq_engine,
    visit: tmq_channel_visitor,
    user: *mut c_void,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let visit = visit.ok_or_else(|| null("the visitor"))?;
        for channel in borrow(engine)?.channels() {
            let name = [&channel.name[..], &[0]].concat();
            let info = tmq_channel_info {
                size: size_of::<tmq_channel_info>(),
                name: name.as_ptr().cast(),
                name_len: channel.name.len(),
                subscribers: channel.subscribers,
                messages: channel.messages,
                bytes: channel.bytes as u64,
                kind: if channel.namespace == Namespace::Shard { TMQ_SHARD_CHANNEL } else { TMQ_CHANNEL },
            };
            visit(user, &info);
        }
        Ok(TMQ_OK)
    })
}

/// How many subscriptions a push to `channel` would reach, patterns and socket clients included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_subscriber_count(
    engine: *const tmq_engine,
    channel: *const c_char,
    count: *mut usize,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(required(count, "count")?, borrow(engine)?.receivers(string(channel, "the channel")?));
        Ok(TMQ_OK)
    })
}
