//! Back-pressure across nodes, and the commands with cursors on a backplane.

use crate::backplane::{await_health, node};
use crate::follower::*;
use crate::relay::{Mode, Relay};
use crate::server::*;
use crate::support::*;
use serde_json::json;
use std::io::Write;
use std::thread;
use std::time::Duration;

#[test]
fn a_busy_node_stays_healthy_and_the_stream_is_not_trimmed_past_it() {
    const COUNT: u64 = 400;
    let redis = Redis::start();
    let [busy, other] = [(); 2].map(|()| node(redis.address, "--backplane-max-size 4mb"));
    let (mut subscribers, mut small) = (Vec::from_iter((0..40).map(|_| busy.subscriber("a"))), busy.connect());
    let probe = || {
        assert_eq!(busy.get("/healthz").status, 200, "{}", busy.log());
        assert_eq!(small.call(&["PUBLISH", "small", "x"]), "0");
        thread::sleep(Duration::from_millis(10));
    };
    beside(probe, || {
        thread::scope(|scope| {
            scope.spawn(|| publish_numbers(&other, 0..COUNT, 64 << 10, on("a")));
            for n in 0..COUNT {
                let expected = payload(n, 64 << 10);
                subscribers.iter_mut().for_each(|client| assert_same_bytes(client.payload(), &expected));
            }
        });
    });
    busy.assert_closed_nobody();
}

#[test]
fn publishers_wait_for_a_node_that_reads_the_stream_slowly() {
    let redis = Redis::start();
    let slow_link = Relay::to(&[redis.address]);
    let [slow, fast] = [slow_link.address, redis.address].map(|address| node(address, "--backplane-max-size 2mb"));
    let mut follower = Follower::live(&slow, Protocol::Cursors, &["a"]);
    // This is read back on the fast node, which then knows of the slow one.
    publish_numbers(&slow, 0..1, 100, on("a"));
    slow_link.set(Mode::Delay);
    // The link carries about a megabyte a second. Unless the publisher waits, most of this is trimmed unread.
    thread::scope(|scope| {
        scope.spawn(|| publish_numbers(&fast, 1..300, 16 << 10, on("a")));
        follower.expect(0..300);
    });
}

#[test]
fn a_silent_node_holds_nobody_up_and_reports_its_gap_when_it_is_back() {
    let redis = Redis::start();
    let [frozen, other] = [(); 2].map(|()| node(redis.address, "--backplane-max-size 2mb"));
    let [mut late, mut prompt] = [&frozen, &other].map(|node| Follower::live(node, Protocol::Cursors, &["a"]));
    publish_numbers(&frozen, 0..1, 100, on("a"));
    late.expect([0]);
    frozen.signal("STOP");
    publish_numbers(&other, 1..500, 16 << 10, on("a"));
    prompt.expect(0..500);
    frozen.signal("CONT");
    let (gap, first) = (late.after_messages(&mut 1), late.next());
    let (Item::Gap { .. }, &Item::Message { number, .. }) = (&gap, &first) else { panic!("{gap:?} and {first:?}") };
    late.expect(number + 1..500);
    await_health(&frozen, 200);
}

#[test]
fn a_connection_sends_further_batches_before_its_first_is_acknowledged() {
    let redis = Redis::start();
    let link = Relay::to(&[redis.address]);
    let [near, far] = [link.address, redis.address].map(|address| node(address, ""));
    let (mut subscriber, mut publisher) = (far.subscriber("a"), near.connect());
    // A node acknowledges a publish when it has read it back.
    link.set(Mode::HoldReply(b"batch 0"));
    for batch in (0..8).map(|n| format!("batch {n}")) {
        publisher.send(request(&["PUBLISH", "a", &batch]));
        assert_same_bytes(subscriber.payload(), batch.as_bytes());
    }
    link.set(Mode::Pass);
    assert_eq!([(); 8].map(|()| publisher.reply()), ["0"; 8]);
}

#[test]
fn a_pipeline_of_many_batches_keeps_its_order_among_other_replies() {
    const COUNT: u64 = 20_000;
    let redis = Redis::start();
    let [near, far] = [(); 2].map(|()| node(redis.address, ""));
    let (mut follower, mut client) = (Follower::live(&far, Protocol::Cursors, &["c*"]), near.connect());
    let mut writer = Client(std::io::BufReader::new(client.0.get_ref().try_clone().unwrap()));
    thread::scope(|scope| {
        scope.spawn(move || {
            for n in 0..COUNT {
                writer.send(request(&["TMQ.PUSH", &format!("c{}", n % 50), &payload(n, 200)]));
                if n % 997 == 0 {
                    writer.send(request(&["ECHO", &n.to_string()]));
                }
            }
        });
        for n in 0..COUNT {
            let (channel, reply) = (format!("c{}", n % 50), client.reply());
            let cursor = reply.parse().unwrap_or_else(|_| panic!("message {n} got {reply}"));
            assert_eq!(follower.next(), Item::Message { topic: "c*".into(), channel, number: n, cursor });
            if n % 997 == 0 {
                assert_eq!(client.reply(), n.to_string());
            }
        }
    });
}

