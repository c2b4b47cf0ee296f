//! What all sessions of one server share.

use crate::Engine;
use crate::server::access::{Access, Rights};
use crate::server::config::{Options, Sizes};
use crate::server::delivery::{Delivery, Limits};
use crate::server::observe::{Metric, Metrics};
use crate::server::sequencer::{Pressure, Sequencer};
use crate::server::shutdown::Shutdown;
use std::io;
use std::sync::Arc;
use std::task::Waker;

/// The most that publishers may be ahead of the slowest event loop.
const MAX_WINDOW: usize = 8 << 20;
const MAX_CACHE: usize = 32 << 20;
/// The most bytes of replies for one client, unless `max_lag` is less.
const MAX_REPLIES: usize = 64 << 20;
/// The replies that a client without credentials may leave unread before it must wait.
pub(super) const ANONYMOUS_REPLIES: usize = 16 << 10;

/// None of it changes once the server runs, but through its own atomics and locks.
pub(crate) struct Services {
    pub(crate) engine: Engine,
    pub(crate) options: Options,
    pub(crate) sizes: Sizes,
    pub(crate) access: Access,
    pub(crate) sequencer: Sequencer,
    pub(crate) metrics: Metrics,
    pub(crate) shutdown: Arc<Shutdown>,
    /// The port of the first Redis listener, or 0.
    pub(crate) port: u16,
}

impl Services {
    /// There is a waker for each event loop.
    pub(crate) fn new(engine: &Engine, options: Options, sizes: Sizes, loops: &[Waker]) -> io::Result<Self> {
        let window = MAX_WINDOW.min(engine.config().max_memory / 16).min(sizes.buffer_share / 32);
        let window = options.max_lag.map_or(window, |max_lag| window.min(max_lag / 8));
        let shutdown = Arc::new(Shutdown::new(loops));
        Ok(Self {
            engine: engine.clone(),
            access: Access::new(&options.access)?,
            sequencer: Sequencer::new(engine, &options.backplane, Pressure::new(window, loops), &shutdown)?,
            metrics: Metrics::new(loops.len()),
            port: 0,
            options,
            sizes,
            shutdown,
        })
    }

    /// For one event loop.
    pub(crate) fn new_delivery(&self) -> Delivery {
        let (burst, cache) = (self.sequencer.pressure().window, MAX_CACHE.min(self.sizes.buffer_share / 8));
        Delivery::new(&self.engine, Limits { burst, cache, max_lag: self.options.max_lag })
    }

    pub(crate) fn max_buffers(&self) -> usize {
        self.sizes.buffer_share * self.sizes.threads
    }

    /// The most bytes that one reply may have.
    pub(crate) fn max_reply(&self) -> usize {
        self.options.max_lag.unwrap_or(MAX_REPLIES)
    }

    /// The replies that a client may leave unread before its input must wait.
    pub(crate) fn max_unread(&self, rights: &Rights) -> usize {
        if rights.is_authenticated { self.max_reply() / 2 } else { ANONYMOUS_REPLIES }
    }

    pub(crate) fn list_metrics(&self) -> Vec<Metric> {
        self.metrics.list(&self.engine, self.sequencer.check_health().is_ok(), self.max_buffers())
    }
}
