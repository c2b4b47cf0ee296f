//! The C ABI. `include/tmq.h` is generated from these files, and their comments are its reference.
//!
//! The rules that every function relies on for safety are stated once, at the top of that header
//! (`bindings/c/preamble.h`). "The C rules" in a safety comment means those.
#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

mod boundary;
mod channel;
mod descriptor;
mod engine;
mod inbox;
mod logging;
mod message;
mod poll;
mod push;
mod reader;
mod server;
mod status;
mod subscribe;
