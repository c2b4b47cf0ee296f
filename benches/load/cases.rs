//! What is measured, beside whom.

use crate::chores::{self, Disturbance};
use crate::contenders::Contender::{self, *};
use crate::contenders::{Running, Setting};
use crate::crowds;
use crate::dialects::Way;
use crate::flow::{EVER_NEW, Flow};
use crate::server::megabytes;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    PerCpuSecond,
    PerSecond,
    Microseconds,
    Bytes,
    Megabytes,
    MillisecondsOfCpu,
}

pub struct Case {
    pub name: String,
    pub unit: Unit,
    /// The first is compared with the best of the others.
    pub contenders: &'static [Contender],
    pub setting: Setting,
    pub measure: Box<dyn Fn(&Running) -> f64>,
}

const ALL: &[Contender] = &[Tmq, Redis, Valkey, Nats];
const RESP: &[Contender] = &[Tmq, Redis, Valkey];
const WITH_BARE: &[Contender] = &[Tmq, Redis, Valkey, Nats, Bare];
const WEB: &[Contender] = &[Tmq, Bun, Nchan];

const FAN_100: Flow = Flow {
    way: Way::Plain,
    subscribers: 100,
    channels: 1,
    is_skewed: false,
    each: 1,
    has_inbox: false,
    mixed_names: false,
    publishers: 1,
    window: 256,
    in_flight: 2048,
    size: 64,
    rate: 0,
    idle_patterns: "",
    stalled: 0,
    warm_up: Duration::from_millis(600),
    measured: Duration::from_millis(900),
};
const FAN_1000: Flow = Flow { subscribers: 1000, ..FAN_100 };
const ONE: Flow = Flow { subscribers: 1, window: 1024, in_flight: 8192, ..FAN_100 };
const NOBODY: Flow = Flow { subscribers: 0, ..ONE };
const ROOMS: Flow = Flow { subscribers: 2000, channels: 1000, each: 10, ..ONE };
const PING: Flow = Flow { window: 1, in_flight: 1, ..ONE };
const BURST: Flow = Flow { subscribers: 19_000, measured: Duration::from_secs(2), ..PING };
const GLANCE: Flow = Flow {
    subscribers: 10_000,
    window: 1,
    in_flight: 2,
    warm_up: Duration::ZERO,
    measured: Duration::from_millis(1),
    ..FAN_100
};

fn case(name: &str, unit: Unit, contenders: &'static [Contender], measure: impl Fn(&Running) -> f64 + 'static) -> Case {
    let setting = Setting { cores: "0", has_tls: false, tmq_flags: "" };
    Case { name: name.into(), unit, contenders, setting, measure: Box::new(measure) }
}

/// By CPU time, unless the publishers wait for each reply.
fn rate(name: &str, contenders: &'static [Contender], flow: Flow) -> Case {
    let mut case = match flow.window {
        1 => by_the_clock(name, contenders, flow),
        _ => case(name, Unit::PerCpuSecond, contenders, move |server| flow.run(server).per_cpu_second),
    };
    case.setting.has_tls = flow.way == Way::Tls;
    case
}

fn by_the_clock(name: &str, contenders: &'static [Contender], flow: Flow) -> Case {
    case(name, Unit::PerSecond, contenders, move |server| flow.run(server).per_second)
}

fn percentile(sorted: &[f64], percent: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * percent / 100.0) as usize]
}

fn latency(name: &str, contenders: &'static [Contender], percent: f64, flow: Flow) -> Case {
    case(name, Unit::Microseconds, contenders, move |server| percentile(&flow.run(server).latencies, percent))
}

fn set(mut case: Case, change: impl FnOnce(&mut Setting)) -> Case {
    change(&mut case.setting);
    case
}

