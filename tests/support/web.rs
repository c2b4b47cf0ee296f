//! Plain clients for HTTP and Server-Sent Events, and tungstenite's for WebSocket.
#![allow(dead_code)]

use crate::server::{Client, Server};
use crate::support::{PATIENCE, text};
use serde_json::Value;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};
use tungstenite::{Message, WebSocket};

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.header("Content-Type"), Some("application/json"));
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn is_error(&self, status: u16, cause: &str) {
        assert!(
            self.status == status && string(&self.json()["error"]).contains(cause),
            "{}{}",
            self.head,
            text(&self.body)
        );
    }
}

#[track_caller]
pub fn string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}")).into()
}

/// Each of `headers` ends with CRLF.
pub fn http_request(method: &str, target: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
    let head = format!("{method} {target} HTTP/1.1\r\n{host}{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

#[derive(Debug, Default, PartialEq)]
pub struct ServerEvent {
    /// Empty for a plain message.
    pub name: String,
    pub data: String,
}

/// A response's body, without the framing of its chunks.
struct Body {
    client: Client,
    /// What is left of this chunk. `None` for a body that is not chunked.
    left: Option<usize>,
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let (from, mut line) = (&mut self.client.0, String::new());
        let Some(left) = &mut self.left else { return from.read(buffer) };
        if *left == 0 {
            from.read_line(&mut line)?;
            let size = line.strip_suffix("\r\n").ok_or_else(|| std::io::Error::other("the last chunk is missing"))?;
            *left = usize::from_str_radix(size, 16).unwrap();
        }
        let len = from.take(*left as u64).read(buffer)?;
        *left -= len;
        if *left == 0 {
            line.clear();
            from.read_line(&mut line)?;
            assert!("\r\n".starts_with(&line), "a chunk ends with {line:?}");
            if line.len() < 2 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(len)
    }
}

pub struct EventStream {
    body: BufReader<Body>,
    /// What a browser would come back with.
    pub last_id: String,
}

impl EventStream {
    /// For a client that has read `response`.
    #[track_caller]
    pub fn new(client: Client, response: &Response) -> Self {
        assert_eq!(response.header("Content-Type"), Some("text/event-stream"), "{}", text(&response.body));
        let left = response.header("Transfer-Encoding").map(|_| 0);
        Self { body: BufReader::new(Body { client, left }), last_id: String::new() }
    }

    /// Reads the next event, or returns `None` for a heartbeat.
    pub fn block(&mut self) -> Option<ServerEvent> {
        Some(self.try_event().expect("the stream ended")).filter(|event| event.name != "heartbeat")
    }

    /// The next event of any kind. The error is `UnexpectedEof` if the stream ends.
    pub fn try_event(&mut self) -> std::io::Result<ServerEvent> {
        let (mut name, mut data, mut line) = (String::new(), Vec::new(), String::new());
        loop {
            line.clear();
            self.body.read_line(&mut line)?;
            if !line.ends_with('\n') {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            assert!(!line.contains('\r'), "{line:?}");
            match line.trim_end_matches('\n').split_once(": ") {
                Some(("id", id)) => self.last_id = id.into(),
                Some(("event", event)) => name = event.into(),
                Some(("data", more)) => data.push(more.to_string()),
                _ if line == "\n" => {
                    assert!(!data.is_empty(), "some clients forget an id that has no data, and others show it");
                    return Ok(ServerEvent { name, data: data.join("\n") });
                }
                _ => assert!(line.starts_with(':') || line.starts_with("retry: "), "{line:?}"),
            }
        }
    }

    /// All that comes until the server ends the stream.
    pub fn rest(&mut self) -> String {
        std::io::read_to_string(&mut self.body).unwrap()
    }

    pub fn event(&mut self) -> ServerEvent {
        std::iter::repeat_with(|| self.block()).flatten().next().unwrap()
    }

    #[track_caller]
    pub fn data(&mut self) -> String {
        let event = self.event();
        assert_eq!(event.name, "", "{event:?}");
        event.data
    }

    #[track_caller]
    pub fn json(&mut self, name: &str) -> Value {
        let event = self.event();
        assert_eq!(event.name, name, "{event:?}");
        serde_json::from_str(&event.data).unwrap()
    }
}

pub struct Socket(pub WebSocket<TcpStream>);

impl Socket {
    pub fn send(&mut self, request: Value) {
        self.0.send(Message::text(request.to_string())).unwrap();
    }

    /// The next object that is not a heartbeat.
    #[track_caller]
    pub fn next(&mut self) -> Value {
        let object: Value = serde_json::from_str(self.0.read().unwrap().to_text().unwrap()).unwrap();
        if object["type"] == "heartbeat" { self.next() } else { object }
    }

    #[track_caller]
    pub fn call(&mut self, request: Value) -> Value {
        self.send(request);
        self.next()
    }

    /// The code with which the server closes next.
    #[track_caller]
    pub fn close_code(&mut self) -> u16 {
        match self.0.read().unwrap() {
            Message::Close(Some(frame)) => frame.code.into(),
            other => panic!("{other:?}"),
        }
    }
}

impl Client {
    /// Reads a response up to its body.
    #[track_caller]
    pub fn head(&mut self) -> Response {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(self.0.read_line(&mut head).unwrap() > 0, "closed after {head:?}");
        }
        Response { status: head[9..12].parse().unwrap(), head, body: Vec::new() }
    }

    #[track_caller]
    pub fn response(&mut self) -> Response {
        self.try_response().expect("the response is missing or cut short")
    }

    /// `None` if the connection ends before the response has come, or inside its body.
    pub fn try_response(&mut self) -> Option<Response> {
        let mut response = (!self.is_at_end()).then(|| self.head())?;
        response.body.resize(response.header("Content-Length").map_or(0, |len| len.parse().unwrap()), 0);
        self.0.read_exact(&mut response.body).ok().map(|()| response)
    }

    #[track_caller]
    pub fn http(&mut self, method: &str, target: &str, headers: &str, body: &[u8]) -> Response {
        self.send(http_request(method, target, headers, body));
        self.response()
    }

    /// Opens a stream, and reads its first id.
    #[track_caller]
    pub fn events(mut self, query: &str, last_id: &str) -> EventStream {
        let headers = if last_id.is_empty() { String::new() } else { format!("Last-Event-ID: {last_id}\r\n") };
        let response = self.http("GET", &format!("/events?{query}"), &headers, b"");
        let mut stream = EventStream::new(self, &response);
        assert_eq!(stream.block(), None);
        stream
    }

    pub fn websocket(self, query: &str) -> Socket {
        Socket(tungstenite::client(format!("ws://localhost/ws?{query}"), self.0.into_inner()).unwrap().0)
    }

    /// Whether the server closes with nothing more to say.
    pub fn is_closed(&mut self) -> bool {
        self.0.read(&mut [0]).map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |len| len == 0)
    }
}

impl Server {
    pub fn with_http(flags: &str) -> Self {
        Self::start(&format!("--http 127.0.0.1:0 {flags}"))
    }

    pub fn http_address(&self) -> SocketAddr {
        self.address_of("http")
    }

    pub fn web(&self) -> Client {
        Client::connect(self.http_address())
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        self.web().http("GET", target, "", b"")
    }

    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        let all = text(&self.get("/metrics").body);
        all.lines().find_map(|line| line.strip_prefix(&format!("tmq_{name} "))).expect(&all).parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, expected: u64) {
        let started = Instant::now();
        loop {
            let found = self.metric(name);
            if found == expected {
                return;
            }
            assert!(started.elapsed() < PATIENCE, "{name} stays at {found}, not {expected}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Checks that the server has closed no client for its lag, for memory, or after a panic.
    #[track_caller]
    pub fn assert_closed_nobody(&self) {
        for name in ["slow_subscribers_total", "shed_connections_total", "panics_total"] {
            assert_eq!(self.metric(name), 0, "{name}: {}", self.log());
        }
    }

    /// Returns the cursor.
    #[track_caller]
    pub fn post(&self, channel: &str, body: impl AsRef<[u8]>) -> String {
        string(&self.web().http("POST", &format!("/channels/{channel}"), "", body.as_ref()).json()["cursor"])
    }
}
