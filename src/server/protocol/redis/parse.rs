//! Redis requests: arrays of bulk strings, and inline commands as a person types them.
//!
//! A declared length is checked against the limits at once, and never allocated. A request that
//! arrives in pieces is not scanned again from its start for each.

use crate::Config;

/// Redis's limit on an inline command, and on a line that gives a length.
const MAX_LINE: usize = 64 << 10;
const MAX_ARGUMENTS: i64 = 1 << 20;
/// What a request may have beside one message. It is also enough for any one argument that is not
/// a message, so that a small `max_message` does not refuse a long name.
const MAX_OVERHEAD: usize = 16 << 20;

pub(super) enum Request {
    Incomplete,
    /// This many bytes, with the arguments in the caller's list. There may be none.
    Array(usize),
    Inline(usize, Vec<Vec<u8>>),
}

/// The text after `ERR `. The connection cannot go on, because where the next request starts is unknown.
pub(super) struct Fatal(pub(super) String);

#[cold]
fn protocol_error(cause: &str) -> Fatal {
    Fatal(format!("Protocol error: {cause}"))
}

#[derive(Default)]
pub(super) struct Parser {
    /// Of an incomplete request: bytes that need no second look, and arguments after them.
    checked: usize,
    missing: usize,
}

impl Parser {
    /// Whether part of a request has come.
    pub(super) fn has_begun(&self) -> bool {
        self.checked > 0
    }

    /// Parses the request at the start of `input`. After `Incomplete`, call again with more of it.
    #[inline]
    pub(super) fn parse<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Config,
        arguments: &mut Vec<&'a [u8]>,
    ) -> Result<Request, Fatal> {
        match input.first() {
            None => return Ok(Request::Incomplete),
            Some(b'*') => {}
            Some(_) => return self.parse_inline(input),
        }
        if self.missing > 0 && self.bulks(input, self.checked, self.missing, limits, |_| ())?.is_none() {
            return Ok(Request::Incomplete);
        }
        let Some((count, at)) = number(input, 1, "too big mbulk count string")? else { return Ok(Request::Incomplete) };
        let count =
            count.filter(|&count| count <= MAX_ARGUMENTS).ok_or_else(|| protocol_error("invalid multibulk length"))?;
        arguments.clear();
        let end = self.bulks(input, at, count.max(0) as usize, limits, |argument| arguments.push(argument))?;
        Ok(end.map_or(Request::Incomplete, Request::Array))
    }

    /// Shows `visit` the `count` bulk strings from `at` on, and returns where they end.
    #[inline]
    fn bulks<'a>(
        &mut self,
        input: &'a [u8],
        mut at: usize,
        count: usize,
        limits: &Config,
        mut visit: impl FnMut(&'a [u8]),
    ) -> Result<Option<usize>, Fatal> {
        for missing in (1..=count).rev() {
            let Some((bulk, end)) = bulk(input, at, limits)? else {
                (self.checked, self.missing) = (at, missing);
                return Ok(None);
            };
            visit(bulk);
            at = end;
        }
        *self = Self::default();
        Ok(Some(at))
    }

    fn parse_inline(&mut self, input: &[u8]) -> Result<Request, Fatal> {
        let searched = &input[self.checked..input.len().min(MAX_LINE + 1)];
        let Some(end) = searched.iter().position(|&byte| byte == b'\n').map(|found| self.checked + found) else {
            self.checked = input.len();
            return if input.len() > MAX_LINE {
                Err(protocol_error("too big inline request"))
            } else {
                Ok(Request::Incomplete)
            };
        };
        self.checked = 0;
        let words = split_words(&input[..end]).ok_or_else(|| protocol_error("unbalanced quotes in request"))?;
        Ok(Request::Inline(end + 1, words))
    }
}

#[inline(always)]
fn bulk<'a>(input: &'a [u8], at: usize, limits: &Config) -> Result<Option<(&'a [u8], usize)>, Fatal> {
    let Some((len, start)) = number(input, at + 1, "too big bulk count string")? else { return Ok(None) };
    if input[at] != b'$' {
        return Err(protocol_error(&format!("expected '$', got '{}'", char::from(input[at]))));
    }
    let len = len.and_then(|len| usize::try_from(len).ok()).ok_or_else(|| protocol_error("invalid bulk length"))?;
    if len > MAX_LINE.max(limits.max_name).max(limits.max_pattern) {
        limits.check_message(len).map_err(|error| Fatal(error.to_string()))?;
    }
    let end = start.saturating_add(len);
    if end > limits.max_message + MAX_OVERHEAD {
        return Err(Fatal(format!(
            "request is too large: max-message allows {} bytes in all",
            limits.max_message + MAX_OVERHEAD
        )));
    }
    match input.get(end..end + 2) {
        None => Ok(None),
        Some(b"\r\n") => Ok(Some((&input[start..end], end + 2))),
        Some(_) => Err(protocol_error("a bulk string is not as long as it was declared to be")),
    }
}

/// The line at `at`, if it is complete: its number, if it is one, and where the next line starts.
#[inline(always)]
fn number(input: &[u8], at: usize, too_long: &str) -> Result<Option<(Option<i64>, usize)>, Fatal> {
    let line = input.get(at..).unwrap_or_default();
    // Nearly every length has one or two digits.
    match *line {
        [ones @ b'0'..=b'9', b'\r', b'\n', ..] => return Ok(Some((Some(i64::from(ones - b'0')), at + 3))),
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            return Ok(Some((Some(i64::from(tens - b'0') * 10 + i64::from(ones - b'0')), at + 4)));
        }
        _ => {}
    }
    long_number(line, at, too_long)
}

fn long_number(line: &[u8], at: usize, too_long: &str) -> Result<Option<(Option<i64>, usize)>, Fatal> {
    match line.iter().take(MAX_LINE).position(|&byte| byte == b'\r') {
        Some(len) => Ok(line.get(len + 1).map(|&next| (integer(&line[..len]).filter(|_| next == b'\n'), at + len + 2))),
        None if line.len() >= MAX_LINE => Err(protocol_error(too_long)),
        None => Ok(None),
    }
}

/// An integer as Redis accepts it: no plus sign, no leading zero, no space.
pub(super) fn integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

/// Splits a line as redis-cli does. Fails if a quote is open, or closes in the middle of a word.
fn split_words(mut line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(words);
        }
        let len =
            line.iter().position(|byte| byte.is_ascii_whitespace() || b"\"'".contains(byte)).unwrap_or(line.len());
        let mut word = line[..len].to_vec();
        line = match &line[len..] {
            [quote @ (b'"' | b'\''), rest @ ..] => unquote(*quote, rest, &mut word)?,
            rest => rest,
        };
        words.push(word);
    }
}

fn unquote<'a>(quote: u8, mut text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    loop {
        let (byte, rest) = match (quote, text) {
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if digit(high).and(digit(low)).is_some() => {
                (digit(high)? * 16 + digit(low)?, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => (
                b"nrtba".iter().position(|letter| letter == escaped).map_or(*escaped, |index| b"\n\r\t\x08\x07"[index]),
                rest,
            ),
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [end, rest @ ..]) if *end == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
            (_, []) => return None,
        };
        word.push(byte);
        text = rest;
    }
}
