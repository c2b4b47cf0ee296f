//! Work that comes all at once: resumes, broadcasts and backlogs.

use crate::chores::run_only_when_idle;
use crate::contenders::Running;
use crate::dialects::{Dialect, Way};
use crate::links::Link;
use crate::server::{Client, megabytes, publish, request};
use crate::support::{PATIENCE, beside, eventually};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// The last payload of a stream ends with this, and no other does.
const END: &[u8] = b"~end";

fn payload(size: usize, is_last: bool) -> Vec<u8> {
    let end = if is_last { END } else { b"" };
    [&vec![b'x'; size - end.len()], end].concat()
}

/// Publishes `count` messages, of which the last ends with [`END`].
fn publish_all(server: &Running, count: usize, size: usize, channel: impl Fn(usize) -> String) {
    let mut client = Client::connect(server.address);
    for batch in Vec::from_iter(0..count).chunks((200_000 / size).clamp(1, 1000)) {
        client
            .send(Vec::from_iter(batch.iter().map(|&n| publish(&channel(n), &payload(size, n + 1 == count)))).concat());
        for reply in batch.iter().map(|_| client.reply()) {
            assert!(reply.parse::<usize>().is_ok(), "a publish got {reply}");
        }
    }
}

fn subscribers(server: &Running, count: usize, channel: &str) -> Vec<Link> {
    (0..count).map(|_| Dialect { server, way: Way::Plain }.subscriber(&[channel.into()])).collect()
}

/// Connections that are read together, each up to [`END`].
struct Readers {
    links: Vec<Link>,
    poll: Poll,
}

impl Readers {
    fn new(links: Vec<Link>) -> Self {
        let poll = Poll::new().unwrap();
        for (index, link) in links.iter().enumerate() {
            link.socket.set_nonblocking(true).unwrap();
            poll.registry()
                .register(&mut SourceFd(&link.socket.as_raw_fd()), Token(index), Interest::READABLE)
                .unwrap();
        }
        Self { links, poll }
    }

    /// Each must get more than `least` bytes, which are discarded without a copy. Returns how many all got.
    fn drain(&mut self, least: usize) -> usize {
        let (mut events, mut buffer, mut room) =
            (Events::with_capacity(1024), vec![0; 1 << 18], Vec::with_capacity(least));
        // For each link: its bytes so far, and the last few of them, in case a read ends inside `END`.
        let (mut progress, mut waiting) = (vec![(0, Vec::new()); self.links.len()], self.links.len());
        while waiting > 0 {
            self.poll.poll(&mut events, Some(PATIENCE)).unwrap();
            assert!(!events.is_empty(), "{waiting} clients never got the last message");
            for Token(index) in events.iter().map(|event| event.token()) {
                let (link, (total, tail)) = (&mut self.links[index], &mut progress[index]);
                loop {
                    let is_discarded = *total < least;
                    let len = match is_discarded {
                        true => link.discard_into(&mut room.spare_capacity_mut()[..least - *total]),
                        false => link.read(&mut buffer),
                    };
                    if len == 0 {
                        break;
                    }
                    *total += len;
                    if !is_discarded {
                        tail.extend_from_slice(&buffer[len.saturating_sub(256)..len]);
                        waiting -= usize::from(memchr::memmem::find(tail, END).is_some());
                        tail.drain(..tail.len().saturating_sub(END.len() - 1));
                    }
                }
            }
        }
        progress.iter().map(|(total, _)| total).sum()
    }
}

fn send(server: &Running, address: std::net::SocketAddr, mut request: Vec<u8>) -> Link {
    let mut link = Link::open(server, address);
    while !request.is_empty() {
        link.send(&mut request);
    }
    link
}

