//! A block of memory in which many channels' messages lie, one after another.
//!
//! ```text
//! message   0 namespace:2 name_len:13 len:16 sequence:32 | previous:56 mark:8 | timestamp | payload | name, 0
//! notice    1 message:63                                 | previous           | key
//! ```
//!
//! A message has its channel's name, so whoever reads it needs nothing else. The flag in its first word
//! has room beside it for optional parts, which would follow the name.
//!
//! A chunk has one [`Writer`]. An entry is complete before a link to it is published, and never changes
//! afterwards. Links to entries that are published, and offsets below `used`, are the only ways in.
#![allow(unsafe_code)]

use super::Link;
use crate::engine::inbox::Key;
use crate::engine::pool::{Body, Pool};
use crate::engine::sync::{Acquire, AtomicBool, AtomicU64, AtomicUsize, Relaxed, Release, SeqCst};
use crate::engine::sys::{prefetch, prefetch_shared};
use crate::engine::{Message, Name, Namespace, Timestamp};
use crossbeam_utils::CachePadded;
use std::sync::Arc;
use std::{ptr, slice};

const HEADER_WORDS: usize = 3;
pub(super) const NOTICE_WORDS: usize = 3;
const NOTICE: u64 = 1 << 63;

pub(crate) struct Chunk {
    body: Body,
    /// The link to its first word.
    pub(crate) start: Link,
    /// Words whose messages are noted as gone.
    pub(crate) released: AtomicUsize,
    /// Set by the thread that evicts it, so that others go on to the next.
    pub(crate) is_claimed: AtomicBool,
    is_open: AtomicBool,
    /// Apart from the rest, which readers use for each message while the writer is at work.
    written: CachePadded<Written>,
}

struct Written {
    /// Words of published entries.
    used: AtomicUsize,
    /// The earliest and the latest of their timestamps.
    first: AtomicU64,
    last: AtomicU64,
}

// SAFETY: the one writer touches only words that are not published, and others only those that are.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

/// A message of a light channel.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    pub(crate) name: Name<'a>,
    pub(crate) message: Message<'a>,
    /// The low bits of how many messages its channel has had with it.
    pub(crate) sequence: u32,
    /// The channel's message before it.
    pub(crate) previous: Link,
}

/// Tells one subscription of a message.
#[derive(Clone, Copy)]
pub(crate) struct Notice {
    pub(crate) message: Link,
    pub(crate) key: Key,
    /// The notice before it in the same inbox, or 0.
    pub(crate) previous: Link,
}

pub(crate) enum Entry<'a> {
    Message(Stored<'a>),
    Notice(Notice),
}

#[inline(always)]
pub(crate) fn message_words(name_len: usize, len: usize) -> usize {
    HEADER_WORDS + (len + name_len + 1).div_ceil(8)
}

impl Chunk {
    pub(crate) fn bytes(&self) -> usize {
        8 * self.body.words
    }

    #[inline(always)]
    pub(crate) fn contains(&self, link: Link) -> bool {
        link.wrapping_sub(self.start) < self.body.words as u64
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    pub(crate) fn used(&self) -> usize {
        self.written.used.load(Acquire)
    }

    /// `NOW` while it is empty.
    pub(crate) fn first(&self) -> Timestamp {
        self.written.first.load(Acquire)
    }

    pub(crate) fn last(&self) -> Timestamp {
        self.written.last.load(Acquire)
    }

    #[inline(always)]
    fn header(&self, link: Link) -> (*const u64, [u64; HEADER_WORDS]) {
        assert!(self.contains(link));
        // SAFETY: a link is to a published entry, which has a header.
        unsafe {
            let entry = self.body.start.add((link - self.start) as usize);
            (entry.as_ptr(), entry.cast().read())
        }
    }

    #[inline(always)]
    pub(crate) fn message(&self, link: Link) -> Stored<'_> {
        let (entry, [sizes, previous, timestamp]) = self.header(link);
        assert!(sizes & NOTICE == 0);
        let (len, name_len) = (usize::from((sizes >> 32) as u16), (sizes >> 48) as usize & 0x1FFF);
        // SAFETY: the payload and the name follow the header.
        let (data, bytes) =
            unsafe { slice::from_raw_parts(entry.add(HEADER_WORDS).cast(), len + name_len) }.split_at(len);
        let namespace =
            [Namespace::Plain, Namespace::Shard, Namespace::Private, Namespace::Private][(sizes >> 61) as usize];
        Stored {
            name: Name { namespace, bytes },
            message: Message { timestamp, data, mark: previous as u8 },
            sequence: sizes as u32,
            previous: previous >> 8,
        }
    }

    /// That of the message at `link`, for a walk that goes backwards through the chunk.
    #[inline(always)]
    pub(crate) fn timestamp(&self, link: Link) -> Timestamp {
        let (entry, [_, _, timestamp]) = self.header(link);
        [128, 120].into_iter().for_each(|behind| prefetch_shared(entry.wrapping_sub(behind).addr()));
        timestamp
    }

    #[inline(always)]
    pub(crate) fn notice(&self, link: Link) -> Notice {
        let (_, [message, previous, key]) = self.header(link);
        Notice { message: message & !NOTICE, previous, key: Key::unpack(key) }
    }

