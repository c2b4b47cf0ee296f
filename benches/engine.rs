//! The engine's own costs, beside the simplest thing that could do the job.
#![allow(missing_docs)]

use criterion::{Bencher, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use tmq::{Config, Engine, Event, NOW, OLDEST, Topic};

const PAYLOAD: [u8; 64] = [b'x'; 64];

type Stored = (u64, Box<[u8]>);
type Channels = HashMap<Vec<u8>, VecDeque<Stored>>;

/// History under one lock: timestamps that increase, and the same limits on age and bytes.
struct Baseline {
    started: Instant,
    channels: Mutex<(Channels, usize)>,
}

impl Baseline {
    fn push(&self, name: &[u8], payload: &[u8]) -> u64 {
        let cost = |payload: &[u8]| size_of::<Stored>() + payload.len();
        let (now, payload) = (self.started.elapsed().as_nanos() as u64, Box::<[u8]>::from(payload));
        let (channels, bytes) = &mut *self.channels.lock().unwrap();
        let history = match channels.get_mut(name) {
            Some(history) => history,
            None => channels.entry(name.into()).or_default(),
        };
        let timestamp = history.back().map_or(now, |last| now.max(last.0 + 1));
        *bytes += cost(&payload);
        history.push_back((timestamp, payload));
        while let Some((_, old)) = history.pop_front_if(|first| *bytes > 256 << 20 || first.0 + 60_000_000_000 < now) {
            *bytes -= cost(&old);
        }
        timestamp
    }
}

fn engine() -> Engine {
    Engine::new(Config::default()).unwrap()
}

/// The wall time of `iterations` calls of `work`, shared among `threads`.
fn in_parallel(threads: u64, iterations: u64, work: impl Fn(usize, usize) + Sync) -> Duration {
    let ready = Barrier::new(threads as usize);
    let run = &|thread: usize| {
        ready.wait();
        let started = Instant::now();
        (0..iterations.div_ceil(threads) as usize).for_each(|n| work(thread, n));
        started.elapsed()
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads as usize).map(|thread| scope.spawn(move || run(thread))).collect();
        let own = run(0);
        others.into_iter().map(|thread| thread.join().unwrap()).fold(own, Duration::max)
    })
}

/// A million picks among some channels, at random.
struct Names(Vec<u8>);

impl Names {
    const LEN: usize = "channel.000000".len();
    const PICKS: usize = 1 << 20;

    fn of(channel: usize) -> String {
        format!("channel.{channel:06}")
    }

    fn among(channels: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let picks = if channels == 1 { 1 } else { Self::PICKS * channels.div_ceil(200_000).next_power_of_two() };
        Self((0..picks).flat_map(|_| Self::of(random.usize(..channels)).into_bytes()).collect())
    }

    fn get(&self, pick: usize) -> &[u8] {
        black_box(&self.0[(pick & (self.0.len() / Self::LEN - 1)) * Self::LEN..][..Self::LEN])
    }
}

/// Times `push` on its own part of `names` for each thread, once the memory limit is reached.
fn at_the_limit(bencher: &mut Bencher<'_>, threads: u64, next: &AtomicUsize, push: impl Fn(usize) + Sync) {
    const TO_FILL: usize = 4_000_000;
    if next.load(Relaxed) == 0 {
        (0..TO_FILL).for_each(&push);
    }
    bencher.iter_custom(|count| {
        let first = next.fetch_add(count as usize, Relaxed) + TO_FILL;
        in_parallel(threads, count, |thread, n| push(first + thread * Names::PICKS / 2 + n))
    });
}

fn push_by_name(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("push by name");
    for (threads, channels) in [(1, 1), (2, 1), (1, 1024), (2, 1024), (1, 100_000), (2, 100_000), (1, 1_000_000)] {
        let (names, case) = (Names::among(channels), format!("{threads} threads, {channels} channels"));
        let (engine, next) = (engine(), AtomicUsize::new(0));
        group.bench_function(BenchmarkId::new("tmq", &case), |bencher| {
            at_the_limit(bencher, threads, &next, |n| _ = engine.push(names.get(n), black_box(&PAYLOAD[..])));
        });
        drop(engine);
        let (baseline, next) = (Baseline { started: Instant::now(), channels: Mutex::default() }, AtomicUsize::new(0));
        group.bench_function(BenchmarkId::new("mutex", &case), |bencher| {
            at_the_limit(bencher, threads, &next, |n| _ = baseline.push(names.get(n), black_box(&PAYLOAD)));
        });
    }
}

/// One thread pushes, and stays a little ahead of a reader on another.
fn receive(criterion: &mut Criterion) {
    const AHEAD: usize = 32_768;
    let mut group = criterion.benchmark_group("receive");
    for (case, channels, by_pattern) in
        [("1 channel", 1, false), ("100000 by name", 100_000, false), ("100000 by pattern", 100_000, true)]
    {
        let (engine, names, mut next) = (engine(), Names::among(channels), 0);
        let mut reader = engine.reader();
        match by_pattern {
            true => _ = reader.subscribe(Topic::pattern("channel.*"), NOW).unwrap(),
            false => (0..channels).for_each(|channel| _ = reader.subscribe(&Names::of(channel), NOW).unwrap()),
        }
        let mut run = |count: usize| {
            let (first, received, started) = (next, AtomicUsize::new(0), Instant::now());
            next += count;
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for n in 0..count {
                        while n % 1024 == 0 && n > received.load(Relaxed) + AHEAD {
                            std::hint::spin_loop();
                        }
                        engine.push(names.get(first + n), PAYLOAD).unwrap();
                    }
                });
                while received.load(Relaxed) < count {
                    let batch = reader.recv(1024, None).unwrap();
                    batch
                        .iter()
                        .for_each(|event| assert!(matches!(event, Event::Message(_, it) if it.data[0] == b'x')));
                    received.fetch_add(batch.len(), Relaxed);
                }
            });
            started.elapsed()
        };
        let mut to_fill = 4_000_000;
        group.bench_function(case, |bencher| {
            run(std::mem::take(&mut to_fill));
            bencher.iter_custom(|count| run(count as usize));
        });
    }
}

