//! A model as the trainer sees it: parameters, what a sample must hold, a batch, and losses.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{HeldOutEpisode, Mixture, Random, Sample, Sampling, Scale};
use lockstep_nn::{GradientSink, Parameter, Stage, Weights};
use lockstep_store::{Error, Result};
use serde_json::{Map, Value};

use crate::actor::Actor;
use crate::batch::{Batch, DeviceBatch};
use crate::convertible::Convertible;

/// Values by their metric keys.
pub type Metrics = Map<String, Value>;

/// Makes an MP4, on a thread of its own.
pub type Video = Box<dyn FnOnce() -> Result<Vec<u8>, Box<dyn std::error::Error>> + Send>;

/// A network with its losses. It holds no tensors and draws no random numbers of its own.
///
/// The first four methods are needed to train it, and [`Model::actor`] to score, export and serve it.
pub trait Model: Send + Sync {
    /// The parameters. Gradients should arrive roughly from the last to the first.
    fn parameters(&self) -> &[Parameter];

    /// What a training sample must hold.
    fn sampling(&self) -> Sampling;

    /// All that a micro-batch's passes read but the weights, its noise included.
    fn batch(&self, samples: MicroBatch) -> Batch;

    /// `[samples, terms]`, of which the first term is trained on. A pass may be recorded and replayed, so nothing in it
    /// may depend on a tensor's values.
    fn losses(&self, weights: &Weights, batch: &DeviceBatch) -> Tensor<2>;

    /// The model as a policy, if it turns an observation into a chunk of actions.
    fn actor(&self) -> Option<&dyn Actor> {
        None
    }

    /// What a model that is no [`Actor`] does in place of one.
    fn standalone(&self) -> Option<&dyn Standalone> {
        None
    }

    /// The same network with another number of [sampler steps](Actor::sampler_steps), if it takes any.
    fn with_sampler_steps(&self, _steps: usize) -> Option<Arc<dyn Model>> {
        None
    }

    /// The model as LeRobot has it, if it does.
    fn lerobot(&self) -> Option<&dyn Convertible> {
        None
    }

    /// How its states and actions are normalised.
    fn scale(&self) -> Scale {
        Scale::default()
    }

    /// Whether a new run begins with [`Model::pretrained`].
    fn has_pretrained(&self) -> bool {
        false
    }

    /// The first values of a backbone's parameters, by name. One process reads them, and the run keeps a copy.
    fn pretrained(&self) -> Result<HashMap<String, Vec<f32>>> {
        Ok(HashMap::new())
    }

    /// Refuses datasets that the config does not suit.
    fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        mixture.datasets().iter().try_for_each(|dataset| self.sampling().check(dataset))
    }

    /// The metric keys of the columns of the losses, without their `train/` or `eval/`. The first is `loss`.
    fn loss_keys(&self) -> Vec<String> {
        vec!["loss".into()]
    }

    /// Sends `sink` one stage's part of the gradient of `scale` times the sum of the samples' losses. The stages'
    /// reports add up.
    fn backward(
        &self,
        _stage: usize,
        weights: &Weights,
        batch: &DeviceBatch,
        scale: f64,
        sink: &GradientSink,
    ) -> Report {
        Report { losses: weights.backward(scale, sink, |weights| self.losses(weights, batch)), counts: None }
    }

    /// The parts of the model that have a backward pass of their own, in the order in which they run. A GPU's fused
    /// operations are checked at their sizes.
    fn stages(&self, compute: DType) -> Vec<Stage> {
        vec![Stage { dim: 256, heads: 4, dtype: compute }]
    }

    /// Whether all micro-batches' tensors have the same lengths, so that a pass can be recorded as a CUDA graph.
    fn has_fixed_shapes(&self) -> bool {
        true
    }

    /// Whether a pass on a GPU reaches Burn's own matmul although the fused kernels are on.
    fn needs_burn_matmul(&self) -> bool {
        true
    }

    /// Parameters that learn at a rate of their own. `optimizer` has the family's keys of that table.
    fn groups(&self, _optimizer: &Map<String, Value>) -> Vec<Group> {
        Vec::new()
    }

    /// Runs on every rank after each update, and may change a parameter.
    fn after_update(&self, _update: Update) -> Option<Edit> {
        None
    }

    /// Whether training from random weights on this data is the published recipe, whose limit on the gradient norm holds.
    fn is_published_recipe(&self, _mixture: &Mixture) -> bool {
        false
    }

    /// The layers that read the inputs, for fine-tuning on other data.
    fn input_layers(&self) -> InputLayers {
        InputLayers::default()
    }

    /// The fields of its config in which a source of `--init` must agree with it.
    fn size_keys(&self) -> &'static [&'static str] {
        &["dim", "heads", "ffn"]
    }

    /// The FLOPs of training on one sample, for `perf/mfu`.
    fn flops_per_sample(&self) -> Option<f64> {
        None
    }

    /// An estimate of what one sample's pass keeps at most, in bytes.
    fn activation_bytes(&self, _mixture: &Mixture, _compute: DType) -> usize {
        0
    }

    /// A few words for the first line of a job's log.
    fn remark(&self) -> Option<&'static str> {
        None
    }
}

/// Validation and export for a model that is no [`Actor`], such as one part of a larger policy.
pub trait Standalone {
    /// The width of an instruction's tokens, if it reads any.
    fn text_dim(&self) -> Option<usize>;

    /// The Jinja template of its model card. It is given `family`, `millions` of parameters, `source`, `units`, some
    /// `instructions` and their `instruction_count`.
    fn card_template(&self) -> &'static str;

