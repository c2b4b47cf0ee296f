//! Polls and long polls, for each protocol that has them.

use super::client::Client;
use super::failure::{Outcome, Status};
use crate::{Gap, Message, NOW, Polled, Timestamp};
use std::time::Duration;

/// A reply has at most this many messages, and takes no further one past this many bytes.
pub(super) const MAX_COUNT: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;

pub(super) fn parse_cursor(text: &[u8]) -> Outcome<Timestamp> {
    let cursor = match text.trim_ascii() {
        word if word == b"$" || word.eq_ignore_ascii_case(b"now") => Some(NOW),
        // The very last number is in the future like its neighbours, and must not mean now.
        digits => str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).map(|time: u64| time.min(NOW - 1)),
    };
    cursor.ok_or_else(|| {
        let shown = text[..text.len().min(64)].escape_ascii();
        Status::Invalid.because(format_args!("invalid cursor '{shown}': expected 0, $ or a cursor from this server"))
    })
}

pub(super) struct Poll {
    pub(super) channel: Vec<u8>,
    pub(super) since: Timestamp,
    pub(super) count: usize,
}

impl Poll {
    /// Returns the answer, or else has the connection wait for `Cue::News` or `Cue::Alarm`.
    pub(super) fn begin(&mut self, client: &mut Client<'_>, patience: Duration) -> Outcome<Option<Page>> {
        let polled = client.poll(&self.channel, self.since, self.count)?;
        if polled.has_news() || patience.is_zero() {
            return Ok(Some(Page::new(client, polled)));
        }
        self.since = polled.cursor;
        client.wait(&self.channel, self.since, self.count, patience)?;
        Ok(None)
    }

    /// The answer after a wait, which brought `news` or else ran out.
    pub(super) fn end(&self, client: &mut Client<'_>, news: Option<&Polled>) -> Outcome<Page> {
        // A waiter hears of no loss in the backplane, and a poll does.
        let news = news.filter(|_| self.since >= client.engine().lost_before());
        let polled = news.cloned().map_or_else(|| client.poll(&self.channel, self.since, self.count), Ok)?;
        Ok(Page::new(client, polled))
    }
}

/// As much of a poll as goes into one reply.
pub(super) struct Page {
    polled: Polled,
    pub(super) cursor: Timestamp,
    pub(super) gap: Option<Gap>,
    pub(super) count: usize,
    /// Of its payloads.
    pub(super) bytes: usize,
}

impl Page {
    fn new(client: &Client<'_>, polled: Polled) -> Self {
        let (mut count, mut bytes, mut cursor) = (0, 0, polled.cursor);
        for message in polled.messages() {
            (count, bytes) = (count + 1, bytes + message.data.len());
            if bytes >= MAX_BYTES {
                cursor = message.timestamp;
                break;
            }
        }
        client.counters().deliveries.add(count);
        Self { gap: polled.gap, polled, cursor, count, bytes }
    }

    pub(super) fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        self.polled.messages().take(self.count)
    }
}
