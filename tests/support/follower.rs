//! One subscriber for every protocol that streams, and numbered messages to check it with.
//!
//! A topic with a `*` in it is a pattern, and any other is a channel.
#![allow(dead_code)]

use crate::server::{Client, Frame, Server, publish, request};
use crate::support::text;
use crate::web::{EventStream, Socket, string};
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, ErrorKind};
use std::ops::Range;
use tungstenite::Message;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Protocol {
    /// `SUBSCRIBE` and `PSUBSCRIBE`.
    Redis,
    /// `TMQ.SUBSCRIBE` and `TMQ.PSUBSCRIBE`.
    Cursors,
    Janus,
    Events,
    WebSocket,
}

use Protocol::*;

pub const PROTOCOLS: [Protocol; 5] = [Redis, Cursors, Janus, Events, WebSocket];
pub const WITH_PATTERNS: [Protocol; 4] = [Redis, Cursors, Events, WebSocket];
pub const WITH_CURSORS: [Protocol; 3] = [Cursors, Events, WebSocket];

#[derive(Debug, PartialEq)]
pub enum Item {
    /// `number` is that of a [`payload`]. `cursor` is 0 in a protocol that has none.
    Message {
        topic: String,
        channel: String,
        number: u64,
        cursor: u64,
    },
    Gap {
        topic: String,
        cursor: u64,
        missed: Option<u64>,
    },
    Subscribed {
        topic: String,
        cursor: u64,
    },
    Unsubscribed(String),
    Heartbeat(Option<u64>),
    Pong,
    /// Anything else, such as an error, a notice of loss or a broken connection.
    Other(String),
    Closed,
}

/// Text of at least `len` bytes, all of which follow from `number` and `len`.
pub fn payload(number: u64, len: usize) -> String {
    let start = format!("{number} {len} ");
    let filler = char::from(b'a' + (number % 26) as u8).to_string().repeat(len.saturating_sub(start.len()));
    start + &filler
}

/// The number of an intact [`payload`].
#[track_caller]
pub fn number_of(data: &str) -> u64 {
    let mut words = data.splitn(3, ' ').map(str::parse::<u64>);
    match (words.next(), words.next()) {
        (Some(Ok(number)), Some(Ok(len))) if data == payload(number, len as usize) => number,
        _ => panic!("a corrupt payload of {} bytes: {data:.100}", data.len()),
    }
}

/// Publishes a [`payload`] for each number, in order, from one connection. Returns each one's count of receivers.
pub fn publish_numbers(server: &Server, numbers: Range<u64>, len: usize, channel: impl Fn(u64) -> String) -> Vec<u64> {
    let (mut client, mut receivers) = (server.connect(), Vec::new());
    for batch in Vec::from_iter(numbers).chunks((200_000 / len.max(1)).clamp(1, 1000)) {
        client.send(Vec::from_iter(batch.iter().map(|&n| publish(&channel(n), payload(n, len).as_bytes()))).concat());
        for reply in batch.iter().map(|_| client.reply()) {
            receivers.push(reply.parse().unwrap_or_else(|_| panic!("a publish got {reply}")));
        }
    }
    receivers
}

/// For [`publish_numbers`]: always the same channel.
pub fn on(channel: &str) -> impl Fn(u64) -> String {
    move |_| channel.into()
}

/// Whether `topic`, in which a `*` may only come last, covers `channel`.
pub fn covers(topic: &str, channel: &str) -> bool {
    topic.strip_suffix('*').map_or(topic == channel, |prefix| channel.starts_with(prefix))
}

fn kind(topic: &str) -> &'static str {
    if topic.contains('*') { "pattern" } else { "channel" }
}

fn cursor_in(value: &Value) -> Option<u64> {
    value.as_str().map(|cursor| cursor.parse().unwrap())
}

enum Link {
    /// RESP or Janus.
    Plain(Client),
    Events(EventStream),
    WebSocket(Box<Socket>),
}

/// Panics when a protocol with cursors delivers messages out of timestamp order.
pub struct Follower {
    pub protocol: Protocol,
    link: Link,
    /// Each confirmed topic, and the cursor from which it would resume.
    pub cursors: BTreeMap<String, u64>,
    /// What came between the first confirmations.
    early: VecDeque<Item>,
    latest: u64,
}

impl Follower {
    /// Subscribes from now on, and waits for the confirmations.
    pub fn live(server: &Server, protocol: Protocol, topics: &[impl AsRef<str>]) -> Self {
        Self::open(server, protocol, &Vec::from_iter(topics.iter().map(|topic| (topic.as_ref(), None))))
    }

