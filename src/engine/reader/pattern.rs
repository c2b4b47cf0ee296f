//! A reader's side of a pattern: taking up the channels that are introduced to it.

use super::{Following, Reader, pattern_bell, source_bell};
use crate::engine::callback::Callback;
use crate::engine::channel::Channel;
use crate::engine::patterns::Pattern;
use crate::engine::sync::SeqCst;
use crate::engine::{Gap, NOW, Namespace, OLDEST, Timestamp, Token, glob};
use foldhash::HashMap;
use std::sync::{Arc, Weak};

pub(super) struct FollowedPattern {
    pub(super) pattern: Arc<Pattern>,
    /// Every channel is read from after this.
    since: Timestamp,
    /// What was too old to replay when it subscribed.
    cutoff: Timestamp,
    /// Its sources, by channel id.
    pub(super) sources: HashMap<u64, usize>,
}

impl Reader {
    pub(crate) fn add_pattern(&mut self, glob: &[u8], asked: Timestamp, callback: Option<Weak<Callback>>) -> Token {
        let shared = self.engine.shared();
        let token = Token(self.subscriptions.vacant_key());
        self.patterns += 1;
        let pattern = shared.patterns.add(glob, self.bells.bell(pattern_bell(token)), callback);
        // A push that is later than this has yet to look at the patterns, or raised the timeline.
        let now = shared.timeline.latest();
        shared.timeline.raise(now);
        let (mut since, mut cutoff) = (now, 0);
        let all_kept = asked == OLDEST || (asked > now && asked != NOW);
        if asked != NOW {
            cutoff = shared.replay_cutoff().min(now);
            since = if all_kept { cutoff.max(1) } else { asked };
            let matches =
                |channel: &Channel| channel.namespace == Namespace::Plain && glob::matches(glob, &channel.name);
            for channel in shared.directory.filter(matches) {
                channel.matches.update(std::slice::from_ref(&pattern));
                pattern.introduce(&channel);
            }
            // After the search, which misses a channel only if that has been forgotten.
            let may_be_forgotten = asked < shared.directory.forgotten_anywhere();
            // Another thread's push may have landed, in another channel, just behind the cursor.
            let may_be_overtaken = shared.counters.pushed.by_several_threads();
            if asked > now || (asked != OLDEST && (may_be_forgotten || may_be_overtaken)) {
                self.notices.push((token, Gap { timestamp: since, missed: None }));
            }
        }
        self.subscriptions.insert(Following::Pattern(FollowedPattern {
            pattern,
            since,
            cutoff,
            sources: HashMap::default(),
        }));
        if all_kept {
            self.take_up(token, true);
        }
        token
    }

    /// Follows the channels that have been introduced. If `as_kept`, what they lost before is no gap.
    pub(super) fn take_up(&mut self, token: Token, as_kept: bool) {
        let shared = self.engine.shared();
        let Some(Following::Pattern(followed)) = self.subscriptions.get_mut(token.0) else { return };
        let mut next = followed.pattern.introduced.at_or_after(&0);
        while let Some(entry) = next {
            let channel = entry.value();
            let is_new = !followed.sources.contains_key(&channel.id);
            if is_new {
                let since = if as_kept { OLDEST } else { followed.since };
                let cursor = shared.resume(channel, since, followed.cutoff);
                let bell = self.bells.bell(source_bell(self.sources.all.vacant_key()));
                followed.sources.insert(channel.id, self.sources.add(Arc::clone(channel), token, cursor, bell, true));
            }
            // If the channel withdrew first, the pattern hears of the loss. Once is enough.
            if !entry.remove() && is_new {
                followed.sources.remove(&channel.id).map(|source| self.sources.remove(source));
            }
            next = entry.next();
        }
        let lost = followed.pattern.lost.swap(0, SeqCst);
        if lost > followed.since {
            self.notices.push((token, Gap { timestamp: followed.since, missed: None }));
        }
    }

    /// Forgets the sources whose channels have retired.
    pub(super) fn drop_finished(&mut self) {
        while let Some(key) = self.sources.finished.pop() {
            if self.sources.is_finished(key) {
                let source = self.sources.remove(key);
                if let Following::Pattern(followed) = &mut self.subscriptions[source.token.0] {
                    followed.sources.remove(&source.channel.id);
                }
            }
        }
    }
}
