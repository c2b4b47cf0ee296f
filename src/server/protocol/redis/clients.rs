//! `CLIENT`: naming, listing and closing connections.

use super::commands::{Arguments, Outcome, err, integer, quoting, syntax_error};
use super::{Dialect, Redis, encode, is, parse};
use crate::server::session::{Counts, Description, Identity, Purpose, Session};

/// It is repeated in every `CLIENT LIST`.
const MAX_LABEL: usize = 4096;

/// Only what cannot end a field or a line of `CLIENT LIST`.
fn label(text: &[u8], what: &str) -> Outcome<Box<str>> {
    if text.len() > MAX_LABEL {
        return Err(err(format_args!("{what} cannot be longer than {MAX_LABEL} bytes.")));
    }
    let text = str::from_utf8(text).ok().filter(|text| text.bytes().all(|byte| byte.is_ascii_graphic()));
    text.map(Box::from)
        .ok_or_else(|| err(format_args!("{what} cannot contain spaces, newlines or special characters.")))
}

pub(super) fn valid_name(name: &[u8]) -> Outcome<Box<str>> {
    label(name, "Client names")
}

pub(super) fn id(session: &mut Session<'_>) -> Outcome {
    let id = session.id();
    encode::integer(session.out, id);
    Ok(())
}

pub(super) fn set_name(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    session.identity().name = valid_name(arguments[0])?;
    encode::ok(session.out)
}

pub(super) fn get_name(session: &mut Session<'_>, dialect: Dialect) -> Outcome {
    let name = session.identity().name.clone();
    dialect.optional(session.out, (!name.is_empty()).then_some(name.as_bytes()));
    Ok(())
}

pub(super) fn set_info(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    let field = ["lib-name", "lib-ver"].iter().position(|known| is(arguments[0], known));
    let field = field.ok_or_else(|| quoting("Unrecognized option", arguments[0], ""))?;
    session.identity().library[field] = label(arguments[1], &String::from_utf8_lossy(arguments[0]))?;
    encode::ok(session.out)
}

/// There are no keys, so nothing is ever invalidated. rueidis does not connect unless this succeeds.
pub(super) fn tracking(session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
    let mut options = arguments[1..].iter();
    while let Some(option) = options.next() {
        match &option.to_ascii_lowercase()[..] {
            b"bcast" | b"optin" | b"optout" | b"noloop" => {}
            b"prefix" => _ = options.next().ok_or_else(syntax_error)?,
            b"redirect" => _ = integer(options.next().ok_or_else(syntax_error)?)?,
            _ => return Err(syntax_error()),
        }
    }
    if is(arguments[0], "on") || is(arguments[0], "off") { encode::ok(session.out) } else { Err(syntax_error()) }
}

fn is_subscriber(description: &Description) -> bool {
    description.subscriptions.total() > 0
}

fn line(description: &Description) -> String {
    let Description { id, peer, local, fd, age, idle, is_polling, lag, identity, subscriptions } = description;
    let Identity { name, library: [library, version], last_command, database, is_resp3 } = identity;
    let Counts { channels: sub, patterns: psub, shard_channels: ssub } = subscriptions;
    let flags = [["N", "b"], ["P", "Pb"]][usize::from(is_subscriber(description))][usize::from(*is_polling)];
    let (age, idle, resp) = (age.as_secs(), idle.as_secs(), 2 + u8::from(*is_resp3));
    let command = if last_command.is_empty() { "NULL" } else { last_command };
    format!(
        "id={id} addr={peer} laddr={local} fd={fd} name={name} age={age} idle={idle} flags={flags} db={database} \
         sub={sub} psub={psub} ssub={ssub} omem={lag} cmd={command} user=default resp={resp} lib-name={library} \
         lib-ver={version} lag={lag}\n"
    )
}

pub(super) fn info(session: &mut Session<'_>, dialect: Dialect) -> Outcome {
    let line = line(&session.describe());
    dialect.text(session.out, &line);
    Ok(())
}

