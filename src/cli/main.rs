//! The `tmq` command.

mod allocator;
mod link;
mod publish;
mod serve;
mod subscribe;
mod tls;
mod token;

use clap::{CommandFactory, FromArgMatches, Parser};
use std::io::Write;
use std::process::ExitCode;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A fan-out engine that replays, and never loses a message silently
#[derive(Parser)]
#[command(name = "tmq", version)]
enum Command {
    /// Run the server
    Serve(Box<serve::Arguments>),
    /// Publish a message, or each line of standard input
    Pub(publish::Arguments),
    /// Print the messages of channels, one on each line
    Sub(subscribe::Arguments),
    /// Print a token that lets a client publish or subscribe
    Token(token::Arguments),
}

/// Unlike `eprintln`, it does not panic if nobody reads.
fn complain(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "tmq: {text}");
}

fn main() -> ExitCode {
    allocator::share_between_threads();
    let matches = Command::command().mut_subcommands(tmq::server::ignore_empty_lists).get_matches();
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(arguments) => serve::run(*arguments),
        Command::Token(arguments) => token::run(arguments).map(|()| ExitCode::SUCCESS),
        Command::Pub(arguments) => publish::run(arguments).map(|()| ExitCode::SUCCESS),
        Command::Sub(arguments) => subscribe::run(arguments).map(|()| ExitCode::SUCCESS),
    };
    outcome.inspect_err(|error| complain(error)).unwrap_or(ExitCode::FAILURE)
}
