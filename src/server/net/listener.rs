//! Listening sockets, and taking connections from them.

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use std::fs::Permissions;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The kernel would otherwise buffer megabytes for each socket that has stalled.
const UNSENT_BYTES: u32 = 128 << 10;
/// A silent peer is probed after this, and given up after as long again.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(60);
const ACCEPTS_PER_TURN: usize = 64;
/// After an error such as running out of descriptors, no event says when to try again.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// `S` says what is served there.
pub(crate) struct Listener<S> {
    pub(crate) socket: Socket,
    pub(crate) service: S,
    pub(crate) address: SockAddr,
    pub(crate) has_tls: bool,
    /// A Unix socket's file, and its inode.
    file: Option<(PathBuf, u64)>,
}

pub(crate) struct Arrival<S> {
    pub(crate) socket: Socket,
    pub(crate) service: S,
    pub(crate) has_tls: bool,
}

/// `flag` is the option that changes the address.
fn explain(error: io::Error, address: impl std::fmt::Display, flag: &str) -> io::Error {
    io::Error::new(error.kind(), format!("cannot listen on {address}: {error}; choose another address with {flag}"))
}

impl<S: Copy> Listener<S> {
    pub(crate) fn tcp(address: SocketAddr, service: S, flag: &str) -> io::Result<Self> {
        let bind = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                // So that 0.0.0.0 and :: can both be named.
                socket.set_only_v6(true)?;
            }
            // Accepted sockets inherit these.
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
            socket.set_tcp_keepalive(
                &TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3).with_retries(3),
            )?;
            socket.bind(&address.into())?;
            Self::listen(socket, service)
        };
        bind().map_err(|error| explain(error, address, flag))
    }

    pub(crate) fn unix(path: &Path, mode: Option<u32>, service: S, flag: &str) -> io::Result<Self> {
        let bind = || {
            // A server that was killed leaves its socket behind. Anything else there is not ours to remove.
            let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
            if is_socket
                && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
            {
                std::fs::remove_file(path)?;
            }
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            // Before listening, so that nobody can connect under other permissions.
            mode.map_or(Ok(()), |mode| std::fs::set_permissions(path, Permissions::from_mode(mode)))?;
            let mut listener = Self::listen(socket, service)?;
            listener.file = Some((std::path::absolute(path)?, path.metadata()?.ino()));
            Ok(listener)
        };
        bind().map_err(|error| explain(error, path.display(), flag))
    }

    fn listen(socket: Socket, service: S) -> io::Result<Self> {
        socket.listen(i32::MAX)?;
        Ok(Self { address: socket.local_addr()?, socket, service, has_tls: false, file: None })
    }

    pub(crate) fn url(&self, scheme: &str) -> String {
        match self.address.as_socket() {
            Some(address) => format!("{scheme}{}://{address}", if self.has_tls { "s" } else { "" }),
            None => format!("unix://{}", self.file.as_ref().map_or(Path::new(""), |file| &file.0).display()),
        }
    }

    /// The next connection, if one is waiting.
    fn accept(&self) -> io::Result<Option<Arrival<S>>> {
        loop {
            match self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, _)) => return Ok(Some(Arrival { socket, service: self.service, has_tls: self.has_tls })),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::Interrupted) => {
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl<S> Drop for Listener<S> {
    fn drop(&mut self) {
        if let Some((path, _)) =
            self.file.take().filter(|(path, inode)| path.metadata().is_ok_and(|file| file.ino() == *inode))
        {
            let _ = std::fs::remove_file(path);
        }
    }
}

pub(crate) struct Acceptor<S> {
    listeners: Vec<Listener<S>>,
    /// When to accept next, if there may be anyone waiting.
    pub(crate) due: Option<Instant>,
    failing: bool,
}

impl<S: Copy> Acceptor<S> {
    pub(crate) fn new(listeners: Vec<Listener<S>>) -> Self {
        Self { listeners, due: None, failing: false }
    }

    /// Takes some of the connections that are waiting, if that is due.
    pub(crate) fn accept(&mut self, now: Instant) -> Vec<Arrival<S>> {
        let mut accepted = Vec::new();
        if self.due.take_if(|due| *due <= now).is_none() {
            return accepted;
        }
        for listener in &self.listeners {
            let before = accepted.len();
            let mut sockets = std::iter::from_fn(|| listener.accept().transpose()).take(ACCEPTS_PER_TURN);
            let outcome = sockets.try_for_each(|socket| socket.map(|socket| accepted.push(socket)));
            if let Err(error) = outcome {
                if !std::mem::replace(&mut self.failing, true) {
                    log_limited!(Warn, "cannot accept connections for now: {error}");
                }
                self.due = Some(now + ACCEPT_RETRY);
                return accepted;
            }
            if accepted.len() - before == ACCEPTS_PER_TURN {
                self.due = Some(now);
            }
        }
        self.failing = false;
        accepted
    }
}
