//! TLS, with real clients. Chromium's turn is in `browser`.

use crate::server::*;
use crate::support::*;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

fn curl(server: &Server, trusted: &Path, target: &str) -> Command {
    let mut command = Command::new("curl");
    command
        .args(["-sSfN", "--noproxy", "*", "--cacert"])
        .arg(trusted)
        .arg(format!("https://{}{target}", server.http_address()));
    command
}

fn lines_of(command: &mut Command) -> (Process, impl Iterator<Item = String> + use<>) {
    let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    (process, lines)
}

#[test]
fn large_and_small_messages_reach_clients_that_pause() {
    let folder = tempfile::tempdir().unwrap();
    let (server, cert) = (Server::with_http(&certify(folder.path())), folder.path().join("cert.pem"));
    let own = |verb| {
        let mut command = tmq();
        command
            .args([verb, "a", "-s", &format!("rediss://localhost:{}", server.address.port())])
            .env("SSL_CERT_FILE", &cert);
        command
    };
    let (_redis, mut by_redis) =
        lines_of(server.redis_cli().args(["--tls", "--cacert"]).arg(&cert).args(["subscribe", "a"]));
    let (_curl, by_curl) = lines_of(&mut curl(&server, &cert, "/events?channel=a&channel=b&since=0"));
    let (_sub, mut by_sub) = lines_of(own("sub").args(["--since", "all"]));
    assert_eq!(by_redis.nth(2).unwrap(), "1");
    let sent: Vec<_> = (0..2000).map(|n| n.to_string().repeat(if n % 200 == 1 { 300_000 } else { 1 })).collect();
    let mut publisher = own("pub").stdin(Stdio::piped()).spawn().unwrap();
    publisher.stdin.take().unwrap().write_all(sent[..1999].join("\n").as_bytes()).unwrap();
    assert_eq!(publisher.wait().unwrap().code(), Some(0));
    succeed(curl(&server, &cert, "/channels/a").args(["-d", &sent[1999]]));
    let (mut by_redis, mut by_curl) = (by_redis.skip(2).step_by(3), by_curl.filter(|line| line.contains("cursor")));
    for expected in sent {
        assert_same_bytes(by_redis.next().unwrap(), &expected);
        assert_same_bytes(by_sub.next().unwrap(), &expected);
        assert_ends_with(by_curl.next().unwrap(), format!(":\"{expected}\"}}"));
    }
}

#[test]
fn sighup_reloads_the_certificate_and_keeps_it_if_the_new_one_is_bad() {
    let folder = tempfile::tempdir().unwrap();
    let (server, cert) = (Server::with_http(&certify(folder.path())), folder.path().join("cert.pem"));
    let (_open, mut stream) = lines_of(&mut curl(&server, &cert, "/events?channel=a"));
    stream.next().unwrap();
    certify(folder.path());
    let post = || curl(&server, &cert, "/channels/a").args(["-d", "x"]).output().unwrap().status.success();
    assert!(!post(), "the new certificate was in use before the signal");
    server.signal("HUP");
    eventually("it reloads", || server.log().contains("reloaded the certificate"));
    assert!(post(), "curl failed: {}", server.log());
    assert!(stream.any(|line| line == "data: x"), "the open stream ended without the message");
    std::fs::write(folder.path().join("key.pem"), "").unwrap();
    server.signal("HUP");
    eventually("it complains", || server.log().contains("reloaded nothing: --tls-key"));
    assert!(post(), "curl failed: {}", server.log());
    let mut plain = server.connect();
    plain.send("PING\r\n");
    assert_eq!(plain.reply(), "closed");
}

#[test]
fn a_key_that_is_not_the_certificates_is_refused() {
    let (one, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (one, other) = (certify(one.path()), certify(other.path()));
    let flags: Vec<_> = one.split(' ').take(2).chain(other.split(' ').skip(2)).collect();
    assert_contains(refusal(&flags), "cannot use --tls-cert with --tls-key: the key is not the certificate's");
    assert_contains(refusal(&flags[..2]), "--tls-key");
}

#[test]
fn a_certificate_of_version_1_or_of_an_unknown_authority_is_explained_at_every_end() {
    let (old, good) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (flags, trusted) = (certify(old.path()), good.path().join("cert.pem"));
    let server = Server::start(&certify(good.path()));
    // From 3.2 on, openssl makes version 1 only with `-x509v1`, which earlier releases do not know.
    let script = "openssl req -new -x509v1 -key key.pem -subj /CN=old -out cert.pem ||
                  openssl req -new -key key.pem -subj /CN=old | openssl x509 -req -signkey key.pem -out cert.pem";
    succeed(Command::new("sh").args(["-c", script]).current_dir(&old));
    assert_contains(refusal(&flags.split(' ').collect::<Vec<_>>()), "X.509 version 1");

    let (port, folder) = (free_address().port(), old.path().display());
    let _redis = Redis::start_at(
        free_address(),
        &format!(
            "--tls-port {port} --tls-auth-clients no --tls-cert-file {folder}/cert.pem --tls-key-file {folder}/key.pem"
        ),
    );
    for (port, trusted, cause) in
        [(port, trusted, "X.509 version 1"), (server.address.port(), old.path().join("cert.pem"), "set SSL_CERT_FILE")]
    {
        let url = format!("rediss://localhost:{port}");
        let published = tmq().args(["pub", "a", "x", "-s", &url]).env("SSL_CERT_FILE", &trusted).output().unwrap();
        assert!(text(&published.stderr).contains(cause), "{published:?}");
    }
}
