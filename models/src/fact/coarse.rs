//! The coarse stage: a transformer over `[prefix] K × [observation, state, action, future state]`.

use std::cell::OnceCell;

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::inputs::{actions, futures};
use super::tokens::{Patterns, Tokens};
use super::{FactConfig, Observation};
use crate::kernels::{Modulation, Runs};
use crate::layers::{Attention, LayerNorm, Linear, Mlp, TauEmbedding};
use crate::ops::{self, rows, split};
use crate::parameters::{Init, Param, Scope};
use crate::{Weights, tensor};

pub struct Coarse {
    config: FactConfig,
    task: Param<1>,
    slot_embed: Param<2>,
    block_embed: Param<2>,
    type_embed: Param<2>,
    text_in: Option<(LayerNorm, Linear)>,
    obs_in: Linear,
    state_in: Mlp,
    action_in: Linear,
    future_in: Linear,
    tau_in: TauEmbedding,
    modulation: Linear,
    layers: Vec<Layer>,
    final_modulation: Linear,
    action_out: Linear,
    future_out: Linear,
}

/// What stays the same along a flow.
pub struct Context {
    pub tokens: Tokens,
    patterns: Patterns,
    /// The rows of the prefixes, the observations and the states.
    clean: Tensor<2>,
    /// `[1, K, H, d]`, of the actions and of the future states.
    positions: [Tensor<4>; 2],
    /// The first layer's queries, keys and values for the clean rows, which have not met the flow by then.
    first_projection: OnceCell<Tensor<2>>,
}

/// What a pass is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Velocity,
    /// The last layer's output for all tokens as well.
    Memory,
}

impl Coarse {
    pub fn new(mut scope: Scope, config: &FactConfig) -> Self {
        let FactConfig { dim, width, text_dim, .. } = *config;
        Self {
            config: config.clone(),
            task: scope.embedding("task", [dim]),
            slot_embed: scope.embedding("slot_embed", [config.block_tokens(), dim]),
            block_embed: scope.embedding("block_embed", [config.blocks, dim]),
            type_embed: scope.embedding("type_embed", [4, dim]),
            text_in: config.use_text.then(|| {
                (LayerNorm::new(scope.child("text_norm"), text_dim), Linear::new(scope.child("text_in"), text_dim, dim))
            }),
            obs_in: Linear::new(scope.child("obs_in"), 4 * config.latent[0], dim),
            state_in: Mlp::new(scope.child("state_in"), width, dim, dim),
            action_in: Linear::new(scope.child("action_in"), width, dim),
            future_in: Linear::new(scope.child("future_in"), width, dim),
            tau_in: TauEmbedding::new(scope.child("tau_in"), dim),
            modulation: Linear::zeroed(scope.child("modulation"), dim, 6 * dim),
            layers: (0..config.layers).map(|i| Layer::new(scope.child(&format!("layers.{i}")), config)).collect(),
            final_modulation: Linear::zeroed(scope.child("final_modulation"), dim, 2 * dim),
            action_out: Linear::zeroed(scope.child("action_out"), dim, width),
            future_out: Linear::zeroed(scope.child("future_out"), dim, width),
        }
    }

    pub fn context(&self, w: &Weights, observation: &Observation) -> Context {
        let ([samples, blocks, _], dim) = (observation.state.dims(), self.config.dim);
        let block = w.get(self.block_embed).narrow(0, 0, blocks).reshape([1, blocks, 1, dim]);
        let (mut kind, mut first) = (0, 0);
        let [seen_at, state_at, action_at, future_at] = self.config.segments().map(|count| {
            let position = w.get(self.slot_embed).narrow(0, first, count) + w.get(self.type_embed).narrow(0, kind, 1);
            (kind, first) = (kind + 1, first + count);
            position.unsqueeze() + block.clone()
        });
        let seen = self.obs_in.forward(w, patches(observation.latent.clone())) + seen_at;
        let state = observation.state.clone() * observation.state_mask.clone().unsqueeze_dim(1);
        let state = self.state_in.forward(w, state.unsqueeze_dim(2)) + state_at;

        let (mut prefix, mut real) = (w.get(self.task).reshape([1, 1, dim]).expand([samples, 1, dim]), None);
        if let Some((norm, linear)) = &self.text_in {
            let text = observation.text.as_ref().expect("a model with a text prefix is given text");
            let words = linear.forward(w, norm.forward(w, rows(text.tokens.clone())));
            prefix = Tensor::cat(vec![prefix, words.reshape([samples, self.config.text_len, dim])], 1);
            real = Some(Tensor::cat(vec![Tensor::ones([samples, 1], &w.device()), text.mask.clone()], 1).flatten(0, 1));
        }
        let tokens = Tokens::new(&self.config, samples, blocks, real);
        Context {
            patterns: tokens.coarse(),
            tokens,
            clean: Tensor::cat(vec![rows(prefix), rows(seen), rows(state)], 0),
            positions: [action_at, future_at],
            first_projection: OnceCell::new(),
        }
    }

