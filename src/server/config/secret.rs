//! Secrets, and the files that flags name.

use std::io;
use std::path::Path;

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

/// A file that `flag` names, without the byte order marks that some editors add.
pub(in crate::server) fn read(file: &Path, flag: &str) -> io::Result<String> {
    let explain =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot read {flag} {}: {error}", file.display()));
    std::fs::read_to_string(file).map(|text| text.replace('\u{feff}', "")).map_err(explain)
}
