//! Keeps one loop's connection buffers within its share of `max_buffers`.
//!
//! Input can wait in the kernel. So once unfinished requests take a quarter of the share, the long ones are read
//! one at a time. Frames are a cache, and past the whole share they are dropped. Only if that is not enough are
//! connections closed: those with the most in unread replies and unfinished requests.

use super::EventLoop;
use super::connection::{Held, State};
use crate::server::delivery::footprint;
use crate::server::failure::Status;
use crate::server::session::Wait;
use std::cmp::Reverse;
use std::time::Instant;

/// Up to this size a request is read however much the others hold.
const SHORT: usize = 16 << 10;
/// Up to this part of the share it is read until they hold half, so that slow uploads do not hold it up.
const MEDIUM_PARTS: usize = 256;
/// The longest request of a client that has not authenticated. It is more than any HTTP head.
const ANONYMOUS_INPUT: usize = 36 << 10;

#[derive(Default)]
pub(super) struct Budget {
    held: Held,
    /// The connection whose long request is being read, and when its time is up if others wait.
    favoured: Option<(usize, Instant)>,
    waiting: Vec<usize>,
}

impl Budget {
    pub(super) fn used(&self) -> usize {
        self.held.input + self.held.output + footprint()
    }

    pub(super) fn due(&self) -> Option<Instant> {
        self.favoured.filter(|_| !self.waiting.is_empty()).map(|(_, due)| due)
    }

    pub(super) fn replace(&mut self, key: usize, old: Held, new: Held) {
        self.held.input = self.held.input + new.input - old.input;
        self.held.output = self.held.output + new.output - old.output;
        self.favoured.take_if(|favoured| favoured.0 == key && new.input < old.input);
    }
}

impl EventLoop {
    fn share(&self) -> usize {
        self.shared.services.sizes.buffer_share
    }

    fn is_input_tight(&self) -> bool {
        self.budget.held.input > self.share() / 4
    }

    /// How much a connection may read now. If nothing, it will be served again when that changes.
    pub(super) fn room_to_read(&mut self, key: usize) -> Option<usize> {
        let connection = &self.connections[key];
        let long =
            if self.budget.held.input < self.share() / 2 { SHORT.max(self.share() / MEDIUM_PARTS) } else { SHORT };
        if !connection.peer.rights().is_authenticated || (self.is_input_tight() && connection.held.input < long) {
            return Some(SHORT);
        }
        let turn = (key, self.now + self.shared.services.options.request_timeout);
        if self.is_input_tight() && !connection.link.is_unfinished && self.budget.favoured.get_or_insert(turn).0 != key
        {
            self.budget.waiting.push(key);
            return None;
        }
        Some(usize::MAX)
    }

    /// Counts what a connection keeps of its input. An open one may be gone on return.
    pub(super) fn count_input(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let in_protocol = if let State::Open(protocol) = &connection.state { protocol.held() } else { 0 };
        let (old, unfinished) = (connection.held, connection.unused.len() + in_protocol);
        connection.held.input = unfinished + connection.peer.pending().1;
        self.budget.replace(key, old, connection.held);
        let is_complete = connection.link.is_unfinished || connection.peer.wait() != Wait::None;
        if unfinished > ANONYMOUS_INPUT && !connection.peer.rights().is_authenticated && !is_complete {
            self.counters().refusals.add(1);
            self.dismiss(
                key,
                Some(&Status::TooLarge.because("the request is too long for a client without credentials")),
            );
        }
    }

    #[inline]
    pub(super) fn keep_budget(&mut self) {
        if self.budget.used() > self.share() {
            self.make_room();
        }
        if !self.budget.waiting.is_empty() {
            match self.budget.favoured {
                Some((key, due)) if self.is_input_tight() && due <= self.now => self.shed(key),
                Some(_) if self.is_input_tight() => {}
                _ => {
                    let waiting = std::mem::take(&mut self.budget.waiting);
                    self.relist(waiting);
                }
            }
        }
    }

    #[cold]
    fn make_room(&mut self) {
        // To somewhat below the limit, so that this is rare.
        let goal = self.share() - self.share() / 8;
        self.release_frames(goal);
        if self.budget.used() <= self.share() - self.share() / 16 {
            return;
        }
        let mut own = self.heaviest_first(|key| {
            let held = self.connections[key].held;
            held.input + held.output + self.delivery.outbox_bytes(key)
        });
        // The last bytes of someone's frames can keep a large page. So all frames go before a connection is closed,
        // except for the connections that hold too much by themselves.
        let mut total: usize = own.iter().map(|&(bytes, _)| bytes).sum();
        let is_excess = |&&(bytes, _): &&(usize, usize)| {
            total -= bytes;
            total + bytes > goal / 2
        };
        let modest = own.split_off(own.iter().take_while(is_excess).count());
        let frames = self.heaviest_first(|key| self.delivery.frame_memory(key));
        let mut first = Vec::from_iter(frames.into_iter().map(|(bytes, key)| (bytes, key, true)));
        first.extend(own.into_iter().map(|(bytes, key)| (bytes, key, false)));
        first.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        first.into_iter().for_each(|(_, key, is_frames)| self.take_from(key, is_frames, goal));
        self.release_frames(goal);
        modest.into_iter().for_each(|(_, key)| self.take_from(key, false, goal));
    }

    fn release_frames(&mut self, goal: usize) {
        self.delivery.release_memory(goal.saturating_sub(self.budget.held.input + self.budget.held.output));
    }

    /// The size and the key of each connection that has a size.
    fn heaviest_first(&self, size: impl Fn(usize) -> usize) -> Vec<(usize, usize)> {
        let mut sizes = Vec::from_iter(self.connections.iter().map(|(key, _)| (size(key), key)).filter(|it| it.0 > 0));
        sizes.sort_unstable_by_key(|&(bytes, _)| Reverse(bytes));
        sizes
    }

    /// Takes a connection's frames, or else what is its own, unless the budget is down to `goal` already.
    fn take_from(&mut self, key: usize, is_frames: bool, goal: usize) {
        match self.connections.contains(key) && self.budget.used() > goal {
            true if is_frames => self.delivery.drop_frames(key),
            true if !self.delivery.drop_rest_of_frame(key) => self.shed(key),
            _ => {}
        }
    }

    fn shed(&mut self, key: usize) {
        self.counters().shed.add(1);
        log_limited!(
            Warn,
            "closing {}: connections hold more than --max-buffers allows",
            self.connections[key].link.wire.peer()
        );
        self.delivery.leave_all(key);
        self.dismiss(key, Some(&Status::Unavailable.because("the server's buffers are full; see max-buffers")));
        // One with output left cannot be waited for.
        if self.connections.get(key).is_some_and(|connection| {
            connection.held.output + connection.held.input > 0 || !self.delivery.is_drained(key)
        }) {
            self.close(key);
        }
    }
}
