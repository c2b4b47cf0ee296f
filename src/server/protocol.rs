//! What a protocol is given to work with. Protocols turn bytes into calls and back, and do no I/O.

use super::fanout::Fanout;
use super::redis;
use super::shared::Shared;
use crate::{Engine, Message, Name, Origin, Receipt, Result, Topic};

/// How a subscriber wants its messages. Those with the same topic and encoding share the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Redis,
}

impl Encoding {
    #[inline]
    pub(super) fn encode(self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        match self {
            Self::Redis => redis::encode_message(origin, message, to),
        }
    }
}

/// What a message costs the loops beyond its name and payload, in bytes of back-pressure.
const MESSAGE_COST: usize = 64;

/// One connection, while its protocol handles its input.
pub(super) struct Client<'a> {
    pub(super) key: usize,
    pub(super) server: &'a Shared,
    pub(super) fanout: &'a mut Fanout,
    /// Replies that are not in the outbox yet.
    pub(super) out: &'a mut Vec<u8>,
    /// Bytes published in this turn.
    pub(super) published: usize,
    /// Set to close the connection once its output is sent.
    pub(super) closing: bool,
}

impl<'a> Client<'a> {
    pub(super) fn engine(&self) -> &'a Engine {
        &self.server.engine
    }

    /// Fixes the place of the replies so far: before any message that is not yet encoded.
    pub(super) fn commit_replies(&mut self) {
        self.fanout.reply(self.key, self.out);
        self.out.clear();
    }

    /// Puts every message that has been published before whatever is replied next.
    pub(super) fn catch_up(&mut self) {
        self.commit_replies();
        self.fanout.catch_up();
    }

    pub(super) fn publish(&mut self, channel: Name<'_>, payloads: &[&[u8]]) -> Result<Receipt> {
        self.published +=
            payloads.iter().map(|payload| payload.len() + channel.bytes.len() + MESSAGE_COST).sum::<usize>();
        self.engine().push_batch(channel, payloads)
    }

    pub(super) fn subscribe(&mut self, topic: Topic<'_>, encoding: Encoding) -> Result<bool> {
        self.commit_replies();
        self.fanout.subscribe(self.key, topic, encoding)
    }

    pub(super) fn unsubscribe(&mut self, topic: Topic<'_>) -> bool {
        self.commit_replies();
        self.fanout.unsubscribe(self.key, topic)
    }

    /// The names or globs of this connection's topics for which `keep` holds.
    pub(super) fn topics(&self, keep: impl Fn(Topic<'_>) -> bool) -> Vec<Vec<u8>> {
        let topics = self.fanout.tokens(self.key).into_iter().filter_map(|token| self.fanout.reader.topic(token));
        topics.filter(|&topic| keep(topic)).map(|topic| topic.bytes().into()).collect()
    }
}
