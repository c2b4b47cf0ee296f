//! Hands a reader's batches to C in whatever portions it asks for, with each gap on its own.

use super::descriptor::Descriptor;
use super::message::tmq_message;
use super::status::{Outcome, TMQ_CLOSED, TMQ_GAP, TMQ_OK, TMQ_TIMEOUT, tmq_status};
use crate::{Closer, Event, Kept, Message, Origin, Reader, Token, Topic};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::time::Duration;

/// A caller that takes one message at a time still reads the log this many at a time.
const READ_AHEAD: usize = 64;

pub(super) struct Inbox {
    reader: Reader,
    closer: Closer,
    /// What C has not had of the latest batch.
    rest: VecDeque<(Token, tmq_message)>,
    /// That batch's memory, once the reader may no longer hold it.
    kept: Option<Kept>,
    descriptor: Option<Descriptor>,
}

/// Puts `messages` in `out`, or in `rest` from where they cannot go there. Returns how many went to `out`.
#[inline(never)]
fn deliver<'a>(
    origin: Origin<'_>,
    mut messages: impl ExactSizeIterator<Item = Message<'a>>,
    out: &mut [MaybeUninit<tmq_message>],
    rest: &mut VecDeque<(Token, tmq_message)>,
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
    rest.extend(messages.map(|message| (origin.token, convert(message))));
    direct
}

impl Inbox {
    pub(super) fn new(reader: Reader) -> Self {
        Self { closer: reader.closer(), reader, rest: VecDeque::new(), kept: None, descriptor: None }
    }

    /// The reader, for any call but a receive.
    fn reader_keeping_batch(&mut self) -> &mut Reader {
        self.kept.get_or_insert_with(|| self.reader.keep_batch());
        &mut self.reader
    }

    pub(super) fn subscribe(&mut self, topic: Topic<'_>, since: u64) -> Outcome {
        self.reader_keeping_batch().subscribe(topic, since)?;
        self.update_descriptor();
        Ok(TMQ_OK)
    }

    pub(super) fn unsubscribe(&mut self, topic: Topic<'_>) -> tmq_status {
        if let Some(token) = self.reader.find(topic) {
            self.reader_keeping_batch().unsubscribe(token);
            self.rest.retain(|event| event.0 != token);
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
            self.kept = None;
            match self.reader.recv(out.len().max(READ_AHEAD), timeout) {
                Ok(batch) => {
                    for (origin, run) in batch.runs() {
                        match run {
                            Err(gap) => self.rest.push_back((origin.token, tmq_message::new(Event::Gap(origin, gap)))),
                            Ok(messages) => count += deliver(origin, messages, &mut out[count..], &mut self.rest),
                        }
                    }
                }
                Err(_) => status = TMQ_CLOSED,
            }
        }
        if status == TMQ_OK && count == 0 {
            (status, count) = self.take_rest(out);
        }
        if let (TMQ_TIMEOUT, Some(descriptor)) = (status, &mut self.descriptor) {
            descriptor.expect_edge();
        }
        self.update_descriptor();
        (status, count)
    }

    #[inline]
    fn take_rest(&mut self, out: &mut [MaybeUninit<tmq_message>]) -> (tmq_status, usize) {
        let messages = self.rest.iter().take(out.len()).take_while(|event| event.1.missed == 0).count();
        let (status, count) = match messages {
            0 if self.rest.is_empty() => (TMQ_TIMEOUT, 0),
            0 => (TMQ_GAP, 1),
            _ => (TMQ_OK, messages),
        };
        for slot in &mut out[..count] {
            self.rest.pop_front().map(|(_, message)| slot.write(message));
        }
        (status, count)
    }
}
