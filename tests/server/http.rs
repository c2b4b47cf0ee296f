//! Publishing and polling over HTTP, and what keeps other sites out.

use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;
use std::process::Command;
use std::time::{Duration, Instant};

#[test]
fn a_post_is_polled_back_as_text_or_base64() {
    let server = Server::with_http("");
    let mut subscriber = server.subscriber("a/b c+");
    let posted = server.web().http("POST", "/channels/a/b%20c+", "", "é\"\n".as_bytes()).json();
    assert_eq!((&posted["receivers"], text(&subscriber.payload())), (&json!(1), "é\"\n".into()));
    let (binary, empty) = (server.post("a%2Fb%20c%2B", b"\xff\0"), server.post("a/b%20c+", ""));
    let messages = json!([
        { "cursor": posted["cursor"], "data": "é\"\n" },
        { "cursor": binary, "data_base64": "/wA=" },
        { "cursor": empty, "data": "" },
    ]);
    assert_eq!(
        server.get("/channels/a/b%20c+?since=0").json(),
        json!({ "cursor": empty, "gap": false, "messages": messages })
    );
    let page = server.get(&format!("/channels/a/b%20c+?limit=1&since={}", string(&posted["cursor"]))).json();
    assert_eq!(page, json!({ "cursor": binary, "gap": false, "messages": [messages[1]] }));
}

#[test]
fn curl_publishes_in_each_way_and_reuses_its_connection() {
    let (server, folder) = (Server::with_http(""), tempfile::tempdir().unwrap());
    let (mut subscriber, url) = (server.subscriber("a"), format!("http://{}/channels/a", server.http_address()));
    let (file, large) = (folder.path().join("body"), numbered(1, 2, 3_000_000));
    std::fs::write(&file, &large).unwrap();
    for header in ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"] {
        let mut curl = Command::new("curl");
        curl.args(["-sSfv", "--noproxy", "*", "--expect100-timeout", "60", "-H", header, &url, &url]);
        let said = succeed(curl.arg("--data-binary").arg(format!("@{}", file.display())));
        assert!(said.contains("Re-using") && said.matches(r#""receivers":1}"#).count() == 2, "{said}");
        assert_same_bytes(subscriber.payload(), &large);
        assert_same_bytes(subscriber.payload(), &large);
    }
}

#[test]
fn requests_keep_their_order_however_they_are_cut() {
    let server = Server::with_http("");
    let chunked = "POST /channels/a HTTP/1.1\r\nhost: localhost\r\nTRANSFER-ENCODING: Chunked\r\n\r\n\
                   2;x=y\r\ntw\r\n1\r\no\r\n0\r\nTrailer: z\r\n\r\n";
    for seed in 0..20 {
        let (mut random, mut client) = (fastrand::Rng::with_seed(seed), server.web());
        let since = string(&server.get("/channels/a?since=now").json()["cursor"]);
        let polls = [
            http_request("GET", "/channels/b?wait=0.01", "", b""),
            http_request("GET", &format!("/channels/a?since={since}"), "", b""),
        ];
        let all = [&http_request("POST", "/channels/a", "", b"one"), chunked.as_bytes(), &polls.concat()].concat();
        let mut rest = &all[..];
        while let Some(piece) =
            rest.split_off(..random.usize(1..=1 + 20 * seed as usize).min(rest.len())).filter(|it| !it.is_empty())
        {
            client.send(piece);
            std::thread::yield_now();
        }
        let [one, two, other, polled] = [(); 4].map(|()| client.response().json());
        assert_eq!(other["messages"], json!([]));
        assert_eq!(
            polled["messages"],
            json!([{ "cursor": one["cursor"], "data": "one" }, { "cursor": two["cursor"], "data": "two" }])
        );
    }
}

#[test]
fn bad_requests_get_their_status_and_their_cause() {
    let server = Server::with_http("--max-message 1kb --max-name 8");
    let post = |rest: &str| format!("POST /channels/a HTTP/1.1\r\nHost: localhost\r\n{rest}");
    let get = |target: &str| text(&http_request("GET", target, "", b""));
    for (request, status, cause) in [
        (get("/nowhere"), 404, "/events"),
        (get("/channels/a?since=soon"), 400, "invalid cursor 'soon'"),
        (get("/channels/a?wait=-1"), 400, "wait"),
        (get("/channels/a?limit=0"), 400, "limit"),
        (get("/channels/123456789"), 414, "max-name"),
        (get("/events"), 400, "channel"),
        (get("/events?channel=a&since=1.2"), 400, "other channels"),
        (get("/ws"), 426, "WebSocket"),
        (get(&format!("/{}", "x".repeat(40_000))), 431, "head"),
        (text(&http_request("DELETE", "/channels/a", "", b"")), 405, "GET, POST"),
        ("PING\r\n\r\n".into(), 400, "not an HTTP"),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400, "Host"),
        (post("Content-Length: 1025\r\nExpect: 100-continue\r\n\r\n"), 413, "max-message"),
        (post("Content-Length: 99999999999999999999999\r\n\r\n"), 413, "max-message"),
        (post("Transfer-Encoding: chunked\r\n\r\n401\r\n"), 413, "max-message"),
        (post("Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n"), 400, "chunked"),
        (post("Transfer-Encoding: chunked\r\n\r\n\r\n"), 400, "chunked"),
        (post("Transfer-Encoding: gzip\r\n\r\n"), 501, "chunked"),
        (post("Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n"), 400, "both"),
        (post("Content-Length: 1\r\nContent-Length: 2\r\n\r\n"), 400, "once"),
        (post("Content-Length: +1\r\n\r\n"), 400, "number"),
        (post("Expect: a miracle\r\n\r\n"), 417, "100-continue"),
    ] {
        let mut client = server.web();
        client.send(&request);
        client.response().is_error(status, cause);
        assert!(!request.starts_with("POST") || client.is_closed(), "{request}");
    }
    assert_eq!(server.get("/channels/a").json()["messages"], json!([]));
}

