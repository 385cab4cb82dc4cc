//! AdamW on one rank's slice of one bucket.

use burn::tensor::{Device, Tensor};
use lockstep_models::optimizer::{AdamStep, adamw};
use lockstep_models::tensor;

use super::Part;
use super::layout::{CHUNK, by_chunk};
use crate::OptimizerConfig;

pub struct Slice {
    /// The first and the second moment.
    pub moments: [Tensor<1>; 2],
    /// The moving average of the weights, if one is kept.
    pub average: Option<Tensor<1>>,
    /// `[chunks, 2]`: each chunk's multiple of the learning rate, and the same where weight decay applies, else 0.
    rates: Tensor<2>,
}

impl Slice {
    /// `chunks` has each chunk's multiple of the learning rate, and whether it decays.
    pub fn new(chunks: &[(f32, bool)], device: &Device) -> Self {
        let rates = chunks.iter().flat_map(|&(rate, decays)| [rate, if decays { rate } else { 0.0 }]).collect();
        Self {
            moments: [(); 2].map(|()| Tensor::zeros([chunks.len() * CHUNK], device)),
            average: None,
            rates: tensor(rates, [2 * chunks.len()], device).reshape([chunks.len(), 2]),
        }
    }

    /// `None` for the weights, of which every rank has all.
    pub fn part(&self, part: Part) -> Option<Tensor<1>> {
        match part {
            Part::Weights => None,
            Part::AdamM => Some(self.moments[0].clone()),
            Part::AdamV => Some(self.moments[1].clone()),
            Part::Average => self.average.clone(),
        }
    }

    /// Returns the slice with its new moments, and the new weights, which move the average by `pull` of the way.
    pub fn update(self, weights: Tensor<1>, gradient: Tensor<1>, step: AdamStep, pull: f32) -> (Self, Tensor<1>) {
        let [first, second] = self.moments;
        let state = adamw([weights, first, second].map(by_chunk), by_chunk(gradient), self.rates.clone(), step);
        let [weights, first, second] = state.map(|part| part.flatten(0, 1));
        let average = self.average.map(|average| (weights.clone() - average.clone()) * pull + average);
        (Self { moments: [first, second], average, ..self }, weights)
    }
}

/// The first updates pull harder, so that the average soon forgets the initial weights.
pub fn average_pull(config: &OptimizerConfig, count: u64) -> f32 {
    (1.0 - config.ema_decay.min((1 + count) as f64 / (10 + count) as f64)) as f32
}

/// For update number `count`, counted from 1.
pub fn adam_step(config: &OptimizerConfig, lr: f64, count: u64, grad_norm: f64) -> AdamStep {
    let [unbias1, unbias2] = config.betas.map(|beta| 1.0 / (1.0 - libm::pow(beta, count as f64)));
    AdamStep {
        clip: (1.0 / (grad_norm / config.clip_norm).max(1.0)) as f32,
        betas: config.betas.map(|beta| beta as f32),
        news: config.betas.map(|beta| (1.0 - beta) as f32),
        stride: (lr * unbias1) as f32,
        unbias: unbias2.sqrt() as f32,
        eps: config.eps as f32,
        decay: (lr * config.weight_decay) as f32,
    }
}
