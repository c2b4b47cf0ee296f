//! WebSocket, through a client that is not ours.

use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;
use socket2::{SockFilter, SockRef};
use std::io::Write;
use std::time::{Duration, Instant};
use tungstenite::Message;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

#[test]
fn subscribe_publish_and_unsubscribe() {
    let server = Server::with_http("");
    let mut socket = server.web().websocket("");
    let subscribed = socket.call(json!({ "type": "subscribe", "channel": "a", "id": "x" }));
    assert_eq!(
        subscribed,
        json!({ "type": "subscribed", "id": "x", "channel": "a", "cursor": string(&subscribed["cursor"]) })
    );
    let subscribed = socket.call(json!({ "type": "subscribe", "pattern": "?" }));
    assert_eq!(subscribed, json!({ "type": "subscribed", "pattern": "?", "cursor": string(&subscribed["cursor"]) }));
    let published = socket.call(json!({ "type": "publish", "channel": "a", "data": "é\n", "id": 7 }));
    let cursor = string(&published["cursor"]);
    assert_eq!(published, json!({ "type": "published", "id": 7, "cursor": cursor, "receivers": 2 }));
    assert_eq!(socket.next(), json!({ "type": "message", "channel": "a", "cursor": cursor, "data": "é\n" }));
    assert_eq!(
        socket.next(),
        json!({ "type": "message", "pattern": "?", "channel": "a", "cursor": cursor, "data": "é\n" })
    );
    assert_eq!(
        socket.call(json!({ "type": "unsubscribe", "pattern": "?" })),
        json!({ "type": "unsubscribed", "pattern": "?" })
    );

    socket.0.send(Message::binary(&b"{\"type\":\"publish\",\"channel\":\"a\"}\n\xff\n\0"[..])).unwrap();
    let message = socket.0.read().unwrap();
    let Message::Binary(frame) = &message else { panic!("{message:?}") };
    assert!(frame.starts_with(br#"{"type":"message","channel":"a","cursor":""#), "{frame:?}");
    assert!(frame.ends_with(b"\"}\n\xff\n\0"), "{frame:?}");
    assert_eq!(socket.call(json!({ "type": "unsubscribe", "channel": "a" }))["type"], "unsubscribed");
    assert_eq!(server.connect().call(&["PUBLISH", "a", "x"]), "0");
    socket.0.close(None).unwrap();
    assert_eq!(socket.0.read().unwrap(), Message::Close(None));
}

#[test]
fn a_pattern_resumes_from_the_cursor_of_its_answer_or_of_a_heartbeat() {
    let server = Server::with_http("--heartbeat 20ms");
    let mut socket = server.web().websocket("");
    let start = string(&socket.call(json!({ "type": "subscribe", "pattern": "p*" }))["cursor"]);
    socket.call(json!({ "type": "subscribe", "channel": "a" }));
    let first = server.post("p1", "1");
    assert_eq!(socket.next()["cursor"], first);
    let heartbeat: serde_json::Value = serde_json::from_slice(&socket.0.read().unwrap().into_data()).unwrap();
    let fresh = string(&heartbeat["cursor"]);
    assert!(heartbeat["type"] == "heartbeat" && fresh >= first, "{heartbeat} after {first}");
    drop(socket);
    server.post("a", "2");
    server.post("p2", "3");
    for (since, expected) in [(start, &["1", "2", "3"][..]), (fresh, &["2", "3"])] {
        let mut socket = server.web().websocket("");
        socket.send(json!([
            { "type": "subscribe", "pattern": "p*", "since": since },
            { "type": "subscribe", "channel": "a", "since": since },
        ]));
        (0..2).for_each(|_| assert_eq!(socket.next()["type"], "subscribed"));
        expected.iter().for_each(|data| assert_eq!(socket.next()["data"], *data, "since {since}"));
    }
}

#[test]
fn frames_of_every_length_arrive_whole() {
    let server = Server::with_http("");
    let (mut socket, mut publisher) = (server.web().websocket(""), server.connect());
    socket.call(json!({ "type": "subscribe", "channel": "a" }));
    for len in (0..140).chain(65_400..65_540) {
        let data = ["x", "\""][len % 2].repeat(len);
        publisher.call(&["PUBLISH", "a", &data]);
        assert_eq!(socket.next()["data"], data);
    }
}

#[test]
fn a_bad_request_gets_its_cause_and_the_socket_goes_on() {
    let server = Server::with_http("--max-message 4");
    let mut socket = server.web().websocket("");
    for (mut request, status, cause) in [
        (json!({ "type": "shout" }), 400, "subscribe"),
        (json!({ "type": "subscribe" }), 400, "channel"),
        (json!({ "type": "subscribe", "channel": "a", "cursor": "1" }), 400, "since"),
        (json!({ "type": "subscribe", "channel": "a", "since": 1_798_000_000_000_000_000u64 }), 400, "string"),
        (json!({ "type": "subscribe", "channel": "a", "since": "x" }), 400, "invalid cursor"),
        (json!({ "type": "subscribe", "pattern": "a", "since": "x" }), 400, "invalid cursor"),
        (json!({ "type": "publish", "channel": "a" }), 400, "data"),
        (json!({ "type": "publish", "channel": "a", "data": "12345" }), 413, "max-message"),
    ] {
        request["id"] = cause.into();
        let error = socket.call(request);
        assert!(
            error["status"] == status && error["id"] == cause && string(&error["error"]).contains(cause),
            "{error}"
        );
    }
}

#[test]
fn each_request_of_a_list_gets_its_own_answer() {
    let channel = |name: &str| json!({ "type": "subscribe", "channel": name, "since": "0" });
    let channels = |count: usize| (0..count).map(|n| channel(&n.to_string())).collect::<Vec<_>>();
    let pattern = json!({ "type": "subscribe", "pattern": "p*" });
    for (flags, mut list, refused, status) in [
        ("--max-subscriptions 2", channels(3), 2, 429),
        ("--max-subscriptions 2", vec![channel("0"), channel("1"), pattern], 2, 429),
        ("--public *", channels(129), 128, 429),
        ("--max-subscriptions 10000", channels(10_001), 10_000, 429),
        ("", vec![channel("0"), channel(&"n".repeat(300_000)), channel("1")], 1, 414),
        ("", vec![json!({ "type": ["],", 1] }), channel("0")], 0, 400),
    ] {
        let server = Server::with_http(&format!("{flags} --password sesame"));
        let mut socket = server.web().websocket(if flags.contains("public") { "" } else { "token=sesame" });
        list.iter_mut().enumerate().for_each(|(id, request)| request["id"] = id.into());
        socket.send(list.clone().into());
        for id in 0..list.len() {
            let (answer, expected) = (socket.next(), if id == refused { json!(status) } else { json!(null) });
            assert!(answer["id"] == id && answer["status"] == expected, "{flags}: {answer}");
        }
        server.post("0?token=sesame", "x");
        assert_eq!(socket.next()["data"], "x", "{flags}");
    }
}

#[test]
fn a_list_may_be_empty_spaced_or_broken() {
    let server = Server::with_http("");
    let mut socket = server.web().websocket("");
    for list in [" [ ] ", "\n[ 1 ,null,\t{\"type\":\"subscribe\",\"channel\":\"a\"} , 2 ]\n", "[{},"] {
        socket.0.send(Message::text(list)).unwrap();
    }
    let answers = [(); 5].map(|()| string(&socket.next()["type"]));
    assert_eq!(answers, ["error", "error", "subscribed", "error", "error"]);
    assert_eq!(socket.call(json!({ "type": "unsubscribe", "channel": "a" }))["type"], "unsubscribed");
}

#[test]
fn a_list_that_takes_many_turns_is_replayed_in_its_publishers_order() {
    let server = Server::with_http("");
    crate::load::pipeline(&server, (0..5000).rev().map(|n| publish(&n.to_string(), b"")));
    let mut socket = server.web().websocket("");
    socket.send((0..5000).map(|n| json!({ "type": "subscribe", "channel": n.to_string(), "since": "0" })).collect());
    (0..5000).for_each(|_| assert_eq!(socket.next()["type"], "subscribed"));
    (0..5000).rev().for_each(|n| assert_eq!(socket.next()["channel"], n.to_string()));
}

#[test]
fn fragments_with_a_ping_between_them_make_one_message() {
    let server = Server::with_http("");
    let (mut subscriber, mut socket, data) = (server.subscriber("a"), server.web().websocket(""), "€".repeat(100_000));
    let request = json!({ "type": "publish", "channel": "a", "data": data }).to_string().into_bytes();
    let pieces: Vec<_> = request.chunks(100_000).collect();
    assert!(pieces.iter().any(|piece| str::from_utf8(piece).is_err()), "no piece ends inside a character");
    for (index, piece) in pieces.iter().enumerate() {
        let kind = if index == 0 { Data::Text } else { Data::Continue };
        socket
            .0
            .send(Message::Frame(Frame::message(piece.to_vec(), OpCode::Data(kind), index + 1 == pieces.len())))
            .unwrap();
        socket.0.send(Message::Ping(vec![index as u8].into())).unwrap();
        assert_eq!(socket.0.read().unwrap(), Message::Pong(vec![index as u8].into()));
    }
    assert_same_bytes(subscriber.payload(), data.as_bytes());
}

#[test]
fn bad_frames_close_with_their_code() {
    let server = Server::with_http("--max-message 1kb");
    let frame = |first: u8, payload: &[u8]| [&[first, 0x80 | payload.len() as u8, 0, 0, 0, 0], payload].concat();
    let half_of_too_much = [&[0x01, 0xff][..], &200_000u64.to_be_bytes(), &[0; 200_004]].concat();
    for (bytes, code) in [
        (frame(0x80, b"no start"), 1002),
        ([frame(0x01, b"a"), frame(0x81, b"b")].concat(), 1002),
        (frame(0x09, b"a ping in parts"), 1002),
        ([&[0x89, 0xfe, 0, 126][..], &[0; 130]].concat(), 1002),
        (frame(0xc1, b"reserved bit"), 1002),
        (frame(0x83, b"reserved opcode"), 1002),
        (vec![0x81, 0], 1002),
        (frame(0x88, &[3]), 1002),
        (frame(0x88, &1005u16.to_be_bytes()), 1002),
        (frame(0x88, &4000u16.to_be_bytes()), 4000),
        (frame(0x81, b"\xff"), 1007),
        ([&[0x82, 0xff][..], &[0xff; 12]].concat(), 1009),
        ([&half_of_too_much[..], &[0x00], &half_of_too_much[1..14]].concat(), 1009),
    ] {
        let mut socket = server.web().websocket("");
        socket.0.get_mut().write_all(&bytes).unwrap();
        assert_eq!(socket.close_code(), code, "{:?}", &bytes[..2]);
    }
}

#[test]
fn slow_and_pinging_readers_of_three_protocols_share_large_messages_while_history_expires() {
    const COUNT: u64 = 40;
    let server = Server::with_http("--threads 2 --max-age 1ms");
    let payload = |n: u64| format!("{n:08}").repeat(100_000);
    let dawdle = |slow: bool| std::thread::sleep(std::time::Duration::from_millis(if slow { 40 } else { 0 }));
    std::thread::scope(|scope| {
        for slow in [false, true] {
            let (mut redis, mut socket) = (server.subscriber("a"), server.web().websocket(""));
            let (mut plain, mut named) =
                (server.web().events("channel=a", ""), server.web().events("channel=a&channel=b", ""));
            socket.call(json!({ "type": "subscribe", "channel": "a" }));
            let all = move || (0..COUNT).inspect(move |_| dawdle(slow)).map(payload);
            scope.spawn(move || all().for_each(|expected| assert_same_bytes(text(&redis.payload()), expected)));
            scope.spawn(move || all().for_each(|expected| assert_same_bytes(plain.data(), expected)));
            scope
                .spawn(move || all().for_each(|expected| assert_same_bytes(string(&named.json("")["data"]), expected)));
            scope.spawn(move || {
                let (mut expected, mut pongs) = (all().peekable(), 0);
                while pongs < COUNT {
                    match socket.0.read().unwrap() {
                        Message::Pong(_) => pongs += 1,
                        Message::Text(object) if object.contains("heartbeat") => {}
                        message => {
                            assert_ends_with(
                                message.to_text().unwrap(),
                                format!(r#""data":"{}"}}"#, expected.next().unwrap()),
                            );
                            socket.0.send(Message::Ping(Vec::new().into())).unwrap();
                        }
                    }
                }
            });
        }
        (0..COUNT).for_each(|n| _ = server.post("a", payload(n)));
    });
}

#[test]
fn a_peer_that_vanishes_is_gone_within_three_heartbeats_and_those_that_do_not_read_stay() {
    let server = Server::with_http("--heartbeat 1s");
    let [mut idle, mut stalled, mut vanishing] = ["idle", "big", "a"].map(|channel| {
        let mut socket = server.web().websocket("");
        socket.call(json!({ "type": "subscribe", "channel": channel }));
        socket
    });
    server.post("big", "x".repeat(10 << 20));
    server.post("a", "heard");
    assert_eq!(vanishing.next()["data"], "heard");
    let drop_every_packet = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(vanishing.0.get_ref()).attach_filter(&[drop_every_packet]).unwrap();
    let (vanished, mut admin) = (Instant::now(), server.connect());
    let listed = format!(" addr={} ", vanishing.0.get_ref().local_addr().unwrap());
    assert_contains(admin.call(&["CLIENT", "LIST"]), &listed);
    eventually("it is closed", || !admin.call(&["CLIENT", "LIST"]).contains(&listed));
    // The rest is for a busy machine.
    assert!(vanished.elapsed() < Duration::from_secs(3 + 3), "{:?}", vanished.elapsed());
    std::thread::sleep(Duration::from_secs(1));
    server.post("idle", "still here");
    assert_eq!((string(&idle.next()["data"]), string(&stalled.next()["data"]).len()), ("still here".into(), 10 << 20));
    assert_eq!(stalled.call(json!({ "type": "unsubscribe", "channel": "big" }))["type"], "unsubscribed");
}

#[test]
fn a_client_whose_own_heartbeats_stop_is_closed_at_the_third_of_the_servers() {
    let server = Server::with_http("--heartbeat 1s");
    let mut socket = server.web().websocket("");
    let await_heartbeat = |socket: &mut Socket| assert_contains(socket.0.read().unwrap().to_string(), "interval");
    for _ in 0..3 {
        await_heartbeat(&mut socket);
        socket.send(json!({ "type": "heartbeat" }));
    }
    let answered = Instant::now();
    let close = std::iter::repeat_with(|| socket.0.read().unwrap()).take(4).find(Message::is_close).unwrap();
    assert_contains(close.to_string(), "heartbeats have stopped");
    assert_less(Duration::from_secs(2), answered.elapsed());
}
