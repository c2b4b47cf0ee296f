//! Hundreds of clients that want the same messages at the same moment.
//!
//! No channel here ends with a digit, so the patterns of the other subscribers match none.

use crate::Soak;
use crate::follower::{Follower, WITH_CURSORS, number_of, on, publish_numbers};
use crate::numbered::NumberedStream;
use crate::server::{Client, Frame, request};
use crate::support::eventually;
use crate::web::{http_request, string};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const CLIENTS: usize = 600;
const PAUSE: Duration = Duration::from_secs(2);

/// All drop their connections and resume together, each 300 KB behind, while more is published. Returns how often.
pub fn reconnect_storms(soak: &Soak) -> u64 {
    let connect = |index: usize| {
        let follower = Follower::live(&soak.server, WITH_CURSORS[index % 3], &["storm"]);
        NumberedStream::new(soak, follower, 0, 1, |_| "storm".into())
    };
    let (mut crowd, mut storms) = (Vec::from_iter((0..CLIENTS).map(connect)), 0);
    while !soak.is_over.load(SeqCst) {
        let first = storms * 200;
        publish_numbers(&soak.server, first..first + 100, 3000, on("storm"));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in first + 100..first + 200 {
                    publish_numbers(&soak.server, number..number + 1, 100, on("storm"));
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
            crowd.iter_mut().for_each(NumberedStream::resume);
            crowd.iter_mut().for_each(|stream| stream.read_to(first + 200));
        });
        storms += 1;
        std::thread::sleep(PAUSE);
    }
    crowd.into_iter().for_each(NumberedStream::finish);
    storms
}

fn ask(soak: &Soak, way: usize, since: &str) -> Client {
    let get = |path| http_request("GET", &format!("{path}?since={since}&wait=3600"), "", b"");
    let (mut client, bytes) = match way {
        0 => (soak.server.web(), get("/channels/broadcast")),
        1 => (soak.server.web(), get("/patterns/broad%2A")),
        2 => (soak.server.connect(), request(&["TMQ.POLL", "broadcast", since, "BLOCK", "0"])),
        _ => (soak.server.connect(), request(&["TMQ.PPOLL", "broad*", since, "BLOCK", "0"])),
    };
    client.send(bytes);
    client
}

/// Whether the reply has a gap, and its payloads. `None` if the client was closed or refused.
fn answer(mut client: Client, way: usize) -> Option<(bool, Vec<String>)> {
    if way < 2 {
        let page = client.try_response()?.json();
        Some((page["gap"] == true, page["messages"].as_array()?.iter().map(|it| string(&it["data"])).collect()))
    } else {
        let Frame::List(reply) = client.frame()? else { return None };
        let payloads = reply[2].items().iter().map(|message| message.items().last().unwrap().to_string());
        Some((reply[1].to_string() != "0", payloads.collect()))
    }
}

/// All wait in long polls of every kind, and one large message comes. Returns how often.
pub fn broadcasts(soak: &Soak) -> u64 {
    let mut number = 0;
    while !soak.is_over.load(SeqCst) {
        let since = soak.server.cursor().to_string();
        let polls = Vec::from_iter((0..CLIENTS).map(|index| ask(soak, index % 4, &since)));
        eventually("the polls wait", || soak.server.metric("long_polls") >= CLIENTS as u64);
        publish_numbers(&soak.server, number..number + 1, 1 << 20, on("broadcast"));
        for (index, client) in polls.into_iter().enumerate() {
            let Some((has_gap, payloads)) = answer(client, index % 4) else {
                soak.count_closed(format_args!("long poll {index}"));
                continue;
            };
            let numbers = Vec::from_iter(payloads.iter().map(|data| number_of(data)));
            assert!(numbers.is_empty() || numbers == [number], "broadcast {number} brought {numbers:?}");
            soak.gaps.fetch_add(has_gap.into(), SeqCst);
            soak.checked.fetch_add(numbers.len() as u64, SeqCst);
            soak.count_missing(numbers.is_empty().into(), has_gap);
        }
        soak.connections.fetch_add(CLIENTS as u64, SeqCst);
        number += 1;
        std::thread::sleep(PAUSE);
    }
    number
}
