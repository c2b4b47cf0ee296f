//! For readers that pass their events on, as the server's do. Such a subscription counts as no subscriber
//! until it is given a weight.

use super::batch::Part;
use super::{Batch, Following, Reader, Terms};
use crate::engine::replay::Reach;
use crate::engine::{NOW, Polled, Result, Timestamp, Token, Topic};

impl Reader {
    /// Follows `topic` from now on, if it does not already.
    pub(crate) fn follow(&mut self, topic: Topic<'_>) -> Result<Token> {
        self.subscribe_on(topic, NOW, Terms { weight: 0, ..Terms::default() })
    }

    /// Follows what `other` has as `token`, with the same rank, from a cursor that a client has given.
    pub(crate) fn replay_like(&mut self, other: &Self, token: Token, since: Timestamp) -> Result<Token> {
        self.follow_like(other, token, since, Reach::MaxAge)
    }

    /// The same for a subscriber that goes on where it was, and so gets its messages whatever their age.
    pub(crate) fn go_on_like(&mut self, other: &Self, token: Token, since: Timestamp) -> Result<Token> {
        self.follow_like(other, token, since, Reach::Memory)
    }

    fn follow_like(&mut self, other: &Self, token: Token, since: Timestamp, reach: Reach) -> Result<Token> {
        let topic = other.topic(token).expect("the other reader has the token");
        self.subscribe_on(topic, since, Terms { weight: 0, reach, rank: Some(other.rank(token)) })
    }

    pub(crate) fn pattern_tokens(&self) -> Vec<Token> {
        self.patterns.values().copied().collect()
    }

    /// Orders the events of one message. It is 0 for a channel, and above that for a pattern.
    #[inline]
    pub(crate) fn rank(&self, token: Token) -> u32 {
        match &self.subscriptions[token.0] {
            Following::Channel(_) => 0,
            Following::Pattern(followed) => followed.pattern.key.rank,
        }
    }
}

impl Batch<'_> {
    #[inline]
    pub(crate) fn rank(&self, token: Token) -> u32 {
        self.reader.rank(token)
    }

    /// The token of each run. It touches no message.
    #[inline]
    pub(crate) fn tokens(&self) -> impl Iterator<Item = Token> {
        self.reader.parts.iter().map(|part| match *part {
            Part::Light { token, .. } | Part::Gap { token, .. } => token,
            Part::Run { source, .. } | Part::LogGap { source, .. } => {
                Token(self.reader.sources.all[source].owner.token as usize)
            }
        })
    }

    /// Adds the run that is at `index` of [`runs`](Self::runs).
    pub(crate) fn add_run_to(&self, index: usize, polled: &mut Polled) {
        self.reader.add_part_to(&self.reader.parts[index], polled);
    }
}
