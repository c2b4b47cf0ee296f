//! `TMQ.PPOLL` and `GET /patterns/GLOB`.

use crate::access::{guarded, logged_in, token};
use crate::follower::*;
use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;

#[derive(Debug)]
struct Page {
    cursor: String,
    has_gap: bool,
    /// Each message's cursor, channel and number.
    messages: Vec<(String, String, u64)>,
}

impl Page {
    fn numbers(&self) -> Vec<u64> {
        self.messages.iter().map(|message| message.2).collect()
    }
}

/// Polls the pattern `p*`, over HTTP or RESP.
struct Poller(Client, bool);

impl Poller {
    fn both(server: &Server) -> [Self; 2] {
        [Self(server.web(), true), Self(server.connect(), false)]
    }

    /// `since` may be `$`. A `wait` of 0 does not block.
    fn ask(&mut self, since: &str, limit: usize, wait_ms: u32) {
        if self.1 {
            let (since, wait) = (since.replace('$', "now"), f64::from(wait_ms) / 1000.0);
            self.0.send(http_request(
                "GET",
                &format!("/patterns/p%2A?since={since}&limit={limit}&wait={wait}"),
                "",
                b"",
            ));
        } else {
            let block = if wait_ms > 0 { format!(" BLOCK {wait_ms}") } else { String::new() };
            self.0.send(format!("TMQ.PPOLL p* {since} COUNT {limit}{block}\r\n"));
        }
    }

    fn page(&mut self) -> Page {
        if self.1 {
            let page = self.0.response().json();
            let messages = page["messages"].as_array().unwrap_or_else(|| panic!("{page}")).iter();
            let messages =
                messages.map(|it| (string(&it["cursor"]), string(&it["channel"]), number_of(&string(&it["data"]))));
            return Page {
                cursor: string(&page["cursor"]),
                has_gap: page["gap"] == true,
                messages: messages.collect(),
            };
        }
        let reply = self.0.frame().expect("it was closed");
        let [Frame::Bulk(cursor), Frame::Line(gap), Frame::List(messages)] = reply.items() else { panic!("{reply}") };
        let message = |message: &Frame| match message.items() {
            [cursor, channel, data] => (cursor.to_string(), channel.to_string(), number_of(&data.to_string())),
            _ => panic!("{message}"),
        };
        Page { cursor: text(cursor), has_gap: gap != "0", messages: messages.iter().map(message).collect() }
    }

    fn poll(&mut self, since: &str, limit: usize) -> Page {
        self.ask(since, limit, 0);
        self.page()
    }
}

#[test]
fn every_kind_of_cursor_gets_the_matching_messages_with_their_channels() {
    let server = Server::with_http("--threads 2");
    let start = server.cursor().to_string();
    let all = [("p1", 0), ("p2", 1), ("p1", 2)].map(|(channel, n)| {
        server.post("other", "x");
        (server.post(channel, payload(n, 0)), channel.to_string(), n)
    });
    for mut poller in Poller::both(&server) {
        for (since, has_gap, first) in
            [("0", false, 0), (&start, false, 0), (&all[0].0, false, 1), ("$", false, 3), ("1", true, 0)]
        {
            let page = poller.poll(since, 10);
            assert_eq!((page.has_gap, &page.messages[..]), (has_gap, &all[first..]), "since {since}");
            let next = poller.poll(&page.cursor, 10);
            assert!(!next.has_gap && next.messages.is_empty(), "{next:?} after {page:?}");
        }
    }
}

#[test]
fn pages_are_bounded_and_join_up_exactly() {
    for (count, len, limit, most) in [(500, 20, 7, 7), (12_000, 20, 10_000, 10_000), (40, 100_000, 100, 11)] {
        let server = Server::with_http("--threads 2");
        publish_numbers(&server, 0..count, len, |n| format!("p{}", n % 300));
        for mut poller in Poller::both(&server) {
            let (mut since, mut next) = ("0".to_string(), 0);
            while next < count {
                let page = poller.poll(&since, limit);
                let got = page.messages.len() as u64;
                assert!((1..=most).contains(&got) && !page.has_gap, "{got} messages, gap {}", page.has_gap);
                assert_eq!(page.numbers(), Vec::from_iter(next..next + got));
                (since, next) = (page.cursor, next + got);
            }
        }
    }
}

#[test]
fn messages_that_were_evicted_or_have_expired_are_one_gap() {
    for (flags, metric) in
        [("--max-memory 256kb", "messages_evicted_total"), ("--max-age 50ms", "messages_expired_total")]
    {
        let server = Server::with_http(flags);
        let start = server.cursor().to_string();
        publish_numbers(&server, 0..600, 1000, on("p1"));
        let is_expiry = flags.contains("age");
        eventually("messages are gone", || server.metric(metric) > if is_expiry { 600 } else { 1 });
        for mut poller in Poller::both(&server) {
            let page = poller.poll(&start, 1000);
            assert!(page.has_gap && page.messages.is_empty() == is_expiry, "{flags}: {page:?}");
            assert_eq!(page.numbers(), Vec::from_iter(600 - page.messages.len() as u64..600));
            let next = poller.poll(&page.cursor, 1000);
            assert!(!next.has_gap && next.messages.is_empty(), "{flags}: {next:?}");
        }
    }
}

