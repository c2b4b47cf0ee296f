//! How each server is asked to subscribe and to publish.

use crate::contenders::{Contender, Running};
use crate::links::Link;
use crate::server::request;
use std::io::Write;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// RESP2, or NATS's own protocol.
    Plain,
    Resp3,
    /// Each subscription is a pattern that matches its channel.
    Pattern,
    Shard,
    Tls,
    /// Redis and Valkey add each message to a stream.
    Stream,
    /// Publishers use RESP2.
    Janus,
    WebSocket,
    /// Publishers use WebSocket. Bun has no such subscribers, and uses WebSocket for them too.
    Events,
    /// Events that are objects, as those of several channels are.
    JsonEvents,
    /// Publishers POST, and subscribers use WebSocket.
    Post,
}

#[derive(Clone, Copy)]
pub struct Dialect<'a> {
    pub server: &'a Running,
    pub way: Way,
}

fn masked(payload_len: usize, to: &mut Vec<u8>) {
    match u16::try_from(payload_len) {
        Ok(short @ ..126) => to.extend([0x81, 0x80 | short as u8]),
        Ok(medium) => to.extend([0x81, 0xfe].into_iter().chain(medium.to_be_bytes())),
        Err(_) => to.extend([0x81, 0xff].into_iter().chain((payload_len as u64).to_be_bytes())),
    }
    to.extend([0; 4]);
}

