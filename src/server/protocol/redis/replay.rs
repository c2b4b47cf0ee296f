//! The commands that Redis lacks. A cursor is a decimal string, because it is too large for JavaScript.

use super::commands::{Arguments, Outcome, err, integer, syntax_error, wrong_arity};
use super::pubsub::Kind;
use super::{Dialect, Redis, Replies, encode, is, is_subscribed};
use crate::server::session::{Encoder, Encoding, MAX_COUNT, Poll, PollReply, Session, parse_cursor};
use crate::{Message, NOW, Origin, Polled};
use std::time::Duration;

/// The messages in a poll's reply.
struct Items {
    has_channels: bool,
}

static ITEMS: [Items; 2] = [Items { has_channels: false }, Items { has_channels: true }];

impl Encoder for Items {
    #[inline]
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        to.extend_from_slice(if self.has_channels { b"*3\r\n" } else { b"*2\r\n" });
        encode::cursor(to, message.timestamp);
        if self.has_channels {
            encode::bulk(to, origin.channel);
        }
        encode::bulk(to, message.data);
    }
}

pub(super) fn now(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    let now = session.poll(arguments[0].into(), NOW, 0)?.cursor;
    encode::cursor(session.out, now);
    Ok(())
}

impl Redis {
    /// Sets whether this connection's messages end with their cursor.
    pub(super) fn cursors(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        let cursors = ["off", "on"].iter().position(|word| is(arguments[0], word)).ok_or_else(syntax_error)? == 1;
        self.set_dialect(session, Dialect { cursors, gaps: self.dialect.gaps && cursors, ..self.dialect });
        encode::ok(session.out)
    }

    /// `TMQ.SUBSCRIBE` and `TMQ.PSUBSCRIBE`.
    pub(super) fn resume(&mut self, session: &mut Session<'_>, kind: Kind, arguments: Arguments<'_>) -> Outcome {
        let (pairs, []) = arguments.as_chunks() else {
            return Err(wrong_arity(&["tmq.", kind.confirmation(true)].concat()));
        };
        let topics = pairs.iter().map(|[name, since]| parse_cursor(since).map(|since| (kind.topic(name), since)));
        let mut topics = topics.collect::<Result<Vec<_>, _>>()?;
        let mut names = foldhash::HashSet::default();
        if !topics.iter().all(|(topic, _)| names.insert(topic.bytes())) {
            return Err(err("a name is given twice"));
        }
        let are_new = Vec::from_iter(topics.iter().map(|&(topic, _)| !session.is_subscribed_to(topic)));
        let (mut count, dialect) =
            (kind.count(session.subscriptions()), Dialect { cursors: true, gaps: true, ..self.dialect });
        session.subscribe(&mut topics, dialect.encoding())?;
        if !self.dialect.gaps {
            session.set_alarm(Some(session.options().heartbeat));
        }
        self.dialect = dialect;
        for ((topic, start), is_new) in topics.into_iter().zip(are_new) {
            count += u32::from(is_new);
            dialect.push(session.out, 4);
            encode::bulk(session.out, kind.confirmation(true));
            encode::bulk(session.out, topic.bytes());
            encode::integer(session.out, count);
            encode::cursor(session.out, start);
        }
        Ok(())
    }

    /// Gives a subscriber that is live a fresh cursor.
    pub(super) fn beat(&self, session: &mut Session<'_>) {
        session.set_alarm(self.dialect.gaps.then_some(session.options().heartbeat));
        if self.dialect.gaps
            && is_subscribed(session)
            && !session.has_unsent_replies()
            && let Some(cursor) = session.catch_up()
        {
            self.dialect.push(session.out, 2);
            encode::bulk(session.out, "heartbeat");
            encode::cursor(session.out, cursor);
        }
    }

    pub(super) fn poll(&mut self, session: &mut Session<'_>, kind: Kind, arguments: Arguments<'_>) -> Outcome {
        let (since, mut count, mut patience) = (parse_cursor(arguments[1])?, MAX_COUNT, Duration::ZERO);
        for option in arguments[2..].chunks(2) {
            match *option {
                [name, value] if is(name, "count") => {
                    let asked = usize::try_from(integer(value)?).ok().filter(|&count| count > 0);
                    count = asked.ok_or_else(|| err("COUNT must be positive"))?.min(MAX_COUNT);
                }
                [name, value] if is(name, "block") => {
                    patience = match u64::try_from(integer(value)?).map_err(|_| err("timeout is negative"))? {
                        0 => Duration::MAX,
                        milliseconds => Duration::from_millis(milliseconds),
                    }
                }
                _ => return Err(syntax_error()),
            }
        }
        let is_pattern = kind == Kind::Pattern;
        let encoding = Encoding::of(&ITEMS[usize::from(is_pattern)]);
        let mut poll = Poll { name: arguments[0].into(), is_pattern, since, count, encoding };
        match poll.begin(session, if self.executing { Duration::ZERO } else { patience })? {
            Some(reply) => self.send_poll(session, reply),
            None => self.poll = Some(Box::new(poll)),
        }
        Ok(())
    }

    /// Answers a blocked poll, with its news or because its time is up.
    pub(super) fn end_poll(&mut self, session: &mut Session<'_>, news: Option<&Polled>) {
        let Some(poll) = self.poll.take() else { return };
        self.reply(session, |redis, session| {
            let reply = poll.end(session, news)?;
            redis.send_poll(session, reply);
            Ok(())
        });
        if self.replies == Replies::SkipThis {
            self.replies = Replies::On;
        }
    }

    fn send_poll(&self, session: &mut Session<'_>, reply: PollReply) {
        if self.is_muted() {
            return;
        }
        encode::line(session.out, b'*', 3);
        encode::cursor(session.out, reply.cursor);
        match reply.gap {
            Some(gap) => encode::missed(session.out, gap),
            None => encode::integer(session.out, 0),
        }
        encode::line(session.out, b'*', reply.count);
        session.send(reply.body);
    }
}
