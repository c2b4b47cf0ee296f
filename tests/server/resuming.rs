//! Cursors, through each protocol that browsers use.

use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Way {
    Poll,
    Events,
    Socket,
}

pub const WAYS: [Way; 3] = [Way::Poll, Way::Events, Way::Socket];

/// Follows channel `a`. Yields each payload, or `gap`.
pub fn follow(way: Way, server: &Server, since: &str) -> Box<dyn FnMut() -> String + Send> {
    let mut client = server.web();
    match way {
        Way::Poll => {
            let (mut since, mut seen) = (since.to_string(), VecDeque::new());
            Box::new(move || {
                if seen.is_empty() {
                    let page = client.http("GET", &format!("/channels/a?wait=60&since={since}"), "", b"").json();
                    seen.extend((page["gap"] == true).then(|| "gap".into()));
                    seen.extend(page["messages"].as_array().unwrap().iter().map(|message| string(&message["data"])));
                    since = string(&page["cursor"]);
                }
                seen.pop_front().unwrap()
            })
        }
        Way::Events => {
            let mut stream = client.events("channel=a", since);
            Box::new(move || Some(stream.event()).map(|it| if it.name.is_empty() { it.data } else { it.name }).unwrap())
        }
        Way::Socket => {
            let mut socket = client.websocket("");
            assert_eq!(
                socket.call(json!({ "type": "subscribe", "channel": "a", "since": since }))["type"],
                "subscribed"
            );
            Box::new(move || Some(socket.next()).map(|it| string(it.get("data").unwrap_or(&it["type"]))).unwrap())
        }
    }
}

#[track_caller]
fn assert_sees(way: Way, server: &Server, since: &str, expected: &[&str]) {
    let mut next = follow(way, server, since);
    assert_eq!(expected.iter().map(|_| next()).collect::<Vec<_>>(), expected, "{way:?} since {since}");
    server.post("a", "next");
    assert_eq!(next(), "next", "{way:?} since {since}");
}

#[test]
fn every_kind_of_cursor_gets_what_it_should_and_then_the_next_message() {
    for way in WAYS {
        for case in 0..4 {
            let server = Server::with_http("");
            let first: u64 = server.post("a", "one").parse().unwrap();
            server.post("a", "two");
            let all = ["gap", "one", "two"];
            let (since, expected) = [(first + 1, &all[2..]), (0, &all[1..]), (u64::MAX, &all[..]), (1, &all[..])][case];
            assert_sees(way, &server, &since.to_string(), expected);
        }
    }
}

#[test]
fn a_restart_or_an_expired_channel_is_a_gap() {
    for way in WAYS {
        let before_the_restart = Server::with_http("").post("a", "seen");
        let server = Server::with_http("--max-age 50ms");
        assert_sees(way, &server, &before_the_restart, &["gap"]);
        let seen = server.post("a", "seen");
        server.post("a", "missed");
        eventually("the channel is gone", || server.get("/stats").json()["figures"]["channels"] == 0);
        assert_sees(way, &server, &seen, &["gap"]);
    }
}

#[test]
fn all_that_is_kept_begins_with_a_gap_if_the_beginning_is_gone() {
    let server = Server::with_http("--max-memory 64kib --threads 1");
    (0..200).for_each(|n| _ = server.post("a", format!("{n:1000}")));
    for way in WAYS {
        let mut next = follow(way, &server, "0");
        assert_eq!(next(), "gap", "{way:?}");
        let first: usize = next().trim().parse().unwrap();
        (first + 1..200).for_each(|n| assert_eq!(next(), format!("{n:1000}"), "{way:?}"));
    }
    let mut client = server.connect();
    client.send(request(&["TMQ.POLL", "a", "0"]));
    let reply = client.frame().unwrap();
    let missed = 200 - reply.items()[2].items().len();
    assert_eq!(reply.items()[1].to_string(), missed.to_string());
}

