//! The history of all light channels, in [chunks](chunk) that they share.
//!
//! A pusher writes its message into a chunk of its own, with a link to the channel's previous message, and
//! then swaps a link to it into the channel's head. So a light push allocates nothing and writes to one
//! shared word. A channel is read backwards from its head.
//!
//! Chunks leave whole. A link holds no memory: it is a position, which is never used twice, and it leads
//! nowhere once its chunk has left. Whoever reads a chunk has a count of it, so a stalled thread keeps
//! only the chunks that it is reading.

mod chunk;

pub(crate) use chunk::{Chunk, Entry, Stored, Writer};

use super::channel::{Chain, Channel, Head, LINK_BITS};
use super::inbox::{Inbox, Key};
use super::pool::{FULL_WORDS, Pool};
use super::sync::{AtomicIsize, AtomicU64, Counted, MODEL_CHECKING, OrderedMap, Relaxed, Release, SeqCst};
use super::timeline::Stamps;
use super::{Error, Name, Result, Timestamp};
use chunk::{NOTICE_WORDS, message_words};
use crossbeam_epoch::Guard;
use crossbeam_utils::CachePadded;
use std::sync::Arc;

/// Counts words from the start of all chunks that there have ever been. 0 leads nowhere.
pub(crate) type Link = u64;

/// What a chunk costs beyond its body: its header and its index entry.
const CHUNK_OVERHEAD: usize = size_of::<Chunk>() + 256;
pub(crate) const NOTICE_BYTES: usize = 8 * NOTICE_WORDS;

pub(crate) struct Light {
    /// By their first link.
    chunks: OrderedMap<Link, Counted<Chunk>>,
    next_start: AtomicU64,
    chunk_words: usize,
    /// Of the chunks, and of the records that are charged.
    bytes: CachePadded<AtomicIsize>,
}

/// A message that stays readable while this lives.
#[derive(Clone)]
pub(crate) struct Leased {
    pub(crate) chunk: Arc<Chunk>,
    pub(crate) link: Link,
}

impl Leased {
    #[inline]
    pub(crate) fn get(&self) -> Stored<'_> {
        self.chunk.message(self.link)
    }
}

impl Light {
    pub(crate) fn new(max_memory: usize) -> Self {
        let chunk_words = if MODEL_CHECKING { 8 } else { 1 << (max_memory / 64 / 8).min(FULL_WORDS).ilog2() };
        let next_start = AtomicU64::new(chunk_words as u64);
        Self { chunks: OrderedMap::default(), next_start, chunk_words, bytes: Default::default() }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(SeqCst).max(0) as usize
    }

    pub(crate) fn charge(&self, bytes: isize) {
        self.bytes.fetch_add(bytes, SeqCst);
    }

    /// The bytes that a message takes in a chunk.
    #[inline(always)]
    pub(crate) fn size(name: Name<'_>, len: usize) -> usize {
        8 * message_words(name.bytes.len(), len)
    }

    /// Whether a message of `size` may go into a chunk. A larger one would waste too much at the end of it.
    #[inline(always)]
    pub(crate) fn takes(&self, size: usize) -> bool {
        // Links run out after 64 PiB, and then every channel is heavy.
        size <= if MODEL_CHECKING { 32 } else { self.chunk_words }
            && self.next_start.load(Relaxed) < 1 << (LINK_BITS - 1)
    }

