//! Subscribing, and the order of replies among a subscriber's messages.

use super::{Answer, Peer, Request, Session, Wait};
use crate::server::delivery::{Counts, Encoding};
use crate::server::failure::{Outcome, Status};
use crate::server::sequencer::{Batch, time_for};
use crate::{NOW, Timestamp, Topic};

impl Session<'_> {
    /// Subscribes to all of `topics` or to none, each from the cursor beside it. That is replaced by the cursor to
    /// come back with. The next reply comes before any of their messages.
    pub(crate) fn subscribe(&mut self, topics: &mut [(Topic<'_>, Timestamp)], encoding: Encoding) -> Outcome {
        self.admit(topics.iter().map(|topic| topic.0))?;
        for &(topic, since) in topics.iter().filter(|topic| topic.1 != NOW) {
            self.check_cursor(since)?;
            if self.is_subscribed_to(topic) {
                return Err(Status::Invalid.because("it is subscribed already; unsubscribe to start from a cursor"));
            }
        }
        self.flush();
        Ok(self.delivery.subscribe(self.key, topics, encoding)?)
    }

    /// The next reply comes after the topic's last message.
    pub(crate) fn unsubscribe(&mut self, topic: Topic<'_>) {
        self.flush();
        self.delivery.unsubscribe(self.key, topic);
    }

    pub(crate) fn unsubscribe_from_all(&mut self) {
        self.flush();
        self.delivery.settle(self.key);
        self.delivery.leave_all(self.key);
    }

    /// For the messages after the next reply.
    pub(crate) fn change_encoding(&mut self, encoding: Encoding) {
        self.flush();
        self.delivery.change_encoding(self.key, encoding);
    }

    /// Holds a replay back while more subscriptions are coming, so that all are replayed in one order.
    pub(crate) fn expect_more_subscriptions(&mut self, expects_more: bool) {
        self.delivery.expect_more(self.key, expects_more);
    }

    #[inline]
    pub(crate) fn subscriptions(&self) -> Counts {
        self.delivery.counts(self.key)
    }

    pub(crate) fn is_subscribed_to(&self, topic: Topic<'_>) -> bool {
        self.delivery.is_subscribed_to(self.key, topic)
    }

    pub(crate) fn topics(&self) -> impl Iterator<Item = Topic<'_>> {
        self.delivery.topics(self.key)
    }

    /// Puts the messages that have been published before the next reply, unless the subscriber is far behind.
    pub(crate) fn put_messages_first(&mut self) {
        self.delivery.encode(usize::MAX);
        self.commit();
    }

    /// The same, and returns a fresh cursor for all of its topics, after those messages and before all others.
    pub(crate) fn catch_up(&mut self) -> Option<Timestamp> {
        self.delivery.catch_up();
        self.commit()
    }

    fn commit(&mut self) -> Option<Timestamp> {
        if self.delivery.has_live_frames(self.key) {
            self.flush();
        }
        self.delivery.commit(self.key)
    }

    /// For a request whose reply must follow the messages that were published before the request came.
    /// If true, the protocol leaves the request unused.
    pub(crate) fn must_wait_for_messages(&mut self) -> bool {
        if self.subscriptions().total() == 0 {
            return false;
        }
        let goal = *self.peer.input_time.get_or_insert_with(|| self.delivery.now());
        if !self.delivery.has_encoded(goal) {
            self.delivery.catch_up();
        }
        self.commit();
        let must = !self.delivery.has_sent(self.key, goal);
        if must {
            self.peer.wait = Wait::Messages(goal);
        }
        must
    }

    /// Whether `since` may be from a node that is ahead of this one. If true, the protocol leaves the request
    /// unused, and gets it again when this node has caught up.
    pub(crate) fn must_wait_for_cursor(&mut self, since: Timestamp) -> bool {
        let must = self.services.sequencer.is_ahead(since) && self.peer.has_caught_up.is_none();
        if must {
            self.flush();
            let finish =
                |peer: &mut Peer, answer: Answer, _: &mut _| peer.has_caught_up = Some(answer.receipts().is_ok());
            self.defer(Request::Publish(Batch::default()), time_for(0), 0, Box::new(finish));
            self.peer.wait = Wait::Replies;
        }
        must
    }

    /// Checks that this node can tell what comes after `since`.
    pub(crate) fn check_cursor(&self, since: Timestamp) -> Outcome {
        if self.services.sequencer.is_ahead(since) && self.peer.has_caught_up != Some(true) {
            let cause = "this node has not reached the cursor, and the backplane is unavailable";
            return Err(Status::Unavailable.because(cause));
        }
        self.services.sequencer.check_ready()
    }
}
