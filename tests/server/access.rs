//! Passwords, tokens and public channels, through every protocol.

use crate::server::*;
use crate::support::*;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::{Value, json};
use std::io::{BufRead, Write};
use std::path::Path;
use std::process::Command;

const SECRET: &str = "0123456789abcdef0123456789abcdef";

pub fn guarded(flags: &str) -> Server {
    Server::with_http(&format!("--threads 2 --janus 0 --password sesame --jwt-secret {SECRET} {flags}"))
}

pub fn token(flags: &str) -> String {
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

pub fn logged_in(server: &Server, proof: &str) -> Client {
    let mut client = server.connect();
    if !proof.is_empty() {
        assert_eq!(client.call(&["AUTH", proof]), "OK");
    }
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
        socket(json!({ "type": "subscribe", "pattern": channel, "since": "0" })),
        redis(&["TMQ.SUBSCRIBE", channel, "0"]),
        redis(&["TMQ.PSUBSCRIBE", &format!("{channel}*"), "0"]),
        redis(&["TMQ.PPOLL", &format!("{channel}*"), "0"]),
        http("GET", format!("/patterns/{channel}%2A"), &bearer),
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
    assert!(janus("{\"action\":\"subscribe\",\"data\":\"open.1\"}\0"), "Janus may read public channels, and no others");
    assert!(!janus("{\"action\":\"subscribe\",\"data\":\"out.1\"}\0"), "Janus may read only public channels");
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
    assert_contains(&info, "redis_version");
    assert_lacks(&info, "clients");
    assert_lacks(&info, "channels");
    for path in ["/stats", "/metrics"] {
        server.get(path).is_error(401, "token");
        server.get(&format!("{path}?token={limited}")).is_error(403, path);
    }
    let stats = server.get(&format!("/stats?token={}", token("--admin"))).json();
    assert!(stats["channels"] == json!([]) && stats["figures"]["refusals_total"] == 8, "{stats}");
    assert_eq!(server.get("/healthz").status, 200);
    assert_starts_with(
        logged_in(&server, &token("--subscribe user.a,other.*")).call(&["SUBSCRIBE", "other.1"]),
        "-NOPERM",
    );
}

#[test]
fn rights_do_not_outlive_their_credentials_on_a_connection() {
    let server = guarded("");
    let mut web = server.web();
    assert_eq!(web.http("POST", "/channels/a", "Authorization: Bearer sesame\r\n", b"").status, 200);
    web.http("POST", "/channels/a", "", b"").is_error(401, "publish");
    let mut client = server.connect();
    assert_starts_with(client.call(&["HELLO", "3"]), "-NOAUTH HELLO must be called");
    assert_eq!(client.call(&["PING"]), "-NOAUTH Authentication required.");
    assert_contains(client.call(&["HELLO", "3", "AUTH", "default", "sesame"]), "proto 3");
    client.call(&["SUBSCRIBE", "a"]);
    assert_starts_with(client.call(&["AUTH", &token("--subscribe b")]), "-NOPERM");
    assert_eq!(
        (client.call(&["RESET"]), client.call(&["PING"])),
        ("RESET".into(), "-NOAUTH Authentication required.".into())
    );
    (0..10).for_each(|_| assert_starts_with(client.call(&["AUTH", "sesam"]), "-WRONGPASS"));
    client.assert_closed();
    assert_lacks(server.log(), "sesam");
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
    assert_eq!(socket.close_code(), 1008);
    assert_eq!(stream.rest(), "");
    redis.assert_closed();
    assert_eq!(server.connect().call(&["AUTH", &brief]), "-NOAUTH the token has expired");
    assert_eq!(renewed.call(&["PING"]), "PONG");
}

#[test]
fn a_subscriber_renews_its_token_in_either_protocol_version() {
    let (server, fresh, other) = (guarded(""), token("--subscribe a"), token("--subscribe b"));
    let brief = token("--subscribe a --expires 3s");
    let [mut lapsed, mut renewed @ ..] = ["2", "2", "3"].map(|version| {
        let mut client = logged_in(&server, &brief);
        client.call(&["HELLO", version]);
        assert_eq!(client.call(&["SUBSCRIBE", "a"]), "[subscribe a 1]");
        client
    });
    renewed.iter_mut().for_each(|client| assert_eq!(client.call(&["AUTH", &fresh]), "OK"));
    assert_starts_with(lapsed.call(&["AUTH", &other]), "-NOPERM");
    lapsed.assert_closed();
    assert_eq!(logged_in(&server, "sesame").call(&["PUBLISH", "a", "x"]), "2");
    renewed.iter_mut().for_each(|client| assert_eq!(client.payload(), b"x"));
}

/// Claims that allow subscribing to `a`, with `changes` made to them.
fn claims_with(changes: Value) -> Value {
    let mut claims = json!({ "exp": 99_999_999_999.5, "subscribe": ["a"] });
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims
}

#[test]
fn a_claim_that_is_null_or_empty_is_absent() {
    let server = guarded("");
    for changes in [
        json!({ "publish": null, "admin": null, "aud": null, "nbf": null, "iat": null, "sub": null, "iss": null }),
        json!({ "publish": [], "aud": [], "nbf": 0, "sub": 42, "roles": { "any": [1] } }),
        json!({ "aud": "", "sub": "x" }),
    ] {
        let (publishes, reads) = attempts(&server, &foreign_token("HS256", SECRET, claims_with(changes.clone())), "a");
        assert!(!publishes.contains(&true) && reads[0] && reads[6], "{changes}");
    }
    let token = foreign_token("HS256", SECRET, claims_with(json!({ "subscribe": null, "publish": ["a"] })));
    let (publishes, reads) = attempts(&server, &token, "a");
    assert!(!publishes.contains(&false), "{publishes:?}");
    assert!(!reads.contains(&true), "{reads:?}");
}

#[test]
fn a_refused_token_is_told_why() {
    let (plain, with_audience) = (guarded(""), guarded("--jwt-audience tmq"));
    let signed = |changes| foreign_token("HS256", SECRET, claims_with(changes));
    let forged = foreign_token("HS256", "another", claims_with(json!({ "exp": 1 })));
    for (server, token, cause) in [
        (&plain, forged.clone(), "signature matches no key"),
        (&plain, foreign_token("none", SECRET, claims_with(json!({}))), "algorithm is not supported"),
        (&plain, foreign_token("RS256", SECRET, claims_with(json!({}))), "no key for a signature of kind RS256"),
        (&plain, foreign_token("HS256", SECRET, json!([])), "malformed"),
        (&plain, signed(json!({ "exp": null })), "no claim exp"),
        (&plain, signed(json!({ "exp": "soon" })), "claim exp must be a number"),
        (&plain, signed(json!({ "exp": 1 })), "expired"),
        (&plain, signed(json!({ "nbf": 99_999_999_999u64 })), "not valid yet"),
        (&plain, signed(json!({ "nbf": "now" })), "claim nbf must be a number"),
        (&plain, signed(json!({ "subscribe": "a" })), "claim subscribe must be a list"),
        (&plain, signed(json!({ "publish": [1] })), "claim publish must be a list"),
        (&plain, signed(json!({ "admin": "yes" })), "claim admin must be true or false"),
        (&plain, signed(json!({ "aud": 1 })), "claim aud must be"),
        (&plain, signed(json!({ "aud": "tmq" })), "server has no --jwt-audience"),
        (&with_audience, signed(json!({ "aud": null })), "no claim aud"),
        (&with_audience, signed(json!({ "aud": ["other"] })), "another audience"),
    ] {
        server.get(&format!("/channels/a?token={token}")).is_error(401, cause);
        let reply = server.connect().call(&["AUTH", &token]);
        assert!(reply.starts_with('-') && reply.contains(cause), "{reply}");
    }
    logged_in(&with_audience, &signed(json!({ "aud": ["other", "tmq"] })));
    let mut guesser = plain.connect();
    (0..10).for_each(|_| assert_starts_with(guesser.call(&["AUTH", &forged]), "-WRONGPASS"));
    guesser.assert_closed();
}

/// Makes a key pair with openssl. Returns the path of the private key, and the public key in PEM.
fn key_pair(folder: &Path, kind: &str) -> (String, String) {
    let private = folder.join(fastrand::u64(..).to_string()).display().to_string();
    succeed(Command::new("openssl").args(["genpkey", "-out", &private, "-algorithm"]).args(kind.split(' ')));
    let public = succeed(Command::new("openssl").args(["pkey", "-pubout", "-in", &private]));
    (private, public)
}

const P256: &str = "EC -pkeyopt ec_paramgen_curve:P-256";

#[test]
fn every_key_in_a_file_verifies_its_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let kinds = [P256, P256, P256, P256, "RSA", "RSA", "EC -pkeyopt ec_paramgen_curve:P-384", "ED25519", "ED25519"];
    let mut pairs = kinds.map(|kind| key_pair(folder.path(), kind));
    for (index, words) in [
        (2, "pkey -pubout -ec_conv_form compressed -in"),
        (3, "req -x509 -subj /CN=issuer -key"),
        (5, "rsa -RSAPublicKey_out -in"),
    ] {
        pairs[index].1 = succeed(Command::new("openssl").args(words.split(' ')).arg(&pairs[index].0));
    }
    let file = folder.path().join("public");
    let all: String = pairs.iter().map(|(_, public)| format!("# A comment\n{public}\n")).collect();
    std::fs::write(&file, all.replace('\n', "\r\n")).unwrap();
    let server = Server::with_http(&format!("--jwt-public-key {}", file.display()));
    let get = |private: &str| {
        server.get(&format!("/channels/a?token={}", token(&format!("--subscribe a --jwt-private-key {private}"))))
    };
    pairs.iter().for_each(|(private, public)| assert_eq!(get(private).status, 200, "{public}"));
    get(&key_pair(folder.path(), P256).0).is_error(401, "signature matches no key");
}

