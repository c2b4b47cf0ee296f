//! Why the backplane cannot be used, and whether waiting could change that.

use crate::server::net::explain_tls_error;
use redis::{ErrorKind, RedisError};

pub(super) struct Trouble {
    pub(super) text: String,
    /// Somebody must change a setting, so a node that meets this does not start.
    pub(super) is_lasting: bool,
}

impl Trouble {
    pub(super) fn passing(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_lasting: false }
    }

    pub(super) fn lasting(text: impl Into<String>) -> Self {
        Self { text: text.into(), is_lasting: true }
    }

    /// Says which server it is about.
    pub(super) fn at(self, flag: &str, address: impl std::fmt::Display) -> Self {
        Self { text: format!("{flag} {address} {}", self.text), ..self }
    }
}

pub(super) fn is_reset(error: &RedisError) -> bool {
    error.is_connection_dropped() && !error.is_connection_refusal()
}

impl From<RedisError> for Trouble {
    fn from(error: RedisError) -> Self {
        let text = error.to_string();
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        Self::lasting(match error.code() {
            // This comes in place of the answer to `AUTH`.
            _ if says(&["max number of clients"]) => return Self::passing(format!("is full: {text}")),
            Some("NOPERM") => format!("refuses these credentials: {text}; allow that with ACL SETUSER"),
            code if code == Some("NOAUTH") || error.kind() == ErrorKind::AuthenticationFailed => {
                format!("refuses these credentials: {text}")
            }
            Some("DENIED") => "is in protected mode; give it a password, or set protected-mode no".into(),
            Some("CROSSSLOT") => {
                "is in cluster mode; give --backplane-prefix a hash tag, such as '{tmq}', so that one shard has all its keys"
                    .into()
            }
            Some("MOVED") => {
                let shard = error.redirect_node().map_or("another", |(address, _)| address);
                format!("is in cluster mode, and another shard has the keys; point --backplane at {shard}")
            }
            _ if says(&["switch database"]) => format!("has no such database; change the /DB in the URL: {text}"),
            _ if says(&["unknown command", "unknown subcommand", "unsupported command"]) => {
                format!("lacks a command that is needed; check the address, and rename-command: {text}")
            }
            _ if says(&["CertificateRequired", "HandshakeFailure", "UnknownCA", "BadCertificate", "DecryptError"]) => {
                format!("wants a client certificate that it trusts; set --backplane-tls-cert and --backplane-tls-key: {text}")
            }
            _ if says(&["invalid peer certificate"]) => format!("is not trusted: {}", explain_tls_error(&text)),
            Some(_) => return Self::passing(format!("answers {text}")),
            None if is_reset(&error) => {
                return Self::passing(format!("closes the connection: {text}; if that lasts, check whether it needs rediss://"));
            }
            None => return Self::passing(format!("does not answer: {text}")),
        })
    }
}
