//! One job writes a run at a time.

use std::time::{Duration, Instant};

use bytes::Bytes;
use lockstep_store::Store;
use serde::Deserialize;

use crate::attempt::{Attempt, Process, State, TERM};
use crate::description::KEY;
use crate::error::{Error, Result};
use crate::{attempt, format};

/// How often a live attempt writes itself again.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);
/// A process that has just been killed can take a moment to go.
const DYING: Duration = Duration::from_secs(2);

/// A job's right to write a run, which is its attempt's file.
pub struct Lease {
    store: Store,
    pub(crate) number: u64,
    pub(crate) attempt: Attempt,
    /// The attempt as it was last written.
    pub(crate) written: Bytes,
}

impl Lease {
    /// Begins the next attempt like `template`, once the one before is over. Fails if that lives on.
    ///
    /// `after` is an attempt that the caller has found to be over. Of all who try to follow it, one succeeds.
    pub fn take(store: &Store, template: Attempt, after: Option<u64>) -> Result<Lease> {
        loop {
            let newest = after.map_or_else(|| attempt::newest(store), Ok)?;
            if after.is_none() {
                wait_until_over(store, newest, &template)?;
            }
            let attempt = template.successor();
            let written = format::encode(&attempt);
            if store.create(&attempt::key(newest + 1), written.clone())? {
                let lease = Lease { store: pinned(store)?, number: newest + 1, attempt, written };
                return lease.check().map(|()| lease);
            }
            if after.is_some() {
                return Err(Error::Deposed);
            }
        }
    }

    /// The run's store, for all that the job writes: any time may pass between a check and a write.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Fails unless the run is still this job's. It must come before each round of writes.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(stored) = self.store.get(&attempt::key(self.number))? else { return Err(gone(&self.store)) };
        let is_followed = self.store.get(&attempt::key(self.number + 1))?.is_some();
        let is_ours = match serde_json::from_slice::<Attempt>(&stored) {
            // A file that is damaged is soon written again.
            Err(_) => true,
            // A successor may have added the last steps to it.
            Ok(stored) if is_followed => stored.process == self.attempt.process,
            // A write may have landed although it failed.
            Ok(parsed) => stored == self.written || parsed == self.attempt,
        };
        match (is_ours, is_followed) {
            (false, _) => Err(gone(&self.store)),
            (true, true) => Err(self.taken_over()),
            (true, false) => Ok(()),
        }
    }

    pub(crate) fn renew(&mut self) -> Result<()> {
        self.attempt.heartbeat = attempt::now();
        let written = format::encode(&self.attempt);
        self.store.put(&attempt::key(self.number), written.clone())?;
        self.written = written;
        Ok(())
    }

    /// Ends this attempt and begins the next, with no moment between at which the run looks free.
    pub(crate) fn pass_on(&mut self, state: State, cause: String) -> Result<()> {
        let next = self.attempt.successor();
        let written = format::encode(&next);
        if !self.store.create(&attempt::key(self.number + 1), written.clone())? {
            return Err(self.taken_over());
        }
        self.written = written;
        self.number += 1;
        let heartbeat = next.heartbeat;
        let ended = Attempt { state, cause: Some(cause), heartbeat, ..std::mem::replace(&mut self.attempt, next) };
        Ok(self.store.put(&attempt::key(self.number - 1), format::encode(&ended))?)
    }

    fn taken_over(&self) -> Error {
        let successor = Attempt::read(&self.store, self.number + 1).ok().flatten();
        if successor.is_some_and(|successor| successor.is_of_same_job(&self.attempt)) {
            return Error::Deposed;
        }
        Error::Stuck(format!("another job has taken over {}, so this one commits nothing more", self.store.url("")))
    }
}

fn pinned(store: &Store) -> Result<Store> {
    store.pinned().map_err(|error| {
        if store.local_path("").is_some_and(|folder| !folder.exists()) { gone(store) } else { error.into() }
    })
}

