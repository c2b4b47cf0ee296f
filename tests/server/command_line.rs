use crate::server::*;
use crate::support::*;

#[test]
fn a_port_in_use_names_the_flag() {
    let server = Server::start("");
    let message = refusal(&["--listen", &server.address.to_string()]);
    assert_contains(&message, "--listen");
    assert_contains(&message, "in use");
    assert_contains(&message, server.address.to_string());
}

#[test]
fn a_bad_value_names_its_flag_and_what_would_do() {
    for (flag, value, hint) in [
        ("--max-memory", "lots", "64mb"),
        ("--max-memory", "1k", "at least 64 KiB"),
        ("--max-age", "soon", "90s"),
        ("--max-lag", "0", "at least"),
        ("--unix-mode", "rw", "660"),
        ("--unix-mode", "1777", "660"),
        ("--threads", "0", "1 to 1024"),
        ("--listen", "127.0.0.1", "127.0.0.1:6379"),
        ("--listen", ":6379", "host is missing"),
    ] {
        let message = refusal(&[flag, value]);
        assert!(message.contains(&flag[2..]) && message.contains(hint), "{message}");
    }
}

#[test]
fn a_flag_that_would_be_ignored_names_the_one_that_it_needs() {
    for (flag, value, needed) in [
        ("--backplane-prefix", "own", "--backplane <URL>"),
        ("--backplane-max-size", "1mb", "--backplane <URL>"),
        ("--unix-mode", "660", "--unix <PATH>"),
    ] {
        let message = refusal(&["--listen", "0", flag, value]);
        assert!(message.contains(needed), "{message}");
    }
    assert_contains(Server::start("--allow-origin https://example.com").log(), "no effect without --http");
    assert_lacks(Server::with_http("--allow-origin https://example.com").log(), "no effect");
}

#[test]
fn values_work_as_people_type_them_in_flags_and_variables() {
    for (size, age) in [("1kb", "90"), ("1 KiB", "1.5m"), (" 1K\r\n", " 60S\n"), ("1024", "1h 30min")] {
        let variables =
            [("TMQ_LISTEN", " localhost:0\n"), ("TMQ_THREADS", "3 "), ("TMQ_MAX_MESSAGE", size), ("TMQ_MAX_NAME", "1")];
        let server = Server::spawn(tmq().args(["serve", "--max-name", "2", "--max-age", age]).envs(variables));
        assert_contains(server.log(), "3 threads");
        assert_ends_with(server.connect().call(&["PUBLISH", "ab", &"x".repeat(1025)]), "max-message allows 1024");
    }
}

#[test]
fn only_the_named_listeners_open() {
    let log = Server::start("--listen 0").log();
    assert_eq!(log.matches("://127.0.0.1:").count(), 2);
    assert_lacks(&log, ":6379 ");
    assert!(!log.ends_with(":6379"), "{log}");
}

#[test]
fn an_empty_list_is_none_and_an_address_may_be_spelt_in_many_ways() {
    let server =
        Server::spawn(tmq().args(["serve", "--listen", "0"]).envs([("TMQ_ALLOW_ORIGIN", ""), ("TMQ_PUBLIC", " ")]));
    for address in [format!("REDIS://{}/0", server.address), format!("localhost:{}/", server.address.port())] {
        succeed(tmq().args(["pub", "a", "x", "-s", &address]));
    }
    let refused = tmq().args(["pub", "a", "x", "-s", &format!("http://{}", server.address)]).output().unwrap();
    assert_contains(String::from_utf8_lossy(&refused.stderr), "must be redis://");
}
