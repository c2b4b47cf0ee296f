//! What an operator sees and sets: metrics, logs, limits and stopping.

use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;

#[test]
fn prometheuss_own_parser_reads_the_metrics() {
    let server = Server::with_http("");
    let mut subscriber = server.subscriber("a");
    server.post("a", "x");
    subscriber.payload();
    let script = "import sys; from prometheus_client.parser import text_string_to_metric_families as read
for family in read(sys.argv[1]): print(family.type, family.samples[0].name, family.samples[0].value)";
    let read =
        succeed(Command::new(tool("python/bin/python")).args(["-c", script, &text(&server.get("/metrics").body)]));
    assert!(read.contains("counter tmq_messages_published_total 1") && read.contains("gauge tmq_channels 1"), "{read}");
    assert_contains(server.log(), "max-memory=256MiB");
    assert_contains(server.log(), "max-connections=100000");
}

#[test]
fn sigterm_delivers_all_that_was_acknowledged_and_exits_with_0() {
    let mut server = Server::with_http("--threads 2");
    let (mut subscribers, _idle) = ([server.subscriber("a"), server.subscriber("a")], server.connect());
    let (mut socket, mut poll) = (server.web().websocket(""), server.web());
    poll.send(http_request("GET", "/channels/quiet?wait=3600", "", b""));
    eventually("it waits", || server.metric("long_polls") == 1);
    let mut publisher = server.connect();
    let mut requests = publisher.0.get_ref().try_clone().unwrap();
    let flood = std::thread::spawn(move || {
        (0..200_000).try_for_each(|n| requests.write_all(&publish("a", &numbered(0, n, 100))))
    });
    (0..20_000).for_each(|_| assert_eq!(publisher.reply(), "2"));
    server.signal("TERM");
    let acknowledged = 20_000 + std::iter::from_fn(|| publisher.frame()).count();
    for subscriber in &mut subscribers {
        let delivered = std::iter::from_fn(|| subscriber.frame()).count();
        assert!(delivered >= acknowledged, "{delivered} of {acknowledged}");
    }
    assert_eq!(socket.close_code(), 1001);
    assert_eq!(poll.response().json()["messages"], json!([]));
    assert_eq!(server.process.0.wait().unwrap().code(), Some(0));
    let _ = flood.join().unwrap();
}

#[test]
fn a_subscriber_that_never_reads_does_not_keep_the_server_from_stopping() {
    let mut server = Server::with_http("");
    let _stalled = server.subscriber("a");
    server.post("a", vec![0; 20 << 20]);
    server.signal("INT");
    assert_eq!(server.process.0.wait().unwrap().code(), Some(0));
}

#[test]
fn connections_and_subscriptions_are_limited_and_the_log_is_too() {
    let server = Server::with_http("--max-connections 2 --max-subscriptions 2");
    let (mut one, mut socket) = (server.subscriber("a"), server.web().websocket(""));
    (0..100).for_each(|_| assert_eq!(server.connect().reply(), "-ERR max number of clients reached"));
    server.web().response().is_error(503, "max-connections");
    assert_eq!(one.call(&["SUBSCRIBE", "b", "c"]), "-ERR too many subscriptions: max-subscriptions allows 2");
    assert_eq!(
        (one.call(&["SUBSCRIBE", "b"]), one.call(&["SUBSCRIBE", "b"])),
        ("[subscribe b 2]".into(), "[subscribe b 2]".into())
    );
    let mut subscribe = |channel| socket.call(json!({ "type": "subscribe", "channel": channel, "since": "0" }));
    assert_eq!(subscribe("a")["type"], "subscribed");
    assert_eq!(subscribe("b")["type"], "subscribed");
    assert_eq!(subscribe("c")["status"], 429);
    eventually("it is logged", || server.log().contains("left out"));
    assert_eq!(server.log().matches("--max-connections").count(), 10);
    drop(one);
    eventually("there is room", || server.connect().call(&["PING"]) == "PONG");
}

#[test]
fn the_soft_limit_on_files_is_raised() {
    let script = "ulimit -S -n 64; ulimit -H -n 1000; exec $0 serve --listen 0";
    let server = Server::spawn(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_tmq")]));
    let mut clients: Vec<_> = (0..200).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| assert_eq!(client.call(&["PING"]), "PONG"));
}

fn dropped_lines(server: &Server) -> u64 {
    server.get("/stats?token=sesame").json()["figures"]["log_lines_dropped_total"].as_u64().unwrap()
}

/// A server whose standard error is a full pipe, and which has dropped lines; and the lines of that pipe.
fn with_an_unread_log() -> (Server, impl Iterator<Item = String>) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = tmq();
    command.args(["serve", "--listen", "0", "--http", "0", "--threads", "1"]);
    command.args(["--password", "sesame"]).stderr(writer.try_clone().unwrap());
    let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
    let server = Server::await_start(Process(command.spawn().unwrap()), &mut lines);
    std::thread::spawn(move || writer.write_all(&vec![b'\n'; 2 << 20]));
    // Each SIGHUP logs a line, and those are not limited.
    let signals = format!("for n in $(seq 50); do kill -s HUP {}; sleep 0.001; done", server.pid());
    eventually("lines are dropped", || {
        succeed(Command::new("sh").args(["-c", &signals]));
        dropped_lines(&server) > 0
    });
    (server, lines)
}

#[test]
fn a_log_that_nobody_reads_stops_neither_the_event_loop_nor_sigterm() {
    let (mut server, _unread) = with_an_unread_log();
    // The event loop logs this refusal.
    assert_starts_with(server.connect().call(&["AUTH", "wrong"]), "-WRONGPASS");
    assert_eq!(server.connect().call(&["AUTH", "sesame"]), "OK");
    server.signal("TERM");
    eventually("it exits", || server.process.0.try_wait().unwrap().is_some());
    assert_eq!(server.process.0.wait().unwrap().code(), Some(0));
}

#[test]
fn a_log_that_is_read_again_says_how_many_lines_it_dropped() {
    let (server, mut lines) = with_an_unread_log();
    let note = lines.find(|line| line.contains("log lines were dropped")).unwrap();
    let count: u64 = note.split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert!((1..=dropped_lines(&server)).contains(&count), "{note}");
}
