//! The same generated commands go to this server and to a real Redis, and the bytes must agree.
//! Only what Redis itself leaves to chance is put in order first, and its id and version are masked.

use crate::server::*;
use crate::support::*;
use fastrand::Rng;
use std::io::{BufRead, ErrorKind, Read};

/// A line, with its body if it has one.
type Token = Vec<u8>;

fn token(from: &mut impl BufRead) -> Option<Token> {
    let mut token = Vec::new();
    from.read_until(b'\n', &mut token).ok().filter(|&len| len > 0)?;
    if let (b'$' | b'=', Ok(len)) = (token[0], text(&token[1..]).trim().parse::<u64>()) {
        from.take(len + 2).read_to_end(&mut token).unwrap();
    }
    Some(token)
}

fn skip_value(from: &mut impl BufRead) {
    let head = token(from).unwrap();
    let each = b"*%".iter().position(|&kind| kind == head[0]).map_or(0, |index| index + 1);
    (0..each * text(&head[1..]).trim().parse().unwrap_or(0)).for_each(|_| skip_value(from));
}

fn is(token: &Token, ending: &str) -> bool {
    token[0] == b'$' && token.ends_with(format!("{ending}\r\n").as_bytes())
}

fn next_token(from: &mut impl BufRead) -> Option<Token> {
    let token = token(from)?;
    if ["\nversion", "\nid", "\nmodules"].iter().any(|key| is(&token, key)) {
        skip_value(from);
    }
    Some(token)
}

fn in_canonical_order(mut tokens: Vec<Token>) -> Vec<String> {
    let mut at = 0;
    while at < tokens.len() {
        let frames = |len, kind| tokens[at..].chunks_exact(len).take_while(|frame| is(&frame[1], kind)).count() * len;
        let (pmessages, unsubscribes) = (frames(5, "\npmessage"), frames(4, "unsubscribe"));
        if pmessages > 0 {
            // A channel's patterns are in a hash table. The order of the publishes stays.
            let mut frames: Vec<_> = tokens[at..at + pmessages].chunks(5).map(<[Token]>::to_vec).collect();
            frames.chunk_by_mut(|a, b| a[3..] == b[3..]).for_each(<[_]>::sort);
            tokens.splice(at..at + pmessages, frames.concat());
        } else if unsubscribes > 0 {
            let mut names: Vec<_> = tokens[at + 2..at + unsubscribes].iter().step_by(4).cloned().collect();
            names.sort();
            tokens[at + 2..].iter_mut().step_by(4).zip(names).for_each(|(token, name)| *token = name);
        } else if let (b'*', Ok(len)) = (tokens[at][0], text(&tokens[at][1..]).trim().parse::<usize>()) {
            let is_name = |token: &Token| NAMES.iter().any(|name| is(token, &format!("\n{name}")));
            tokens.get_mut(at + 1..=at + len).filter(|items| items.iter().all(is_name)).map(<[_]>::sort);
        }
        at += (pmessages + unsubscribes).max(1);
    }
    tokens.iter().map(|token| token.escape_ascii().to_string()).collect()
}

struct Twins {
    control: Client,
    /// Each a connection to Redis, and its counterpart.
    clients: Vec<[Client; 2]>,
    random: Rng,
    history: String,
}

impl Twins {
    fn new(redis: &Redis, server: &Server, seed: u64) -> Self {
        let clients = (0..3).map(|_| [Client::connect(redis.address), server.connect()]).collect();
        Self {
            control: Client::connect(redis.address),
            clients,
            random: Rng::with_seed(seed),
            history: format!("seed {seed}"),
        }
    }

    fn send(&mut self, sender: usize, bytes: &[u8]) {
        self.history += &format!("\n{sender}: {}", bytes.escape_ascii());
        let [theirs, ours] = &mut self.clients[sender];
        theirs.send(bytes);
        let mut rest = bytes;
        while !rest.is_empty() {
            let piece =
                rest.split_off(..if self.random.bool() { rest.len() } else { self.random.usize(1..=rest.len()) });
            ours.send(piece.unwrap());
            std::thread::yield_now();
        }
        // Redis has one thread. By its second answer it has read the bytes and written what they caused.
        (0..2).for_each(|_| assert_eq!(self.control.call(&["PING"]), "PONG"));
        for (receiver, [theirs, ours]) in self.clients.iter_mut().enumerate() {
            let mut bytes = Vec::new();
            theirs.0.get_ref().set_nonblocking(true).unwrap();
            let outcome = theirs.0.read_to_end(&mut bytes);
            assert!(
                outcome.as_ref().map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |_| true),
                "{outcome:?}"
            );
            let mut bytes = &bytes[..];
            let expected: Vec<_> = std::iter::from_fn(|| next_token(&mut bytes)).collect();
            let got = expected.iter().map_while(|_| next_token(&mut ours.0)).collect();
            let tail = &self.history[self.history.len().saturating_sub(3000)..];
            assert_eq!(in_canonical_order(got), in_canonical_order(expected), "on {receiver}, after {tail}");
        }
    }

    fn finish(mut self) {
        for client in 0..self.clients.len() {
            self.send(client, b"RESET\r\nRESET\r\nQUIT\r\n");
        }
        self.clients.iter_mut().for_each(|[_, ours]| assert_eq!(ours.reply(), "closed"));
    }
}

const NAMES: [&str; 6] = ["a", "b", "ab", "abc", "c d", ""];
const PATTERNS: [&str; 6] = ["*", "a*", "?", "*b*", "[ac]*", ""];

