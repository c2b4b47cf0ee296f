//! The light messages that a reader knows of and has not delivered, in order.

use crate::engine::Timestamp;
use crate::engine::inbox::{Inbox, Key};
use crate::engine::light::{Chunk, Light, Link};
use crate::engine::sync::SeqCst;
use std::collections::VecDeque;
use std::sync::Arc;

/// Lists keep room for this many entries between bursts.
const KEPT_ROOM: usize = 1 << 15;
/// So many of the latest leases are searched before a chunk is looked up.
const RECENT: usize = 8;

/// It keeps no memory alive, and the same message may have several.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) timestamp: Timestamp,
    pub(super) key: Key,
    pub(super) link: Link,
}

impl Entry {
    /// Its rank is after that of any source of its subscription, which may have a copy of the message.
    #[inline(always)]
    pub(super) fn order(&self) -> (Timestamp, u64) {
        (self.timestamp, u64::from(self.key.rank) << 32 | u64::from(u32::MAX))
    }
}

#[derive(Default)]
pub(super) struct Unread {
    queue: VecDeque<Entry>,
    /// Not in order yet.
    pub(super) arrived: Vec<Entry>,
    /// How many entries there were after the last `forget`.
    valid: usize,
}

/// Chunks that are kept readable.
#[derive(Default, Clone)]
pub(super) struct Leases(pub(super) Vec<Arc<Chunk>>);

impl Leases {
    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        self.0.first().map_or(0, |chunk| self.0.len() * chunk.bytes())
    }

    /// The index of the chunk that `link` is in, unless that has left.
    #[inline(always)]
    pub(super) fn find(&mut self, light: &Light, link: Link) -> Option<usize> {
        let recent = self.0.iter().enumerate().rev().take(RECENT).find(|(_, chunk)| chunk.contains(link));
        recent.map(|(index, _)| index).or_else(|| {
            self.0.push(light.chunk(link)?);
            Some(self.0.len() - 1)
        })
    }
}

impl Unread {
    /// Takes an inbox's notices. Returns false if some, or their messages, have left the history.
    pub(super) fn collect(&mut self, light: &Light, inbox: &Inbox) -> bool {
        let (mut link, mut leases, first) = (inbox.newest.swap(0, SeqCst), Leases::default(), self.arrived.len());
        while link != 0 {
            if leases.0.len() > 2 * RECENT {
                leases.0.drain(..RECENT);
            }
            let Some(notice) = leases.find(light, link).map(|index| leases.0[index].notice(link)) else { break };
            let Some(index) = leases.find(light, notice.message) else { break };
            let timestamp = leases.0[index].timestamp(notice.message);
            self.arrived.push(Entry { timestamp, key: notice.key, link: notice.message });
            link = notice.previous;
        }
        self.arrived[first..].reverse();
        link == 0
    }

    #[inline(always)]
    pub(super) fn first(&mut self) -> Option<Entry> {
        if !self.arrived.is_empty() {
            self.sort();
        }
        self.queue.front().copied()
    }

    /// What has arrived is mostly in order, and after the rest.
    fn sort(&mut self) {
        let earliest = self.arrived.iter().map(Entry::order).min();
        let place = self.queue.partition_point(|entry| Some(entry.order()) <= earliest);
        self.arrived.extend(self.queue.drain(place..));
        self.arrived.sort_by_key(Entry::order);
        self.queue.extend(self.arrived.drain(..));
        self.arrived.shrink_to(KEPT_ROOM);
    }

    #[inline(always)]
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.queue.iter()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) {
        self.queue.pop_front();
        if self.queue.is_empty() {
            self.queue.shrink_to(KEPT_ROOM);
            self.valid = 0;
        }
    }

    /// Whether it has doubled since it was last cleared of subscriptions that have ended.
    pub(super) fn has_doubled(&self) -> bool {
        self.queue.len() + self.arrived.len() > 2 * self.valid + 1024
    }

    pub(super) fn forget(&mut self, is_void: impl Fn(Key) -> bool) {
        self.queue.retain(|entry| !is_void(entry.key));
        self.arrived.retain(|entry| !is_void(entry.key));
        self.valid = self.queue.len() + self.arrived.len();
    }
}
