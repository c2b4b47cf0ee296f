//! The table of commands, and the checks that come before any of them runs.

use super::pubsub::{Answer, Kind, Publish};
use super::{Redis, Replies, clients, encode, handshake, info, is, is_subscribed, parse, pubsub, replay};
use crate::server::session::{Failure, Session, Status, parse_cursor};

/// A command's arguments, without its name.
pub(super) type Arguments<'a> = &'a [&'a [u8]];
pub(super) type Outcome<T = ()> = Result<T, Refusal>;

/// An error reply, starting with its code.
pub(super) struct Refusal(pub(super) Vec<u8>);

impl From<crate::Error> for Refusal {
    fn from(error: crate::Error) -> Self {
        err(error)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let code = match failure.status {
            Status::Unauthenticated => "NOAUTH",
            Status::Forbidden => "NOPERM",
            Status::Unavailable => "TRYAGAIN",
            _ => "ERR",
        };
        Refusal(format!("{code} {failure}").into())
    }
}

pub(super) fn err(text: impl std::fmt::Display) -> Refusal {
    Refusal(format!("ERR {text}").into())
}

/// An error that quotes a client's word, byte for byte, though not at any length.
pub(super) fn quoting(before: &str, word: &[u8], after: &str) -> Refusal {
    Refusal([b"ERR ", before.as_bytes(), b" '", shortened(word, 128), b"'", after.as_bytes()].concat())
}

/// As C's `%.*s` would print it.
fn shortened(word: &[u8], most: usize) -> &[u8] {
    word[..word.len().min(most)].split(|&byte| byte == 0).next().unwrap_or_default()
}

pub(super) fn syntax_error() -> Refusal {
    err("syntax error")
}

pub(super) fn wrong_arity(name: &str) -> Refusal {
    err(format_args!("wrong number of arguments for '{name}' command"))
}

pub(super) fn integer(word: &[u8]) -> Outcome<i64> {
    parse::integer(word).ok_or_else(|| err("value is not an integer or out of range"))
}

/// A RESP2 subscriber may run it.
const SUBSCRIBED: u16 = 1;
/// It runs at once in a transaction.
const UNQUEUED: u16 = 2;
/// It answers with pushes, which `CLIENT REPLY` does not silence.
const PUSHES: u16 = 4;
/// A client with no rights at all may run it.
const ANONYMOUS: u16 = 8;
/// A RESP2 subscriber may run it if the server has credentials, so that it can renew its token.
const RENEWS: u16 = 16;
/// It says nothing about earlier messages, and so need not wait for them, however far behind a subscriber is.
const AT_ONCE: u16 = 32;
/// It may follow a publish that is still on its way.
const PUBLISHES: u16 = 64;
/// Its second argument is a cursor.
const POLLS: u16 = 128;
/// Every second argument is a cursor.
const RESUMES: u16 = 256;
const ANY: usize = usize::MAX;

pub(super) struct Command {
    /// A subcommand is `command|subcommand`.
    name: &'static str,
    /// The least and the most arguments.
    arity: (usize, usize),
    flags: u16,
    run: fn(&mut Redis, &mut Session<'_>, Arguments<'_>) -> Outcome,
}

/// Where Redis checks for too many arguments only when the command runs, so does the handler.
#[rustfmt::skip]
const COMMANDS: &[Command] = &[
    Command { name: "publish", arity: (2, 2), flags: PUBLISHES | AT_ONCE, run: |s, c, a| s.publish(c, Publish::Plain, Answer::Receivers, a) },
    Command { name: "subscribe", arity: (1, ANY), flags: SUBSCRIBED | PUSHES | AT_ONCE, run: |s, c, a| s.subscribe(c, Kind::Channel, a) },
    Command { name: "psubscribe", arity: (1, ANY), flags: SUBSCRIBED | PUSHES | AT_ONCE, run: |s, c, a| s.subscribe(c, Kind::Pattern, a) },
    Command { name: "unsubscribe", arity: (0, ANY), flags: SUBSCRIBED | PUSHES, run: |s, c, a| s.unsubscribe(c, Kind::Channel, a) },
    Command { name: "punsubscribe", arity: (0, ANY), flags: SUBSCRIBED | PUSHES, run: |s, c, a| s.unsubscribe(c, Kind::Pattern, a) },
    Command { name: "ping", arity: (0, ANY), flags: SUBSCRIBED, run: |s, c, a| handshake::ping(c, s.dialect, a) },
    Command { name: "spublish", arity: (2, 2), flags: PUBLISHES | AT_ONCE, run: |s, c, a| s.publish(c, Publish::Shard, Answer::Receivers, a) },
    Command { name: "tmq.push", arity: (2, 2), flags: PUBLISHES | AT_ONCE, run: |s, c, a| s.publish(c, Publish::Plain, Answer::Cursor, a) },
    Command { name: "tmq.poll", arity: (2, ANY), flags: POLLS, run: |s, c, a| s.poll(c, Kind::Channel, a) },
    Command { name: "tmq.ppoll", arity: (2, ANY), flags: POLLS, run: |s, c, a| s.poll(c, Kind::Pattern, a) },
    Command { name: "tmq.subscribe", arity: (2, ANY), flags: SUBSCRIBED | PUSHES | RESUMES | AT_ONCE, run: |s, c, a| s.resume(c, Kind::Channel, a) },
    Command { name: "tmq.psubscribe", arity: (2, ANY), flags: SUBSCRIBED | PUSHES | RESUMES | AT_ONCE, run: |s, c, a| s.resume(c, Kind::Pattern, a) },
    Command { name: "tmq.now", arity: (1, 1), flags: SUBSCRIBED, run: |_, c, a| replay::now(c, a) },
    Command { name: "tmq.cursors", arity: (1, 1), flags: 0, run: Redis::cursors },
    Command { name: "ssubscribe", arity: (1, ANY), flags: SUBSCRIBED | PUSHES | AT_ONCE, run: |s, c, a| s.subscribe(c, Kind::Shard, a) },
    Command { name: "sunsubscribe", arity: (0, ANY), flags: SUBSCRIBED | PUSHES, run: |s, c, a| s.unsubscribe(c, Kind::Shard, a) },
    Command { name: "multi", arity: (0, 0), flags: UNQUEUED, run: Redis::multi },
    Command { name: "exec", arity: (0, 0), flags: UNQUEUED | PUSHES, run: Redis::exec },
    Command { name: "discard", arity: (0, 0), flags: UNQUEUED, run: Redis::discard },
    Command { name: "echo", arity: (1, 1), flags: 0, run: |_, c, a| handshake::echo(c, a) },
    Command { name: "quit", arity: (0, ANY), flags: SUBSCRIBED | UNQUEUED | ANONYMOUS, run: |_, c, _| handshake::quit(c) },
    Command { name: "reset", arity: (0, 0), flags: SUBSCRIBED | UNQUEUED | ANONYMOUS, run: Redis::reset },
    Command { name: "hello", arity: (0, ANY), flags: ANONYMOUS, run: Redis::hello },
    Command { name: "auth", arity: (1, ANY), flags: ANONYMOUS | RENEWS | AT_ONCE, run: Redis::auth },
    Command { name: "select", arity: (1, 1), flags: 0, run: |_, c, a| handshake::select(c, a) },
    Command { name: "info", arity: (0, ANY), flags: 0, run: |s, c, a| info::info(c, s.dialect, a) },
    Command { name: "config|get", arity: (1, ANY), flags: 0, run: |s, c, a| info::config_get(c, s.dialect, a) },
    Command { name: "pubsub|channels", arity: (0, ANY), flags: 0, run: |_, c, a| pubsub::channels(c, Kind::Channel, a) },
    Command { name: "pubsub|shardchannels", arity: (0, ANY), flags: 0, run: |_, c, a| pubsub::channels(c, Kind::Shard, a) },
    Command { name: "pubsub|numsub", arity: (0, ANY), flags: 0, run: |_, c, a| pubsub::counts(c, Kind::Channel, a) },
    Command { name: "pubsub|shardnumsub", arity: (0, ANY), flags: 0, run: |_, c, a| pubsub::counts(c, Kind::Shard, a) },
    Command { name: "pubsub|numpat", arity: (0, 0), flags: 0, run: |_, c, _| pubsub::patterns(c) },
    Command { name: "client|id", arity: (0, 0), flags: 0, run: |_, c, _| clients::id(c) },
    Command { name: "client|setname", arity: (1, 1), flags: 0, run: |_, c, a| clients::set_name(c, a) },
    Command { name: "client|getname", arity: (0, 0), flags: 0, run: |s, c, _| clients::get_name(c, s.dialect) },
    Command { name: "client|setinfo", arity: (2, 2), flags: 0, run: |_, c, a| clients::set_info(c, a) },
    Command { name: "client|reply", arity: (1, 1), flags: 0, run: Redis::set_replies },
    Command { name: "client|tracking", arity: (1, ANY), flags: 0, run: |_, c, a| clients::tracking(c, a) },
    Command { name: "client|info", arity: (0, 0), flags: 0, run: |s, c, _| clients::info(c, s.dialect) },
    Command { name: "client|list", arity: (0, ANY), flags: 0, run: Redis::list },
    Command { name: "client|kill", arity: (1, ANY), flags: 0, run: Redis::kill },
    Command { name: "client|help", arity: (0, 0), flags: 0, run: |_, c, _| help(c, "client") },
    Command { name: "config|help", arity: (0, 0), flags: 0, run: |_, c, _| help(c, "config") },
    Command { name: "pubsub|help", arity: (0, 0), flags: 0, run: |_, c, _| help(c, "pubsub") },
];

fn subcommands(container: &str) -> impl Iterator<Item = (&'static str, &'static Command)> {
    COMMANDS.iter().filter_map(move |command| Some((command.name.strip_prefix(container)?.strip_prefix('|')?, command)))
}

fn help(session: &mut Session<'_>, container: &str) -> Outcome {
    encode::line(session.out, b'*', subcommands(container).count());
    subcommands(container).for_each(|(name, _)| encode::simple(session.out, &name.to_uppercase()));
    Ok(())
}

/// The command that `words`, which is not empty, begins with, and its arguments.
pub(super) fn find<'a>(words: Arguments<'a>) -> Outcome<(&'static Command, Arguments<'a>)> {
    let (name, arguments) = (words[0], &words[1..]);
    let mut lower = [0; 16];
    let lower = lower.get_mut(..name.len()).unwrap_or_default();
    lower.iter_mut().zip(name).for_each(|(lower, byte)| *lower = byte.to_ascii_lowercase());
    if let Some(command) = COMMANDS.iter().find(|command| command.name.as_bytes() == lower && !name.contains(&b'|')) {
        return Ok((command, arguments));
    }
    let container = ["client", "config", "pubsub"].into_iter().find(|container| is(name, container));
    let container = container.ok_or_else(|| unknown(name, arguments))?;
    let (name, arguments) = arguments.split_first().ok_or_else(|| wrong_arity(container))?;
    let command = subcommands(container).find(|(known, _)| is(name, known));
    let unknown = || quoting("unknown subcommand", name, &format!(". Try {} HELP.", container.to_uppercase()));
    Ok((command.ok_or_else(unknown)?.1, arguments))
}