type Test = Box<dyn Fn(&Description) -> bool + Send + Sync>;

fn of_type(name: &[u8]) -> Outcome<Test> {
    match &name.to_ascii_lowercase()[..] {
        b"normal" => Ok(Box::new(|description| !is_subscriber(description))),
        b"pubsub" => Ok(Box::new(is_subscriber)),
        b"master" | b"replica" | b"slave" => Ok(Box::new(|_| false)),
        _ => Err(quoting("Unknown client type", name, "")),
    }
}

fn filter(name: &[u8], value: &[u8]) -> Outcome<Test> {
    let text = String::from_utf8_lossy(value).into_owned();
    Ok(match &name.to_ascii_lowercase()[..] {
        b"addr" => Box::new(move |description| description.peer == text),
        b"laddr" => Box::new(move |description| description.local == text),
        b"type" => of_type(value)?,
        b"user" if value == b"default" => Box::new(|_| true),
        b"user" => return Err(quoting("No such user", value, "")),
        b"id" => {
            let id =
                parse::integer(value).filter(|&id| id > 0).ok_or_else(|| err("client-id should be greater than 0"))?;
            Box::new(move |description| description.id == id as u64)
        }
        b"maxage" => match parse::integer(value).ok_or_else(|| err("maxage is not an integer or out of range"))? {
            ..=0 => return Err(err("maxage should be greater than 0")),
            seconds => Box::new(move |description| description.age.as_secs() >= seconds as u64),
        },
        _ => return Err(syntax_error()),
    })
}

impl Redis {
    /// Has `reply` answer from the connections that pass all `tests`.
    fn find(
        &self,
        session: &mut Session<'_>,
        purpose: Purpose,
        tests: Vec<Test>,
        reply: impl FnOnce(&[Description], &mut Vec<u8>) + 'static,
    ) -> Outcome {
        let (is_muted, filter) =
            (self.is_muted(), move |description: &Description| tests.iter().all(|test| test(description)));
        session.find(purpose, filter, move |found, to| match found {
            _ if is_muted => {}
            Some(found) => reply(&found, to),
            None => encode::error(to, b"BUSY an event loop is not answering"),
        });
        Ok(())
    }

    pub(super) fn list(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        let tests = match *arguments {
            [] => vec![],
            [filter, name] if is(filter, "type") => vec![of_type(name)?],
            [filter, _, ..] if is(filter, "id") => {
                let ids: Option<foldhash::HashSet<_>> = arguments[1..].iter().map(|id| parse::integer(id)).collect();
                let ids = ids.ok_or_else(|| err("Invalid client ID"))?;
                vec![Box::new(move |description: &Description| ids.contains(&(description.id as i64))) as Test]
            }
            _ => return Err(syntax_error()),
        };
        let dialect = self.dialect;
        self.find(session, Purpose::List, tests, move |found, to| {
            dialect.text(to, &String::from_iter(found.iter().map(line)))
        })
    }

    pub(super) fn kill(&mut self, session: &mut Session<'_>, arguments: Arguments<'_>) -> Outcome {
        if let [address] = arguments {
            return self.find(session, Purpose::Close, vec![filter(b"addr", address)?], |found, to| match found {
                [] => encode::error(to, &err("No such client").0),
                _ => encode::simple(to, "OK"),
            });
        }
        // A filter that is given twice counts as it was given last.
        let (mut tests, mut skip_me, me) = (foldhash::HashMap::default(), true, session.id());
        for pair in arguments.chunks(2) {
            match *pair {
                [name, value] if is(name, "skipme") && (is(value, "yes") || is(value, "no")) => {
                    skip_me = is(value, "yes")
                }
                [name, value] => _ = tests.insert(name.to_ascii_lowercase(), filter(name, value)?),
                _ => return Err(syntax_error()),
            }
        }
        let others: Test = Box::new(move |description| !skip_me || description.id != me);
        let tests = tests.into_values().chain([others]).collect();
        self.find(session, Purpose::Close, tests, |killed, to| encode::integer(to, killed.len()))
    }
}
