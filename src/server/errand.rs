//! One connection's publishes on their way through the backplane. It takes no input until they are back.

use super::backplane::entry::Batch;
use super::failure::Outcome;
use super::fanout::Order;
use super::protocol::Ack;
use crate::{Name, Receipt};

/// With no publish, it shows when this node has caught up with the backplane.
#[derive(Default)]
pub(super) struct Errand {
    /// Tells it from an earlier one of the same key.
    pub(super) number: u64,
    pub(super) batch: Batch,
    /// The session has put off a request until it is back.
    pub(super) is_awaited: bool,
    /// Of the batch, which is handed on.
    pub(super) size: usize,
    /// For each run of the batch: where in `replies` its acknowledgement goes, and for how many messages.
    pub(super) acks: Vec<(usize, Ack, usize)>,
    /// If the acknowledgements have a place among the replies: that place, and the replies that wait with them.
    pub(super) place: Option<Order>,
    pub(super) replies: Vec<u8>,
}

impl Errand {
    pub(super) fn add(&mut self, channel: Name<'_>, mark: u8, payloads: &[&[u8]], ack: Ack, offset: usize) {
        self.batch.add(channel, mark, payloads);
        self.acks.push((offset, ack, payloads.len()));
    }

    /// Writes the replies, with the acknowledgements in their places.
    pub(super) fn answer(&self, receipts: &Outcome<Vec<Receipt>>, is_open: bool, to: &mut Vec<u8>) {
        let mut written = 0;
        for (run, (offset, ack, count)) in self.acks.iter().enumerate() {
            to.extend_from_slice(&self.replies[std::mem::replace(&mut written, *offset)..*offset]);
            // Nothing may follow a WebSocket's closing frame.
            if is_open || !matches!(ack, Ack::WebSocket(_)) {
                ack.write(receipts.as_ref().map(|receipts| receipts[run]), *count, to);
            }
        }
        to.extend_from_slice(&self.replies[written..]);
    }
}
