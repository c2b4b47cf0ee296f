//! An engine whose order is decided elsewhere, and whose time is that of the stream it follows.
//!
//! Its one pusher moves the time to just before a message and then pushes, which gives the message
//! exactly the next timestamp. Time moves in no other way, so no cursor is ever ahead of a message
//! that has yet to come. Only polls and readers hear of a declared loss, so it must have no callbacks.

use super::shared::Shared;
use super::sync::SeqCst;
use super::{Clock, Config, Engine, Result, Timestamp};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

struct StreamTime(AtomicU64);

impl Clock for StreamTime {
    fn now(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

/// The one pusher's hold on such an engine.
pub(crate) struct Replica {
    pub(crate) engine: Engine,
    time: Arc<StreamTime>,
}

impl Replica {
    pub(crate) fn new(config: Config) -> Result<Self> {
        config.validate()?;
        let time = Arc::new(StreamTime(1.into()));
        let mut shared = Shared::new(Config { clock: Some(time.clone()), ..config });
        shared.timeline.is_assigned = true;
        Ok(Self { engine: Engine::start(shared)?, time })
    }

    /// Every message up to `time` has been pushed. The next gets `time + 1`.
    pub(crate) fn advance(&mut self, time: Timestamp) {
        self.engine.shared().timeline.raise(time);
        self.time.0.fetch_max(time, SeqCst);
    }

    /// Messages up to `time` may be missing from any channel. Every earlier cursor is now a gap.
    pub(crate) fn declare_loss(&mut self, time: Timestamp) {
        // First, so that whoever sees a later time also sees this.
        self.engine.shared().timeline.lost_before.fetch_max(time, SeqCst);
        self.advance(time);
    }
}

impl Engine {
    /// The time of the latest declared loss, or 0.
    pub(crate) fn lost_before(&self) -> Timestamp {
        self.shared().timeline.lost_before.load(SeqCst)
    }
}
