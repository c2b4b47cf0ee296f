//! A descriptor that is readable while a reader has something to receive.

use crate::Reader;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

struct EventFd(File);

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // It fails only if the counter is full, and then it is readable.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }
}

pub(super) struct Descriptor {
    file: Arc<EventFd>,
    waker: Waker,
    /// We made it readable ourselves, and have not emptied it since.
    raised: bool,
}

impl Descriptor {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: no pointer is involved.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nobody else's.
        let file = Arc::new(EventFd(unsafe { File::from_raw_fd(fd) }));
        Ok(Self { waker: Arc::clone(&file).into(), file, raised: false })
    }

    pub(super) fn raw(&self) -> RawFd {
        self.file.0.as_raw_fd()
    }

    pub(super) fn raise(&mut self) {
        if !std::mem::replace(&mut self.raised, true) {
            self.waker.wake_by_ref();
        }
    }

    /// The caller will now wait for an edge, so the next raise must write even if it is readable.
    pub(super) fn expect_edge(&mut self) {
        self.raised = false;
    }

    /// Makes it readable if `reader` has something, and otherwise as soon as it has.
    pub(super) fn follow(&mut self, reader: &mut Reader) {
        if reader.sleep(&self.waker) {
            let _ = (&self.file.0).read(&mut [0; 8]);
            self.raised = false;
            // That may have swallowed the wake-up of a push that came just now.
            if reader.sleep(&self.waker) {
                return;
            }
        }
        self.raise();
    }
}
