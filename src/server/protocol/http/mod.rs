//! HTTP: publishing, long polls, Server-Sent Events, WebSocket, and the console.

mod chunked;
mod event_format;
mod events;
mod origin;
mod pages;
mod polls;
mod publish;
mod request;
mod response;
mod websocket;

use crate::Topic;
use crate::server::session::{Cue, Failure, Outcome, Protocol, Session, Status};
use polls::LongPoll;
use publish::Upload;
use request::{Framing, Head};
use response::Responder;
use std::borrow::Cow;

pub(super) enum Http {
    /// Between requests, with so many bytes of the next one's head.
    Ready(usize),
    /// The request that it has not used is to be begun again, in its next turn.
    Postponed,
    Upload(Box<Upload>),
    LongPoll(Box<LongPoll>),
    Events(events::Stream),
    WebSocket(Box<websocket::Socket>),
}

impl Default for Http {
    fn default() -> Self {
        Self::Ready(0)
    }
}

/// Ends an exchange whose response has been written.
fn answered(session: &mut Session<'_>, responder: &Responder) -> Http {
    if !responder.keep_alive {
        session.close();
    }
    session.set_alarm(Some(session.options().idle_timeout));
    // Rights last for one request, so their end must not close a connection that a proxy keeps in its pool.
    session.clear_expiry();
    Http::default()
}

pub(super) fn no_room() -> Vec<u8> {
    let mut response = Vec::new();
    Responder::default()
        .refuse(&mut response, &Status::Unavailable.because("as many are connected as max-connections allows"));
    response
}

fn refused(session: &mut Session<'_>, responder: &Responder, failure: &Failure) -> Http {
    responder.refuse(session.out, failure);
    answered(session, responder)
}

impl Protocol for Http {
    fn held(&self) -> usize {
        match self {
            Self::Upload(upload) => upload.body.len(),
            Self::WebSocket(socket) => socket.held(),
            _ => 0,
        }
    }

    fn act(&mut self, session: &mut Session<'_>, cue: Cue<'_>) -> usize {
        match (&mut *self, cue) {
            (_, Cue::Opened) => session.set_alarm(Some(session.options().request_timeout)),
            (_, Cue::Input(input)) => return self.receive(session, input),
            (Self::Events(stream), cue) => stream.act(session, cue),
            (Self::WebSocket(socket), cue) => socket.act(session, cue),
            (Self::LongPoll(poll), Cue::PollEnded(news)) => *self = poll.end(session, news),
            (Self::Ready(_) | Self::Postponed, Cue::Alarm | Cue::Ending(_)) if session.is_owed_a_reply() => {
                session.set_alarm(Some(session.options().idle_timeout))
            }
            (Self::LongPoll(poll), Cue::Ending(reason)) => poll.abort(session, reason),
            (Self::Upload(_) | Self::Ready(_), Cue::Alarm) if session.transport().is_held_up() => {
                session.set_alarm(Some(session.options().request_timeout))
            }
            (Self::Upload(upload), Cue::Alarm) => upload.check_pace(session),
            (Self::Upload(upload), Cue::Ending(reason)) => {
                _ = upload.give_up(session, reason.unwrap_or(&Status::Unavailable.because("the server is stopping")))
            }
            (Self::Ready(1..), Cue::Ending(Some(failure))) => Responder::default().refuse(session.out, failure),
            (Self::Ready(0), Cue::Alarm) => session.close(),
            (Self::Ready(_), Cue::Alarm) => {
                let failure = Status::TooSlow.because("the head took longer than --request-timeout");
                *self = refused(session, &Responder::default(), &failure);
            }
            _ => {}
        }
        0
    }
}

impl Http {
    fn receive(&mut self, session: &mut Session<'_>, input: &[u8]) -> usize {
        let mut rest = input;
        if matches!(self, Self::Postponed) {
            *self = Self::default();
        }
        loop {
            let (used, next) = match self {
                Self::Ready(searched) => match request::parse_head(rest, *searched) {
                    // Only a publish may follow a publish that is still on its way.
                    Ok(Some(head)) if head.method != "POST" && session.must_wait_for_replies() => {
                        (0, Some(Self::Postponed))
                    }
                    Ok(Some(head)) => {
                        let (body, next) = begin(session, &head, &rest[head.len..]);
                        (if matches!(next, Self::Postponed) { 0 } else { head.len + body }, Some(next))
                    }
                    Ok(None) => {
                        if std::mem::replace(searched, rest.len()) == 0 && !rest.is_empty() {
                            session.set_alarm(Some(session.options().request_timeout));
                        }
                        (0, None)
                    }
                    Err(failure) => (0, Some(refused(session, &Responder::default(), &failure))),
                },
                Self::Upload(upload) => upload.receive(session, rest),
                Self::LongPoll(_) | Self::Postponed => (0, None),
                Self::Events(_) => (rest.len(), None),
                Self::WebSocket(socket) => (socket.receive(session, rest), None),
            };
            rest = &rest[used..];
            let Some(next) = next else { break };
            *self = next;
            if rest.is_empty() || session.must_stop() {
                break;
            }
        }
        input.len() - rest.len()
    }
}

