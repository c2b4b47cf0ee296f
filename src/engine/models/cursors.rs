//! Taking a cursor, for one channel or for all, while a push is under way.

use super::*;

/// `take` returns a cursor and what it saw up to there. Reading `topic` on from it must yield the rest.
fn append_against(world: &World, topic: Topic<'_>, take: impl FnOnce() -> (Vec<Seen>, Timestamp)) {
    let pusher = world.pusher(&["a"]);
    let (mut seen, cursor) = take();
    let pushed = pusher.join().unwrap();
    seen.extend(world.poll(topic, cursor).0);
    assert_eq!(seen, in_order(pushed));
}

/// The messages of "a" that are there now, between two cursors. Polling for more than those would fence.
fn between(world: &World, start: Timestamp, cursor: Timestamp) -> (Vec<Seen>, Timestamp) {
    let handle = world.engine.channel("a").unwrap();
    let shared = world.engine.shared();
    let polled = shared.read(handle.channel(), shared.start(handle.channel(), start), 100);
    (in_order(polled.messages().map(|message| message.timestamp).filter(|&timestamp| timestamp <= cursor)), cursor)
}

#[test]
fn append_against_now() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        append_against(world, "a".into(), || between(world, zero, world.engine.now("a").unwrap()));
    });
}

#[test]
fn append_against_an_empty_poll() {
    model(&[Light, Heavy, Promoting], 2, |world| {
        let zero = world.push("a");
        append_against(world, "a".into(), || world.poll("a", zero));
    });
}

#[test]
fn creation_against_an_empty_poll() {
    model(&[Light, Coarse], 3, |world| append_against(world, "a".into(), || world.poll("a", OLDEST)));
}

#[test]
fn append_against_the_engines_cursor() {
    model(&[Light, Heavy, Promoting, Coarse], 2, |world| {
        let zero = world.push("a");
        append_against(world, "a".into(), || between(world, zero, world.engine.cursor()));
    });
}

/// The pusher reads the clock while the channel is light, and appends when it is light again.
#[test]
fn a_fence_outlasts_the_log_that_it_was_in() {
    model(&[Light], 2, |world| {
        let (_handle, shared) = (world.engine.channel("a").unwrap(), world.engine.shared());
        append_against(world, "a".into(), || {
            world.promote("a");
            let taken = world.poll("a", OLDEST);
            shared.history.scheduled().for_each(|(_, heavy)| shared.close_log(&heavy, &shared.counters.expired));
            taken
        });
    });
}

#[test]
fn creation_against_a_poll_of_a_pattern() {
    model(&[Light, Heavy], 2, |world| append_against(world, everything(), || world.poll(everything(), OLDEST)));
}

fn append_against_resume_cursor(world: &World, topic: Topic<'_>) {
    let mut reader = world.reader(&[topic], NOW);
    append_against(world, "a".into(), || (drain(&mut reader), reader.resume_cursor().unwrap()));
}

#[test]
fn append_against_resume_cursor_by_name() {
    model(&[Light, Heavy], 2, |world| append_against_resume_cursor(world, "a".into()));
}

#[test]
fn append_against_resume_cursor_by_pattern() {
    model(&[Light, Heavy], 2, |world| append_against_resume_cursor(world, everything()));
}

fn append_against_recv_until(world: &World, topic: Topic<'_>) {
    let mut reader = world.reader(&[topic], NOW);
    // A reader that has gone to sleep looks at a log only when it is rung.
    assert!(reader.sleep(std::task::Waker::noop()));
    let pusher = world.pusher(&["a"]);
    let cursor = world.engine.latest();
    let seen = drain_until(&mut reader, cursor);
    let (early, late): (Vec<_>, Vec<_>) = pusher.join().unwrap().into_iter().partition(|&pushed| pushed <= cursor);
    assert_eq!((seen, drain(&mut reader)), (in_order(early), in_order(late)));
}

#[test]
fn append_against_recv_until_by_name() {
    model(&[Light, Heavy, Coarse], 2, |world| append_against_recv_until(world, "a".into()));
}

#[test]
fn append_against_recv_until_by_pattern() {
    model(&[Light, Heavy], 2, |world| append_against_recv_until(world, everything()));
}

/// The pattern must scan the chunks, where a message whose pusher has stalled does not show yet.
#[test]
fn append_against_a_pattern_whose_notices_have_left() {
    model(&[Light], 2, |world| {
        let mut reader = world.reader(&[everything()], NOW);
        let zero = world.push("b");
        world.promote("b");
        world.evict_chunk();
        let pusher = world.pusher(&["a"]);
        assert!(reader.resume_cursor().unwrap() < zero);
        let cursor = world.engine.latest();
        let seen = drain_until(&mut reader, cursor);
        let pushed = pusher.join().unwrap().into_iter().chain([zero]);
        assert_eq!(seen, in_order(pushed.filter(|&pushed| pushed <= cursor)));
    });
}
