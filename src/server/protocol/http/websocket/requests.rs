//! The requests in one message of a client, taken one at a time.
//!
//! A list may be long, and each of its requests gets an answer. So it is worked off over several
//! turns, and no faster than the client reads.

use super::frames::Kind;
use serde::de::IgnoredAny;
use serde_json::Deserializer;

pub(super) struct Requests {
    bytes: Vec<u8>,
    /// Where the next request's object starts, and where the last one's ends.
    start: usize,
    end: usize,
    pub(super) is_list: bool,
}

impl Requests {
    /// Fails for a list that is not JSON, in which no request can be told from the next.
    pub(super) fn new(kind: Kind, bytes: Vec<u8>) -> serde_json::Result<Option<Self>> {
        let text = bytes.trim_ascii();
        if kind == Kind::Text && text.starts_with(b"[") {
            serde_json::from_slice::<IgnoredAny>(&bytes)?;
            let is_empty = text[1..].trim_ascii() == b"]";
            let (start, end) = (bytes.len() - bytes.trim_ascii_start().len() + 1, bytes.trim_ascii_end().len() - 1);
            return Ok((!is_empty).then_some(Self { bytes, start, end, is_list: true }));
        }
        let end = (kind == Kind::Binary).then(|| memchr::memchr(b'\n', &bytes)).flatten().unwrap_or(bytes.len());
        Ok(Some(Self { bytes, start: 0, end, is_list: false }))
    }

    pub(super) fn held(&self) -> usize {
        self.bytes.len()
    }

    /// The next request's object, and its binary payload if it has one.
    #[inline]
    pub(super) fn first(&self) -> (&[u8], Option<&[u8]>) {
        let rest = &self.bytes[self.start..self.end];
        if !self.is_list {
            return (rest, self.bytes.get(self.end + 1..));
        }
        let mut values = Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
        let len = values.next().and_then(Result::ok).map_or(rest.len(), |_| values.byte_offset());
        (&rest[..len], None)
    }

    /// Those that follow the first, whose object has `len` bytes.
    #[inline]
    pub(super) fn after(mut self, len: usize) -> Option<Self> {
        self.start += len;
        self.start += memchr::memchr(b',', &self.bytes[self.start..self.end])? + 1;
        Some(self)
    }
}
