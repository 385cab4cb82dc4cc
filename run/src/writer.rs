//! Turns the ranks' events into the run's record: metrics, the log, committed checkpoints and the heartbeat.

use std::time::{Duration, Instant};

use lockstep_dataset::Units;
use lockstep_store::Store;

use crate::append::AppendFile;
use crate::attempt::{self, Attempt, State};
use crate::checkpoint::{Checkpoint, CheckpointKind, MANIFEST};
use crate::error::{Error, Result};
use crate::files::is_ours;
use crate::journal::{self, Journal};
use crate::lease::{HEARTBEAT, Lease, gone};
use crate::resume::{check_nothing_is_lost, for_ranks, readable_checkpoints};
use crate::retention::{Retention, delete_beaten};
use crate::tensorboard::EventWriter;
use crate::{Metrics, Run, description, format, logs, rendezvous, step_of};

/// The heartbeat of a leader that has just lost a node, which may be watching for signs of its life.
pub const HURRIED_HEARTBEAT: Duration = Duration::from_secs(1);
const HURRY: Duration = Duration::from_secs(10);

/// What an attempt finds in the store before its ranks start.
pub struct Opening {
    /// The attempt's number.
    pub attempt: u64,
    /// The checkpoints that its ranks may resume from, newest first.
    pub checkpoints: Vec<Checkpoint>,
    /// The last step whose metrics are stored.
    pub recorded: u64,
}

/// How an attempt's ranks have begun.
pub struct Started {
    /// The step after which they go on.
    pub step: u64,
    /// How many steps were skipped up to it.
    pub skipped: u64,
    /// How many ranks there are.
    pub ranks: usize,
    /// The nodes that they run on.
    pub nodes: Vec<String>,
    /// If they began from a snapshot: the attempt that took it, and the last metrics up to it, which that may have
    /// left unstored.
    pub snapshot: Option<(u64, Vec<Metrics>)>,
    /// The last attempt whose ranks are known to have taken a step, and that step.
    pub reached: (u64, u64),
}

/// The only writer of a run's metrics, log and manifests.
pub struct Writer {
    run: Run,
    store: Store,
    lease: Lease,
    is_described: bool,
    units: Vec<Units>,
    journal: Option<Journal>,
    board: Option<EventWriter>,
    log: AppendFile,
    last_beat: Instant,
    hurries_until: Instant,
    stored_step: u64,
    retention: Retention,
    /// The step after which this job changes the run's recipe.
    changes_after: Option<u64>,
    unsound_from: Option<u64>,
}

impl Writer {
    /// `step` is that of the newest checkpoint, and `has_changed` says whether the job changes the recipe there.
    pub fn new(run: Run, mut lease: Lease, step: u64, has_changed: bool, units: Vec<Units>) -> Self {
        lease.attempt.step = step;
        lease.attempt.run_id = run.description.id.clone();
        Self {
            store: run.store.clone(),
            run,
            log: logs::of_attempt(lease.number),
            lease,
            is_described: false,
            units,
            journal: None,
            board: None,
            last_beat: Instant::now(),
            hurries_until: Instant::now(),
            stored_step: 0,
            retention: Retention::default(),
            changes_after: has_changed.then_some(step),
            unsound_from: None,
        }
    }

    /// The run with this job's config, even if that is not stored yet.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// How often the run was started before this attempt.
    pub fn restarts(&self) -> u64 {
        self.lease.number - 1
    }