fn unknown(name: &[u8], arguments: Arguments<'_>) -> Refusal {
    let mut quoted = Vec::new();
    for argument in arguments {
        let Some(room) = 128usize.checked_sub(quoted.len()).filter(|&room| room > 0) else { break };
        quoted.extend_from_slice(&[b"'", shortened(argument, room), b"' "].concat());
    }
    let Refusal(start) =
        quoting("unknown command", name, if arguments.is_empty() { "" } else { ", with args beginning with: " });
    Refusal([start, quoted].concat())
}

impl Command {
    fn check(&self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        if !(self.arity.0..=self.arity.1).contains(&arguments.len()) {
            return Err(wrong_arity(self.name));
        }
        if self.flags & ANONYMOUS == 0 {
            session.check_any_right()?;
        }
        let for_subscribers = if session.has_credentials() { SUBSCRIBED | RENEWS } else { SUBSCRIBED };
        if self.flags & for_subscribers == 0 && is_subscribed(session) && !session.identity().is_resp3 {
            let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
            return Err(err(format_args!("Can't execute '{}': only {allowed} are allowed in this context", self.name)));
        }
        Ok(())
    }
}

/// Also puts a subscriber's messages before the reply.
fn must_wait(session: &mut Session<'_>, flags: u16, arguments: Arguments<'_>) -> bool {
    let cursors = if flags & RESUMES != 0 { usize::MAX } else { usize::from(flags & POLLS != 0) };
    let mut cursors = arguments.iter().skip(1).step_by(2).take(cursors).filter_map(|since| parse_cursor(since).ok());
    if flags & AT_ONCE != 0 && is_subscribed(session) {
        session.put_messages_first();
    }
    (flags & PUBLISHES == 0 && session.must_wait_for_replies())
        || cursors.any(|since| session.must_wait_for_cursor(since))
        || (flags & AT_ONCE == 0 && session.must_wait_for_messages())
}

