//! Pushes to many channels in a row, with the waits for memory overlapped.

use super::directory::{GROUP, Hint, Lookahead};
use super::push::Target;
use super::shared::Shared;
use super::sys::prefetch_shared;
use super::timeline::BurstClock;
use super::{Engine, Name, Receipt, Result};
use std::sync::Arc;

/// One batch of [`Engine::push_each`].
pub struct Push<'a, P> {
    /// Where it goes.
    pub channel: Name<'a>,
    /// Its messages, in order.
    pub payloads: &'a [P],
}

/// What up to `N` pushes in a row share. A lone push is a burst with no room, which costs nothing.
pub(crate) struct Burst<'a, const N: usize> {
    pub(crate) ahead: Lookahead<'a, N>,
    pub(crate) clock: Option<BurstClock<'a>>,
    /// The place of the current push in `ahead`.
    pub(crate) index: usize,
}

impl<'a, const N: usize> Burst<'a, N> {
    #[inline(always)]
    pub(crate) fn new(shared: &'a Shared) -> Self {
        Self { ahead: Lookahead::new(&shared.directory), clock: None, index: 0 }
    }

    /// Call it before user code runs. The remaining pushes then go one by one.
    #[inline(always)]
    pub(crate) fn interrupt(&mut self) {
        self.ahead.unpin();
        self.clock = None;
    }
}

impl Engine {
    /// Does what [`push_batch`](Self::push_batch) would for each of `pushes`, in order, and returns the outcomes.
    /// Among very many channels it is about twice as fast, because it fetches the next ones meanwhile.
    pub fn push_each<P: AsRef<[u8]>>(&self, pushes: &[Push<'_, P>]) -> Vec<Result<Receipt>> {
        let mut outcomes = Vec::with_capacity(pushes.len());
        self.push_each_counted(pushes, 0, |_, outcome| outcomes.push(outcome.map(|pushed| pushed.0)));
        outcomes
    }

    /// `done` also gets the bytes that a push counts for in eviction. It may run while the thread is pinned,
    /// and must not show a timestamp to another thread before this call returns.
    #[inline]
    pub(crate) fn push_each_counted<P: AsRef<[u8]>>(
        &self,
        pushes: &[Push<'_, P>],
        mark: u8,
        mut done: impl FnMut(&Push<'_, P>, Result<(Receipt, usize)>),
    ) {
        let (shared, mut hashes) = (self.shared(), [0; GROUP]);
        for pushes in pushes.chunks(GROUP) {
            let (burst, hashes) = (&mut Burst::<GROUP>::new(shared), &mut hashes[..pushes.len()]);
            hashes.iter_mut().zip(pushes).for_each(|(hash, push)| *hash = shared.directory.hash(push.channel));
            if pushes.len() > 1 {
                burst.ahead.fetch(hashes);
                prefetch_logs(&burst.ahead, hashes.len());
                burst.clock = shared.timeline.burst_clock();
            }
            for (push, &hash) in pushes.iter().zip(&*hashes) {
                done(push, self.push_many(Target::Named(push.channel), hash, mark, push.payloads, burst));
                burst.index += 1;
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

#[cfg(all(test, not(tmq_loom)))]
mod tests {
    use super::*;
    use crate::{Config, Event, NOW};
    use std::time::Duration;

    /// Pushes to `first` and `second` in one burst, which stalls between them while another thread runs `meanwhile`.
    fn stall(engine: &Engine, [first, second]: [&str; 2], meanwhile: impl FnOnce() + Send) {
        let mut meanwhile = Some(meanwhile);
        engine.push_each_counted(
            &[first, second].map(|it| Push { channel: it.into(), payloads: &["x"] }),
            0,
            |_, _| {
                std::thread::scope(|scope| drop(meanwhile.take().map(|meanwhile| scope.spawn(meanwhile))));
            },
        );
    }

    #[test]
    fn a_stalled_burst_does_not_age_the_messages_of_others() {
        let engine = Engine::new(Config::default()).unwrap();
        let (start, pause) = (engine.latest(), Duration::from_millis(100));
        stall(&engine, ["a", "x"], || {
            std::thread::sleep(pause);
            engine.push("x", "").unwrap();
        });
        let age = engine.latest() - start - pause.as_nanos() as u64 / 2;
        let (cutoff, pushed) = (engine.shared().timeline.older_than(age), engine.poll("x", 0, 1).unwrap().cursor);
        assert!(cutoff < pushed, "{cutoff} is not before {pushed}");
    }

    #[test]
    fn a_stalled_burst_does_not_land_behind_a_reader_that_adds_its_channel() {
        let engine = Engine::new(Config::default()).unwrap();
        let (mut reader, mut first) = (engine.reader(), 0);
        reader.subscribe("a", NOW).unwrap();
        stall(&engine, ["c", "b"], || {
            first = engine.push("a", "").unwrap();
            assert_eq!(reader.try_recv(9).len(), 1);
            reader.subscribe("b", NOW).unwrap();
        });
        let Some(Event::Message(_, second)) = reader.try_recv(9).iter().next() else { panic!("no message") };
        assert!(second.timestamp > first, "{} is not after {first}", second.timestamp);
    }
}
