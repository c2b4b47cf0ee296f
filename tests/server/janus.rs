use crate::server::*;
use crate::support::*;
use serde_json::{Value, json};
use std::io::BufRead;
use std::time::{Duration, Instant, SystemTime};

struct Janus(Client);

impl Janus {
    fn connect(server: &Server) -> Self {
        let mut janus = Self(Client::connect(server.address_of("janus")));
        let greeting: Value = serde_json::from_str(&janus.frame()).unwrap();
        let seconds =
            greeting["timestamp"][0].as_u64().unwrap() * 1_000_000 + greeting["timestamp"][1].as_u64().unwrap();
        assert!(seconds.abs_diff(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()) < 100, "{greeting}");
        assert!(greeting["token"].is_string(), "{greeting}");
        janus
    }

    fn subscriber(server: &Server, topic: &str) -> Self {
        let mut janus = Self::connect(server);
        janus.0.send(format!("<regular-socket/>\0PING\0PONG\0{}\0", json!({"action": "subscribe", "data": topic})));
        assert_eq!(janus.frame(), "ACK");
        janus
    }

    fn frame(&mut self) -> String {
        let mut frame = Vec::new();
        let _ = self.0.0.read_until(1, &mut frame);
        frame.strip_suffix(&[1]).map_or("closed".into(), text)
    }

    /// The next message, without its timestamp.
    fn message(&mut self) -> String {
        let frame = self.frame();
        assert!(frame.starts_with("{\"timestamp\":[") && serde_json::from_str::<Value>(&frame).is_ok(), "{frame}");
        format!("{{{}", frame.split_once("],").unwrap().1)
    }
}

fn start(flags: &str) -> Server {
    Server::start(&format!("--janus 127.0.0.1:0 {flags}"))
}

#[test]
fn an_object_arrives_with_its_keys_in_order_however_it_was_cut() {
    let server = start("--threads 2");
    let (mut subscriber, mut redis) = (Janus::subscriber(&server, "é\""), server.subscriber("é\""));
    let object = r#"{"topic":"\u00e9\"","event":"e","message_id":1.50,"data":{"z":"}\\","a":["{"]}}"#;
    for piece in [1, 7, 1000] {
        let mut publisher = Janus::connect(&server);
        for piece in format!("<regular-socket/>\0PUBLISH\0{object}").as_bytes().chunks(piece) {
            publisher.0.send(piece);
            std::thread::sleep(Duration::from_micros(200));
        }
        assert_eq!(
            (publisher.frame(), subscriber.message(), text(&redis.payload())),
            ("closed".into(), object.into(), object.into())
        );
    }
    for _ in 0..200 {
        Client::connect(server.address_of("janus")).send(format!("PUBLISH\0{object}\r\n"));
        assert_eq!(subscriber.message(), object);
    }
}

#[test]
fn a_payload_from_elsewhere_is_wrapped_and_cannot_forge_a_frame() {
    let server = start("");
    let (mut subscriber, mut redis) = (Janus::subscriber(&server, "a"), server.connect());
    let cursor = redis.call(&["TMQ.PUSH", "a", "{\"x\":1}\u{1}ACK\u{1}"]);
    let wrapped =
        format!(r#"{{"topic":"a","event":"message","message_id":"{cursor}","data":"{{\"x\":1}}\u0001ACK\u0001"}}"#);
    assert_eq!(subscriber.message(), wrapped);
    redis.send(publish("a", b"\xff\x01"));
    assert_eq!(redis.reply(), "1");
    assert_ends_with(subscriber.message(), r#""data":null,"data_base64":"/wE="}"#);
}

#[test]
fn unsubscribe_has_no_answer_and_is_final() {
    let server = start("");
    let (mut subscriber, mut redis) = (Janus::subscriber(&server, "a"), server.connect());
    subscriber.0.send("{\"data\":\"a\",\"action\":\"unsubscribe\"}\0{\"action\":\"subscribe\",\"data\":\"b\"}\0");
    assert_eq!(subscriber.frame(), "ACK");
    assert_eq!([redis.call(&["PUBLISH", "a", "1"]), redis.call(&["PUBLISH", "b", "2"])], ["0", "1"]);
    assert_ends_with(subscriber.message(), r#""data":"2"}"#);
}

#[test]
fn bad_input_closes_that_connection_alone() {
    let server = start("--max-message 1k");
    let mut bystander = Janus::subscriber(&server, "a");
    for input in [
        "nonsense\0".into(),
        "{\"action\":\"dance\",\"data\":\"a\"}\0".into(),
        "POST / HTTP/1.1\r\n\r\n\0PUBLISH\0{\"topic\":\"a\"}".into(),
        "PUBLISH\0[\"a\"]".into(),
        "PUBLISH\0{\"data\":1}".into(),
        "PUBLISH\0{\"topic\":\"a\",\"data\":\"\u{1}\"}".into(),
        format!("PUBLISH\0{{\"topic\":\"a\",\"data\":\"{}", "x".repeat(2000)),
        "x".repeat(100_000),
    ] {
        let mut client = Janus::connect(&server);
        client.0.send(&input);
        assert_eq!(client.frame(), "closed", "{input}");
    }
    server.connect().call(&["PUBLISH", "a", "first"]);
    assert_ends_with(bystander.message(), r#""data":"first"}"#);
    eventually("the cause is logged", || server.log().contains("max-message allows 1024"));
}

#[test]
fn a_ping_follows_thirty_seconds_without_a_message() {
    let server = start("");
    let mut subscriber = Janus::subscriber(&server, "a");
    std::thread::sleep(Duration::from_secs(1));
    let before_the_message = Instant::now();
    server.connect().call(&["PUBLISH", "a", ""]);
    subscriber.message();
    assert_eq!(subscriber.frame(), "PING");
    assert_less(Duration::from_millis(29_900), before_the_message.elapsed());
}
