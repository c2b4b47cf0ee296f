//! `tmq serve`, from outside.

mod bad_input;
mod command_line;
mod load;
mod pubsub;
#[path = "../support/server.rs"]
mod server;
#[path = "../support/mod.rs"]
mod support;
