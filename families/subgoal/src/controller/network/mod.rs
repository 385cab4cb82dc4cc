//! The subgoal-conditioned controller: an action head in the shape of GR00T N1.6's, trained by flow matching.
//! `docs/planner.md` describes it.
//!
//! Shapes: B samples, d the width. Rows are in order of sample.

mod dit;
mod fovea;
mod subgoal;
#[cfg(test)]
mod tests;

use burn::tensor::Tensor;
use burn::tensor::activation::{relu, silu};
use lockstep_nn::layers::Linear;
use lockstep_nn::ops::{cat_per_group, in_rows, rows};
use lockstep_nn::{Init, Param, Parameter, Scope, Weights, tensor};
use serde::{Deserialize, Serialize};
use validator::Validate;

use crate::nodes::OCTAVES;
use dit::Dit;
use subgoal::{Conditioning, Context};

/// The side of the crop around the target, in pixels.
pub const FOVEA: usize = 64;
/// Tokens that an instruction is padded or cut to.
pub const TEXT_TOKENS: usize = 64;
const SLOTS: usize = 81;
const HORIZON: usize = 16;
const COLUMNS: usize = 8;
/// The transformer's tokens: one for the state, and one for each action.
pub const TOKENS: usize = 1 + HORIZON;
const TIME_STEPS: f32 = 1000.0;

/// The controller's hyperparameters. The defaults are GR00T N1.6's shape, on Eagle's features.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
#[serde(deny_unknown_fields)]
pub struct ControllerConfig {
    /// The transformer's width.
    #[validate(range(min = 1, max = 8192))]
    pub dim: usize,
    /// The transformer's blocks.
    #[validate(range(min = 1, max = 128))]
    pub layers: usize,
    /// The transformer's attention heads.
    #[validate(range(min = 1, max = 256))]
    pub heads: usize,
    /// The hidden width of the state's encoder and of the actions' decoder.
    #[validate(range(min = 1, max = 32_768))]
    pub hidden: usize,
    /// The width of the image encoder's features.
    #[validate(range(min = 1, max = 16_384))]
    pub vision_dim: usize,
    /// The width of the text encoder's features.
    #[validate(range(min = 1, max = 16_384))]
    pub text_dim: usize,
    /// The width of the step, point and goal tokens.
    #[validate(range(min = 1, max = 8192))]
    pub memory_dim: usize,
    /// The heads of the attention to those tokens.
    #[validate(range(min = 1, max = 256))]
    pub memory_heads: usize,
    /// The dropout on each block's two branches.
    #[validate(range(min = 0.0, max = 0.9))]
    pub dropout: f64,
    /// In pixels: the deviation of the noise on a label's point in training.
    #[validate(range(min = 0.0, max = 64.0))]
    pub jitter: f64,
    /// Euler steps from noise to actions.
    #[validate(range(min = 1, max = 1000))]
    pub flow_steps: usize,
    /// What the network gives for noisy actions.
    #[serde(default)]
    pub predicts: PredictionType,
    /// The octaves of the point's Fourier features. With 0 the point token is made from the coordinates themselves.
    #[serde(default = "all_octaves")]
    #[validate(range(max = OCTAVES))]
    pub octaves: usize,
    /// Whether an MLP of the state, the point and the kind is added to every token and to the time's embedding.
    #[serde(default)]
    pub shortcut: bool,
    /// Sampling begins with this multiple of the training noise. Less gives more typical actions.
    #[serde(default = "one")]
    #[validate(range(min = 0.0, max = 10.0))]
    pub temperature: f64,
    /// Unless it is 0, errors beyond this count by their size and not by its square: the pseudo-Huber loss.
    #[serde(default)]
    #[validate(range(min = 0.0, max = 10.0))]
    pub huber_delta: f64,
}

/// What a controller's network gives for noisy actions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PredictionType {
    /// The actions less the noise, as in GR00T.
    #[default]
    Velocity,
    /// The clean actions. That spares a small network from passing the noise through all its layers.
    Actions,
}

fn all_octaves() -> usize {
    OCTAVES
}

