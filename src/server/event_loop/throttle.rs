//! Decides which publishers must wait while the server is congested.
//!
//! In each spell of congestion a connection may still cause a little load, so a flood does not hold up a trickle.
//! What all may cause together is bounded too.

use crate::server::sequencer::{Congestion, Load};

/// A connection's allowance is this part of the window. It shrinks to `TRICKLE` once half a window has been used.
const ALLOWANCE_PARTS: usize = 8;
const TRICKLE: usize = 2048;
/// The most that is read from a connection at a time.
const READ_BYTES: usize = 16 << 10;

/// What one connection has caused in its latest spell.
#[derive(Default)]
pub(super) struct Usage {
    spell: u64,
    /// Its bytes, and the same once for each receiver.
    bytes: usize,
    deliveries: usize,
}

pub(super) struct Throttle {
    window: usize,
    congestion: Congestion,
    spell: u64,
    /// Bytes that have been published in this spell.
    used: usize,
    /// Connections with input that must wait for its end.
    paused: Vec<usize>,
}

impl Throttle {
    pub(super) fn new(window: usize) -> Self {
        Self { window, congestion: Congestion::None, spell: 0, used: 0, paused: Vec::new() }
    }

    /// How much may be read from a connection now. With `None` it has been paused. It has sent `unfinished` bytes
    /// of requests, which count as if they were published.
    #[inline]
    pub(super) fn room(&mut self, key: usize, usage: &Usage, unfinished: usize) -> Option<usize> {
        if self.congestion == Congestion::None {
            return Some(self.window);
        }
        let allowance = if self.used < self.window / 2 { TRICKLE.max(self.window / ALLOWANCE_PARTS) } else { TRICKLE };
        let own = match self.congestion {
            _ if usage.spell != self.spell => 0,
            Congestion::Deliveries => usage.deliveries,
            _ => usage.deliveries.max(usage.bytes),
        };
        // Those who have published nothing go on the longest: they are mostly subscribers and health checks.
        let (own, most) = (own.saturating_add(unfinished), if own == 0 { 2 * self.window } else { self.window });
        if own > allowance || self.used > most {
            self.paused.push(key);
            return None;
        }
        Some(READ_BYTES.min(allowance))
    }

    /// Counts what a connection has published, and notes the `congestion` after that. Returns the connections that
    /// may go on, if it has eased.
    #[inline]
    pub(super) fn charge(&mut self, usage: &mut Usage, load: Load, congestion: Congestion) -> Vec<usize> {
        let was_congested = self.congestion != Congestion::None;
        let released = self.update(congestion);
        if congestion != Congestion::None {
            if usage.spell != self.spell {
                *usage = Usage { spell: self.spell, ..Usage::default() };
            }
            (usage.bytes, usage.deliveries) =
                (usage.bytes + load.bytes, usage.deliveries.saturating_add(load.deliveries));
            let is_cause = congestion == Congestion::Publishes || load.deliveries > 0;
            // The publish that begins a spell is within the window.
            self.used += if was_congested && is_cause { load.bytes } else { 0 };
        }
        released
    }

    /// Returns the connections that may go on, if the congestion has eased.
    #[inline]
    pub(super) fn update(&mut self, congestion: Congestion) -> Vec<usize> {
        if congestion >= std::mem::replace(&mut self.congestion, congestion) {
            return Vec::new();
        }
        if congestion == Congestion::None {
            (self.spell, self.used) = (self.spell + 1, 0);
        }
        std::mem::take(&mut self.paused)
    }
}
