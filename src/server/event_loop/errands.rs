//! Sending a connection's errand to the backplane, and going on when it is back.

use super::EventLoop;
use crate::Receipt;
use crate::server::backplane::{self, Ticket};
use crate::server::connection::{Phase, Timer};
use crate::server::errand::Errand;
use crate::server::failure::Outcome;
use crate::server::protocol::Cue;

#[derive(Default)]
pub(super) struct Errands {
    begun: u64,
    pub(super) out: usize,
}

impl EventLoop {
    pub(super) fn begin_errand(&mut self, key: usize, mut errand: Box<Errand>) {
        let Some(backplane) = &self.server.backplane else { return };
        (self.errands.begun, self.errands.out) = (self.errands.begun + 1, self.errands.out + 1);
        (errand.number, errand.size) = (self.errands.begun, errand.batch.bytes.len());
        let due = std::time::Instant::now() + backplane::time_for(errand.size);
        let ticket = Ticket { event_loop: self.index, key, errand: errand.number, runs: errand.acks.len(), due };
        backplane.submit(&self.server, ticket, std::mem::take(&mut errand.batch));
        self.fanout.hold(key, errand.place.is_some());
        self.connections[key].errand = Some(errand);
        self.set_deadline(key, Timer::Errand, Some(due));
    }

    /// Ends errand `number` of a connection, or with `None` whichever it has.
    pub(super) fn end_errand(&mut self, key: usize, number: Option<u64>, receipts: &Outcome<Vec<Receipt>>) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        let Some(errand) = connection.errand.take_if(|errand| number.is_none_or(|number| number == errand.number))
        else {
            return;
        };
        self.errands.out -= 1;
        connection.has_caught_up = Some(receipts.is_ok());
        connection.unfinished |= !connection.unused.is_empty() || errand.is_awaited;
        errand.answer(receipts, connection.phase == Phase::Open, &mut self.replies);
        let place = errand.place.unwrap_or_else(|| self.fanout.next_order());
        self.fanout.reply(key, place, &mut self.replies);
        self.replies.clear();
        self.fanout.hold(key, false);
        self.set_deadline(key, Timer::Errand, None);
        self.count_input(key);
        self.write(key);
    }

    /// Subscribers hear of a loss through the loop's reader. Those who wait in a poll must look again.
    pub(super) fn tell_of_loss(&mut self) {
        let waiting: Vec<_> = self.connections.iter().filter(|(_, it)| it.wait.is_some()).map(|(key, _)| key).collect();
        waiting.into_iter().for_each(|key| self.interrupt(key, Cue::Alarm));
    }
}