#[test]
fn a_head_or_a_body_that_dawdles_is_given_up() {
    let server = Server::with_http("--request-timeout 100ms");
    for start in ["GET / HT", "POST /channels/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\nx"] {
        let mut client = server.web();
        client.send(start);
        client.response().is_error(408, "--request-timeout");
        client.assert_closed();
    }
    server.web().assert_closed();
}

#[test]
fn other_origins_are_refused_unless_they_are_named() {
    let server = Server::with_http("--allow-origin HTTPS://App.example:443/");
    for (method, target) in [
        ("POST", "/channels/a"),
        ("GET", "/channels/a"),
        ("GET", "/events?channel=a"),
        ("GET", "/ws"),
        ("OPTIONS", "/events"),
        ("GET", "/stats"),
    ] {
        for headers in
            ["Origin: https://other.example", "Origin: null", "Origin: http://localhost:1", "Sec-Fetch-Site: same-site"]
        {
            let response = server.web().http(method, target, &format!("{headers}\r\n"), b"");
            response.is_error(403, "--allow-origin");
            assert_eq!(response.header("Access-Control-Allow-Origin"), None);
        }
    }
    assert_eq!(
        server.web().http("GET", "/channels/a", "Origin: http://localhost\r\n", b"").json()["messages"],
        json!([])
    );
    let preflight = server.web().http("OPTIONS", "/events?channel=a", "Origin: https://app.example\r\n", b"");
    assert_eq!((preflight.status, preflight.header("Access-Control-Allow-Origin")), (204, Some("https://app.example")));
    assert_contains(preflight.header("Access-Control-Allow-Headers").unwrap(), "Last-Event-ID");
}

#[test]
fn an_allowed_origin_may_send_any_header_and_a_named_one_cookies_too() {
    let server = Server::with_http("--allow-origin https://app.example --allow-origin *");
    for (origin, credentials) in [("https://app.example", Some("true")), ("https://other.example", None), ("*", None)] {
        let ask = |method, target, names: &str| {
            let headers = format!("Origin: {origin}\r\nAccess-Control-Request-Headers: {names}\r\n");
            let response = server.web().http(method, target, &headers, b"");
            assert_eq!(response.header("Access-Control-Allow-Origin"), Some(origin));
            assert_eq!(response.header("Access-Control-Allow-Credentials"), credentials);
            response
        };
        let preflight = ask("OPTIONS", "/channels/a", "baggage,traceparent");
        assert_eq!(preflight.header("Access-Control-Allow-Headers"), Some("baggage,traceparent"));
        ask("OPTIONS", "/channels/a", "a: b").is_error(400, "header names");
        assert_eq!([ask("POST", "/channels/a", "").status, ask("GET", "/events?channel=a", "").status], [200; 2]);
    }
}

#[test]
fn a_page_behind_a_proxy_that_changes_the_host_is_told_what_to_set() {
    let server = Server::with_http("");
    let ask = |origin, host| server.web().http("GET", "/ws", &format!("Origin: {origin}\r\nHost: {host}\r\n"), b"");
    for host in ["127.0.0.1:8080", "localhost"] {
        ask("http://localhost:81", host).is_error(403, "proxy_set_header Host $http_host");
    }
    eventually("it is logged", || server.log().contains("proxy_set_header Host $http_host"));
    for (origin, host) in [("http://localhost:81", "localhost:81"), ("https://localhost", "localhost:443")] {
        ask(origin, host).is_error(426, "pass on Upgrade and Connection");
    }
}

