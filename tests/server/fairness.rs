//! One kind of work does not starve another. These tests compare progress, never times.

use crate::follower::*;
use crate::server::*;
use crate::support::*;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

#[test]
fn a_message_reaches_every_subscriber_before_pipelines_of_pings_end() {
    const PINGS: usize = 50_000;
    allow_many_files();
    let server = Server::start("--threads 1");
    let mut subscribers = Vec::from_iter((0..2000).map(|_| server.subscriber("a")));
    let (mut witness, mut pingers) = (server.connect(), Vec::from_iter((0..100).map(|_| server.connect())));
    for client in pingers.iter_mut().chain([&mut witness]) {
        assert_eq!(client.call(&["PING"]), "PONG");
        client.0.get_ref().set_write_timeout(Some(PATIENCE)).unwrap();
    }
    // All the input is waiting when the server goes on. The witness's last request shows what was unsent by then.
    let pings = "PING\r\n".repeat(PINGS);
    server.signal("STOP");
    pingers.iter_mut().for_each(|client| client.send(&pings));
    witness.send(format!("PUBLISH a x\r\n{pings}CLIENT LIST TYPE pubsub\r\n"));
    server.signal("CONT");
    assert_eq!(witness.reply(), "2000");
    (0..PINGS).for_each(|_| assert_eq!(witness.reply(), "PONG"));
    let served = witness.reply().lines().filter(|line| line.split(' ').any(|field| field == "lag=0")).count();
    assert_eq!(served, 2000);
    subscribers.iter_mut().for_each(|client| assert_eq!(client.payload(), b"x"));
    pingers.iter_mut().for_each(|client| assert_eq!(client.reply(), "PONG"));
}

#[test]
fn a_small_publisher_is_served_throughout_a_large_broadcast() {
    const SUBSCRIBERS: u64 = 150;
    const COUNT: u64 = 100;
    let server = Server::with_http("--threads 1");
    let mut subscribers = Vec::from_iter((0..SUBSCRIBERS).map(|_| server.subscriber("large")));
    let (mut small, mut listener) = (server.connect(), server.subscriber("small"));
    let (delivered, mut before, mut longest) = (AtomicU64::new(0), 0, 0);
    let publish_small = || {
        assert_eq!((small.call(&["PUBLISH", "small", "x"]), listener.payload()), ("1".into(), b"x".into()));
        let now = delivered.load(SeqCst);
        (longest, before) = (longest.max(now - before), now);
    };
    beside(publish_small, || {
        thread::scope(|scope| {
            scope.spawn(|| publish_numbers(&server, 0..COUNT, 64 << 10, on("large")));
            for n in 0..COUNT {
                let expected = payload(n, 64 << 10);
                for client in &mut subscribers {
                    assert_same_bytes(client.payload(), &expected);
                    delivered.fetch_add(1, SeqCst);
                }
            }
        });
    });
    let total = SUBSCRIBERS * COUNT;
    assert_ne!(before, 0);
    assert!(longest < total / 3, "one small publish waited for {longest} of {total} large deliveries");
    server.assert_closed_nobody();
}

#[test]
fn a_small_publisher_is_served_while_slow_uploads_wait_for_room() {
    let server = Server::with_http("--threads 1 --max-buffers 32mb --max-message 4mb --request-timeout 1h");
    let (mut small, mut listener) = (server.connect(), server.subscriber("small"));
    let (upload, may_finish) = (publish("large", &vec![0; 4 << 20]), AtomicBool::new(false));
    thread::scope(|scope| {
        let _finish = SetOnDrop(&may_finish);
        for _ in 0..8 {
            scope.spawn(|| {
                let mut client = server.connect();
                client.0.get_ref().set_write_timeout(Some(PATIENCE)).unwrap();
                client.send(&upload[..3 << 20]);
                while !may_finish.load(SeqCst) {
                    thread::sleep(Duration::from_millis(5));
                }
                client.send(&upload[3 << 20..]);
                assert_eq!(client.reply(), "0");
            });
        }
        eventually("the uploads are held", || server.metric("buffer_bytes") >= 6 << 20);
        for n in 0..200 {
            assert_eq!(small.call(&["PUBLISH", "small", &payload(n, 1000)]), "1");
            assert_eq!(number_of(&text(&listener.payload())), n);
        }
    });
    server.assert_closed_nobody();
}

#[test]
fn a_live_pattern_does_not_overtake_a_channel_that_is_replaying() {
    for protocol in WITH_CURSORS {
        let server = Server::with_http("--threads 2");
        publish_numbers(&server, 0..500, 16 << 10, on("a"));
        let mut follower = Follower::open(&server, protocol, &[("a", Some(0)), ("b*", None)]);
        publish_numbers(&server, 500..510, 100, |n| ["a", "b"][n as usize % 2].into());
        follower.expect(0..510);
    }
}
