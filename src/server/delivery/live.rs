//! Takes events from the loop's reader, and encodes them into the views' feeds.

use super::page::{Span, Tail};
use super::position::{Position, Progress};
use super::run::{Events, Run, for_each_run};
use super::subscriber::Source;
use super::{Delivery, Encoding, writing};
use crate::Timestamp;
use crate::engine::sys::prefetch_shared;

/// Events that are taken from the engine at a time.
const BATCH: usize = 1024;
/// What adding a run to one feed counts for, in bytes.
const COST_PER_VIEW: usize = 16;

/// Encodes a run that several views want, unless `spans` has it already.
fn share(spans: &mut Vec<(usize, Span)>, tails: &mut Vec<(usize, Tail)>, encoding: Encoding, run: &Run<'_>) -> Span {
    if let Some((_, span)) = spans.iter().find(|span| span.0 == encoding.id()) {
        return span.clone();
    }
    let tail = tails.iter().position(|tail| tail.0 == encoding.id()).unwrap_or_else(|| {
        tails.push((encoding.id(), Tail::default()));
        tails.len() - 1
    });
    let span = tails[tail].1.encode(encoding, run);
    spans.push((encoding.id(), span.clone()));
    span
}

impl Delivery {
    /// Encodes what is new, up to about `bytes` of it. Returns whether that was all.
    pub(crate) fn encode(&mut self, bytes: usize) -> bool {
        self.encode_until(None, bytes.min(self.limits.burst))
    }

    /// Encodes every message whose push has returned, unless that is more than a burst. Returns whether it has.
    pub(crate) fn catch_up(&mut self) -> bool {
        self.catch_up_to(self.now())
    }

    /// A time that no push which has returned exceeds, nor any frame.
    pub(crate) fn now(&self) -> Timestamp {
        self.topics.reader.engine().latest().max(self.position.timestamp)
    }

    /// Whatever it returns, `goal`, which is from [`now`](Self::now), is an exact cursor afterwards.
    pub(crate) fn catch_up_to(&mut self, goal: Timestamp) -> bool {
        let has_reached = self.encode_until(Some(goal), self.limits.burst);
        if has_reached {
            self.position = self.position.max(Position::after(goal));
        }
        has_reached
    }

    /// Whether every message up to `cursor` has been encoded.
    pub(crate) fn has_encoded(&self, cursor: Timestamp) -> bool {
        self.position >= Position::after(cursor)
    }

    fn encode_until(&mut self, goal: Option<Timestamp>, bytes: usize) -> bool {
        let start = self.encoded;
        while self.encode_batch(goal) {
            if self.encoded - start >= bytes {
                return false;
            }
        }
        true
    }

    /// Returns whether there was one.
    fn encode_batch(&mut self, goal: Option<Timestamp>) -> bool {
        let Self { topics, views, subscribers, tails, schedule, polls, encoded, tally, .. } = self;
        let batch = match goal {
            Some(goal) => topics.reader.recv_until(goal, BATCH),
            None => Some(topics.reader.try_recv(BATCH)).filter(|batch| !batch.is_empty()),
        };
        let Some(batch) = batch else { return false };
        // Among very many topics, each would otherwise be a wait for memory.
        batch.tokens().for_each(|token| prefetch_shared(std::ptr::from_ref(&topics.demand[token.0]).addr()));
        let (start, mut spans, mut lost, mut kept) = (self.position, Vec::new(), Vec::new(), None);
        for_each_run(&batch, &mut self.position, |before, index, run| {
            let demand = &topics.demand[run.origin.token.0];
            if demand.polls > 0 && kept.replace(index) != Some(index) {
                polls.keep(&batch, index, run.origin.token);
            }
            *encoded += run.size + COST_PER_VIEW * demand.views.len();
            spans.clear();
            for &id in &demand.views {
                let view = &mut views[id];
                if matches!(run.events, Events::Gap(..)) && !view.encoding.0.can_say_gap() && !view.has_lost {
                    view.has_lost = true;
                    lost.push(id);
                }
                if view.has_lost {
                    continue;
                }
                let span = match demand.views.len() {
                    1 => view.tail.encode(view.encoding, run),
                    _ => share(&mut spans, tails, view.encoding, run),
                };
                tally.deliveries += span.frames.len() * view.members as usize;
                let place = view.feed.push(span, view.caught_up.len());
                for key in view.caught_up.drain(..) {
                    let subscriber = &mut subscribers[key as usize];
                    (subscriber.source, subscriber.progress) = (Source::Live(place), Progress::at(before));
                    writing::schedule(schedule, subscriber, key as usize);
                }
            }
        });
        self.polls.wake();
        if !lost.is_empty() {
            self.cut_off_views(&lost, start);
        }
        self.check_lags();
        true
    }
}
