//! `MULTI` and `EXEC`. The commands run in order and without a break, though other event loops go on.

use super::commands::{self, Arguments, Outcome, Refusal, err};
use super::{Redis, encode, is};
use crate::server::session::Session;

#[derive(Default)]
pub(super) struct Transaction {
    /// Every word of every command, where each word ends, and how many words each command has.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    commands: Vec<usize>,
    /// A command could not be queued, so none will run.
    failed: bool,
}

impl Transaction {
    pub(super) fn size(&self) -> usize {
        self.bytes.len() + 8 * (self.ends.len() + self.commands.len())
    }
}

impl Redis {
    pub(super) fn multi(&mut self, session: &mut Session<'_>, _: Arguments<'_>) -> Outcome {
        if self.transaction.is_some() {
            return Err(err("MULTI calls can not be nested"));
        }
        self.transaction = Some(Box::default());
        encode::ok(session.out)
    }

    pub(super) fn discard(&mut self, session: &mut Session<'_>, _: Arguments<'_>) -> Outcome {
        self.transaction.take().ok_or_else(|| err("DISCARD without MULTI"))?;
        encode::ok(session.out)
    }

    pub(super) fn queue(&mut self, session: &mut Session<'_>, words: Arguments<'_>) -> Outcome {
        // `EXEC` feels no back-pressure, so it must not be more than subscribers can be behind.
        let limit = (session.services().max_reply() / 2).min(session.engine().config().max_memory / 4);
        if let Some(transaction) = self.transaction.as_mut().filter(|transaction| !transaction.failed) {
            for word in words {
                transaction.bytes.extend_from_slice(word);
                transaction.ends.push(transaction.bytes.len());
            }
            transaction.commands.push(words.len());
            if transaction.commands.len() > 1 && transaction.size() > limit {
                return Err(self.reject(
                    words[0],
                    err(format_args!(
                        "transaction is too large: the limit is {limit} bytes; see max-memory and max-lag"
                    )),
                ));
            }
        }
        encode::simple(session.out, "QUEUED");
        Ok(())
    }

    /// A command was refused before it could run or be queued. That spoils a transaction.
    pub(super) fn reject(&mut self, name: &[u8], Refusal(text): Refusal) -> Refusal {
        if is(name, "exec") {
            self.transaction = None;
            return Refusal(
                [b"EXECABORT Transaction discarded because of: ", text.strip_prefix(b"ERR ").unwrap_or(&text)].concat(),
            );
        }
        if let Some(transaction) = &mut self.transaction {
            **transaction = Transaction { failed: true, ..Transaction::default() };
        }
        Refusal(text)
    }

    pub(super) fn exec(&mut self, session: &mut Session<'_>, _: Arguments<'_>) -> Outcome {
        let Transaction { bytes, ends, commands, failed } =
            *self.transaction.take().ok_or_else(|| err("EXEC without MULTI"))?;
        if failed {
            return Err(Refusal(b"EXECABORT Transaction discarded because of previous errors.".into()));
        }
        let mut words = ends.iter().scan(0, |start, &end| Some(&bytes[std::mem::replace(start, end)..end]));
        let mut command = Vec::new();
        self.executing = true;
        session.as_one_reply(|session| {
            self.reply(session, |_, session| {
                encode::line(session.out, b'*', commands.len());
                Ok(())
            });
            for &len in &commands {
                command.clear();
                command.extend(words.by_ref().take(len));
                match commands::find(&command) {
                    Ok((command, arguments)) if session.replied() <= session.services().max_reply() => {
                        self.run(session, command, arguments)
                    }
                    _ => self.reply(session, |_, _| {
                        Err(err("not run: the transaction's reply is larger than 64 MiB, or than max-lag allows"))
                    }),
                }
            }
        });
        self.executing = false;
        Ok(())
    }
}
