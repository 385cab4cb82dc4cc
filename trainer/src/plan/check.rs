//! What `lockstep check` finds out beyond a plan. It leaves nothing in the store.

use lockstep_dataset::{Dataset, Loader};
use lockstep_run::attempt::State;
use lockstep_run::config::Config;
use lockstep_run::data::DatasetIdentity;
use lockstep_run::kernels::Kind;
use lockstep_run::{Result, Run, require};

use super::Plan;
use crate::hardware::gpu_model;
use crate::job::Job;
use crate::module::compute_type;

const GIB: f64 = (1 << 30) as f64;

impl Plan<'_> {
    /// Each thing that was found to be in order, with a line about it. The job has this many nodes.
    pub fn check(&self, nodes: usize) -> Result<Vec<(&'static str, String)>> {
        let Config { steps, batch, .. } = self.job.config;
        let ranks = self.job.ranks();
        let millions = self.module.model.parameter_count() as f64 / 1e6;
        let recipe = format!("{millions:.1} M parameters, {steps} steps of {} samples, ranks: {ranks}", batch.global);
        self.backbone()?;
        let mut findings =
            vec![("config", recipe), ("data", self.read()?), ("run", self.write()?), ("memory", self.memory(nodes)?)];
        findings.extend(self.libraries()?.map(|finding| ("libraries", finding)));
        Ok(findings)
    }

    /// `None` for a job on other machines, of which it can only say what they must have.
    fn libraries(&self) -> Result<Option<String>> {
        let Job { needs_matmul, hardware, kernels, checkpoints, run, .. } = &self.job;
        hardware.probe(0, *needs_matmul)?;
        if let Some(newest) = checkpoints.first().filter(|_| kernels.is_none())
            && let Ok(run) = Run::open(run)
        {
            let recorded = run.kernels_at(newest.step())?;
            match recorded.kind {
                Kind::Cpu => tracing::warn!("the run was computed on CPUs, so on GPUs it needs --accept-changes"),
                _ => {
                    tracing::info!("the job needs --accept-changes unless its nodes have the run's kernels: {recorded}")
                }
            }
        }
        Ok(kernels.as_ref().map(|kernels| match hardware.gpus {
            0 => "none are needed on CPUs".into(),
            gpus => format!("those for CUDA work, with {gpus} GPUs: {kernels}"),
        }))
    }

    fn read(&self) -> Result<String> {
        let first_sample = self.module.loading(0..1, 0);
        for dataset in self.mixture.datasets() {
            Loader::start(dataset, first_sample.clone())?.next_batch()?;
        }
        let samples: u64 = self.mixture.datasets().iter().map(Dataset::samples).sum();
        Ok(format!("{} can be read and fits the model: {samples} samples", DatasetIdentity::listed(&self.job.data)))
    }

    fn write(&self) -> Result<String> {
        self.store.check_writable()?;
        let run = &self.job.run;
        if Run::open(run).and_then(|run| run.state()).is_ok_and(|state| state == State::Running) {
            tracing::warn!("{run} is being written by another job; this one is refused unless that has ended by then");
        }
        Ok(match self.job.checkpoints.first() {
            Some(checkpoint) => format!("{run} can be written, and resumes from step {}", checkpoint.progress.step),
            None => format!("{run} can be written, and starts at step 1"),
        })
    }

    /// An estimate of the bytes on one device, without what the driver and the allocator add.
    fn peak_bytes(&self) -> usize {
        const F32: usize = size_of::<f32>();
        let config = &self.job.config;
        let ranks = self.job.ranks();
        let parameters = self.module.model.parameter_count();
        let compute = compute_type(config.precision).size();
        let on_gpu = usize::from(config.may_use_gpu());
        // The fixed tree holds one partial sum for each of its levels, beside the gradient that is arriving. A GPU also
        // receives a whole stage's slices at once.
        let gradients = 1 + config.batch.micro_batches().div_ceil(ranks).next_power_of_two().ilog2() as usize + on_gpu;
        // Adam's two moments and the EMA are sharded, and on GPUs the f32 weights too.
        let divided = 2 + usize::from(config.optimizer.ema_decay > 0.0) + on_gpu;
        // A checkpoint under way has a second copy of the weights and of this rank's share.
        let state = parameters * (F32 * (2 + gradients) + compute) + 2 * divided * F32 * parameters / ranks;
        state + config.batch.micro * self.module.model.activation_bytes(&self.mixture, compute_type(config.precision))
    }

    /// What a rank of this machine keeps in its own memory, apart from snapshots.
    pub(super) fn working_bytes(&self) -> usize {
        if self.job.hardware.gpus > 0 { 2 << 30 } else { self.peak_bytes() }
    }

    fn snapshot_bytes(&self, nodes: usize, on_gpu: bool) -> usize {
        if self.job.config.recovery.snapshots { self.job.snapshot_bytes(nodes.min(2), on_gpu) } else { 0 }
    }

    /// What a scheduler should set aside of a machine's own memory for one rank. It errs on the high side, which also
    /// leaves room for the larger shares of a job that has lost half of its nodes.
    pub fn host_bytes(&self, nodes: usize, on_gpu: bool) -> usize {
        // For the program and the loader, and beside a GPU for its driver, NVRTC and NCCL too.
        let fixed = if on_gpu { 4 << 30 } else { 1 << 30 };
        // The weights and the optimizer's state pass through the host when they are loaded and saved.
        let checkpoint = 4 * size_of::<f32>() * self.module.model.parameter_count();
        fixed + 2 * (self.snapshot_bytes(nodes, on_gpu) + if on_gpu { checkpoint } else { self.peak_bytes() })
    }

    fn memory(&self, nodes: usize) -> Result<String> {
        let needed = self.peak_bytes() as f64 / GIB;
        let estimate = format!("about {needed:.2} GiB for each rank");
        // A plan for other machines has no kernels, and is taken to be for GPUs.
        let on_gpu = self.job.hardware.gpus > 0 || self.job.kernels.is_none();
        let snapshots = match self.snapshot_bytes(nodes, on_gpu) {
            0 => String::new(),
            bytes => format!(", and {:.2} GiB of the host's for its snapshots", bytes as f64 / GIB),
        };
        let Some((name, bytes)) = (self.job.hardware.gpus > 0).then(|| gpu_model(0)).flatten() else {
            return Ok(estimate + &snapshots);
        };
        let there = bytes as f64 / GIB;
        require!(needed < there, "the job needs {estimate}, but the {name} has {there:.1}; lower `batch.micro`");
        Ok(format!("{estimate}, of the {name}'s {there:.1}{snapshots}"))
    }
}
