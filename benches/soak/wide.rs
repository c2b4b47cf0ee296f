//! 300,000 channels that get a message each in turn. Two gateways follow two thirds of them, and stall and resume.
//! The last third has no subscriber, so those channels retire when their history is gone. A poller resumes channels
//! of every third, and channels that never had a message, from cursors that are up to 16 seconds old.

use crate::Soak;
use crate::follower::{Follower, Protocol, number_of, publish_numbers};
use crate::numbered::NumberedStream;
use crate::server::{Client, request};
use crate::support::SetOnDrop;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

pub const CHANNELS: u64 = 300_000;
const BATCH: u64 = 500;

/// The name ends with no digit, so the patterns of the other subscribers do not match it.
fn channel_of(number: u64) -> String {
    format!("wide.{}.x", number % CHANNELS)
}

fn gateway(mut stream: NumberedStream<'_>, mut random: fastrand::Rng, published: &AtomicU64, is_over: &AtomicBool) {
    while !is_over.load(SeqCst) {
        stream.read_to(published.load(SeqCst));
        match random.u8(..100) {
            0 => stream.resume(),
            1..4 => thread::sleep(Duration::from_millis(random.u64(..3000))),
            _ => thread::sleep(Duration::from_millis(100)),
        }
    }
    stream.read_to(published.load(SeqCst));
    stream.finish();
}

/// Polls a channel from `since`, and checks the reply against the numbers that were published after it.
fn probe(soak: &Soak, client: &mut Client, channel: &str, since: u64, expected: &[u64]) {
    client.send(request(&["TMQ.POLL", channel, &since.to_string()]));
    let Some(reply) = client.frame() else {
        soak.count_closed(format_args!("the poller of {channel}"));
        *client = soak.server.connect();
        return;
    };
    let [_, gap, messages] = reply.items() else { panic!("{reply}") };
    let numbers = Vec::from_iter(messages.items().iter().map(|message| number_of(&message.items()[1].to_string())));
    assert!(expected.ends_with(&numbers), "{channel} has {numbers:?} of {expected:?}");
    let has_gap = gap.to_string() != "0";
    soak.gaps.fetch_add(has_gap.into(), SeqCst);
    soak.checked.fetch_add(numbers.len() as u64, SeqCst);
    soak.count_missing((expected.len() - numbers.len()) as u64, has_gap);
}

/// Goes on until the soak is over and every channel has had a message. Returns how many were published.
pub fn run(soak: &Soak) -> u64 {
    let (published, is_over) = (&AtomicU64::new(0), &AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = SetOnDrop(is_over);
        for first in 0..2 {
            let channels = Vec::from_iter((first..CHANNELS).step_by(3).map(channel_of));
            let follower = Follower::live(&soak.server, Protocol::Cursors, &channels);
            let stream = NumberedStream::new(soak, follower, first, 3, channel_of);
            scope.spawn(move || gateway(stream, fastrand::Rng::with_seed(first), published, is_over));
        }
        let (mut poller, mut random, mut end) = (soak.server.connect(), fastrand::Rng::with_seed(2), 0);
        let mut checkpoints = VecDeque::new();
        while !soak.is_over.load(SeqCst) || end < CHANNELS {
            checkpoints.retain(|(taken, _, _): &(Instant, u64, u64)| taken.elapsed() < Duration::from_secs(16));
            checkpoints.push_back((Instant::now(), soak.server.cursor(), end));
            publish_numbers(&soak.server, end..end + BATCH, random.usize(20..600), channel_of);
            end += BATCH;
            published.store(end, SeqCst);
            let (_, since, first) = checkpoints[random.usize(..checkpoints.len())];
            for _ in 0..5 {
                let number = first + random.u64(..CHANNELS);
                let expected = Vec::from_iter((number..end).step_by(CHANNELS as usize));
                probe(soak, &mut poller, &channel_of(number), since, &expected);
            }
            probe(soak, &mut poller, &format!("never.{}.x", random.u32(..)), since, &[]);
            thread::sleep(Duration::from_millis(if soak.is_over.load(SeqCst) { 0 } else { 40 }));
        }
        end
    })
}
