//! Answers queries about this loop's connections, a few connections in each turn.

use super::EventLoop;
use super::mailbox::{Address, Mail, Mailbox};
use crate::server::session::{Answer, ConnectionQuery, Description, Purpose};
use std::cmp::Reverse;
use std::sync::{Arc, Mutex, PoisonError};

/// Describing one takes two system calls.
const CONNECTIONS_PER_TURN: usize = 128;

/// A query that all loops work on. The last to finish sends the answer.
pub(crate) struct Gathering {
    query: ConnectionQuery,
    /// How many loops have yet to finish, and what the others have found.
    found: Mutex<(usize, Vec<Description>)>,
    mailbox: Arc<Mailbox>,
    address: Address,
}

impl Gathering {
    pub(super) fn new(query: ConnectionQuery, loops: usize, mailbox: Arc<Mailbox>, address: Address) -> Arc<Self> {
        Arc::new(Self { query, found: (loops, Vec::new()).into(), mailbox, address })
    }

    fn add(&self, more: Vec<Description>) {
        let (missing, found) = &mut *self.found.lock().unwrap_or_else(PoisonError::into_inner);
        found.extend(more);
        *missing -= 1;
        if *missing == 0 {
            self.mailbox.send(Mail::Answer(self.address, Answer::Connections(std::mem::take(found))));
        }
    }
}

/// One loop's part of a gathering.
pub(super) struct Search {
    gathering: Arc<Gathering>,
    /// The keys that are left to look at, each with its connection's id.
    left: Vec<(usize, u64)>,
    found: Vec<Description>,
}

impl EventLoop {
    pub(super) fn begin_search(&mut self, gathering: Arc<Gathering>) {
        let others = self.connections.iter().map(|(key, connection)| (key, connection.peer.id()));
        let mut left = Vec::from_iter(others.filter(|&(_, id)| id != gathering.query.asker));
        if let Purpose::Slowest(count) = gathering.query.purpose {
            left.retain(|&(key, _)| self.delivery.lag(key) > 0);
            left.sort_by_cached_key(|&(key, _)| Reverse(self.delivery.lag(key)));
            left.truncate(count);
        }
        self.searches.push_back(Search { gathering, left, found: Vec::new() });
    }

    pub(super) fn continue_search(&mut self) {
        let Some(mut search) = self.searches.pop_front() else { return };
        let query = &search.gathering.query;
        for (key, id) in search.left.drain(search.left.len().saturating_sub(CONNECTIONS_PER_TURN)..) {
            let Some(connection) = self.connections.get(key).filter(|it| it.is_open() && it.peer.id() == id) else {
                continue;
            };
            let description = Description::new(&connection.peer, &connection.link, &self.delivery, key);
            if (query.filter)(&description) {
                search.found.push(description);
                if query.purpose == Purpose::Close {
                    self.delivery.leave_all(key);
                    self.begin_closing(key);
                    self.write(key);
                }
            }
        }
        if search.left.is_empty() { search.gathering.add(search.found) } else { self.searches.push_back(search) }
    }
}
