//! Keeps publishers on all nodes from running too far ahead of the slowest node.
//!
//! Each entry says up to which time its sender has delivered the stream. Every node sees all entries, so it can
//! turn that time into bytes, and slows its own publishers while any node is more than a limit behind.

use crate::Timestamp;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MAX_LIMIT: u64 = 32 << 20;
/// A node that has not reported for this long slows nobody.
const SILENCE: Duration = Duration::from_secs(1);
/// Checkpoints for each limit's worth of the stream, and in all.
const STEPS: u64 = 64;
const MAX_CHECKPOINTS: usize = 16 * STEPS as usize;

/// The end of an entry.
#[derive(Clone, Copy, Default)]
struct Checkpoint {
    time: Timestamp,
    /// Of the stream, since this node began to read it.
    bytes: u64,
    /// The total of this node's gauge of deliveries.
    heard: u64,
}

pub(super) struct Credit {
    limit: u64,
    latest: Checkpoint,
    checkpoints: VecDeque<Checkpoint>,
    /// By node: the bytes that it has delivered, and when it said so.
    nodes: HashMap<u64, (u64, Instant)>,
    /// The bytes that this node has last reported.
    reported: u64,
}

impl Credit {
    /// The stream keeps `max_size` bytes.
    pub(super) fn new(max_size: usize) -> Self {
        let limit = MAX_LIMIT.min(max_size as u64 / 4);
        Self {
            limit,
            latest: Checkpoint::default(),
            checkpoints: VecDeque::new(),
            nodes: HashMap::default(),
            reported: 0,
        }
    }

    /// This node has pushed an entry of `size` bytes that ends at `time`, which took its gauge to `heard`.
    pub(super) fn add_entry(&mut self, time: Timestamp, size: usize, heard: u64) {
        self.latest = Checkpoint { time, bytes: self.latest.bytes + size as u64, heard };
        if self.checkpoints.back().is_none_or(|last| self.latest.bytes - last.bytes > self.limit / STEPS) {
            self.checkpoints.push_back(self.latest);
            self.checkpoints.drain(..self.checkpoints.len().saturating_sub(MAX_CHECKPOINTS));
        }
    }

    /// The latest checkpoint that `is_passed`, or else the oldest.
    fn find(&self, is_passed: impl Fn(&Checkpoint) -> bool) -> Checkpoint {
        let last_passed = self.checkpoints.partition_point(&is_passed).saturating_sub(1);
        self.checkpoints.get(last_passed).copied().filter(|_| !is_passed(&self.latest)).unwrap_or(self.latest)
    }

    pub(super) fn add_report(&mut self, node: u64, delivered: Timestamp, now: Instant) {
        self.nodes.insert(node, (self.find(|checkpoint| checkpoint.time <= delivered).bytes, now));
    }

    /// The time to report, now that this node's loops have dealt with `heard`.
    pub(super) fn report(&mut self, heard: u64) -> Timestamp {
        let checkpoint = self.find(|checkpoint| checkpoint.heard <= heard);
        self.reported = checkpoint.bytes;
        checkpoint.time
    }

    /// Whether others may soon wait for this node's next report.
    pub(super) fn is_report_urgent(&self) -> bool {
        self.latest.bytes - self.reported > self.limit / 4
    }

    pub(super) fn is_exhausted(&mut self, now: Instant) -> bool {
        self.nodes.retain(|_, (_, said)| now < *said + SILENCE);
        self.nodes.values().any(|(delivered, _)| self.latest.bytes - delivered > self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_holds_publishers_back_only_while_it_is_past_the_limit_and_still_reports() {
        let (mut credit, now) = (Credit::new(4000), Instant::now());
        (1..=30).for_each(|entry| credit.add_entry(entry, 100, 10 * entry));
        assert_eq!((credit.is_report_urgent(), credit.report(205)), (true, 20));
        assert_eq!((credit.report(300), credit.is_report_urgent()), (30, false));
        credit.add_report(1, 20, now);
        assert!(!credit.is_exhausted(now));
        credit.add_report(2, 19, now);
        assert!(credit.is_exhausted(now));
        assert!(!credit.is_exhausted(now + SILENCE));
    }
}
