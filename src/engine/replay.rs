//! Turns a caller's cursor into a position in a channel, and decides whether it has missed anything.
//! Polls and every kind of subscription start here.
//!
//! A position is a count of messages, so it stays right when the channel changes its form.

use super::channel::{Channel, Head};
use super::heavy::Heavy;
use super::log::{Next, Position};
use super::polled::Piece;
use super::shared::Shared;
use super::sync::{Relaxed, SeqCst};
use super::{Gap, NOW, Name, OLDEST, Polled, Timestamp};
use crossbeam_epoch::Guard;
use std::sync::Arc;

/// How far back a subscription may start.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    MaxAge,
    /// To all that is in memory. It is for a subscriber that goes on where it was, as age limits replay only.
    #[cfg(feature = "server")]
    Memory,
}

impl Reach {
    /// Messages up to this time are out of reach.
    pub(crate) fn cutoff(self, shared: &Shared) -> Timestamp {
        match self {
            Self::MaxAge => shared.replay_cutoff(),
            #[cfg(feature = "server")]
            Self::Memory => 0,
        }
    }
}

/// The position after both `since` and `cutoff`, with a gap for what the channel had after `since` and
/// before that position. All of its messages are later than `born`.
pub(crate) fn resume(
    seek: impl Fn(Timestamp) -> Position,
    born: Timestamp,
    since: Timestamp,
    cutoff: Timestamp,
) -> Position {
    let mut cursor = seek(since.max(cutoff));
    if cursor.previous() > since {
        let asked = seek(since);
        let missed = if asked.previous() <= since {
            Some(cursor.sequence() - asked.sequence())
        } else {
            (since <= born).then_some(cursor.sequence())
        };
        cursor.add_gap(Gap { timestamp: cursor.previous(), missed });
    }
    cursor
}

