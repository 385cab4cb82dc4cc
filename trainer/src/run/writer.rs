//! Turns the ranks' events into the run's record: metrics, the log, committed checkpoints and the heartbeat.

use std::time::{Duration, Instant};

use bytes::Bytes;
use lockstep_dataset::Store;

use super::journal::Journal;
use super::lease::{HEARTBEAT, Lease};
use super::plan::{for_ranks, readable_checkpoints};
use super::{DESCRIPTION, State, Units, meeting};
use crate::checkpoint::{self, Checkpoint, MANIFEST};
use crate::config::CheckpointConfig;
use crate::{Job, Metrics, Result};

/// The log is written again as it grows, so it is cut into files of about this size.
const LOG_FILE_BYTES: usize = 256 << 10;

pub struct Writer {
    store: Store,
    lease: Lease,
    retention: CheckpointConfig,
    /// Until it is stored.
    description: Option<Bytes>,
    units: Vec<Units>,
    journal: Option<Journal>,
    log: Log,
    last_beat: Instant,
}

#[derive(Default)]
struct Log {
    file: usize,
    text: String,
    unsaved: bool,
}

impl Writer {
    pub(super) fn new(store: Store, mut lease: Lease, job: &Job, description: Bytes, units: Vec<Units>) -> Self {
        lease.attempt.step = job.checkpoints.first().map_or(0, |checkpoint| checkpoint.progress.step);
        Self {
            store,
            lease,
            retention: job.config.checkpoint,
            description: Some(description),
            units,
            journal: None,
            log: Log::default(),
            last_beat: Instant::now(),
        }
    }

    pub(super) fn describe(&mut self) -> Result<()> {
        Ok(self.description.take().map_or(Ok(()), |description| self.store.put(DESCRIPTION, description))?)
    }

    /// The ranks are about to take the step after `step`.
    pub fn started(&mut self, step: u64, ranks: usize) -> Result<()> {
        (self.lease.attempt.step, self.lease.attempt.ranks) = (step, ranks);
        self.journal = Some(Journal::new(self.lease.number, step + 1));
        self.beat()?;
        self.withdraw_checkpoints_after(step)
    }

    pub fn stepped(&mut self, step: u64, metrics: Metrics) -> Result<()> {
        self.lease.attempt.step = step;
        self.journal.as_mut().map_or(Ok(()), |journal| journal.append(&self.store, metrics))
    }

    /// Records how the ranks ended, and returns the checkpoints that the next ones may resume from.
    pub fn restart(&mut self, state: State, cause: String) -> Result<Vec<Checkpoint>> {
        self.flush()?;
        self.lease.pass_on(state, cause)?;
        (self.journal, self.log) = (None, Log::default());
        readable_checkpoints(&self.store).map(for_ranks)
    }

    pub fn log(&mut self, line: &str) {
        self.log.text.extend([line, "\n"]);
        self.log.unsaved = true;
    }

    /// Keeps the lease alive, and returns how soon it must be called again.
    pub fn tend(&mut self) -> Result<Duration> {
        if self.last_beat.elapsed() >= HEARTBEAT {
            self.beat()?;
        }
        Ok(HEARTBEAT.saturating_sub(self.last_beat.elapsed()))
    }

    /// Records how the job ended, which frees the run for the next.
    pub fn close(mut self, state: State, cause: Option<String>) -> Result<()> {
        self.flush()?;
        if self.lease.attempt.rendezvous.is_some() {
            self.store.delete_folder(meeting::FOLDER).ok();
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
        self.journal.iter_mut().try_for_each(|journal| journal.flush(&self.store))?;
        if std::mem::take(&mut self.log.unsaved) {
            let key = format!("logs/{:06}-{:04}.log", self.lease.number, self.log.file);
            self.store.put(&key, self.log.text.clone().into())?;
            if self.log.text.len() > LOG_FILE_BYTES {
                self.log = Log { file: self.log.file + 1, ..Log::default() };
            }
        }
        Ok(())
    }

    pub fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        // The beat stores the metrics up to this step, and proves that the run is still ours.
        self.beat()?;
        self.describe()?;
        Checkpoint { datasets: self.units.clone(), ..checkpoint.clone() }.commit(&self.store)?;
        tracing::info!("saved step {}", checkpoint.progress.step);
        if let Err(error) = self.delete_old_checkpoints(checkpoint.progress.step) {
            tracing::warn!("old checkpoints stay for now: {error}");
        }
        Ok(())
    }

    fn delete_old_checkpoints(&self, newest: u64) -> Result<()> {
        let mut kept = 0;
        for (&step, &committed) in checkpoint::steps(&self.store)?.range(..=newest).rev() {
            if committed && (kept < self.retention.keep_last || step.is_multiple_of(self.retention.keep_every)) {
                kept += 1;
                continue;
            }
            // The manifest goes first, so that a kill here leaves nothing that looks whole.
            self.store.delete(&checkpoint::key(step, MANIFEST))?;
            self.store.delete_folder(checkpoint::key(step, "").trim_end_matches('/'))?;
        }
        Ok(())
    }

    /// The ranks have passed these over as damaged, so they must not count as the newest, or among those kept.
    fn withdraw_checkpoints_after(&self, resumed: u64) -> Result<()> {
        for (&step, _) in checkpoint::steps(&self.store)?.range(resumed + 1..).filter(|(_, committed)| **committed) {
            if let Err(problem) = Checkpoint::read(&self.store, step)? {
                tracing::warn!("passing over the damaged checkpoint of step {step}: {problem}");
            }
            let manifest = checkpoint::key(step, MANIFEST);
            self.store.put(&format!("{manifest}.damaged"), self.store.get(&manifest)?.unwrap_or_default())?;
            self.store.delete(&manifest)?;
        }
        Ok(())
    }
}
