//! Reads the stream into this node's engine. Starting, keeping up and catching up are all this one loop.
//!
//! Each entry says where the one before it ended. If that is not where this node has come to,
//! something is missing, whatever the cause.

use super::entry;
use super::{Backplane, PATIENCE, in_doubt};
use crate::engine::replica::Replica;
use crate::server::sequencer::Load;
use crate::{Push, Receipt, Timestamp};
use redis::{Connection, ErrorKind, RedisResult, Value};
use std::time::{Duration, Instant};

/// It asks for about this much at a time, going by the entries that it had last.
const BYTES_PER_READ: usize = 2 << 20;
const MAX_ENTRIES_PER_READ: usize = 512;
const PAUSE_FOR_THE_LOOPS: Duration = Duration::from_micros(200);

struct Follower<'a> {
    backplane: &'a Backplane,
    replica: Replica,
    /// The id to read on from.
    last_id: Vec<u8>,
}

struct Entry<'a> {
    time: Timestamp,
    after: Timestamp,
    count: u32,
    sender: &'a str,
    delivered: Option<Timestamp>,
    data: &'a [u8],
}

fn bytes(value: &Value) -> Option<&[u8]> {
    if let Value::BulkString(bytes) = value { Some(bytes) } else { None }
}

fn parse<'a>(id: &[u8], fields: &'a [Value]) -> Option<Entry<'a>> {
    let field =
        |name: &str| bytes(&fields.as_chunks::<2>().0.iter().find(|pair| bytes(&pair[0]) == Some(name.as_bytes()))?[1]);
    let text = |name| str::from_utf8(field(name)?).ok();
    text("version").filter(|&version| version == entry::VERSION)?;
    let (time, after) = (entry::time(id)?, entry::time(field("after")?)?);
    Some(Entry {
        time,
        after,
        count: text("count")?.parse().ok()?,
        sender: text("sender")?,
        delivered: field("delivered").and_then(entry::time),
        data: field("data")?,
    })
}

pub(super) fn run(backplane: &Backplane, replica: Replica) {
    let mut follower = Follower { backplane, replica, last_id: b"0-0".into() };
    backplane.stay_connected(|connection, has_worked| follower.read_on(connection, has_worked));
}