fn one() -> f64 {
    1.0
}

impl ControllerConfig {
    /// The numbers that the point token is made from.
    pub(crate) fn point_inputs(&self) -> usize {
        (4 * self.octaves).max(2)
    }
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self {
            dim: 1536,
            layers: 32,
            heads: 32,
            hidden: 1024,
            vision_dim: 2048,
            text_dim: 2048,
            memory_dim: 256,
            memory_heads: 4,
            dropout: 0.2,
            jitter: 2.0,
            flow_steps: 4,
            predicts: PredictionType::Velocity,
            octaves: OCTAVES,
            shortcut: false,
            temperature: 1.0,
            huber_delta: 0.0,
        }
    }
}

/// What the robot sees, and its subgoal. Each is flat, and has one sample after another.
pub struct Situation<T> {
    /// The front camera's features, `[81, vision_dim]`.
    pub front: T,
    /// The wrist camera's features, `[81, vision_dim]`.
    pub wrist: T,
    /// The instruction's features, `[64, text_dim]`.
    pub text: T,
    /// 1 for each real token, `[64]`.
    pub text_mask: T,
    /// The robot's normalised state.
    pub state: T,
    /// The kind and the ordinal, both one-hot, and the mean of the phrase's tokens.
    pub step: T,
    /// 1 if the subgoal has a point. If it is 0, the next three are zeros.
    pub has_point: T,
    /// The point's Fourier features, or its coordinates.
    pub point: T,
    /// `[81]`: each slot's nearness to the point.
    pub mark: T,
    /// The crop around the point, `[64, 64, 3]`.
    pub fovea: T,
}

impl<T> Situation<T> {
    /// Takes the fields in their order.
    pub fn from_parts([front, wrist, text, text_mask, state, step, has_point, point, mark, fovea]: [T; 10]) -> Self {
        Situation { front, wrist, text, text_mask, state, step, has_point, point, mark, fovea }
    }

    /// The fields in their order.
    pub fn into_parts(self) -> [T; 10] {
        let Situation { front, wrist, text, text_mask, state, step, has_point, point, mark, fovea } = self;
        [front, wrist, text, text_mask, state, step, has_point, point, mark, fovea]
    }
}

/// The controller's network.
pub struct Controller {
    config: ControllerConfig,
    parameters: Vec<Parameter>,
    conditioning: Conditioning,
    state: [Linear; 2],
    action: [Linear; 3],
    positions: Param<2>,
    dit: Dit,
    decoder: [Linear; 2],
}

impl Controller {
    /// Declares the network's parameters.
    pub fn new(config: ControllerConfig) -> Self {
        let mut parameters = Vec::new();
        let &ControllerConfig { dim, hidden, .. } = &config;
        let conditioning = Conditioning::new(Scope::root(&mut parameters, "subgoal", true), &config);
        let layer = |scope: &mut Scope, (name, inputs, outputs)| Linear::new(scope.child(name), inputs, outputs);
        let mut scope = Scope::root(&mut parameters, "encoder", true);
        let state = [("state.0", COLUMNS, hidden), ("state.1", hidden, dim)].map(|one| layer(&mut scope, one));
        // Clean actions follow from the row far more than from its noise, so the row begins loud and the noise silent.
        let (noisy, spread) = match config.predicts {
            PredictionType::Velocity => (Linear::new(scope.child("action.0"), COLUMNS, dim), 0.02),
            PredictionType::Actions => (Linear::zeroed(scope.child("action.0"), COLUMNS, dim), 1.0),
        };
        let action = [noisy, layer(&mut scope, ("action.1", 2 * dim, dim)), layer(&mut scope, ("action.2", dim, dim))];
        let positions = scope.parameter("positions", [HORIZON, dim], Init::Normal(spread));
        let dit = Dit::new(Scope::root(&mut parameters, "dit", true), &config);
        let mut scope = Scope::root(&mut parameters, "decoder", false);
        let decoder = [("0", hidden, hidden), ("1", hidden, COLUMNS)].map(|one| layer(&mut scope, one));
        Self { config, parameters, conditioning, state, action, positions, dit, decoder }
    }

