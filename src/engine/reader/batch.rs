//! What a receive returns, and the ways to keep it.

use super::unread::Leases;
use super::{Following, Reader, Terms};
use crate::engine::heavy::Heavy;
use crate::engine::light::{Leased, Link};
use crate::engine::log::{Position, Run};
use crate::engine::name::Label;
use crate::engine::park::Deadline;
use crate::engine::patterns::Pattern;
use crate::engine::polled::{Messages, Piece};
use crate::engine::{ChannelHandle, Event, Gap, Message, NOW, Name, Origin, Polled, Timestamp, Token, Topic};
use std::sync::Arc;
use std::time::Duration;

/// A stretch of a batch.
pub(super) enum Part {
    Light {
        token: Token,
        lease: usize,
        link: Link,
    },
    Run {
        source: usize,
        run: Run,
    },
    /// A loss that a heavy channel's log shows.
    LogGap {
        source: usize,
        gap: Gap,
    },
    Gap {
        token: Token,
        gap: Gap,
    },
}

/// Events in their order. They point into the shared history, so nothing was copied to make them.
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
                Following::Channel(_) => None,
                Following::Pattern(following) => Some(&*following.pattern.glob),
            };
            Origin { namespace, channel, pattern, token }
        };
        let of_source = move |source: usize| {
            let source = &reader.sources.all[source];
            origin(source.heavy.name(), Token(source.owner.token as usize))
        };
        reader.parts.iter().map(move |part| match part {
            Part::Light { token, lease, link } => {
                let stored = reader.leases.0[*lease].message(*link);
                (origin(stored.name, *token), Ok(Messages::One(Some(stored.message))))
            }
            Part::Run { source, run } => {
                (of_source(*source), Ok(Messages::Many(reader.sources.all[*source].position.messages(run))))
            }
            Part::LogGap { source, gap } => (of_source(*source), Err(*gap)),
            Part::Gap { token, gap } => match reader.topic(*token) {
                Some(Topic::Channel(name)) => (origin(name, *token), Err(*gap)),
                _ => (origin(Label::EMPTY.into(), *token), Err(*gap)),
            },
        })
    }
}

/// Keeps in memory all that a batch pointed to. For bindings, whose users hold plain pointers.
#[derive(Default)]
pub struct Kept {
    _leases: Leases,
    sources: Vec<(Position, Arc<Heavy>)>,
    patterns: Vec<Arc<Pattern>>,
    channels: Vec<ChannelHandle>,
}

impl Reader {
    /// Keeps the latest batch's bytes, which the next call that changes the reader may let go of.
    pub fn keep_batch(&self) -> Kept {
        let mut kept = Kept { _leases: self.leases.clone(), ..Kept::default() };
        let (mut keys, mut tokens) = (Vec::new(), Vec::new());
        for part in &self.parts {
            match *part {
                Part::Run { source, .. } | Part::LogGap { source, .. } => keys.push(source),
                Part::Light { token, .. } => tokens.extend((!self.patterns.is_empty()).then_some(token)),
                Part::Gap { token, .. } => match self.topic(token) {
                    // It is held already, so this cannot fail.
                    Some(Topic::Channel(name)) => kept.channels.extend(self.engine.channel(name)),
                    _ => tokens.push(token),
                },
            }
        }
        keys.sort_unstable();
        keys.dedup();
        for source in keys.iter().filter_map(|&key| self.sources.all.get(key)) {
            tokens.push(Token(source.owner.token as usize));
            kept.sources.push((source.position.clone(), Arc::clone(&source.heavy)));
        }
        tokens.dedup();
        kept.patterns.extend(tokens.into_iter().filter_map(|token| match self.subscriptions.get(token.0)? {
            Following::Pattern(followed) => Some(Arc::clone(&followed.pattern)),
            Following::Channel(_) => None,
        }));
        kept
    }

    /// A poll of a pattern is the first events of a new reader.
    pub(crate) fn poll_pattern(mut self, glob: &[u8], since: Timestamp, limit: usize, timeout: Duration) -> Polled {
        // Like a poll of a channel, it counts as a subscriber only if it may wait.
        let token =
            self.add_pattern(glob, since, Terms { weight: (!timeout.is_zero()).into(), ..Terms::default() }, None);
        // `NOW` is no cursor to hand back: it would skip whatever comes before the next poll.
        let since = match &self.subscriptions[token.0] {
            Following::Pattern(followed) if since == NOW => followed.delivered,
            _ => since,
        };
        let (mut deadline, mut polled) = (Deadline::new(Some(timeout)), Polled::nothing(0, None));
        let mut count = 0;
        loop {
            let goal = self.engine.latest();
            while count < limit && self.fill(limit - count, Some(goal)) > 0 {
                count += self.parts.iter().map(|part| self.add_part_to(part, &mut polled)).sum::<usize>();
            }
            if polled.has_news() || limit == 0 || deadline.has_passed() {
                // Without a cursor, a gap is next, and the next poll will find it.
                let last = polled.messages().last().map_or(since, |message| message.timestamp);
                return Polled { cursor: self.resume_cursor().unwrap_or(last), ..polled };
            }
            deadline.sleep(|waker| self.sleep(waker));
        }
    }

    /// Adds one part of the latest batch. Returns how many messages that is.
    pub(super) fn add_part_to(&self, part: &Part, polled: &mut Polled) -> usize {
        match part {
            Part::Light { lease, link, .. } => {
                polled.pieces.push(Piece::Light(Leased { chunk: Arc::clone(&self.leases.0[*lease]), link: *link }));
                1
            }
            Part::Run { source, run } => {
                let source = &self.sources.all[*source];
                polled.pieces.push(Piece::Heavy(Arc::clone(&source.heavy), source.position.keep(run)));
                run.len()
            }
            Part::LogGap { gap, .. } | Part::Gap { gap, .. } => {
                polled.gap = Some(gap.joined_to(polled.gap));
                0
            }
        }
    }
}
