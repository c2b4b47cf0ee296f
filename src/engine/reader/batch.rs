use super::sources::Part;
use super::{Following, Reader};
use crate::engine::{Event, Origin, Token};

/// Events in their order. They point into the shared log, so nothing was copied to make them.
#[must_use = "these events are not delivered again"]
pub struct Batch<'a> {
    pub(super) reader: &'a Reader,
    pub(super) len: usize,
}

impl<'a> Batch<'a> {
    /// How many events there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The events. [`for_each`](Iterator::for_each) is the fastest way through them.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Event<'a>> + use<'a> {
        let reader = self.reader;
        let origin = move |channel, token: Token| {
            let pattern = match &reader.subscriptions[token.0] {
                Following::Channel { .. } => None,
                Following::Pattern(following) => Some(&*following.pattern.glob),
            };
            Origin { channel, pattern, token }
        };
        reader.parts.iter().flat_map(move |part| {
            let (gap, messages) = match part {
                Part::Messages { source, run } => {
                    let source = &reader.sources.all[*source];
                    let origin = origin(&source.channel.name, source.token);
                    (None, Some(source.cursor.messages(run).map(move |message| Event::Message(origin, message))))
                }
                Part::Gap { source, gap } => {
                    let source = &reader.sources.all[*source];
                    (Some(Event::Gap(origin(&source.channel.name, source.token), *gap)), None)
                }
                Part::PatternGap { token, gap } => (Some(Event::Gap(origin(&[], *token), *gap)), None),
            };
            gap.into_iter().chain(messages.into_iter().flatten())
        })
    }
}
