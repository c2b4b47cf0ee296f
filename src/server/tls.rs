//! TLS, for the server's end.

use super::options::read;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};
use std::io::{self, IoSlice, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

/// The most that is encrypted for one write. A connection that stalls keeps this much of its own.
const MAX_ENCRYPTED: usize = 128 << 10;

pub(super) struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    config: RwLock<Arc<ServerConfig>>,
}

fn load(chain: &Path, key: &Path) -> io::Result<Arc<ServerConfig>> {
    let unusable = |flag: &str, file: &Path, what: &str| {
        io::Error::other(format!("{flag} {} has no {what} in PEM", file.display()))
    };
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read(chain, "--tls-cert")?.as_bytes()).collect();
    let certificates =
        certificates.ok().filter(|all| !all.is_empty()).ok_or_else(|| unusable("--tls-cert", chain, "certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(read(key, "--tls-key")?.as_bytes())
        .map_err(|_| unusable("--tls-key", key, "unencrypted private key"))?;
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // Fan-out encrypts each byte for each subscriber, and this cipher is the fastest.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, key))
        .map_err(|error| io::Error::other(format!("cannot use --tls-cert with --tls-key: {error}")))?;
    config.ignore_client_order = true;
    Ok(config.into())
}

impl Certificate {
    pub(super) fn load(chain: &Path, key: &Path) -> io::Result<Self> {
        Ok(Self { config: load(chain, key)?.into(), chain: chain.into(), key: key.into() })
    }

    pub(super) fn reload(&self) -> io::Result<()> {
        let config = load(&self.chain, &self.key)?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config;
        Ok(())
    }

    pub(super) fn begin(&self) -> io::Result<Box<Tls>> {
        let config = Arc::clone(&self.config.read().unwrap_or_else(PoisonError::into_inner));
        let mut state = ServerConnection::new(config).map_err(io::Error::other)?;
        state.set_buffer_limit(Some(MAX_ENCRYPTED));
        Ok(Box::new(Tls { state, has_ended: false, last_write: 0 }))
    }
}

pub(super) struct Tls {
    state: ServerConnection,
    /// No more input will come, whatever the socket says.
    pub(super) has_ended: bool,
    last_write: usize,
}

impl Tls {
    /// Fills `buffer`, unless the socket runs dry.
    pub(super) fn read(&mut self, socket: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() && !self.has_ended {
            match self.state.reader().read(&mut buffer[filled..]) {
                Ok(len @ 1..) => filled += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => match self.state.read_tls(socket) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        return (filled > 0).then_some(filled).ok_or(error);
                    }
                    Err(_) => self.has_ended = true,
                    Ok(_) => self.decrypt(),
                },
                _ => self.has_ended = true,
            }
        }
        Ok(filled)
    }

    fn decrypt(&mut self) {
        if let Err(error) = self.state.process_new_packets() {
            log_limited!(Info, "a client's TLS failed: {error}");
            self.has_ended = true;
        }
    }

    /// At least as many bytes as it has yet to send.
    pub(super) fn unsent(&self) -> usize {
        if self.state.wants_write() { self.last_write + 1 } else { 0 }
    }

    pub(super) fn encrypt(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.state.writer().write_vectored(slices).inspect(|&len| self.last_write = len)
    }

    pub(super) fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.state.wants_write() {
            self.state.write_tls(socket)?;
        }
        Ok(())
    }

    pub(super) fn say_goodbye(&mut self) {
        self.state.send_close_notify();
    }
}
