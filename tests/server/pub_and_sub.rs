//! `tmq pub` and `tmq sub`.

use crate::server::*;
use crate::support::*;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Output, Stdio};

fn spawn(server: &Server, words: &str) -> Child {
    let mut command = tmq();
    command.args(words.split(' ')).env("TMQ_SERVER", server.address.to_string());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn run(server: &Server, words: &str, input: &[u8]) -> Output {
    let mut child = spawn(server, words);
    child.stdin.take().unwrap().write_all(input).unwrap();
    child.wait_with_output().unwrap()
}

fn lines(from: impl Read) -> impl Iterator<Item = String> {
    BufReader::new(from).lines().map(Result::unwrap)
}

fn await_subscriber(server: &Server, channel: &str) {
    eventually("it subscribes", || server.connect().call(&["PUBSUB", "NUMSUB", channel]).ends_with(" 1]"));
}

#[test]
fn pub_sends_an_argument_or_each_line_as_it_comes() {
    let server = Server::start("--max-message 10");
    let mut subscriber = server.subscriber("a");
    assert!(
        run(&server, "pub a -1", b"").status.success()
            && run(&server, "pub a", b"unix\nwindows\r\n\n\xfflast").status.success()
    );
    assert_eq!([(); 5].map(|()| subscriber.payload()), [&b"-1"[..], b"unix", b"windows", b"", b"\xfflast"]);
    let mut typing = spawn(&server, "pub a");
    typing.stdin.as_mut().unwrap().write_all(b"typed\nfar ").unwrap();
    assert_eq!(subscriber.payload(), b"typed");
    typing.stdin.as_mut().unwrap().write_all(b"too long\n").unwrap();
    let complaint = lines(typing.stderr.take().unwrap()).next().unwrap();
    assert!(complaint.contains("message 2") && complaint.contains("max-message") && !typing.wait().unwrap().success());
}

#[test]
fn both_say_when_there_is_no_server() {
    let server = Server::start("");
    for words in ["pub a x --server /nowhere/tmq.sock", "sub a --server /nowhere/tmq.sock"] {
        let output = run(&server, words, b"");
        assert!(!output.status.success() && text(&output.stderr).contains("cannot connect to /nowhere/tmq.sock"));
    }
}

#[test]
fn sub_replays_in_order_and_ends_quietly_when_its_reader_does() {
    let server = Server::start("");
    let mut client = server.connect();
    let cursors =
        [("a", "1"), ("b", "2"), ("a", "\"3\"\n")].map(|(channel, data)| client.call(&["TMQ.PUSH", channel, data]));
    for names in ["b a c", "--pattern b* [ab] c*"] {
        for (since, skipped, has_gap) in [("all", 0, false), ("1h", 0, true), (&cursors[0], 1, false)] {
            let words = format!("sub {names} --json --since {since}");
            let mut sub = spawn(&server, &words);
            let seen: Vec<_> = lines(sub.stdout.take().unwrap()).take(3 - skipped).collect();
            let last = format!(r#"{{"channel":"a","cursor":"{}","data":"\"3\"\n"}}"#, cursors[2]);
            assert_eq!(seen.get(2 - skipped), Some(&last), "{words}: {seen:?}");
            assert!(seen[1 - skipped].ends_with(r#""data":"2"}"#), "{words}: {seen:?}");
            eventually("it notices", || sub.try_wait().unwrap().is_some());
            let output = sub.wait_with_output().unwrap();
            let complaints = text(&output.stderr);
            assert!(output.status.success(), "{words}: {output:?}");
            assert!(if has_gap { complaints.contains("gap") } else { complaints.is_empty() }, "{words}: {complaints}");
        }
    }
}

/// `words` must follow the channels `a` and `b`, under the two `names`.
fn loses_nothing_across_cut_connections_and_reports_a_restart(words: &str, names: [&str; 2]) {
    let server = Server::start("--threads 2");
    let mut sub = Process(spawn(&server, words));
    let (mut printed, complaints) = (lines(sub.0.stdout.take().unwrap()), lines(sub.0.stderr.take().unwrap()));
    let mut client = server.connect();
    let is_subscribed = |client: &mut Client| {
        client.call(&["PUBSUB", "NUMPAT"]) == "2" || client.call(&["PUBSUB", "NUMSUB", "b"]) == "[b 1]"
    };
    for round in 0..8 {
        eventually("it subscribes", || is_subscribed(&mut client));
        let sent: Vec<_> = (round * 500..(round + 1) * 500).map(|n| n.to_string()).collect();
        for (n, payload) in sent.iter().enumerate() {
            client.call(&["PUBLISH", ["a", "b"][n % 2], payload]);
            if n == 250 {
                assert_eq!(client.call(&["CLIENT", "KILL", "TYPE", "pubsub"]), "1");
            }
        }
        assert_eq!(printed.by_ref().take(500).collect::<Vec<_>>(), sent);
    }
    let address = server.address.to_string();
    drop(server);
    let server = Server::spawn(tmq().args(["serve", "--listen", &address]));
    server.connect().call(&["PUBLISH", "a", "after"]);
    assert_eq!(printed.next().unwrap(), "after");
    let mut gaps: Vec<_> = complaints.filter(|line| !line.contains("reconnecting")).take(2).collect();
    gaps.sort();
    assert_eq!(gaps, names.map(|name| format!("tmq: gap: messages on {name:?} may have been lost")));
}

#[test]
fn sub_resumes_channels() {
    loses_nothing_across_cut_connections_and_reports_a_restart("sub a b", ["a", "b"]);
}

#[test]
fn sub_resumes_patterns_that_overlap() {
    loses_nothing_across_cut_connections_and_reports_a_restart("sub --pattern [ab] a*", ["[ab]", "a*"]);
}

#[test]
fn sub_prints_a_message_once_however_many_patterns_match() {
    let server = Server::start("");
    let mut sub = Process(spawn(&server, "sub --pattern --json a* *b"));
    let mut client = server.connect();
    eventually("it subscribes", || client.call(&["PUBSUB", "NUMPAT"]) == "2");
    client.send(publish("ab", b"\xff"));
    client.send(publish("a", b"next"));
    let seen: Vec<_> = lines(sub.0.stdout.take().unwrap()).take(2).collect();
    assert!(seen[0].starts_with(r#"{"channel":"ab","#) && seen[0].ends_with(r#""data_base64":"/w=="}"#), "{seen:?}");
    assert!(seen[1].contains("next"), "{seen:?}");
}

#[test]
fn sub_reports_a_cursor_in_the_future_and_prints_what_is_kept() {
    let server = Server::start("");
    let mut client = server.connect();
    let cursor: u64 = client.call(&["TMQ.PUSH", "a", "kept"]).parse().unwrap();
    let mut sub = Process(spawn(&server, &format!("sub a --since {}", cursor + 3600 * SECOND)));
    let (mut printed, mut complaints) = (lines(sub.0.stdout.take().unwrap()), lines(sub.0.stderr.take().unwrap()));
    assert_eq!(complaints.next().unwrap(), r#"tmq: gap: messages on "a" may have been lost"#);
    assert_eq!(printed.next().unwrap(), "kept");
    assert_eq!(client.call(&["CLIENT", "KILL", "TYPE", "pubsub"]), "1");
    client.call(&["PUBLISH", "a", "next"]);
    assert_eq!(printed.next().unwrap(), "next");
}

#[test]
fn sub_keeps_a_publishers_order_where_replay_meets_live() {
    let server = Server::start("--threads 2");
    let mut client = server.connect();
    let mut push = |n: usize| client.call(&["PUBLISH", ["a", "b", "c"][n % 3], &n.to_string()]);
    (0..1000).for_each(|n| _ = push(n));
    let mut sub = spawn(&server, &format!("sub a b c --since all --server redis://{}/0", server.address));
    (1000..6000).for_each(|n| _ = push(n));
    assert!(lines(sub.stdout.take().unwrap()).take(6000).eq((0..6000).map(|n| n.to_string())));
    assert!(sub.wait().unwrap().success());
}

#[test]
fn sub_hints_at_pattern_for_a_name_like_a_glob_and_still_takes_it_as_a_name() {
    let server = Server::start("");
    for name in ["room.*", "room.?", "room.[ab]"] {
        let mut sub = Process(spawn(&server, &format!("sub plain {name}")));
        let hint = lines(sub.0.stderr.take().unwrap()).next().unwrap();
        assert!(hint.contains(name) && hint.contains("--pattern"), "{hint}");
        await_subscriber(&server, name);
        server.connect().call(&["PUBLISH", name, "x"]);
        assert_eq!(lines(sub.0.stdout.take().unwrap()).next().unwrap(), "x");
    }
}

#[test]
fn sub_prints_a_name_that_is_not_text_in_base64() {
    let server = Server::start("");
    let (mut sub, mut client) = (spawn(&server, "sub --pattern --json *"), server.connect());
    eventually("it subscribes", || client.call(&["PUBSUB", "NUMPAT"]) == "1");
    client.send(request(&[&b"PUBLISH"[..], b"a\xff", b"x"]));
    let line = lines(sub.stdout.take().unwrap()).next().unwrap();
    assert!(line.starts_with(r#"{"channel_base64":"Yf8=","cursor":"#) && line.ends_with(r#""data":"x"}"#), "{line}");
    assert_eq!(text(&sub.wait_with_output().unwrap().stderr), "");
}
