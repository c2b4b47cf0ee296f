//! Redis's replies and pushes.

use crate::{Message, Origin};

#[inline]
pub(super) fn line(to: &mut Vec<u8>, kind: u8, number: impl itoa::Integer) {
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(number).as_bytes();
    match *digits {
        [ones] => to.extend_from_slice(&[kind, ones, b'\r', b'\n']),
        [tens, ones] => to.extend_from_slice(&[kind, tens, ones, b'\r', b'\n']),
        _ => {
            to.push(kind);
            to.extend_from_slice(digits);
            to.extend_from_slice(b"\r\n");
        }
    }
}

#[inline]
pub(super) fn integer(to: &mut Vec<u8>, number: impl itoa::Integer) {
    line(to, b':', number);
}

#[inline]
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

#[inline]
pub(in crate::server) fn message(origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
    match origin.pattern {
        None => to.extend_from_slice(b"*3\r\n$7\r\nmessage\r\n"),
        Some(pattern) => {
            to.extend_from_slice(b"*4\r\n$8\r\npmessage\r\n");
            bulk(to, pattern);
        }
    }
    bulk(to, origin.channel);
    bulk(to, message.data);
}
