//! A subscriber's own reader, from which pages of history are made.
//!
//! The engine tells every reader of a pattern of each light message. So between pages, subscribers leave a pattern
//! that many follow, and share one [`Hold`] on its messages.

use super::encoding::Encoding;
use super::page::Page;
use super::position::Position;
use super::run::{Events, for_each_run};
use super::topics::{Hold, Topics};
use crate::{NOW, OLDEST, Reader, Result, Timestamp, Token, Topic};
use std::rc::Rc;

/// Why a page ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Full,
    Goal,
    Gap,
    /// At a gap that the encoding cannot say.
    Loss,
}

pub(super) struct History {
    /// It keeps age from taking what the subscriber has yet to be sent.
    reader: Reader,
    /// The patterns that the reader has left for now, by the loop's tokens.
    parked: Vec<(Token, Rc<Hold>)>,
    /// The reader may have a gap that is this subscriber's alone.
    may_have_gap: bool,
    /// A gap comes before older messages of other topics. So pages up to here may lack what it stood for.
    incomplete_until: Position,
}

impl History {
    /// Follows the loop's `tokens`, each from its position, whatever the age of their messages.
    pub(super) fn new(topics: &Topics, tokens: impl Iterator<Item = (Token, Position)>) -> Result<Self> {
        let reader = topics.reader.engine().reader();
        let mut history =
            Self { reader, parked: Vec::new(), may_have_gap: true, incomplete_until: Position::default() };
        for (token, position) in tokens {
            history.go_on(topics, token, position)?;
        }
        Ok(history)
    }

    fn go_on(&mut self, topics: &Topics, token: Token, position: Position) -> Result<()> {
        self.reader.go_on_like(&topics.reader, token, position.cursor_for(topics.reader.rank(token))).map(drop)
    }

    /// Adds a topic from a cursor that a client has given. Returns the cursor to come back with.
    pub(super) fn add(&mut self, topics: &Topics, token: Token, since: Timestamp, now: Timestamp) -> Result<Timestamp> {
        if since == NOW {
            return self.go_on(topics, token, Position::after(now)).map(|()| now);
        }
        let own = self.reader.replay_like(&topics.reader, token, since)?;
        self.may_have_gap = true;
        // Cursor 0 is a gap only while the engine remembers the channel, so it is no good for coming back with.
        Ok(if since == OLDEST { self.reader.cursor(own).map_or(1, |cursor| cursor.min(now)) } else { since })
    }

    pub(super) fn remove(&mut self, token: Token, topic: Topic<'_>) {
        self.parked.retain(|parked| parked.0 != token);
        self.reader.find(topic).map(|own| self.reader.unsubscribe(own));
    }

    /// Whether a gap may be next, which pages that others have made would not have.
    pub(super) fn may_have_gap(&mut self) -> bool {
        self.may_have_gap = self.may_have_gap && self.reader.resume_cursor().is_none();
        self.may_have_gap
    }

    /// Whether its next message has this timestamp.
    pub(super) fn is_before(&mut self, timestamp: Timestamp) -> bool {
        self.reader.resume_cursor() == timestamp.checked_sub(1)
    }

    /// Whether a page that it makes from `position` on, and that has no gap, has all that there ever was.
    pub(super) fn is_complete_from(&self, position: Position) -> bool {
        position >= self.incomplete_until
    }

    /// Leaves the crowded patterns until [`unpark`](Self::unpark). `position` says how far each has been sent.
    pub(super) fn park(&mut self, topics: &mut Topics, position: impl Fn(Token) -> Position) {
        for own in self.reader.pattern_tokens() {
            let token = self.reader.topic(own).and_then(|topic| topics.reader.find(topic));
            // From before a gap, the pattern would find that gap again.
            if let Some(token) =
                token.filter(|&token| topics.is_crowded(token) && self.is_complete_from(position(token)))
                && let Ok(hold) = topics.hold_messages(token, position(token).cursor())
            {
                self.reader.unsubscribe(own);
                self.parked.push((token, hold));
            }
        }
    }

    pub(super) fn unpark(&mut self, topics: &Topics, position: impl Fn(Token) -> Position) -> Result<()> {
        std::mem::take(&mut self.parked).iter().try_for_each(|&(token, _)| self.go_on(topics, token, position(token)))
    }

    /// Adds the next frames to `page` until that has `bytes`, with nothing after `goal`. Moves `position` past them.
    pub(super) fn read(
        &mut self,
        (page, encoding): (&Rc<Page>, Encoding),
        bytes: usize,
        position: &mut Position,
        goal: Timestamp,
    ) -> End {
        let mut end = End::Full;
        while page.len() < bytes {
            let frames = page.frames().len();
            let limit = match end {
                // Batches at most double, because a few small messages say little about the next ones.
                End::Full => 1 + frames.min(frames * (bytes - page.len()) / page.len().max(1)),
                // A page with a gap cannot be dropped, so it takes only further gaps.
                End::Gap if self.reader.resume_cursor().is_none() => 1,
                _ => break,
            };
            let Some(batch) = self.reader.recv_until(goal, limit) else {
                if end == End::Full {
                    (*position, end) = (Position::after(goal).max(*position), End::Goal);
                }
                break;
            };
            for_each_run(&batch, position, |_, _, run| {
                if matches!(run.events, Events::Gap(..)) {
                    end = if encoding.0.can_say_gap() { End::Gap } else { End::Loss };
                }
                if end != End::Loss {
                    Rc::clone(page).encode(encoding, run);
                }
            });
        }
        self.reader.release();
        if end == End::Gap {
            (self.may_have_gap, self.incomplete_until) = (true, Position::after(self.reader.engine().latest()));
        }
        end
    }
}