fn get(server: &Running, target: &str) -> Link {
    send(server, server.http, format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n").into())
}

/// Deliveries for each CPU second, to 1,000 event streams that resume together. Their connecting counts too.
pub fn resume(server: &Running) -> f64 {
    const COUNT: usize = 30_000;
    publish_all(server, COUNT, 100, |_| "room.0000".into());
    let open = |count| Readers::new((0..count).map(|_| get(server, "/events?channel=room.0000&since=0")).collect());
    // A stream's length may vary a little with how its body is cut into chunks.
    let least = open(1).drain(COUNT * 100) / 100 * 97;
    let before = server.process.cpu_seconds();
    let mut readers = open(1000);
    readers.drain(least);
    (1000 * COUNT) as f64 / (server.process.cpu_seconds() - before)
}

/// The peak memory in MiB, when one message of 1 MiB comes for 2,000 long polls.
pub fn broadcast(server: &Running, is_http: bool) -> f64 {
    let poll = |_| match is_http {
        true => get(server, "/channels/a?since=now&wait=3600"),
        false => send(server, server.address, request(&["TMQ.POLL", "a", "$", "BLOCK", "0"])),
    };
    let mut readers = Readers::new((0..2000).map(poll).collect());
    eventually("the polls wait", || {
        let (mut client, mut metrics) = (Client::connect(server.http), String::new());
        client.send("GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        client.0.read_to_string(&mut metrics).unwrap();
        metrics.contains("\ntmq_long_polls 2000\n")
    });
    publish_all(server, 1, 1 << 20, |_| "a".into());
    readers.drain((1 << 20) - END.len());
    megabytes(server.process.0.id(), "VmHWM")
}

/// Microseconds until 5,000 subscribers have one message, while 500 clients pipeline `PING`. The median of five.
pub fn beside_pings(server: &Running) -> f64 {
    const WINDOW: usize = 2000;
    let mut readers = Readers::new(subscribers(server, 5000, "a"));
    // Each has its unsent bytes, and the bytes of replies that it still awaits.
    let mut pingers = Vec::from_iter((0..500).map(|_| (Link::open(server, server.address), Vec::new(), 0)));
    pingers.iter().for_each(|(link, ..)| link.socket.set_nonblocking(true).unwrap());
    let (pings, mut room, mut is_first) = (b"PING\r\n".repeat(WINDOW), Vec::with_capacity(1 << 20), true);
    let ping = || {
        std::mem::take(&mut is_first).then(run_only_when_idle);
        for (link, unsent, awaited) in &mut pingers {
            *awaited -= link.discard_into(room.spare_capacity_mut());
            if *awaited <= WINDOW * "+PONG\r\n".len() {
                unsent.extend_from_slice(&pings);
                *awaited += WINDOW * "+PONG\r\n".len();
            }
            link.send(unsent);
        }
    };
    let mut publisher = Client::connect(server.address);
    let mut time_one = |()| {
        std::thread::sleep(Duration::from_millis(300));
        let started = Instant::now();
        publisher.send(publish("a", &payload(64, true)));
        readers.drain(0);
        let time = started.elapsed();
        assert_eq!(publisher.reply(), "5000");
        time.as_secs_f64() * 1e6
    };
    let mut times = beside(ping, || [(); 5].map(&mut time_one));
    times.sort_by(f64::total_cmp);
    times[2]
}

/// Deliveries for each CPU second, while one connection reads 300,000 messages that waited on `channels` channels.
pub fn backlog(server: &Running, channels: usize) -> f64 {
    const COUNT: usize = 300_000;
    let name = |n: usize| format!("room.{:06}", n * 7919 % channels);
    let link = Dialect { server, way: Way::Plain }.subscriber(&Vec::from_iter((0..channels).map(name)));
    publish_all(server, COUNT, 100, name);
    let bytes = COUNT * request(&[b"message", name(0).as_bytes(), &payload(100, false)]).len();
    let before = server.process.cpu_seconds();
    let mut readers = Readers::new(vec![link]);
    let got = readers.drain(bytes - 100);
    assert!((bytes - 2..=bytes).contains(&got), "{got} of {bytes} bytes");
    COUNT as f64 / (server.process.cpu_seconds() - before)
}

/// The most microseconds that a publisher on a quiet channel waits for a reply, while 10 MB goes to 1,000 subscribers.
pub fn worst_wait(server: &Running) -> f64 {
    const COUNT: usize = 1000;
    const SIZE: usize = 10_000;
    let (mut readers, mut small) = (Readers::new(subscribers(server, 1000, "a")), Client::connect(server.address));
    std::thread::scope(|scope| {
        scope.spawn(|| publish_all(server, COUNT, SIZE, |_| "a".into()));
        let reading = scope.spawn(|| {
            run_only_when_idle();
            readers.drain(COUNT * SIZE)
        });
        let mut worst = Duration::ZERO;
        while !reading.is_finished() {
            let started = Instant::now();
            assert_eq!(small.call(&["PUBLISH", "quiet", "x"]), "0");
            worst = worst.max(started.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        worst.as_secs_f64() * 1e6
    })
}
