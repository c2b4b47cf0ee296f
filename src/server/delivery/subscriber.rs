//! One connection's subscriptions, and what it has yet to be sent.

use super::feed::{Bookmark, Feed};
use super::history::History;
use super::outbox::Outbox;
use super::position::{Position, Progress};
use super::views::{ViewId, Views};
use crate::Timestamp;

#[derive(Default)]
pub(super) struct Subscriber {
    /// It comes before the frames of `source`.
    pub(super) outbox: Outbox,
    /// Its topics and its encoding. It has none while `source` is `Source::None`.
    pub(super) view: ViewId,
    pub(super) source: Source,
    /// Past the frames that are sent or in the outbox. It is not kept up while the subscriber has caught up.
    pub(super) progress: Progress,
    /// Its socket is full.
    pub(super) is_blocked: bool,
    /// It gets nothing more, not even a reply: that would hide what it has missed.
    pub(super) is_cut_off: bool,
    /// Set while the outbox begins with the end of this frame, and the view can make the frame again.
    pub(super) mid_frame: Option<Position>,
    /// More subscriptions are coming, and a replay must wait for them.
    pub(super) expects_more: bool,
    /// History lacks some of its unsent frames, so it cannot give them up without a gap.
    pub(super) needs_frames: bool,
}

/// Where a subscriber's next frames come from.
#[derive(Default)]
pub(super) enum Source {
    #[default]
    None,
    /// From its view's feed, when that gets more. This is its index in the view's `caught_up`.
    CaughtUp(u32),
    Live(Bookmark),
    History(Box<Replay>),
}

pub(super) struct Replay {
    pub(super) history: History,
    /// `history` is not at `end`, because pages came from the cache.
    pub(super) is_stale: bool,
    /// It has looked for frames since it last subscribed, and found no gap.
    pub(super) has_read: bool,
    /// The frames for its next write, and the position after them.
    pub(super) feed: Feed,
    pub(super) place: Option<Bookmark>,
    pub(super) end: Position,
    /// When it last subscribed from a cursor. Later messages count as deliveries when they reach the view's feed.
    pub(super) resumed_at: Timestamp,
    /// How much of what the view's feed has ever had counts as sent.
    pub(super) passed: u64,
}

impl Subscriber {
    pub(super) fn is_subscribed(&self) -> bool {
        !matches!(self.source, Source::None)
    }

    /// Has it wait at the end of its view's feed. It must have no place in the view.
    #[inline]
    pub(super) fn catch_up(&mut self, key: usize, views: &mut Views) {
        let caught_up = &mut views[self.view].caught_up;
        (self.source, self.needs_frames) = (Source::CaughtUp(caught_up.len() as u32), false);
        self.progress = Progress::default();
        caught_up.push(key as u32);
    }

    pub(super) fn replay(&mut self) -> Option<&mut Replay> {
        if let Source::History(replay) = &mut self.source { Some(replay) } else { None }
    }

    /// The encoded frames that follow its outbox, if there are any.
    #[inline]
    pub(super) fn frames<'a>(&'a self, views: &'a Views) -> Option<(&'a Feed, &'a Bookmark)> {
        match &self.source {
            Source::Live(place) => Some((&views[self.view].feed, place)),
            Source::History(replay) => Some((&replay.feed, replay.place.as_ref()?)),
            Source::None | Source::CaughtUp(_) => None,
        }
    }

    pub(super) fn frame_bytes(&self, views: &Views) -> usize {
        self.frames(views).map_or(0, |(feed, place)| feed.lag(place))
    }

    /// Bytes of frames that it has yet to be sent. What was in history before it subscribed does not count.
    pub(super) fn lag(&self, views: &Views) -> usize {
        match &self.source {
            Source::History(replay) => views[self.view].feed.bytes().wrapping_sub(replay.passed) as usize,
            _ => self.frame_bytes(views),
        }
    }
}
