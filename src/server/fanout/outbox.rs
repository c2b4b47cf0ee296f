//! What one connection has yet to be sent: a cursor into each feed that it is behind on.

use super::feed::{BLOCK_BYTES, Cursor, Feed, Order};
use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::io::{self, IoSlice};
use std::rc::Rc;

/// The most blocks of one feed that go into one write.
const MAX_SLICES: usize = 32;
/// The most bytes of several feeds that are merged for one write.
const MAX_MERGED: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) pending: Vec<Pending>,
    /// Replies are a feed with one reader, so that they keep their place among the messages.
    replies: Option<Rc<Feed>>,
}

pub(super) struct Pending {
    pub(super) cursor: Cursor,
    pub(super) reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Subscription(usize),
    Replies,
    /// What a subscription was owed when it ended.
    Remainder,
}

/// Room for merging, which an event loop's connections share.
#[derive(Default)]
pub(super) struct Scratch {
    bytes: Vec<u8>,
    heads: BinaryHeap<Reverse<(Order, usize, usize)>>,
    cursors: Vec<Cursor>,
}

impl Outbox {
    pub(super) fn lag(&self) -> usize {
        self.pending.iter().map(|pending| pending.cursor.lag()).sum()
    }

    pub(super) fn reply_lag(&self) -> usize {
        let replies =
            self.replies.as_ref().and_then(|_| self.pending.iter().find(|pending| pending.reason == Reason::Replies));
        replies.map_or(0, |pending| pending.cursor.lag())
    }

    /// Empties `reply`.
    pub(super) fn add_reply(&mut self, order: Order, reply: &mut Vec<u8>) {
        let (first, len) = (self.replies.is_none(), reply.len());
        // A large reply has a block to itself, and is moved there.
        let take = |_: &usize, bytes: &mut Vec<u8>| {
            if len > BLOCK_BYTES && bytes.is_empty() { std::mem::swap(bytes, reply) } else { bytes.append(reply) }
        };
        let cursor = self.replies.get_or_insert_default().append(order, &[len], |&len| len, first, take);
        self.pending.extend(cursor.map(|cursor| Pending { cursor, reason: Reason::Replies }));
    }

    /// Offers `write` what is next, in order, and passes what it took.
    pub(super) fn write(
        &mut self,
        scratch: &mut Scratch,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if let [Pending { cursor, .. }] = &mut self.pending[..] {
            let written = write_slices(cursor, write)?;
            cursor.advance(written);
            return Ok(written);
        }
        // Frames of different feeds interleave finely, and copying beats a system call's vector.
        self.merge(scratch, MAX_MERGED);
        let written = write(&[IoSlice::new(&scratch.bytes)]).inspect_err(|_| scratch.cursors.clear())?;
        if written < scratch.bytes.len() {
            self.merge(scratch, written);
        }
        self.pending.iter_mut().zip(scratch.cursors.drain(..)).for_each(|(pending, cursor)| pending.cursor = cursor);
        Ok(written)
    }

    /// Puts the next `limit` bytes in `scratch`, with where they leave each cursor.
    fn merge(&self, scratch: &mut Scratch, limit: usize) {
        let Scratch { bytes, heads, cursors } = scratch;
        bytes.clear();
        heads.clear();
        cursors.clear();
        cursors.extend(self.pending.iter().map(|pending| pending.cursor.clone()));
        let head = |index: usize, cursor: &mut Cursor| {
            let (order, len) = cursor.next_run();
            Reverse((order, index, len))
        };
        heads.extend(cursors.iter_mut().enumerate().map(|(index, cursor)| head(index, cursor)));
        while let Some(mut first) = heads.peek_mut().filter(|_| bytes.len() < limit) {
            let Reverse((_, index, len)) = *first;
            let cursor = &mut cursors[index];
            cursor.copy(len.min(limit - bytes.len()), bytes);
            if cursor.lag() == 0 {
                PeekMut::pop(first);
            } else {
                *first = head(index, cursor);
            }
        }
    }

