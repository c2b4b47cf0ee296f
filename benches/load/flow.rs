//! The load generator. It publishes as fast as messages are delivered, or at a set rate. Every
//! subscriber's byte count is checked, and for a sample each message's content and order.

use crate::contenders::{Contender, Running};
use crate::dialects::{Dialect, Way};
use crate::links::Link;
use crate::server::megabytes;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// A payload that has room starts with `~0`, its publisher, its number, and when it was meant to be sent.
const STAMP: usize = 2 + 2 + 8 + 10;
/// NATS sends each client one `PING`.
const SLACK: usize = 6;

/// As a count of channels: a new one for each message.
pub const EVER_NEW: usize = 999_999_999;

#[derive(Clone, Copy)]
pub struct Flow {
    pub way: Way,
    pub subscribers: usize,
    pub channels: usize,
    /// Whether channels are picked by Zipf's law, and not evenly.
    pub is_skewed: bool,
    /// Channels for each subscriber. With 0, it follows all through one pattern.
    pub each: usize,
    /// Whether each subscriber also has a channel of its own, which stays quiet.
    pub has_inbox: bool,
    /// Whether names have from 11 to 200 bytes, and not all the same.
    pub mixed_names: bool,
    pub publishers: usize,
    /// Unacknowledged publishes for each publisher.
    pub window: usize,
    /// Messages that are published and not yet delivered.
    pub in_flight: usize,
    pub size: usize,
    /// Messages a second, or 0 for as many as it takes.
    pub rate: usize,
    /// Ten thousand patterns of this form, with a number for `#`, which match nothing.
    pub idle_patterns: &'static str,
    /// Further subscribers, which never read.
    pub stalled: usize,
    pub warm_up: Duration,
    pub measured: Duration,
}

pub struct Outcome {
    /// Deliveries, or publishes if nobody subscribes.
    pub per_cpu_second: f64,
    pub per_second: f64,
    /// Microseconds from when a message was meant to be sent, sorted. With one in flight, until everyone has it.
    pub latencies: Vec<f64>,
    pub bytes_per_connection: f64,
}

/// A subscriber whose messages are read.
struct Sample {
    unread: Vec<u8>,
    messages: usize,
    last: Vec<u64>,
}

#[derive(Default)]
struct Publisher {
    unsent: Vec<u8>,
    sent: usize,
    acknowledged: usize,
    /// What will be acknowledged by each reply to a probe.
    probes: VecDeque<usize>,
}

fn hex(digits: &[u8]) -> u64 {
    digits.iter().fold(0, |number, &digit| number << 4 | u64::from(char::from(digit).to_digit(16).expect("corrupt")))
}

impl Sample {
    fn check(&mut self, bytes: &[u8], size: usize, mut sent_at: impl FnMut(u64)) {
        self.unread.extend_from_slice(bytes);
        let mut rest = &self.unread[..];
        while let Some(start) = memchr::memmem::find(rest, b"~0").filter(|start| start + size <= rest.len()) {
            let (payload, after) = rest[start..].split_at(size);
            let (publisher, number) = (hex(&payload[2..4]) as usize, hex(&payload[4..12]));
            assert!(
                payload[size - 1] == b'x' && std::mem::replace(&mut self.last[publisher], number) < number,
                "out of order"
            );
            sent_at(hex(&payload[12..STAMP]));
            (self.messages, rest) = (self.messages + 1, after);
        }
        self.unread.drain(..self.unread.len() - rest.len());
    }
}

impl Flow {
    fn name(self, channel: usize, to: &mut String) {
        to.clear();
        to.push_str("room.");
        to.push_str(
            &itoa::Buffer::new().format(1_000_000_000 + channel % self.channels)
                [if self.channels > 10_000 { 1 } else { 6 }..],
        );
        to.extend(std::iter::repeat_n('n', if self.mixed_names { channel % self.channels * 37 % 190 } else { 0 }));
    }

