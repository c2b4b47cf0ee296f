//! Callback subscriptions.

use super::boundary::*;
use super::engine::tmq_engine;
use super::message::{OwnedOrigin, tmq_message};
use super::status::{Outcome, TMQ_OK, tmq_status};
use crate::{Event, Polled, Subscription, Topic};
use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// A callback's subscription.
pub struct tmq_subscription;

impl Handle for tmq_subscription {
    type Value = Ending;
    const NAME: &str = "the subscription";
}

/// Gets one message or gap, which is valid until it returns.
pub type tmq_callback = Option<unsafe extern "C" fn(user: *mut c_void, message: *const tmq_message)>;
/// Frees a subscription's `user`.
pub type tmq_destructor = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// Everything about a subscription. Only `size` and `on_message` are required.
#[repr(C)]
pub struct tmq_subscribe_options {
    /// `sizeof(tmq_subscribe_options)`.
    pub size: usize,
    /// The channel or pattern, as any bytes.
    pub name: *const c_void,
    /// Its length.
    pub name_len: usize,
    /// The cursor to start after. Zero is `TMQ_OLDEST`.
    pub since: u64,
    /// Gets the messages.
    pub on_message: tmq_callback,
    /// Gets the gaps. If it is NULL they go to `on_message`, and the first is logged as a warning.
    pub on_gap: tmq_callback,
    /// Runs exactly once, after the last callback, and also if subscribing fails (unless the
    /// failure is that `size` is wrong).
    pub destroy: tmq_destructor,
    /// Is passed to all three.
    pub user: *mut c_void,
    /// `TMQ_CHANNEL`, `TMQ_PATTERN` or `TMQ_SHARD_CHANNEL`.
    pub kind: u32,
    /// Not 0: end after the first delivery, which is one message, a gap, or a gap and then a
    /// message. Not for patterns. The handle must still be freed.
    pub once: u32,
}

/// The caller's functions and their pointer.
struct Callbacks {
    on_message: tmq_callback,
    on_gap: tmq_callback,
    destroy: tmq_destructor,
    user: *mut c_void,
    warned: bool,
}

// SAFETY: the C rules say that callbacks run on any thread, one at a time.
unsafe impl Send for Callbacks {}

impl Callbacks {
    #[inline]
    fn call(&mut self, event: Event<'_>) {
        let callback = match event {
            Event::Message(..) => self.on_message,
            Event::Gap(origin, _) => self.on_gap.or_else(|| {
                if !std::mem::replace(&mut self.warned, true) {
                    let topic = origin.pattern.unwrap_or(origin.channel).escape_ascii();
                    log::warn!("a subscription to \"{topic}\" has missed messages; set on_gap to handle this");
                }
                self.on_message
            }),
        };
        if let Some(callback) = callback {
            // SAFETY: the C rules.
            unsafe { callback(self.user, &tmq_message::new(event)) }
        }
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the C rules.
            unsafe { destroy(self.user) }
        }
    }
}

/// A one-shot delivery can be two calls, and the first may unsubscribe.
pub(super) struct Ending {
    ended: Option<Arc<AtomicBool>>,
    _subscription: Subscription,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.ended.iter().for_each(|ended| ended.store(true, SeqCst));
    }
}

unsafe fn subscribe(
    engine: *const tmq_engine,
    topic: Outcome<Topic<'_>>,
    since: u64,
    once: bool,
    mut callbacks: Callbacks,
    out: Outcome<Out<tmq_subscription>>,
) -> Outcome {
    // SAFETY: the C rules.
    let (out, engine, topic) = (out?, unsafe { borrow(engine) }?, topic?);
    callbacks.on_message.ok_or_else(|| null("the callback"))?;
    let ended = once.then(Arc::<AtomicBool>::default);
    let announce = |subscription| out.set(Ending { ended: ended.clone(), _subscription: subscription });
    if let Some(ended) = ended.clone() {
        let name = one_channel(topic)?;
        let origin = OwnedOrigin::new(name);
        let deliver = move |polled: &Polled| {
            let gap = polled.gap.map(|gap| Event::Gap(origin.get(), gap));
            let events = gap.into_iter().chain(polled.messages().map(|message| Event::Message(origin.get(), message)));
            events.take_while(|_| !ended.load(SeqCst)).for_each(|event| callbacks.call(event));
        };
        engine.wait_announced(name, since, 1, deliver, announce)?;
    } else {
        engine.subscribe_announced(topic, since, move |event| callbacks.call(event), announce)?;
    }
    Ok(TMQ_OK)
}

