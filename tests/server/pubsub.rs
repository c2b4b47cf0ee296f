use crate::server::*;
use crate::support::*;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

#[test]
fn redis_cli_subscribes_and_publishes() {
    let server = Server::start("");
    let run = |words: &[&str]| text(&server.redis_cli().args(words).output().unwrap().stdout);
    let mut subscriber = server.redis_cli().args(["psubscribe", "n*"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(subscriber.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(Vec::from_iter(lines.by_ref().take(3)), ["psubscribe", "n*", "1"]);
    assert_eq!((run(&["ping"]), run(&["publish", "news", "hello"])), ("PONG\n".into(), "1\n".into()));
    assert_eq!(Vec::from_iter(lines.take(4)), ["pmessage", "n*", "news", "hello"]);
    subscriber.kill().unwrap();
    subscriber.wait().unwrap();
}

#[test]
fn replies_keep_the_order_of_a_pipeline_however_it_is_split() {
    let server = Server::start("");
    let pipeline = [
        &b"ping\r\n\r\n*0\r\n"[..],
        &request(&["PUBLISH", "a", "before"]),
        b"SUBSCRIBE a \"b\\x20c\"  a\n",
        &request(&["pInG"]),
        &request(&["PSUBSCRIBE", "p*"]),
        &request(&["PUBLISH", "a", "x"]),
        b"UNSUBSCRIBE a 'b c' other\r\nUNSUBSCRIBE\r\nPUNSUBSCRIBE\r\nPING 'it\\'s'\r\nQUIT\r\nPING\r\n",
    ]
    .concat();
    let expected = [
        "PONG",
        "0",
        "[subscribe a 1]",
        "[subscribe b c 2]",
        "[subscribe a 2]",
        "[pong ]",
        "[psubscribe p* 3]",
        "-ERR Can't execute 'publish': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
        "[unsubscribe a 2]",
        "[unsubscribe b c 1]",
        "[unsubscribe other 1]",
        "[unsubscribe nil 1]",
        "[punsubscribe p* 0]",
        "it's",
        "OK",
        "closed",
    ];
    for piece in [1, 2, 7, pipeline.len()] {
        let mut client = server.connect();
        for piece in pipeline.chunks(piece) {
            client.send(piece);
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        assert_eq!(expected.map(|_| client.reply()), expected);
    }
}

#[test]
fn a_confirmed_subscription_is_counted_and_reached_from_any_thread() {
    let server = Server::start("--threads 3");
    let mut clients: Vec<_> = (0..4).map(|_| server.connect()).collect();
    let mut publisher = server.connect();
    for round in 0..300 {
        let (kind, message) = [("", "[message a live]"), ("p", "[pmessage a a live]")][round % 2];
        assert_eq!(publisher.call(&["PUBLISH", "a", "early"]), "0");
        for client in &mut clients {
            assert_eq!(client.call(&[&format!("{kind}subscribe"), "a"]), format!("[{kind}subscribe a 1]"));
        }
        assert_eq!(publisher.call(&["PUBLISH", "a", "live"]), "4");
        for client in &mut clients {
            assert_eq!(client.call(&[&format!("{kind}unsubscribe")]), message);
            assert_eq!(client.reply(), format!("[{kind}unsubscribe a 0]"));
        }
    }
}

#[test]
fn a_publishers_order_holds_across_channels_and_threads() {
    const EACH: u64 = 30_000;
    let server = Server::start("--threads 2");
    let mut subscribers = [server.connect(), server.connect(), server.connect()];
    for (client, patterns) in subscribers.iter_mut().zip([0, 5, 10]) {
        (0..10)
            .for_each(|n| _ = client.call(&[if n < patterns { "PSUBSCRIBE" } else { "SUBSCRIBE" }, &format!("c{n}")]));
    }
    std::thread::scope(|scope| {
        for publisher in 0..4 {
            let mut client = server.connect();
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(publisher as u64);
                for first in (0..EACH).step_by(100) {
                    let mut one =
                        |n| publish(&format!("c{}", random.u8(..10)), &numbered(publisher, n, random.usize(..200)));
                    client.send((first..first + 100).flat_map(&mut one).collect::<Vec<_>>());
                    (0..100).for_each(|_| assert_eq!(client.reply(), "3"));
                }
            });
        }
        for client in &mut subscribers {
            scope.spawn(|| {
                let mut seen = Sequences::default();
                (0..4 * EACH).for_each(|_| seen.see(&client.payload()));
            });
        }
    });
}

#[test]
fn any_bytes_of_any_size_arrive_even_with_no_history() {
    let server = Server::start("--max-age 0");
    let (mut subscriber, mut publisher) = (server.subscriber(""), server.connect());
    for payload in [vec![], b"\r\n*1\r\n\0\xff".to_vec(), numbered(0, 0, 65_000), numbered(0, 1, 32 << 20)] {
        publisher.send(publish("", &payload));
        assert_eq!(publisher.reply(), "1");
        assert_same_bytes(subscriber.payload(), payload);
    }
}

#[test]
fn a_client_that_only_writes_and_closes_is_still_heard() {
    let server = Server::start("");
    let (mut subscriber, mut publisher) = (server.subscriber("a"), server.connect());
    publisher.send((0..20_000).flat_map(|n| publish("a", &numbered(0, n, 100))).collect::<Vec<_>>());
    publisher.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
    let mut seen = Sequences::default();
    (0..20_000).for_each(|_| seen.see(&subscriber.payload()));
    assert_eq!(std::iter::from_fn(|| publisher.frame()).count(), 20_000);
    drop(subscriber);
    eventually("the subscriber has left", || server.connect().call(&["PUBLISH", "a", ""]) == "0");
}
