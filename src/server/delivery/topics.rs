//! The topics that an event loop follows, with its one reader of the engine.

use super::views::ViewId;
use crate::{Engine, Reader, Result, Token, Topic};
use smallvec::SmallVec;

pub(super) struct Topics {
    pub(super) reader: Reader,
    /// By token.
    pub(super) demand: Vec<Demand>,
    /// The summed `glob_cost` of its patterns.
    pub(super) pattern_cost: usize,
}

/// Who wants one topic.
#[derive(Default)]
pub(super) struct Demand {
    pub(super) views: SmallVec<ViewId, 4>,
    /// Subscribers and long polls.
    holders: u32,
    pub(super) polls: u32,
}

fn cost(topic: Topic<'_>) -> usize {
    if let Topic::Pattern(glob) = topic { crate::glob_cost(glob) } else { 0 }
}

impl Topics {
    pub(super) fn new(engine: &Engine) -> Self {
        Self { reader: engine.reader(), demand: Vec::new(), pattern_cost: 0 }
    }

    /// Follows `topic` until a matching [`release`](Self::release), and says whether it is new. Publishers do not
    /// count the holder until [`announce`](Self::announce), so nobody is counted before they are sure to be reached.
    pub(super) fn hold(&mut self, topic: Topic<'_>) -> Result<(Token, bool)> {
        let token = self.reader.follow(topic)?;
        self.demand.resize_with(self.demand.len().max(token.0 + 1), Demand::default);
        let is_new = self.demand[token.0].holders == 0;
        self.demand[token.0].holders += 1;
        self.pattern_cost += if is_new { cost(topic) } else { 0 };
        Ok((token, is_new))
    }

    /// Has publishers count the topic's holders, but for `leaving` of them.
    pub(super) fn announce(&mut self, token: Token, leaving: usize) {
        self.reader.set_weight(token, self.demand[token.0].holders as usize - leaving);
    }

    pub(super) fn release(&mut self, token: Token) {
        self.demand[token.0].holders -= 1;
        if self.demand[token.0].holders > 0 {
            return self.announce(token, 0);
        }
        self.pattern_cost -= self.reader.topic(token).map_or(0, cost);
        self.demand[token.0] = Demand::default();
        self.reader.unsubscribe(token);
    }

    /// What a token that is held stands for.
    pub(super) fn topic(&self, token: Token) -> Topic<'_> {
        self.reader.topic(token).expect("a held topic is followed")
    }
}