impl Shared {
    /// The position of the first message that is later than `time` and still kept.
    fn seek(&self, channel: &Channel, time: Timestamp, guard: &Guard) -> Position {
        'again: loop {
            let gone = match channel.head(guard) {
                Head::Heavy(heavy) => match Position::seek(&self.history.of(&heavy), time) {
                    cursor if cursor.is_at_close() => {
                        self.demote(channel, &heavy, guard);
                        continue;
                    }
                    cursor => return cursor.in_log(heavy.id),
                },
                Head::Closed => channel.gone(),
                Head::Light(chain) => {
                    for (later, leased) in self.light.newest_first(&chain).enumerate() {
                        let Some(timestamp) = leased.map(|leased| leased.get().message.timestamp) else {
                            continue 'again;
                        };
                        if timestamp <= time {
                            return Position::at(chain.end() - later as u64, timestamp);
                        }
                    }
                    chain.gone
                }
            };
            return Position::at(gone.sequence, gone.previous());
        }
    }

    /// How many messages a channel that the caller holds has had.
    #[inline]
    pub(crate) fn end(&self, channel: &Channel) -> u64 {
        self.fence(channel, 0, &crossbeam_epoch::pin()).expect("a held channel does not close")
    }

    /// The position after `since` in `channel`, with a gap if the name had later messages that are gone.
    pub(crate) fn start(&self, channel: &Channel, since: Timestamp) -> Position {
        self.start_within(channel, since, Reach::MaxAge)
    }

    pub(crate) fn start_within(&self, channel: &Channel, since: Timestamp, reach: Reach) -> Position {
        let guard = &crossbeam_epoch::pin();
        let seek = |time| self.seek(channel, time, guard);
        if since == NOW {
            return seek(NOW);
        }
        let in_future = since > self.timeline.latest() && since > seek(NOW).previous();
        let mut cursor =
            resume(seek, channel.born.load(SeqCst), if in_future { OLDEST } else { since }, reach.cutoff(self));
        let beginning = channel.beginning();
        let had_earlier_life = since < beginning && self.has_forgotten(channel.name(), since, guard);
        if in_future || had_earlier_life || self.timeline.has_lost_since(since) {
            cursor.add_gap(Gap { timestamp: cursor.previous().max(beginning), missed: None });
        }
        cursor
    }

    /// Whether a life of the name that has ended may have had messages after `since`.
    fn has_forgotten(&self, name: Name<'_>, since: Timestamp, guard: &Guard) -> bool {
        let (tombstones, hash) = (&self.directory.tombstones, self.directory.hash(name));
        // What was folded is later than `OLDEST` for every name, and so says nothing about that cursor.
        tombstones.has_later(hash, since, guard) || (since != OLDEST && tombstones.folded(hash) > since)
    }

    /// Reads up to `limit` messages on from `position`. It stops short of a gap that follows some.
    pub(crate) fn read(&self, channel: &Channel, mut position: Position, limit: usize) -> Polled {
        let (guard, mut polled) = (&crossbeam_epoch::pin(), Polled::nothing(0, None));
        loop {
            let head = channel.head(guard);
            if let Head::Heavy(heavy) = &head {
                position = position.in_log(heavy.id);
                if self.read_log(heavy, &mut position, limit, &mut polled) {
                    break;
                }
                self.demote(channel, heavy, guard);
                continue;
            }
            position.release_all();
            let gone = if let Head::Light(chain) = &head { chain.gone } else { channel.gone() };
            position.pass_lost(gone.sequence, gone.time);
            polled.begin_at(&mut position);
            let Head::Light(chain) = head else { break };
            let unread = if limit == 0 { 0 } else { (chain.end() - position.sequence()) as usize };
            if let Some(newest_first) = self.light.newest_first(&chain).take(unread).collect::<Option<Vec<_>>>() {
                for leased in newest_first.into_iter().rev().take(limit) {
                    polled.cursor = leased.get().message.timestamp;
                    polled.pieces.push(Piece::Light(leased));
                }
                break;
            }
        }
        if polled.is_empty() {
            polled.cursor = polled.cursor.max(channel.beginning());
        }
        polled
    }

    /// Returns false if the log has closed, with nothing left to read.
    fn read_log(&self, heavy: &Arc<Heavy>, position: &mut Position, limit: usize, polled: &mut Polled) -> bool {
        let (index, mut count) = (self.history.of(heavy), 0);
        polled.begin_at(position);
        loop {
            match position.peek(&index) {
                Next::Gap if count == 0 => polled.begin_at(position),
                Next::Message(_) if count < limit => {
                    let run = position.take(limit - count, NOW);
                    count += run.len();
                    polled.pieces.push(Piece::Heavy(Arc::clone(heavy), position.keep(&run)));
                    polled.cursor = position.previous();
                }
                next => return next != Next::Closed || count > 0,
            }
        }
    }

    pub(crate) fn poll(&self, name: Name<'_>, since: Timestamp, limit: usize) -> Polled {
        let guard = &crossbeam_epoch::pin();
        let polled = loop {
            // Before the look-up: if the channel is not there, its pushers start after this.
            let settled = self.timeline.settled();
            let absent = || self.poll_absent(name, since, settled, guard);
            let Some(channel) = self.directory.get(name, guard) else { break absent() };
            if since == NOW {
                self.fence(channel, settled, guard);
                break Polled::nothing(settled.max(self.seek(channel, NOW, guard).previous()), None);
            }
            let mut polled = self.read(channel, self.start(channel, since), limit);
            if !polled.is_empty() {
                break polled;
            }
            let time = if polled.gap.is_some() { settled } else { settled.max(since) };
            let Some(end) = self.fence(channel, time, guard) else { continue };
            if end == polled.start.sequence() {
                polled.cursor = polled.cursor.max(time);
                break polled;
            }
            if limit == 0 {
                break polled;
            }
        };
        self.count_gap(polled.gap.is_some());
        polled
    }

    fn poll_absent(&self, name: Name<'_>, since: Timestamp, settled: Timestamp, guard: &Guard) -> Polled {
        if since == NOW {
            Polled::nothing(settled, None)
        } else if self.has_forgotten(name, since, guard)
            || self.timeline.has_lost_since(since)
            || since > self.timeline.latest()
        {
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

impl Polled {
    /// Has the messages begin at `position`, and takes over its gap.
    fn begin_at(&mut self, position: &mut Position) {
        self.gap = position.take_gap().map(|later| later.joined_to(self.gap)).or(self.gap);
        (self.start, self.cursor) = (Position::at(position.sequence(), position.previous()), position.previous());
    }
}
