//! A GET of `/channels/NAME` or `/patterns/GLOB` polls.

use super::request::{Head, parameters};
use super::response::{JSON, Responder, length};
use super::{Http, answered, refused};
use crate::server::protocol::json;
use crate::server::session::{
    Encoder, Encoding, Failure, MAX_COUNT, Outcome, Poll, PollReply, Session, Status, parse_cursor, parse_duration,
};
use crate::{Message, OLDEST, Origin, Polled, Topic};
use std::time::Duration;

const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const SEPARATOR: &[u8] = b",";
const END: &[u8] = b"]}";

/// The messages in a poll's reply.
struct Items {
    has_channels: bool,
}

static ITEMS: [Items; 2] = [Items { has_channels: false }, Items { has_channels: true }];

impl Encoder for Items {
    #[inline]
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        to.extend_from_slice(SEPARATOR);
        to.push(b'{');
        if self.has_channels {
            json::origin(to, Origin { pattern: None, ..origin });
        }
        json::message(to, message);
        to.push(b'}');
    }
}

pub(in crate::server::protocol) struct LongPoll {
    responder: Responder,
    poll: Poll,
}

pub(super) fn begin(
    session: &mut Session<'_>,
    head: &Head<'_>,
    responder: &Responder,
    topic: Topic<'_>,
) -> Outcome<Http> {
    let (is_pattern, mut wait) = (matches!(topic, Topic::Pattern(_)), Duration::ZERO);
    let encoding = Encoding::of(&ITEMS[usize::from(is_pattern)]);
    let mut poll = Poll { name: topic.bytes().into(), is_pattern, since: OLDEST, count: MAX_COUNT, encoding };
    for (name, value) in parameters(head.query) {
        let text = String::from_utf8_lossy(&value);
        match name {
            "since" => poll.since = parse_cursor(&value)?,
            "wait" => {
                let time = parse_duration(&text).ok().filter(|&time| time <= LONGEST_WAIT);
                wait = time.ok_or_else(|| Status::Invalid.because("wait must be from 0 to 3600 seconds"))?;
            }
            "limit" => {
                let limit = text.trim().parse().ok().filter(|&limit| limit > 0);
                poll.count =
                    MAX_COUNT.min(limit.ok_or_else(|| Status::Invalid.because("limit must be a positive number"))?);
            }
            _ => {}
        }
    }
    if session.must_wait_for_cursor(poll.since) {
        return Ok(Http::Postponed);
    }
    Ok(match poll.begin(session, wait)? {
        Some(reply) => send(session, responder, reply),
        None => Http::LongPoll(Box::new(LongPoll { responder: responder.clone(), poll })),
    })
}

impl LongPoll {
    pub(super) fn abort(&mut self, session: &mut Session<'_>, reason: Option<&Failure>) {
        self.responder.keep_alive = false;
        match reason {
            Some(failure) => self.responder.refuse(session.out, failure),
            None => _ = self.end(session, None),
        }
    }

    pub(super) fn end(&self, session: &mut Session<'_>, news: Option<&Polled>) -> Http {
        match self.poll.end(session, news) {
            Ok(reply) => send(session, &self.responder, reply),
            Err(failure) => refused(session, &self.responder, &failure),
        }
    }
}

fn send(session: &mut Session<'_>, responder: &Responder, reply: PollReply) -> Http {
    let (mut start, messages) = (b"{".to_vec(), reply.body.without_first(SEPARATOR));
    json::cursor(&mut start, reply.cursor);
    start.extend_from_slice(if reply.gap.is_some() { br#","gap":true"# } else { br#","gap":false"# });
    if let Some(missed) = reply.gap.and_then(|gap| gap.missed) {
        start.extend_from_slice(br#","missed":"#);
        json::digits(&mut start, missed);
    }
    start.extend_from_slice(br#","messages":["#);
    responder.begin(session.out, Status::Ok, JSON);
    session.out.extend_from_slice(length(start.len() + messages.len() + END.len()).as_bytes());
    if !responder.head_only {
        session.out.extend_from_slice(&start);
        session.send(messages);
        session.out.extend_from_slice(END);
    }
    answered(session, responder)
}
