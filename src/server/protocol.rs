//! What a protocol is given to work with. Protocols turn bytes into calls and back, and do no I/O.

use super::connection::{Connection, Wait};
use super::failure::Outcome;
use super::fanout::{Fanout, Order};
use super::shared::{Counters, Mail, Shared};
use super::{http, janus, redis};
use crate::{Engine, Event, Name, Namespace, Polled, Receipt, Timestamp, Token, Topic};
use slab::Slab;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Redis,
    Http,
    Janus,
}

/// One connection's protocol state.
pub(super) enum Session {
    Redis(redis::Session),
    Http(http::Session),
    Janus(janus::Session),
}

/// Why a session gets a turn.
pub(super) enum Cue<'a> {
    Opened,
    /// Input, starting with what it did not use before.
    Input(&'a [u8]),
    /// The time that it asked for has come.
    Alarm,
    /// What it was waiting for.
    News(&'a Polled),
    /// The socket has taken its replies, which it asked to hear of.
    Drained,
}

impl Session {
    pub(super) fn new(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Redis => Self::Redis(redis::Session::default()),
            Protocol::Http => Self::Http(http::Session::default()),
            Protocol::Janus => Self::Janus(janus::Session::default()),
        }
    }

    /// Returns how many bytes of input it has used.
    #[inline]
    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) -> usize {
        match self {
            Self::Redis(session) => session.act(client, cue),
            Self::Http(session) => session.act(client, cue),
            Self::Janus(session) => session.act(client, cue),
        }
    }
}

/// How a subscriber wants its messages. Those with the same topic and encoding share the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Redis(redis::Dialect),
    Janus,
    Events(http::EventFormat),
    WebSocket,
}

impl Encoding {
    pub(super) fn can_say_gap(self) -> bool {
        matches!(self, Self::Events(_) | Self::WebSocket)
    }

    #[inline]
    pub(super) fn encode(self, event: Event<'_>, to: &mut Vec<u8>) {
        match (self, event) {
            (Self::Redis(dialect), Event::Message(origin, message)) => dialect.message(origin, message, to),
            (Self::Janus, Event::Message(origin, message)) => janus::encode_message(origin, message, to),
            (Self::Redis(_) | Self::Janus, Event::Gap(..)) => unreachable!("their subscribers are closed instead"),
            (Self::Events(format), _) => format.encode(event, to),
            (Self::WebSocket, _) => http::encode_frame(event, to),
        }
    }
}

/// What others can see of a connection, in `CLIENT LIST`.
#[derive(Clone, Default)]
pub(super) struct Identity {
    pub(super) name: Box<str>,
    /// Its library's name and version.
    pub(super) library: [Box<str>; 2],
    /// To channels, patterns and shard channels.
    pub(super) subscriptions: [u32; 3],
    pub(super) last_command: &'static str,
    pub(super) database: u8,
    pub(super) dialect: redis::Dialect,
}

impl Identity {
    fn count_of(&mut self, topic: Topic<'_>) -> &mut u32 {
        &mut self.subscriptions[match topic {
            Topic::Pattern(_) => 1,
            Topic::Channel(name) => 2 * usize::from(name.namespace == Namespace::Shard),
        }]
    }
}

/// What a message costs the loops beyond its name and payload, in bytes of back-pressure.
const MESSAGE_COST: usize = 64;
/// A session lets others have a turn once it has published or replied this much, or taken this long.
const BYTES_PER_TURN: usize = 1 << 20;
const LONGEST_TURN: Duration = Duration::from_millis(1);

/// One connection, during its session's turn.
pub(super) struct Client<'a> {
    /// Which event loop this is.
    pub(super) index: usize,
    pub(super) key: usize,
    pub(super) server: &'a Shared,
    pub(super) connections: &'a mut Slab<Connection>,
    pub(super) fanout: &'a mut Fanout,
    /// Replies that are not in the outbox yet.
    pub(super) out: &'a mut Vec<u8>,
    /// Set to close the connection once its output is sent.
    pub(super) closing: bool,
    pub(super) turn: Turn,
}

/// What a session's turn has come to.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) published: usize,
    replied: usize,
    started: Option<Instant>,
    /// It stopped early, and wants another turn even without new input.
    pub(super) yielded: bool,
    /// When to give it `Cue::Alarm`, if that has changed.
    pub(super) alarm: Option<Option<Instant>>,
    /// The place that is kept for a reply which is still being made.
    kept: Option<Order>,
}

