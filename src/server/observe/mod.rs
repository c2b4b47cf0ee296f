//! Logs and metrics.

#[macro_use]
mod logging;

mod log_queue;
mod metrics;

pub(crate) use log_queue::DROPPED_LOG_LINES;
pub use log_queue::LogQueue;
pub(crate) use logging::Allowance;
pub(crate) use metrics::{Counters, Metric, Metrics, resident_bytes};
