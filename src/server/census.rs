//! Finding connections on every event loop, to describe or to close them.
//!
//! A connection belongs to its loop, so each loop is asked and the asker waits. While it waits it
//! answers others' inquiries, so two that ask at once do not wait for each other.

use super::client::{Client, Identity};
use super::connection::{Connection, Phase};
use super::fanout::{Fanout, Loss};
use super::shared::Mail;
use slab::Slab;
use std::cmp::Reverse;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// A loop can be held up by a callback in the host program.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Description {
    pub(super) id: u64,
    pub(super) identity: Identity,
    pub(super) peer: String,
    pub(super) local: String,
    pub(super) fd: RawFd,
    pub(super) age: Duration,
    pub(super) idle: Duration,
    pub(super) waiting: bool,
    /// Bytes that it has yet to be sent.
    pub(super) lag: usize,
}

type Filter = dyn Fn(&Description) -> bool + Send + Sync;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    List,
    Close,
    /// Looks only at so many of each loop's connections: those that are furthest behind.
    Slowest(usize),
}

#[derive(Clone)]
pub(super) struct Inquiry {
    filter: Arc<Filter>,
    purpose: Purpose,
    asker: u64,
    answers: mpsc::Sender<Vec<Description>>,
}

impl Inquiry {
    pub(super) fn answer(self, connections: &Slab<Connection>, fanout: &mut Fanout) {
        let mut found = Vec::new();
        let open = connections.iter().filter(|(_, connection)| connection.phase == Phase::Open);
        let mut candidates: Vec<_> = open.collect();
        if let Purpose::Slowest(count) = self.purpose {
            candidates.retain(|&(key, _)| fanout.has_output(key));
            candidates.sort_by_cached_key(|&(key, _)| Reverse(fanout.lag(key)));
            candidates.truncate(count);
        }
        for (key, connection) in candidates {
            let description = describe(connection, fanout.lag(key));
            if (self.filter)(&description) {
                // The asker is still owed its reply.
                if self.purpose == Purpose::Close && connection.id != self.asker {
                    fanout.cut_short(key, Loss::Killed);
                }
                found.push(description);
            }
        }
        let _ = self.answers.send(found);
    }
}

fn describe(connection: &Connection, lag: usize) -> Description {
    Description {
        id: connection.id,
        identity: connection.identity.clone(),
        peer: connection.wire.peer(),
        local: connection.wire.local(),
        fd: connection.wire.socket.as_raw_fd(),
        age: connection.opened.elapsed(),
        idle: connection.active.elapsed(),
        waiting: connection.wait.is_some(),
        lag,
    }
}

impl Client<'_> {
    pub(super) fn describe(&self) -> Description {
        describe(&self.connections[self.key], self.fanout.lag(self.key))
    }

    /// The connections that pass `filter`, by id. Only an admin finds others than itself. Fails if a loop does not answer.
    pub(super) fn find(
        &mut self,
        purpose: Purpose,
        filter: impl Fn(&Description) -> bool + Send + Sync + 'static,
    ) -> Option<Vec<Description>> {
        if !self.rights().is_admin {
            let found = Vec::from_iter(Some(self.describe()).filter(filter));
            self.closing |= purpose == Purpose::Close && !found.is_empty();
            return Some(found);
        }
        let (answers, received) = mpsc::channel();
        let inquiry = Inquiry { filter: Arc::new(filter), purpose, asker: self.id(), answers };
        self.server.doors.iter().for_each(|door| door.send(Mail::Inquiry(inquiry.clone())));
        let (started, mut found, mut missing) = (Instant::now(), Vec::new(), self.server.doors.len());
        while missing > 0 {
            let own: Vec<_> =
                self.server.doors[self.index].mail().extract_if(.., |mail| matches!(mail, Mail::Inquiry(_))).collect();
            for mail in own {
                if let Mail::Inquiry(inquiry) = mail {
                    inquiry.answer(self.connections, self.fanout);
                }
            }
            match received.recv_timeout(Duration::from_micros(200)) {
                Ok(more) => {
                    found.extend(more);
                    missing -= 1;
                }
                Err(_) if started.elapsed() > PATIENCE => return None,
                Err(_) => {}
            }
        }
        found.sort_by_key(|description| description.id);
        self.closing |= purpose == Purpose::Close && found.iter().any(|description| description.id == inquiry.asker);
        Some(found)
    }
}
