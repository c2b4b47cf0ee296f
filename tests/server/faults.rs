//! In each of these, other clients stay served and memory stays within its bound.

use crate::load::pipeline;
use crate::server::*;
use crate::support::*;
use crate::web::*;
use std::io::Write;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

const SMALL: &str = "--threads 2 --max-memory 32mb --max-buffers 64mb --max-message 8mb";

/// Runs `fault` while a bystander publishes to another, and then holds memory to the sum in docs/operations.md.
fn survives(connections: usize, fault: impl FnOnce(&Server) + Send) -> Server {
    allow_many_files();
    let server = Server::with_http(SMALL);
    let (mut publisher, mut subscriber) = (server.connect(), server.subscriber("bystander"));
    thread::scope(|scope| {
        let fault = scope.spawn(|| fault(&server));
        for n in 0.. {
            let is_last = fault.is_finished();
            assert_eq!(publisher.call(&["PUBLISH", "bystander", &n.to_string()]), "1");
            assert_eq!(text(&subscriber.payload()), n.to_string());
            if is_last {
                break;
            }
            thread::sleep(Duration::from_millis(2));
        }
    });
    let bound = 1.25 * (32.0 + 64.0) + 2.0 * (8.0 + 4.0 * 8.0) + 16.0 + connections as f64 * 2.0 / 1024.0;
    assert!(server.megabytes("VmHWM") < bound, "{} MB", server.megabytes("VmHWM"));
    server
}

#[test]
fn out_of_descriptors_it_neither_spins_nor_needs_prompting() {
    let script = "ulimit -n 64; exec $0 serve --listen 0 --threads 2";
    let server = Server::spawn(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_tmq")]));
    let mut clients: Vec<_> = (0..100).map(|_| server.connect()).collect();
    eventually("it runs out", || server.log().contains("cannot accept"));
    let before = server.process.cpu_seconds();
    thread::sleep(Duration::from_secs(1));
    assert_less(server.process.cpu_seconds() - before, 0.1);
    assert_eq!(clients[0].call(&["PING"]), "PONG");
    clients.drain(..70);
    clients.iter_mut().for_each(|client| assert_eq!(client.call(&["PING"]), "PONG"));
}

/// Writes until the server has taken all of it, has stopped taking any, or has closed.
fn offer(client: &mut Client, bytes: &[u8], patience: Duration) -> bool {
    client.0.get_mut().set_write_timeout(Some(patience)).unwrap();
    client.0.get_mut().write_all(bytes).is_ok()
}

#[test]
fn thousands_of_half_sent_requests() {
    let halves = [publish("a", &[0; 200_000]), http_request("POST", "/channels/a", "", &[0; 200_000])];
    survives(4000, |server| {
        let mut clients: Vec<_> = (0..4000).map(|n| if n % 2 == 0 { server.connect() } else { server.web() }).collect();
        for (client, half) in clients.iter_mut().zip(halves.iter().cycle()) {
            offer(client, &half[..70_000], Duration::from_millis(1));
        }
        eventually("they are held", || server.metric("buffer_bytes") > 16 << 20);
    });
}

/// Each client sends its requests again and again, until the server stops reading them or closes.
fn flood<'a>(clients: impl Iterator<Item = (Client, &'a [u8])>) {
    let mut clients: Vec<_> = clients.collect();
    thread::scope(|scope| {
        for (client, requests) in &mut clients {
            scope.spawn(move || while offer(client, requests, Duration::from_secs(1)) {});
        }
    });
}

#[test]
fn clients_that_pipeline_for_ever_and_never_read() {
    let echoes = request(&["ECHO", &"x".repeat(10_000)]).repeat(100);
    let server = survives(80, |server| flood((0..80).map(|_| (server.connect(), &echoes[..]))));
    assert_less(0, server.metric("shed_connections_total"));
    assert_contains(server.log(), "--max-buffers");
}

#[test]
fn clients_that_poll_for_ever_and_never_read() {
    let (by_redis, by_http) =
        (request(&["TMQ.POLL", "a", "0"]).repeat(1000), http_request("GET", "/channels/a", "", b"").repeat(1000));
    survives(20, |server| {
        server.post("a", vec![b'x'; 100_000]);
        flood((0..10).flat_map(|_| [(server.connect(), &by_redis[..]), (server.web(), &by_http[..])]));
    });
}

