//! A callback that runs once, with whatever follows its cursor.
//!
//! Waiters come and go with every message, so they sit on a stack and not in the roster. A waiter
//! goes on the stack and then looks at the log; a pusher appends and then takes the whole stack.

use super::gate::{Gate, Turn};
use super::{HELPING_LIMIT, Subscriber, Subscription};
use crate::engine::channel::Channel;
use crate::engine::log::Position;
use crate::engine::shared::Shared;
use crate::engine::sync::{AtomicBool, AtomicUsize, CopyOnWrite, Relaxed, Stack};
use crate::engine::{ChannelHandle, NOW, Polled, Timestamp};
use std::sync::Arc;

type Handler = Box<dyn FnOnce(&Polled) + Send>;

#[derive(Default)]
pub(super) struct Waiters {
    stack: Stack<Arc<Waiter>>,
    /// Those that pushers have taken off the stack and are firing.
    firing: CopyOnWrite<Vec<Arc<Due>>>,
    /// About how many on the stack have given up.
    gave_up: AtomicUsize,
}

impl Waiters {
    #[inline]
    pub(super) fn any(&self) -> bool {
        !self.stack.is_empty() || !self.firing.is_empty()
    }

    fn change_firing(&self, change: impl Fn(&mut Vec<Arc<Due>>)) {
        let Ok(()) = self.firing.update(|firing| {
            let mut firing = firing.cloned().unwrap_or_default();
            change(&mut firing);
            Ok::<_, std::convert::Infallible>((!firing.is_empty()).then_some(firing))
        });
    }
}

/// Waiters that any pusher may fire, so that one slow callback does not strand the rest.
struct Due {
    waiters: Vec<Arc<Waiter>>,
    next: AtomicUsize,
}

struct Waiter {
    gate: Gate<Pending>,
    /// Messages of the channel that it has seen.
    sequence: u64,
    handed_over: AtomicBool,
}

struct Pending {
    handle: ChannelHandle,
    position: Position,
    limit: usize,
    handler: Option<Handler>,
}

/// The last read, which the next waiter shares if it has the same position and limit.
type LastRead = Option<((u64, usize), Polled)>;

impl Waiter {
    /// Fires if there is news.
    fn try_fire(&self, shared: &Shared, last: &mut LastRead) -> Turn {
        self.gate.run(|pending| {
            let key = (self.sequence, pending.limit);
            let channel = pending.handle.channel();
            let polled = match last {
                Some((read, polled)) if *read == key && !pending.position.has_gap() => polled,
                _ => {
                    let polled = shared.read(channel, pending.position.clone(), pending.limit);
                    if !polled.has_news() {
                        return Turn::Done;
                    }
                    // A gap that the waiter brought with it is not another's.
                    let key = if pending.position.has_gap() { (0, 0) } else { key };
                    &mut last.insert((key, polled)).1
                }
            };
            shared.count_gap(polled.gap.is_some());
            pending.handle.set_weight(0);
            if let Some(handler) = pending.handler.take() {
                shared.shielded(|| handler(polled));
            }
            Turn::Close
        })
    }
}

impl Subscriber for Waiter {
    fn catch_up(&self, shared: &Shared) -> bool {
        self.try_fire(shared, &mut None) != Turn::Unfinished
    }

    fn end(&self) {
        self.gate.close();
    }

    fn handed_over(&self) -> &AtomicBool {
        &self.handed_over
    }
}

impl Drop for Pending {
    /// Keeps the waiters that gave up from piling up on a quiet channel.
    fn drop(&mut self) {
        let channel = self.handle.channel();
        let gave_up = self.handler.is_some();
        if gave_up && channel.waiters().gave_up.fetch_add(1, Relaxed) > channel.holders() + 16 {
            channel.waiters().gave_up.store(0, Relaxed);
            let shared = self.handle.engine.shared();
            shared.put_back(channel, channel.waiters().stack.take());
        }
    }
}

impl Shared {
    pub(crate) fn wait(
        &self,
        mut handle: ChannelHandle,
        since: Timestamp,
        limit: usize,
        handler: Handler,
        announce: impl FnOnce(Subscription),
    ) {
        // The waiter's own hold ends when it fires, which may be at once.
        let held = handle.channel().again();
        let channel = &*held;
        let mut position = self.start(channel, since);
        let must_wait = !position.has_gap() && (since == NOW || self.end(channel) == position.sequence());
        position.release_all();
        handle.set_weight(1);
        let waiter = Arc::new(Waiter {
            sequence: position.sequence(),
            gate: Gate::new(Pending { handle, position, limit: limit.max(1), handler: Some(handler) }),
            handed_over: AtomicBool::new(false),
        });
        announce(Subscription { subscriber: Arc::clone(&waiter) as _ });
        if must_wait {
            channel.waiters().stack.push(Arc::clone(&waiter));
        }
        let due = !must_wait || self.end(channel) > waiter.sequence;
        if due && !waiter.catch_up(self) {
            self.hand_over(waiter);
        }
        self.release(held);
    }

    pub(super) fn fire_waiters(&self, channel: &Channel) {
        channel.waiters().gave_up.store(0, Relaxed);
        let waiters = channel.waiters().stack.take();
        let end = self.end(channel);
        // Those that came after the push go back before any user code can hold them up.
        let (due, early): (Vec<_>, _) = waiters.into_iter().partition(|waiter| waiter.sequence < end);
        self.put_back(channel, early);
        let due = Arc::new(Due { waiters: due, next: AtomicUsize::new(0) });
        if due.waiters.len() > 1 {
            channel.waiters().change_firing(|firing| firing.push(Arc::clone(&due)));
        }
        self.fire(channel, &due, usize::MAX);
        for others in channel.waiters().firing.load().iter().flat_map(|firing| firing.iter()) {
            self.fire(channel, others, HELPING_LIMIT);
        }
    }

    fn fire(&self, channel: &Channel, due: &Arc<Due>, limit: usize) {
        let mut last = None;
        for _ in 0..limit {
            let index = due.next.fetch_add(1, Relaxed);
            let Some(waiter) = due.waiters.get(index) else { return };
            if index > 0 && index + 1 == due.waiters.len() {
                channel.waiters().change_firing(|firing| firing.retain(|other| !Arc::ptr_eq(other, due)));
            }
            if waiter.try_fire(self, &mut last) == Turn::Unfinished {
                self.hand_over(Arc::clone(waiter) as _);
            }
        }
    }

    /// Returns waiters to the stack. A push may have found it empty meanwhile.
    fn put_back(&self, channel: &Channel, mut waiters: Vec<Arc<Waiter>>) {
        waiters.retain(|waiter| !waiter.gate.is_closed());
        if waiters.is_empty() {
            return;
        }
        waiters.iter().for_each(|waiter| channel.waiters().stack.push(Arc::clone(waiter)));
        let end = self.end(channel);
        waiters.into_iter().filter(|waiter| waiter.sequence < end).for_each(|waiter| self.hand_over(waiter));
    }
}
