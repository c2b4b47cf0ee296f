//! The result of a poll.

use super::heavy::Heavy;
use super::light::Leased;
use super::log::{Excerpt, Position};
use super::{Gap, Message, Timestamp};
use std::fmt;
use std::sync::Arc;

/// What a poll found: a gap if there is one, then messages, oldest first.
///
/// It shares the stored bytes, and keeps them in memory while it lives.
#[derive(Clone)]
#[must_use = "a poll may report a gap"]
pub struct Polled {
    /// Read on from this to miss and repeat nothing.
    pub cursor: Timestamp,
    /// Set if messages are missing before the first one here. For a pattern, they may be missing among them too.
    pub gap: Option<Gap>,
    /// In a channel, the position after the gap and before the messages.
    pub(crate) start: Position,
    pub(crate) pieces: Vec<Piece>,
}

#[derive(Clone)]
pub(crate) enum Piece {
    Light(Leased),
    Heavy(Arc<Heavy>, Excerpt),
}

/// One light message, or consecutive heavy ones.
pub(crate) enum Messages<'a, I> {
    One(Option<Message<'a>>),
    Many(I),
}

impl<'a, I: ExactSizeIterator<Item = Message<'a>>> Iterator for Messages<'a, I> {
    type Item = Message<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Message<'a>> {
        match self {
            Self::One(one) => one.take(),
            Self::Many(many) => many.next(),
        }
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        match self {
            Self::One(one) => one.iter().size_hint(),
            Self::Many(many) => many.size_hint(),
        }
    }

    /// Decides once, so that a long run is a tight loop.
    #[inline(always)]
    fn fold<T, F: FnMut(T, Message<'a>) -> T>(self, start: T, step: F) -> T {
        match self {
            Self::One(one) => one.into_iter().fold(start, step),
            Self::Many(many) => many.fold(start, step),
        }
    }
}

impl<'a, I: ExactSizeIterator<Item = Message<'a>>> ExactSizeIterator for Messages<'a, I> {}

impl Piece {
    #[inline]
    fn get(&self) -> (&[u8], impl ExactSizeIterator<Item = Message<'_>>) {
        match self {
            Self::Light(leased) => (leased.get().name.bytes, Messages::One(Some(leased.get().message))),
            Self::Heavy(heavy, excerpt) => (heavy.name().bytes, Messages::Many(excerpt.messages())),
        }
    }
}

impl Polled {
    pub(crate) fn nothing(cursor: Timestamp, gap: Option<Gap>) -> Self {
        Self { cursor, gap, start: Position::default(), pieces: Vec::new() }
    }

    /// The messages, oldest first.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        self.pieces.iter().flat_map(|piece| piece.get().1)
    }

    /// The same, each after the name of its channel. In memory, a zero byte follows the name.
    #[inline]
    pub fn messages_with_channels(&self) -> impl Iterator<Item = (&[u8], Message<'_>)> {
        self.pieces
            .iter()
            .map(Piece::get)
            .flat_map(|(channel, messages)| messages.map(move |message| (channel, message)))
    }

    /// How many messages there are.
    pub fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.get().1.len()).sum()
    }

    /// Whether there is no message. There may still be a gap.
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Whether there is a message or a gap.
    pub fn has_news(&self) -> bool {
        !self.is_empty() || self.gap.is_some()
    }
}

impl fmt::Debug for Polled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Polled")
            .field("cursor", &self.cursor)
            .field("gap", &self.gap)
            .field("len", &self.len())
            .finish()
    }
}
