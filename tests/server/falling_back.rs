//! A subscriber that stops reading falls back on history, and comes back to live in order.

use crate::follower::Protocol::*;
use crate::follower::*;
use crate::server::*;
use crate::support::*;
use std::thread;

const LEN: usize = 16 << 10;
const PER_MIB: u64 = 64;
/// More messages than a subscriber keeps as frames.
const BACKLOG: u64 = 12 * PER_MIB;

fn followers(server: &Server, protocols: &[Protocol], topics: &[impl AsRef<str>]) -> Vec<Follower> {
    protocols.iter().map(|&protocol| Follower::live(server, protocol, topics)).collect()
}

fn in_parallel(followers: &mut [Follower], read: impl Fn(&mut Follower) + Sync) {
    thread::scope(|scope| followers.iter_mut().for_each(|follower| _ = scope.spawn(|| read(follower))));
}

/// Each protocol stalls, reads on while more is published, and then gets a live message.
fn assert_falls_back_and_returns(flags: &str, channels: u64, rounds: u64) {
    let server = Server::with_all(flags);
    let channel = |n: u64| format!("c{}", n * 7 % channels);
    let mut followers = followers(&server, &PROTOCOLS, &Vec::from_iter((0..channels).map(channel)));
    for first in (0..rounds).map(|round| round * (BACKLOG + 101)) {
        let end = first + BACKLOG;
        let receivers = publish_numbers(&server, first..end, LEN, channel);
        assert_eq!(receivers.iter().find(|&&count| count != 5), None);
        server.await_metric("subscribers_behind", 5);
        thread::scope(|scope| {
            scope.spawn(|| (end..end + 100).for_each(|n| _ = publish_numbers(&server, n..n + 1, 100, channel)));
            in_parallel(&mut followers, |follower| follower.expect(first..end + 100));
        });
        server.await_metric("subscribers_behind", 0);
        assert_eq!(publish_numbers(&server, end + 100..end + 101, 100, channel), [5]);
        followers.iter_mut().for_each(|follower| follower.expect([end + 100]));
    }
    server.assert_closed_nobody();
}

#[test]
fn on_one_channel_again_and_again() {
    assert_falls_back_and_returns("--threads 1", 1, 2);
}

#[test]
fn on_many_channels_with_more_threads_than_cores() {
    let threads = 2 * thread::available_parallelism().unwrap().get().min(8) + 1;
    assert_falls_back_and_returns(&format!("--threads {threads}"), 60, 1);
}

#[test]
fn with_a_max_age_of_zero() {
    assert_falls_back_and_returns("--threads 2 --max-age 0", 3, 1);
}

#[test]
fn messages_wait_for_a_stalled_subscriber_past_their_age() {
    let server = Server::with_all("--threads 2 --max-age 50ms");
    let mut followers = followers(&server, &PROTOCOLS, &["a"]);
    followers.extend(WITH_PATTERNS.map(|protocol| Follower::live(&server, protocol, &["a*"])));
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    server.await_metric("subscribers_behind", 9);
    server.post("unheard", "x");
    eventually("a later message expires", || server.metric("messages_expired_total") > 0);
    thread::sleep(std::time::Duration::from_secs(1));
    in_parallel(&mut followers, |follower| follower.expect(0..BACKLOG));
    server.assert_closed_nobody();
}

#[test]
fn on_a_channel_and_patterns_that_overlap() {
    const TOPICS: [&str; 3] = ["*", "a*", "ab"];
    let server = Server::with_all("--threads 2");
    let channel = |n: u64| ["ab".into(), format!("a{n}"), "b".into(), "ab".into()][n as usize % 4].clone();
    let mut followers = followers(&server, &WITH_PATTERNS, &TOPICS);
    let expect = |follower: &mut Follower, numbers: std::ops::Range<u64>| {
        for n in numbers {
            let expected = Vec::from_iter(TOPICS.into_iter().filter(|topic| covers(topic, &channel(n))));
            let mut topics = Vec::from_iter(expected.iter().map(|_| match follower.next() {
                Item::Message { topic, channel: name, number, .. } if number == n && name == channel(n) => topic,
                other => panic!("{:?} expected message {n}, and got {other:?}", follower.protocol),
            }));
            topics.sort();
            assert_eq!(topics, expected, "{:?}, message {n}", follower.protocol);
        }
    };
    publish_numbers(&server, 0..BACKLOG, LEN, channel);
    server.await_metric("subscribers_behind", 4);
    in_parallel(&mut followers, |follower| expect(follower, 0..BACKLOG));
    server.await_metric("subscribers_behind", 0);
    publish_numbers(&server, BACKLOG..BACKLOG + 8, 100, channel);
    in_parallel(&mut followers, |follower| expect(follower, BACKLOG..BACKLOG + 8));
    server.assert_closed_nobody();
}