fn push(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("push");
    let handle = engine().channel("a").unwrap();
    group.bench_function("handle", |bencher| bencher.iter(|| handle.push(black_box(&PAYLOAD[..]))));
    for (case, forms) in [
        ("new channel", &[][..]),
        ("new channel, 10000 idle patterns", &["*.#.*", "reply.*x#*", "?eply.#?x", "[a-r]*#y"]),
    ] {
        let (engine, mut next) = (engine(), 0u64);
        let mut reader = engine.reader();
        for (number, form) in forms.iter().cycle().take(10_000).enumerate() {
            reader.subscribe(Topic::pattern(&form.replace('#', &format!("idle{number}"))), NOW).unwrap();
        }
        group.bench_function(case, |bencher| {
            bencher.iter(|| {
                next += 1;
                engine.push(
                    &(u128::from(next) << 48 | u128::from_le_bytes(*b"reply.\0\0\0\0\0\0\0\0\0\0")).to_le_bytes(),
                    PAYLOAD,
                )
            });
        });
    }
    for size in [0, 8 << 20] {
        let payload = vec![0; size];
        group.bench_function(BenchmarkId::new("bytes", size), |bencher| bencher.iter(|| handle.push(&payload)));
    }
    group.throughput(Throughput::Elements(100));
    group.bench_function("batch of 100", |bencher| bencher.iter(|| handle.push_batch(black_box(&[&PAYLOAD[..]; 100]))));
}

fn deliver(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("deliver");
    for (label, topic, count) in [
        ("callbacks", "a".into(), 1),
        ("callbacks", "a".into(), 1000),
        ("callbacks", "a".into(), 100_000),
        ("pattern callbacks", Topic::pattern("a*"), 100),
    ] {
        let engine = engine();
        let subscribe = |_| engine.subscribe(topic, NOW, |event| _ = black_box(event)).unwrap();
        let _subscriptions: Vec<_> = (0..count).map(subscribe).collect();
        group.throughput(Throughput::Elements(count));
        group.bench_function(BenchmarkId::new(label, count), |bencher| bencher.iter(|| engine.push("a", PAYLOAD)));
    }
    let engine = engine();
    group.throughput(Throughput::Elements(1000));
    group.bench_function("waiters/1000", |bencher| {
        bencher.iter(|| {
            let waiters: Vec<_> =
                (0..1000).map(|_| engine.wait("w", NOW, 10, |polled| _ = black_box(polled))).collect();
            (engine.push("w", PAYLOAD), waiters)
        });
    });
    let (names, mut picks, mut reader) = (Names::among(1000), 0.., engine.reader());
    (0..1000).for_each(|channel| _ = reader.subscribe(&Names::of(channel), NOW));
    group.bench_function("reader of 1000 channels", |bencher| {
        bencher.iter(|| {
            picks.by_ref().take(1000).for_each(|n| _ = engine.push(names.get(n), PAYLOAD));
            reader.try_recv(1000).iter().for_each(|event| _ = black_box(event));
        });
    });
    engine.push_batch("a", &[PAYLOAD; 1000]).unwrap();
    group.bench_function("poll/1000", |bencher| {
        bencher.iter(|| engine.poll("a", OLDEST, 1000).unwrap().messages().for_each(|message| _ = black_box(message)));
    });
}

/// The slowest pushes while the directory grows to a million channels, and then turns over at the limit.
fn slowest_push(_: &mut Criterion) {
    let engine = engine();
    let time = |n: u64| {
        let started = Instant::now();
        engine.push(&n.to_le_bytes(), PAYLOAD).unwrap();
        started.elapsed()
    };
    let mut times: Vec<_> = (0..4_000_000).map(time).collect();
    times.sort_unstable();
    println!("slowest push to a new channel: p99.99 {:?}, most {:?}", times[times.len() - 400], times[times.len() - 1]);
}

/// The cost for each of them should not grow with their number.
fn many_subscribers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("join, receive and leave");
    for count in [1000, 10_000, 100_000] {
        let engine = engine();
        group.throughput(Throughput::Elements(count));
        group.bench_function(BenchmarkId::new("readers", count), |bencher| {
            bencher.iter(|| {
                let mut readers: Vec<_> = (0..count).map(|_| engine.reader()).collect();
                readers.iter_mut().for_each(|reader| _ = reader.subscribe("a", NOW).unwrap());
                engine.push("a", PAYLOAD).unwrap();
                readers.iter_mut().for_each(|reader| assert_eq!(reader.try_recv(1).len(), 1));
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2)).sample_size(20);
    targets = push_by_name, receive, push, deliver, many_subscribers, slowest_push
}
criterion_main!(benches);
