//! Turns the ranks' events into the run's record: metrics, the log, committed checkpoints and the heartbeat.

use std::time::{Duration, Instant};

use lockstep_dataset::{Store, Units};

use super::growing::Growing;
use super::journal::Journal;
use super::lease::{HEARTBEAT, Lease};
use super::start::{for_ranks, readable_checkpoints};
use super::tensorboard::Board;
use super::{Run, State, description, format, logs, meeting, number};
use crate::checkpoint::{Checkpoint, MANIFEST, Shelf};
use crate::config::CheckpointConfig;
use crate::{Metrics, Result};

pub struct Writer {
    run: Run,
    store: Store,
    lease: Lease,
    is_described: bool,
    units: Vec<Units>,
    journal: Option<Journal>,
    board: Option<Board>,
    log: Growing,
    last_beat: Instant,
}

impl Writer {
    /// `step` is that of the newest checkpoint.
    pub(super) fn new(run: Run, mut lease: Lease, step: u64, units: Vec<Units>) -> Self {
        lease.attempt.step = step;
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
        }
    }

    /// With this job's config, even if that is not stored yet.
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Starts of the run before this one.
    pub fn restarts(&self) -> u64 {
        self.lease.number - 1
    }

    pub(super) fn describe(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.is_described, true) {
            self.store.put(description::KEY, format::encode(&self.run.description))?;
        }
        Ok(())
    }

    /// The ranks are about to take the step after `step`.
    pub fn started(&mut self, step: u64, ranks: usize) -> Result<()> {
        let (attempt, number) = (&mut self.lease.attempt, self.lease.number);
        (attempt.step, attempt.resumed_from, attempt.ranks) = (step, Some(step), ranks);
        self.journal = Some(Journal::new(number, step + 1));
        self.board = self.run.description.config.logging.tensorboard.then(|| Board::new(number, step + 1));
        self.beat()?;
        self.withdraw_checkpoints_after(step)
    }

    /// Writes nothing: the next heartbeat does.
    pub fn stepped(&mut self, step: u64, metrics: Metrics) {
        let attempt = &mut self.lease.attempt;
        (attempt.step, attempt.loss) = (step, number(&metrics, "train/loss"));
        attempt.timing.iter_mut().for_each(|timing| timing.add_step(&metrics));
        self.board.iter_mut().for_each(|board| board.append(step, &metrics));
        if let Some(journal) = &mut self.journal {
            journal.append(metrics);
        }
    }

    /// Records how the ranks ended, and returns the checkpoints that the next ones may resume from.
    pub fn restart(&mut self, state: State, cause: String) -> Result<Vec<Checkpoint>> {
        self.flush()?;
        self.lease.pass_on(state, cause)?;
        (self.journal, self.board, self.log) = (None, None, logs::of_attempt(self.lease.number));
        readable_checkpoints(&self.store).map(for_ranks)
    }

    pub fn log(&mut self, line: &str) {
        self.log.add(format!("{line}\n").as_bytes());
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
        if let Some(Err(error)) = self.board.as_mut().map(|board| board.flush(&self.store)) {
            tracing::warn!("TensorBoard's files end here, and training goes on: {error}");
            self.board = None;
        }
        self.log.flush(&self.store)
    }

    pub fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        // The beat stores the metrics up to this step, and proves that the run is still ours.
        self.beat()?;
        self.describe()?;
        Checkpoint { datasets: self.units.clone(), ..checkpoint.clone() }.commit(&self.store)?;
        let step = checkpoint.step();
        let cleared = if checkpoint.is_best() {
            tracing::info!("step {step} is the best so far");
            self.delete_other_bests(step)
        } else {
            tracing::info!("saved step {step}");
            self.delete_old_checkpoints(step)
        };
        if let Err(error) = cleared {
            tracing::warn!("old checkpoints stay for now: {error}");
        }
        Ok(())
    }

    fn delete_old_checkpoints(&self, newest: u64) -> Result<()> {
        let (CheckpointConfig { keep_last, keep_every, .. }, mut kept) = (self.run.description.config.checkpoint, 0);
        for (&step, &committed) in Shelf::Recent.steps(&self.store)?.range(..=newest).rev() {
            if committed && (kept < keep_last || step.is_multiple_of(keep_every)) {
                kept += 1;
            } else {
                Shelf::Recent.delete(&self.store, step)?;
            }
        }
        Ok(())
    }

    fn delete_other_bests(&self, best: u64) -> Result<()> {
        for (step, committed) in Shelf::Best.steps(&self.store)? {
            if step < best {
                Shelf::Best.delete(&self.store, step)?;
            } else if step > best && committed {
                // An earlier attempt got further. The ranks may be writing that folder again, so its files stay.
                self.store.delete(&Shelf::Best.key(step, MANIFEST))?;
            }
        }
        Ok(())
    }

    /// The ranks have passed these over as damaged, so they must not count as the newest, or among those kept.
    fn withdraw_checkpoints_after(&self, resumed: u64) -> Result<()> {
        for step in Shelf::Recent.committed(&self.store)?.into_iter().filter(|&step| step > resumed) {
            if let Err(problem) = Checkpoint::read(&self.store, Shelf::Recent, step)? {
                tracing::warn!("passing over the damaged checkpoint of step {step}: {problem}");
            }
            let manifest = Shelf::Recent.key(step, MANIFEST);
            self.store.put(&format!("{manifest}.damaged"), self.store.get(&manifest)?.unwrap_or_default())?;
            self.store.delete(&manifest)?;
        }
        Ok(())
    }
}
