//! Floods, and subscribers that do not keep up.

use crate::server::*;
use crate::support::*;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

#[test]
fn ten_subscribers_get_a_gigabyte_and_one_that_never_read_is_then_told_of_its_loss() {
    const SIZE: usize = 64 << 10;
    const COUNT: u64 = 1 << 14;
    let server = Server::start("--threads 2");
    let mut stalled = server.subscriber("a");
    let received = [const { AtomicU64::new(0) }; 10];
    thread::scope(|scope| {
        for received in &received {
            let mut client = server.subscriber("a");
            scope.spawn(move || {
                for n in 0..COUNT {
                    let payload = client.payload();
                    assert_eq!(payload.len(), SIZE);
                    assert_eq!(payload[8..16], n.to_le_bytes());
                    received.store(n, SeqCst);
                }
            });
        }
        let mut publisher = server.connect();
        for n in 0..COUNT {
            // Readers that are merely short of a core must stay within history.
            eventually("the ten read on", || received.iter().all(|received| received.load(SeqCst) + 256 > n));
            publisher.send(publish("a", &numbered(0, n, SIZE)));
            assert_eq!(publisher.reply(), "11", "message {n}");
        }
    });
    assert!(server.megabytes("VmHWM") < 450.0, "{} MB", server.megabytes("VmHWM"));
    let mut seen = Sequences::default();
    stalled.payloads_before_notice("a").iter().for_each(|payload| seen.see(payload));
    assert!((1..COUNT).contains(&seen.total), "{} messages", seen.total);
}

#[test]
fn a_subscriber_past_its_lag_is_dropped_at_once_and_told_between_frames() {
    let server = Server::with_http("--max-lag 1mb");
    let (mut stalled, mut publisher) = (server.subscriber("a"), server.connect());
    let counted = (0..1000).position(|n| {
        publisher.send(publish("a", &numbered(0, n, 9999)));
        publisher.reply() == "0"
    });
    assert!(counted.is_some_and(|count| count > 100), "it was counted for {counted:?} messages");
    server.await_metric("slow_subscribers_total", 1);
    eventually("it is logged", || server.log().contains("--max-lag"));
    let mut seen = Sequences::default();
    stalled.payloads_before_notice("a").iter().for_each(|payload| seen.see(payload));
    assert_ne!(seen.total, 0);
    assert_eq!(server.metric("slow_subscribers_total"), 1);
}

#[test]
fn two_thousand_paused_subscribers_share_their_backlog() {
    allow_many_files();
    let server = Server::start("--threads 2");
    let mut subscribers: Vec<_> = (0..2000).map(|_| server.subscriber("a")).collect();
    let (mut publisher, before) = (server.connect(), server.megabytes("VmRSS"));
    for n in 0..100 {
        publisher.send(publish("a", &numbered(0, n, 5000)));
        assert_eq!(publisher.reply(), "2000");
    }
    // Each then leaves with most of it unsent, which must not cost a copy either.
    subscribers.iter_mut().for_each(|client| client.send("PING\r\nUNSUBSCRIBE\r\n"));
    for client in &mut subscribers {
        let mut seen = Sequences::default();
        (0..100).for_each(|_| seen.see(&client.payload()));
        assert_eq!((client.reply(), client.reply()), ("[pong ]".into(), "[unsubscribe a 0]".into()));
    }
    assert!(server.megabytes("VmHWM") < before + 8.0, "{before} MB to {}", server.megabytes("VmHWM"));
}

/// Sends `chunks` while another thread reads the replies.
pub fn pipeline(server: &Server, chunks: impl Iterator<Item = Vec<u8>>) {
    let mut client = server.connect();
    let mut replies = client.0.get_ref().try_clone().unwrap();
    let reading = thread::spawn(move || std::io::copy(&mut replies, &mut std::io::sink()).unwrap());
    chunks.for_each(|chunk| client.send(chunk));
    client.send("QUIT\r\n");
    reading.join().unwrap();
}

#[test]
fn a_flood_of_tiny_messages_levels_off_at_the_limit() {
    let server = Server::start("--max-memory 64MiB");
    pipeline(&server, std::iter::repeat_n(publish("a", b"12345").repeat(10_000), 1000));
    assert!((55.0..85.0).contains(&server.megabytes("VmHWM")), "{} MB", server.megabytes("VmHWM"));
}

