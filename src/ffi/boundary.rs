//! What every exported function does on the way in and out: the one panic boundary, and the only
//! code that turns C's pointers into Rust's.
//!
//! Each `unsafe fn` here needs its pointer to be NULL or valid by the C rules.

use super::status::{Failure, Outcome, TMQ_ERR_FORKED, TMQ_ERR_INTERNAL, TMQ_ERR_INVALID, fail, tmq_status};
use crate::{Name, Namespace, Topic};
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{ptr, slice};

/// A topic that is one ordinary channel.
pub const TMQ_CHANNEL: u32 = 0;
/// A topic that is every ordinary channel that matches a glob: `*`, `?`, `[a-z]`, `[^a]`, `\`.
pub const TMQ_PATTERN: u32 = 1;
/// A topic that is one of Redis's shard channels, which have their own names and match no pattern.
pub const TMQ_SHARD_CHANNEL: u32 = 2;

#[inline(always)]
pub(super) fn boundary(call: impl FnOnce() -> Outcome) -> tmq_status {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(status) | Err(Failure(status))) => status,
        Err(_) => fail(TMQ_ERR_INTERNAL, "the library panicked").0,
    }
}

#[cold]
pub(super) fn null(what: &str) -> Failure {
    fail(TMQ_ERR_INVALID, format_args!("{what} is NULL"))
}

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Prepares the process for its first engine.
pub(super) fn settle_in() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        super::logging::install();
        let mut library = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the handler is safe in a forked child, and `library` is read only once it is set.
        unsafe {
            libc::pthread_atfork(None, None, Some(count_fork));
            // Threads that called us run our destructors when they exit, so `dlclose` must not unmap us.
            if libc::dladdr((&raw const FORKS).cast(), library.as_mut_ptr()) != 0 {
                libc::dlopen(
                    library.assume_init().dli_fname,
                    libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
                );
                libc::dlerror();
            }
        }
    });
}

/// A type that C knows only by pointer, and the value that such a pointer owns.
pub(super) trait Handle: Sized {
    type Value;
    const NAME: &str;
}

struct Owned<T> {
    forks: u32,
    value: T,
}

/// Where a new handle goes. It holds NULL until there is one.
pub(super) struct Out<T>(*mut *mut T);

impl<T> Out<T> {
    pub(super) unsafe fn new(out: *mut *mut T) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        unsafe { put(required(out, "the output pointer")?, ptr::null_mut()) };
        Ok(Self(out))
    }

    pub(super) fn set_pointer(self, pointer: *mut T) {
        // SAFETY: `new` was promised that it is valid.
        unsafe { self.0.write(pointer) }
    }

    pub(super) fn set(self, value: T::Value)
    where
        T: Handle,
    {
        self.set_pointer(Box::into_raw(Box::new(Owned { forks: FORKS.load(Relaxed), value })).cast());
    }
}

#[inline]
pub(super) unsafe fn borrow<'a, H: Handle>(handle: *const H) -> Outcome<&'a H::Value> {
    // SAFETY: a handle is what `Out::set` made.
    let owned = unsafe { handle.cast::<Owned<H::Value>>().as_ref() }.ok_or_else(|| null(H::NAME))?;
    if owned.forks != FORKS.load(Relaxed) {
        return Err(fail(
            TMQ_ERR_FORKED,
            format_args!("{} was made before fork; make a new engine in the child", H::NAME),
        ));
    }
    Ok(&owned.value)
}

/// Does nothing with NULL. In a forked child it leaks: the threads that a drop waits for are not there.
pub(super) unsafe fn free<H: Handle>(handle: *mut H) {
    if !handle.is_null() {
        // SAFETY: the caller gives up a handle that `Out::set` made.
        boundary(|| unsafe {
            borrow(handle)?;
            drop(Box::from_raw(handle.cast::<Owned<H::Value>>()));
            Ok(tmq_status::TMQ_OK)
        });
    }
}

