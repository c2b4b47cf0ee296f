//! Why a request is refused, in terms that each protocol can put in its own words.

use crate::{Error, Limit};

/// The kinds of outcome, under HTTP's numbers.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Status {
    Ok = 200,
    NoContent = 204,
    Invalid = 400,
    Unauthenticated = 401,
    Forbidden = 403,
    NotFound = 404,
    WrongMethod = 405,
    TooSlow = 408,
    TooLarge = 413,
    NameTooLong = 414,
    UnknownExpectation = 417,
    UpgradeRequired = 426,
    TooMany = 429,
    HeadTooLarge = 431,
    NotImplemented = 501,
    Unavailable = 503,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) text: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl Status {
    #[cold]
    pub(crate) fn because(self, text: impl std::fmt::Display) -> Failure {
        Failure { status: self, text: text.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::TooLarge { limit: Limit::Name | Limit::Pattern, .. } => Status::NameTooLong,
            Error::TooLarge { .. } => Status::TooLarge,
            _ => Status::Unavailable,
        }
        .because(error)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Failure {}
