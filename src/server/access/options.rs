//! The options that say who may do what.

use crate::server::options::read;
use clap::Args;
use std::io;
use std::path::{Path, PathBuf};

/// Text that is never shown, not even by `Debug`.
#[derive(Clone)]
pub struct Secret(String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Secret {
    /// The secret that `flag` gave or, failing that, `flag-file`. White space around it is dropped.
    pub fn read(given: Option<&Self>, file: Option<&Path>, flag: &str) -> io::Result<Option<String>> {
        let text = match (given, file) {
            (Some(_), Some(_)) => {
                return Err(io::Error::other(format!(
                    "give either {flag} or {flag}-file; their TMQ_* variables count too"
                )));
            }
            (Some(given), None) => given.0.clone(),
            (None, Some(file)) => read(file, &format!("{flag}-file"))?,
            (None, None) => return Ok(None),
        };
        match text.trim() {
            // Most likely a variable that was not set, which must not leave the server open.
            "" => Err(io::Error::other(format!("{flag} is empty"))),
            text => Ok(Some(text.into())),
        }
    }
}

/// Who may do what.
#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Access")]
#[non_exhaustive]
pub struct AccessOptions {
    /// A password that grants everything
    #[arg(long, env = "TMQ_PASSWORD", hide_env_values = true)]
    pub password: Option<Secret>,

    /// A file with the password
    #[arg(long, env = "TMQ_PASSWORD_FILE", value_name = "PATH")]
    pub password_file: Option<PathBuf>,

    /// Accept tokens that are signed with this secret, of at least 32 bytes
    #[arg(long, env = "TMQ_JWT_SECRET", value_name = "SECRET", hide_env_values = true)]
    pub jwt_secret: Option<Secret>,

    /// A file with that secret
    #[arg(long, env = "TMQ_JWT_SECRET_FILE", value_name = "PATH")]
    pub jwt_secret_file: Option<PathBuf>,

    /// Accept tokens that any public key in this file verifies: RSA, P-256, P-384 or Ed25519, in PEM
    #[arg(long, env = "TMQ_JWT_PUBLIC_KEY", value_name = "PATH")]
    pub jwt_public_key: Option<PathBuf>,

    /// Accept only tokens that name this audience [default: only those that name none]
    #[arg(long, env = "TMQ_JWT_AUDIENCE", value_name = "NAME")]
    pub jwt_audience: Option<String>,

    /// Let anyone subscribe to the channels that match; may be repeated
    #[arg(long, env = "TMQ_PUBLIC", value_name = "GLOB", value_delimiter = ',', value_parser = parse_glob)]
    pub public: Vec<String>,

    /// Listen beyond loopback even without credentials
    #[arg(long, env = "TMQ_NO_AUTH", num_args = 0..=1, require_equals = true, default_value = "no", hide_default_value = true,
          default_missing_value = "yes", value_name = "YES", value_parser = parse_switch, action = clap::ArgAction::Set)]
    pub no_auth: bool,
}

impl AccessOptions {
    pub(super) fn password(&self) -> io::Result<Option<String>> {
        Secret::read(self.password.as_ref(), self.password_file.as_deref(), "--password")
    }
}

pub(super) fn parse_glob(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|glob| !glob.is_empty()).map(String::from).ok_or("expected a glob such as 'news.*'")
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match &*text.trim().to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" | "" => Ok(false),
        _ => Err("expected yes or no"),
    }
}
