//! The defaults that depend on how much memory the process may use.
//!
//! They are chosen so that the sum in `docs/operations.md` fits. Threads are given up before the longest
//! message is shortened, because fewer threads make a client wait, and a shorter limit makes it fail.

use super::Options;
use super::memory_limit::memory_limit;
use crate::Config;
use std::io;
use std::num::NonZeroUsize;

const MIB: usize = 1 << 20;
const PROGRAM: usize = 16 * MIB;
const WORK_PER_THREAD: usize = 8 * MIB;
const BUFFER_SHARE: usize = 256 * MIB;
const CONNECTIONS: usize = 100_000;

/// The limits that a server runs with.
pub(in crate::server) struct Sizes {
    pub(in crate::server) threads: usize,
    /// Each loop's part of `max_buffers`.
    pub(in crate::server) buffer_share: usize,
    pub(in crate::server) max_connections: usize,
}

impl Sizes {
    /// Also logs if memory is what limits the threads, or if the limits allow more than there is.
    pub(in crate::server) fn new(options: &Options, config: &Config) -> io::Result<Self> {
        Budget::new(options).sizes(config)
    }
}

pub(super) struct Budget<'a> {
    options: &'a Options,
    memory: usize,
}

fn whole_mebibytes(bytes: usize) -> usize {
    bytes / MIB * MIB
}

/// A loop's buffers must hold the largest message on its way in and out.
fn least_share(message: usize) -> usize {
    message.saturating_mul(4).max(MIB)
}

/// The sum in the docs. `stored` is history and buffers, to which the allocator adds a quarter.
fn total(stored: usize, threads: usize, message: usize, connection_bytes: usize) -> usize {
    let work = message.saturating_mul(4).saturating_add(WORK_PER_THREAD).saturating_mul(threads);
    [stored, stored / 4, work, connection_bytes].into_iter().fold(PROGRAM, usize::saturating_add)
}

impl<'a> Budget<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self { options, memory: memory_limit().unwrap_or(usize::MAX) }
    }

    fn bytes_per_connection(&self) -> usize {
        if self.options.tls_cert.is_some() { 64 << 10 } else { 2 << 10 }
    }

    fn max_connections(&self) -> usize {
        self.options.max_connections.unwrap_or((self.memory / 4 / self.bytes_per_connection()).clamp(1, CONNECTIONS))
    }

    fn connection_bytes(&self) -> usize {
        self.max_connections().saturating_mul(self.bytes_per_connection())
    }

    /// What is left if the buffers are as small as they may be, unless that is too much.
    ///
    /// A flag may be set far too high, to mean no limit. Only a part of such a flag counts here, so that it
    /// does not shrink everything else to nothing.
    fn spare(&self, history: usize, message: usize, threads: usize) -> Option<usize> {
        let least = least_share(message).saturating_mul(threads);
        let buffers = self.options.max_buffers.map_or(least, |given| given.min(self.memory / 4).max(least));
        let stored = history.min(self.memory / 3).saturating_add(buffers);
        self.memory.checked_sub(total(stored, threads, message, self.connection_bytes().min(self.memory / 4)))
    }

    pub(super) fn default_max_memory(&self) -> usize {
        whole_mebibytes(self.memory / 8).clamp(MIB, Config::default().max_memory)
    }

    pub(super) fn default_max_message(&self, history: usize) -> usize {
        let threads = self.options.threads.map_or(1, NonZeroUsize::get);
        let mut message = Config::default().max_message;
        while message > MIB && self.spare(history, message.min(history), threads).is_none() {
            message /= 2;
        }
        message
    }

    fn sizes(&self, config: &Config) -> io::Result<Sizes> {
        let (history, message) = (config.max_memory, config.max_message.min(config.max_memory));
        let threads = self.options.threads.map_or_else(|| self.default_threads(history, message), |it| Ok(it.get()))?;
        let buffer_share = self.buffer_share(history, message, threads)?;
        let most = total(history.saturating_add(buffer_share * threads), threads, message, self.connection_bytes());
        if most > self.memory {
            log::warn!(
                "the limits allow {}MiB of memory, and this process may use only {}MiB; \
                 lower --max-memory, --max-buffers, --max-message, --max-connections or --threads",
                most / MIB,
                self.memory / MIB
            );
        }
        Ok(Sizes { threads, buffer_share, max_connections: self.max_connections() })
    }

    fn default_threads(&self, history: usize, message: usize) -> io::Result<usize> {
        let cores = std::thread::available_parallelism()?.get();
        let threads = (1..=cores).rfind(|&threads| self.spare(history, message, threads).is_some()).unwrap_or(1);
        if threads < cores {
            let memory = self.memory / MIB;
            log::info!("using {threads} of {cores} cores, to fit in {memory}MiB; a lower --max-message allows more");
        }
        Ok(threads)
    }

    fn buffer_share(&self, history: usize, message: usize, threads: usize) -> io::Result<usize> {
        let least = least_share(message);
        match self.options.max_buffers.map(|all| all / threads) {
            None => {
                let without_buffers = total(history, threads, message, self.connection_bytes());
                let room = self.memory.saturating_sub(without_buffers) / 5 * 4;
                Ok(whole_mebibytes(room / threads).clamp(least, BUFFER_SHARE.max(2 * least)))
            }
            Some(share) if share >= least => Ok(share),
            Some(_) => Err(io::Error::other(format!(
                "--max-buffers must be at least {}MiB: for each of {threads} threads, four times --max-message and at least 1MiB",
                (least * threads).div_ceil(MIB)
            ))),
        }
    }
}
