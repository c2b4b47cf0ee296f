//! What subscribers receive.

use super::Namespace;

/// Nanoseconds since the Unix epoch. Every timestamp that the engine gives out is also a cursor:
/// reading since it yields exactly the later messages.
pub type Timestamp = u64;

/// The cursor before all that is kept. It yields a gap first if the channel's beginning is gone.
pub const OLDEST: Timestamp = 0;

/// The cursor after all that has been pushed.
pub const NOW: Timestamp = u64::MAX;

/// One item of a subscriber's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event<'a> {
    /// The next message.
    Message(Origin<'a>, Message<'a>),
    /// Messages are missing here. The stream goes on with what remains.
    Gap(Origin<'a>, Gap),
}

/// Where an event came from. In memory, a zero byte follows the channel and the pattern.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Origin<'a> {
    /// Where the channel's name lives.
    pub namespace: Namespace,
    /// The channel. It is empty in a pattern's gap that concerns channels which are gone.
    pub channel: &'a [u8],
    /// The pattern that was subscribed to, if it was one.
    pub pattern: Option<&'a [u8]>,
    /// The subscription, within a [`Reader`](crate::Reader).
    pub token: Token,
}

/// Names one of a reader's subscriptions. Tokens are small numbers, reused after an unsubscribe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
pub struct Token(pub usize);

/// A message, borrowed from the log that all subscribers share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Message<'a> {
    /// Its place in its channel, and the cursor to read on from.
    pub timestamp: Timestamp,
    /// The payload, aligned to 8 bytes.
    pub data: &'a [u8],
    /// What [`Engine::push_marked`](crate::Engine::push_marked) was given; otherwise 0.
    pub mark: u8,
}

/// Notice that messages were lost, or that the engine cannot prove that none were.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gap {
    /// The channel's cursor just past the loss. For a pattern, it is the pattern's cursor before the loss.
    pub timestamp: Timestamp,
    /// How many messages are missing, where that is known.
    pub missed: Option<u64>,
}

impl Gap {
    /// One notice for this loss and the one just before it.
    pub(crate) fn joined_to(self, earlier: Option<Self>) -> Self {
        let missed = earlier.map_or(self.missed, |earlier| Some(earlier.missed? + self.missed?));
        Self { missed, ..self }
    }
}
