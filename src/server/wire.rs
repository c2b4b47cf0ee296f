//! A socket, and what must be done to shared bytes before they go on it.

use super::http::Stamper;
use super::liveness;
use super::tls::Tls;
use socket2::{SockAddr, Socket};
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub(super) struct Wire {
    pub(super) socket: Socket,
    tls: Option<Box<Tls>>,
    pub(super) stamper: Option<Box<Stamper>>,
}

/// Never raises SIGPIPE, which would be the host's to die of.
pub(super) struct Quiet<'a>(pub(super) &'a Socket);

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

fn send(socket: &Socket, tls: &mut Option<Box<Tls>>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    let Some(tls) = tls else { return Quiet(socket).write_vectored(slices) };
    tls.flush(&mut Quiet(socket))?;
    let taken = tls.encrypt(slices)?;
    unless_full(tls.flush(&mut Quiet(socket))).map(|()| taken)
}

impl Wire {
    pub(super) fn new(socket: Socket, tls: Option<Box<Tls>>) -> Self {
        Self { socket, tls, stamper: None }
    }

    /// It leaves room in `buffer` only if there is no more for now.
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => (&self.socket).read(buffer),
            Some(tls) => contained(|| tls.read(&mut &self.socket, buffer)),
        }
    }

    /// Whether the input has ended in a way that the socket does not show.
    pub(super) fn has_ended(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_ended)
    }

    /// Bytes that [`write`](Self::write) has taken and the socket has not.
    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.stamper.as_ref().map_or(0, |stamper| stamper.stamped.len())
            + self.tls.as_ref().map_or(0, |tls| tls.unsent())
    }

    /// Sends those, as far as the socket takes them.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        unless_full(contained(|| self.flush_all()))
    }

    fn flush_all(&mut self) -> io::Result<()> {
        if let Some(Stamper { stamped, .. }) = self.stamper.as_deref_mut() {
            while !stamped.is_empty() {
                stamped.drain(..send(&self.socket, &mut self.tls, &[IoSlice::new(stamped)])?);
            }
            *stamped = Vec::new();
        }
        self.tls.as_mut().map_or(Ok(()), |tls| tls.flush(&mut Quiet(&self.socket)))
    }

    #[inline]
    pub(super) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        contained(|| {
            if self.stamper.is_none() {
                return send(&self.socket, &mut self.tls, slices);
            }
            self.flush_all()?;
            let taken = self.stamper.as_mut().map_or(0, |stamper| stamper.stamp(slices));
            self.flush().map(|()| taken)
        })
    }

    /// Tells the peer that nothing more will come.
    pub(super) fn end(&mut self) -> io::Result<()> {
        self.tls.iter_mut().for_each(|tls| tls.say_goodbye());
        self.flush().and_then(|()| self.socket.shutdown(Shutdown::Write))
    }

    /// Breaks the connection if its peer has answered nothing for `silence`. The loop then finds it closed.
    pub(super) fn break_if_vanished(&self, silence: Duration) -> bool {
        let has_vanished = liveness::has_vanished(&self.socket, silence);
        if has_vanished {
            // Closing then frees what the kernel still holds for the peer.
            let _ = self.socket.set_linger(Some(Duration::ZERO));
            let _ = self.socket.shutdown(Shutdown::Both);
        }
        has_vanished
    }

    pub(super) fn peer(&self) -> String {
        let tcp = self.socket.peer_addr().ok().and_then(|address| address.as_socket());
        tcp.map_or_else(|| self.local(), |address| address.to_string())
    }

    /// A Unix socket is shown as Redis shows it, as `path:0`.
    pub(super) fn local(&self) -> String {
        let show = |address: SockAddr| match address.as_socket() {
            Some(tcp) => tcp.to_string(),
            None => format!("{}:0", address.as_pathname().unwrap_or("".as_ref()).display()),
        };
        self.socket.local_addr().map(show).unwrap_or_default()
    }
}
