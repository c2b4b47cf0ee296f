//! `tmq sub`.
//!
//! The server replays and merges. This side only keeps a cursor for each name, and subscribes from
//! those cursors again after a lost connection.

use crate::link::{Address, REFUSED, Replies, Requests};
use crate::{Outcome, complain};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, StdoutLock, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(required = true, value_name = "CHANNEL")]
    channels: Vec<OsString>,
    /// The names are globs
    #[arg(long, short)]
    pattern: bool,
    /// Start with history: a time such as 30s, a cursor, or "all", which is cursor 0
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<Since>,
    /// Print objects with the channel, the cursor and the data
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    address: Address,
}

#[derive(Clone, Copy)]
enum Since {
    Ago(Duration),
    Cursor(u64),
}

fn parse_since(text: &str) -> Result<Since, String> {
    match text.trim().parse() {
        // No time in seconds is this long, and no cursor is shorter.
        Ok(cursor @ (0 | 1_000_000_000_000_000..)) => Ok(Since::Cursor(cursor)),
        _ if text.trim().eq_ignore_ascii_case("all") => Ok(Since::Cursor(0)),
        _ => tmq::server::parse_duration(text).map(Since::Ago),
    }
}

enum Stop {
    Link(io::Error),
    Output(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
}

/// Where each channel or pattern resumes.
#[derive(Default)]
struct Cursors {
    /// Each name's own cursor: where it began on this connection, or its latest gap. It is empty
    /// until the start is known.
    own: BTreeMap<Vec<u8>, u64>,
    /// The cursor of this connection's latest message or heartbeat, which holds for all names.
    common: u64,
}

impl Cursors {
    fn start(&mut self, names: &[OsString], cursor: u64) {
        self.own = names.iter().map(|name| (name.as_bytes().into(), cursor)).collect();
    }

    /// Moves `common` into the names' own cursors. The next server may have an earlier time, and its gaps
    /// must then be able to move a name back.
    fn settle(&mut self) {
        let common = std::mem::take(&mut self.common);
        self.own.values_mut().for_each(|own| *own = common.max(*own));
    }
}

struct Subscriber {
    arguments: Arguments,
    cursors: Cursors,
    output: BufWriter<StdoutLock<'static>>,
    /// Whether the latest attempt got as far as subscribing.
    subscribed: bool,
}

/// Ends the process when the reader of its output has gone, even if no message ever comes again.
fn watch_the_pipe() -> io::Result<()> {
    let (mut poll, mut events) = (mio::Poll::new()?, mio::Events::with_capacity(1));
    // This fails for a file, which has no reader to lose.
    poll.registry().register(
        &mut mio::unix::SourceFd(&io::stdout().as_raw_fd()),
        mio::Token(0),
        mio::Interest::READABLE,
    )?;
    while !events.iter().any(mio::event::Event::is_write_closed) {
        poll.poll(&mut events, None)
            .or_else(|error| if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) })?;
    }
    std::process::exit(0)
}

