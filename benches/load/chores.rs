//! Work other than a steady flow of messages.

use crate::contenders::Running;
use crate::dialects::{Dialect, Way};
use crate::server::{Client, publish, request};
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How many `work` does for each second of the server's CPU time.
fn per_cpu_second(server: &Running, mut work: impl FnMut() -> usize) -> f64 {
    let (started, before, mut done) = (Instant::now(), server.process.cpu_seconds(), 0);
    while started.elapsed() < Duration::from_secs(1) {
        done += work();
    }
    done as f64 / (server.process.cpu_seconds() - before)
}

/// Subscriptions to new channels that are begun and ended, 100 at a time.
pub fn churn(server: &Running) -> f64 {
    let dialect = Dialect { server, way: Way::Plain };
    let (mut link, mut round) = (dialect.publisher(""), 0);
    per_cpu_second(server, || {
        round += 1;
        let all = |begin| (0..100).flat_map(move |id| dialect.subscription(&format!("room.{round}.{id}"), id, begin));
        link.call(all(true).chain(all(false)).chain(*b"PING\r\n").collect::<Vec<_>>(), b"PONG\r\n", 1);
        100
    })
}

/// Clients that connect, subscribe and leave.
pub fn connections(server: &Running, way: Way) -> f64 {
    per_cpu_second(server, || {
        Vec::from_iter((0..100).map(|_| Dialect { server, way }.subscriber(&["room.0".into()]))).len()
    })
}

/// Milliseconds of CPU time in a second, with history and with subscribers who hear nothing.
pub fn idle(server: &Running) -> f64 {
    let dialect = Dialect { server, way: Way::Plain };
    let _subscribers = Vec::from_iter((0..1000).map(|number| dialect.subscriber(&[format!("room.{number}")])));
    let mut publishes = Vec::new();
    (0..1000).for_each(|number| dialect.publish(&format!("other.{number}"), b"x", &mut publishes));
    dialect.publisher("").call([&publishes[..], b"PING\r\n"].concat(), b"PONG\r\n", 1);
    let before = server.process.cpu_seconds();
    std::thread::sleep(Duration::from_secs(5));
    (server.process.cpu_seconds() - before) * 1e3 / 5.0
}

/// A channel's history, or a Redis stream, and the request for each page of it.
struct History {
    requests: Vec<Vec<u8>>,
    page_bytes: usize,
}

impl History {
    fn fill(server: &Running, page: usize, size: usize, bytes: usize) -> Self {
        let (mut client, payload, count) = (Client::connect(server.address), "x".repeat(size), page.to_string());
        let (mut cursor, is_tmq) = ("0".to_string(), server.contender.is_tmq());
        let next_page = |_| {
            let (add, ask): (&[&str], &[&str]) = match is_tmq {
                true => (&["TMQ.PUSH", "a", &payload], &["TMQ.POLL", "a", &cursor, "COUNT", &count]),
                false => (&["XADD", "a", "*", "data", &payload], &["XREAD", "COUNT", &count, "STREAMS", "a", &cursor]),
            };
            let ask = request(ask);
            client.send(request(add).repeat(page));
            (0..page).for_each(|_| cursor = client.reply());
            ask
        };
        Self { requests: (0..bytes / (size + 64) / page).map(next_page).collect(), page_bytes: page * size }
    }

    fn read(&self, client: &mut Client, buffer: &mut [u8]) {
        for request in &self.requests {
            client.send(request);
            // Only payloads have an x in them.
            let (mut missing, mut last) = (self.page_bytes, 0);
            while missing > 0 || last != b'\n' {
                let len = client.0.read(buffer).unwrap();
                (missing, last) = (missing - memchr::memchr_iter(b'x', &buffer[..len]).count(), buffer[len - 1]);
            }
        }
    }
}

