//! `TMQ.SUBSCRIBE` and `TMQ.PSUBSCRIBE`.

use crate::access::{guarded, logged_in, token};
use crate::follower::*;
use crate::server::*;
use crate::support::*;
use std::io::BufRead;

fn start(flags: &str) -> Server {
    Server::with_http(&format!("--threads 2 --heartbeat 1h {flags}"))
}

/// Reads a confirmation, and returns its cursor.
#[track_caller]
fn confirmed(client: &mut Client, expected: &str) -> String {
    let frame = client.frame().expect("it was closed");
    let [kind, name, Frame::Line(count), Frame::Bulk(cursor)] = frame.items() else { panic!("{frame}") };
    assert_eq!(format!("{kind} {name} {count}"), expected);
    text(cursor)
}

#[track_caller]
fn assert_refused(client: &mut Client, line: &str, cause: &str) {
    client.send(format!("{line}\r\n"));
    let reply = client.reply();
    assert!(reply.starts_with('-') && reply.contains(cause), "{line}: {reply}");
}

#[test]
fn each_name_is_confirmed_and_replayed_from_its_own_cursor_in_one_order() {
    let server = start("");
    let cursors = ["a", "b", "c", "b", "a", "b"].map(|channel| server.post(channel, "old"));
    let mut client = server.connect();
    client.send(request(&["TMQ.SUBSCRIBE", "a", "0", "b", &cursors[1], "c", "$"]));
    let starts = ["subscribe a 1", "subscribe b 2", "subscribe c 3"].map(|it| confirmed(&mut client, it));
    assert_eq!(starts[1], cursors[1]);
    assert!(starts[2] >= cursors[2], "{starts:?} and {cursors:?}");
    for (channel, index) in [("a", 0), ("b", 3), ("a", 4), ("b", 5)] {
        assert_eq!(client.reply(), format!("[message {channel} old {}]", cursors[index]));
    }
    let live = server.post("c", "new");
    assert_eq!(client.reply(), format!("[message c new {live}]"));
    assert_eq!(server.connect().call(&["PUBSUB", "NUMSUB", "a", "c"]), "[a 1 c 1]");
}

#[test]
fn patterns_are_replayed_with_each_messages_channel() {
    let server = start("");
    let cursors = ["p1", "q1", "other", "q2", "p2"].map(|channel| server.post(channel, "old"));
    let mut client = server.connect();
    client.send(request(&["tmq.psubscribe", "p*", "0", "q?", &cursors[1]]));
    confirmed(&mut client, "psubscribe p* 1");
    assert_eq!(confirmed(&mut client, "psubscribe q? 2"), cursors[1]);
    for (names, index) in [("p* p1", 0), ("q? q2", 3), ("p* p2", 4)] {
        assert_eq!(client.reply(), format!("[pmessage {names} old {}]", cursors[index]));
    }
    let live = server.post("q3", "new");
    assert_eq!(client.reply(), format!("[pmessage q? q3 new {live}]"));
    assert_eq!(server.connect().call(&["PUBSUB", "NUMPAT"]), "2");
}

#[test]
fn a_client_that_had_no_message_resumes_from_its_confirmation() {
    let server = start("");
    for (n, topic) in (0..).zip(["a", "a*"]) {
        let mut follower = Follower::live(&server, Protocol::Cursors, &[topic]);
        publish_numbers(&server, n..n + 1, 0, on("a"));
        follower.resume(&server);
        follower.expect([n]);
    }
}