#[test]
fn ten_rounds_of_new_names_do_not_pile_up() {
    let server = Server::start("--max-memory 16MiB");
    let peaks = (0..10).map(|round| {
        let publishes = (0..50_000).flat_map(|n| publish(&format!("p{round}.{n}"), b"x"));
        let subscriptions = (0..50_000).flat_map(|n| request(&["SUBSCRIBE", &format!("s{round}.{n}")]));
        pipeline(&server, [publishes.collect(), subscriptions.collect()].into_iter());
        server.megabytes("VmHWM")
    });
    let peaks: Vec<_> = peaks.collect();
    assert!(peaks[9] < peaks[3] * 1.3, "{peaks:?}");
}

#[test]
fn publishers_that_outrun_a_loop_are_slowed_and_nobody_is_dropped() {
    const COUNT: u64 = 60_000;
    // The log holds a fifth of the flood, so a loop that was left behind would meet a gap.
    // The subscribers can keep all of it as frames, and need no history.
    let server = Server::start("--threads 2 --max-memory 1MiB");
    let mut subscribers: Vec<_> = (0..40).map(|_| server.subscriber("a")).collect();
    let chunk = |first| (first..first + 1000).flat_map(|n| publish("a", &numbered(0, n, 64))).collect();
    pipeline(&server, (0..COUNT).step_by(1000).map(chunk));
    for client in subscribers.iter_mut().take(2) {
        let mut seen = Sequences::default();
        (0..COUNT).for_each(|_| seen.see(&client.payload()));
    }
    assert!(!server.log().contains("closing"), "{}", server.log());
}

#[test]
fn a_client_that_pipelines_and_never_reads_is_held_back() {
    use std::io::Write;
    let server = Server::start("--max-lag 2mb");
    let (mut client, pings) = (server.connect(), request(&["PING", &"x".repeat(1000)]).repeat(1000));
    client.0.get_ref().set_write_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    assert!((0..500).any(|_| client.0.get_mut().write_all(&pings).is_err()), "the server took 500 MB");
    assert_less(server.megabytes("VmHWM"), 30.0);
    assert_eq!(server.connect().call(&["PING"]), "PONG");
    (0..3000).for_each(|_| assert_eq!(client.reply().len(), 1000));
}

#[test]
fn a_subscriber_that_would_miss_messages_is_told_and_disconnected() {
    let engine = engine_with_memory(1 << 20);
    let server = embedded(&engine);
    let mut subscriber = Client::connect(server.addresses()[0]);
    subscriber.call(&["SUBSCRIBE", "a"]);
    // This runs on the event loop, which cannot read its log meanwhile.
    let flooder = engine.clone();
    let flood = move |_: tmq::Event<'_>| (0..10_000).for_each(|n| _ = flooder.push("a", numbered(0, n, 1000)).unwrap());
    let _flood = engine.subscribe("go", tmq::NOW, flood).unwrap();
    assert_eq!(Client::connect(server.addresses()[0]).call(&["PUBLISH", "go", ""]), "1");
    assert_eq!(subscriber.payloads_before_notice("a").len(), 0);
    assert_contains(Client::connect(server.addresses()[0]).call(&["INFO"]), "limit_disconnections:1");
}

#[test]
fn many_patterns_on_one_large_message_do_not_multiply_it_past_the_lag_limit() {
    for pings in [false, true] {
        let server = Server::start("--threads 1 --max-memory 16MiB --max-lag 8MiB");
        let mut greedy = server.connect();
        (1..=300).for_each(|n| _ = greedy.call(&["PSUBSCRIBE", &"*".repeat(n)]));
        server.connect().call(&["PUBLISH", "a", &"x".repeat(1 << 20)]);
        if pings {
            greedy.send("PING\r\n");
        }
        eventually("it is closed", || server.log().contains("--max-lag"));
        assert!(server.megabytes("VmHWM") < 50.0, "{} MB", server.megabytes("VmHWM"));
    }
}

