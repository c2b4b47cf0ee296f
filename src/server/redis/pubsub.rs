//! Publishing, subscribing, and `PUBSUB`.

use super::commands::{Arguments, Outcome, Refusal, err};
use super::{Session, encode, is};
use crate::server::client::Client;
use crate::server::failure::Failure;
use crate::server::protocol::{Ack, Encoding};
use crate::{Name, Namespace, Receipt, Topic};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Channel,
    Pattern,
    Shard,
}

impl Kind {
    fn name(self, bytes: &[u8]) -> Name<'_> {
        Name { namespace: if self == Self::Shard { Namespace::Shard } else { Namespace::Plain }, bytes }
    }

    fn topic(self, bytes: &[u8]) -> Topic<'_> {
        if self == Self::Pattern { Topic::Pattern(bytes) } else { self.name(bytes).into() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(super) enum Publish {
    #[default]
    Plain,
    Shard,
}

impl Publish {
    #[inline]
    pub(super) fn named(command: &[u8]) -> Option<Self> {
        [Self::Plain, Self::Shard].into_iter().find(|kind| is(command, kind.command()))
    }

    #[inline]
    pub(super) fn command(self) -> &'static str {
        if self == Self::Plain { "publish" } else { "spublish" }
    }

    #[inline]
    pub(super) fn channel(self, name: &[u8]) -> Name<'_> {
        if self == Self::Plain { Kind::Channel } else { Kind::Shard }.name(name)
    }
}

/// What the reply to a publish is.
#[derive(Clone, Copy)]
pub(in crate::server) enum Answer {
    Receivers,
    Cursor,
}

impl Answer {
    #[inline]
    pub(in crate::server) fn write(self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
        match (self, outcome) {
            (Self::Receivers, Ok(receipt)) => encode::integer(to, receipt.receivers),
            (Self::Cursor, Ok(receipt)) => encode::cursor(to, receipt.timestamp),
            (_, Err(failure)) => encode::error(to, &Refusal::from(failure.clone()).0),
        }
    }
}

impl Session {
    pub(super) fn publish(
        &mut self,
        client: &mut Client<'_>,
        kind: Publish,
        answer: Answer,
        arguments: Arguments<'_>,
    ) -> Outcome {
        let ack = if self.is_muted() { Ack::None } else { Ack::Redis(answer) };
        client.publish(kind.channel(arguments[0]), 0, &arguments[1..], ack);
        Ok(())
    }

    pub(super) fn subscribe(&mut self, client: &mut Client<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
        if self.executing && kind == Kind::Shard {
            return Err(err("SSUBSCRIBE isn't allowed for a DENY BLOCKING client"));
        }
        // All or none, as far as that can be known beforehand.
        let mut new = 0;
        for name in names {
            client.admit(kind.topic(name), new)?;
            new += usize::from(names.len() > 1 && client.subscription(kind.topic(name)).is_none());
        }
        for name in names {
            let encoding = Encoding::Redis(client.identity().dialect);
            client.subscribe(kind.topic(name), encoding)?;
            confirm(client, kind, "subscribe", Some(name));
        }
        Ok(())
    }
}

pub(super) fn unsubscribe(client: &mut Client<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
    if names.is_empty() {
        let all = client.topics(|topic| topic == kind.topic(topic.bytes()));
        if !all.is_empty() {
            return unsubscribe(client, kind, &all.iter().map(Vec::as_slice).collect::<Vec<_>>());
        }
        confirm(client, kind, "unsubscribe", None);
    }
    for name in names {
        client.unsubscribe(kind.topic(name));
        confirm(client, kind, "unsubscribe", Some(name));
    }
    Ok(())
}

fn confirm(client: &mut Client<'_>, kind: Kind, action: &str, name: Option<&[u8]>) {
    let (dialect, [channels, patterns, shards]) = (client.identity().dialect, client.identity().subscriptions);
    dialect.push(client.out, 3);
    encode::bulk(client.out, [["", "p", "s"][kind as usize], action].concat());
    dialect.optional(client.out, name);
    encode::integer(client.out, if kind == Kind::Shard { shards } else { channels + patterns });
}

pub(super) fn channels(client: &mut Client<'_>, kind: Kind, arguments: Arguments<'_>) -> Outcome {
    if arguments.len() > 1 {
        let name = if kind == Kind::Shard { "SHARDCHANNELS" } else { "CHANNELS" };
        return Err(err(format_args!(
            "unknown subcommand or wrong number of arguments for '{name}'. Try PUBSUB HELP."
        )));
    }
    let glob = arguments.first().copied();
    glob.map(|glob| client.check_glob(glob)).transpose()?;
    let mut names = Vec::new();
    client.engine().for_each_subscribed(|name| {
        let is_visible = name == kind.name(name.bytes) && client.rights().may_subscribe(name.into());
        if is_visible && glob.is_none_or(|glob| crate::glob_matches(glob, name.bytes)) {
            names.push(name.bytes.to_vec());
        }
    });
    encode::line(client.out, b'*', names.len());
    names.iter().for_each(|name| encode::bulk(client.out, name));
    Ok(())
}

pub(super) fn counts(client: &mut Client<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
    names.iter().try_for_each(|name| client.check_read(kind.topic(name)))?;
    encode::line(client.out, b'*', 2 * names.len());
    for name in names {
        encode::bulk(client.out, name);
        encode::integer(client.out, client.engine().subscribers(kind.name(name)));
    }
    Ok(())
}

pub(super) fn patterns(client: &mut Client<'_>) -> Outcome {
    client.check_admin("PUBSUB NUMPAT")?;
    encode::integer(client.out, client.engine().distinct_patterns());
    Ok(())
}
