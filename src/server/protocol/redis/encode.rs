//! Redis's replies and pushes.

use super::commands::Outcome;
use crate::server::session::{Encoder, Encoding};
use crate::{Gap, Message, Namespace, Origin, Timestamp};

#[inline(always)]
pub(super) fn line(to: &mut Vec<u8>, kind: u8, number: impl itoa::Integer + TryInto<u8>) {
    // Nearly every count and length has one or two digits.
    match number.try_into() {
        Ok(ones @ ..10) => to.extend_from_slice(&[kind, b'0' + ones, b'\r', b'\n']),
        Ok(both @ ..100) => to.extend_from_slice(&[kind, b'0' + both / 10, b'0' + both % 10, b'\r', b'\n']),
        _ => long_line(to, kind, number),
    }
}

fn long_line(to: &mut Vec<u8>, kind: u8, number: impl itoa::Integer) {
    to.push(kind);
    to.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    to.extend_from_slice(b"\r\n");
}

#[inline(always)]
pub(super) fn integer(to: &mut Vec<u8>, number: impl itoa::Integer + TryInto<u8>) {
    line(to, b':', number);
}

#[inline(always)]
pub(super) fn bulk(to: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    let bytes = bytes.as_ref();
    line(to, b'$', bytes.len());
    to.extend_from_slice(bytes);
    to.extend_from_slice(b"\r\n");
}

pub(super) fn simple(to: &mut Vec<u8>, text: &str) {
    to.extend_from_slice(format!("+{text}\r\n").as_bytes());
}

/// `text` starts with its code. It may quote a client, who must not be able to end the line.
pub(super) fn error(to: &mut Vec<u8>, text: &[u8]) {
    to.push(b'-');
    to.extend(text.iter().map(|&byte| if byte == b'\r' || byte == b'\n' { b' ' } else { byte }));
    to.extend_from_slice(b"\r\n");
}

pub(super) fn ok(to: &mut Vec<u8>) -> Outcome {
    simple(to, "OK");
    Ok(())
}

#[inline]
pub(super) fn cursor(to: &mut Vec<u8>, cursor: Timestamp) {
    bulk(to, itoa::Buffer::new().format(cursor));
}

/// The choices that change how a connection is spoken to.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct Dialect {
    pub(super) resp3: bool,
    pub(super) cursors: bool,
    /// It has subscribed from a cursor, and so is told of gaps.
    pub(super) gaps: bool,
}

static DIALECTS: [Dialect; 8] = {
    let (mut all, mut bits) = ([Dialect { resp3: false, cursors: false, gaps: false }; 8], 0);
    while bits < all.len() {
        all[bits] = Dialect { resp3: bits & 1 != 0, cursors: bits & 2 != 0, gaps: bits & 4 != 0 };
        bits += 1;
    }
    all
};

/// A gap's count as an integer: -1 if it is unknown.
pub(super) fn missed(to: &mut Vec<u8>, gap: Gap) {
    integer(to, gap.missed.map_or(-1, |missed| missed as i64));
}

impl Dialect {
    pub(super) fn encoding(self) -> Encoding {
        Encoding::of(&DIALECTS[usize::from(self.resp3) + 2 * usize::from(self.cursors) + 4 * usize::from(self.gaps)])
    }

    pub(super) fn version(self) -> u8 {
        if self.resp3 { 3 } else { 2 }
    }

    pub(super) fn push(self, to: &mut Vec<u8>, len: usize) {
        line(to, if self.resp3 { b'>' } else { b'*' }, len);
    }

    pub(super) fn map(self, to: &mut Vec<u8>, pairs: usize) {
        if self.resp3 { line(to, b'%', pairs) } else { line(to, b'*', 2 * pairs) }
    }

    pub(super) fn optional(self, to: &mut Vec<u8>, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => bulk(to, bytes),
            None => to.extend_from_slice(if self.resp3 { b"_\r\n" } else { b"$-1\r\n" }),
        }
    }

    /// Text for people to read.
    pub(super) fn text(self, to: &mut Vec<u8>, text: &str) {
        if !self.resp3 {
            return bulk(to, text);
        }
        line(to, b'=', 4 + text.len());
        to.extend_from_slice(["txt:", text, "\r\n"].concat().as_bytes());
    }
}

impl Encoder for Dialect {
    fn can_say_gap(&self) -> bool {
        self.gaps
    }

    fn gap(&self, origin: Origin<'_>, gap: Gap, _: Timestamp, to: &mut Vec<u8>) {
        self.push(to, 4);
        bulk(to, if origin.pattern.is_some() { "pgap" } else { "gap" });
        bulk(to, origin.pattern.unwrap_or(origin.channel));
        cursor(to, gap.timestamp);
        missed(to, gap);
    }

    #[inline(always)]
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        let len = b'3' + u8::from(origin.pattern.is_some()) + u8::from(self.cursors);
        to.extend_from_slice(&[if self.resp3 { b'>' } else { b'*' }, len]);
        match origin.pattern {
            None if origin.namespace == Namespace::Shard => to.extend_from_slice(b"\r\n$8\r\nsmessage\r\n"),
            None => to.extend_from_slice(b"\r\n$7\r\nmessage\r\n"),
            Some(pattern) => {
                to.extend_from_slice(b"\r\n$8\r\npmessage\r\n");
                bulk(to, pattern);
            }
        }
        bulk(to, origin.channel);
        bulk(to, message.data);
        if self.cursors {
            cursor(to, message.timestamp);
        }
    }
}
