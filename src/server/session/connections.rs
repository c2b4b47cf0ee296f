//! Finding connections, to describe or to close them. Each belongs to its event loop, so every loop is asked.

use super::{Answer, Identity, Peer, Request, Session, Transport, Wait};
use crate::server::delivery::{Counts, Delivery};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

/// A loop can be held up by a callback in the host program.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Description {
    pub(crate) id: u64,
    pub(crate) identity: Identity,
    pub(crate) subscriptions: Counts,
    pub(crate) peer: String,
    pub(crate) local: String,
    pub(crate) fd: RawFd,
    pub(crate) age: Duration,
    pub(crate) idle: Duration,
    pub(crate) is_polling: bool,
    /// Bytes that it has yet to be sent.
    pub(crate) lag: usize,
}

impl Description {
    pub(crate) fn new(peer: &Peer, transport: &dyn Transport, delivery: &Delivery, key: usize) -> Self {
        Self {
            id: peer.id(),
            identity: peer.identity.clone(),
            subscriptions: delivery.counts(key),
            peer: transport.peer_address(),
            local: transport.local_address(),
            fd: transport.descriptor(),
            age: transport.age(),
            idle: transport.idle(),
            is_polling: peer.wait == Wait::Poll,
            lag: delivery.lag(key),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    List,
    Close,
    /// Looks only at so many of each loop's connections: those that are furthest behind.
    Slowest(usize),
}

#[derive(Clone)]
pub(crate) struct ConnectionQuery {
    pub(crate) filter: Arc<dyn Fn(&Description) -> bool + Send + Sync>,
    pub(crate) purpose: Purpose,
    /// The id of the connection that asks. It looks at itself, and so is left out.
    pub(crate) asker: u64,
}

impl Session<'_> {
    pub(crate) fn describe(&self) -> Description {
        Description::new(self.peer, self.transport, self.delivery, self.key)
    }

    /// Has `reply` write the next reply from the connections that pass `filter`, by id. It gets `None` if a loop does
    /// not answer. Only an admin finds others than itself.
    pub(crate) fn find(
        &mut self,
        purpose: Purpose,
        filter: impl Fn(&Description) -> bool + Send + Sync + 'static,
        reply: impl FnOnce(Option<Vec<Description>>, &mut Vec<u8>) + 'static,
    ) {
        let own = Some(self.describe()).filter(&filter);
        self.turn.is_closing |= purpose == Purpose::Close && own.is_some();
        if !self.rights().is_admin {
            return reply(Some(Vec::from_iter(own)), self.out);
        }
        let finish = move |_: &mut _, answer, to: &mut _| {
            let Answer::Connections(mut found) = answer else { return reply(None, to) };
            found.extend(own);
            found.sort_by_key(|description| description.id);
            reply(Some(found), to);
        };
        self.flush();
        let query = ConnectionQuery { filter: Arc::new(filter), purpose, asker: self.id() };
        self.defer(Request::Query(query), PATIENCE, 0, Box::new(finish));
    }
}
