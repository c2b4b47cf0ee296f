//! The functions of the module `tinymq_nif`.
//!
//! A call that would hold a normal scheduler for long does nothing and returns `heavy`. The Erlang
//! side then calls its twin, which runs on a dirty scheduler.

mod helper_queue;
mod last;
mod nif_state;
mod once;
mod sender_thread;
mod stream;
mod subscriber;
mod terms;

use helper_queue::Lane;
use nif_state::{NifState, Scheduler};
use rustler::{Atom, Binary, Encoder, Env, LocalPid, NifResult, Term};
use std::time::Duration;
use terms::{Channel, Since, failure};
use tmq::mark::ERLANG_TERM;
use tmq::server::{Options, Server};
use tmq::{Config, Topic};

mod atoms {
    rustler::atoms! {
        ok, none, now, last, undefined, unknown, tasks, send, watch, check, log, tinymq_gap,
        not_started, message_too_large, name_too_large, pattern_too_large, warning, error, info,
    }
}

#[rustler::nif(schedule = "DirtyIo")]
fn start(
    max_age_ms: u64,
    max_memory: usize,
    max_message: usize,
    max_name: usize,
    max_pattern: usize,
) -> NifResult<Atom> {
    let (max_age, tick) = (Duration::from_millis(max_age_ms), Duration::from_nanos(terms::MICROSECOND));
    NifState::start(Config { max_age, max_memory, max_message, max_name, max_pattern, tick, clock: None })?;
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyIo")]
fn stop() -> Atom {
    NifState::stop();
    atoms::ok()
}

#[rustler::nif]
fn set_max_age(milliseconds: u64) -> NifResult<Atom> {
    NifState::get()?.engine.set_max_age(Duration::from_millis(milliseconds));
    Ok(atoms::ok())
}

#[rustler::nif]
fn push(env: Env, channel: Channel, mark: u8, payload: Binary) -> NifResult<u64> {
    NifState::get()?.push(env, Scheduler::Normal, channel.name(), mark, &payload)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn push_dirty(env: Env, channel: Channel, mark: u8, payload: Binary) -> NifResult<u64> {
    NifState::get()?.push(env, Scheduler::Dirty, channel.name(), mark, &payload)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn push_term(env: Env, channel: Channel, term: Term) -> NifResult<u64> {
    NifState::get()?.push(env, Scheduler::Dirty, channel.name(), ERLANG_TERM, &term.to_binary())
}

#[rustler::nif]
fn now(channel: Channel) -> NifResult<u64> {
    Ok(terms::microseconds(NifState::get()?.engine.now(channel.name()).map_err(failure)?))
}

#[rustler::nif]
fn cursor() -> NifResult<u64> {
    Ok(terms::microseconds(NifState::get()?.engine.cursor()))
}

#[rustler::nif]
fn poll<'a>(env: Env<'a>, channel: Channel, since: Since, limit: usize, tell_gaps: bool) -> NifResult<Term<'a>> {
    NifState::get()?.poll(env, Scheduler::Normal, channel.name(), since, limit, tell_gaps)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn poll_dirty<'a>(env: Env<'a>, channel: Channel, since: Since, limit: usize, tell_gaps: bool) -> NifResult<Term<'a>> {
    NifState::get()?.poll(env, Scheduler::Dirty, channel.name(), since, limit, tell_gaps)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn poll_pattern<'a>(env: Env<'a>, glob: Channel, as_string: bool, since: Since, limit: usize) -> NifResult<Term<'a>> {
    let label = stream::Label::for_pattern(as_string);
    NifState::get()?.poll_pattern(env, glob.name().bytes, &label, since.for_pattern()?, limit)
}

/// `label` is the channel as the caller wrote it, encoded, or `none` if gaps cannot be told.
#[rustler::nif]
fn wait(env: Env, channel: Channel, since: Since, pid: Term, label: Term) -> NifResult<u64> {
    NifState::get()?.wait(env, Scheduler::Normal, channel.name(), since, pid, terms::label(label))
}

#[rustler::nif(schedule = "DirtyCpu")]
fn wait_dirty(env: Env, channel: Channel, since: Since, pid: Term, label: Term) -> NifResult<u64> {
    NifState::get()?.wait(env, Scheduler::Dirty, channel.name(), since, pid, terms::label(label))
}

