//! Gives each event of a stream with several channels its `id`.
//!
//! A cursor is exact only in its own channel, so the id has one for each, and differs from one
//! connection to the next. Events are still encoded once. They carry marks, in bytes that UTF-8 never
//! has, and each connection replaces the marks as it writes.

use super::EventFormat;
use crate::server::backlog::replay_token;
use crate::{Timestamp, Token};
use std::io::IoSlice;

/// Sets a channel's cursor. Its token and the cursor follow.
const SET: u8 = 0xFF;
const SET_LEN: usize = 17;
/// Stands for the end of an event: the line with the id, and the empty line.
pub(super) const END: u8 = 0xFE;
pub(super) const SEPARATOR: u8 = b'.';
/// Digits in a cursor until the year 2286.
const WIDTH: usize = 19;
const PREFIX: &[u8] = b"id: ";
/// A connection that stalls keeps about this much of its own.
const MAX_STAMPED: usize = 128 << 10;

pub(super) fn mark_cursor(to: &mut Vec<u8>, token: Token, cursor: Timestamp) {
    to.push(SET);
    to.extend_from_slice(&(token.0 as u64).to_le_bytes());
    to.extend_from_slice(&cursor.to_le_bytes());
}

pub(in crate::server) struct Stamper {
    /// Each channel's token in the loop's feeds, once it is live.
    pub(super) tokens: Vec<Token>,
    /// What `END` stands for, and where its first cursor is.
    end: Vec<u8>,
    first: usize,
    pub(in crate::server) stamped: Vec<u8>,
}

impl Stamper {
    pub(super) fn new(channels: usize, format: EventFormat) -> Self {
        let cursors = vec![[b'0'; WIDTH]; channels].join(&SEPARATOR);
        let mut end = Vec::new();
        format.chunk(&mut end, cursors.len(), |to| to.extend_from_slice(&[PREFIX, &cursors, b"\n\n"].concat()));
        let first = memchr::memmem::find(&end, PREFIX).unwrap_or(0) + PREFIX.len();
        Self { tokens: Vec::new(), end, first, stamped: Vec::new() }
    }

    /// Returns how many bytes it took.
    pub(in crate::server) fn stamp(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let mut taken = 0;
        for slice in slices {
            let left = self.stamp_slice(slice);
            taken += slice.len() - left;
            if left > 0 {
                break;
            }
        }
        taken
    }

    /// Returns how many bytes it left.
    fn stamp_slice(&mut self, mut rest: &[u8]) -> usize {
        self.stamped.reserve((2 * rest.len()).min(MAX_STAMPED));
        while self.stamped.len() < MAX_STAMPED {
            let used = match *rest {
                [] => break,
                [SET, ref mark @ ..] => {
                    let [token, cursor, ..] = *mark.as_chunks().0 else { break };
                    self.set(Token(u64::from_le_bytes(token) as usize), u64::from_le_bytes(cursor));
                    SET_LEN
                }
                [END, ..] => {
                    self.stamped.extend_from_slice(&self.end);
                    1
                }
                _ => {
                    let text = &rest[..rest.len().min(MAX_STAMPED)];
                    let len = memchr::memchr2(SET, END, text).unwrap_or(text.len());
                    self.stamped.extend_from_slice(&text[..len]);
                    len
                }
            };
            rest = &rest[used..];
        }
        rest.len()
    }

    fn set(&mut self, token: Token, cursor: Timestamp) {
        // Turning a place into its replay token is its own inverse.
        let place = self.tokens.iter().position(|&own| own == token).unwrap_or(replay_token(token.0).0);
        let field = &mut self.end[self.first + place * (WIDTH + 1)..][..WIDTH];
        let mut digits = itoa::Buffer::new();
        // A later cursor is in the future, and so is this one.
        let digits = digits.format(cursor.min(10u64.pow(WIDTH as u32) - 1)).as_bytes();
        let (zeroes, number) = field.split_at_mut(WIDTH - digits.len());
        zeroes.fill(b'0');
        number.copy_from_slice(digits);
    }
}
