//! How connections begin and end, and the times that they are waiting for.

use super::EventLoop;
use crate::server::connection::{Connection, Phase};
use crate::server::fanout::Loss;
use crate::server::listener::Acceptor;
use crate::server::protocol::{Cue, Protocol};
use crate::server::shared::Mail;
use crate::server::wire::Wire;
use mio::unix::SourceFd;
use mio::{Interest, Token};
use socket2::Socket;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

/// How long a closing connection may leave its last bytes untaken.
const CLOSING_TIME: Duration = Duration::from_secs(5);

impl EventLoop {
    pub(super) fn keep_time(&mut self) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|first| first.0 <= self.now) {
            let connection = &self.connections[key];
            match connection.phase {
                Phase::Open => self.interrupt(key, Cue::Alarm),
                // A slow link is still taking a long reply.
                Phase::Draining if !self.stopping && self.now < connection.written + CLOSING_TIME => {
                    self.set_deadline(key, Some(connection.written + CLOSING_TIME))
                }
                _ => self.close(key),
            }
        }
        for (socket, protocol) in self.acceptor.accept(self.now) {
            let id = self.server.accepted.fetch_add(1, Relaxed) + 1;
            match id as usize % self.server.doors.len() {
                own if own == self.index => self.adopt(socket, protocol, id),
                other => self.server.doors[other].send(Mail::Connection { socket, protocol, id }),
            }
        }
    }

    pub(super) fn set_deadline(&mut self, key: usize, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.connections[key].deadline, deadline) {
            self.deadlines.remove(&(old, key));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, key)));
    }

    pub(super) fn adopt(&mut self, socket: Socket, protocol: Protocol, id: u64) {
        if self.stopping {
            return;
        }
        let (key, interest) = (self.connections.vacant_key(), Interest::READABLE | Interest::WRITABLE);
        if let Err(error) = self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(key), interest) {
            return log::warn!("cannot serve a new connection: {error}");
        }
        self.fanout.add_client(self.connections.insert(Connection::new(Wire::new(socket), protocol, id, self.now)));
        self.count();
        self.give_turn(key, Cue::Opened);
        self.write(key);
    }

    pub(super) fn drop_client(&mut self, key: usize, loss: Loss) {
        let Some(connection) = self.connections.get(key).filter(|connection| connection.phase == Phase::Open) else {
            return;
        };
        let reason = match loss {
            Loss::Evicted => Some("messages were evicted before they could be sent; raise --max-memory"),
            Loss::TooFarBehind => Some("it is further behind than --max-lag allows"),
            Loss::Killed => None,
        };
        if let Some(reason) = reason {
            self.counters().slow_subscribers.add(1);
            log::warn!("closing {}: {reason}", connection.wire.peer());
        }
        self.begin_closing(key);
        self.write(key);
    }

    pub(super) fn begin_closing(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.phase == Phase::Open {
            (connection.phase, connection.session, connection.unused, connection.unfinished) =
                (Phase::Draining, None, Vec::new(), false);
            self.waiting -= usize::from(connection.wait.take().is_some());
            self.fanout.leave_all(key);
            self.set_deadline(key, Some(self.now + CLOSING_TIME));
        }
    }

    /// The connection must have begun closing.
    pub(super) fn close(&mut self, key: usize) {
        self.set_deadline(key, None);
        let connection = self.connections.remove(key);
        // A forked child of the host may share the socket, so closing alone might not unregister it.
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.wire.socket.as_raw_fd()));
        self.fanout.remove_client(key);
    }

    /// Once the server is stopping, each connection is sent what it is owed and then closed.
    pub(super) fn has_stopped(&mut self) -> bool {
        if !self.stopping && self.server.stopping.load(SeqCst) {
            (self.stopping, self.acceptor, self.now) = (true, Acceptor::default(), Instant::now());
            self.fanout.catch_up();
            for key in self.connections.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                self.begin_closing(key);
                self.write(key);
            }
        }
        self.stopping && self.connections.is_empty()
    }
}
