//! Status codes, and the text of the last failure.

use crate::Error;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};

/// What a call came to. Failures are negative, and `tmq_last_error` gives their cause.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum tmq_status {
    /// Success.
    TMQ_OK = 0,
    /// Messages were lost here. The call's output is set and says more, and the stream goes on.
    TMQ_GAP = 1,
    /// Nothing arrived in the time given, which may have been none.
    TMQ_TIMEOUT = 2,
    /// The reader has been closed.
    TMQ_CLOSED = 3,
    /// The reader has received every message up to the cursor given, or a gap for it.
    TMQ_CAUGHT_UP = 4,
    /// No cursor describes the reader's place just now. Receive more, and ask again.
    TMQ_NO_CURSOR = 5,
    /// An argument is NULL, out of range or malformed.
    TMQ_ERR_INVALID = -1,
    /// A message, name or pattern is past its limit. Nothing was stored.
    TMQ_ERR_TOO_LARGE = -2,
    /// There is no memory for a message.
    TMQ_ERR_NO_MEMORY = -3,
    /// The system refused a thread, a descriptor or an address.
    TMQ_ERR_SYSTEM = -4,
    /// Another thread is using this reader.
    TMQ_ERR_BUSY = -5,
    /// The handle was made before `fork`, and this is the child.
    TMQ_ERR_FORKED = -6,
    /// The library was built without the server.
    TMQ_ERR_UNSUPPORTED = -7,
    /// A fault in the library.
    TMQ_ERR_INTERNAL = -8,
}

pub(super) use tmq_status::*;

const TEXTS: [(tmq_status, &CStr); 14] = [
    (TMQ_OK, c"success"),
    (TMQ_GAP, c"messages were lost"),
    (TMQ_TIMEOUT, c"nothing arrived in time"),
    (TMQ_CLOSED, c"the reader is closed"),
    (TMQ_CAUGHT_UP, c"the reader has caught up"),
    (TMQ_NO_CURSOR, c"the reader has no cursor until it receives more"),
    (TMQ_ERR_INVALID, c"invalid argument"),
    (TMQ_ERR_TOO_LARGE, c"too large"),
    (TMQ_ERR_NO_MEMORY, c"out of memory"),
    (TMQ_ERR_SYSTEM, c"refused by the system"),
    (TMQ_ERR_BUSY, c"in use by another thread"),
    (TMQ_ERR_FORKED, c"the handle belongs to the parent process"),
    (TMQ_ERR_UNSUPPORTED, c"not in this build"),
    (TMQ_ERR_INTERNAL, c"internal error"),
];

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A failure whose cause has been recorded.
pub(super) struct Failure(pub(super) tmq_status);

pub(super) type Outcome<T = tmq_status> = Result<T, Failure>;

#[cold]
pub(super) fn fail(status: tmq_status, cause: impl std::fmt::Display) -> Failure {
    // It fails only in a thread that is exiting.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&cause.to_string())));
    Failure(status)
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::TooLarge { .. } => TMQ_ERR_TOO_LARGE,
            Error::InvalidConfig(_) => TMQ_ERR_INVALID,
            Error::OutOfMemory => TMQ_ERR_NO_MEMORY,
            Error::Thread(_) => TMQ_ERR_SYSTEM,
            Error::Closed => TMQ_CLOSED,
        };
        fail(status, error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        fail(TMQ_ERR_SYSTEM, error)
    }
}

/// A few words for a status. Never NULL, and valid for ever.
#[unsafe(no_mangle)]
pub extern "C" fn tmq_status_text(status: c_int) -> *const c_char {
    TEXTS.iter().find(|known| known.0 as c_int == status).map_or(c"unknown status", |known| known.1).as_ptr()
}

/// The cause of this thread's latest failure, such as "message of 11 bytes is too large:
/// max-message allows 10". Never NULL, and valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn tmq_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
