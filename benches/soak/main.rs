//! Every protocol at once, with churn and stalls, and every message checked.
//! Reconnect storms, long-poll broadcasts and 300,000 further channels run beside that.
//! `cargo bench --bench soak -- SECONDS CHANNELS`; the defaults are 60 and 1,000.

mod crowds;
#[path = "../../tests/support/follower.rs"]
mod follower;
mod numbered;
mod publishers;
#[path = "../../tests/support/server.rs"]
mod server;
mod subscribers;
#[path = "../../tests/support/mod.rs"]
mod support;
#[path = "../../tests/support/web.rs"]
mod web;
mod wide;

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
    /// Gap notices that came though nothing was missed.
    false_gaps: AtomicU64,
    /// Clients that the server closed though they read on within seconds.
    closed: AtomicU64,
    connections: AtomicU64,
}

impl Soak {
    /// Counts what was missing between two messages of a channel, given whether a gap notice came between them.
    fn count_missing(&self, missing: u64, had_gap: bool) {
        let count = if had_gap { &self.missed } else { &self.lost };
        count.fetch_add(missing, SeqCst);
        self.false_gaps.fetch_add((had_gap && missing == 0).into(), SeqCst);
    }

    fn count_closed(&self, who: std::fmt::Arguments<'_>) {
        if self.closed.fetch_add(1, SeqCst) < 10 {
            eprintln!("a healthy client was closed: {who}");
        }
    }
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
        false_gaps: 0.into(),
        closed: 0.into(),
        connections: 0.into(),
    };
    println!(
        "| Seconds | Messages checked | Lost in silence | Gaps | False gaps | Healthy clients closed | Evicted | Memory |\n|---|---|---|---|---|---|---|---|"
    );
    let mut stalled = Vec::new();
    let [storms, broadcasts, widely_published] = thread::scope(|scope| {
        let stop = support::SetOnDrop(&soak.is_over);
        let others =
            [crowds::reconnect_storms, crowds::broadcasts, wide::run].map(|run| scope.spawn(move || run(soak)));
        (0..publishers::WAYS).for_each(|way| _ = scope.spawn(move || publishers::run(soak, way)));
        (0..10 * subscribers::WAYS).for_each(|index| _ = scope.spawn(move || subscribers::run(soak, index)));
        for tenth in 1..=10 {
            stalled.push(soak.server.connect());
            stalled[tenth - 1].call(&["PSUBSCRIBE", "*"]);
            thread::sleep(Duration::from_secs(seconds as u64) / 10);
            let [checked, lost, gaps, false_gaps, closed] =
                [&soak.checked, &soak.lost, &soak.gaps, &soak.false_gaps, &soak.closed].map(|it| it.load(SeqCst));
            let (evicted, memory) = (soak.server.metric("messages_evicted_total"), soak.server.megabytes("VmRSS"));
            println!(
                "| {} | {checked} | {lost} | {gaps} | {false_gaps} | {closed} | {evicted} | {memory:.0} MiB |",
                seconds * tenth / 10
            );
        }
        drop(stop);
        others.map(|thread| thread.join().unwrap())
    });
    let published: u64 = soak.published.iter().map(|count| count.load(SeqCst)).sum();
    let [checked, lost, missed, gaps, connections] =
        [&soak.checked, &soak.lost, &soak.missed, &soak.gaps, &soak.connections].map(|it| it.load(SeqCst));
    println!(
        "\n{channels} channels, {published} published, {connections} subscribers' connections, {checked} checked, {lost} lost in silence, {missed} missed in {gaps} gaps"
    );
    println!(
        "{storms} reconnect storms, {broadcasts} broadcasts, and {widely_published} messages to {} further channels",
        wide::CHANNELS
    );
    let [false_gaps, closed] = [&soak.false_gaps, &soak.closed].map(|it| it.load(SeqCst));
    println!(
        "{false_gaps} false gaps, {closed} healthy clients closed; {:.0} MiB at the peak",
        soak.server.megabytes("VmHWM")
    );
    assert!(checked > 0 && storms > 0 && broadcasts > 0, "{checked} checked, {storms} storms, {broadcasts} broadcasts");
    assert_eq!((lost, false_gaps, closed), (0, 0, 0), "lost in silence, false gaps, and healthy clients closed");
    let clients = soak.server.connect().call(&["CLIENT", "LIST"]);
    for address in stalled.iter().map(|client| client.0.get_ref().local_addr().unwrap()) {
        assert!(clients.contains(&format!(" addr={address} ")), "{address} was closed for never reading");
    }
    soak.server.assert_closed_nobody();
    assert!(gaps == 0 || soak.server.metric("messages_evicted_total") > 0, "only the memory limit explains a gap");
}