    /// The published entries from the one at word `offset` on, each with its link.
    pub(crate) fn entries(&self, offset: usize) -> impl Iterator<Item = (Link, Entry<'_>)> {
        let (mut link, end) = (self.start + offset as u64, self.start + self.used() as u64);
        std::iter::from_fn(move || {
            let own = Some(link).filter(|&link| link < end)?;
            // An entry's place follows from the one before it, so the processor cannot look ahead by itself.
            [128, 136].into_iter().for_each(|ahead| prefetch_shared(self.header(own).0.wrapping_add(ahead).addr()));
            let (words, entry) = if self.header(own).1[0] & NOTICE == 0 {
                let stored = self.message(own);
                (message_words(stored.name.bytes.len(), stored.message.data.len()), Entry::Message(stored))
            } else {
                (NOTICE_WORDS, Entry::Notice(self.notice(own)))
            };
            link += words as u64;
            Some((own, entry))
        })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: nobody has the chunk any more.
        unsafe { self.body.free() }
    }
}

/// The right to add to a chunk. Dropping it seals the chunk.
pub(crate) struct Writer {
    pub(crate) chunk: Arc<Chunk>,
    used: usize,
}

impl Writer {
    /// Fails if there is no memory.
    pub(super) fn new(start: Link, words: usize, pool: &Arc<Pool>) -> Option<Self> {
        let chunk = Chunk {
            body: Body::new(words, pool)?,
            start,
            released: AtomicUsize::new(0),
            is_claimed: AtomicBool::new(false),
            is_open: AtomicBool::new(true),
            written: Written {
                used: AtomicUsize::new(0),
                first: AtomicU64::new(Timestamp::MAX),
                last: AtomicU64::new(0),
            }
            .into(),
        };
        Some(Self { chunk: Arc::new(chunk), used: 0 })
    }

    #[inline(always)]
    pub(super) fn has_room(&self, words: usize) -> bool {
        self.used + words <= self.chunk.body.words
    }

    /// The start of the next entry, which takes `words`.
    #[inline(always)]
    fn next(&mut self, words: usize) -> *mut u64 {
        assert!(self.has_room(words));
        self.chunk.body.start.as_ptr().wrapping_add(self.used)
    }

    /// Writes a message, and publishes it if `commit` does. That gets its link and a way to fill in its
    /// sequence, its previous message and its timestamp, and returns the timestamp.
    #[inline(always)]
    pub(super) fn message(
        &mut self,
        name: Name<'_>,
        mark: u8,
        payload: &[u8],
        commit: impl FnOnce(Link, &mut dyn FnMut(u64, Link, Timestamp)) -> Option<Timestamp>,
    ) -> Option<(Link, Timestamp)> {
        let (name_len, len) = (name.bytes.len(), payload.len());
        assert!(name_len < 1 << 13 && len < 1 << 16);
        let (words, link) = (message_words(name_len, len), self.chunk.start + self.used as u64);
        let entry = self.next(words);
        // SAFETY: `next` checked the room, and nobody else can reach these words yet.
        unsafe {
            let data = entry.add(HEADER_WORDS).cast::<u8>();
            ptr::copy_nonoverlapping(payload.as_ptr(), data, len);
            ptr::copy_nonoverlapping(name.bytes.as_ptr(), data.add(len), name_len);
            data.add(len + name_len).write(0);
        }
        // Chunks come round through the whole history, so the next entries' lines are cold.
        [32, 40, 48].into_iter().for_each(|ahead| prefetch(entry.wrapping_add(words + ahead).addr()));
        let sizes = (name.namespace as u64) << 61 | (name_len as u64) << 48 | (len as u64) << 32;
        let timestamp = commit(link, &mut |sequence, previous, timestamp| {
            let header = [sizes | u64::from(sequence as u32), previous << 8 | u64::from(mark), timestamp];
            // SAFETY: as above. `commit` fills the header in before it publishes the link, and not after.
            unsafe { entry.cast::<[u64; HEADER_WORDS]>().write(header) }
        })?;
        self.publish(words, timestamp);
        Some((link, timestamp))
    }

    /// Writes a notice, and makes it the `newest` of an inbox.
    #[inline(always)]
    pub(super) fn notice(&mut self, message: Link, timestamp: Timestamp, key: Key, newest: &AtomicU64) {
        let (entry, link) = (self.next(NOTICE_WORDS), self.chunk.start + self.used as u64);
        let _ = newest.try_update(SeqCst, SeqCst, |previous| {
            // SAFETY: `next` checked the room, and nobody else can reach these words until the swap succeeds.
            unsafe { entry.cast::<[u64; NOTICE_WORDS]>().write([NOTICE | message, previous, key.pack()]) };
            Some(link)
        });
        self.publish(NOTICE_WORDS, timestamp);
    }

    #[inline(always)]
    fn publish(&mut self, words: usize, timestamp: Timestamp) {
        let Written { first, last, used } = &*self.chunk.written;
        if timestamp < first.load(Relaxed) {
            first.store(timestamp, Release);
        }
        last.store(timestamp.max(last.load(Relaxed)), Release);
        self.used += words;
        used.store(self.used, Release);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.chunk.is_open.store(false, SeqCst);
    }
}
