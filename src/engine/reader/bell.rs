//! How pushers tell a reader which of its channels have news.
//!
//! Each thing that a reader follows has a bit in a tree of words. Ringing sets the bit and then
//! each one above it; the reader clears from the root down. Every step can be repeated, so a ringer
//! never depends on another having finished.

use crate::engine::inbox::Progress;
use crate::engine::roster::set_bits;
use crate::engine::sync::{AtomicBool, AtomicU64, MODEL_CHECKING, SeqCst};
use atomic_waker::AtomicWaker;
use std::sync::Arc;
use std::task::Waker;

/// A node has this many bits for bells, and as many for children. Nodes are numbered as in a heap.
const WIDTH: usize = if MODEL_CHECKING { 1 } else { 32 };

struct Node {
    bits: AtomicU64,
    above: Above,
}

enum Above {
    Node(Bell),
    Reader(Arc<Sleeper>),
}

#[derive(Clone)]
pub(crate) struct Bell {
    node: Arc<Node>,
    bit: u64,
}

impl Bell {
    /// How far its reader has come.
    pub(crate) fn progress(&self) -> &Progress {
        match &self.node.above {
            Above::Node(above) => above.progress(),
            Above::Reader(sleeper) => &sleeper.progress,
        }
    }

    #[inline]
    pub(crate) fn ring(&self) {
        let mut bell = self;
        loop {
            if bell.node.bits.load(SeqCst) & bell.bit == 0 {
                bell.node.bits.fetch_or(bell.bit, SeqCst);
            }
            match &bell.node.above {
                Above::Node(above) => bell = above,
                Above::Reader(sleeper) => return sleeper.wake(),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Sleeper {
    asleep: AtomicBool,
    pub(super) closed: AtomicBool,
    waker: AtomicWaker,
    pub(super) progress: Progress,
}

impl Sleeper {
    pub(super) fn wake(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.waker.wake();
        }
    }
}

/// The reader's side of its bells.
pub(super) struct Bells {
    nodes: Vec<Arc<Node>>,
    pub(super) sleeper: Arc<Sleeper>,
}

impl Bells {
    pub(super) fn new() -> Self {
        let sleeper = Arc::<Sleeper>::default();
        let root = Node { bits: AtomicU64::new(0), above: Above::Reader(Arc::clone(&sleeper)) };
        Self { nodes: vec![Arc::new(root)], sleeper }
    }

    pub(super) fn bell(&mut self, number: usize) -> Bell {
        while self.nodes.len() <= number / WIDTH {
            let child = self.nodes.len() - 1;
            let above = Bell { node: Arc::clone(&self.nodes[child / WIDTH]), bit: 1 << (WIDTH + child % WIDTH) };
            self.nodes.push(Arc::new(Node { bits: AtomicU64::new(0), above: Above::Node(above) }));
        }
        Bell { node: Arc::clone(&self.nodes[number / WIDTH]), bit: 1 << (number % WIDTH) }
    }

    #[inline]
    pub(super) fn any_rung(&self) -> bool {
        self.nodes[0].bits.load(SeqCst) != 0
    }

    /// Moves the numbers of the bells that have rung into `rung`.
    pub(super) fn take_rung(&self, rung: &mut Vec<usize>) {
        self.take_below(0, rung);
    }

    fn take_below(&self, node: usize, rung: &mut Vec<usize>) {
        for bit in set_bits(self.nodes[node].bits.swap(0, SeqCst)) {
            match bit.checked_sub(WIDTH) {
                Some(child) => self.take_below(node * WIDTH + child + 1, rung),
                None => rung.push(node * WIDTH + bit),
            }
        }
    }

    /// Has the next ring wake `waker`. Returns false if there is no call to sleep.
    pub(super) fn sleep(&self, waker: &Waker) -> bool {
        self.sleeper.waker.register(waker);
        self.sleeper.asleep.store(true, SeqCst);
        let quiet = !self.any_rung() && !self.sleeper.closed.load(SeqCst);
        if !quiet {
            self.stay_awake();
        }
        quiet
    }

    #[inline]
    pub(super) fn stay_awake(&self) {
        if self.sleeper.asleep.load(SeqCst) {
            self.sleeper.asleep.store(false, SeqCst);
        }
    }
}

impl Drop for Bells {
    /// Bells linger in epoch garbage. The waker is the user's, and must not.
    fn drop(&mut self) {
        self.sleeper.waker.take();
    }
}
