//! Takes one connection from its cursors to the live stream, with no seam.
//!
//! It has a reader of its own, and gets a page whenever its socket has taken the last. So a replay
//! costs no memory beyond a page, however slow it is. Once near the end, it joins the loop's shared
//! feeds, learns exactly where they begin, and reads on to there.

use super::client::Client;
use super::failure::Outcome;
use super::protocol::Encoding;
use crate::{Event, Gap, NOW, OLDEST, Reader, Timestamp, Token, Topic};
use foldhash::HashMap;

const PAGE_BYTES: usize = 128 << 10;
const EVENTS_PER_LOOK: usize = 256;

pub(super) struct Backlog {
    reader: Reader,
    /// Each channel's place in the order that they were added.
    places: HashMap<Token, usize>,
    added: usize,
}

/// The token in the origin of a replayed event of the channel that was added at `place`. No feed has it.
pub(super) fn replay_token(place: usize) -> Token {
    Token(!place)
}

impl Backlog {
    pub(super) fn new(client: &Client<'_>) -> Self {
        Self { reader: client.engine().reader(), places: HashMap::default(), added: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn has(&self, channel: &[u8]) -> bool {
        self.reader.find(channel).is_some()
    }

    /// Returns the cursor that it starts from. It must not have the channel already.
    pub(super) fn add(&mut self, client: &mut Client<'_>, channel: &[u8], since: Timestamp) -> Outcome<Timestamp> {
        client.admit(channel.into(), self.places.len())?;
        client.check_cursor(since)?;
        let token = self.reader.subscribe(channel, since)?;
        self.places.insert(token, self.added);
        self.added += 1;
        // Cursor 0 is a gap only while the engine remembers the channel, so it is no good for coming back with.
        Ok(if matches!(since, NOW | OLDEST) { self.reader.cursor(token).unwrap_or(1) } else { since })
    }

    pub(super) fn remove(&mut self, channel: &[u8]) {
        if let Some(token) = self.reader.find(channel) {
            self.reader.unsubscribe(token);
            self.places.remove(&token);
        }
    }

    /// Sends a page. Returns whether the connection is now live. If not, `Cue::Drained` will come.
    pub(super) fn advance(&mut self, client: &mut Client<'_>, encoding: Encoding) -> Outcome<bool> {
        let mut goal = client.engine().latest();
        while client.out.len() < PAGE_BYTES {
            if !self.send(client, encoding, goal, None) {
                if self.join(client, encoding)? {
                    return Ok(true);
                }
                goal = client.engine().latest();
            }
        }
        self.reader.release();
        client.await_drain();
        Ok(false)
    }

    /// Fails to join while a gap is waiting to be sent.
    fn join(&mut self, client: &mut Client<'_>, encoding: Encoding) -> Outcome<bool> {
        let tokens: Vec<_> = self.places.keys().copied().collect();
        let sent: Option<Vec<_>> = tokens.iter().map(|&token| self.reader.cursor(token)).collect();
        let Some(sent) = sent else { return Ok(false) };
        let channels = tokens.iter().filter_map(|&token| self.reader.topic(token));
        let starts = client.subscribe_after(&channels.zip(sent).collect::<Vec<(Topic<'_>, _)>>(), encoding)?;
        let last = starts.iter().copied().fold(0, u64::max);
        let ends = tokens.into_iter().zip(starts).collect();
        while self.send(client, encoding, last, Some(&ends)) {}
        Ok(true)
    }

    /// Sends one batch, less the messages after their channel's end. Returns false if it has sent all up to `goal`.
    fn send(
        &mut self,
        client: &mut Client<'_>,
        encoding: Encoding,
        goal: Timestamp,
        ends: Option<&HashMap<Token, Timestamp>>,
    ) -> bool {
        let Some(batch) = self.reader.recv_until(goal, EVENTS_PER_LOOK) else { return false };
        let mut sent = 0;
        for (mut origin, run) in batch.runs() {
            let end = ends.map_or(Timestamp::MAX, |ends| ends[&origin.token]);
            origin.token = replay_token(self.places[&origin.token]);
            match run {
                Ok(messages) => messages.for_each(|message| {
                    if message.timestamp <= end {
                        encoding.encode(Event::Message(origin, message), client.out);
                        sent += 1;
                    }
                }),
                Err(mut gap) => {
                    if gap.timestamp > end {
                        // The feed has what came after the end.
                        gap = Gap { timestamp: end, missed: None };
                    }
                    encoding.encode(Event::Gap(origin, gap), client.out);
                }
            }
        }
        client.counters().deliveries.add(sent);
        true
    }
}
