use crate::server::*;
use crate::support::*;

/// The next cursor, the gap, and the payloads.
fn parse(frame: Option<Frame>) -> (String, i64, Vec<Vec<u8>>) {
    let Some(Frame::List(reply)) = frame else { panic!("not a poll's reply") };
    let [Frame::Bulk(cursor), Frame::Line(gap), Frame::List(messages)] = &reply[..] else {
        panic!("{}", Frame::List(reply))
    };
    let payload = |message: &Frame| match message {
        Frame::List(pair) if matches!(&pair[0], Frame::Bulk(own) if own <= cursor) => pair[1].bytes().to_vec(),
        _ => panic!("{message}"),
    };
    (text(cursor), gap.parse().unwrap(), messages.iter().map(payload).collect())
}

fn poll(client: &mut Client, line: &str) -> (String, i64, String) {
    client.send(format!("TMQ.POLL {line}\r\n"));
    let (cursor, gap, payloads) = parse(client.frame());
    (cursor, gap, text(&payloads.join(&b' ')))
}

#[test]
fn every_kind_of_cursor_resumes_rightly() {
    let server = Server::start("");
    let mut client = server.connect();
    let start = client.call(&["TMQ.NOW", "a"]);
    let first = client.call(&["TMQ.PUSH", "a", "1"]);
    client.call(&["PUBLISH", "a", "2"]);
    let last = client.call(&["tmq.push", "a", "3"]);
    let between = first.parse::<u64>().unwrap() + 1;
    for (since, gap, payloads) in [
        (&start[..], 0, "1 2 3"),
        ("0", 0, "1 2 3"),
        (&between.to_string(), 0, "2 3"),
        ("1", -1, "1 2 3"),
        (&u64::MAX.to_string(), -1, "1 2 3"),
    ] {
        assert_eq!(poll(&mut client, &format!("a {since}")), (last.clone(), gap, payloads.into()));
    }
    assert_eq!(poll(&mut client, "a 0 count 1 BLOCK 0"), (first, 0, "1".into()));
    let (now, _, nothing) = poll(&mut client, "a $");
    assert_less(&last, &now);
    assert_eq!(nothing, "");
    for (line, error) in [
        ("a -1", "invalid cursor '-1'"),
        ("a 1.5", "invalid cursor"),
        ("a 0 COUNT 0", "positive"),
        ("a 0 BLOCK -1", "negative"),
        ("a 0 COUNT", "syntax"),
    ] {
        client.send(format!("TMQ.POLL {line}\r\n"));
        assert!(client.reply().contains(error), "{line}");
    }
}

#[test]
fn a_gap_has_its_count_where_that_is_known_and_replies_are_bounded() {
    let server = Server::start("--max-memory 8MiB");
    let (_keeps_the_channel, mut client) = (server.subscriber("a"), server.connect());
    let mut cursor = client.call(&["TMQ.NOW", "a"]);
    let first = client.call(&["TMQ.PUSH", "b", ""]);
    for n in 0..200 {
        client.send(publish("a", &numbered(0, n, 100_000)));
        client.reply();
    }
    let (mut next, mut gaps) = (0, 0);
    while next < 200 {
        client.send(request(&["TMQ.POLL", "a", &cursor]));
        let (after, gap, payloads) = parse(client.frame());
        // The count is unknown if the cursor is later than the channel's beginning.
        next = if gap == -1 { checked(&payloads[0]).1 } else { next + gap as u64 };
        assert!((1..=11).contains(&payloads.len()), "{} messages", payloads.len());
        assert_eq!(
            Vec::from_iter(payloads.iter().map(|payload| checked(payload).1)),
            Vec::from_iter(next..next + payloads.len() as u64)
        );
        (cursor, next, gaps) = (after, next + payloads.len() as u64, gaps + usize::from(gap != 0));
    }
    assert_eq!((gaps, poll(&mut client, &format!("b {first}")).1), (1, 0));

    let server = Server::start("--max-age 0");
    let mut client = server.connect();
    let cursor = client.call(&["TMQ.NOW", "a"]);
    client.send("PUBLISH a 1\r\nPUBLISH a 2\r\n");
    assert_eq!(
        (client.reply(), client.reply(), poll(&mut client, &format!("a {cursor}")).1),
        ("0".into(), "0".into(), 2)
    );
}

#[test]
fn a_blocked_poll_keeps_its_place_in_a_pipeline() {
    let server = Server::start("--threads 2 --max-age 0");
    let (mut poller, mut other) = (server.connect(), server.connect());
    poller.send("PING\r\nTMQ.POLL a $ BLOCK 0\r\nTMQ.POLL b $ BLOCK 20\r\nMULTI\r\nTMQ.POLL b $ BLOCK 0\r\nEXEC\r\n");
    assert_eq!(poller.reply(), "PONG");
    eventually("it blocks", || other.call(&["INFO", "clients"]).contains("blocked_clients:1"));
    other.call(&["PUBLISH", "a", "live"]);
    assert_eq!(parse(poller.frame()).2, [b"live"]);
    assert_eq!(parse(poller.frame()).2, [b""; 0]);
    assert_eq!(
        (poller.reply(), poller.reply(), poller.reply().ends_with(" 0 []]]")),
        ("OK".into(), "QUEUED".into(), true)
    );
    poller.send("TMQ.POLL a $ BLOCK 0\r\n");
    eventually("it blocks", || other.call(&["PUBSUB", "NUMSUB", "a"]) == "[a 1]");
    drop(poller);
    eventually("it has gone", || {
        other.call(&["INFO"]).contains("blocked_clients:0") && other.call(&["PUBSUB", "CHANNELS"]) == "[]"
    });
}

#[test]
fn no_poll_waits_while_a_newer_message_exists() {
    allow_many_files();
    let server = Server::start("--threads 3");
    let mut publisher = server.connect();
    let start = publisher.call(&["TMQ.NOW", ""]);
    let mut pollers: Vec<_> = (0..5000).map(|n| (n.to_string(), start.clone(), server.connect())).collect();
    for round in 0..4 {
        for (channel, cursor, poller) in &mut pollers {
            poller.send(request(&["TMQ.POLL", channel, cursor, "BLOCK", "0"]));
            publisher.send(publish(channel, &[round]));
        }
        for (_, cursor, poller) in &mut pollers {
            let (next, gap, payloads) = parse(poller.frame());
            assert_eq!((gap, payloads, publisher.frame().is_some()), (0, vec![vec![round]], true));
            *cursor = next;
        }
    }
}

#[test]
fn a_long_pipeline_of_large_polls_is_answered_in_bounded_memory() {
    let server = Server::start("--max-lag 8MiB");
    let mut client = server.connect();
    client.call(&["PUBLISH", "a", &"x".repeat(1 << 20)]);
    client.send("TMQ.POLL a 0\r\n".repeat(300));
    (0..300).for_each(|_| assert_eq!(parse(client.frame()).2[0].len(), 1 << 20));
    client.send(["MULTI\r\n", &"TMQ.POLL a 0\r\n".repeat(300), "EXEC\r\n"].concat());
    assert_ends_with(std::iter::from_fn(|| client.frame()).nth(301).unwrap().to_string(), "max-lag allows]");
    assert!(server.megabytes("VmHWM") < 60.0, "{} MB", server.megabytes("VmHWM"));
}