#[test]
fn clients_that_resume_again_and_again_beside_live_ones_lose_nothing_at_the_seam() {
    const PUBLISHERS: usize = 4;
    // Up to four channels, a reader looks at each log itself. Sixty stay light for a while.
    for count in [4, 5, 60] {
        let (server, done) = (&Server::with_http("--threads 8"), &AtomicBool::new(false));
        let channels = &Vec::from_iter((0..count).map(|channel| channel.to_string()));
        let query = &channels.iter().map(|channel| format!("channel={channel}")).collect::<Vec<_>>().join("&");
        let start = &server.web().events(query, "").last_id;
        let now = || string(&server.get("/channels/none?since=now").json()["cursor"]);
        let see = |message: &Value, next: &mut [u64; PUBLISHERS]| {
            let data = string(&message["data"]);
            let (publisher, number) = data.split_once(' ').unwrap();
            let next = &mut next[publisher.parse::<usize>().unwrap()];
            assert_eq!(number, next.to_string(), "{count} channels: {message}");
            *next += 1;
            string(&message["cursor"])
        };
        let by_events = move |mut random: fastrand::Rng| {
            let (mut id, mut next) = (start.clone(), [0; PUBLISHERS]);
            for _ in 0..150 {
                let (mut stream, joined) = (server.web().events(query, &id), now());
                // On to the live messages, and a few of those.
                while see(&stream.json(""), &mut next) < joined || random.u8(..8) > 0 {}
                id = stream.last_id;
            }
        };
        let by_socket = move |mut random: fastrand::Rng| {
            let (mut cursors, mut next) = (vec![start.clone(); count], [0; PUBLISHERS]);
            for _ in 0..150 {
                let mut socket = server.web().websocket("");
                let subscribe = |(channel, since)| json!({ "type": "subscribe", "channel": channel, "since": since });
                socket.send(channels.iter().zip(&cursors).map(subscribe).collect());
                (0..count).for_each(|_| assert_eq!(socket.next()["type"], "subscribed"));
                let (joined, mut is_live) = (now(), false);
                while !is_live || random.u8(..8) > 0 {
                    let message = socket.next();
                    let cursor = &mut cursors[string(&message["channel"]).parse::<usize>().unwrap()];
                    *cursor = see(&message, &mut next);
                    is_live = *cursor > joined;
                }
            }
        };
        let _live = Vec::from_iter((0..8).map(|_| server.web().events(query, "")));
        std::thread::scope(|scope| {
            for publisher in 0..PUBLISHERS {
                scope.spawn(move || {
                    let (mut client, mut random) = (server.connect(), fastrand::Rng::with_seed(publisher as u64));
                    for first in (0..).step_by(4).take_while(|_| !done.load(SeqCst)) {
                        let message =
                            |n| publish(&channels[random.usize(..count)], format!("{publisher} {n}").as_bytes());
                        client.send((first..first + 4).flat_map(message).collect::<Vec<_>>());
                        (0..4).for_each(|_| _ = client.reply());
                        std::thread::sleep(std::time::Duration::from_micros(300));
                    }
                });
            }
            let start = |seed| match seed % 2 {
                0 => scope.spawn(move || by_events(fastrand::Rng::with_seed(seed))),
                _ => scope.spawn(move || by_socket(fastrand::Rng::with_seed(seed))),
            };
            let outcomes =
                Vec::from_iter((0..4).map(start)).into_iter().map(|client| client.join()).collect::<Vec<_>>();
            done.store(true, SeqCst);
            assert!(outcomes.iter().all(Result::is_ok), "{count} channels: {outcomes:?}");
        });
    }
}

