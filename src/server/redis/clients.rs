//! `CLIENT`: naming, listing and closing connections.

use super::commands::{Arguments, Outcome, Refusal, err, integer, quoting, syntax_error};
use super::{encode, is, parse};
use crate::server::census::{Description, Purpose};
use crate::server::client::{Client, Identity};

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

pub(super) fn id(client: &mut Client<'_>) -> Outcome {
    let id = client.id();
    encode::integer(client.out, id);
    Ok(())
}

pub(super) fn set_name(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    client.identity().name = valid_name(arguments[0])?;
    encode::ok(client.out)
}

pub(super) fn get_name(client: &mut Client<'_>) -> Outcome {
    let Identity { name, dialect, .. } = client.identity().clone();
    dialect.optional(client.out, (!name.is_empty()).then_some(name.as_bytes()));
    Ok(())
}

pub(super) fn set_info(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let field = ["lib-name", "lib-ver"].iter().position(|known| is(arguments[0], known));
    let field = field.ok_or_else(|| quoting("Unrecognized option", arguments[0], ""))?;
    client.identity().library[field] = label(arguments[1], &String::from_utf8_lossy(arguments[0]))?;
    encode::ok(client.out)
}

/// There are no keys, so nothing is ever invalidated. rueidis does not connect unless this succeeds.
pub(super) fn tracking(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    let mut options = arguments[1..].iter();
    while let Some(option) = options.next() {
        match &option.to_ascii_lowercase()[..] {
            b"bcast" | b"optin" | b"optout" | b"noloop" => {}
            b"prefix" => _ = options.next().ok_or_else(syntax_error)?,
            b"redirect" => _ = integer(options.next().ok_or_else(syntax_error)?)?,
            _ => return Err(syntax_error()),
        }
    }
    if is(arguments[0], "on") || is(arguments[0], "off") { encode::ok(client.out) } else { Err(syntax_error()) }
}

fn is_subscriber(description: &Description) -> bool {
    description.identity.subscriptions != [0; 3]
}

fn line(description: &Description) -> String {
    let Description { id, peer, local, fd, age, idle, waiting, lag, identity } = description;
    let Identity {
        name,
        library: [library, version],
        subscriptions: [sub, psub, ssub],
        last_command,
        database,
        dialect,
    } = identity;
    let flags = [["N", "b"], ["P", "Pb"]][usize::from(is_subscriber(description))][usize::from(*waiting)];
    let (age, idle, resp) = (age.as_secs(), idle.as_secs(), dialect.version());
    let command = if last_command.is_empty() { "NULL" } else { last_command };
    format!(
        "id={id} addr={peer} laddr={local} fd={fd} name={name} age={age} idle={idle} flags={flags} db={database} \
         sub={sub} psub={psub} ssub={ssub} omem={lag} cmd={command} user=default resp={resp} lib-name={library} \
         lib-ver={version} lag={lag}\n"
    )
}

fn describe(client: &mut Client<'_>, descriptions: &[Description]) -> Outcome {
    client.identity().dialect.text(client.out, &descriptions.iter().map(line).collect::<String>());
    Ok(())
}

pub(super) fn info(client: &mut Client<'_>) -> Outcome {
    describe(client, &[client.describe()])
}

type Test = Box<dyn Fn(&Description) -> bool + Send + Sync>;

fn find(client: &mut Client<'_>, purpose: Purpose, tests: Vec<Test>) -> Outcome<Vec<Description>> {
    let found = client.find(purpose, move |description| tests.iter().all(|test| test(description)));
    found.ok_or_else(|| Refusal(b"BUSY an event loop is not answering".into()))
}

fn of_type(name: &[u8]) -> Outcome<Test> {
    match &name.to_ascii_lowercase()[..] {
        b"normal" => Ok(Box::new(|description| !is_subscriber(description))),
        b"pubsub" => Ok(Box::new(is_subscriber)),
        b"master" | b"replica" | b"slave" => Ok(Box::new(|_| false)),
        _ => Err(quoting("Unknown client type", name, "")),
    }
}

pub(super) fn list(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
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
    let found = find(client, Purpose::List, tests)?;
    describe(client, &found)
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

pub(super) fn kill(client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
    if let [address] = arguments {
        let found = find(client, Purpose::Close, vec![filter(b"addr", address)?])?;
        return if found.is_empty() { Err(err("No such client")) } else { encode::ok(client.out) };
    }
    // A filter that is given twice counts as it was given last.
    let (mut tests, mut skip_me, me) = (foldhash::HashMap::default(), true, client.id());
    for pair in arguments.chunks(2) {
        match *pair {
            [name, value] if is(name, "skipme") && (is(value, "yes") || is(value, "no")) => skip_me = is(value, "yes"),
            [name, value] => _ = tests.insert(name.to_ascii_lowercase(), filter(name, value)?),
            _ => return Err(syntax_error()),
        }
    }
    let others: Test = Box::new(move |description| !skip_me || description.id != me);
    let killed = find(client, Purpose::Close, tests.into_values().chain([others]).collect())?;
    encode::integer(client.out, killed.len());
    Ok(())
}