    fn topics(self, subscriber: usize, is_nats: bool) -> Vec<String> {
        let topic = |channel| {
            let mut name = String::new();
            self.name(channel, &mut name);
            if self.way == Way::Pattern && !is_nats { name + "*" } else { name }
        };
        if self.each == 0 {
            vec!["*".into()]
        } else {
            let inbox = self.has_inbox.then(|| format!("inbox.{subscriber}"));
            (subscriber * self.each..(subscriber + 1) * self.each).map(topic).chain(inbox).collect()
        }
    }

    /// The channel of a message. The first goes to channel 0, which the first subscriber has.
    fn pick(self, published: usize, random: &mut fastrand::Rng) -> usize {
        match self.channels {
            _ if published == 0 || self.channels == EVER_NEW => published,
            channels if self.is_skewed => (channels as f64 + 1.0).powf(random.f64()) as usize - 1,
            channels => random.usize(..channels),
        }
    }

    /// How many of the `published` messages are for a subscriber, given how many each channel has had.
    fn share(self, subscriber: usize, published: usize, counts: &[usize]) -> usize {
        let on = |channel: usize| counts[channel % self.channels];
        if self.each == 0 { published } else { (subscriber * self.each..(subscriber + 1) * self.each).map(on).sum() }
    }

    pub fn run(self, server: &Running) -> Outcome {
        let (dialect, is_nats) = (Dialect { server, way: self.way }, server.contender == Contender::Nats);
        let empty = megabytes(server.process.0.id(), "VmRSS");
        let mut links: Vec<_> =
            (0..self.subscribers).map(|index| dialect.subscriber(&self.topics(index, is_nats))).collect();
        let bytes_per_connection =
            (megabytes(server.process.0.id(), "VmRSS") - empty) * 1_048_576.0 / self.subscribers as f64;
        let patterns = Vec::from_iter((0..10_000).map(|number| self.idle_patterns.replace('#', &number.to_string())));
        let _idle = (!self.idle_patterns.is_empty()).then(|| dialect.subscriber(&patterns));
        let _stalled = Vec::from_iter((0..self.stalled).map(|_| dialect.subscriber(&self.topics(0, is_nats))));
        links.extend((0..self.publishers).map(|_| dialect.publisher("room.0000")));
        let mut run = Run::new(self, dialect, links);
        if is_nats && self.in_flight == 1 {
            // Its pings would be taken for deliveries.
            std::thread::sleep(Duration::from_secs(3));
            run.links.iter_mut().for_each(|link| _ = link.read(&mut [0; 64]));
        }
        run.calibrate();
        let (started, mut warm) = (Instant::now(), None);
        while started.elapsed() < self.warm_up + self.measured {
            if warm.is_none() && started.elapsed() >= self.warm_up {
                warm = Some((run.done(), Instant::now(), server.process.cpu_seconds()));
                run.latencies.clear();
            }
            run.publish(started);
            run.receive();
        }
        run.finish();
        let (before, since, cpu) = warm.unwrap();
        let count = (run.published as f64 - before) * run.fan.max(1.0);
        run.latencies.sort_by(f64::total_cmp);
        let (per_second, per_cpu_second) =
            (count / since.elapsed().as_secs_f64(), count / (server.process.cpu_seconds() - cpu));
        Outcome { per_second, per_cpu_second, latencies: run.latencies, bytes_per_connection }
    }
}

struct Run<'a> {
    flow: Flow,
    dialect: Dialect<'a>,
    /// Subscribers, then publishers.
    links: Vec<Link>,
    bytes: Vec<usize>,
    samples: Vec<Option<Sample>>,
    publishers: Vec<Publisher>,
    poll: Poll,
    events: Events,
    /// Subscribers of each message, and the bytes that each gets for it.
    fan: f64,
    frame: usize,
    published: usize,
    random: fastrand::Rng,
    /// Messages by channel, if anyone follows channels by name.
    counts: Vec<usize>,
    received: usize,
    epoch: Instant,
    /// When the one message in flight was sent.
    pending: Option<Instant>,
    latencies: Vec<f64>,
    payload: Vec<u8>,
    buffer: Vec<u8>,
    room: Vec<u8>,
}

