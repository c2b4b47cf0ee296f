//! The Redis protocol, as far as publish and subscribe need it, and the commands for replay.

mod clients;
mod commands;
mod encode;
mod handshake;
mod info;
mod loss;
mod parse;
mod pubsub;
mod replay;
mod transaction;

use crate::server::session::{Cue, Poll, Protocol, Session};
use crate::{Push, mark};
use commands::Refusal;
use encode::Dialect;
use parse::{Fatal, Parser, Request};
use pubsub::{Answer, Publish};

/// Publishes to so many channels go to the engine together, and come between looks at the clock.
const CHANNELS_PER_LOOK: usize = 128;
/// Or fewer, if their names have this many bytes: trying the patterns takes time by a name's length.
const NAME_BYTES_PER_LOOK: usize = 4096;

/// One connection's protocol state. What other connections can see of it is in its `Identity`.
#[derive(Default)]
pub(super) struct Redis {
    parser: Parser,
    dialect: Dialect,
    transaction: Option<Box<transaction::Transaction>>,
    /// The commands of a transaction are running.
    executing: bool,
    replies: Replies,
    failed_logins: u8,
    /// The poll that is blocked.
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
    fn flush(&mut self, session: &mut Session<'_>) {
        let Some(&(kind, ..)) = self.batches.last() else { return };
        session.count_requests(self.payloads.len());
        session.identity().last_command = kind.command();
        let mut start = 0;
        let pushes = self.batches.drain(..).map(|(kind, channel, end)| Push {
            channel: kind.channel(channel),
            payloads: &self.payloads[std::mem::replace(&mut start, end)..end],
        });
        session.publish_each(&pushes.collect::<Vec<_>>(), mark::NONE, Answer::Receivers);
        self.payloads.clear();
        self.name_bytes = 0;
    }
}

pub(super) fn no_room() -> Vec<u8> {
    b"-ERR max number of clients reached\r\n".into()
}

impl Protocol for Redis {
    fn act(&mut self, session: &mut Session<'_>, cue: Cue<'_>) -> usize {
        match cue {
            Cue::Input(input) => return self.receive(session, input),
            Cue::PollEnded(news) => self.end_poll(session, news),
            Cue::Ending(None) => self.end_poll(session, None),
            Cue::Alarm => self.beat(session),
            // A subscriber that is given cursors and gaps finds out what it has missed when it comes back.
            Cue::Lost(cut_off) if !self.dialect.gaps => loss::tell(session, self.dialect, cut_off),
            // Only as a reply: some clients cannot take an error that they did not ask for.
            Cue::Ending(Some(failure)) if self.poll.is_some() || self.parser.has_begun() => {
                encode::error(session.out, &Refusal::from(failure.clone()).0)
            }
            Cue::Opened | Cue::Lost(_) | Cue::Ending(_) => {}
        }
        0
    }

    fn held(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.size())
    }
}

impl Redis {
    /// Runs the complete requests in `input`. Returns how many bytes they take.
    fn receive(&mut self, session: &mut Session<'_>, input: &[u8]) -> usize {
        let limits = session.engine().config();
        let (mut used, mut words, mut publishes) = (0, Vec::new(), Publishes::default());
        let mut may_batch = self.may_batch(session);
        loop {
            let request = self.parser.parse(&input[used..], limits, &mut words);
            if let (true, Ok(Request::Array(len)), &[name, channel, payload]) = (may_batch, &request, &words[..])
                && let Some(kind) = Publish::named(name)
                && limits.check_message(payload.len()).is_ok()
            {
                if !publishes.add(kind, channel, payload) {
                    publishes.flush(session);
                    if session.must_stop() {
                        return used;
                    }
                    publishes.add(kind, channel, payload);
                }
                used += len;
                continue;
            }
            publishes.flush(session);
            let (len, has_run) = match request {
                Ok(Request::Incomplete) => return used,
                Ok(Request::Array(len)) => (len, self.execute(session, &words)),
                Ok(Request::Inline(len, words)) if !is_http(&words) => {
                    (len, self.execute(session, &Vec::from_iter(words.iter().map(Vec::as_slice))))
                }
                Ok(Request::Inline(..)) => break session.close(),
                Err(Fatal(text)) => {
                    encode::error(session.out, format!("ERR {text}").as_bytes());
                    break session.close();
                }
            };
            if !has_run {
                break;
            }
            used += len;
            if session.must_stop() {
                return used;
            }
            may_batch = self.may_batch(session);
        }
        used
    }

    /// Whether nothing can come between a publish and its reply, or take the reply's place.
    fn may_batch(&self, session: &mut Session<'_>) -> bool {
        self.transaction.is_none()
            && self.replies == Replies::On
            && !is_subscribed(session)
            && session.rights().is_authenticated
    }

    /// Returns false if the request must be left for a later turn.
    fn execute(&mut self, session: &mut Session<'_>, words: &[&[u8]]) -> bool {
        if !words.is_empty() && !self.dispatch(session, words) {
            return false;
        }
        self.replies = match self.replies {
            Replies::SkipNext => Replies::SkipThis,
            Replies::SkipThis if self.poll.is_none() => Replies::On,
            unchanged => unchanged,
        };
        true
    }
}

fn is_subscribed(session: &Session<'_>) -> bool {
    session.subscriptions().total() > 0
}

fn is(word: &[u8], expected: &str) -> bool {
    word.eq_ignore_ascii_case(expected.as_bytes())
}

/// Such a request is closed unanswered, or a web page could publish by posting commands to this port.
fn is_http(words: &[Vec<u8>]) -> bool {
    matches!(words, [_, _, version] if version.starts_with(b"HTTP/"))
        || words.first().is_some_and(|first| is(first, "post") || is(first, "host:"))
}
