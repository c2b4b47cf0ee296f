//! Tells a peer that has vanished from one that is only slow.
//!
//! TCP keepalive runs only while all that was sent is acknowledged. Otherwise the kernel retransmits
//! for a quarter of an hour. `TCP_USER_TIMEOUT` would shorten that, but it also ends a live peer that
//! does not read. So some time after a write, the loop asks the kernel whether the peer still answers.
#![allow(unsafe_code)]

use socket2::Socket;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// How long after a write the loop looks at a connection, and then how often until all is acknowledged.
pub(super) const LOOK_AFTER: Duration = Duration::from_millis(if cfg!(test) { 100 } else { 10_000 });
/// With `LOOK_AFTER`, it is within the two minutes that keepalive takes.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 100 });
/// One packet may be lost on any network, and Linux itself ignores a probe that follows another too soon.
const UNANSWERED_TRIES: u8 = 2;

/// `None` for a Unix socket, whose peer cannot vanish.
fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    let (mut info, mut len) = (MaybeUninit::<libc::tcp_info>::zeroed(), size_of::<libc::tcp_info>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `info`, and any bytes are a valid `tcp_info`.
    unsafe {
        let (level, to) = (libc::IPPROTO_TCP, info.as_mut_ptr().cast());
        (libc::getsockopt(socket.as_raw_fd(), level, libc::TCP_INFO, to, &raw mut len) == 0).then(|| info.assume_init())
    }
}

/// Whether the peer has acknowledged nothing for `silence`, though the kernel keeps asking it to.
/// A peer that does not read still answers the probes of its closed window.
pub(super) fn has_vanished(socket: &Socket, silence: Duration) -> bool {
    tcp_info(socket).is_some_and(|info| {
        let ignores_data =
            info.tcpi_retransmits >= UNANSWERED_TRIES && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
        (ignores_data || info.tcpi_probes >= UNANSWERED_TRIES)
            && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= silence
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::{Options, Server};
    use crate::{Config, Engine};
    use socket2::{SockFilter, SockRef};
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::time::Instant;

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
            while server.shared.total(|counters| &counters.connections) != count {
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
}
