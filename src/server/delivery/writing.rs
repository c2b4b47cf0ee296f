//! Offers each connection its next bytes.

use super::Delivery;
use super::outbox::Piece;
use super::page::Page;
use super::schedule::Schedule;
use super::subscriber::{Source, Subscriber};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::rc::Rc;

/// A write takes no further slice past this size, or this many slices.
const MAX_BYTES: usize = 1 << 20;
const MAX_SLICES: usize = 64;
/// Copying a shorter slice beats a place in a system call's vector.
const SHORT: usize = 2048;
const MAX_COPIED: usize = 256 << 10;

/// Gives a subscriber a turn to be written to, if it can use one.
#[inline]
pub(super) fn schedule(schedule: &mut Schedule, subscriber: &Subscriber, key: usize) {
    let has_more = match (subscriber.outbox.first(), &subscriber.source) {
        (Some(first), _) => !matches!(first, Piece::Reserved(_)),
        (None, Source::History(_)) => !subscriber.expects_more,
        (None, source) => matches!(source, Source::Live(_)),
    };
    if has_more && !subscriber.is_blocked {
        schedule.add(key, if subscriber.is_subscribed() { subscriber.view + 1 } else { 0 });
    }
}

/// Offers `write` the first of `ranges`, with the short ones joined in `scratch`.
#[inline]
fn write_ranges<'a>(
    ranges: impl Iterator<Item = (&'a Rc<Page>, Range<usize>)>,
    scratch: &mut Vec<u8>,
    write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut ranges = ranges.peekable();
    let Some((page, range)) = ranges.next() else { return Ok(0) };
    if ranges.peek().is_none() {
        return write(&[IoSlice::new(&page.bytes(range))]);
    }
    // Each long slice, after the length of `scratch` at that point.
    let (mut long, mut bytes) = (Vec::new(), 0);
    scratch.clear();
    for (page, range) in [(page, range)].into_iter().chain(ranges) {
        bytes += range.len();
        if range.len() < SHORT {
            scratch.extend_from_slice(&page.bytes(range));
        } else {
            long.push((scratch.len(), page.bytes(range)));
        }
        if bytes >= MAX_BYTES || scratch.len() >= MAX_COPIED || 2 * long.len() >= MAX_SLICES {
            break;
        }
    }
    let (mut slices, mut copied) = (Vec::with_capacity(2 * long.len() + 1), 0);
    for (end, slice) in &long {
        slices.extend([&scratch[std::mem::replace(&mut copied, *end)..*end], slice].map(IoSlice::new));
    }
    slices.push(IoSlice::new(&scratch[copied..]));
    slices.retain(|slice| !slice.is_empty());
    write(&slices)
}

impl Delivery {
    /// Has the sweep write to a connection, if there is something for it.
    #[inline]
    pub(crate) fn reschedule(&mut self, key: usize) {
        schedule(&mut self.schedule, &self.subscribers[key], key);
    }

    pub(crate) fn unblock(&mut self, key: usize) {
        if std::mem::take(&mut self.subscribers[key].is_blocked) {
            self.watched.remove(&key);
        }
        self.reschedule(key);
    }

    /// Whether a connection has been sent all that it is due so far.
    pub(crate) fn is_drained(&self, key: usize) -> bool {
        let subscriber = &self.subscribers[key];
        subscriber.outbox.is_empty() && matches!(subscriber.source, Source::None | Source::CaughtUp(_))
    }

    /// Whether a connection reads from history.
    pub(crate) fn is_behind(&self, key: usize) -> bool {
        matches!(self.subscribers[key].source, Source::History(_))
    }

    /// Bytes that a connection has yet to be sent.
    pub(crate) fn lag(&self, key: usize) -> usize {
        self.subscribers[key].outbox.bytes() + self.subscribers[key].lag(&self.views)
    }

