//! HTTP: publishing, long polls, Server-Sent Events, WebSocket, and the console.

mod channels;
mod chunked;
mod event_format;
mod events;
mod origin;
mod pages;
pub(super) mod request;
mod response;
mod stamper;
pub(super) mod websocket;

pub(super) use event_format::EventFormat;
pub(super) use response::Responder;
pub(super) use stamper::Stamper;
pub(super) use websocket::encode_frame;

use super::client::Client;
use super::failure::{Failure, Outcome, Status};
use super::protocol::Cue;
use channels::{LongPoll, Upload};
use request::{Framing, Head};

pub(super) enum Session {
    /// Between requests, with so many bytes of the next one's head.
    Ready(usize),
    /// The request that it has not used is to be begun again, in its next turn.
    Postponed,
    Upload(Box<Upload>),
    LongPoll(Box<LongPoll>),
    Events(Box<events::Stream>),
    WebSocket(Box<websocket::Socket>),
}

impl Default for Session {
    fn default() -> Self {
        Self::Ready(0)
    }
}

/// Ends an exchange whose response has been written.
fn answered(client: &mut Client<'_>, responder: &Responder) -> Session {
    client.closing |= !responder.keep_alive;
    client.set_alarm(Some(client.server.options.idle_timeout));
    // Rights last for one request, so their end must not close a connection that a proxy keeps in its pool.
    client.clear_expiry();
    Session::default()
}

pub(super) fn no_room() -> Vec<u8> {
    let mut response = Vec::new();
    Responder::default()
        .refuse(&mut response, &Status::Unavailable.because("as many are connected as max-connections allows"));
    response
}

fn refused(client: &mut Client<'_>, responder: &Responder, failure: &Failure) -> Session {
    responder.refuse(client.out, failure);
    answered(client, responder)
}

impl Session {
    pub(super) fn held(&self) -> usize {
        match self {
            Self::Upload(upload) => upload.body.len(),
            Self::WebSocket(socket) => socket.held(),
            _ => 0,
        }
    }

    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) -> usize {
        match (&mut *self, cue) {
            (_, Cue::Opened) => client.set_alarm(Some(client.server.options.request_timeout)),
            (_, Cue::Input(input)) => return self.receive(client, input),
            (Self::Events(stream), cue) => stream.act(client, cue),
            (Self::WebSocket(socket), cue) => socket.act(client, cue),
            (Self::LongPoll(poll), Cue::News(news)) => *self = poll.end(client, Some(news)),
            (Self::LongPoll(poll), Cue::Alarm) => *self = poll.end(client, None),
            (Self::Ready(_) | Self::Postponed, Cue::Alarm | Cue::Ending(_)) if client.is_owed_a_reply() => {
                client.set_alarm(Some(client.server.options.idle_timeout))
            }
            (Self::LongPoll(poll), Cue::Ending(reason)) => poll.abort(client, reason),
            (Self::Upload(_) | Self::Ready(_), Cue::Alarm) if client.is_held_up() => {
                client.set_alarm(Some(client.server.options.request_timeout))
            }
            (Self::Upload(upload), Cue::Alarm) => upload.check_pace(client),
            (Self::Upload(upload), Cue::Ending(reason)) => {
                _ = upload.give_up(client, reason.unwrap_or(&Status::Unavailable.because("the server is stopping")))
            }
            (Self::Ready(1..), Cue::Ending(Some(failure))) => Responder::default().refuse(client.out, failure),
            (Self::Ready(0), Cue::Alarm) => client.closing = true,
            (Self::Ready(_), Cue::Alarm) => {
                let failure = Status::TooSlow.because("the head took longer than --request-timeout");
                *self = refused(client, &Responder::default(), &failure);
            }
            _ => {}
        }
        0
    }

    fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) -> usize {
        let mut rest = input;
        if matches!(self, Self::Postponed) {
            *self = Self::default();
        }
        loop {
            let (used, next) = match self {
                Self::Ready(searched) => match request::parse_head(rest, *searched) {
                    Ok(Some(head)) => {
                        let (body, next) = begin(client, &head, &rest[head.len..]);
                        (if matches!(next, Self::Postponed) { 0 } else { head.len + body }, Some(next))
                    }
                    Ok(None) => {
                        if std::mem::replace(searched, rest.len()) == 0 && !rest.is_empty() {
                            client.set_alarm(Some(client.server.options.request_timeout));
                        }
                        (0, None)
                    }
                    Err(failure) => (0, Some(refused(client, &Responder::default(), &failure))),
                },
                Self::Upload(upload) => upload.receive(client, rest),
                Self::LongPoll(_) | Self::Postponed => (0, None),
                Self::Events(_) => (rest.len(), None),
                Self::WebSocket(socket) => (socket.receive(client, rest), None),
            };
            rest = &rest[used..];
            let Some(next) = next else { break };
            *self = next;
            if rest.is_empty() || client.has_errand() || client.must_stop() {
                break;
            }
        }
        input.len() - rest.len()
    }
}

