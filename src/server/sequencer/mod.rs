//! Where a publish gets its place in the order, and its receipt: in this process's engine, or on the backplane.
//!
//! [`Sequencer::publish`] either gives the receipts at once, or adds the publishes to a [`Batch`]. The caller
//! then [submits](Sequencer::submit) the batch, and is called back with its receipts.

mod backplane;
mod pressure;

pub(crate) use backplane::{Batch, in_doubt, time_for};
pub(crate) use pressure::{Congestion, Load, Pressure};

use crate::engine::replica::Replica;
use crate::server::config::BackplaneOptions;
use crate::server::failure::{Failure, Outcome};
use crate::server::shutdown::Shutdown;
use crate::{Engine, NOW, Push, Receipt, Timestamp};
use backplane::Backplane;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

/// Takes a batch's outcome: a receipt for each publish. It runs on another thread, and must not block.
pub(crate) type Callback = Box<dyn FnOnce(Outcome<Vec<Receipt>>) + Send>;

pub(crate) struct Sequencer {
    engine: Engine,
    pressure: Arc<Pressure>,
    backplane: Option<Arc<Backplane>>,
}

impl Sequencer {
    pub(crate) fn new(
        engine: &Engine,
        options: &BackplaneOptions,
        pressure: Pressure,
        shutdown: &Arc<Shutdown>,
    ) -> io::Result<Self> {
        let pressure = Arc::new(pressure);
        let backplane = options.url.is_some().then(|| Backplane::new(engine, options, &pressure, shutdown));
        Ok(Self { engine: engine.clone(), backplane: backplane.transpose()?.map(Arc::new), pressure })
    }

    /// Starts to follow the backplane, and waits until this node has its history or has met trouble.
    pub(crate) fn follow(&self, replica: Replica, threads: &mut Vec<JoinHandle<()>>) -> io::Result<()> {
        self.backplane.as_ref().map_or(Ok(()), |backplane| backplane.start(replica, threads))
    }

    pub(crate) fn pressure(&self) -> &Pressure {
        &self.pressure
    }

    /// Whether publishes get their receipts later.
    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        self.backplane.is_some()
    }

    /// Publishes in order, and adds to `load`. Each outcome goes to `done`, unless the sequencer
    /// [is remote](Self::is_remote) and the publishes go into `batch`.
    #[inline]
    pub(crate) fn publish(
        &self,
        pushes: &[Push<'_, &[u8]>],
        mark: u8,
        (load, batch): (&mut Load, &mut Batch),
        mut done: impl FnMut(&Push<'_, &[u8]>, Outcome<Receipt>),
    ) {
        if self.is_remote() {
            let before = batch.size();
            pushes.iter().for_each(|push| batch.add(push.channel, mark, push.payloads));
            return load.add_unheard(batch.size() - before);
        }
        self.engine.push_each_counted(pushes, mark, |push, outcome| {
            done(push, outcome.inspect(|&pushed| load.add(push, pushed)).map(|pushed| pushed.0).map_err(Failure::from))
        });
    }

    /// Adds what a loop has published to the pressure. On a backplane, that happens when the publishes come back.
    pub(crate) fn add_load(&self, event_loop: usize, load: Load) {
        if !self.is_remote() {
            self.pressure.add(event_loop, load);
        }
    }

    /// Hands a batch on. An empty one shows when this node has caught up. `callback` may never be called, if
    /// the batch is [overdue](Self::deadline) first. The batch may wait until the next [`flush`](Self::flush).
    pub(crate) fn submit(&self, batch: Batch, due: Instant, callback: Callback) {
        match &self.backplane {
            Some(backplane) => backplane.submit(batch, due, callback),
            None => callback(Ok(Vec::new())),
        }
    }

    /// Sends what has been submitted. Batches that go together cost much less.
    pub(crate) fn flush(&self) {
        self.backplane.as_ref().inspect(|backplane| backplane.flush());
    }

    /// When a batch that was due at `due` is in doubt. That is later while this node is only busy.
    pub(crate) fn deadline(&self, due: Instant) -> Instant {
        self.backplane.as_ref().map_or(due, |backplane| backplane.deadline(due))
    }

    /// Whether a cursor may be from a node that is ahead of this one.
    pub(crate) fn is_ahead(&self, since: Timestamp) -> bool {
        self.is_remote() && since != NOW && since > self.engine.latest()
    }

    /// Fails until this node has its history. Before that, a subscriber would take history for news.
    pub(crate) fn check_ready(&self) -> Outcome {
        self.backplane.as_ref().map_or(Ok(()), |backplane| backplane.check_warm())
    }

    pub(crate) fn check_health(&self) -> Outcome {
        self.backplane.as_ref().map_or(Ok(()), |backplane| backplane.check_health())
    }
}
