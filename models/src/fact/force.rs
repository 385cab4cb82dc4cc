//! The force stage: finishes the actions' flow from touch and the coarse stage's memory. Always f32.

use burn::tensor::{Int, Tensor};

use super::FactConfig;
use super::vq::TactileVq;
use crate::layers::{Attention, Keys, LayerNorm, Linear, Mlp, TauEmbedding};
use crate::ops::{Choice, HIDDEN, layer_norm};
use crate::parameters::{Param, Scope};
use crate::{Weights, tensor};

pub struct Force {
    config: FactConfig,
    slot_embed: Param<2>,
    offset_embed: Param<2>,
    pub vq: TactileVq,
    history_in: Linear,
    wrench_in: Mlp,
    action_in: Mlp,
    tau_in: TauEmbedding,
    memory_in: Linear,
    layers: Vec<Layer>,
    norm: LayerNorm,
    out: Linear,
}

/// The coarse stage's memory as each layer reads it. It is never updated, so all Euler steps and refinements share it.
pub struct Memory {
    keys: Vec<Keys>,
    /// `[B or 1, 1, N, T + N]`, for the N tokens of all blocks.
    mask: Tensor<4>,
}

impl Force {
    pub fn new(mut scope: Scope, config: &FactConfig) -> Self {
        let dim = config.force_dim;
        Self {
            config: config.clone(),
            slot_embed: scope.embedding("slot_embed", [config.force_tokens(), dim]),
            offset_embed: scope.embedding("offset_embed", [config.offsets().len(), dim]),
            vq: TactileVq::new(scope.child("vq"), config),
            history_in: Linear::new(scope.child("history_in"), config.code_dim, dim),
            wrench_in: Mlp::new(scope.child("wrench_in"), config.tactile_channels, dim, dim),
            action_in: Mlp::new(scope.child("action_in"), config.width, dim, dim),
            tau_in: TauEmbedding::new(scope.child("tau_in"), dim),
            memory_in: Linear::new(scope.child("memory_in"), config.dim, dim),
            layers: (0..config.force_layers).map(|i| Layer::new(scope.child(&format!("layers.{i}")), config)).collect(),
            norm: LayerNorm::new(scope.child("norm"), dim),
            out: Linear::zeroed(scope.child("out"), dim, config.width),
        }
    }

    /// `hidden` is the coarse stage's `[B, T, d]`. A block reads what it saw under `coarse_mask`, and its own tokens.
    pub fn remember(&self, w: &Weights, hidden: Tensor<3>, coarse_mask: Tensor<4>) -> Memory {
        let ([masks, _, _, coarse], tokens) = (coarse_mask.dims(), self.config.force_tokens());
        let (prefix, block_tokens) = (self.config.prefix_tokens(), self.config.block_tokens());
        let blocks = (coarse - prefix) / block_tokens;
        let seen_by = |block: usize| {
            coarse_mask.clone().narrow(2, prefix + block * block_tokens, 1).expand([masks, 1, tokens, coarse])
        };
        let seen = Tensor::cat((0..blocks).map(seen_by).collect(), 2);
        let all = blocks * tokens;
        let own = (0..all * all).map(|i| if i / all / tokens == i % all / tokens { 0.0 } else { HIDDEN });
        let own = tensor(own.collect(), [1, 1, all, all], &w.device()).expand([masks, 1, all, all]);

        let memory = self.memory_in.forward(w, layer_norm(hidden));
        let keys = self.layers.iter().map(|layer| layer.attention.keys(w, layer.norm1.forward(w, memory.clone())));
        Memory { keys: keys.collect(), mask: Tensor::cat(vec![seen, own], 3) }
    }

    /// `[B, K, 2 · fingers, f]`: each finger's newest reading, then the code of its history.
    pub fn touch(&self, w: &Weights, tactile: Tensor<5>, code: Tensor<4>) -> Tensor<4> {
        let newest = tactile.narrow(2, self.config.tactile_frames - 1, 1).squeeze_dim(2);
        Tensor::cat(vec![self.wrench_in.forward(w, newest), self.history_in.forward(w, code)], 2)
    }

    /// The velocity of `action` `[B, K, H, W]` at `tau` `[B, K]`. `refinement` `[B · K]` numbers each block's offset.
    pub fn forward(
        &self,
        w: &Weights,
        memory: &Memory,
        touch: Tensor<4>,
        refinement: Tensor<1, Int>,
        action: Tensor<4>,
        tau: Tensor<2>,
    ) -> Tensor<4> {
        let ([samples, blocks], dim, tokens) = (tau.dims(), self.config.force_dim, self.config.force_tokens());
        let offset = Choice::new(refinement, self.offset_embed.shape[0]).of(w.get(self.offset_embed));
        let condition = self.tau_in.forward(w, tau) + offset.reshape([samples, blocks, dim]);
        let x = Tensor::cat(vec![self.action_in.forward(w, action), touch], 2);
        let x = x + w.get(self.slot_embed).unsqueeze() + condition.unsqueeze_dim(2);
        let mut x = x.reshape([samples, blocks * tokens, dim]);
        for (layer, keys) in self.layers.iter().zip(&memory.keys) {
            w.anchor(&x);
            x = layer.forward(w, x, keys.clone(), memory.mask.clone());
        }
        w.anchor(&x);
        let x = x.reshape([samples, blocks, tokens, dim]).narrow(2, 0, self.config.horizon);
        self.out.forward(w, self.norm.forward(w, x))
    }
}

/// A pre-norm layer whose attention also reads the memory.
struct Layer {
    norm1: LayerNorm,
    attention: Attention,
    norm2: LayerNorm,
    mlp: Mlp,
}

impl Layer {
    fn new(mut scope: Scope, config: &FactConfig) -> Self {
        let dim = config.force_dim;
        Self {
            norm1: LayerNorm::new(scope.child("norm1"), dim),
            attention: Attention::new(scope.child("attn"), dim, config.force_heads),
            norm2: LayerNorm::new(scope.child("norm2"), dim),
            mlp: Mlp::new(scope.child("mlp"), dim, config.force_ffn, dim),
        }
    }

    fn forward(&self, w: &Weights, x: Tensor<3>, memory: Keys, mask: Tensor<4>) -> Tensor<3> {
        let h = self.norm1.forward(w, x.clone());
        let keys = memory.followed_by(self.attention.keys(w, h.clone()));
        let x = self.attention.forward(w, h, keys, mask) + x;
        self.mlp.forward(w, self.norm2.forward(w, x.clone())) + x
    }
}