#[test]
fn a_key_that_could_verify_nothing_stops_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let (file, (private, good)) = (folder.path().join("keys").display().to_string(), key_pair(folder.path(), P256));
    let refusal_of = |text: String| {
        std::fs::write(&file, text).unwrap();
        refusal(&["--listen", "0", "--jwt-public-key", &file])
    };
    for (kind, cause) in [
        ("EC -pkeyopt ec_paramgen_curve:P-521", "unsupported"),
        ("EC -pkeyopt ec_paramgen_curve:secp256k1", "unsupported"),
        ("ED448", "unsupported"),
        ("X25519", "unsupported"),
        ("RSA -pkeyopt rsa_keygen_bits:1024", "1024 bits"),
    ] {
        let bad = key_pair(folder.path(), kind).1;
        for (text, which) in [(bad.clone(), "key 1 of 1"), (good.clone() + &bad, "key 2 of 2")] {
            let said = refusal_of(text);
            assert!(said.contains(which) && said.contains(cause) && said.contains("P-256"), "{kind}: {said}");
        }
    }
    for text in
        [String::new(), good.clone() + &good[..80], good[..80].to_owned() + &good, good[40..].to_owned() + &good]
    {
        assert_contains(refusal_of(text), "cut short");
    }
    std::fs::write(&file, std::fs::read_to_string(private).unwrap().repeat(2)).unwrap();
    let signed = tmq().args(["token", "--admin", "--jwt-private-key", &file]).output().unwrap();
    assert_contains(text(&signed.stderr), "several keys");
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
        assert_contains(refusal(&["--listen", "0", "--jwt-public-key", &private]), "not a public key");
    }
}

