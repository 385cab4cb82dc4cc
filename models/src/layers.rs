//! Building blocks. Each works on the last dimension of its input.

use burn::tensor::activation::silu;
use burn::tensor::{Device, Tensor};

use crate::ops::{self, cast, widen};
use crate::parameters::{Init, Param, Scope};
use crate::{Weights, tensor};

pub struct Linear {
    weight: Param<2>,
    bias: Param<1>,
}

impl Linear {
    /// Xavier-uniform.
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::with(scope, inputs, outputs, Init::Uniform((6.0 / (inputs + outputs) as f32).sqrt()))
    }

    pub fn zeroed(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::with(scope, inputs, outputs, Init::Constant(0.0))
    }

    fn with(mut scope: Scope, inputs: usize, outputs: usize, init: Init) -> Self {
        let (weight, bias) = scope.linear(inputs, outputs, init);
        Self { weight, bias }
    }

    /// The result is f32.
    pub fn forward<const D: usize>(&self, w: &Weights, x: Tensor<D>) -> Tensor<D> {
        widen(self.unwidened(w, x))
    }

    fn unwidened<const D: usize>(&self, w: &Weights, x: Tensor<D>) -> Tensor<D> {
        ops::linear(x, w.get(self.weight), w.get(self.bias))
    }

    /// Third number `index` of the outputs. Slicing the weights costs less than slicing the activations.
    fn third(&self, w: &Weights, x: Tensor<3>, index: usize) -> Tensor<3> {
        let len = self.bias.shape[0] / 3;
        ops::linear(x, w.get(self.weight).narrow(0, index * len, len), w.get(self.bias).narrow(0, index * len, len))
    }
}

pub struct Mlp {
    fc1: Linear,
    fc2: Linear,
}

impl Mlp {
    pub fn new(mut scope: Scope, inputs: usize, hidden: usize, outputs: usize) -> Self {
        let fc1 = Linear::new(scope.child("fc1"), inputs, hidden);
        Self { fc1, fc2: Linear::new(scope.child("fc2"), hidden, outputs) }
    }

    pub fn forward<const D: usize>(&self, w: &Weights, x: Tensor<D>) -> Tensor<D> {
        self.fc2.forward(w, ops::gelu(self.fc1.unwidened(w, x)))
    }
}

pub struct LayerNorm {
    gain: Param<1>,
    bias: Param<1>,
}

impl LayerNorm {
    pub fn new(mut scope: Scope, dim: usize) -> Self {
        let gain = scope.plain("weight", [dim], Init::Constant(1.0));
        Self { gain, bias: scope.plain("bias", [dim], Init::Constant(0.0)) }
    }

    pub fn forward<const D: usize>(&self, w: &Weights, x: Tensor<D>) -> Tensor<D> {
        ops::layer_norm(x) * w.get(self.gain).unsqueeze() + w.get(self.bias).unsqueeze()
    }
}

/// Sinusoids of the noise level, through an MLP.
pub struct TauEmbedding(Mlp);

impl TauEmbedding {
    const RATES: usize = 128;

    pub fn new(scope: Scope, dim: usize) -> Self {
        Self(Mlp::new(scope, 2 * Self::RATES, dim, dim))
    }

    /// From `[B, N]` to `[B, N, dim]`.
    pub fn forward(&self, w: &Weights, tau: Tensor<2>) -> Tensor<3> {
        let rates = Self::rates(&tau.device());
        let angle = tau.unsqueeze_dim(2) * rates;
        let features = Tensor::cat(vec![angle.clone().cos(), angle.sin()], 2);
        self.0.fc2.forward(w, silu(self.0.fc1.forward(w, features)))
    }

    fn rates(device: &Device) -> Tensor<3> {
        let rate = |i| (1000.0 * 10000f64.powf(-(i as f64) / Self::RATES as f64)) as f32;
        tensor((0..Self::RATES).map(rate).collect(), [1, 1, Self::RATES], device)
    }
}

/// Multi-head attention with RMSNorm on each head's queries and keys.
pub struct Attention {
    qkv: Linear,
    out: Linear,
    q_gain: Param<1>,
    k_gain: Param<1>,
    heads: usize,
}

/// Keys and values, each `[B, heads, tokens, head width]`.
#[derive(Clone)]
pub struct Keys {
    k: Tensor<4>,
    v: Tensor<4>,
}

impl Keys {
    pub fn followed_by(self, other: Keys) -> Keys {
        Keys { k: Tensor::cat(vec![self.k, other.k], 2), v: Tensor::cat(vec![self.v, other.v], 2) }
    }
}

impl Attention {
    pub fn new(mut scope: Scope, dim: usize, heads: usize) -> Self {
        Self {
            qkv: Linear::new(scope.child("qkv"), dim, 3 * dim),
            out: Linear::new(scope.child("out"), dim, dim),
            q_gain: scope.plain("q_gain", [dim / heads], Init::Constant(1.0)),
            k_gain: scope.plain("k_gain", [dim / heads], Init::Constant(1.0)),
            heads,
        }
    }

    /// What the tokens `x`, `[B, tokens, dim]`, offer to queries.
    pub fn keys(&self, w: &Weights, x: Tensor<3>) -> Keys {
        let v = self.split(self.qkv.third(w, x.clone(), 2));
        let k = ops::rms_norm(self.split(self.qkv.third(w, x, 1))) * w.get(self.k_gain).unsqueeze();
        Keys { k: cast(k, v.dtype()).swap_dims(1, 2), v: v.swap_dims(1, 2) }
    }

    /// `mask` is `[B or 1, 1, tokens, keys]`.
    pub fn forward(&self, w: &Weights, x: Tensor<3>, keys: Keys, mask: Tensor<4>) -> Tensor<3> {
        let shape = x.dims();
        let gain = w.get(self.q_gain) * (self.q_gain.shape[0] as f32).powf(-0.5);
        let q = ops::rms_norm(self.split(self.qkv.third(w, x, 0))) * gain.unsqueeze();
        let mixed = ops::attention(cast(q, keys.v.dtype()).swap_dims(1, 2), keys.k, keys.v, mask);
        self.out.forward(w, mixed.swap_dims(1, 2).reshape(shape))
    }

    fn split(&self, x: Tensor<3>) -> Tensor<4> {
        let [samples, tokens, dim] = x.dims();
        x.reshape([samples, tokens, self.heads, dim / self.heads])
    }
}
