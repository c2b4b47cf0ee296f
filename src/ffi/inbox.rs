//! Hands a reader's batches to C in whatever portions it asks for, with each gap on its own.

use super::descriptor::Descriptor;
use super::message::tmq_message;
use super::status::{Outcome, TMQ_CAUGHT_UP, TMQ_CLOSED, TMQ_GAP, TMQ_OK, TMQ_TIMEOUT, tmq_status};
use crate::{Batch, Closer, Event, Kept, Message, Origin, Reader, Timestamp, Token, Topic};
use std::collections::{HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::Duration;

/// A caller that takes one message at a time still reads the log this many at a time.
const READ_AHEAD: usize = 64;

pub(super) struct Inbox {
    reader: Reader,
    closer: Closer,
    /// What has been read ahead of C.
    rest: VecDeque<Unread>,
    /// The number of the latest batch.
    batch: u64,
    /// That batch's memory, once the reader may no longer hold it.
    kept: Option<Kept>,
    /// The memory of earlier batches that `rest` points to, by their numbers.
    kept_earlier: Vec<(u64, Kept)>,
    /// The timestamp of the last message that C has had.
    handed: Timestamp,
    /// A topic was added since `rest` was last empty, so the reader may have earlier messages than `rest`.
    has_new_topic: bool,
    descriptor: Option<Descriptor>,
}

struct Unread {
    token: Token,
    batch: u64,
    event: tmq_message,
}

impl Unread {
    /// A message's timestamp. A gap is due at once.
    fn due_at(&self) -> Timestamp {
        if self.event.missed == 0 { self.event.timestamp } else { 0 }
    }
}

/// Puts `messages` in `out`, or in `rest` from where they cannot go there. Returns how many went to `out`.
#[inline(never)]
fn deliver<'a>(
    origin: Origin<'_>,
    mut messages: impl ExactSizeIterator<Item = Message<'a>>,
    out: &mut [MaybeUninit<tmq_message>],
    rest: &mut VecDeque<Unread>,
    batch: u64,
) -> usize {
    let blank = tmq_message::new(Event::Message(origin, Message { timestamp: 0, data: &[], mark: 0 }));
    let convert = |Message { timestamp, data, mark }| tmq_message {
        data: data.as_ptr().cast(),
        len: data.len(),
        timestamp,
        mark,
        ..blank
    };
    if rest.is_empty() && messages.len() <= out.len() {
        // The usual case, in a form that compiles to a tight loop.
        return messages.fold(0, |count, message| {
            out[count].write(convert(message));
            count + 1
        });
    }
    let direct = if rest.is_empty() { out.len() } else { 0 };
    out[..direct].iter_mut().zip(&mut messages).for_each(|(slot, message)| _ = slot.write(convert(message)));
    rest.extend(messages.map(|message| Unread { token: origin.token, batch, event: convert(message) }));
    direct
}

/// `deliver` for a whole batch, which has the number `batch`.
#[inline]
fn deliver_all(
    events: &Batch<'_>,
    out: &mut [MaybeUninit<tmq_message>],
    rest: &mut VecDeque<Unread>,
    batch: u64,
) -> usize {
    let mut count = 0;
    for (origin, run) in events.runs() {
        match run {
            Err(gap) => {
                rest.push_back(Unread { token: origin.token, batch, event: tmq_message::new(Event::Gap(origin, gap)) })
            }
            Ok(messages) => count += deliver(origin, messages, &mut out[count..], rest, batch),
        }
    }
    count
}

impl Inbox {
    pub(super) fn new(reader: Reader) -> Self {
        Self {
            closer: reader.closer(),
            reader,
            rest: VecDeque::new(),
            batch: 0,
            kept: None,
            kept_earlier: Vec::new(),
            handed: 0,
            has_new_topic: false,
            descriptor: None,
        }
    }

    /// The reader, for any call but a receive.
    fn reader_keeping_batch(&mut self) -> &mut Reader {
        self.kept.get_or_insert_with(|| self.reader.keep_batch());
        &mut self.reader
    }

    pub(super) fn subscribe(&mut self, topic: Topic<'_>, since: u64) -> Outcome {
        self.reader_keeping_batch().subscribe(topic, since)?;
        self.has_new_topic = true;
        self.update_descriptor();
        Ok(TMQ_OK)
    }

    pub(super) fn unsubscribe(&mut self, topic: Topic<'_>) -> tmq_status {
        if let Some(token) = self.reader.find(topic) {
            self.reader_keeping_batch().unsubscribe(token);
            self.rest.retain(|unread| unread.token != token);
            self.update_descriptor();
        }
        TMQ_OK
    }

    pub(super) fn descriptor(&mut self) -> Outcome<RawFd> {
        let descriptor = self.descriptor.take().map_or_else(Descriptor::new, Ok)?;
        let raw = self.descriptor.insert(descriptor).raw();
        self.update_descriptor();
        Ok(raw)
    }

