//! Frames that are encoded once and read by many connections, each at its own pace.
//!
//! A feed is a chain of blocks that only its cursors keep alive. What every cursor has passed is
//! freed by itself, and a feed whose readers have all caught up holds no memory.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::rc::{Rc, Weak};

/// A block takes no further frame past this size.
pub(super) const BLOCK_BYTES: usize = 64 << 10;
const BLOCK_OVERHEAD: usize = 160;

/// Orders frames across the feeds of one event loop.
pub(in crate::server) type Order = u64;

#[derive(Default)]
pub(super) struct Feed {
    tail: RefCell<Weak<Link>>,
    /// Bytes ever appended.
    end: Cell<u64>,
}

/// Apart from its block, so that a [detached](Cursor::detach) cursor can share blocks without
/// keeping those that come later.
struct Link {
    block: Rc<RefCell<Block>>,
    next: OnceCell<Rc<Link>>,
}

struct Block {
    bytes: Vec<u8>,
    runs: Vec<Run>,
    /// Its part of `FOOTPRINT`.
    counted: usize,
}

thread_local! {
    /// Blocks never leave their thread, so this is one event loop's.
    static FOOTPRINT: Cell<usize> = const { Cell::new(0) };
}

/// Bytes in all of this thread's blocks.
pub(in crate::server) fn footprint() -> usize {
    FOOTPRINT.get()
}

impl Block {
    #[inline]
    fn recount(&mut self) {
        let size = BLOCK_OVERHEAD + self.bytes.capacity() + self.runs.capacity() * size_of::<Run>();
        if size != self.counted {
            FOOTPRINT.set(FOOTPRINT.get() + size - std::mem::replace(&mut self.counted, size));
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        FOOTPRINT.set(FOOTPRINT.get() - self.counted);
    }
}

/// Whole frames, between which no other feed had any.
struct Run {
    order: Order,
    end: usize,
}

impl Link {
    fn new(block: Rc<RefCell<Block>>) -> Rc<Self> {
        Rc::new(Self { block, next: OnceCell::new() })
    }
}

impl Drop for Link {
    /// A loop, because a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut next = self.next.take();
        while let Some(mut link) = next.and_then(Rc::into_inner) {
            next = link.next.take();
        }
    }
}

impl Feed {
    /// Appends what `encode` writes for each of `items`, which is about their `size`. If `new_reader`,
    /// returns a cursor at the start of that.
    #[inline]
    pub(super) fn append<T>(
        self: &Rc<Self>,
        order: Order,
        mut items: &[T],
        size: impl Fn(&T) -> usize,
        new_reader: bool,
        mut encode: impl FnMut(&T, &mut Vec<u8>),
    ) -> Option<Cursor> {
        let (mut start, mut tail) = (None, self.tail.borrow().upgrade());
        while let Some(first) = items.first() {
            let link = match tail {
                Some(tail) if tail.block.borrow().bytes.len() + size(first) <= BLOCK_BYTES => tail,
                tail => self.add_block(tail, items.iter().map(&size).sum::<usize>().min(BLOCK_BYTES).max(size(first))),
            };
            let mut block = link.block.borrow_mut();
            let Block { bytes, runs, .. } = &mut *block;
            let offset = bytes.len();
            while let Some(item) =
                items.first().filter(|item| bytes.len() == offset || bytes.len() + size(item) <= BLOCK_BYTES)
            {
                encode(item, bytes);
                items = &items[1..];
            }
            if bytes.capacity() > 2 * BLOCK_BYTES {
                bytes.shrink_to_fit();
            }
            match runs.last_mut() {
                Some(run) if run.order == order => run.end = bytes.len(),
                _ => runs.push(Run { order, end: bytes.len() }),
            }
            let position = self.end.replace(self.end.get() + (bytes.len() - offset) as u64);
            if new_reader && start.is_none() {
                start = Some(Cursor {
                    feed: Rc::clone(self),
                    link: Rc::clone(&link),
                    offset,
                    run: runs.len() - 1,
                    position,
                });
            }
            block.recount();
            drop(block);
            tail = Some(link);
        }
        start
    }

