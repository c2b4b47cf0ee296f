//! How connections begin and end, and the times that they are waiting for.

use super::{EventLoop, Stage};
use crate::engine::sys;
use crate::server::backplane;
use crate::server::connection::{Connection, Held, Phase, Timer};
use crate::server::failure::{Failure, Status};
use crate::server::fanout::Loss;
use crate::server::listener::{Acceptor, Arrival};
use crate::server::liveness::{LONGEST_SILENCE, LOOK_AFTER};
use crate::server::protocol::Cue;
use crate::server::shared::Mail;
use crate::server::wire::{Quiet, Wire};
use mio::unix::SourceFd;
use mio::{Interest, Token};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long a closing connection may leave its last bytes untaken. A server has as long to stop.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// No event says that a peer has acknowledged everything.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

impl EventLoop {
    pub(super) fn keep_time(&mut self) {
        while let Some(&(_, key, timer)) = self.deadlines.first().filter(|first| first.0 <= self.now) {
            self.set_deadline(key, timer, None);
            let connection = &self.connections[key];
            match (timer, connection.phase, self.stage) {
                (Timer::Expiry, ..) => {
                    let is_token = connection.rights.is_authenticated;
                    let cause = if is_token { "the token has expired" } else { "no credentials came in time" };
                    self.dismiss(key, Some(&Status::Unauthenticated.because(cause)));
                }
                (Timer::Errand, ..) => self.end_errand(key, None, &Err(backplane::in_doubt())),
                (Timer::Liveness, ..) => {
                    let wire = &connection.wire;
                    if sys::has_unacknowledged(&wire.socket) && !wire.break_if_vanished(LONGEST_SILENCE) {
                        self.set_deadline(key, timer, Some(self.now + LOOK_AFTER));
                    }
                }
                (_, Phase::Open, _) => self.interrupt(key, Cue::Alarm),
                (_, Phase::Lingering, Stage::Closing(_)) => self.linger(key),
                // A slow link is still taking a long reply.
                (_, Phase::Draining, Stage::Serving) if self.now < connection.written + CLOSING_TIME => {
                    self.set_deadline(key, timer, Some(connection.written + CLOSING_TIME))
                }
                _ => self.close(key),
            }
        }
        self.acceptor.accept(self.now).into_iter().for_each(|arrival| self.deal(arrival));
    }

