//! Checks a stream of one publisher's numbered messages, which may be spread over many channels.

use crate::Soak;
use crate::follower::{Follower, Item};
use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;

pub struct NumberedStream<'a> {
    soak: &'a Soak,
    pub follower: Follower,
    next: u64,
    /// The distance between two numbers that this stream gets.
    step: u64,
    channel_of: fn(u64) -> String,
    /// Since each channel's latest message: how many were skipped, and whether a gap came.
    skipped: HashMap<String, u64>,
    warned: HashSet<String>,
}

impl<'a> NumberedStream<'a> {
    pub fn new(soak: &'a Soak, follower: Follower, first: u64, step: u64, channel_of: fn(u64) -> String) -> Self {
        soak.connections.fetch_add(1, SeqCst);
        Self { soak, follower, next: first, step, channel_of, skipped: HashMap::new(), warned: HashSet::new() }
    }

    pub fn resume(&mut self) {
        self.soak.connections.fetch_add(1, SeqCst);
        self.follower.resume(&self.soak.server);
    }

    /// Reads every message with a number below `end`.
    pub fn read_to(&mut self, end: u64) {
        while self.next < end {
            match self.follower.next() {
                Item::Message { channel, number, .. } => {
                    assert!(number >= self.next, "message {number} came when {} was next", self.next);
                    assert_eq!(channel, (self.channel_of)(number));
                    for skipped in (self.next..number).step_by(self.step as usize) {
                        *self.skipped.entry((self.channel_of)(skipped)).or_default() += 1;
                    }
                    self.settle(&channel);
                    self.soak.checked.fetch_add(1, SeqCst);
                    self.next = number + self.step;
                }
                Item::Gap { topic, .. } => {
                    self.soak.gaps.fetch_add(1, SeqCst);
                    self.warned.insert(topic);
                }
                other => {
                    self.soak.count_closed(format_args!("{:?} got {other:?}", self.follower.protocol));
                    self.resume();
                }
            }
        }
    }

    fn settle(&mut self, channel: &str) {
        self.soak.count_missing(self.skipped.remove(channel).unwrap_or(0), self.warned.remove(channel));
    }

    /// Counts the skips and gaps that no later message has settled.
    pub fn finish(mut self) {
        let channels: HashSet<_> = self.skipped.keys().chain(&self.warned).cloned().collect();
        channels.iter().for_each(|channel| self.settle(channel));
    }
}
