//! TLS for the server's end, and what its errors mean at either end.

use crate::server::config::read;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};
use std::io::{self, IoSlice, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

/// The most that is encrypted for one write. A connection that stalls keeps this much of its own.
const MAX_ENCRYPTED: usize = 128 << 10;

pub(crate) struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    config: RwLock<Arc<ServerConfig>>,
}

const WRONG_AUTHORITY: &str = "the server's certificate is not signed by the trusted authority of that name; set SSL_CERT_FILE to the one that signed it";

/// What rustls calls the errors that people meet, and what to do about each.
const EXPLANATIONS: &[(&str, &str)] = &[
    (
        "UnsupportedCertVersion",
        "the certificate is of X.509 version 1, and TLS here needs version 3; \
         issue it again with an extension, such as subjectAltName",
    ),
    ("KeyMismatch", "the key is not the certificate's; in a chain, the certificate for this key comes first"),
    ("failed to parse private key", "the key must be RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519"),
    ("BadEncoding", "the certificate is damaged"),
    ("UnsupportedCriticalExtension", "the certificate has a critical extension that is not supported"),
    ("CaUsedAsEndEntity", "the server's certificate is an authority's; make it with basicConstraints=CA:FALSE"),
    (
        "UnknownIssuer",
        "the server's certificate is from an unknown authority; set SSL_CERT_FILE to that authority's PEM file",
    ),
    ("BadSignature", WRONG_AUTHORITY),
    ("UnsupportedSignatureAlgorithmForPublicKey", WRONG_AUTHORITY),
    (
        "UnsupportedSignatureAlgorithm",
        "the server's certificate is signed with an unsupported algorithm, such as SHA-1",
    ),
    ("CertificateRequired", "the server wants a client certificate"),
];

/// The text of an error that may have come from rustls, in words that say what to do.
pub fn explain_tls_error(error: &dyn std::fmt::Display) -> String {
    // By its text, because rustls hides some causes in an opaque type, and other libraries wrap it again.
    let text = error.to_string();
    EXPLANATIONS.iter().find(|(name, _)| text.contains(name)).map_or(text, |(_, words)| (*words).into())
}

/// Reads a certificate chain and its key, which the flags `PREFIX-cert` and `PREFIX-key` name.
pub(crate) fn read_certified_key(chain: &Path, key: &Path, prefix: &str) -> io::Result<CertifiedKey> {
    let (chain_flag, key_flag) = (format!("{prefix}-cert"), format!("{prefix}-key"));
    let unusable = |flag: &str, file: &Path, what: &str| {
        io::Error::other(format!("{flag} {} has no {what} in PEM", file.display()))
    };
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read(chain, &chain_flag)?.as_bytes()).collect();
    let certificates =
        certificates.ok().filter(|all| !all.is_empty()).ok_or_else(|| unusable(&chain_flag, chain, "certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(read(key, &key_flag)?.as_bytes())
        .map_err(|_| unusable(&key_flag, key, "unencrypted private key"))?;
    CertifiedKey::from_der(certificates, key, &default_provider()).map_err(|error| {
        io::Error::other(format!("cannot use {chain_flag} with {key_flag}: {}", explain_tls_error(&error)))
    })
}

fn load(chain: &Path, key: &Path) -> io::Result<Arc<ServerConfig>> {
    let (certified, mut provider) = (read_certified_key(chain, key, "--tls")?, default_provider());
    // Fan-out encrypts each byte for each subscriber, and this cipher is the fastest.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
    config.ignore_client_order = true;
    Ok(config.into())
}

impl Certificate {
    pub(crate) fn load(chain: &Path, key: &Path) -> io::Result<Self> {
        Ok(Self { config: load(chain, key)?.into(), chain: chain.into(), key: key.into() })
    }

    pub(crate) fn reload(&self) -> io::Result<()> {
        let config = load(&self.chain, &self.key)?;
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config;
        Ok(())
    }

    pub(crate) fn begin(&self) -> io::Result<Box<Tls>> {
        let config = Arc::clone(&self.config.read().unwrap_or_else(PoisonError::into_inner));
        let mut state = ServerConnection::new(config).map_err(io::Error::other)?;
        state.set_buffer_limit(Some(MAX_ENCRYPTED));
        Ok(Box::new(Tls { state, has_ended: false, last_write: 0 }))
    }
}

pub(crate) struct Tls {
    state: ServerConnection,
    /// No more input will come, whatever the socket says.
    pub(crate) has_ended: bool,
    last_write: usize,
}

impl Tls {
    /// Fills `buffer`, unless the socket runs dry.
    pub(crate) fn read(&mut self, socket: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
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
    pub(crate) fn unsent(&self) -> usize {
        if self.state.wants_write() { self.last_write + 1 } else { 0 }
    }

    pub(crate) fn encrypt(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.state.writer().write_vectored(slices).inspect(|&len| self.last_write = len)
    }

    pub(crate) fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.state.wants_write() {
            self.state.write_tls(socket)?;
        }
        Ok(())
    }

    pub(crate) fn say_goodbye(&mut self) {
        self.state.send_close_notify();
    }
}
