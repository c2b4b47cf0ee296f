//! A lock-free fan-out engine. Programs push messages to named channels. Subscribers get them live,
//! or catch up from a timestamp, and are told if they missed any.
//!
//! ```
//! use tmq::{Config, Engine, Event};
//!
//! let engine = Engine::new(Config::default())?;
//! let first = engine.push("news", "one")?;
//! engine.push("news", "two")?;
//!
//! // Replays "two", and then goes on live.
//! let subscription = engine.subscribe("news", first, |event| match event {
//!     Event::Message(_, message) => println!("{}", String::from_utf8_lossy(message.data)),
//!     Event::Gap(_, gap) => eprintln!("missed {:?} messages", gap.missed),
//! })?;
//! engine.push("news", "three")?;
//! drop(subscription);
//!
//! assert_eq!(engine.poll("news", first, 100)?.len(), 2);
//! # Ok::<(), tmq::Error>(())
//! ```
//!
//! | To receive | Use |
//! |---|---|
//! | what is there, when you ask | [`Engine::poll`], [`Engine::poll_wait`] |
//! | everything, on your own thread | a [`Reader`] |
//! | everything, on the pushing thread | [`Engine::subscribe`] |
//! | the next messages, once | [`Engine::wait`] |

mod engine;
mod ffi;
pub mod mark;
#[cfg(feature = "server")]
pub mod server;

pub use engine::*;
