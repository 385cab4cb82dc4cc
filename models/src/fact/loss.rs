//! The training objective and its gradient.

use burn::tensor::Tensor;

use super::coarse::Wanted;
use super::force::Force;
use super::inputs::{actions, futures};
use super::{Batch, Fact, ForceBatch};
use crate::ops::constant;
use crate::{GradientSink, Weights};

/// The columns of [`Losses::terms`]. The five after the total are unweighted.
pub const LOSS_TERMS: [&str; 6] = ["total", "action", "state", "force", "vq", "commitment"];

pub struct Losses {
    /// `[B, 6]`. Each is a mean within its own sample, so that any split of a batch adds up to the same objective.
    /// Without a force stage the last three are zero.
    pub terms: Tensor<2>,
    /// `[codes]`: how often each tactile code was chosen in real blocks.
    pub usage: Option<Tensor<1>>,
}

impl Fact {
    /// Sends `sink` the gradient of `scale` times the sum of the samples' totals.
    pub fn backward(&self, weights: &Weights, batch: &Batch, scale: f64, sink: &GradientSink) -> Losses {
        let coarse = self.stage_backward(0, weights, batch, scale, sink);
        let Some(force) = self.force.as_ref().map(|_| self.stage_backward(1, weights, batch, scale, sink)) else {
            return coarse;
        };
        Losses { terms: coarse.terms + force.terms, usage: force.usage }
    }

    /// The part of that which belongs to one of [`Fact::stages`].
    ///
    /// No gradient crosses between the stages. So the coarse stage's activations are freed, and its gradients can
    /// travel, while the rollout runs.
    pub fn stage_backward(
        &self,
        stage: usize,
        weights: &Weights,
        batch: &Batch,
        scale: f64,
        sink: &GradientSink,
    ) -> Losses {
        let (total, losses) = self.stage_losses(stage, weights, &weights.tracked(sink), batch);
        (total.sum_dim(0) * scale).backward();
        losses
    }

    /// [`Losses::terms`] alone, with no backward pass.
    pub fn losses(&self, weights: &Weights, batch: &Batch) -> Tensor<2> {
        let terms = |stage| self.stage_losses(stage, weights, weights, batch).1.terms;
        if self.force.is_some() { terms(0) + terms(1) } else { terms(0) }
    }

    /// With the samples' totals, `[B, 1]`, from which gradients reach `tracked`.
    fn stage_losses(&self, stage: usize, weights: &Weights, tracked: &Weights, batch: &Batch) -> (Tensor<2>, Losses) {
        let [samples, _] = batch.tau.dims();
        let zeros = |terms| Tensor::zeros([samples, terms], &weights.device());
        let (total, terms, usage) = match self.force.as_ref().filter(|_| stage > 0) {
            None => {
                let [action, state] = self.coarse_terms(tracked, batch);
                (action.clone() + state.clone(), vec![action, state, zeros(3)], None)
            }
            Some(force) => {
                let inputs = batch.force.as_ref().expect("a model with a force stage is given touch");
                let ([flow, vq, commitment], usage) = self.force_terms(force, weights, tracked, batch, inputs);
                let total = flow.clone() + vq.clone() + commitment.clone() * self.config.commitment;
                (total, vec![zeros(2), flow, vq, commitment], Some(usage))
            }
        };
        let terms = Tensor::cat([&total].into_iter().chain(&terms).map(constant).collect(), 1);
        (total, Losses { terms, usage })
    }

    fn coarse_terms(&self, w: &Weights, batch: &Batch) -> [Tensor<2>; 2] {
        let columns = batch.observation.flow_mask();
        let velocity = batch.noise.clone() - batch.target.clone();
        let flow =
            (batch.target.clone() + velocity.clone() * batch.tau.clone().unsqueeze_dims(&[2, 3, 4])) * columns.clone();
        let (predicted, _) = self.coarse.forward(
            w,
            &self.coarse.context(w, &batch.observation),
            flow,
            batch.tau.clone(),
            Wanted::Velocity,
        );
        let error = (predicted - velocity).square();
        [actions, futures].map(|half| sample_mean(half(error.clone()), real_blocks(batch) * half(columns.clone())))
    }

    fn force_terms(
        &self,
        force: &Force,
        frozen: &Weights,
        w: &Weights,
        batch: &Batch,
        inputs: &ForceBatch,
    ) -> ([Tensor<2>; 3], Tensor<1>) {
        // The memory comes from a rollout: one made from the noised label would show the force stage the answer.
        let plan = self.rollout(frozen, &batch.observation, inputs.memory_noise.clone(), self.config.memory_steps);
        let memory = force.remember(w, plan.hidden, &plan.context.tokens);

        let quantised = force.vq.forward(w, inputs.tactile.clone());
        let (encoding, code) = (quantised.encoding, quantised.code);
        let straight_through = encoding.clone() + (constant(&code) - constant(&encoding));
        let touch =
            force.touch(w, inputs.tactile.clone(), straight_through) * inputs.keep.clone().unsqueeze_dims(&[2, 3]);

        let (action, columns) = (actions(batch.target.clone()), actions(batch.observation.flow_mask()));
        let velocity = inputs.noise.clone() - action.clone();
        let noisy = (action + velocity.clone() * inputs.tau.clone().unsqueeze_dims(&[2, 3])) * columns.clone();
        let predicted = force.forward(w, &memory, touch, inputs.refinement.clone(), noisy, inputs.tau.clone());

        let (real, [samples, blocks, fingers, _]) = (real_blocks(batch), code.dims());
        let terms = [
            sample_mean((predicted - velocity).square(), real.clone() * columns),
            sample_mean((code.clone() - constant(&encoding)).square(), real.clone()),
            sample_mean((encoding - constant(&code)).square(), real.clone()),
        ];
        let real_fingers = real.expand([samples, blocks, fingers, 1]).reshape([samples * blocks * fingers]);
        (terms, quantised.choice.counts(real_fingers))
    }
}

/// `[B, K, 1, 1]`
fn real_blocks(batch: &Batch) -> Tensor<4> {
    batch.block_mask.clone().unsqueeze_dims(&[2, 3])
}

/// `[B, 1]`: each sample's mean over the entries where the broadcast `mask` is 1.
fn sample_mean(values: Tensor<4>, mask: Tensor<4>) -> Tensor<2> {
    let mask: Tensor<2> = mask.expand(values.dims()).flatten(1, 3);
    (values.flatten(1, 3) * mask.clone()).sum_dim(1) / mask.sum_dim(1).clamp_min(1.0)
}
