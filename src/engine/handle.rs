//! A channel that has been looked up once.

use super::channel::Channel;
use super::push::Target;
use super::sync::SeqCst;
use super::{Engine, Name, Receipt, Result, Timestamp};
use std::sync::Arc;

/// Pushes to one channel without looking its name up. The channel exists while the handle does.
pub struct ChannelHandle {
    pub(crate) engine: Engine,
    pub(crate) channel: Arc<Channel>,
    /// How many subscribers the holder of this handle counts as.
    weight: usize,
}

impl ChannelHandle {
    pub(crate) fn new(engine: &Engine, name: Name<'_>) -> Result<Self> {
        Ok(Self { channel: engine.shared().hold(name)?, engine: engine.clone(), weight: 0 })
    }

    pub(crate) fn set_weight(&mut self, weight: usize) {
        let change = weight.wrapping_sub(std::mem::replace(&mut self.weight, weight));
        self.channel.subscribers.fetch_add(change, SeqCst);
    }

    /// The channel's name.
    pub fn name(&self) -> Name<'_> {
        self.channel.name()
    }

    /// The engine that the channel is in.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// See [`Engine::push`].
    #[inline]
    pub fn push(&self, payload: impl AsRef<[u8]>) -> Result<Timestamp> {
        self.push_marked(0, payload)
    }

    /// See [`Engine::push_marked`].
    #[inline]
    pub fn push_marked(&self, mark: u8, payload: impl AsRef<[u8]>) -> Result<Timestamp> {
        self.engine.shared().push_held(&self.channel, mark, payload.as_ref())
    }

    /// See [`Engine::push_batch`].
    pub fn push_batch(&self, payloads: &[impl AsRef<[u8]>]) -> Result<Receipt> {
        self.engine.push_many(Target::Held(&self.channel), 0, payloads)
    }
}

impl Drop for ChannelHandle {
    fn drop(&mut self) {
        self.set_weight(0);
        self.engine.shared().release(&self.channel);
    }
}
