//! One event loop's subscribers. It does no I/O.
//!
//! The loop is one reader of the engine. Each message is encoded once into its topic's
//! [feed](feed), for each encoding in use. Only the subscribers that had caught up are touched: they
//! get a cursor and join the queue of connections to write to. Those that were behind already will
//! find the message when their turn comes, so the work per message falls as the load rises.

mod feed;
mod outbox;
mod pump;

use super::protocol::Encoding;
use crate::{Engine, NOW, Reader, Result, Timestamp, Token, Topic};
use feed::Feed;
use foldhash::{HashMap, HashSet};
use outbox::{Outbox, Pending, Reason, Scratch};
use slab::Slab;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::rc::Rc;

pub(super) use feed::{Order, footprint};

pub(super) struct Fanout {
    pub(super) reader: Reader,
    /// By token.
    topics: Vec<Vec<Audience>>,
    subscriptions: Slab<Subscription>,
    /// Topics that a client is about to join.
    joining: Vec<Token>,
    /// By connection key.
    clients: Vec<Client>,
    /// Connections with something to write and a socket that may take it.
    pub(super) queue: VecDeque<usize>,
    order: Order,
    /// The topic whose frames have `order`.
    ordered: Option<Token>,
    /// Bytes of payload ever encoded, with an allowance for each frame.
    pub(super) encoded: u64,
    /// Messages encoded, times their subscribers, that have yet to be counted.
    pub(super) deliveries: usize,
    /// Connections whose subscriptions have been ended without a word, so that they must be closed.
    pub(super) cut_off: Vec<(usize, Loss)>,
    /// Connections whose sockets are full.
    blocked: HashSet<usize>,
    /// How many clients have a subscription.
    pub(super) subscribed: usize,
    /// The summed `glob_cost` of its patterns.
    pub(super) pattern_cost: usize,
    max_lag: usize,
    /// `encoded` when lags were last checked.
    lags_checked: u64,
    /// The latest loss by the backplane that has closed subscribers.
    lost_before: Timestamp,
    scratch: Scratch,
}

#[derive(Clone, Copy)]
pub(super) enum Loss {
    Evicted,
    ByTheBackplane,
    TooFarBehind,
    Killed,
}

/// The subscribers of one topic that share an encoding.
struct Audience {
    encoding: Encoding,
    feed: Rc<Feed>,
    members: usize,
    caught_up: Vec<usize>,
}

struct Subscription {
    client: usize,
    token: Token,
    encoding: Encoding,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    /// Its index in its audience's `caught_up`.
    CaughtUp(usize),
    /// Its index in its client's `outbox.pending`.
    Behind(usize),
}

#[derive(Default)]
struct Client {
    outbox: Outbox,
    subscriptions: HashMap<Token, usize>,
    queued: bool,
    blocked: bool,
    /// Its output waits for a reply that comes before some of it.
    held: bool,
    /// It gets nothing more, not even a reply: that would hide what it has missed.
    cut_short: bool,
}

impl Client {
    #[inline]
    fn enqueue(&mut self, key: usize, queue: &mut VecDeque<usize>) {
        if !self.queued && !self.blocked && !self.held && !self.outbox.pending.is_empty() {
            self.queued = true;
            queue.push_back(key);
        }
    }
}

fn audience(audiences: &mut Vec<Audience>, encoding: Encoding) -> &mut Audience {
    let index = audiences.iter().position(|audience| audience.encoding == encoding).unwrap_or_else(|| {
        audiences.reserve_exact(1);
        audiences.push(Audience { encoding, feed: Rc::default(), members: 0, caught_up: Vec::new() });
        audiences.len() - 1
    });
    &mut audiences[index]
}

fn cost(topic: Topic<'_>) -> usize {
    if let Topic::Pattern(glob) = topic { crate::glob_cost(glob) } else { 0 }
}

impl Fanout {
    pub(super) fn new(engine: &Engine, max_lag: usize) -> Self {
        Self {
            reader: engine.reader(),
            topics: Vec::new(),
            subscriptions: Slab::new(),
            joining: Vec::new(),
            clients: Vec::new(),
            queue: VecDeque::new(),
            order: 0,
            ordered: None,
            encoded: 0,
            deliveries: 0,
            cut_off: Vec::new(),
            blocked: HashSet::default(),
            subscribed: 0,
            pattern_cost: 0,
            max_lag,
            lags_checked: 0,
            lost_before: engine.lost_before(),
            scratch: Scratch::default(),
        }
    }