    pub(super) fn set_deadline(&mut self, key: usize, timer: Timer, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.connections[key].deadlines[timer as usize], deadline) {
            self.deadlines.remove(&(old, key, timer));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key, timer)));
    }

    /// Gives a new connection to the loop whose turn it is.
    fn deal(&mut self, arrival: Arrival) {
        if self.server.open.load(Relaxed) >= self.server.max_connections {
            self.counters().turned_away.add(1);
            log_limited!(Warn, "refused a connection, because as many are open as --max-connections allows");
            if !arrival.has_tls {
                let _ = Quiet(&arrival.socket).write(&arrival.protocol.no_room());
            }
            return;
        }
        self.server.open.fetch_add(1, Relaxed);
        let id = self.server.accepted.fetch_add(1, Relaxed) + 1;
        match id as usize % self.server.doors.len() {
            own if own == self.index => self.adopt(arrival, id),
            other => self.server.doors[other].send(Mail::Connection(arrival, id)),
        }
    }

    pub(super) fn adopt(&mut self, arrival: Arrival, id: u64) {
        if let Err(error) = self.try_adopt(arrival, id) {
            self.server.open.fetch_sub(1, Relaxed);
            log_limited!(Warn, "cannot serve a new connection: {error}");
        }
    }

    fn try_adopt(&mut self, Arrival { socket, protocol, has_tls }: Arrival, id: u64) -> io::Result<()> {
        if self.stage != Stage::Serving {
            return Ok(());
        }
        let tls =
            self.server.certificate.as_ref().filter(|_| has_tls).map(|certificate| certificate.begin()).transpose()?;
        let (key, interest) = (self.connections.vacant_key(), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(key), interest)?;
        let rights = Arc::clone(&self.server.access.anyones);
        let end = rights.end(self.now, self.server.options.request_timeout);
        self.fanout.add_client(self.connections.insert(Connection::new(
            Wire::new(socket, tls),
            protocol,
            id,
            rights,
            self.now,
        )));
        self.set_deadline(key, Timer::Expiry, end);
        self.count();
        self.give_turn(key, Cue::Opened);
        self.write(key);
        Ok(())
    }

    pub(super) fn drop_client(&mut self, key: usize, loss: Loss) {
        let Some(connection) = self.connections.get(key).filter(|connection| connection.phase == Phase::Open) else {
            return;
        };
        let reason = match loss {
            Loss::Evicted => Some("messages were evicted before they could be sent; raise --max-memory"),
            Loss::TooFarBehind => Some("it is further behind than --max-lag allows"),
            Loss::Killed | Loss::ByTheBackplane => None,
        };
        if let Some(reason) = reason {
            self.counters().slow_subscribers.add(1);
            log_limited!(Warn, "closing {}: {reason}", connection.wire.peer());
        }
        self.begin_closing(key);
        self.write(key);
    }

    /// Lets a session say why, and begins to close its connection. That may be gone on return.
    pub(super) fn dismiss(&mut self, key: usize, reason: Option<&Failure>) {
        // It ends a wait, which must not be counted again.
        self.waiting -= usize::from(self.connections[key].wait.take().is_some());
        self.give_turn(key, Cue::Ending(reason));
        self.begin_closing(key);
        self.write(key);
    }

    pub(super) fn begin_closing(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.phase == Phase::Open {
            (connection.phase, connection.session, connection.unused, connection.unfinished) =
                (Phase::Draining, None, Vec::new(), false);
            self.waiting -= usize::from(connection.wait.take().is_some());
            self.count_input(key);
            self.fanout.leave_all(key);
            self.set_deadline(key, Timer::Expiry, None);
            self.set_deadline(key, Timer::Alarm, Some(self.now + CLOSING_TIME));
        }
    }

    /// For a connection that has been sent everything. A server that is stopping waits only until
    /// that has arrived, because an idle client may never close.
    pub(super) fn linger(&mut self, key: usize) {
        let connection = &self.connections[key];
        match self.stage {
            _ if connection.at_end => self.close(key),
            Stage::Closing(end)
                if self.now < end && (connection.readable || sys::has_unacknowledged(&connection.wire.socket)) =>
            {
                self.set_deadline(key, Timer::Alarm, Some(self.now + LOOK_AGAIN))
            }
            Stage::Closing(_) => self.close(key),
            _ => {}
        }
    }

    /// The connection must have begun closing.
    pub(super) fn close(&mut self, key: usize) {
        for timer in [Timer::Alarm, Timer::Errand, Timer::Liveness] {
            self.set_deadline(key, timer, None);
        }
        let connection = self.connections.remove(key);
        self.errands.out -= usize::from(connection.errand.is_some());
        self.budget.replace(key, connection.held, Held::default());
        self.server.open.fetch_sub(1, Relaxed);
        // A forked child of the host may share the socket, so closing alone might not unregister it.
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.wire.socket.as_raw_fd()));
        self.fanout.remove_client(key);
    }

    /// Takes the loop through stopping. Subscribers are closed only once no loop can acknowledge
    /// another publish, so they get all that was.
    pub(super) fn has_stopped(&mut self) -> bool {
        if self.stage == Stage::Serving && self.server.stopping.load(SeqCst) {
            (self.stage, self.acceptor) = (Stage::Deaf, Acceptor::default());
        }
        if self.stage == Stage::Deaf && self.errands.out == 0 && !self.server.deaf[self.index].load(SeqCst) {
            self.server.go_deaf(self.index);
        }
        if self.stage == Stage::Deaf && self.server.is_deaf() {
            self.now = Instant::now();
            self.stage = Stage::Closing(self.now + CLOSING_TIME);
            self.fanout.catch_up();
            for key in self.connections.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                // It may have been waiting to be read, which it now never will be.
                self.connections[key].listed = false;
                self.dismiss(key, None);
            }
        }
        matches!(self.stage, Stage::Closing(_)) && self.connections.is_empty()
    }
}
