//! One thread's share of the connections.
//!
//! A write costs about the same whatever it carries, so messages per write decide the speed. Each
//! turn reads input, encodes what is new, and then writes to only a *few* connections, giving each
//! all that it lacks. The busier the loop, the more has gathered when a connection's turn comes.
//! Batches grow with the load, and a quiet loop sends at once.

use super::connection::{Connection, Phase};
use super::fanout::{Fanout, Loss};
use super::listener::Listener;
use super::protocol::Client;
use super::shared::Shared;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use socket2::Socket;
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::{Duration, Instant};

pub(super) const DOOR: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);

const READ_BYTES: usize = 128 << 10;
/// Input is looked at again after this many writes, or this many bytes written.
const WRITES_PER_TURN: usize = 8;
const BYTES_PER_TURN: usize = 1 << 20;
const BATCHES_PER_TURN: usize = 8;
const ACCEPTS_PER_TURN: usize = 64;
/// What a connection may still publish in one spell of congestion, so that a flood does not hold
/// up a trickle.
const TRICKLE_BYTES: usize = 2048;
/// How long a closing connection has to take its last bytes.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// After an error such as running out of descriptors, no event says when to try again.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(super) struct EventLoop {
    index: usize,
    server: Arc<Shared>,
    poll: Poll,
    waker: Waker,
    acceptor: Acceptor,
    connections: Slab<Connection>,
    fanout: Fanout,
    /// Connections with input to read.
    ready: VecDeque<usize>,
    /// The same, for those that must wait.
    paused: Vec<usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    stopping: bool,
    congested: bool,
    /// Counts spells of congestion.
    spell: u64,
    /// Bytes that have been published in this one.
    trickled: usize,
    /// Everything published up to this total has been encoded.
    encoded_total: u64,
    round: Round,
    input: Box<[u8]>,
    replies: Vec<u8>,
}

/// One pass over the queue, after which every socket has been offered what was there at its start.
#[derive(Default)]
struct Round {
    /// `encoded_total` and `fanout.encoded` at its start.
    total: u64,
    encoded: u64,
    writes_left: usize,
}

