//! Real Redis clients that stall. Each gets all that history has, and hears of what is gone.
//!
//! The programs in `tests/clients/slow` print `subscribed`, then `message N` for each message, and a
//! line for anything else that their library tells them. They exit at the payload `end`.

use crate::server::*;
use crate::support::*;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tempfile::NamedTempFile;

/// Together about 94 MiB, far more than the sockets hold.
const MESSAGES: usize = 1500;
const MESSAGE_BYTES: usize = 64 << 10;

const BAD_TYPE_BYTE: &str = r#"Unknown RESP type 71 "G""#;

/// A program with its arguments, and what it prints when it hears of a loss.
const CLIENTS: [(&str, &str); 18] = [
    ("redis-py listen 2 channel", "notice gap b'news'"),
    ("redis-py listen 3 pattern", "notice gap b'news*'"),
    ("redis-py get_message 3 channel", "notice gap b'news'"),
    ("redis-py asyncio 2 pattern", "notice gap b'news*'"),
    ("redis-py asyncio 3 channel", "notice gap b'news'"),
    ("redis-py thread 3 channel opt-in", "GAP messages were lost"),
    ("node node-redis 2 channel", BAD_TYPE_BYTE),
    ("node node-redis 3 pattern", BAD_TYPE_BYTE),
    ("node node-redis 2 pattern opt-in", "notice GAP messages were lost"),
    ("node ioredis 2 pattern", BAD_TYPE_BYTE),
    ("node ioredis 3 channel", BAD_TYPE_BYTE),
    ("node ioredis 2 channel no-listener", BAD_TYPE_BYTE),
    ("node ioredis 3 pattern no-listener", BAD_TYPE_BYTE),
    ("node ioredis 3 channel no-listener opt-in", "notice GAP messages were lost"),
    ("hiredis sync 2 channel", "error GAP messages were lost"),
    ("hiredis sync 2 pattern", "error GAP messages were lost"),
    ("hiredis async 2 channel", "closed GAP messages were lost"),
    ("hiredis async 2 pattern", "closed GAP messages were lost"),
];

struct Subscriber {
    words: &'static str,
    process: Process,
    output: NamedTempFile,
}

impl Subscriber {
    fn start(server: &Server, hiredis: &Path, words: &'static str) -> Self {
        let (program, arguments) = words.split_once(' ').unwrap();
        let (program, script) = match program {
            "redis-py" => (tool("python/bin/python"), Some("tests/clients/slow/redis_py.py")),
            "node" => ("node".into(), Some("tests/clients/slow/node.js")),
            _ => (hiredis.into(), None),
        };
        let output = NamedTempFile::new().unwrap();
        let mut command = Command::new(program);
        command.args(script).arg(server.address.port().to_string()).args(arguments.split(' '));
        command.stdout(output.as_file().try_clone().unwrap()).stderr(output.as_file().try_clone().unwrap());
        Self { words, process: Process(command.spawn().unwrap()), output }
    }

    fn printed(&self) -> String {
        std::fs::read_to_string(&self.output).unwrap()
    }

    fn has_ended(&mut self) -> bool {
        self.process.0.try_wait().unwrap().is_some()
    }

    /// How many messages came in order from the first, and all that it printed after them. It must not have crashed.
    fn outcome(&mut self) -> (usize, String) {
        let printed = self.printed();
        let lines: Vec<_> = printed.lines().filter(|&line| line != "subscribed").collect();
        let count = lines.iter().zip(0..).take_while(|&(line, n)| *line == format!("message {n}")).count();
        let (status, rest) = (self.process.0.wait().unwrap(), lines[count..].join("\n"));
        assert!(status.success(), "{}: {status} after {count} messages: {rest}", self.words);
        (count, rest)
    }
}

/// Stops every client, publishes, waits for `stall`, and lets the clients read on until they end.
fn stall_through_a_flood(flags: &str, stall: Duration) -> Vec<Subscriber> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let hiredis = folder.path().join("hiredis");
    let compile = ["-Wall", "-Wextra", "-Werror", "tests/clients/slow/hiredis.c", "-lhiredis", "-o"];
    succeed(Command::new("cc").args(compile).arg(&hiredis));

    let server = Server::start(flags);
    let mut subscribers = Vec::from(CLIENTS.map(|(words, _)| Subscriber::start(&server, &hiredis, words)));
    for subscriber in &mut subscribers {
        eventually(subscriber.words, || subscriber.has_ended() || subscriber.printed().contains("subscribed"));
        assert!(!subscriber.has_ended(), "{}: {}", subscriber.words, subscriber.printed());
        subscriber.process.signal("STOP");
    }
    let mut publisher = server.connect();
    for n in 0..MESSAGES {
        let mut payload = n.to_string().into_bytes();
        payload.resize(MESSAGE_BYTES, b' ');
        publisher.send(publish("news", &payload));
        let receivers = publisher.reply();
        assert!(receivers.parse::<usize>().is_ok(), "message {n}: {receivers}");
    }
    std::thread::sleep(stall);
    subscribers.iter().for_each(|subscriber| subscriber.process.signal("CONT"));
    for subscriber in &mut subscribers {
        // A client that reconnects misses an `end` that is published meanwhile.
        eventually(&format!("{} ends", subscriber.words), || {
            publisher.call(&["PUBLISH", "news", "end"]);
            std::thread::sleep(Duration::from_millis(20));
            subscriber.has_ended()
        });
    }
    subscribers
}

#[test]
fn a_stalled_client_gets_everything_that_history_has() {
    for mut subscriber in stall_through_a_flood("--threads 2 --max-memory 1GiB --max-age 10m", Duration::ZERO) {
        assert_eq!(subscriber.outcome(), (MESSAGES, String::new()), "{}", subscriber.words);
    }
}

#[test]
fn a_stalled_client_hears_that_messages_are_gone_and_does_not_crash() {
    // The notice must wait for a client that stalls for longer than a closing connection usually lingers.
    let stall = Duration::from_secs(6);
    let subscribers =
        stall_through_a_flood("--threads 2 --max-memory 2MiB --max-buffers 8MiB --max-message 128KiB", stall);
    for (mut subscriber, (words, notice)) in subscribers.into_iter().zip(CLIENTS) {
        let (count, rest) = subscriber.outcome();
        assert!(count < MESSAGES, "{words} lost nothing");
        assert!(
            rest.lines().next().is_some_and(|line| line.contains(notice)),
            "{words}, after {count} messages: {rest}"
        );
    }
}