/// Acts on a head. Returns how much of `body` that used, and what comes next.
fn begin(session: &mut Session<'_>, head: &Head<'_>, body: &[u8]) -> (usize, Http) {
    session.count_requests(1);
    session.identity().last_command = "http";
    let origin = origin::allowed(head, session.options());
    let mut responder = Responder { keep_alive: head.keep_alive, head_only: head.method == "HEAD", origin };
    let decoded =
        |prefix| head.path.strip_prefix(prefix).map(|name| Cow::from(percent_encoding::percent_decode_str(name)));
    let (channel, pattern) = (decoded("/channels/"), decoded("/patterns/"));
    let checked = check(session, head, &mut responder);
    let outcome = match (checked, channel) {
        (Ok(()), Some(channel)) if head.method == "POST" => publish::begin(session, head, &responder, channel, body),
        (checked, channel) => {
            // Only a publish has a use for a body.
            responder.keep_alive &= head.framing == Framing::Done;
            let topic = channel.as_deref().map(Topic::from).or(pattern.as_deref().map(Topic::Pattern));
            checked.and_then(|()| route(session, head, &responder, topic)).map(|next| (0, next))
        }
    };
    outcome.unwrap_or_else(|failure| {
        responder.keep_alive &= head.framing == Framing::Done;
        (0, refused(session, &responder, &failure))
    })
}

fn check(session: &mut Session<'_>, head: &Head<'_>, responder: &mut Responder) -> Outcome {
    if !session.has_credentials() {
        origin::check_host(head, session.options()).map_err(|failure| session.count_refusal(failure))?;
    }
    if responder.origin.is_none() && pages::asset(head.path).is_none() {
        origin::check_same(head).map_err(|failure| {
            // A browser shows neither the page nor its user why a WebSocket was refused.
            log_limited!(Warn, "refused a page: {failure}");
            session.count_refusal(failure)
        })?;
    }
    // A proxy may send different users' requests over one connection, so each stands alone.
    let bearer = head.authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let in_query = || request::parameters(head.query).find(|(name, _)| *name == "token").map(|(_, token)| token);
    let proof = bearer.map(|(_, token)| token.trim().into()).or_else(in_query);
    // A preflight has the URL's token, and must pass without it.
    let proof = proof.filter(|_| head.method != "OPTIONS");
    let authenticated = session.authenticate(proof.as_deref());
    session.restart_expiry();
    // Closing makes guessing cost connections.
    responder.keep_alive &= authenticated.is_ok();
    authenticated
}

fn route(session: &mut Session<'_>, head: &Head<'_>, responder: &Responder, topic: Option<Topic<'_>>) -> Outcome<Http> {
    let methods = match head.path {
        _ if matches!(topic, Some(Topic::Channel(_))) => "GET, POST, HEAD, OPTIONS",
        "/ws" => "GET, OPTIONS",
        path if topic.is_some() || path == "/events" || pages::exists(path) => "GET, HEAD, OPTIONS",
        _ => {
            return Err(Status::NotFound
                .because("there is no such path; try /, /channels/NAME, /patterns/GLOB, /events or /ws"));
        }
    };
    match (head.method, head.path, topic) {
        ("GET" | "HEAD", _, Some(topic)) => return polls::begin(session, head, responder, topic),
        ("GET" | "HEAD", "/events", _) => return events::open(session, head, responder),
        ("GET", "/ws", _) => return websocket::open(session, head),
        ("GET" | "HEAD", path, _) if pages::exists(path) => pages::serve(session, responder, path)?,
        ("OPTIONS", path, _) => {
            // HAProxy checks health with this method. A browser's preflight must pass, for its page to see the 503.
            if path == "/healthz" && head.origin.is_empty() {
                session.services().sequencer.check_health()?;
            }
            let names = origin::allowed_headers(head)?;
            let headers = format!(
                "Allow: {methods}\r\nAccess-Control-Allow-Methods: {methods}\r\nAccess-Control-Max-Age: 7200\r\n\
                 Access-Control-Allow-Headers: {names}\r\n\r\n"
            );
            responder.begin(session.out, Status::NoContent, &headers);
        }
        _ => {
            let failure = Status::WrongMethod.because(format_args!("the methods here are {methods}"));
            responder.refuse_with(session.out, &failure, &format!("Allow: {methods}\r\n"));
        }
    }
    Ok(answered(session, responder))
}
