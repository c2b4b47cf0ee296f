//! Subscribers that stall, drop their connections and come back. Those with cursors must get every
//! message, or a gap in its place. The others must get every one from the first of each connection on.
//! Each `by_` method reads one connection, and returns `None` if the server closed it.

use crate::server::{Client, Frame, request};
use crate::support::text;
use crate::web::{http_request, string};
use crate::{Soak, payload};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::BufRead;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub const WAYS: usize = 7;

struct Subscriber<'a> {
    soak: &'a Soak,
    random: fastrand::Rng,
    /// The cursor of each channel that it follows, and for SSE the id.
    cursors: BTreeMap<String, String>,
    last_id: String,
    has_cursors: bool,
    next: HashMap<usize, u64>,
    /// Channels that have had a gap since their latest message.
    warned: HashSet<usize>,
    finished: HashSet<usize>,
    /// Messages until it drops this connection.
    stamina: usize,
}

impl Subscriber<'_> {
    fn goes_on(&self) -> bool {
        self.stamina > 0 && self.finished.len() < self.cursors.len()
    }

    fn check(&mut self, data: &str) {
        // What a Janus client published comes to the others as its whole object.
        let data = serde_json::from_str::<Value>(data).map_or(data.into(), |object| string(&object["data"]));
        let [channel, number, is_last] = data.splitn(4, ' ').collect::<Vec<_>>()[..3] else { panic!("{data}") };
        let (channel, number, is_last) = (channel.parse().unwrap(), number.parse().unwrap(), is_last == "true");
        assert!(data == payload(channel, number, is_last), "corrupt");
        let expected = self.next.insert(channel, number + 1).unwrap_or(if self.has_cursors { 0 } else { number });
        let missing = number.checked_sub(expected).unwrap_or_else(|| panic!("{number} is repeated on {channel}"));
        self.soak.count_missing(missing, self.warned.remove(&channel));
        self.soak.checked.fetch_add(1, SeqCst);
        self.finished.extend(is_last.then_some(channel));
        self.stamina = self.stamina.saturating_sub(1);
        if self.random.usize(..50 * self.cursors.len()) == 0 {
            std::thread::sleep(Duration::from_millis(self.random.u64(..3000)));
        }
    }

    fn note_gap(&mut self, channel: &str) {
        let channel = channel.parse().unwrap();
        self.soak.gaps.fetch_add(1, SeqCst);
        self.warned.insert(channel);
        // It may stand for the last message.
        self.finished.extend(self.soak.is_over.load(SeqCst).then_some(channel));
    }

    /// For those without cursors, which cannot know whether they came in time for the last messages.
    /// `next` reads a frame, and gives its payload if it is a message.
    fn listen(
        &mut self,
        mut client: Client,
        mut next: impl FnMut(&mut Client) -> Option<Option<String>>,
    ) -> Option<()> {
        self.next.clear();
        let (socket, soak) = (client.0.get_ref().try_clone().unwrap(), self.soak);
        while self.stamina > 0 && !soak.is_over.load(SeqCst) {
            socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
            if client.0.fill_buf().is_ok() {
                socket.set_read_timeout(Some(crate::support::PATIENCE)).unwrap();
                next(&mut client)?.into_iter().for_each(|data| self.check(&data));
            }
        }
        Some(())
    }

    fn by_redis(&mut self, command: &str, topics: Vec<String>) -> Option<()> {
        let mut client = self.soak.server.connect();
        client.send(request(&[vec![command.into()], topics].concat()));
        self.listen(client, |client| {
            let Frame::List(items) = client.frame()? else { return None };
            match &items[0].to_string()[..] {
                "message" | "pmessage" => Some(Some(text(items[items.len() - 1].bytes()))),
                "subscribe" | "psubscribe" => Some(None),
                _ => None,
            }
        })
    }

    fn by_janus(&mut self) -> Option<()> {
        let mut client = Client::connect(self.soak.server.address_of("janus"));
        self.cursors
            .keys()
            .for_each(|channel| client.send(format!("{}\0", json!({ "action": "subscribe", "data": channel }))));
        self.listen(client, |client| {
            let mut frame = Vec::new();
            client.0.read_until(1, &mut frame).ok()?;
            let object = serde_json::from_slice::<Value>(frame.strip_suffix(&[1])?).unwrap_or_default();
            Some(object.get("data").map(string))
        })
    }

    fn by_events(&mut self) -> Option<()> {
        let query: String = self.cursors.keys().map(|channel| format!("channel={channel}&")).collect();
        let mut stream = self.soak.server.web().events(&format!("{query}since=0"), &self.last_id);
        while self.goes_on() {
            let event = stream.try_event().ok()?;
            self.last_id.clone_from(&stream.last_id);
            let object = || serde_json::from_str::<Value>(&event.data).unwrap();
            match &event.name[..] {
                "heartbeat" => {}
                "gap" => self.note_gap(&string(&object()["channel"])),
                _ => self.check(&string(&object()["data"])),
            }
        }
        Some(())
    }

    fn by_websocket(&mut self) -> Option<()> {
        let mut socket = self.soak.server.web().websocket("");
        socket.send(
            self.cursors
                .iter()
                .map(|(channel, since)| json!({ "type": "subscribe", "channel": channel, "since": since }))
                .collect(),
        );
        while self.goes_on() {
            let event: Value =
                serde_json::from_str(socket.0.read().ok().filter(|it| !it.is_close())?.to_text().unwrap()).unwrap();
            let fresh = event["cursors"].as_object().into_iter().flatten();
            self.cursors.extend(fresh.map(|(channel, cursor)| (channel.clone(), string(cursor))));
            if event["type"] == "gap" || event["type"] == "message" {
                self.cursors.insert(string(&event["channel"]), string(&event["cursor"]));
                match event.get("data") {
                    Some(data) => self.check(&string(data)),
                    None => self.note_gap(&string(&event["channel"])),
                }
            }
        }
        Some(())
    }

    fn by_polls(&mut self, over_http: bool) -> Option<()> {
        let mut client = if over_http { self.soak.server.web() } else { self.soak.server.connect() };
        while self.goes_on() {
            let (channel, since) =
                self.cursors.iter().map(|(channel, since)| (channel.clone(), since.clone())).next().unwrap();
            let (cursor, is_gap, messages): (_, _, Vec<_>) = if over_http {
                client.send(http_request("GET", &format!("/channels/{channel}?since={since}&wait=1"), "", b""));
                let page = client.try_response().filter(|response| response.status == 200)?.json();
                (
                    string(&page["cursor"]),
                    page["gap"] == true,
                    page["messages"].as_array().unwrap().iter().map(|it| string(&it["data"])).collect(),
                )
            } else {
                client.send(request(&["TMQ.POLL", &channel, &since, "BLOCK", "1000"]));
                let page = client.frame()?;
                let [cursor, gap, messages] = page.items() else { panic!("{page}") };
                (
                    cursor.to_string(),
                    gap.to_string() != "0",
                    messages.items().iter().map(|it| it.items()[1].to_string()).collect(),
                )
            };
            is_gap.then(|| self.note_gap(&channel));
            self.cursors.insert(channel, cursor);
            messages.iter().for_each(|data| self.check(data));
        }
        Some(())
    }
}