#[test]
fn a_small_backlog_stays_in_frames_and_needs_no_history() {
    let server = Server::with_all("--threads 2 --max-memory 256kb");
    let mut followers = followers(&server, &PROTOCOLS, &["a"]);
    publish_numbers(&server, 0..PER_MIB, LEN, on("a"));
    server.await_metric("messages_delivered_total", 5 * PER_MIB);
    assert_eq!(server.metric("subscribers_behind"), 0);
    assert_ne!(server.metric("messages_evicted_total"), 0);
    followers.iter_mut().for_each(|follower| follower.expect(0..PER_MIB));
}

#[test]
fn backlogs_on_both_sides_of_each_threshold_arrive_whole() {
    let server = Server::with_all("--threads 2");
    let end = 10 * PER_MIB;
    // Subscribers join one by one, so their backlogs lie around 8 MiB, and around 32 pages of 64 KiB.
    let backlogs = (8 * PER_MIB - 8..9 * PER_MIB).step_by(4).chain((2 * PER_MIB - 8..3 * PER_MIB).step_by(8));
    let mut starts = Vec::from_iter(backlogs.map(|backlog| end - backlog).chain([0]));
    starts.sort();
    let mut stalled = Vec::new();
    for (index, &start) in starts.iter().enumerate() {
        stalled.push(Follower::live(&server, [Redis, Cursors, Events][index % 3], &["a"]));
        publish_numbers(&server, start..*starts.get(index + 1).unwrap_or(&end), LEN, on("a"));
    }
    eventually("the first falls back", || server.metric("subscribers_behind") > 0);
    let behind = server.metric("subscribers_behind");
    assert!(behind < starts.len() as u64, "all {behind} fell back");
    stalled.iter_mut().zip(starts).for_each(|(follower, start)| follower.expect(start..end));
    publish_numbers(&server, end..end + 1, 100, on("a"));
    stalled.iter_mut().for_each(|follower| follower.expect([end]));
    server.assert_closed_nobody();
}

#[test]
fn messages_larger_than_the_threshold_arrive_whole() {
    let server = Server::with_all("--threads 1");
    let mut followers = followers(&server, &[Redis, Cursors, Events], &["a"]);
    publish_numbers(&server, 0..3, 9 << 20, on("a"));
    publish_numbers(&server, 3..300, LEN, on("a"));
    in_parallel(&mut followers, |follower| follower.expect(0..300));
    server.assert_closed_nobody();
}

#[test]
fn full_buffers_make_subscribers_fall_back_early() {
    let server = Server::with_all("--threads 1 --max-buffers 4mb --max-message 64kb");
    let name = |n: u64| format!("c{}", n % 10);
    let mut stalled = Vec::from_iter((0..10).map(|n| Follower::live(&server, PROTOCOLS[n as usize % 5], &[name(n)])));
    publish_numbers(&server, 0..15 * PER_MIB, LEN, name);
    eventually("some fall back", || server.metric("subscribers_behind") > 0);
    eventually("the buffers fit", || server.metric("buffer_bytes") <= 4 << 20);
    (0..).zip(&mut stalled).for_each(|(first, follower)| follower.expect((first..15 * PER_MIB).step_by(10)));
    server.await_metric("subscribers_behind", 0);
    server.assert_closed_nobody();
}

