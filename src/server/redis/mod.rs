//! The Redis protocol, as far as publish and subscribe need it, and the commands for replay.

mod clients;
mod commands;
mod encode;
mod handshake;
mod info;
mod parse;
mod pubsub;
mod replay;
mod transaction;

pub(super) use encode::Dialect;
pub(super) use pubsub::Answer;

use super::client::Client;
use super::poll::{Poll, parse_cursor};
use super::protocol::Cue;
use crate::Push;
use commands::Refusal;
use parse::{Fatal, Parser, Request};
use pubsub::Publish;

/// Publishes to so many channels go to the engine together, and come between looks at the clock.
const CHANNELS_PER_LOOK: usize = 128;
/// Or fewer, if their names have this many bytes: trying the patterns takes time by a name's length.
const NAME_BYTES_PER_LOOK: usize = 4096;

/// One connection's protocol state. What other connections can see of it is in its `Identity`.
#[derive(Default)]
pub(super) struct Session {
    parser: Parser,
    transaction: Option<Box<transaction::Transaction>>,
    /// The commands of a transaction are running.
    executing: bool,
    replies: Replies,
    failed_logins: u8,
    /// The `TMQ.POLL` that is blocked.
    poll: Option<Box<Poll>>,
}

/// What `CLIENT REPLY` has set.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
    SkipThis,
}

/// Consecutive publishes. Those to one channel go to the engine as one batch.
#[derive(Default)]
struct Publishes<'a> {
    /// Each batch's channel, and where its payloads end.
    batches: Vec<(Publish, &'a [u8], usize)>,
    payloads: Vec<&'a [u8]>,
    name_bytes: usize,
}

impl<'a> Publishes<'a> {
    /// Returns false if it must be flushed first.
    #[inline]
    fn add(&mut self, kind: Publish, channel: &'a [u8], payload: &'a [u8]) -> bool {
        let is_full = self.batches.len() == CHANNELS_PER_LOOK || self.name_bytes > NAME_BYTES_PER_LOOK;
        match self.batches.last_mut() {
            Some(last) if (last.0, last.1) == (kind, channel) => last.2 += 1,
            _ if is_full => return false,
            _ => {
                self.batches.push((kind, channel, self.payloads.len() + 1));
                self.name_bytes += channel.len();
            }
        }
        self.payloads.push(payload);
        true
    }

    #[inline]
    fn flush(&mut self, client: &mut Client<'_>) {
        let Some(&(kind, ..)) = self.batches.last() else { return };
        client.counters().commands.add(self.payloads.len());
        client.identity().last_command = kind.command();
        let mut start = 0;
        let pushes = self.batches.drain(..).map(|(kind, channel, end)| Push {
            channel: kind.channel(channel),
            payloads: &self.payloads[std::mem::replace(&mut start, end)..end],
        });
        client.publish_each(&pushes.collect::<Vec<_>>(), Answer::Receivers);
        self.payloads.clear();
        self.name_bytes = 0;
    }
}

impl Session {
    pub(super) fn act(&mut self, client: &mut Client<'_>, cue: Cue<'_>) -> usize {
        match cue {
            Cue::Input(input) => return self.receive(client, input),
            Cue::News(polled) => self.end_poll(client, Some(polled)),
            Cue::Alarm | Cue::Ending(None) => self.end_poll(client, None),
            // Only as a reply: some clients cannot take an error that they did not ask for.
            Cue::Ending(Some(failure))
                if self.poll.is_some() || (self.parser.has_begun() && !client.is_owed_a_reply()) =>
            {
                encode::error(client.out, &Refusal::from(failure.clone()).0)
            }
            Cue::Opened | Cue::Drained | Cue::Ending(_) => {}
        }
        0
    }

    pub(super) fn held(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.size())
    }

    /// Runs the complete requests in `input`. Returns how many bytes they take.
    fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) -> usize {
        let limits = client.engine().config();
        let (mut used, mut words, mut publishes) = (0, Vec::new(), Publishes::default());
        let mut may_batch = self.may_batch(client);
        loop {
            let request = self.parser.parse(&input[used..], limits, &mut words);
            if let (true, Ok(Request::Array(len)), &[name, channel, payload]) = (may_batch, &request, &words[..])
                && let Some(kind) = Publish::named(name)
                && limits.check_message(payload.len()).is_ok()
            {
                if !publishes.add(kind, channel, payload) {
                    publishes.flush(client);
                    if client.must_stop() {
                        return used;
                    }
                    publishes.add(kind, channel, payload);
                }
                used += len;
                continue;
            }
            publishes.flush(client);
            match request {
                Ok(Request::Incomplete) => return used,
                Ok(Request::Array(_)) if must_wait(client, &words) => return used,
                Ok(Request::Inline(_, words)) if must_wait(client, &words) => return used,
                Ok(Request::Array(len)) => {
                    self.execute(client, &words);
                    used += len;
                }
                Ok(Request::Inline(_, words)) if is_http(&words) => client.closing = true,
                Ok(Request::Inline(len, words)) => {
                    self.execute(client, &words.iter().map(Vec::as_slice).collect::<Vec<_>>());
                    used += len;
                }
                Err(Fatal(text)) => {
                    encode::error(client.out, format!("ERR {text}").as_bytes());
                    client.closing = true;
                }
            }
            if client.must_stop() {
                return used;
            }
            may_batch = self.may_batch(client);
        }
    }

    /// Whether nothing can come between a publish and its reply, or take the reply's place.
    fn may_batch(&self, client: &mut Client<'_>) -> bool {
        self.transaction.is_none()
            && self.replies == Replies::On
            && !is_subscribed(client)
            && client.rights().is_authenticated
    }

    fn execute(&mut self, client: &mut Client<'_>, words: &[&[u8]]) {
        if !words.is_empty() {
            if is_subscribed(client) {
                client.catch_up();
            }
            self.dispatch(client, words);
        }
        self.replies = match self.replies {
            Replies::SkipNext => Replies::SkipThis,
            Replies::SkipThis if self.poll.is_none() => Replies::On,
            unchanged => unchanged,
        };
    }
}

/// Whether a request must be left until the backplane has answered. Only publishes may follow a publish at once.
fn must_wait(client: &mut Client<'_>, words: &[impl AsRef<[u8]>]) -> bool {
    match words {
        [name, ..] if client.has_errand() => Publish::named(name.as_ref()).is_none() && !is(name.as_ref(), "tmq.push"),
        [name, _, since, ..] if is(name.as_ref(), "tmq.poll") => {
            parse_cursor(since.as_ref()).is_ok_and(|since| client.must_await(since))
        }
        _ => false,
    }
}

fn is_subscribed(client: &mut Client<'_>) -> bool {
    client.identity().subscriptions != [0; 3]
}

fn is(word: &[u8], expected: &str) -> bool {
    word.eq_ignore_ascii_case(expected.as_bytes())
}

/// Such a request is closed unanswered, or a web page could publish by posting commands to this port.
fn is_http(words: &[Vec<u8>]) -> bool {
    matches!(words, [_, _, version] if version.starts_with(b"HTTP/"))
        || words.first().is_some_and(|first| is(first, "post") || is(first, "host:"))
}
