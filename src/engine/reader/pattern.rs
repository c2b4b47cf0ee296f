//! A reader's side of a pattern.
//!
//! Live, it has notices of light messages and introductions to heavy channels. To replay, it scans the
//! chunks, each when the merge comes to it, and introduces the heavy channels to itself. A message can
//! come in more than one of these ways. The merge delivers in order, so a timestamp tells the repeats.

use super::unread;
use super::{Following, Reader, Terms, pattern_bell, source_bell};
use crate::engine::callback::Callback;
use crate::engine::channel::{Channel, Head};
use crate::engine::inbox::Key;
use crate::engine::light::{Entry, Link};
use crate::engine::log::Position;
use crate::engine::patterns::Pattern;
use crate::engine::replay::resume;
use crate::engine::{Gap, NOW, OLDEST, Timestamp, Token};
use crossbeam_epoch::Guard;
use foldhash::HashMap;
use std::cmp::Reverse;
use std::sync::{Arc, Weak};

pub(super) struct FollowedPattern {
    pub(super) pattern: Arc<Pattern>,
    /// It has had every message up to this time, or a gap for it.
    pub(super) delivered: Timestamp,
    /// What was too old to replay when it subscribed.
    cutoff: Timestamp,
    /// Whether it has a gap in `Reader::gaps`. One is enough.
    pub(super) has_gap: bool,
    /// Its sources, by the id of their log.
    pub(super) sources: HashMap<u64, usize>,
}

/// A chunk that a pattern has yet to scan. None of its messages that the pattern lacks is before `first`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scan {
    pub(super) first: Timestamp,
    chunk: Link,
    token: usize,
}

impl Reader {
    fn followed(&mut self, token: Token) -> Option<&mut FollowedPattern> {
        if let Following::Pattern(followed) = self.subscriptions.get_mut(token.0)? { Some(followed) } else { None }
    }

    pub(crate) fn add_pattern(
        &mut self,
        glob: &[u8],
        asked: Timestamp,
        terms: Terms,
        callback: Option<Weak<Callback>>,
    ) -> Token {
        let ((token, key), guard) = (self.next_key(true), &crossbeam_epoch::pin());
        let (shared, weight) = (self.engine.shared(), terms.weight as usize);
        let key = Key { rank: terms.rank.unwrap_or(key.rank), ..key };
        let pattern = shared.patterns.add(glob, key, weight, self.bells.bell(pattern_bell(token)), callback);
        // A push that is later than this has yet to look at the patterns, or raised the timeline.
        let now = shared.timeline.latest();
        shared.timeline.raise(now);
        let in_future = asked > now && asked != NOW;
        let (delivered, cutoff) = match asked {
            NOW => (now, 0),
            _ => (if in_future { OLDEST } else { asked }, terms.reach.cutoff(shared).min(now)),
        };
        let is_foreign =
            in_future || (asked != OLDEST && asked < shared.started) || shared.timeline.has_lost_since(asked);
        let followed = FollowedPattern { pattern, delivered, cutoff, has_gap: false, sources: HashMap::default() };
        self.subscriptions.insert(Following::Pattern(Box::new(followed)));
        self.patterns.insert(glob.into(), token);
        if is_foreign {
            self.tell_pattern_gap(token);
        }
        if asked != NOW {
            // A push that missed the pattern may not have published its message in its chunk yet.
            self.known_until = 0;
            self.settle(now, guard);
            self.replay(token, guard);
        }
        token
    }

    pub(super) fn remove_pattern(&mut self, token: Token, followed: FollowedPattern) {
        self.engine.shared().patterns.remove(&followed.pattern);
        self.patterns.remove(&*followed.pattern.glob);
        self.scans.retain(|scan| scan.0.token != token.0);
        followed.sources.into_values().for_each(|source| drop(self.sources.remove(source)));
    }

    /// Arranges to deliver all that the history has after what the pattern has had.
    fn replay(&mut self, token: Token, guard: &Guard) {
        let Some((pattern, since)) = self.followed(token).map(|it| (Arc::clone(&it.pattern), it.delivered)) else {
            return;
        };
        let shared = self.engine.shared();
        self.bells.sleeper.progress.hold_from(since + 1);
        self.scans.retain(|scan| scan.0.token != token.0);
        // The chunks first: the original of a message leaves only when its copy is in the schedule.
        let chunks = shared.light.chunks().filter(|chunk| chunk.last() > since);
        self.scans
            .extend(chunks.map(|chunk| {
                Reverse(Scan { first: chunk.first().max(since + 1), chunk: chunk.start, token: token.0 })
            }));
        for (_, heavy) in shared.history.scheduled().filter(|(_, heavy)| pattern.matches(heavy.name())) {
            heavy.matches.update(std::slice::from_ref(&pattern));
            pattern.introduce(&heavy);
        }
        // After the search, which misses a message only if its loss has been noted.
        if shared.patterns.losses.latest(&pattern.glob) > since {
            self.tell_pattern_gap(token);
        }
        self.take_up(token, guard);
    }

