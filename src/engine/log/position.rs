//! A position in a log. It costs the log nothing, and notices by itself what was trimmed ahead of it.

use super::slot::Slot;
use super::{Lease, Log};
use crate::engine::{Gap, Message, Timestamp};
use std::ops::Range;

/// A log, with a way to jump into the middle of it.
pub(crate) trait Index {
    fn log(&self) -> &Log;

    /// Some segment of the log that starts at or before `time`: the later, the better.
    fn segment_at(&self, time: Timestamp) -> Option<Lease>;
}

#[derive(Clone, Default)]
pub(crate) struct Position {
    /// Messages before this position.
    sequence: u64,
    /// The timestamp of the last of those, or 0.
    previous: Timestamp,
    /// A loss that has not been reported yet.
    gap: Option<Gap>,
    /// The segment that the position is in, if that is known.
    current: Option<Lease>,
    /// Segments that the position has left, kept for the runs that were taken from them.
    passed: Vec<Lease>,
    /// The id of the log that those are in, for a position that can outlast it. Otherwise 0.
    log: u64,
}

/// What is at a position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Message(Timestamp),
    Gap,
    /// Nothing yet.
    End,
    /// Nothing ever again: the log has closed.
    Closed,
}

/// Consecutive messages that a position has passed. Readable until it lets go of their segment.
#[derive(Clone)]
pub(crate) struct Run {
    /// The segment's position in `passed`, or one beyond for `current`.
    segment: usize,
    slots: Range<usize>,
}

impl Run {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }
}

/// Consecutive messages that stay readable while this lives.
#[derive(Clone)]
pub(crate) struct Excerpt {
    lease: Lease,
    slots: Range<usize>,
}

impl Excerpt {
    #[inline]
    pub(crate) fn messages(&self) -> impl ExactSizeIterator<Item = Message<'_>> {
        self.lease.messages(self.slots.clone())
    }
}

/// The end of the slots at the start of `range` for which `holds`.
#[inline]
fn partition(mut range: Range<usize>, holds: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if holds(middle) { middle + 1..range.end } else { range.start..middle };
    }
    range.start
}

impl Position {
    /// The position after `sequence` messages, the last at `previous`.
    pub(crate) fn at(sequence: u64, previous: Timestamp) -> Self {
        Self { sequence, previous, ..Self::default() }
    }

    /// The position of the first message that is later than `time` and still kept.
    pub(crate) fn seek(index: &impl Index, time: Timestamp) -> Self {
        let log = index.log();
        let (mut lease, mut end) = log.tail();
        if lease.place().previous > time {
            lease = index.segment_at(time).unwrap_or_else(|| log.head());
            end = lease.end();
        }
        while let (Slot::Link { address }, true) = (end.slot, end.last <= time) {
            lease = log.follow(&lease, address).unwrap_or_else(|| log.head());
            end = lease.end();
        }
        let is_before = |index| lease.timestamp(index).is_some_and(|timestamp| timestamp <= time);
        let low = if end.last <= time { end.index } else { partition(0..end.index, is_before) };
        let (sequence, previous) = (lease.first() + low as u64, lease.timestamp_before(low));
        Self { sequence, previous, current: Some(lease), ..Self::default() }
    }

    #[inline]
    pub(crate) fn sequence(&self) -> u64 {
        self.sequence
    }

    #[inline]
    pub(crate) fn previous(&self) -> Timestamp {
        self.previous
    }

    /// Notes a loss just before this position.
    pub(crate) fn add_gap(&mut self, gap: Gap) {
        self.gap = Some(gap.joined_to(self.gap));
    }

    pub(crate) fn has_gap(&self) -> bool {
        self.gap.is_some()
    }

    pub(crate) fn take_gap(&mut self) -> Option<Gap> {
        self.gap.take()
    }

