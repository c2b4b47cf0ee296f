//! Events as C sees them.

use super::boundary::*;
use super::status::{TMQ_ERR_NO_MEMORY, TMQ_OK, fail, tmq_status};
use crate::{Event, Name, Namespace, Origin, Token};
use std::ffi::{c_char, c_void};
use std::ptr;

/// For `missed`: messages may have been lost, but the count is not known.
pub const TMQ_UNKNOWN: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// A message or, if `missed` is not 0, a gap: notice that messages are missing here.
/// Its layout will not change.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tmq_message {
    /// 0 for a message. For a gap, how many are missing, or `TMQ_UNKNOWN`.
    pub missed: u64,
    /// The payload, aligned to 8 bytes. Never NULL. A gap's is empty.
    pub data: *const c_void,
    /// Its length in bytes.
    pub len: usize,
    /// Nanoseconds since the Unix epoch. No two messages share one, and it is the cursor to resume the
    /// message's channel or pattern from. A gap's is a cursor only for the channel that it names.
    pub timestamp: u64,
    /// The channel, with a zero byte after it. Empty in a pattern's gap for channels that are gone.
    pub channel: *const c_char,
    /// Its length.
    pub channel_len: usize,
    /// The pattern that was subscribed to or polled, with a zero byte after it, or NULL.
    pub pattern: *const c_char,
    /// Its length.
    pub pattern_len: usize,
    /// What `tmq_channel_push_marked` was given; otherwise 0.
    pub mark: u8,
    /// Whether the channel is a shard channel.
    pub shard: bool,
}

impl tmq_message {
    #[inline]
    pub(super) fn new(event: Event<'_>) -> Self {
        static NO_DATA: u64 = 0;
        let (origin, missed, data, len, timestamp, mark) = match event {
            Event::Message(origin, message) => {
                (origin, 0, message.data.as_ptr().cast(), message.data.len(), message.timestamp, message.mark)
            }
            Event::Gap(origin, gap) => {
                (origin, gap.missed.unwrap_or(TMQ_UNKNOWN), (&raw const NO_DATA).cast(), 0, gap.timestamp, 0)
            }
        };
        let (pattern, pattern_len) = origin.pattern.map_or((ptr::null(), 0), |glob| (glob.as_ptr().cast(), glob.len()));
        let (channel, channel_len) = (origin.channel.as_ptr().cast(), origin.channel.len());
        let shard = origin.namespace == Namespace::Shard;
        Self { missed, data, len, timestamp, channel, channel_len, pattern, pattern_len, mark, shard }
    }
}

/// A channel's name that can be lent to C.
pub(super) struct OwnedOrigin(Namespace, Box<[u8]>);

impl OwnedOrigin {
    pub(super) fn new(name: Name<'_>) -> Self {
        Self(name.namespace, [name.bytes, &[0]].concat().into())
    }

    pub(super) fn get(&self) -> Origin<'_> {
        Origin { namespace: self.0, channel: &self.1[..self.1.len() - 1], pattern: None, token: Token::default() }
    }
}

/// Copies a message, with its names, so that it stays valid until `tmq_message_free`.
/// The copy does not depend on the engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_message_keep(message: *const tmq_message, kept: *mut *mut tmq_message) -> tmq_status {
    // SAFETY: the C rules. The block has room for the struct and for each part with its zero byte.
    boundary(|| unsafe {
        let out = Out::new(kept)?;
        let mut copy = *required(message.cast_mut(), "the message")?;
        let parts =
            [(copy.data, copy.len), (copy.channel.cast(), copy.channel_len), (copy.pattern.cast(), copy.pattern_len)];
        let [data, channel, pattern] = parts.map(|(start, len)| bytes(start, len, "a part of the message"));
        let parts = [data?, channel?, pattern?];
        let size = size_of::<tmq_message>() + parts.iter().map(|part| part.len() + 1).sum::<usize>();
        let block = libc::malloc(size).cast::<tmq_message>();
        if block.is_null() {
            return Err(fail(TMQ_ERR_NO_MEMORY, "out of memory"));
        }
        let mut next = block.add(1).cast::<u8>();
        let [data, channel, pattern] = parts.map(|part| {
            let start = next;
            start.copy_from_nonoverlapping(part.as_ptr(), part.len());
            start.add(part.len()).write(0);
            next = start.add(part.len() + 1);
            start
        });
        (copy.data, copy.channel) = (data.cast(), channel.cast());
        if !copy.pattern.is_null() {
            copy.pattern = pattern.cast();
        }
        block.write(copy);
        out.set_pointer(block);
        Ok(TMQ_OK)
    })
}

/// Frees what `tmq_message_keep` made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_message_free(message: *mut tmq_message) {
    // SAFETY: the C rules.
    unsafe { libc::free(message.cast()) }
}
