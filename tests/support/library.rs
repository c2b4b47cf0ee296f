//! Finds the `libtmq.so` that was built for a test or a benchmark.

use std::path::PathBuf;
use std::process::Command;

/// Only cargo knows where it is. `build` is the command that builds the caller, and so finds nothing to do.
pub fn library(build: &[&str]) -> PathBuf {
    let output = Command::new(env!("CARGO")).args(build).args(["--no-run", "--message-format=json"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let files = messages.flat_map(|message| message.unwrap()["filenames"].as_array().cloned().unwrap_or_default());
    let mut paths = files.map(|file| PathBuf::from(file.as_str().unwrap()));
    paths.find(|path| path.ends_with("libtmq.so")).expect("cargo has built no libtmq.so")
}