    pub(super) fn add_client(&mut self, key: usize) {
        if self.clients.len() <= key {
            self.clients.resize_with(key + 1, Client::default);
        }
    }

    pub(super) fn remove_client(&mut self, key: usize) {
        self.leave_all(key);
        self.blocked.remove(&key);
        self.cut_off.retain(|client| client.0 != key);
        // Its key may still be in the queue, and must not get there twice for the next owner.
        self.clients[key] = Client { queued: self.clients[key].queued, ..Client::default() };
    }

    /// See `Client::subscribe_after`.
    pub(super) fn subscribe(
        &mut self,
        client: usize,
        topics: &[(Topic<'_>, Timestamp)],
        encoding: Encoding,
    ) -> Result<Vec<Timestamp>> {
        let mut tokens = Vec::new();
        let followed = topics.iter().try_for_each(|&(topic, _)| {
            let added_cost = Some(cost(topic)).filter(|&cost| cost > 0 && self.reader.find(topic).is_none());
            let token = self.reader.subscribe(topic, NOW)?;
            self.pattern_cost += added_cost.unwrap_or(0);
            self.topics.resize_with(self.topics.len().max(token.0 + 1), Vec::new);
            // Nobody is counted before they are sure to be reached.
            self.reader.set_weight(token, self.members(token));
            tokens.push(token);
            Ok(())
        });
        let starts = followed.map(|()| self.join_after(client, &tokens, topics, encoding));
        tokens.into_iter().for_each(|token| self.recount(token));
        if self.clients[client].cut_short {
            self.leave_all(client);
        }
        starts
    }

    fn join_after(
        &mut self,
        client: usize,
        tokens: &[Token],
        topics: &[(Topic<'_>, Timestamp)],
        encoding: Encoding,
    ) -> Vec<Timestamp> {
        // Members that a gap cuts off meanwhile must not take the topics with them.
        self.joining = tokens.into();
        let starts = loop {
            self.catch_up();
            let start = |(&token, &(topic, least))| match topic {
                Topic::Pattern(_) => Some(0),
                Topic::Channel(_) => self.reader.cursor(token).filter(|&cursor| cursor >= least),
            };
            if let Some(starts) = tokens.iter().zip(topics).map(start).collect() {
                break starts;
            }
        };
        for token in std::mem::take(&mut self.joining) {
            if !self.clients[client].subscriptions.contains_key(&token) {
                self.join(client, token, encoding);
            }
        }
        starts
    }

    pub(super) fn token(&self, client: usize, topic: Topic<'_>) -> Option<Token> {
        self.reader.find(topic).filter(|token| self.clients[client].subscriptions.contains_key(token))
    }

    /// Returns whether there was a subscription. It still gets what a publisher was told it would.
    pub(super) fn unsubscribe(&mut self, client: usize, topic: Topic<'_>) -> bool {
        let Some(token) = self.token(client, topic) else { return false };
        self.reader.set_weight(token, self.members(token) - 1);
        self.catch_up();
        self.leave(client, token);
        self.recount(token);
        true
    }

    /// Ends a client's subscriptions at once. What was encoded for it is still sent.
    pub(super) fn leave_all(&mut self, client: usize) {
        for token in self.tokens(client) {
            self.leave(client, token);
            self.recount(token);
        }
    }

    pub(super) fn change_encoding(&mut self, client: usize, encoding: Encoding) {
        for token in self.tokens(client) {
            self.leave(client, token);
            self.join(client, token, encoding);
        }
    }

    pub(super) fn tokens(&self, client: usize) -> Vec<Token> {
        self.clients[client].subscriptions.keys().copied().collect()
    }

    fn members(&self, token: Token) -> usize {
        self.topics[token.0].iter().map(|audience| audience.members).sum()
    }

    fn recount(&mut self, token: Token) {
        match self.members(token) {
            0 if !self.joining.contains(&token) => {
                self.pattern_cost -= self.reader.topic(token).map_or(0, cost);
                self.reader.unsubscribe(token);
            }
            members => self.reader.set_weight(token, members),
        }
    }

    fn join(&mut self, client: usize, token: Token, encoding: Encoding) {
        let audience = audience(&mut self.topics[token.0], encoding);
        let place = Place::CaughtUp(audience.caught_up.len());
        let subscription = self.subscriptions.insert(Subscription { client, token, encoding, place });
        audience.members += 1;
        audience.caught_up.push(subscription);
        self.subscribed += usize::from(self.clients[client].subscriptions.is_empty());
        self.clients[client].subscriptions.insert(token, subscription);
    }

    fn leave(&mut self, client: usize, token: Token) {
        let client = &mut self.clients[client];
        let Some(subscription) = client.subscriptions.remove(&token) else { return };
        self.subscribed -= usize::from(client.subscriptions.is_empty());
        let Subscription { encoding, place, .. } = self.subscriptions.remove(subscription);
        let audience = audience(&mut self.topics[token.0], encoding);
        audience.members -= 1;
        match place {
            Place::CaughtUp(index) => {
                audience.caught_up.swap_remove(index);
                if let Some(&moved) = audience.caught_up.get(index) {
                    self.subscriptions[moved].place = place;
                }
            }
            Place::Behind(index) => {
                let Pending { cursor, reason } = &mut client.outbox.pending[index];
                cursor.detach(cursor.lag());
                *reason = Reason::Remainder;
            }
        }
        self.topics[token.0].retain(|audience| audience.members > 0);
        self.ordered = None;
    }

    /// A place after everything that has been encoded so far, and before everything else.
    pub(super) fn next_order(&mut self) -> Order {
        (self.order, self.ordered) = (self.order + 1, None);
        self.order
    }

    pub(super) fn reply(&mut self, client: usize, order: Order, reply: &mut Vec<u8>) {
        if !reply.is_empty() && !self.clients[client].cut_short {
            self.clients[client].outbox.add_reply(order, reply);
        }
    }

    pub(super) fn has_output(&self, client: usize) -> bool {
        !self.clients[client].outbox.pending.is_empty()
    }

    /// Bytes that a client has yet to be sent.
    pub(super) fn lag(&self, client: usize) -> usize {
        self.clients[client].outbox.lag()
    }

    /// Those of them that are replies.
    pub(super) fn reply_lag(&self, client: usize) -> usize {
        self.clients[client].outbox.reply_lag()
    }

    /// Gives up all of a client's output but the frames that are partly written.
    pub(super) fn cut_short(&mut self, client: usize, loss: Loss) {
        self.clients[client].cut_short = true;
        self.cut_off.push((client, loss));
        self.leave_all(client);
        self.clients[client].outbox.cut_short();
    }

    /// Gives up all of a client's output, now and later, because its socket takes none.
    pub(super) fn abandon(&mut self, client: usize) {
        self.leave_all(client);
        (self.clients[client].outbox, self.clients[client].cut_short) = (Outbox::default(), true);
    }

    pub(super) fn next_in_queue(&mut self) -> Option<usize> {
        self.queue.pop_front().inspect(|&client| self.clients[client].queued = false)
    }

    pub(super) fn unblock(&mut self, key: usize) {
        if std::mem::take(&mut self.clients[key].blocked) {
            self.blocked.remove(&key);
        }
        self.enqueue(key);
    }

    pub(super) fn hold(&mut self, key: usize, held: bool) {
        self.clients[key].held = held;
    }

    /// Has the sweep write to a client, if it has output.
    pub(super) fn enqueue(&mut self, key: usize) {
        self.clients[key].enqueue(key, &mut self.queue);
    }

    /// Makes one write to a client, if it has output and is not blocked. Queues it if more is left.
    pub(super) fn write(
        &mut self,
        key: usize,
        write: impl FnOnce(&[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let client = &mut self.clients[key];
        if client.blocked || client.held || client.outbox.pending.is_empty() {
            return Ok(0);
        }
        let written = match client.outbox.write(&mut self.scratch, write) {
            Ok(written) => written,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                client.blocked = true;
                self.blocked.insert(key);
                return Ok(0);
            }
            Err(error) => return Err(error),
        };
        client.outbox.drop_finished(|key, index| {
            let subscription = &mut self.subscriptions[key];
            subscription.place = index.map_or_else(
                || {
                    let caught_up =
                        &mut audience(&mut self.topics[subscription.token.0], subscription.encoding).caught_up;
                    caught_up.push(key);
                    Place::CaughtUp(caught_up.len() - 1)
                },
                Place::Behind,
            );
        });
        client.enqueue(key, &mut self.queue);
        Ok(written)
    }
}
