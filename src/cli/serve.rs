//! `tmq serve`: what belongs to the process, and so is not the library's to touch.

use crate::Outcome;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use tmq::server::{EngineOptions, LogQueue, Options, Server};

const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(2);
const FAILED: &str = "the server has failed";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The least serious lines to log: error, warn, info or off
    #[arg(long, env = "TMQ_LOG_LEVEL", value_name = "LEVEL", default_value = "info", value_parser = parse_level)]
    log_level: log::LevelFilter,
    #[command(flatten)]
    server: Options,
    #[command(flatten)]
    engine: EngineOptions,
}

fn parse_level(text: &str) -> Result<log::LevelFilter, &'static str> {
    text.trim().to_lowercase().replace("warning", "warn").parse().map_err(|_| "expected error, warn, info or off")
}

/// Nothing here writes to standard error but through the queue. A direct write could block for ever,
/// and by then the signals that would end the process are caught.
pub(crate) fn run(arguments: Arguments) -> Outcome<ExitCode> {
    let queue = LogQueue::start()?;
    let target = env_logger::Target::Pipe(Box::new(queue.clone()));
    env_logger::Builder::new().filter_module("tmq", arguments.log_level).format_target(false).target(target).init();
    let for_panics = queue.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let trace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        report(&for_panics, format_args!("{panic}{}", trace.map(|trace| format!("\n{trace}")).unwrap_or_default()));
    }));
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| serve(arguments)));
    let outcome = outcome.unwrap_or_else(|_| Err(FAILED.into())).inspect_err(|error| report(&queue, error));
    queue.drain(LAST_LINES_TIMEOUT);
    Ok(outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

/// Writes a line whatever the log level.
fn report(queue: &LogQueue, text: impl std::fmt::Display) {
    let _ = queue.clone().write_all(format!("tmq: {text}\n").as_bytes());
}

fn serve(Arguments { server, engine, .. }: Arguments) -> Outcome {
    let files = rlimit::increase_nofile_limit(u64::MAX)?;
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let mut server = Server::standalone(engine.into_config(&server), server)?;
    server.return_memory_with(|| mimalloc::collect(true));
    log::info!(
        "tmq {} with {} threads, listening on {} with {} open-files={files}",
        env!("CARGO_PKG_VERSION"),
        server.threads(),
        server.urls().join(" "),
        server.limits()
    );
    let (remote, was_asked) = (server.remote(), Arc::new(AtomicBool::new(false)));
    let asked = Arc::clone(&was_asked);
    std::thread::spawn(move || {
        for signal in &mut signals {
            match (signal == SIGHUP).then(|| remote.reload()) {
                Some(Ok(())) => log::info!("reloaded the certificate"),
                Some(Err(error)) => log::error!("reloaded nothing: {error}"),
                None if asked.swap(true, SeqCst) => std::process::exit(128 + signal),
                None => {
                    log::info!("stopping");
                    remote.stop();
                }
            }
        }
    });
    server.wait();
    was_asked.load(SeqCst).then_some(()).ok_or(FAILED.into())
}
