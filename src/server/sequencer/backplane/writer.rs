//! Adds this node's publishes to the stream, all that have gathered at a time.

use super::entry::{self, Batch};
use super::{Backplane, HEARTBEAT, Sent, in_doubt, time_for};
use crate::server::failure::Status;
use redis::{Connection, RedisResult, Script};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

/// An entry takes no further batch past this size.
const ENTRY_BYTES: usize = 1 << 20;
const SMALL_ENTRY: usize = 8 << 10;
/// The stream keeps entries for this much longer than `max_age`, for a node that is cut off.
const GRACE: Duration = Duration::from_secs(10);
/// The longest pause while messages are waiting, or other nodes may be waiting to hear how far this one has delivered.
const URGENT_PAUSE: Duration = Duration::from_millis(5);

struct Writer<'a> {
    backplane: &'a Backplane,
    script: Script,
    entries: u64,
    /// The run of Redis that it last wrote to, and the id at which that entry ended. Both are empty at first.
    last_written: (String, String),
}

pub(super) fn run(backplane: &Backplane) {
    let mut writer = Writer {
        backplane,
        script: Script::new(include_str!("append.lua")),
        entries: 0,
        last_written: Default::default(),
    };
    backplane.stay_connected(|connection, has_worked| writer.write(connection, has_worked));
}

impl Writer<'_> {
    fn write(&mut self, mut connection: Connection, has_worked: &mut bool) -> RedisResult<()> {
        let mut pause = Duration::ZERO;
        while self.backplane.is_needed() {
            let (batch, delivered) = self.gather(std::mem::replace(&mut pause, HEARTBEAT));
            self.append(&mut connection, &batch, &delivered).inspect_err(|error| {
                let failure = error.code().map_or_else(in_doubt, |code| {
                    log_limited!(Error, "the backplane refuses to store: {error}");
                    Status::Unavailable.because(format_args!("the backplane refuses to store, and says {code}"))
                });
                let sent = self.backplane.state().sent.pop_back_if(|sent| sent.number == self.entries);
                sent.into_iter().for_each(|sent| sent.fail(&failure));
            })?;
            *has_worked = true;
        }
        Ok(())
    }

    /// Waits up to `pause` for something to write, and books it as sent. Also returns the id up to which this node
    /// has delivered. That is empty while the node cannot read, so that it slows nobody.
    fn gather(&mut self, pause: Duration) -> (Batch, String) {
        let (backplane, start) = (self.backplane, Instant::now());
        let mut state = backplane.state();
        // An entry costs much more than a message, so a few messages wait for the entry that is on its way.
        while state.queue.is_empty() || (state.queued_bytes < SMALL_ENTRY && !state.sent.is_empty()) {
            let is_urgent = state.credit.is_report_urgent() || !state.queue.is_empty();
            let pause = if is_urgent { pause.min(URGENT_PAUSE) } else { pause };
            let Some(left) = pause.checked_sub(start.elapsed()) else { break };
            state = backplane.has_work.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        let (mut all, mut tickets, now) = (Batch::default(), Vec::new(), Instant::now());
        while let Some((ticket, batch)) = state.queue.pop_front_if(|_| all.bytes.len() < ENTRY_BYTES) {
            state.queued_bytes -= batch.bytes.len();
            // Otherwise its client has been told that it failed.
            if state.deadline(ticket.due) > now {
                tickets.push(ticket);
                all.append(batch);
            }
        }
        while state.sent.front().is_some_and(|sent| state.deadline(sent.due) < now) {
            state.sent.pop_front();
        }
        self.entries += 1;
        let bytes = all.bytes.len();
        state.sent.push_back(Sent { number: self.entries, due: now + time_for(bytes), bytes, tickets });
        backplane.update_pressure(&mut state, now);
        let is_urgent = state.credit.is_report_urgent();
        let delivered = state.credit.report(backplane.pressure.offered.done(is_urgent));
        (all, if state.is_healthy(now) { entry::id(delivered) } else { String::new() })
    }

    fn append(&mut self, connection: &mut Connection, batch: &Batch, delivered: &str) -> RedisResult<()> {
        let Backplane { engine, max_size, .. } = self.backplane;
        let mut call = self.script.key(&self.backplane.link.keys);
        call.arg(entry::VERSION).arg(format!("{:x} {}", self.backplane.node, self.entries));
        call.arg(batch.messages).arg(&batch.bytes).arg(&self.last_written);
        // In this order, because the follower declares a loss before it moves past it.
        call.arg(entry::id(engine.latest())).arg(entry::id(engine.lost_before()));
        let max_age = engine.config().max_age.saturating_add(GRACE).as_millis().min(1 << 40) as u64;
        self.last_written = call.arg(max_size).arg(max_age).arg(delivered).invoke(connection)?;
        Ok(())
    }
}
