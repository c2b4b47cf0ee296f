//! A reader's side of a channel that it follows by name.
//!
//! While the channel is light, the reader has a seat in its record and gets notices. They are only a
//! short cut: each message must have the next sequence number, and otherwise the channel itself is read.
//! While the channel is heavy, a source follows its log and the notices are dropped.
#![allow(unsafe_code)]

use super::unread::Entry;
use super::{Following, NAMES_BELL, Reader, Terms, source_bell};
use crate::engine::channel::{Channel, Head, Held, Seat};
use crate::engine::inbox::{Inbox, Key};
use crate::engine::log::Position;
use crate::engine::sync::SeqCst;
use crate::engine::{Name, Result, Timestamp, Token};
use crossbeam_epoch::Guard;
use std::sync::Arc;

pub(super) struct Named {
    pub(super) channel: Held,
    /// Messages of the channel that it has had, and the last one's timestamp. A source has them instead.
    pub(super) sequence: u64,
    pub(super) previous: Timestamp,
    pub(super) rank: u32,
    pub(super) weight: u32,
    source: u32,
    /// Without a seat, it holds the channel heavy.
    is_seated: bool,
}

const NO_SOURCE: u32 = u32::MAX;

impl Named {
    #[inline(always)]
    pub(super) fn source(&self) -> Option<usize> {
        (self.source != NO_SOURCE).then_some(self.source as usize)
    }
}

/// A reader's inbox for its channels. It outlives every thread that can have found it in a seat.
pub(super) struct SeatedInbox(Arc<Inbox>);

impl std::ops::Deref for SeatedInbox {
    type Target = Inbox;

    fn deref(&self) -> &Inbox {
        &self.0
    }
}

impl Drop for SeatedInbox {
    fn drop(&mut self) {
        let count = Arc::clone(&self.0);
        crossbeam_epoch::pin().defer(move || drop(count));
    }
}

impl Reader {
    pub(super) fn token_of(&self, channel: &Channel, guard: &Guard) -> Option<Token> {
        let inbox: &Inbox = self.inbox.as_ref()?;
        let seat = channel.readers.iter(guard).find(|seat| std::ptr::eq(seat.inbox, inbox));
        seat.map(|seat| Token(seat.key.token as usize)).or_else(|| self.unseated.get(&channel.address()).copied())
    }

    pub(super) fn add_channel(&mut self, name: Name<'_>, since: Timestamp, terms: Terms) -> Result<Token> {
        let (shared, guard) = (self.engine.shared(), &crossbeam_epoch::pin());
        let channel = shared.hold(name, shared.directory.hash(name))?;
        if let Some(token) = self.token_of(&channel, guard) {
            shared.release(channel);
            return Ok(token);
        }
        let (token, key) = self.next_key(false);
        let shared = self.engine.shared();
        let inbox = self.inbox.get_or_insert_with(|| SeatedInbox(Arc::new(Inbox::new(self.bells.bell(NAMES_BELL)))));
        // The seat comes before the look at the channel, and a push's append before its look at the seats.
        // SAFETY: `remove_channel` leaves the seat, at the latest before the reader's fields are dropped.
        let is_seated = unsafe { channel.readers.join(Seat { inbox, key }, guard) };
        if !is_seated {
            if let Err(error) = shared.hold_heavy(&channel, guard) {
                shared.release(channel);
                return Err(error);
            }
            self.unseated.insert(channel.address(), token);
        }
        // A reader of one channel makes no fences, and a push that is under way must not land behind what it has had.
        shared.fence(&channel, self.delivered, guard);
        let mut position = shared.start_within(&channel, since, terms.reach);
        self.gaps.extend(position.take_gap().map(|gap| (token, gap)));
        shared.reweigh(&channel, 0, terms.weight);
        let (sequence, previous) = (position.sequence(), position.previous());
        let named =
            Named { channel, sequence, previous, rank: key.rank, weight: terms.weight, source: NO_SOURCE, is_seated };
        self.subscriptions.insert(Following::Channel(named));
        self.read_channel(token, 0, position, guard);
        Ok(token)
    }

