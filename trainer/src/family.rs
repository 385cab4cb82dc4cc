//! All that the step loop knows of a model.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{HeldOutEpisode, LoaderConfig, Random, Sample};
use lockstep_models::{GradientSink, Init, Parameter, Stage, Weights};

use crate::video::Clip;
use crate::{Metrics, Replica, Report};

pub trait Family: Send + Sync {
    fn parameters(&self) -> &[Parameter];

    /// Parameters that learn at a rate of their own.
    fn groups(&self) -> Vec<Group>;

    /// The metric keys of the columns of [`Report::losses`], without their `train/` or `eval/`. The first is `loss`.
    fn loss_keys(&self) -> Vec<String>;

    /// What it needs the loader to give for these slots, from this step on, which counts from 0.
    fn loading(&self, slots: Range<usize>, first_step: u64) -> LoaderConfig;

    /// The parts of the model that have a backward pass of their own, in the order in which they run.
    fn stages(&self, compute: DType) -> Vec<Stage>;

    fn flops_per_sample(&self) -> f64;

    /// All that a micro-batch's passes read but the weights, its noise included. The length is always the same.
    fn inputs(&self, batch: MicroBatch) -> Vec<f32>;

    /// Sends `sink` one stage's part of this micro-batch's share of the gradient of the global batch's mean loss. The
    /// stages' reports add up. It may be recorded and replayed, so nothing that it does may depend on a tensor's values.
    fn backward(&self, stage: usize, weights: &Weights, inputs: &Tensor<1>, sink: &GradientSink) -> Report;

    /// As all stages of [`Family::backward`] together, for a batch of any size. Returns [`Report::losses`].
    fn backward_alone(&self, weights: &Weights, batch: MicroBatch, sink: &GradientSink) -> Tensor<2>;

    /// The same losses, without a backward pass.
    fn losses(&self, weights: &Weights, batch: MicroBatch) -> Tensor<2>;

    /// Runs on every rank after each update. `counts` has the sums of [`Report::counts`] since this last cleared it.
    fn maintain(&self, step: u64, counts: &mut [u64], replica: &mut Replica);

    /// A quick look at one episode. The clip has no camera frames yet: they begin at the frame that is returned.
    fn evaluate(&self, weights: &Weights, episode: &HeldOutEpisode) -> (Metrics, Clip, usize);
}

/// The parameters whose names begin with `name` and a dot.
pub struct Group {
    pub name: &'static str,
    pub lr_ratio: f64,
}

pub struct MicroBatch<'a> {
    pub samples: &'a [Sample],
    pub step: u64,
    /// The first sample's place in the global batch.
    pub first_slot: usize,
}

pub fn lr_ratio(groups: &[Group], parameter: &Parameter) -> f64 {
    let stage = parameter.name.split('.').next();
    groups.iter().find(|group| Some(group.name) == stage).map_or(1.0, |group| group.lr_ratio)
}

/// Keyed by name, so that a parameter starts the same whatever else the model has.
pub fn initial_values(seed: u64, parameter: &Parameter) -> Vec<f32> {
    let mut random = Random::new(seed, 0, 0, &parameter.name);
    let draw = |_| match parameter.init {
        Init::Constant(value) => value,
        Init::Uniform(bound) => bound * (2.0 * random.uniform() - 1.0),
        Init::Normal(deviation) => deviation * random.normal(),
    };
    (0..parameter.elements()).map(draw).collect()
}