    /// Makes one write to a connection, if it has output and is not blocked. It gets another turn if more is left.
    pub(crate) fn write(
        &mut self,
        key: usize,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let subscriber = &self.subscribers[key];
        match (subscriber.outbox.first(), &subscriber.source) {
            _ if subscriber.is_blocked => return Ok(0),
            (None, Source::History(replay)) if replay.place.is_none() && !subscriber.expects_more => {
                self.continue_replay(key)
            }
            (Some(Piece::Dropped(_)), _) => self.restore_frame(key),
            _ => {}
        }
        let subscriber = &self.subscribers[key];
        let frames = subscriber.frames(&self.views).into_iter().flat_map(|(feed, place)| feed.unread(place));
        let ranges = subscriber.outbox.unsent().chain(frames.map(Some)).map_while(|range| range);
        let written = match write_ranges(ranges, &mut self.scratch, write) {
            Ok(written) => written,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.subscribers[key].is_blocked = true;
                self.watched.insert(key);
                return Ok(0);
            }
            Err(error) => return Err(error),
        };
        let subscriber = &mut self.subscribers[key];
        subscriber.mid_frame.take_if(|_| subscriber.outbox.first().is_none_or(|first| first.len() <= written));
        let of_frames = subscriber.outbox.pass(written);
        if of_frames > 0 {
            self.pass_frames(key, of_frames);
        }
        self.try_to_go_live(key);
        self.regroup(key);
        self.reschedule(key);
        Ok(written)
    }

    /// Moves a subscriber past `bytes` of its frames. If they end inside a frame, its rest goes into the outbox.
    pub(super) fn pass_frames(&mut self, key: usize, bytes: usize) {
        let subscriber = &mut self.subscribers[key];
        let live = &mut self.views[subscriber.view].feed;
        let mut passed = match &mut subscriber.source {
            Source::Live(place) => live.pass(place, bytes),
            Source::History(replay) => {
                replay.passed = replay.passed.wrapping_add(live.bytes().wrapping_sub(replay.passed).min(bytes as u64));
                let Some(place) = &mut replay.place else { return };
                replay.feed.pass(place, bytes)
            }
            Source::None | Source::CaughtUp(_) => return,
        };
        if let Some((page, range)) = passed.rest {
            subscriber.outbox.push(Piece::Shared(page, range));
            subscriber.mid_frame = (!passed.ends_in_gap).then_some(passed.position);
        }
        if let (true, Some(replay)) = (passed.is_at_end, subscriber.replay()) {
            (replay.place, passed.position) = (None, replay.end);
        }
        subscriber.progress.advance(passed.position);
        if passed.is_at_end && subscriber.replay().is_none() {
            subscriber.catch_up(key, &mut self.views);
        }
    }

    /// Gives up all of a connection's output, now and later, because its socket takes none.
    pub(crate) fn abandon(&mut self, key: usize) {
        self.leave_all(key);
        self.cut_off.iter_mut().filter(|cut_off| cut_off.key == key).for_each(|cut_off| cut_off.names.clear());
        self.subscribers[key] = Subscriber { is_cut_off: true, ..Subscriber::default() };
    }

    /// How many connections are waiting to be written to.
    pub(crate) fn waiting(&self) -> usize {
        self.schedule.len()
    }

    /// The connection to write to next, and whether the round waits for it.
    #[inline]
    pub(crate) fn next_turn(&mut self) -> Option<(usize, bool)> {
        self.schedule.take()
    }

    /// After a write that the round waited for: it waits on, if the connection can take more of what there was.
    #[inline]
    pub(crate) fn keep_in_round(&mut self, key: usize) {
        let subscriber = &self.subscribers[key];
        if matches!(subscriber.source, Source::Live(_) | Source::History(_))
            && subscriber.progress.position() < self.round_goal
        {
            self.schedule.owe(key);
        }
    }

    pub(crate) fn begin_round(&mut self) {
        self.round_goal = self.position;
        self.schedule.begin_round();
    }

    /// Whether every socket has been offered what had been encoded at the round's start. One that is full has been.
    pub(crate) fn is_round_over(&self) -> bool {
        self.schedule.is_round_over()
    }
}