    pub(super) fn remove_channel(&mut self, token: Token, named: Named) {
        let (shared, guard) = (self.engine.shared(), &crossbeam_epoch::pin());
        let source = named.source().map(|source| self.sources.remove(source));
        if let Some(inbox) = self.inbox.as_ref().filter(|_| named.is_seated) {
            named.channel.readers.leave(inbox, guard);
            inbox.promoted.get().inspect(|promoted| _ = promoted.remove(&(token.0 as u32)));
        } else if let Some(source) = source {
            self.unseated.remove(&named.channel.address());
            shared.release_heavy(&source.heavy);
        }
        shared.reweigh(&named.channel, named.weight, 0);
        shared.release(named.channel);
    }

    /// Looks at the channel itself. It notes what is lost, and follows the log if there is one. Otherwise it
    /// takes the unread messages that are later than `known`.
    pub(super) fn look_at_channel(&mut self, token: Token, known: Timestamp, guard: &Guard) {
        let Some(Following::Channel(named)) = self.subscriptions.get(token.0) else { return };
        match named.source() {
            Some(source) => self.sources.rang(source),
            None => self.read_channel(token, known, Position::at(named.sequence, named.previous), guard),
        }
    }

    fn read_channel(&mut self, token: Token, known: Timestamp, mut position: Position, guard: &Guard) {
        let (shared, Following::Channel(named)) = (self.engine.shared(), &mut self.subscriptions[token.0]) else {
            return;
        };
        let key = Key { token: token.0 as u32, rank: named.rank };
        'again: loop {
            let chain = match shared.open_head(&named.channel, guard) {
                Head::Light(chain) => chain,
                Head::Heavy(heavy) => {
                    let bell = self.bells.bell(source_bell(self.sources.all.vacant_key()));
                    named.source = self.sources.add(shared, Arc::clone(&heavy), key, position, bell) as u32;
                    return;
                }
                Head::Closed => unreachable!("a held channel does not close"),
            };
            position.pass_lost(chain.gone.sequence, chain.gone.time);
            self.gaps.extend(position.take_gap().map(|gap| (token, gap)));
            (named.sequence, named.previous) = (position.sequence(), position.previous());
            let unread = if chain.floor() > known { (chain.end() - named.sequence) as usize } else { 0 };
            for leased in shared.light.newest_first(&chain).take(unread) {
                let Some(leased) = leased else { continue 'again };
                let timestamp = leased.get().message.timestamp;
                if timestamp <= known {
                    break;
                }
                self.bells.sleeper.progress.hold_from(timestamp);
                self.unread.arrived.push(Entry { timestamp, key, link: leased.link });
            }
            return;
        }
    }

    /// Takes what pushers have left in the inbox.
    pub(super) fn open_inbox(&mut self, guard: &Guard) {
        let Some(inbox) = self.inbox.as_ref().map(|inbox| Arc::clone(&inbox.0)) else { return };
        let is_whole = self.collect(&inbox) & (inbox.take_loss() == 0);
        for entry in inbox.promoted.get().into_iter().flat_map(|promoted| promoted.iter()) {
            let token = Token(*entry.key() as usize);
            // Before striking it off, so that the log is never unawaited, and after, for a later promotion.
            self.look_at_channel(token, Timestamp::MAX, guard);
            entry.remove();
            crate::engine::sync::fence(SeqCst);
            self.look_at_channel(token, Timestamp::MAX, guard);
        }
        if !is_whole {
            self.unread.forget(|key| !super::is_for_pattern(key));
            let tokens: Vec<_> = self.subscriptions.iter().map(|(token, _)| Token(token)).collect();
            tokens.into_iter().for_each(|token| self.look_at_channel(token, 0, guard));
        }
    }

    /// Goes back to notices, after the channel's log has closed.
    pub(super) fn leave_log(&mut self, token: Token, source: usize, guard: &Guard) {
        if let Following::Channel(named) = &mut self.subscriptions[token.0] {
            let position = &self.sources.all[source].position;
            (named.sequence, named.previous, named.source) = (position.sequence(), position.previous(), NO_SOURCE);
            self.look_at_channel(token, 0, guard);
        }
    }

    /// How many of a channel's messages it has had, and the last one's timestamp. `None` while its log has a gap.
    pub(super) fn position(&self, named: &Named) -> Option<(u64, Timestamp)> {
        match named.source().map(|source| &self.sources.all[source].position) {
            Some(position) => (!position.has_gap()).then(|| (position.sequence(), position.previous())),
            None => Some((named.sequence, named.previous)),
        }
    }
}