#[test]
fn a_cursor_from_a_node_that_is_ahead_resumes_patterns_and_channels_on_one_that_is_behind() {
    let redis = Redis::start();
    let slow_link = Relay::to(&[redis.address]);
    let [behind, ahead] = [slow_link.address, redis.address].map(|address| node(address, ""));
    slow_link.set(Mode::Delay);
    // Each request is made at once, so the slow link has yet to bring its cursor.
    let publish_two = |n: u64| [n, n + 1].map(|n| ahead.post("p1", payload(n, 0)));
    for (n, (protocol, topic)) in (0..).step_by(2).zip(WITH_CURSORS.iter().flat_map(|&it| [(it, "p*"), (it, "p1")])) {
        let [since, _] = publish_two(n);
        Follower::since(&behind, protocol, &[topic], since.parse().unwrap()).expect([n + 1]);
    }
    let [since, cursor] = publish_two(20);
    let reply = behind.connect().call(&["TMQ.PPOLL", "p*", &since, "BLOCK", "0"]);
    assert!(reply.ends_with(&format!(" 0 [[{cursor} p1 {}]]]", payload(21, 0))), "{reply}");
    let [since, cursor] = publish_two(22);
    let page = behind.get(&format!("/patterns/p%2A?since={since}&wait=60")).json();
    let expected = json!([{ "cursor": cursor, "channel": "p1", "data": payload(23, 0) }]);
    assert_eq!((&page["gap"], &page["messages"]), (&json!(false), &expected));
}

#[test]
fn a_flush_of_the_backplane_is_a_gap_for_every_subscription_and_pattern_poll() {
    let redis = Redis::start();
    let node = node(redis.address, "");
    let mut followers = ["a", "a*"].map(|topic| Follower::live(&node, Protocol::Cursors, &[topic]));
    let (before, mut blocked) = (node.cursor().to_string(), node.connect());
    blocked.send(request(&["TMQ.PPOLL", "a*", &before, "BLOCK", "0"]));
    node.await_metric("long_polls", 1);
    Client::connect(redis.address).call(&["FLUSHALL"]);
    let reply = blocked.reply();
    assert!(reply.ends_with(" -1 []]"), "{reply}");
    crate::backplane::push(&node, &payload(1, 0));
    for follower in &mut followers {
        let gap = follower.next();
        assert!(matches!(gap, Item::Gap { missed: None, .. }), "{gap:?}");
        follower.expect([1]);
    }
    assert_eq!(node.get(&format!("/patterns/a%2A?since={before}")).json()["gap"], true);
}

#[test]
fn a_node_without_its_history_refuses_subscriptions_with_cursors_and_pattern_polls() {
    let node = node(free_address(), "");
    for words in [["TMQ.SUBSCRIBE", "a", "0"], ["TMQ.PSUBSCRIBE", "a*", "$"], ["TMQ.PPOLL", "a*", "0"]] {
        let reply = node.connect().call(&words);
        assert!(reply.starts_with("-TRYAGAIN"), "{words:?}: {reply}");
    }
    assert_eq!(node.get("/patterns/a%2A").status, 503);
}

#[test]
fn a_connection_that_keeps_publishing_still_gets_its_replay() {
    let redis = Redis::start();
    let node = node(redis.address, "");
    publish_numbers(&node, 0..2000, 1000, on("a"));
    let (mut client, mut received) = (node.connect(), 0);
    client.call(&["HELLO", "3"]);
    let mut publisher = client.0.get_ref().try_clone().unwrap();
    client.send([publish("b", b"").repeat(500), request(&["TMQ.SUBSCRIBE", "a", "0"])].concat());
    let keep_publishing = move || publisher.write_all(&publish("b", b"").repeat(50));
    let flood = thread::spawn(move || std::iter::repeat_with(keep_publishing).find(Result::is_err));
    let started = std::time::Instant::now();
    while received < 2000 {
        assert!(started.elapsed() < PATIENCE, "only {received} have come");
        if let Some(Frame::List(items)) = client.frame().filter(|frame| frame.to_string().starts_with("[message")) {
            assert_eq!(number_of(&text(items[2].bytes())), received);
            received += 1;
        }
    }
    client.0.get_ref().shutdown(std::net::Shutdown::Both).unwrap();
    flood.join().unwrap();
}