#[test]
fn a_client_without_credentials_gets_small_limits_and_a_deadline() {
    let server = guarded("--public open.* --request-timeout 1s");
    let (mut listener, mut socket) = (server.subscriber("open.1"), server.web().websocket(""));
    let mut silent = [server.connect(), server.web()];
    assert_eq!(socket.call(json!({ "type": "subscribe", "channel": "secret" }))["status"], 401);
    let mut restless = server.connect();
    eventually("asking does not put its deadline off", || {
        restless.0.get_mut().write_all(b"RESET\r\n").is_err() || restless.frame().is_none()
    });
    assert_eq!(socket.close_code(), 1008);
    silent.iter_mut().for_each(Client::assert_closed);
    logged_in(&server, "sesame").call(&["PUBLISH", "open.1", "x"]);
    assert_eq!(listener.payload(), b"x");
    let many: Vec<_> = ["SUBSCRIBE".into()].into_iter().chain((0..129).map(|n| format!("open.{n}"))).collect();
    listener.send(request(&many));
    assert_ends_with(listener.reply(), "without credentials may have 128");
    assert_contains(listener.call(&["PSUBSCRIBE", "open.*?*"]), "too costly");
    listener.send(&publish("a", &[0; 100_000])[..60_000]);
    assert_contains(listener.reply(), "too long for a client without credentials");
    listener.assert_closed();
}

#[test]
fn a_password_comes_from_a_file_as_people_save_it_and_is_never_shown() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}open sesame\r\n").unwrap();
    let server = Server::start(&format!("--password-file {}", file.path().display()));
    let address = server.address.to_string();
    succeed(tmq().args(["pub", "a", "x", "-s", &address]).env("TMQ_PASSWORD", "open sesame"));
    assert_ends_with(
        succeed(server.redis_cli().args(["tmq.poll", "a", "0"]).env("REDISCLI_AUTH", "open sesame")),
        "x\n",
    );
    assert_lacks(succeed(tmq().args(["serve", "--help"]).env("TMQ_PASSWORD", "sesame")), "sesame");
    assert_contains(refusal(&["--password", " "]), "--password is empty");
    assert_contains(refusal(&["--password", "--public=a"]), "value is required");
    assert_contains(refusal(&["--jwt-audience", "a"]), "needs --jwt-secret");
    assert_contains(refusal(&["--jwt-secret", "short"]), "32 bytes");
}

#[test]
fn beyond_loopback_it_needs_credentials_or_consent() {
    // No machine has this address, so nothing is ever opened.
    for flag in ["--listen", "--http", "--janus"] {
        assert_contains(refusal(&[flag, "192.0.2.1:0"]), "--no-auth");
        assert_contains(refusal(&[flag, "192.0.2.1:0", "--no-auth"]), "cannot listen");
        assert_contains(refusal(&[flag, "192.0.2.1:0", "--password", "x"]), "cannot listen");
    }
    let options = tmq::server::Options::from_flags(&["--listen=192.0.2.1:0".into()]).unwrap();
    assert_contains(tmq::server::Server::start(&engine(), options).err().unwrap().to_string(), "--no-auth");
}
