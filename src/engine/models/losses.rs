//! Eviction against those who push and read. What it takes must show as a gap.

use super::*;

/// The push to "b" passes the limit, and evicts all that is older.
fn append_against_eviction(world: &World, payload: &'static str) {
    let zero = world.engine.push("a", payload).unwrap();
    let pusher = world.thread(move |world| world.engine.push("a", payload).unwrap());
    world.engine.push("b", LARGE).unwrap();
    let one = pusher.join().unwrap();
    assert_exact(&world.poll("a", zero - 1).0, &[zero, one]);
    assert_exact(&world.poll("a", zero).0, &[one]);
    // The other pusher may have had the only chunk open.
    world.engine.push("b", LARGE).unwrap();
    assert!(world.engine.stats().evicted > 0);
    world.assert_nothing_remains();
}

#[test]
fn a_light_append_against_eviction() {
    model(&[Full], 1, |world| append_against_eviction(world, "small"));
}

#[test]
fn a_heavy_append_against_eviction() {
    model(&[Full], 1, |world| append_against_eviction(world, LARGE));
}

#[test]
fn promotion_against_eviction() {
    model(&[Promoting], 2, |world| {
        let mut reader = world.reader(&["a".into()], NOW);
        let zero = world.push("a");
        let pusher = world.pusher(&["a"]);
        world.evict_chunk();
        let pushed = [zero, pusher.join().unwrap()[0]];
        assert_exact(&drain(&mut reader), &pushed);
        assert_exact(&world.poll("a", OLDEST).0, &pushed);
        drop(reader);
        world.assert_nothing_remains();
    });
}

fn evictor(world: &World) -> JoinHandle<()> {
    world.thread(if world.is_heavy("a") { World::evict_segment } else { World::evict_chunk })
}

/// The same race as with the whole of eviction above, searched more deeply.
#[test]
fn append_against_the_eviction_of_its_channels_last_message() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        let evictor = evictor(world);
        let one = world.push("a");
        evictor.join().unwrap();
        assert_exact(&world.poll("a", OLDEST).0, &[zero, one]);
        assert_exact(&world.poll("a", zero).0, &[one]);
        world.assert_nothing_remains();
    });
}

/// The segment that the reader's own links to may be gone when it gets there.
#[test]
fn two_trims_overtake_a_reader() {
    model(&[Heavy], 2, |world| {
        let mut reader = world.reader(&["a".into()], NOW);
        let pushed = ["a"; 5].map(|channel| world.push(channel));
        let mut seen = Vec::from_iter(reader.try_recv(1).iter().map(Seen::from));
        let evictor = world.thread(|world| (0..2).for_each(|_| world.evict_segment()));
        seen.extend(drain(&mut reader));
        evictor.join().unwrap();
        assert_exact(&seen, &pushed);
    });
}

/// The message expires, and its channel retires, before its pusher has left the notice.
#[test]
fn expiry_overtakes_a_pusher_that_owes_a_pattern_its_notice() {
    model(&[Light], 2, |world| {
        let mut reader = world.reader(&[everything()], NOW);
        let pusher = world.pusher(&["a"]);
        world.let_everything_age();
        world.engine.expire();
        let cursor = world.engine.latest();
        let seen = drain_until(&mut reader, cursor);
        let mut pushed = pusher.join().unwrap();
        pushed.retain(|&pushed| pushed <= cursor);
        assert_no_silent_loss(&seen, &pushed);
    });
}

#[test]
fn eviction_overtakes_a_poll() {
    model(&[Light, Heavy], 2, |world| {
        let pushed = ["a"; 3].map(|channel| world.push(channel));
        let evictor = evictor(world);
        let (mut seen, cursor) = world.poll("a", OLDEST);
        evictor.join().unwrap();
        seen.extend(world.poll("a", cursor).0);
        assert_exact(&seen, &pushed);
    });
}