#[test]
fn ping_unsubscribe_and_quit_are_answered_after_the_messages_before_them() {
    let server = Server::with_all("--threads 2");
    let commands = ["PING", "UNSUBSCRIBE", "QUIT"];
    let mut clients = commands.map(|_| server.subscriber("a"));
    let mut with_cursors = Follower::live(&server, Cursors, &["a"]);
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    server.await_metric("subscribers_behind", 4);
    clients.iter_mut().zip(commands).for_each(|(client, command)| client.send(request(&[command])));
    with_cursors.ping();
    with_cursors.unsubscribe("a");
    for (client, answer) in clients.iter_mut().zip(["[pong ]", "[unsubscribe a 0]", "OK"]) {
        (0..BACKLOG).for_each(|n| assert_eq!(number_of(&text(&client.payload())), n, "before {answer}"));
        assert_eq!(client.reply(), answer);
    }
    with_cursors.expect(0..BACKLOG);
    assert_eq!([with_cursors.next(), with_cursors.next()], [Item::Pong, Item::Unsubscribed("a".into())]);
    assert_eq!(clients[2].reply(), "closed");
    assert_eq!(server.connect().call(&["PUBLISH", "a", "live"]), "1");
    assert_eq!((clients[0].reply(), clients[1].call(&["PING"])), ("[message a live]".into(), "PONG".into()));
    server.await_metric("subscribers_behind", 0);
}

#[test]
fn a_subscription_that_is_made_while_behind_starts_from_then() {
    let server = Server::with_all("--threads 2");
    let mut followers = followers(&server, &[Redis, Cursors, WebSocket], &["a"]);
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    ["b", "p1"].iter().for_each(|channel| _ = publish_numbers(&server, 9000..9001, 100, on(channel)));
    server.await_metric("subscribers_behind", 3);
    let positions = Vec::from_iter(followers.iter_mut().map(|follower| {
        follower.subscribe(&[("b", None), ("p*", None)]);
        let mut next = 0;
        for expected in ["b", "p*"] {
            let item = follower.after_messages(&mut next);
            assert!(matches!(&item, Item::Subscribed { topic, .. } if topic == expected), "{item:?}");
        }
        next
    }));
    publish_numbers(&server, BACKLOG..BACKLOG + 30, 100, |n| ["a", "b", "p1"][n as usize % 3].into());
    followers.iter_mut().zip(positions).for_each(|(follower, next)| follower.expect(next..BACKLOG + 30));
}

#[test]
fn an_unsubscribe_while_behind_is_final_and_spares_the_other_topics() {
    let server = Server::with_all("--threads 2");
    let channel = |n: u64| ["a", "p1"][n as usize % 2].to_string();
    let mut followers = followers(&server, &[Redis, Cursors, WebSocket], &["a", "p*"]);
    publish_numbers(&server, 0..BACKLOG, LEN, channel);
    server.await_metric("subscribers_behind", 3);
    let positions = Vec::from_iter(followers.iter_mut().map(|follower| {
        follower.unsubscribe("p*");
        let mut next = 0;
        assert_eq!(follower.after_messages(&mut next), Item::Unsubscribed("p*".into()));
        assert!(next == BACKLOG || follower.protocol == WebSocket, "{:?} had {next}", follower.protocol);
        next
    }));
    assert_eq!(publish_numbers(&server, BACKLOG..BACKLOG + 3, 100, channel), [3, 0, 3]);
    for (follower, next) in followers.iter_mut().zip(positions) {
        follower.expect((next..BACKLOG + 3).filter(|n| n % 2 == 0));
    }
}

#[test]
fn no_heartbeat_has_a_cursor_past_a_message_that_is_still_to_come() {
    let server = Server::with_all("--threads 2 --heartbeat 100ms");
    let mut followers = followers(&server, &WITH_CURSORS, &["a", "p*"]);
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    server.await_metric("subscribers_behind", 3);
    let end = server.cursor();
    thread::sleep(std::time::Duration::from_millis(250));
    in_parallel(&mut followers, |follower| {
        let (mut next, mut promised) = (0, 0);
        while promised < end {
            match follower.item() {
                Item::Heartbeat(cursor) => promised = cursor.unwrap_or(promised),
                Item::Message { number, cursor, .. } if number == next && cursor > promised => next += 1,
                other => panic!("{:?} got {other:?} at message {next}, after cursor {promised}", follower.protocol),
            }
        }
        assert_eq!(next, BACKLOG, "{:?}", follower.protocol);
    });
}

