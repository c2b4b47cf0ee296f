//! One thread's share of the connections.
//!
//! A write costs about the same whatever it carries, so messages per write decide the speed. Each
//! turn reads input, encodes what is new, and then writes to only a *few* connections, giving each
//! all that it lacks. The busier the loop, the more has gathered when a connection's turn comes.
//! Batches grow with the load, and a quiet loop sends at once.

mod budget;
mod errands;
mod input;
mod lifecycle;
mod output;

use super::connection::{Connection, Timer};
use super::fanout::Fanout;
use super::listener::{Acceptor, Listener};
use super::shared::{Counters, Mail, Shared};
use budget::Budget;
use errands::Errands;
use input::Throttle;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use output::Round;
use slab::Slab;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

pub(super) const DOOR: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Serving,
    /// It takes no input, and waits until no other loop does.
    Deaf,
    /// Its connections have until then.
    Closing(Instant),
}

pub(super) struct EventLoop {
    index: usize,
    server: Arc<Shared>,
    poll: Poll,
    waker: Waker,
    acceptor: Acceptor,
    connections: Slab<Connection>,
    fanout: Fanout,
    /// When this turn began.
    now: Instant,
    /// Connections with input to act on.
    ready: VecDeque<usize>,
    /// Connections that are due `Cue::Drained`.
    drained: VecDeque<usize>,
    throttle: Throttle,
    round: Round,
    more_to_encode: bool,
    deadlines: BTreeSet<(Instant, usize, Timer)>,
    /// Connections that are waiting for news.
    waiting: usize,
    errands: Errands,
    budget: Budget,
    stage: Stage,
    input: Vec<u8>,
    replies: Vec<u8>,
}

impl EventLoop {
    pub(super) fn register(poll: &Poll, listeners: &[Listener]) -> io::Result<()> {
        let register = |listener: &Listener| {
            poll.registry().register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)
        };
        listeners.iter().try_for_each(register)
    }

    pub(super) fn new(index: usize, server: Arc<Shared>, poll: Poll, listeners: Vec<Listener>) -> Self {
        Self {
            index,
            poll,
            waker: Arc::clone(&server.doors[index]).into(),
            acceptor: Acceptor::new(listeners),
            // Memory that is not touched costs nothing, and growing would leave the old copy behind.
            connections: Slab::with_capacity(server.max_connections.min(1 << 15)),
            fanout: Fanout::new(&server.engine, server.options.max_lag.unwrap_or(64 << 20)),
            now: Instant::now(),
            ready: VecDeque::new(),
            drained: VecDeque::new(),
            throttle: Throttle::default(),
            round: Round::default(),
            more_to_encode: false,
            deadlines: BTreeSet::new(),
            waiting: 0,
            errands: Errands::default(),
            budget: Budget::default(),
            stage: Stage::Serving,
            input: vec![0; input::READ_BYTES],
            replies: Vec::new(),
            server,
        }
    }

    pub(super) fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        while !self.has_stopped() {
            let timeout = self.prepare_to_wait();
            self.turn(&mut events, timeout)?;
        }
        Ok(())
    }

    pub(super) fn turn(&mut self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        match self.poll.poll(events, timeout) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => self.fanout.reader.stay_awake(),
        }
        self.now = Instant::now();
        events.iter().for_each(|event| self.note(event));
        self.keep_time();
        for _ in 0..self.ready.len() {
            if let Some(key) = self.ready.pop_front() {
                self.serve(key);
                self.keep_budget();
            }
        }
        self.more_to_encode = self.encode();
        while let Some((key, loss)) = self.fanout.cut_off.pop() {
            self.drop_client(key, loss);
        }
        self.sweep();
        self.turn_a_page();
        self.keep_budget();
        self.feel_pressure();
        self.count();
        Ok(())
    }

    fn counters(&self) -> &Counters {
        &self.server.counters[self.index]
    }

    fn count(&mut self) {
        let deliveries = std::mem::take(&mut self.fanout.deliveries);
        self.counters().deliveries.add(deliveries);
        self.counters().connections.set(self.connections.len());
        self.counters().subscribed.set(self.fanout.subscribed);
        self.counters().buffered.set(self.budget.used());
        self.counters().waiting.set(self.waiting);
    }

    pub(super) fn prepare_to_wait(&mut self) -> Option<Duration> {
        let busy = self.more_to_encode
            || self.owes_report()
            || [&self.ready, &self.drained, &self.fanout.queue].iter().any(|it| !it.is_empty());
        if busy || !self.fanout.reader.sleep(&self.waker) {
            return Some(Duration::ZERO);
        }
        let next = self
            .deadlines
            .first()
            .map(|first| first.0)
            .into_iter()
            .chain(self.acceptor.due)
            .chain(self.budget.due())
            .min();
        next.map(|next| next.saturating_duration_since(Instant::now()))
    }

    fn note(&mut self, event: &mio::event::Event) {
        match event.token() {
            DOOR => {
                let mail = std::mem::take(&mut *self.server.doors[self.index].mail());
                mail.into_iter().for_each(|mail| self.open_mail(mail));
            }
            LISTENERS => _ = self.acceptor.due.get_or_insert(self.now),
            Token(key) => {
                let Some(connection) = self.connections.get_mut(key) else { return };
                connection.peer_closed |= event.is_read_closed() || event.is_error();
                connection.readable |= event.is_readable() || connection.peer_closed;
                if event.is_writable() || event.is_error() {
                    self.fanout.unblock(key);
                    if connection.wire.unsent() > 0 {
                        self.write(key);
                        return;
                    }
                }
                self.list(key);
            }
        }
    }

    fn open_mail(&mut self, mail: Mail) {
        match mail {
            Mail::Connection(arrival, id) => self.adopt(arrival, id),
            Mail::News { key, wait, polled } => self.bring_news(key, wait, &polled),
            Mail::Receipts { key, errand, receipts } => self.end_errand(key, Some(errand), &receipts),
            Mail::ReturnMemory(collect) => collect(),
            Mail::Loss => self.tell_of_loss(),
            Mail::Inquiry(inquiry) => inquiry.answer(&self.connections, &mut self.fanout),
        }
    }
}