impl<'a> Client<'a> {
    pub(super) fn engine(&self) -> &'a Engine {
        &self.server.engine
    }

    pub(super) fn counters(&self) -> &'a Counters {
        &self.server.counters[self.index]
    }

    pub(super) fn id(&self) -> u64 {
        self.connections[self.key].id
    }

    #[inline]
    pub(super) fn identity(&mut self) -> &mut Identity {
        &mut self.connections[self.key].identity
    }

    /// How long ago it was last sent a message or a reply.
    pub(super) fn silence(&self) -> Duration {
        self.connections[self.key].written.elapsed()
    }

    pub(super) fn set_alarm(&mut self, after: Option<Duration>) {
        self.turn.alarm = Some(after.and_then(|after| Instant::now().checked_add(after)));
    }

    /// Asks for `Cue::Drained`.
    pub(super) fn await_drain(&mut self) {
        self.connections[self.key].awaits_drain = true;
    }

    /// Whether the session must leave the rest of its input for later.
    #[inline]
    pub(super) fn must_stop(&mut self) -> bool {
        let is_long = self.turn.started.get_or_insert_with(Instant::now).elapsed() > LONGEST_TURN;
        self.turn.yielded = is_long || self.turn.replied + self.out.len() + self.turn.published > BYTES_PER_TURN;
        self.closing || self.turn.yielded || self.connections[self.key].wait.is_some()
    }

    /// Fixes the place of the replies so far: before any message that is not yet encoded.
    pub(super) fn commit_replies(&mut self) {
        if self.turn.kept.is_none() && !self.out.is_empty() {
            let order = self.fanout.next_order();
            self.commit_at(order);
        }
    }

    fn commit_at(&mut self, order: Order) {
        self.turn.replied += self.out.len();
        self.fanout.reply(self.key, order, self.out);
        self.out.clear();
    }

    /// Keeps all that `reply` says together, ahead of any message that is encoded meanwhile.
    pub(super) fn as_one_reply(&mut self, reply: impl FnOnce(&mut Self)) {
        self.commit_replies();
        let order = *self.turn.kept.insert(self.fanout.next_order());
        reply(self);
        self.turn.kept = None;
        self.commit_at(order);
    }

    /// Puts every message that has been published before whatever is replied next.
    pub(super) fn catch_up(&mut self) {
        self.commit_replies();
        self.fanout.catch_up();
    }

    /// Checks that it may publish `len` bytes, before they have come.
    pub(super) fn check_publish(&self, channel: Name<'_>, len: usize) -> Outcome {
        let limits = self.engine().config();
        Ok(limits.check_topic(channel.into()).and(limits.check_message(len))?)
    }

    pub(super) fn publish(&mut self, channel: Name<'_>, payloads: &[&[u8]]) -> Outcome<Receipt> {
        self.turn.published +=
            payloads.iter().map(|payload| payload.len() + channel.bytes.len() + MESSAGE_COST).sum::<usize>();
        Ok(self.engine().push_batch(channel, payloads)?)
    }

    pub(super) fn publish_marked(&mut self, channel: Name<'_>, mark: u8, payload: &[u8]) -> Outcome<Timestamp> {
        self.turn.published += payload.len() + channel.bytes.len() + MESSAGE_COST;
        Ok(self.engine().push_marked(channel, mark, payload)?)
    }

    pub(super) fn poll(&self, channel: &[u8], since: Timestamp, limit: usize) -> Outcome<Polled> {
        Ok(self.engine().poll(channel, since, limit)?)
    }

    /// Checks that it may subscribe to `topic`, after `others` that it is about to.
    pub(super) fn admit(&mut self, topic: Topic<'_>, _others: usize) -> Outcome {
        Ok(self.engine().config().check_topic(topic)?)
    }

    /// Subscribes from now on.
    pub(super) fn subscribe(&mut self, topic: Topic<'_>, encoding: Encoding) -> Outcome {
        self.subscribe_after(&[(topic, 0)], encoding).map(drop)
    }

    /// Subscribes to all at one moment, which for each channel is no earlier than the cursor beside it.
    /// Returns the cursors of that moment.
    pub(super) fn subscribe_after(
        &mut self,
        topics: &[(Topic<'_>, Timestamp)],
        encoding: Encoding,
    ) -> Outcome<Vec<Timestamp>> {
        topics.iter().try_for_each(|&(topic, _)| self.admit(topic, 0))?;
        self.commit_replies();
        let new: Vec<_> = topics.iter().filter(|(topic, _)| self.token(*topic).is_none()).collect();
        let starts = self.fanout.subscribe(self.key, topics, encoding)?;
        new.iter().for_each(|(topic, _)| *self.identity().count_of(*topic) += 1);
        Ok(starts)
    }

    /// Its subscription to `topic`, if it has one.
    pub(super) fn token(&self, topic: Topic<'_>) -> Option<Token> {
        self.fanout.token(self.key, topic)
    }

    pub(super) fn stamper(&mut self) -> &mut Option<Box<http::Stamper>> {
        &mut self.connections[self.key].wire.stamper
    }

    pub(super) fn unsubscribe(&mut self, topic: Topic<'_>) {
        self.commit_replies();
        if self.fanout.unsubscribe(self.key, topic) {
            *self.identity().count_of(topic) -= 1;
        }
    }

    /// A fresh cursor for a channel that it subscribes to, after all that comes before the next reply.
    pub(super) fn cursor(&mut self, channel: &[u8]) -> Option<Timestamp> {
        let token = self.token(channel.into())?;
        self.fanout.reader.cursor(token)
    }

    /// The names or globs of this connection's topics for which `keep` holds.
    pub(super) fn topics(&self, keep: impl Fn(Topic<'_>) -> bool) -> Vec<Vec<u8>> {
        let topics = self.fanout.tokens(self.key).into_iter().filter_map(|token| self.fanout.reader.topic(token));
        topics.filter(|&topic| keep(topic)).map(|topic| topic.bytes().into()).collect()
    }

    /// Takes no input until the session's next `Cue::News` or `Cue::Alarm`.
    pub(super) fn wait(&mut self, channel: Name<'_>, since: Timestamp, limit: usize, timeout: Duration) -> Outcome {
        static WAITS: AtomicU64 = AtomicU64::new(0);
        let (door, key, number) = (Arc::clone(&self.server.doors[self.index]), self.key, WAITS.fetch_add(1, Relaxed));
        let tell = move |polled: &Polled| door.send(Mail::News { key, wait: number, polled: polled.clone() });
        let waiter = self.engine().wait(channel, since, limit, tell)?;
        self.connections[key].wait = Some(Wait { number, _waiter: waiter });
        self.set_alarm(Some(timeout));
        Ok(())
    }
}
