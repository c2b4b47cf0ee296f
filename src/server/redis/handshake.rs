//! Commands about the connection itself.

use super::commands::{Arguments, Outcome, Refusal, err, integer, quoting, syntax_error, wrong_arity};
use super::{Dialect, Replies, Session, clients, encode, info, is, is_subscribed, parse};
use crate::server::protocol::{Client, Encoding, Identity};

pub(super) const DATABASES: i32 = 16;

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

/// As a Redis with no password: the default user is let in with any.
fn authenticate(user: &[u8]) -> Outcome {
    let wrong = || Refusal(b"WRONGPASS invalid username-password pair or user is disabled.".into());
    (user == b"default").then_some(()).ok_or_else(wrong)
}

pub(super) fn auth(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    match *arguments {
        [_] => Err(err(
            "AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?",
        )),
        [user, _] => authenticate(user).and_then(|()| encode::ok(client.out)),
        _ => Err(syntax_error()),
    }
}

/// Messages that are encoded already stay as they are.
pub(super) fn set_dialect(client: &mut Client<'_>, dialect: Dialect) {
    if std::mem::replace(&mut client.identity().dialect, dialect) != dialect {
        client.fanout.change_encoding(client.key, Encoding::Redis(dialect));
    }
}

pub(super) fn hello(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let mut dialect = client.identity().dialect;
    if let Some((version, mut options)) = arguments.split_first() {
        dialect.resp3 =
            match parse::integer(version).ok_or_else(|| err("Protocol version is not an integer or out of range"))? {
                2 => false,
                3 => true,
                _ => return Err(Refusal(b"NOPROTO unsupported protocol version".into())),
            };
        let (mut user, mut name) = (None, None);
        while let Some(option) = options.first() {
            match *options {
                [_, given, _, ref rest @ ..] if is(option, "auth") => (user, options) = (Some(given), rest),
                [_, given, ref rest @ ..] if is(option, "setname") => {
                    (name, options) = (Some(clients::valid_name(given)?), rest)
                }
                _ => return Err(quoting("Syntax error in HELLO option", option, "")),
            }
        }
        user.map_or(Ok(()), authenticate)?;
        name.into_iter().for_each(|name| client.identity().name = name);
        set_dialect(client, dialect);
    }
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

impl Session {
    pub(super) fn reset(&mut self, client: &mut Client<'_>, _: Arguments<'_>) -> Outcome {
        client.fanout.leave_all(client.key);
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
