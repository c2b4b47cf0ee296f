//! Fan-out between two threads: tmq through its C ABI, beside ZeroMQ's inproc sockets and tokio's
//! broadcast channel. Only messages that arrive are counted. Prints a Markdown table of medians.

#[path = "../../tests/support/library.rs"]
mod library;

use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::sync::broadcast;

const RUNS: usize = 3;
const WAYS: [&str; 6] = ["tmq", "tmq-batch", "tmq-single", "tmq-epoll", "zeromq", "tokio"];

fn build_driver() -> PathBuf {
    let library = library::library(&["bench", "--bench", "inproc"]);
    let driver = Path::new(env!("CARGO_TARGET_TMPDIR")).join("inproc-driver");
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude", "benches/inproc/driver.c", "-lzmq", "-o"]);
    assert!(cc.arg(&driver).arg(library).status().unwrap().success());
    driver
}

/// Runs `receive` for each of `readers` tasks on one thread, while this thread runs `send`.
fn with_tokio<T: Clone + Send + 'static, R>(
    readers: usize,
    receive: impl Fn(usize, T) + Clone + Send + 'static,
    send: impl FnOnce(&broadcast::Sender<T>) -> R,
) -> R {
    let sender = broadcast::Sender::new(32768);
    let receivers: Vec<_> = (0..readers).map(|_| sender.subscribe()).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let spawn = |(index, mut receiver): (usize, broadcast::Receiver<T>)| {
        let receive = receive.clone();
        runtime.spawn(async move {
            while let Ok(message) = receiver.recv().await {
                receive(index, message);
            }
        })
    };
    let tasks: Vec<_> = receivers.into_iter().enumerate().map(spawn).collect();
    let thread = std::thread::spawn(move || tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap()));
    let result = send(&sender);
    drop(sender);
    thread.join().unwrap();
    result
}

/// As `time_flood` in the driver.
fn tokio_flood<T: Clone + Send + 'static>(readers: usize, window: u64, payload: impl Fn() -> T) -> f64 {
    let progress: Arc<[AtomicU64]> = (0..readers).map(|_| AtomicU64::new(0)).collect();
    let received = || progress.iter().map(|reader| reader.load(Relaxed)).min().unwrap();
    let report = Arc::clone(&progress);
    let receive = move |index: usize, (number, payload): (u64, T)| {
        black_box(payload);
        if number % 64 == 0 {
            report[index].store(number, Relaxed);
        }
    };
    with_tokio(readers, receive, |sender| {
        let mut sent = 0;
        let mut one_second = || {
            let (before, started) = (received(), Instant::now());
            while started.elapsed() < Duration::from_secs(1) {
                if sent < received() + window - 128 {
                    (sent..sent + 128).for_each(|number| assert!(sender.send((number, payload())).is_ok()));
                    sent += 128;
                }
            }
            (received() - before) as f64 * readers as f64 / started.elapsed().as_secs_f64()
        };
        one_second();
        one_second()
    })
}

fn tokio_wake_ups() -> Vec<f64> {
    let (report, times) = std::sync::mpsc::channel();
    let send = |sender: &broadcast::Sender<Instant>| {
        let wake_once = |_| {
            std::thread::sleep(Duration::from_micros(200));
            sender.send(Instant::now()).unwrap();
            std::iter::repeat_with(|| times.try_recv().ok())
                .inspect(|_| std::thread::yield_now())
                .flatten()
                .next()
                .unwrap()
        };
        (0..2000).map(wake_once).collect()
    };
    let mut times: Vec<f64> =
        with_tokio(1, move |_, sent: Instant| report.send(sent.elapsed().as_secs_f64() * 1e6).unwrap(), send);
    times.sort_by(f64::total_cmp);
    vec![times[1000], times[1980]]
}

fn measure(driver: &Path, way: &str, readers: usize, bytes: usize) -> Vec<f64> {
    match (way, readers, bytes) {
        ("tokio", 0, _) => tokio_wake_ups(),
        // Copying a small payload is faster for tokio than sharing it.
        ("tokio", _, 64) => vec![tokio_flood(readers, 32768, || [0u8; 56])],
        ("tokio", ..) => {
            let payload = vec![0u8; bytes];
            vec![tokio_flood(readers, ((8 << 20) / bytes as u64).max(256), || Arc::<[u8]>::from(&payload[..]))]
        }
        _ => {
            let output = Command::new(driver).args([way, &readers.to_string(), &bytes.to_string()]).output().unwrap();
            assert!(output.status.success(), "{way}: {}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8_lossy(&output.stdout).split_whitespace().map(|figure| figure.parse().unwrap()).collect()
        }
    }
}

fn main() {
    let driver = build_driver();
    println!("| Work | {} |\n|---|{}", WAYS.join(" | "), "---|".repeat(WAYS.len()));
    for (readers, bytes) in [(1, 64), (100, 64), (1, 16384), (100, 16384), (0, 64)] {
        let runs: Vec<_> = (0..RUNS).map(|_| WAYS.map(|way| measure(&driver, way, readers, bytes))).collect();
        let cell = |way: usize| {
            let mut figures: Vec<_> = runs.iter().map(|run| &run[way]).collect();
            figures.sort_by(|a, b| a[0].total_cmp(&b[0]));
            match figures[RUNS / 2][..] {
                [median, tail] => format!("{median:.0} / {tail:.0} µs"),
                ref rate => format!("{:.2} M/s", rate[0] / 1e6),
            }
        };
        let work = if readers == 0 { "wake-up, p50 / p99".into() } else { format!("{bytes} bytes to {readers}") };
        println!("| {work} | {} |", (0..WAYS.len()).map(cell).collect::<Vec<_>>().join(" | "));
    }
}
