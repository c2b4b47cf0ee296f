//! Serves a subscriber from history, a page at a time, until it reaches the live feed.

use super::cache::Stretch;
use super::feed::Feed;
use super::outbox::Piece;
use super::page::{Frame, Page, Span};
use super::position::Position;
use super::run::{Events, for_each_run};
use super::subscriber::{Replay, Source};
use super::{Delivery, Loss};
use crate::{Reader, Result, Timestamp, Token};
use std::rc::Rc;

/// A subscriber gets about this much for one write.
const REPLAY_BYTES: usize = 128 << 10;
/// The first batch of a page is short, in case its messages are large.
const FIRST_BATCH: usize = 16;

/// Why a page ends.
#[derive(PartialEq, Eq)]
enum End {
    Full,
    Goal,
    Gap,
    /// At a gap that the encoding cannot say.
    Loss,
}

impl Delivery {
    /// A reader of a subscriber's topics, each from where `start` says, whatever the age of their messages.
    pub(super) fn reader_from(&self, key: usize, start: impl Fn(Token) -> Position) -> Result<Reader> {
        let (own, view) = (&self.topics.reader, &self.views[self.subscribers[key].view]);
        let mut reader = own.engine().reader();
        for token in view.tokens() {
            reader.go_on_like(own, token, start(token).cursor_for(own.rank(token)))?;
        }
        Ok(reader)
    }

    /// A reader that goes on after what a subscriber has been sent.
    pub(super) fn reader_for(&self, key: usize) -> Result<Reader> {
        self.reader_from(key, |token| self.subscribers[key].progress.of(token))
    }

    /// Drops a subscriber's unsent frames, and has it go on with `reader`, from `reader_for`.
    pub(super) fn replay_with(&mut self, key: usize, reader: Reader) {
        let subscriber = &mut self.subscribers[key];
        let passed = self.views[subscriber.view].feed.bytes().wrapping_sub(subscriber.lag(&self.views) as u64);
        let (is_paused, resumed_at) = subscriber.replay().map_or((false, 0), |it| (it.is_paused, it.resumed_at));
        let (feed, end) = (Feed::default(), subscriber.progress.position());
        let replay = Replay {
            reader,
            is_stale: false,
            may_have_gap: true,
            has_read: false,
            is_paused,
            feed,
            place: None,
            end,
            resumed_at,
            passed,
        };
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
        match self.reader_for(key) {
            Ok(reader) => self.replay_with(key, reader),
            Err(_) => self.cut_off(key, Loss::Evicted),
        }
    }

    /// Holds a replay back, or lets it go on.
    pub(crate) fn pause_replay(&mut self, key: usize, is_paused: bool) {
        if let Some(replay) = self.subscribers[key].replay() {
            replay.is_paused = is_paused;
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
        while bytes < REPLAY_BYTES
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
            let Ok(page) = self.read_page(key, position == start, &mut position, goal, &mut end) else {
                return self.cut_off(key, Loss::Evicted);
            };
            spans.push(Span::whole(page));
        }
        let Some(replay) = self.subscribers[key].replay() else { return };
        (replay.is_stale, replay.end, replay.has_read) = (bytes >= REPLAY_BYTES / 2, position, end != End::Gap);
        replay.may_have_gap |= end == End::Gap;
        for span in spans.into_iter().filter(|span| !span.bytes.is_empty()) {
            let is_old = |frame: &Frame| frame.position().timestamp <= replay.resumed_at;
            self.tally.deliveries += span.page.frames()[span.frames.start as usize..].partition_point(is_old);
            let place = replay.feed.push(span, usize::from(replay.place.is_none()));
            replay.place.get_or_insert(place);
        }
        if replay.place.is_none() {
            self.subscribers[key].progress.advance(position);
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
        let replay = self.subscribers[key].replay()?;
        replay.may_have_gap = replay.may_have_gap && replay.reader.resume_cursor().is_none();
        (!replay.may_have_gap).then(|| stretch.clone())
    }

    /// Encodes a page from `position` on, with nothing after `goal`, and moves `position` past it.
    /// `is_next` says that the subscriber has been sent all before `position`.
    fn read_page(
        &mut self,
        key: usize,
        is_next: bool,
        position: &mut Position,
        goal: Timestamp,
        end: &mut End,
    ) -> Result<Rc<Page>> {
        let (from, progress) = (*position, &self.subscribers[key].progress);
        let is_stale = matches!(&self.subscribers[key].source, Source::History(replay) if replay.is_stale || !is_next);
        let fresh = is_stale.then(|| self.reader_from(key, |token| progress.of(token).max(from))).transpose()?;
        let (page, encoding) = (Page::new(Vec::new()), self.views[self.subscribers[key].view].encoding);
        let Some(Replay { reader, .. }) = self.subscribers[key].replay() else { return Ok(page) };
        fresh.into_iter().for_each(|fresh| *reader = fresh);
        while *end == End::Full && page.len() < REPLAY_BYTES {
            let frames = page.frames().len();
            let limit = if frames == 0 { FIRST_BATCH } else { 1 + frames * (REPLAY_BYTES - page.len()) / page.len() };
            let Some(batch) = reader.recv_until(goal, limit) else {
                (*position, *end) = (Position::after(goal).max(*position), End::Goal);
                break;
            };
            for_each_run(&batch, position, |_, _, run| {
                if matches!(run.events, Events::Gap(..)) {
                    *end = if encoding.0.can_say_gap() { End::Gap } else { End::Loss };
                }
                if *end != End::Loss {
                    Rc::clone(&page).encode(encoding, run);
                }
            });
        }
        reader.release();
        let is_whole = matches!(end, End::Full | End::Goal) && page.len() > 0;
        if let Some(version) = self.shared_version(key).filter(|_| is_whole) {
            self.cache.insert(version, Stretch { page: Rc::clone(&page), from, to: *position });
        }
        Ok(page)
    }

    /// Lets a subscriber that has been sent all that the feeds have had go on with them.
    pub(super) fn try_to_go_live(&mut self, key: usize) {
        let subscriber = &self.subscribers[key];
        let has_arrived = subscriber.progress.position() == self.position && subscriber.progress.is_even();
        let Source::History(replay) = &subscriber.source else { return };
        if has_arrived && replay.place.is_none() && replay.has_read && !replay.is_paused {
            self.rejoin(key);
        }
    }

    /// Makes the end of a frame that was dropped again. The subscriber is cut off if the message has left the history.
    pub(super) fn restore_frame(&mut self, key: usize) {
        let outbox = &mut self.subscribers[key].outbox;
        let Some(Piece::Dropped(dropped)) = outbox.first_mut() else { return };
        let page = Page::new(Vec::new());
        if let Some(batch) = dropped.reader.recv_until(dropped.position.timestamp, 1) {
            for_each_run(&batch, &mut Position::default(), |_, _, run| {
                _ = Rc::clone(&page).encode(dropped.encoding, run)
            });
        }
        let is_there = page.frames().first().is_some_and(|frame| frame.position() == dropped.position);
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
