//! Makes a time an exact cursor: for one channel, or for all.
//!
//! A push that starts now gets a timestamp after `Timeline::settled`. Only those that are under way can
//! still land behind it, and each has announced its channel (see `pushers`). Such a push is in one of
//! two places:
//!
//! - Before its swap. Raising the channel's floor makes the swap fail, and it chooses a later timestamp.
//! - After its swap. Its message is there, but readers may not have been told. So whoever fences tells them.
//!
//! Neither waits for the pusher, which may be frozen.

use super::Timestamp;
use super::channel::{Channel, Head};
use super::shared::Shared;
use crossbeam_epoch::Guard;

impl Shared {
    /// Makes the channel's later messages later than `time`. Returns how many it had had at that
    /// moment, or `None` if it has closed.
    pub(crate) fn fence(&self, channel: &Channel, time: Timestamp, guard: &Guard) -> Option<u64> {
        loop {
            match channel.head(guard) {
                Head::Closed => return None,
                Head::Light(chain) if channel.raise_floor(&chain, time) => return Some(chain.end()),
                Head::Light(_) => {}
                Head::Heavy(heavy) => match heavy.log.fence(time) {
                    Some(end) => return Some(end.sequence),
                    None => self.demote(channel, &heavy, guard),
                },
            }
        }
    }

    /// Makes every channel's later messages later than `time`, which is settled. A reader of a heavy
    /// channel has then been told of all the others. A light channel that may owe notices goes to `unnoticed`.
    #[inline]
    pub(crate) fn fence_all<'g>(&self, time: Timestamp, guard: &'g Guard, mut unnoticed: impl FnMut(&'g Channel)) {
        for hash in self.pushers.announced() {
            self.directory.for_each_with_hash(hash, guard, |channel| {
                self.fence(channel, time, guard);
                match channel.head(guard) {
                    Head::Heavy(heavy) => {
                        self.refresh_if_stale(channel, &heavy, guard);
                        heavy.ring_readers(guard);
                    }
                    _ => unnoticed(channel),
                }
            });
        }
    }
}
