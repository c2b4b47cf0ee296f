//! The engine's own costs, beside the simplest thing that could do the job.
#![allow(missing_docs)]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use tmq::{Config, Engine, NOW, OLDEST, Topic};

const PAYLOAD: [u8; 64] = [b'x'; 64];

type Stored = (u64, Box<[u8]>);

/// History under one lock: timestamps that increase, and the same limits on age and bytes.
struct Baseline {
    started: Instant,
    channels: Mutex<(HashMap<String, VecDeque<Stored>>, usize)>,
}

impl Baseline {
    fn push(&self, name: &str, payload: &[u8]) -> u64 {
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
fn in_parallel(threads: u64, iterations: u64, work: impl Fn(usize) + Sync) -> Duration {
    let ready = Barrier::new(threads as usize);
    let run = || {
        ready.wait();
        let started = Instant::now();
        (0..iterations.div_ceil(threads) as usize).for_each(&work);
        started.elapsed()
    };
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(run)).collect();
        let own = run();
        others.into_iter().map(|thread| thread.join().unwrap()).fold(own, Duration::max)
    })
}

fn push_by_name(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("push by name");
    for (threads, channels) in [(1, 1), (2, 1), (1, 1024), (2, 1024)] {
        let names: Vec<_> = (0..channels).map(|n| format!("channel.{n}")).collect();
        let name = |n: usize| black_box(names[n & (channels - 1)].as_str());
        let case = format!("{threads} threads, {channels} channels");
        let engine = engine();
        group.bench_function(BenchmarkId::new("tmq", &case), |bencher| {
            bencher.iter_custom(|count| {
                in_parallel(threads, count, |n| _ = engine.push(name(n), black_box(&PAYLOAD[..])))
            });
        });
        drop(engine);
        let baseline = Baseline { started: Instant::now(), channels: Mutex::default() };
        group.bench_function(BenchmarkId::new("mutex", &case), |bencher| {
            bencher
                .iter_custom(|count| in_parallel(threads, count, |n| _ = baseline.push(name(n), black_box(&PAYLOAD))));
        });
    }
}

fn push(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("push");
    let handle = engine().channel("a").unwrap();
    group.bench_function("handle", |bencher| bencher.iter(|| handle.push(black_box(&PAYLOAD[..]))));
    let (engine, mut next) = (engine(), 0u64);
    group.bench_function("new channel", |bencher| {
        bencher.iter(|| {
            next += 1;
            engine.push(&next.to_le_bytes(), PAYLOAD)
        });
    });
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
    let names: Vec<_> = (0..1000).map(|n| format!("room.{n}")).collect();
    let mut reader = engine.reader();
    names.iter().for_each(|name| _ = reader.subscribe(name, NOW));
    group.bench_function("reader of 1000 channels", |bencher| {
        bencher.iter(|| {
            names.iter().for_each(|name| _ = engine.push(name, PAYLOAD));
            reader.try_recv(1000).iter().for_each(|event| _ = black_box(event));
        });
    });
    engine.push_batch("a", &[PAYLOAD; 1000]).unwrap();
    group.bench_function("poll/1000", |bencher| {
        bencher.iter(|| engine.poll("a", OLDEST, 1000).unwrap().messages().for_each(|message| _ = black_box(message)));
    });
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
    targets = push_by_name, push, deliver, many_subscribers
}
criterion_main!(benches);
