//! Backplanes as people configure them. A node works, or does not start and names the setting to change.

use crate::backplane::{await_health, history, node, push};
use crate::redis_proxy::RedisProxy;
use crate::server::*;
use crate::support::*;
use std::process::Command;

#[track_caller]
fn assert_refused(flags: &str, causes: &[&str]) -> String {
    let said = refusal(&format!("--listen 0 {flags}").split_whitespace().collect::<Vec<_>>());
    assert!(causes.iter().all(|cause| said.contains(cause)), "{flags}: {said}");
    said
}

fn redis_with(flags: &str) -> Redis {
    Redis::start_at(free_address(), flags)
}

#[test]
fn the_stream_survives_a_policy_that_evicts_keys_with_a_ttl() {
    let redis = redis_with("--maxmemory 8mb");
    let (node, mut admin) = (node(redis.address, ""), Client::connect(redis.address));
    assert_contains(node.log(), "less than twice --backplane-max-size");
    let first = push(&node, "first");
    assert_ne!(admin.call(&["TTL", "tmq:stream"]), "-1");
    admin.call(&["CONFIG", "SET", "maxmemory-policy", "volatile-ttl"]);
    eventually("the keys stop expiring", || admin.call(&["TTL", "tmq:stream"]) == "-1");
    for n in 0..400 {
        assert_eq!(admin.call(&["SET", &n.to_string(), &"x".repeat(50_000), "EX", "3600"]), "OK");
    }
    assert_lacks(admin.call(&["INFO", "stats"]), "\nevicted_keys:0\r");
    push(&node, "second");
    assert_eq!(history(&node, &first), ["second"]);
}

#[test]
fn a_policy_that_evicts_any_key_is_refused_even_if_the_backplane_comes_late() {
    let address = free_address();
    let early = node(address, "");
    let _redis = Redis::start_at(address, "--maxmemory 1gb --maxmemory-policy allkeys-lru");
    assert_refused(&format!("--backplane {address}"), &["maxmemory-policy is allkeys-lru", "noeviction"]);
    eventually("it says why", || early.log().contains("maxmemory-policy"));
    assert_eq!(early.get("/healthz").status, 503);
    Client::connect(address).call(&["CONFIG", "SET", "maxmemory", "0"]);
    await_health(&early, 200);
}

