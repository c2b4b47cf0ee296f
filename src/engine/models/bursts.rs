//! A burst, whose later pushes neither look their channel up nor read the clock.

use super::*;

/// A thread that pushes to `channels` in one burst.
fn burst(world: &World, channels: [&'static str; 2]) -> JoinHandle<[Timestamp; 2]> {
    world.thread(move |world| {
        let outcomes = world.engine.push_each(&channels.map(|name| Push { channel: name.into(), payloads: &["x"] }));
        [0, 1].map(|index| outcomes[index].as_ref().unwrap().timestamp)
    })
}

#[test]
fn burst_against_an_empty_poll() {
    model(&[Light, Heavy], 2, |world| {
        let pusher = burst(world, ["b", "a"]);
        let (mut seen, cursor) = world.poll("a", OLDEST);
        let [_, pushed] = pusher.join().unwrap();
        seen.extend(world.poll("a", cursor).0);
        assert_eq!(seen, in_order([pushed]));
    });
}

#[test]
fn burst_against_resume_cursor() {
    model(&[Light], 2, |world| {
        let mut reader = world.reader(&[everything()], NOW);
        let pusher = burst(world, ["b", "a"]);
        let (mut seen, cursor) = (drain(&mut reader), reader.resume_cursor().unwrap());
        let pushed = pusher.join().unwrap();
        seen.extend(world.poll(everything(), cursor).0);
        assert_eq!(seen, pushed.map(Seen::Message));
    });
}

/// The other push may take the burst's stripe, or make a channel that the burst has found absent.
#[test]
fn burst_against_push() {
    model(&[Light], 2, |world| {
        let pusher = burst(world, ["b", "a"]);
        let own = world.push("a");
        let [first, second] = pusher.join().unwrap();
        assert!(first < second && second < world.push("c"));
        assert_eq!(world.poll("a", OLDEST).0, in_order([own, second]));
    });
}

#[test]
fn burst_against_retirement() {
    model(&[Light], 2, |world| {
        let zero = world.push("a");
        world.let_everything_age();
        let pusher = burst(world, ["b", "a"]);
        world.engine.expire();
        let [_, one] = pusher.join().unwrap();
        assert_eq!(world.poll("a", zero).0, in_order([one]));
        world.assert_nothing_remains();
    });
}

/// The burst may count the patterns before one is added, and append afterwards.
#[test]
fn burst_against_a_new_pattern() {
    model(&[Light], 2, |world| {
        let start = world.engine.cursor();
        let pusher = burst(world, ["b", "a"]);
        let mut reader = world.reader(&[everything()], start);
        let pushed = pusher.join().unwrap();
        assert_eq!(drain_until(&mut reader, pushed[1]), pushed.map(Seen::Message));
    });
}
