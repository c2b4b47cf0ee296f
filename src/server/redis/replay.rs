//! The commands that Redis lacks. A cursor is a decimal string, because it is too large for JavaScript.

use super::commands::{Arguments, Outcome, err, integer, syntax_error};
use super::{Dialect, Replies, Session, encode, handshake, is};
use crate::server::client::Client;
use crate::server::poll::{MAX_COUNT, Page, Poll, parse_cursor};
use crate::{NOW, Polled};
use std::time::Duration;

pub(super) fn now(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let now = client.poll(arguments[0], NOW, 0)?.cursor;
    encode::cursor(client.out, now);
    Ok(())
}

/// Whether this connection's messages end with their cursor.
pub(super) fn cursors(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let cursors = ["off", "on"].iter().position(|word| is(arguments[0], word)).ok_or_else(syntax_error)? == 1;
    let dialect = Dialect { cursors, ..client.identity().dialect };
    handshake::set_dialect(client, dialect);
    encode::ok(client.out)
}

impl Session {
    pub(super) fn poll(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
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
        let mut poll = Poll { channel: arguments[0].into(), since, count };
        match poll.begin(client, if self.executing { Duration::ZERO } else { patience })? {
            Some(page) => reply(client.out, &page),
            None => self.poll = Some(Box::new(poll)),
        }
        Ok(())
    }

    /// Answers a blocked poll, with its news or because its time is up.
    pub(super) fn end_poll(&mut self, client: &mut Client<'_>, news: Option<&Polled>) {
        let Some(poll) = self.poll.take() else { return };
        self.reply(client, |_, client| {
            let page = poll.end(client, news)?;
            reply(client.out, &page);
            Ok(())
        });
        if self.replies == Replies::SkipThis {
            self.replies = Replies::On;
        }
    }
}

fn reply(out: &mut Vec<u8>, page: &Page) {
    out.reserve(page.bytes + 48 * (page.count + 1));
    encode::line(out, b'*', 3);
    encode::cursor(out, page.cursor);
    encode::integer(out, page.gap.map_or(0, |gap| gap.missed.map_or(-1, |missed| missed as i64)));
    encode::line(out, b'*', page.count);
    page.messages().for_each(|message| {
        out.extend_from_slice(b"*2\r\n");
        encode::cursor(out, message.timestamp);
        encode::bulk(out, message.data);
    });
}
