//! The engine's two threads: the housekeeper, and the callback worker, which starts with the first callback.

use super::shared::Shared;
use super::sync::{MODEL_CHECKING, SeqCst};
use super::{Error, Result, sys};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Bytes below which memory is left with the allocator.
const WORTH_RETURNING: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Workers {
    threads: Mutex<Vec<JoinHandle<()>>>,
    stopping: Arc<AtomicBool>,
}

impl Workers {
    pub(crate) fn start(shared: &Arc<Shared>) -> Result<Self> {
        let workers = Self::default();
        if !MODEL_CHECKING {
            let (shared, mut peak) = (Arc::clone(shared), 0);
            let thread = workers.spawn("tmq-housekeeper", move || {
                peak = shared.bytes().max(peak);
                shared.expire();
                // Garbage waits for two epochs, and an idle engine has nobody else to turn them.
                (0..3).for_each(|_| crossbeam_epoch::pin().flush());
                if shared.bytes() + WORTH_RETURNING < peak / 2 {
                    peak = 0;
                    shared.return_memory();
                }
                thread::park_timeout(Duration::from_nanos(shared.retention() / 4).min(Duration::from_secs(5)));
            })?;
            workers.threads.lock().unwrap_or_else(PoisonError::into_inner).push(thread);
        }
        Ok(workers)
    }

    pub(crate) fn start_callback_worker(&self, shared: &Arc<Shared>) -> Result<()> {
        if MODEL_CHECKING || shared.callback_worker.thread.get().is_some() {
            return Ok(());
        }
        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        if shared.callback_worker.thread.get().is_none() {
            let for_worker = Arc::clone(shared);
            let thread = self.spawn("tmq-callbacks", move || {
                if !for_worker.run_handed_over() {
                    thread::park();
                }
            })?;
            shared.callback_worker.thread.get_or_init(|| thread.thread().clone());
            threads.push(thread);
        }
        Ok(())
    }

    /// Has the threads look at the settings again.
    pub(crate) fn wake(&self) {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|thread| thread.thread().unpark());
    }

    fn spawn(&self, name: &str, mut turn: impl FnMut() + Send + 'static) -> Result<JoinHandle<()>> {
        let stopping = Arc::clone(&self.stopping);
        let work = move || {
            while !stopping.load(SeqCst) {
                turn();
            }
        };
        sys::spawn_without_signals(name, work).map_err(|error| Error::Thread(error.kind()))
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
        self.wake();
        self.threads.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..).for_each(sys::join_unless_current);
    }
}
