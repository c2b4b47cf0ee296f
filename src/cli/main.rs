//! The `tmq` command.

mod link;
mod publish;
mod subscribe;

use clap::Parser;
use std::io::Write;
use std::process::ExitCode;
use tmq::Engine;
use tmq::server::{EngineOptions, Options, Server};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A fan-out engine that replays, and never loses a message silently
#[derive(Parser)]
#[command(name = "tmq", version)]
enum Command {
    /// Run the server
    Serve {
        #[command(flatten)]
        server: Options,
        #[command(flatten)]
        engine: EngineOptions,
    },
    /// Publish a message, or each line of standard input
    Pub(publish::Arguments),
    /// Print the messages of channels, one on each line
    Sub(subscribe::Arguments),
}

fn serve(options: Options, engine: EngineOptions) -> Outcome {
    env_logger::Builder::new().filter_level(log::LevelFilter::Info).format_target(false).init();
    let mut server = Server::start(&Engine::new(engine.into())?, options)?;
    log::info!(
        "tmq {} with {} threads, listening on {}",
        env!("CARGO_PKG_VERSION"),
        server.threads(),
        server.urls().join(" ")
    );
    server.wait();
    Err("the server has stopped".into())
}

/// Unlike `eprintln`, it does not panic if nobody reads.
fn complain(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "tmq: {text}");
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve { server, engine } => serve(server, engine),
        Command::Pub(arguments) => publish::run(arguments),
        Command::Sub(arguments) => subscribe::run(arguments),
    };
    outcome.inspect_err(|error| complain(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
