//! The server beside Redis, taking turns on one core while the load runs on another.
//! Prints Markdown tables of medians. Name `fan-out`, `replay` or `burst` to run only that.

mod burst;
mod fan_out;
#[path = "../../tests/support/server.rs"]
mod server;
#[path = "../../tests/support/mod.rs"]
mod support;

use fan_out::{Case, Flavour};
use server::{Client, Redis, Server, request};
use std::io::Read;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Instant;

const RUNS: usize = 3;

#[derive(Clone, Copy)]
struct Target {
    address: SocketAddr,
    pid: u32,
    is_tmq: bool,
}

fn pin(pid: u32, core: &str) {
    assert!(
        Command::new("taskset")
            .args(["-a", "-p", "-c", core, &pid.to_string()])
            .stdout(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The medians of tmq and of Redis, each started afresh for every run.
fn compare(measure: impl Fn(Target) -> f64) -> (f64, f64) {
    let pinned = |target: Target| {
        pin(target.pid, "0");
        measure(target)
    };
    let ours = |server: Server| pinned(Target { address: server.address, pid: server.pid(), is_tmq: true });
    let theirs = |redis: Redis| pinned(Target { address: redis.address, pid: redis.pid(), is_tmq: false });
    let (ours, theirs) = (0..RUNS).map(|_| (ours(Server::start("--threads 1")), theirs(Redis::start()))).unzip();
    (median(ours), median(theirs))
}

fn fan_out() {
    let pipelined =
        Case { subscribers: 100, channels: 1, each: 1, publishers: 1, window: 256, in_flight: 2048, size: 64 };
    println!("| Work | RESP2 | RESP3 | Patterns | Shard channels |\n|---|---|---|---|---|");
    for (name, case) in [
        ("1 subscriber", Case { subscribers: 1, window: 1024, in_flight: 8192, ..pipelined }),
        ("100 subscribers", pipelined),
        ("1,000 subscribers", Case { subscribers: 1000, ..pipelined }),
        ("1,000 subscribers, no pipeline", Case { subscribers: 1000, window: 1, ..pipelined }),
        ("100 subscribers, 50 publishers, no pipeline", Case { publishers: 50, window: 1, ..pipelined }),
        ("100 subscribers, 16 KiB", Case { size: 16384, window: 16, in_flight: 128, ..pipelined }),
        (
            "2,000 subscribers in 10 of 1,000 rooms",
            Case { subscribers: 2000, channels: 1000, each: 10, window: 1024, in_flight: 8192, ..pipelined },
        ),
    ] {
        let cell = |flavour| {
            let (ours, theirs) = compare(|target| case.run(target, flavour));
            format!("{:.2} M/s ({:.1}×)", ours / 1e6, ours / theirs)
        };
        println!(
            "| {name} | {} |",
            [Flavour::Resp2, Flavour::Resp3, Flavour::Pattern, Flavour::Shard].map(cell).join(" | ")
        );
    }
}

/// Messages a second that one client reads back, asking for one page at a time.
fn replay(target: Target, page: usize, size: usize) -> f64 {
    let (mut client, payload, pages) =
        (Client::connect(target.address), "x".repeat(size), (20 << 20) / (size + 64) / page);
    let mut cursors = vec!["0".to_string()];
    for _ in 0..pages {
        let words: &[&str] =
            if target.is_tmq { &["TMQ.PUSH", "a", &payload] } else { &["XADD", "a", "*", "data", &payload] };
        client.send(request(words).repeat(page));
        cursors.extend((0..page).map(|_| client.reply()).last());
    }
    let count = page.to_string();
    let ask = |cursor: &String| {
        if target.is_tmq {
            request(&["TMQ.POLL", "a", cursor, "COUNT", &count])
        } else {
            request(&["XREAD", "COUNT", &count, "STREAMS", "a", cursor])
        }
    };
    let (mut buffer, started) = (vec![0; 1 << 20], Instant::now());
    for cursor in cursors[..pages].iter().cycle().take(5 * pages) {
        client.send(ask(cursor));
        // Only payloads have an x in them.
        let (mut missing, mut last) = (page * size, 0);
        while missing > 0 || last != b'\n' {
            let len = client.0.read(&mut buffer).unwrap();
            missing -= buffer[..len]
                .chunks(128)
                .map(|chunk| chunk.iter().fold(0u8, |sum, &byte| sum + u8::from(byte == b'x')) as usize)
                .sum::<usize>();
            last = buffer[len - 1];
        }
    }
    (5 * pages * page) as f64 / started.elapsed().as_secs_f64()
}

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|word| word == name);
    server::allow_many_files();
    if chosen == ["bare"] {
        return burst::bare_server();
    }
    pin(std::process::id(), "1");
    if is_chosen("fan-out") {
        fan_out();
    }
    if is_chosen("replay") {
        println!("\n| Page | `TMQ.POLL` | Redis's `XREAD` | Ratio |\n|---|---|---|---|");
        for (page, size) in [(100, 64), (1000, 64), (1000, 1000)] {
            let (ours, theirs) = compare(|target| replay(target, page, size));
            println!(
                "| {page} of {size} bytes | {:.2} M/s | {:.2} M/s | {:.1} |",
                ours / 1e6,
                theirs / 1e6,
                ours / theirs
            );
        }
    }
    if is_chosen("burst") {
        burst::compare();
    }
}
