//! Between Erlang terms and the engine's names, cursors and messages.
#![allow(unsafe_code)]

use crate::atoms;
use rustler::sys::ErlNifTerm;
use rustler::{Binary, Decoder, Encoder, Env, Error, ListIterator, NewBinary, NifResult, OwnedEnv, Term};
use tmq::mark::ERLANG_TERM;
use tmq::{Gap, Limit, Message, Name, Namespace, Polled, Timestamp};

pub(crate) const MICROSECOND: u64 = 1000;

pub(crate) fn microseconds(timestamp: Timestamp) -> u64 {
    timestamp / MICROSECOND
}

/// `{error, Reason}`.
pub(crate) fn failure(error: tmq::Error) -> Error {
    let tmq::Error::TooLarge { limit, max, .. } = error else { return Error::Term(Box::new(error.to_string())) };
    let reason = match limit {
        Limit::Message | Limit::Memory => atoms::message_too_large(),
        Limit::Name => atoms::name_too_large(),
        Limit::Pattern => atoms::pattern_too_large(),
    };
    Error::Term(Box::new((reason, max)))
}

pub(crate) fn heavy() -> Error {
    Error::Atom("heavy")
}

/// Most names need no allocation.
pub(crate) type ShortBytes = smallvec::SmallVec<u8, 32>;

/// A binary, a short string, or `{Binary}` for any other term.
pub(crate) enum Channel<'a> {
    Borrowed(Name<'a>),
    Text(ShortBytes),
}

impl Channel<'_> {
    pub(crate) fn name(&self) -> Name<'_> {
        match self {
            Self::Borrowed(name) => *name,
            Self::Text(text) => text.as_slice().into(),
        }
    }
}

impl<'a> Decoder<'a> for Channel<'a> {
    #[inline(always)]
    fn decode(term: Term<'a>) -> NifResult<Self> {
        if let Some(characters) = term.is_list().then(|| term.decode::<ListIterator<'_>>()) {
            let mut text = ShortBytes::new();
            for character in characters? {
                match char::from_u32(character.decode()?) {
                    Some(ascii @ '\0'..='\x7f') => text.push(ascii as u8),
                    Some(other) => text.extend(other.encode_utf8(&mut [0; 4]).as_bytes()),
                    None => return Err(Error::BadArg),
                }
            }
            Ok(Self::Text(text))
        } else if term.is_binary() {
            Ok(Self::Borrowed(Binary::from_term(term)?.as_slice().into()))
        } else {
            let (encoded,): (Binary<'a>,) = term.decode()?;
            Ok(Self::Borrowed(Name { namespace: Namespace::Private, bytes: encoded.as_slice() }))
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Since {
    Now,
    Last,
    Cursor(Timestamp),
}

impl Since {
    /// `last` belongs to a channel, so a pattern has none.
    pub(crate) fn for_pattern(self) -> NifResult<Timestamp> {
        match self {
            Self::Now => Ok(tmq::NOW),
            Self::Last => Err(Error::BadArg),
            Self::Cursor(cursor) => Ok(cursor),
        }
    }
}

impl Decoder<'_> for Since {
    fn decode(term: Term<'_>) -> NifResult<Self> {
        if let Ok(microseconds) = term.decode::<u64>() {
            return Ok(Self::Cursor(microseconds.saturating_mul(MICROSECOND).min(tmq::NOW - 1)));
        }
        let known =
            [(atoms::now(), Self::Now), (atoms::last(), Self::Last), (atoms::undefined(), Self::Cursor(tmq::OLDEST))];
        known.into_iter().find(|(atom, _)| *atom == term).map(|(_, since)| since).ok_or(Error::BadArg)
    }
}

pub(crate) fn label(term: Term<'_>) -> Option<Box<[u8]>> {
    Binary::from_term(term).ok().map(|binary| binary.as_slice().into())
}

/// Reads what `term_to_binary` made in this VM.
pub(crate) fn decode<'a>(env: Env<'a>, encoded: &[u8]) -> Term<'a> {
    // SAFETY: only this VM's own encodings get here.
    let decoded = unsafe { env.binary_to_term_trusted(encoded) };
    decoded.map_or_else(|| binary(env, encoded), |(term, _)| term)
}

