//! Where the library's warnings go.

use super::boundary::{boundary, string};
use super::status::{TMQ_OK, c_string};
use log::{Level, LevelFilter, Log, Metadata, Record};
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{PoisonError, RwLock};

/// Something has stopped working.
pub const TMQ_LOG_ERROR: u32 = 1;
/// A subscriber has missed messages, or has been closed.
pub const TMQ_LOG_WARNING: u32 = 2;
/// Everything else.
pub const TMQ_LOG_INFO: u32 = 3;

const _: () = assert!(
    TMQ_LOG_ERROR == Level::Error as u32 && TMQ_LOG_WARNING == Level::Warn as u32 && TMQ_LOG_INFO == Level::Info as u32
);

/// Gets one line, without a newline. It may run on any thread, and on several at once.
pub type tmq_log_callback = Option<unsafe extern "C" fn(user: *mut c_void, level: u32, line: *const c_char)>;

struct Logger(RwLock<(tmq_log_callback, usize)>);

static LOGGER: Logger = Logger(RwLock::new((None, 0)));

/// Does nothing in a Rust program that has a logger of its own.
pub(super) fn install() {
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let line = record.args().to_string();
        // A callback that logs must not ask for the lock again, behind a waiting writer.
        thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });
        let destination = (!IN_CALLBACK.get()).then(|| self.0.read().unwrap_or_else(PoisonError::into_inner));
        if let Some(&(Some(callback), user)) = destination.as_deref() {
            IN_CALLBACK.set(true);
            // SAFETY: the C rules.
            unsafe {
                callback(ptr::with_exposed_provenance_mut(user), record.level() as u32, c_string(&line).as_ptr())
            };
            IN_CALLBACK.set(false);
        } else if record.level() <= Level::Warn {
            write_without_sigpipe(&format!("tmq: {line}\n"));
        }
    }

    fn flush(&self) {}
}

/// Drops the line if standard error is full, because the caller may be an event loop.
fn write_without_sigpipe(line: &str) {
    let _in_turn = io::stderr().lock();
    let mut room = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: the pointer is to one `pollfd`.
    if unsafe { libc::poll(&mut room, 1, 0) } == 0 {
        #[cfg(feature = "server")]
        crate::server::DROPPED_LOG_LINES.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        return;
    }
    let (mut pipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is initialised by the call that first takes it.
    unsafe {
        libc::sigemptyset(pipe.as_mut_ptr());
        libc::sigaddset(pipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, pipe.as_ptr(), before.as_mut_ptr());
        if io::stderr().write_all(line.as_bytes()).is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            libc::sigtimedwait(pipe.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
}

/// Sends the whole process's log to `callback`. With NULL, as at the start, errors and warnings go to
/// standard error. When this returns the old callback is not running. A log callback must not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_set_log_callback(callback: tmq_log_callback, user: *mut c_void) {
    install();
    *LOGGER.0.write().unwrap_or_else(PoisonError::into_inner) = (callback, user.expose_provenance());
}

/// Adds an error to that log. It is for wrappers in other languages, whose callbacks can fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_log_error(line: *const c_char) {
    install();
    boundary(|| {
        // SAFETY: the C rules.
        log::error!("{}", String::from_utf8_lossy(unsafe { string(line, "the line") }?).replace(char::is_control, " "));
        Ok(TMQ_OK)
    });
}
