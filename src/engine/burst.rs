//! Pushes to many channels in a row, with the waits for memory overlapped.

use super::directory::{GROUP, Hint, Lookahead};
use super::push::Target;
use super::sys::prefetch_shared;
use super::{Engine, Name, Receipt, Result};
use std::sync::Arc;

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
        self.push_each_counted(pushes, |_, outcome| outcomes.push(outcome.map(|pushed| pushed.0)));
        outcomes
    }

    /// `done` also gets the bytes that a push counts for in eviction. It may run while the thread is pinned.
    #[inline]
    pub(crate) fn push_each_counted<P: AsRef<[u8]>>(
        &self,
        pushes: &[Push<'_, P>],
        mut done: impl FnMut(&Push<'_, P>, Result<(Receipt, usize)>),
    ) {
        let (directory, mut hashes) = (&self.shared().directory, [0; GROUP]);
        for pushes in pushes.chunks(GROUP) {
            let (ahead, hashes) = (&mut Lookahead::<GROUP>::new(directory), &mut hashes[..pushes.len()]);
            hashes.iter_mut().zip(pushes).for_each(|(hash, push)| *hash = directory.hash(push.channel));
            if pushes.len() > 1 {
                ahead.fetch(hashes);
                prefetch_logs(ahead, hashes.len());
            }
            for (index, (push, &hash)) in pushes.iter().zip(&*hashes).enumerate() {
                done(push, self.push_many(Target::Named(push.channel), hash, 0, push.payloads, (ahead, index)));
            }
        }
    }
}

/// Each pass reads what the one before it has fetched, and fetches the next link of every heavy channel.
fn prefetch_logs(ahead: &Lookahead<'_, GROUP>, len: usize) {
    let guard = ahead.pin();
    let heavy = |index| if let Hint::Likely(channel) = ahead.hint(index) { channel.heavy(guard) } else { None };
    let heavy: Vec<_> = (0..len).filter_map(heavy).collect();
    heavy
        .iter()
        .for_each(|heavy| [0, 63].into_iter().for_each(|offset| prefetch_shared(Arc::as_ptr(heavy).addr() + offset)));
    heavy.iter().for_each(|heavy| heavy.log.prefetch_tail());
    heavy.iter().for_each(|heavy| heavy.log.prefetch_end(guard));
}
