//! A socket, and what must be done to shared bytes before they go on it.

use super::http::Stamper;
use socket2::{SockAddr, Socket};
use std::io::{self, IoSlice, Read};

pub(super) struct Wire {
    pub(super) socket: Socket,
    pub(super) stamper: Option<Box<Stamper>>,
}

/// Never raises SIGPIPE, which would be the host's to die of.
fn send(socket: &Socket, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    match slices {
        [one] => socket.send_with_flags(one, libc::MSG_NOSIGNAL),
        _ => socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
    }
}

fn unless_full(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
}

impl Wire {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, stamper: None }
    }

    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.socket).read(buffer)
    }

    /// Bytes that [`write`](Self::write) has taken and the socket has not.
    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.stamper.as_ref().map_or(0, |stamper| stamper.stamped.len())
    }

    /// Sends those, as far as the socket takes them.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        unless_full(self.flush_all())
    }

    fn flush_all(&mut self) -> io::Result<()> {
        if let Some(Stamper { stamped, .. }) = self.stamper.as_deref_mut() {
            while !stamped.is_empty() {
                stamped.drain(..send(&self.socket, &[IoSlice::new(stamped)])?);
            }
            *stamped = Vec::new();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.stamper.is_none() {
            return send(&self.socket, slices);
        }
        self.flush_all()?;
        let taken = self.stamper.as_mut().map_or(0, |stamper| stamper.stamp(slices));
        self.flush().map(|()| taken)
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