    /// The velocity `[B, K, 2, H, W]` of `flow` at noise levels `tau` `[B, K]`, and the last layer's rows.
    pub fn forward(
        &self,
        w: &Weights,
        context: &Context,
        flow: Tensor<5>,
        tau: Tensor<2>,
        wanted: Wanted,
    ) -> (Tensor<5>, Tensor<2>) {
        let [samples, blocks, _, horizon, width] = flow.dims();
        let [action_at, future_at] = context.positions.clone();
        let action = self.action_in.forward(w, actions(flow.clone())) + action_at;
        let future = self.future_in.forward(w, futures(flow)) + future_at;
        let mut x = Tensor::cat(vec![context.clean.clone(), rows(action), rows(future)], 0);

        // Modulation is computed for each noise level, not for each token: 0 for the clean ones, then each block's.
        let levels = Tensor::cat(vec![Tensor::zeros([1], &tau.device()), tau.flatten(0, 1)], 0);
        let condition = silu(self.tau_in.forward(w, levels));
        let shared = self.around_one(self.modulation.forward(w, condition.clone()));
        let runs = Runs { head: context.clean.dims()[0], length: horizon };
        for (index, layer) in self.layers.iter().enumerate() {
            w.anchor(&x);
            let role = match index {
                _ if index + 1 == self.layers.len() && wanted == Wanted::Velocity => Role::NoisyOnly,
                0 if !w.is_tracked() => Role::First(&context.first_projection),
                _ => Role::Whole,
            };
            x = layer.forward(w, x, shared.clone(), runs, &context.patterns, role);
        }
        w.anchor(&x);

        let half = samples * blocks * horizon;
        let noisy = if wanted == Wanted::Memory { split(x.clone(), runs.head).1 } else { x.clone() };
        let table = self.around_one(self.final_modulation.forward(w, condition));
        let last = Modulation { table, part: 0, runs: Runs { head: 0, ..runs } };
        let (action, future) = split(ops::norm(noisy, last, self.action_out.dtype(w)), half);
        let halves = [self.action_out.forward(w, action), self.future_out.forward(w, future)];
        (Tensor::cat(halves.map(|half| half.reshape([samples, blocks, 1, horizon, width])).into(), 2), x)
    }

    /// Adds 1 to the scales among a table's shifts, scales and gates.
    fn around_one(&self, table: Tensor<2>) -> Tensor<2> {
        let [_, width] = table.dims();
        let ones = (0..width).map(|column| f32::from(column / self.config.dim % 3 == 1));
        table.clone() + tensor(ones.collect(), [1, width], &ops::constant(&table).device())
    }
}

/// `[B, K, C, h, w]` as 2×2 patches in row-major order, `[B, K, h·w/4, 4C]`, with feature `4c + 2dy + dx`.
fn patches(latent: Tensor<5>) -> Tensor<4> {
    let [samples, blocks, channels, height, width] = latent.dims();
    latent.reshape([samples * blocks, channels, height / 2, 2, width / 2, 2]).permute([0, 2, 4, 1, 3, 5]).reshape([
        samples,
        blocks,
        height * width / 4,
        4 * channels,
    ])
}

/// Parts of a layer's modulation. Each shift is followed by a scale.
const ATTENTION_SHIFT: usize = 0;
const ATTENTION_GATE: usize = 2;
const MLP_SHIFT: usize = 3;
const MLP_GATE: usize = 5;

/// What a layer can leave out.
enum Role<'a> {
    Whole,
    /// The projection of the clean rows, once it is known.
    First(&'a OnceCell<Tensor<2>>),
    /// The clean rows' queries and outputs, which nothing reads.
    NoisyOnly,
}

/// Attention and an MLP, each under adaLN-zero.
struct Layer {
    modulation: Param<1>,
    attention: Attention,
    mlp: Mlp,
}

impl Layer {
    fn new(mut scope: Scope, config: &FactConfig) -> Self {
        Self {
            modulation: scope.plain("modulation", [6 * config.dim], Init::Constant(0.0)),
            attention: Attention::new(scope.child("attn"), config.dim, config.heads),
            mlp: Mlp::new(scope.child("mlp"), config.dim, config.ffn, config.dim),
        }
    }

    fn forward(
        &self,
        w: &Weights,
        x: Tensor<2>,
        shared: Tensor<2>,
        all: Runs,
        patterns: &Patterns,
        role: Role,
    ) -> Tensor<2> {
        let (table, compute) = (shared + w.get(self.modulation).unsqueeze(), self.attention.dtype(w));
        let by = |part, runs| Modulation { table: table.clone(), part, runs };
        let (noisy_runs, attention) = (Runs { head: 0, ..all }, &self.attention);
        let norm = |x, runs| ops::norm(x, by(ATTENTION_SHIFT, runs), compute);

        let (x, runs, mixed) = match role {
            Role::Whole => {
                (x.clone(), all, attention.forward(w, attention.asking(w, norm(x, all)), None, &patterns.all))
            }
            Role::First(known) => {
                let (clean, noisy) = split(x.clone(), all.head);
                let clean = known.get_or_init(|| attention.asking(w, norm(clean, all))).clone();
                let own = Tensor::cat(vec![clean, attention.asking(w, norm(noisy, noisy_runs))], 0);
                (x, all, attention.forward(w, own, None, &patterns.all))
            }
            Role::NoisyOnly => {
                let (clean, noisy) = split(x, all.head);
                let memory = attention.memory(w, norm(clean, all));
                let own = attention.asking(w, norm(noisy.clone(), noisy_runs));
                (noisy, noisy_runs, attention.forward(w, own, Some(memory), &patterns.noisy))
            }
        };
        let x = ops::gated_add(x, mixed, by(ATTENTION_GATE, runs));
        let y = self.mlp.unwidened(w, ops::norm(x.clone(), by(MLP_SHIFT, runs), compute));
        ops::gated_add(x, y, by(MLP_GATE, runs))
    }
}
