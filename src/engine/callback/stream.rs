//! A callback that gets every event of one channel or one pattern.

use super::gate::{Gate, Turn};
use super::{Fresh, HELPING_LIMIT, Subscriber, Subscription};
use crate::engine::log::Position;
use crate::engine::roster::Seat;
use crate::engine::shared::Shared;
use crate::engine::sync::{AtomicBool, AtomicU64, MODEL_CHECKING, Release};
use crate::engine::{ChannelHandle, Engine, Event, Name, Origin, Reader, Result, Timestamp, Token, Topic};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The callback worker goes on to the next subscriber after the call that passes this.
const WORKER_TURN: Duration = Duration::from_millis(1);

/// The most messages that a callback keeps in memory while it runs.
const READ_AHEAD: usize = 256;

type Handler = Box<dyn FnMut(Event<'_>) + Send>;

pub(crate) struct Callback {
    gate: Gate<(Source, Handler)>,
    /// Messages of its channel that it has had. Age does not take the others from it.
    pub(crate) position: AtomicU64,
    handed_over: AtomicBool,
}

enum Source {
    Channel(Followed),
    Pattern(Box<Reader>),
}

struct Followed {
    handle: ChannelHandle,
    position: Position,
    seat: Option<Seat>,
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.seat.inspect(|&seat| self.handle.channel().listeners.get_or_default().callbacks.leave(seat));
    }
}

impl Callback {
    pub(crate) fn subscribe(
        engine: &Engine,
        topic: Topic<'_>,
        since: Timestamp,
        handler: Handler,
        announce: impl FnOnce(Subscription),
    ) -> Result<()> {
        let shared = engine.shared();
        shared.config.check_topic(topic)?;
        let (source, sequence) = match topic {
            Topic::Channel(name) => Self::follow(engine, name, since)?,
            Topic::Pattern(_) => (Source::Pattern(Box::new(engine.reader())), 0),
        };
        let callback = Arc::new(Self {
            gate: Gate::new((source, handler)),
            position: AtomicU64::new(sequence),
            handed_over: AtomicBool::new(false),
        });
        announce(Subscription { subscriber: Arc::clone(&callback) as _ });
        let join = |(source, _): &mut (Source, Handler)| match source {
            Source::Channel(followed) => {
                let callbacks = &followed.handle.channel().listeners.get_or_default().callbacks;
                callbacks.flag(*followed.seat.insert(callbacks.join(&callback)));
                followed.handle.set_weight(1);
            }
            Source::Pattern(reader) => {
                reader.add_pattern(topic.bytes(), since, Default::default(), Some(Arc::downgrade(&callback)));
            }
        };
        // The replay belongs to this call. A flood that outruns the callback does not.
        let free_until = shared.timeline.latest();
        let mut delivery = Delivery { callback: &callback, shared, left: HELPING_LIMIT, free_until, deadline: None };
        if callback.gate.run_first(join, |subscriber| delivery.turn(subscriber, None)) == Turn::Unfinished {
            shared.hand_over(Arc::clone(&callback) as _);
        }
        Ok(())
    }

    fn follow(engine: &Engine, name: Name<'_>, since: Timestamp) -> Result<(Source, u64)> {
        let handle = engine.channel(name)?;
        let mut position = engine.shared().start(handle.channel(), since);
        position.release_all();
        let sequence = position.sequence();
        Ok((Source::Channel(Followed { handle, position, seat: None }), sequence))
    }

    /// Delivers at most `limit` events. Returns false if more are left.
    #[inline]
    pub(super) fn deliver(&self, shared: &Shared, mut fresh: Option<&Fresh<'_>>, limit: usize) -> bool {
        let mut delivery = Delivery { callback: self, shared, left: limit, free_until: 0, deadline: None };
        self.gate.run(|subscriber| delivery.turn(subscriber, fresh.take())) != Turn::Unfinished
    }
}

