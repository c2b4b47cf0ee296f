//! `tmq pub`.

use crate::Outcome;
use crate::link::{Address, Requests};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    channel: OsString,
    /// Without it, each line of standard input is a message
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    #[command(flatten)]
    address: Address,
}

/// Succeeds once the server has acknowledged every message.
pub(crate) fn run(Arguments { channel, message, address }: Arguments) -> Outcome {
    let (mut requests, mut replies) = address.connect()?;
    let mut longest = 0;
    if message.is_none() {
        requests.send(&[b"CONFIG", b"GET", b"proto-max-bulk-len"])?;
        longest = String::from_utf8(replies.read()?.pop().unwrap_or_default())?.parse()?;
    }
    let note = if message.is_none() { "; some later lines may have been published" } else { "" };
    // On its own thread, so that a refusal ends the command while input still comes, or never does.
    let sender = std::thread::spawn(move || {
        let channel = channel.as_encoded_bytes();
        let sent = match message {
            Some(message) => requests.add(&[b"PUBLISH", channel, message.as_encoded_bytes()]),
            None => publish_lines(&mut requests, channel, longest),
        };
        sent.and(requests.send(&[b"QUIT"]))
    });
    for number in 1.. {
        if replies.read().map_err(|error| format!("message {number}: {error}{note}"))? == [b"OK"] {
            break;
        }
    }
    Ok(sender.join().map_err(|_| "reading the input failed")??)
}

fn publish_lines(requests: &mut Requests, channel: &[u8], longest: u64) -> io::Result<()> {
    let (mut input, mut line) = (BufReader::with_capacity(1 << 16, io::stdin().lock()), Vec::new());
    // A line that is cut here is still too long, so the server refuses it.
    while input.by_ref().take(longest + 3).read_until(b'\n', &mut line)? > 0 {
        requests.add(&[
            b"PUBLISH",
            channel,
            line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(&line),
        ])?;
        if !line.ends_with(b"\n") {
            break;
        }
        line.clear();
        if !input.buffer().contains(&b'\n') {
            requests.0.flush()?;
        }
    }
    Ok(())
}
