//! A lock-free stack that is only ever emptied whole, which rules out the ABA problem.
#![allow(unsafe_code)]

use super::{AtomicPtr, Relaxed, SeqCst};
use std::{marker::PhantomData, ptr, sync::Mutex};

pub(crate) struct Stack<T> {
    top: AtomicPtr<Node<T>>,
    /// Shared like a `Mutex`: values move between threads, but one thread has each at a time.
    owns: PhantomData<Mutex<T>>,
}

struct Node<T> {
    value: T,
    below: *mut Node<T>,
}

impl<T> Default for Stack<T> {
    fn default() -> Self {
        Self { top: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }
}

impl<T> Stack<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.top.load(SeqCst).is_null()
    }

    pub(crate) fn push(&self, value: T) {
        let node = Box::into_raw(Box::new(Node { value, below: ptr::null_mut() }));
        let _ = self.top.try_update(SeqCst, Relaxed, |top| {
            // SAFETY: the node is ours until the exchange succeeds.
            unsafe { (*node).below = top };
            Some(node)
        });
    }

    /// Takes everything, oldest first.
    pub(crate) fn take(&self) -> Vec<T> {
        let mut values = Vec::new();
        let mut next = self.top.swap(ptr::null_mut(), SeqCst);
        while !next.is_null() {
            // SAFETY: the swap made the whole chain ours, and each node is a leaked box.
            let node = unsafe { Box::from_raw(next) };
            next = node.below;
            values.push(node.value);
        }
        values.reverse();
        values
    }
}

impl<T> Drop for Stack<T> {
    fn drop(&mut self) {
        self.take();
    }
}
