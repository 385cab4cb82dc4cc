//! AdamW, as PyTorch has it, on one rank's slice of one bucket.
//!
//! Everything here works element by element or chunk by chunk, so it does not matter where the slices are cut.

use burn::tensor::{Device, Tensor};
use lockstep_models::tensor;

use super::layout::CHUNK;
use crate::OptimizerConfig;

pub struct Slice {
    /// The first and the second moment.
    pub moments: [Tensor<1>; 2],
    /// `[chunks, 1]`: each chunk's multiple of the learning rate.
    rates: Tensor<2>,
    /// `[chunks, 1]`: the same where weight decay applies, else 0.
    decays: Tensor<2>,
}

/// What one update has in common for all slices.
pub struct Update<'a> {
    pub config: &'a OptimizerConfig,
    pub lr: f64,
    /// Updates so far, this one included.
    pub count: u64,
    /// What clipping multiplies the gradient by.
    pub scale: f64,
}

impl Slice {
    /// `chunks` has each chunk's multiple of the learning rate, and whether it decays.
    pub fn new(chunks: &[(f32, bool)], device: &Device) -> Self {
        let column = |values: Vec<f32>| tensor(values, [chunks.len(), 1], device);
        Self {
            moments: [(); 2].map(|()| Tensor::zeros([chunks.len() * CHUNK], device)),
            rates: column(chunks.iter().map(|&(rate, _)| rate).collect()),
            decays: column(chunks.iter().map(|&(rate, decays)| if decays { rate } else { 0.0 }).collect()),
        }
    }

    /// Returns the slice with its new moments, and the new weights.
    pub fn update(self, weights: Tensor<1>, gradient: Tensor<1>, update: &Update) -> (Self, Tensor<1>) {
        let OptimizerConfig { betas: [beta1, beta2], eps, weight_decay, .. } = *update.config;
        let [first, second] = self.moments;
        let gradient = gradient * update.scale;
        let first = first * beta1 + gradient.clone() * (1.0 - beta1);
        let second = second * beta2 + gradient.square() * (1.0 - beta2);

        let [unbias1, unbias2] = [beta1, beta2].map(|beta| 1.0 / (1.0 - libm::pow(beta, update.count as f64)));
        let direction = first.clone() / (second.clone().sqrt() * unbias2.sqrt() + eps);
        let kept = self.decays.clone() * (-update.lr * weight_decay) + 1.0;
        let weights = by_chunk(weights) * kept - by_chunk(direction) * (self.rates.clone() * (update.lr * unbias1));
        (Self { moments: [first, second], ..self }, weights.flatten(0, 1))
    }
}

/// The sum of squares of each chunk. A library's reduction picks its order from the tensor's size or alignment, which
/// depend on the number of ranks; adding halves has one order.
pub fn chunk_squares(gradient: Tensor<1>) -> Tensor<1> {
    let mut sums = by_chunk(gradient).square();
    while let half @ 1.. = sums.dims()[1] / 2 {
        sums = sums.clone().narrow(1, 0, half) + sums.narrow(1, half, half);
    }
    sums.flatten(0, 1)
}

fn by_chunk(flat: Tensor<1>) -> Tensor<2> {
    let [elements] = flat.dims();
    flat.reshape([elements / CHUNK, CHUNK])
}