    #[inline]
    pub(crate) fn peek(&mut self, index: &impl Index) -> Next {
        loop {
            if self.gap.is_some() {
                return Next::Gap;
            }
            let Some(lease) = &self.current else {
                self.find_segment(index);
                continue;
            };
            match lease.slot((self.sequence - lease.first()) as usize) {
                Slot::Message { delay, .. } => return Next::Message(lease.start() + delay),
                Slot::Open { .. } => return Next::End,
                Slot::Closed => return Next::Closed,
                Slot::Link { address } => {
                    let next = index.log().follow(lease, address);
                    self.passed.extend(std::mem::replace(&mut self.current, next));
                }
            }
        }
    }

    fn find_segment(&mut self, index: &impl Index) {
        let tail = index.log().newest();
        if tail.first() <= self.sequence && self.sequence <= tail.first() + tail.known_filled() as u64 {
            self.current = Some(tail);
            return;
        }
        let found = Self::seek(index, self.previous);
        self.pass_lost(found.sequence, found.previous);
        self.current = found.current;
    }

    /// Passes, as a gap, what it has not had of the first `sequence` messages, the last at `previous`.
    pub(crate) fn pass_lost(&mut self, sequence: u64, previous: Timestamp) {
        if sequence > self.sequence {
            self.add_gap(Gap { timestamp: previous, missed: Some(sequence - self.sequence) });
            (self.sequence, self.previous) = (sequence, previous);
        }
    }

    /// Passes up to `limit` messages of the current segment that are no later than `until`.
    #[inline]
    pub(crate) fn take(&mut self, limit: usize, until: Timestamp) -> Run {
        let mut slots = 0..0;
        if let Some(lease) = &self.current {
            let first = (self.sequence - lease.first()) as usize;
            let is_due = |index| lease.timestamp(index).is_some_and(|timestamp| timestamp <= until);
            // In strides that double, so that a short run touches little and a long one costs little.
            let (mut end, most, mut stride) = (first, lease.capacity().min(first.saturating_add(limit)), 1);
            while end + stride <= most && is_due(end + stride - 1) {
                (end, stride) = (end + stride, stride * 2);
            }
            slots = first..partition(end..most.min(end + stride - 1), is_due);
            if !slots.is_empty() {
                self.previous = lease.timestamp_before(slots.end);
            }
            self.sequence += slots.len() as u64;
        }
        Run { segment: self.passed.len(), slots }
    }

    /// Passes a message that the caller got elsewhere, if it is the very next thing.
    #[inline]
    pub(crate) fn skip(&mut self, sequence: u64, timestamp: Timestamp) -> bool {
        let is_next = sequence == self.sequence && self.current.is_none() && self.gap.is_none();
        if is_next {
            (self.sequence, self.previous) = (sequence + 1, timestamp);
        }
        is_next
    }

    #[inline]
    pub(crate) fn messages<'a>(&'a self, run: &Run) -> impl ExactSizeIterator<Item = Message<'a>> + use<'a> {
        self.segment_of(run).messages(run.slots.clone())
    }

    pub(crate) fn keep(&self, run: &Run) -> Excerpt {
        Excerpt { lease: self.segment_of(run).clone(), slots: run.slots.clone() }
    }

    #[inline]
    fn segment_of(&self, run: &Run) -> &Lease {
        self.passed.get(run.segment).or(self.current.as_ref()).expect("a run is read before its segment is let go")
    }

    /// About how many bytes each message of the current segment takes.
    #[inline]
    pub(crate) fn bytes_per_message(&self) -> usize {
        self.current.as_ref().map_or(0, Lease::bytes_per_message)
    }

    /// The same position, for use in the log with the id `log`. It keeps no segment of another.
    pub(crate) fn in_log(mut self, log: u64) -> Self {
        if self.log != 0 && self.log != log {
            self.release_all();
        }
        Self { log, ..self }
    }

    /// Whether a seek has come to the end of a log that has closed.
    pub(crate) fn is_at_close(&self) -> bool {
        self.current.as_ref().is_some_and(|lease| lease.is_stub() && lease.end().is_closed())
    }

    /// Ends every run.
    #[inline]
    pub(crate) fn release_passed(&mut self) {
        self.passed.clear();
    }

    /// Ends every run, and holds no memory until the next [`peek`](Self::peek).
    pub(crate) fn release_all(&mut self) {
        self.passed.clear();
        self.current = None;
    }
}