pub(crate) fn run(mut arguments: Arguments) -> Outcome {
    std::thread::spawn(watch_the_pipe);
    let looks_like_a_glob = |name: &&OsString| name.as_bytes().iter().any(|byte| b"*?[".contains(byte));
    if let Some(name) = arguments.channels.iter().find(looks_like_a_glob).filter(|_| !arguments.pattern) {
        complain(format_args!("{name:?} is taken as the name of one channel; add --pattern to use it as a glob"));
    }
    arguments.channels.sort();
    arguments.channels.dedup();
    let cursors = Cursors::default();
    let output = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let (mut subscriber, mut pause) = (Subscriber { arguments, cursors, output, subscribed: false }, None);
    loop {
        let Err(stop) = subscriber.follow();
        let was_subscribed = std::mem::take(&mut subscriber.subscribed);
        match subscriber.flush().err().unwrap_or(stop) {
            // Whoever reads has had enough, as `head` does.
            Stop::Output(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            Stop::Output(error) => return Err(format!("cannot write: {error}").into()),
            Stop::Link(error) if error.kind() == REFUSED => return Err(error.into()),
            Stop::Link(error) if was_subscribed => {
                complain(format_args!("{error}; reconnecting"));
                pause = Some(FIRST_PAUSE);
            }
            Stop::Link(error) => pause = Some(LONGEST_PAUSE.min(pause.ok_or(error)? * 2)),
        }
        std::thread::sleep(pause.unwrap_or_default());
    }
}

fn nonsense() -> io::Error {
    io::Error::new(REFUSED, "the server's reply makes no sense")
}

fn number<T: std::str::FromStr>(item: &[u8]) -> io::Result<T> {
    str::from_utf8(item).ok().and_then(|text| text.parse().ok()).ok_or_else(nonsense)
}

/// The member `key`, or `key_base64` if the bytes are not UTF-8.
fn json_member(key: &str, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => format!(r#""{key}":{}"#, serde_json::Value::from(text)),
        Err(_) => format!(r#""{key}_base64":"{}""#, BASE64_STANDARD.encode(bytes)),
    }
}

impl Subscriber {
    /// Prints what one connection brings, until it fails.
    fn follow(&mut self) -> Result<std::convert::Infallible, Stop> {
        let (mut requests, mut replies) = self.arguments.address.connect()?;
        self.subscribe(&mut requests, &mut replies)?;
        let mut last = (0, Vec::new());
        loop {
            if replies.is_drained() {
                self.flush()?;
            }
            let reply = replies.read()?;
            let (kind, items) = reply.split_first().ok_or_else(nonsense)?;
            match (&kind[..], items) {
                (b"subscribe" | b"psubscribe", [_, _, start]) => {
                    // Every `$` of one command has the same start.
                    if self.cursors.own.is_empty() {
                        self.cursors.start(&self.arguments.channels, number(start)?);
                    }
                    self.subscribed = true;
                }
                (b"message", [channel, data, cursor]) => self.print(channel, number(cursor)?, data)?,
                (b"pmessage", [_, channel, data, cursor]) => {
                    let cursor = number(cursor)?;
                    // A message comes once for each pattern that it matches.
                    if (cursor, channel) != (last.0, &last.1) {
                        self.print(channel, cursor, data)?;
                        last = (cursor, channel.clone());
                    }
                }
                (b"gap" | b"pgap", [name, cursor, missed]) => {
                    self.report_gap(name, number(cursor)?, number(missed)?)?
                }
                (b"heartbeat", [cursor]) => self.cursors.common = number(cursor)?,
                _ => return Err(nonsense().into()),
            }
        }
    }

    fn subscribe(&mut self, requests: &mut Requests, replies: &mut Replies) -> io::Result<()> {
        if let Some(since) = self.arguments.since.filter(|_| self.cursors.own.is_empty()) {
            let start = match since {
                Since::Cursor(cursor) => cursor,
                Since::Ago(ago) => {
                    let ago = ago.as_nanos().try_into().unwrap_or(u64::MAX);
                    // Cursor 0 would mean all that is kept, and hide that the time is before the server's start.
                    self.server_time(requests, replies)?.saturating_sub(ago).max(1)
                }
            };
            self.cursors.start(&self.arguments.channels, start);
        }
        self.cursors.settle();
        let names = self.arguments.channels.iter().map(|name| name.as_bytes());
        let cursor_of = |name| self.cursors.own.get(name).map_or("$".into(), u64::to_string);
        let pairs: Vec<_> = names.map(|name| (name, cursor_of(name))).collect();
        let mut words: Vec<&[u8]> = vec![if self.arguments.pattern { b"TMQ.PSUBSCRIBE" } else { b"TMQ.SUBSCRIBE" }];
        words.extend(pairs.iter().flat_map(|(name, cursor)| [*name, cursor.as_bytes()]));
        requests.send(&words)
    }

    /// Asks through one of the names, because the credentials may allow no other.
    fn server_time(&self, requests: &mut Requests, replies: &mut Replies) -> io::Result<u64> {
        let name = self.arguments.channels[0].as_bytes();
        if self.arguments.pattern {
            requests.send(&[b"TMQ.PPOLL", name, b"$"])?;
        } else {
            requests.send(&[b"TMQ.NOW", name])?;
        }
        number(replies.read()?.first().ok_or_else(nonsense)?)
    }

    fn report_gap(&mut self, name: &[u8], cursor: u64, missed: i64) -> Result<(), Stop> {
        self.cursors.own.insert(name.into(), cursor);
        // On a terminal, the report then follows the messages that came before the gap.
        self.flush()?;
        let name = OsStr::from_bytes(name);
        match missed {
            -1 => complain(format_args!("gap: messages on {name:?} may have been lost")),
            _ => complain(format_args!("gap: {missed} messages on {name:?} were lost")),
        }
        Ok(())
    }

    fn print(&mut self, channel: &[u8], cursor: u64, data: &[u8]) -> Result<(), Stop> {
        self.cursors.common = cursor;
        let written = if self.arguments.json {
            let (channel, data) = (json_member("channel", channel), json_member("data", data));
            writeln!(self.output, r#"{{{channel},"cursor":"{cursor}",{data}}}"#)
        } else {
            self.output.write_all(data).and_then(|()| self.output.write_all(b"\n"))
        };
        written.map_err(Stop::Output)
    }

    fn flush(&mut self) -> Result<(), Stop> {
        self.output.flush().map_err(Stop::Output)
    }
}
