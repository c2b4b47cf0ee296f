//! `/channels/NAME`: a POST publishes, and a GET polls.

use super::request::{Framing, Head, parameters};
use super::response::{JSON, Responder};
use super::{Session, answered, refused};
use crate::server::client::Client;
use crate::server::failure::{Failure, Outcome, Status};
use crate::server::poll::{MAX_COUNT, Page, Poll, parse_cursor};
use crate::server::protocol::Ack;
use crate::server::{json, parse_duration};
use crate::{OLDEST, Polled};
use std::borrow::Cow;
use std::time::Duration;

/// A body must grow by this much in each `request_timeout`.
const LEAST_PROGRESS: usize = 64 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// A publish whose body is still coming.
pub(in crate::server) struct Upload {
    responder: Responder,
    channel: Vec<u8>,
    framing: Framing,
    pub(super) body: Vec<u8>,
    /// The body's length at the last alarm.
    checked: usize,
}

/// Returns how much of `input`, which follows the head, it used.
pub(super) fn publish(
    client: &mut Client<'_>,
    head: &Head<'_>,
    responder: &Responder,
    channel: Cow<'_, [u8]>,
    input: &[u8],
) -> Outcome<(usize, Session)> {
    let len = head.framing.announced();
    client.check_publish((&channel).into(), len)?;
    if let Some(body) = input.get(..len).filter(|_| head.framing != Framing::ChunkSize) {
        return Ok((len, store(client, responder, &channel, body)));
    }
    if head.expects_continue {
        client.out.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
    }
    client.set_alarm(Some(client.server.options.request_timeout));
    let (responder, channel) = (responder.clone(), channel.into());
    Ok((
        0,
        Session::Upload(Box::new(Upload { responder, channel, framing: head.framing, body: Vec::new(), checked: 0 })),
    ))
}

fn store(client: &mut Client<'_>, responder: &Responder, channel: &[u8], body: &[u8]) -> Session {
    client.publish(channel.into(), 0, &[body], Ack::Http(responder.clone()));
    answered(client, responder)
}

impl Upload {
    /// Returns how much of `input` it used and, once the request is over, what comes next.
    pub(super) fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) -> (usize, Option<Session>) {
        let read = self.framing.read(input, &mut self.body).and_then(|used| {
            let len = self.body.len().saturating_add(self.framing.announced());
            Ok(client.engine().config().check_message(len).map(|()| used)?)
        });
        match read {
            Ok(used) if self.framing != Framing::Done => (used, None),
            Ok(used) => (used, Some(store(client, &self.responder, &self.channel, &self.body))),
            Err(failure) => (0, Some(self.give_up(client, &failure))),
        }
    }

    pub(super) fn check_pace(&mut self, client: &mut Client<'_>) {
        client.set_alarm(Some(client.server.options.request_timeout));
        if self.body.len() - std::mem::replace(&mut self.checked, self.body.len()) < LEAST_PROGRESS {
            self.give_up(client, &Status::TooSlow.because("the body came more slowly than --request-timeout allows"));
        }
    }

    pub(super) fn give_up(&mut self, client: &mut Client<'_>, failure: &Failure) -> Session {
        self.responder.keep_alive = false;
        refused(client, &self.responder, failure)
    }
}

pub(in crate::server) struct LongPoll {
    responder: Responder,
    poll: Poll,
}

pub(super) fn poll(
    client: &mut Client<'_>,
    head: &Head<'_>,
    responder: &Responder,
    channel: &[u8],
) -> Outcome<Session> {
    let (mut poll, mut wait) = (Poll { channel: channel.into(), since: OLDEST, count: MAX_COUNT }, Duration::ZERO);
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
    if client.must_await(poll.since) {
        return Ok(Session::Postponed);
    }
    Ok(match poll.begin(client, wait)? {
        Some(page) => send_page(client, responder, &page),
        None => Session::LongPoll(Box::new(LongPoll { responder: responder.clone(), poll })),
    })
}

impl LongPoll {
    pub(super) fn abort(&mut self, client: &mut Client<'_>, reason: Option<&Failure>) {
        self.responder.keep_alive = false;
        match reason {
            Some(failure) => self.responder.refuse(client.out, failure),
            None => _ = self.end(client, None),
        }
    }

    pub(super) fn end(&self, client: &mut Client<'_>, news: Option<&Polled>) -> Session {
        match self.poll.end(client, news) {
            Ok(page) => send_page(client, &self.responder, &page),
            Err(failure) => refused(client, &self.responder, &failure),
        }
    }
}

fn send_page(client: &mut Client<'_>, responder: &Responder, page: &Page) -> Session {
    responder.send(client.out, Status::Ok, JSON, |to| {
        to.reserve(page.bytes + 48 * (page.count + 2));
        to.push(b'{');
        json::cursor(to, page.cursor);
        to.extend_from_slice(if page.gap.is_some() { br#","gap":true"# } else { br#","gap":false"# });
        if let Some(missed) = page.gap.and_then(|gap| gap.missed) {
            to.extend_from_slice(br#","missed":"#);
            json::digits(to, missed);
        }
        to.extend_from_slice(br#","messages":["#);
        page.messages().enumerate().for_each(|(index, message)| {
            to.extend_from_slice(if index == 0 { b"{" } else { b",{" });
            json::message(to, message);
            to.push(b'}');
        });
        to.extend_from_slice(b"]}");
    });
    answered(client, responder)
}
