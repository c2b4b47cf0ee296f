//! Every protocol at once, with churn and stalls, and every message checked.
//! `cargo bench --bench soak -- SECONDS CHANNELS`; the defaults are 60 and 1,000.

mod publishers;
#[path = "../../tests/support/server.rs"]
mod server;
mod subscribers;
#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../../tests/support/web.rs"]
mod web;

use server::Server;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

struct Soak {
    server: Server,
    /// For each channel, how many messages have been sent.
    published: Vec<AtomicU64>,
    is_over: AtomicBool,
    checked: AtomicU64,
    /// Messages that did not come, with no gap notice and with one.
    lost: AtomicU64,
    missed: AtomicU64,
    gaps: AtomicU64,
    connections: AtomicU64,
}

/// All of it follows from the channel and the number. The last on a channel says so.
fn payload(channel: usize, number: u64, is_last: bool) -> String {
    let mut random = fastrand::Rng::with_seed(number << 32 | channel as u64);
    let len = if random.u32(..2000) == 0 { random.usize(..200_000) } else { random.usize(..200) };
    format!("{channel} {number} {is_last} {}", random.alphanumeric().to_string().repeat(len))
}

fn main() {
    let mut numbers = std::env::args().filter_map(|word| word.parse::<usize>().ok());
    let (seconds, channels) = (numbers.next().unwrap_or(60), numbers.next().unwrap_or(1000));
    server::allow_many_files();
    let soak = &Soak {
        server: Server::with_http("--threads 2 --janus 0 --heartbeat 1s"),
        published: (0..channels).map(|_| 0.into()).collect(),
        is_over: false.into(),
        checked: 0.into(),
        lost: 0.into(),
        missed: 0.into(),
        gaps: 0.into(),
        connections: 0.into(),
    };
    println!("| Seconds | Messages checked | Lost in silence | Gaps | Evicted | Memory |\n|---|---|---|---|---|---|");
    thread::scope(|scope| {
        (0..publishers::WAYS).for_each(|way| _ = scope.spawn(move || publishers::run(soak, way)));
        (0..10 * subscribers::WAYS).for_each(|index| _ = scope.spawn(move || subscribers::run(soak, index)));
        let mut stalled = Vec::new();
        for tenth in 1..=10 {
            stalled.push(soak.server.connect());
            stalled[tenth - 1].call(&["PSUBSCRIBE", "*"]);
            thread::sleep(Duration::from_secs(seconds as u64) / 10);
            let [checked, lost, gaps] = [&soak.checked, &soak.lost, &soak.gaps].map(|it| it.load(SeqCst));
            let (evicted, memory) = (soak.server.metric("messages_evicted_total"), soak.server.megabytes("VmRSS"));
            println!("| {} | {checked} | {lost} | {gaps} | {evicted} | {memory:.0} MiB |", seconds * tenth / 10);
        }
        soak.is_over.store(true, SeqCst);
    });
    let published: u64 = soak.published.iter().map(|count| count.load(SeqCst)).sum();
    let [checked, lost, missed, gaps, connections] =
        [&soak.checked, &soak.lost, &soak.missed, &soak.gaps, &soak.connections].map(|it| it.load(SeqCst));
    println!(
        "\n{channels} channels, {published} published, {connections} subscribers' connections, {checked} checked, {lost} lost in silence, {missed} missed in {gaps} gaps"
    );
    println!(
        "{} closed for never reading; {:.0} MiB at the peak",
        soak.server.metric("slow_subscribers_total"),
        soak.server.megabytes("VmHWM")
    );
    assert!(checked > 0 && lost + soak.server.metric("panics_total") == 0);
    assert!(gaps == 0 || soak.server.metric("messages_evicted_total") > 0, "only the memory limit explains a gap");
}
