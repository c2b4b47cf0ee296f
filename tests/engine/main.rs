//! The engine, through its public Rust API.

mod callbacks;
mod cursors;
mod eviction;
mod limits;
mod readers;
mod reference;
mod retention;
mod stress;
#[path = "../support/mod.rs"]
mod support;
mod thresholds;
mod waiters;