impl Follower<'_> {
    fn read_on(&mut self, mut connection: Connection, has_worked: &mut bool) -> RedisResult<()> {
        connection.set_read_timeout(Some(2 * PATIENCE))?;
        let mut count = 1;
        while self.backplane.is_needed() {
            let (entries, mut size) = (self.read(&mut connection, count)?, 1);
            for entry in &entries {
                if let Some([Value::BulkString(id), Value::Array(fields)]) = entry.as_sequence() {
                    size += self.follow(id, fields);
                }
            }
            *has_worked = true;
            if entries.len() == count && (count == MAX_ENTRIES_PER_READ || size > BYTES_PER_READ / 2) {
                self.note_busy();
            }
            count =
                (entries.len() * BYTES_PER_READ / size).clamp(1, MAX_ENTRIES_PER_READ.min(2 * entries.len().max(1)));
        }
        Ok(())
    }

    fn read(&self, connection: &mut Connection, count: usize) -> RedisResult<Vec<Value>> {
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(count).arg("BLOCK").arg(PATIENCE.as_millis() as u64);
        command.arg("STREAMS").arg(&self.backplane.link.keys[0]).arg(&self.last_id);
        let streams: Option<std::collections::HashMap<String, Vec<Value>>> = match command.query(connection)? {
            Value::Array(mut streams) => streams.pop().map(redis::from_redis_value).transpose()?,
            other => redis::from_redis_value(other)?,
        };
        // Our own writer is never silent for so long, so it must be writing elsewhere, or not at all.
        let silent = || (ErrorKind::Client, "no entry has come for a second").into();
        streams.and_then(|streams| streams.into_values().next()).ok_or_else(silent)
    }

    /// Returns the entry's size.
    fn follow(&mut self, id: &[u8], fields: &[Value]) -> usize {
        self.last_id = id.into();
        let reached = self.replica.engine.latest();
        let Some(entry) = parse(id, fields).filter(|entry| entry.time > reached) else {
            log_limited!(Error, "the backplane has an entry that is not of format {}", entry::VERSION);
            self.lose(entry::time(id).unwrap_or(0).max(reached + 1));
            return 0;
        };
        if entry.after != reached {
            self.lose(if entry.after > reached { entry.after.min(entry.time) } else { entry.time });
        }
        self.replica.advance(entry.time);
        let (end, receipts) = (entry.time + u64::from(entry.count), self.push(entry.data));
        self.replica.advance(end);
        self.last_id = entry::id(end).into();
        let (node, number) = entry.sender.split_once(' ').unwrap_or_default();
        let node = u64::from_str_radix(node, 16).ok();
        if let (true, Ok(number)) = (node == Some(self.backplane.node), number.parse()) {
            let mut receipts = receipts.into_iter();
            for ticket in self.backplane.came_back(number) {
                let own: Vec<_> = receipts.by_ref().take(ticket.runs).collect();
                (ticket.callback)(own.into_iter().collect::<Option<_>>().ok_or_else(in_doubt));
            }
        }
        self.book(end, entry.data.len(), node.zip(entry.delivered));
        // Only until the loops have read it. Their sockets may take long, and this node must still hear its own entries.
        while self.backplane.pressure.read.is_behind() && self.backplane.is_needed() {
            self.note_busy();
            std::thread::sleep(PAUSE_FOR_THE_LOOPS);
        }
        entry.data.len()
    }

    /// Books an entry that has been pushed, and its sender's report.
    fn book(&self, end: Timestamp, size: usize, report: Option<(u64, Timestamp)>) {
        let (backplane, now) = (self.backplane, Instant::now());
        let mut state = backplane.state();
        let was_urgent = state.credit.is_report_urgent();
        state.credit.add_entry(end, size, backplane.pressure.offered.total());
        report.inspect(|&(node, delivered)| state.credit.add_report(node, delivered, now));
        backplane.update_pressure(&mut state, now);
        if !was_urgent && state.credit.is_report_urgent() {
            backplane.flush();
        }
    }

    fn note_busy(&self) {
        self.backplane.state().busy_at = Some(Instant::now());
    }

    /// Returns a receipt for each run that could be pushed.
    fn push(&mut self, mut data: &[u8]) -> Vec<Option<Receipt>> {
        let (mut runs, mut payloads, mut is_whole) = (Vec::new(), Vec::new(), true);
        while is_whole && !data.is_empty() {
            is_whole = entry::take_run(&mut data, &mut payloads).map(|run| runs.push(run)).is_some();
        }
        let (engine, mut load) = (&self.backplane.engine, Load::default());
        let (mut receipts, mut time) = (Vec::with_capacity(runs.len()), engine.latest());
        for runs in runs.chunk_by(|run, next| run.mark == next.mark) {
            let pushes =
                runs.iter().map(|run| Push { channel: run.channel, payloads: &payloads[run.payloads.clone()] });
            engine.push_each_counted(&Vec::from_iter(pushes), runs[0].mark, |push, outcome| {
                time += push.payloads.len() as u64;
                match &outcome {
                    Ok(pushed) => load.add(push, *pushed),
                    Err(error) => {
                        log_limited!(
                            Error,
                            "cannot take a message from the backplane: {error}; give all nodes the same limits"
                        );
                        self.lose(time);
                    }
                }
                receipts.push(outcome.ok().map(|pushed| pushed.0));
            });
        }
        if !is_whole {
            log_limited!(Error, "the backplane has a malformed entry");
            self.lose(time + 1);
        }
        // Until then nobody subscribes, and the loops may not even run.
        if self.backplane.check_warm().is_ok() {
            self.backplane.pressure.add(0, load);
        }
        receipts
    }

    fn lose(&mut self, time: Timestamp) {
        if self.backplane.check_warm().is_ok() {
            log_limited!(Warn, "the backplane may have lost messages, so every subscriber gets a gap");
        }
        self.replica.declare_loss(time);
        self.backplane.pressure.wake_loops();
    }
}
