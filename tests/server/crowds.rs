//! Many clients that want the same messages at once share their bytes, and none of them is closed.

use crate::follower::Protocol::*;
use crate::follower::*;
use crate::load::embedded;
use crate::server::*;
use crate::support::*;
use crate::web::*;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

#[track_caller]
fn assert_grew_less_than(server: &Server, before: f64, megabytes: f64) {
    let peak = server.megabytes("VmHWM");
    assert!(peak < before + megabytes, "from {before} MiB to {peak}");
}

/// Sends `ask` on 300 connections, publishes 1 MiB, and checks that all get the same reply. Returns that reply.
fn broadcast(connect: fn(&Server) -> Client, ask: &[u8], read: fn(&mut Client) -> Vec<u8>) -> Vec<u8> {
    allow_many_files();
    let server = Server::with_http("--threads 2");
    let mut polls = Vec::from_iter((0..300).map(|_| connect(&server)));
    polls.iter_mut().for_each(|client| client.send(ask));
    server.await_metric("long_polls", 300);
    let before = server.megabytes("VmRSS");
    publish_numbers(&server, 7..8, 1 << 20, on("a"));
    // Every reply is waiting before any is read.
    server.await_metric("long_polls", 0);
    let first = read(&mut polls[0]);
    polls[1..].iter_mut().for_each(|client| assert_same_bytes(read(client), &first));
    assert_grew_less_than(&server, before, 32.0);
    server.assert_closed_nobody();
    first
}

#[test]
fn a_large_message_to_long_polls_over_http_costs_one_copy() {
    for path in ["/channels/a", "/patterns/a%2A"] {
        let ask = http_request("GET", &format!("{path}?since=now&wait=3600"), "", b"");
        let body = broadcast(Server::web, &ask, |client| client.response().body);
        let page: serde_json::Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(number_of(&string(&page["messages"][0]["data"])), 7, "{path}");
    }
}

#[test]
fn a_large_message_to_blocked_polls_over_resp_costs_one_copy() {
    for (command, topic) in [("TMQ.POLL", "a"), ("TMQ.PPOLL", "a*")] {
        let data = broadcast(Server::connect, &request(&[command, topic, "$", "BLOCK", "0"]), |client| {
            client.frame().expect("it was closed").items()[2].items()[0].items().last().unwrap().bytes().to_vec()
        });
        assert_eq!(number_of(&text(&data)), 7, "{command}");
    }
}

#[test]
fn clients_that_resume_together_all_catch_up_in_little_memory() {
    allow_many_files();
    let server = Server::with_http("--threads 2 --max-buffers 32mb --max-message 1mb");
    let start = server.cursor();
    let cursors = Vec::from_iter((0..100).map(|n| server.post("a", payload(n, 8000)).parse::<u64>().unwrap()));
    let before = server.megabytes("VmRSS");
    let resume = |index: usize| {
        let (protocol, first) = (if index < 20 { WITH_CURSORS[index % 3] } else { Events }, index % 7);
        (Follower::since(&server, protocol, &["a"], if first == 0 { start } else { cursors[first - 1] }), first as u64)
    };
    let mut crowd = Vec::from_iter((0..500).map(resume));
    publish_numbers(&server, 100..101, 100, on("a"));
    crowd.iter_mut().for_each(|(follower, first)| follower.expect(*first..101));
    server.await_metric("subscribers_behind", 0);
    assert_eq!(publish_numbers(&server, 101..102, 100, on("a")), [500]);
    crowd.iter_mut().for_each(|(follower, _)| follower.expect([101]));
    assert_grew_less_than(&server, before, 56.0);
    server.assert_closed_nobody();
}

