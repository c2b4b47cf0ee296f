//! A view is a set of topics in one encoding. Subscribers that want the same share one, and with it their frames.
//!
//! A subscriber that changes its topics first gets a view of its own, and afterwards looks for a twin to move into.

use super::encoding::Encoding;
use super::feed::Feed;
use super::page::Tail;
use super::topics::Topics;
use crate::{Namespace, Token, Topic};
use foldhash::HashMap;
use foldhash::quality::RandomState;
use slab::Slab;
use std::hash::BuildHasher;

/// A larger view is never shared, because its members would copy it for each change.
pub(super) const MAX_SHARED_TOPICS: usize = if cfg!(test) { 3 } else { 128 };

pub(super) type ViewId = u32;

/// How many subscriptions there are of each kind.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) channels: u32,
    pub(crate) patterns: u32,
    pub(crate) shard_channels: u32,
}

impl Counts {
    pub(crate) fn total(self) -> usize {
        (self.channels + self.patterns + self.shard_channels) as usize
    }

    fn of(&mut self, topic: Topic<'_>) -> &mut u32 {
        match topic {
            Topic::Pattern(_) => &mut self.patterns,
            Topic::Channel(name) if name.namespace == Namespace::Shard => &mut self.shard_channels,
            Topic::Channel(_) => &mut self.channels,
        }
    }
}

pub(super) struct View {
    pub(super) encoding: Encoding,
    pub(super) feed: Feed,
    /// For the frames that no other view wants.
    pub(super) tail: Tail,
    /// The members that have been sent all of the feed.
    pub(super) caught_up: Vec<u32>,
    pub(super) members: u32,
    /// Its live members have met a gap that their encoding cannot say, and are about to be cut off.
    pub(super) has_lost: bool,
    pub(super) counts: Counts,
    /// For each token, where this view is in that topic's list.
    topics: HashMap<u32, u32>,
    /// The sum of its tokens' hashes.
    signature: u64,
    /// It tells this set of topics from all that any view has had. `None` from a change until the search for a twin.
    version: Option<u64>,
}

impl View {
    pub(super) fn has(&self, token: Token) -> bool {
        self.topics.contains_key(&(token.0 as u32))
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = Token> {
        self.topics.keys().map(|&token| Token(token as usize))
    }

    pub(super) fn version(&self) -> Option<u64> {
        self.version
    }

    fn key(&self) -> (u64, usize) {
        (self.signature, self.encoding.id())
    }
}

#[derive(Default)]
pub(super) struct Views {
    all: Slab<View>,
    /// Those that others may join.
    open: HashMap<(u64, usize), ViewId>,
    hasher: RandomState,
    versions: u64,
}

impl std::ops::Index<ViewId> for Views {
    type Output = View;

    #[inline]
    fn index(&self, id: ViewId) -> &View {
        &self.all[id as usize]
    }
}

impl std::ops::IndexMut<ViewId> for Views {
    #[inline]
    fn index_mut(&mut self, id: ViewId) -> &mut View {
        &mut self.all[id as usize]
    }
}

impl Views {
    /// A view with no topic and no member.
    pub(super) fn create(&mut self, encoding: Encoding) -> ViewId {
        self.all.insert(View {
            encoding,
            feed: Feed::default(),
            tail: Tail::default(),
            caught_up: Vec::new(),
            members: 0,
            has_lost: false,
            counts: Counts::default(),
            topics: HashMap::default(),
            signature: 0,
            version: None,
        }) as ViewId
    }

    /// A view with the same topics, and no member.
    pub(super) fn copy(&mut self, id: ViewId, topics: &mut Topics) -> ViewId {
        let copy = self.create(self[id].encoding);
        Vec::from_iter(self[id].tokens()).into_iter().for_each(|token| self.add_topic(copy, token, topics));
        copy
    }

    /// Lets nobody else join a view, so that it can change.
    pub(super) fn close(&mut self, id: ViewId) {
        if self[id].version.take().is_some() && self.open.get(&self[id].key()) == Some(&id) {
            self.open.remove(&self[id].key());
        }
    }

    /// The view must be closed.
    pub(super) fn add_topic(&mut self, id: ViewId, token: Token, topics: &mut Topics) {
        let (view, list) = (&mut self.all[id as usize], &mut topics.demand[token.0].views);
        view.topics.insert(token.0 as u32, list.len() as u32);
        list.push(id);
        view.signature = view.signature.wrapping_add(self.hasher.hash_one(token));
        *view.counts.of(topics.topic(token)) += 1;
    }

    /// The view must be closed.
    pub(super) fn remove_topic(&mut self, id: ViewId, token: Token, topics: &mut Topics) {
        let view = &mut self.all[id as usize];
        let Some(place) = view.topics.remove(&(token.0 as u32)) else { return };
        view.signature = view.signature.wrapping_sub(self.hasher.hash_one(token));
        *view.counts.of(topics.topic(token)) -= 1;
        self.strike(token.0 as u32, place, topics);
    }

    fn strike(&mut self, token: u32, place: u32, topics: &mut Topics) {
        let list = &mut topics.demand[token as usize].views;
        list.swap_remove(place as usize);
        if let Some(&moved) = list.get(place as usize) {
            self[moved].topics.insert(token, place);
        }
    }

    /// For a view that has changed: returns another with the same topics, or else lets others join this one.
    pub(super) fn find_twin(&mut self, id: ViewId) -> Option<ViewId> {
        if self[id].topics.len() <= MAX_SHARED_TOPICS {
            let other = *self.open.entry(self.all[id as usize].key()).or_insert(id);
            let (view, twin) = (&self[id], &self[other]);
            if other != id && view.counts == twin.counts && view.tokens().all(|token| twin.has(token)) {
                return Some(other);
            }
        }
        self.versions += 1;
        self[id].version = Some(self.versions);
        None
    }

    /// A view ends when its last member leaves.
    pub(super) fn leave(&mut self, id: ViewId, topics: &mut Topics) {
        self[id].members -= 1;
        if self[id].members == 0 {
            self.close(id);
            self.all
                .remove(id as usize)
                .topics
                .into_iter()
                .for_each(|(token, place)| self.strike(token, place, topics));
        }
    }
}
