//! Real browsers, proxies and clients of Server-Sent Events. The scripts start their own servers.

use crate::server::succeed;
use std::process::Command;

/// Runs a script in namespaces of its own, where loopback is the only network and no process outlives it.
fn isolated(arguments: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-c", r#"ip link set lo up && timeout 300 node "$@""#, "sh"]).args(arguments);
    succeed(command.env("TMQ", env!("CARGO_BIN_EXE_tmq")).env("TMPDIR", folder.path()));
}

fn resume_test(platform: &str) {
    isolated(&["tests/clients/resume/main.js", platform]);
}

#[test]
fn the_module_the_console_and_other_sites_in_chromium() {
    isolated(&["--test", "tests/clients/browser.js"]);
}

#[test]
fn clients_resume_in_chromium() {
    resume_test("chromium");
}

#[test]
fn clients_resume_in_firefox() {
    resume_test("firefox");
}

#[test]
fn clients_resume_in_webkit() {
    resume_test("webkit");
}

#[test]
fn clients_resume_in_node() {
    resume_test("node");
}

#[test]
fn clients_resume_in_python() {
    resume_test("python");
}
