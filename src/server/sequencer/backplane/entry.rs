//! What the stream holds. `docs/cluster.md` has the format, which other releases must be able to read.

use crate::{Name, Namespace, Timestamp};

pub(super) const VERSION: &str = "1";
const NANOS_PER_MILLI: u64 = 1_000_000;

/// A time as a stream id: milliseconds, and the nanoseconds after them.
pub(super) fn id(time: Timestamp) -> String {
    format!("{}-{}", time / NANOS_PER_MILLI, time % NANOS_PER_MILLI)
}

pub(super) fn time(id: &[u8]) -> Option<Timestamp> {
    let (millis, nanos) = str::from_utf8(id).ok()?.split_once('-')?;
    let nanos = nanos.parse().ok().filter(|&nanos| nanos < NANOS_PER_MILLI)?;
    millis.parse::<u64>().ok()?.checked_mul(NANOS_PER_MILLI)?.checked_add(nanos).filter(|&time| time < 1 << 62)
}

/// Runs of messages, each run for one channel.
#[derive(Default)]
pub(crate) struct Batch {
    pub(super) bytes: Vec<u8>,
    pub(super) runs: usize,
    pub(super) messages: usize,
}

pub(super) struct Run<'a> {
    pub(super) channel: Name<'a>,
    pub(super) mark: u8,
    pub(super) payloads: std::ops::Range<usize>,
}

impl Batch {
    /// In bytes.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(in crate::server::sequencer) fn add(&mut self, channel: Name<'_>, mark: u8, payloads: &[&[u8]]) {
        self.bytes.reserve(10 + channel.bytes.len() + payloads.iter().map(|payload| 4 + payload.len()).sum::<usize>());
        self.bytes.extend_from_slice(&[u8::from(channel.namespace == Namespace::Shard), mark]);
        self.bytes.extend_from_slice(&(payloads.len() as u32).to_le_bytes());
        for string in [channel.bytes].iter().chain(payloads) {
            self.bytes.extend_from_slice(&(string.len() as u32).to_le_bytes());
            self.bytes.extend_from_slice(string);
        }
        (self.runs, self.messages) = (self.runs + 1, self.messages + payloads.len());
    }

    pub(super) fn append(&mut self, other: Self) {
        if self.bytes.is_empty() {
            *self = other;
        } else {
            self.bytes.extend_from_slice(&other.bytes);
            (self.runs, self.messages) = (self.runs + other.runs, self.messages + other.messages);
        }
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
}

fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_number(bytes)?;
    bytes.split_off(..len)
}

/// Takes the run at the start of `bytes`, and adds its payloads to `payloads`. Fails if it is malformed.
pub(super) fn take_run<'a>(bytes: &mut &'a [u8], payloads: &mut Vec<&'a [u8]>) -> Option<Run<'a>> {
    let namespace = *[Namespace::Plain, Namespace::Shard].get(usize::from(*bytes.split_off_first()?))?;
    let (mark, count) = (*bytes.split_off_first()?, take_number(bytes)?);
    let (channel, first) = (Name { namespace, bytes: take_string(bytes)? }, payloads.len());
    (0..count).try_for_each(|_| take_string(bytes).map(|payload| payloads.push(payload)))?;
    Some(Run { channel, mark, payloads: first..payloads.len() })
}