pub(crate) fn binary<'a>(env: Env<'a>, bytes: &[u8]) -> Term<'a> {
    NewBinary::from_slice(env, bytes).into()
}

pub(crate) fn payload<'a>(env: Env<'a>, message: Message<'_>) -> Term<'a> {
    if message.mark == ERLANG_TERM { decode(env, message.data) } else { binary(env, message.data) }
}

pub(crate) fn list<'a, 'm>(env: Env<'a>, messages: impl Iterator<Item = Message<'m>>) -> Term<'a> {
    messages.map(|message| payload(env, message)).collect::<Vec<_>>().encode(env)
}

fn missed(env: Env<'_>, gap: Gap) -> Term<'_> {
    gap.missed.map_or_else(|| atoms::unknown().encode(env), |missed| missed.encode(env))
}

/// `{Timestamp, Messages, Missed}`, where `Missed` is 0 if there is no gap.
pub(crate) fn polled<'a>(env: Env<'a>, polled: &Polled, messages: Term<'a>) -> Term<'a> {
    (microseconds(polled.cursor), messages, polled.gap.map_or_else(|| 0.encode(env), |gap| missed(env, gap)))
        .encode(env)
}

pub(crate) fn gap<'a>(env: Env<'a>, channel: Term<'a>, gap: Gap) -> Term<'a> {
    (atoms::tinymq_gap(), channel, microseconds(gap.timestamp), missed(env, gap)).encode(env)
}

/// A message's timestamp and address.
type Identity = (Timestamp, usize);

/// Recent messages as terms. Copying a term is several times faster than decoding it, and most
/// messages are wanted by many.
pub(crate) struct Decoded {
    env: OwnedEnv,
    /// By timestamp. The terms are in `env`.
    slots: Box<[Option<(Identity, ErlNifTerm)>]>,
    /// About what `env` holds.
    bytes: usize,
}

impl Decoded {
    /// What a message adds to its payload, and so how many bytes each slot allows.
    const BYTES_PER_SLOT: usize = 256;

    pub(crate) fn new(slots: usize) -> Self {
        assert!(slots.is_power_of_two());
        Self { env: OwnedEnv::new(), slots: vec![None; slots].into(), bytes: 0 }
    }

    pub(crate) fn clear(&mut self) {
        if std::mem::take(&mut self.bytes) > 0 {
            self.slots.fill(None);
            self.env.clear();
        }
    }

    pub(crate) fn list<'a, 'm>(
        &mut self,
        to: Env<'a>,
        len: usize,
        messages: impl Iterator<Item = Message<'m>>,
    ) -> Term<'a> {
        let Self { env, slots, bytes } = self;
        let (mut listed, mut new) = (0, 0);
        let list = env.run(|env| {
            let mut terms = Vec::with_capacity(len);
            messages.for_each(|message| {
                let key = (message.timestamp, message.data.as_ptr().addr());
                let slot = &mut slots[microseconds(message.timestamp) as usize & (slots.len() - 1)];
                let (_, term) = slot.filter(|slot| slot.0 == key).unwrap_or_else(|| {
                    new += message.data.len() + 64;
                    *slot.insert((key, payload(env, message).as_c_arg()))
                });
                listed += message.data.len();
                // SAFETY: the slots are emptied whenever `env` is.
                terms.push(unsafe { Term::new(env, term) });
            });
            *bytes += new + 16 * terms.len();
            terms.encode(env).in_env(to)
        });
        // Never for the size of this one list, or a huge message would be decoded for everyone.
        if self.bytes > self.slots.len() * Self::BYTES_PER_SLOT + 2 * listed {
            self.clear();
        }
        list
    }
}
