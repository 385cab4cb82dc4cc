//! The run is where a job's supervisors learn of one another. Only those who may write it can show a key there.

pub use crate::attempt::Rendezvous;

use std::time::{Duration, Instant};

use lockstep_store::Store;

use crate::attempt;
use crate::attempt::{Attempt, State};
use crate::error::{Error, Result};
use crate::lease::in_use;

pub(super) const FOLDER: &str = "rendezvous";

/// A look that takes this long has met an outage, in which a live leader could not write either.
const SLOW_LOOK: Duration = Duration::from_secs(2);

/// What a supervisor finds when it looks for its job's leader: the run's newest attempt.
pub struct Newest {
    /// Its number, or 0 if there is none.
    pub attempt: u64,
    /// Its state. It is dead only if its process is seen to be gone, and finished if it has reached the job's last step.
    pub state: State,
    /// Where its leader waits. `None` unless it is of the job that was asked for.
    pub leader: Option<Rendezvous>,
    /// Whether the run is a folder with no attempt, so that nothing shows that other machines see it.
    pub may_be_private: bool,
    /// How many nodes its ranks, or those before them, ran on.
    pub nodes: usize,
    /// Whether it, or the one before it, has been written since the first look.
    pub has_changed: bool,
    /// For how long it has been seen as it is.
    pub silent_for: Duration,
}

/// A run's store, used as the rendezvous of a job's supervisors.
#[derive(Clone)]
pub struct RendezvousStore {
    store: Store,
    last_step: u64,
    seen: Option<(Option<Attempt>, Instant)>,
    has_changed: bool,
}

impl RendezvousStore {
    /// For a job that is to train up to `last_step`.
    pub fn new(store: &Store, last_step: u64) -> RendezvousStore {
        RendezvousStore { store: store.clone(), last_step, seen: None, has_changed: false }
    }

    /// Fails once it has seen that another job is writing the run.
    pub fn look_for(&mut self, job: &str) -> Result<Newest> {
        let began = Instant::now();
        let (attempt, found) = loop {
            let attempt = attempt::newest(&self.store)?;
            let found = Attempt::read(&self.store, attempt)?;
            // A job begins its next attempt before it ends this one.
            let is_running = found.as_ref().is_none_or(|found| found.state == State::Running);
            if is_running || self.store.get(&attempt::key(attempt + 1))?.is_none() {
                break (attempt, found);
            }
        };
        let (earlier, since) = self.seen.take().unwrap_or((found.clone(), began));
        self.has_changed |= earlier != found;
        let since = if earlier != found || began.elapsed() > SLOW_LOOK { Instant::now() } else { since };
        self.seen = Some((found.clone(), since));

        let (has_changed, silent_for) = (self.has_changed, since.elapsed());
        // One that is damaged may be of a live job, which soon writes it again.
        let state = if attempt == 0 { State::Stopped } else { State::Running };
        let may_be_private = attempt == 0 && self.store.local_path("").is_some();
        let mut newest = Newest { attempt, state, leader: None, may_be_private, nodes: 0, has_changed, silent_for };
        let Some(found) = found else { return Ok(newest) };
        newest.leader = found.rendezvous.clone().filter(|rendezvous| rendezvous.job == job);
        newest.nodes = found.nodes.len();
        newest.state = match found.state {
            State::Running if found.is_alive(&self.store.url("")) == Some(false) => State::Dead,
            // One whose ranks never began has only the step of the one before it, which may not have been saved.
            State::Finished | State::Stopped if found.resumed_from.is_some() && found.step >= self.last_step => {
                State::Finished
            }
            State::Finished => State::Stopped,
            state => state,
        };
        let beats = earlier.is_some_and(|earlier| earlier.process == found.process && earlier != found);
        if beats && newest.state == State::Running && newest.leader.is_none() {
            return Err(in_use(&self.store, &found.process));
        }
        Ok(newest)
    }

    /// The error for a job that finds the run in the hands of the process that it saw last.
    pub fn in_use(&self) -> Option<Error> {
        Some(in_use(&self.store, &self.seen.as_ref()?.0.as_ref()?.process))
    }

    /// Shows `public_key` while `knock` runs.
    pub fn vouching_for<T>(&self, public_key: &str, knock: impl FnOnce() -> T) -> Result<T> {
        let key = format!("{FOLDER}/{public_key}");
        self.store.put(&key, Default::default())?;
        let outcome = knock();
        self.store.delete(&key)?;
        Ok(outcome)
    }

    /// Whether somebody who may write the run shows this key now.
    pub fn is_vouched_for(&self, public_key: &str) -> bool {
        self.store.get(&format!("{FOLDER}/{public_key}")).is_ok_and(|found| found.is_some())
    }
}