#[test]
fn a_poll_waits_for_a_matching_message_or_for_its_time() {
    let server = Server::with_http("--threads 2 --max-age 0");
    for mut poller in Poller::both(&server) {
        poller.ask("$", 10, 20);
        let empty = poller.page();
        assert!(!empty.has_gap && empty.messages.is_empty(), "{empty:?}");
        server.await_metric("long_polls", 0);
        poller.ask("$", 10, 3_600_000);
        server.await_metric("long_polls", 1);
        assert_eq!(publish_numbers(&server, 0..2, 0, |n| ["other", "p.new"][n as usize].into()), [0, 1]);
        let page = poller.page();
        assert!(!page.has_gap && page.numbers() == [1] && page.messages[0].1 == "p.new", "{page:?}");
        server.await_metric("long_polls", 0);
        poller.ask("$", 10, 3_600_000);
        server.await_metric("long_polls", 1);
        drop(poller);
        server.await_metric("long_polls", 0);
        eventually("its pattern is gone", || server.connect().call(&["PUBLISH", "p1", ""]) == "0");
    }
}

#[test]
fn a_blocked_poll_keeps_its_place_in_a_pipeline_and_does_not_block_in_a_transaction() {
    let server = Server::with_http("");
    let mut client = server.connect();
    client.send("TMQ.PPOLL p* $ BLOCK 0\r\nMULTI\r\nTMQ.PPOLL p* $ BLOCK 0\r\nEXEC\r\n");
    server.await_metric("long_polls", 1);
    let cursor = server.post("p1", "x");
    let replies = [(); 4].map(|()| client.reply());
    assert!(replies[0].ends_with(&format!(" 0 [[{cursor} p1 x]]]")) && replies[3].ends_with(" 0 []]]"), "{replies:?}");
}

#[test]
fn long_polls_miss_nothing_while_two_publishers_use_new_names() {
    const EACH: u64 = 2000;
    let server = &Server::with_http("--threads 3");
    let start = &server.cursor().to_string();
    std::thread::scope(|scope| {
        for mut poller in Poller::both(server) {
            scope.spawn(move || {
                let (mut since, mut counts) = (start.clone(), [0; 2]);
                while counts != [EACH; 2] {
                    poller.ask(&since, 50, 3_600_000);
                    let page = poller.page();
                    assert!(!page.has_gap && !page.messages.is_empty(), "{page:?}");
                    for number in page.numbers() {
                        assert_eq!(number % EACH, counts[(number / EACH) as usize], "{page:?}");
                        counts[(number / EACH) as usize] += 1;
                    }
                    since = page.cursor;
                }
            });
        }
        for first in [0, EACH] {
            let mut client = server.connect();
            let mut publish = move |n| client.call(&["TMQ.PUSH", &format!("p{n}"), &payload(n, 0)]);
            scope.spawn(move || (first..first + EACH).for_each(|n| _ = publish(n)));
        }
    });
}

#[test]
fn a_glob_is_percent_encoded_and_names_that_are_not_utf_8_come_in_base64() {
    let server = Server::with_http("");
    let cursor = server.post("a%2F%FF", "x");
    let expected = json!([{ "cursor": cursor, "channel_base64": "YS//", "data": "x" }]);
    assert_eq!(server.get("/patterns/%5Bab%5D%2F%3F").json()["messages"], expected);
}

#[test]
fn bad_requests_and_limits_are_refused_with_their_cause() {
    let server = Server::with_http("--max-pattern 200");
    let (mut client, long, costly) = (server.connect(), "p".repeat(201), format!("*{}b*", "?".repeat(100)));
    for (line, cause) in [
        ("p*", "wrong number of arguments"),
        ("p* x", "invalid cursor"),
        ("p* 0 COUNT 0", "positive"),
        ("p* 0 BLOCK -1", "negative"),
        ("p* 0 COUNT", "syntax"),
        (&format!("{long} 0"), "max-pattern allows 200"),
        (&format!("{costly} 0"), "too costly"),
    ] {
        client.send(format!("TMQ.PPOLL {line}\r\n"));
        let reply = client.reply();
        assert!(reply.starts_with('-') && reply.contains(cause), "{line}: {reply}");
    }
    server.get("/patterns/p%2A?since=x").is_error(400, "invalid cursor");
    server.get("/patterns/p%2A?limit=0").is_error(400, "limit");
    for (glob, cause) in [(long, "max-pattern allows 200"), (costly.replace('?', "%3F"), "too costly")] {
        let response = server.get(&format!("/patterns/{glob}"));
        assert!((400..500).contains(&response.status), "{}", response.head);
        response.is_error(response.status, cause);
    }
    assert_eq!(server.web().http("POST", "/patterns/p%2A", "", b"x").status, 405);
}

#[test]
fn a_pattern_wider_than_a_clients_rights_is_refused() {
    let (server, limited) = (guarded(""), token("--subscribe out.*"));
    let cursor = server.post("out.1?token=sesame", "x");
    let mut client = logged_in(&server, &limited);
    for (glob, encoded) in [("*", "%2A"), ("out?*", "out%3F%2A"), ("out*", "out%2A")] {
        let reply = client.call(&["TMQ.PPOLL", glob, "0"]);
        assert!(reply.starts_with("-NOPERM"), "{glob}: {reply}");
        assert_eq!(server.get(&format!("/patterns/{encoded}?token={limited}")).status, 403, "{glob}");
    }
    let reply = client.call(&["TMQ.PPOLL", "out.*", "0"]);
    assert!(reply.ends_with(&format!(" 0 [[{cursor} out.1 x]]]")), "{reply}");
    assert_eq!(server.get(&format!("/patterns/out.%2A?token={limited}")).json()["messages"][0]["cursor"], cursor);
}
