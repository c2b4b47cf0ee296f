//! Pushes to many channels in a row, with the waits for memory overlapped.

use super::channel::Head;
use super::directory::GROUP;
use super::push::Target;
use super::shared::Shared;
use super::sys::prefetch_shared;
use super::{Engine, Name, Receipt, Result};
use crossbeam_epoch::Guard;

/// One batch of [`Engine::push_each`].
pub struct Push<'a, P> {
    /// Where it goes.
    pub channel: Name<'a>,
    /// Its messages, in order.
    pub payloads: &'a [P],
}

impl Engine {
    /// Does what [`push_batch`](Self::push_batch) would for each of `pushes`, in order, and returns the outcomes.
    /// Among very many channels it is about twice as fast, because it fetches the next ones meanwhile.
    pub fn push_each<P: AsRef<[u8]>>(&self, pushes: &[Push<'_, P>]) -> Vec<Result<Receipt>> {
        let mut outcomes = Vec::with_capacity(pushes.len());
        self.push_each_counted(pushes, 0, |_, outcome| outcomes.push(outcome.map(|pushed| pushed.0)));
        outcomes
    }

    /// `done` also gets the bytes that a push counts for in eviction. It may run while the thread is pinned.
    #[inline]
    pub(crate) fn push_each_counted<P: AsRef<[u8]>>(
        &self,
        pushes: &[Push<'_, P>],
        mark: u8,
        mut done: impl FnMut(&Push<'_, P>, Result<(Receipt, usize)>),
    ) {
        let (shared, mut hashes) = (self.shared(), [0; GROUP]);
        for pushes in pushes.chunks(GROUP) {
            let (guard, hashes) = (&mut None, &mut hashes[..pushes.len()]);
            hashes.iter_mut().zip(pushes).for_each(|(hash, push)| *hash = shared.directory.hash(push.channel));
            if pushes.len() > 1 {
                shared.prefetch(hashes, guard.insert(crossbeam_epoch::pin()));
            }
            for (push, &hash) in pushes.iter().zip(&*hashes) {
                done(push, self.push_many(Target::Named(push.channel), hash, mark, push.payloads, guard));
            }
        }
    }
}

impl Shared {
    /// Each pass reads what the one before it has fetched, and fetches the next link of every channel.
    fn prefetch(&self, hashes: &[u64], guard: &Guard) {
        let likely = self.directory.prefetch(hashes, guard);
        let heavy = |head| if let Head::Heavy(heavy) = head { Some(heavy) } else { None };
        let heavy: Vec<_> = likely.iter().flatten().filter_map(|channel| heavy(channel.head(guard))).collect();
        heavy.iter().for_each(|heavy| {
            [0, 63].into_iter().for_each(|offset| prefetch_shared(std::sync::Arc::as_ptr(heavy).addr() + offset))
        });
        heavy.iter().for_each(|heavy| heavy.log.prefetch_tail());
        heavy.iter().for_each(|heavy| heavy.log.prefetch_end(guard));
    }
}
