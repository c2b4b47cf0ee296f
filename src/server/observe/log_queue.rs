//! Standard error, written by a thread of its own, so that a pipe which nobody reads cannot stop an event loop.

use crate::engine::sys;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

const MAX_LINES: usize = 256;

/// Lines of the whole process that standard error did not take.
pub(crate) static DROPPED_LOG_LINES: AtomicU64 = AtomicU64::new(0);

/// A destination for a logger that never blocks. Each write is one line for standard error. If too many
/// are waiting, it is dropped and counted in the metric `log_lines_dropped_total`.
#[derive(Clone)]
pub struct LogQueue {
    lines: SyncSender<Vec<u8>>,
    unwritten: Arc<AtomicUsize>,
}

impl LogQueue {
    /// Starts the thread that writes. It ends when every clone has been dropped.
    pub fn start() -> io::Result<Self> {
        let ((lines, receiver), unwritten) = (sync_channel(MAX_LINES), Arc::default());
        let queue = Self { lines, unwritten: Arc::clone(&unwritten) };
        sys::spawn_without_signals("tmq-log", move || write_lines(receiver, &unwritten))?;
        Ok(queue)
    }

    /// Waits until every line has been written, or `timeout` has passed.
    pub fn drain(&self, timeout: Duration) {
        let started = Instant::now();
        while self.unwritten.load(SeqCst) > 0 && started.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn write_lines(lines: Receiver<Vec<u8>>, unwritten: &AtomicUsize) {
    let mut reported = 0;
    for line in lines {
        if io::stderr().write_all(&line).is_err() {
            DROPPED_LOG_LINES.fetch_add(1, SeqCst);
        } else if let (1, dropped) = (unwritten.load(SeqCst), DROPPED_LOG_LINES.load(SeqCst))
            && dropped > reported
        {
            log::error!("{} log lines were dropped, because standard error was not being read", dropped - reported);
            reported = dropped;
        }
        unwritten.fetch_sub(1, SeqCst);
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, SeqCst);
        if self.lines.try_send(line.into()).is_err() {
            DROPPED_LOG_LINES.fetch_add(1, SeqCst);
            self.unwritten.fetch_sub(1, SeqCst);
        }
        Ok(line.len())
    }

    /// Does not wait, because loggers flush after every line.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