    fn add_block(&self, tail: Option<Rc<Link>>, size: usize) -> Rc<Link> {
        // A feed that has filled one block will likely fill the next.
        let capacity = if tail.is_some() { size.max(BLOCK_BYTES) } else { size };
        let link =
            Link::new(Rc::new(Block { bytes: Vec::with_capacity(capacity), runs: Vec::new(), counted: 0 }.into()));
        if let Some(tail) = tail {
            // Small frames between large ones must not each keep a whole block.
            let mut block = tail.block.borrow_mut();
            if block.bytes.len() < block.bytes.capacity() / 2 {
                block.bytes.shrink_to_fit();
                block.recount();
            }
            tail.next.get_or_init(|| Rc::clone(&link));
        }
        self.tail.replace(Rc::downgrade(&link));
        link
    }
}

/// A reader's place in a feed.
#[derive(Clone)]
pub(super) struct Cursor {
    feed: Rc<Feed>,
    link: Rc<Link>,
    offset: usize,
    /// At or before the run that `offset` is in.
    run: usize,
    /// Bytes of the feed before this place.
    position: u64,
}

impl Cursor {
    /// Bytes that it has yet to pass.
    #[inline]
    pub(super) fn lag(&self) -> usize {
        (self.feed.end.get() - self.position) as usize
    }

    /// Those bytes, block by block.
    pub(super) fn slices(&self) -> impl Iterator<Item = Ref<'_, [u8]>> {
        let (mut offset, mut left) = (self.offset, self.lag());
        std::iter::successors(Some(&self.link), |link| link.next.get()).map_while(move |link| {
            let slice = Ref::map(link.block.borrow(), |block| &block.bytes[std::mem::take(&mut offset)..]);
            let (len, any) = (slice.len().min(left), left > 0);
            left -= len;
            any.then(|| Ref::map(slice, |slice| &slice[..len]))
        })
    }

    /// Passes `bytes`, at most its lag.
    #[inline]
    pub(super) fn advance(&mut self, bytes: usize) {
        self.position += bytes as u64;
        self.offset += bytes;
        loop {
            let len = self.link.block.borrow().bytes.len();
            match self.link.next.get() {
                Some(next) if self.offset >= len => {
                    (self.link, self.offset, self.run) = (Rc::clone(next), self.offset - len, 0)
                }
                _ => return,
            }
        }
    }

    /// The order of the next bytes, and how many have it. The cursor must have some lag.
    #[inline]
    pub(super) fn next_run(&mut self) -> (Order, usize) {
        self.advance(0);
        let block = self.link.block.borrow();
        while block.runs[self.run].end <= self.offset {
            self.run += 1;
        }
        let run = &block.runs[self.run];
        (run.order, (run.end - self.offset).min(self.lag()))
    }

    /// Copies `bytes`, at most those of the next run, and passes them.
    #[inline]
    pub(super) fn copy(&mut self, bytes: usize, to: &mut Vec<u8>) {
        to.extend_from_slice(&self.link.block.borrow().bytes[self.offset..][..bytes]);
        self.position += bytes as u64;
        self.offset += bytes;
    }

    /// Leaves the feed, and keeps the next `bytes` of it to read.
    pub(super) fn detach(&mut self, bytes: usize) {
        let first = Link::new(Rc::clone(&self.link.block));
        let (mut shared, mut own, mut covered) = (&self.link, &first, first.block.borrow().bytes.len() - self.offset);
        while let Some(next) = shared.next.get().filter(|_| covered < bytes) {
            covered += next.block.borrow().bytes.len();
            (shared, own) = (next, own.next.get_or_init(|| Link::new(Rc::clone(&next.block))));
        }
        self.feed = Rc::new(Feed { tail: RefCell::default(), end: Cell::new(self.position + bytes as u64) });
        self.link = first;
    }
}