    /// The name and the shape of each input of the export's self-check, which fills them with values from 0 to 1.
    fn check_shapes(&self) -> Vec<(&'static str, Vec<usize>)>;

    /// The outputs for those inputs. An export records them, and is refused if it no longer gives them.
    fn check_outputs(&self, weights: &Weights, inputs: Vec<Vec<f32>>) -> Vec<f32>;

    /// The metric keys of [`Standalone::errors`], without their `eval/`. The first chooses the best checkpoint.
    fn error_keys(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// `[chunks, keys]`: the mean squared errors of sampled actions, with fixed noise.
    fn errors(&self, _weights: &Weights, _chunks: &[Chunk]) -> Vec<f32> {
        Vec::new()
    }

    /// A quick look at the first held-out episode.
    fn monitor(&self, _step: u64, _weights: &Weights, _episode: &Arc<HeldOutEpisode>) -> (Metrics, Option<Video>) {
        (Metrics::new(), None)
    }
}

impl dyn Model + '_ {
    /// The number of values in all parameters.
    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(Parameter::elements).sum()
    }

    /// Whether it trains on a dataset of nodes.
    pub fn reads_nodes(&self) -> bool {
        self.sampling().nodes.is_some()
    }

    /// The width of an instruction's tokens, if it reads any.
    pub fn text_dim(&self) -> Option<usize> {
        match self.actor() {
            Some(actor) => actor.signature().text.map(|text| text.width),
            None => self.standalone()?.text_dim(),
        }
    }
}

/// Consecutive samples of a step's global batch.
#[derive(Clone, Copy)]
pub struct MicroBatch<'a> {
    /// The samples.
    pub samples: &'a [Sample],
    /// The run's seed.
    pub seed: u64,
    /// The step, counted from 1. Validation is step 0.
    pub step: u64,
    /// The first sample's place in the global batch.
    pub first_slot: usize,
}

impl MicroBatch<'_> {
    /// A generator for each sample. It is keyed by seed, step, slot and purpose, so the number of ranks leaves no mark.
    pub fn randoms(self, purpose: &str) -> impl Iterator<Item = Random> {
        let slots = self.first_slot..self.first_slot + self.samples.len();
        slots.map(move |slot| Random::new(self.seed, self.step, slot as u64, purpose))
    }
}

/// What one micro-batch tells the whole job. All micro-batches have the same shapes.
#[derive(Clone)]
pub struct Report {
    /// The losses, as `[samples, terms]`.
    pub losses: Tensor<2>,
    /// Whole numbers that are summed over the job for [`Update::counts`].
    pub counts: Option<Tensor<1>>,
}

impl Report {
    /// Adds up the reports of a micro-batch's stages.
    pub fn sum(stages: impl Iterator<Item = Report>) -> Report {
        let add = |a: Report, b: Report| Report {
            losses: a.losses + b.losses,
            counts: a.counts.into_iter().chain(b.counts).reduce(|a, b| a + b),
        };
        stages.reduce(add).expect("a model has a stage")
    }
}

/// Parameters that share a learning rate.
pub struct Group {
    /// Their names begin with this and a dot.
    pub name: &'static str,
    /// Their learning rate, as a multiple of the schedule's.
    pub lr_ratio: f64,
}

/// What a model is told after an update.
pub struct Update<'a> {
    /// The run's seed.
    pub seed: u64,
    /// The step, counted from 1.
    pub step: u64,
    /// The family's keys of the table `optimizer`.
    pub optimizer: &'a Map<String, Value>,
    /// The sums of [`Report::counts`] since the model last cleared them.
    pub counts: &'a mut [u64],
}

/// A change to one parameter, which every rank makes on the host.
pub struct Edit {
    /// Its place among [`Model::parameters`].
    pub parameter: usize,
    /// What is done to it.
    pub change: Change,
}

/// Changes a parameter's values in place.
pub type Change = Box<dyn FnOnce(&mut [f32])>;

/// The names of the parameters that read each kind of input.
#[derive(Clone, Copy, Default)]
pub struct InputLayers {
    /// The prefixes of those that read frames, a backbone included. They start afresh if they read another encoder's latents.
    pub frames: &'static [&'static str],
    /// The prefixes of those that read an instruction's tokens. They start afresh with another text encoder.
    pub text: &'static [&'static str],
    /// The matrices that have a column for each of the state's. Those for new columns start at zero.
    pub state: &'static [&'static str],
    /// The matrices that have a column for each of the environment's state alone. Those for new columns start at zero.
    pub environment: &'static [&'static str],
    /// The matrices that have a column for each of the actions'. Those for new columns start at zero.
    pub action: &'static [&'static str],
}

/// A recorded chunk on which a policy is scored.
pub struct Chunk {
    /// A sample of one block.
    pub sample: Sample,
    /// The state at its first frame, in the robot's units.
    pub state: Vec<f32>,
}

impl Chunk {
    /// The number of chunks that are sampled at once.
    pub const BATCH: usize = 16;

    /// The chunk that begins at this frame.
    pub fn at(episode: &HeldOutEpisode, start: usize) -> Chunk {
        Chunk { sample: episode.sample(start), state: episode.state(start).into() }
    }
}

/// The model with that many sampler steps, or as it is without a number.
pub fn with_sampler_steps(model: &Arc<dyn Model>, steps: Option<usize>) -> Result<Arc<dyn Model>> {
    let changed = steps.map_or(Some(model.clone()), |steps| model.with_sampler_steps(steps));
    changed.ok_or_else(|| Error::Invalid("this policy takes no steps from noise; leave out --sampler-steps".into()))
}

/// The [`Model::loss_keys`] for the terms of a loss, of which the first is their total.
pub fn loss_keys(terms: &[&str]) -> Vec<String> {
    std::iter::once("loss".into()).chain(terms[1..].iter().map(|term| format!("loss_{term}"))).collect()
}