    pub fn since(server: &Server, protocol: Protocol, topics: &[impl AsRef<str>], cursor: u64) -> Self {
        Self::open(server, protocol, &Vec::from_iter(topics.iter().map(|topic| (topic.as_ref(), Some(cursor)))))
    }

    /// An event stream takes the first topic's cursor for all.
    pub fn open(server: &Server, protocol: Protocol, topics: &[(&str, Option<u64>)]) -> Self {
        let mut client = match protocol {
            Redis | Cursors => server.connect(),
            Janus => Client::connect(server.address_of("janus")),
            Events | WebSocket => server.web(),
        };
        // Otherwise the kernel grows the buffer of a client that has read quickly, and hides its next stall.
        socket2::SockRef::from(client.0.get_ref()).set_recv_buffer_size(128 << 10).unwrap();
        let mut cursors = BTreeMap::new();
        let link = match protocol {
            Redis | Cursors => Link::Plain(client),
            Janus => {
                client.0.skip_until(1).unwrap();
                Link::Plain(client)
            }
            WebSocket => Link::WebSocket(client.websocket("").into()),
            Events => {
                let query = Vec::from_iter(topics.iter().map(|(topic, _)| format!("{}={topic}", kind(topic))));
                let stream = client.events(&query.join("&"), &topics[0].1.map_or(String::new(), |it| it.to_string()));
                cursors.extend(
                    topics.iter().map(|(topic, _)| (topic.to_string(), stream.last_id.parse::<u64>().unwrap())),
                );
                Link::Events(stream)
            }
        };
        let mut this = Self { protocol, link, cursors, early: VecDeque::new(), latest: 0 };
        if protocol != Events {
            this.subscribe(topics);
            this.await_confirmations(topics);
        }
        this
    }

    fn await_confirmations(&mut self, topics: &[(&str, Option<u64>)]) {
        if self.protocol == Janus {
            self.cursors.extend(topics.iter().map(|(topic, _)| (topic.to_string(), 0)));
        }
        let mut confirmed = 0;
        while confirmed < topics.len() {
            match self.read() {
                Item::Subscribed { topic, cursor } => {
                    self.cursors.extend((self.protocol != Janus).then_some((topic, cursor)));
                    confirmed += 1;
                }
                Item::Heartbeat(_) => {}
                item @ (Item::Message { .. } | Item::Gap { .. }) => self.early.push_back(item),
                other => panic!("{:?} got {other:?} after {confirmed} confirmations", self.protocol),
            }
        }
    }

    /// Connects again, and goes on after the last item that was taken.
    pub fn resume(&mut self, server: &Server) {
        let id = if let Link::Events(stream) = &self.link { Some(stream.last_id.parse().unwrap()) } else { None };
        let topics = Vec::from_iter(self.cursors.iter().map(|(topic, &cursor)| (&topic[..], id.or(Some(cursor)))));
        *self = Self::open(server, self.protocol, &topics);
    }

    /// Only sends the request, as do `unsubscribe` and `ping`.
    pub fn subscribe(&mut self, topics: &[(&str, Option<u64>)]) {
        match (&mut self.link, self.protocol) {
            (Link::WebSocket(socket), _) => {
                let object = |&(topic, since): &(&str, Option<u64>)| match since {
                    Some(since) => json!({ "type": "subscribe", kind(topic): topic, "since": since.to_string() }),
                    None => json!({ "type": "subscribe", kind(topic): topic }),
                };
                socket.send(topics.iter().map(object).collect());
            }
            (Link::Plain(client), Janus) => {
                for (topic, _) in topics {
                    client.send(format!("{}\0", json!({ "action": "subscribe", "data": topic })));
                }
            }
            (Link::Plain(client), protocol) => {
                for (wanted, command) in [("channel", "SUBSCRIBE"), ("pattern", "PSUBSCRIBE")] {
                    let mut words = vec![format!("{}{command}", if protocol == Cursors { "TMQ." } else { "" })];
                    for (topic, since) in topics.iter().filter(|(topic, _)| kind(topic) == wanted) {
                        words.push(topic.to_string());
                        words.extend((protocol == Cursors).then(|| since.map_or("$".into(), |it| it.to_string())));
                    }
                    if words.len() > 1 {
                        client.send(request(&words));
                    }
                }
            }
            (Link::Events(_), _) => panic!("an event stream takes no requests"),
        }
    }