#[test]
fn a_burst_from_many_publishers_at_once_drops_nobody() {
    let engine = engine_with_memory(4 << 20);
    let server = embedded(&engine);
    let connect = || Client::connect(server.addresses()[0]);
    let (mut subscriber, mut publishers) = (connect(), [(); 150].map(|()| connect()));
    subscriber.call(&["SUBSCRIBE", "a"]);
    // Holds the event loop until every publisher's input is waiting for it.
    let barrier = std::sync::Arc::new(std::sync::Barrier::new(2));
    let inside = barrier.clone();
    let _hold = engine.wait("hold", tmq::NOW, 1, move |_| _ = (inside.wait(), inside.wait())).unwrap();
    publishers[0].send(publish("hold", b""));
    barrier.wait();
    for (publisher, client) in publishers.iter_mut().enumerate() {
        client.send((0..40).flat_map(|n| publish("a", &numbered(publisher, n, 1000))).collect::<Vec<_>>());
    }
    barrier.wait();
    let mut seen = Sequences::default();
    (0..150 * 40).for_each(|_| seen.see(&subscriber.payload()));
}

pub fn embedded(engine: &tmq::Engine) -> tmq::server::Server {
    let options = tmq::server::Options::from_flags(&["--listen=127.0.0.1:0".into(), "--threads=1".into()]).unwrap();
    tmq::server::Server::start(engine, options).unwrap()
}

#[test]
fn a_transaction_that_would_overrun_subscribers_is_refused_whole() {
    let server = Server::start("--threads 1 --max-memory 16mb");
    let (mut subscriber, mut client) = (server.subscriber("a"), server.connect());
    for (count, expected) in [(400, "-EXECABORT"), (40, "[1 1 1")] {
        let publishes: Vec<_> = (0..count).flat_map(|n| publish("a", &numbered(0, n, 100_000))).collect();
        client.send([b"MULTI\r\n", &publishes[..], b"EXEC\r\n"].concat());
        let replies: Vec<_> = (0..count + 2).map(|_| client.reply()).collect();
        assert_starts_with(replies.last().unwrap(), expected);
        assert_eq!(replies.iter().any(|reply| reply.contains("transaction is too large")), count == 400);
    }
    let mut seen = Sequences::default();
    (0..40).for_each(|_| seen.see(&subscriber.payload()));
}

#[test]
fn a_pipeline_of_costly_commands_takes_turns_with_other_clients() {
    let server = Server::start("--threads 1");
    let (mut greedy, mut other) = (server.connect(), server.subscriber("signal"));
    pipeline(&server, std::iter::once(publish("a", &[0; 100]).repeat(10_000)));
    let polls = "TMQ.POLL a 0\r\n".repeat(4000);
    greedy.send(format!("PUBLISH signal begun\r\nCLIENT REPLY OFF\r\n{polls}PUBLISH signal ended\r\n"));
    assert_eq!((other.payload(), other.call(&["PING"])), (b"begun".into(), "[pong ]".into()));
}

#[test]
fn a_pattern_subscriber_has_every_message_of_a_flood_of_new_names_at_the_memory_limit() {
    let server = Server::start("--max-memory 4mb --threads 4");
    let mut subscriber = server.connect();
    subscriber.call(&["PSUBSCRIBE", "reply.*"]);
    std::thread::scope(|scope| {
        for publisher in 0..8 {
            let messages =
                (0..25_000).map(move |n| publish(&format!("reply.{publisher}.{n}"), &numbered(publisher, n, 16)));
            scope.spawn(|| pipeline(&server, messages));
        }
        let mut seen = Sequences::default();
        (0..200_000).for_each(|_| seen.see(subscriber.frame().expect("it was closed").items()[3].bytes()));
    });
}

#[test]
fn an_idle_server_gives_its_memory_back() {
    for channels in [1, usize::MAX] {
        let server = Server::start("--max-age 2s");
        let empty = server.megabytes("VmRSS");
        pipeline(&server, (0..400_000).map(|n| publish(&(n % channels).to_string(), &[b'x'; 300])));
        let used = server.megabytes("VmHWM") - empty;
        assert!(used > 30.0, "{used} MiB");
        eventually("most is back", || server.megabytes("VmRSS") - empty < used / 3.0);
    }
}
