//! Several nodes on a real Redis.

use crate::redis_proxy::RedisProxy;
use crate::relay::{Mode, Relay};
use crate::resuming::{WAYS, follow};
use crate::server::*;
use crate::support::*;
use crate::web::*;
use serde_json::json;
use std::net::SocketAddr;
use std::thread;

pub fn node(backplane: SocketAddr, flags: &str) -> Server {
    Server::with_http(&format!("--threads 2 --backplane redis://{backplane} {flags}"))
}

pub fn await_health(node: &Server, status: u16) {
    eventually("its health changes", || node.get("/healthz").status == status);
}

/// The cursor, once the node takes a publish to channel `a`. It is tried again only if it was surely not stored.
pub fn push(node: &Server, payload: &str) -> String {
    let mut reply = String::new();
    eventually("it is stored", || {
        reply = node.connect().call(&["TMQ.PUSH", "a", payload]);
        reply != "-TRYAGAIN the backplane is unavailable"
    });
    assert!(!reply.starts_with('-'), "{reply}");
    reply
}

pub fn history(node: &Server, since: &str) -> Vec<String> {
    let page = node.get(&format!("/channels/a?since={since}")).json();
    let gap = (page["gap"] == true).then(|| "gap".into());
    gap.into_iter().chain(page["messages"].as_array().unwrap().iter().map(|it| string(&it["data"]))).collect()
}

#[test]
fn every_node_shows_the_order_and_the_cursors_that_publishers_on_all_nodes_were_given() {
    const EACH: u64 = 3000;
    let redis = Redis::start();
    let nodes = [(); 3].map(|()| node(redis.address, ""));
    let mut subscribers = nodes.each_ref().map(|node| {
        let mut client = node.connect();
        client.send("TMQ.CURSORS ON\r\nSUBSCRIBE a\r\nPSUBSCRIBE b*\r\n");
        (0..3).for_each(|_| _ = client.reply());
        client
    });
    let publisher = |index: usize| {
        let (mut client, mut random, mut told) =
            (nodes[index % 3].connect(), fastrand::Rng::with_seed(index as u64), Vec::new());
        while (told.len() as u64) < EACH {
            let payloads: Vec<_> =
                (told.len() as u64..EACH).take(random.usize(1..100)).map(|n| numbered(index, n, 20)).collect();
            let mut channel = || if random.bool() { "a".into() } else { format!("b{}", random.u16(..)) };
            client.send(
                payloads.iter().flat_map(|it| request(&[b"TMQ.PUSH", channel().as_bytes(), it])).collect::<Vec<_>>(),
            );
            told.extend(payloads.into_iter().map(|payload| (client.reply(), payload)));
        }
        told
    };
    let mut told: Vec<_> = thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5].map(|it| scope.spawn(move || publisher(it))).map(|it| it.join().unwrap()).concat()
    });
    told.sort();
    for subscriber in &mut subscribers {
        let mut sequences = Sequences::default();
        for (cursor, payload) in &told {
            let frame = subscriber.frame().expect("it was closed");
            let [.., data, its_cursor] = frame.items() else { panic!("{frame}") };
            assert_same_bytes(data.bytes(), payload);
            assert_eq!(its_cursor.bytes(), cursor.as_bytes());
            sequences.see(payload);
        }
    }
}

