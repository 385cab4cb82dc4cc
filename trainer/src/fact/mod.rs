//! FACT as the trainer sees it: what it is fed, how it is evaluated, and which datasets fit it.

mod action_log;
mod batch;
mod fit;
mod joints;
mod memory;
mod open_loop;
mod score;
mod scores;

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use lockstep_dataset::{HeldOutEpisode, LoaderConfig, Random};
use lockstep_models::fact::{Fact, FactConfig, LOSS_TERMS, revive_codes};
use lockstep_models::{GradientSink, Parameter, Stage, Weights};

pub use fit::{check_fits, implied_by};
pub use memory::{parameter_count, peak_bytes};
pub use score::{ScoreOptions, score_run};
pub use scores::{Score, Scores};

use crate::family::{Family, Group, MicroBatch};
use crate::video::Clip;
use crate::{Config, Metrics, Replica, Report};

pub struct FactFamily {
    model: Fact,
    config: Config,
}

impl FactFamily {
    pub fn new(config: &Config) -> Self {
        Self { model: Fact::new(config.model.clone()), config: config.clone() }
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
        let terms = LOSS_TERMS[1..].iter().map(|term| format!("loss_{term}"));
        std::iter::once("loss".into()).chain(terms).collect()
    }

    fn loading(&self, slots: Range<usize>, first_step: u64) -> LoaderConfig {
        let (seed, global_batch) = (self.config.seed, self.config.batch.global);
        let FactConfig { blocks, width, use_text: text, .. } = self.config.model;
        LoaderConfig { seed, global_batch, slots, first_step, blocks, width, text }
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

    fn backward_alone(&self, weights: &Weights, batch: MicroBatch, sink: &GradientSink) -> Tensor<2> {
        let scale = 1.0 / self.config.batch.global as f64;
        self.model.backward(weights, &self.on_device(&batch, &weights.device()), scale, sink).terms
    }

    fn losses(&self, weights: &Weights, batch: MicroBatch) -> Tensor<2> {
        self.model.losses(weights, &self.on_device(&batch, &weights.device()))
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
