//! `tmq sub`.
//!
//! It subscribes first, and then polls on a second connection for what came between its cursors and
//! the subscription. Live messages carry their cursors, so any that it has had already are skipped.

use crate::link::{Address, REFUSED, Replies, Requests};
use crate::{Outcome, complain};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use std::collections::{BTreeMap, VecDeque};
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
    /// The names are globs. These cannot resume, so a lost connection ends the command
    #[arg(long, short)]
    pattern: bool,
    /// Start with history: a time such as 30s, a cursor, or "all", which is cursor 0
    #[arg(long, value_name = "WHEN", value_parser = parse_since, conflicts_with = "pattern")]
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

struct Subscriber {
    arguments: Arguments,
    /// Each channel's cursor, once it has one.
    cursors: BTreeMap<Vec<u8>, Option<u64>>,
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

pub(crate) fn run(arguments: Arguments) -> Outcome {
    std::thread::spawn(watch_the_pipe);
    let looks_like_a_glob = |name: &&OsString| name.as_bytes().iter().any(|byte| b"*?[".contains(byte));
    if let Some(name) = arguments.channels.iter().find(looks_like_a_glob).filter(|_| !arguments.pattern) {
        complain(format_args!("{name:?} is taken as the name of one channel; add --pattern to use it as a glob"));
    }
    let cursors = arguments.channels.iter().map(|name| (name.as_encoded_bytes().into(), None)).collect();
    let output = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let (mut subscriber, mut pause) = (Subscriber { arguments, cursors, output, subscribed: false }, None);
    loop {
        let Err(stop) = subscriber.follow();
        let was_subscribed = std::mem::take(&mut subscriber.subscribed);
        match subscriber.flush().err().unwrap_or(stop) {
            // Whoever reads has had enough, as `head` does.
            Stop::Output(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            Stop::Output(error) => return Err(format!("cannot write: {error}").into()),
            Stop::Link(error) if subscriber.arguments.pattern || error.kind() == REFUSED => return Err(error.into()),
            Stop::Link(error) if was_subscribed => {
                complain(format_args!("{error}; reconnecting"));
                pause = Some(FIRST_PAUSE);
            }
            Stop::Link(error) => pause = Some(LONGEST_PAUSE.min(pause.ok_or(error)? * 2)),
        }
        std::thread::sleep(pause.unwrap_or_default());
    }
}

fn number<T: std::str::FromStr>(item: Option<&Vec<u8>>) -> io::Result<T> {
    let number = item.and_then(|item| str::from_utf8(item).ok()?.parse().ok());
    number.ok_or_else(|| io::Error::new(REFUSED, "the server's reply makes no sense"))
}

/// The member `key`, or `key_base64` if the bytes are not UTF-8.
fn json_member(key: &str, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => format!(r#""{key}":{}"#, serde_json::Value::from(text)),
        Err(_) => format!(r#""{key}_base64":"{}""#, BASE64_STANDARD.encode(bytes)),
    }
}

/// One channel's history, read a page at a time.
struct Backlog {
    channel: Vec<u8>,
    /// Everything after this comes live.
    end: u64,
    /// Where the next page starts, unless there is none.
    next: Option<u64>,
    page: VecDeque<(u64, Vec<u8>)>,
    had_gap: bool,
}

impl Backlog {
    /// The cursor of its next message.
    fn peek(&mut self, requests: &mut Requests, replies: &mut Replies) -> io::Result<Option<u64>> {
        if let Some(cursor) = self.next.filter(|_| self.page.is_empty()) {
            requests.send(&[b"TMQ.POLL", &self.channel, cursor.to_string().as_bytes()])?;
            let reply = replies.read()?;
            let channel = OsStr::from_bytes(&self.channel);
            let gap: i64 = number(reply.get(1))?;
            self.had_gap |= gap != 0;
            match gap {
                0 => {}
                -1 => complain(format_args!("gap: messages on {channel:?} may have been lost")),
                missed => complain(format_args!("gap: {missed} messages on {channel:?} were lost")),
            }
            let next = number(reply.first())?;
            self.next = (reply.len() > 2 && next < self.end).then_some(next);
            let mut items = reply.into_iter().skip(2);
            while let (cursor, Some(data)) = (items.next(), items.next()) {
                self.page.push_back((number(cursor.as_ref())?, data));
            }
        }
        Ok(self.page.front().map(|message| message.0).filter(|&cursor| cursor <= self.end))
    }
}

impl Subscriber {
    fn follow(&mut self) -> Result<std::convert::Infallible, Stop> {
        let (mut requests, mut live) = self.arguments.address.connect()?;
        let names: Vec<_> = self.cursors.keys().cloned().collect();
        // Before subscribing, so that whatever a publisher is told it reached is later.
        for name in names.iter().filter(|_| !self.arguments.pattern) {
            if self.cursors[name].is_none() {
                requests.send(&[b"TMQ.NOW", name])?;
                let now: u64 = number(live.read()?.first())?;
                let start = match self.arguments.since {
                    Some(Since::Cursor(cursor)) => cursor,
                    Some(Since::Ago(ago)) => now.saturating_sub(ago.as_nanos().try_into().unwrap_or(u64::MAX)).max(1),
                    None => now,
                };
                self.cursors.insert(name.clone(), Some(start));
            }
        }
        let command: &[u8] = if self.arguments.pattern { b"PSUBSCRIBE" } else { b"SUBSCRIBE" };
        requests.send(&[b"TMQ.CURSORS", b"ON"]).and_then(|()| live.read())?;
        requests.send(&[command].into_iter().chain(names.iter().map(Vec::as_slice)).collect::<Vec<_>>())?;
        self.subscribed = self.arguments.pattern;
        if !self.arguments.pattern {
            // From the same server, which another connection may not reach. It is one end for all,
            // so that no channel's replay overtakes another's live messages.
            requests.send(&[b"TMQ.NOW", &names[0]])?;
            // Messages can come before the answer. The replay has those too.
            let end = loop {
                if let [end] = &live.read()?[..] {
                    break number(Some(end))?;
                }
            };
            self.subscribed = true;
            self.replay(names, end)?;
        }
        let mut last = (0, Vec::new());
        loop {
            if live.is_drained() {
                self.flush()?;
            }
            if let [_, .., channel, data, cursor] = &live.read()?[..] {
                let cursor = number(Some(cursor))?;
                // It comes once for each pattern that it matches.
                let is_repeat =
                    self.arguments.pattern && std::mem::replace(&mut last, (cursor, channel.clone())) == last;
                if !is_repeat && self.cursors.get(channel).is_none_or(|&seen| seen < Some(cursor)) {
                    self.print(channel, cursor, data)?;
                }
            }
        }
    }

    /// Prints what the channels have had since their cursors, merged by time.
    fn replay(&mut self, names: Vec<Vec<u8>>, end: u64) -> Result<(), Stop> {
        let (mut requests, mut replies) = self.arguments.address.connect()?;
        let mut due = BTreeMap::new();
        // This waits if the server is one of many, and is behind the other.
        requests
            .send(&[b"TMQ.POLL", &names[0], end.to_string().as_bytes(), b"COUNT", b"1"])
            .and_then(|()| replies.read())?;
        for (index, channel) in names.into_iter().enumerate() {
            let next = self.cursors[&channel];
            let mut backlog = Backlog { channel, end, next, page: VecDeque::new(), had_gap: false };
            let first = backlog.peek(&mut requests, &mut replies)?;
            if backlog.had_gap && next > Some(end) {
                // A cursor in the future would hide the live messages.
                self.cursors.insert(backlog.channel.clone(), Some(0));
            }
            due.extend(first.map(|cursor| ((cursor, index), backlog)));
        }
        while let Some(((_, index), mut backlog)) = due.pop_first() {
            if let Some((cursor, data)) = backlog.page.pop_front() {
                self.print(&backlog.channel, cursor, &data)?;
            }
            due.extend(backlog.peek(&mut requests, &mut replies)?.map(|cursor| ((cursor, index), backlog)));
        }
        self.cursors.values_mut().for_each(|cursor| *cursor = Some(end).max(*cursor));
        Ok(())
    }

    fn print(&mut self, channel: &[u8], cursor: u64, data: &[u8]) -> Result<(), Stop> {
        if let Some(seen) = self.cursors.get_mut(channel).filter(|_| !self.arguments.pattern) {
            *seen = Some(cursor);
        }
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