    /// The pusher's writer, with room for `words`.
    #[inline(always)]
    fn writer<'a>(&self, own: &'a mut Option<Writer>, words: usize, pool: &Arc<Pool>) -> Option<&'a mut Writer> {
        if !own.as_ref().is_some_and(|writer| writer.has_room(words)) {
            *own = self.open(pool);
        }
        own.as_mut()
    }

    #[cold]
    fn open(&self, pool: &Arc<Pool>) -> Option<Writer> {
        let start = self.next_start.fetch_add(self.chunk_words as u64, Relaxed);
        let writer = Writer::new(start, self.chunk_words, pool)?;
        self.charge((writer.chunk.bytes() + CHUNK_OVERHEAD) as isize);
        self.chunks.insert(start, Counted::new(Arc::clone(&writer.chunk)));
        Some(writer)
    }

    /// Appends to `channel`, which was `chain` a moment ago, while it `stays_light`. Returns the message's
    /// link and timestamp, and leaves in `chain` what came before it.
    #[inline(always)]
    #[expect(clippy::too_many_arguments)]
    pub(crate) fn append(
        &self,
        writer: &mut Option<Writer>,
        pool: &Arc<Pool>,
        channel: &Channel,
        chain: &mut Chain,
        stamps: &mut Stamps<'_>,
        (mark, payload): (u8, &[u8]),
        guard: &Guard,
        stays_light: impl Fn(&Chain) -> bool,
    ) -> Result<Option<(Link, Timestamp)>> {
        let name = channel.name();
        let writer =
            self.writer(writer, message_words(name.bytes.len(), payload.len()), pool).ok_or(Error::OutOfMemory)?;
        Ok(writer.message(
            name,
            mark,
            payload,
            #[inline(always)]
            |link, fill_in| {
                loop {
                    let timestamp = stamps.after(chain.floor());
                    fill_in(chain.end() + 1, chain.newest(), timestamp);
                    if channel.append(chain, link, timestamp) {
                        if chain.end() == 0 {
                            channel.born.store(timestamp - 1, Release);
                        }
                        return Some(timestamp);
                    }
                    match channel.head(guard) {
                        Head::Light(now) if stays_light(&now) => *chain = now,
                        _ => return None,
                    }
                }
            },
        ))
    }

    /// Tells a subscription of the message at `link`.
    #[inline(always)]
    pub(crate) fn notify(
        &self,
        writer: &mut Option<Writer>,
        pool: &Arc<Pool>,
        (link, timestamp): (Link, Timestamp),
        inbox: &Inbox,
        key: Key,
    ) {
        match self.writer(writer, NOTICE_WORDS, pool) {
            Some(writer) => {
                writer.notice(link, timestamp, key, &inbox.newest);
                inbox.bell.ring();
            }
            None => inbox.report_loss(timestamp),
        }
    }

    /// The chunk that `link` is in, unless it has left.
    pub(crate) fn chunk(&self, link: Link) -> Option<Arc<Chunk>> {
        self.chunks.get(&(link & !(self.chunk_words as u64 - 1)))?.value().get()
    }

    /// Every chunk, in the order that they were opened.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = Arc<Chunk>> {
        self.chunks.iter().filter_map(|entry| entry.value().get())
    }

    pub(crate) fn newest_chunks(&self) -> impl Iterator<Item = Arc<Chunk>> {
        let newest = self.chunks.at_or_before(&Link::MAX);
        std::iter::successors(newest, |entry| entry.prev()).filter_map(|entry| entry.value().get())
    }

    /// Lets go of a sealed chunk whose messages are all noted as gone.
    pub(crate) fn remove(&self, chunk: &Chunk) {
        if let Some(entry) = self.chunks.get(&chunk.start).filter(|entry| entry.remove()) {
            entry.value().release();
            self.charge(-((chunk.bytes() + CHUNK_OVERHEAD) as isize));
        }
    }

    /// A channel's messages, newest first. `None` stands for one that has left since `chain` was read.
    pub(crate) fn newest_first(&self, chain: &Chain) -> impl Iterator<Item = Option<Leased>> {
        let (mut link, mut last) = (chain.newest(), None::<Arc<Chunk>>);
        (0..chain.len()).map(move |_| {
            let chunk = last.take().filter(|chunk| chunk.contains(link)).or_else(|| self.chunk(link))?;
            let leased = Leased { chunk: Arc::clone(last.insert(chunk)), link };
            link = leased.get().previous;
            Some(leased)
        })
    }
}

impl Drop for Light {
    /// Frees the chunks now. The index may wait in another thread's epoch garbage.
    fn drop(&mut self) {
        self.chunks.iter().for_each(|entry| entry.value().release());
    }
}