fn eviction_overtakes_a_reader(world: &World, topic: Topic<'_>, check: fn(&[Seen], &[Timestamp])) {
    let mut reader = world.reader(&[topic], NOW);
    let pushed = ["a"; 3].map(|channel| world.push(channel));
    let evictor = evictor(world);
    let mut seen = Vec::from_iter(reader.try_recv(1).iter().map(Seen::from));
    reader.release();
    seen.extend(drain(&mut reader));
    evictor.join().unwrap();
    seen.extend(drain(&mut reader));
    check(&seen, &pushed);
    assert_eq!(seen.last(), Some(&Seen::Message(pushed[2])));
}

#[test]
fn eviction_overtakes_a_reader_by_name() {
    model(&[Light, Heavy], 2, |world| eviction_overtakes_a_reader(world, "a".into(), assert_exact));
}

#[test]
fn eviction_overtakes_a_reader_by_pattern() {
    model(&[Light, Heavy], 2, |world| eviction_overtakes_a_reader(world, everything(), assert_no_silent_loss));
}

/// A heavy channel closes, and withdraws its introduction, while the reader takes that up.
#[test]
fn a_channels_end_against_a_pattern() {
    model(&[Light, Heavy], 2, |world| {
        let mut reader = world.reader(&[everything()], NOW);
        let zero = world.push("a");
        let evictor = evictor(world);
        let seen = drain_until(&mut reader, zero);
        evictor.join().unwrap();
        assert_no_silent_loss(&seen, &[zero]);
    });
}

#[test]
fn a_channels_end_against_a_pattern_that_replays() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        let evictor = evictor(world);
        let seen = world.poll(everything(), OLDEST).0;
        evictor.join().unwrap();
        assert_no_silent_loss(&seen, &[zero]);
    });
}

/// The message and its log may both be gone before its pusher, or the evictor, has rung the reader.
#[test]
fn a_cursor_does_not_pass_a_loss_that_nobody_has_rung_for() {
    model(&[Heavy], 2, |world| {
        let mut reader = world.reader(&[everything()], NOW);
        let zero = world.push("a");
        assert_eq!(drain(&mut reader), in_order([zero]));
        assert!(reader.sleep(std::task::Waker::noop()));
        let shared = world.engine.shared();
        let (_, heavy) = shared.history.scheduled().next().unwrap();
        // A pusher that has stalled just after its append.
        let pusher = shared.pushers.announce(shared.directory.hash("a".into()));
        let growth = || log::Growth { quick: 0, expected_bytes: 0, max_bytes: 0 };
        let how = log::Append { pool: &shared.pool, growth, mark: 0 };
        let mut stamps = shared.timeline.stamps(None, pusher.stripe(), 1);
        assert!(heavy.log.append(&how, &mut stamps, None, b"a", &[[]; 0]).is_ok());
        let (one, evictor) = (heavy.log.tail().1.last, evictor(world));
        let seen = drain_until(&mut reader, one);
        evictor.join().unwrap();
        assert_exact(&seen, &[one]);
    });
}

/// A loss may be found only after the poll has stopped reading.
#[test]
fn a_poll_of_a_pattern_from_now_gives_a_real_cursor() {
    model(&[Light], 2, |world| {
        let pusher = world.thread(|world| {
            world.push("a");
            world.evict_chunk();
        });
        let cursor = world.poll(everything(), NOW).1;
        pusher.join().unwrap();
        assert!(cursor <= world.engine.latest());
    });
}

#[test]
fn expiry_spares_what_a_reader_has_yet_to_read() {
    model(&[Light, Heavy, Promoting], 2, |world| {
        let mut reader = world.reader(&["a".into(), everything()], NOW);
        let pushed = [world.push("a"), world.push("a")];
        world.let_everything_age();
        let expiry = world.thread(|world| world.engine.expire());
        let seen = drain(&mut reader);
        expiry.join().unwrap();
        assert_eq!(seen, [pushed[0], pushed[0], pushed[1], pushed[1]].map(Seen::Message));
    });
}
