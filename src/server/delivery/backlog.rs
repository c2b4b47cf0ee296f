//! Lets a live subscriber of very many topics add one from a cursor, and stay live.
//!
//! A replay needs a reader of all the subscriber's topics. A gateway that resumes its channels one at a time would
//! build one for each. So a short backlog is read at once, with a reader of the new topics alone, into the view's feed.

use super::history::{End, History};
use super::page::{Page, Span};
use super::position::{Position, Progress};
use super::subscriber::Source;
use super::views::MAX_SHARED_TOPICS;
use super::{Delivery, Encoding};
use crate::{NOW, Timestamp, Token};

const MAX_BYTES: usize = 1 << 20;

pub(super) struct Backlog {
    span: Span,
    /// The cursor that each topic starts from.
    pub(super) starts: Vec<Timestamp>,
}

impl Delivery {
    /// Reads `topics` from their cursors up to `now`, where the feeds are, if that is the better way.
    pub(super) fn read_backlog(
        &mut self,
        key: usize,
        topics: &[(Token, Timestamp)],
        now: Timestamp,
        encoding: Encoding,
    ) -> Option<Backlog> {
        // Only a reader that is kept would find the gap of a cursor in the future.
        let is_plain = |&(token, since): &(Token, Timestamp)| (since <= now || since == NOW) && !self.has(key, token);
        let is_wanted = topics.iter().any(|topic| topic.1 != NOW) && topics.iter().all(is_plain);
        if !is_wanted || self.counts(key).total() <= MAX_SHARED_TOPICS || self.subscribers[key].expects_more {
            return None;
        }
        self.settle(key);
        let Source::CaughtUp(_) = self.subscribers[key].source else { return None };
        let mut history = History::new(&self.topics, std::iter::empty()).ok()?;
        let starts = topics.iter().map(|&(token, since)| history.add(&self.topics, token, since, now).ok());
        let (starts, page, mut position) = (starts.collect::<Option<_>>()?, Page::new(Vec::new()), Position::default());
        loop {
            match history.read((&page, encoding), MAX_BYTES, &mut position, now) {
                End::Goal => return Some(Backlog { span: Span::whole(page), starts }),
                End::Gap => {}
                End::Full | End::Loss => return None,
            }
        }
    }

    /// Gives a subscriber, which has now got the topics and is still caught up, their backlog.
    pub(super) fn add_backlog(&mut self, key: usize, topics: &[(Token, Timestamp)], Backlog { span, starts }: Backlog) {
        if span.bytes.is_empty() {
            return;
        }
        self.tally.deliveries += span.frames.len();
        let place = self.views[self.subscribers[key].view].feed.push(span, 1);
        self.set_source(key, Source::Live(place));
        let mut progress = Progress::at(self.position);
        topics.iter().zip(starts).for_each(|(&(token, _), start)| progress.add(token, Position::after(start)));
        self.subscribers[key].progress = progress;
    }
}
