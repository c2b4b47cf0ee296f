//! What the engine needs from Linux.
#![allow(unsafe_code)]

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{io, mem::MaybeUninit, ptr, thread};

/// This clock goes on while the machine is suspended, so that age is real time.
#[inline]
#[cfg(not(tmq_loom))]
pub(crate) fn monotonic_nanos() -> u64 {
    let mut time = MaybeUninit::<libc::timespec>::zeroed();
    // SAFETY: the pointer is valid for a write, and zeroes are a valid `timespec`.
    let time = unsafe {
        libc::clock_gettime(libc::CLOCK_BOOTTIME, time.as_mut_ptr());
        time.assume_init()
    };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Starts fetching a cache line that this thread is about to write. Any address will do.
#[inline(always)]
pub(crate) fn prefetch(_address: usize) {
    // SAFETY: a prefetch is only a hint.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
    }
}

/// The same for a line that it may only read, which other threads can then keep too.
#[inline(always)]
pub(crate) fn prefetch_shared(_address: usize) {
    // SAFETY: a prefetch is only a hint.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
    }
}

/// Has glibc's allocator give its free pages to the system. By itself it keeps most of them.
pub(crate) fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Starts a thread that the host's signals are never delivered to.
pub(crate) fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let mut blocked = MaybeUninit::<libc::sigset_t>::uninit();
    let mut before = MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: `sigfillset` initialises `blocked`, and `pthread_sigmask` initialises `before`.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // Blocking these would only keep a crash from the host's crash reporter.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), before.as_mut_ptr());
    }
    // A new thread inherits the mask, so there is no moment at which it could take a signal.
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned
}

/// Waits for a thread to end, unless it is this one: its own callback may be what is stopping it.
pub(crate) fn join_unless_current(thread: thread::JoinHandle<()>) {
    // SAFETY: it has no preconditions.
    if thread.as_pthread_t() != unsafe { libc::pthread_self() } {
        let _ = thread.join();
    }
}

/// Sleeps if `word` is `expected`, until a wake, the timeout, or a signal.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().min(1 << 30) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both pointers outlive the call.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, expected, timeout)
    };
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    // SAFETY: the pointer outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1) };
}

/// Whether the peer has yet to acknowledge some of what was written to a socket.
#[cfg(feature = "server")]
pub(crate) fn has_unacknowledged(socket: &impl std::os::fd::AsRawFd) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and the pointer is valid for that.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) == 0 && bytes > 0 }
}