/// Messages a second that one client reads back, asking for one page at a time.
pub fn replay(server: &Running, page: usize, size: usize) -> f64 {
    let (history, mut client, mut buffer) =
        (History::fill(server, page, size, 20 << 20), Client::connect(server.address), vec![0; 1 << 20]);
    let started = Instant::now();
    (0..5).for_each(|_| history.read(&mut client, &mut buffer));
    (5 * history.requests.len() * page) as f64 / started.elapsed().as_secs_f64()
}

#[derive(Clone, Copy)]
pub enum Disturbance {
    /// One client publishes without pause, to a subscriber.
    Flood,
    /// The same, with a new channel for each message.
    NewChannels,
    /// One client reads back 200 MB, again and again.
    Replay,
}

fn flood(server: &Running, is_over: &AtomicBool, channel: impl Fn(usize) -> String) {
    let (mut client, mut subscriber) = (Client::connect(server.address), Client::connect(server.address));
    subscriber.call(&["SUBSCRIBE", "flood"]);
    subscriber.0.get_ref().set_nonblocking(true).unwrap();
    let (mut replies, mut messages) = (vec![0; 4 * 4096], vec![0; 1 << 20]);
    for round in (0..).take_while(|_| !is_over.load(Relaxed)) {
        client.send((0..4096).map(|at| publish(&channel(round * 4096 + at), &[b'x'; 64])).collect::<Vec<_>>().concat());
        client.0.read_exact(&mut replies).unwrap();
        while subscriber.0.read(&mut messages).is_ok_and(|len| len > 0) {}
    }
}

/// Microseconds, sorted, that a message a millisecond takes on a quiet channel, for `seconds`.
fn quiet_channel(server: &Running, seconds: u32) -> Vec<f64> {
    let (mut publisher, mut subscriber) = (Client::connect(server.address), Client::connect(server.address));
    subscriber.call(&["SUBSCRIBE", "quiet"]);
    let (started, mut latencies) = (Instant::now(), Vec::new());
    for meant in (0..1000 * seconds).map(|tick| started + tick * Duration::from_millis(1)) {
        std::thread::sleep(meant.saturating_duration_since(Instant::now()));
        publisher.0.get_mut().write_all(&publish("quiet", b"x")).unwrap();
        subscriber.payload();
        latencies.push(meant.elapsed().as_secs_f64() * 1e6);
        publisher.reply();
    }
    latencies.sort_by(f64::total_cmp);
    latencies
}

/// Lets other threads go before this one, so that the server is measured, and not the wait for the load's own core.
pub fn run_only_when_idle() {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    crate::server::succeed(
        std::process::Command::new("chrt").args(["--idle", "-p", "0"]).arg(thread.file_name().unwrap()),
    );
}

pub fn beside(server: &Running, disturbance: Disturbance) -> Vec<f64> {
    let history = matches!(disturbance, Disturbance::Replay).then(|| History::fill(server, 5000, 64, 200 << 20));
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            run_only_when_idle();
            match (disturbance, &history) {
                (Disturbance::NewChannels, _) => flood(server, &is_over, |number| format!("new.{number}")),
                (_, None) => flood(server, &is_over, |_| "flood".into()),
                (_, Some(history)) => {
                    while !is_over.load(Relaxed) {
                        history.read(&mut Client::connect(server.address), &mut vec![0; 1 << 20]);
                    }
                }
            }
        });
        let latencies = quiet_channel(server, 3);
        is_over.store(true, Relaxed);
        latencies
    })
}

/// The same while 200,000 channels expire together. The server must keep history for two seconds.
pub fn beside_expiry(server: &Running) -> Vec<f64> {
    let mut client = Client::connect(server.address);
    for round in 0..200 {
        client.send((0..1000).flat_map(|at| publish(&format!("{round}.{at}"), &[b'x'; 400])).collect::<Vec<_>>());
        client.0.read_exact(&mut [0; 4000]).unwrap();
    }
    let latencies = quiet_channel(server, 4);
    assert!(!client.call(&["INFO", "tmq"]).contains("tmq_expired:0"));
    latencies
}
