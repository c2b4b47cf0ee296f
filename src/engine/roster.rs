//! A channel's subscribers, and which of them want to hear of the next push.
//!
//! Members sit in copy-on-write arrays of at most [`WIDTH`], so joining and leaving cost the same
//! among ten as among a million. The arrays form a tree, in which each node has one word of flags
//! for its members and its children. A push visits the flagged members and nothing else.
//!
//! A member sets its flags from its own node up to the root, and then looks at the log once more.
//! A pusher appends, and then reads flags from the root down. So one of the two sees the other.
//!
//! A pusher clears flags only *after* its visit, and only if nobody has set any since. Until then
//! other pushers see the same flags and make the same visit. A pusher that stalls half-way
//! therefore hides nobody from them: when any push returns, all who were flagged have been told.

use super::sync::{AtomicU64, AtomicUsize, CopyOnWrite, MODEL_CHECKING, OnceBox, Relaxed, SeqCst};
use crossbeam_epoch::Guard;
use std::convert::Infallible;
use std::sync::Arc;

const WIDTH: usize = if MODEL_CHECKING { 1 } else { 16 };
const FLAGS: u64 = u32::MAX as u64;
const ONE_VERSION: u64 = FLAGS + 1;

pub(crate) type Members<M> = Vec<Option<Arc<M>>>;

pub(crate) struct Roster<M> {
    /// `version:32 children:16 members:16`. Setting a flag, even a set one, changes the version.
    flags: AtomicU64,
    members: CopyOnWrite<Members<M>>,
    /// Counts those who found this node full, to spread them over its children.
    overflowed: AtomicUsize,
    children: OnceBox<[Roster<M>; WIDTH]>,
}

/// Where a member sits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seat {
    /// The children that lead to its node, the first in the lowest digit.
    path: usize,
    depth: u32,
    index: usize,
}

impl Seat {
    /// The first child on the way, and the seat as that child sees it.
    fn descend(self) -> Option<(usize, Self)> {
        let depth = self.depth.checked_sub(1)?;
        Some((self.path % WIDTH, Self { path: self.path / WIDTH, depth, index: self.index }))
    }
}

impl<M> Default for Roster<M> {
    fn default() -> Self {
        Self {
            flags: AtomicU64::new(0),
            members: CopyOnWrite::default(),
            overflowed: AtomicUsize::new(0),
            children: OnceBox::default(),
        }
    }
}

impl<M: Send + Sync + 'static> Roster<M> {
    pub(crate) fn join(&self, member: &Arc<M>) -> Seat {
        let mut index = 0;
        let joined = self.members.update(|members| {
            let members = members.map_or(&[][..], Vec::as_slice);
            index = members.iter().position(Option::is_none).unwrap_or(members.len());
            if index == WIDTH {
                return Err(());
            }
            let after = members.get(index + 1..).unwrap_or_default();
            Ok(Some([&members[..index], &[Some(Arc::clone(member))], after].concat()))
        });
        if joined.is_ok() {
            return Seat { path: 0, depth: 0, index };
        }
        let child = self.overflowed.fetch_add(1, Relaxed) / WIDTH % WIDTH;
        let seat = self.children.get_or_default()[child].join(member);
        Seat { path: seat.path * WIDTH + child, depth: seat.depth + 1, index: seat.index }
    }

    pub(crate) fn leave(&self, seat: Seat) {
        if let Some((child, seat)) = seat.descend() {
            return self.children.get_or_default()[child].leave(seat);
        }
        let Ok(()) = self.members.update(|members| {
            let mut members = members.cloned().unwrap_or_default();
            members[seat.index] = None;
            Ok::<_, Infallible>(members.iter().any(Option::is_some).then_some(members))
        });
    }

    /// Asks for a visit by the next push. The caller must look at the log afterwards.
    pub(crate) fn flag(&self, seat: Seat) {
        let bit = match seat.descend() {
            Some((child, seat)) => {
                self.children.get_or_default()[child].flag(seat);
                WIDTH + child
            }
            None => seat.index,
        };
        let _ = self.flags.try_update(SeqCst, SeqCst, |flags| Some(flags.wrapping_add(ONE_VERSION) | 1 << bit));
    }

    #[inline]
    pub(crate) fn any_flagged(&self) -> bool {
        self.flags.load(SeqCst) & FLAGS != 0
    }

    /// All of its members, if the flagged ones are in one array. They can be used after the roster is gone.
    #[inline]
    pub(crate) fn few(&self) -> Option<Arc<Members<M>>> {
        ((self.flags.load(SeqCst) & FLAGS) >> WIDTH == 0).then(|| self.members.load())?
    }

    /// Visits the flagged members. Each keeps its flag if `visit` says so. Returns whether any did.
    /// Without a `guard` it counts each array instead, so that `visit` runs unpinned and may take long.
    pub(crate) fn visit_flagged(&self, guard: Option<&Guard>, visit: &mut impl FnMut(&Arc<M>) -> bool) -> bool {
        let flags = self.flags.load(SeqCst);
        let counted;
        let members = match guard {
            _ if flags & ((1 << WIDTH) - 1) == 0 => None,
            Some(guard) => self.members.peek(guard),
            None => {
                counted = self.members.load();
                counted.as_deref()
            }
        };
        let members = members.map_or(&[][..], Vec::as_slice);
        let mut kept = flags & !FLAGS;
        for bit in set_bits(flags & FLAGS) {
            let keep = match bit.checked_sub(WIDTH) {
                Some(child) => self.children.get_or_default()[child].visit_flagged(guard, visit),
                None => members.get(bit).and_then(Option::as_ref).is_some_and(&mut *visit),
            };
            kept |= u64::from(keep) << bit;
        }
        if kept != flags {
            // A failure leaves flags for the next push to visit again, which does no harm.
            let _ = self.flags.compare_exchange(flags, kept, SeqCst, SeqCst);
        }
        kept & FLAGS != 0
    }

    /// Whether `test` holds for any member, flagged or not.
    pub(crate) fn any(&self, test: &impl Fn(&M) -> bool) -> bool {
        let here = !self.members.is_empty()
            && self.members.load().is_some_and(|members| members.iter().flatten().any(|member| test(member)));
        here || self.children.get().is_some_and(|children| children.iter().any(|child| child.any(test)))
    }
}

/// The positions of the 1s in `word`, lowest first.
pub(crate) fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

#[cfg(all(test, not(tmq_loom)))]
mod tests {
    use super::*;
    use std::collections::{BTreeMap, BTreeSet};

    #[test]
    fn a_visit_reaches_exactly_the_flagged_members() {
        let mut random = fastrand::Rng::with_seed(1);
        let roster = Roster::<usize>::default();
        let mut seats = BTreeMap::new();
        for round in 0..20 {
            for member in round * 1000..round * 1000 + random.usize(..1000) {
                seats.insert(member, roster.join(&Arc::new(member)));
            }
            let mut flagged = BTreeSet::new();
            seats.retain(|&member, &mut seat| {
                let (flag, stay) = (random.bool(), random.u8(..4) > 0);
                if flag {
                    roster.flag(seat);
                }
                if !stay {
                    roster.leave(seat);
                } else if flag {
                    flagged.insert(member);
                }
                stay
            });
            let mut visited = BTreeSet::new();
            roster.visit_flagged(None, &mut |member| !visited.insert(**member));
            assert_eq!(visited, flagged);
            assert!(!roster.any_flagged());
        }
    }
}