pub(crate) fn gone(store: &Store) -> Error {
    let run = store.url("");
    Error::Stuck(format!(
        "{run} was deleted, moved or replaced while this job ran, so the job stops and writes nothing more"
    ))
}

pub(crate) fn in_use(store: &Store, Process { host, pid, .. }: &Process) -> Error {
    let run = store.url("");
    Error::BadInput(format!(
        "{run} is being written by another job, process {pid} on {host}; stop it, or choose another --run"
    ))
}

/// Watches the heartbeat rather than reading its time, because two machines' clocks may disagree.
fn wait_until_over(store: &Store, number: u64, own: &Attempt) -> Result<()> {
    let Some(first) = Attempt::read(store, number)?.filter(|attempt| attempt.state == State::Running) else {
        return Ok(());
    };
    if first.is_of_same_job(own) {
        return Err(Error::Deposed);
    }
    let Process { host, .. } = &first.process;
    let run = store.url("");
    let began = Instant::now();
    if first.is_alive(&run).is_none() {
        tracing::info!(
            "{run} was last written from {host}; waiting up to {} s to see if that job lives",
            TERM.as_secs()
        );
    }
    loop {
        let alive = first.is_alive(&run);
        let latest = Attempt::read(store, number)?;
        let ended = latest.as_ref().is_none_or(|attempt| attempt.state != State::Running);
        if ended || alive == Some(false) || began.elapsed() > TERM {
            return Ok(());
        }
        if latest.as_ref() != Some(&first) || (alive == Some(true) && began.elapsed() > DYING) {
            return Err(in_use(store, &first.process));
        }
        std::thread::sleep(POLL);
    }
}

/// A rank's right to write into its run.
#[derive(Clone)]
pub struct Claim {
    store: Store,
    /// The run and the number of the rank's attempt. `None` for a benchmark.
    run: Option<(Identity, u64)>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Identity {
    id: Option<String>,
}

impl Claim {
    /// A claim to the run with this id, for as long as no attempt follows this one.
    pub fn new(store: &Store, id: Option<String>, attempt: u64) -> Claim {
        Claim { store: store.clone(), run: Some((Identity { id }, attempt)) }
    }

    /// A claim to a store that holds no run, for a benchmark.
    pub fn without_run(store: &Store) -> Claim {
        Claim { store: store.clone(), run: None }
    }

    /// Whether the store is failing now, and its requests are being tried again.
    pub fn is_away(&self) -> bool {
        self.store.is_away()
    }

    /// Fails unless the run that is there now is this one, and is still this attempt's.
    pub fn store(&self) -> Result<Store> {
        let Some((run, attempt)) = &self.run else { return Ok(self.store.clone()) };
        let store = pinned(&self.store)?;
        let found = store.get(KEY)?.and_then(|bytes| serde_json::from_slice::<Identity>(&bytes).ok());
        if found.as_ref() != Some(run) {
            return Err(gone(&store));
        }
        // The leader finds out who has, and decides what follows.
        match store.get(&attempt::key(attempt + 1))? {
            Some(_) => Err(Error::Failed("these ranks no longer hold the run".into())),
            None => Ok(store),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Program;

    #[test]
    fn a_heartbeat_that_is_refused_does_not_make_the_run_seem_gone() {
        let [run, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [store, unwritable] = [&run, &other].map(|folder| Store::open(&folder.path().to_string_lossy()).unwrap());
        unwritable.put("attempts", "not a folder".into()).unwrap();
        let template = Attempt::new(store.url(""), 1, 1, Program::current(None, None));
        let mut lease = Lease::take(&store, template, None).unwrap();

        lease.store = unwritable;
        assert!(lease.renew().is_err() && lease.pass_on(State::Failed, String::new()).is_err());
        lease.attempt.step += 1;
        lease.store = store;
        lease.check().unwrap();
    }
}
