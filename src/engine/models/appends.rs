//! Appends against each other, and against a channel's changes of form.

use super::*;

#[test]
fn append_against_append() {
    model(&[Light, Heavy, Coarse], 2, |world| {
        let zero = world.push("a");
        let other = world.pusher(&["a"]);
        let own = [world.push("a"), world.push("a")];
        let other = other.join().unwrap();
        assert!(own[0] < own[1]);
        assert_eq!(world.poll("a", zero).0, in_order(own.into_iter().chain(other)));
    });
}

#[test]
fn append_against_a_batch() {
    model(&[Light, Heavy], 2, |world| {
        let pusher = world.pusher(&["a"]);
        let last = world.engine.push_batch("a", &["1", "2", "3"]).unwrap().timestamp;
        let other = pusher.join().unwrap()[0];
        let polled = world.engine.poll("a", OLDEST, 100).unwrap();
        let (single, batch): (Vec<_>, Vec<_>) = polled.messages().partition(|message| message.timestamp == other);
        assert!(polled.gap.is_none() && polled.messages().is_sorted_by(|one, next| one.timestamp < next.timestamp));
        assert_eq!(Vec::from_iter(single.iter().chain(&batch).map(|message| message.data)), [b"a", b"1", b"2", b"3"]);
        assert!(batch[2].timestamp == last && world.push("b") > last.max(other));
    });
}

/// With the floor ahead of the clock, both want the timestamp just after it.
fn push_to_two_channels_at_once(world: &World) {
    let timeline = &world.engine.shared().timeline;
    let floor = timeline.latest() + 1000;
    timeline.raise(floor);
    let pusher = world.pusher(&["b"]);
    let (own, other) = (world.push("a"), pusher.join().unwrap()[0]);
    assert!(own != other && own.min(other) > floor);
    assert!(world.push("c") > own.max(other));
}

#[test]
fn two_pushers_never_share_a_timestamp() {
    model(&[Light, Heavy, Coarse], 2, push_to_two_channels_at_once);
}

#[test]
fn two_pushers_in_one_lane_never_share_a_timestamp() {
    model(&[Light], 2, |world| {
        // Under loom, all the other stripes have the same lane.
        let _first_stripe = world.engine.shared().pushers.announce(u64::MAX);
        push_to_two_channels_at_once(world);
    });
}

#[test]
fn append_against_promotion() {
    model(&[Light], 2, |world| {
        let zero = world.push("a");
        let pusher = world.pusher(&["a"]);
        world.promote("a");
        let one = pusher.join().unwrap()[0];
        assert!(world.is_heavy("a"));
        assert_eq!(world.poll("a", OLDEST).0, in_order([zero, one]));
        world.assert_nothing_remains();
    });
}

#[test]
fn promotion_against_promotion() {
    model(&[Promoting], 2, |world| {
        let zero = world.push("a");
        let pusher = world.pusher(&["a"]);
        let pushed = [zero, world.push("a"), pusher.join().unwrap()[0]];
        assert!(world.is_heavy("a"));
        assert_eq!(world.poll("a", OLDEST).0, in_order(pushed));
        world.assert_nothing_remains();
    });
}

#[test]
fn append_against_demotion() {
    model(&[Heavy], 2, |world| {
        let handle = world.engine.channel("a").unwrap();
        let zero = world.push("a");
        world.let_everything_age();
        let pusher = world.pusher(&["a"]);
        world.engine.expire();
        let one = pusher.join().unwrap()[0];
        assert_eq!(world.poll("a", zero).0, in_order([one]));
        assert_eq!(world.poll("a", OLDEST).0, [Seen::Gap(Some(1)), Seen::Message(one)]);
        drop(handle);
        world.assert_nothing_remains();
    });
}
