//! A socket, with or without TLS.

use super::liveness;
use super::tls::Tls;
use socket2::{SockAddr, Socket};
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// Once a socket is offered this much in one piece, the kernel may hold as much for it. That takes fewer calls.
const LARGE: usize = 512 << 10;

pub(crate) struct Wire {
    pub(crate) socket: Socket,
    tls: Option<Box<Tls>>,
    has_large_messages: bool,
}

/// Never raises SIGPIPE, which would be the host's to die of.
pub(crate) struct Quiet<'a>(pub(crate) &'a Socket);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    #[inline]
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match slices {
            [one] => self.write(one),
            _ => self.0.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn unless_full(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
}

/// A panic ends this connection, as any other failure of it would.
fn contained<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

impl Wire {
    pub(crate) fn new(socket: Socket, tls: Option<Box<Tls>>) -> Self {
        Self { socket, tls, has_large_messages: false }
    }

    /// It leaves room in `buffer` only if there is no more for now.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => (&self.socket).read(buffer),
            Some(tls) => contained(|| tls.read(&mut &self.socket, buffer)),
        }
    }

    /// Whether the input has ended in a way that the socket does not show.
    pub(crate) fn has_ended(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_ended)
    }

    /// Bytes that [`write`](Self::write) has taken and the socket has not.
    #[inline]
    pub(crate) fn unsent(&self) -> usize {
        self.tls.as_ref().map_or(0, |tls| tls.unsent())
    }

    /// Sends those, as far as the socket takes them.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return Ok(()) };
        unless_full(contained(|| tls.flush(&mut Quiet(&self.socket))))
    }

    #[inline]
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.has_large_messages && slices.iter().any(|slice| slice.len() >= LARGE) {
            self.has_large_messages = true;
            // It fails for a Unix socket, which has no such limit.
            let _ = self.socket.set_tcp_notsent_lowat(LARGE as u32);
        }
        let mut socket = Quiet(&self.socket);
        let Some(tls) = &mut self.tls else { return socket.write_vectored(slices) };
        contained(|| {
            tls.flush(&mut socket)?;
            let taken = tls.encrypt(slices)?;
            unless_full(tls.flush(&mut socket)).map(|()| taken)
        })
    }

    /// Tells the peer that nothing more will come.
    pub(crate) fn end(&mut self) -> io::Result<()> {
        self.tls.iter_mut().for_each(|tls| tls.say_goodbye());
        self.flush().and_then(|()| self.socket.shutdown(Shutdown::Write))
    }

    /// Breaks the connection if its peer has answered nothing for `silence`. The loop then finds it closed.
    pub(crate) fn break_if_vanished(&self, silence: Duration) -> bool {
        let has_vanished = liveness::has_vanished(&self.socket, silence);
        if has_vanished {
            // Closing then frees what the kernel still holds for the peer.
            let _ = self.socket.set_linger(Some(Duration::ZERO));
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        has_vanished
    }

    pub(crate) fn peer(&self) -> String {
        let tcp = self.socket.peer_addr().ok().and_then(|address| address.as_socket());
        tcp.map_or_else(|| self.local(), |address| address.to_string())
    }

    /// A Unix socket is shown as Redis shows it, as `path:0`.
    pub(crate) fn local(&self) -> String {
        let show = |address: SockAddr| match address.as_socket() {
            Some(tcp) => tcp.to_string(),
            None => format!("{}:0", address.as_pathname().unwrap_or("".as_ref()).display()),
        };
        self.socket.local_addr().map(show).unwrap_or_default()
    }
}
