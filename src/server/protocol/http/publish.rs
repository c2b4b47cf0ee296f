//! A POST to `/channels/NAME` publishes.

use super::request::{Framing, Head};
use super::response::Responder;
use super::{Http, answered, refused};
use crate::mark;
use crate::server::session::{Failure, Outcome, Session, Status};
use std::borrow::Cow;

/// A body must grow by this much in each `request_timeout`.
const LEAST_PROGRESS: usize = 64 << 10;

/// A publish whose body is still coming.
pub(in crate::server::protocol) struct Upload {
    responder: Responder,
    channel: Vec<u8>,
    framing: Framing,
    pub(super) body: Vec<u8>,
    /// The body's length at the last alarm.
    checked: usize,
}

/// Returns how much of `input`, which follows the head, it used.
pub(super) fn begin(
    session: &mut Session<'_>,
    head: &Head<'_>,
    responder: &Responder,
    channel: Cow<'_, [u8]>,
    input: &[u8],
) -> Outcome<(usize, Http)> {
    let len = head.framing.announced();
    session.check_publish((&channel).into(), len)?;
    if let Some(body) = input.get(..len).filter(|_| head.framing != Framing::ChunkSize) {
        return Ok((len, store(session, responder, &channel, body)));
    }
    if head.expects_continue {
        session.out.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
    }
    session.set_alarm(Some(session.options().request_timeout));
    let (responder, channel) = (responder.clone(), channel.into());
    Ok((0, Http::Upload(Box::new(Upload { responder, channel, framing: head.framing, body: Vec::new(), checked: 0 }))))
}

fn store(session: &mut Session<'_>, responder: &Responder, channel: &[u8], body: &[u8]) -> Http {
    session.publish(channel.into(), mark::NONE, body, responder.clone());
    answered(session, responder)
}

impl Upload {
    /// Returns how much of `input` it used and, once the request is over, what comes next.
    pub(super) fn receive(&mut self, session: &mut Session<'_>, input: &[u8]) -> (usize, Option<Http>) {
        let read = self.framing.read(input, &mut self.body).and_then(|used| {
            let len = self.body.len().saturating_add(self.framing.announced());
            Ok(session.engine().config().check_message(len).map(|()| used)?)
        });
        match read {
            Ok(used) if self.framing != Framing::Done => (used, None),
            Ok(used) => (used, Some(store(session, &self.responder, &self.channel, &self.body))),
            Err(failure) => (0, Some(self.give_up(session, &failure))),
        }
    }

    pub(super) fn check_pace(&mut self, session: &mut Session<'_>) {
        session.set_alarm(Some(session.options().request_timeout));
        if self.body.len() - std::mem::replace(&mut self.checked, self.body.len()) < LEAST_PROGRESS {
            self.give_up(session, &Status::TooSlow.because("the body came more slowly than --request-timeout allows"));
        }
    }

    pub(super) fn give_up(&mut self, session: &mut Session<'_>, failure: &Failure) -> Http {
        self.responder.keep_alive = false;
        refused(session, &self.responder, failure)
    }
}
