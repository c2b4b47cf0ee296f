//! What only an Erlang process can do, queued here so that it outlives that process.

use crate::atoms;
use crate::nif_state::NifState;
use crate::sender_thread::OwnedMessage;
use crate::subscriber::Key;
use parking_lot::Mutex;
use rustler::{Encoder, Env, LocalPid, NifUnitEnum, OwnedEnv, Term};
use std::collections::VecDeque;
use std::sync::OnceLock;

/// Each has its own helper, so that a slow node does not hold up local subscribers.
#[derive(Clone, Copy, PartialEq, Eq, NifUnitEnum)]
pub(crate) enum Lane {
    Local,
    Remote,
}

pub(crate) enum Task {
    Send(Key, OwnedMessage),
    Watch(Key),
    /// Wait until fewer than `sent` of our messages are in its mailbox.
    Check {
        key: Key,
        sent: usize,
        foreign: usize,
    },
    Log(log::Level, String),
}

impl Encoder for Task {
    fn encode<'a>(&self, env: Env<'a>) -> Term<'a> {
        match self {
            Self::Send(key, message) => (atoms::send(), key, message.copy(env)).encode(env),
            Self::Watch(key) => (atoms::watch(), key).encode(env),
            Self::Check { key, sent, foreign } => (atoms::check(), key, sent, foreign).encode(env),
            Self::Log(level, line) => {
                (atoms::log(), [atoms::error(), atoms::warning(), atoms::info()][(*level as usize).min(3) - 1], line)
                    .encode(env)
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct HelperQueue {
    queue: Mutex<Queue>,
    first_helper: OnceLock<LocalPid>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    /// How many have been struck off. The first in the queue has the next number.
    done: u64,
    helper: Option<LocalPid>,
    helper_is_idle: bool,
}

impl HelperQueue {
    pub(crate) fn attach(&self, helper: LocalPid) {
        self.first_helper.get_or_init(|| helper);
        self.queue.lock().helper = Some(helper);
    }

    /// For the sender thread, whose `env` can send.
    pub(crate) fn add(&self, task: Task, env: &mut OwnedEnv) {
        let mut queue = self.queue.lock();
        queue.tasks.push_back(task);
        if let (true, Some(helper)) = (std::mem::take(&mut queue.helper_is_idle), queue.helper) {
            // If it has died, the next one looks by itself.
            let _ = env.send_and_clear(&helper, |_| atoms::tasks());
        }
    }

    pub(crate) fn next<'a>(&self, env: Env<'a>, done: u64) -> Option<Term<'a>> {
        let mut queue = self.queue.lock();
        if done == queue.done + 1 && queue.tasks.pop_front().is_some() {
            queue.done = done;
        }
        queue.helper_is_idle = queue.tasks.is_empty();
        queue.tasks.front().map(|task| (queue.done + 1, task).encode(env))
    }
}

impl NifState {
    /// The pid that TinyMQ's deliveries begin with. It says nothing.
    pub(crate) fn from<'a>(&self, env: Env<'a>) -> Term<'a> {
        self.helper_queue(Lane::Local)
            .first_helper
            .get()
            .map_or_else(|| atoms::undefined().encode(env), |helper| helper.encode(env))
    }
}