/// Subscribes with every option. `*subscription` is set before the first callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_subscribe_with(
    engine: *const tmq_engine,
    options: *const tmq_subscribe_options,
    subscription: *mut *mut tmq_subscription,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let out = Out::new(subscription);
        let options = read_sized(options, "tmq_subscribe_options")?;
        let tmq_subscribe_options { on_message, on_gap, destroy, user, .. } = options;
        let callbacks = Callbacks { on_message, on_gap, destroy, user, warned: false };
        let topic = bytes(options.name, options.name_len, "the name").and_then(|name| topic(options.kind, name));
        subscribe(engine, topic, options.since, options.once != 0, callbacks, out)
    })
}

/// The short forms: a C string, and one callback.
unsafe fn subscribe_plainly(
    engine: *const tmq_engine,
    (kind, name): (u32, *const c_char),
    since: u64,
    once: bool,
    on_message: tmq_callback,
    user: *mut c_void,
    subscription: *mut *mut tmq_subscription,
) -> tmq_status {
    // SAFETY: the C rules.
    boundary(|| unsafe {
        let name = string(name, if kind == TMQ_PATTERN { "the pattern" } else { "the channel" });
        let callbacks = Callbacks { on_message, on_gap: None, destroy: None, user, warned: false };
        subscribe(engine, name.and_then(|name| topic(kind, name)), since, once, callbacks, Out::new(subscription))
    })
}

/// Calls `callback` with every message of `channel` after the cursor `since`. What is already there
/// is replayed before this returns. `*subscription` is set before the first call.
///
/// A gap comes to the same callback, with `missed` set, and the first is logged as a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_subscribe(
    engine: *const tmq_engine,
    channel: *const c_char,
    since: u64,
    callback: tmq_callback,
    user: *mut c_void,
    subscription: *mut *mut tmq_subscription,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { subscribe_plainly(engine, (TMQ_CHANNEL, channel), since, false, callback, user, subscription) }
}

/// Like `tmq_subscribe`, for every channel that matches a glob.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_psubscribe(
    engine: *const tmq_engine,
    pattern: *const c_char,
    since: u64,
    callback: tmq_callback,
    user: *mut c_void,
    subscription: *mut *mut tmq_subscription,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { subscribe_plainly(engine, (TMQ_PATTERN, pattern), since, false, callback, user, subscription) }
}

/// Like `tmq_subscribe`, for the next message only. See `once` in `tmq_subscribe_options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_subscribe_once(
    engine: *const tmq_engine,
    channel: *const c_char,
    since: u64,
    callback: tmq_callback,
    user: *mut c_void,
    subscription: *mut *mut tmq_subscription,
) -> tmq_status {
    // SAFETY: the C rules.
    unsafe { subscribe_plainly(engine, (TMQ_CHANNEL, channel), since, true, callback, user, subscription) }
}

/// Ends a subscription and frees it. When this returns no callback of it is running or will start,
/// and its destructor has run. So do not call it while holding a lock that the callback takes.
///
/// It may be called from any callback. Where waiting would deadlock, as in the subscription's own
/// callback, it returns at once: no further call starts, and the destructor follows the running one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tmq_unsubscribe(subscription: *mut tmq_subscription) {
    // SAFETY: the C rules.
    unsafe { free(subscription) }
}
