//! The Redis protocol, as far as publish and subscribe need it.

mod commands;
mod encode;
mod parse;
mod pubsub;

pub(super) use encode::message as encode_message;

use super::protocol::Client;
use commands::Refusal;
use parse::{Fatal, Parser, Request};

/// One connection's protocol state.
#[derive(Default)]
pub(super) struct Session {
    parser: Parser,
    subscriptions: usize,
}

/// Consecutive publishes to one channel, which go to the engine as one batch.
#[derive(Default)]
struct Publishes<'a> {
    channel: &'a [u8],
    payloads: Vec<&'a [u8]>,
}

impl Publishes<'_> {
    #[inline]
    fn flush(&mut self, client: &mut Client<'_>) {
        if self.payloads.is_empty() {
            return;
        }
        if let Err(Refusal(text)) = pubsub::publish(client, self.channel, &self.payloads) {
            self.payloads.iter().for_each(|_| encode::error(client.out, &text));
        }
        self.payloads.clear();
    }
}

impl Session {
    /// Runs the complete requests in `input`. Returns how many bytes they take.
    pub(super) fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) -> usize {
        let limits = client.engine().config();
        let (mut used, mut words, mut publishes) = (0, Vec::new(), Publishes::default());
        while !client.closing {
            let request = self.parser.parse(&input[used..], limits, &mut words);
            if let (Ok(Request::Array(len)), &[name, channel, payload]) = (&request, &words[..])
                && name.eq_ignore_ascii_case(b"publish")
                && !self.is_subscribed()
                && limits.check_message(payload.len()).is_ok()
            {
                if channel != publishes.channel {
                    publishes.flush(client);
                }
                publishes.channel = channel;
                publishes.payloads.push(payload);
                used += len;
                continue;
            }
            publishes.flush(client);
            used += match request {
                Ok(Request::Incomplete) => break,
                Ok(Request::Array(len)) => {
                    self.execute(client, &words);
                    len
                }
                Ok(Request::Inline(len, words)) => {
                    self.execute(client, &words.iter().map(Vec::as_slice).collect::<Vec<_>>());
                    len
                }
                Err(Fatal(text)) => {
                    encode::error(client.out, format!("ERR {text}").as_bytes());
                    client.closing = true;
                    break;
                }
            };
        }
        used
    }

    fn is_subscribed(&self) -> bool {
        self.subscriptions > 0
    }

    fn execute(&mut self, client: &mut Client<'_>, words: &[&[u8]]) {
        let Some((name, arguments)) = words.split_first() else { return };
        if is_http(words) {
            // Or a web page could publish, by posting commands to this port.
            client.closing = true;
            return;
        }
        if self.is_subscribed() {
            client.catch_up();
        }
        if let Err(Refusal(text)) = self.run(client, name, arguments) {
            encode::error(client.out, &text);
        }
    }
}

fn is_http(words: &[&[u8]]) -> bool {
    let is = |word: &[u8], expected: &str| word.eq_ignore_ascii_case(expected.as_bytes());
    match *words {
        [method, _, version] if version.starts_with(b"HTTP/") => {
            ["get", "head", "post", "put", "patch", "delete", "options", "pri"].iter().any(|known| is(method, known))
        }
        [first, ..] => is(first, "post") || is(first, "host:"),
        [] => false,
    }
}