/// One thread's stay inside a callback's gate.
struct Delivery<'a> {
    callback: &'a Callback,
    shared: &'a Shared,
    left: usize,
    /// Messages up to this time are not counted against `left`.
    free_until: Timestamp,
    deadline: Option<Instant>,
}

impl Delivery<'_> {
    #[inline]
    fn turn(&mut self, (source, handler): &mut (Source, Handler), fresh: Option<&Fresh<'_>>) -> Turn {
        match source {
            Source::Channel(followed) => self.channel(followed, handler, fresh),
            Source::Pattern(reader) => self.pattern(reader, handler),
        }
    }

    /// Returns false, having done nothing, if the subscription has ended.
    #[inline]
    fn call(&mut self, handler: &mut Handler, event: Event<'_>) -> bool {
        if self.callback.gate.is_closed() {
            return false;
        }
        if matches!(event, Event::Message(_, message) if message.timestamp > self.free_until) {
            self.left -= 1;
        }
        self.shared.shielded(|| handler(event));
        if self.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            self.left = 0;
        }
        true
    }

    #[inline]
    fn channel(&mut self, followed: &mut Followed, handler: &mut Handler, fresh: Option<&Fresh<'_>>) -> Turn {
        let Followed { handle, position, .. } = followed;
        let Name { namespace, bytes: channel } = handle.name();
        let origin = Origin { namespace, channel, pattern: None, token: Token::default() };
        let turn = match fresh {
            // The usual case needs no look at the log. Any later message has a pusher of its own,
            // who has yet to try the gate: had it been inside, it would have delivered this one.
            Some(fresh) if position.skip(fresh.sequence, fresh.message.timestamp) => {
                self.call(handler, Event::Message(origin, fresh.message));
                Turn::Done
            }
            _ => self.channel_from_log(handle, position, handler, origin),
        };
        self.callback.position.store(position.sequence(), Release);
        turn
    }

    fn channel_from_log(
        &mut self,
        handle: &ChannelHandle,
        position: &mut Position,
        handler: &mut Handler,
        origin: Origin<'_>,
    ) -> Turn {
        while position.has_gap() || self.shared.end(handle.channel()) > position.sequence() {
            if self.left == 0 {
                return Turn::Unfinished;
            }
            let polled = self.shared.read(handle.channel(), std::mem::take(position), self.left.min(READ_AHEAD));
            self.shared.count_gap(polled.gap.is_some());
            if polled.gap.is_some_and(|gap| !self.call(handler, Event::Gap(origin, gap))) {
                return Turn::Close;
            }
            *position = polled.start.clone();
            for message in polled.messages() {
                if self.left == 0 {
                    break;
                }
                if !self.call(handler, Event::Message(origin, message)) {
                    return Turn::Close;
                }
                position.skip(position.sequence(), message.timestamp);
            }
        }
        Turn::Done
    }

    fn pattern(&mut self, reader: &mut Reader, handler: &mut Handler) -> Turn {
        while self.left > 0 {
            // A batch cannot be given back, and any call may be the last before the deadline.
            let batch = reader.try_recv(if self.deadline.is_some() { 1 } else { self.left });
            if !batch.iter().all(|event| self.call(handler, event)) {
                return Turn::Close;
            }
            // A message that the reader does not know of has a pusher of its own, who has yet to try the gate.
            if !reader.knows_of_more() {
                reader.release();
                return Turn::Done;
            }
        }
        Turn::Unfinished
    }
}

impl Subscriber for Callback {
    fn catch_up(&self, shared: &Shared) -> bool {
        let (left, deadline) =
            if MODEL_CHECKING { (1, None) } else { (usize::MAX, Some(Instant::now() + WORKER_TURN)) };
        let mut delivery = Delivery { callback: self, shared, left, free_until: 0, deadline };
        self.gate.run(|subscriber| delivery.turn(subscriber, None)) != Turn::Unfinished
    }

    fn end(&self) {
        self.gate.close();
    }

    fn handed_over(&self) -> &AtomicBool {
        &self.handed_over
    }
}