#[test]
fn unsubscribe_and_punsubscribe_end_them() {
    let server = start("");
    let (mut client, mut publisher) = (server.connect(), server.connect());
    client.send("TMQ.SUBSCRIBE a $ b 0\r\nTMQ.PSUBSCRIBE a* $\r\n");
    ["subscribe a 1", "subscribe b 2", "psubscribe a* 3"].iter().for_each(|it| _ = confirmed(&mut client, it));
    assert_refused(&mut client, "ECHO x", "allowed in this context");
    assert_eq!(client.call(&["UNSUBSCRIBE", "a"]), "[unsubscribe a 2]");
    assert_eq!(client.call(&["PUNSUBSCRIBE"]), "[punsubscribe a* 1]");
    assert_eq!(publisher.call(&["PUBLISH", "a", "x"]), "0");
    assert_eq!(client.call(&["UNSUBSCRIBE"]), "[unsubscribe b 0]");
    assert_eq!(client.call(&["PING"]), "PONG");
    client.send("TMQ.SUBSCRIBE a 0\r\n");
    confirmed(&mut client, "subscribe a 1");
    let reply = client.reply();
    assert!(reply.starts_with("[message a x "), "{reply}");
}

#[test]
fn every_frame_is_a_push_in_resp3_and_an_array_in_resp2() {
    for (version, marker) in [("2", '*'), ("3", '>')] {
        let server = Server::with_http("--heartbeat 50ms");
        let mut client = server.connect();
        client.call(&["HELLO", version]);
        server.post("a", "x");
        // This cursor is older than the server, so each name starts with a gap.
        client.send("TMQ.SUBSCRIBE a 1\r\nTMQ.PSUBSCRIBE a* 1\r\n");
        let mut missing = vec!["subscribe", "psubscribe", "gap", "pgap", "message", "pmessage", "heartbeat"];
        for _ in 0..100 {
            let first = char::from(client.0.fill_buf().unwrap()[0]);
            let frame = client.frame().unwrap();
            assert_eq!(first, marker, "{frame}");
            let kind = frame.items()[0].to_string();
            if kind.ends_with("gap") {
                assert!(
                    matches!(frame.items(), [_, _, Frame::Bulk(_), Frame::Line(missed)] if missed == "-1"),
                    "{frame}"
                );
            }
            missing.retain(|&name| name != kind);
            if missing.is_empty() {
                break;
            }
        }
        assert_eq!(missing, [""; 0], "RESP{version}");
    }
}

#[test]
fn a_gap_has_its_count_and_a_cursor_that_resumes_with_no_second_gap() {
    let server = start("--max-memory 256kb");
    publish_numbers(&server, 0..1000, 1000, on("a"));
    let mut follower = Follower::since(&server, Protocol::Cursors, &["a"], 0);
    let gap = follower.next();
    let Item::Gap { missed: Some(missed @ 1..1000), cursor, .. } = gap else { panic!("{gap:?}") };
    follower.expect(missed..1000);
    Follower::since(&server, Protocol::Cursors, &["a"], cursor).expect(missed..1000);
}

#[test]
fn a_heartbeats_cursor_is_fresh_and_resumes_every_name() {
    let server = Server::with_http("--heartbeat 20ms");
    let mut plain = server.subscriber("a");
    let mut follower = Follower::live(&server, Protocol::Cursors, &["a", "p*"]);
    let later = server.cursor();
    eventually("a heartbeat passes it", || match follower.item() {
        Item::Heartbeat(Some(cursor)) => cursor >= later,
        other => panic!("{other:?}"),
    });
    assert_eq!(plain.call(&["PING"]), "[pong ]", "a plain subscriber gets no heartbeat");
    publish_numbers(&server, 0..2, 0, |n| ["a", "p1"][n as usize].into());
    let fresh = follower.cursors["a"];
    for (n, topic) in (0..).zip(["a", "p*"]) {
        Follower::since(&server, Protocol::Cursors, &[topic], fresh).expect([n]);
    }
}

