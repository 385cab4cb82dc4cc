//! The coarse stage: a transformer over `[prefix] K × [observation, state, action, future state]`.

use burn::tensor::activation::silu;
use burn::tensor::{Device, Int, Tensor, TensorData};

use super::inputs::{actions, futures};
use super::{FactConfig, Observation};
use crate::layers::{Attention, LayerNorm, Linear, Mlp, TauEmbedding};
use crate::ops::{Choice, HIDDEN, layer_norm};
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
    /// `[B, P, d]`
    prefix: Tensor<3>,
    /// `[B, K, observation and state tokens, d]`
    clean: Tensor<4>,
    /// `[1, K, block tokens, d]`
    position: Tensor<4>,
    /// Each token's noise level: 0 for τ = 0, or 1 + k for block k's τ.
    level: Choice,
    /// `[B or 1, 1, T, T]`
    pub mask: Tensor<4>,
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
        let ([samples, blocks, _], dim, device) = (observation.state.dims(), self.config.dim, w.device());
        let state =
            self.state_in.forward(w, observation.state.clone() * observation.state_mask.clone().unsqueeze_dim(1));
        let seen = self.obs_in.forward(w, patches(observation.latent.clone()));

        let kinds = self.kinds().map(|kind| kind as i32).collect();
        let position = w.get(self.slot_embed) + choice(kinds, 4, &device).of(w.get(self.type_embed));
        let block = w.get(self.block_embed).narrow(0, 0, blocks).reshape([1, blocks, 1, dim]);

        let mut prefix = w.get(self.task).reshape([1, 1, dim]).expand([samples, 1, dim]);
        let mut mask = self.block_causal_mask(blocks, &device);
        if let Some((norm, linear)) = &self.text_in {
            let text = observation.text.as_ref().expect("a model with a text prefix is given text");
            prefix = Tensor::cat(vec![prefix, linear.forward(w, norm.forward(w, text.tokens.clone()))], 1);
            let open = |keys: usize| Tensor::zeros([samples, keys], &device);
            let padding = (-text.mask.clone() + 1.0) * HIDDEN;
            let keys = Tensor::cat(vec![open(1), padding, open(blocks * self.config.block_tokens())], 1);
            mask = mask + keys.unsqueeze_dims(&[1, 2]);
        }
        Context {
            prefix,
            clean: Tensor::cat(vec![seen, state.unsqueeze_dim(2)], 2),
            position: position.unsqueeze() + block,
            level: self.levels(blocks, &device),
            mask,
        }
    }

    /// The velocity `[B, K, 2, H, W]` of `flow` at noise levels `tau` `[B, K]`, and the last layer's `[B, T, d]`.
    pub fn forward(&self, w: &Weights, context: &Context, flow: Tensor<5>, tau: Tensor<2>) -> (Tensor<5>, Tensor<3>) {
        let ([samples, blocks], FactConfig { dim, horizon, .. }) = (tau.dims(), &self.config);
        let (dim, horizon, tokens) = (*dim, *horizon, self.config.block_tokens());
        let action = self.action_in.forward(w, actions(flow.clone()));
        let future = self.future_in.forward(w, futures(flow));
        let x = Tensor::cat(vec![context.clean.clone(), action, future], 2) + context.position.clone();
        let mut x = Tensor::cat(vec![context.prefix.clone(), x.reshape([samples, blocks * tokens, dim])], 1);

        // A sample has only K + 1 distinct noise levels, so modulation is computed for those and then looked up.
        let levels = Tensor::cat(vec![Tensor::zeros([samples, 1], &tau.device()), tau], 1);
        let condition = silu(self.tau_in.forward(w, levels));
        let shared = self.modulation.forward(w, condition.clone());
        for layer in &self.layers {
            w.anchor(&x);
            x = layer.forward(w, x, shared.clone(), context);
        }
        w.anchor(&x);

        let by_block = x.clone().narrow(1, self.config.prefix_tokens(), blocks * tokens);
        let noisy = by_block.reshape([samples, blocks, tokens, dim]).narrow(2, tokens - 2 * horizon, 2 * horizon);
        let last: Tensor<4> = self.final_modulation.forward(w, condition.narrow(1, 1, blocks)).unsqueeze_dim(2);
        let noisy = layer_norm(noisy) * (last.clone().narrow(3, dim, dim) + 1.0) + last.narrow(3, 0, dim);
        let action = self.action_out.forward(w, noisy.clone().narrow(2, 0, horizon));
        let future = self.future_out.forward(w, noisy.narrow(2, horizon, horizon));
        (Tensor::stack(vec![action, future], 2), x)
    }

    /// For each token of a block, the index of its segment.
    fn kinds(&self) -> impl Iterator<Item = usize> {
        self.config.segments().into_iter().enumerate().flat_map(|(kind, count)| std::iter::repeat_n(kind, count))
    }

    fn levels(&self, blocks: usize, device: &Device) -> Choice {
        let mut levels = vec![0; self.config.prefix_tokens()];
        for block in 1..=blocks as i32 {
            levels.extend(self.kinds().map(|kind| if kind < 2 { 0 } else { block }));
        }
        choice(levels, blocks + 1, device)
    }

    /// Everything sees the prefix. The prefix sees no block, or it would carry later blocks back to earlier ones.
    fn block_causal_mask(&self, blocks: usize, device: &Device) -> Tensor<4> {
        let mut block_of = vec![None; self.config.prefix_tokens()];
        block_of.extend((0..blocks).flat_map(|block| std::iter::repeat_n(Some(block), self.config.block_tokens())));
        let score = |query: Option<usize>, key: Option<usize>| match (query, key) {
            (_, None) => 0.0,
            (Some(query), Some(key)) if key <= query && query - key <= self.config.window => 0.0,
            _ => HIDDEN,
        };
        let scores = block_of.iter().flat_map(|&query| block_of.iter().map(move |&key| score(query, key)));
        tensor(scores.collect(), [1, 1, block_of.len(), block_of.len()], device)
    }
}

fn choice(index: Vec<i32>, rows: usize, device: &Device) -> Choice {
    let shape = [index.len()];
    Choice::new(Tensor::<1, Int>::from_data(TensorData::new(index, shape), device), rows)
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

    fn forward(&self, w: &Weights, x: Tensor<3>, shared: Tensor<3>, context: &Context) -> Tensor<3> {
        let (modulation, [_, _, dim]) = (shared + w.get(self.modulation).unsqueeze(), x.dims());
        let [shift1, scale1, gate1, shift2, scale2, gate2] =
            std::array::from_fn(|part| modulation.clone().narrow(2, part * dim, dim));
        let per_token = |by_level| context.level.of_each(by_level);

        let h = layer_norm(x.clone()) * per_token(scale1 + 1.0) + per_token(shift1);
        let keys = self.attention.keys(w, h.clone());
        let x = self.attention.forward(w, h, keys, context.mask.clone()) * per_token(gate1) + x;
        let h = layer_norm(x.clone()) * per_token(scale2 + 1.0) + per_token(shift2);
        self.mlp.forward(w, h) * per_token(gate2) + x
    }
}
