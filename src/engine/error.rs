use std::fmt;

/// The result of an engine call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why the engine refused a call. A refused call has stored nothing, except as
/// [`Error::OutOfMemory`] says.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// An input is longer than the engine accepts.
    TooLarge {
        /// The setting that refuses it.
        limit: Limit,
        /// The input's length in bytes.
        len: usize,
        /// The longest that is accepted.
        max: usize,
    },
    /// A [`Config`](crate::Config) value is out of range. The text names it.
    InvalidConfig(&'static str),
    /// The allocator refused room for a message. A batch is stored up to that message.
    OutOfMemory,
    /// The system refused to start a background thread.
    Thread(std::io::ErrorKind),
    /// The reader was closed through its [`Closer`](crate::Closer).
    Closed,
}

/// A size limit, named after its field in [`Config`](crate::Config).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    /// `max_message`
    Message,
    /// `max_memory`, which one message alone would exceed.
    Memory,
    /// `max_name`
    Name,
    /// `max_pattern`
    Pattern,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { limit, len, max } => {
                let (input, setting) = match limit {
                    Limit::Message => ("message", "max-message"),
                    Limit::Memory => ("message", "max-memory"),
                    Limit::Name => ("channel name", "max-name"),
                    Limit::Pattern => ("pattern", "max-pattern"),
                };
                write!(f, "{input} of {len} bytes is too large: {setting} allows {max}")
            }
            Self::InvalidConfig(reason) => f.write_str(reason),
            Self::OutOfMemory => f.write_str("out of memory"),
            Self::Thread(kind) => write!(f, "cannot start a background thread: {kind}"),
            Self::Closed => f.write_str("the reader is closed"),
        }
    }
}

impl std::error::Error for Error {}
