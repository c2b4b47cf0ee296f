use super::sources::Part;
use super::{Following, Reader};
use crate::engine::channel::Channel;
use crate::engine::log::Cursor;
use crate::engine::name::Label;
use crate::engine::patterns::Pattern;
use crate::engine::{Event, Name, Origin, Token};
use std::sync::Arc;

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
        let origin = move |Name { namespace, bytes: channel }, token: Token| {
            let pattern = match &reader.subscriptions[token.0] {
                Following::Channel { .. } => None,
                Following::Pattern(following) => Some(&*following.pattern.glob),
            };
            Origin { namespace, channel, pattern, token }
        };
        reader.parts.iter().flat_map(move |part| {
            let (gap, messages) = match part {
                Part::Messages { source, run } => {
                    let source = &reader.sources.all[*source];
                    let origin = origin(source.channel.name(), source.token);
                    (None, Some(source.cursor.messages(run).map(move |message| Event::Message(origin, message))))
                }
                Part::Gap { source, gap } => {
                    let source = &reader.sources.all[*source];
                    (Some(Event::Gap(origin(source.channel.name(), source.token), *gap)), None)
                }
                Part::PatternGap { token, gap } => (Some(Event::Gap(origin(Label::EMPTY.into(), *token), *gap)), None),
            };
            gap.into_iter().chain(messages.into_iter().flatten())
        })
    }
}

/// Keeps in memory all that a batch pointed to. For bindings, whose users hold plain pointers.
pub struct Kept {
    _sources: Vec<(Cursor, Arc<Channel>)>,
    _patterns: Vec<Arc<Pattern>>,
}

impl Reader {
    /// Keeps the latest batch's bytes, which the next call that changes the reader may let go of.
    pub fn keep_batch(&self) -> Kept {
        let (mut keys, mut tokens) = (Vec::new(), Vec::new());
        for part in &self.parts {
            match *part {
                Part::Messages { source, .. } | Part::Gap { source, .. } => keys.push(source),
                Part::PatternGap { token, .. } => tokens.push(token),
            }
        }
        keys.sort_unstable();
        keys.dedup();
        let sources = keys.iter().filter_map(|&key| self.sources.all.get(key));
        tokens.extend(sources.clone().map(|source| source.token));
        let pattern = |token: Token| match self.subscriptions.get(token.0)? {
            Following::Pattern(followed) => Some(Arc::clone(&followed.pattern)),
            Following::Channel { .. } => None,
        };
        Kept {
            _sources: sources.map(|source| (source.cursor.clone(), Arc::clone(&source.channel))).collect(),
            _patterns: tokens.into_iter().filter_map(pattern).collect(),
        }
    }
}
