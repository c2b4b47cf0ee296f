//! Sessions with no socket and no event loop.

use super::*;
use crate::server::config::Sizes;
use crate::{Config, Message, NOW, Origin, Receipt, Topic, mark};
use std::io::{ErrorKind, IoSlice};
use std::sync::Arc;
use std::task::Waker;

struct Nowhere;

#[rustfmt::skip]
impl Transport for Nowhere {
    fn peer_address(&self) -> String { String::new() }
    fn local_address(&self) -> String { String::new() }
    fn descriptor(&self) -> i32 { -1 }
    fn age(&self) -> Duration { Duration::ZERO }
    fn idle(&self) -> Duration { Duration::ZERO }
    fn silence(&self) -> Duration { Duration::ZERO }
    fn has_unread_input(&self) -> bool { false }
    fn is_held_up(&self) -> bool { false }
    fn break_if_vanished(&self, _: Duration) -> bool { false }
}

/// Payloads and outcomes, each followed by this byte.
#[derive(Clone)]
struct Words(u8);

static WORDS: Words = Words(b' ');

impl Encoder for Words {
    fn message(&self, _: Origin<'_>, message: Message<'_>, to: &mut Vec<u8>) {
        to.extend(message.data.iter().chain([&self.0]));
    }
}

impl Acknowledge for Words {
    fn write(&self, outcome: Result<Receipt, &Failure>, to: &mut Vec<u8>) {
        to.extend(outcome.map_or_else(|failure| failure.status as usize, |it| it.receivers).to_string().bytes());
        to.push(self.0);
    }
}

/// One connection.
struct Bench {
    services: Services,
    delivery: Delivery,
    peer: Peer,
}

impl Bench {
    fn new(options: Options) -> Self {
        let engine = Engine::new(Config::default()).unwrap();
        let sizes = Sizes::new(&options, engine.config()).unwrap();
        let services = Services::new(&engine, options, sizes, std::slice::from_ref(Waker::noop())).unwrap();
        let (mut delivery, peer) = (services.new_delivery(), Peer::new(1, Arc::clone(&services.access.anyones)));
        delivery.add(0);
        Self { services, delivery, peer }
    }

    fn turn<T>(&mut self, act: impl FnOnce(&mut Session<'_>) -> T) -> T {
        let mut out = Vec::new();
        let mut session =
            Session::new((&self.services, 0), (&mut self.delivery, 0), &mut self.peer, &Nowhere, &mut out);
        (act(&mut session), session.end_turn()).0
    }

    fn read_all(&mut self) -> String {
        let mut text = String::new();
        self.delivery.unblock(0);
        while self.delivery.next_turn().is_some() {
            let take = |slices: &[IoSlice<'_>]| {
                text.extend(slices.iter().map(|slice| str::from_utf8(slice).unwrap()));
                Ok(slices.iter().map(|slice| slice.len()).sum())
            };
            self.delivery.write(0, take).unwrap();
        }
        text
    }
}

#[test]
fn a_list_of_topics_is_subscribed_whole_or_not_at_all_and_a_refused_publish_keeps_its_place() {
    let mut options = Options::default();
    (options.access.password, options.access.public) = (Some("sesame".into()), vec!["news.*".into()]);
    let mut bench = Bench::new(options);
    bench.turn(|session| {
        let topics = &mut ["news.1", "secret"].map(|name| (Topic::from(name), NOW));
        let refusal = session.subscribe(topics, Encoding::of(&WORDS)).unwrap_err();
        assert_eq!((refusal.status, session.subscriptions().total()), (Status::Unauthenticated, 0));
        session.publish("secret".into(), mark::NONE, b"early", WORDS.clone());
        session.authenticate(Some(b"sesame")).unwrap();
        session.subscribe(topics, Encoding::of(&WORDS)).unwrap();
        session.publish("secret".into(), mark::NONE, b"late", WORDS.clone());
        session.catch_up();
        session.out.extend(b"end");
    });
    assert_eq!(bench.read_all(), "401 1 late end");
}

#[test]
fn a_request_waits_for_a_stalled_subscribers_messages_only_if_they_are_many() {
    for (len, must_wait) in [(60_000, false), (70_000, true)] {
        let mut bench = Bench::new(Options::default());
        bench.turn(|session| session.subscribe(&mut [("a".into(), NOW)], Encoding::of(&WORDS))).unwrap();
        bench.services.engine.push("a", vec![b'x'; len]).unwrap();
        bench.delivery.catch_up();
        bench.delivery.write(0, |_| Err(ErrorKind::WouldBlock.into())).unwrap();
        assert_eq!(bench.turn(|session| session.must_wait_for_messages()), must_wait);
        assert!(!bench.peer.try_end_wait(&bench.delivery, 0));
        assert_eq!(bench.read_all().len(), len + 1);
        assert_eq!((bench.peer.try_end_wait(&bench.delivery, 0), bench.peer.wait()), (must_wait, Wait::None));
    }
}
