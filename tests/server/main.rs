//! `tmq serve`, from outside.

mod admin;
mod bad_input;
mod clients;
mod command_line;
mod differential;
mod janus;
mod load;
mod pub_and_sub;
mod pubsub;
mod replay;
#[path = "../support/server.rs"]
mod server;
#[path = "../support/mod.rs"]
mod support;
