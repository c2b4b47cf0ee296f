//! A channel's record: one small allocation, with the name behind it.
//!
//! A record is one life of a name. It closes once it has no message and no holder, and a later push
//! makes another. A thread may use a record while it is pinned, or for as long as it [holds](Held) it.
#![allow(unsafe_code)]

mod head;
mod seats;

pub(crate) use head::{Chain, Gone, Head, LINK_BITS, MAX_LIGHT_MESSAGES};
pub(crate) use seats::{Seat, Seats};

use super::callback::Listeners;
use super::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicU128, OnceBox, Relaxed, SeqCst};
use super::{Name, Namespace, Timestamp};
use crossbeam_epoch::Guard;
use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

/// Its 80 bytes have two to spare.
#[repr(C)]
pub(crate) struct Channel {
    /// Its newest message, or its heavy log. See [`head`].
    head: AtomicU128,
    /// A packed [`Gone`].
    gone: AtomicU128,
    /// The first few readers that follow it by name.
    pub(crate) readers: Seats,
    pub(crate) listeners: OnceBox<Listeners>,
    /// Earlier than all of its messages. 0 until it has had one.
    pub(crate) born: AtomicU64,
    holders: AtomicU32,
    /// The summed weight of the subscriptions by name.
    subscribers: AtomicU32,
    name_len: u32,
    namespace: Namespace,
    /// Whether it is in the directory's table of subscribed channels.
    pub(crate) is_listed: AtomicBool,
}

/// What a record costs beyond its own bytes: its slots in the directory, and the allocator's header.
const OVERHEAD: usize = 40;

/// Memory for a record. It frees only that memory when it is dropped.
pub(crate) struct Block {
    address: usize,
    layout: Layout,
}

/// Names of about the same length get the same size, so that one's block serves another.
fn layout(name_len: usize) -> Option<Layout> {
    let size = size_of::<Channel>().checked_add(name_len + 1)?;
    Some(Layout::from_size_align(size, align_of::<Channel>().max(16)).ok()?.pad_to_align())
}

impl Block {
    #[inline]
    pub(crate) fn prefetch(&self) {
        [0, 64, self.layout.size() - 1].into_iter().for_each(|offset| super::sys::prefetch(self.address + offset));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and no record is in it.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

impl Channel {
    /// Returns the address of a new record, which [`free`](Self::free) takes back. Fails if there is no memory.
    #[inline]
    pub(crate) fn allocate(name: Name<'_>, spare: Option<Block>) -> Option<usize> {
        let layout = layout(name.bytes.len())?;
        let record = Self {
            head: AtomicU128::new(0),
            gone: AtomicU128::new(0),
            readers: Seats::default(),
            listeners: OnceBox::default(),
            born: AtomicU64::new(0),
            holders: AtomicU32::new(0),
            subscribers: AtomicU32::new(0),
            name_len: name.bytes.len().try_into().ok()?,
            namespace: name.namespace,
            is_listed: AtomicBool::new(false),
        };
        let spare = spare.filter(|block| block.layout == layout).map(ManuallyDrop::new);
        // SAFETY: the layout is not empty, and has room for the record, the name and a zero byte.
        unsafe {
            let start = NonNull::new(
                spare.map_or_else(|| alloc::alloc(layout), |block| ptr::with_exposed_provenance_mut(block.address)),
            )?;
            start.cast().write(record);
            let tail = start.add(size_of::<Self>());
            ptr::copy_nonoverlapping(name.bytes.as_ptr(), tail.as_ptr(), name.bytes.len());
            tail.add(name.bytes.len()).write(0);
            Some(start.as_ptr().expose_provenance())
        }
    }

    /// # Safety
    /// `address` is from `allocate`, and is not freed during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(address: usize) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(address) }
    }

    /// # Safety
    /// `address` is from `allocate`, and nobody uses it again.
    pub(crate) unsafe fn free(address: usize) -> Block {
        let record = ptr::with_exposed_provenance_mut::<Self>(address);
        // SAFETY: the caller's promise. `allocate` checked this very layout.
        unsafe {
            let layout = layout((*record).name_len as usize).unwrap_unchecked();
            record.drop_in_place();
            Block { address, layout }
        }
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// In memory, a zero byte follows it.
    #[inline(always)]
    pub(crate) fn name(&self) -> Name<'_> {
        let start = ptr::with_exposed_provenance(self.address() + size_of::<Self>());
        // SAFETY: every record is from `allocate`, which put the name there.
        Name { namespace: self.namespace, bytes: unsafe { std::slice::from_raw_parts(start, self.name_len as usize) } }
    }

    /// It and its head, if it has this name and has not closed.
    #[inline(always)]
    pub(crate) fn open_as<'g>(&'g self, name: Name<'_>, guard: &'g Guard) -> Option<(&'g Self, Head<'g>)> {
        self.is_named(name).then(|| (self, self.head(guard))).filter(|(_, head)| !matches!(head, Head::Closed))
    }

