//! What happens to subscribers that do not keep up. Their frames are dropped, and they fall back on history.
//! One is cut off only at a gap that its encoding cannot say, or past `max_lag`.

use super::history::History;
use super::outbox::{DroppedFrame, Piece};
use super::position::Position;
use super::subscriber::Source;
use super::views::ViewId;
use super::{Delivery, footprint};
use std::cmp::Reverse;

/// A subscriber whose socket is full falls back once it is behind by this many bytes, in this many spans.
/// The second spares those who are only a few large messages behind.
const MAX_LIVE_LAG: usize = 8 << 20;
const MAX_LIVE_SPANS: usize = 32;
/// Lags are looked at whenever this much has been encoded.
const CHECK_EVERY: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Loss {
    Evicted,
    ByTheBackplane,
    TooFarBehind,
}

impl Loss {
    /// In words for the subscriber.
    pub(crate) fn cause(self) -> &'static str {
        match self {
            Self::Evicted => "they left history before this subscriber read them",
            Self::ByTheBackplane => "the backplane may have lost some",
            Self::TooFarBehind => "this subscriber was further behind than --max-lag allows",
        }
    }
}

/// A connection whose subscriptions have been ended, and which must be closed.
pub(crate) struct CutOff {
    pub(crate) key: usize,
    pub(crate) loss: Loss,
    /// The names and globs that it had subscribed to. There are none if it cannot be told anything more.
    pub(crate) names: Vec<Box<[u8]>>,
}

impl Delivery {
    /// A connection that has been cut off. Its next reply is sent, and must be its last.
    pub(crate) fn next_cut_off(&mut self) -> Option<CutOff> {
        self.cut_off.pop().inspect(|cut_off| self.subscribers[cut_off.key].is_cut_off = cut_off.names.is_empty())
    }

    pub(super) fn cause_of_gap(&self, position: Position) -> Loss {
        if self.topics.reader.engine().lost_before() > position.timestamp {
            Loss::ByTheBackplane
        } else {
            Loss::Evicted
        }
    }

    pub(super) fn cut_off(&mut self, key: usize, loss: Loss) {
        let names = self.topics(key).map(|topic| topic.bytes().into()).collect();
        self.cut_off.push(CutOff { key, loss, names });
        self.leave_all(key);
        self.subscribers[key].is_cut_off = true;
    }

    /// Cuts off the live members of views that met a gap after `position`. Those who read from history will meet it there.
    #[cold]
    pub(super) fn cut_off_views(&mut self, views: &[ViewId], position: Position) {
        let has_lost = |&key: &usize| {
            let subscriber = &self.subscribers[key];
            matches!(subscriber.source, Source::CaughtUp(_) | Source::Live(_)) && self.views[subscriber.view].has_lost
        };
        let keys = Vec::from_iter((0..self.subscribers.len()).filter(has_lost));
        views.iter().for_each(|&view| self.views[view].has_lost = false);
        for key in keys {
            self.commit_frames(key);
            self.cut_off(key, self.cause_of_gap(position));
        }
    }

    #[inline]
    pub(super) fn check_lags(&mut self) {
        let max_lag = self.limits.max_lag.unwrap_or(usize::MAX);
        if self.encoded - self.lags_checked < CHECK_EVERY.min(max_lag / 16) {
            return;
        }
        self.lags_checked = self.encoded;
        for key in Vec::from_iter(self.watched.iter().copied()) {
            let subscriber = &self.subscribers[key];
            let is_far = |(feed, place): (&super::feed::Feed, _)| {
                feed.lag(place) > MAX_LIVE_LAG && feed.spans_left(place) > MAX_LIVE_SPANS
            };
            if subscriber.is_subscribed() && self.lag(key) > max_lag {
                self.cut_off(key, Loss::TooFarBehind);
            } else if subscriber.frames(&self.views).is_some_and(is_far) {
                self.drop_frames_that_history_has(key);
            } else if self.limits.max_lag.is_none() && self.is_behind(key) {
                self.watched.remove(&key);
            }
        }
    }

    fn drop_frames_that_history_has(&mut self, key: usize) {
        if self.subscribers[key].frames(&self.views).is_some() && !self.subscribers[key].needs_frames {
            match self.history_for(key, Position::default()).map(|mut history| (history.may_have_gap(), history)) {
                Ok((false, history)) => self.replay_with(key, history),
                _ => self.subscribers[key].needs_frames = true,
            }
        }
    }

    /// Leaves the end of a frame, in which a write has stopped, to be made again from history. Returns false if that
    /// cannot be. It is the last resort before closing: if history then loses the message, the subscriber cannot be
    /// told in the middle of its frame.
    pub(crate) fn drop_rest_of_frame(&mut self, key: usize) -> bool {
        let subscriber = &mut self.subscribers[key];
        let (Some(position), Some(Piece::Shared(_, rest))) = (subscriber.mid_frame, subscriber.outbox.first()) else {
            return false;
        };
        let (view, len) = (&self.views[subscriber.view], rest.len());
        let history = History::new(&self.topics, view.tokens().map(|token| (token, position.previous())));
        let Some(history) = history.ok().take_if(|history| history.is_before(position.timestamp)) else { return false };
        subscriber.outbox.replace_first(Piece::Dropped(Box::new(DroppedFrame {
            history,
            encoding: view.encoding,
            position,
            len,
        })));
        true
    }

    /// Brings the footprint down to `goal`, as far as history has what is dropped. Stalled subscribers go first.
    pub(crate) fn release_memory(&mut self, goal: usize) {
        self.cache.clear();
        let holds_some = |&key: &usize| self.frame_memory(key) > 0 || self.outbox_bytes(key) > 0;
        let mut keys = Vec::from_iter((0..self.subscribers.len()).filter(holds_some));
        keys.sort_by_cached_key(|&key| Reverse((self.subscribers[key].is_blocked, self.frame_memory(key))));
        for key in keys.into_iter().take_while(|_| footprint() > goal) {
            self.drop_frames_that_history_has(key);
            self.subscribers[key].outbox.compact();
        }
    }

    /// Drops a connection's frames although history may lack them. It then meets a gap when it reads on.
    pub(crate) fn drop_frames(&mut self, key: usize) {
        self.fall_back(key);
        self.subscribers[key].outbox.compact();
    }

    /// Bytes of a connection's frames that are not committed.
    pub(crate) fn frame_memory(&self, key: usize) -> usize {
        self.subscribers[key].frame_bytes(&self.views)
    }
}