    /// Writes `config.json`, the first time that it is called.
    pub fn describe(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_described, true) {
            // A best checkpoint beyond the change was made with the recipe that has been left.
            let is_left = |step: &u64| self.changes_after.is_some_and(|changed| *step > changed);
            for kind in [CheckpointKind::Best, CheckpointKind::Tried] {
                for step in kind.committed(&self.store)?.into_iter().filter(is_left) {
                    self.store.delete(&kind.key(step, MANIFEST))?;
                }
            }
            self.store.put(description::KEY, format::encode(&self.run.description))?;
        }
        Ok(())
    }

    /// What this attempt finds in the store, given the checkpoints that it may resume from.
    pub fn opening(&self, checkpoints: Vec<Checkpoint>) -> Result<Opening> {
        Ok(Opening { attempt: self.lease.number, checkpoints, recorded: journal::last_step(&self.store)? })
    }

    /// The last step whose metrics this attempt has stored, or 0.
    pub fn stored_step(&self) -> u64 {
        self.stored_step
    }

    /// The ranks are about to take their first step.
    pub fn started(&mut self, Started { step, skipped, ranks, nodes, snapshot, reached }: Started) -> Result<()> {
        let attempt = &mut self.lease.attempt;
        let number = self.lease.number;
        attempt.step = step;
        attempt.resumed_from = Some(step);
        attempt.from_snapshot = snapshot.is_some();
        attempt.skipped = skipped;
        attempt.ranks = ranks;
        attempt.nodes = nodes;
        let (taken_by, rows) = snapshot.unwrap_or_default();
        let first = rows.first().map_or(step + 1, step_of);
        self.journal = Some(Journal::new(number, first));
        self.board = self.run.description.config.logging.tensorboard.then(|| EventWriter::new(number, first));
        rows.iter().for_each(|row| self.append(step_of(row), row.clone()));
        self.beat()?;
        self.complete(taken_by, rows.last().map_or(0, step_of), &rows)?;
        self.complete(reached.0, reached.1, &[])?;
        // The ranks have passed these over, so they must not count as the newest, or among those kept.
        self.withdraw(CheckpointKind::Recent, step + 1, "damaged")
    }

    /// Adds to an earlier attempt's record the steps up to `last`, which it took after its last heartbeat.
    fn complete(&self, number: u64, last: u64, rows: &[Metrics]) -> Result<()> {
        if last == 0 {
            return Ok(());
        }
        let Some(mut earlier) = Attempt::read(&self.store, number)?.filter(|earlier| earlier.step < last) else {
            return Ok(());
        };
        let known = earlier.step;
        rows.iter().filter(|row| step_of(row) > known).for_each(|row| earlier.add_step(step_of(row), row));
        earlier.step = last;
        earlier.heartbeat = earlier.heartbeat.max(earlier.timing.last_step_at.unwrap_or_default());
        Ok(self.store.put(&attempt::key(number), format::encode(&earlier))?)
    }

    /// Takes a step's metrics, which the next heartbeat writes.
    pub fn stepped(&mut self, step: u64, metrics: Metrics) {
        self.lease.attempt.add_step(step, &metrics);
        self.append(step, metrics);
    }

    fn append(&mut self, step: u64, metrics: Metrics) {
        self.board.iter_mut().for_each(|board| board.append(step, &metrics));
        if let Some(journal) = &mut self.journal {
            journal.append(metrics);
        }
    }

    /// Records how the ranks ended, and begins the next attempt.
    pub fn restart(&mut self, state: State, cause: String) -> Result<Opening> {
        self.flush()?;
        self.lease.pass_on(state, cause)?;
        (self.journal, self.board, self.log) = (None, None, logs::of_attempt(self.lease.number));
        self.retention = Retention::default();
        self.stored_step = 0;
        check_nothing_is_lost(&self.store)?;
        self.opening(for_ranks(readable_checkpoints(&self.store, self.run.description.id.as_ref())?))
    }

    /// Beats faster for a while, so that a node that has lost this one can soon tell that it lives.
    pub fn hurry(&mut self) {
        self.hurries_until = Instant::now() + HURRY;
    }

    /// Tells the job's other supervisors whether they may take the run over.
    pub fn set_yields(&mut self, yields: bool) -> Result<()> {
        self.lease.attempt.rendezvous.iter_mut().for_each(|rendezvous| rendezvous.yields = yields);
        self.beat()
    }

    /// Adds a line to the run's log.
    pub fn log(&mut self, line: &str) {
        self.log.add(format!("{line}\n").as_bytes());
    }

    /// Keeps the lease alive, and returns how soon it must be called again.
    pub fn tend(&mut self) -> Result<Duration> {
        let pause = if Instant::now() < self.hurries_until { HURRIED_HEARTBEAT } else { HEARTBEAT };
        if self.last_beat.elapsed() >= pause {
            self.beat()?;
        }
        Ok(pause.saturating_sub(self.last_beat.elapsed()))
    }

    /// Records how the job ended, which frees the run for the next.
    pub fn close(mut self, state: State, cause: Option<String>) -> Result<()> {
        self.record_end(state, cause).map_err(|error| self.cause_of(error))
    }

    /// A write that is refused because the run has just gone is told as that.
    pub fn cause_of(&self, error: Error) -> Error {
        let is_refused = matches!(error, Error::Data(lockstep_store::Error::Refused { .. }));
        is_refused
            .then(|| self.lease.check().err())
            .flatten()
            .filter(|cause| matches!(cause, Error::Stuck(_) | Error::Deposed))
            .unwrap_or(error)
    }

    fn record_end(&mut self, state: State, cause: Option<String>) -> Result<()> {
        self.flush()?;
        if self.lease.attempt.rendezvous.is_some() {
            self.store.delete_below(rendezvous::FOLDER, is_ours).ok();
        }
        if let Some(from_step) = self.unsound_from {
            self.lease.attempt.left_none_sound =
                CheckpointKind::Recent.committed(&self.store)?.iter().all(|&step| step >= from_step);
            self.lease.renew()?;
            self.withdraw(CheckpointKind::Best, from_step, "diverged")?;
            self.withdraw(CheckpointKind::Tried, from_step, "diverged")?;
            self.withdraw(CheckpointKind::Recent, from_step, "diverged")?;
        } else if state != State::Failed {
            self.retention.trim(&self.run, 1).unwrap_or_else(warn_of_leftovers);
        }
        (self.lease.attempt.state, self.lease.attempt.cause) = (state, cause);
        self.lease.renew()
    }

    fn beat(&mut self) -> Result<()> {
        self.flush()?;
        self.last_beat = Instant::now();
        self.lease.renew()
    }

    fn flush(&mut self) -> Result<()> {
        self.lease.check()?;
        // In a bucket, a heartbeat that crosses the run's deletion brings the attempt's file back.
        if self.is_described && self.store.get(description::KEY)?.is_none() {
            return Err(gone(&self.store));
        }
        if let Some(journal) = &mut self.journal {
            journal.flush(&self.store)?;
            self.stored_step = self.lease.attempt.step;
        }
        if let Some(Err(error)) = self.board.as_mut().map(|board| board.flush(&self.store)) {
            tracing::warn!("TensorBoard's files end here, and training goes on: {error}");
            self.board = None;
        }
        self.log.flush(&self.store)
    }

    /// Commits a checkpoint whose files are uploaded, and deletes those that it replaces.
    pub fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        // The beat stores the metrics up to this step, and proves that the run is still ours.
        self.beat()?;
        self.describe()?;
        self.seal(checkpoint)?;
        let step = checkpoint.step();
        let score = checkpoint.progress.score.as_ref();
        let cleared = if checkpoint.is_best() {
            let with = score.map_or(String::new(), |score| format!(", with {score}"));
            tracing::info!("step {step} is the best so far{with}");
            delete_beaten(&self.run, checkpoint)
        } else {
            tracing::info!("saved step {step}");
            self.lease.attempt.has_saved = true;
            self.retention.saved(&self.run, checkpoint)
        };
        cleared.unwrap_or_else(warn_of_leftovers);
        Ok(())
    }

    /// Writes a checkpoint's manifest, as one of this run.
    pub fn seal(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.lease.check()?;
        Checkpoint { datasets: self.units.clone(), run: self.run.description.id.clone(), ..checkpoint.clone() }
            .commit(&self.store)
    }

    /// The checkpoints from this step on are withdrawn when the job ends.
    pub fn diverged(&mut self, from_step: u64) {
        self.unsound_from = Some(from_step);
    }

    fn withdraw(&self, kind: CheckpointKind, from_step: u64, why: &str) -> Result<()> {
        for step in kind.committed(&self.store)?.into_iter().filter(|&step| step >= from_step) {
            if let Err(problem) = Checkpoint::read(&self.store, kind, step)? {
                tracing::warn!("passing over the damaged checkpoint of step {step}: {problem}");
            }
            kind.withdraw(&self.store, step, why)?;
        }
        Ok(())
    }
}

fn warn_of_leftovers(error: Error) {
    tracing::warn!("old checkpoints stay for now: {error}");
}
