//! Publishing, subscribing and unsubscribing.

use super::commands::{Arguments, Outcome};
use super::{Session, encode};
use crate::Topic;
use crate::server::protocol::{Client, Encoding};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Channel,
    Pattern,
}

impl Kind {
    fn topic(self, bytes: &[u8]) -> Topic<'_> {
        match self {
            Self::Channel => bytes.into(),
            Self::Pattern => Topic::Pattern(bytes),
        }
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::Channel => "",
            Self::Pattern => "p",
        }
    }
}

/// Publishes each of `payloads`, with a reply for each.
#[inline]
pub(super) fn publish(client: &mut Client<'_>, channel: &[u8], payloads: Arguments<'_>) -> Outcome {
    let receivers = client.publish(channel.into(), payloads)?.receivers;
    payloads.iter().for_each(|_| encode::integer(client.out, receivers));
    Ok(())
}

impl Session {
    pub(super) fn subscribe(&mut self, client: &mut Client<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
        names.iter().try_for_each(|name| client.engine().config().check_topic(kind.topic(name)))?;
        for name in names {
            self.subscriptions += usize::from(client.subscribe(kind.topic(name), Encoding::Redis)?);
            self.confirm(client, kind, "subscribe", Some(name));
        }
        Ok(())
    }

    pub(super) fn unsubscribe(&mut self, client: &mut Client<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
        if names.is_empty() {
            let all = client.topics(|topic| topic == kind.topic(topic.bytes()));
            if !all.is_empty() {
                return self.unsubscribe(client, kind, &all.iter().map(Vec::as_slice).collect::<Vec<_>>());
            }
            self.confirm(client, kind, "unsubscribe", None);
        }
        for name in names {
            self.subscriptions -= usize::from(client.unsubscribe(kind.topic(name)));
            self.confirm(client, kind, "unsubscribe", Some(name));
        }
        Ok(())
    }

    fn confirm(&self, client: &mut Client<'_>, kind: Kind, action: &str, name: Option<&[u8]>) {
        encode::line(client.out, b'*', 3);
        encode::bulk(client.out, [kind.prefix(), action].concat());
        match name {
            Some(name) => encode::bulk(client.out, name),
            None => encode::line(client.out, b'$', -1),
        }
        encode::integer(client.out, self.subscriptions);
    }
}