pub fn run(soak: &Soak, index: usize) {
    let (way, channels, mut random) = (index % WAYS, soak.published.len(), fastrand::Rng::with_seed(index as u64));
    let count = [channels / 10, channels / 10, channels / 10, 64, channels / 10, 1, 1][way];
    let cursors = random
        .choose_multiple(0..channels, count.clamp(1, 3000))
        .iter()
        .map(|it| (it.to_string(), "0".into()))
        .collect();
    let mut it = Subscriber {
        soak,
        random,
        cursors,
        last_id: String::new(),
        has_cursors: way > 2,
        next: HashMap::new(),
        warned: HashSet::new(),
        finished: HashSet::new(),
        stamina: 1,
    };
    while if it.has_cursors { it.finished.len() < it.cursors.len() } else { !soak.is_over.load(SeqCst) } {
        it.stamina = it.random.usize(1..=30 * it.cursors.len());
        soak.connections.fetch_add(1, SeqCst);
        let outcome = match way {
            0 => it.by_redis("SUBSCRIBE", it.cursors.keys().cloned().collect()),
            1 => it.by_redis("PSUBSCRIBE", vec![format!("*{}", index / WAYS)]),
            2 => it.by_janus(),
            3 => it.by_events(),
            4 => it.by_websocket(),
            _ => it.by_polls(way == 5),
        };
        if outcome.is_none() {
            soak.count_closed(format_args!("subscriber {index}"));
        }
    }
    // No message came after these gaps. Each is false if the subscriber already had its channel's last.
    for channel in it.warned {
        let had = it.next.get(&channel).copied().unwrap_or(0);
        soak.count_missing(soak.published[channel].load(SeqCst) - had, true);
    }
}
