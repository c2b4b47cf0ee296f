//! Logs that clients can cause, and so must not be able to flood.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const LINES: u64 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// When its period began, and how many lines have been asked for since.
pub(crate) struct Allowance(Mutex<Option<(Instant, u64)>>);

impl Allowance {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// What to add to the line, if it may be written.
    pub(crate) fn take(&self) -> Option<String> {
        let mut period = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let ended = period.take_if(|(began, _)| began.elapsed() > PERIOD);
        let (_, asked) = period.get_or_insert_with(|| (Instant::now(), 0));
        *asked += 1;
        match (*asked, ended) {
            (_, Some((_, before))) if before > LINES => Some(format!(" ({} such lines were left out)", before - LINES)),
            (LINES, _) => Some(" (more such lines are left out for now)".into()),
            (asked, _) => (asked < LINES).then(String::new),
        }
    }
}

/// Each use of it has an allowance of its own.
macro_rules! log_limited {
    ($level:ident, $($text:tt)+) => {{
        static ALLOWANCE: $crate::server::observe::Allowance = $crate::server::observe::Allowance::new();
        if log::log_enabled!(log::Level::$level) && let Some(note) = ALLOWANCE.take() {
            log::log!(log::Level::$level, "{}{note}", format_args!($($text)+));
        }
    }};
}