#[test]
fn replies_keep_their_order_around_publishes_in_every_protocol() {
    let redis = Redis::start();
    let node = node(redis.address, "--janus 0 --max-message 1kb");
    let mut client = node.connect();
    client.call(&["HELLO", "3"]);
    client.send("PUBLISH a 0\r\nSUBSCRIBE a\r\nPUBLISH a 1\r\nPING\r\nMULTI\r\nPUBLISH a 2\r\nECHO e\r\nSPUBLISH a 3\r\nEXEC\r\n");
    client.send(format!(
        "PING\r\nPUBLISH a {}\r\nCLIENT REPLY SKIP\r\nPUBLISH a 4\r\nUNSUBSCRIBE\r\nPUBLISH a 5\r\nQUIT\r\n",
        "x".repeat(1025)
    ));
    let replies: Vec<_> = std::iter::from_fn(|| client.frame()).map(|frame| frame.to_string()).collect();
    let expected = "0|[subscribe a 1]|1|[message a 1]|PONG|OK|QUEUED|QUEUED|QUEUED|[1 e 0]|[message a 2]|PONG|\
                    -ERR message of 1025 bytes is too large: max-message allows 1024|[message a 4]|[unsubscribe a 0]|0|OK";
    assert_eq!(replies.join("|"), expected);

    let mut web = node.web();
    web.send(
        [
            http_request("POST", "/channels/b", "", b"x"),
            http_request("GET", "/channels/b", "", b""),
            http_request("POST", "/channels/b", "Connection: close\r\n", b""),
        ]
        .concat(),
    );
    let [posted, polled, last] = [(); 3].map(|()| web.response().json());
    assert_eq!(polled["messages"], json!([{ "cursor": posted["cursor"], "data": "x" }]));
    assert_eq!(last["receivers"], 0);
    web.assert_closed();
    assert_eq!(
        node.web().websocket("").call(json!({ "type": "publish", "channel": "b", "data": "", "id": 1 }))["type"],
        "published"
    );
    let mut janus = Client::connect(node.address_of("janus"));
    janus.send("PUBLISH\0{\"topic\":\"c\"}");
    std::io::copy(&mut janus.0, &mut std::io::sink()).unwrap();
    assert_eq!(node.get("/channels/c").json()["messages"][0]["data"], r#"{"topic":"c"}"#);
}

#[test]
fn a_subscriber_hops_between_nodes_that_are_behind_or_new_and_history_outlives_them_all() {
    let redis = Redis::start();
    let mut nodes = Vec::from([(); 3].map(|()| node(redis.address, "")));
    let first = push(&nodes[0], "0");
    let mut seen = first.clone();
    for n in 1..=18 {
        let (way, target) = (WAYS[n / 3 % 3], n % 3);
        if n % 4 == 0 {
            nodes[target] = node(redis.address, "");
        }
        // Frozen, so that it is surely behind the cursor when the request is waiting for it.
        nodes[target].signal("STOP");
        let other = &nodes[(target + 1) % 3];
        assert_eq!(history(other, &seen), [""; 0]);
        let since = push(other, "seen elsewhere");
        seen = push(other, &n.to_string());
        let mut poller = nodes[target].connect();
        poller.send(request(&["TMQ.POLL", "a", &since, "BLOCK", "0"]));
        thread::scope(|scope| {
            let hop = scope.spawn(|| follow(way, &nodes[target], &since)());
            nodes[target].signal("CONT");
            assert_eq!(hop.join().unwrap(), n.to_string(), "{way:?}");
        });
        assert_eq!(poller.reply(), format!("[{seen} 0 [[{seen} {n}]]]"));
    }
    let all = history(&nodes[1], &first);
    nodes.clear();
    assert_eq!(history(&node(redis.address, ""), &first), all);
    assert_eq!(all.len(), 36);
    assert_eq!(history(&node(redis.address, ""), &(u64::MAX / 4).to_string())[0], "gap");
}

#[test]
fn a_node_that_is_cut_off_says_so_and_then_catches_up_unaided() {
    for mode in [Mode::Refuse, Mode::Silence] {
        let redis = Redis::start();
        let relay = Relay::to(&[redis.address]);
        let (cut_off, other) = (node(relay.address, ""), node(redis.address, ""));
        let (mut subscriber, mut stream) = (cut_off.subscriber("a"), cut_off.web().events("channel=a", ""));
        relay.set(mode);
        assert_starts_with(cut_off.connect().call(&["PUBLISH", "b", "x"]), "-TRYAGAIN the backplane");
        await_health(&cut_off, 503);
        let health = |node: &Server| node.web().http("OPTIONS", "/healthz", "", b"").status;
        assert_eq!((health(&cut_off), health(&other)), (503, 204));
        cut_off.web().http("POST", "/channels/a", "", b"refused").is_error(503, "backplane");
        let ahead = push(&other, "missed");
        cut_off.get(&format!("/channels/a?since={ahead}")).is_error(503, "has not reached");
        let mut early = cut_off.web();
        let response = early.http("GET", &format!("/events?channel=a&since={ahead}"), "", b"");
        let put_off = EventStream::new(early, &response).rest();
        assert!(put_off.starts_with(": this node has not reached") && !put_off.contains("\n\n"), "{put_off}");
        relay.set(Mode::Pass);
        assert_eq!((subscriber.payload(), stream.data()), (b"missed".into(), "missed".into()), "{mode:?}");
        await_health(&cut_off, 200);
        assert_eq!(history(&cut_off, "0"), ["missed"]);
    }
}

#[test]
fn a_publish_whose_answer_is_lost_is_not_stored_twice() {
    let redis = Redis::start();
    let relay = Relay::to(&[redis.address]);
    let node = node(relay.address, "");
    relay.set(Mode::BreakAfter(b"in doubt"));
    // The node may read the message back before it notices the break, and can then acknowledge it.
    let mut stored = Vec::new();
    let was_in_doubt = (0..20).any(|_| {
        let reply = node.connect().call(&["PUBLISH", "a", "in doubt"]);
        let is_in_doubt = reply.starts_with('-') && reply.ends_with("may or may not have been stored");
        assert!(is_in_doubt || reply == "0", "{reply}");
        push(&node, "next");
        stored.extend(["in doubt", "next"]);
        assert_eq!(history(&node, "0"), stored);
        is_in_doubt
    });
    assert!(was_in_doubt, "each of 20 publishes was acknowledged");
}

/// Every way to subscribe is told of what `lose` does, and goes on.
fn assert_a_gap_follows(nodes: &[Server], lose: impl FnOnce()) {
    let before = push(&nodes[0], "before");
    let mut followers =
        Vec::from_iter(nodes.iter().zip(WAYS.iter().cycle()).map(|(node, &way)| follow(way, node, &before)));
    let (mut plain, mut blocked) = (nodes[0].subscriber("quiet"), nodes[0].connect());
    blocked.send(request(&["TMQ.POLL", "quiet", &before, "BLOCK", "0"]));
    eventually("it waits", || nodes[0].metric("long_polls") == 1);
    lose();
    assert_eq!(plain.payloads_before_notice("quiet").len(), 0);
    assert_ends_with(blocked.reply(), " -1 []]");
    nodes
        .iter()
        .for_each(|node| eventually("it is back", || node.web().http("POST", "/channels/b", "", b"").status == 200));
    let after = push(&nodes[0], "after");
    for (next, node) in followers.iter_mut().zip(nodes) {
        assert_eq!([next(), next()], ["gap", "after"]);
        assert_eq!(history(node, &before), ["gap", "after"]);
        assert_eq!(history(node, &after), [""; 0]);
    }
    push(&nodes[0], "last");
    followers.iter_mut().for_each(|next| assert_eq!(next(), "last"));
}

#[test]
fn a_flush_or_a_restart_of_the_backplane_is_a_gap() {
    let redis = Redis::start();
    let (address, mut restarted) = (redis.address, None);
    let nodes = [(); 3].map(|()| node(address, ""));
    assert_a_gap_follows(&nodes, || _ = Client::connect(address).call(&["FLUSHALL"]));
    assert_a_gap_follows(&nodes, || {
        drop(redis);
        nodes.iter().for_each(|node| await_health(node, 503));
        restarted = Some(Redis::start_at(address, ""));
    });
}

#[test]
fn a_failover_that_drops_the_tail_is_a_gap() {
    let master = Redis::start_at(free_address(), "--repl-diskless-sync-delay 0");
    let replica = Redis::start_at(free_address(), &format!("--replicaof 127.0.0.1 {}", master.address.port()));
    eventually("it replicates", || Client::connect(replica.address).call(&["INFO"]).contains("master_link_status:up"));
    let sentinel = Redis::sentinel(master.address, "sentinel down-after-milliseconds Main 1500");
    let address = sentinel.address;
    eventually("it knows the replica", || {
        Client::connect(address).call(&["SENTINEL", "REPLICAS", "Main"]).contains("master-link-status ok")
    });
    let flags = format!("--backplane redis://Main --backplane-sentinel {},{address}", free_address());
    let nodes = [(); 3].map(|()| Server::with_http(&flags));
    assert_a_gap_follows(&nodes, || {
        replica.process.signal("STOP");
        Client::connect(master.address).call(&["CLIENT", "KILL", "TYPE", "replica"]);
        nodes[1].post("acknowledged", "and then dropped");
        drop(master);
        replica.process.signal("CONT");
    });
}

/// How many of the stream's entries say that what came before them is unknown.
fn breaks(redis: &Redis) -> usize {
    Client::connect(redis.address).call(&["XRANGE", "tmq:stream", "-", "+"]).matches(" after 0-0 ").count()
}

#[test]
fn a_failover_behind_a_proxy_that_keeps_its_connections_is_one_gap() {
    let old = Redis::start_at(free_address(), "--repl-diskless-sync-delay 0");
    let new = Redis::start_at(free_address(), &format!("--replicaof 127.0.0.1 {}", old.address.port()));
    let (proxy, mut admin) = (RedisProxy::to(old.address, |_, _| {}), Client::connect(new.address));
    let mut nodes = Vec::from([(); 2].map(|()| node(proxy.address, "")));
    let before = push(&nodes[0], "before");
    eventually("it replicates", || admin.call(&["XRANGE", "tmq:stream", "-", "+"]).contains("before"));
    let mut followers = [0, 1].map(|index| follow(WAYS[2], &nodes[index], &before));
    admin.call(&["REPLICAOF", "NO", "ONE"]);
    proxy.fail_over(new.address);
    // Only this one connects anew, and so could ask which server it has reached.
    nodes.push(node(proxy.address, ""));
    followers.iter_mut().for_each(|next| assert_eq!(next(), "gap"));
    let sent: Vec<_> = (0..12).map(|n| n.to_string()).collect();
    sent.iter().zip(nodes.iter().cycle()).for_each(|(payload, node)| _ = push(node, payload));
    for next in &mut followers {
        assert_eq!(sent.iter().map(|_| next()).collect::<Vec<_>>(), sent);
    }
    // The first entry of a stream is one too.
    assert_eq!(breaks(&new), 2);
}

#[test]
fn a_node_that_stayed_with_the_old_master_past_the_break_makes_another() {
    let (old, new) = (Redis::start(), Redis::start());
    let proxy = RedisProxy::to(old.address, |_, _| {});
    let (late, moved) = (node(proxy.address, ""), node(new.address, ""));
    let cursor = push(&late, "only on the old master");
    proxy.fail_over(new.address);
    eventually("it reads from the new one", || history(&late, &cursor) == ["gap"]);
    push(&late, "on the new one");
    eventually("it arrives", || history(&moved, "0").contains(&"on the new one".into()));
    assert_eq!(history(&moved, &cursor), ["gap", "on the new one"]);
}

#[test]
fn the_stream_is_bounded_and_a_node_that_misses_what_was_trimmed_says_gap() {
    let redis = Redis::start();
    let relay = Relay::to(&[redis.address]);
    let (cut_off, other) =
        (node(relay.address, "--backplane-max-size 2mb"), node(redis.address, "--backplane-max-size 2mb"));
    let (mut socket, mut admin) = (cut_off.web().websocket(""), Client::connect(redis.address));
    socket.call(json!({ "type": "subscribe", "channel": "a" }));
    relay.set(Mode::Refuse);
    await_health(&cut_off, 503);
    let cursors: Vec<_> = (0..200).map(|n| push(&other, &format!("{n:60000}"))).collect();
    assert_less(admin.call(&["MEMORY", "USAGE", "tmq:stream", "SAMPLES", "0"]).parse::<u32>().unwrap(), 3 << 20);
    for key in ["stream", "state", "checkpoints"] {
        let ttl = admin.call(&["TTL", &format!("tmq:{key}")]);
        assert!((60..=70).contains(&ttl.parse().unwrap()), "{key}: {ttl}");
    }
    relay.set(Mode::Pass);
    assert_eq!(socket.next()["type"], "gap");
    let first = socket.next();
    let kept = cursors.iter().position(|cursor| first["cursor"] == *cursor).unwrap_or_else(|| panic!("{first}"));
    assert!((100..198).contains(&kept), "the stream began at message {kept}");
    for (n, cursor) in cursors.iter().enumerate().skip(kept + 1) {
        let message = socket.next();
        assert_eq!((string(&message["cursor"]), string(&message["data"]).trim()), (cursor.clone(), &*n.to_string()));
    }
    assert_eq!(history(&cut_off, &cursors[197]).len(), 2);
    assert_ne!(history(&other, &cursors[0])[0], "gap");
}

#[test]
fn an_entry_of_format_1_is_read_and_one_of_another_format_is_a_gap() {
    let redis = Redis::start();
    let mut admin = Client::connect(redis.address);
    let millis = admin.call(&["TIME"])[1..11].to_string() + "000";
    let data = "\0\0\x02\0\0\0\x01\0\0\0a\x03\0\0\0one\0\0\0\0";
    admin.call(&[
        "XADD",
        "own:stream",
        &format!("{millis}-7"),
        "version",
        "1",
        "after",
        "0-0",
        "count",
        "2",
        "sender",
        "1 1",
        "data",
        data,
    ]);
    let node = node(redis.address, "--backplane-prefix own");
    let messages = json!([{ "cursor": format!("{millis}000008"), "data": "one" }, { "cursor": format!("{millis}000009"), "data": "" }]);
    assert_eq!(node.get("/channels/a").json()["messages"], messages);
    let mut next = follow(WAYS[2], &node, &push(&node, "x"));
    admin.call(&["EVAL", "local t = redis.call('TIME') return redis.call('XADD', KEYS[1], (t[1] * 1000 + math.floor(t[2] / 1000)) .. '-999999', 'version', 2)", "1", "own:stream"]);
    assert_eq!(next(), "gap");
    push(&node, "after");
    // The node's own next entry does not follow on from the foreign one, which may be a second gap.
    let following = Some(next()).filter(|data| data != "gap").unwrap_or_else(next);
    assert_eq!(following, "after");
}

#[test]
fn it_connects_with_tls_and_credentials_and_never_shows_them() {
    let (folder, secure) = (tempfile::tempdir().unwrap(), free_address().port());
    certify(folder.path());
    let flags = format!(
        "--tls-port {secure} --tls-auth-clients no --tls-cert-file {0}/cert.pem --tls-key-file {0}/key.pem",
        folder.path().display()
    );
    let redis = Redis::start_at(free_address(), &format!("{flags} --requirepass sesame"));
    let url = format!("rediss://default:sesame@localhost:{secure}");
    let node = Server::spawn(
        tmq()
            .args(["serve", "--listen", "0"])
            .env("TMQ_BACKPLANE", url)
            .env("SSL_CERT_FILE", folder.path().join("cert.pem")),
    );
    push(&node, "x");
    for url in [format!("redis://:sesam@{}", redis.address), format!("redis://{}", redis.address)] {
        let said = refusal(&["--listen", "0", "--backplane", &url]);
        assert!(said.contains("refuses these credentials") && !said.contains("sesam"), "{said}");
    }
}

#[test]
fn a_node_that_starts_before_the_backplane_takes_no_subscriber_until_it_has_the_history() {
    let address = free_address();
    let node = node(address, "");
    assert_eq!(node.get("/healthz").status, 503);
    assert_starts_with(node.connect().call(&["SUBSCRIBE", "a"]), "-TRYAGAIN");
    let _redis = Redis::start_at(address, "");
    await_health(&node, 200);
    node.subscriber("a");
}

#[test]
fn an_embedded_server_refuses_a_backplane() {
    let options =
        tmq::server::Options::from_flags(&["--listen=0".into(), format!("--backplane={}", free_address())]).unwrap();
    assert_contains(
        tmq::server::Server::start(&engine(), options).err().unwrap().to_string(),
        "bypass the shared order",
    );
}

#[test]
fn a_node_starts_on_more_history_than_its_loops_may_be_behind_and_with_the_rights_in_the_docs() {
    let redis = Redis::start();
    let page = std::fs::read_to_string("docs/cluster.md").unwrap();
    let rule: Vec<_> = page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap().split(' ').collect();
    assert_eq!(Client::connect(redis.address).call(&rule), "OK");
    let flags = format!("--backplane redis://tmq:PASSWORD@{}/1 --backplane-max-size 16mb", redis.address);
    let first = Server::with_http(&flags);
    let cursors: Vec<_> = (0..20).map(|_| first.post("a", vec![b'x'; 1 << 20])).collect();
    assert_eq!(
        Server::with_http(&flags).get(&format!("/channels/a?since={}", cursors[9])).json()["cursor"],
        cursors[10]
    );
    assert!(!first.log().contains("ERROR"), "{}", first.log());
    let other_keys: Vec<_> = flags.split(' ').chain(["--listen", "0", "--backplane-prefix", "other"]).collect();
    assert_contains(refusal(&other_keys), "refuses these credentials");
    Client::connect(redis.address).call(&["CONFIG", "SET", "maxmemory", "1"]);
    eventually("it says why", || first.log().contains("maxmemory"));
}

#[test]
fn a_cursor_from_a_deposed_master_is_a_gap_on_the_new_one() {
    let old = Redis::start_at(free_address(), "--repl-diskless-sync-delay 0");
    let new = Redis::start_at(free_address(), &format!("--replicaof 127.0.0.1 {}", old.address.port()));
    let (left_behind, mut admin) = (node(old.address, ""), Client::connect(new.address));
    eventually("it replicates", || admin.call(&["EXISTS", "tmq:state"]) == "1");
    admin.call(&["REPLICAOF", "NO", "ONE"]);
    let moved = node(new.address, "");
    push(&moved, "unknown to the other");
    let cursor = push(&left_behind, "later");
    push(&moved, "later still");
    assert_eq!(history(&moved, &cursor)[0], "gap");
}

#[test]
fn tmq_sub_misses_and_repeats_nothing_when_its_connections_reach_nodes_that_are_behind() {
    use std::io::BufRead;
    let redis = Redis::start();
    let slow_link = Relay::to(&[redis.address]);
    let nodes = [node(redis.address, ""), node(slow_link.address, "")];
    slow_link.set(Mode::Delay);
    // Each attempt makes two connections, so this tries every pair of nodes.
    let balancer = Relay::to(&[0, 1, 1, 0, 1, 1, 0, 0].map(|index| nodes[index].address));
    let mut command = tmq();
    command
        .args(["sub", "a", "--since", "all", "-s", &balancer.address.to_string()])
        .stderr(std::process::Stdio::null());
    let mut sub = Process(command.stdout(std::process::Stdio::piped()).spawn().unwrap());
    for n in 0..600 {
        push(&nodes[0], &n.to_string());
        thread::sleep(std::time::Duration::from_millis(4));
        if n % 100 == 99 {
            nodes.iter().for_each(|node| _ = node.connect().call(&["CLIENT", "KILL", "TYPE", "pubsub"]));
        }
    }
    let printed = std::io::BufReader::new(sub.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(printed.take(600).collect::<Vec<_>>(), (0..600).map(|n| n.to_string()).collect::<Vec<_>>());
}
