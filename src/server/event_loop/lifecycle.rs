//! How connections begin and end, and how the loop stops.

use super::connection::{Connection, Held, Input, State};
use super::mailbox::Mail;
use super::timers::Timer;
use super::{EventLoop, Stage};
use crate::engine::sys;
use crate::server::delivery::{CutOff, Loss};
use crate::server::failure::Failure;
use crate::server::net::{Acceptor, Arrival, Quiet, Wire};
use crate::server::session::{Cue, Peer, Service};
use mio::unix::SourceFd;
use mio::{Interest, Token};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a closing connection may leave its last bytes untaken. A server has as long to stop.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// No event says that a client has acknowledged everything.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

impl EventLoop {
    /// Gives a new connection to the loop whose turn it is.
    pub(super) fn deal(&mut self, arrival: Arrival<&'static Service>) {
        let shared = &self.shared;
        if shared.open.load(Relaxed) >= shared.services.sizes.max_connections {
            self.counters().turned_away.add(1);
            log_limited!(Warn, "refused a connection, because as many are open as --max-connections allows");
            if !arrival.has_tls {
                let _ = Quiet(&arrival.socket).write(&(arrival.service.no_room)());
            }
            return;
        }
        shared.open.fetch_add(1, Relaxed);
        let id = shared.services.metrics.accepted.fetch_add(1, Relaxed) + 1;
        match id as usize % shared.mailboxes.len() {
            own if own == self.index => self.adopt(arrival, id),
            other => shared.mailboxes[other].send(Mail::Connection(arrival, id)),
        }
    }

    pub(super) fn adopt(&mut self, arrival: Arrival<&'static Service>, id: u64) {
        if let Err(error) = self.try_adopt(arrival, id) {
            self.shared.open.fetch_sub(1, Relaxed);
            log_limited!(Warn, "cannot serve a new connection: {error}");
        }
    }

    fn try_adopt(
        &mut self,
        Arrival { socket, service, has_tls }: Arrival<&'static Service>,
        id: u64,
    ) -> io::Result<()> {
        if self.stage != Stage::Serving {
            return Ok(());
        }
        let (certificate, services) = (self.shared.certificate.as_ref(), &self.shared.services);
        let tls = certificate.filter(|_| has_tls).map(|certificate| certificate.begin()).transpose()?;
        let (key, interest) = (self.connections.vacant_key(), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(key), interest)?;
        let peer = Peer::new(id, Arc::clone(&services.access.anyones));
        let end = peer.rights().end(self.now, services.options.request_timeout);
        self.delivery.add(self.connections.insert(Connection::new(
            Wire::new(socket, tls),
            (service.open)(),
            peer,
            self.now,
        )));
        self.set_deadline(key, Timer::Expiry, end);
        self.count();
        self.give_turn(key, Cue::Opened);
        self.write(key);
        Ok(())
    }

    pub(super) fn tell_of_loss(&mut self, cut_off: &CutOff) {
        let key = cut_off.key;
        let Some(connection) = self.connections.get(key).filter(|connection| connection.is_open()) else { return };
        let reason = match cut_off.loss {
            Loss::Evicted => Some("messages left the history before they could be sent; raise --max-memory"),
            Loss::TooFarBehind => Some("it is further behind than --max-lag allows"),
            Loss::ByTheBackplane => None,
        };
        if let Some(reason) = reason {
            self.counters().slow_subscribers.add(1);
            log_limited!(Warn, "closing {}: {reason}", connection.link.wire.peer());
        }
        let before = self.delivery.outbox_bytes(key);
        self.give_turn(key, Cue::Lost(cut_off));
        self.begin_closing(key);
        if self.delivery.outbox_bytes(key) > before && self.stage == Stage::Serving {
            // It has stalled, and nothing but this notice tells it of the loss. So it has as long as it needs.
            self.set_deadline(key, Timer::Alarm, None);
        }
        self.write(key);
    }

    /// Lets a protocol say why, and begins to close its connection. That may be gone on return.
    pub(super) fn dismiss(&mut self, key: usize, reason: Option<&Failure>) {
        self.delivery.settle(key);
        self.give_turn(key, Cue::Ending(reason));
        self.begin_closing(key);
        self.write(key);
    }