#[test]
fn a_long_replay_keeps_the_order_across_channels_and_meets_the_live_stream() {
    let server = Server::with_http("--threads 2");
    let messages = |range: std::ops::Range<usize>| {
        range.map(|n| publish(["a", "b", "c"][n % 7 % 3], format!("{n:200}").as_bytes()))
    };
    crate::load::pipeline(&server, messages(0..30_000));
    let (mut stream, mut socket) =
        (server.web().events("channel=a&channel=b&channel=c&since=0", ""), server.web().websocket(""));
    socket.send(["a", "b", "c"].map(|channel| json!({ "type": "subscribe", "channel": channel, "since": 0 })).into());
    (0..3).for_each(|_| assert_eq!(socket.next()["type"], "subscribed"));
    std::thread::scope(|scope| {
        scope.spawn(|| crate::load::pipeline(&server, messages(30_000..60_000)));
        for n in 0..60_000 {
            for message in [stream.json(""), socket.next()] {
                assert_eq!(message["data"], format!("{n:200}"));
            }
        }
    });
}

#[test]
fn subscribers_that_are_dropped_at_random_miss_and_repeat_nothing_while_two_threads_publish() {
    const CHANNELS: [&str; 2] = ["0", "1"];
    let (server, done) = (Server::with_http("--threads 2"), AtomicBool::new(false));
    let (mut random, mut id) = (fastrand::Rng::with_seed(1), server.web().events("channel=0&channel=1", "").last_id);
    let mut cursors = [id.clone(), id.clone()];
    let check = |message: Value, next: &mut [u64; 2]| {
        let channel = usize::from(message["channel"] == "1");
        assert_eq!(message["data"], next[channel].to_string(), "{message}");
        next[channel] += 1;
        (channel, string(&message["cursor"]))
    };
    std::thread::scope(|scope| {
        for channel in CHANNELS {
            let (mut publisher, done) = (server.connect(), &done);
            scope.spawn(move || {
                for first in (0..200_000).step_by(5).take_while(|_| !done.load(SeqCst)) {
                    publisher.send(
                        (first..first + 5).flat_map(|n| publish(channel, n.to_string().as_bytes())).collect::<Vec<_>>(),
                    );
                    (0..5).for_each(|_| _ = publisher.reply());
                    std::thread::sleep(std::time::Duration::from_micros(200));
                }
            });
        }
        let _stop = SetOnDrop(&done);
        let (mut by_events, mut by_socket) = ([0; 2], [0; 2]);
        for _ in 0..500 {
            let (mut stream, mut socket) =
                (server.web().events("channel=0&channel=1", &id), server.web().websocket(""));
            socket.send(
                [0, 1].map(|at| json!({ "type": "subscribe", "channel": CHANNELS[at], "since": cursors[at] })).into(),
            );
            (0..2).for_each(|_| assert_eq!(socket.next()["type"], "subscribed"));
            for _ in 0..random.usize(..200) {
                check(stream.json(""), &mut by_events);
                let (channel, cursor) = check(socket.next(), &mut by_socket);
                cursors[channel] = cursor;
            }
            id = stream.last_id;
        }
    });
}

#[test]
fn eviction_from_under_the_server_is_a_gap_for_browsers_and_a_notice_for_redis_clients() {
    use std::sync::{Arc, Barrier};
    let engine = engine_with_memory(1 << 20);
    let flags = ["--listen=0", "--http=0", "--threads=1"].map(String::from);
    let server = tmq::server::Server::start(&engine, tmq::server::Options::from_flags(&flags).unwrap()).unwrap();
    let [redis, http] = *server.addresses() else { panic!("{:?}", server.addresses()) };
    let (mut plain, mut stream, mut socket) =
        (Client::connect(redis), Client::connect(http).events("channel=a", ""), Client::connect(http).websocket(""));
    plain.call(&["SUBSCRIBE", "a"]);
    socket.call(json!({ "type": "subscribe", "channel": "a" }));
    // A callback holds the loop up, while this thread pushes far more than fits.
    let barrier = Arc::new(Barrier::new(2));
    let held = barrier.clone();
    let _hold = engine.subscribe("hold", tmq::NOW, move |_| (0..2).for_each(|_| _ = held.wait())).unwrap();
    let mut holder = Client::connect(redis);
    holder.send(publish("hold", b""));
    barrier.wait();
    (0..5000).for_each(|n| _ = engine.push("a", format!("{n:1000}")).unwrap());
    barrier.wait();
    let (gap, same) = (stream.json("gap"), socket.next());
    assert_eq!(same["type"], "gap");
    assert_eq!(same["missed"], gap["missed"]);
    for n in gap["missed"].as_u64().unwrap()..5000 {
        assert_eq!(stream.data(), format!("{n:1000}"));
        assert_eq!(socket.next()["data"], format!("{n:1000}"));
    }
    assert_eq!(plain.payloads_before_notice("a").len(), 0);
}

