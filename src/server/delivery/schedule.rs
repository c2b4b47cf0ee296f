//! Whom to write to next.
//!
//! Each view has a lane, and the lanes take turns. So a subscriber of a quiet channel waits for one write
//! to a crowd, not for the whole crowd.
//!
//! A *round* is over when all who were waiting at its start have been offered what there was then.

use std::collections::VecDeque;

const END: u32 = u32::MAX;
/// A round waits for so many writes to one connection, so that a long replay does not slow publishers for long.
const MAX_WRITES: u32 = 128;

#[derive(Default)]
pub(super) struct Schedule {
    /// By connection key. An entry outlives its connection, and the key's next owner just gets a needless turn.
    entries: Vec<Entry>,
    /// The first and the last key of each lane.
    lanes: Vec<(u32, u32)>,
    /// The lanes that are not empty.
    turns: VecDeque<u32>,
    len: usize,
    round: u64,
    /// How many entries the round still waits for.
    owed: usize,
}

#[derive(Clone, Copy)]
struct Entry {
    next: u32,
    /// If it is waiting: the round in which it began to. The rounds after that wait for it.
    since: Option<u64>,
    /// A round, and how often that has waited for it again.
    repeats: (u64, u32),
}

impl Schedule {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn add(&mut self, key: usize, lane: u32) {
        if self.entries.len() <= key {
            self.entries.resize(key + 1, Entry { next: END, since: None, repeats: (0, 0) });
        }
        if self.entries[key].since.is_some() {
            return;
        }
        if self.lanes.len() <= lane as usize {
            self.lanes.resize(lane as usize + 1, (END, END));
        }
        self.entries[key] = Entry { next: END, since: Some(self.round), ..self.entries[key] };
        let (first, last) = &mut self.lanes[lane as usize];
        if *first == END {
            *first = key as u32;
            self.turns.push_back(lane);
        } else {
            self.entries[*last as usize].next = key as u32;
        }
        *last = key as u32;
        self.len += 1;
    }

    /// The next key, and whether the round was waiting for it.
    #[inline]
    pub(super) fn take(&mut self) -> Option<(usize, bool)> {
        let lane = self.turns.pop_front()?;
        let first = &mut self.lanes[lane as usize].0;
        let (key, entry) = (*first as usize, &mut self.entries[*first as usize]);
        *first = entry.next;
        if entry.next != END {
            self.turns.push_back(lane);
        }
        let was_owed = entry.since.take() != Some(self.round);
        self.len -= 1;
        self.owed -= usize::from(was_owed);
        Some((key, was_owed))
    }

    /// Has the round wait for `key` once more, if that is waiting again.
    pub(super) fn owe(&mut self, key: usize) {
        let Entry { since, repeats, .. } = &mut self.entries[key];
        *repeats = (self.round, if repeats.0 == self.round { repeats.1 + 1 } else { 1 });
        if let Some(since) = since.as_mut().filter(|since| **since == self.round && repeats.1 < MAX_WRITES) {
            *since -= 1;
            self.owed += 1;
        }
    }

    pub(super) fn begin_round(&mut self) {
        (self.round, self.owed) = (self.round + 1, self.len);
    }

    pub(super) fn is_round_over(&self) -> bool {
        self.owed == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_subscriber_does_not_wait_for_a_crowd_and_a_round_waits_only_for_those_before_it() {
        let mut schedule = Schedule::default();
        (0..3).for_each(|key| schedule.add(key, 1));
        schedule.begin_round();
        schedule.add(7, 2);
        schedule.add(0, 2);
        assert_eq!([schedule.take(), schedule.take()], [Some((0, true)), Some((7, false))]);
        schedule.add(0, 1);
        schedule.owe(0);
        assert_eq!([schedule.take(), schedule.take()], [Some((1, true)), Some((2, true))]);
        assert!(!schedule.is_round_over());
        assert_eq!([schedule.take(), schedule.take()], [Some((0, true)), None]);
        assert!(schedule.is_round_over());
    }
}
