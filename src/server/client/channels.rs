//! How a connection publishes, subscribes and polls, and the checks of its rights and limits, which every protocol calls.

use super::Client;
use crate::server::access::Rights;
use crate::server::connection::Wait;
use crate::server::failure::{Failure, Outcome, Status};
use crate::server::protocol::{Ack, Encoding};
use crate::server::shared::Mail;
use crate::server::{pressure, redis};
use crate::{NOW, Name, Polled, Push, Timestamp, Token, Topic};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// For a client that has not authenticated.
const STRANGERS_SUBSCRIPTIONS: usize = 128;
/// The most `glob_cost` of one pattern, and of all that one loop follows. Each new channel pays it
/// for each byte of its name.
const MAX_PATTERN_COST: usize = 64;
const MAX_TOTAL_COST: usize = 8192;

impl Client<'_> {
    /// Gives it the rights of a password or a token, or with neither those that anyone has.
    pub(in crate::server) fn authenticate(&mut self, proof: Option<&[u8]>) -> Outcome {
        let current = &self.connections[self.key].rights;
        let rights = self.server.access.rights(proof, current).map_err(|failure| {
            log_limited!(Warn, "refused the credentials of {}: {failure}", self.connections[self.key].wire.peer());
            self.count_refusal(failure)
        })?;
        let topics = self.fanout.tokens(self.key).into_iter().filter_map(|token| self.fanout.reader.topic(token));
        if let Some(topic) = topics.into_iter().find(|&topic| !rights.may_subscribe(topic)) {
            return Err(self.deny("keep its subscription to", topic.bytes()));
        }
        if !Arc::ptr_eq(&rights, current) {
            self.connections[self.key].rights = rights;
            self.restart_expiry();
        }
        Ok(())
    }

    /// Has the connection end with its token or, if it has no credentials, after `request_timeout`.
    pub(in crate::server) fn restart_expiry(&mut self) {
        self.turn.expiry = Some(self.rights().end(Instant::now(), self.server.options.request_timeout));
    }

    pub(in crate::server) fn clear_expiry(&mut self) {
        self.turn.expiry = Some(None);
    }

    #[cold]
    pub(in crate::server) fn count_refusal(&self, failure: Failure) -> Failure {
        self.counters().refusals.add(1);
        failure
    }

    #[cold]
    fn deny(&self, action: &str, name: &[u8]) -> Failure {
        let name = name[..name.len().min(128)].escape_ascii();
        self.count_refusal(match self.rights() {
            Rights { is_authenticated: true, .. } => {
                Status::Forbidden.because(format_args!("this client may not {action} '{name}'"))
            }
            _ => Status::Unauthenticated.because(format_args!("a password or a token is needed to {action} '{name}'")),
        })
    }

    pub(in crate::server) fn check_any_right(&self) -> Outcome {
        let refusal = || self.count_refusal(Status::Unauthenticated.because("Authentication required."));
        (!self.rights().are_none()).then_some(()).ok_or_else(refusal)
    }

    /// Checks that it may see the whole server's figures, under the name `what`.
    pub(in crate::server) fn check_admin(&self, what: &str) -> Outcome {
        self.rights().is_admin.then_some(()).ok_or_else(|| self.deny("see", what.as_bytes()))
    }

    /// Checks that it may publish `len` bytes, before they have come.
    #[inline]
    pub(in crate::server) fn check_publish(&self, channel: Name<'_>, len: usize) -> Outcome {
        let limits = self.engine().config();
        limits.check_topic(channel.into())?;
        self.rights().may_publish(channel).then_some(()).ok_or_else(|| self.deny("publish to", channel.bytes))?;
        Ok(limits.check_message(len)?)
    }

    /// Checks that it may learn of `topic`.
    pub(in crate::server) fn check_read(&self, topic: Topic<'_>) -> Outcome {
        self.engine().config().check_topic(topic)?;
        self.rights().may_subscribe(topic).then_some(()).ok_or_else(|| self.deny("subscribe to", topic.bytes()))
    }

    /// Checks that matching `glob` is not too much work, and returns its cost.
    pub(in crate::server) fn check_glob(&self, glob: &[u8]) -> Outcome<usize> {
        self.engine().config().check_topic(Topic::Pattern(glob))?;
        let (cost, most) = (crate::glob_cost(glob), if self.rights().is_authenticated { MAX_PATTERN_COST } else { 0 });
        let limit = format_args!(
            "the pattern is too costly: a part between stars that has ?, [ or \\ may be {most} bytes long"
        );
        (cost <= most).then_some(cost).ok_or_else(|| self.count_refusal(Status::TooMany.because(limit)))
    }

    pub(in crate::server) fn most_subscriptions(&self) -> usize {
        self.server.options.max_subscriptions.min(if self.rights().is_authenticated {
            usize::MAX
        } else {
            STRANGERS_SUBSCRIPTIONS
        })
    }

    /// Checks that it may subscribe to `topic`, after `others` that it is about to.
    pub(in crate::server) fn admit(&mut self, topic: Topic<'_>, others: usize) -> Outcome {
        self.check_read(topic)?;
        self.check_cursor(NOW)?;
        let cost = if let Topic::Pattern(glob) = topic { self.check_glob(glob)? } else { 0 };
        let most = self.most_subscriptions();
        let limit = if most < self.server.options.max_subscriptions {
            "a client without credentials may have"
        } else {
            "max-subscriptions allows"
        };
        let count = self.identity().subscriptions.iter().sum::<u32>() as usize + others;
        let refusal = if count >= most && self.subscription(topic).is_none() {
            format!("too many subscriptions: {limit} {most}")
        } else if self.fanout.pattern_cost + cost > MAX_TOTAL_COST && self.fanout.reader.find(topic).is_none() {
            "too many costly patterns, which have ?, [ or \\ between stars".into()
        } else {
            self.welcome();
            return Ok(());
        };
        Err(self.count_refusal(Status::TooMany.because(refusal)))
    }

    /// A client without credentials may stay, once it has found a public channel.
    fn welcome(&mut self) {
        if !self.rights().is_authenticated {
            self.clear_expiry();
        }
    }

    /// Publishes `payloads`, and has `ack` tell the outcome of each.
    #[inline]
    pub(in crate::server) fn publish(&mut self, channel: Name<'_>, mark: u8, payloads: &[&[u8]], ack: Ack) {
        let longest = payloads.iter().map(|payload| payload.len()).max().unwrap_or(0);
        let outcome = match self.check_publish(channel, longest) {
            Ok(()) if self.server.backplane.is_some() => return self.send_round(channel, mark, payloads, ack),
            Ok(()) => {
                self.engine().push_counted(channel, mark, payloads).map_err(Failure::from).map(|(receipt, stored)| {
                    self.turn.published += pressure::cost(channel, payloads, stored);
                    receipt
                })
            }
            Err(failure) => Err(failure),
        };
        ack.write(outcome.as_ref().copied(), payloads.len(), self.out);
    }

    /// Like `publish` for each of a Redis client's `pushes`, and faster.
    #[inline]
    pub(in crate::server) fn publish_each(&mut self, mut pushes: &[Push<'_, &[u8]>], answer: redis::Answer) {
        let (ack, limits) = (Ack::Redis(answer), self.engine().config());
        while !pushes.is_empty() {
            // The engine checks the sizes. Whatever needs more than that goes the long way.
            let is_plain = |push: &&Push<'_, _>| {
                self.server.backplane.is_none()
                    && limits.check_topic(push.channel.into()).is_ok()
                    && self.rights().may_publish(push.channel)
            };
            let plain;
            (plain, pushes) = pushes.split_at(pushes.iter().take_while(is_plain).count());
            self.engine().push_each_counted(plain, |push, outcome| {
                let outcome = outcome.map_err(Failure::from).map(|(receipt, stored)| {
                    self.turn.published += pressure::cost(push.channel, push.payloads, stored);
                    receipt
                });
                ack.write(outcome.as_ref().copied(), push.payloads.len(), self.out);
            });
            if let Some(push) = pushes.split_off_first() {
                self.publish(push.channel, 0, push.payloads, Ack::Redis(answer));
            }
        }
    }

    fn send_round(&mut self, channel: Name<'_>, mark: u8, payloads: &[&[u8]], ack: Ack) {
        // Redis's replies have no ids, so all that follow must wait for this one.
        if matches!(ack, Ack::Redis(_)) {
            self.turn.kept = Some(self.keep_place());
        }
        let offset = if self.turn.kept.is_some() { self.out.len() } else { 0 };
        self.turn.errand.get_or_insert_default().add(channel, mark, payloads, ack, offset);
    }

    /// Whether it has something on its way through the backplane, and so will get no input until that is back.
    #[inline]
    pub(in crate::server) fn has_errand(&self) -> bool {
        self.turn.errand.is_some()
    }

    fn is_ahead(&self, since: Timestamp) -> bool {
        self.server.backplane.is_some() && since != NOW && since > self.engine().latest()
    }

    /// Whether `since` may be from a node that is ahead of this one. If so, the session must leave
    /// the request for its next turn, which comes when this node has caught up.
    pub(in crate::server) fn must_await(&mut self, since: Timestamp) -> bool {
        let must = self.is_ahead(since) && self.connections[self.key].has_caught_up.is_none();
        if must {
            self.turn.errand.get_or_insert_default().is_awaited = true;
        }
        must
    }

    /// Checks that this node can tell what comes after `since`.
    pub(in crate::server) fn check_cursor(&self, since: Timestamp) -> Outcome {
        let Some(backplane) = &self.server.backplane else { return Ok(()) };
        if self.is_ahead(since) && self.connections[self.key].has_caught_up != Some(true) {
            return Err(
                Status::Unavailable.because("this node has not reached the cursor, and the backplane is unavailable")
            );
        }
        backplane.check_warm()
    }

    pub(in crate::server) fn poll(&mut self, channel: &[u8], since: Timestamp, limit: usize) -> Outcome<Polled> {
        self.check_read(channel.into())?;
        self.check_cursor(since)?;
        self.welcome();
        Ok(self.engine().poll(channel, since, limit)?)
    }

    /// Takes no input until the session's next `Cue::News` or `Cue::Alarm`.
    pub(in crate::server) fn wait(
        &mut self,
        channel: &[u8],
        since: Timestamp,
        limit: usize,
        timeout: Duration,
    ) -> Outcome {
        static WAITS: AtomicU64 = AtomicU64::new(0);
        self.check_read(channel.into())?;
        let (door, key, number) = (Arc::clone(&self.server.doors[self.index]), self.key, WAITS.fetch_add(1, Relaxed));
        let tell = move |polled: &Polled| door.send(Mail::News { key, wait: number, polled: polled.clone() });
        let waiter = self.engine().wait(channel, since, limit, tell)?;
        self.connections[key].wait = Some(Wait { number, _waiter: waiter });
        self.set_alarm(Some(timeout));
        Ok(())
    }

    /// Subscribes from now on.
    pub(in crate::server) fn subscribe(&mut self, topic: Topic<'_>, encoding: Encoding) -> Outcome {
        self.subscribe_after(&[(topic, 0)], encoding).map(drop)
    }

    /// Subscribes to all at one moment, which for each channel is no earlier than the cursor beside it.
    /// Returns the cursors of that moment.
    pub(in crate::server) fn subscribe_after(
        &mut self,
        topics: &[(Topic<'_>, Timestamp)],
        encoding: Encoding,
    ) -> Outcome<Vec<Timestamp>> {
        topics.iter().enumerate().try_for_each(|(earlier, &(topic, _))| self.admit(topic, earlier))?;
        self.commit_replies();
        let new: Vec<_> = topics.iter().filter(|(topic, _)| self.subscription(*topic).is_none()).collect();
        let starts = self.fanout.subscribe(self.key, topics, encoding)?;
        new.iter().for_each(|(topic, _)| *self.identity().count_of(*topic) += 1);
        Ok(starts)
    }

    pub(in crate::server) fn unsubscribe(&mut self, topic: Topic<'_>) {
        self.commit_replies();
        if self.fanout.unsubscribe(self.key, topic) {
            *self.identity().count_of(topic) -= 1;
        }
    }

    /// Its subscription to `topic`, if it has one.
    pub(in crate::server) fn subscription(&self, topic: Topic<'_>) -> Option<Token> {
        self.fanout.token(self.key, topic)
    }

    /// A fresh cursor for a channel that it subscribes to, after all that comes before the next reply.
    pub(in crate::server) fn cursor(&mut self, channel: &[u8]) -> Option<Timestamp> {
        let token = self.subscription(channel.into())?;
        self.fanout.reader.cursor(token)
    }

    /// The names or globs of this connection's topics for which `keep` holds.
    pub(in crate::server) fn topics(&self, keep: impl Fn(Topic<'_>) -> bool) -> Vec<Vec<u8>> {
        let topics = self.fanout.tokens(self.key).into_iter().filter_map(|token| self.fanout.reader.topic(token));
        topics.filter(|&topic| keep(topic)).map(|topic| topic.bytes().into()).collect()
    }
}
