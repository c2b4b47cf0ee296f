//! Serves a subscriber from history, a page at a time, until it reaches the live feed.

use super::cache::Stretch;
use super::feed::Feed;
use super::history::{End, History};
use super::outbox::Piece;
use super::page::{Frame, Page, Span};
use super::position::Position;
use super::subscriber::{Replay, Source, Subscriber};
use super::{Delivery, Loss};
use crate::{Result, Timestamp};
use std::rc::Rc;

/// A subscriber gets about this much for one write.
pub(super) const REPLAY_BYTES: usize = 128 << 10;
/// It gets more from the cache, which costs no memory.
const CACHED_BYTES: usize = 512 << 10;

impl Delivery {
    /// A reader of a subscriber's topics, each from where it has been sent, but no earlier than `from`.
    pub(super) fn history_for(&self, key: usize, from: Position) -> Result<History> {
        let subscriber = &self.subscribers[key];
        let tokens = self.views[subscriber.view].tokens();
        History::new(&self.topics, tokens.map(|token| (token, subscriber.progress.of(token).max(from))))
    }

    /// Drops a subscriber's unsent frames, and has it go on with `history`, which is from where it has been sent.
    pub(super) fn replay_with(&mut self, key: usize, mut history: History) {
        let subscriber = &mut self.subscribers[key];
        history.park(&mut self.topics, |token| subscriber.progress.of(token));
        let passed = self.views[subscriber.view].feed.bytes().wrapping_sub(subscriber.lag(&self.views) as u64);
        let resumed_at = subscriber.replay().map_or(0, |replay| replay.resumed_at);
        let (feed, end) = (Feed::default(), subscriber.progress.position());
        let replay = Replay { history, is_stale: false, has_read: false, feed, place: None, end, resumed_at, passed };
        self.set_source(key, Source::History(Box::new(replay)));
        self.reschedule(key);
    }

    /// Drops a subscriber's unsent frames, even if history lacks them. Then it has a reader that is up to date,
    /// unless there is no memory for one and it is cut off.
    pub(super) fn fall_back(&mut self, key: usize) {
        let subscriber = &mut self.subscribers[key];
        match &subscriber.source {
            Source::CaughtUp(_) => subscriber.progress.advance(self.position),
            Source::History(replay) if !replay.is_stale && replay.place.is_none() => return,
            Source::None => return,
            _ => {}
        }
        match self.history_for(key, Position::default()) {
            Ok(history) => self.replay_with(key, history),
            Err(_) => self.cut_off(key, Loss::Evicted),
        }
    }

    /// Says whether more subscriptions are coming, which must be replayed together. A replay waits for them.
    pub(crate) fn expect_more(&mut self, key: usize, expects_more: bool) {
        if std::mem::replace(&mut self.subscribers[key].expects_more, expects_more) {
            self.reschedule(key);
        }
    }

    /// Gives a subscriber that reads from history, and has been sent all that it had, its next frames.
    pub(super) fn continue_replay(&mut self, key: usize) {
        self.catch_up();
        if !self.is_behind(key) {
            return;
        }
        self.regroup(key);
        let start = self.subscribers[key].progress.position();
        let (mut position, mut spans, mut bytes) = (start, Vec::new(), 0);
        while bytes < CACHED_BYTES
            && let Some(stretch) = self.cached(key, position).filter(|stretch| stretch.from <= position)
        {
            let span = Span::after(&stretch.page, position);
            (position, bytes) = (stretch.to, bytes + span.bytes.len());
            spans.push(span);
        }
        let mut end = End::Full;
        if bytes < REPLAY_BYTES / 2 {
            let goal = self.cached(key, position).map_or(self.position, |next| next.from.min(self.position));
            // A stretch may begin inside a timestamp, and then this one must get past that.
            let goal = goal.timestamp.min(self.position.cursor());
            let Ok((page, why)) = self.read_page(key, &mut position, goal) else {
                return self.cut_off(key, Loss::Evicted);
            };
            spans.push(Span::whole(page));
            end = why;
        }
        let Subscriber { source: Source::History(replay), progress, .. } = &mut self.subscribers[key] else { return };
        (replay.is_stale, replay.end, replay.has_read) = (bytes >= REPLAY_BYTES / 2, position, end != End::Gap);
        for span in spans.into_iter().filter(|span| !span.bytes.is_empty()) {
            let is_old = |frame: &Frame| frame.position().timestamp <= replay.resumed_at;
            self.tally.deliveries += span.page.frames()[span.frames.start as usize..].partition_point(is_old);
            let place = replay.feed.push(span, usize::from(replay.place.is_none()));
            replay.place.get_or_insert(place);
        }
        if replay.place.is_none() {
            progress.advance(position);
        }
        if end != End::Goal {
            replay.history.park(&mut self.topics, |token| progress.of(token));
        }
        if matches!(end, End::Gap | End::Loss) {
            // Another reader might not find the same gap.
            self.commit_frames(key);
        }
        if end == End::Loss {
            self.cut_off(key, self.cause_of_gap(start));
        }
    }

