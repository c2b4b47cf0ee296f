//! Adds this node's publishes to the stream, all that have gathered at a time.

use super::entry::{self, Batch};
use super::{Backplane, HEARTBEAT, Sent, in_doubt, stay_connected, time_for, while_needed};
use crate::server::failure::Status;
use crate::server::shared::Shared;
use redis::{Connection, RedisResult, Script};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

/// An entry takes no further batch past this size.
const ENTRY_BYTES: usize = 1 << 20;
/// The stream keeps entries for this much longer than `max_age`, for a node that is cut off.
const GRACE: Duration = Duration::from_secs(10);

struct Writer<'a> {
    server: &'a Shared,
    backplane: &'a Backplane,
    script: Script,
    entries: u64,
    /// The run of Redis that it last wrote to, and the id at which that entry ended. Both are empty at first.
    last_written: (String, String),
}

pub(super) fn run(server: &Shared) {
    let Some(backplane) = while_needed(server) else { return };
    let mut writer = Writer {
        server,
        backplane,
        script: Script::new(include_str!("append.lua")),
        entries: 0,
        last_written: Default::default(),
    };
    stay_connected(server, |connection, has_worked| writer.write(connection, has_worked));
}

impl Writer<'_> {
    fn write(&mut self, mut connection: Connection, has_worked: &mut bool) -> RedisResult<()> {
        let mut pause = Duration::ZERO;
        while while_needed(self.server).is_some() {
            let batch = self.gather(std::mem::replace(&mut pause, HEARTBEAT));
            self.append(&mut connection, &batch).inspect_err(|error| {
                let failure = error.code().map_or_else(in_doubt, |code| {
                    log_limited!(Error, "the backplane refuses to store: {error}");
                    Status::Unavailable.because(format_args!("the backplane refuses to store, and says {code}"))
                });
                let sent = self.backplane.state().sent.pop_back_if(|sent| sent.number == self.entries);
                sent.into_iter()
                    .flat_map(|sent| sent.tickets)
                    .for_each(|it| it.answer(self.server, Err(failure.clone())));
            })?;
            *has_worked = true;
        }
        Ok(())
    }

    /// Waits up to `pause` for something to write, and books it as sent.
    fn gather(&mut self, pause: Duration) -> Batch {
        let woken =
            self.backplane.has_work.wait_timeout_while(self.backplane.state(), pause, |state| state.queue.is_empty());
        let (mut state, now) = (woken.unwrap_or_else(PoisonError::into_inner).0, Instant::now());
        let (mut all, mut tickets) = (Batch::default(), Vec::new());
        while let Some((ticket, batch)) = state.queue.pop_front_if(|_| all.bytes.len() < ENTRY_BYTES) {
            // Its client has been told that it failed.
            if ticket.due > now {
                tickets.push(ticket);
                all.append(batch);
            }
        }
        self.entries += 1;
        while state.sent.pop_front_if(|sent| sent.due < now).is_some() {}
        state.sent.push_back(Sent { number: self.entries, due: now + time_for(all.bytes.len()), tickets });
        all
    }

    fn append(&mut self, connection: &mut Connection, batch: &Batch) -> RedisResult<()> {
        let Shared { engine, options, .. } = self.server;
        let mut call = self.script.key(&self.backplane.link.keys);
        call.arg(entry::VERSION).arg(format!("{:x} {}", self.backplane.node, self.entries));
        call.arg(batch.messages).arg(&batch.bytes).arg(&self.last_written);
        // In this order, because the follower declares a loss before it moves past it.
        call.arg(entry::id(engine.latest())).arg(entry::id(engine.lost_before()));
        let max_age = engine.config().max_age.saturating_add(GRACE).as_millis().min(1 << 40) as u64;
        self.last_written = call.arg(options.backplane.max_size).arg(max_age).invoke(connection)?;
        Ok(())
    }
}
