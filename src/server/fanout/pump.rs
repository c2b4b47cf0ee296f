//! Takes events from the engine, encodes them into the feeds, and finds who is too far behind.

use super::outbox::{Pending, Reason};
use super::{Audience, Fanout, Loss, Place, Subscription};
use crate::{Event, Message, Timestamp};
use foldhash::HashSet;
use std::collections::VecDeque;

/// Events taken from the engine at a time.
const BATCH: usize = 1024;
/// About the most that an encoding adds to a message.
const FRAME_BYTES: usize = 96;

impl Fanout {
    /// Encodes every message whose push has returned.
    pub(in crate::server) fn catch_up(&mut self) {
        let (goal, mut checked) = (self.reader.engine().latest(), self.encoded);
        while self.pump(Some(goal)) {
            // Nothing is written meanwhile, so even a socket with room can fall too far behind.
            if self.encoded - checked > self.max_lag as u64 {
                checked = self.encoded;
                self.check_lags(self.queue.clone());
            }
        }
    }

    /// Encodes one batch, with nothing after `goal`. Returns whether there was one.
    pub(in crate::server) fn pump(&mut self, goal: Option<Timestamp>) -> bool {
        let batch = match goal {
            Some(goal) => self.reader.recv_until(goal, BATCH),
            None => Some(self.reader.try_recv(BATCH)).filter(|batch| !batch.is_empty()),
        };
        let Some(batch) = batch else { return false };
        let (mut gaps, mut messages) = (HashSet::default(), Vec::new());
        for (origin, run) in batch.runs() {
            if self.ordered.replace(origin.token) != Some(origin.token) {
                self.order += 1;
            }
            let has_lost = run.is_err() || (!gaps.is_empty() && gaps.contains(&origin.token));
            let overhead = origin.channel.len() + origin.pattern.map_or(0, <[u8]>::len) + FRAME_BYTES;
            // A gap takes the place of one message.
            let gap = run.as_ref().err().copied();
            messages.clear();
            run.into_iter().for_each(|run| run.for_each(|message| messages.push(message)));
            if gap.is_some() {
                gaps.insert(origin.token);
                messages.push(Message { timestamp: 0, data: &[], mark: 0 });
            }
            let size = |message: &Message<'_>| overhead + message.data.len();
            self.encoded += messages.iter().map(size).sum::<usize>() as u64;
            for Audience { encoding, feed, caught_up, members } in &mut self.topics[origin.token.0] {
                if has_lost && !encoding.can_say_gap() {
                    continue;
                }
                self.deliveries += *members * messages.len();
                let encode = |&message: &_, bytes: &mut Vec<u8>| {
                    encoding.encode(gap.map_or(Event::Message(origin, message), |gap| Event::Gap(origin, gap)), bytes)
                };
                let Some(cursor) = feed.append(self.order, &messages, size, !caught_up.is_empty(), encode) else {
                    continue;
                };
                for key in caught_up.drain(..) {
                    let subscription = &mut self.subscriptions[key];
                    let client = &mut self.clients[subscription.client];
                    subscription.place = Place::Behind(client.outbox.pending.len());
                    client.outbox.pending.push(Pending { cursor: cursor.clone(), reason: Reason::Subscription(key) });
                    client.enqueue(subscription.client, &mut self.queue);
                }
            }
        }
        if !gaps.is_empty() {
            let lost_before = self.reader.engine().lost_before();
            let is_new = std::mem::replace(&mut self.lost_before, lost_before) < lost_before;
            let loss = if is_new { Loss::ByTheBackplane } else { Loss::Evicted };
            let is_cut = |own: &&Subscription| !own.encoding.can_say_gap() && gaps.contains(&own.token);
            let affected = self.subscriptions.iter().map(|(_, subscription)| subscription).filter(is_cut);
            for client in affected.map(|subscription| subscription.client).collect::<HashSet<_>>() {
                self.cut_short(client, loss);
            }
        }
        if self.encoded - self.lags_checked > self.max_lag as u64 / 16 {
            self.lags_checked = self.encoded;
            self.check_lags(self.blocked.iter().copied().collect());
        }
        true
    }

    fn check_lags(&mut self, clients: VecDeque<usize>) {
        for client in clients {
            if !self.clients[client].subscriptions.is_empty() && self.lag(client) > self.max_lag {
                self.cut_short(client, Loss::TooFarBehind);
            }
        }
    }
}