impl<'a> Run<'a> {
    fn new(flow: Flow, dialect: Dialect<'a>, links: Vec<Link>) -> Self {
        let poll = Poll::new().unwrap();
        for (index, link) in links.iter().enumerate() {
            link.socket.set_nonblocking(true).unwrap();
            poll.registry()
                .register(&mut SourceFd(&link.socket.as_raw_fd()), Token(index), Interest::READABLE)
                .unwrap();
        }
        let stride = if flow.rate > 0 { flow.subscribers.div_ceil(20) } else { usize::MAX };
        let sample = |index: usize| {
            let is_sampled = flow.size > STAMP && index.is_multiple_of(stride);
            is_sampled.then(|| Sample { unread: Vec::new(), messages: 0, last: vec![0; flow.publishers] })
        };
        Self {
            bytes: vec![0; flow.subscribers],
            samples: (0..flow.subscribers).map(sample).collect(),
            publishers: (0..flow.publishers).map(|_| Publisher::default()).collect(),
            events: Events::with_capacity(1024),
            fan: flow.subscribers as f64 * if flow.each == 0 { 1.0 } else { flow.each as f64 / flow.channels as f64 },
            frame: 0,
            published: 0,
            random: fastrand::Rng::with_seed(1),
            counts: vec![0; if flow.each * flow.subscribers > 0 { flow.channels } else { 0 }],
            received: 0,
            epoch: Instant::now(),
            pending: None,
            latencies: Vec::new(),
            payload: vec![b'x'; flow.size],
            buffer: vec![0; 1 << 20],
            room: Vec::with_capacity(64 << 20),
            flow,
            dialect,
            links,
            poll,
        }
    }

    /// Learns a frame's size from one message.
    fn calibrate(&mut self) {
        self.add(0, 1, Instant::now());
        let mut quiet = Instant::now();
        while quiet.elapsed() < Duration::from_millis(50) || self.bytes.first() == Some(&0) {
            let before = self.received;
            self.links[self.flow.subscribers].send(&mut self.publishers[0].unsent);
            self.receive();
            quiet = if self.received > before { Instant::now() } else { quiet };
        }
        self.frame = self.bytes.first().copied().unwrap_or(0);
    }

    /// Messages that have been delivered to everyone, on average.
    fn done(&self) -> f64 {
        match self.samples.first() {
            None => self.publishers.iter().map(|publisher| publisher.acknowledged).sum::<usize>() as f64,
            Some(Some(first)) => self.received as f64 * first.messages as f64 / self.bytes[0] as f64 / self.fan,
            Some(None) => self.received as f64 / self.frame as f64 / self.fan,
        }
    }

    fn add(&mut self, index: usize, count: usize, meant: Instant) {
        let (publisher, mut name) = (&mut self.publishers[index], String::new());
        if self.payload.len() > STAMP {
            let _ = write!(&mut self.payload[..], "~0{index:02x}{:08x}{:010x}", 0, (meant - self.epoch).as_nanos());
        }
        for _ in 0..count {
            publisher.sent += 1;
            for (place, digit) in self.payload.get_mut(4..STAMP + 1).into_iter().flatten().take(8).enumerate() {
                *digit = b"0123456789abcdef"[publisher.sent >> (28 - 4 * place) & 15];
            }
            let channel = self.flow.pick(self.published, &mut self.random);
            self.counts.get_mut(channel).into_iter().for_each(|count| *count += 1);
            self.flow.name(channel, &mut name);
            self.dialect.publish(&name, &self.payload, &mut publisher.unsent);
            self.published += 1;
        }
        if !self.dialect.probe().is_empty() && (self.flow.window == 1 || self.flow.subscribers == 0) {
            publisher.unsent.extend_from_slice(self.dialect.probe());
            publisher.probes.push_back(publisher.sent);
        } else if !self.dialect.probe().is_empty() || self.dialect.reply_mark().is_none() {
            publisher.acknowledged = publisher.sent;
        }
    }