    #[inline(always)]
    fn is_named(&self, name: Name<'_>) -> bool {
        let (own, other) = (self.name().bytes, name.bytes);
        // Two words cover most names, and calling `memcmp` is a twentieth of a push.
        let same_ends = || own.first_chunk::<8>() == other.first_chunk() && own.last_chunk::<8>() == other.last_chunk();
        self.namespace == name.namespace
            && own.len() == other.len()
            && if matches!(own.len(), 8..=16) { same_ends() } else { own == other }
    }

    #[inline]
    pub(crate) fn subscribers(&self) -> usize {
        self.subscribers.load(SeqCst) as usize
    }

    /// Changes one subscription's weight.
    pub(crate) fn reweigh(&self, from: u32, to: u32) -> u32 {
        self.subscribers.fetch_add(to.wrapping_sub(from), SeqCst)
    }

    /// What it counts for against the memory limit, while it is charged.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.name_len as usize + OVERHEAD
    }

    pub(crate) fn holders(&self) -> usize {
        self.holders.load(SeqCst) as usize
    }

    /// Keeps the channel from closing, unless it has closed.
    ///
    /// A closer reads the head, finds no message and no holder, and swaps the head. If it looked before
    /// we counted ourselves, then either it fails on the head that we disturb, or we fail.
    #[inline]
    pub(crate) fn hold(&self, guard: &Guard) -> Option<Held> {
        self.add_holder();
        loop {
            match self.head(guard) {
                Head::Closed => return None,
                Head::Light(chain) if chain.len() == 0 && !self.raise_floor(&chain, chain.floor() + 1) => {}
                _ => return Some(Held(self.address())),
            }
        }
    }

    #[inline]
    fn add_holder(&self) {
        if self.holders.fetch_add(1, SeqCst) > u32::MAX / 2 {
            // As `Arc` does: only leaking billions of holds gets here.
            std::process::abort();
        }
    }

    /// Sets the time up to which earlier lives of the name may have had messages, before it is shared.
    pub(crate) fn begin_after(&self, time: Timestamp) {
        self.gone.store(Gone { time, sequence: 0 }.pack(), Relaxed);
    }
}

/// A hold on a channel. Whoever keeps one keeps the engine too, and gives it to `Shared::release`.
pub(crate) struct Held(usize);

impl Held {
    #[inline]
    pub(crate) fn again(&self) -> Self {
        self.add_holder();
        Self(self.0)
    }

    /// Ends the hold, which needs no guard, unless it is the last.
    #[inline]
    pub(crate) fn end_unless_last(self) -> Result<(), Self> {
        let fewer = |holders: u32| Some(holders - 1).filter(|&others| others > 0);
        self.holders.try_update(SeqCst, SeqCst, fewer).map(drop).map_err(|_| self)
    }

    /// Returns the channel if this was the last hold.
    #[inline]
    pub(crate) fn end(self, _: &Guard) -> Option<&Channel> {
        // SAFETY: it is open until the count falls, and we were pinned before that.
        let channel = unsafe { Channel::at(self.0) };
        (channel.holders.fetch_sub(1, SeqCst) == 1).then_some(channel)
    }
}

impl std::ops::Deref for Held {
    type Target = Channel;

    #[inline(always)]
    fn deref(&self) -> &Channel {
        // SAFETY: a held channel does not close, so only the engine's end frees it.
        unsafe { Channel::at(self.0) }
    }
}
