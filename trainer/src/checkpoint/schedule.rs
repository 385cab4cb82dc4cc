//! Which steps are saved.

use std::time::{Duration, Instant};

use lockstep_run::Result;
use lockstep_run::checkpoint::{CheckpointKind, Progress};
use lockstep_run::config::CheckpointConfig;

use super::save::Saver;
use crate::job::Job;
use crate::replica::Vote;

/// All ranks have one, and come to the same decisions.
pub struct Schedule {
    config: CheckpointConfig,
    last_step: u64,
    is_rank_0: bool,
    has_checkpoint: bool,
    /// Whether a checkpoint that was due is still to be made.
    is_owed: bool,
    has_warned: bool,
    /// From when the clock asks for one.
    due_at: Option<Instant>,
    /// The last step with a checkpoint that no later one replaces.
    pub irreplaceable: Option<u64>,
}

impl Schedule {
    /// For ranks that go on after `step`, which is beyond the newest checkpoint if they have it from a snapshot.
    pub fn new(job: &Job, step: u64, rank: usize) -> Schedule {
        let config = job.config.checkpoint;
        let unsaved_for = if step > job.stored_step() { job.unsaved_for } else { Duration::ZERO };
        Schedule {
            config,
            last_step: job.last_step,
            is_rank_0: rank == 0,
            has_checkpoint: !job.checkpoints.is_empty(),
            is_owed: step.checked_div(config.every) > job.stored_step().checked_div(config.every),
            has_warned: false,
            due_at: config.interval().map(|interval| Instant::now() + interval.saturating_sub(unsaved_for)),
            irreplaceable: None,
        }
    }

    /// From when a step should vote for a checkpoint.
    pub fn save_at(&self) -> Option<Instant> {
        self.due_at.filter(|_| !self.is_owed)
    }

    /// What to save the step that has just been taken as. All ranks must call this together.
    pub fn kinds(
        &mut self,
        progress: &Progress,
        vote: Vote,
        is_best: bool,
        saver: &Saver,
    ) -> Result<Vec<CheckpointKind>> {
        let step = progress.step;
        let every = self.config.every;
        let is_time = self.is_owed || step.is_multiple_of(every) || vote == Vote::Save;
        // Copies of weights that have not moved would push the older, healthy checkpoints out.
        let is_due = is_time && progress.skips_in_a_row < every && progress.unsound_from().is_none();
        let is_needed = vote == Vote::Stop || step == self.last_step;
        let is_irreplaceable = is_best || self.config.keeps_for_good(step);
        if is_due {
            self.is_owed = !is_needed && !is_irreplaceable && saver.is_held_up()?;
            if !std::mem::replace(&mut self.has_warned, self.is_owed) && self.is_owed && self.is_rank_0 {
                tracing::warn!("the store is away, so step {step} is not saved; training goes on until it is back");
            }
        }
        let mut kinds = Vec::new();
        // A best checkpoint without any other shows that the run has lost some.
        if is_needed || (is_due && !self.is_owed) || (is_best && !self.has_checkpoint) {
            self.has_checkpoint = true;
            self.due_at = self.config.interval().map(|interval| Instant::now() + interval);
            kinds.push(CheckpointKind::Recent);
        }
        if is_best {
            kinds.push(CheckpointKind::Best);
        }
        if is_irreplaceable && !kinds.is_empty() {
            self.irreplaceable = Some(step);
        }
        Ok(kinds)
    }
}
