//! Sockets: listening, TLS, and finding peers that have vanished.

mod listener;
mod liveness;
mod tls;
mod wire;

pub(crate) use listener::{Acceptor, Arrival, KEEPALIVE, Listener};
pub(crate) use liveness::{LONGEST_SILENCE, LOOK_AFTER};
pub use tls::explain_tls_error;
pub(crate) use tls::{Certificate, read_certified_key};
pub(crate) use wire::{Quiet, Wire};
