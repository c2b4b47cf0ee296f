//! The pieces of JSON that protocols write by hand, because each message passes through them.

use crate::{Gap, Message, Origin, Receipt, Timestamp};
use base64::prelude::{BASE64_STANDARD, Engine as _};

pub(super) fn string(to: &mut Vec<u8>, text: &str) {
    // Writing to a vector cannot fail.
    let _ = serde_json::to_writer(to, text);
}

/// The bytes as text, unless they are not UTF-8, or are long and would grow by half in JSON.
#[inline]
pub(super) fn as_text(bytes: &[u8]) -> Option<&str> {
    const LONG: usize = 1 << 20;
    let growth = |&byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 1,
        ..b' ' => 5,
        _ => 0,
    };
    str::from_utf8(bytes)
        .ok()
        .filter(|_| bytes.len() <= LONG || bytes.iter().map(growth).sum::<usize>() <= bytes.len() / 2)
}

/// The member `key`, or `key_base64` if the bytes are not [text](as_text).
#[inline]
pub(super) fn bytes(to: &mut Vec<u8>, key: &str, bytes: &[u8]) {
    to.push(b'"');
    to.extend_from_slice(key.as_bytes());
    match as_text(bytes) {
        Some(text) => {
            to.extend_from_slice(b"\":");
            string(to, text);
        }
        None => {
            to.extend_from_slice(b"_base64\":");
            string(to, &BASE64_STANDARD.encode(bytes));
        }
    }
}

#[inline]
pub(super) fn digits(to: &mut Vec<u8>, number: impl itoa::Integer) {
    to.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// A string, because it is too large for JavaScript's numbers.
#[inline]
pub(super) fn cursor(to: &mut Vec<u8>, cursor: Timestamp) {
    to.extend_from_slice(br#""cursor":""#);
    digits(to, cursor);
    to.push(b'"');
}

/// The members `cursor` and `data`.
#[inline]
pub(super) fn message(to: &mut Vec<u8>, message: Message<'_>) {
    cursor(to, message.timestamp);
    to.push(b',');
    bytes(to, "data", message.data);
}

/// The members `channel` and, if there is one, `pattern`, and a comma.
#[inline]
pub(super) fn origin(to: &mut Vec<u8>, origin: Origin<'_>) {
    if let Some(pattern) = origin.pattern {
        bytes(to, "pattern", pattern);
        to.push(b',');
    }
    if origin.pattern.is_none() || !origin.channel.is_empty() {
        bytes(to, "channel", origin.channel);
        to.push(b',');
    }
}

/// The members `cursor` and `missed`.
pub(super) fn gap(to: &mut Vec<u8>, gap: Gap) {
    cursor(to, gap.timestamp);
    to.extend_from_slice(br#","missed":"#);
    let _ = serde_json::to_writer(to, &gap.missed);
}

/// The members `cursor` and `receivers`.
pub(super) fn receipt(to: &mut Vec<u8>, receipt: Receipt) {
    cursor(to, receipt.timestamp);
    to.extend_from_slice(br#","receivers":"#);
    digits(to, receipt.receivers);
}
