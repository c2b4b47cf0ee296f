//! Keeps the pages of other sites from using a visitor's browser to reach this server.

use super::request::Head;
use crate::server::session::{Options, Outcome, Status, parse_origin, without_port};
use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

/// A page can point its own name at this server, and is then of the same origin. It cannot do so with these.
pub(super) fn check_host(head: &Head<'_>, options: &Options) -> Outcome {
    let host = without_port(head.host).trim_end_matches('.');
    let is_expected = host.is_empty()
        || host.parse::<Ipv4Addr>().is_ok()
        || host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
            .is_some_and(|host| host.parse::<Ipv6Addr>().is_ok())
        || host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
        || options.allow_host.iter().any(|allowed| allowed.eq_ignore_ascii_case(host));
    let refusal =
        || Status::Forbidden.because(format_args!("the host {host} is not expected; name it with --allow-host"));
    is_expected.then_some(()).ok_or_else(refusal)
}

/// Another origin whose pages may use the server.
#[derive(Clone)]
pub(super) struct Allowed {
    pub(super) origin: Box<str>,
    /// Only then may its requests have cookies. A proxy may take those for a login, which `*` must not open to all.
    pub(super) is_named: bool,
}

/// The request's origin, if that is another one and is allowed.
pub(super) fn allowed(head: &Head<'_>, options: &Options) -> Option<Allowed> {
    let is_listed = |origin: &str| options.allow_origin.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin));
    let is_named = head.origin != "*" && is_listed(head.origin);
    (!head.origin.is_empty() && (is_named || is_listed("*"))).then(|| Allowed { origin: head.origin.into(), is_named })
}

/// The headers that a preflight's request may have: all that it asks for, since tracing libraries add their own.
pub(super) fn allowed_headers<'a>(head: &Head<'a>) -> Outcome<&'a str> {
    let is_in_a_list = |byte: u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~, \t".contains(&byte);
    match head.requested_headers {
        "" => Ok("Authorization, Cache-Control, Content-Type, Last-Event-ID"),
        names if names.bytes().all(is_in_a_list) => Ok(names),
        _ => Err(Status::Invalid.because("Access-Control-Request-Headers must be a list of header names")),
    }
}

/// Passes this server's own pages, and programs that are not browsers.
pub(super) fn check_same(head: &Head<'_>) -> Outcome {
    let is_of_the_host = |(scheme, _)| {
        parse_origin(&format!("{scheme}://{}", head.host)).is_ok_and(|own| own.eq_ignore_ascii_case(head.origin))
    };
    let origin = if head.origin.is_empty() { "of this page" } else { head.origin };
    let refusal = |more: fmt::Arguments<'_>| {
        Status::Forbidden
            .because(format_args!("the origin {origin:.300} is not allowed; name it with --allow-origin{more}"))
    };
    match head.fetch_site {
        // The browser knows better than we do, since a proxy may have changed the host.
        "same-origin" | "none" => Ok(()),
        "" if head.origin.is_empty() || head.origin.split_once("://").is_some_and(is_of_the_host) => Ok(()),
        // Browsers do not say over plain HTTP, nor Chromium for a WebSocket.
        "" => Err(refusal(format_args!(
            ". If it is a proxy in front of this server, have it pass on the Host header with its port, which \
             came as {:.300}. For nginx: proxy_set_header Host $http_host",
            head.host
        ))),
        _ => Err(refusal(format_args!(""))),
    }
}