#[test]
fn a_subscriber_that_began_with_all_that_is_kept_comes_back_with_a_cursor_that_can_be_a_gap() {
    let server = Server::with_http("--max-age 50ms");
    let subscribed = server.web().websocket("").call(json!({ "type": "subscribe", "channel": "a", "since": "0" }));
    let cursors = [server.web().events("channel=a&since=0", "").last_id, string(&subscribed["cursor"])];
    server.post("a", "missed");
    eventually("it has expired", || server.metric("channels") == 0);
    cursors.iter().for_each(|since| assert_eq!(follow(Way::Events, &server, since)(), "gap"));
}

#[test]
fn a_message_that_lands_at_any_step_from_replay_to_live_arrives_once() {
    use std::sync::{Arc, Mutex, OnceLock};
    /// Pushes the next message, now and then, when the event loop looks at the time.
    struct Meddler(Mutex<(Option<tmq::Engine>, fastrand::Rng, std::ops::Range<u32>)>);
    static EVENT_LOOP: OnceLock<std::thread::ThreadId> = OnceLock::new();
    impl tmq::Clock for Meddler {
        fn now(&self) -> u64 {
            if EVENT_LOOP.get() == Some(&std::thread::current().id())
                && let Ok(mut state) = self.0.try_lock()
                && let (Some(engine), random, numbers) = &mut *state
                && random.bool()
            {
                numbers.next().map(|number| engine.push(["a", "b"][random.usize(..2)], number.to_string()));
            }
            SECOND
        }
    }
    let meddler = Arc::new(Meddler((None, fastrand::Rng::with_seed(1), 0..0).into()));
    let engine = tmq::Engine::new(tmq::Config { clock: Some(meddler.clone()), ..Default::default() }).unwrap();
    let options = tmq::server::Options::from_flags(&["--http=0".into(), "--threads=1".into()]).unwrap();
    let server = tmq::server::Server::start(&engine, options).unwrap();
    // A callback runs on the thread that publishes, which shows which thread is the event loop.
    let _probe = engine.subscribe("probe", tmq::NOW, |_| _ = EVENT_LOOP.set(std::thread::current().id())).unwrap();
    assert_eq!(Client::connect(server.addresses()[0]).http("POST", "/channels/probe", "", b"").status, 200);
    eventually("the event loop is known", || EVENT_LOOP.get().is_some());
    let mut races = 0;
    for first in (0..300).map(|round| round * 100) {
        let since = engine.now("a").unwrap();
        *meddler.0.lock().unwrap() = (Some(engine.clone()), fastrand::Rng::with_seed(first.into()), first..first + 99);
        let mut stream =
            Client::connect(server.addresses()[0]).events(&format!("channel=a&channel=b&since={since}"), "");
        let (_, _, rest) = std::mem::take(&mut *meddler.0.lock().unwrap());
        races += usize::from(rest.start > first);
        (rest.start..first + 100).for_each(|number| _ = engine.push("a", number.to_string()));
        (first..first + 100).for_each(|number| assert_eq!(stream.json("")["data"], number.to_string()));
    }
    assert!(races >= 50, "a message landed during only {races} of 300 resumes");
}
