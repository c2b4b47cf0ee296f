//! Turns a caller's cursor into a position in a log, and decides whether it has missed anything.
//! Polls and every kind of subscription start here.

use super::channel::Channel;
use super::log::{Cursor, Next, Run};
use super::shared::Shared;
use super::sync::Relaxed;
use super::{Gap, Message, NOW, Name, OLDEST, Timestamp};
use std::fmt;

/// What a poll found: a gap if there is one, then messages, oldest first.
///
/// It shares the stored bytes, and keeps them in memory while it lives.
#[derive(Clone)]
#[must_use = "a poll may report a gap"]
pub struct Polled {
    /// Read on from this to miss and repeat nothing.
    pub cursor: Timestamp,
    /// Set if messages are missing before the first one here.
    pub gap: Option<Gap>,
    position: Cursor,
    runs: Vec<Run>,
}

impl Polled {
    fn nothing(cursor: Timestamp, gap: Option<Gap>) -> Self {
        Self { cursor, gap, position: Cursor::default(), runs: Vec::new() }
    }

    /// The messages, oldest first.
    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        self.runs.iter().flat_map(|run| self.position.messages(run))
    }

    /// How many messages there are.
    pub fn len(&self) -> usize {
        self.runs.iter().map(Run::len).sum()
    }

    /// Whether there is no message. There may still be a gap.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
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

impl Shared {
    /// The position after `since` in `channel`, with a gap if the name had later messages that are gone.
    pub(crate) fn start(&self, channel: &Channel, since: Timestamp) -> Cursor {
        if since == NOW {
            return Cursor::seek(&self.history.of(channel), NOW);
        }
        let in_future = since > self.timeline.latest() && since > channel.log.tail().1.last;
        let mut cursor = self.resume(channel, if in_future { OLDEST } else { since }, self.replay_cutoff());
        if in_future || (since != OLDEST && (since < channel.origin() || self.timeline.has_lost_since(since))) {
            cursor.add_gap(Gap { timestamp: cursor.previous().max(channel.origin()), missed: None });
        }
        cursor
    }

    /// The position after both `since` and `cutoff`, with a gap for what this life of the channel
    /// had after `since` and before that position.
    pub(crate) fn resume(&self, channel: &Channel, since: Timestamp, cutoff: Timestamp) -> Cursor {
        let index = self.history.of(channel);
        let mut cursor = Cursor::seek(&index, since.max(cutoff));
        if since != OLDEST && cursor.previous() > since {
            let asked = Cursor::seek(&index, since);
            let missed = if asked.previous() <= since {
                Some(cursor.sequence() - asked.sequence())
            } else {
                (since <= channel.born).then_some(cursor.sequence())
            };
            cursor.add_gap(Gap { timestamp: cursor.previous(), missed });
        }
        cursor
    }

    /// Reads up to `limit` messages on from `position`. It stops short of a gap that follows some.
    pub(crate) fn read(&self, channel: &Channel, mut position: Cursor, limit: usize) -> Polled {
        let index = self.history.of(channel);
        let (mut gap, mut runs, mut count) = (None::<Gap>, Vec::new(), 0);
        let mut last = position.previous();
        loop {
            match position.peek(&index) {
                Next::Gap if count == 0 => gap = position.take_gap().map(|later| later.joined_to(gap)),
                Next::Message(_) if count < limit => {
                    let run = position.take(limit - count, NOW);
                    count += run.len();
                    runs.push(run);
                }
                _ => break,
            }
            last = position.previous();
        }
        if count == 0 {
            position.release_all();
        }
        Polled { cursor: last.max(channel.origin()), gap, position, runs }
    }

    pub(crate) fn poll(&self, name: Name<'_>, since: Timestamp, limit: usize) -> Polled {
        let polled = loop {
            // Before the look-up: if the channel is not there, its pushers start after this.
            let settled = self.timeline.settled();
            let Some(channel) = self.directory.get(name) else { break self.poll_absent(name, since, settled) };
            let position = self.start(&channel, since);
            let mut polled = self.read(&channel, position, limit);
            if !polled.is_empty() {
                break polled;
            }
            let time = if polled.gap.is_some() || since == NOW { settled } else { settled.max(since) };
            let Some(end) = channel.log.fence(time) else { break self.poll_absent(name, since, settled) };
            if since == NOW || end.sequence == polled.position.sequence() {
                polled.cursor = time.max(end.last).max(polled.cursor);
                polled.gap = polled.gap.filter(|_| since != NOW);
                break polled;
            }
            if limit == 0 {
                break polled;
            }
        };
        self.count_gap(polled.gap.is_some());
        polled
    }

    fn poll_absent(&self, name: Name<'_>, since: Timestamp, settled: Timestamp) -> Polled {
        let forgotten = self.directory.forgotten(name);
        if since == NOW || since == OLDEST {
            Polled::nothing(settled, None)
        } else if since < forgotten || self.timeline.has_lost_since(since) || since > self.timeline.latest() {
            Polled::nothing(settled, Some(Gap { timestamp: settled, missed: None }))
        } else {
            Polled::nothing(settled.max(since), None)
        }
    }

    pub(crate) fn count_gap(&self, reported: bool) {
        if reported {
            self.counters.gaps.fetch_add(1, Relaxed);
        }
    }
}
