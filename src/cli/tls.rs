//! A blocking TLS connection that one thread can read while another writes.

use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::Socket;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tmq::server::explain_tls_error;

/// It is never held while waiting for the socket.
#[derive(Clone)]
struct State(Arc<Mutex<ClientConnection>>);

impl State {
    fn lock(&self) -> MutexGuard<'_, ClientConnection> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Reader(BufReader<Socket>, State);
pub(crate) struct Writer(Socket, State);

/// Trusts the system's authorities, or those in `SSL_CERT_FILE`.
pub(crate) fn connect(mut socket: Socket, host: &str) -> io::Result<(Reader, Writer)> {
    let mut roots = RootCertStore::empty();
    if roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 == 0 {
        return Err(io::Error::other("there is no authority to trust: SSL_CERT_FILE must name a PEM file with one"));
    }
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    let config = builder.with_root_certificates(roots).with_no_client_auth();
    let name = host.trim_matches(['[', ']']).to_owned().try_into().map_err(io::Error::other)?;
    let mut connection = ClientConnection::new(config.into(), name).map_err(io::Error::other)?;
    connection.complete_io(&mut socket).map_err(|error| io::Error::new(error.kind(), explain_tls_error(&error)))?;
    let state = State(Arc::new(connection.into()));
    Ok((Reader(BufReader::with_capacity(1 << 16, socket.try_clone()?), state.clone()), Writer(socket, state)))
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.1.lock().reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            let (mut encrypted, mut state) = (self.0.fill_buf()?, self.1.lock());
            let len = state.read_tls(&mut encrypted)?;
            self.0.consume(len);
            state.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (mut state, mut encrypted) = (self.1.lock(), Vec::new());
        let len = state.writer().write(bytes)?;
        while state.wants_write() {
            state.write_tls(&mut encrypted)?;
        }
        drop(state);
        self.0.write_all(&encrypted).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
