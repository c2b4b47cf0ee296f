//! Places in the one order of all frames.

use crate::{Timestamp, Token};
use foldhash::HashMap;

/// The place just after one frame. A message that matches several topics has a frame for each, with one
/// timestamp. Their ranks order them: 0 for the channel, and then the patterns'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default, Debug)]
pub(super) struct Position {
    pub(super) timestamp: Timestamp,
    pub(super) rank: u32,
}

impl Position {
    /// After every frame up to `cursor`.
    pub(super) fn after(cursor: Timestamp) -> Self {
        Self { timestamp: cursor, rank: u32::MAX }
    }

    /// The cursor from which a topic of `rank` goes on.
    pub(super) fn cursor_for(self, rank: u32) -> Timestamp {
        self.timestamp.saturating_sub(u64::from(rank > self.rank))
    }

    /// The latest cursor that no topic is before.
    pub(super) fn cursor(self) -> Timestamp {
        self.cursor_for(u32::MAX)
    }

    /// The place just before the frame that ends here.
    pub(super) fn previous(self) -> Self {
        self.rank.checked_sub(1).map_or(Self::after(self.timestamp.saturating_sub(1)), |rank| Self { rank, ..self })
    }
}

/// How far a subscriber has come. That is one position, except while some of its topics start later than others.
#[derive(Default)]
pub(super) struct Progress {
    position: Position,
    starts: Option<Box<Starts>>,
}

#[derive(Default)]
struct Starts {
    of: HashMap<Token, Position>,
    /// For the topics that are not in the map.
    others: Position,
    latest: Position,
    /// No start in the map is before this.
    earliest: Position,
}

impl Progress {
    pub(super) fn at(position: Position) -> Self {
        Self { position, starts: None }
    }

    /// No topic is before it.
    #[inline]
    pub(super) fn position(&self) -> Position {
        self.position
    }

    /// Whether all topics are at the same position.
    pub(super) fn is_even(&self) -> bool {
        self.starts.is_none()
    }

    pub(super) fn of(&self, token: Token) -> Position {
        let start = self.starts.as_ref().map(|starts| starts.of.get(&token).copied().unwrap_or(starts.others));
        start.map_or(self.position, |start| start.max(self.position))
    }

    #[inline]
    pub(super) fn advance(&mut self, to: Position) {
        self.position = self.position.max(to);
        self.starts.take_if(|starts| starts.latest <= to);
    }

    /// Adds a topic that begins at `start`. The others stay where they are.
    pub(super) fn add(&mut self, token: Token, start: Position) {
        let position = self.position;
        if start == position && self.is_even() {
            return;
        }
        let starts = self.starts.get_or_insert_default();
        if start < position {
            if starts.earliest < position {
                starts.of.values_mut().for_each(|own| *own = position.max(*own));
            }
            (starts.others, starts.earliest, self.position) = (starts.others.max(position), start, start);
        }
        starts.latest = starts.latest.max(start).max(position);
        starts.of.insert(token, start);
    }

    pub(super) fn remove(&mut self, token: Token) {
        self.starts.as_mut().map(|starts| starts.of.remove(&token));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_topic_is_where_it_would_be_with_a_position_of_its_own() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut progress, mut own) = (Progress::at(Position::after(20)), vec![Position::after(20)]);
            for _ in 0..30 {
                let position = Position::after(random.u64(..40));
                if random.bool() {
                    progress.add(Token(own.len()), position);
                    own.push(position);
                } else {
                    progress.advance(position);
                    own.iter_mut().for_each(|own| *own = position.max(*own));
                }
                assert_eq!(Vec::from_iter((0..own.len()).map(|token| progress.of(Token(token)))), own, "seed {seed}");
                assert!(!progress.is_even() || own.iter().all(|&own| own == progress.position()), "seed {seed}");
            }
        }
    }
}