#[test]
fn head_is_get_without_the_body() {
    let server = Server::with_http("");
    server.post("a", "x");
    let mut client = server.web();
    let mut head = |target| {
        client.send(http_request("HEAD", target, "", b""));
        client.head()
    };
    for target in ["/channels/a", "/channels/a?since=now&wait=0.01", "/channels/a?limit=0", "/events", "/tmq.js"] {
        let (head, got) = (head(target), server.get(target));
        assert_eq!((head.status, head.header("Content-Length")), (got.status, got.header("Content-Length")));
    }
    assert_eq!(head("/events?channel=a&since=0").header("Content-Type"), Some("text/event-stream"));
    client.assert_closed();
}

#[test]
fn between_requests_only_the_idle_timeout_closes_a_connection() {
    let secret = "a-secret-that-has-at-least-32-bytes";
    let token = succeed(tmq().args(["token", "--admin", "--expires", "4s", "--jwt-secret", secret]));
    let with_token = format!("/metrics?token={}", token.trim());
    std::thread::scope(|scope| {
        for (flags, target) in [
            (format!("--jwt-secret {secret}"), &*with_token),
            (String::new(), "/tmq.js"),
            ("--public open.*".into(), "/tmq.js"),
            ("--password sesame".into(), "/healthz"),
        ] {
            scope.spawn(move || {
                let server = Server::with_http(&format!("{flags} --request-timeout 2s --idle-timeout 5s"));
                let (mut client, asked) = (server.web(), Instant::now());
                let response = client.http("GET", target, "", b"");
                assert_eq!((response.status, response.header("Connection")), (200, Some("keep-alive")), "{flags}");
                assert!(client.is_closed() && asked.elapsed() >= Duration::from_secs(5), "{flags}");
            });
        }
        // The deadline for clients without credentials is back with the next request.
        let server = Server::with_http("--public open.* --request-timeout 2s");
        let mut client = server.web();
        assert_eq!(client.http("GET", "/tmq.js", "", b"").status, 200);
        assert_eq!(client.websocket("").close_code(), 1008);
    });
}

#[test]
fn an_unexpected_host_is_refused() {
    let server = Server::with_http("--allow-host Queue.example");
    let get = |host: &str| {
        server.web().http("GET", "/channels/a", &format!("Host: {host}\r\nSec-Fetch-Site: same-origin\r\n"), b"")
    };
    for host in ["localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.1", "[::1]:80", "queue.example:8080"] {
        assert_eq!(get(host).status, 200, "{host}");
    }
    for host in ["other.example", "localhost.example:8080", "127.0.0.1.example"] {
        get(host).is_error(403, "--allow-host");
    }
}

#[test]
fn no_long_poll_waits_while_a_newer_message_exists() {
    allow_many_files();
    let server = Server::with_http("--threads 2");
    let mut polls: Vec<_> = (0..5000).map(|_| (server.web(), "0".to_string())).collect();
    let mut publisher = server.connect();
    for round in 0..4 {
        for (channel, (client, since)) in polls.iter_mut().enumerate() {
            client.send(http_request("GET", &format!("/channels/{channel}?since={since}&wait=3600"), "", b""));
            publisher.send(publish(&channel.to_string(), &[b'0' + round]));
        }
        for (client, since) in &mut polls {
            let (page, _) = (client.response().json(), publisher.reply());
            assert_eq!(page["messages"], json!([{ "cursor": page["cursor"], "data": round.to_string() }]));
            *since = string(&page["cursor"]);
        }
    }
}

#[test]
fn the_figures_show_the_busiest_channels_and_the_slowest_subscribers() {
    let server = Server::with_http("--threads 2");
    let mut slow = server.connect();
    slow.call(&["CLIENT", "SETNAME", "<slow>"]);
    slow.call(&["SUBSCRIBE", "busy"]);
    server.post("quiet", "x");
    (0..20).for_each(|_| _ = server.post("busy", vec![0; 1 << 20]));
    let stats = server.get("/stats").json();
    assert_eq!(
        [&stats["channels"][0]["name"], &stats["channels"][1]["name"], &stats["slowest"][0]["name"]],
        ["busy", "quiet", "<slow>"]
    );
    assert_eq!([&stats["channels"][0]["published"], &stats["figures"]["messages_published_total"]], [20, 21]);
    eventually("all are counted", || server.get("/stats").json()["figures"]["messages_delivered_total"] == 20);
}

#[test]
fn an_idle_stream_or_socket_costs_under_1500_bytes() {
    allow_many_files();
    let server = Server::with_http("--threads 1");
    let before = server.megabytes("VmRSS");
    let _streams: Vec<_> = (0..3000).map(|_| server.web().events("channel=a", "")).collect();
    let subscribe = |_| {
        let mut socket = server.web().websocket("");
        socket.call(json!({ "type": "subscribe", "channel": "a" }));
        socket.0.into_inner()
    };
    let _sockets: Vec<_> = (0..3000).map(subscribe).collect();
    let each = (server.megabytes("VmRSS") - before) * 1_048_576.0 / 6000.0;
    assert!(each < 1500.0, "{each} bytes");
}