#[test]
fn in_cluster_mode_it_needs_a_hash_tag_and_the_shard_that_has_it() {
    let buses = [(); 2].map(|()| free_address().port().to_string());
    let [owner, other] = buses.each_ref().map(|bus| redis_with(&format!("--cluster-enabled yes --cluster-port {bus}")));
    let mut admins = [&owner, &other].map(|shard| Client::connect(shard.address));
    admins[0].call(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    admins[1].call(&["CLUSTER", "MEET", "127.0.0.1", &owner.address.port().to_string(), &buses[0]]);
    for admin in &mut admins {
        eventually("the cluster is up", || admin.call(&["CLUSTER", "INFO"]).contains("cluster_state:ok"));
    }
    assert_refused(&format!("--backplane {}", owner.address), &["cluster mode", "--backplane-prefix", "{tmq}"]);
    assert_refused(&format!("--backplane {}/1 --backplane-prefix {{tmq}}", owner.address), &["/DB"]);
    assert_refused(
        &format!("--backplane {} --backplane-prefix {{tmq}}", other.address),
        &[&format!("point --backplane at {}", owner.address)],
    );
    push(&node(owner.address, "--backplane-prefix {tmq}"), "x");
}

#[test]
fn each_forbidden_command_is_named_at_the_start() {
    let redis = Redis::start();
    let (mut admin, page) = (Client::connect(redis.address), std::fs::read_to_string("docs/cluster.md").unwrap());
    let rule: Vec<_> = page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap().split(' ').collect();
    let url = format!("--backplane redis://tmq:PASSWORD@{}/1", redis.address);
    // So that the backplane has the scripts already.
    push(&node(redis.address, ""), "x");
    for command in rule.iter().filter_map(|word| word.strip_prefix('+')) {
        assert_eq!(admin.call(&[&rule[..], &[&format!("-{command}")]].concat()), "OK");
        match command {
            "persist" => _ = push(&Server::start(&url), "x"),
            _ => _ = assert_refused(&url, &[command]),
        }
    }
    for command in ["INFO", "TIME", "SCRIPT", "XTRIM"] {
        let redis = redis_with(&format!("--rename-command {command} hidden"));
        assert_refused(&format!("--backplane {}", redis.address), &[command, "rename-command"]);
    }
}

fn hide_run_id(value: &mut [u8]) {
    if let Some(at) = value.windows(7).position(|window| window == b"run_id:") {
        value[at] = b'f';
    }
}

#[test]
fn a_run_id_may_be_hidden_from_clients_but_not_from_scripts() {
    let redis = Redis::start();
    let from_clients = RedisProxy::to(redis.address, |value, is_request| _ = (!is_request).then(|| hide_run_id(value)));
    assert_lacks(Client::connect(from_clients.address).call(&["INFO"]), "run_id");
    push(&node(from_clients.address, ""), "x");
    // Redis has no setting for this, so the proxy makes scripts look for a field that is not there.
    let from_scripts = RedisProxy::to(redis.address, |value, _| hide_run_id(value));
    assert_refused(&format!("--backplane {}", from_scripts.address), &["no run_id"]);
}

#[test]
fn a_backplane_that_wants_a_client_certificate_gets_one_or_says_so() {
    let (folder, stranger, port) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), free_address().port());
    let [own, untrusted] = [&folder, &stranger].map(|it| certify(it.path()).replace("--tls", "--backplane-tls"));
    let path = folder.path().display();
    let redis = redis_with(&format!(
        "--tls-port {port} --tls-cert-file {path}/cert.pem --tls-key-file {path}/key.pem --tls-ca-cert-file {path}/cert.pem"
    ));
    let serve = |flags: &str, trusted: &tempfile::TempDir| {
        let mut command = serve_briefly();
        command.args(format!("--listen 0 --backplane rediss://localhost:{port} {flags}").split_whitespace());
        command.env("SSL_CERT_FILE", trusted.path().join("cert.pem"));
        command
    };
    let said = |mut command: Command| text(&command.output().unwrap().stderr);
    for protocol in ["TLSv1.3", "TLSv1.2"] {
        assert_eq!(Client::connect(redis.address).call(&["CONFIG", "SET", "tls-protocols", protocol]), "OK");
        for (flags, trusted, cause) in [
            ("", &folder, "--backplane-tls-cert"),
            (&untrusted, &folder, "--backplane-tls-cert"),
            (&own, &stranger, "SSL_CERT_FILE"),
        ] {
            let said = said(serve(flags, trusted));
            assert!(said.starts_with("tmq: ") && said.contains(cause), "{protocol} {flags}: {said}");
        }
        let mut command = tmq();
        command.args(["serve", "--listen", "0", "--backplane", &format!("rediss://localhost:{port}")]);
        push(&Server::spawn(command.args(own.split(' ')).env("SSL_CERT_FILE", folder.path().join("cert.pem"))), "x");
    }
    assert_refused(&format!("--backplane {} {own}", redis.address), &["needs a rediss://"]);
}

#[test]
fn a_password_with_a_character_of_urls_gets_a_hint_and_works_once_it_is_encoded() {
    let redis = redis_with("--requirepass 12/se?sa#me");
    let address = redis.address;
    // The last two are valid URLs, of another host.
    for login in [":12/sesame", "default:se/sa/me", "localhost:1?sesame", "localhost:1#sesame"] {
        let said = assert_refused(&format!("--backplane redis://{login}@{address}"), &["percent-encode", "%2F"]);
        assert_lacks(&said, "sesame");
    }
    assert_refused(&format!("--backplane main --backplane-sentinel :a/b@{address}"), &["--backplane-sentinel", "%2F"]);
    push(&Server::start(&format!("--backplane redis://:12%2Fse%3Fsa%23me@{address}")), "x");
}

#[test]
fn a_refusal_says_whether_it_was_the_sentinels_or_the_masters() {
    let master = redis_with("--requirepass first");
    let sentinel = Redis::sentinel(master.address, "sentinel auth-pass Main first\nrequirepass second");
    let flags = |name: &str, of_master: &str, of_sentinel: &str| {
        let sentinels = format!(":{of_sentinel}@{},{}", sentinel.address, free_address());
        format!("--backplane redis://:{of_master}@{name} --backplane-sentinel {sentinels}")
    };
    let refuses = |flag: &str, server: &Redis| format!("{flag} {} refuses these credentials", server.address);
    assert_refused(&flags("Main", "first", "wrong"), &[&refuses("--backplane-sentinel", &sentinel)]);
    assert_refused(&flags("Main", "wrong", "second"), &[&refuses("--backplane", &master)]);
    assert_refused(&flags("Other", "first", "second"), &["no master named \"Other\""]);
    assert_refused(&format!("--backplane :second@{}", sentinel.address), &["is a Sentinel", "--backplane-sentinel"]);
    push(&Server::start(&flags("Main", "first", "second")), "x");
}
