//! Cuts a reader's batch into the units that are encoded.

use super::page::PAGE_BYTES;
use super::position::Position;
use crate::{Batch, Gap, Message, Origin};

/// About the most that an encoding adds to a message and its names.
const FRAME_OVERHEAD: usize = 96;

/// Consecutive events of one origin: about a page of them at most, or one large message.
pub(super) struct Run<'a> {
    pub(super) origin: Origin<'a>,
    pub(super) events: Events<'a>,
    /// About how many bytes its frames take.
    pub(super) size: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Events<'a> {
    /// With the rank of their topic.
    Messages(u32, &'a [Message<'a>]),
    /// A gap has no place of its own, so it has that of the frame before it.
    Gap(Position, Gap),
}

#[inline]
fn overhead(origin: Origin<'_>) -> usize {
    origin.channel.len() + origin.pattern.map_or(0, <[u8]>::len) + FRAME_OVERHEAD
}

/// Shows `visit` each run, after the position before it and the index of the batch's run that it is from.
/// Moves `position` past them all.
#[inline]
pub(super) fn for_each_run(
    batch: &Batch<'_>,
    position: &mut Position,
    mut visit: impl FnMut(Position, usize, &Run<'_>),
) {
    let mut list = Vec::new();
    for (index, (origin, events)) in batch.runs().enumerate() {
        let (overhead, rank) = (overhead(origin), if origin.pattern.is_some() { batch.rank(origin.token) } else { 0 });
        let mut messages = match events {
            Ok(messages) => messages,
            Err(gap) => {
                visit(*position, index, &Run { origin, events: Events::Gap(*position, gap), size: overhead });
                continue;
            }
        };
        let mut next = messages.next();
        while let Some(first) = next {
            let (mut size, mut timestamp) = (overhead + first.data.len(), first.timestamp);
            list.clear();
            list.push(first);
            next = messages.find(|message| {
                let is_full = size + overhead + message.data.len() > PAGE_BYTES;
                if !is_full {
                    (size, timestamp) = (size + overhead + message.data.len(), message.timestamp);
                    list.push(*message);
                }
                is_full
            });
            visit(*position, index, &Run { origin, events: Events::Messages(rank, &list), size });
            *position = Position { timestamp, rank }.max(*position);
        }
    }
}