#[rustfmt::skip]
pub fn tables() -> Vec<(&'static str, Vec<Case>)> {
    let web = |way, subscribers| Flow { way, subscribers, size: 100, ..FAN_100 };
    // Long enough for history to fill, since a virtual machine is slow to give out fresh memory.
    let filled = |flow| Flow { warm_up: Duration::from_secs(2), ..flow };
    // A node and its Redis would not share one core.
    let unpinned = |name, flow| set(by_the_clock(name, &[TmqOnBackplane, Redis], flow), |it| (it.cores, it.tmq_flags) = ("0,1", "--threads 1"));
    let sized = |size, subscribers| Flow { size, subscribers, window: 4, in_flight: 4, ..FAN_100 };
    let quiet = |name, disturbance| case(name, Unit::Microseconds, RESP, move |it| percentile(&chores::beside(it, disturbance), 99.9));
    let idle = |name, contenders, way| case(name, Unit::Bytes, contenders, move |it| Flow { way, ..GLANCE }.run(it).bytes_per_connection);
    let stalled = Flow { stalled: 200, size: 1024, rate: 20_000, window: 64, warm_up: Duration::ZERO, measured: Duration::from_secs(4), ..ONE };
    vec![
        ("fan-out", vec![
            rate("1 subscriber", ALL, ONE),
            rate("100 subscribers", ALL, FAN_100),
            rate("1,000 subscribers", ALL, FAN_1000),
            rate("1,000 subscribers, no pipeline", ALL, Flow { window: 1, ..FAN_1000 }),
            rate("100 subscribers, 50 publishers, no pipeline", ALL, Flow { publishers: 50, window: 1, ..FAN_100 }),
            rate("100 subscribers, 16 KiB", ALL, Flow { size: 16 << 10, window: 16, in_flight: 128, ..FAN_100 }),
            rate("2,000 subscribers in 10 of 1,000 rooms", ALL, ROOMS),
            rate("10 subscribers, 10,000 idle patterns", ALL, Flow { subscribers: 10, idle_patterns: "idle.#.*", window: 64, ..FAN_100 }),
            rate("1,000 subscribers, RESP3", RESP, Flow { way: Way::Resp3, ..FAN_1000 }),
            rate("1,000 subscribers, by pattern", RESP, Flow { way: Way::Pattern, ..FAN_1000 }),
            rate("1,000 subscribers, shard channel", RESP, Flow { way: Way::Shard, ..FAN_1000 }),
            rate("1,000 subscribers, each with an inbox too", ALL, Flow { has_inbox: true, ..FAN_1000 }),
            rate("100 subscribers, TLS", RESP, Flow { way: Way::Tls, ..FAN_100 }),
            rate("1,000 subscribers, TLS", RESP, Flow { way: Way::Tls, ..FAN_1000 }),
        ]),
        ("browsers", vec![
            rate("WebSocket, 100 subscribers", WEB, web(Way::WebSocket, 100)),
            rate("WebSocket, 1,000 subscribers", WEB, web(Way::WebSocket, 1000)),
            rate("SSE, 100 subscribers", WEB, web(Way::Events, 100)),
            rate("SSE, 1,000 subscribers", WEB, web(Way::Events, 1000)),
            case("SSE, 1,000 subscribers that resume together", Unit::PerCpuSecond, &[Tmq], crowds::resume),
            rate("SSE, 1,000 subscribers, `format=json`", &[Tmq], web(Way::JsonEvents, 1000)),
            rate("SSE, 1,000 subscribers to two channels each", &[Tmq], Flow { channels: 2, each: 2, ..web(Way::Events, 1000) }),
            case("POST, pipelined", Unit::PerCpuSecond, &[Tmq, Nchan], move |it| web(Way::Post, 0).run(it).per_cpu_second),
            case("POST from 50 clients", Unit::PerCpuSecond, &[Tmq, Nchan], move |it| Flow { publishers: 50, window: 1, ..web(Way::Post, 0) }.run(it).per_cpu_second),
            case("New WebSocket subscribers", Unit::PerCpuSecond, WEB, |it| chores::connections(it, Way::WebSocket)),
            case("New SSE subscribers", Unit::PerCpuSecond, &[Tmq, Nchan], |it| chores::connections(it, Way::Events)),
        ]),
        ("latency", vec![
            latency("One message at a time, p50", WITH_BARE, 50.0, PING),
            latency("100 a second to 1,000, p99", WITH_BARE, 99.0, Flow { rate: 100, window: 1, measured: Duration::from_secs(2), ..FAN_1000 }),
            latency("One message to 19,000", WITH_BARE, 50.0, BURST),
            latency("One message to 19,000 Janus clients", &[Tmq, Bare], 50.0, Flow { way: Way::Janus, ..BURST }),
            case("One message to 5,000, beside 500 clients that pipeline `PING`", Unit::Microseconds, RESP, crowds::beside_pings),
            // Without peers, which may copy the 10 MB for each subscriber.
            case("A small publisher while 10 MB goes to 1,000, at worst", Unit::Microseconds, &[Tmq], crowds::worst_wait),
            quiet("A quiet channel beside a flood, p99.9", Disturbance::Flood),
            quiet("A quiet channel beside a flood of new channels, p99.9", Disturbance::NewChannels),
            quiet("A quiet channel beside a replay, p99.9", Disturbance::Replay),
            set(case("A quiet channel while a full history expires, p99.9", Unit::Microseconds, &[Tmq], |it| percentile(&chores::beside_expiry(it), 99.9)), |it| it.tmq_flags = "--max-age 2s"),
        ]),
        ("memory", vec![
            case("200 subscribers never read", Unit::Megabytes, ALL, move |it| (stalled.run(it), megabytes(it.process.0.id(), "VmHWM")).1),
            case("1 MiB to 2,000 long polls", Unit::Megabytes, &[Tmq], |it| crowds::broadcast(it, true)),
            case("1 MiB to 2,000 blocked `TMQ.POLL`s", Unit::Megabytes, &[Tmq], |it| crowds::broadcast(it, false)),
            idle("An idle subscriber", ALL, Way::Plain),
            idle("An idle WebSocket", WEB, Way::WebSocket),
            idle("An idle event stream", &[Tmq, Nchan], Way::Events),
            case("An idle server", Unit::MillisecondsOfCpu, RESP, chores::idle),
        ]),
        ("channels", vec![
            rate("2,000 subscribers in 10 of 10,000 rooms", ALL, Flow { channels: 10_000, ..ROOMS }),
            rate("1 subscriber to 100,000 channels", ALL, filled(Flow { channels: 100_000, each: 100_000, ..ONE })),
            case("1 subscriber drains a backlog on 10,000 channels", Unit::PerCpuSecond, &[Tmq], |it| crowds::backlog(it, 10_000)),
            case("1 subscriber drains a backlog on 100,000 channels", Unit::PerCpuSecond, &[Tmq], |it| crowds::backlog(it, 100_000)),
            rate("1 pattern for 1,000 channels with names of mixed lengths", ALL, Flow { channels: 1000, each: 0, mixed_names: true, ..ONE }),
            rate("1 pattern, a new channel for each message", ALL, filled(Flow { channels: EVER_NEW, each: 0, ..ONE })),
            rate("No subscriber, 1,000 channels", ALL, Flow { channels: 1000, ..NOBODY }),
            rate("No subscriber, 1,000,000 channels", ALL, filled(Flow { channels: 1_000_000, ..NOBODY })),
            rate("The same, by Zipf's law", ALL, filled(Flow { channels: 1_000_000, is_skewed: true, ..NOBODY })),
            rate("No subscriber, a new channel for each message", ALL, filled(Flow { channels: EVER_NEW, ..NOBODY })),
            rate("1,000,000 channels, where Redis and Valkey keep history too, with `XADD`", RESP, filled(Flow { way: Way::Stream, channels: 1_000_000, ..NOBODY })),
        ]),
        ("shapes", vec![
            rate("100 subscribers, empty messages", ALL, Flow { size: 0, ..FAN_100 }),
            rate("100 subscribers, 1 KiB", ALL, Flow { size: 1024, ..FAN_100 }),
            rate("10 subscribers, 1 MiB", ALL, sized(1 << 20, 10)),
            rate("10 subscribers, 8 MiB", ALL, Flow { window: 2, in_flight: 2, ..sized(8 << 20, 10) }),
            rate("10,000 subscribers", ALL, Flow { subscribers: 10_000, ..FAN_100 }),
            rate("10 subscribers, 10,000 idle patterns that start with a star", ALL, Flow { subscribers: 10, idle_patterns: "*.idle#.*", window: 64, ..FAN_100 }),
            rate("No subscriber, 1 channel", ALL, NOBODY),
            set(rate("1 subscriber, at a memory limit of 16 MiB", ALL, ONE), |it| it.tmq_flags = "--max-memory 16mb"),
            set(rate("1,000 subscribers, two threads that share a core with the load", ALL, FAN_1000), |it| it.cores = "0,1"),
            case("Subscribing and unsubscribing", Unit::PerCpuSecond, ALL, chores::churn),
            case("New subscribers", Unit::PerCpuSecond, ALL, |it| chores::connections(it, Way::Plain)),
        ]),
        ("replay", vec![
            case("Pages of 100", Unit::PerSecond, RESP, |it| chores::replay(it, 100, 64)),
            case("Pages of 1,000", Unit::PerSecond, RESP, |it| chores::replay(it, 1000, 64)),
            case("Pages of 1,000, of 1,000 bytes each", Unit::PerSecond, RESP, |it| chores::replay(it, 1000, 1000)),
        ]),
        ("tokens", vec![
            rate("1 subscriber", &[TmqWithTokens, Tmq], ONE),
            rate("1,000 subscribers", &[TmqWithTokens, Tmq], FAN_1000),
            rate("2,000 subscribers in 10 of 1,000 rooms", &[TmqWithTokens, Tmq], ROOMS),
        ]),
        ("backplane", vec![
            unpinned("Pipelined publishes from 8 clients", filled(Flow { publishers: 8, ..NOBODY })),
            unpinned("Pipelined publishes from 8 clients, 1 subscriber", filled(Flow { publishers: 8, ..ONE })),
            unpinned("Pipelined publishes from 1 client", filled(NOBODY)),
            unpinned("Publishes from 50 clients, no pipeline", Flow { publishers: 50, window: 1, ..NOBODY }),
            rate("1,000 subscribers", &[TmqOnBackplane, Tmq], FAN_1000),
            latency("One message at a time, p50", &[TmqOnBackplane, Tmq], 50.0, PING),
        ]),
    ]
}
