//! `tmq serve`: what belongs to the process, and so is not the library's to touch.

use crate::Outcome;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tmq::server::{EngineOptions, Options, Server};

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

pub(crate) fn run(Arguments { log_level, server, engine }: Arguments) -> Outcome {
    env_logger::Builder::new().filter_module("tmq", log_level).format_target(false).init();
    let files = rlimit::increase_nofile_limit(u64::MAX)?;
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let mut server = Server::standalone(engine.into(), server)?;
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
    was_asked.load(SeqCst).then_some(()).ok_or("the server has failed".into())
}
