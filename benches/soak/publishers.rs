//! One publisher for each protocol. Each channel belongs to one of them.

use crate::server::{Client, publish};
use crate::web::http_request;
use crate::{Soak, payload};
use serde_json::json;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub const WAYS: usize = 4;

fn send(soak: &Soak, way: usize, messages: &[(String, String)]) {
    match way {
        0 => {
            let mut client = soak.server.connect();
            client.send(
                messages.iter().flat_map(|(channel, data)| publish(channel, data.as_bytes())).collect::<Vec<_>>(),
            );
            messages.iter().for_each(|_| assert!(!client.reply().starts_with(['-', 'c'])));
        }
        1 => {
            let mut client = soak.server.web();
            messages.iter().for_each(|(channel, data)| {
                client.send(http_request("POST", &format!("/channels/{channel}"), "", data.as_bytes()))
            });
            messages.iter().for_each(|_| assert_eq!(client.response().status, 200));
        }
        2 => {
            let mut socket = soak.server.web().websocket("");
            messages.iter().for_each(|(channel, data)| {
                socket.send(json!({ "type": "publish", "channel": channel, "data": data, "id": 1 }))
            });
            messages.iter().for_each(|_| assert_eq!(socket.next()["type"], "published"));
        }
        _ => messages.iter().for_each(|(channel, data)| {
            let mut client = Client::connect(soak.server.address_of("janus"));
            client.send(format!("PUBLISH\0{}", json!({ "topic": channel, "data": data })));
            std::io::copy(&mut client.0, &mut std::io::sink()).unwrap();
        }),
    }
}

pub fn run(soak: &Soak, way: usize) {
    let (own, mut random): (Vec<_>, _) =
        ((way..soak.published.len()).step_by(WAYS).collect(), fastrand::Rng::with_seed(way as u64));
    let next = |channel: usize, is_last| {
        (channel.to_string(), payload(channel, soak.published[channel].fetch_add(1, SeqCst), is_last))
    };
    while !soak.is_over.load(SeqCst) {
        let count = random.usize(1..[600, 100, 200, 8][way]);
        send(soak, way, &Vec::from_iter((0..count).map(|_| next(own[random.usize(..own.len())], false))));
        std::thread::sleep(Duration::from_millis(10));
    }
    own.chunks(100)
        .for_each(|channels| send(soak, way, &Vec::from_iter(channels.iter().map(|&channel| next(channel, true)))));
}
