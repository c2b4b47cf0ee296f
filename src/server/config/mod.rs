//! A server's settings.
//!
//! [`Options`] and [`EngineOptions`] are plain structs, and their `Default` holds each fixed default.
//! [`flags`] fills them from the command line and the environment. [`sizing`] chooses the limits that
//! were left as `None`, from the memory that the process may use.
//!
//! A new setting takes a field in [`options`] and a row in [`flags`].

mod flag;
mod flags;
mod memory_limit;
mod options;
mod secret;
mod sizing;
mod values;

pub use flag::ignore_empty_lists;
pub(super) use memory_limit::kibibytes;
pub use options::{AccessOptions, BackplaneOptions, EngineOptions, Options};
pub use secret::Secret;
pub(super) use secret::read;
pub(super) use sizing::Sizes;
pub use values::{parse_address, parse_duration};
pub(crate) use values::{parse_glob, parse_origin, without_port};
