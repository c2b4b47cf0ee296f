//! The server, on the caller's engine.

use super::boundary::*;
use super::engine::tmq_engine;
use super::status::{Outcome, TMQ_OK, fail, tmq_status};
use crate::Engine;
use std::ffi::{c_char, c_int};

/// A server that gives socket clients the channels of an engine.
pub struct tmq_server;

impl Handle for tmq_server {
    /// The server, and its port.
    type Value = (Box<dyn Send>, u16);
    const NAME: &str = "the server";
}

#[cfg(feature = "server")]
fn start(engine: &Engine, flags: &[String]) -> Outcome<(Box<dyn Send>, u16)> {
    use crate::server::{Options, Server};
    let server =
        Server::start(engine, Options::from_flags(flags).map_err(|cause| fail(tmq_status::TMQ_ERR_INVALID, cause))?)?;
    let port = server.port();
    Ok((Box::new(server), port))
}

#[cfg(not(feature = "server"))]
fn start(_: &Engine, _: &[String]) -> Outcome<(Box<dyn Send>, u16)> {
    Err(fail(tmq_status::TMQ_ERR_UNSUPPORTED, "this library was built without the server"))
}

/// Starts a server on threads of its own. `flags` are those of `tmq serve`, a word in each, such as
/// `{"--listen", "127.0.0.1:6380"}`, and its `TMQ_*` variables count too. Flags that set up the engine
/// are refused: those are in `tmq_options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_server_start(
    engine: *const tmq_engine,
    count: c_int,
    flags: *const *const c_char,
    server: *mut *mut tmq_server,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(server)?;
        let count =
            count.try_into().map_err(|_| fail(tmq_status::TMQ_ERR_INVALID, "the count of flags is negative"))?;
        let flag = |&flag| Ok(String::from_utf8_lossy(string(flag, "a flag")?).into());
        let flags = items(flags, count, "the list of flags")?.iter().map(flag).collect::<Outcome<Vec<_>>>()?;
        out.set(start(borrow(engine)?, &flags)?);
        Ok(TMQ_OK)
    })
}

/// The port of the server's first TCP listener, which the system chose if it was given as 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_server_port(server: *const tmq_server, port: *mut u16) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        put(required(port, "port")?, borrow(server)?.1);
        Ok(TMQ_OK)
    })
}

/// Sends clients what has been pushed, for up to five seconds, then closes them and frees the server.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_server_stop(server: *mut tmq_server) {
    // SAFETY: the C rules.
    unsafe { free(server) }
}
