//! Keeps one loop's connection buffers within its share of `max_buffers`.
//!
//! Input can wait in the kernel. So once unfinished requests take a quarter of the share, the long
//! ones are read one at a time. Output cannot wait, so past the whole share the heaviest connections
//! are closed.

use super::EventLoop;
use crate::server::connection::Held;
use crate::server::failure::Status;
use crate::server::fanout;
use std::cmp::Reverse;
use std::time::Instant;

/// A request is long from this size on.
const LONG: usize = 16 << 10;
/// The longest request of a client that has not authenticated. It is more than any HTTP head.
const STRANGERS_INPUT: usize = 36 << 10;

#[derive(Default)]
pub(super) struct Budget {
    held: Held,
    /// The connection whose long request is being read, and when its time is up if others wait.
    favoured: Option<(usize, Instant)>,
    waiting: Vec<usize>,
}

impl Budget {
    pub(super) fn used(&self) -> usize {
        self.held.input + self.held.output + fanout::footprint()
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
    fn is_input_tight(&self) -> bool {
        self.budget.held.input > self.server.buffer_share / 4
    }

    /// How much a connection may read now. If nothing, it will be served again when that changes.
    pub(super) fn room_to_read(&mut self, key: usize) -> Option<usize> {
        let connection = &self.connections[key];
        if !connection.rights.is_authenticated || (self.is_input_tight() && connection.held.input < LONG) {
            return Some(LONG);
        }
        let turn = (key, self.now + self.server.options.request_timeout);
        if self.is_input_tight() && !connection.unfinished && self.budget.favoured.get_or_insert(turn).0 != key {
            self.budget.waiting.push(key);
            return None;
        }
        Some(usize::MAX)
    }

    /// Counts what a connection keeps of its input.
    pub(super) fn count_input(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let input = connection.unused.len() + connection.session.as_ref().map_or(0, |session| session.held());
        let input = input + connection.errand.as_ref().map_or(0, |errand| errand.size + errand.replies.len());
        let old = connection.held;
        connection.held.input = input;
        self.budget.replace(key, old, connection.held);
        if input > STRANGERS_INPUT && !connection.rights.is_authenticated && !connection.unfinished {
            self.counters().refusals.add(1);
            self.dismiss(
                key,
                Some(&Status::TooLarge.because("the request is too long for a client without credentials")),
            );
        }
    }

    #[inline]
    pub(super) fn keep_budget(&mut self) {
        if self.budget.used() > self.server.buffer_share {
            self.shed_heaviest();
        }
        if !self.budget.waiting.is_empty() {
            match self.budget.favoured {
                Some((key, due)) if self.is_input_tight() && due <= self.now => self.shed(key),
                Some(_) if self.is_input_tight() => {}
                _ => self.ready.extend(self.budget.waiting.drain(..)),
            }
        }
    }

    #[cold]
    fn shed_heaviest(&mut self) {
        let mut keys: Vec<_> = self.connections.iter().map(|(key, _)| key).collect();
        keys.sort_by_cached_key(|&key| {
            let Held { input, output } = self.connections[key].held;
            Reverse(input + output + self.fanout.lag(key))
        });
        // To somewhat below the limit, so that this is rare.
        let goal = self.server.buffer_share - self.server.buffer_share / 8;
        for key in keys {
            if self.budget.used() > goal {
                self.shed(key);
            }
        }
    }

    fn shed(&mut self, key: usize) {
        self.counters().shed.add(1);
        log_limited!(
            Warn,
            "closing {}: connections hold more than --max-buffers allows",
            self.connections[key].wire.peer()
        );
        self.dismiss(key, Some(&Status::Unavailable.because("the server's buffers are full; see max-buffers")));
        // One with output left cannot be waited for.
        if self
            .connections
            .get(key)
            .is_some_and(|connection| connection.held.output + connection.held.input > 0 || self.fanout.has_output(key))
        {
            self.close(key);
        }
    }
}
