//! `tmq serve`, from outside.

mod access;
mod admin;
mod backplane;
mod backplane_settings;
mod bad_input;
mod browser;
mod clients;
mod command_line;
mod differential;
mod events;
mod faults;
mod http;
mod janus;
mod load;
mod loss_notice;
mod operation;
mod pub_and_sub;
mod pubsub;
mod redis_proxy;
mod relay;
mod replay;
mod resuming;
#[path = "../support/server.rs"]
mod server;
mod sizing;
#[path = "../support/mod.rs"]
mod support;
mod tls;
#[path = "../support/web.rs"]
mod web;
mod websocket;
