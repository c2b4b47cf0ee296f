//! Responses.

use super::origin::Allowed;
use crate::Receipt;
use crate::server::protocol::json;
use crate::server::session::{Acknowledge, Failure, Status};
use std::io::Write;
use std::time::SystemTime;

pub(super) const JSON: &str = "Content-Type: application/json\r\n";

/// What a request says about the form of its response.
#[derive(Clone, Default)]
pub(in crate::server::protocol) struct Responder {
    pub(super) keep_alive: bool,
    pub(super) head_only: bool,
    /// The other origin that may read it.
    pub(super) origin: Option<Allowed>,
}

fn phrase(status: Status) -> &'static str {
    match status {
        Status::Ok => "OK",
        Status::NoContent => "No Content",
        Status::Invalid => "Bad Request",
        Status::Unauthenticated => "Unauthorized",
        Status::Forbidden => "Forbidden",
        Status::NotFound => "Not Found",
        Status::WrongMethod => "Method Not Allowed",
        Status::TooSlow => "Request Timeout",
        Status::TooLarge => "Content Too Large",
        Status::NameTooLong => "URI Too Long",
        Status::UnknownExpectation => "Expectation Failed",
        Status::UpgradeRequired => "Upgrade Required",
        Status::TooMany => "Too Many Requests",
        Status::HeadTooLarge => "Request Header Fields Too Large",
        Status::NotImplemented => "Not Implemented",
        Status::Unavailable => "Service Unavailable",
    }
}

/// The last header of a response with a body, and the empty line.
pub(super) fn length(len: usize) -> String {
    ["Content-Length: ", itoa::Buffer::new().format(len), "\r\n\r\n"].concat()
}

impl Acknowledge for Responder {
    fn write(&self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
        match outcome {
            Ok(receipt) => self.send(to, Status::Ok, JSON, |to| {
                to.push(b'{');
                json::receipt(to, receipt);
                to.push(b'}');
            }),
            Err(failure) => self.refuse(to, failure),
        }
    }
}

impl Responder {
    /// All of a head but its empty line. Each of `headers` ends with CRLF.
    pub(super) fn begin(&self, to: &mut Vec<u8>, status: Status, headers: &str) {
        to.extend_from_slice(b"HTTP/1.1 ");
        json::digits(to, status as u16);
        let _ = write!(to, " {}\r\nDate: {}", phrase(status), httpdate::HttpDate::from(SystemTime::now()));
        to.extend_from_slice(b"\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nConnection: ");
        to.extend_from_slice(if self.keep_alive { b"keep-alive\r\n" } else { b"close\r\n" });
        if let Some(Allowed { origin, is_named }) = &self.origin {
            let _ = write!(to, "Access-Control-Allow-Origin: {origin}\r\nVary: Origin\r\n");
            if *is_named {
                to.extend_from_slice(b"Access-Control-Allow-Credentials: true\r\n");
            }
        }
        to.extend_from_slice(headers.as_bytes());
    }

    pub(super) fn send(&self, to: &mut Vec<u8>, status: Status, headers: &str, body: impl FnOnce(&mut Vec<u8>)) {
        self.begin(to, status, headers);
        let start = to.len();
        body(to);
        let len = to.len() - start;
        if self.head_only {
            to.truncate(start);
        }
        to.splice(start..start, length(len).into_bytes());
    }

    pub(super) fn refuse(&self, to: &mut Vec<u8>, failure: &Failure) {
        let extra = match failure.status {
            Status::Unauthenticated => "WWW-Authenticate: Bearer\r\n",
            Status::UpgradeRequired => "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n",
            Status::Unavailable => "Retry-After: 1\r\n",
            _ => "",
        };
        self.refuse_with(to, failure, extra);
    }

    pub(super) fn refuse_with(&self, to: &mut Vec<u8>, failure: &Failure, headers: &str) {
        self.send(to, failure.status, &[JSON, headers].concat(), |to| {
            to.extend_from_slice(br#"{"error":"#);
            json::string(to, &failure.text);
            to.push(b'}');
        });
    }
}
