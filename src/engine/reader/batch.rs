use super::sources::Part;
use super::{Following, Reader};
use crate::engine::channel::Channel;
use crate::engine::log::Cursor;
use crate::engine::name::Label;
use crate::engine::patterns::Pattern;
use crate::engine::{Event, Gap, Message, Name, Origin, Token, Topic};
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

    /// The events.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Event<'a>> + use<'a> {
        self.runs().flat_map(|(origin, run)| {
            let gap = run.as_ref().err().map(|&gap| Event::Gap(origin, gap));
            gap.into_iter().chain(run.into_iter().flatten().map(move |message| Event::Message(origin, message)))
        })
    }

    /// The same events, in runs of one origin: consecutive messages, or a gap. It is the fastest way
    /// through them.
    #[inline]
    pub fn runs(
        &self,
    ) -> impl Iterator<Item = (Origin<'a>, Result<impl ExactSizeIterator<Item = Message<'a>> + use<'a>, Gap>)> + use<'a>
    {
        let reader = self.reader;
        let origin = move |Name { namespace, bytes: channel }, token: Token| {
            let pattern = match &reader.subscriptions[token.0] {
                Following::Channel { .. } => None,
                Following::Pattern(following) => Some(&*following.pattern.glob),
            };
            Origin { namespace, channel, pattern, token }
        };
        reader.parts.iter().map(move |part| match part {
            Part::Messages { source, run } => {
                let source = &reader.sources.all[*source];
                (origin(source.channel.name(), source.token), Ok(source.cursor.messages(run)))
            }
            Part::Gap { source, gap } => {
                let source = &reader.sources.all[*source];
                (origin(source.channel.name(), source.token), Err(*gap))
            }
            Part::Notice { token, gap } => match reader.topic(*token) {
                Some(Topic::Channel(name)) => (origin(name, *token), Err(*gap)),
                _ => (origin(Label::EMPTY.into(), *token), Err(*gap)),
            },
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
                Part::Notice { token, .. } => tokens.push(token),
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
