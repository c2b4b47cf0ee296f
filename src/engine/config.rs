use super::sync::MODEL_CHECKING;
use super::{Clock, Error, Limit, Name, Result, Topic};
use std::{sync::Arc, time::Duration};

/// An engine's settings. Start from [`Config::default`].
#[derive(Clone)]
pub struct Config {
    /// How long a message can be replayed. Subscribers get it whatever its age. Default 60 s.
    pub max_age: Duration,
    /// Bytes of history, with its channels and index. Default 256 MiB, at least 64 KiB.
    pub max_memory: usize,
    /// Bytes in a message. Default 32 MiB, at most 2 GiB.
    pub max_message: usize,
    /// Bytes in a channel name. Default 4 KiB.
    pub max_name: usize,
    /// Bytes in a pattern. Default 1 KiB.
    pub max_pattern: usize,
    /// Timestamps are multiples of this. Default 1 ns, at most 1 ms.
    pub tick: Duration,
    /// The source of time, in place of the system's.
    pub clock: Option<Arc<dyn Clock>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_age: Duration::from_secs(60),
            max_memory: 256 << 20,
            max_message: 32 << 20,
            max_name: 4 << 10,
            max_pattern: 1 << 10,
            tick: Duration::from_nanos(1),
            clock: None,
        }
    }
}

/// What the largest message leaves of `max_memory`, for its channel and its segment's header.
const ROOM_BESIDE_A_MESSAGE: usize = if MODEL_CHECKING { 0 } else { 8 << 10 };

impl Config {
    pub(crate) fn validate(&self) -> Result<()> {
        let ticks = Duration::from_nanos(1)..=Duration::from_millis(1);
        let reason = if self.max_memory < 64 << 10 {
            "max-memory must be at least 64 KiB"
        } else if self.max_message > 2 << 30 {
            "max-message must be at most 2 GiB"
        } else if !ticks.contains(&self.tick) {
            "tick must be between 1 ns and 1 ms"
        } else {
            return Ok(());
        };
        Err(Error::InvalidConfig(reason))
    }

    /// Whether a message of `len` bytes would be accepted.
    #[inline]
    pub fn check_message(&self, len: usize) -> Result<()> {
        check(Limit::Message, len, self.max_message)?;
        check(Limit::Memory, len, self.max_memory.saturating_sub(ROOM_BESIDE_A_MESSAGE))
    }

    /// Whether a channel name or a pattern would be accepted.
    pub fn check_topic(&self, topic: Topic<'_>) -> Result<()> {
        match topic {
            Topic::Channel(name) => self.check_name(name),
            Topic::Pattern(pattern) => check(Limit::Pattern, pattern.len(), self.max_pattern),
        }
    }

    #[inline]
    pub(crate) fn check_name(&self, name: Name<'_>) -> Result<()> {
        check(Limit::Name, name.bytes.len(), self.max_name)
    }
}

#[inline]
fn check(limit: Limit, len: usize, max: usize) -> Result<()> {
    if len > max { Err(Error::TooLarge { limit, len, max }) } else { Ok(()) }
}
