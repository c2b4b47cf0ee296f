//! Replies, and their order among the messages.

use super::outbox::Piece;
use super::page::PAGE_BYTES;
use super::position::Position;
use super::replay::REPLAY_BYTES;
use super::subscriber::Source;
use super::{Body, Delivery};
use crate::Timestamp;

impl Delivery {
    /// Adds `reply`, which it empties, to a connection's outbox.
    #[inline]
    pub(crate) fn reply(&mut self, key: usize, reply: &mut Vec<u8>) {
        let subscriber = &mut self.subscribers[key];
        if subscriber.is_cut_off { reply.clear() } else { subscriber.outbox.add_reply(reply) }
    }

    /// Adds a part of a reply that others may share.
    pub(crate) fn reply_with(&mut self, key: usize, body: Body) {
        self.add_to_reply(key, Piece::Shared(body.page, body.bytes));
    }

    /// Keeps the place of a reply. The connection is sent nothing after it until it is [filled](Self::fill).
    pub(crate) fn reserve(&mut self, key: usize, number: u64) {
        self.add_to_reply(key, Piece::Reserved(number));
    }

    fn add_to_reply(&mut self, key: usize, piece: Piece) {
        if !self.subscribers[key].is_cut_off {
            self.subscribers[key].outbox.push(piece);
        }
    }

    /// Empties `reply`.
    pub(crate) fn fill(&mut self, key: usize, number: u64, reply: &mut Vec<u8>) {
        self.subscribers[key].outbox.fill(number, reply);
        self.reschedule(key);
    }

    /// Until [`end_reply`](Self::end_reply), frames that are committed wait behind all of the connection's replies.
    pub(crate) fn begin_reply(&mut self, key: usize) {
        self.open_reply = Some((key, Vec::new()));
    }

    pub(crate) fn end_reply(&mut self) {
        if let Some((key, pieces)) = self.open_reply.take() {
            pieces.into_iter().for_each(|piece| self.subscribers[key].outbox.push(piece));
        }
    }

    /// Whether a connection has live frames that are not committed.
    #[inline]
    pub(crate) fn has_live_frames(&self, key: usize) -> bool {
        matches!(self.subscribers[key].source, Source::Live(_))
    }

    /// Puts all that has been encoded before a connection's next reply, unless that is too much.
    /// Returns the cursor that the connection has then come to, for all of its topics.
    pub(crate) fn commit(&mut self, key: usize) -> Option<Timestamp> {
        let subscriber = &self.subscribers[key];
        let most = self.limits.burst.min(if subscriber.is_blocked { PAGE_BYTES } else { usize::MAX });
        match subscriber.source {
            Source::Live(_) if subscriber.outbox.bytes() + subscriber.lag(&self.views) <= most => {
                self.commit_frames(key)
            }
            Source::Live(_) | Source::History(_) => return None,
            Source::None | Source::CaughtUp(_) => {}
        }
        // Between the frames of one message, no cursor is exact.
        self.has_encoded(self.position.timestamp).then_some(self.position.timestamp)
    }

    /// Commits a share of a subscriber's frames, however far behind it is. A connection that always has a reply
    /// pending would otherwise never get to them.
    pub(crate) fn commit_some(&mut self, key: usize) {
        let subscriber = &mut self.subscribers[key];
        if subscriber.is_blocked || subscriber.expects_more || subscriber.outbox.bytes() > REPLAY_BYTES {
            return;
        }
        if subscriber.replay().is_some_and(|replay| replay.place.is_none()) {
            self.continue_replay(key);
        }
        self.settle(key);
        self.try_to_go_live(key);
    }

    /// Whether all of a connection's messages up to `cursor` come before its next reply.
    pub(crate) fn has_sent(&self, key: usize, cursor: Timestamp) -> bool {
        let subscriber = &self.subscribers[key];
        match &subscriber.source {
            Source::None => true,
            Source::CaughtUp(_) => self.has_encoded(cursor),
            Source::History(replay) if !replay.has_read => false,
            Source::Live(_) | Source::History(_) => subscriber.progress.position() >= Position::after(cursor),
        }
    }

    /// Moves all of a subscriber's encoded frames into its outbox.
    pub(crate) fn commit_frames(&mut self, key: usize) {
        let Some((feed, place)) = self.subscribers[key].frames(&self.views) else { return };
        let pieces = feed.unread(place).map(|(page, range)| Piece::Shared(page.clone(), range));
        let (pieces, bytes) = (Vec::from_iter(pieces), feed.lag(place));
        self.pass_frames(key, bytes);
        match &mut self.open_reply {
            Some((own, later)) if *own == key => later.extend(pieces),
            _ => pieces.into_iter().for_each(|piece| self.subscribers[key].outbox.push(piece)),
        }
    }

    /// Bytes in a connection's outbox.
    #[inline]
    pub(crate) fn outbox_bytes(&self, key: usize) -> usize {
        self.subscribers[key].outbox.bytes()
    }
}
