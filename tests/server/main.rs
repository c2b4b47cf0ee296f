//! `tmq serve`, from outside.

mod access;
mod admin;
mod backplane;
mod backplane_load;
mod backplane_settings;
mod bad_input;
mod browser;
mod clients;
mod command_line;
mod crowds;
mod cursor_subscriptions;
mod differential;
mod events;
mod fairness;
mod falling_back;
mod faults;
#[path = "../support/follower.rs"]
mod follower;
mod http;
mod janus;
mod load;
mod loss_notice;
mod many_channels;
mod operation;
mod pattern_polls;
mod pub_and_sub;
mod pubsub;
mod random_clients;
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
