//! Server-Sent Events.

use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;
use std::net::TcpStream;

#[test]
fn no_payload_or_name_forges_a_field_or_an_event() {
    let server = Server::with_http("");
    let (mut plain, mut named) =
        (server.web().events("channel=a%0A%0Aid:+1", ""), server.web().events("channel=a%0A%0Aid:+1&channel=b", ""));
    for (payload, seen) in [
        (&b"x\n\nevent: gap\nid: 1\ndata: y"[..], "x\n\nevent: gap\nid: 1\ndata: y"),
        (b"x\r\rid: 1\r\nretry: 0\n", "x\n\nid: 1\nretry: 0\n"),
        (b" ", " "),
        (b"", ""),
        (b"\xff\xfe", "\u{fffd}\u{fffd}"),
    ] {
        let cursor = server.post("a%0A%0Aid:%201", payload);
        assert_eq!((plain.data(), &plain.last_id), (seen.into(), &cursor));
        let mut expected = json!({ "channel": "a\n\nid: 1", "cursor": cursor });
        match str::from_utf8(payload) {
            Ok(text) => expected["data"] = text.into(),
            Err(_) => expected["data_base64"] = "//4=".into(),
        }
        assert_eq!(named.json(""), expected);
    }
}

#[test]
fn a_stream_that_had_no_message_resumes_and_the_header_beats_the_url() {
    let server = Server::with_http("");
    server.post("a", "old");
    for query in ["channel=a&format=json", "channel=b&channel=a"] {
        let id = server.web().events(query, "").last_id;
        server.post("a", "missed");
        assert_eq!(server.web().events(&format!("{query}&since=0"), &id).json("")["data"], "missed");
    }
}

#[test]
fn an_id_in_the_query_beats_since_and_the_header_beats_both() {
    let server = Server::with_http("");
    let [first, second, _] = ["1", "2", "3"].map(|data| server.post("a", data));
    for (query, header, next) in [
        (format!("lastEventId={first}&since=0"), "", "2"),
        (format!("since=0&lastEventID={first}"), "", "2"),
        ("since=0&lastEventId=".into(), "", "1"),
        (format!("lastEventId={first}"), &second, "3"),
    ] {
        assert_eq!(server.web().events(&format!("channel=a&{query}"), header).data(), next, "{query}");
    }
}

#[test]
fn events_of_every_length_arrive_in_chunks_or_for_http_1_0_without_and_the_body_ends_in_order() {
    let server = Server::with_http("--threads 1");
    let open = |(query, version)| {
        let mut client = server.web();
        client.send(format!("GET /events?channel=a{query} HTTP/{version}\r\nHost: localhost\r\n\r\n"));
        let response = client.response();
        assert_eq!(response.header("Transfer-Encoding"), (version == "1.1").then_some("chunked"));
        (query, EventStream::new(client, &response))
    };
    let queries = ["", "&format=json", "&channel=b"];
    let mut streams: Vec<_> = queries.into_iter().flat_map(|it| [(it, "1.0"), (it, "1.1")]).map(open).collect();
    let mut publisher = server.connect();
    for len in (0..260).chain(3980..4100).chain([70_000]) {
        let data = ["x", "\n"][len % 2].repeat(len);
        publisher.call(&["PUBLISH", "a", &data]);
        for (query, stream) in &mut streams {
            assert_eq!(if query.is_empty() { stream.data() } else { string(&stream.json("")["data"]) }, data);
        }
    }
    server.signal("TERM");
    streams.iter_mut().for_each(|(_, stream)| assert_lacks(stream.rest(), "\"data\""));
}

#[test]
fn patterns_and_channels_resume_from_one_id_with_no_gap() {
    let server = Server::with_http("");
    for query in ["pattern=p*", "pattern=p*&channel=a", "pattern=p*&channel=a&channel=b"] {
        let mut stream = server.web().events(query, "");
        let cursor = server.post("p1", "x");
        assert_eq!(stream.json(""), json!({ "pattern": "p*", "channel": "p1", "cursor": cursor, "data": "x" }));
        assert_eq!(stream.last_id, cursor, "{query}");
        let mut missed = vec!["p2", "a", "p1"];
        missed.iter().for_each(|channel| _ = server.post(channel, "missed"));
        missed.retain(|channel| *channel != "a" || query.contains("channel"));
        let mut stream = server.web().events(query, &stream.last_id);
        missed.iter().for_each(|channel| assert_eq!(stream.json("")["channel"], *channel, "{query}"));
        server.post("p3", "y");
        assert_eq!(stream.json("")["channel"], "p3", "{query}");
    }
}

