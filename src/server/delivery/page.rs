//! Encoded bytes, which any number of connections share.

use super::encoding::Encoding;
use super::footprint::Charge;
use super::position::Position;
use super::run::{Events, Run};
use crate::Timestamp;
use std::cell::{Ref, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};

/// A page of live frames takes no further run past this size.
pub(super) const PAGE_BYTES: usize = 64 << 10;
const PAGE_OVERHEAD: usize = 128;

/// One event, encoded. It starts where the one before it ends.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    timestamp: Timestamp,
    rank: u32,
    pub(super) is_gap: bool,
    pub(super) end: usize,
}

impl Frame {
    #[inline]
    pub(super) fn new(Position { timestamp, rank }: Position, end: usize) -> Self {
        Self { timestamp, rank, is_gap: false, end }
    }

    #[inline]
    pub(super) fn position(&self) -> Position {
        Position { timestamp: self.timestamp, rank: self.rank }
    }
}

/// It only grows, so a range of it stays valid.
#[derive(Default)]
pub(super) struct Page(RefCell<Contents>);

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    frames: Vec<Frame>,
    charge: Charge,
}

impl Contents {
    #[inline]
    fn recount(&mut self) {
        self.charge.set(PAGE_OVERHEAD + self.bytes.capacity() + self.frames.capacity() * size_of::<Frame>());
    }
}

impl Page {
    pub(super) fn new(bytes: Vec<u8>) -> Rc<Self> {
        let mut contents = Contents { bytes, ..Contents::default() };
        contents.recount();
        Rc::new(Self(contents.into()))
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.borrow().bytes.len()
    }

    #[inline]
    pub(super) fn bytes(&self, range: Range<usize>) -> Ref<'_, [u8]> {
        Ref::map(self.0.borrow(), |contents| &contents.bytes[range])
    }

    #[inline]
    pub(super) fn frames(&self) -> Ref<'_, [Frame]> {
        Ref::map(self.0.borrow(), |contents| &contents.frames[..])
    }

    /// For a page of replies, which has no frames.
    pub(super) fn extend(&self, bytes: &[u8]) {
        let contents = &mut *self.0.borrow_mut();
        contents.bytes.extend_from_slice(bytes);
        contents.recount();
    }

    #[inline]
    pub(super) fn encode(self: Rc<Self>, encoding: Encoding, run: &Run<'_>) -> Span {
        let mut contents = self.0.borrow_mut();
        let Contents { bytes, frames, .. } = &mut *contents;
        let (start, first) = (bytes.len(), frames.len() as u32);
        match run.events {
            Events::Messages(rank, messages) => encoding.0.run(run.origin, rank, messages, bytes, frames),
            Events::Gap(position, gap) => {
                encoding.0.gap(run.origin, gap, position.timestamp, bytes);
                frames.push(Frame { is_gap: true, ..Frame::new(position, bytes.len()) });
            }
        }
        if run.size > PAGE_BYTES && bytes.capacity() - bytes.len() > PAGE_BYTES {
            bytes.shrink_to_fit();
        }
        let (bytes, frames) = (start..bytes.len(), first..frames.len() as u32);
        contents.recount();
        drop(contents);
        Span { page: self, bytes, frames }
    }
}

/// Whole frames that follow one another in a page.
#[derive(Clone)]
pub(super) struct Span {
    pub(super) page: Rc<Page>,
    pub(super) bytes: Range<usize>,
    pub(super) frames: Range<u32>,
}

impl Span {
    /// The frames of `page` that are after `position`.
    pub(super) fn after(page: &Rc<Page>, position: Position) -> Self {
        let frames = page.frames();
        let first = frames.partition_point(|frame| frame.position() <= position);
        let start = first.checked_sub(1).map_or(0, |before| frames[before].end);
        Self { page: Rc::clone(page), bytes: start..page.len(), frames: first as u32..frames.len() as u32 }
    }

    pub(super) fn whole(page: Rc<Page>) -> Self {
        let (bytes, frames) = (0..page.len(), 0..page.frames().len() as u32);
        Self { page, bytes, frames }
    }
}

/// The page that is being filled. Only its spans keep it, so nothing stays once all have been sent.
#[derive(Default)]
pub(super) struct Tail(Weak<Page>);

impl Tail {
    #[inline]
    pub(super) fn encode(&mut self, encoding: Encoding, run: &Run<'_>) -> Span {
        match self.0.upgrade() {
            Some(page) if page.len() + run.size <= PAGE_BYTES => page,
            last => {
                // After one page that small frames have filled, the next will likely fill too.
                let is_busy = last.is_some_and(|last| (PAGE_BYTES / 2..=PAGE_BYTES).contains(&last.len()));
                let page = Page::new(Vec::with_capacity(run.size.max(if is_busy { PAGE_BYTES } else { 0 })));
                self.0 = Rc::downgrade(&page);
                page
            }
        }
        .encode(encoding, run)
    }
}