    /// Drops the cursors that have caught up. Tells `filed` of each subscription's new place in
    /// `pending`, or that it has none.
    pub(super) fn drop_finished(&mut self, mut filed: impl FnMut(usize, Option<usize>)) {
        let mut kept = 0;
        self.pending.retain(|pending| {
            let keep = pending.cursor.lag() > 0;
            match pending.reason {
                Reason::Subscription(subscription) => filed(subscription, keep.then_some(kept)),
                Reason::Replies if !keep => self.replies = None,
                _ => {}
            }
            kept += usize::from(keep);
            keep
        });
        if kept == 0 {
            self.pending.shrink_to(16);
        }
    }

    /// Gives up everything but the frames that are partly written. It must have no subscription.
    pub(super) fn cut_short(&mut self) {
        let runs = self.pending.drain(..).map(|Pending { mut cursor, .. }| (cursor.next_run(), cursor));
        if let Some(((_, len), mut cursor)) = runs.min_by_key(|((order, _), _)| *order) {
            cursor.detach(len);
            self.pending.push(Pending { cursor, reason: Reason::Remainder });
        }
        self.replies = None;
    }
}

fn write_slices(cursor: &Cursor, write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>) -> io::Result<usize> {
    if let Some(whole) = cursor.slices().next().filter(|first| first.len() == cursor.lag()) {
        return write(&[IoSlice::new(&whole)]);
    }
    let slices: Vec<_> = cursor.slices().take(MAX_SLICES).collect();
    write(&slices.iter().map(|slice| IoSlice::new(slice)).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_the_order_that_they_came_however_writes_are_cut() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let feeds: Vec<Rc<Feed>> = (0..random.usize(1..5)).map(|_| Rc::default()).collect();
            // Readers that never read, as stalled connections are.
            let mut stalled = Vec::new();
            let (mut outbox, mut scratch) = (Outbox::default(), Scratch::default());
            let (mut expected, mut sent, mut order, mut last) = (Vec::new(), Vec::new(), 0, usize::MAX);
            for step in 0..400 {
                let len = if random.u8(..20) == 0 { random.usize(1..100_000) } else { random.usize(1..3000) };
                let (frame, feed) = (vec![step as u8; len], random.usize(..=feeds.len()));
                order += u64::from(std::mem::replace(&mut last, feed) != feed || feed == feeds.len());
                expected.extend_from_slice(&frame);
                let reason = Reason::Subscription(feed);
                let behind = outbox.pending.iter().position(|pending| pending.reason == reason);
                if feed == feeds.len() {
                    outbox.add_reply(order, &mut frame.clone());
                } else if let Some(cursor) = feeds[feed].append(
                    order,
                    &Vec::from_iter(frame.chunks(20_000)),
                    |it| it.len(),
                    behind.is_none(),
                    |it, to| to.extend(*it),
                ) {
                    stalled.extend(random.bool().then(|| cursor.clone()));
                    outbox.pending.push(Pending { cursor, reason });
                } else if let Some(Pending { cursor, reason }) =
                    behind.filter(|_| step % 9 == 0).map(|at| &mut outbox.pending[at])
                {
                    cursor.detach(cursor.lag());
                    (*reason, last) = (Reason::Remainder, usize::MAX);
                }
                while !outbox.pending.is_empty() && (step == 399 || random.u8(..4) == 0) {
                    let take = |slices: &[IoSlice<'_>]| {
                        let offered: Vec<u8> = slices.iter().flat_map(|slice| slice.iter().copied()).collect();
                        let taken = if random.bool() { offered.len() } else { random.usize(..=offered.len()) };
                        sent.extend_from_slice(&offered[..taken]);
                        Ok(taken)
                    };
                    outbox.write(&mut scratch, take).unwrap();
                    outbox.drop_finished(|_, _| ());
                    assert_eq!(outbox.lag(), expected.len() - sent.len());
                }
            }
            assert!(sent == expected, "seed {seed}");
        }
    }
}
