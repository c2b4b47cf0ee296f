use crate::server::*;
use crate::support::*;

#[test]
fn malformed_input_gets_an_error_and_costs_nobody_else() {
    let server = Server::start("--threads 1");
    let mut bystander = server.subscriber("a");
    let long = "9".repeat(100_000);
    for (input, expected) in [
        ("*x\r\n", "invalid multibulk length"),
        ("*99999999999\r\n", "invalid multibulk length"),
        ("*1\r\n+PING\r\n", "expected '$', got '+'"),
        ("*1\r\n\r\n\r\n", "expected '$', got ' '"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$99999999999999999999\r\n", "invalid bulk length"),
        ("*1\r\n$2\r\nPING\r\n", "not as long as it was declared"),
        ("*3\r\n$7\r\nPUBLISH\r\n$1\r\na\r\n$33554433\r\n", "max-message allows 33554432"),
        ("PUBLISH a \"open\r\n", "unbalanced quotes"),
        (&long, "too big inline request"),
        (&format!("*{long}"), "too big mbulk count string"),
        (&format!("*1\r\n${long}"), "too big bulk count string"),
    ] {
        let mut client = server.connect();
        client.send(format!("PUBLISH a before\r\n{input}"));
        assert_eq!(client.reply(), "1");
        let error = client.reply();
        assert!(error.starts_with("-ERR") && error.contains(expected), "{error}");
        assert_eq!((client.reply(), bystander.payload()), ("closed".into(), b"before".into()));
    }
}

#[test]
fn a_client_that_sends_all_of_an_oversized_message_still_reads_why() {
    let server = Server::start("--max-message 1mb");
    let mut client = server.connect();
    client.send(publish("a", &vec![0; 20 << 20]));
    assert_contains(client.reply(), "max-message allows 1048576");
}

#[test]
fn a_refused_command_leaves_the_connection_open() {
    let server = Server::start("--max-message 4 --max-name 5 --max-pattern 2");
    let mut client = server.connect();
    client.send([publish("a", b"fits"), publish("a", b"too long"), publish("a", b"fits")].concat());
    assert_eq!(
        [(); 3].map(|()| client.reply()),
        ["0", "-ERR message of 8 bytes is too large: max-message allows 4", "0"]
    );
    assert_contains(client.call(&["PUBLISH", "longer", ""]), "max-name allows 5");
    assert_contains(client.call(&["SUBSCRIBE", "a", "longer"]), "max-name allows 5");
    assert_contains(client.call(&["PSUBSCRIBE", "a.*"]), "max-pattern allows 2");
    assert_eq!(client.call(&["PUBLISH", "a"]), "-ERR wrong number of arguments for 'publish' command");
    assert_eq!(client.call(&["GET\r\n+OK", "k"]), "-ERR unknown command 'GET  +OK', with args beginning with: 'k' ");
    assert_eq!(client.call(&["PING"]), "PONG");
}

#[test]
fn a_web_page_cannot_publish() {
    let server = Server::start("");
    let mut subscriber = server.subscriber("a");
    for method in ["POST", "GET", "TRACE"] {
        let mut browser = server.connect();
        browser.send(format!("{method} / HTTP/1.1\r\nHost: localhost\r\n\r\nPUBLISH a forged\r\n"));
        assert_eq!(browser.reply(), "closed");
    }
    assert_eq!(subscriber.call(&["PING"]), "[pong ]");
}

#[test]
fn a_declared_length_is_not_allocated() {
    let server = Server::start("--threads 1");
    let before = server.megabytes("VmSize");
    let mut clients: Vec<_> = (0..200).map(|_| server.connect()).collect();
    for client in &mut clients {
        client.send("PING\r\n*1000000\r\n$30000000\r\nx");
        assert_eq!(client.reply(), "PONG");
    }
    // The allocator may reserve an arena for each thread.
    assert_less(server.megabytes("VmSize"), before + 500.0);
}

#[test]
fn random_bytes_never_stop_the_server() {
    let server = Server::start("--threads 1");
    let mut random = fastrand::Rng::with_seed(1);
    let valid = [publish("a", b"x"), request(&["PSUBSCRIBE", "[a*"]), b"UNSUBSCRIBE \"a\" 'b'\r\n".into()].concat();
    for _ in 0..2000 {
        let mut input = valid.clone();
        (0..3).for_each(|_| input[random.usize(..valid.len())] = random.choice(*b"*$\r\n019-\"'\\ \0\xff").unwrap());
        let mut client = server.connect();
        client.send(input);
        client.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        while client.frame().is_some() {}
    }
    assert_eq!(server.connect().call(&["PING"]), "PONG");
}
