//! Frames in their order, which several subscribers read, each at its own pace.
//!
//! A span counts the readers that are in it. What all have passed is dropped, so a feed whose readers have
//! caught up holds nothing.

use super::footprint::Charge;
use super::page::{Page, Span};
use super::position::Position;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

/// An empty feed keeps room for this many spans.
const KEPT_ROOM: usize = 4;

#[derive(Default)]
pub(super) struct Feed {
    spans: VecDeque<(Span, u32)>,
    /// Spans that have been dropped.
    dropped: u64,
    /// Bytes ever added.
    bytes: u64,
    charge: Charge,
}

/// One reader's place, which is before the end. It must be given back, by reaching the end or by [`Feed::leave`].
#[derive(Clone, Copy)]
pub(super) struct Bookmark {
    span: u64,
    /// The next frame in the span's page, and where it starts.
    frame: u32,
    offset: usize,
    /// Bytes of the feed before it.
    passed: u64,
}

/// What a reader has passed in one step.
#[derive(Default)]
pub(super) struct Passed {
    pub(super) position: Position,
    pub(super) ends_in_gap: bool,
    /// The end of the last frame, if the step ended inside it.
    pub(super) rest: Option<(Rc<Page>, Range<usize>)>,
    /// It has reached the end, and the bookmark is void.
    pub(super) is_at_end: bool,
}

impl Feed {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds a span, at whose start `readers` more begin. Returns their place.
    #[inline]
    pub(super) fn push(&mut self, span: Span, readers: usize) -> Bookmark {
        let (frame, offset, passed) = (span.frames.start, span.bytes.start, self.bytes);
        self.bytes += span.bytes.len() as u64;
        match self.spans.back_mut() {
            Some((last, count)) if Rc::ptr_eq(&last.page, &span.page) && last.frames.end == frame => {
                (last.bytes.end, last.frames.end) = (span.bytes.end, span.frames.end);
                *count += readers as u32;
            }
            None if readers == 0 => {}
            _ => {
                self.spans.push_back((span, readers as u32));
                self.charge.set(self.spans.capacity() * size_of::<(Span, u32)>());
            }
        }
        Bookmark { span: (self.dropped + self.spans.len() as u64).wrapping_sub(1), frame, offset, passed }
    }

    /// Bytes after a place.
    #[inline]
    pub(super) fn lag(&self, place: &Bookmark) -> usize {
        (self.bytes - place.passed) as usize
    }

    /// Spans from a place on.
    pub(super) fn spans_left(&self, place: &Bookmark) -> usize {
        self.spans.len() - self.index(place)
    }

    #[inline]
    fn index(&self, place: &Bookmark) -> usize {
        (place.span - self.dropped) as usize
    }

    /// The bytes after a place.
    #[inline]
    pub(super) fn unread(&self, place: &Bookmark) -> impl Iterator<Item = (&Rc<Page>, Range<usize>)> + use<'_> {
        let mut offset = Some(place.offset);
        let spans = self.spans.range(self.index(place)..);
        spans.map(move |(span, _)| (&span.page, offset.take().unwrap_or(span.bytes.start)..span.bytes.end))
    }

    /// Moves a place past `bytes`, which are at least one and at most its lag, and on to the end of that frame.
    pub(super) fn pass(&mut self, place: &mut Bookmark, mut bytes: usize) -> Passed {
        let (first, mut passed) = (self.index(place), Passed::default());
        let mut index = first;
        loop {
            let span = &self.spans[index].0;
            let (end, mut last) = (place.offset + bytes, span.frames.end - 1);
            let mut reached = span.bytes.end;
            if end <= reached {
                let frames = span.page.frames();
                if end < reached {
                    let before = frames[place.frame as usize..last as usize].partition_point(|frame| frame.end < end);
                    last = place.frame + before as u32;
                }
                let frame = frames[last as usize];
                (reached, passed.position, passed.ends_in_gap) = (frame.end, frame.position(), frame.is_gap);
                passed.rest = (end < reached).then(|| (Rc::clone(&span.page), end..reached));
            }
            place.passed += (reached - place.offset) as u64;
            bytes = end.saturating_sub(reached);
            (place.frame, place.offset) = (last + 1, reached);
            if reached == span.bytes.end {
                index += 1;
                let Some((next, _)) = self.spans.get(index) else { break passed.is_at_end = true };
                (place.frame, place.offset) = (next.frames.start, next.bytes.start);
            }
            if bytes == 0 {
                break;
            }
        }
        if let Some((_, readers)) = self.spans.get_mut(index) {
            *readers += 1;
        }
        place.span += (index - first) as u64;
        self.release(first);
        passed
    }

    pub(super) fn leave(&mut self, place: Bookmark) {
        self.release(self.index(&place));
    }

    #[inline]
    fn release(&mut self, index: usize) {
        self.spans[index].1 -= 1;
        while self.spans.pop_front_if(|(_, readers)| *readers == 0).is_some() {
            self.dropped += 1;
        }
        if self.spans.is_empty() {
            self.spans.shrink_to(KEPT_ROOM);
            self.charge.set(0);
        }
    }
}
