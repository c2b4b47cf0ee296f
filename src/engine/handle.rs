//! A channel that has been looked up once.

use super::burst::Burst;
use super::channel::Held;
use super::push::Target;
use super::{Engine, Name, Receipt, Result, Timestamp};

/// Pushes to one channel without looking its name up. The channel exists while the handle does.
pub struct ChannelHandle {
    pub(crate) engine: Engine,
    /// `None` only while the handle is dropped.
    held: Option<Held>,
    hash: u64,
    /// How many subscribers the holder of this handle counts as.
    weight: u32,
}

impl ChannelHandle {
    pub(crate) fn new(engine: &Engine, name: Name<'_>) -> Result<Self> {
        let hash = engine.shared().directory.hash(name);
        Ok(Self { held: Some(engine.shared().hold(name, hash)?), engine: engine.clone(), hash, weight: 0 })
    }

    #[inline(always)]
    pub(crate) fn channel(&self) -> &Held {
        self.held.as_ref().expect("it is held until it is dropped")
    }

    pub(crate) fn set_weight(&mut self, weight: u32) {
        let before = std::mem::replace(&mut self.weight, weight);
        self.engine.shared().reweigh(self.channel(), before, weight);
    }

    /// The channel's name.
    #[inline]
    pub fn name(&self) -> Name<'_> {
        self.channel().name()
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
        self.engine.shared().push_held(self.channel(), self.hash, mark, payload.as_ref())
    }

    /// See [`Engine::push_batch`].
    pub fn push_batch(&self, payloads: &[impl AsRef<[u8]>]) -> Result<Receipt> {
        let burst = &mut Burst::<0>::new(self.engine.shared());
        Ok(self.engine.push_many(Target::Held(self.channel()), self.hash, 0, payloads, burst)?.0)
    }
}

impl Drop for ChannelHandle {
    fn drop(&mut self) {
        self.set_weight(0);
        self.held.take().into_iter().for_each(|held| self.engine.shared().release(held));
    }
}
