//! The running application's native state, and its pushes and polls.

use crate::helper_queue::{HelperQueue, Lane, Task};
use crate::last::Last;
use crate::sender_thread::{self, Job};
use crate::stream::Label;
use crate::subscriber::{Key, Subscriber};
use crate::terms::{self, Decoded, Since, failure, heavy};
use crate::{atoms, once};
use arc_swap::{ArcSwapOption, Guard};
use parking_lot::Mutex;
use rustler::{Encoder, Env, Error, LocalPid, NifResult, Term};
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use tmq::mark::ERLANG_TERM;
use tmq::server::Server;
use tmq::{Config, Engine, NOW, Name, OLDEST, Polled, Timestamp, Topic};

/// Work is counted in bytes copied. This much takes about half a millisecond.
const NORMAL_WORK: usize = 512 << 10;
/// Waking a subscriber, or decoding a message, beyond its bytes.
pub(crate) const WORK_PER_ITEM: usize = 320;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheduler {
    Normal,
    Dirty,
}

impl Scheduler {
    pub(crate) fn allows(self, work: usize) -> bool {
        self == Self::Dirty || work <= NORMAL_WORK
    }

    /// Tells the VM of the work, so that the process yields in time.
    pub(crate) fn charge(self, env: Env<'_>, work: usize) {
        let percent = work * 50 / NORMAL_WORK;
        if self == Self::Normal && percent > 0 {
            rustler::schedule::consume_timeslice(env, percent.min(100) as i32);
        }
    }
}

pub(crate) fn work_to_decode(polled: &Polled) -> usize {
    // Atoms and small tuples make decoding several times slower than copying.
    polled
        .messages()
        .map(|message| WORK_PER_ITEM + message.data.len() * if message.mark == ERLANG_TERM { 8 } else { 1 })
        .sum()
}

pub(crate) struct NifState {
    pub(crate) engine: Engine,
    pub(crate) subscribers: papaya::HashMap<Key, Arc<Subscriber>, foldhash::fast::RandomState>,
    pub(crate) last: Last,
    pub(crate) servers: Mutex<Vec<(u16, Server)>>,
    pub(crate) jobs: mpsc::Sender<Job>,
    lanes: [HelperQueue; 2],
    /// Several, so that schedulers seldom want the same one.
    pub(crate) decoded: [Mutex<Decoded>; 8],
    sender: Mutex<Option<JoinHandle<()>>>,
}

static STATE: ArcSwapOption<NifState> = ArcSwapOption::const_empty();

pub(crate) struct Running(Guard<Option<Arc<NifState>>>);

impl Deref for Running {
    type Target = NifState;

    fn deref(&self) -> &NifState {
        self.0.as_ref().expect("`NifState::get` checked")
    }
}

impl NifState {
    #[inline]
    pub(crate) fn get() -> NifResult<Running> {
        let nif = STATE.load();
        if nif.is_some() { Ok(Running(nif)) } else { Err(Error::Term(Box::new(atoms::not_started()))) }
    }

    pub(crate) fn start(config: Config) -> NifResult<()> {
        Self::stop();
        let (jobs, inbox) = mpsc::channel();
        let nif = Arc::new(Self {
            engine: Engine::new(config).map_err(failure)?,
            subscribers: papaya::HashMap::default(),
            last: Last::default(),
            servers: Mutex::default(),
            jobs,
            lanes: Default::default(),
            decoded: std::array::from_fn(|_| Decoded::new(2048).into()),
            sender: Mutex::default(),
        });
        let sender =
            sender_thread::spawn(Arc::clone(&nif), inbox).map_err(|error| Error::Term(Box::new(error.to_string())))?;
        *nif.sender.lock() = Some(sender);
        STATE.store(Some(nif));
        Ok(())
    }

    pub(crate) fn stop() {
        let Some(nif) = STATE.swap(None) else { return };
        // Calls in progress finish first, so that it is this thread that frees everything.
        while Arc::strong_count(&nif) > 2 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        nif.servers.lock().clear();
        nif.post(Job::Stop);
        nif.sender.lock().take().map(JoinHandle::join);
        nif.subscribers.pin().values().for_each(|subscriber| subscriber.end());
    }

    pub(crate) fn post(&self, job: Job) {
        // It fails only once the application has stopped.
        let _ = self.jobs.send(job);
    }

    pub(crate) fn helper_queue(&self, lane: Lane) -> &HelperQueue {
        &self.lanes[lane as usize]
    }

    pub(crate) fn attach(&self, lane: Lane, helper: LocalPid) {
        self.helper_queue(lane).attach(helper);
        for subscriber in self.subscribers.pin().values().filter(|subscriber| subscriber.key.lane() == lane) {
            if lane == Lane::Remote {
                self.post(Job::Task(lane, Task::Watch(subscriber.key.clone())));
            }
            subscriber.ask_again();
        }
    }

