//! Publishing, and the receipts.

use super::{Answer, Request, Session};
use crate::server::failure::{Failure, Outcome};
use crate::server::sequencer::{Batch, time_for};
use crate::{Name, Push, Receipt};

/// How a protocol tells a publisher the outcome of one message.
pub(crate) trait Acknowledge: 'static {
    fn write(&self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>);
}

/// For a publisher that cannot be told, or has asked not to be.
impl Acknowledge for () {
    fn write(&self, outcome: Result<Receipt, &Failure>, _: &mut Vec<u8>) {
        if let Err(failure) = outcome {
            log_limited!(Warn, "a publish that takes no reply has failed: {failure}");
        }
    }
}

/// Publishes whose receipts come later. The replies that are written meanwhile wait with them.
#[derive(Default)]
pub(super) struct PendingPublish {
    batch: Batch,
    /// Where in those replies some acknowledgements go, how to write them, and for how many runs of the batch.
    acks: Vec<(usize, Box<dyn Acknowledge>, usize)>,
    /// How many messages each run has.
    counts: Vec<usize>,
}

impl Session<'_> {
    /// Publishes one message, and has `ack` tell the outcome.
    pub(crate) fn publish(&mut self, channel: Name<'_>, mark: u8, payload: &[u8], ack: impl Acknowledge + Clone) {
        self.publish_each(&[Push { channel, payloads: &[payload] }], mark, ack);
    }

    /// Publishes in order, and has `ack` tell the outcome of each message.
    #[inline]
    pub(crate) fn publish_each(&mut self, mut pushes: &[Push<'_, &[u8]>], mark: u8, ack: impl Acknowledge + Clone) {
        // Its own messages must come before the reply to its next request.
        self.peer.input_time = None;
        while !pushes.is_empty() {
            let check = |(index, push): (usize, &Push<'_, &[u8]>)| {
                let longest = push.payloads.iter().map(|payload| payload.len()).max().unwrap_or(0);
                self.check_publish(push.channel, longest).err().map(|failure| (index, failure))
            };
            let refused = pushes.iter().enumerate().find_map(check);
            let allowed;
            (allowed, pushes) = pushes.split_at(refused.as_ref().map_or(pushes.len(), |refused| refused.0));
            self.sequence(allowed, mark, &ack);
            if let Some(((_, failure), push)) = refused.zip(pushes.split_off_first()) {
                push.payloads.iter().for_each(|_| ack.write(Err(&failure), self.out));
            }
        }
    }

    #[inline]
    fn sequence(&mut self, pushes: &[Push<'_, &[u8]>], mark: u8, ack: &(impl Acknowledge + Clone)) {
        let (sequencer, unused) = (&self.services.sequencer, &mut Batch::default());
        if sequencer.is_remote() && !pushes.is_empty() {
            if self.publishes.is_none() {
                // Earlier replies and messages need not wait for the backplane.
                self.flush();
                self.delivery.commit_some(self.key);
            }
            let pending = self.publishes.get_or_insert_default();
            pending.acks.push((self.out.len(), Box::new(ack.clone()), pushes.len()));
            pending.counts.extend(pushes.iter().map(|push| push.payloads.len()));
        }
        let batch = self.publishes.as_mut().map_or(unused, |pending| &mut pending.batch);
        sequencer.publish(pushes, mark, (&mut self.turn.load, batch), |push, outcome| {
            push.payloads.iter().for_each(|_| ack.write(outcome.as_ref().copied(), self.out))
        });
    }

    pub(super) fn submit(&mut self, PendingPublish { batch, acks, counts }: PendingPublish) {
        let (replies, size) = (self.out.split_off(0), batch.size());
        let held = size + replies.len();
        let finish = move |_: &mut _, answer: Answer, to: &mut Vec<u8>| {
            let (receipts, mut runs, mut written): (Outcome<_>, _, _) =
                (answer.receipts(), counts.into_iter().enumerate(), 0);
            for (offset, ack, run_count) in acks {
                to.extend_from_slice(&replies[std::mem::replace(&mut written, offset)..offset]);
                for (run, count) in runs.by_ref().take(run_count) {
                    (0..count).for_each(|_| ack.write(receipts.as_ref().map(|receipts| receipts[run]), to));
                }
            }
            to.extend_from_slice(&replies[written..]);
        };
        self.defer(Request::Publish(batch), time_for(size), held, Box::new(finish));
    }
}
