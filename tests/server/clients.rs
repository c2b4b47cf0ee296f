//! Real clients, doing real work. `scripts/install-tools` fetches them.

use crate::server::*;
use crate::support::*;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

fn run_against_a_server(program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> String {
    let server = Server::start("--threads 2");
    succeed(Command::new("timeout").arg("60").arg(program).args(arguments).arg(server.address.port().to_string()))
}

#[test]
fn redis_py() {
    run_against_a_server(tool("python/bin/python"), &["tests/clients/redis_py.py"]);
}

#[test]
fn node_redis_and_ioredis() {
    run_against_a_server("node", &["tests/clients/node_redis.js"]);
}

#[test]
fn two_socket_io_servers() {
    run_against_a_server("node", &["tests/clients/socket_io.js"]);
}

#[test]
fn hiredis() {
    let program = format!("{}/hiredis", env!("CARGO_TARGET_TMPDIR"));
    succeed(Command::new("cc").args([
        "-Wall",
        "-Wextra",
        "-Werror",
        "tests/clients/hiredis.c",
        "-lhiredis",
        "-o",
        &program,
    ]));
    run_against_a_server(program, &[]);
}

/// Every reply but the last must be a success. The last must name `CLUSTER`, or rueidis does not fall back to one server.
#[test]
fn the_commands_with_which_rueidis_connects() {
    let server = Server::start("");
    let mut client = server.connect();
    client.send("HELLO 3\r\nCLIENT TRACKING ON OPTIN\r\nCLIENT SETINFO LIB-NAME rueidis\r\nCLUSTER SLOTS\r\n");
    let [hello, tracking, named, cluster] = [(); 4].map(|()| client.reply());
    assert!(hello.contains("proto 3") && tracking == "OK" && named == "OK", "{tracking}");
    assert_starts_with(&cluster, "-ERR unknown command 'CLUSTER'");
    assert_eq!(client.call(&["CLIENT", "TRACKING", "on", "PREFIX", "a:", "BCAST"]), "OK");
}

#[test]
fn redis_benchmark() {
    let server = Server::start("--threads 2");
    let (mut subscriber, port) = (server.subscriber("a"), server.address.port().to_string());
    let printed = succeed(
        Command::new("redis-benchmark").args(["-p", &port, "-q", "-n", "20000", "-P", "10", "publish", "a", "x"]),
    );
    assert!(printed.contains("requests per second") && !printed.contains("WARN"), "{printed}");
    (0..20_000).for_each(|_| assert_eq!(subscriber.payload(), b"x"));
}

#[test]
fn the_loops_in_the_docs_survive_dropped_connections() {
    let page = std::fs::read_to_string("docs/replay.md").unwrap();
    for (language, program, flags) in
        [("python", tool("python/bin/python"), ["-u", "-c"]), ("js", "node".into(), ["--input-type=module", "-e"])]
    {
        let server = Server::start("--threads 2");
        let code = page.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0;
        let code = code.replace("6379", &server.address.port().to_string());
        let mut child = Command::new(program)
            .args(flags)
            .arg(code)
            .current_dir("tests/clients")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut printed = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut client = server.connect();
        for round in 0..3 {
            eventually("it waits", || client.call(&["PUBSUB", "NUMSUB", "news"]) == "[news 1]");
            assert_eq!(client.call(&["CLIENT", "KILL", "TYPE", "normal"]), "1");
            let sent: Vec<_> = (0..50).map(|n| format!("{round}.{n}")).collect();
            sent.iter().for_each(|message| _ = client.call(&["PUBLISH", "news", message]));
            assert!(printed.by_ref().take(50).eq(sent), "{language}");
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
}