#[test]
fn subscribers_that_stall_on_different_channels_share_one_budget() {
    survives(40, |server| {
        let mut stalled: Vec<_> = (0..40).map(|n| server.subscriber(&n.to_string())).collect();
        pipeline(server, (0..10_000).map(|n| publish(&(n % 40).to_string(), &numbered(0, n / 40, 50_000))));
        server.assert_closed_nobody();
        assert_eq!(server.metric("subscribers"), 41);
        let mut told = 0;
        for (channel, client) in stalled.iter_mut().enumerate() {
            let mut seen = Sequences::default();
            while seen.total < 250 {
                let frame = client.frame().expect("it was closed with no notice");
                let Some(payload) = frame.payload_on(&channel.to_string()) else { break };
                seen.see(payload);
            }
            if seen.total < 250 {
                client.rest();
                told += 1;
            }
        }
        assert!(told > 30, "{told} were told of a loss");
        server.await_metric("slow_subscribers_total", told);
        assert_eq!(server.metric("shed_connections_total"), 0);
    });
}

#[test]
fn thousands_of_subscribers_join_and_leave_at_once() {
    survives(5000, |server| {
        for _ in 0..3 {
            let mut clients: Vec<_> = (0..5000).map(|_| server.connect()).collect();
            clients.iter_mut().for_each(|client| client.send("SUBSCRIBE crowd\r\n"));
            clients.iter_mut().for_each(|client| assert_eq!(client.reply(), "[subscribe crowd 1]"));
            assert_eq!(server.connect().call(&["PUBLISH", "crowd", "x"]), "5000");
            drop(clients);
            eventually("all have left", || server.metric("subscribers") == 1);
        }
    });
}

#[test]
fn costly_patterns_are_cheap_or_refused() {
    survives(2, |server| {
        let mut client = server.connect();
        assert_contains(client.call(&["PSUBSCRIBE", &format!("*{}b*", "?".repeat(1000))]), "too costly");
        for cheap in [format!("*{}b", "?".repeat(1000)), format!("*{}b*", "a".repeat(1000)), "*a".repeat(500) + "b*"] {
            assert_starts_with(client.call(&["PSUBSCRIBE", &cheap]), "[psubscribe");
        }
        let refused = (0..200).position(|n| {
            client.call(&["PSUBSCRIBE", &format!("*{}b{n:03}*", "?".repeat(60))]).contains("too many costly")
        });
        assert_eq!(refused, Some(128));
        pipeline(server, (0..10).map(|n| publish(&format!("{}{n}", "a".repeat(4000)), b"")));
    });
}

#[test]
fn a_million_channel_names() {
    let server = survives(1, |server| {
        pipeline(server, (0..1000).map(|m| (0..1000).flat_map(|n| publish(&format!("{m}.{n}"), b"x")).collect()))
    });
    assert_less(700_000, server.metric("messages_evicted_total"));
}

#[test]
fn the_largest_message_from_many_clients_at_once_is_taken_from_each() {
    let (by_redis, by_http) =
        (publish("a", &vec![0; 8 << 20]), http_request("POST", "/channels/a", "", &vec![0; 8 << 20]));
    survives(60, |server| {
        thread::scope(|scope| {
            for _ in 0..30 {
                let (mut redis, mut web, by_redis, by_http) = (server.connect(), server.web(), &by_redis, &by_http);
                scope.spawn(move || {
                    assert!(offer(&mut redis, by_redis, PATIENCE), "the server did not take the message");
                    assert_eq!(redis.reply(), "0");
                });
                scope.spawn(move || {
                    assert!(offer(&mut web, by_http, PATIENCE), "the server did not take the message");
                    assert_eq!(web.response().status, 200);
                });
            }
        })
    });
}

#[test]
fn a_panic_closes_only_the_connection_that_was_being_served() {
    struct Trap(AtomicBool);
    impl tmq::Clock for Trap {
        fn now(&self) -> u64 {
            let is_in_a_push = || std::backtrace::Backtrace::force_capture().to_string().contains("push.rs");
            assert!(!(self.0.load(SeqCst) && is_in_a_push() && self.0.swap(false, SeqCst)), "as planned");
            SECOND
        }
    }
    let trap = Arc::new(Trap(false.into()));
    let engine = tmq::Engine::new(tmq::Config { clock: Some(trap.clone()), ..Default::default() }).unwrap();
    let options = tmq::server::Options::from_flags(&["--listen=0".into(), "--threads=1".into()]).unwrap();
    let server = tmq::server::Server::start(&engine, options).unwrap();
    let [mut subscriber, mut unlucky, mut other] = [(); 3].map(|()| Client::connect(server.addresses()[0]));
    subscriber.call(&["SUBSCRIBE", "a"]);
    trap.0.store(true, SeqCst);
    assert_eq!(unlucky.call(&["PUBLISH", "a", "lost"]), "closed");
    assert_eq!((other.call(&["PUBLISH", "a", "x"]), subscriber.payload()), ("1".into(), b"x".into()));
}