/// Acts on a head. Returns how much of `body` that used, and what comes next.
fn begin(client: &mut Client<'_>, head: &Head<'_>, body: &[u8]) -> (usize, Session) {
    client.counters().commands.add(1);
    client.identity().last_command = "http";
    let origin = origin::allowed(head, &client.server.options);
    let mut responder = Responder { keep_alive: head.keep_alive, head_only: head.method == "HEAD", origin };
    let channel = head.path.strip_prefix("/channels/").map(|name| percent_encoding::percent_decode_str(name).into());
    let checked = check(client, head, &mut responder);
    let outcome = match (checked, channel) {
        (Ok(()), Some(channel)) if head.method == "POST" => channels::publish(client, head, &responder, channel, body),
        (checked, channel) => {
            // Only a publish has a use for a body.
            responder.keep_alive &= head.framing == Framing::Done;
            checked.and_then(|()| route(client, head, &responder, channel.as_deref())).map(|next| (0, next))
        }
    };
    outcome.unwrap_or_else(|failure| {
        responder.keep_alive &= head.framing == Framing::Done;
        (0, refused(client, &responder, &failure))
    })
}

fn check(client: &mut Client<'_>, head: &Head<'_>, responder: &mut Responder) -> Outcome {
    if !client.server.access.has_credentials() {
        origin::check_host(head, &client.server.options).map_err(|failure| client.count_refusal(failure))?;
    }
    if responder.origin.is_none() && pages::asset(head.path).is_none() {
        origin::check_same(head).map_err(|failure| {
            // A browser shows neither the page nor its user why a WebSocket was refused.
            log_limited!(Warn, "refused a page: {failure}");
            client.count_refusal(failure)
        })?;
    }
    // A proxy may send different users' requests over one connection, so each stands alone.
    let bearer = head.authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let in_query = || request::parameters(head.query).find(|(name, _)| *name == "token").map(|(_, token)| token);
    let proof = bearer.map(|(_, token)| token.trim().into()).or_else(in_query);
    // A preflight has the URL's token, and must pass without it.
    let proof = proof.filter(|_| head.method != "OPTIONS");
    let authenticated = client.authenticate(proof.as_deref());
    client.restart_expiry();
    // Closing makes guessing cost connections.
    responder.keep_alive &= authenticated.is_ok();
    authenticated
}

fn route(client: &mut Client<'_>, head: &Head<'_>, responder: &Responder, channel: Option<&[u8]>) -> Outcome<Session> {
    let methods = match head.path {
        _ if channel.is_some() => "GET, POST, HEAD, OPTIONS",
        "/ws" => "GET, OPTIONS",
        path if path == "/events" || pages::exists(path) => "GET, HEAD, OPTIONS",
        _ => return Err(Status::NotFound.because("there is no such path; try /, /channels/NAME, /events or /ws")),
    };
    match (head.method, head.path, channel) {
        ("GET" | "HEAD", _, Some(channel)) => return channels::poll(client, head, responder, channel),
        ("GET" | "HEAD", "/events", _) => return events::open(client, head, responder),
        ("GET", "/ws", _) => return websocket::open(client, head),
        ("GET" | "HEAD", path, _) if pages::exists(path) => pages::serve(client, responder, path)?,
        ("OPTIONS", path, _) => {
            // HAProxy checks health with this method. A browser's preflight must pass, for its page to see the 503.
            if path == "/healthz" && head.origin.is_empty() {
                client.server.check_health()?;
            }
            let names = origin::allowed_headers(head)?;
            let headers = format!(
                "Allow: {methods}\r\nAccess-Control-Allow-Methods: {methods}\r\nAccess-Control-Max-Age: 7200\r\n\
                 Access-Control-Allow-Headers: {names}\r\n\r\n"
            );
            responder.begin(client.out, Status::NoContent, &headers);
        }
        _ => {
            let failure = Status::WrongMethod.because(format_args!("the methods here are {methods}"));
            responder.refuse_with(client.out, &failure, &format!("Allow: {methods}\r\n"));
        }
    }
    Ok(answered(client, responder))
}
