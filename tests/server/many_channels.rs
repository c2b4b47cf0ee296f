//! One connection with a hundred thousand subscriptions.

use crate::follower::*;
use crate::server::*;
use crate::support::*;
use std::ops::Range;
use std::time::{Duration, Instant};

fn room(number: u64) -> String {
    format!("room.{number:06}")
}

/// Subscribes a thousand rooms at a time, so that requests and replies take little memory.
fn subscribe(client: &mut Client, rooms: Range<u64>) {
    for first in rooms.step_by(1000) {
        client.send(request(&Vec::from_iter(["SUBSCRIBE".into()].into_iter().chain((first..first + 1000).map(room)))));
        (first..first + 1000).for_each(|n| assert_eq!(client.reply(), format!("[subscribe {} {}]", room(n), n + 1)));
    }
}

#[test]
fn a_backlog_over_all_of_them_drains_in_order() {
    const ROOMS: u64 = 100_000;
    const COUNT: u64 = 120_000;
    let server = Server::with_http("--threads 2");
    let (start, rooms) = (server.cursor(), Vec::from_iter((0..ROOMS).map(room)));
    let stalled = Follower::live(&server, Protocol::Redis, &rooms);
    publish_numbers(&server, 0..COUNT, 100, |n| room(n * 7919 % ROOMS));
    server.await_metric("subscribers_behind", 1);
    let mut followers = [stalled, Follower::since(&server, Protocol::Cursors, &rooms, start)];
    followers.iter_mut().for_each(|follower| follower.expect(0..COUNT));
    server.await_metric("subscribers_behind", 0);
    assert_eq!(publish_numbers(&server, COUNT..COUNT + 1, 100, |_| room(5)), [2]);
    followers.iter_mut().for_each(|follower| follower.expect([COUNT]));
    server.assert_closed_nobody();
}

#[test]
fn a_subscription_takes_at_most_300_bytes() {
    let server = Server::start("--threads 1 --max-subscriptions 200000");
    let mut client = server.connect();
    subscribe(&mut client, 0..1000);
    let before = server.megabytes("VmRSS");
    subscribe(&mut client, 1000..200_000);
    let each = || (server.megabytes("VmRSS") - before) * 1_048_576.0 / 199_000.0;
    // The allocator takes a moment to return the tables that were outgrown.
    let started = Instant::now();
    while each() > 300.0 {
        assert!(started.elapsed() < Duration::from_secs(15), "{:.0} bytes each", each());
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(server.connect().call(&["PUBLISH", &room(199_999), "x"]), "1");
    assert_eq!(client.payload(), b"x");
}

#[test]
fn info_counts_them_without_visiting_them() {
    let server = Server::start("--threads 1");
    let (mut subscriber, mut admin) = (server.connect(), server.connect());
    let mut cpu_for_info = |channels: u64| {
        let line = format!("\npubsub_channels:{channels}\r\n");
        eventually("the count settles", || admin.call(&["INFO", "ALL"]).contains(&line));
        let before = server.process.cpu_seconds();
        for info in (0..1000).map(|_| admin.call(&["INFO", "ALL"])) {
            assert!(info.contains(&line), "{info}");
        }
        server.process.cpu_seconds() - before
    };
    let with_none = cpu_for_info(0);
    subscribe(&mut subscriber, 0..100_000);
    publish_numbers(&server, 0..100_000, 10, |n| format!("unheard.{n}"));
    // A scan would cost hundreds of times as much, so this holds on a machine of any speed.
    let with_many = cpu_for_info(100_000);
    assert!(with_many < 10.0 * with_none, "{with_many} s of CPU, against {with_none} s with no channel");
    drop(subscriber);
    eventually("none is counted", || admin.call(&["INFO", "ALL"]).contains("\npubsub_channels:0\r\n"));
}