#[rustler::nif(schedule = "DirtyIo")]
fn follow(env: Env, channel: Channel, since: Since, pid: Term, label: Binary) -> NifResult<u64> {
    let nif = NifState::get()?;
    let since = match since {
        Since::Now => nif.engine.now(channel.name()).map_err(failure)?,
        since => nif.cursor(channel.name(), since),
    };
    nif.subscriber(env, pid).follow(&nif, channel.name().into(), since, stream::Label::Term(label.to_vec()))?;
    nif.last.make_room(&nif.engine);
    nif.last.advance(channel.name(), since.min(nif.engine.latest()));
    Ok(terms::microseconds(since))
}

#[rustler::nif(schedule = "DirtyIo")]
fn follow_pattern(env: Env, glob: Channel, as_string: bool, since: Since, pid: Term) -> NifResult<Atom> {
    let (nif, since, label) = (NifState::get()?, since.for_pattern()?, stream::Label::for_pattern(as_string));
    nif.subscriber(env, pid).follow(&nif, Topic::Pattern(glob.name().bytes), since, label)?;
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyIo")]
fn leave(channel: Channel, is_pattern: bool, pid: Term) -> NifResult<Atom> {
    if let Some(subscriber) = NifState::get()?.find(pid) {
        subscriber.leave(if is_pattern { Topic::Pattern(channel.name().bytes) } else { channel.name().into() });
    }
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyCpu")]
fn subscribers(channel: Channel) -> NifResult<usize> {
    Ok(NifState::get()?.engine.receivers(channel.name()))
}

#[rustler::nif(schedule = "DirtyCpu")]
fn stats(env: Env) -> NifResult<Term> {
    let nif = NifState::get()?;
    let stats = nif.engine.stats();
    let metrics = [
        ("channels", stats.channels as u64),
        ("patterns", stats.patterns as u64),
        ("messages", stats.messages),
        ("bytes", stats.bytes as u64),
        ("pushed", stats.pushed),
        ("expired", stats.expired),
        ("evicted", stats.evicted),
        ("gaps", stats.gaps),
        ("processes", nif.subscribers.len() as u64),
    ];
    let pairs = metrics.into_iter().map(|(name, value)| Ok((Atom::from_str(env, name)?, value)));
    Term::map_from_pairs(env, &pairs.collect::<NifResult<Vec<_>>>()?)
}

#[rustler::nif(schedule = "DirtyIo")]
fn listen(flags: Vec<String>) -> NifResult<u16> {
    let (nif, refused) = (NifState::get()?, |cause: String| rustler::Error::Term(Box::new(cause)));
    let server = Server::start(&nif.engine, Options::from_flags(&flags).map_err(refused)?)
        .map_err(|error| refused(error.to_string()))?;
    let port = server.port();
    nif.servers.lock().push((port, server));
    Ok(port)
}

#[rustler::nif(schedule = "DirtyIo")]
fn stop_listening(port: u16) -> NifResult<Atom> {
    let stopped: Vec<_> = NifState::get()?.servers.lock().extract_if(.., |server| server.0 == port).collect();
    drop(stopped);
    Ok(atoms::ok())
}

/// Makes `helper` the one that does a lane's tasks, and gives it again what the last one had begun.
#[rustler::nif(schedule = "DirtyIo")]
fn attach(lane: Lane, helper: LocalPid) -> NifResult<Atom> {
    NifState::get()?.attach(lane, helper);
    Ok(atoms::ok())
}

/// Strikes off the task numbered `done`, and returns the next as `{Number, Task}`, or `none`.
#[rustler::nif(schedule = "DirtyIo")]
fn next_task(env: Env, lane: Lane, done: u64) -> NifResult<Term> {
    Ok(NifState::get()?.helper_queue(lane).next(env, done).unwrap_or_else(|| atoms::none().encode(env)))
}

/// `pid` has room in its mailbox again, where `foreign` messages are not ours.
#[rustler::nif(schedule = "DirtyIo")]
fn resume(pid: Term, foreign: usize) -> NifResult<Atom> {
    NifState::get()?.find(pid).inspect(|subscriber| subscriber.resume(foreign));
    Ok(atoms::ok())
}

/// `pid`, which is on another node, has gone.
#[rustler::nif]
fn forget(pid: Term) -> NifResult<Atom> {
    NifState::get()?.find(pid).inspect(|subscriber| subscriber.report_down());
    Ok(atoms::ok())
}

rustler::init!("tinymq_nif");
