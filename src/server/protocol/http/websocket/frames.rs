//! WebSocket framing, as in RFC 6455.

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

const MAX_CONTROL: u64 = 125;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Kind {
    Text = 1,
    Binary = 2,
    Close = 8,
    Ping = 9,
    Pong = 10,
}

/// A close code, and its reason.
#[derive(PartialEq, Eq, Debug)]
pub(super) struct Violation(pub(super) CloseCode, pub(super) &'static str);

/// Puts messages together from a client's frames.
#[derive(Default)]
pub(super) struct Assembler {
    /// The kind of the message that has begun, and its fragments so far.
    begun: Option<Kind>,
    pub(super) fragments: Vec<u8>,
}

#[derive(PartialEq, Eq, Debug)]
pub(super) struct Frame {
    /// How many bytes of input it takes.
    pub(super) len: usize,
    /// What it completes, if anything. Text is UTF-8.
    pub(super) message: Option<(Kind, Vec<u8>)>,
}

impl Assembler {
    /// Takes the frame at the start of `input`, if all of it is there. A message may have `limit` bytes.
    pub(super) fn take(&mut self, input: &[u8], limit: usize) -> Result<Option<Frame>, Violation> {
        let broken = |reason| Violation(CloseCode::Protocol, reason);
        let mut reader = std::io::Cursor::new(input);
        let parsed = FrameHeader::parse(&mut reader).map_err(|_| broken("unknown opcode"))?;
        let Some((header, len)) = parsed else { return Ok(None) };
        let mask = header.mask.ok_or(broken("a client's frames must be masked"))?;
        let kind = match (header.opcode, self.begun) {
            _ if header.rsv1 || header.rsv2 || header.rsv3 => return Err(broken("a reserved bit is set")),
            (OpCode::Control(_), _) if !header.is_final || len > MAX_CONTROL => {
                return Err(broken("a control frame must be whole and short"));
            }
            (OpCode::Control(Control::Close), _) => Kind::Close,
            (OpCode::Control(Control::Ping), _) => Kind::Ping,
            (OpCode::Control(Control::Pong), _) => Kind::Pong,
            (OpCode::Data(Data::Text), None) => Kind::Text,
            (OpCode::Data(Data::Binary), None) => Kind::Binary,
            (OpCode::Data(Data::Continue), Some(kind)) => kind,
            _ => return Err(broken("a fragment is out of place")),
        };
        let is_data = matches!(kind, Kind::Text | Kind::Binary);
        if is_data && len > limit.saturating_sub(self.fragments.len()) as u64 {
            return Err(Violation(CloseCode::Size, "the message is larger than the server's limits allow"));
        }
        let start = reader.position() as usize;
        let Some(masked) = input[start..].get(..len as usize) else { return Ok(None) };
        let mut bytes = if is_data { std::mem::take(&mut self.fragments) } else { Vec::new() };
        unmask(masked, mask, &mut bytes);
        let len = start + masked.len();
        if is_data {
            self.begun = (!header.is_final).then_some(kind);
        }
        if !header.is_final {
            self.fragments = bytes;
            return Ok(Some(Frame { len, message: None }));
        }
        check(kind, &bytes)?;
        Ok(Some(Frame { len, message: Some((kind, bytes)) }))
    }
}

fn unmask(masked: &[u8], mask: [u8; 4], to: &mut Vec<u8>) {
    let start = to.len();
    to.extend_from_slice(masked);
    let (words, last) = to[start..].as_chunks_mut::<4>();
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes());
    last.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

fn check(kind: Kind, bytes: &[u8]) -> Result<(), Violation> {
    let text = match (kind, bytes) {
        (Kind::Text, text) => text,
        (Kind::Close, &[high, low, ref reason @ ..])
            if CloseCode::from(u16::from_be_bytes([high, low])).is_allowed() =>
        {
            reason
        }
        (Kind::Close, [_, ..]) => return Err(Violation(CloseCode::Protocol, "invalid close code")),
        _ => b"",
    };
    str::from_utf8(text).map(drop).map_err(|_| Violation(CloseCode::Invalid, "text must be UTF-8"))
}

/// Appends one frame with what `payload` writes, which is about `size` bytes.
#[inline]
pub(super) fn write(to: &mut Vec<u8>, kind: Kind, size: usize, payload: impl FnOnce(&mut Vec<u8>)) {
    let header_len = |len: usize| match len {
        ..126 => 2,
        126..65536 => 4,
        _ => 10,
    };
    // The payload must be moved only if the guess leads to a header of another length.
    let (start, guess) = (to.len(), header_len(size));
    to.resize(start + guess, 0);
    payload(to);
    let len = to.len() - start - guess;
    if header_len(len) != guess {
        to.splice(start..start + guess, std::iter::repeat_n(0, header_len(len)));
    }
    to[start] = 0x80 | kind as u8;
    match &mut to[start + 1..start + header_len(len)] {
        [short] => *short = len as u8,
        [marker, digits @ ..] => {
            *marker = if digits.len() == 2 { 126 } else { 127 };
            digits.copy_from_slice(&(len as u64).to_be_bytes()[8 - digits.len()..]);
        }
        [] => {}
    }
}

pub(super) fn write_close(to: &mut Vec<u8>, code: CloseCode, reason: &str) {
    write(to, Kind::Close, 0, |to| {
        to.extend_from_slice(&u16::from(code).to_be_bytes());
        to.extend_from_slice(&reason.as_bytes()[..reason.floor_char_boundary(MAX_CONTROL as usize - 2)]);
    });
}
