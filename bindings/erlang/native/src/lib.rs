//! The functions of the module `tinymq_nif`.
//!
//! A call that would hold a normal scheduler for long does nothing and returns `heavy`. The Erlang
//! side then calls its twin, which runs on a dirty scheduler.

mod chores;
mod hub;
mod last;
mod once;
mod postman;
mod stream;
mod subscriber;
mod terms;

use chores::Lane;
use hub::{Hub, Scheduler};
use rustler::{Atom, Binary, Encoder, Env, LocalPid, NifResult, Term};
use std::time::Duration;
use terms::{Channel, Since, failure};
use tmq::mark::ERLANG_TERM;
use tmq::server::{Options, Server};
use tmq::{Config, Topic};

mod atoms {
    rustler::atoms! {
        ok, none, now, last, undefined, unknown, chores, send, watch, check, log, tinymq_gap,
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
    Hub::start(Config { max_age, max_memory, max_message, max_name, max_pattern, tick, clock: None })?;
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyIo")]
fn stop() -> Atom {
    Hub::stop();
    atoms::ok()
}

#[rustler::nif]
fn set_max_age(milliseconds: u64) -> NifResult<Atom> {
    Hub::get()?.engine.set_max_age(Duration::from_millis(milliseconds));
    Ok(atoms::ok())
}

#[rustler::nif]
fn push(env: Env, channel: Channel, mark: u8, payload: Binary) -> NifResult<u64> {
    Hub::get()?.push(env, Scheduler::Normal, channel.name(), mark, &payload)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn push_dirty(env: Env, channel: Channel, mark: u8, payload: Binary) -> NifResult<u64> {
    Hub::get()?.push(env, Scheduler::Dirty, channel.name(), mark, &payload)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn push_term(env: Env, channel: Channel, term: Term) -> NifResult<u64> {
    Hub::get()?.push(env, Scheduler::Dirty, channel.name(), ERLANG_TERM, &term.to_binary())
}

#[rustler::nif]
fn now(channel: Channel) -> NifResult<u64> {
    Ok(terms::microseconds(Hub::get()?.engine.now(channel.name()).map_err(failure)?))
}

#[rustler::nif]
fn cursor() -> NifResult<u64> {
    Ok(terms::microseconds(Hub::get()?.engine.cursor()))
}

#[rustler::nif]
fn poll<'a>(env: Env<'a>, channel: Channel, since: Since, limit: usize, tell_gaps: bool) -> NifResult<Term<'a>> {
    Hub::get()?.poll(env, Scheduler::Normal, channel.name(), since, limit, tell_gaps)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn poll_dirty<'a>(env: Env<'a>, channel: Channel, since: Since, limit: usize, tell_gaps: bool) -> NifResult<Term<'a>> {
    Hub::get()?.poll(env, Scheduler::Dirty, channel.name(), since, limit, tell_gaps)
}

#[rustler::nif(schedule = "DirtyCpu")]
fn poll_pattern<'a>(env: Env<'a>, glob: Channel, as_string: bool, since: Since, limit: usize) -> NifResult<Term<'a>> {
    let label = stream::Label::for_pattern(as_string);
    Hub::get()?.poll_pattern(env, glob.name().bytes, &label, since.for_pattern()?, limit)
}

/// `label` is the channel as the caller wrote it, encoded, or `none` if gaps cannot be told.
#[rustler::nif]
fn wait(env: Env, channel: Channel, since: Since, pid: Term, label: Term) -> NifResult<u64> {
    Hub::get()?.wait(env, Scheduler::Normal, channel.name(), since, pid, terms::label(label))
}

#[rustler::nif(schedule = "DirtyCpu")]
fn wait_dirty(env: Env, channel: Channel, since: Since, pid: Term, label: Term) -> NifResult<u64> {
    Hub::get()?.wait(env, Scheduler::Dirty, channel.name(), since, pid, terms::label(label))
}

