//! Listeners, `CLIENT` and `INFO`.

use crate::server::*;
use crate::support::*;

fn field(line: &str, name: &str) -> String {
    line.split_whitespace().find_map(|pair| pair.strip_prefix(name)).unwrap().into()
}

#[test]
fn replies_in_resp3_keep_their_order() {
    let server = Server::start("--threads 2");
    let mut connection = server.connect();
    connection.send("HELLO 3\r\nPING\r\nSUBSCRIBE a b\r\nPING\r\nPSUBSCRIBE p*\r\nPING\r\nPUBLISH a x\r\n");
    assert_contains(connection.reply(), "proto 3");
    let expected =
        ["PONG", "[subscribe a 1]", "[subscribe b 2]", "PONG", "[psubscribe p* 3]", "PONG", "1", "[message a x]"];
    assert_eq!(expected.map(|_| connection.reply()), expected);
}

#[test]
fn a_unix_socket_and_ipv6_serve_the_same_channels() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tmq.sock").display().to_string();
    for _ in ["a new socket", "the socket of a server that was killed"] {
        let server = Server::spawn(tmq().args(["serve", "--listen", "[::1]:0", "--unix", &path]));
        let mut subscriber = server.subscriber("a");
        let output = std::process::Command::new("redis-cli").args(["-s", &path, "publish", "a", "x"]).output().unwrap();
        assert_eq!((text(&output.stdout), subscriber.reply()), ("1\n".into(), "[message a x]".into()));
        assert_contains(text(&tmq().args(["serve", "--unix", &path]).output().unwrap().stderr), "--unix");
    }
    let precious = folder.path().join("notes");
    std::fs::write(&precious, "kept").unwrap();
    assert!(
        !tmq().args(["serve", "--unix"]).arg(&precious).output().unwrap().status.success(),
        "the server took a plain file for its socket"
    );
    assert_eq!(std::fs::read(precious).unwrap(), b"kept");
}

#[test]
fn a_unix_socket_admits_other_users_by_its_mode_and_under_the_shipped_unit() {
    use std::io::Write;
    use std::os::unix::{fs::MetadataExt, fs::PermissionsExt, process::CommandExt};
    use std::process::Command;
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
    let (path, unit) = (folder.path().join("tmq.sock"), std::fs::read_to_string("deploy/tmq.service").unwrap());
    let of_the_unit = unit.lines().find_map(|line| line.strip_prefix("UMask=")).unwrap();
    for (umask, given, mode) in [
        ("022", None, 0o755),
        ("077", Some("666"), 0o666),
        (of_the_unit, None, 0o666),
        (of_the_unit, Some("0660\n"), 0o660),
    ] {
        let script = format!("umask {umask}; exec $0 serve --listen 0");
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_tmq")]).env("TMQ_UNIX", &path);
        let _server = Server::spawn(command.envs(given.map(|mode| ("TMQ_UNIX_MODE", mode))));
        let file = path.metadata().unwrap();
        assert_eq!(file.mode() & 0o777, mode);
        let (mut client, is_root) = (Command::new("redis-cli"), file.uid() == 0);
        if is_root {
            client.uid(65534).gid(65534);
        } else {
            // Not `eprintln`, whose output is hidden when a test passes.
            writeln!(std::io::stderr(), "NOT TESTED without root: another user at a socket of mode {mode:o}").unwrap();
        }
        let reply = client.arg("-s").arg(&path).arg("ping").output().unwrap().stdout;
        assert_eq!(reply == b"PONG\n", !is_root || mode == 0o666, "{mode:o}");
    }
}

