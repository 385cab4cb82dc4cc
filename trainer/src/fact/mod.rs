//! FACT as the trainer sees it: what it is fed, how it is evaluated, and which datasets fit it.

mod batch;
mod memory;
mod open_loop;
mod score;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{Dataset, HeldOutEpisode, Random};
use lockstep_models::fact::{Fact, FactConfig, LOSS_TERMS, revive_codes};
use lockstep_models::{GradientSink, Parameter, Stage, Weights};

pub use memory::{parameter_count, peak_bytes};
pub use score::{ScoreOptions, Scores, score_run};

use crate::error::require;
use crate::family::{Family, Group, MicroBatch};
use crate::video::Clip;
use crate::{Config, Metrics, Replica, Report, Result};

pub struct FactFamily {
    model: Fact,
    config: Config,
    dataset: Dataset,
}

impl FactFamily {
    pub fn new(config: &Config, dataset: &Dataset) -> Self {
        Self { model: Fact::new(config.model.clone()), config: config.clone(), dataset: dataset.clone() }
    }
}

impl Family for FactFamily {
    fn parameters(&self) -> &[Parameter] {
        self.model.parameters()
    }

    fn groups(&self) -> Vec<Group> {
        vec![Group { name: "force", lr_ratio: self.config.optimizer.force_lr_ratio }]
    }

    fn loss_keys(&self) -> Vec<String> {
        let terms = LOSS_TERMS[1..].iter().map(|term| format!("train/loss_{term}"));
        std::iter::once("train/loss".into()).chain(terms).collect()
    }

    fn sample_shape(&self) -> (usize, usize) {
        (self.config.model.blocks, self.config.model.width)
    }

    fn stages(&self, compute: DType) -> Vec<Stage> {
        self.model.stages(compute)
    }

    fn flops_per_sample(&self) -> f64 {
        self.config.model.flops_per_sample()
    }

    fn inputs(&self, batch: MicroBatch) -> Vec<f32> {
        self.bundle(&batch)
    }

    fn backward(&self, stage: usize, weights: &Weights, inputs: &Tensor<1>, sink: &GradientSink) -> Report {
        let (batch, scale) = (self.batch(inputs, self.config.batch.micro), 1.0 / self.config.batch.global as f64);
        let losses = self.model.stage_backward(stage, weights, &batch, scale, sink);
        Report { losses: losses.terms, counts: losses.usage }
    }

    fn maintain(&self, step: u64, usage: &mut [u64], replica: &mut Replica) {
        let due = step.is_multiple_of(self.config.optimizer.revive_every);
        if let Some(codebook) = self.model.codebook().filter(|_| due) {
            let mut random = Random::new(self.config.seed, step, 0, "revival");
            let noise: Vec<f32> = (0..self.parameters()[codebook].elements()).map(|_| random.normal()).collect();
            replica.edit(codebook, |codes| revive_codes(codes, usage, &noise));
            usage.fill(0);
        }
    }

    fn evaluate(&self, weights: &Weights, episode: &HeldOutEpisode) -> (Metrics, Clip, usize) {
        self.consecutive_chunks(weights, episode)
    }
}

/// The base model, with the dataset's encoder and touch sensor.
pub fn implied_by(dataset: &Dataset) -> FactConfig {
    let (base, touch) = (FactConfig::default(), dataset.robot().touch);
    FactConfig {
        latent: dataset.encoder().latent,
        use_force: touch.is_some(),
        fingers: touch.map_or(base.fingers, |touch| touch.fingers),
        tactile_channels: touch.map_or(base.tactile_channels, |touch| touch.channels),
        ..base
    }
}

pub fn check_fits(model: &FactConfig, dataset: &Dataset) -> Result<()> {
    let (implied, robot) = (implied_by(dataset), dataset.robot());
    let misfit = format!("the dataset {} does not fit the model", dataset.url());
    let (state, action) = (robot.state_names.len(), robot.action_names.len());
    require!(
        state.max(action) <= model.width,
        "{misfit}: it has {state} state and {action} action columns, but `model.width` is {}; raise that to {}",
        model.width,
        state.max(action)
    );
    require!(
        model.latent == implied.latent,
        "{misfit}: its latents are {:?}, but `model.latent` is {:?}; leave that key out",
        implied.latent,
        model.latent
    );
    require!(!model.use_text, "{misfit}: it has no encoded instructions, which `model.use_text` needs; turn that off");
    if model.use_force {
        require!(implied.use_force, "{misfit}: it has no touch, which `model.use_force` needs; leave that key out");
        require!(
            (model.fingers, model.tactile_channels) == (implied.fingers, implied.tactile_channels),
            "{misfit}: it has {} fingers of {} channels; leave out `model.fingers` and `model.tactile_channels`",
            implied.fingers,
            implied.tactile_channels
        );
    }
    Ok(())
}