/// No login fails here, because Redis drops that error if another reply is waiting to be sent.
/// `%n` is a name, `%p` a pattern and `%d` a payload. A `?` drops the word half of the time.
const COMMANDS: &str = "
    PUBLISH %n %d; PUBLISH %n %d; PUBLISH %n %d; publish %n %d; SPUBLISH %n %d; SPUBLISH %n %d; PUBLISH %n;
    SUBSCRIBE %n ?%n; PSUBSCRIBE %p ?%p; SSUBSCRIBE %n ?%n; Subscribe ?%n;
    UNSUBSCRIBE ?%n ?%n; PUNSUBSCRIBE ?%p; SUNSUBSCRIBE ?%n;
    PUBSUB CHANNELS ?%p; pubsub shardchannels ?%p; PUBSUB NUMSUB ?%n ?%n; PUBSUB SHARDNUMSUB %n; PUBSUB NUMPAT ?%n;
    PUBSUB CHANNELS a b; PUBSUB ?nothing;
    PING ?%d ?%d; ECHO ?%d; RESET; RESET ?%n; SELECT ?1; SELECT 16; SELECT x; SELECT 99999999999;
    HELLO 3; HELLO 3; HELLO ?2; HELLO 4; HELLO x; HELLO 3 AUTH default ?%n; HELLO 3 SETNAME %n;
    AUTH default ?%n; AUTH a b c; MULTI; MULTI ?%n; EXEC; EXEC; EXEC ?%n; DISCARD;
    CLIENT SETNAME ?%n; CLIENT GETNAME; client ?nothing; CLIENT REPLY maybe; CLIENT LIST TYPE nothing; CLIENT LIST ID 999999;
    CLIENT KILL ID 999999; CLIENT KILL 127.0.0.1:1; CLIENT KILL ID 0; CLIENT KILL TYPE;
    CLIENT TRACKING ON OPTIN ?NOLOOP; CLIENT TRACKING ?off; CLIENT TRACKING maybe; CLIENT TRACKING ON PREFIX;
    CLIENT TRACKING ON REDIRECT x; CLIENT TRACKING ON nothing;
    CONFIG GET ?save; CONFIG GET nothing; INFO nothing; NOTHING %d ?%d;
    CLIENT REPLY OFF, PUBLISH %n %d, NOTHING a, CLIENT REPLY ON, PING;
    CLIENT REPLY SKIP, PUBLISH %n %d, PING";
/// Redis 7 lacks these, or words them differently.
const COMMANDS_OF_REDIS_8: &str = "; CLIENT SETINFO lib-name %n; CLIENT SETINFO ?LIB-VER %n %n; NOTHING";

fn generate(random: &mut Rng, template: &str) -> Vec<u8> {
    let mut word = |word: &str| {
        let word = word.strip_prefix('?').map_or(Some(word), |word| random.bool().then_some(word))?;
        Some(match word {
            "%n" => random.choice(NAMES).unwrap().into(),
            "%p" => random.choice(PATTERNS).unwrap().into(),
            "%d" => format!("{}{}", random.u32(..), random.choice(["", " '\"", "\r\n", "\0é"]).unwrap()),
            _ => word.to_string(),
        })
    };
    let words: Vec<_> = template.split_whitespace().filter_map(&mut word).collect();
    if random.u8(..4) > 0 {
        return request(&words);
    }
    let quoted = words.iter().map(|word| format!("\"{}\" ", word.as_bytes().escape_ascii()));
    (quoted.collect::<String>() + random.choice(["\r\n", "\n"]).unwrap()).into()
}

#[test]
fn generated_commands_get_the_same_bytes() {
    let (redis, server) = (Redis::start(), Server::start("--threads 2"));
    let all = [COMMANDS, if redis.is_8_or_later { COMMANDS_OF_REDIS_8 } else { "" }].concat();
    for seed in 0..60 {
        let mut twins = Twins::new(&redis, &server, seed);
        twins.send(0, b"AUTH bob x\r\n");
        twins.send(0, b"HELLO 3 AUTH bob x\r\n");
        for _ in 0..300 {
            let sender = twins.random.usize(..3);
            // Redis 7 puts a client's own message before its reply, so there one client publishes alone.
            let is_allowed = |command: &&str| {
                let has = |word| command.to_uppercase().contains(word);
                redis.is_8_or_later || !has(if sender == 0 { "SUBSCRIBE" } else { "PUBLISH" })
            };
            let commands: Vec<_> = all.split(';').filter(is_allowed).collect();
            let picked: Vec<_> =
                (0..twins.random.usize(1..4)).map(|_| *twins.random.choice(&commands).unwrap()).collect();
            let bytes: Vec<_> =
                picked.join(",").split(',').flat_map(|template| generate(&mut twins.random, template)).collect();
            twins.send(sender, &bytes);
        }
        twins.finish();
    }
}

#[test]
fn generated_patterns_match_the_same_names() {
    let (redis, server) = (Redis::start(), Server::start("--threads 2"));
    // Where C's `char` is unsigned, Redis orders high bytes differently.
    let high = if cfg!(target_arch = "x86_64") { 0xe9 } else { b'z' };
    for seed in 0..10 {
        let mut twins = Twins::new(&redis, &server, seed);
        for (sender, command, alphabet, longest) in
            [(1, "PSUBSCRIBE", &b"aabc**?[[]]^-\\"[..], 8), (0, "PUBLISH", b"aaabbc*[]^-\\", 5)]
        {
            for _ in 0..300 {
                let len = twins.random.usize(..longest);
                let word: Vec<_> =
                    (0..len).map(|_| twins.random.choice([alphabet, &[high]].concat()).unwrap()).collect();
                twins.send(sender, &request(&[command.as_bytes(), &word, b"x"][..3 - sender]));
            }
        }
        twins.finish();
    }
}
