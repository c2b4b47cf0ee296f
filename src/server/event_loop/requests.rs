//! Sends what a connection asks of other threads, and gives it the answers.

use super::EventLoop;
use super::mailbox::{Address, Mail};
use super::queries::Gathering;
use super::timers::Timer;
use crate::server::session::{Answer, Request};
use std::sync::Arc;
use std::time::Instant;

impl EventLoop {
    pub(super) fn send_requests(&mut self, key: usize, requests: Vec<(u64, Instant, Request)>) {
        self.pending += requests.len();
        for (number, due, request) in requests {
            let address = Address { key, id: self.connections[key].peer.id(), number };
            let mailbox = Arc::clone(&self.shared.mailboxes[self.index]);
            match request {
                Request::Publish(batch) => {
                    let answer = move |receipts| mailbox.send(Mail::Answer(address, Answer::Receipts(receipts)));
                    self.shared.services.sequencer.submit(batch, due, Box::new(answer));
                    self.has_submitted = true;
                }
                Request::Query(query) => {
                    let gathering = Gathering::new(query, self.shared.mailboxes.len(), mailbox, address);
                    self.shared.mailboxes.iter().for_each(|mailbox| mailbox.send(Mail::Query(Arc::clone(&gathering))));
                }
            }
        }
        if !self.connections[key].deadlines.has(Timer::Reply) {
            self.check_pending(key);
        }
    }

    pub(super) fn answer(&mut self, Address { key, id, number }: Address, answer: Answer) {
        if self.connections.get(key).is_some_and(|connection| connection.peer.id() == id) {
            self.finish_reply(key, number, answer);
            self.write(key);
        }
    }

    fn finish_reply(&mut self, key: usize, number: u64, answer: Answer) {
        if self.connections[key].peer.finish(number, answer, &mut self.replies) {
            self.pending -= 1;
            self.delivery.fill(key, number, &mut self.replies);
            self.count_input(key);
        }
    }

    /// Gives up on the replies that are overdue, and sets the timer for the next. An answer leaves the timer as it is.
    pub(super) fn check_pending(&mut self, key: usize) {
        while let Some((number, due)) = self.connections.get(key).and_then(|connection| connection.peer.first_pending())
        {
            let deadline = if due > self.now { due } else { self.shared.services.sequencer.deadline(due) };
            if deadline > self.now {
                return self.set_deadline(key, Timer::Reply, Some(deadline));
            }
            self.finish_reply(key, number, Answer::Overdue);
            self.write(key);
        }
    }
}
