//! One data-parallel step on one rank: gradient accumulation, the sum over all ranks, and the update.

use std::sync::Arc;
use std::time::Instant;

use lockstep_dataset::Sample;
use lockstep_policy::model::{Edit, Update};
use lockstep_run::checkpoint::Progress;
use lockstep_run::config::Config;
use lockstep_run::{Metrics, Result};

use crate::hardware::Hardware;
use crate::job::{Activity, Event, Supervisor};
use crate::module::{TrainModule, compute_type, lr_ratio};
use crate::passes::Passes;
use crate::prefetcher::{Inputs, Prefetcher};
use crate::process_group::ProcessGroup;
use crate::replica::{Layout, Replica, Totals, Vote};
use crate::speed::{Phase, Speedometer};

pub struct Stepper {
    pub replica: Replica,
    /// From this time on, a step asks for a checkpoint.
    pub save_at: Option<Instant>,
    pub module: Arc<TrainModule>,
    passes: Passes,
    speedometer: Speedometer,
    is_warm: bool,
    /// A line to log with the first step.
    note: Option<String>,
}

pub struct Step {
    pub totals: Totals,
    pub lr: f64,
    /// False if it was skipped.
    pub updated: bool,
    pub speed: Metrics,
}

impl Stepper {
    /// The replica's weights have yet to be set.
    pub fn new(module: &Arc<TrainModule>, hardware: &Hardware, local_rank: usize, group: ProcessGroup) -> Result<Self> {
        let TrainModule { config, model } = &**module;
        let device = hardware.device(local_rank);
        let compute = compute_type(config.precision);
        let stages = model.stages(compute);
        let note = if config.cuda.fused { hardware.check_kernels(&device, &stages, config.cuda.tf32)? } else { None };
        let samples = config.batch.global;
        let flops = model.flops_per_sample().map(|flops| flops * samples as f64 / group.ranks as f64);
        let layout = match hardware.gpus {
            0 => Layout::new(model.parameters(), config.collective.bucket_mb),
            _ => Layout::by_stage(model.parameters(), config.collective.bucket_mb, compute),
        };
        let groups = module.groups();
        let layout = layout.freezing(|parameter| config.optimizer.freezes(&parameter.name));
        let mut replica = Replica::new(layout, group, &device, |parameter| lr_ratio(&groups, parameter));
        if config.optimizer.ema_decay > 0.0 {
            replica.keep_ema();
        }
        let speedometer = Speedometer { samples, flops, peak_flops: hardware.peak_flops(local_rank) };
        Ok(Self {
            replica,
            module: module.clone(),
            passes: Passes::new(module),
            speedometer,
            is_warm: false,
            note,
            save_at: None,
        })
    }

    /// For one process that takes whole steps by itself.
    pub fn alone(module: &Arc<TrainModule>, hardware: &Hardware) -> Result<Self> {
        Self::new(module, hardware, 0, ProcessGroup::alone(&hardware.device(0))?)
    }

    /// Takes the step after `progress`, with all that follows from it. Also returns this rank's samples.
    pub fn advance(
        &mut self,
        progress: &mut Progress,
        prefetcher: &Prefetcher,
        supervisor: &dyn Supervisor,
    ) -> Result<(Step, Vec<Sample>)> {
        let mut samples = Vec::new();
        let read = || {
            let inputs;
            (inputs, samples) = prefetcher.next()?;
            Ok(inputs)
        };
        let done = self.step(progress.step + 1, read, supervisor)?;
        progress.advance(done.updated, done.totals.losses[0], &done.totals.counts);
        if done.updated {
            let Config { seed, optimizer, .. } = &self.module.config;
            let Progress { step, counts, .. } = progress;
            let update = Update { seed: *seed, step: *step, optimizer: &optimizer.of_family, counts };
            if let Some(Edit { parameter, change }) = self.module.model.after_update(update) {
                self.replica.edit(parameter, change)?;
            }
        }
        Ok((done, samples))
    }

    pub fn step(
        &mut self,
        step: u64,
        read: impl FnOnce() -> Result<Inputs>,
        supervisor: &dyn Supervisor,
    ) -> Result<Step> {
        let began = Instant::now();
        let replica = &mut self.replica;
        let config = &self.module.config;
        replica.stopwatch.start();
        supervisor.begin(Activity::Reading);
        let inputs = read()?;
        replica.stopwatch.lap(Phase::Data);

        let is_warm = std::mem::replace(&mut self.is_warm, true);
        let begin = |activity| supervisor.begin(if is_warm { activity } else { Activity::WarmingUp });
        begin(Activity::Computing);
        let tell = |line| {
            if replica.group.rank == 0 {
                supervisor.report(Event::Measured(line));
            }
        };
        self.note.take().into_iter().for_each(tell);
        let mut pass = self.passes.at(replica, &inputs, &tell)?;
        let mut inputs = inputs.into_iter();
        let next_pass = move |_, gradients: &_| {
            let report = pass(inputs.next().expect("there are inputs for each micro-batch"), gradients);
            if inputs.len() > 0 {
                begin(Activity::Computing);
            }
            report
        };
        let save_at = self.save_at;
        let vote = || match save_at {
            _ if supervisor.wants_to_stop() => Vote::Stop,
            Some(time) if time <= Instant::now() => Vote::Save,
            _ if supervisor.wants_snapshot() => Vote::Snapshot,
            _ => Vote::Continue,
        };
        let computed = || begin(Activity::Waiting);
        let totals = replica.backward(config.batch.micro_batches(), next_pass, vote, computed)?;
        let lr = config.optimizer.lr_at(step, config.steps);
        let updated = replica.update(&config.optimizer, lr, totals.grad_norm)?;
        let speed = self.speedometer.read(began.elapsed().as_secs_f64(), &mut replica.stopwatch);
        Ok(Step { totals, lr, updated, speed })
    }
}