impl Dialect<'_> {
    fn is_nats(self) -> bool {
        self.server.contender == Contender::Nats
    }

    fn is_web(self) -> bool {
        matches!(self.way, Way::WebSocket | Way::Events | Way::JsonEvents | Way::Post)
    }

    fn native(self) -> Link {
        let mut link = Link::open(self.server, self.server.address);
        match (&self.server.token, self.way) {
            _ if self.is_nats() => link.call("CONNECT {\"verbose\":false}\r\nPING\r\n", b"PONG\r\n", 1),
            (Some(token), _) => link.call(request(&["AUTH", token]), b"OK\r\n", 1),
            (_, Way::Resp3) => link.call("HELLO 3\r\nECHO done\r\n", b"done\r\n", 1),
            (_, Way::Tls) => link.call("PING\r\n", b"PONG\r\n", 1),
            _ => {}
        }
        link
    }

    /// A request's line and headers, for tmq's path or else the peers'.
    fn head(self, method: &str, ours: &str, theirs: &str) -> String {
        let target = if self.server.contender.is_tmq() { ours } else { theirs };
        let bearer =
            self.server.token.iter().map(|token| format!("Authorization: Bearer {token}\r\n")).collect::<String>();
        format!("{method} {target} HTTP/1.1\r\nHost: localhost\r\n{bearer}")
    }

    fn websocket(self, theirs: &str) -> Link {
        let mut link = Link::open(self.server, self.server.http);
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
        link.call(self.head("GET", "/ws", theirs) + upgrade, b"\r\n\r\n", 1);
        link
    }

    /// Names that have a star are patterns.
    pub fn subscriber(self, names: &[String]) -> Link {
        let (contender, first) = (self.server.contender, &names[0]);
        let mut link;
        if matches!(self.way, Way::Events | Way::JsonEvents) && contender != Contender::Bun {
            link = Link::open(self.server, self.server.http);
            let query: String = names.iter().map(|name| format!("channel={name}&")).collect();
            let format = if self.way == Way::JsonEvents { "format=json" } else { "" };
            let head = self.head("GET", &format!("/events?{query}{format}"), &format!("/sub/{first}"));
            link.call(head + "Accept: text/event-stream\r\n\r\n", b"\n\n", 1);
        } else if self.is_web() {
            link = self.websocket(&format!("/sub/{first}"));
            for name in names.iter().filter(|_| contender.is_tmq()) {
                let (object, mut frame) = (format!(r#"{{"type":"subscribe","channel":"{name}"}}"#), Vec::new());
                masked(object.len(), &mut frame);
                link.call([frame, object.into()].concat(), b"}", 1);
            }
        } else if self.way == Way::Janus && contender.is_tmq() {
            link = Link::open(self.server, self.server.janus);
            link.call(format!("{{\"action\":\"subscribe\",\"data\":\"{first}\"}}\0"), b"ACK\x01", 1);
        } else {
            link = self.native();
            for (chunk, names) in names.chunks(500).enumerate() {
                let requests =
                    names.iter().enumerate().flat_map(|(at, name)| self.subscription(name, chunk * 500 + at, true));
                match self.is_nats() {
                    true => link.call(requests.chain(*b"PING\r\n").collect::<Vec<_>>(), b"PONG\r\n", 1),
                    false => link.call(
                        requests.collect::<Vec<_>>(),
                        format!(":{}\r\n", chunk * 500 + names.len()).as_bytes(),
                        1,
                    ),
                }
            }
        }
        link
    }

    /// A request to begin or to end a connection's subscription number `id`.
    pub fn subscription(self, name: &str, id: usize, begin: bool) -> Vec<u8> {
        let kind = if name.contains('*') {
            "P"
        } else if self.way == Way::Shard {
            "S"
        } else {
            ""
        };
        match (self.is_nats(), begin) {
            (true, true) => format!("SUB {} {id:06}\r\n", if name == "*" { ">" } else { name }).into(),
            (true, false) => format!("UNSUB {id:06}\r\n").into(),
            (_, true) => request(&[&format!("{kind}SUBSCRIBE"), name]),
            (_, false) => request(&[&format!("{kind}UNSUBSCRIBE"), name]),
        }
    }

    pub fn publisher(self, channel: &str) -> Link {
        match self.way {
            Way::Post => Link::open(self.server, self.server.http),
            Way::WebSocket | Way::Events | Way::JsonEvents => self.websocket(&format!("/pub/{channel}")),
            _ => self.native(),
        }
    }

    pub fn publish(self, channel: &str, payload: &[u8], to: &mut Vec<u8>) {
        let (len, mut number) = (payload.len(), itoa::Buffer::new());
        let mut add = |parts: &[&str]| parts.iter().for_each(|part| to.extend_from_slice(part.as_bytes()));
        let end = match self.way {
            Way::Post => {
                let head = self.head("POST", &format!("/channels/{channel}"), &format!("/pub/{channel}"));
                let _ = write!(to, "{head}Content-Length: {len}\r\n\r\n");
                ""
            }
            Way::WebSocket | Way::Events | Way::JsonEvents if self.server.contender.is_tmq() => {
                let start = [r#"{"type":"publish","channel":""#, channel, r#"","data":""#].concat();
                masked(start.len() + len + 2, to);
                to.extend_from_slice(start.as_bytes());
                "\"}"
            }
            Way::WebSocket | Way::Events | Way::JsonEvents => {
                masked(len, to);
                ""
            }
            Way::Stream if !self.server.contender.is_tmq() => {
                add(&["*5\r\n$4\r\nXADD\r\n$", number.format(channel.len()), "\r\n", channel]);
                add(&["\r\n$1\r\n*\r\n$1\r\nd\r\n$", number.format(len), "\r\n"]);
                "\r\n"
            }
            _ if self.is_nats() => {
                add(&["PUB ", channel, " ", number.format(len), "\r\n"]);
                "\r\n"
            }
            _ => {
                let command =
                    if self.way == Way::Shard { "*3\r\n$8\r\nSPUBLISH\r\n$" } else { "*3\r\n$7\r\nPUBLISH\r\n$" };
                add(&[
                    command,
                    number.format(channel.len()),
                    "\r\n",
                    channel,
                    "\r\n$",
                    itoa::Buffer::new().format(len),
                    "\r\n",
                ]);
                "\r\n"
            }
        };
        to.extend_from_slice(payload);
        to.extend_from_slice(end.as_bytes());
    }

    /// What follows each group of publishes, in a protocol that has no reply to them, to get one for the group.
    pub fn probe(self) -> &'static [u8] {
        if self.is_nats() { b"PING\r\n" } else { b"" }
    }

    /// What each reply has once, if there are replies.
    pub fn reply_mark(self) -> Option<&'static [u8]> {
        match self.way {
            Way::Post => Some(b"HTTP/1.1 2"),
            Way::WebSocket | Way::Events | Way::JsonEvents => None,
            Way::Stream if !self.server.contender.is_tmq() => Some(b"$"),
            _ => Some(if self.is_nats() { b"O" } else { b":" }),
        }
    }
}
