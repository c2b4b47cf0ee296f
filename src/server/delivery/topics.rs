//! The topics that an event loop follows, with its one reader of the engine.

use super::views::ViewId;
use crate::{Engine, Reader, Result, Timestamp, Token, Topic};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::rc::{Rc, Weak};

/// A topic with more holders than this is crowded.
const FEW: u32 = if cfg!(test) { 2 } else { 16 };

pub(super) struct Topics {
    pub(super) reader: Reader,
    /// By token.
    pub(super) demand: Vec<Demand>,
    /// The summed `glob_cost` of its patterns.
    pub(super) pattern_cost: usize,
    /// For each pattern: the hold that was made last.
    holds: HashMap<Token, Weak<Hold>>,
}

/// Keeps age from taking a pattern's messages after a cursor. Its reader is never read.
pub(super) struct Hold {
    cursor: Timestamp,
    _reader: Reader,
}

/// Who wants one topic.
#[derive(Default)]
#[repr(align(32))]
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
        Self { reader: engine.reader(), demand: Vec::new(), pattern_cost: 0, holds: HashMap::default() }
    }

    /// Follows `topic` until a matching [`release`](Self::release), and says whether it is new. Publishers do not
    /// count the holder until [`announce`](Self::announce), so nobody is counted before they are sure to be reached.
    pub(super) fn acquire(&mut self, topic: Topic<'_>) -> Result<(Token, bool)> {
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
        self.holds.remove(&token);
        self.reader.unsubscribe(token);
    }

    pub(super) fn is_crowded(&self, token: Token) -> bool {
        self.demand[token.0].holders > FEW
    }

    /// A hold on a topic's messages after `cursor`. Subscribers that have come further share an earlier one's.
    pub(super) fn hold_messages(&mut self, token: Token, cursor: Timestamp) -> Result<Rc<Hold>> {
        if let Some(hold) = self.holds.get(&token).and_then(Weak::upgrade).filter(|hold| hold.cursor <= cursor) {
            return Ok(hold);
        }
        let mut reader = self.reader.engine().reader();
        reader.go_on_like(&self.reader, token, cursor)?;
        let hold = Rc::new(Hold { cursor, _reader: reader });
        self.holds.insert(token, Rc::downgrade(&hold));
        Ok(hold)
    }

    /// What a token that is held stands for.
    pub(super) fn topic(&self, token: Token) -> Topic<'_> {
        self.reader.topic(token).expect("a held topic is followed")
    }
}