    /// Takes what pushers have left for a pattern.
    pub(super) fn open_pattern(&mut self, token: Token, guard: &Guard) {
        let Some(pattern) = self.followed(token).map(|followed| Arc::clone(&followed.pattern)) else { return };
        if !self.collect(&pattern.inbox) {
            // What it knows of already stays: a scan misses a message whose pusher has stalled after its swap.
            self.replay(token, guard);
        }
        self.take_up(token, guard);
    }

    /// Follows the heavy channels that have been introduced.
    fn take_up(&mut self, token: Token, _: &Guard) {
        let shared = self.engine.shared();
        let Some(Following::Pattern(followed)) = self.subscriptions.get_mut(token.0) else { return };
        for entry in followed.pattern.introduced.iter() {
            let heavy = entry.value();
            followed.sources.entry(heavy.id).or_insert_with(|| {
                let seek = |time| Position::seek(&shared.history.of(heavy), time);
                let position = resume(seek, heavy.born, followed.delivered, followed.cutoff);
                let bell = self.bells.bell(source_bell(self.sources.all.vacant_key()));
                self.sources.add(shared, Arc::clone(heavy), followed.pattern.key, position, bell)
            });
            entry.remove();
        }
        // A channel that withdraws reports its loss first.
        crate::engine::sync::fence(crate::engine::sync::SeqCst);
        if followed.pattern.inbox.take_loss() > followed.delivered {
            self.tell_pattern_gap(token);
        }
    }

    pub(super) fn tell_pattern_gap(&mut self, token: Token) {
        let Some(followed) = self.followed(token).filter(|followed| !followed.has_gap) else { return };
        followed.has_gap = true;
        let timestamp = followed.delivered.max(1);
        self.gaps.push_back((token, Gap { timestamp, missed: None }));
    }

    /// A chunk has left that had, or may have had, a message for the pattern at `timestamp` or later.
    pub(super) fn miss(&mut self, token: Token, timestamp: Timestamp, guard: &Guard) {
        // Its channel may have become heavy, and have a copy.
        self.take_up(token, guard);
        let shared = self.engine.shared();
        if let Some(Following::Pattern(followed)) = self.subscriptions.get(token.0)
            && !followed.has_gap
            && shared.patterns.losses.latest(&followed.pattern.glob) >= timestamp
        {
            self.tell_pattern_gap(token);
        }
    }

    /// Takes a message that matches the pattern, unless it has had it.
    fn offer(&mut self, token: Token, timestamp: Timestamp, link: Link) {
        let Some(followed) = self.followed(token).filter(|followed| timestamp > followed.delivered) else { return };
        if timestamp <= followed.cutoff {
            return self.tell_pattern_gap(token);
        }
        let key = followed.pattern.key;
        self.bells.sleeper.progress.hold_from(timestamp);
        self.unread.arrived.push(unread::Entry { timestamp, key, link });
    }

    /// Scans the earliest chunk that is left to scan.
    pub(super) fn scan(&mut self, guard: &Guard) {
        let Some(Reverse(Scan { first, chunk, token })) = self.scans.pop() else { return };
        let Some(pattern) = self.followed(Token(token)).map(|followed| Arc::clone(&followed.pattern)) else { return };
        let Some(chunk) = self.engine.shared().light.chunk(chunk) else { return self.miss(Token(token), first, guard) };
        for (link, entry) in chunk.entries(0) {
            if let Entry::Message(stored) = entry
                && pattern.matches(stored.name)
            {
                self.offer(Token(token), stored.message.timestamp, link);
            }
        }
    }

    /// Takes, for its patterns, the messages of a light channel that may lack their notices.
    pub(super) fn look_for_patterns(&mut self, channel: &Channel, guard: &Guard) {
        let (shared, mut tokens) = (self.engine.shared(), Vec::new());
        shared.patterns.matching(channel.name(), guard, |pattern| {
            let token = pattern.key.token as usize;
            if matches!(self.subscriptions.get(token), Some(Following::Pattern(own)) if Arc::ptr_eq(&own.pattern, pattern)) {
                tokens.push(Token(token));
            }
        });
        let mut found = Vec::new();
        match channel.head(guard) {
            _ if tokens.is_empty() => {}
            Head::Light(chain) => {
                // Of a message that has left, the pattern's inbox has been told.
                let messages = shared.light.newest_first(&chain).map_while(|leased| leased);
                found.extend(
                    messages.map(|it| (it.get().message.timestamp, it.link)).take_while(|it| it.0 > self.known_until),
                );
            }
            Head::Heavy(heavy) => _ = shared.refresh_if_stale(channel, &heavy, guard),
            Head::Closed => {}
        }
        for token in tokens {
            found.iter().for_each(|&(timestamp, link)| self.offer(token, timestamp, link));
        }
    }
}
