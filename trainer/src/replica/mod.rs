//! One rank's copy of the weights and its shard of the optimizer (ZeRO-1). A reduce-scatter of the gradient and an
//! all-gather of the updated weights take the place of an all-reduce.

mod bucketer;
mod gradients;
mod layout;
mod shard;
mod state;
mod stats;

#[cfg(feature = "cuda")]
pub(crate) use bucketer::Bucketer;
pub use gradients::Gradients;
pub use layout::Layout;
pub(crate) use layout::{Segment, cut};
pub(crate) use state::Piece;
pub use stats::{Totals, Vote};

use std::sync::Arc;

use burn::tensor::{DType, Device};
use lockstep_nn::optimizer::adamw;
use lockstep_nn::{Buffer, Parameter, Weights};
use lockstep_policy::model::Report;
use lockstep_run::Result;
use lockstep_run::config::OptimizerConfig;

use crate::process_group::ProcessGroup;
use crate::speed::{Phase, Stopwatch};
use shard::{Shard, adam_step};
use stats::StepStats;

/// Weights, gradients and optimizer state in flat buffers, which a step changes in place.
pub struct Replica {
    pub(crate) layout: Arc<Layout>,
    pub(crate) group: ProcessGroup,
    pub(crate) device: Device,
    /// Steps that were not skipped.
    pub(crate) updates: u64,
    pub(crate) stopwatch: Stopwatch,
    pub(crate) gradients: Gradients,
    /// One for each bucket.
    shards: Vec<Shard>,
    /// Made in the first step, which shows the shape of a report.
    stats: Option<StepStats>,
}

impl Replica {
    /// A replica whose weights are zero until they are set. `lr_ratio` gives a parameter's multiple of the rate.
    pub fn new(layout: Layout, group: ProcessGroup, device: &Device, lr_ratio: impl Fn(&Parameter) -> f64) -> Self {
        let layout = Arc::new(layout);
        let rate = |at: usize| if layout.frozen[at] { 0.0 } else { lr_ratio(&layout.parameters[at]) as f32 };
        let shard = |bucket| {
            Shard::new(bucket, layout.owners(bucket).map(|at| (rate(at), layout.parameters[at].decays)), &group, device)
        };
        Self {
            shards: layout.buckets.iter().map(shard).collect(),
            gradients: Gradients::new(&layout, &group, device),
            layout,
            group,
            device: device.clone(),
            updates: 0,
            stopwatch: Stopwatch::new(device),
            stats: None,
        }
    }

    /// Each bucket's weights, as the passes read them.
    pub(crate) fn weight_buckets(&self) -> Vec<Buffer> {
        self.shards.iter().map(|shard| shard.weights.clone()).collect()
    }

    /// The weights for passes whose matmuls are in `compute`. They are good until the next update.
    pub fn weights(&self, compute: DType) -> Weights {
        let of_parameters = |buckets: Vec<Buffer>| {
            let places = (0..self.layout.parameters.len()).map(|parameter| self.layout.place(parameter));
            places.map(move |(bucket, range)| buckets[bucket].slice(range).view())
        };
        let weights = Weights::new(&self.layout.parameters, of_parameters(self.weight_buckets()).collect(), compute);
        match self.device == Device::flex() {
            true => weights,
            false => weights.with_gradient_buffers(of_parameters(self.gradients.buckets()).collect()),
        }
    }

    /// Runs `backward` on this rank's share of the micro-batches, by their index, and sums the gradients of all ranks.
    /// Their number must be the same in every step. `vote` is asked once the last pass is under way, and `computed` is
    /// called when that is over and only other ranks can keep this one waiting.
    pub fn backward(
        &mut self,
        micro_batches: usize,
        mut backward: impl FnMut(usize, &Gradients) -> Report,
        vote: impl FnOnce() -> Vote,
        computed: impl Fn(),
    ) -> Result<Totals> {
        for (own, index) in self.gradients.begin(micro_batches).enumerate() {
            let report = backward(index, &self.gradients);
            if self.stats.is_none() {
                self.stats = Some(StepStats::new(&self.layout, &self.group, &self.device, micro_batches, &report)?);
            }
            self.stats.iter().for_each(|stats| stats.add_report(own, report.clone()));
        }
        let passes = self.stopwatch.lap(Phase::Compute);
        if passes.is_on_host() {
            computed();
        }
        self.group.join()?;
        self.stopwatch.lap(Phase::Communication);

        let slices = self.gradient_slices();
        let stats = self.stats.as_mut().expect("every rank has a micro-batch");
        stats.complete(&slices, vote());
        self.stopwatch.lap(Phase::Optimizer);
        self.group.all_gather(&stats.rows);
        self.group.join()?;
        self.stopwatch.lap(Phase::Communication);

        let totals = stats.read(|| {
            // This ends before the wait for the rows, and lets a supervisor tell a slow GPU from one that waits for it.
            if !passes.is_on_host() && self.group.ranks > 1 {
                passes.wait();
                computed();
            }
        });
        self.group.check().and(totals)
    }

    /// Clips and applies the gradient of the last [`Replica::backward`]. Returns false if it is skipped instead.
    /// On a GPU this only queues the work.
    pub fn update(&mut self, config: &OptimizerConfig, lr: f64, grad_norm: f64) -> Result<bool> {
        if grad_norm.is_nan() || grad_norm > config.skip_grad_norm.value() {
            return Ok(false);
        }
        self.updates += 1;
        let step = adam_step(config, lr, self.updates, grad_norm);
        for (shard, gradient) in self.shards.iter().zip(self.gradient_slices()) {
            adamw(&shard.adam, &gradient, step);
            self.group.all_gather(&shard.weights);
        }
        self.stopwatch.lap(Phase::Optimizer);
        self.group.join()?;
        self.stopwatch.lap(Phase::Communication).begin_work();
        Ok(true)
    }

    fn gradient_slices(&self) -> Vec<Buffer> {
        let buckets = self.gradients.buckets();
        buckets.iter().zip(&self.shards).map(|(bucket, shard)| bucket.slice(shard.own.clone())).collect()
    }
}
