//! Publishes as fast as messages are delivered. Every subscriber's byte count is checked, and the
//! first one's content and order.

use crate::Target;
use crate::server::{Client, request};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::SockRef;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(600);
const MEASURED: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    Resp2,
    Resp3,
    Pattern,
    Shard,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub subscribers: usize,
    pub channels: usize,
    /// Channels for each subscriber.
    pub each: usize,
    pub publishers: usize,
    /// Unacknowledged publishes for each publisher.
    pub window: usize,
    /// Messages that are published and not yet delivered.
    pub in_flight: usize,
    pub size: usize,
}

/// Nonblocking sockets, and which of them have input.
pub struct Sockets {
    pub all: Vec<TcpStream>,
    poll: Poll,
    events: Events,
}

impl Sockets {
    pub fn new(all: Vec<TcpStream>) -> Self {
        let poll = Poll::new().unwrap();
        for (index, socket) in all.iter().enumerate() {
            socket.set_nonblocking(true).unwrap();
            // So that thousands of ports are not left waiting for the next run.
            SockRef::from(socket).set_linger(Some(Duration::ZERO)).unwrap();
            poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(index), Interest::READABLE).unwrap();
        }
        Self { all, poll, events: Events::with_capacity(1024) }
    }

    pub fn for_each_ready(&mut self, mut visit: impl FnMut(usize, &TcpStream)) {
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        self.events.iter().for_each(|event| visit(event.token().0, &self.all[event.token().0]));
    }
}

/// Takes all that has arrived without copying it, which spares the core that the load runs on.
pub fn discard(socket: &TcpStream, room: &mut Vec<u8>) -> usize {
    SockRef::from(socket).recv_with_flags(room.spare_capacity_mut(), libc::MSG_TRUNC).unwrap_or(0)
}

fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split_whitespace().skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

impl Case {
    /// Deliveries for each second of the server's CPU time, or of wall time if publishers wait for each reply.
    pub fn run(self, target: Target, flavour: Flavour) -> f64 {
        let [subscribe, publish, kind] = match flavour {
            Flavour::Pattern => ["PSUBSCRIBE", "PUBLISH", "pmessage"],
            Flavour::Shard => ["SSUBSCRIBE", "SPUBLISH", "smessage"],
            _ => ["SUBSCRIBE", "PUBLISH", "message"],
        };
        let name = |channel: usize| format!("room.{:04}", channel % self.channels);
        let star = if flavour == Flavour::Pattern { "*" } else { "" };
        let connect = |index: usize| {
            let mut client = Client::connect(target.address);
            (flavour == Flavour::Resp3).then(|| client.call(&["HELLO", "3"]));
            let topics = if index < self.subscribers { index * self.each..(index + 1) * self.each } else { 0..0 };
            topics.for_each(|channel| _ = client.call(&[subscribe, &(name(channel) + star)]));
            client.0.into_inner()
        };
        let mut sockets = Sockets::new((0..self.subscribers + self.publishers).map(connect).collect());
        let payload = "x".repeat(self.size);
        let requests: Vec<_> =
            (0..self.channels).map(|channel| request(&[publish, &name(channel), &payload])).collect();
        let (pattern, first) = (name(0) + star, name(0));
        let frame = request(
            &[kind, &pattern, &first, &payload]
                .into_iter()
                .enumerate()
                .filter(|word| word.0 != 1 || !star.is_empty())
                .map(|word| word.1)
                .collect::<Vec<_>>(),
        )
        .len();
        let fan = self.subscribers * self.each / self.channels;

        let (mut unsent, mut sent, mut acknowledged) =
            (vec![Vec::new(); self.publishers], vec![0; self.publishers], vec![0; self.publishers]);
        let (mut bytes, mut checked, mut last_seen) =
            (vec![0; self.subscribers], Vec::new(), vec![0u64; self.publishers]);
        let (mut published, mut received, mut room) = (0, 0, Vec::with_capacity(64 << 20));
        let (started, mut warm) = (Instant::now(), None);
        while started.elapsed() < WARM_UP + MEASURED || received < published * fan * frame {
            let elapsed = started.elapsed();
            assert!(elapsed < Duration::from_secs(60), "messages were lost");
            if elapsed > WARM_UP {
                warm.get_or_insert_with(|| (received, Instant::now(), cpu_seconds(target.pid)));
            }
            for (publisher, unsent) in unsent.iter_mut().enumerate() {
                let free = (self.window + acknowledged[publisher] - sent[publisher])
                    .min(self.in_flight + received / frame / fan - published);
                let due = elapsed < WARM_UP + MEASURED && unsent.is_empty() && free >= self.window / 4;
                for _ in 0..if due { free } else { 0 } {
                    unsent.extend_from_slice(&requests[published % self.channels]);
                    (published, sent[publisher]) = (published + 1, sent[publisher] + 1);
                    let at = unsent.len() - 2 - self.size;
                    unsent[at..at + 8]
                        .copy_from_slice(&((sent[publisher] as u64) << 8 | publisher as u64).to_le_bytes());
                }
                if !unsent.is_empty() {
                    unsent.drain(..(&sockets.all[self.subscribers + publisher]).write(unsent).unwrap_or(0));
                }
            }
            sockets.for_each_ready(|index, mut socket| match index.checked_sub(self.subscribers) {
                Some(publisher) => {
                    let mut replies = [0; 16384];
                    let len = socket.read(&mut replies).unwrap_or(0);
                    acknowledged[publisher] += replies[..len].iter().filter(|&&byte| byte == b'\n').count();
                }
                None if index > 0 => {
                    let len = discard(socket, &mut room);
                    (bytes[index], received) = (bytes[index] + len, received + len);
                }
                None => {
                    let before = checked.len();
                    let _ = socket.read_to_end(&mut checked);
                    (bytes[0], received) = (bytes[0] + checked.len() - before, received + checked.len() - before);
                    for whole in checked.chunks_exact(frame) {
                        let number = u64::from_le_bytes(whole[frame - 2 - self.size..][..8].try_into().unwrap());
                        assert!(
                            whole.ends_with(b"x\r\n")
                                && std::mem::replace(&mut last_seen[number as u8 as usize], number) < number
                        );
                    }
                    checked.drain(..checked.len() / frame * frame);
                }
            });
        }
        let count = |channel: usize| (published + self.channels - 1 - channel % self.channels) / self.channels;
        assert!(
            bytes
                .iter()
                .enumerate()
                .all(|(index, &got)| got
                    == frame * (index * self.each..(index + 1) * self.each).map(count).sum::<usize>())
        );
        let (before, since, cpu) = warm.unwrap();
        ((received - before) / frame) as f64
            / if self.window == 1 { since.elapsed().as_secs_f64() } else { cpu_seconds(target.pid) - cpu }
    }
}
