//! The load's connections, plain or TLS, and how to take their bytes at least cost.

use crate::contenders::Running;
use crate::support::PATIENCE;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::{Domain, SockRef, Socket, Type};
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

/// What TLS 1.3 adds to a record's text, after the header.
const RECORD_OVERHEAD: usize = 17;

pub struct Link {
    pub socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
    /// For records that are only counted: the header so far, the bytes left after it, and the text that they hold.
    record: (Vec<u8>, usize, usize),
}

fn unless_dry(outcome: io::Result<usize>) -> usize {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        Ok(len @ 1..) => len,
        other => panic!("the server has closed a connection: {other:?}"),
    }
}

impl Link {
    pub fn open(server: &Running, address: SocketAddr) -> Self {
        // From several addresses, because finding a free port is slow when one has used most of them.
        static SOURCE: AtomicU8 = AtomicU8::new(0);
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 2 + SOURCE.fetch_add(1, Relaxed) % 64], 0)).into()).unwrap();
        socket.connect(&address.into()).unwrap();
        // Without lingering, so that thousands of ports are not left waiting for the next run.
        socket
            .set_tcp_nodelay(true)
            .and(socket.set_linger(Some(Duration::ZERO)))
            .and(socket.set_read_timeout(Some(PATIENCE)))
            .unwrap();
        let tls = CertificateDer::from_pem_file(server.folder.path().join("cert.pem")).ok().map(|certificate| {
            let mut roots = RootCertStore::empty();
            roots.add(certificate).unwrap();
            let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
            let config =
                builder.with_protocol_versions(&[&rustls::version::TLS13]).unwrap().with_root_certificates(roots);
            Box::new(
                ClientConnection::new(config.with_no_client_auth().into(), "localhost".try_into().unwrap()).unwrap(),
            )
        });
        Self { socket: socket.into(), tls, record: Default::default() }
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        unless_dry(match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        })
    }

    /// Sends what it can of `bytes`, and removes that.
    pub fn send(&mut self, bytes: &mut Vec<u8>) {
        match &mut self.tls {
            Some(tls) => {
                bytes.drain(..tls.writer().write(bytes).unwrap());
                while tls.wants_write() && tls.complete_io(&mut self.socket).is_ok() {}
            }
            None if bytes.is_empty() => {}
            None => drop(bytes.drain(..unless_dry(self.socket.write(bytes)))),
        }
    }

    /// Sends a request, and reads until the reply has `count` of `end`. The socket must be blocking.
    pub fn call(&mut self, request: impl Into<Vec<u8>>, end: &[u8], count: usize) {
        let (mut request, mut reply, mut buffer) = (request.into(), Vec::new(), [0; 16384]);
        while !request.is_empty() {
            self.send(&mut request);
        }
        while memchr::memmem::find_iter(&reply, end).count() < count {
            let len = self.read(&mut buffer);
            assert!(len > 0 && !buffer.starts_with(b"-"), "{}", buffer[..len].escape_ascii());
            reply.extend_from_slice(&buffer[..len]);
        }
    }

    /// Drops as many bytes as would fit in `room`, which it leaves untouched. Returns how many. Not for TLS.
    pub fn discard_into(&mut self, room: &mut [MaybeUninit<u8>]) -> usize {
        unless_dry(SockRef::from(&self.socket).recv_with_flags(room, libc::MSG_TRUNC))
    }

    /// Takes all that has arrived without copying or decrypting it, which spares the load's core. Returns how much.
    pub fn discard(&mut self, room: &mut Vec<u8>, buffer: &mut [u8]) -> usize {
        if self.tls.is_none() {
            return self.discard_into(room.spare_capacity_mut());
        }
        let ((header, left, text), mut total) = (&mut self.record, 0);
        while let len @ 1.. = unless_dry(self.socket.read(buffer)) {
            let mut rest = &buffer[..len];
            while !rest.is_empty() {
                let taken = rest.split_off(..rest.len().min(if *left > 0 { *left } else { 5 - header.len() })).unwrap();
                if *left > 0 {
                    *left -= taken.len();
                    total += if *left == 0 { *text } else { 0 };
                } else {
                    header.extend_from_slice(taken);
                    if let [_, _, _, high, low] = header[..] {
                        *left = u16::from_be_bytes([high, low]).into();
                        *text = *left - RECORD_OVERHEAD;
                        header.clear();
                    }
                }
            }
        }
        total
    }
}
