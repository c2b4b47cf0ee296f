//! The `tmq` command.

use clap::Parser;
use std::error::Error;
use std::process::ExitCode;
use tmq::Engine;
use tmq::server::{EngineOptions, Options, Server};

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
}

fn serve(options: Options, engine: EngineOptions) -> Result<(), Box<dyn Error>> {
    env_logger::Builder::new().filter_level(log::LevelFilter::Info).format_target(false).init();
    let mut server = Server::start(&Engine::new(engine.into())?, options)?;
    let addresses: Vec<_> = server.addresses().iter().map(|address| format!("redis://{address}")).collect();
    log::info!(
        "tmq {} with {} threads, listening on {}",
        env!("CARGO_PKG_VERSION"),
        server.threads(),
        addresses.join(" ")
    );
    server.wait();
    Err("the server has stopped".into())
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve { server, engine } => serve(server, engine),
    };
    outcome.inspect_err(|error| eprintln!("tmq: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