    pub(super) fn begin_closing(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.is_open() {
            (connection.state, connection.unused, connection.link.is_unfinished) = (State::Draining, Vec::new(), false);
            connection.peer.end_wait();
            self.count_input(key);
            self.delivery.end_poll(key);
            self.delivery.settle(key);
            self.delivery.leave_all(key);
            self.set_deadline(key, Timer::Expiry, None);
            self.set_deadline(key, Timer::Poll, None);
            self.start_closing_time(key);
        }
    }

    fn start_closing_time(&mut self, key: usize) {
        let end = if let Stage::Closing(end) = self.stage { end } else { self.now + CLOSING_TIME };
        self.set_deadline(key, Timer::Alarm, Some(end));
    }

    pub(super) fn end_closing_time(&mut self, key: usize) {
        let Connection { state, link, peer, .. } = &self.connections[key];
        match (state, self.stage) {
            (State::Lingering, Stage::Closing(_)) => self.linger(key),
            // A slow link is still taking a long reply, or a reply is still to come.
            (State::Draining, Stage::Serving) if self.now < link.written + CLOSING_TIME => {
                self.set_deadline(key, Timer::Alarm, Some(link.written + CLOSING_TIME))
            }
            (State::Draining, Stage::Serving) if peer.pending().0 > 0 => self.start_closing_time(key),
            _ => self.close(key),
        }
    }

    /// For a closing connection that has been sent everything. A server that is stopping waits only until
    /// that has arrived, because an idle client may never close.
    pub(super) fn linger(&mut self, key: usize) {
        let Connection { state, link, deadlines, .. } = &mut self.connections[key];
        let has_failed =
            matches!(std::mem::replace(state, State::Lingering), State::Draining) && link.wire.end().is_err();
        match self.stage {
            _ if has_failed || link.input == Input::Ended => self.close(key),
            Stage::Closing(end)
                if self.now < end && (link.input == Input::Readable || sys::has_unacknowledged(&link.wire.socket)) =>
            {
                self.set_deadline(key, Timer::Alarm, Some(self.now + LOOK_AGAIN))
            }
            Stage::Closing(_) => self.close(key),
            _ if !deadlines.has(Timer::Alarm) => self.start_closing_time(key),
            _ => {}
        }
    }

    pub(super) fn close(&mut self, key: usize) {
        self.clear_deadlines(key);
        let connection = self.connections.remove(key);
        self.pending -= connection.peer.pending().0;
        self.budget.replace(key, connection.held, Held::default());
        self.shared.open.fetch_sub(1, Relaxed);
        // A forked child of the host may share the socket, so closing alone might not unregister it.
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.link.wire.socket.as_raw_fd()));
        self.delivery.remove(key);
    }

    /// Takes the loop through the steps of [shutdown](crate::server::shutdown).
    pub(super) fn has_stopped(&mut self) -> bool {
        let shutdown = &self.shared.services.shutdown;
        if self.stage == Stage::Serving && shutdown.has_begun() {
            (self.stage, self.acceptor) = (Stage::InputStopped, Acceptor::new(Vec::new()));
        }
        if self.stage == Stage::InputStopped && self.pending == 0 {
            shutdown.stop_input(self.index);
        }
        if self.stage == Stage::InputStopped && shutdown.has_all_input_stopped() {
            let goal = self.delivery.now();
            while !self.delivery.catch_up_to(goal) {
                self.keep_budget();
            }
            self.now = Instant::now();
            self.bring_news();
            self.stage = Stage::Closing(self.now + CLOSING_TIME);
            for key in Vec::from_iter(self.connections.iter().map(|(key, _)| key)) {
                // It may have been waiting to be read, which it now never will be.
                self.connections[key].link.is_listed = false;
                self.start_closing_time(key);
                // A write dismisses it, unless it has yet to read from history.
                self.delivery.settle(key);
                self.write(key);
            }
        }
        matches!(self.stage, Stage::Closing(_)) && self.connections.is_empty()
    }
}