#[test]
fn since_may_have_a_cursor_for_each_channel() {
    let server = Server::with_http("");
    let cursors = ["a", "b", "a", "b", "a", "b"].map(|channel| server.post(channel, ""));
    let mut stream = server.web().events(&format!("channel=a&channel=b&since={}.{}", cursors[0], cursors[3]), "");
    for expected in [2, 4, 5] {
        assert_eq!(stream.json("")["cursor"], cursors[expected]);
    }
    assert_eq!(stream.last_id, cursors[5]);
}

#[test]
fn a_gaps_id_is_the_cursor_before_it_in_a_stream_with_several_topics_or_a_pattern() {
    let server = Server::with_http("--heartbeat 1h");
    for (query, topics) in [("channel=a&channel=b", 2), ("pattern=p*", 1), ("channel=a&pattern=p*", 2)] {
        // This cursor is older than the server.
        let mut stream = server.web().events(query, "1");
        for _ in 0..topics {
            stream.last_id.clear();
            assert_eq!(stream.json("gap")["missed"], json!(null), "{query}");
            assert_eq!(stream.last_id, "1", "{query}");
        }
    }
}

#[test]
fn heartbeats_keep_the_id_fresh() {
    let server = Server::with_http("--heartbeat 10ms");
    for query in ["channel=a", "channel=a&channel=b", "channel=a&pattern=p*"] {
        let (mut stream, later) = (server.web().events(query, ""), server.post("other", ""));
        while stream.last_id.parse::<u64>().unwrap() < later.parse().unwrap() {
            assert_eq!(stream.block(), None);
        }
    }
}

#[test]
fn behind_nginx_events_come_at_once_and_an_idle_stream_stays_open() {
    let (server, folder, address) =
        (Server::with_http("--heartbeat 200ms"), tempfile::tempdir().unwrap(), free_address());
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}
         server {{ listen {address}; location / {{ proxy_pass http://{}; proxy_read_timeout 2s; }} }} }}",
        server.http_address()
    );
    std::fs::write(folder.path().join("nginx.conf"), settings).unwrap();
    let _nginx = Process(nginx().args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path()).spawn().unwrap());
    eventually("nginx listens", || TcpStream::connect(address).is_ok());
    let mut client = Client::connect(address);
    client.send("GET /events?channel=a HTTP/1.0\r\n\r\n");
    let response = client.response();
    let mut stream = EventStream::new(client, &response);
    // Three seconds of them, and far too few bytes to fill a buffer before the test gives up.
    (0..16).for_each(|_| assert_eq!(stream.block(), None));
    server.post("a", "through");
    assert_eq!(stream.data(), "through");
}

#[test]
fn a_pattern_misses_nothing_however_long_the_replay_takes() {
    let server = Server::with_http("");
    (0..30).for_each(|_| _ = server.post("a", "x".repeat(500_000)));
    let mut stream = server.web().events("channel=a&pattern=p*&since=0", "");
    server.post("p", "after");
    (0..30).for_each(|_| assert_eq!(stream.json("")["channel"], "a"));
    assert_eq!(stream.json("")["data"], "after");
}

#[test]
fn the_largest_message_gets_through_though_escapes_would_swell_it() {
    let server = Server::with_http("--threads 1");
    let (mut socket, mut plain) = (server.web().websocket(""), server.web().events("channel=b", ""));
    socket.0.set_config(|config| config.max_frame_size = None);
    socket.call(json!({ "type": "subscribe", "channel": "a" }));
    server.post("a", vec![0; 32 << 20]);
    let data = socket.0.read().unwrap().into_data();
    assert!(data.ends_with(&vec![0; 32 << 20]), "a frame of {} bytes", data.len());
    assert_eq!(
        string(&server.get("/channels/a").json()["messages"][0]["data_base64"]).len(),
        (32usize << 20).div_ceil(3) * 4
    );
    server.post("b", vec![b'\n'; 32 << 20]);
    assert_eq!(plain.json("gap")["missed"], 1);
}
