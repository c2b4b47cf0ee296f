//! Passwords, tokens and public channels, through every protocol.

use crate::server::*;
use crate::support::*;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::{Value, json};
use std::io::{BufRead, Write};
use std::process::Command;

const SECRET: &str = "0123456789abcdef0123456789abcdef";

fn guarded(flags: &str) -> Server {
    Server::with_http(&format!("--threads 2 --janus 0 --password sesame --jwt-secret {SECRET} {flags}"))
}

fn token(flags: &str) -> String {
    succeed(tmq().arg("token").args(flags.split(' ')).env("TMQ_JWT_SECRET", SECRET)).trim().into()
}

/// Signed by openssl, so that it owes nothing to our own code.
fn foreign_token(algorithm: &str, secret: &str, claims: Value) -> String {
    let signed =
        [json!({ "alg": algorithm }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let script = r#"printf %s "$0" | openssl dgst -binary -sha256 -hmac "$1""#;
    let signature = Command::new("sh").args(["-c", script, &signed, secret]).output().unwrap().stdout;
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

fn logged_in(server: &Server, proof: &str) -> Client {
    let mut client = server.connect();
    assert!(proof.is_empty() || client.call(&["AUTH", proof]) == "OK");
    client
}

/// Whether each way to publish to `channel` works with `proof`, and whether each way to read it does.
fn attempts(server: &Server, proof: &str, channel: &str) -> (Vec<bool>, Vec<bool>) {
    let redis = |words: &[&str]| {
        let reply = logged_in(server, proof).call(words);
        assert!(!reply.starts_with("-ERR"), "{reply}");
        !reply.starts_with('-')
    };
    let bearer = if proof.is_empty() { String::new() } else { format!("authorization: bearer {proof}\r\n") };
    let query = if proof.is_empty() { String::new() } else { format!("token={proof}") };
    let passed = |status: u64| {
        assert!([200, if proof.is_empty() { 401 } else { 403 }].contains(&status), "{status}");
        status == 200
    };
    let http =
        |method, target: String, headers: &str| passed(server.web().http(method, &target, headers, b"").status.into());
    let socket = |request| passed(server.web().websocket(&query).call(request)["status"].as_u64().unwrap_or(200));
    let mut transaction = logged_in(server, proof);
    let executed = [&["MULTI"][..], &["PUBLISH", channel, "x"], &["EXEC"]].map(|words| transaction.call(words));
    let publishes = vec![
        redis(&["PUBLISH", channel, "x"]),
        redis(&["SPUBLISH", channel, "x"]),
        redis(&["TMQ.PUSH", channel, "x"]),
        !executed[2].contains('-'),
        http("POST", format!("/channels/{channel}"), &bearer),
        socket(json!({ "type": "publish", "channel": channel, "data": "x", "id": 1 })),
    ];
    let reads = vec![
        redis(&["SUBSCRIBE", channel]),
        redis(&["SSUBSCRIBE", channel]),
        redis(&["PSUBSCRIBE", &format!("{channel}*")]),
        redis(&["TMQ.POLL", channel, "0"]),
        redis(&["TMQ.NOW", channel]),
        redis(&["PUBSUB", "NUMSUB", channel]),
        http("GET", format!("/channels/{channel}"), &bearer),
        http("GET", format!("/events?channel={channel}&since=0&{query}"), ""),
        http("GET", format!("/events?pattern={channel}&{query}"), ""),
        socket(json!({ "type": "subscribe", "channel": channel })),
        socket(json!({ "type": "subscribe", "channel": channel, "since": "0" })),
        socket(json!({ "type": "subscribe", "pattern": channel })),
    ];
    (publishes, reads)
}

#[test]
fn every_protocol_gives_the_same_rights() {
    let (server, limited) = (guarded("--public open.*"), token("--publish in.* --subscribe out.*"));
    for (proof, channel, may_publish, may_read) in [
        ("", "open.1", false, true),
        ("", "out.1", false, false),
        (&limited, "open.1", false, true),
        (&limited, "in.1", true, false),
        (&limited, "out.1", false, true),
        (&limited, "other", false, false),
        ("sesame", "other", true, true),
    ] {
        let (publishes, reads) = attempts(&server, proof, channel);
        assert!(publishes.iter().all(|&did| did == may_publish), "{proof} {channel} {publishes:?}");
        assert!(reads.iter().all(|&did| did == may_read), "{proof} {channel} {reads:?}");
    }
    let janus = |frames: &str| {
        let mut client = Client::connect(server.address_of("janus"));
        client.0.skip_until(1).unwrap();
        client.send(frames);
        !client.is_closed()
    };
    assert!(
        janus("{\"action\":\"subscribe\",\"data\":\"open.1\"}\0")
            && !janus("{\"action\":\"subscribe\",\"data\":\"out.1\"}\0")
    );
    janus("PUBLISH\0{\"topic\":\"open.1\"}");
    assert_eq!(server.get("/channels/open.1").json()["messages"], json!([]));
}

#[test]
fn nothing_beyond_a_clients_rights_is_revealed() {
    let (server, limited) = (guarded(""), token("--subscribe out.*"));
    let mut others = logged_in(&server, "sesame");
    others.call(&["PUBLISH", "secret", "x"]);
    others.call(&["SUBSCRIBE", "secret", "out.1"]);
    let mut client = logged_in(&server, &limited);
    for words in
        [&["PSUBSCRIBE", "*"][..], &["PSUBSCRIBE", "out?*"], &["PSUBSCRIBE", "out[.x]*"], &["PUBSUB", "NUMPAT"]]
    {
        assert!(client.call(words).starts_with("-NOPERM"), "{words:?}");
    }
    assert_eq!(client.call(&["PUBSUB", "CHANNELS"]), "[out.1]");
    assert_eq!(
        (client.call(&["CLIENT", "LIST"]).lines().count(), client.call(&["CLIENT", "KILL", "TYPE", "pubsub"])),
        (1, "0".into())
    );
    let info = client.call(&["INFO", "all"]);
    assert!(info.contains("redis_version") && !info.contains("clients") && !info.contains("channels"));
    for path in ["/stats", "/metrics"] {
        server.get(path).is_error(401, "token");
        server.get(&format!("{path}?token={limited}")).is_error(403, path);
    }
    let stats = server.get(&format!("/stats?token={}", token("--admin"))).json();
    assert!(stats["channels"] == json!([]) && stats["figures"]["refusals_total"] == 8, "{stats}");
    assert_eq!(server.get("/healthz").status, 200);
    assert!(
        logged_in(&server, &token("--subscribe user.a,other.*")).call(&["SUBSCRIBE", "other.1"]).starts_with("-NOPERM")
    );
}

#[test]
fn rights_do_not_outlive_their_credentials_on_a_connection() {
    let server = guarded("");
    let mut web = server.web();
    assert_eq!(web.http("POST", "/channels/a", "Authorization: Bearer sesame\r\n", b"").status, 200);
    web.http("POST", "/channels/a", "", b"").is_error(401, "publish");
    let mut client = server.connect();
    assert!(client.call(&["HELLO", "3"]).starts_with("-NOAUTH HELLO must be called"));
    assert_eq!(client.call(&["PING"]), "-NOAUTH Authentication required.");
    assert!(client.call(&["HELLO", "3", "AUTH", "default", "sesame"]).contains("proto 3"));
    client.call(&["SUBSCRIBE", "a"]);
    assert!(client.call(&["AUTH", &token("--subscribe b")]).starts_with("-NOPERM"));
    assert_eq!(
        (client.call(&["RESET"]), client.call(&["PING"])),
        ("RESET".into(), "-NOAUTH Authentication required.".into())
    );
    (0..10).for_each(|_| assert!(client.call(&["AUTH", "sesam"]).starts_with("-WRONGPASS")));
    assert!(client.is_closed() && !server.log().contains("sesam"));
}

#[test]
fn a_connection_ends_when_its_token_does() {
    let server = guarded("");
    let brief = token("--subscribe a --expires 3s");
    let (mut redis, mut renewed, mut poll) = (logged_in(&server, &brief), logged_in(&server, &brief), server.web());
    let (mut stream, mut socket) = (
        server.web().events(&format!("channel=a&token={brief}"), ""),
        server.web().websocket(&format!("token={brief}")),
    );
    assert_eq!(renewed.call(&["AUTH", &token("--subscribe a")]), "OK");
    redis.call(&["SUBSCRIBE", "a"]);
    poll.http("GET", &format!("/channels/a?wait=3600&token={brief}"), "", b"").is_error(401, "expired");
    assert!(socket.close_code() == 1008 && stream.client.is_closed() && redis.is_closed());
    assert_eq!(server.connect().call(&["AUTH", &brief]), "-NOAUTH the token has expired");
    assert_eq!(renewed.call(&["PING"]), "PONG");
}

#[test]
fn only_tokens_that_are_ours_and_in_force_are_taken() {
    let (server, never) = (guarded(""), 99_999_999_999u64);
    let status = |token: String| server.get(&format!("/channels/a?token={token}"));
    assert_eq!(
        status(foreign_token("HS256", SECRET, json!({ "exp": never as f64 + 0.5, "subscribe": ["a"], "sub": "x" })))
            .status,
        200
    );
    for (algorithm, secret, claims, cause) in [
        ("HS256", "another", json!({ "exp": never, "subscribe": ["a"] }), "wrong"),
        ("none", SECRET, json!({ "exp": never, "subscribe": ["a"] }), "wrong"),
        ("RS256", SECRET, json!({ "exp": never, "subscribe": ["a"] }), "wrong"),
        ("HS256", SECRET, json!({ "subscribe": ["a"] }), "exp"),
        ("HS256", SECRET, json!({ "exp": never, "subscribe": "a" }), "lists"),
        ("HS256", SECRET, json!({ "exp": 1, "subscribe": ["a"] }), "expired"),
        ("HS256", SECRET, json!({ "exp": never, "nbf": never, "subscribe": ["a"] }), "yet"),
        ("HS256", SECRET, json!({ "exp": never, "aud": "other", "subscribe": ["a"] }), "audience"),
    ] {
        status(foreign_token(algorithm, secret, claims)).is_error(401, cause);
    }
}

#[test]
fn each_kind_of_public_key_verifies_its_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let [private, public] = ["private", "public"].map(|name| folder.path().join(name).display().to_string());
    for kind in ["RSA", "EC -pkeyopt ec_paramgen_curve:P-256", "EC -pkeyopt ec_paramgen_curve:P-384", "ED25519"] {
        succeed(Command::new("openssl").args(["genpkey", "-out", &private, "-algorithm"]).args(kind.split(' ')));
        succeed(Command::new("openssl").args(["pkey", "-pubout", "-in", &private, "-out", &public]));
        let server = Server::with_http(&format!("--jwt-public-key {public} --jwt-audience tmq"));
        let status = |token: String| server.get(&format!("/channels/a?token={token}")).status;
        assert_eq!(status(token(&format!("--subscribe a --audience tmq --jwt-private-key {private}"))), 200, "{kind}");
        assert_eq!(status(token(&format!("--subscribe a --jwt-private-key {private}"))), 401);
        let claims = json!({ "exp": 99_999_999_999u64, "aud": "tmq", "subscribe": ["a"] });
        assert_eq!(status(foreign_token("HS256", &std::fs::read_to_string(&public).unwrap(), claims)), 401);
        assert!(refusal(&["--listen", "0", "--jwt-public-key", &private]).contains("not a public key"));
    }
}

#[test]
fn a_client_without_credentials_gets_small_limits_and_a_deadline() {
    let server = guarded("--public open.* --request-timeout 1s");
    let (mut listener, mut socket) = (server.subscriber("open.1"), server.web().websocket(""));
    let mut silent = [server.connect(), server.web()];
    assert_eq!(socket.call(vec![0; 129].into())["status"], 429);
    let mut restless = server.connect();
    eventually("asking does not put its deadline off", || {
        restless.0.get_mut().write_all(b"RESET\r\n").is_err() || restless.frame().is_none()
    });
    assert!(socket.close_code() == 1008 && silent.iter_mut().all(Client::is_closed));
    logged_in(&server, "sesame").call(&["PUBLISH", "open.1", "x"]);
    assert_eq!(listener.payload(), b"x");
    let many: Vec<_> = ["SUBSCRIBE".into()].into_iter().chain((0..129).map(|n| format!("open.{n}"))).collect();
    listener.send(request(&many));
    assert!(listener.reply().ends_with("without credentials may have 128"));
    assert!(listener.call(&["PSUBSCRIBE", "open.*?*"]).contains("too costly"));
    listener.send(&publish("a", &[0; 100_000])[..60_000]);
    assert!(listener.reply().contains("too long for a client without credentials") && listener.is_closed());
}

#[test]
fn a_password_comes_from_a_file_as_people_save_it_and_is_never_shown() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}open sesame\r\n").unwrap();
    let server = Server::start(&format!("--password-file {}", file.path().display()));
    let address = server.address.to_string();
    succeed(tmq().args(["pub", "a", "x", "-s", &address]).env("TMQ_PASSWORD", "open sesame"));
    assert!(
        succeed(server.redis_cli().args(["tmq.poll", "a", "0"]).env("REDISCLI_AUTH", "open sesame")).ends_with("x\n")
    );
    assert!(!succeed(tmq().args(["serve", "--help"]).env("TMQ_PASSWORD", "sesame")).contains("sesame"));
    assert!(refusal(&["--password", " "]).contains("--password is empty"));
    assert!(refusal(&["--password", "--public=a"]).contains("value is required"));
    assert!(refusal(&["--jwt-audience", "a"]).contains("needs --jwt-secret"));
    assert!(refusal(&["--jwt-secret", "short"]).contains("32 bytes"));
}

#[test]
fn beyond_loopback_it_needs_credentials_or_consent() {
    // No machine has this address, so nothing is ever opened.
    for flag in ["--listen", "--http", "--janus"] {
        assert!(refusal(&[flag, "192.0.2.1:0"]).contains("--no-auth"));
        assert!(refusal(&[flag, "192.0.2.1:0", "--no-auth"]).contains("cannot listen"));
        assert!(refusal(&[flag, "192.0.2.1:0", "--password", "x"]).contains("cannot listen"));
    }
    let options = tmq::server::Options::from_flags(&["--listen=192.0.2.1:0".into()]).unwrap();
    assert!(tmq::server::Server::start(&engine(), options).err().unwrap().to_string().contains("--no-auth"));
}
