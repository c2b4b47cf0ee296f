//! Commands about the connection itself.

use super::commands::{Arguments, Outcome, Refusal, err, integer, quoting, syntax_error, wrong_arity};
use super::{Dialect, Redis, Replies, clients, encode, info, is, is_subscribed, parse};
use crate::server::session::{Identity, Session, Status, WRONG};

pub(super) const DATABASES: i32 = 16;
/// So that guessing costs connections.
const MAX_FAILED_LOGINS: u8 = 10;
const NO_PASSWORD: &str = "AUTH <password> called without any password configured for the default user. Are you sure \
                           your configuration is correct?";
const HELLO_NEEDS_AUTH: &str = "HELLO must be called with the session already authenticated, otherwise the HELLO <proto> \
                                AUTH <user> <pass> option can be used to authenticate the session and select the RESP \
                                protocol version at the same time";

pub(super) fn ping(session: &mut Session<'_>, dialect: Dialect, arguments: Arguments<'_>) -> Outcome {
    match *arguments {
        [_, _, ..] => return Err(wrong_arity("ping")),
        _ if is_subscribed(session) && !dialect.resp3 => {
            session.out.extend_from_slice(b"*2\r\n$4\r\npong\r\n");
            encode::bulk(session.out, arguments.first().copied().unwrap_or_default());
        }
        [text] => encode::bulk(session.out, text),
        [] => encode::simple(session.out, "PONG"),
    }
    Ok(())
}

pub(super) fn echo(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    encode::bulk(session.out, arguments[0]);
    Ok(())
}

pub(super) fn quit(session: &mut Session<'_>) -> Outcome {
    session.close();
    encode::ok(session.out)
}

/// Databases do not scope channels, so the number is only remembered.
pub(super) fn select(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    let range = || err(format_args!("value is out of range, value must between {} and {}", i32::MIN, i32::MAX));
    let index = i32::try_from(integer(arguments[0])?).map_err(|_| range())?;
    if !(0..DATABASES).contains(&index) {
        return Err(err("DB index is out of range"));
    }
    session.identity().database = index as u8;
    encode::ok(session.out)
}

impl Redis {
    /// Messages that are encoded already stay as they are.
    pub(super) fn set_dialect(&mut self, session: &mut Session<'_>, dialect: Dialect) {
        if std::mem::replace(&mut self.dialect, dialect) != dialect {
            session.identity().is_resp3 = dialect.resp3;
            session.change_encoding(dialect.encoding());
        }
    }

    /// As in Redis, a server without credentials lets the default user in with any password.
    fn log_in(&mut self, session: &mut Session<'_>, user: &[u8], password: &[u8]) -> Outcome {
        let cause = match (user == b"default").then(|| session.authenticate(Some(password))) {
            Some(Ok(())) => return Ok(()),
            Some(Err(failure)) if !failure.text.starts_with(WRONG) => return Err(failure.into()),
            Some(Err(failure)) if failure.text != WRONG => failure.text,
            _ => "invalid username-password pair or user is disabled.".into(),
        };
        self.failed_logins = self.failed_logins.saturating_add(session.has_credentials().into());
        if self.failed_logins == MAX_FAILED_LOGINS {
            session.close();
        }
        Err(Refusal(format!("WRONGPASS {cause}").into()))
    }

    pub(super) fn auth(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        match *arguments {
            [_] if !session.has_credentials() => return Err(err(NO_PASSWORD)),
            [password] => self.log_in(session, b"default", password)?,
            [user, password] => self.log_in(session, user, password)?,
            _ => return Err(syntax_error()),
        }
        encode::ok(session.out)
    }

    pub(super) fn hello(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        let mut dialect = self.dialect;
        let (mut login, mut name) = (None, None);
        if let Some((version, mut options)) = arguments.split_first() {
            dialect.resp3 = match parse::integer(version)
                .ok_or_else(|| err("Protocol version is not an integer or out of range"))?
            {
                2 => false,
                3 => true,
                _ => return Err(Refusal(b"NOPROTO unsupported protocol version".into())),
            };
            while let Some(option) = options.first() {
                match *options {
                    [_, user, password, ref rest @ ..] if is(option, "auth") => {
                        (login, options) = (Some((user, password)), rest)
                    }
                    [_, given, ref rest @ ..] if is(option, "setname") => {
                        (name, options) = (Some(clients::valid_name(given)?), rest)
                    }
                    _ => return Err(quoting("Syntax error in HELLO option", option, "")),
                }
            }
        }
        if let Some((user, password)) = login {
            self.log_in(session, user, password)?;
        } else if session.rights().are_none() {
            return Err(session.count_refusal(Status::Unauthenticated.because(HELLO_NEEDS_AUTH)).into());
        }
        name.into_iter().for_each(|name| session.identity().name = name);
        self.set_dialect(session, dialect);
        let id = session.id();
        let out = &mut *session.out;
        dialect.map(out, 7);
        ["server", "redis", "version", info::REDIS_VERSION, "proto"].iter().for_each(|word| encode::bulk(out, word));
        encode::integer(out, dialect.version());
        encode::bulk(out, "id");
        encode::integer(out, id);
        ["mode", "standalone", "role", "master", "modules"].iter().for_each(|word| encode::bulk(out, word));
        encode::line(out, b'*', 0);
        Ok(())
    }

    pub(super) fn reset(&mut self, session: &mut Session<'_>, _: Arguments<'_>) -> Outcome {
        session.unsubscribe_from_all();
        self.set_dialect(session, Dialect::default());
        session.authenticate(None)?;
        let identity = session.identity();
        *identity =
            Identity { library: std::mem::take(&mut identity.library), last_command: "reset", ..Identity::default() };
        (self.transaction, self.replies) =
            (None, if self.replies == Replies::SkipThis { Replies::SkipThis } else { Replies::On });
        encode::simple(session.out, "RESET");
        Ok(())
    }

    pub(super) fn set_replies(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        self.replies = match &arguments[0].to_ascii_lowercase()[..] {
            b"on" => Replies::On,
            b"off" => Replies::Off,
            b"skip" if self.replies == Replies::Off => Replies::Off,
            b"skip" => Replies::SkipNext,
            _ => return Err(syntax_error()),
        };
        if self.replies == Replies::On { encode::ok(session.out) } else { Ok(()) }
    }
}