#[test]
fn a_bad_command_gets_one_error_and_subscribes_to_nothing() {
    let server = start("--max-subscriptions 2 --max-name 5 --max-pattern 5");
    let mut client = server.connect();
    for command in ["TMQ.SUBSCRIBE", "TMQ.PSUBSCRIBE"] {
        for (arguments, cause) in [
            ("", "wrong number of arguments"),
            ("a", "wrong number of arguments"),
            ("a 0 b", "ERR"),
            ("a 0 b x", "invalid cursor"),
            ("a $ b -1", "invalid cursor"),
            ("a 0 longer 0", "allows 5"),
            ("a 0 b $ c 0", "max-subscriptions allows 2"),
        ] {
            assert_refused(&mut client, &format!("{command} {arguments}"), cause);
            assert_eq!(client.call(&["PING"]), "PONG", "{command} {arguments}");
        }
    }
    assert_eq!(client.call(&["PUBLISH", "a", "x"]), "0");
}

#[test]
fn a_name_that_is_subscribed_already_takes_only_the_cursor_for_now() {
    for (command, kind, name) in [("TMQ.SUBSCRIBE", "subscribe", "a"), ("TMQ.PSUBSCRIBE", "psubscribe", "a*")] {
        let server = start("--max-subscriptions 2");
        let (old, mut client) = (server.post("a", "old"), server.connect());
        for _ in 0..2 {
            client.send(request(&[command, name, "$"]));
            confirmed(&mut client, &format!("{kind} {name} 1"));
        }
        for cursor in ["0", &old] {
            assert_refused(&mut client, &format!("{command} b $ {name} {cursor}"), "ERR");
        }
        assert_eq!(server.connect().call(&["PUBLISH", "b", "x"]), "0");
        let cursor = server.post("a", "new");
        let reply = client.reply();
        assert!(reply.ends_with(&format!(" a new {cursor}]")), "{reply}");
        assert_eq!(client.call(&["PING"]), "[pong ]");
    }
}

#[test]
fn one_name_beyond_a_clients_rights_refuses_the_whole_command() {
    let server = guarded("--public open.*");
    let mut client = logged_in(&server, &token("--subscribe out.*"));
    for line in ["TMQ.SUBSCRIBE out.1 0 secret 0", "TMQ.PSUBSCRIBE out.* 0 * 0", "TMQ.PSUBSCRIBE out?* $"] {
        assert_refused(&mut client, line, "NOPERM");
        assert_eq!(client.call(&["PING"]), "PONG", "{line}");
    }
    let many: String = (0..129).map(|n| format!(" open.{n} 0")).collect();
    assert_refused(&mut server.connect(), &format!("TMQ.SUBSCRIBE{many}"), "without credentials may have 128");
    client.send("TMQ.PSUBSCRIBE out.* 0\r\n");
    confirmed(&mut client, "psubscribe out.* 1");
    assert_refused(&mut client, &format!("AUTH {}", token("--subscribe other")), "NOPERM");
}

#[test]
fn a_gateway_resumes_its_channels_one_at_a_time_with_short_long_and_lost_backlogs() {
    let server = start("");
    // Past 128 topics it stays live, unless a backlog is over a mebibyte.
    let channels = Vec::from_iter((0..200).map(|n| format!("user.{n}")));
    let cursor = server.post("other", "").parse().unwrap();
    let backlog = |n: u64| (10 * n..10 * n + n % 4, if n % 50 == 3 { 600_000 } else { 10 });
    for protocol in [Protocol::Cursors, Protocol::WebSocket] {
        let mut follower = Follower::live(&server, protocol, &["live"]);
        for (n, channel) in (0..).zip(&channels) {
            let ((numbers, len), is_lost) = (backlog(n), n % 7 == 0);
            if protocol == Protocol::Cursors {
                publish_numbers(&server, numbers.clone(), len, on(channel));
            }
            // Cursor 1 is older than the server.
            follower.subscribe(&[(channel, Some(if is_lost { 1 } else { cursor }))]);
            assert!(matches!(follower.next(), Item::Subscribed { .. }), "{protocol:?} {n}");
            assert!(!is_lost || matches!(follower.next(), Item::Gap { .. }), "{protocol:?} {n}");
            publish_numbers(&server, n..n + 1, 10, on("live"));
            follower.expect(numbers.chain([n]));
        }
    }
}