#[inline]
pub(super) fn required<T>(pointer: *mut T, what: &str) -> Outcome<*mut T> {
    if pointer.is_null() { Err(null(what)) } else { Ok(pointer) }
}

/// Sets an output, unless it is NULL.
#[inline]
pub(super) unsafe fn put<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's promise.
        unsafe { out.write(value) }
    }
}

/// NULL is allowed if there are no items.
#[inline]
pub(super) unsafe fn items<'a, T>(first: *const T, count: usize, what: &str) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(fail(tmq_status::TMQ_ERR_TOO_LARGE, format_args!("{what} has the impossible length {count}")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(required(first.cast_mut(), what)?, count) })
}

#[inline]
pub(super) unsafe fn bytes<'a>(data: *const c_void, len: usize, what: &str) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { items(data.cast(), len, what) }
}

#[inline]
pub(super) unsafe fn string<'a>(text: *const c_char, what: &str) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(required(text.cast_mut(), what)?) }.to_bytes())
}

pub(super) fn topic(kind: u32, bytes: &[u8]) -> Outcome<Topic<'_>> {
    match kind {
        TMQ_CHANNEL => Ok(bytes.into()),
        TMQ_PATTERN => Ok(Topic::Pattern(bytes)),
        TMQ_SHARD_CHANNEL => Ok(Name { namespace: Namespace::Shard, bytes }.into()),
        _ => Err(fail(TMQ_ERR_INVALID, format_args!("{kind} is not TMQ_CHANNEL, TMQ_PATTERN or TMQ_SHARD_CHANNEL"))),
    }
}

pub(super) fn one_channel(topic: Topic<'_>) -> Outcome<Name<'_>> {
    match topic {
        Topic::Channel(name) => Ok(name),
        Topic::Pattern(_) => Err(fail(TMQ_ERR_INVALID, "this call needs a channel, not a pattern")),
    }
}

pub(super) fn timeout(milliseconds: i64) -> Option<Duration> {
    milliseconds.try_into().ok().map(Duration::from_millis)
}

/// The `size` at the start of a struct that may grow, once it is known to be plausible.
unsafe fn declared_size<T>(sized: *const T, what: &str) -> Outcome<usize> {
    // SAFETY: the caller's promise.
    let size = unsafe { required(sized.cast_mut(), what)?.cast::<usize>().read() };
    if size < size_of::<usize>() || size > 4096 || size % align_of::<usize>() != 0 {
        return Err(fail(TMQ_ERR_INVALID, format_args!("{what}.size is {size}; set it to sizeof({what})")));
    }
    Ok(size)
}

/// Reads a struct from an older or newer header. `T` must be valid when all zero.
pub(super) unsafe fn read_sized<T>(sized: *const T, what: &str) -> Outcome<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise covers `size` bytes, and no more than a `T` is copied.
    unsafe {
        let size = declared_size(sized, what)?;
        let known = size.min(size_of::<T>());
        if slice::from_raw_parts(sized.cast::<u8>().add(known), size - known).iter().any(|&byte| byte != 0) {
            return Err(fail(
                TMQ_ERR_INVALID,
                format_args!("{what} sets a field that this version of the library lacks"),
            ));
        }
        ptr::copy_nonoverlapping(sized.cast::<u8>(), value.as_mut_ptr().cast(), known);
        Ok(value.assume_init())
    }
}

/// Fills a struct from an older or newer header, all but its `size`. Unknown fields become zero.
pub(super) unsafe fn write_sized<T>(sized: *mut T, value: &T, what: &str) -> Outcome<()> {
    const SIZE: usize = size_of::<usize>();
    // SAFETY: the caller's promise covers `size` bytes, and no more than a `T` is copied.
    unsafe {
        let size = declared_size(sized, what)?;
        let fields = sized.cast::<u8>().add(SIZE);
        fields.write_bytes(0, size - SIZE);
        fields.copy_from_nonoverlapping(ptr::from_ref(value).cast::<u8>().add(SIZE), size.min(size_of::<T>()) - SIZE);
    }
    Ok(())
}
