//! How channels enter and leave the directory.

use super::*;

#[test]
fn retirement_against_push() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        world.let_everything_age();
        let pusher = world.pusher(&["a"]);
        world.engine.expire();
        let one = pusher.join().unwrap()[0];
        assert_eq!(world.poll("a", zero).0, in_order([one]));
        assert_exact(&world.poll("a", zero - 1).0, &[zero, one]);
        assert_eq!(world.engine.stats().channels, 1);
        world.assert_nothing_remains();
    });
}

#[test]
fn retirement_against_a_poll() {
    model(&[Light, Heavy], 2, |world| {
        let zero = world.push("a");
        world.let_everything_age();
        let expiry = world.thread(|world| world.engine.expire());
        assert!(matches!(world.poll("a", zero - 1).0[..], [Seen::Gap(_)]));
        assert_eq!(world.poll("a", zero).0, []);
        expiry.join().unwrap();
        assert_eq!(world.engine.stats().channels, 0);
        assert_eq!(world.poll("b", zero - 1).0, []);
    });
}

#[test]
fn folding_tombstones_against_retirement_and_a_poll() {
    model(&[Light], 2, |world| {
        let zero = world.push("a");
        world.evict_chunk();
        let one = world.push("b");
        let folder = world.thread(|world| world.engine.shared().directory.tombstones.fold_until(NOW));
        world.evict_chunk();
        let assert_remembered = || {
            assert_eq!(world.poll("a", zero - 1).0, [Seen::Gap(None)]);
            assert_eq!(world.poll("b", one - 1).0, [Seen::Gap(None)]);
        };
        assert_remembered();
        folder.join().unwrap();
        assert_remembered();
    });
}

#[test]
fn retirement_against_subscribe() {
    model(&[Light], 3, |world| {
        let handle = world.engine.channel("a").unwrap();
        let dropper = spawn(move || drop(handle));
        let mut reader = world.reader(&["a".into()], NOW);
        dropper.join().unwrap();
        let one = world.push("a");
        assert_eq!(drain(&mut reader), in_order([one]));
    });
}

#[test]
fn the_last_holder_against_the_last_message() {
    model(&[Light, Heavy], 3, |world| {
        let handle = world.engine.channel("a").unwrap();
        handle.push("0").unwrap();
        world.let_everything_age();
        let dropper = spawn(move || drop(handle));
        world.engine.expire();
        dropper.join().unwrap();
        let stats = world.engine.stats();
        assert_eq!((stats.channels, stats.bytes), (0, 0));
    });
}

/// The table is full with one channel, so making another rebuilds it.
#[test]
fn rebuild_against_insert_and_remove() {
    model(&[Light], 2, |world| {
        let old = world.engine.channel("a").unwrap();
        let maker = world.thread(|world| world.engine.channel("b").unwrap());
        drop(old);
        let own = [world.engine.channel("b").unwrap(), world.engine.channel("c").unwrap()];
        let other = maker.join().unwrap();
        assert_eq!(other.channel().address(), own[0].channel().address());
        assert_in_the_table(world, &own);
    });
}

#[test]
fn shrinking_against_insert() {
    model(&[Light], 3, |world| {
        drop(world.engine.channel("a").unwrap());
        let shrinker = world.thread(|world| world.engine.shared().directory.shrink());
        let new = world.engine.channel("b").unwrap();
        shrinker.join().unwrap();
        assert_in_the_table(world, &[new]);
    });
}

/// The table has these records and no other, not even a closed one.
fn assert_in_the_table(world: &World, handles: &[ChannelHandle]) {
    let (directory, guard) = (&world.engine.shared().directory, &crossbeam_epoch::pin());
    for handle in handles {
        assert_eq!(directory.get(handle.name(), guard).map(|it| it.address()), Some(handle.channel().address()));
    }
    let mut records = 0;
    directory.for_each(|_, _| records += 1);
    assert_eq!(records, handles.len());
}
