//! Subscribing and unsubscribing, and the moves between views that follow from them.

use super::position::{Position, Progress};
use super::subscriber::Source;
use super::views::ViewId;
use super::{Counts, Delivery, Encoding};
use crate::{NOW, OLDEST, Result, Timestamp, Token, Topic};
use smallvec::SmallVec;

impl Delivery {
    /// Subscribes to each topic from the cursor beside it, and replaces that by the cursor to come back with.
    /// All that start from `NOW` get the same. A topic that the connection has already stays as it is.
    pub(crate) fn subscribe(
        &mut self,
        key: usize,
        topics: &mut [(Topic<'_>, Timestamp)],
        encoding: Encoding,
    ) -> Result<()> {
        if self.subscribers[key].is_subscribed()
            && self.views[self.subscribers[key].view].encoding.id() != encoding.id()
        {
            self.change_encoding(key, encoding);
        }
        let mut asked = SmallVec::<(Token, Timestamp), 1>::new();
        let acquire =
            |&(topic, since): &(_, _)| self.topics.acquire(topic).map(|(token, _)| asked.push((token, since)));
        let (mut outcome, now) = (topics.iter().try_for_each(acquire), self.now());
        // Otherwise the feeds would get older messages of the new topics.
        let is_current = self.catch_up_to(now);
        let backlog = (is_current && outcome.is_ok()).then(|| self.read_backlog(key, &asked, now, encoding)).flatten();
        for (index, &(token, since)) in asked.iter().enumerate() {
            let is_new = outcome.is_ok() && !self.subscribers[key].is_cut_off && !self.has(key, token);
            let since = if backlog.is_some() { NOW } else { since };
            match is_new.then(|| self.add_topic(key, token, since, (now, is_current), encoding)) {
                Some(Ok(start)) => topics[index].1 = backlog.as_ref().map_or(start, |backlog| backlog.starts[index]),
                Some(Err(error)) => outcome = Err(error),
                None => topics[index].1 = self.position_of(key, token).cursor(),
            }
            if is_new && outcome.is_ok() && self.subscribers[key].is_subscribed() {
                self.topics.announce(token, 0)
            } else {
                self.topics.release(token)
            }
        }
        backlog.into_iter().for_each(|backlog| self.add_backlog(key, &asked, backlog));
        outcome
    }

    fn position_of(&self, key: usize, token: Token) -> Position {
        let subscriber = &self.subscribers[key];
        if matches!(subscriber.source, Source::CaughtUp(_)) { self.position } else { subscriber.progress.of(token) }
    }

    /// `is_current` says that the feeds have all up to `now`. Returns the cursor to come back with.
    fn add_topic(
        &mut self,
        key: usize,
        token: Token,
        since: Timestamp,
        (now, is_current): (Timestamp, bool),
        encoding: Encoding,
    ) -> Result<Timestamp> {
        self.make_view_private(key, encoding);
        if since != NOW || !is_current || self.is_behind(key) {
            self.settle(key);
            self.fall_back(key);
        }
        let mut start = now;
        if let Some(replay) = self.subscribers[key].replay() {
            (replay.has_read, replay.resumed_at) = (false, if since == NOW { replay.resumed_at } else { now });
            start =
                replay.history.add(&self.topics, token, since, now).inspect_err(|_| self.drop_view_if_empty(key))?;
        }
        // A cursor in the future yields a gap, and then all that is kept.
        let (subscriber, position) =
            (&mut self.subscribers[key], Position::after(if start > now { OLDEST } else { start }));
        match subscriber.source {
            Source::None => return Ok(start),
            Source::CaughtUp(_) => {}
            _ if self.views[subscriber.view].counts.total() == 0 => subscriber.progress = Progress::at(position),
            _ => subscriber.progress.add(token, position),
        }
        self.views.add_topic(subscriber.view, token, &mut self.topics);
        Ok(start)
    }

    /// Ends a subscription, if there is one. The messages that a publisher was told it would get are still
    /// sent, unless the subscriber is too far behind for them to be committed.
    pub(crate) fn unsubscribe(&mut self, key: usize, topic: Topic<'_>) {
        let Some(token) = self.topics.reader.find(topic).filter(|&token| self.has(key, token)) else { return };
        self.topics.announce(token, 1);
        self.encode(usize::MAX);
        self.settle(key);
        if !self.subscribers[key].is_subscribed() {
            return;
        }
        self.make_view_private(key, self.views[self.subscribers[key].view].encoding);
        let subscriber = &mut self.subscribers[key];
        if let Some(replay) = subscriber.replay() {
            replay.history.remove(token, topic);
        }
        subscriber.progress.remove(token);
        self.views.remove_topic(subscriber.view, token, &mut self.topics);
        self.topics.release(token);
        self.drop_view_if_empty(key);
    }

    fn drop_view_if_empty(&mut self, key: usize) {
        if self.counts(key).total() == 0 {
            self.leave_all(key);
        }
    }

    /// Ends all of a connection's subscriptions, and drops the frames that are not committed.
    pub(crate) fn leave_all(&mut self, key: usize) {
        if self.subscribers[key].is_subscribed() {
            self.set_source(key, Source::None);
            let subscriber = &mut self.subscribers[key];
            (subscriber.progress, subscriber.mid_frame) = (Progress::default(), None);
            let tokens = SmallVec::<Token, 1>::from_iter(self.views[subscriber.view].tokens());
            self.views.leave(subscriber.view, &mut self.topics);
            tokens.into_iter().for_each(|token| self.topics.release(token));
        }
    }

    /// Frames that are encoded already stay as they are.
    pub(crate) fn change_encoding(&mut self, key: usize, encoding: Encoding) {
        self.settle(key);
        if self.subscribers[key].is_subscribed() {
            self.make_view_private(key, encoding);
        }
    }

    /// Leaves a subscriber with no encoded frame outside its outbox.
    pub(crate) fn settle(&mut self, key: usize) {
        let subscriber = &self.subscribers[key];
        match subscriber.frame_bytes(&self.views) {
            0 => {}
            bytes if subscriber.outbox.bytes() + bytes <= 2 * self.limits.burst => self.commit_frames(key),
            _ => self.fall_back(key),
        }
    }

    /// Gives a subscriber a view that it may change, unless it is cut off meanwhile.
    fn make_view_private(&mut self, key: usize, encoding: Encoding) {
        if !self.subscribers[key].is_subscribed() {
            let view = self.views.create(encoding);
            (self.subscribers[key].view, self.views[view].members) = (view, 1);
            return self.rejoin(key);
        }
        if self.views[self.subscribers[key].view].members > 1 {
            self.settle(key);
            if !self.subscribers[key].is_subscribed() {
                return;
            }
            let copy = self.views.copy(self.subscribers[key].view, &mut self.topics);
            self.move_to(key, copy);
        }
        let subscriber = &mut self.subscribers[key];
        self.views.close(subscriber.view);
        (self.views[subscriber.view].encoding, subscriber.mid_frame) = (encoding, None);
    }

    /// Moves a subscriber whose view has changed in with others who want the same. One that is in the middle of
    /// its feed stays for now.
    pub(super) fn regroup(&mut self, key: usize) {
        let subscriber = &self.subscribers[key];
        if matches!(subscriber.source, Source::CaughtUp(_) | Source::History(_))
            && self.views[subscriber.view].version().is_none()
            && let Some(twin) = self.views.find_twin(subscriber.view)
        {
            self.move_to(key, twin);
        }
    }

    /// For a subscriber that has no place in its view's feed, and a view with the same topics.
    fn move_to(&mut self, key: usize, view: ViewId) {
        let (old, lag) = (self.subscribers[key].view, self.subscribers[key].lag(&self.views));
        self.views[view].members += 1;
        if let Some(replay) = self.subscribers[key].replay() {
            replay.passed = self.views[view].feed.bytes().wrapping_sub(lag as u64);
            self.subscribers[key].view = view;
        } else {
            self.set_source(key, Source::None);
            self.subscribers[key].view = view;
            self.rejoin(key);
        }
        self.views.leave(old, &mut self.topics);
    }

    /// Has a subscriber wait at the end of its view's feed.
    #[inline]
    pub(super) fn rejoin(&mut self, key: usize) {
        self.set_source(key, Source::None);
        self.tally.subscribers += 1;
        self.subscribers[key].catch_up(key, &mut self.views);
    }

    /// Gives up a subscriber's place in its view, and its replay.
    pub(super) fn set_source(&mut self, key: usize, source: Source) {
        let (subscriber, tally) = (&mut self.subscribers[key], &mut self.tally);
        tally.subscribers += usize::from(!matches!(source, Source::None));
        tally.behind += usize::from(matches!(source, Source::History(_)));
        let view = subscriber.view;
        match std::mem::replace(&mut subscriber.source, source) {
            Source::None => return,
            Source::Live(place) => self.views[view].feed.leave(place),
            Source::History(_) => tally.behind -= 1,
            Source::CaughtUp(index) => {
                let caught_up = &mut self.views[view].caught_up;
                caught_up.swap_remove(index as usize);
                if let Some(&moved) = caught_up.get(index as usize) {
                    self.subscribers[moved as usize].source = Source::CaughtUp(index);
                }
            }
        }
        tally.subscribers -= 1;
    }

    pub(super) fn has(&self, key: usize, token: Token) -> bool {
        let subscriber = &self.subscribers[key];
        subscriber.is_subscribed() && self.views[subscriber.view].has(token)
    }

    pub(crate) fn is_subscribed_to(&self, key: usize, topic: Topic<'_>) -> bool {
        self.subscribers[key].is_subscribed()
            && self.topics.reader.find(topic).is_some_and(|token| self.has(key, token))
    }

    #[inline]
    pub(crate) fn counts(&self, key: usize) -> Counts {
        let subscriber = &self.subscribers[key];
        if subscriber.is_subscribed() { self.views[subscriber.view].counts } else { Counts::default() }
    }

    pub(crate) fn topics(&self, key: usize) -> impl Iterator<Item = Topic<'_>> {
        let view = Some(&self.subscribers[key]).filter(|it| it.is_subscribed()).map(|it| &self.views[it.view]);
        view.into_iter().flat_map(|view| view.tokens()).map(|token| self.topics.topic(token))
    }
}