    /// The config that it was made from.
    pub fn config(&self) -> &ControllerConfig {
        &self.config
    }

    /// All parameters, in the order of their use.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Each sample's loss, `[B, 1]`. `flow` has the actions and the noise, both `[B, 16, 8]`, and the times `[B]`.
    /// `kept` is what dropout multiplies each block's two branches by: `[2 · layers, B, 17, d]`.
    pub fn losses(
        &self,
        w: &Weights,
        seen: Situation<Tensor<1>>,
        flow: [Tensor<1>; 3],
        kept: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let [actions, noise, time] = flow;
        let [actions, noise] = [actions, noise].map(|part| in_rows(part, HORIZON * COLUMNS));
        let time = in_rows(time, 1);
        let velocity = actions.clone() - noise.clone();
        let context = self.conditioning.forward(w, seen);
        let predicted = self.predict(w, &context, noise + velocity.clone() * time.clone(), time, kept);
        let wanted = match self.config.predicts {
            PredictionType::Velocity => velocity,
            PredictionType::Actions => actions,
        };
        let mut errors = (predicted - wanted).square();
        let delta = self.config.huber_delta;
        if delta > 0.0 {
            errors = (errors + delta * delta).sqrt() - delta;
        }
        errors.sum_dim(1) / (HORIZON * COLUMNS) as f32
    }

    /// From noise to normalised actions, both `[B, 16, 8]`.
    pub fn sample(&self, w: &Weights, seen: Situation<Tensor<1>>, noise: Tensor<1>) -> Tensor<2> {
        let context = self.conditioning.forward(w, seen);
        let steps = self.config.flow_steps;
        (0..steps).fold(in_rows(noise * self.config.temperature, HORIZON * COLUMNS), |flow, step| {
            let time = Tensor::full([flow.dims()[0], 1], step as f32 / steps as f32, &w.device());
            let predicted = self.predict(w, &context, flow.clone(), time, None);
            match self.config.predicts {
                PredictionType::Velocity => predicted / steps as f32 + flow,
                PredictionType::Actions => (predicted - flow.clone()) / (steps - step) as f32 + flow,
            }
        })
    }

    /// `[B · 3, memory_dim]`: the step, point and goal tokens.
    pub fn memory(&self, w: &Weights, seen: Situation<Tensor<1>>) -> Tensor<2> {
        self.conditioning.forward(w, seen).memory
    }

    /// What [`PredictionType`] names, for the noisy actions `[B, 16 · 8]` at the times `[B, 1]`.
    fn predict(
        &self,
        w: &Weights,
        context: &Context,
        flow: Tensor<2>,
        time: Tensor<2>,
        kept: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let [samples, _] = flow.dims();
        let dim = self.config.dim;
        let step = (time * TIME_STEPS).floor();
        let state = self.state[1].forward(w, relu(self.state[0].forward(w, context.state.clone())));
        let rate = |index: usize| libm::powf(10_000.0, -(index as f32) / (dim / 2) as f32);
        let angles = step.clone() * tensor((0..dim / 2).map(rate).collect(), [1, dim / 2], &w.device());
        let sinusoid =
            Tensor::cat(vec![angles.clone().sin(), angles.cos()], 1).unsqueeze_dim::<3>(1).repeat_dim(1, HORIZON);
        let actions =
            Tensor::cat(vec![self.action[0].forward(w, flow.reshape([samples, HORIZON, COLUMNS])), sinusoid], 2);
        let actions =
            self.action[2].forward(w, silu(self.action[1].forward(w, actions))) + w.get(self.positions).unsqueeze();

        let time = (step / TIME_STEPS).reshape([samples]);
        let x = self.dit.forward(w, cat_per_group([state, rows(actions)], samples), context, time, kept);
        let x = x.reshape([samples, TOKENS, self.config.hidden]).narrow(1, 1, HORIZON);
        self.decoder[1].forward(w, relu(self.decoder[0].forward(w, x))).reshape([samples, HORIZON * COLUMNS])
    }
}
