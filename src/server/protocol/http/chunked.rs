//! The chunked transfer coding, for a response that has no length.

/// Ends the body.
pub(super) const LAST: &[u8] = b"0\r\n\r\n";

/// Appends one chunk with what `data` writes, which is about `size` bytes and must not be empty.
#[inline]
pub(super) fn write(to: &mut Vec<u8>, size: usize, data: impl FnOnce(&mut Vec<u8>)) {
    let digits = |len: usize| (len | 1).ilog2() as usize / 4 + 1;
    // The data must be moved only if the guess leads to a size with another number of digits.
    let (start, guess) = (to.len(), digits(size));
    to.resize(start + guess, 0);
    to.extend_from_slice(b"\r\n");
    data(to);
    let len = to.len() - start - guess - 2;
    if digits(len) != guess {
        to.splice(start..start + guess, std::iter::repeat_n(0, digits(len)));
    }
    for (place, digit) in to[start..start + digits(len)].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[len >> (4 * place) & 15];
    }
    to.extend_from_slice(b"\r\n");
}