    #[inline]
    fn update_descriptor(&mut self) {
        let Some(mut descriptor) = self.descriptor.take() else { return };
        if self.rest.is_empty() {
            descriptor.follow(self.reader_keeping_batch())
        } else {
            descriptor.raise()
        }
        self.descriptor = Some(descriptor);
    }

    /// After all that C has had, and before the rest.
    pub(super) fn cursor(&mut self) -> Option<Timestamp> {
        let after_rest = self.reader_keeping_batch().resume_cursor();
        self.update_descriptor();
        let Some(next) = self.rest.iter().map(Unread::due_at).min() else { return after_rest };
        let before_rest = next.checked_sub(1).filter(|_| next != self.handed)?;
        Some(if self.has_new_topic { after_rest?.min(before_rest) } else { before_rest })
    }

    /// Fills the start of `out`, which is not empty. Returns how much.
    #[inline]
    pub(super) fn receive(
        &mut self,
        out: &mut [MaybeUninit<tmq_message>],
        timeout: Option<Duration>,
    ) -> (tmq_status, usize) {
        let (mut status, mut count) = (TMQ_OK, 0);
        if self.closer.is_closed() {
            status = TMQ_CLOSED;
        } else if self.rest.is_empty() {
            self.begin_batch();
            match self.reader.recv(out.len().max(READ_AHEAD), timeout) {
                Ok(events) => count = deliver_all(&events, out, &mut self.rest, self.batch),
                Err(_) => status = TMQ_CLOSED,
            }
        }
        if status == TMQ_OK && count == 0 {
            (status, count) = self.take_rest(out);
        }
        self.finish_receive(out, status, count)
    }

    /// Like `receive`, for what is no later than `cursor`.
    pub(super) fn receive_until(
        &mut self,
        out: &mut [MaybeUninit<tmq_message>],
        cursor: Timestamp,
    ) -> (tmq_status, usize) {
        let (status, count) = loop {
            if self.closer.is_closed() {
                break (TMQ_CLOSED, 0);
            }
            let due = self.bring_forward(cursor, out.len());
            if due > 0 {
                break self.take_rest(&mut out[..due]);
            }
            self.begin_batch();
            let Some(events) = self.reader.recv_until(cursor, out.len().max(READ_AHEAD)) else {
                break (TMQ_CAUGHT_UP, 0);
            };
            let count = deliver_all(&events, out, &mut self.rest, self.batch);
            if count > 0 {
                break (TMQ_OK, count);
            }
        };
        self.finish_receive(out, status, count)
    }

    /// Has `rest` begin with what is due by `cursor`, in each topic's order. Returns how much, up to `limit`.
    fn bring_forward(&mut self, cursor: Timestamp, limit: usize) -> usize {
        let due = self.rest.iter().take(limit).take_while(|unread| unread.due_at() <= cursor).count();
        if due > 0 {
            return due;
        }
        let mut waiting = HashSet::new();
        let (due, later): (VecDeque<_>, VecDeque<_>) = self.rest.drain(..).partition(|unread| {
            if unread.due_at() > cursor {
                waiting.insert(unread.token);
            }
            !waiting.contains(&unread.token)
        });
        let count = due.len().min(limit);
        self.rest.extend(due.into_iter().chain(later));
        count
    }

    /// Lets go of the batches that C has had all of, before the reader makes another.
    #[inline]
    fn begin_batch(&mut self) {
        let kept = self.kept.take();
        if self.rest.is_empty() {
            self.kept_earlier.clear();
            self.has_new_topic = false;
        } else {
            self.kept_earlier.push((self.batch, kept.unwrap_or_else(|| self.reader.keep_batch())));
            self.kept_earlier.retain(|(batch, _)| self.rest.iter().any(|unread| unread.batch == *batch));
        }
        self.batch += 1;
    }

    #[inline]
    fn finish_receive(
        &mut self,
        out: &[MaybeUninit<tmq_message>],
        status: tmq_status,
        count: usize,
    ) -> (tmq_status, usize) {
        match (status, &mut self.descriptor) {
            // SAFETY: with this status, `count` is at least 1 and so many messages have been written.
            (TMQ_OK, _) => self.handed = unsafe { out[count - 1].assume_init_ref() }.timestamp,
            (TMQ_TIMEOUT, Some(descriptor)) => descriptor.expect_edge(),
            _ => {}
        }
        self.update_descriptor();
        (status, count)
    }

    #[inline]
    fn take_rest(&mut self, out: &mut [MaybeUninit<tmq_message>]) -> (tmq_status, usize) {
        let messages = self.rest.iter().take(out.len()).take_while(|unread| unread.event.missed == 0).count();
        let (status, count) = match messages {
            0 if self.rest.is_empty() => (TMQ_TIMEOUT, 0),
            0 => (TMQ_GAP, 1),
            _ => (TMQ_OK, messages),
        };
        for slot in &mut out[..count] {
            self.rest.pop_front().map(|unread| slot.write(unread.event));
        }
        (status, count)
    }
}
