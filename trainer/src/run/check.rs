//! What `lockstep check` finds out beyond a plan. It leaves nothing in the store.

use lockstep_collective::Secret;
use lockstep_dataset::{Dataset, Loader, LoaderConfig};

use super::{DatasetIdentity, Plan, Run, State};
use crate::Result;
use crate::error::require;
use crate::fact::{parameter_count, peak_bytes};
use crate::hardware::gpu_model;

const GIB: f64 = (1 << 30) as f64;

impl Plan<'_> {
    /// Each thing that was found to be in order, with a line about it.
    pub fn check(&self) -> Result<Vec<(&'static str, String)>> {
        let (config, ranks) = (&self.job.config, self.job.ranks());
        let millions = parameter_count(config) as f64 / 1e6;
        let (steps, batch) = (config.steps, config.batch.global);
        let recipe = format!("{millions:.1} M parameters, {steps} steps of {batch} samples, ranks: {ranks}");
        Ok(vec![("config", recipe), ("data", self.read()?), ("run", self.write()?), ("memory", self.memory()?)])
    }

    fn read(&self) -> Result<String> {
        let (config, model) = (&self.job.config, &self.job.config.model);
        let (seed, global_batch, blocks, width) = (config.seed, config.batch.global, model.blocks, model.width);
        let first_sample =
            LoaderConfig { seed, global_batch, slots: 0..1, first_step: 0, blocks, width, text: model.use_text };
        for dataset in self.mixture.datasets() {
            Loader::start(dataset, first_sample.clone())?.next_batch()?;
        }
        let samples: u64 = self.mixture.datasets().iter().map(Dataset::samples).sum();
        Ok(format!("{} can be read and fits the model: {samples} samples", DatasetIdentity::listed(&self.job.data)))
    }

    fn write(&self) -> Result<String> {
        self.store.check_writable(&format!("check-{}", &Secret::generate()[..16]))?;
        let run = &self.job.run;
        if Run::open(run).and_then(|run| run.state()).is_ok_and(|state| state == State::Running) {
            tracing::warn!("{run} is being written by another job; this one is refused unless that has ended by then");
        }
        Ok(match self.job.checkpoints.first() {
            Some(checkpoint) => format!("{run} can be written, and resumes from step {}", checkpoint.progress.step),
            None => format!("{run} can be written, and starts at step 1"),
        })
    }

    fn memory(&self) -> Result<String> {
        let needed = peak_bytes(&self.job.config, self.job.ranks()) as f64 / GIB;
        let estimate = format!("about {needed:.2} GiB for each rank");
        let Some((name, bytes)) = (self.job.hardware.gpus > 0).then(|| gpu_model(0)).flatten() else {
            return Ok(estimate);
        };
        let there = bytes as f64 / GIB;
        require!(needed < there, "the job needs {estimate}, but the {name} has {there:.1}; lower `batch.micro`");
        Ok(format!("{estimate}, of the {name}'s {there:.1}"))
    }
}
