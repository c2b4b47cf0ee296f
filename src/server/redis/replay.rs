//! The commands that Redis lacks. A cursor is a decimal string, because it is too large for JavaScript.

use super::commands::{Arguments, Outcome, err, integer, quoting, syntax_error};
use super::{Dialect, Replies, Session, encode, handshake, is};
use crate::server::protocol::Client;
use crate::{NOW, Polled, Timestamp};
use std::time::Duration;

/// A reply has at most this many messages, and takes no further one past this many bytes.
const MAX_COUNT: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;

/// What a blocked poll needs to be answered when its time is up.
pub(super) struct Poll {
    channel: Vec<u8>,
    since: Timestamp,
    count: usize,
}

pub(super) fn push(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let timestamp = client.publish(arguments[0].into(), &arguments[1..])?.timestamp;
    encode::cursor(client.out, timestamp);
    Ok(())
}

pub(super) fn now(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    encode::cursor(client.out, client.engine().now(arguments[0])?);
    Ok(())
}

/// Whether this connection's messages end with their cursor.
pub(super) fn cursors(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let cursors = ["off", "on"].iter().position(|word| is(arguments[0], word)).ok_or_else(syntax_error)? == 1;
    let dialect = Dialect { cursors, ..client.identity().dialect };
    handshake::set_dialect(client, dialect);
    encode::ok(client.out)
}

fn cursor(word: &[u8]) -> Outcome<Timestamp> {
    match word.trim_ascii() {
        b"$" => Some(NOW),
        // The very last number is in the future like its neighbours, and must not mean now.
        digits => {
            str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).map(|cursor: u64| cursor.min(NOW - 1))
        }
    }
    .ok_or_else(|| quoting("invalid cursor", word, ": expected 0, $ or a cursor from this server"))
}

impl Session {
    pub(super) fn poll(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
        let (channel, since, mut count, mut block) = (arguments[0], cursor(arguments[1])?, MAX_COUNT, None);
        for option in arguments[2..].chunks(2) {
            match *option {
                [name, value] if is(name, "count") => {
                    let asked = usize::try_from(integer(value)?).ok().filter(|&count| count > 0);
                    count = asked.ok_or_else(|| err("COUNT must be positive"))?.min(MAX_COUNT);
                }
                [name, value] if is(name, "block") => {
                    block = Some(u64::try_from(integer(value)?).map_err(|_| err("timeout is negative"))?)
                }
                _ => return Err(syntax_error()),
            }
        }
        let polled = client.engine().poll(channel, since, count)?;
        match block.filter(|_| !polled.has_news() && !self.executing) {
            None => reply(client, &polled),
            Some(milliseconds) => {
                client.wait(
                    channel.into(),
                    polled.cursor,
                    count,
                    (milliseconds > 0).then(|| Duration::from_millis(milliseconds)),
                )?;
                self.poll = Some(Box::new(Poll { channel: channel.into(), since: polled.cursor, count }));
            }
        }
        Ok(())
    }

    /// Answers a blocked poll, with its news or because its time is up.
    pub(super) fn end_poll(&mut self, client: &mut Client<'_>, news: Option<&Polled>) {
        let Some(poll) = self.poll.take() else { return };
        self.reply(client, |_, client| {
            match news {
                Some(polled) => reply(client, polled),
                None => reply(client, &client.engine().poll(&poll.channel, poll.since, poll.count)?),
            }
            Ok(())
        });
        if self.replies == Replies::SkipThis {
            self.replies = Replies::On;
        }
    }
}

fn reply(client: &mut Client<'_>, polled: &Polled) {
    let (mut count, mut bytes, mut next) = (0, 0, polled.cursor);
    for message in polled.messages() {
        (count, bytes) = (count + 1, bytes + message.data.len());
        if bytes >= MAX_BYTES {
            next = message.timestamp;
            break;
        }
    }
    let out = &mut *client.out;
    out.reserve(bytes + 48 * (count + 1));
    encode::line(out, b'*', 3);
    encode::cursor(out, next);
    encode::integer(out, polled.gap.map_or(0, |gap| gap.missed.map_or(-1, |missed| missed as i64)));
    encode::line(out, b'*', count);
    polled.messages().take(count).for_each(|message| {
        out.extend_from_slice(b"*2\r\n");
        encode::cursor(out, message.timestamp);
        encode::bulk(out, message.data);
    });
}
