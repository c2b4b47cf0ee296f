//! What a pattern can know of messages whose channels may be gone: the latest that has left, by the
//! first bytes of its name. Names share buckets, so a loss can be overstated, but never understated.

use crate::engine::sync::{AtomicU64, MODEL_CHECKING, SeqCst};
use crate::engine::{Name, Namespace, Timestamp, glob};

const PREFIX: usize = 4;
const BUCKETS: usize = if MODEL_CHECKING { 1 } else { 1024 };

pub(crate) struct Losses(Box<[AtomicU64]>);

impl Default for Losses {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| AtomicU64::new(0)).collect())
    }
}

/// The first byte picks a group, so that a glob with a short prefix need not look at all buckets.
const GROUP: usize = BUCKETS.div_ceil(32);

fn group(first: u8) -> usize {
    usize::from(first) * GROUP % BUCKETS
}

#[inline]
fn bucket(name: &[u8]) -> usize {
    let prefix = name.first_chunk::<PREFIX>().map_or(0, |prefix| u32::from_le_bytes(*prefix));
    group(name.first().copied().unwrap_or(0)) + (prefix.wrapping_mul(0x9E37_79B1) >> 24) as usize % GROUP
}

impl Losses {
    /// Call it before the message can no longer be read.
    #[inline]
    pub(crate) fn note(&self, name: Name<'_>, timestamp: Timestamp) {
        let bucket = &self.0[bucket(name.bytes)];
        if name.namespace == Namespace::Plain && bucket.load(SeqCst) < timestamp {
            bucket.fetch_max(timestamp, SeqCst);
        }
    }

    /// No message that matches `glob` and has left is later than this.
    pub(crate) fn latest(&self, glob: &[u8]) -> Timestamp {
        let buckets = match glob::literal_prefix(glob) {
            [] => &self.0[..],
            prefix if prefix.len() < PREFIX => &self.0[group(prefix[0])..][..GROUP],
            prefix => &self.0[bucket(prefix)..][..1],
        };
        buckets.iter().map(|bucket| bucket.load(SeqCst)).max().unwrap_or(0)
    }
}
