//! The protocols. They turn bytes into calls of a session and back, and do no I/O.

mod http;
mod janus;
mod json;
mod redis;

use crate::server::session::{Options, Service};
use std::net::SocketAddr;

pub(crate) static REDIS: Service =
    Service { scheme: "redis", open: || Box::<redis::Redis>::default(), no_room: redis::no_room };
pub(crate) static HTTP: Service =
    Service { scheme: "http", open: || Box::<http::Http>::default(), no_room: http::no_room };
pub(crate) static JANUS: Service =
    Service { scheme: "janus", open: || Box::<janus::Janus>::default(), no_room: Vec::new };

/// A protocol, and how to listen for it.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) service: &'static Service,
    pub(crate) flag: &'static str,
    pub(crate) addresses: fn(&Options) -> &[SocketAddr],
    /// On loopback, if no listener is named.
    pub(crate) default_port: Option<u16>,
    pub(crate) has_tls: bool,
}

#[rustfmt::skip]
pub(crate) static TABLE: [Entry; 3] = [
    Entry { service: &REDIS, flag: "--listen", addresses: |options| &options.listen, default_port: Some(6379), has_tls: true },
    Entry { service: &HTTP, flag: "--http", addresses: |options| &options.http, default_port: Some(8080), has_tls: true },
    Entry { service: &JANUS, flag: "--janus", addresses: |options| &options.janus, default_port: None, has_tls: false },
];
