//! What delivery knows of a protocol.

use super::page::Frame;
use super::position::Position;
use crate::{Gap, Message, Namespace, Origin, Timestamp, Token};

/// Turns events into frames. The same event must always give the same bytes, because a frame that was
/// dropped is made again.
pub(crate) trait Encoder: Sync {
    fn message(&self, origin: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>);

    /// If not, a gap ends the subscriber's connection.
    fn can_say_gap(&self) -> bool {
        false
    }

    /// The gap's own cursor holds only for its topic. `before` is the cursor before it, for all topics.
    fn gap(&self, _: Origin<'_>, _: Gap, _before: Timestamp, _: &mut Vec<u8>) {}
}

/// One dynamic call for a whole run, inside which the encoder is inlined.
pub(super) trait RunEncoder: Encoder {
    fn run(&self, origin: Origin<'_>, rank: u32, messages: &[Message<'_>], to: &mut Vec<u8>, frames: &mut Vec<Frame>);

    /// The messages of a poll, each after its channel.
    fn items(&self, pattern: Option<&[u8]>, messages: &[(&[u8], Message<'_>)], to: &mut Vec<u8>);
}

impl<T: Encoder> RunEncoder for T {
    fn run(&self, origin: Origin<'_>, rank: u32, messages: &[Message<'_>], to: &mut Vec<u8>, frames: &mut Vec<Frame>) {
        frames.extend(messages.iter().map(|&message| {
            self.message(origin, message, to);
            Frame::new(Position { timestamp: message.timestamp, rank }, to.len())
        }));
    }

    fn items(&self, pattern: Option<&[u8]>, messages: &[(&[u8], Message<'_>)], to: &mut Vec<u8>) {
        for &(channel, message) in messages {
            self.message(Origin { namespace: Namespace::Plain, channel, pattern, token: Token(0) }, message, to);
        }
    }
}

/// An encoder, known by its address. Subscribers with the same one share their bytes.
#[derive(Clone, Copy)]
pub(crate) struct Encoding(pub(super) &'static dyn RunEncoder);

impl Encoding {
    /// `encoder` must be in a `static`, and have a size, so that its address is its own.
    pub(crate) fn of<T: Encoder>(encoder: &'static T) -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self(encoder)
    }

    #[inline]
    pub(super) fn id(self) -> usize {
        std::ptr::from_ref(self.0).addr()
    }
}