    fn publish(&mut self, started: Instant) {
        let Flow { window, in_flight, rate, subscribers, .. } = self.flow;
        let (done, now) = ((self.done() + 1e-6) as usize, Instant::now());
        if done == self.published {
            self.latencies.extend(self.pending.take().map(|sent| (now - sent).as_secs_f64() * 1e6));
        }
        for index in 0..self.publishers.len() {
            let publisher = &self.publishers[index];
            let free = (window + publisher.acknowledged - publisher.sent)
                .min((in_flight + done).saturating_sub(self.published));
            if rate > 0 {
                let meant = started + Duration::from_secs_f64((self.published - 1) as f64 / rate as f64);
                let due =
                    now.checked_duration_since(meant).map_or(0, |late| 1 + (late.as_secs_f64() * rate as f64) as usize);
                (free.min(due) > 0).then(|| self.add(index, free.min(due), meant));
            } else if publisher.unsent.is_empty() && free >= window.div_ceil(4) {
                self.pending = (in_flight == 1).then_some(now);
                self.add(index, free, now);
            }
            self.links[subscribers + index].send(&mut self.publishers[index].unsent);
        }
    }

    fn receive(&mut self) {
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        for Token(index) in self.events.iter().map(|event| event.token()) {
            let (link, mut total) = (&mut self.links[index], 0);
            if let Some(publisher) = index.checked_sub(self.flow.subscribers).map(|index| &mut self.publishers[index]) {
                while let len @ 1.. = link.read(&mut self.buffer) {
                    assert!(
                        !matches!(self.buffer[..2], [b'-', b'A'..=b'Z']),
                        "refused: {}",
                        self.buffer[..len.min(200)].escape_ascii()
                    );
                    let replies = self
                        .dialect
                        .reply_mark()
                        .map_or(0, |mark| memchr::memmem::find_iter(&self.buffer[..len], mark).count());
                    (0..replies).for_each(|_| {
                        publisher.acknowledged = publisher.probes.pop_front().unwrap_or(publisher.acknowledged + 1)
                    });
                    if len < 4096 && self.flow.way != Way::Tls {
                        break;
                    }
                }
                continue;
            } else if let Some(sample) = &mut self.samples[index] {
                while let len @ 1.. = link.read(&mut self.buffer) {
                    let now = self.epoch.elapsed().as_nanos() as u64;
                    sample.check(&self.buffer[..len], self.flow.size, |sent| {
                        self.latencies.extend((self.flow.rate > 0).then(|| (now - sent) as f64 / 1e3));
                    });
                    total += len;
                    if len < 4096 && self.flow.way != Way::Tls {
                        break;
                    }
                }
            } else {
                total = link.discard(&mut self.room, &mut self.buffer);
            }
            (self.bytes[index], self.received) = (self.bytes[index] + total, self.received + total);
        }
    }

    /// Waits until everyone has everything, and nobody more.
    fn finish(&mut self) {
        let (flow, started) = (self.flow, Instant::now());
        let shares: Vec<_> =
            (0..flow.subscribers).map(|index| flow.share(index, self.published, &self.counts)).collect();
        let mut waiting = 0;
        while waiting < flow.subscribers
            || self.publishers.iter().any(|it| it.acknowledged < it.sent || !it.unsent.is_empty())
        {
            assert!(
                started.elapsed() < Duration::from_secs(20),
                "{:?} lost or repeated messages",
                self.dialect.server.contender
            );
            (0..flow.publishers)
                .for_each(|index| self.links[flow.subscribers + index].send(&mut self.publishers[index].unsent));
            self.receive();
            while let Some(&share) = shares.get(waiting) {
                let (got, expected, slack) = match (&self.samples[waiting], &self.samples[0]) {
                    (Some(sample), _) => (sample.messages, share, 0),
                    // Some servers' frames vary in size, though alike for all subscribers.
                    (_, Some(_)) if flow.channels == 1 => (self.bytes[waiting], self.bytes[0], SLACK),
                    _ => (self.bytes[waiting], share * self.frame, SLACK),
                };
                if got.abs_diff(expected) > slack {
                    break;
                }
                waiting += 1;
            }
        }
    }
}