#[test]
fn client_list_shows_lag_and_client_kill_reaches_every_thread() {
    let server = Server::start("--threads 3");
    let mut stalled: Vec<_> = (0..3).map(|_| server.subscriber("a")).collect();
    let mut admin = server.connect();
    admin.call(&["CLIENT", "SETNAME", "admin"]);
    // Few enough that the subscribers keep them as frames.
    (0..6).for_each(|_| _ = admin.call(&["PUBLISH", "a", &"x".repeat(1 << 20)]));
    eventually("the lag shows", || {
        let list = admin.call(&["CLIENT", "LIST", "TYPE", "pubsub"]);
        list.lines().filter(|line| (3 << 20..7 << 20).contains(&field(line, "lag=").parse().unwrap())).count() == 3
    });
    let list = admin.call(&["CLIENT", "LIST"]);
    let lines: Vec<_> = list.lines().collect();
    assert_eq!(
        ["name=", "flags=", "cmd=", "lag="].map(|name| field(lines[3], name)),
        ["admin", "N", "client|list", "0"]
    );
    assert_eq!(
        [field(lines[0], "addr="), field(lines[0], "sub=")],
        [stalled[0].0.get_ref().local_addr().unwrap().to_string(), "1".into()]
    );
    assert_eq!(admin.call(&["CLIENT", "KILL", &field(lines[0], "addr=")]), "OK");
    assert_eq!(admin.call(&["CLIENT", "KILL", "ID", &field(lines[1], "id=")]), "1");
    assert_eq!(admin.call(&["PUBSUB", "NUMSUB", "a"]), "[a 1]");
    assert_eq!(admin.call(&["CLIENT", "KILL", "USER", "default"]), "1");
    stalled.iter_mut().for_each(|client| assert_less(std::iter::from_fn(|| client.frame()).count(), 6));
    assert_eq!(
        (admin.call(&["CLIENT", "KILL", "TYPE", "normal", "SKIPME", "no"]), admin.reply()),
        ("1".into(), "closed".into())
    );
}

#[test]
fn threads_that_list_clients_at_once_do_not_wait_for_each_other() {
    let server = Server::start("--threads 4");
    let mut clients: Vec<_> = (0..4).map(|_| server.connect()).collect();
    clients.iter_mut().for_each(|client| _ = client.call(&["PING"]));
    clients.iter_mut().for_each(|client| client.send("CLIENT LIST\r\n".repeat(200)));
    clients.iter_mut().for_each(|client| (0..200).for_each(|_| assert_eq!(client.reply().lines().count(), 4)));
}

#[test]
fn client_list_and_client_kill_reach_every_thread_from_a_transaction() {
    let server = Server::start("--threads 3");
    let mut subscribers: Vec<_> = (0..6).map(|_| server.subscriber("a")).collect();
    let mut admin = server.connect();
    admin.send(
        "MULTI\r\nECHO first\r\nCLIENT LIST TYPE pubsub\r\nCLIENT KILL TYPE pubsub\r\nECHO last\r\nEXEC\r\nPING\r\n",
    );
    assert_eq!([(); 5].map(|()| admin.reply()), ["OK", "QUEUED", "QUEUED", "QUEUED", "QUEUED"]);
    let reply = admin.frame().unwrap();
    let [first, list, killed, last] = reply.items() else { panic!("{reply}") };
    assert_eq!([first, killed, last].map(Frame::to_string), ["first", "6", "last"]);
    assert_eq!(list.to_string().lines().count(), 6, "{list}");
    assert_eq!(admin.reply(), "PONG");
    subscribers.iter_mut().for_each(|client| assert_eq!(client.reply(), "closed"));
}

