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
use super::protocol::{Ack, Cue};
use commands::Refusal;
use parse::{Fatal, Parser, Request};
use pubsub::Publish;

/// Publishes to so many bytes of different names come between looks at the clock.
const NAME_BYTES_PER_LOOK: usize = 1024;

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

/// Consecutive publishes to one channel, which go to the engine as one batch.
#[derive(Default)]
struct Publishes<'a> {
    target: (Publish, &'a [u8]),
    payloads: Vec<&'a [u8]>,
}

impl Publishes<'_> {
    #[inline]
    fn flush(&mut self, client: &mut Client<'_>) {
        if self.payloads.is_empty() {
            return;
        }
        let (kind, channel) = self.target;
        client.counters().commands.add(self.payloads.len());
        client.identity().last_command = kind.command();
        client.publish(kind.channel(channel), 0, &self.payloads, Ack::Redis(Answer::Receivers));
        self.payloads.clear();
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
        let (mut may_batch, mut name_bytes) = (self.may_batch(client), 0);
        loop {
            let request = self.parser.parse(&input[used..], limits, &mut words);
            if let (true, Ok(Request::Array(len)), &[name, channel, payload]) = (may_batch, &request, &words[..])
                && let Some(kind) = Publish::named(name)
                && limits.check_message(payload.len()).is_ok()
            {
                if (kind, channel) != publishes.target {
                    publishes.flush(client);
                    publishes.target = (kind, channel);
                    // A new name is tried against the patterns, which takes time by its length.
                    name_bytes += channel.len();
                    if name_bytes > NAME_BYTES_PER_LOOK && used > 0 {
                        name_bytes = 0;
                        if client.must_stop() {
                            return used;
                        }
                    }
                }
                publishes.payloads.push(payload);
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
