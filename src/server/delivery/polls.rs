//! Long polls wait on the loop's reader, and replies with the same messages share their bytes.

use super::page::Page;
use super::{Delivery, Encoding};
use crate::{Batch, Message, Polled, Result, Timestamp, Token, Topic};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::{Rc, Weak};

/// A shorter body is cheaper to encode again than to look up.
const LEAST_SHARED: usize = 4096;
/// About what an encoding adds to a message.
const ITEM_OVERHEAD: usize = 48;

#[derive(Default)]
pub(super) struct Polls {
    /// By connection key.
    tokens: HashMap<usize, Token>,
    /// By token and key: the cursor of each poll that has had no news.
    waiting: BTreeMap<(usize, usize), Timestamp>,
    /// By token: what the latest batch has for them.
    kept: HashMap<Token, Polled>,
    /// By key: the polls that have news. With `None` it was a gap.
    news: BTreeMap<usize, Option<Rc<Polled>>>,
    /// The bodies that some connection is still being sent.
    bodies: HashMap<BodyKey, Weak<Page>>,
}

/// The encoding, the pattern, the first and the last timestamp, and the count. No two messages share a timestamp.
type BodyKey = (usize, Option<Box<[u8]>>, Timestamp, Timestamp, usize);

/// The encoded messages of a poll's reply.
pub(crate) struct Body {
    pub(super) page: Rc<Page>,
    pub(super) bytes: Range<usize>,
}

impl Body {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Leaves out the separator that each message starts with, for the first.
    pub(crate) fn without_first(mut self, separator: &[u8]) -> Self {
        self.bytes.start += separator.len().min(self.len());
        self
    }

    /// Copies it, if it is short. Otherwise it is handed back.
    pub(crate) fn copy_if_short(self, to: &mut Vec<u8>) -> Option<Self> {
        if self.len() >= LEAST_SHARED {
            return Some(self);
        }
        to.extend_from_slice(&self.page.bytes(self.bytes.clone()));
        None
    }
}

impl Polls {
    pub(super) fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// Keeps run `index` of the loop's batch for the polls of `token`.
    pub(super) fn keep(&mut self, batch: &Batch<'_>, index: usize, token: Token) {
        batch.add_run_to(index, self.kept.entry(token).or_insert_with(|| Polled::nothing(0, None)));
    }

    /// Gives what was kept to the polls that it is news to.
    #[inline]
    pub(super) fn wake(&mut self) {
        for (Token(token), polled) in self.kept.drain() {
            let last = polled.messages().last().filter(|_| polled.gap.is_none()).map(|message| message.timestamp);
            let news = last.map(|_| Rc::new(polled));
            let is_news = |_: &_, since: &mut Timestamp| last.is_none_or(|last| last > *since);
            let woken = self.waiting.extract_if((token, 0)..=(token, usize::MAX), is_news);
            self.news.extend(woken.map(|((_, key), _)| (key, news.clone())));
        }
    }
}

impl Delivery {
    /// Has a connection wait for what `topic` gets after `since`, the cursor of an empty poll that it has just made.
    /// Returns whether the loop did not follow the topic until now. Then the caller must poll again.
    pub(crate) fn begin_poll(&mut self, key: usize, topic: Topic<'_>, since: Timestamp) -> Result<bool> {
        let (token, is_new) = self.topics.acquire(topic)?;
        self.topics.announce(token, 0);
        self.topics.demand[token.0].polls += 1;
        self.polls.tokens.insert(key, token);
        self.polls.waiting.insert((token.0, key), since);
        self.tally.long_polls += 1;
        Ok(is_new)
    }

    pub(crate) fn end_poll(&mut self, key: usize) {
        if let Some(token) = self.polls.tokens.remove(&key) {
            self.polls.waiting.remove(&(token.0, key));
            self.polls.news.remove(&key);
            self.topics.demand[token.0].polls -= 1;
            self.topics.release(token);
            self.tally.long_polls -= 1;
        }
    }

    /// A connection whose poll has news: messages, of which the first may be before its cursor, or else a gap.
    pub(crate) fn next_news(&mut self) -> Option<(usize, Option<Rc<Polled>>)> {
        self.polls.news.pop_first()
    }

    /// Encodes `messages`, which a poll has returned, unless another connection is being sent the same.
    pub(crate) fn encode_poll(
        &mut self,
        encoding: Encoding,
        pattern: Option<&[u8]>,
        messages: &[(&[u8], Message<'_>)],
    ) -> Body {
        self.tally.deliveries += messages.len();
        let name = |channel: &[u8]| if pattern.is_some() { channel.len() } else { 0 };
        let size = messages.iter().map(|(channel, message)| name(channel) + message.data.len() + ITEM_OVERHEAD).sum();
        let ends = messages.first().zip(messages.last()).filter(|_| size >= LEAST_SHARED);
        let key = ends.map(|(first, last)| {
            (encoding.id(), pattern.map(Box::from), first.1.timestamp, last.1.timestamp, messages.len())
        });
        let bodies = &mut self.polls.bodies;
        let page = key.as_ref().and_then(|key| bodies.get(key)?.upgrade()).unwrap_or_else(|| {
            let mut bytes = Vec::with_capacity(size);
            encoding.0.items(pattern, messages, &mut bytes);
            let page = Page::new(bytes);
            if bodies.len() == bodies.capacity() {
                bodies.retain(|_, page| page.strong_count() > 0);
                bodies.reserve(bodies.len());
            }
            bodies.extend(key.map(|key| (key, Rc::downgrade(&page))));
            page
        });
        Body { bytes: 0..page.len(), page }
    }
}