#[test]
fn a_loop_serves_its_clients_while_a_list_of_clients_waits_for_another_loop() {
    use std::sync::{Mutex, mpsc};
    let engine = engine();
    let flags = ["--listen=0", "--http=0", "--threads=2"].map(String::from);
    let server = tmq::server::Server::start(&engine, tmq::server::Options::from_flags(&flags).unwrap()).unwrap();
    let [redis, http] = *server.addresses() else { panic!("{:?}", server.addresses()) };
    // A callback runs on the loop of the client that publishes. It reports that thread, and can hold it up.
    let ((report, threads), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let callback = move |event: tmq::Event<'_>| {
        report.send(std::thread::current().id()).unwrap();
        if describe(event) == "hold" {
            _ = released.lock().unwrap().recv_timeout(2 * PATIENCE);
        }
    };
    let _probe = engine.subscribe("probe", tmq::NOW, callback).unwrap();
    let place = |n| {
        let mut client = Client::connect(if n < 16 { redis } else { http });
        match n {
            ..16 => assert_eq!(client.call(&["PUBLISH", "probe", ""]), "1"),
            _ => assert_eq!(client.http("POST", "/channels/probe", "", b"").status, 200),
        }
        (threads.recv_timeout(PATIENCE).unwrap(), client)
    };
    let mut clients: Vec<_> = (0..32).map(place).collect();
    let (held, mut holder) = clients.remove(0);
    let mut free: Vec<_> = clients.into_iter().filter(|it| it.0 != held).map(|it| it.1).collect();
    let mut web = free.pop().unwrap();
    let [lister, transaction, bystander, ..] = &mut free[..] else { panic!("{} on the other loop", free.len()) };
    holder.send(publish("probe", b"hold"));
    assert_eq!(threads.recv_timeout(PATIENCE), Ok(held));
    lister.send("CLIENT LIST\r\n");
    transaction.send("MULTI\r\nCLIENT KILL ID 1000000\r\nEXEC\r\n");
    web.send(crate::web::http_request("GET", "/stats", "", b""));
    (0..100).for_each(|_| assert_eq!(bystander.call(&["PING"]), "PONG"));
    drop(release);
    let list = lister.reply();
    assert!(list.contains(&format!(" addr={} ", holder.0.get_ref().local_addr().unwrap())), "{list}");
    assert_eq!([(); 3].map(|()| transaction.reply()), ["OK", "QUEUED", "[0]"]);
    assert_eq!(web.response().status, 200);
}

#[test]
fn info_is_true() {
    let server = Server::start("--threads 2 --max-memory 1mb --max-lag 1mb");
    let (_first, _second, mut client) = (server.subscriber("a"), server.subscriber("a"), server.connect());
    client.call(&["PUBLISH", "a", "x"]);
    let expected = [
        "connected_clients:3",
        "pubsub_clients:2",
        "pubsub_channels:1",
        "pubsub_patterns:0",
        "total_connections_received:3",
        "maxmemory:1048576",
        "tmq_pushed:1",
        "loading:0",
        "role:master",
        &format!("tcp_port:{}", server.address.port()),
    ];
    eventually("the figures settle", || {
        let info = client.call(&["INFO", "ALL"]);
        expected.iter().all(|line| info.contains(&format!("\n{line}\r\n")))
    });
    while client.call(&["PUBLISH", "a", &"x".repeat(10_000)]) != "0" {}
    eventually("both are counted", || {
        client.call(&["INFO", "stats"]).contains("client_output_buffer_limit_disconnections:2\r\n")
    });
}

#[test]
fn connections_have_a_keepalive_timer() {
    let server = Server::start("");
    let client = server.subscriber("a");
    let ports =
        format!(":{:04X} 0100007F:{:04X} ", server.address.port(), client.0.get_ref().local_addr().unwrap().port());
    eventually("the kernel shows it", || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets
            .lines()
            .filter(|line| line.contains(&ports))
            .any(|line| line.split_whitespace().nth(5).unwrap().starts_with("02:"))
    });
}

#[test]
fn a_publisher_that_vanishes_without_reading_is_still_heard() {
    let server = Server::start("--threads 1");
    let mut subscriber = server.subscriber("a");
    for n in 0..300 {
        server.connect().send([b"PING\r\n".into(), publish("a", &numbered(0, n, 100))].concat());
        assert_eq!(checked(&subscriber.payload()).1, n);
    }
}
