//! What is pushed to, and what is subscribed to.

/// A set of channel names. Equal names in different namespaces are different channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
pub enum Namespace {
    /// Ordinary channels.
    #[default]
    Plain,
    /// Redis's shard channels, which match no pattern.
    Shard,
    /// Channels that match no pattern and that no socket can name, such as Erlang's that are not text.
    Private,
}

/// A channel's name. Any string or bytes convert to one in the plain namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name<'a> {
    /// Where the name lives.
    pub namespace: Namespace,
    /// The name, which may be empty.
    pub bytes: &'a [u8],
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Name<'a> {
    fn from(bytes: &'a T) -> Self {
        Self { namespace: Namespace::Plain, bytes: bytes.as_ref() }
    }
}

/// What a subscription follows. Any string or bytes convert to one plain channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic<'a> {
    /// One channel.
    Channel(Name<'a>),
    /// Every plain channel that matches a glob, by Redis's rules: `*`, `?`, `[a-z]`, `[^a]`, `\`.
    Pattern(&'a [u8]),
}

impl<'a> Topic<'a> {
    /// The topic for a glob.
    pub fn pattern(glob: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self::Pattern(glob.as_ref())
    }

    /// The name or the glob.
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Channel(Name { bytes, .. }) | Self::Pattern(bytes) => bytes,
        }
    }
}

impl<'a, T: Into<Name<'a>>> From<T> for Topic<'a> {
    fn from(name: T) -> Self {
        Self::Channel(name.into())
    }
}

/// A stored name or glob. A zero byte follows it in memory, so a binding can lend it as a C string.
pub(crate) struct Label(Box<[u8]>);

impl Label {
    pub(crate) const EMPTY: &[u8] = b"\0".split_at(0).0;

    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self([bytes, &[0]].concat().into())
    }
}

impl std::ops::Deref for Label {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.split_last().map_or(Self::EMPTY, |(_, bytes)| bytes)
    }
}
