//! HTTP/1.1 framing: heads, and bodies of either kind.
//!
//! Whatever a proxy in front might read differently is refused, so that no request hides in another.

use crate::server::session::{Outcome, Status};
use std::mem::MaybeUninit;

const MAX_HEAD: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
/// For a chunk's size with its extensions, and for a trailer.
const MAX_LINE: usize = 4 << 10;

/// A request's line, and the headers that matter here. One that is absent is empty.
#[derive(Default)]
pub(super) struct Head<'a> {
    /// How many bytes it takes.
    pub(super) len: usize,
    pub(super) framing: Framing,
    pub(super) method: &'a str,
    pub(super) path: &'a str,
    pub(super) query: &'a str,
    pub(super) is_1_1: bool,
    pub(super) keep_alive: bool,
    pub(super) expects_continue: bool,
    pub(super) wants_websocket: bool,
    pub(super) host: &'a str,
    pub(super) origin: &'a str,
    pub(super) fetch_site: &'a str,
    /// What a preflight asks to be allowed.
    pub(super) requested_headers: &'a str,
    pub(super) authorization: &'a str,
    pub(super) last_event_id: &'a str,
    pub(super) websocket_key: &'a str,
    pub(super) websocket_version: &'a str,
}

/// Where a body has come to.
#[derive(Clone, Copy, PartialEq, Eq, Default, Debug)]
pub(super) enum Framing {
    #[default]
    Done,
    /// Bytes are missing, and they are the last.
    Length(usize),
    ChunkSize,
    Chunk(usize),
    ChunkEnd,
    Trailers,
}

fn invalid<T>(cause: impl std::fmt::Display) -> Outcome<T> {
    Err(Status::Invalid.because(cause))
}

fn has_token(list: &str, token: &str) -> bool {
    list.split(',').any(|word| word.trim().eq_ignore_ascii_case(token))
}

