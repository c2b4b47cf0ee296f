//! The values of [`Message::mark`](crate::Message::mark) that tinymq itself uses.
//!
//! A mark tells a subscriber how a payload is encoded. The engine stores it and never reads it. All the
//! programs and bindings on one engine share the 256 values, so give your own marks values that are not here.

/// Plain bytes. Every push without a mark has this one, and so does every publish over Redis or HTTP.
pub const NONE: u8 = 0;

/// An Erlang term in the external term format. The Erlang binding decodes it for its subscribers.
///
/// No network client can set this mark, because decoding a term can create atoms.
pub const ERLANG_TERM: u8 = 1;

/// A Janus publisher's own JSON object. Janus subscribers get its members in place of a wrapped payload.
pub const JANUS_OBJECT: u8 = b'J';
