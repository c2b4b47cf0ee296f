//! One message to 19,000 Janus clients, beside a bare loop that only writes the same bytes to each.

use crate::fan_out::{Sockets, discard};
use crate::server::{Client, Server};
use crate::{RUNS, median, pin};
use socket2::{Domain, Socket, Type};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Instant;

const CLIENTS: usize = 19_000;
const OBJECT: &str = r#"{"topic":"a","event":"price","message_id":"1","data":"2650"}"#;

/// Greets and acknowledges the clients, and then treats each further connection as a publisher.
pub fn bare_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("{}", listener.local_addr().unwrap());
    let mut incoming = listener.incoming().map(Result::unwrap).inspect(|socket| socket.set_nodelay(true).unwrap());
    let mut clients: Vec<_> =
        incoming.by_ref().take(CLIENTS).inspect(|mut socket| socket.write_all(b"{}\x01ACK\x01").unwrap()).collect();
    let frame = format!("{{\"timestamp\":[1798,912913,434697],{}\x01", &OBJECT[1..]);
    for mut publisher in incoming {
        publisher.read_exact(&mut [0]).unwrap();
        clients.iter_mut().for_each(|client| client.write_all(frame.as_bytes()).unwrap());
    }
}

/// The median of milliseconds until the last client has the message.
fn measure(address: SocketAddr, pid: u32) -> f64 {
    pin(pid, "0");
    let subscribe = |index: usize| {
        // From several addresses, because finding a free port is slow when one has used most of them.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 2 + (index % 64) as u8], 0)).into()).unwrap();
        socket.connect(&address.into()).unwrap();
        let mut client = Client(BufReader::with_capacity(256, socket.into()));
        client.send("{\"action\":\"subscribe\",\"data\":\"a\"}\0");
        (0..2).for_each(|_| assert!(client.0.skip_until(1).unwrap() > 0));
        client.0.into_inner()
    };
    let (mut sockets, mut room) = (Sockets::new((0..CLIENTS).map(subscribe).collect()), Vec::with_capacity(4096));
    let burst = |_| {
        let (mut publisher, mut missing) = (TcpStream::connect(address).unwrap(), CLIENTS);
        let started = Instant::now();
        publisher.write_all(format!("PUBLISH\0{OBJECT}").as_bytes()).unwrap();
        while missing > 0 {
            sockets.for_each_ready(|_, socket| missing -= usize::from(discard(socket, &mut room) > OBJECT.len()));
        }
        started.elapsed().as_secs_f64() * 1e3
    };
    median((0..9).map(burst).collect())
}

pub fn compare() {
    let ours = || {
        let server = Server::start("--threads 1 --janus 127.0.0.1:0");
        measure(server.address_of("janus"), server.pid())
    };
    let bare = || {
        let mut process =
            Command::new(std::env::current_exe().unwrap()).arg("bare").stdout(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let figure = measure(address.parse().unwrap(), process.id());
        process.kill().and_then(|()| process.wait()).unwrap();
        figure
    };
    let (ours, bare) = (0..RUNS).map(|_| (ours(), bare())).unzip();
    println!("\nOne message to {CLIENTS} Janus clients: {:.0} ms; the bare loop: {:.0} ms", median(ours), median(bare));
}