/// Parses the head at the start of `input`, of which `searched` bytes are known not to hold all of one.
pub(super) fn parse_head(input: &[u8], searched: usize) -> Outcome<Option<Head<'_>>> {
    let input = &input[..input.len().min(MAX_HEAD)];
    let has_end = |new: &[u8]| {
        memchr::memchr_iter(b'\n', new).any(|at| matches!(new[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
    };
    let (mut request, mut headers) = (httparse::Request::new(&mut []), [const { MaybeUninit::uninit() }; MAX_HEADERS]);
    let parsed = if searched == 0 || has_end(&input[searched.min(input.len()).saturating_sub(2)..]) {
        request.parse_with_uninit_headers(input, &mut headers)
    } else {
        Ok(httparse::Status::Partial)
    };
    let too_large =
        || Status::HeadTooLarge.because(format_args!("a head may have {MAX_HEAD} bytes and {MAX_HEADERS} headers"));
    match parsed {
        Ok(httparse::Status::Complete(len)) => read_head(&request, len).map(Some),
        Ok(httparse::Status::Partial) if input.len() < MAX_HEAD => Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(too_large()),
        Err(error) => invalid(format_args!("this is not an HTTP/1.1 request: {error}")),
    }
}

fn read_head<'a>(request: &httparse::Request<'_, 'a>, len: usize) -> Outcome<Head<'a>> {
    let is_1_1 = request.version == Some(1);
    let mut head = Head { len, is_1_1, method: request.method.unwrap_or_default(), ..Head::default() };
    let (mut length, mut coding, mut expect, mut upgrade) = ("", "", "", "");
    let (mut close, mut keep_alive, mut upgrading) = (false, false, false);
    for header in request.headers.iter() {
        let mut lower = [0; 30];
        let Some(name) = lower.get_mut(..header.name.len()) else { continue };
        name.copy_from_slice(header.name.as_bytes());
        name.make_ascii_lowercase();
        let mut connection = "";
        let field = match &*name {
            b"host" => &mut head.host,
            b"origin" => &mut head.origin,
            b"sec-fetch-site" => &mut head.fetch_site,
            b"access-control-request-headers" => &mut head.requested_headers,
            b"authorization" => &mut head.authorization,
            b"last-event-id" => &mut head.last_event_id,
            b"sec-websocket-key" => &mut head.websocket_key,
            b"sec-websocket-version" => &mut head.websocket_version,
            b"content-length" | b"transfer-encoding" if header.value.is_empty() => {
                return invalid(format_args!("the header {} is empty", header.name));
            }
            b"content-length" => &mut length,
            b"transfer-encoding" => &mut coding,
            b"expect" => &mut expect,
            b"upgrade" => &mut upgrade,
            b"connection" => &mut connection,
            _ => continue,
        };
        match str::from_utf8(header.value) {
            Ok(value) if field.is_empty() => *field = value,
            _ => return invalid(format_args!("the header {} must be text, and come once", header.name)),
        }
        if !connection.is_empty() {
            close |= has_token(connection, "close");
            keep_alive |= has_token(connection, "keep-alive");
            upgrading |= has_token(connection, "upgrade");
        }
    }
    let mut target = request.path.unwrap_or_default();
    if let Some(rest) = target.strip_prefix("http://").or(target.strip_prefix("https://")) {
        (head.host, target) = rest.find('/').map_or((rest, "/"), |slash| rest.split_at(slash));
    }
    if is_1_1 && head.host.is_empty() {
        return invalid("the header Host is missing");
    }
    (head.path, head.query) = target.split_once('?').unwrap_or((target, ""));
    head.keep_alive = !close && (is_1_1 || keep_alive);
    head.wants_websocket = is_1_1 && upgrading && has_token(upgrade, "websocket");
    head.expects_continue = is_1_1 && !expect.is_empty();
    if head.expects_continue && !expect.eq_ignore_ascii_case("100-continue") {
        return Err(Status::UnknownExpectation.because("only 100-continue can be expected"));
    }
    head.framing = framing(length, coding, is_1_1)?;
    Ok(head)
}

fn framing(length: &str, coding: &str, is_1_1: bool) -> Outcome<Framing> {
    match (length, coding) {
        ("", "") => Ok(Framing::Done),
        (_, "") if length.bytes().all(|byte| byte.is_ascii_digit()) => Ok(match length.parse().unwrap_or(usize::MAX) {
            0 => Framing::Done,
            length => Framing::Length(length),
        }),
        (_, "") => invalid("Content-Length is not a number"),
        ("", _) if is_1_1 && coding.eq_ignore_ascii_case("chunked") => Ok(Framing::ChunkSize),
        ("", _) => Err(Status::NotImplemented.because("the only transfer coding is chunked, in HTTP/1.1")),
        _ => invalid("Content-Length and Transfer-Encoding cannot both be given"),
    }
}

impl Framing {
    /// Bytes of body that are declared and have yet to come.
    pub(super) fn announced(self) -> usize {
        if let Self::Length(missing) | Self::Chunk(missing) = self { missing } else { 0 }
    }

    /// Moves what `input` has of the body into `body`. Returns how many bytes that used.
    pub(super) fn read(&mut self, input: &[u8], body: &mut Vec<u8>) -> Outcome<usize> {
        let mut rest = input;
        while *self != Self::Done && !rest.is_empty() {
            *self = if let Self::Length(missing) | Self::Chunk(missing) = *self {
                let taken;
                (taken, rest) = rest.split_at(missing.min(rest.len()));
                body.extend_from_slice(taken);
                match (*self, missing - taken.len()) {
                    (Self::Length(_), 0) => Self::Done,
                    (Self::Length(_), missing) => Self::Length(missing),
                    (_, 0) => Self::ChunkEnd,
                    (_, missing) => Self::Chunk(missing),
                }
            } else {
                let line = match memchr::memchr(b'\n', &rest[..rest.len().min(MAX_LINE)]) {
                    Some(end) => rest.split_off(..=end).unwrap_or_default(),
                    None if rest.len() < MAX_LINE => break,
                    None => return invalid("a line of a chunked body is too long"),
                };
                self.after(line)?
            };
        }
        Ok(input.len() - rest.len())
    }

    fn after(self, line: &[u8]) -> Outcome<Self> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Ok(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Ok(Self::Done),
            (Self::Trailers, [.., b'\r', b'\n']) => Ok(Self::Trailers),
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => match httparse::parse_chunk_size(line) {
                Ok(httparse::Status::Complete((_, 0))) => Ok(Self::Trailers),
                Ok(httparse::Status::Complete((_, size))) => Ok(Self::Chunk(size.try_into().unwrap_or(usize::MAX))),
                _ => invalid("a chunk's size is malformed"),
            },
            _ => invalid("a chunked body is malformed"),
        }
    }
}

/// The decoded parameters of a query, in order.
pub(super) fn parameters(query: &str) -> impl Iterator<Item = (&str, Vec<u8>)> {
    query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, ""))).map(|(name, value)| {
        // Names are bytes, which a decoder of forms would turn into text.
        (name, percent_encoding::percent_decode_str(&value.replace('+', " ")).collect())
    })
}