#[test]
fn clients_that_resume_together_become_live_while_publishing_goes_on() {
    let server = Server::with_http("--threads 1");
    let (start, published) = (server.cursor(), AtomicU64::new(2000));
    publish_numbers(&server, 0..2000, 1000, on("a"));
    let mut publisher = server.connect();
    let publish_more = || {
        let reply = publisher.call(&["PUBLISH", "a", &payload(published.fetch_add(1, SeqCst), 1000)]);
        assert!(reply.parse::<u64>().is_ok(), "a publish got {reply}");
        thread::sleep(Duration::from_millis(2));
    };
    beside(publish_more, || {
        let mut crowd = Vec::from_iter((0..100).map(|_| Follower::since(&server, Events, &["a"], start)));
        let (started, mut next, mut live_rounds) = (Instant::now(), 0, 0);
        while live_rounds < 4 {
            crowd.iter_mut().for_each(|follower| follower.expect(next..next + 50));
            next += 50;
            let (behind, end) = (server.metric("subscribers_behind"), published.load(SeqCst));
            live_rounds += u32::from(behind == 0 && next + 50 >= end);
            assert!(started.elapsed() < PATIENCE, "{behind} are still behind, at message {next} of {end}");
        }
    });
    server.assert_closed_nobody();
}

#[test]
fn stalled_clients_that_fill_the_buffers_cost_healthy_ones_nothing() {
    let server = Server::with_all("--threads 2 --max-buffers 16mb --max-message 1mb");
    let own = |n: u64| format!("own.{}", n % 50);
    let mut stalled = Vec::from_iter((0..50).map(|n| Follower::live(&server, Redis, &[own(n)])));
    let protocol = |index| PROTOCOLS.get(index).copied().unwrap_or(Redis);
    let mut healthy = Vec::from_iter((0..40).map(|index| Follower::live(&server, protocol(index), &["a"])));
    publish_numbers(&server, 0..1500, 32 << 10, own);
    eventually("the buffers are full", || server.metric("subscribers_behind") > 0);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(publish_numbers(&server, 0..64, 64 << 10, on("a")), [40; 64]));
        healthy.iter_mut().for_each(|follower| _ = scope.spawn(|| follower.expect(0..64)));
    });
    (0..).zip(&mut stalled).for_each(|(first, follower)| follower.expect((first..1500).step_by(50)));
    server.assert_closed_nobody();
}

#[test]
fn pattern_subscribers_get_all_that_fifty_publishers_send_to_new_names_in_a_full_history() {
    const EACH: u64 = 400;
    let server = Server::with_http("--threads 2 --max-memory 2mb");
    publish_numbers(&server, 0..30_000, 20, |n| format!("old.{n}"));
    assert_ne!(server.metric("messages_evicted_total"), 0);
    let mut followers = WITH_PATTERNS.map(|protocol| Follower::live(&server, protocol, &["new.*"]));
    let server = &server;
    thread::scope(|scope| {
        for first in (0..50).map(|publisher| publisher * EACH) {
            scope.spawn(move || publish_numbers(server, first..first + EACH, 20, |n| format!("new.{n}")));
        }
        for follower in &mut followers {
            scope.spawn(move || {
                let mut counts = [0; 50];
                for _ in 0..50 * EACH {
                    let item = follower.next();
                    let Item::Message { number, .. } = item else { panic!("{:?} got {item:?}", follower.protocol) };
                    let count = &mut counts[(number / EACH) as usize];
                    assert_eq!(number % EACH, *count, "{:?} got {item:?}", follower.protocol);
                    *count += 1;
                }
            });
        }
    });
    server.assert_closed_nobody();
}

#[test]
fn a_host_that_pushes_faster_than_sockets_take_closes_none_of_them() {
    const COUNT: u64 = 1600;
    let engine = engine();
    let server = embedded(&engine);
    let subscriber = |channel| {
        let mut client = Client::connect(server.addresses()[0]);
        assert_eq!(client.call(&["SUBSCRIBE", channel]), format!("[subscribe {channel} 1]"));
        client
    };
    let (mut sockets, mut pinger) = (["a"; 6].map(subscriber), subscriber("other"));
    thread::scope(|scope| {
        for client in &mut sockets {
            let mut seen = Sequences::default();
            scope.spawn(move || (0..COUNT).for_each(|_| seen.see(&client.payload())));
        }
        let ping = || assert_eq!(pinger.call(&["PING"]), "[pong ]");
        beside(ping, || (0..COUNT).for_each(|n| _ = engine.push("a", numbered(0, n, 64 << 10)).unwrap()));
        assert_eq!(pinger.call(&["PING"]), "[pong ]");
    });
    sockets.iter_mut().for_each(|client| assert_eq!(client.call(&["PING"]), "[pong ]"));
}
