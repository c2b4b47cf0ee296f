//! Authentication, and the checks of a connection's rights and limits.

use super::Session;
use crate::server::access::Rights;
use crate::server::failure::{Failure, Outcome, Status};
use crate::{NOW, Name, Topic};
use std::sync::Arc;
use std::time::Instant;

/// For a client that has not authenticated.
const ANONYMOUS_SUBSCRIPTIONS: usize = 128;
/// The most `glob_cost` of one pattern, and of all that one loop follows. Each new channel pays it
/// for each byte of its name.
const MAX_PATTERN_COST: usize = 64;
const MAX_TOTAL_COST: usize = 8192;

impl Session<'_> {
    pub(crate) fn has_credentials(&self) -> bool {
        self.services.access.has_credentials()
    }

    /// Gives it the rights of a password or a token, or with neither those that anyone has.
    pub(crate) fn authenticate(&mut self, proof: Option<&[u8]>) -> Outcome {
        let rights = self.services.access.rights(proof, &self.peer.rights).map_err(|failure| {
            log_limited!(Warn, "refused the credentials of {}: {failure}", self.transport.peer_address());
            self.count_refusal(failure)
        })?;
        if let Some(topic) = self.topics().find(|&topic| !rights.may_subscribe(topic)) {
            return Err(self.deny("keep its subscription to", topic.bytes()));
        }
        if !Arc::ptr_eq(&rights, &self.peer.rights) {
            self.peer.rights = rights;
            self.restart_expiry();
        }
        Ok(())
    }

    /// Has the connection end with its token or, if it has no credentials, after `request_timeout`.
    pub(crate) fn restart_expiry(&mut self) {
        self.turn.expiry = Some(self.rights().end(Instant::now(), self.options().request_timeout));
    }

    pub(crate) fn clear_expiry(&mut self) {
        self.turn.expiry = Some(None);
    }

    #[cold]
    pub(crate) fn count_refusal(&self, failure: Failure) -> Failure {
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

    pub(crate) fn check_any_right(&self) -> Outcome {
        let refusal = || self.count_refusal(Status::Unauthenticated.because("Authentication required."));
        (!self.rights().are_none()).then_some(()).ok_or_else(refusal)
    }

    /// Checks that it may see the whole server's metrics, under the name `what`.
    pub(crate) fn check_admin(&self, what: &str) -> Outcome {
        self.rights().is_admin.then_some(()).ok_or_else(|| self.deny("see", what.as_bytes()))
    }

    /// Checks that it may publish `len` bytes, before they have come.
    #[inline(always)]
    pub(crate) fn check_publish(&self, channel: Name<'_>, len: usize) -> Outcome {
        let limits = self.engine().config();
        limits.check_topic(channel.into())?;
        self.rights().may_publish(channel).then_some(()).ok_or_else(|| self.deny("publish to", channel.bytes))?;
        Ok(limits.check_message(len)?)
    }

    /// Checks that it may learn of `topic`.
    pub(crate) fn check_read(&self, topic: Topic<'_>) -> Outcome {
        self.engine().config().check_topic(topic)?;
        self.rights().may_subscribe(topic).then_some(()).ok_or_else(|| self.deny("subscribe to", topic.bytes()))
    }

    /// Checks that matching `glob` is not too much work, and returns its cost.
    pub(crate) fn check_glob(&self, glob: &[u8]) -> Outcome<usize> {
        self.engine().config().check_topic(Topic::Pattern(glob))?;
        let (cost, most) = (crate::glob_cost(glob), if self.rights().is_authenticated { MAX_PATTERN_COST } else { 0 });
        let limit = format_args!(
            "the pattern is too costly: a part between stars that has ?, [ or \\ may be {most} bytes long"
        );
        (cost <= most).then_some(cost).ok_or_else(|| self.count_refusal(Status::TooMany.because(limit)))
    }

    fn most_subscriptions(&self) -> usize {
        self.options().max_subscriptions.min(if self.rights().is_authenticated {
            usize::MAX
        } else {
            ANONYMOUS_SUBSCRIPTIONS
        })
    }

    /// Checks that the event loop may follow `topic` for it.
    pub(super) fn check_follow(&self, topic: Topic<'_>) -> Outcome {
        self.check_read(topic)?;
        let Topic::Pattern(glob) = topic else { return Ok(()) };
        let is_affordable = self.delivery.pattern_cost_with(topic, self.check_glob(glob)?) <= MAX_TOTAL_COST;
        let refusal = || Status::TooMany.because("too many costly patterns, which have ?, [ or \\ between stars");
        is_affordable.then_some(()).ok_or_else(|| self.count_refusal(refusal()))
    }

    /// Checks that it may subscribe to all of `topics`.
    pub(crate) fn admit<'t>(&mut self, topics: impl ExactSizeIterator<Item = Topic<'t>>) -> Outcome {
        let (mut count, most) = (self.subscriptions().total(), self.most_subscriptions());
        let is_far = count + topics.len() <= most;
        for topic in topics {
            self.check_follow(topic)?;
            self.check_cursor(NOW)?;
            // The look-up is spared while the limit is far off.
            count += usize::from(is_far || !self.is_subscribed_to(topic));
            if count > most {
                let is_anonymous = most < self.options().max_subscriptions;
                let limit =
                    if is_anonymous { "a client without credentials may have" } else { "max-subscriptions allows" };
                return Err(
                    self.count_refusal(Status::TooMany.because(format_args!("too many subscriptions: {limit} {most}")))
                );
            }
        }
        self.welcome();
        Ok(())
    }

    /// A client without credentials may stay, once it has found a public channel.
    pub(super) fn welcome(&mut self) {
        if !self.rights().is_authenticated {
            self.clear_expiry();
        }
    }
}
