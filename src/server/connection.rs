//! One socket, and what is known of its state.

use super::protocol::Client;
use super::redis::Session;
use socket2::Socket;
use std::io::{self, IoSlice, Read};
use std::time::Instant;

pub(super) struct Connection {
    pub(super) socket: Socket,
    session: Session,
    /// Input that the protocol has not used yet. An idle connection has none.
    unused: Vec<u8>,
    pub(super) phase: Phase,
    /// The socket may have input. Events come only on a change, so this is remembered.
    pub(super) readable: bool,
    /// The peer has said that it will send no more, though some may still be unread.
    pub(super) peer_closed: bool,
    /// Everything up to that point has been read.
    pub(super) at_end: bool,
    /// It is on one of the loop's lists of connections to read from.
    pub(super) listed: bool,
    /// The spell of congestion in which it last published, and how many bytes.
    pub(super) published: (u64, usize),
    pub(super) deadline: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Sends what is left, and discards input.
    Draining,
    /// Has sent everything, and discards input until the peer closes. Closing with input unread
    /// would reset the connection, and the peer could lose the error that explains it.
    Lingering,
}

impl Connection {
    pub(super) fn new(socket: Socket) -> Self {
        Self {
            socket,
            session: Session::default(),
            unused: Vec::new(),
            phase: Phase::Open,
            readable: false,
            peer_closed: false,
            at_end: false,
            listed: false,
            published: (0, 0),
            deadline: None,
        }
    }

    /// Reads once into `buffer`, if there may be input.
    pub(super) fn read<'b>(&mut self, buffer: &'b mut [u8]) -> io::Result<&'b [u8]> {
        if !self.readable {
            return Ok(&[]);
        }
        let len = match (&self.socket).read(buffer) {
            Ok(len) => len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(&[]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.readable = false;
                return Ok(&[]);
            }
            Err(error) => return Err(error),
        };
        self.at_end = len == 0;
        // A short read has emptied the socket, and saves the call that would say so.
        self.readable = len == buffer.len() || (self.peer_closed && !self.at_end);
        Ok(&buffer[..len])
    }

    /// Gives the protocol `input`, after what it left unused before.
    pub(super) fn receive(&mut self, client: &mut Client<'_>, input: &[u8]) {
        if self.unused.is_empty() {
            let used = self.session.receive(client, input);
            self.unused.extend_from_slice(&input[used..]);
        } else {
            self.unused.extend_from_slice(input);
            let used = self.session.receive(client, &self.unused);
            if used > 0 {
                self.unused = self.unused[used..].into();
            }
        }
    }

    pub(super) fn discard_input(&mut self) {
        self.unused = Vec::new();
    }

    /// Never raises SIGPIPE, which would be the host's to die of.
    pub(super) fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match slices {
            [one] => self.socket.send_with_flags(one, libc::MSG_NOSIGNAL),
            _ => self.socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL),
        }
    }

    /// For a log line.
    pub(super) fn peer(&self) -> String {
        let address = self.socket.peer_addr().ok().and_then(|address| address.as_socket());
        address.map_or_else(|| "a client".into(), |address| address.to_string())
    }
}
