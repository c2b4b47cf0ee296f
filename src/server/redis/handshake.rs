//! Commands about the connection itself.

use super::commands::{Arguments, Outcome, Refusal, err, integer, quoting, syntax_error, wrong_arity};
use super::{Dialect, Replies, Session, clients, encode, info, is, is_subscribed, parse};
use crate::server::access::WRONG;
use crate::server::client::{Client, Identity};
use crate::server::failure::Status;
use crate::server::protocol::Encoding;

pub(super) const DATABASES: i32 = 16;
/// So that guessing costs connections.
const MAX_FAILED_LOGINS: u8 = 10;
const NO_PASSWORD: &str = "AUTH <password> called without any password configured for the default user. Are you sure \
                           your configuration is correct?";
const HELLO_NEEDS_AUTH: &str = "HELLO must be called with the client already authenticated, otherwise the HELLO <proto> \
                                AUTH <user> <pass> option can be used to authenticate the client and select the RESP \
                                protocol version at the same time";

pub(super) fn ping(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    match *arguments {
        [_, _, ..] => return Err(wrong_arity("ping")),
        _ if is_subscribed(client) && !client.identity().dialect.resp3 => {
            client.out.extend_from_slice(b"*2\r\n$4\r\npong\r\n");
            encode::bulk(client.out, arguments.first().copied().unwrap_or_default());
        }
        [text] => encode::bulk(client.out, text),
        [] => encode::simple(client.out, "PONG"),
    }
    Ok(())
}

pub(super) fn echo(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    encode::bulk(client.out, arguments[0]);
    Ok(())
}

pub(super) fn quit(client: &mut Client<'_>) -> Outcome {
    client.closing = true;
    encode::ok(client.out)
}

/// Databases do not scope channels, so the number is only remembered.
pub(super) fn select(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let range = || err(format_args!("value is out of range, value must between {} and {}", i32::MIN, i32::MAX));
    let index = i32::try_from(integer(arguments[0])?).map_err(|_| range())?;
    if !(0..DATABASES).contains(&index) {
        return Err(err("DB index is out of range"));
    }
    client.identity().database = index as u8;
    encode::ok(client.out)
}

/// Messages that are encoded already stay as they are.
pub(super) fn set_dialect(client: &mut Client<'_>, dialect: Dialect) {
    if std::mem::replace(&mut client.identity().dialect, dialect) != dialect {
        client.fanout.change_encoding(client.key, Encoding::Redis(dialect));
    }
}

impl Session {
    /// As in Redis, a server without credentials lets the default user in with any password.
    fn log_in(&mut self, client: &mut Client<'_>, user: &[u8], password: &[u8]) -> Outcome {
        let cause = match (user == b"default").then(|| client.authenticate(Some(password))) {
            Some(Ok(())) => return Ok(()),
            Some(Err(failure)) if !failure.text.starts_with(WRONG) => return Err(failure.into()),
            Some(Err(failure)) if failure.text != WRONG => failure.text,
            _ => "invalid username-password pair or user is disabled.".into(),
        };
        self.failed_logins = self.failed_logins.saturating_add(client.server.access.has_credentials().into());
        client.closing |= self.failed_logins == MAX_FAILED_LOGINS;
        Err(Refusal(format!("WRONGPASS {cause}").into()))
    }

    pub(super) fn auth(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
        match *arguments {
            [_] if !client.server.access.has_credentials() => return Err(err(NO_PASSWORD)),
            [password] => self.log_in(client, b"default", password)?,
            [user, password] => self.log_in(client, user, password)?,
            _ => return Err(syntax_error()),
        }
        encode::ok(client.out)
    }

    pub(super) fn hello(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
        let mut dialect = client.identity().dialect;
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
            self.log_in(client, user, password)?;
        } else if client.rights().are_none() {
            return Err(client.count_refusal(Status::Unauthenticated.because(HELLO_NEEDS_AUTH)).into());
        }
        name.into_iter().for_each(|name| client.identity().name = name);
        set_dialect(client, dialect);
        let id = client.id();
        let out = &mut *client.out;
        dialect.map(out, 7);
        ["server", "redis", "version", info::REDIS_VERSION, "proto"].iter().for_each(|word| encode::bulk(out, word));
        encode::integer(out, dialect.version());
        encode::bulk(out, "id");
        encode::integer(out, id);
        ["mode", "standalone", "role", "master", "modules"].iter().for_each(|word| encode::bulk(out, word));
        encode::line(out, b'*', 0);
        Ok(())
    }

    pub(super) fn reset(&mut self, client: &mut Client<'_>, _: Arguments<'_>) -> Outcome {
        client.fanout.leave_all(client.key);
        client.authenticate(None)?;
        let identity = client.identity();
        *identity =
            Identity { library: std::mem::take(&mut identity.library), last_command: "reset", ..Identity::default() };
        (self.transaction, self.replies) =
            (None, if self.replies == Replies::SkipThis { Replies::SkipThis } else { Replies::On });
        encode::simple(client.out, "RESET");
        Ok(())
    }

    pub(super) fn set_replies(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
        self.replies = match &arguments[0].to_ascii_lowercase()[..] {
            b"on" => Replies::On,
            b"off" => Replies::Off,
            b"skip" if self.replies == Replies::Off => Replies::Off,
            b"skip" => Replies::SkipNext,
            _ => return Err(syntax_error()),
        };
        if self.replies == Replies::On { encode::ok(client.out) } else { Ok(()) }
    }
}