    pub fn unsubscribe(&mut self, topic: &str) {
        match (&mut self.link, self.protocol) {
            (Link::WebSocket(socket), _) => socket.send(json!({ "type": "unsubscribe", kind(topic): topic })),
            (Link::Plain(client), Redis | Cursors) => {
                client.send(request(&[if topic.contains('*') { "PUNSUBSCRIBE" } else { "UNSUBSCRIBE" }, topic]));
            }
            (_, protocol) => panic!("{protocol:?} confirms no unsubscribe"),
        }
    }

    pub fn ping(&mut self) {
        match (&mut self.link, self.protocol) {
            (Link::WebSocket(socket), _) => socket.0.send(Message::Ping(Vec::new().into())).unwrap(),
            (Link::Plain(client), Redis | Cursors) => client.send("PING\r\n"),
            (_, protocol) => panic!("{protocol:?} answers no ping"),
        }
    }

    /// The next item, which may be a heartbeat.
    pub fn item(&mut self) -> Item {
        let item = self.early.pop_front().unwrap_or_else(|| self.read());
        match &item {
            Item::Message { topic, cursor, .. } | Item::Gap { topic, cursor, .. } => {
                match self.cursors.get_mut(topic) {
                    Some(own) => *own = *cursor,
                    None => panic!("{:?} is not subscribed for {item:?}", self.protocol),
                }
            }
            Item::Subscribed { topic, cursor } => _ = self.cursors.insert(topic.clone(), *cursor),
            Item::Unsubscribed(topic) => _ = self.cursors.remove(topic),
            Item::Heartbeat(Some(cursor)) => self.cursors.values_mut().for_each(|own| *own = (*own).max(*cursor)),
            _ => {}
        }
        item
    }

    /// The next item that is not a heartbeat.
    pub fn next(&mut self) -> Item {
        let started = std::time::Instant::now();
        loop {
            match self.item() {
                Item::Heartbeat(_) => {
                    assert!(started.elapsed() < crate::support::PATIENCE, "{:?} gets only heartbeats", self.protocol);
                }
                item => return item,
            }
        }
    }

    /// Checks that exactly these messages come next.
    #[track_caller]
    pub fn expect(&mut self, numbers: impl IntoIterator<Item = u64>) {
        for expected in numbers {
            match self.next() {
                Item::Message { number, .. } if number == expected => {}
                other => panic!("{:?} expected message {expected}, and got {other:?}", self.protocol),
            }
        }
    }

    /// Checks that messages come in order from `*next` on, advances `next`, and returns the first other item.
    #[track_caller]
    pub fn after_messages(&mut self, next: &mut u64) -> Item {
        loop {
            match self.next() {
                Item::Message { number, .. } => assert_eq!(number, *next, "{:?}", self.protocol),
                other => return other,
            }
            *next += 1;
        }
    }

    fn read(&mut self) -> Item {
        let item = match (&mut self.link, self.protocol) {
            (Link::Plain(client), Janus) => read_janus(client),
            (Link::Plain(client), protocol) => read_redis(client, protocol, &self.cursors),
            (Link::Events(stream), _) => read_event(stream, &self.cursors),
            (Link::WebSocket(socket), _) => read_websocket(socket),
        };
        match item {
            // A new subscription may start in the past.
            Item::Subscribed { .. } => self.latest = 0,
            Item::Message { cursor, .. } => {
                assert!(cursor >= self.latest, "{:?} got {item:?} after cursor {}", self.protocol, self.latest);
                self.latest = cursor;
            }
            _ => {}
        }
        item
    }
}