#[rustler::nif(schedule = "DirtyIo")]
fn follow(env: Env, channel: Channel, since: Since, pid: Term, label: Binary) -> NifResult<u64> {
    let hub = Hub::get()?;
    let since = match since {
        Since::Now => hub.engine.now(channel.name()).map_err(failure)?,
        since => hub.cursor(channel.name(), since),
    };
    hub.subscriber(env, pid).follow(&hub, channel.name().into(), since, stream::Label::Term(label.to_vec()))?;
    hub.last.make_room(&hub.engine);
    hub.last.advance(channel.name(), since.min(hub.engine.latest()));
    Ok(terms::microseconds(since))
}

#[rustler::nif(schedule = "DirtyIo")]
fn follow_pattern(env: Env, glob: Channel, as_string: bool, since: Since, pid: Term) -> NifResult<Atom> {
    let (hub, since, label) = (Hub::get()?, since.for_pattern()?, stream::Label::for_pattern(as_string));
    hub.subscriber(env, pid).follow(&hub, Topic::Pattern(glob.name().bytes), since, label)?;
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyIo")]
fn leave(channel: Channel, is_pattern: bool, pid: Term) -> NifResult<Atom> {
    if let Some(subscriber) = Hub::get()?.find(pid) {
        subscriber.leave(if is_pattern { Topic::Pattern(channel.name().bytes) } else { channel.name().into() });
    }
    Ok(atoms::ok())
}

#[rustler::nif(schedule = "DirtyCpu")]
fn subscribers(channel: Channel) -> NifResult<usize> {
    Ok(Hub::get()?.engine.receivers(channel.name()))
}

#[rustler::nif(schedule = "DirtyCpu")]
fn stats(env: Env) -> NifResult<Term> {
    let hub = Hub::get()?;
    let stats = hub.engine.stats();
    let figures = [
        ("channels", stats.channels as u64),
        ("patterns", stats.patterns as u64),
        ("messages", stats.messages),
        ("bytes", stats.bytes as u64),
        ("pushed", stats.pushed),
        ("expired", stats.expired),
        ("evicted", stats.evicted),
        ("gaps", stats.gaps),
        ("processes", hub.subscribers.len() as u64),
    ];
    let pairs = figures.into_iter().map(|(name, figure)| Ok((Atom::from_str(env, name)?, figure)));
    Term::map_from_pairs(env, &pairs.collect::<NifResult<Vec<_>>>()?)
}

#[rustler::nif(schedule = "DirtyIo")]
fn listen(flags: Vec<String>) -> NifResult<u16> {
    let (hub, refused) = (Hub::get()?, |cause: String| rustler::Error::Term(Box::new(cause)));
    let server = Server::start(&hub.engine, Options::from_flags(&flags).map_err(refused)?)
        .map_err(|error| refused(error.to_string()))?;
    let port = server.port();
    hub.servers.lock().push((port, server));
    Ok(port)
}

#[rustler::nif(schedule = "DirtyIo")]
fn stop_listening(port: u16) -> NifResult<Atom> {
    let stopped: Vec<_> = Hub::get()?.servers.lock().extract_if(.., |server| server.0 == port).collect();
    drop(stopped);
    Ok(atoms::ok())
}

/// Makes `helper` the one that does a lane's chores, and gives it again what the last one had begun.
#[rustler::nif(schedule = "DirtyIo")]
fn attach(lane: Lane, helper: LocalPid) -> NifResult<Atom> {
    Hub::get()?.attach(lane, helper);
    Ok(atoms::ok())
}

/// Strikes off the chore numbered `done`, and returns the next as `{Number, Chore}`, or `none`.
#[rustler::nif(schedule = "DirtyIo")]
fn next_chore(env: Env, lane: Lane, done: u64) -> NifResult<Term> {
    Ok(Hub::get()?.chores(lane).next(env, done).unwrap_or_else(|| atoms::none().encode(env)))
}

/// `pid` has room in its mailbox again, where `foreign` messages are not ours.
#[rustler::nif(schedule = "DirtyIo")]
fn resume(pid: Term, foreign: usize) -> NifResult<Atom> {
    Hub::get()?.find(pid).inspect(|subscriber| subscriber.resume(foreign));
    Ok(atoms::ok())
}

/// `pid`, which is on another node, has gone.
#[rustler::nif]
fn forget(pid: Term) -> NifResult<Atom> {
    Hub::get()?.find(pid).inspect(|subscriber| subscriber.report_down());
    Ok(atoms::ok())
}

rustler::init!("tinymq_nif");