#[test]
fn a_subscriber_that_leaves_while_behind_is_forgotten() {
    let server = Server::with_all("--threads 2 --max-age 50ms");
    let followers = followers(&server, &PROTOCOLS, &["a"]);
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    server.await_metric("subscribers_behind", 5);
    drop(followers);
    ["subscribers", "subscribers_behind", "channels"].iter().for_each(|name| server.await_metric(name, 0));
    eventually("its frames are freed", || server.metric("buffer_bytes") < 1 << 20);
}

#[test]
fn a_subscriber_whose_messages_are_gone_hears_of_it_when_it_reads_on() {
    const COUNT: u64 = 48 * PER_MIB;
    let server = Server::with_all("--threads 1 --max-memory 16mb --max-buffers 16mb --max-message 1mb");
    let (mut plain, mut janus) = (server.subscriber("a"), Follower::live(&server, Janus, &["a"]));
    let mut with_cursors = followers(&server, &WITH_CURSORS, &["a"]);
    with_cursors.extend(followers(&server, &WITH_CURSORS, &["a*"]));
    let receivers = publish_numbers(&server, 0..COUNT, LEN, on("a"));
    assert_eq!(receivers.iter().find(|&&count| count != receivers[0]), None);
    assert_eq!(server.metric("subscribers"), 8);
    server.assert_closed_nobody();

    let numbers = Vec::from_iter(plain.payloads_before_notice("a").iter().map(|data| number_of(&text(data))));
    assert_eq!(numbers, Vec::from_iter(0..numbers.len() as u64));
    server.await_metric("slow_subscribers_total", 1);
    assert_eq!(janus.after_messages(&mut 0), Item::Closed);
    in_parallel(&mut with_cursors, |follower| {
        let mut next = 0;
        let (gap, first) = (follower.after_messages(&mut next), follower.next());
        let (Item::Gap { topic, missed, .. }, &Item::Message { number, .. }) = (&gap, &first) else {
            panic!("{:?} got {gap:?} and {first:?}", follower.protocol)
        };
        let is_right = number > next && missed.map_or(topic == "a*", |missed| next + missed == number);
        assert!(is_right, "{:?} got {gap:?} between {next} and {number}", follower.protocol);
        follower.expect(number + 1..COUNT);
    });
    assert_eq!(publish_numbers(&server, COUNT..COUNT + 1, 100, on("a")), [6]);
    with_cursors.iter_mut().for_each(|follower| follower.expect([COUNT]));
    assert_eq!(server.metric("shed_connections_total"), 0);
}

#[test]
fn a_max_lag_above_the_threshold_still_drops_a_subscriber_in_every_protocol() {
    let server = Server::with_all("--threads 2 --max-lag 16mb");
    let _stalled = followers(&server, &PROTOCOLS, &["a"]);
    assert_eq!(publish_numbers(&server, 0..BACKLOG, LEN, on("a")).last(), Some(&5));
    assert_eq!(server.metric("slow_subscribers_total"), 0);
    publish_numbers(&server, BACKLOG..2 * BACKLOG, LEN, on("a"));
    server.await_metric("slow_subscribers_total", 5);
    assert_eq!(publish_numbers(&server, 0..1, 100, on("a")), [0]);
    eventually("it is logged", || server.log().contains("--max-lag"));
}

#[test]
fn sigterm_ends_the_streams_of_those_behind_in_order_and_exits_with_0() {
    let mut server = Server::with_all("--threads 2");
    let (mut followers, _never_reads) = (followers(&server, &PROTOCOLS, &["a"]), server.subscriber("a"));
    publish_numbers(&server, 0..BACKLOG, LEN, on("a"));
    server.await_metric("subscribers_behind", 6);
    server.signal("TERM");
    in_parallel(&mut followers, |follower| {
        let mut next = 0;
        assert_eq!(follower.after_messages(&mut next), Item::Closed, "{:?}", follower.protocol);
        // A client without a cursor cannot resume, so it is owed all that was acknowledged.
        assert!(next == BACKLOG || WITH_CURSORS.contains(&follower.protocol), "{:?} had {next}", follower.protocol);
    });
    drop(followers);
    eventually("it exits", || server.process.0.try_wait().unwrap().is_some());
    assert_eq!(server.process.0.wait().unwrap().code(), Some(0));
}