impl Redis {
    /// Checks a request, and then runs it or queues it. Returns false if it must be left for a later turn.
    pub(super) fn dispatch(&mut self, session: &mut Session<'_>, words: Arguments<'_>) -> bool {
        let found = find(words);
        if must_wait(session, found.as_ref().map_or(0, |found| found.0.flags), &words[1..]) {
            return false;
        }
        let checked =
            found.and_then(|(command, arguments)| command.check(session, arguments).map(|()| (command, arguments)));
        match checked {
            Ok((command, arguments)) if self.transaction.is_none() || command.flags & UNQUEUED != 0 => {
                self.run(session, command, arguments)
            }
            Ok(_) => self.reply(session, |redis, session| redis.queue(session, words)),
            Err(refusal) => self.reply(session, |redis, _| Err(redis.reject(words[0], refusal))),
        }
        true
    }

    pub(super) fn run(&mut self, session: &mut Session<'_>, command: &Command, arguments: Arguments<'_>) {
        session.count_requests(1);
        session.identity().last_command = command.name;
        if command.flags & PUSHES == 0 {
            self.reply(session, |redis, session| (command.run)(redis, session, arguments));
        } else if let Err(refusal) = (command.run)(self, session, arguments) {
            self.reply(session, |_, _| Err(refusal));
        }
    }

    /// Sends what `make` writes, or its error, unless replies are off.
    pub(super) fn reply(
        &mut self,
        session: &mut Session<'_>,
        make: impl FnOnce(&mut Self, &mut Session<'_>) -> Outcome,
    ) {
        if self.is_muted() && !session.out.is_empty() {
            // Then all that is in `out` afterwards is this reply, even if `make` flushes.
            session.flush();
        }
        let start = session.out.len();
        if let Err(Refusal(text)) = make(self, session) {
            encode::error(session.out, &text);
        }
        if self.is_muted() {
            session.out.truncate(start);
        }
    }

    pub(super) fn is_muted(&self) -> bool {
        matches!(self.replies, Replies::Off | Replies::SkipThis)
    }
}
