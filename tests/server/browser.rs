//! Real Chromium. The script starts its own servers, because it restarts them.

use crate::server::succeed;
use std::process::Command;

#[test]
fn chromium() {
    succeed(Command::new("node").args(["--test", "tests/clients/browser.js"]).env("TMQ", env!("CARGO_BIN_EXE_tmq")));
}
