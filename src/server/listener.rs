//! Listening sockets.

use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

/// The kernel would otherwise buffer megabytes for each socket that has stalled.
const UNSENT_BYTES: u32 = 128 << 10;

pub(super) struct Listener {
    pub(super) socket: Socket,
    pub(super) address: SocketAddr,
}

impl Listener {
    /// An error names `flag`, the option that changes the address.
    pub(super) fn bind(address: SocketAddr, flag: &str) -> io::Result<Self> {
        Self::try_bind(address).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot listen on {address}: {error}; choose another address with {flag}"),
            )
        })
    }

    fn try_bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            // So that 0.0.0.0 and :: can both be named.
            socket.set_only_v6(true)?;
        }
        // Accepted sockets inherit these.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
        let keepalive = TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(20));
        socket.set_tcp_keepalive(&keepalive.with_retries(3))?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        Ok(Self { address: socket.local_addr()?.as_socket().unwrap_or(address), socket })
    }

    /// The next connection, if one is waiting.
    pub(super) fn accept(&self) -> io::Result<Option<Socket>> {
        loop {
            match self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, _)) => return Ok(Some(socket)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted) => {
                }
                Err(error) => return Err(error),
            }
        }
    }
}
