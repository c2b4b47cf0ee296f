//! One thread's share of the connections.
//!
//! A write costs about the same whatever it carries, so messages per write decide the speed. Each
//! turn reads input, encodes what is new, and then writes to only a *few* connections, giving each
//! all that it lacks. The busier the loop, the more has gathered when a connection's turn comes.
//! Batches grow with the load, and a quiet loop sends at once.
//!
//! Neither side can starve the other. Reading has a slice of time in each turn. Writing gets as long as the input
//! took that published nothing, and as long as all input took once subscribers have waited for some time.

mod budget;
mod connection;
mod input;
mod lifecycle;
mod mailbox;
mod output;
mod queries;
mod requests;
mod shared;
mod throttle;
mod timers;

pub(crate) use mailbox::Mail;
pub(crate) use shared::Shared;

use crate::Timestamp;
use crate::server::delivery::Delivery;
use crate::server::net::{Acceptor, Listener};
use crate::server::observe::Counters;
use crate::server::session::Service;
use budget::Budget;
use connection::Connection;
use input::Ready;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use output::Round;
use queries::Search;
use slab::Slab;
use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use throttle::Throttle;
use timers::Timers;

const MAILBOX: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// It takes no input, and waits until no other loop does.
    InputStopped,
    /// Its connections have until then.
    Closing(Instant),
}

pub(crate) struct EventLoop {
    index: usize,
    shared: Arc<Shared>,
    stage: Stage,
    poll: Poll,
    waker: Waker,
    acceptor: Acceptor<&'static Service>,
    connections: Slab<Connection>,
    delivery: Delivery,
    /// When this turn began.
    now: Instant,
    timers: Timers,
    ready: Ready,
    /// The light connection that was served last, and when.
    light_served: Option<(usize, Instant)>,
    throttle: Throttle,
    budget: Budget,
    round: Round,
    /// Counts the protocols' turns that have published.
    published: u64,
    has_encoded_all: bool,
    /// Connections whose input waits for their messages up to a cursor that the loop has yet to reach.
    awaiting_encoding: VecDeque<(Timestamp, usize)>,
    /// Replies that wait for another thread, and whether this turn has given the sequencer more of them.
    pending: usize,
    has_submitted: bool,
    searches: VecDeque<Search>,
    input: Vec<u8>,
    replies: Vec<u8>,
}

impl EventLoop {
    pub(crate) fn register(poll: &Poll, listeners: &[Listener<&'static Service>]) -> io::Result<()> {
        listeners.iter().try_for_each(|listener| {
            poll.registry().register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)
        })
    }

    pub(crate) fn new(
        index: usize,
        shared: Arc<Shared>,
        poll: Poll,
        listeners: Vec<Listener<&'static Service>>,
    ) -> Self {
        let services = &shared.services;
        Self {
            index,
            stage: Stage::Serving,
            poll,
            waker: Arc::clone(&shared.mailboxes[index]).into(),
            acceptor: Acceptor::new(listeners),
            // Memory that is not touched costs nothing, and growing would leave the old copy behind.
            connections: Slab::with_capacity(services.sizes.max_connections.min(1 << 15)),
            delivery: services.new_delivery(),
            now: Instant::now(),
            timers: Timers::new(),
            ready: Ready::default(),
            light_served: None,
            throttle: Throttle::new(services.sequencer.pressure().window),
            budget: Budget::default(),
            round: Round::new(),
            published: 0,
            has_encoded_all: true,
            awaiting_encoding: VecDeque::new(),
            pending: 0,
            has_submitted: false,
            searches: VecDeque::new(),
            input: vec![0; input::READ_BYTES],
            replies: Vec::new(),
            shared,
        }
    }

    pub(crate) fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        while !self.has_stopped() {
            let timeout = self.prepare_to_wait();
            self.turn(&mut events, timeout)?;
        }
        Ok(())
    }

    pub(crate) fn turn(&mut self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        match self.poll.poll(events, timeout) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => self.now = Instant::now(),
        }
        self.delivery.wake(self.now);
        events.iter().for_each(|event| self.note(event));
        // After the events, because mail can give a key that they name to a new connection.
        if events.iter().any(|event| event.token() == MAILBOX) {
            self.shared.mailboxes[self.index].take().into_iter().for_each(|mail| self.open_mail(mail));
        }
        self.keep_time();
        self.acceptor.accept(self.now).into_iter().for_each(|arrival| self.deal(arrival));
        let input = self.serve_ready();
        if std::mem::take(&mut self.has_submitted) {
            self.shared.services.sequencer.flush();
        }
        self.has_encoded_all = self.encode();
        self.bring_news();
        self.sweep(&input);
        self.continue_search();
        self.keep_budget();
        self.apply_back_pressure();
        self.count();
        Ok(())
    }

    fn apply_back_pressure(&mut self) {
        let released = self.throttle.update(self.shared.services.sequencer.pressure().congestion(self.index));
        self.relist(released);
    }

    fn counters(&self) -> &Counters {
        &self.shared.services.metrics.loops[self.index]
    }

    fn count(&self) {
        let (counters, tally) = (self.counters(), self.delivery.tally());
        counters.deliveries.set(tally.deliveries);
        counters.connections.set(self.connections.len());
        counters.subscribed.set(tally.subscribers);
        counters.behind.set(tally.behind);
        counters.buffered.set(self.budget.used());
        counters.waiting.set(tally.long_polls);
    }

    /// How long the next turn may wait for an event.
    pub(crate) fn prepare_to_wait(&mut self) -> Option<Duration> {
        let is_idle = self.has_encoded_all
            && self.ready.is_empty()
            && self.searches.is_empty()
            && self.awaiting_encoding.is_empty()
            && !self.owes_report();
        if !is_idle || !self.delivery.sleep(&self.waker) {
            return Some(Duration::ZERO);
        }
        let next =
            [self.timers.due(), self.acceptor.due, self.budget.due(), self.delivery.due()].into_iter().flatten().min();
        next.map(|next| next.saturating_duration_since(Instant::now()))
    }

    fn note(&mut self, event: &mio::event::Event) {
        match event.token() {
            MAILBOX => {}
            LISTENERS => _ = self.acceptor.due.get_or_insert(self.now),
            Token(key) => {
                let Some(Connection { link, .. }) = self.connections.get_mut(key) else { return };
                let has_hung_up = event.is_read_closed() || event.is_error();
                if event.is_readable() || has_hung_up {
                    link.note_readable(has_hung_up);
                }
                if event.is_writable() || event.is_error() {
                    self.delivery.unblock(key);
                    if link.wire.unsent() > 0 {
                        self.write(key);
                    }
                }
                self.list(key);
            }
        }
    }

    fn open_mail(&mut self, mail: Mail) {
        match mail {
            Mail::Connection(arrival, id) => self.adopt(arrival, id),
            Mail::Answer(address, answer) => self.answer(address, answer),
            Mail::Query(gathering) => self.begin_search(gathering),
            Mail::ReturnMemory(collect) => collect(),
        }
    }
}
