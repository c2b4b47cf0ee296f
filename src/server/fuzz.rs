//! What the targets in `fuzz/` check. The unit tests run the same on mutations of their seeds.

use super::event_loop::{EventLoop, Mail, Shared};
use super::net::Arrival;
use super::protocol::{HTTP, JANUS, REDIS};
use super::session::{Service, parse_cursor};
use super::{Options, parse_duration};
use crate::{Config, Engine, NOW, glob_covers, glob_matches};
use socket2::{Domain, Socket, Type};
use std::cell::RefCell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

/// An event loop that runs on this thread, and only when it is asked to.
struct Bench {
    server: Arc<Shared>,
    event_loop: EventLoop,
    events: mio::Events,
}

thread_local! {
    static BENCH: RefCell<Bench> = {
        let config = Config { max_memory: 64 << 10, max_message: 300, max_name: 40, max_pattern: 40, ..Config::default() };
        let options = Options::from_flags(&["--threads=1".into()]).unwrap();
        let (server, mut polls) = Shared::new(&Engine::new(config).unwrap(), options).unwrap();
        let server = Arc::new(server);
        let event_loop = EventLoop::new(0, Arc::clone(&server), polls.remove(0), Vec::new());
        Bench { server, event_loop, events: mio::Events::with_capacity(8) }.into()
    };
}

impl Bench {
    fn settle(&mut self, mut client: &Socket) {
        loop {
            self.event_loop.turn(&mut self.events, Some(Duration::ZERO)).unwrap();
            let has_heard = client.read(&mut [0; 16384]).is_ok_and(|len| len > 0);
            if !has_heard && self.event_loop.prepare_to_wait() != Some(Duration::ZERO) {
                return;
            }
        }
    }

    /// Sends `pieces` and hangs up. Returns how many messages that published, unless it came to a wait.
    fn converse<'a>(&mut self, service: &'static Service, pieces: impl Iterator<Item = &'a [u8]>) -> Option<u64> {
        let (client, socket) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        let (before, mut has_waited) = (self.server.services.engine.stats().pushed, false);
        self.server.mailboxes[0].send(Mail::Connection(Arrival { socket, service, has_tls: false }, 1));
        for piece in pieces {
            let _ = client.send_with_flags(piece, libc::MSG_NOSIGNAL);
            self.settle(&client);
            has_waited |= self.server.services.metrics.total(|counters| &counters.waiting) > 0;
        }
        client.shutdown(std::net::Shutdown::Write).unwrap();
        while {
            self.settle(&client);
            self.server.services.metrics.total(|counters| &counters.connections) > 0
        } {}
        let left = [
            self.server.services.metrics.total(|it| &it.buffered),
            self.server.services.metrics.total(|it| &it.subscribed),
            self.server.services.metrics.total(|it| &it.panics)
                + self.server.services.metrics.total(|it| &it.slow_subscribers),
        ];
        assert_eq!((left, self.server.services.engine.patterns()), ([0; 3], 0));
        (!has_waited).then(|| self.server.services.engine.stats().pushed - before)
    }
}

/// Nothing panics or leaks, and input has the same effect however it is cut. The first byte says how.
fn converse(service: &'static Service, opening: &[u8], input: &[u8]) {
    let Some((&cut, input)) = input.split_first() else { return };
    let size = usize::from(cut % 32).max(input.len() / 16) + 1;
    BENCH.with_borrow_mut(|bench| {
        let whole = bench.converse(service, [opening, input].into_iter());
        let in_pieces = bench.converse(service, [opening].into_iter().chain(input.chunks(size)));
        // These depend on the connection's descriptor and age.
        let may_differ = input.windows(4).any(|word| word.eq_ignore_ascii_case(b"kill"));
        assert!(
            may_differ || whole.zip(in_pieces).is_none_or(|(whole, in_pieces)| whole == in_pieces),
            "{whole:?} {in_pieces:?}"
        );
    });
}

pub fn resp(input: &[u8]) {
    converse(&REDIS, b"", input);
}

pub fn janus(input: &[u8]) {
    converse(&JANUS, b"", input);
}

pub fn http(input: &[u8]) {
    converse(&HTTP, b"", input);
}

pub fn websocket(input: &[u8]) {
    let handshake = "GET /ws HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
                     Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    converse(&HTTP, handshake.as_bytes(), input);
}

/// Tries every split of the name, and leaves only single elements to the real matcher.
fn slowly_matches(pattern: &[u8], name: &[u8]) -> bool {
    let (mut rest, mut reachable) = (pattern, Vec::from_iter((0..=name.len()).map(|len| len == 0)));
    while !rest.is_empty() {
        let mut len = if matches!(rest, [b'\\', _, ..]) { 2 } else { 1 + usize::from(rest.starts_with(b"[^")) };
        while rest[0] == b'[' && len < rest.len() {
            let is_end = rest[len] == b']';
            len += match rest[len..] {
                [b'\\', _, ..] => 2,
                [_, b'-', _, ..] if !is_end => 3,
                _ => 1,
            };
            if is_end {
                break;
            }
        }
        let element = rest.split_off(..len).unwrap();
        let after = |len: usize| match element {
            b"*" => reachable[..=len].contains(&true),
            _ => len > 0 && reachable[len - 1] && glob_matches(element, &name[len - 1..len]),
        };
        reachable = (0..=name.len()).map(after).collect();
    }
    reachable[name.len()] && (!name.is_empty() || pattern.is_empty())
}

/// The lines are a pattern, a name, and a right that may cover the pattern.
pub fn globs(input: &[u8]) {
    let mut lines = input[..input.len().min(200)].split(|&byte| byte == b'\n');
    let [pattern, name, right] = [(); 3].map(|()| lines.next().unwrap_or_default());
    assert_eq!(glob_matches(pattern, name), slowly_matches(pattern, name));
    assert!(!(glob_covers(right, pattern) && glob_matches(pattern, name)) || glob_matches(right, name));
}

/// A cursor that parses means the same when it is written out again, and has a place in any history.
pub fn cursors(input: &[u8]) {
    let _ = str::from_utf8(input).map(parse_duration);
    let Ok(cursor) = parse_cursor(input) else { return };
    assert!(cursor == NOW || parse_cursor(cursor.to_string().as_bytes()).unwrap() == cursor);
    BENCH.with_borrow(|Bench { server, .. }| {
        let last = server.services.engine.push("cursors", input.get(..100).unwrap_or(input)).unwrap();
        let polled = server.services.engine.poll("cursors", cursor, usize::MAX).unwrap();
        assert!(polled.cursor >= last && (cursor >= last || polled.messages().last().unwrap().timestamp == last));
    });
}

#[test]
fn mutations_of_the_seeds_break_nothing() {
    let targets = [
        ("resp", resp as fn(&[u8])),
        ("janus", janus),
        ("http", http),
        ("websocket", websocket),
        ("globs", globs),
        ("cursors", cursors),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for (name, target) in targets {
        for seed in std::fs::read_dir(format!("fuzz/seeds/{name}")).unwrap() {
            let seed = std::fs::read(seed.unwrap().path()).unwrap();
            for changes in (0..200).map(|round| round % 4) {
                let mut input = seed.clone();
                (0..changes).for_each(|_| input[random.usize(..seed.len())] = seed[random.usize(..seed.len())]);
                target(&input);
            }
        }
    }
}
