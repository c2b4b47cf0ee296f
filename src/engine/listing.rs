//! Lists of channels.

use super::channel::{Channel, Head};
use super::history::History;
use super::light::{Chunk, Entry, Light};
use super::shared::Shared;
use super::sync::Relaxed;
use super::{Engine, Name, Namespace};
use crossbeam_epoch::Guard;
use std::cmp::Reverse;

/// A channel, as [`Engine::channels`] lists it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelInfo {
    /// Where the name lives.
    pub namespace: Namespace,
    /// The name.
    pub name: Box<[u8]>,
    /// Subscriptions to it by name.
    pub subscribers: usize,
    /// Messages in memory.
    pub messages: u64,
    /// Messages pushed since it last came into being.
    pub pushed: u64,
    /// Bytes that it counts against `max_memory`.
    pub bytes: usize,
}

impl Shared {
    fn describe(&self, channel: &Channel, guard: &Guard) -> Option<ChannelInfo> {
        let name = channel.name();
        let (first, pushed, bytes) = match channel.head(guard) {
            Head::Closed => return None,
            Head::Heavy(heavy) => (heavy.log.head().first(), heavy.log.tail().1.sequence, History::footprint(&heavy)),
            Head::Light(chain) => {
                let messages = self.light.newest_first(&chain).map_while(|leased| leased);
                let sizes = messages.map(|leased| Light::size(name, leased.get().message.data.len()));
                (chain.gone.sequence, chain.end(), sizes.sum::<usize>() + chain.len().min(1) * channel.bytes())
            }
        };
        let (namespace, name, subscribers) = (name.namespace, name.bytes.into(), channel.subscribers());
        Some(ChannelInfo { namespace, name, subscribers, messages: pushed - first, pushed, bytes })
    }

    /// The light channels whose newest message is in `chunk`, the heaviest first.
    fn ending_in(&self, chunk: &Chunk) -> Vec<ChannelInfo> {
        let describe = |(link, entry)| {
            let (Entry::Message(stored), guard) = (entry, &crossbeam_epoch::pin()) else { return None };
            let (channel, head) = self.directory.find(stored.name, self.directory.hash(stored.name), guard)?;
            matches!(head, Head::Light(chain) if chain.newest() == link && chain.len() > 0)
                .then(|| self.describe(channel, guard))?
        };
        let mut channels: Vec<_> = chunk.entries(0).filter_map(describe).collect();
        channels.sort_by_key(|channel| Reverse(channel.bytes));
        channels
    }
}

impl Engine {
    /// Shows `visit` each channel that has a subscriber by name.
    pub fn for_each_subscribed(&self, mut visit: impl FnMut(Name<'_>)) {
        // Copied first, because the caller's code must not run while this thread is pinned.
        let (mut bytes, mut names) = (Vec::new(), Vec::new());
        self.shared().directory.for_each_subscribed(|channel| {
            names.push((channel.name().namespace, bytes.len()..bytes.len() + channel.name().bytes.len()));
            bytes.extend_from_slice(channel.name().bytes);
        });
        names.into_iter().for_each(|(namespace, range)| visit(Name { namespace, bytes: &bytes[range] }));
    }

    /// How many channels of a namespace have a subscriber by name. It takes constant time.
    pub fn subscribed_channels(&self, namespace: Namespace) -> usize {
        (self.shared().counters.subscribed[namespace as usize].load(Relaxed) as i64).max(0) as usize
    }

    /// Every channel that has history, a handle or a subscriber, in no order.
    pub fn channels(&self) -> Vec<ChannelInfo> {
        let mut channels = Vec::new();
        self.shared().directory.for_each(|channel, guard| channels.extend(self.shared().describe(channel, guard)));
        channels
    }

    /// The channels that have history: the heavy ones, roughly from the most bytes to the least, and then
    /// the light ones, roughly from the most recent. Each costs little.
    pub fn heaviest(&self) -> impl Iterator<Item = ChannelInfo> {
        let shared = self.shared();
        let heavy =
            std::iter::successors(shared.history.heaviest(u64::MAX), |(rank, _)| shared.history.heaviest(rank - 1));
        let heavy = heavy.filter_map(|(_, heavy)| {
            let guard = &crossbeam_epoch::pin();
            shared.describe(shared.channel_of(&heavy, guard)?, guard)
        });
        heavy.chain(shared.light.newest_chunks().flat_map(|chunk| shared.ending_in(&chunk)))
    }
}
