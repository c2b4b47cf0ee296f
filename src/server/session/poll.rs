//! Polls and long polls, for each protocol that has them.

use super::{Session, Wait};
use crate::server::delivery::{Body, Encoding};
use crate::server::failure::{Outcome, Status};
use crate::{Gap, NOW, Polled, Timestamp, Topic};
use std::time::{Duration, Instant};

/// A reply has at most this many messages, and takes no further one past this many bytes.
pub(crate) const MAX_COUNT: usize = 10_000;
const MAX_BYTES: usize = 1 << 20;

pub(crate) fn parse_cursor(text: &[u8]) -> Outcome<Timestamp> {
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

pub(crate) struct Poll {
    /// A channel's name, or a glob.
    pub(crate) name: Vec<u8>,
    pub(crate) is_pattern: bool,
    pub(crate) since: Timestamp,
    pub(crate) count: usize,
    pub(crate) encoding: Encoding,
}

/// As much of a poll as goes into one reply.
pub(crate) struct PollReply {
    pub(crate) cursor: Timestamp,
    pub(crate) gap: Option<Gap>,
    pub(crate) count: usize,
    /// The messages, for [`Session::send`].
    pub(crate) body: Body,
}

impl Poll {
    fn topic(&self) -> Topic<'_> {
        if self.is_pattern { Topic::Pattern(&self.name) } else { Topic::from(&self.name) }
    }

    /// Returns the reply, or else has the connection wait for `Cue::PollEnded`.
    pub(crate) fn begin(&mut self, session: &mut Session<'_>, patience: Duration) -> Outcome<Option<PollReply>> {
        let mut polled = session.poll(self.topic(), self.since, self.count)?;
        if !polled.has_news() && !patience.is_zero() {
            self.since = polled.cursor;
            if session.delivery.begin_poll(session.key, self.topic(), self.since)? {
                polled = session.engine().poll(self.topic(), self.since, self.count)?;
            }
            if !polled.has_news() {
                (session.peer.wait, session.turn.poll_end) = (Wait::Poll, Instant::now().checked_add(patience));
                return Ok(None);
            }
            session.delivery.end_poll(session.key);
        }
        Ok(Some(self.reply(session, &polled, 0)))
    }

    /// The reply after a wait, which brought `news` or else ran out.
    pub(crate) fn end(&self, session: &mut Session<'_>, news: Option<&Polled>) -> Outcome<PollReply> {
        match news {
            Some(news) => Ok(self.reply(session, news, self.since)),
            None => session.poll(self.topic(), self.since, self.count).map(|polled| self.reply(session, &polled, 0)),
        }
    }

    /// It leaves out the messages up to `seen`.
    fn reply(&self, session: &mut Session<'_>, polled: &Polled, seen: Timestamp) -> PollReply {
        let (mut messages, mut bytes) = (Vec::with_capacity(polled.len().min(self.count)), 0);
        polled.messages_with_channels().for_each(|(channel, message)| {
            if message.timestamp > seen && bytes < MAX_BYTES && messages.len() < self.count {
                bytes += message.data.len();
                messages.push((channel, message));
            }
        });
        let (count, last) = (messages.len(), messages.last().map_or(0, |last| last.1.timestamp));
        let body = session.delivery.encode_poll(self.encoding, self.is_pattern.then_some(&self.name), &messages);
        let cursor = if count == polled.len() { polled.cursor.max(last) } else { last };
        PollReply { cursor, gap: polled.gap, count, body }
    }
}

impl Session<'_> {
    /// Up to `limit` messages after `since`.
    pub(crate) fn poll(&mut self, topic: Topic<'_>, since: Timestamp, limit: usize) -> Outcome<Polled> {
        self.check_follow(topic)?;
        self.check_cursor(since)?;
        self.welcome();
        Ok(self.engine().poll(topic, since, limit)?)
    }

    /// Adds a poll's messages to the reply that is being written.
    pub(crate) fn send(&mut self, body: Body) {
        if let Some(body) = body.copy_if_short(self.out) {
            self.flush();
            self.replied += body.len();
            self.delivery.reply_with(self.key, body);
        }
    }
}
