//! Building blocks. Each works on the last dimension of its input.

use std::sync::Arc;

use burn::tensor::activation::silu;
use burn::tensor::{DType, Device, Tensor};

use crate::kernels::{Heads, Mixing, Modulation, Pattern, Runs};
use crate::ops::{self, rows};
use crate::parameters::{Init, Param, Scope};
use crate::{Weights, tensor, widen};

/// Applies `layer` to the vectors along the last dimension, and widens the result to f32.
fn by_row<const D: usize>(x: Tensor<D>, layer: impl FnOnce(Tensor<2>) -> Tensor<2>) -> Tensor<D> {
    let (mut shape, y) = (x.dims(), layer(rows(x)));
    shape[D - 1] = y.dims()[1];
    widen(y).reshape(shape)
}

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
        by_row(x, |x| self.unwidened(w, x))
    }

    /// The result is in the type of the products.
    pub fn with_gelu(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        ops::linear_gelu(x, w.get(self.weight), w.get(self.bias))
    }

    /// The type of the products.
    pub fn dtype(&self, w: &Weights) -> DType {
        w.dtype(self.weight)
    }

    fn unwidened(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        ops::linear(x, w.get(self.weight), w.get(self.bias), 0)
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
        by_row(x, |x| self.unwidened(w, x))
    }

    /// The result is in the type of the products.
    pub fn unwidened(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        self.fc2.unwidened(w, self.fc1.with_gelu(w, x))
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

    pub fn forward(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        let table = Tensor::cat(vec![w.get(self.bias), w.get(self.gain)], 0).unsqueeze();
        let runs = Runs::uniform(x.dims()[0]);
        ops::norm(x, Modulation { table, part: 0, runs }, DType::F32)
    }
}

/// Sinusoids of the noise level, through an MLP.
pub struct TauEmbedding(Mlp);

impl TauEmbedding {
    const RATES: usize = 128;

    pub fn new(scope: Scope, dim: usize) -> Self {
        Self(Mlp::new(scope, 2 * Self::RATES, dim, dim))
    }

    /// From `[N]` to `[N, dim]`.
    pub fn forward(&self, w: &Weights, tau: Tensor<1>) -> Tensor<2> {
        let rates = Self::rates(&tau.device());
        let angle = tau.unsqueeze_dim(1) * rates;
        let features = Tensor::cat(vec![angle.clone().cos(), angle.sin()], 1);
        self.0.fc2.forward(w, silu(self.0.fc1.forward(w, features)))
    }

    fn rates(device: &Device) -> Tensor<2> {
        let rate = |i| (1000.0 * 10000f64.powf(-(i as f64) / Self::RATES as f64)) as f32;
        tensor((0..Self::RATES).map(rate).collect(), [1, Self::RATES], device)
    }
}

/// Multi-head attention with RMSNorm on each head's queries and keys. Its results are in the type of the products.
pub struct Attention {
    qkv: Linear,
    out: Linear,
    gains: [Param<1>; 2],
}

impl Attention {
    pub fn new(mut scope: Scope, dim: usize, heads: usize) -> Self {
        Self {
            qkv: Linear::new(scope.child("qkv"), dim, 3 * dim),
            out: Linear::new(scope.child("out"), dim, dim),
            gains: ["q_gain", "k_gain"].map(|name| scope.plain(name, [dim / heads], Init::Constant(1.0))),
        }
    }

    pub fn dtype(&self, w: &Weights) -> DType {
        self.qkv.dtype(w)
    }

    /// The queries, keys and values of tokens that ask.
    pub fn asking(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        self.qkv.unwidened(w, x)
    }

    /// The keys and values of tokens that are only read.
    pub fn memory(&self, w: &Weights, x: Tensor<2>) -> Tensor<2> {
        ops::linear(x, w.get(self.qkv.weight), w.get(self.qkv.bias), self.out.bias.shape[0])
    }

    pub fn forward(&self, w: &Weights, own: Tensor<2>, memory: Option<Tensor<2>>, pattern: &Arc<Pattern>) -> Tensor<2> {
        let heads = Heads { own, memory, gains: self.gains.map(|gain| w.get(gain)), pattern: pattern.clone() };
        self.out.unwidened(w, ops::attention(heads))
    }
}

/// Attention's four projections, around a [`Mixing`].
pub struct Reading {
    query: Linear,
    key: Linear,
    value: Linear,
    out: Linear,
}

impl Reading {
    /// From tokens of width `dim` to others of width `read`.
    pub fn new(scope: Scope, dim: usize, read: usize) -> Self {
        Self::with(scope, [dim, read, dim], |scope| Linear::new(scope, dim, dim))
    }

    /// The widths are those of the tokens that ask, of those that are read, and of all heads together.
    pub fn with(mut scope: Scope, [dim, read, inner]: [usize; 3], out: impl FnOnce(Scope) -> Linear) -> Self {
        Self {
            query: Linear::new(scope.child("q"), dim, inner),
            key: Linear::new(scope.child("k"), read, inner),
            value: Linear::new(scope.child("v"), read, inner),
            out: out(scope.child("out")),
        }
    }

    pub fn keys_and_values(&self, w: &Weights, read: Tensor<2>) -> [Tensor<2>; 2] {
        [self.key.forward(w, read.clone()), self.value.forward(w, read)]
    }

    pub fn forward(&self, w: &Weights, x: Tensor<2>, [keys, values]: [Tensor<2>; 2], mixing: &Mixing) -> Tensor<2> {
        self.out.forward(w, mixing.of(self.query.forward(w, x), keys, values))
    }
}
