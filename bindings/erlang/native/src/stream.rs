//! A process's persistent subscriptions: one reader, and a credit that bounds its mailbox.
//!
//! The sender thread sends until the credit is spent. A helper process then watches the mailbox, and
//! renews the credit when there is room. Meanwhile the subscriber falls behind in the shared log.

use crate::helper_queue::Task;
use crate::nif_state::NifState;
use crate::sender_thread::{Job, SenderThread};
use crate::subscriber::Subscriber;
use crate::terms::{self, failure, microseconds};
use rustler::{Encoder, Env, NifResult, Term};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Wake;
use tmq::{Name, Reader, Timestamp, Topic};

/// The most messages in one turn, and so in one list.
const BATCH: usize = 256;
const CREDIT_SENDS: usize = 128;
const CREDIT_BYTES: usize = 4 << 20;

/// How a delivery names its channel.
pub(crate) enum Label {
    /// As the subscriber did, in the external term format.
    Term(Vec<u8>),
    /// A pattern's channels are strings if it was one.
    String,
    Binary,
}

impl Label {
    pub(crate) fn for_pattern(is_string: bool) -> Self {
        if is_string { Self::String } else { Self::Binary }
    }

    pub(crate) fn encode<'a>(&self, env: Env<'a>, channel: &[u8]) -> Term<'a> {
        match (self, str::from_utf8(channel)) {
            (Self::Term(encoded), _) => terms::decode(env, encoded),
            (Self::String, Ok(text)) => text.chars().map(u32::from).collect::<Vec<_>>().encode(env),
            _ => terms::binary(env, channel),
        }
    }
}

pub(crate) struct Stream {
    reader: Reader,
    labels: foldhash::HashMap<tmq::Token, Label>,
    /// What has been sent on the present credit.
    sends: usize,
    bytes: usize,
    /// Messages in its mailbox that are not ours, as last counted.
    foreign: usize,
}

impl Stream {
    pub(crate) fn leave(&mut self, topic: Topic<'_>) {
        if let Some(token) = self.reader.find(topic) {
            self.reader.unsubscribe(token);
            self.labels.remove(&token);
        }
    }

    fn is_spent(&self) -> bool {
        self.sends >= CREDIT_SENDS || self.bytes >= CREDIT_BYTES
    }
}

impl Wake for Subscriber {
    fn wake(self: Arc<Self>) {
        if !self.posted.swap(true, SeqCst) {
            let _ = self.jobs.send(Job::Serve(Arc::clone(&self)));
        }
    }
}

impl Subscriber {
    pub(crate) fn follow(
        self: &Arc<Self>,
        nif: &NifState,
        topic: Topic<'_>,
        since: Timestamp,
        label: Label,
    ) -> NifResult<()> {
        let mut stream = self.stream.lock();
        if self.waits.lock().is_some() {
            let new =
                || Stream { reader: nif.engine.reader(), labels: Default::default(), sends: 0, bytes: 0, foreign: 0 };
            let stream = stream.get_or_insert_with(new);
            stream.labels.entry(stream.reader.subscribe(topic, since).map_err(failure)?).or_insert(label);
            self.wake_by_ref();
        }
        Ok(())
    }

    pub(crate) fn resume(self: &Arc<Self>, foreign: usize) {
        if let Some(stream) = self.stream.lock().as_mut().filter(|stream| stream.is_spent()) {
            (stream.sends, stream.bytes, stream.foreign) = (0, 0, foreign);
            self.wake_by_ref();
        }
    }

    /// Has the helper look at its mailbox, if its credit is spent.
    pub(crate) fn ask_again(&self) {
        self.stream.lock().as_ref().inspect(|stream| self.ask_for_credit(stream));
    }

    fn ask_for_credit(&self, stream: &Stream) {
        if stream.is_spent() {
            let check =
                Task::Check { key: self.key.clone(), sent: stream.sends.min(CREDIT_SENDS), foreign: stream.foreign };
            let _ = self.jobs.send(Job::Task(self.key.lane(), check));
        }
    }

    /// Sends one batch. The lock is held throughout, which makes an unsubscribe final.
    pub(crate) fn serve(self: &Arc<Self>, sender: &mut SenderThread) {
        self.posted.store(false, SeqCst);
        let mut stream = self.stream.lock();
        let Some(stream) = stream.as_mut().filter(|stream| !stream.is_spent()) else { return };
        let batch = stream.reader.try_recv(BATCH);
        let (mut runs, mut messages) = (batch.runs().peekable(), Vec::with_capacity(batch.len()));
        while let Some((origin, run)) = runs.next() {
            let label = &stream.labels[&origin.token];
            let name = Name { namespace: origin.namespace, bytes: origin.channel };
            match run {
                Err(gap) => {
                    // A pattern's gap may name no channel.
                    if origin.pattern.is_none() {
                        sender.nif.last.advance(name, gap.timestamp);
                    }
                    sender.send(&self.key, |env, _| terms::gap(env, label.encode(env, name.bytes), gap));
                }
                Ok(run) => messages.extend(run),
            }
            let goes_on = runs.peek().is_some_and(|(next, run)| *next == origin && run.is_ok());
            if let (Some(last), false) = (messages.last().map(|last| last.timestamp), goes_on) {
                sender.nif.last.advance(name, last);
                stream.bytes += messages.iter().map(|message| message.data.len()).sum::<usize>();
                sender.send(&self.key, |env, decoded| {
                    (
                        label.encode(env, name.bytes),
                        microseconds(last),
                        decoded.list(env, messages.len(), messages.drain(..)),
                    )
                        .encode(env)
                });
            }
            stream.sends += usize::from(messages.is_empty());
        }
        drop(runs);
        if stream.is_spent() {
            stream.reader.release();
            self.ask_for_credit(stream);
        } else if !stream.reader.sleep(&Arc::clone(self).into()) {
            self.wake_by_ref();
        }
    }
}
