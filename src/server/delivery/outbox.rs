//! The bytes that a connection is sure to be sent next: its replies, and the frames that must come before them.

use super::encoding::Encoding;
use super::footprint::Charge;
use super::history::History;
use super::page::{PAGE_BYTES, Page};
use super::position::Position;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

/// An empty outbox keeps room for this many pieces.
const KEPT_ROOM: usize = 4;
/// A piece that is no longer than this is always worth copying.
const SHORT_PIECE: usize = 4096;

pub(super) enum Piece {
    /// Bytes that others may share.
    Shared(Rc<Page>, Range<usize>),
    /// Replies, in a page that later ones may be added to.
    Own(Rc<Page>, Range<usize>),
    /// The place of a reply that has yet to be made. Nothing after it can be sent.
    Reserved(u64),
    /// The end of a frame that was partly sent and then dropped.
    Dropped(Box<DroppedFrame>),
}

pub(super) struct DroppedFrame {
    /// Its next message is the frame's.
    pub(super) history: History,
    pub(super) encoding: Encoding,
    pub(super) position: Position,
    /// Bytes that are left to send.
    pub(super) len: usize,
}

impl Piece {
    /// Empties `reply`. A large one is moved, and a small one copied, so that the caller keeps its buffer.
    pub(super) fn own(reply: &mut Vec<u8>) -> Self {
        let bytes = if reply.len() > PAGE_BYTES { std::mem::take(reply) } else { reply.clone() };
        reply.clear();
        let len = bytes.len();
        Self::Own(Page::new(bytes), 0..len)
    }

    #[inline]
    fn bytes(&self) -> Option<(&Rc<Page>, Range<usize>)> {
        match self {
            Self::Shared(page, range) | Self::Own(page, range) => Some((page, range.clone())),
            Self::Reserved(_) | Self::Dropped(_) => None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes().map_or(0, |(_, range)| range.len())
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    pieces: VecDeque<Piece>,
    bytes: usize,
    charge: Charge,
}

impl Outbox {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Bytes that it holds.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub(super) fn first(&self) -> Option<&Piece> {
        self.pieces.front()
    }

    pub(super) fn first_mut(&mut self) -> Option<&mut Piece> {
        self.pieces.front_mut()
    }

    pub(super) fn replace_first(&mut self, piece: Piece) {
        self.bytes += piece.len();
        self.bytes -= std::mem::replace(&mut self.pieces[0], piece).len();
    }

    pub(super) fn push(&mut self, piece: Piece) {
        self.bytes += piece.len();
        self.pieces.push_back(piece);
        self.charge.set(self.pieces.capacity() * size_of::<Piece>());
    }

    /// Empties `reply`.
    #[inline]
    pub(super) fn add_reply(&mut self, reply: &mut Vec<u8>) {
        match self.pieces.back_mut() {
            _ if reply.is_empty() => {}
            Some(Piece::Own(page, range)) if range.end + reply.len() <= PAGE_BYTES => {
                page.extend(reply);
                range.end += reply.len();
                self.bytes += reply.len();
                reply.clear();
            }
            _ => self.push(Piece::own(reply)),
        }
    }

    /// Puts `reply`, which it empties, in a place that was reserved.
    pub(super) fn fill(&mut self, number: u64, reply: &mut Vec<u8>) {
        match self.pieces.iter().position(|piece| matches!(piece, Piece::Reserved(own) if *own == number)) {
            Some(place) if reply.is_empty() => _ = self.pieces.remove(place),
            Some(place) => {
                self.bytes += reply.len();
                self.pieces[place] = Piece::own(reply);
            }
            None => reply.clear(),
        }
        self.pass(0);
    }

    /// Copies the pieces that keep a much larger page, even if all who hold that page do the same.
    pub(super) fn compact(&mut self) {
        for piece in &mut self.pieces {
            if let Piece::Shared(page, range) = piece
                && (range.len() <= SHORT_PIECE || range.len() * Rc::strong_count(page) < page.len())
            {
                let copy = Piece::own(&mut page.bytes(range.clone()).to_vec());
                *piece = copy;
            }
        }
    }

    /// Its bytes, with `None` for the first piece that cannot be sent yet.
    #[inline]
    pub(super) fn unsent(&self) -> impl Iterator<Item = Option<(&Rc<Page>, Range<usize>)>> {
        self.pieces.iter().map(Piece::bytes)
    }

    /// Drops up to `bytes` that have been sent. Returns how many of them it did not have.
    #[inline]
    pub(super) fn pass(&mut self, mut bytes: usize) -> usize {
        while let Some(Piece::Shared(_, range) | Piece::Own(_, range)) = self.pieces.front_mut() {
            let passed = bytes.min(range.len());
            (range.start, self.bytes, bytes) = (range.start + passed, self.bytes - passed, bytes - passed);
            if range.start < range.end {
                return 0;
            }
            self.pieces.pop_front();
        }
        if self.pieces.is_empty() {
            self.pieces.shrink_to(KEPT_ROOM);
            self.charge.set(0);
        }
        bytes
    }
}
