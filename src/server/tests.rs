//! Tests of a whole server that need the short times of a test build.

use super::net::LOOK_AFTER;
use super::{Options, Server};
use crate::{Config, Engine};
use socket2::{SockFilter, SockRef};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

#[test]
fn subscribers_that_vanish_are_closed_and_one_that_does_not_read_stays() {
    let engine = Engine::new(Config::default()).unwrap();
    let flags = ["--listen=0", "--http=0", "--threads=1"].map(String::from);
    let server = Server::start(&engine, Options::from_flags(&flags).unwrap()).unwrap();
    let subscribe = |listener: usize, request: &str| {
        let mut client = TcpStream::connect(server.addresses()[listener]).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        assert!(client.read(&mut [0; 1000]).unwrap() > 0);
        client
    };
    let drop_every_packet = |client: &TcpStream| {
        let nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        SockRef::from(client).attach_filter(&[nothing]).unwrap();
    };
    let await_connections = |count| {
        let started = Instant::now();
        while server.shared.services.metrics.total(|counters| &counters.connections) != count {
            assert!(started.elapsed() < Duration::from_secs(60), "never came to {count}");
            std::thread::sleep(LOOK_AFTER);
        }
    };
    let (mut slow, stalled) = (subscribe(0, "SUBSCRIBE big\r\n"), subscribe(0, "SUBSCRIBE big\r\n"));
    let quiet = [subscribe(0, "SUBSCRIBE a\r\n"), subscribe(1, "GET /events?channel=a HTTP/1.0\r\n\r\n")];
    await_connections(4);
    engine.push("big", vec![0; 16 << 20]).unwrap();
    quiet.iter().for_each(drop_every_packet);
    engine.push("a", "unheard").unwrap();
    await_connections(2);
    // By now its window is closed.
    drop_every_packet(&stalled);
    await_connections(1);
    slow.read_exact(&mut vec![0; 16 << 20]).unwrap();
}
