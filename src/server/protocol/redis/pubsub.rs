//! Publishing, subscribing, and `PUBSUB`.

use super::commands::{Arguments, Outcome, Refusal, err};
use super::{Redis, encode, is};
use crate::server::session::{Acknowledge, Counts, Failure, Session};
use crate::{NOW, Name, Namespace, Receipt, Topic, mark};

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

    pub(super) fn topic(self, bytes: &[u8]) -> Topic<'_> {
        if self == Self::Pattern { Topic::Pattern(bytes) } else { self.name(bytes).into() }
    }

    pub(super) fn confirmation(self, has_subscribed: bool) -> &'static str {
        let words = [["unsubscribe", "punsubscribe", "sunsubscribe"], ["subscribe", "psubscribe", "ssubscribe"]];
        words[usize::from(has_subscribed)][self as usize]
    }

    /// The number in a confirmation.
    pub(super) fn count(self, counts: Counts) -> u32 {
        if self == Self::Shard { counts.shard_channels } else { counts.channels + counts.patterns }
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
        match command {
            b"PUBLISH" | b"publish" => Some(Self::Plain),
            _ => [Self::Plain, Self::Shard].into_iter().find(|kind| is(command, kind.command())),
        }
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
pub(super) enum Answer {
    Receivers,
    Cursor,
}

impl Acknowledge for Answer {
    #[inline(always)]
    fn write(&self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
        match (self, outcome) {
            (Self::Receivers, Ok(receipt)) => encode::integer(to, receipt.receivers),
            (Self::Cursor, Ok(receipt)) => encode::cursor(to, receipt.timestamp),
            (_, Err(failure)) => refuse(failure, to),
        }
    }
}

#[cold]
fn refuse(failure: &Failure, to: &mut Vec<u8>) {
    encode::error(to, &Refusal::from(failure.clone()).0);
}

impl Redis {
    pub(super) fn publish(
        &mut self,
        session: &mut Session<'_>,
        kind: Publish,
        answer: Answer,
        arguments: Arguments<'_>,
    ) -> Outcome {
        let (channel, payload) = (kind.channel(arguments[0]), arguments[1]);
        if self.is_muted() {
            session.publish(channel, mark::NONE, payload, ());
        } else {
            session.publish(channel, mark::NONE, payload, answer);
        }
        Ok(())
    }

    pub(super) fn subscribe(&mut self, session: &mut Session<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
        if self.executing && kind == Kind::Shard {
            return Err(err("SSUBSCRIBE isn't allowed for a DENY BLOCKING client"));
        }
        // All or none, as far as that can be known beforehand.
        if names.len() > 1 {
            session.admit(names.iter().map(|name| kind.topic(name)))?;
        }
        for name in names {
            session.subscribe(&mut [(kind.topic(name), NOW)], self.dialect.encoding())?;
            self.confirm(session, kind, true, Some(name));
        }
        Ok(())
    }

    pub(super) fn unsubscribe(&mut self, session: &mut Session<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
        if names.is_empty() {
            let of_the_kind = session.topics().filter(|&topic| topic == kind.topic(topic.bytes()));
            let all = Vec::from_iter(of_the_kind.map(|topic| topic.bytes().to_vec()));
            if !all.is_empty() {
                return self.unsubscribe(session, kind, &Vec::from_iter(all.iter().map(Vec::as_slice)));
            }
            self.confirm(session, kind, false, None);
        }
        for name in names {
            session.unsubscribe(kind.topic(name));
            self.confirm(session, kind, false, Some(name));
        }
        Ok(())
    }

    fn confirm(&self, session: &mut Session<'_>, kind: Kind, has_subscribed: bool, name: Option<&[u8]>) {
        let count = kind.count(session.subscriptions());
        self.dialect.push(session.out, 3);
        encode::bulk(session.out, kind.confirmation(has_subscribed));
        self.dialect.optional(session.out, name);
        encode::integer(session.out, count);
    }
}

pub(super) fn channels(session: &mut Session<'_>, kind: Kind, arguments: Arguments<'_>) -> Outcome {
    if arguments.len() > 1 {
        let name = if kind == Kind::Shard { "SHARDCHANNELS" } else { "CHANNELS" };
        return Err(err(format_args!(
            "unknown subcommand or wrong number of arguments for '{name}'. Try PUBSUB HELP."
        )));
    }
    let glob = arguments.first().copied();
    glob.map(|glob| session.check_glob(glob)).transpose()?;
    let mut names = Vec::new();
    session.engine().for_each_subscribed(|name| {
        let is_visible = name == kind.name(name.bytes) && session.rights().may_subscribe(name.into());
        if is_visible && glob.is_none_or(|glob| crate::glob_matches(glob, name.bytes)) {
            names.push(name.bytes.to_vec());
        }
    });
    encode::line(session.out, b'*', names.len());
    names.iter().for_each(|name| encode::bulk(session.out, name));
    Ok(())
}

pub(super) fn counts(session: &mut Session<'_>, kind: Kind, names: Arguments<'_>) -> Outcome {
    names.iter().try_for_each(|name| session.check_read(kind.topic(name)))?;
    encode::line(session.out, b'*', 2 * names.len());
    for name in names {
        encode::bulk(session.out, name);
        encode::integer(session.out, session.engine().subscribers(kind.name(name)));
    }
    Ok(())
}

pub(super) fn patterns(session: &mut Session<'_>) -> Outcome {
    session.check_admin("PUBSUB NUMPAT")?;
    encode::integer(session.out, session.engine().distinct_patterns());
    Ok(())
}