    /// The version under which a subscriber shares pages, if it does.
    fn shared_version(&self, key: usize) -> Option<u64> {
        let (subscriber, views) = (&self.subscribers[key], &self.views);
        let view = &views[subscriber.view];
        view.version().filter(|_| view.members > 1 && subscriber.progress.is_even())
    }

    fn cached(&mut self, key: usize, position: Position) -> Option<Stretch> {
        let stretch = self.cache.next(self.shared_version(key)?, position)?;
        (!self.subscribers[key].replay()?.history.may_have_gap()).then(|| stretch.clone())
    }

    /// Encodes a page from `position` on, with nothing after `goal`, and moves `position` past it.
    fn read_page(&mut self, key: usize, position: &mut Position, goal: Timestamp) -> Result<(Rc<Page>, End)> {
        let (from, page, subscriber) = (*position, Page::new(Vec::new()), &mut self.subscribers[key]);
        let (encoding, has_skipped) = (self.views[subscriber.view].encoding, from != subscriber.progress.position());
        let is_stale = has_skipped || subscriber.replay().is_some_and(|replay| replay.is_stale);
        let fresh = is_stale.then(|| self.history_for(key, from)).transpose()?;
        let version = self.shared_version(key);
        let Subscriber { source: Source::History(replay), progress, .. } = &mut self.subscribers[key] else {
            return Ok((page, End::Full));
        };
        let history = &mut replay.history;
        fresh.into_iter().for_each(|fresh| *history = fresh);
        history.unpark(&self.topics, |token| progress.of(token))?;
        let end = history.read((&page, encoding), REPLAY_BYTES, position, goal);
        if let Some(version) = version.filter(|_| end != End::Loss && history.is_complete_from(from) && page.len() > 0)
        {
            self.cache.insert(version, Stretch { page: Rc::clone(&page), from, to: *position });
        }
        Ok((page, end))
    }

    /// Lets a subscriber that has been sent all that the feeds have had go on with them.
    pub(super) fn try_to_go_live(&mut self, key: usize) {
        let subscriber = &self.subscribers[key];
        let has_arrived = subscriber.progress.position() == self.position && subscriber.progress.is_even();
        let Source::History(replay) = &subscriber.source else { return };
        if has_arrived && replay.place.is_none() && replay.has_read && !subscriber.expects_more {
            self.rejoin(key);
        }
    }

    /// Makes the end of a frame that was dropped again. The subscriber is cut off if the message has left the history.
    pub(super) fn restore_frame(&mut self, key: usize) {
        let outbox = &mut self.subscribers[key].outbox;
        let Some(Piece::Dropped(dropped)) = outbox.first_mut() else { return };
        let page = Page::new(Vec::new());
        dropped.history.read((&page, dropped.encoding), 1, &mut Position::default(), dropped.position.timestamp);
        let is_there = page.frames().first().is_some_and(|frame| frame.position() == dropped.position && !frame.is_gap);
        if is_there {
            let rest = page.len() - dropped.len..page.len();
            outbox.replace_first(Piece::Shared(page, rest));
        } else {
            // Nothing can follow half a frame.
            self.cut_off(key, Loss::Evicted);
            self.abandon(key);
        }
    }
}
