//! Where pushers tell a reader of light messages.
//!
//! An inbox is one link: to the newest of a chain of notices, which lie in the chunks beside their
//! messages. So notices count against the memory limit and leave with the history, and a reader that has
//! stalled keeps nothing. A reader has one inbox for its channels, and one for each pattern.

use super::Timestamp;
use super::reader::Bell;
use super::sync::{AtomicU64, OnceBox, OrderedMap, Relaxed, SeqCst};

pub(crate) struct Inbox {
    pub(crate) newest: AtomicU64,
    /// The latest message that it may never hear of, or 0.
    lost: AtomicU64,
    /// The tokens of its channels that have become heavy, until the reader follows their logs.
    pub(crate) promoted: OnceBox<OrderedMap<u32, ()>>,
    pub(crate) bell: Bell,
}

/// Names one of a reader's subscriptions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) token: u32,
    /// Tells it from earlier owners of the token. Of two subscriptions, the lower gets a message first.
    pub(crate) rank: u32,
}

impl Key {
    #[inline(always)]
    pub(crate) fn pack(self) -> u64 {
        u64::from(self.rank) << 32 | u64::from(self.token)
    }

    #[inline(always)]
    pub(crate) fn unpack(word: u64) -> Self {
        Self { token: word as u32, rank: (word >> 32) as u32 }
    }
}

impl Inbox {
    pub(crate) fn new(bell: Bell) -> Self {
        Self { newest: AtomicU64::new(0), lost: AtomicU64::new(0), promoted: OnceBox::default(), bell }
    }

    pub(crate) fn report_loss(&self, timestamp: Timestamp) {
        self.lost.fetch_max(timestamp, SeqCst);
        self.bell.ring();
    }

    pub(crate) fn take_loss(&self) -> Timestamp {
        if self.lost.load(SeqCst) == 0 { 0 } else { self.lost.swap(0, SeqCst) }
    }

    pub(crate) fn report_promotion(&self, key: Key) {
        self.promoted.get_or_default().insert(key.token, ());
        self.bell.ring();
    }

    /// Whether the reader has yet to follow the heavy log of this channel.
    pub(crate) fn awaits_log(&self, key: Key) -> bool {
        self.promoted.get().is_some_and(|promoted| promoted.contains(&key.token))
    }

    /// Whether the reader may still want a light message of this inbox, at `timestamp`.
    pub(crate) fn awaits(&self, timestamp: Timestamp) -> bool {
        // In this order, because a reader lowers `unread_from` before it takes its notices.
        let (has_notices, progress) = (self.newest.load(SeqCst) != 0, self.bell.progress());
        progress.unread_from.load(SeqCst) <= timestamp || (has_notices && progress.delivered.load(SeqCst) < timestamp)
    }
}

/// How far a reader has come through light messages. Age does not take the others from it.
pub(crate) struct Progress {
    /// The earliest that it has taken from its inboxes and not delivered, or `NOW`.
    pub(crate) unread_from: AtomicU64,
    /// What is in its inboxes is later than this, or has been delivered.
    pub(crate) delivered: AtomicU64,
}

impl Progress {
    /// Only its reader may call this.
    #[inline]
    pub(crate) fn hold_from(&self, timestamp: Timestamp) {
        if timestamp < self.unread_from.load(Relaxed) {
            self.unread_from.store(timestamp, SeqCst);
        }
    }
}

impl Default for Progress {
    fn default() -> Self {
        Self { unread_from: AtomicU64::new(Timestamp::MAX), delivered: AtomicU64::new(0) }
    }
}
