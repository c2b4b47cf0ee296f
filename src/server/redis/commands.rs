//! The table of commands, and the checks that come before any of them runs.

use super::pubsub::{self, Kind};
use super::{Session, encode};
use crate::server::protocol::Client;

/// A command's arguments, without its name.
pub(super) type Arguments<'a> = &'a [&'a [u8]];
pub(super) type Outcome = Result<(), Refusal>;

/// An error reply, starting with its code.
pub(super) struct Refusal(pub(super) Vec<u8>);

impl From<crate::Error> for Refusal {
    fn from(error: crate::Error) -> Self {
        Self(format!("ERR {error}").into())
    }
}

struct Command {
    name: &'static str,
    /// The least and the most arguments.
    arity: (usize, usize),
    while_subscribed: bool,
    run: fn(&mut Session, &mut Client<'_>, Arguments<'_>) -> Outcome,
}

const ANY: usize = usize::MAX;

#[rustfmt::skip]
const COMMANDS: &[Command] = &[
    Command { name: "publish", arity: (2, 2), while_subscribed: false, run: |_, c, a| pubsub::publish(c, a[0], &a[1..]) },
    Command { name: "subscribe", arity: (1, ANY), while_subscribed: true, run: |s, c, a| s.subscribe(c, Kind::Channel, a) },
    Command { name: "psubscribe", arity: (1, ANY), while_subscribed: true, run: |s, c, a| s.subscribe(c, Kind::Pattern, a) },
    Command { name: "unsubscribe", arity: (0, ANY), while_subscribed: true, run: |s, c, a| s.unsubscribe(c, Kind::Channel, a) },
    Command { name: "punsubscribe", arity: (0, ANY), while_subscribed: true, run: |s, c, a| s.unsubscribe(c, Kind::Pattern, a) },
    Command { name: "ping", arity: (0, 1), while_subscribed: true, run: Session::ping },
    Command { name: "quit", arity: (0, ANY), while_subscribed: true, run: Session::quit },
];

fn unknown(name: &[u8], arguments: Arguments<'_>) -> Refusal {
    let mut quoted = Vec::new();
    for argument in arguments {
        let Some(room) = 128usize.checked_sub(quoted.len()).filter(|&room| room > 0) else { break };
        quoted.extend_from_slice(&[b"'", &argument[..argument.len().min(room)], b"' "].concat());
    }
    Refusal(
        [b"ERR unknown command '", &name[..name.len().min(128)], b"', with args beginning with: ", &quoted].concat(),
    )
}

impl Session {
    pub(super) fn run(&mut self, client: &mut Client<'_>, name: &[u8], arguments: Arguments<'_>) -> Outcome {
        let command = COMMANDS.iter().find(|command| name.eq_ignore_ascii_case(command.name.as_bytes()));
        let &Command { name, arity, while_subscribed, run } = command.ok_or_else(|| unknown(name, arguments))?;
        if !(arity.0..=arity.1).contains(&arguments.len()) {
            return Err(Refusal(format!("ERR wrong number of arguments for '{name}' command").into()));
        }
        if self.is_subscribed() && !while_subscribed {
            let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
            return Err(Refusal(
                format!("ERR Can't execute '{name}': only {allowed} are allowed in this context").into(),
            ));
        }
        run(self, client, arguments)
    }

    fn ping(&mut self, client: &mut Client<'_>, arguments: Arguments<'_>) -> Outcome {
        match arguments.first() {
            text if self.is_subscribed() => {
                client.out.extend_from_slice(b"*2\r\n$4\r\npong\r\n");
                encode::bulk(client.out, text.copied().unwrap_or_default());
            }
            Some(text) => encode::bulk(client.out, text),
            None => encode::simple(client.out, "PONG"),
        }
        Ok(())
    }

    fn quit(&mut self, client: &mut Client<'_>, _: Arguments<'_>) -> Outcome {
        encode::simple(client.out, "OK");
        client.closing = true;
        Ok(())
    }
}