#[derive(Default)]
struct Acceptor {
    listeners: Vec<Listener>,
    /// When to accept next, if there may be anyone waiting.
    due: Option<Instant>,
    failing: bool,
    accepted: usize,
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
            acceptor: Acceptor { listeners, ..Acceptor::default() },
            connections: Slab::new(),
            fanout: Fanout::new(&server.engine, server.options.max_lag),
            ready: VecDeque::new(),
            paused: Vec::new(),
            deadlines: BTreeSet::new(),
            stopping: false,
            congested: false,
            spell: 0,
            encoded_total: 0,
            round: Round::default(),
            trickled: 0,
            input: vec![0; READ_BYTES].into(),
            replies: Vec::new(),
            server,
        }
    }

    pub(super) fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut more_to_encode = false;
        while !self.has_stopped() {
            let timeout = if more_to_encode { Some(Duration::ZERO) } else { self.prepare_to_wait() };
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => self.fanout.reader.stay_awake(),
            }
            events.iter().for_each(|event| self.note(event));
            self.keep_time();
            for _ in 0..self.ready.len() {
                if let Some(key) = self.ready.pop_front() {
                    self.serve(key);
                }
            }
            more_to_encode = self.encode();
            while let Some((key, loss)) = self.fanout.cut_off.pop() {
                self.drop_subscriber(key, loss);
            }
            self.sweep();
            self.feel_pressure();
        }
        Ok(())
    }

    /// Once the server is stopping, each connection is sent what it is owed and then closed.
    fn has_stopped(&mut self) -> bool {
        if !self.stopping && self.server.stopping.load(SeqCst) {
            self.stopping = true;
            self.acceptor = Acceptor::default();
            self.fanout.catch_up();
            for key in self.connections.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                self.begin_closing(key);
                self.write(key);
            }
        }
        self.stopping && self.connections.is_empty()
    }

    fn prepare_to_wait(&mut self) -> Option<Duration> {
        let unreported = self.round.total != self.encoded_total || self.server.pressure.is_asked(self.index);
        if unreported
            || !self.ready.is_empty()
            || !self.fanout.queue.is_empty()
            || !self.fanout.reader.sleep(&self.waker)
        {
            return Some(Duration::ZERO);
        }
        self.next_deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|first| first.0).into_iter().chain(self.acceptor.due).min()
    }

    fn note(&mut self, event: &mio::event::Event) {
        match event.token() {
            DOOR => self.server.doors[self.index].receive().into_iter().for_each(|socket| self.adopt(socket)),
            LISTENERS => _ = self.acceptor.due.get_or_insert_with(Instant::now),
            Token(key) => {
                let Some(connection) = self.connections.get_mut(key) else { return };
                connection.peer_closed |= event.is_read_closed() || event.is_error();
                connection.readable |= event.is_readable() || connection.peer_closed;
                if event.is_writable() || event.is_error() {
                    self.fanout.unblock(key);
                }
                self.list(key);
            }
        }
    }

    fn list(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.readable && !std::mem::replace(&mut connection.listed, true) {
            self.ready.push_back(key);
        }
    }

    fn keep_time(&mut self) {
        let Some(now) = self.next_deadline().map(|_| Instant::now()) else { return };
        while let Some(&(_, key)) = self.deadlines.first().filter(|first| first.0 <= now) {
            self.close(key);
        }
        if self.acceptor.due.is_some_and(|due| due <= now) {
            self.accept(now);
        }
    }

    fn accept(&mut self, now: Instant) {
        self.acceptor.due = None;
        for listener in 0..self.acceptor.listeners.len() {
            for count in 1..=ACCEPTS_PER_TURN {
                let socket = match self.acceptor.listeners[listener].accept() {
                    Ok(Some(socket)) => socket,
                    Ok(None) => break,
                    Err(error) => {
                        if !std::mem::replace(&mut self.acceptor.failing, true) {
                            log::warn!("cannot accept connections for now: {error}");
                        }
                        self.acceptor.due = Some(now + ACCEPT_RETRY);
                        return;
                    }
                };
                self.acceptor.failing = false;
                self.acceptor.accepted += 1;
                match self.acceptor.accepted % self.server.doors.len() {
                    own if own == self.index => self.adopt(socket),
                    other => self.server.doors[other].send(socket),
                }
                if count == ACCEPTS_PER_TURN {
                    self.acceptor.due = Some(now);
                }
            }
        }
    }

    fn adopt(&mut self, socket: Socket) {
        if self.stopping {
            return;
        }
        let key = self.connections.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE;
        match self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(key), interest) {
            Ok(()) => self.fanout.add_client(self.connections.insert(Connection::new(socket))),
            Err(error) => log::warn!("cannot serve a new connection: {error}"),
        }
    }

    /// Reads once from a connection, acts on it, and answers.
    fn serve(&mut self, key: usize) {
        let Some(connection) = self.connections.get_mut(key).filter(|connection| connection.listed) else { return };
        let is_open = connection.phase == Phase::Open;
        let has_had_its_share = connection.published.0 == self.spell && connection.published.1 > TRICKLE_BYTES;
        let window = self.server.pressure.window as usize;
        if is_open && self.congested && (has_had_its_share || self.trickled > window) {
            return self.paused.push(key);
        }
        connection.listed = false;
        if is_open && self.fanout.reply_lag(key) > self.server.options.max_lag / 2 {
            // It asks faster than it reads. The next write to it lists it again.
            return;
        }
        let room = if self.congested { TRICKLE_BYTES } else { READ_BYTES.min(window) };
        let Ok(input) = connection.read(&mut self.input[..room]) else { return self.close(key) };
        let mut closing = connection.at_end;
        if is_open && !input.is_empty() {
            let (server, fanout, out) = (&*self.server, &mut self.fanout, &mut self.replies);
            let mut client = Client { key, server, fanout, out, published: 0, closing };
            connection.receive(&mut client, input);
            client.commit_replies();
            let published = client.published;
            closing = client.closing;
            self.replies.shrink_to(READ_BYTES);
            if published > 0 {
                let earlier = if connection.published.0 == self.spell { connection.published.1 } else { 0 };
                connection.published = (self.spell, earlier.saturating_add(published));
                self.trickled += if self.congested { published } else { 0 };
                self.server.pressure.add_published(self.index, published);
                self.feel_pressure();
            }
        }
        if closing {
            self.begin_closing(key);
        }
        self.write(key);
    }

    /// Returns whether more may be left.
    fn encode(&mut self) -> bool {
        // Pushers in this process feel no back-pressure. Their excess waits in the log.
        let unsent = self.fanout.encoded - self.round.encoded;
        if unsent > 2 * self.server.pressure.window && !self.fanout.queue.is_empty() {
            return true;
        }
        let total = self.server.pressure.published();
        let limit = self.fanout.encoded + self.server.pressure.window;
        let done = (0..BATCHES_PER_TURN).any(|_| self.fanout.encoded < limit && self.fanout.pump().is_none());
        if done {
            self.encoded_total = total;
        }
        !done
    }

    /// Writes to the next few connections in the queue.
    fn sweep(&mut self) {
        if self.round.writes_left == 0 {
            self.round =
                Round { total: self.encoded_total, encoded: self.fanout.encoded, writes_left: self.fanout.queue.len() };
        }
        let mut bytes = 0;
        for _ in 0..WRITES_PER_TURN {
            let Some(key) = self.fanout.next_in_queue() else { break };
            let queued = self.fanout.queue.len();
            bytes += self.write(key);
            // The round lasts until everyone who can take more has had all.
            let requeued = self.fanout.queue.len() > queued;
            self.round.writes_left =
                if requeued { self.fanout.queue.len() } else { self.round.writes_left.saturating_sub(1) };
            if bytes >= BYTES_PER_TURN {
                break;
            }
        }
        if self.round.writes_left == 0 {
            self.server.pressure.report(self.index, self.round.total);
        }
    }

    fn feel_pressure(&mut self) {
        let congested = self.server.pressure.is_congested(self.index);
        if std::mem::replace(&mut self.congested, congested) && !congested {
            (self.spell, self.trickled) = (self.spell + 1, 0);
            self.ready.extend(self.paused.drain(..));
        }
    }

    /// Writes once to a connection. Returns the bytes written.
    fn write(&mut self, key: usize) -> usize {
        let Some(connection) = self.connections.get_mut(key) else { return 0 };
        let Ok(written) = self.fanout.write(key, |slices| connection.write(slices)) else {
            self.close(key);
            return 0;
        };
        if connection.phase != Phase::Open && !self.fanout.has_output(key) {
            let was_draining = std::mem::replace(&mut connection.phase, Phase::Lingering) == Phase::Draining;
            let done = connection.at_end || (self.stopping && !connection.readable);
            if done || (was_draining && connection.socket.shutdown(Shutdown::Write).is_err()) {
                self.close(key);
                return written;
            }
        }
        self.list(key);
        written
    }

    fn drop_subscriber(&mut self, key: usize, loss: Loss) {
        let reason = match loss {
            Loss::Evicted => "messages were evicted before they could be sent; raise --max-memory",
            Loss::TooFarBehind => "it is further behind than --max-lag allows",
        };
        let Some(connection) = self.connections.get(key).filter(|connection| connection.phase == Phase::Open) else {
            return;
        };
        log::warn!("closing {}: {reason}", connection.peer());
        self.server.slow_subscribers.fetch_add(1, Relaxed);
        self.begin_closing(key);
        self.write(key);
    }

    fn begin_closing(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.phase == Phase::Open {
            connection.phase = Phase::Draining;
            connection.discard_input();
            self.fanout.leave_all(key);
            self.deadlines.insert((*connection.deadline.insert(Instant::now() + CLOSING_TIME), key));
        }
    }

    fn close(&mut self, key: usize) {
        let connection = self.connections.remove(key);
        // A forked child of the host may share the socket, so closing alone might not unregister it.
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.socket.as_raw_fd()));
        connection.deadline.map(|deadline| self.deadlines.remove(&(deadline, key)));
        self.fanout.remove_client(key);
    }
}