    pub(crate) fn push(
        &self,
        env: Env<'_>,
        scheduler: Scheduler,
        name: Name<'_>,
        mark: u8,
        payload: &[u8],
    ) -> NifResult<u64> {
        self.engine.config().check_message(payload.len()).map_err(failure)?;
        let each = WORK_PER_ITEM + if mark == ERLANG_TERM && payload.len() > 256 { 8 * payload.len() } else { 0 };
        let allows = |receivers: usize| scheduler.allows(payload.len() + receivers * each);
        // Any pattern may have to be tried, if the channel is new.
        let patterns = self.engine.patterns();
        if !allows(Subscriber::count() + patterns) && !allows(self.engine.subscribers(name) + patterns) {
            return Err(heavy());
        }
        let pushed = once::sending_what_fires(self, env, scheduler, || self.engine.push_marked(name, mark, payload));
        scheduler.charge(env, payload.len());
        pushed.map(terms::microseconds).map_err(failure)
    }

    pub(crate) fn cursor(&self, name: Name<'_>, since: Since) -> Timestamp {
        match since {
            Since::Now => NOW,
            Since::Last => self.last.get(name),
            Since::Cursor(cursor) => cursor,
        }
    }

    /// Polls, and makes that the channel's last look. Returns the work of decoding it too.
    pub(crate) fn look(
        &self,
        scheduler: Scheduler,
        name: Name<'_>,
        since: Since,
        limit: usize,
        tell_gaps: bool,
    ) -> NifResult<(Polled, usize)> {
        let limit = if scheduler == Scheduler::Dirty { limit } else { limit.min(NORMAL_WORK / WORK_PER_ITEM + 1) };
        if !self.last.has_room_for(name) {
            if scheduler == Scheduler::Normal {
                return Err(heavy());
            }
            self.last.make_room(&self.engine);
        }
        loop {
            let cursor = self.cursor(name, since);
            let mut polled = self.engine.poll(name, cursor, limit).map_err(failure)?;
            if !tell_gaps && polled.gap.is_some() && cursor > self.engine.latest() {
                // TinyMQ has nothing after a time in the future, and a caller who cannot be told why
                // must not get the whole history.
                let gap = polled.gap;
                polled = self.engine.poll(name, NOW, 0).map_err(failure)?;
                polled.gap = gap;
            }
            let work = work_to_decode(&polled);
            if !scheduler.allows(work) {
                return Err(heavy());
            }
            // Callers who share `last` must not get the same messages.
            let before = matches!(since, Since::Last).then_some(cursor);
            if self.last.replace(name, before, polled.cursor) {
                // Whoever asks for all that is kept expects the older messages to be gone.
                if polled.gap.is_some() && !tell_gaps && cursor != OLDEST {
                    warn_of_gap(name);
                }
                return Ok((polled, work));
            }
        }
    }

    pub(crate) fn list<'a>(&self, env: Env<'a>, polled: &Polled, work: usize) -> Term<'a> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        let worth_keeping = polled.len() > 1 && Scheduler::Normal.allows(work);
        match worth_keeping.then(|| self.decoded[THREAD.with(|&thread| thread) % self.decoded.len()].try_lock()) {
            Some(Some(mut decoded)) => decoded.list(env, polled.len(), polled.messages()),
            _ => terms::list(env, polled.messages()),
        }
    }

    pub(crate) fn poll<'a>(
        &self,
        env: Env<'a>,
        scheduler: Scheduler,
        name: Name<'_>,
        since: Since,
        limit: usize,
        tell_gaps: bool,
    ) -> NifResult<Term<'a>> {
        let (polled, work) = self.look(scheduler, name, since, limit, tell_gaps)?;
        scheduler.charge(env, work / 4);
        Ok(terms::polled(env, &polled, self.list(env, &polled, work)))
    }

    /// Like `poll`, with each message as `{Channel, Message}`. It may scan the whole history.
    pub(crate) fn poll_pattern<'a>(
        &self,
        env: Env<'a>,
        glob: &[u8],
        label: &Label,
        since: Timestamp,
        limit: usize,
    ) -> NifResult<Term<'a>> {
        let polled = self.engine.poll(Topic::Pattern(glob), since, limit).map_err(failure)?;
        let pair = |(channel, message)| (label.encode(env, channel), terms::payload(env, message));
        Ok(terms::polled(env, &polled, polled.messages_with_channels().map(pair).collect::<Vec<_>>().encode(env)))
    }
}

pub(crate) fn warn_of_gap(name: Name<'_>) {
    let name = name.bytes.escape_ascii();
    log::warn!("a caller may have missed messages on \"{name}\", and was not told; poll/3 and subscribe/4 report gaps");
}