fn read_redis(client: &mut Client, protocol: Protocol, topics: &BTreeMap<String, u64>) -> Item {
    if client.is_at_end() {
        return Item::Closed;
    }
    let frame = client.frame().expect("the stream ended inside a frame");
    let Frame::List(items) = &frame else { return Item::Other(frame.to_string()) };
    let mut words: Vec<_> = items.iter().map(Frame::to_string).collect();
    let has_cursor = protocol == Cursors && words[0].ends_with("message");
    let cursor = if has_cursor { words.pop().unwrap().parse().unwrap() } else { 0 };
    let message = |topic: &str, channel: &str, data| Item::Message {
        topic: topic.into(),
        channel: channel.into(),
        number: number_of(data),
        cursor,
    };
    match (&Vec::from_iter(words.iter().map(String::as_str))[..], protocol) {
        (&["message", channel, data], _) if topics.contains_key(channel) => message(channel, channel, data),
        (&["pmessage", pattern, channel, data], _) if topics.contains_key(pattern) => message(pattern, channel, data),
        (&["subscribe" | "psubscribe", topic, _], Redis) => Item::Subscribed { topic: topic.into(), cursor: 0 },
        (&["subscribe" | "psubscribe", topic, _, cursor], Cursors) => {
            Item::Subscribed { topic: topic.into(), cursor: cursor.parse().unwrap() }
        }
        (&["unsubscribe" | "punsubscribe", topic, _], _) => Item::Unsubscribed(topic.into()),
        (&[name @ ("gap" | "pgap"), topic, cursor, missed], Cursors) => {
            assert_eq!(name == "pgap", topic.contains('*'), "{frame}");
            let missed = (missed != "-1").then(|| missed.parse().unwrap());
            Item::Gap { topic: topic.into(), cursor: cursor.parse().unwrap(), missed }
        }
        (&["heartbeat", cursor], Cursors) => Item::Heartbeat(Some(cursor.parse().unwrap())),
        (&["pong", _], _) => Item::Pong,
        _ => Item::Other(format!("{:.200}", frame.to_string())),
    }
}

fn read_janus(client: &mut Client) -> Item {
    if client.is_at_end() {
        return Item::Closed;
    }
    let mut frame = Vec::new();
    client.0.read_until(1, &mut frame).unwrap();
    match frame.strip_suffix(&[1]).unwrap_or_else(|| panic!("the stream ended inside {:.100}", text(&frame))) {
        b"ACK" => Item::Subscribed { topic: String::new(), cursor: 0 },
        b"PING" => Item::Heartbeat(None),
        object => {
            let object: Value = serde_json::from_slice(object).unwrap();
            let (channel, number) = (string(&object["topic"]), number_of(&string(&object["data"])));
            Item::Message { topic: channel.clone(), channel, number, cursor: 0 }
        }
    }
}

fn read_event(stream: &mut EventStream, topics: &BTreeMap<String, u64>) -> Item {
    let event = match stream.try_event() {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Item::Closed,
        Err(error) => return Item::Other(error.to_string()),
        Ok(event) => event,
    };
    let id = stream.last_id.parse().unwrap();
    match (&event.name[..], topics.keys().next().filter(|only| topics.len() == 1 && !only.contains('*'))) {
        ("heartbeat", _) => Item::Heartbeat(Some(id)),
        ("", Some(only)) => {
            Item::Message { topic: only.clone(), channel: only.clone(), number: number_of(&event.data), cursor: id }
        }
        ("", None) => from_json("message", &serde_json::from_str(&event.data).unwrap()),
        (name, _) => from_json(name, &serde_json::from_str(&event.data).unwrap()),
    }
}

fn read_websocket(socket: &mut Socket) -> Item {
    match socket.0.read() {
        Err(error) => Item::Other(error.to_string()),
        Ok(Message::Pong(_)) => Item::Pong,
        Ok(Message::Close(_)) => Item::Closed,
        Ok(message) => {
            let object: Value = serde_json::from_slice(&message.into_data()).unwrap();
            from_json(&string(&object["type"]), &object)
        }
    }
}

fn from_json(kind: &str, object: &Value) -> Item {
    let (topic, cursor) =
        (|| string(object.get("pattern").unwrap_or(&object["channel"])), cursor_in(&object["cursor"]));
    match kind {
        "message" => Item::Message {
            topic: topic(),
            channel: string(&object["channel"]),
            number: number_of(&string(&object["data"])),
            cursor: cursor.unwrap(),
        },
        "gap" => Item::Gap { topic: topic(), cursor: cursor.unwrap_or(0), missed: object["missed"].as_u64() },
        "subscribed" => Item::Subscribed { topic: topic(), cursor: cursor.unwrap() },
        "unsubscribed" => Item::Unsubscribed(topic()),
        "heartbeat" => Item::Heartbeat(cursor),
        _ => Item::Other(object.to_string()),
    }
}

impl Server {
    /// Listens for every protocol.
    pub fn with_all(flags: &str) -> Self {
        Self::with_http(&format!("--janus 127.0.0.1:0 {flags}"))
    }

    /// A cursor after all that has been published, for any topic.
    pub fn cursor(&self) -> u64 {
        self.post("cursor", "").parse().unwrap()
    }
}
