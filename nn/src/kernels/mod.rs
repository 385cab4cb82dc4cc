//! The kernels that take a step's time, forward and backward, on tensors outside the autodiff graph.
//!
//! Each exists three times. The reference kernel says what it means in Burn's own operations, and the CPU's and the
//! GPU's are checked against it. None adds with atomics or is chosen by timing, so each gives the same bits every time.
//!
//! A GPU has further kernels, each of which does in one launch what other devices compose from several.

pub(crate) mod attention;
pub(crate) mod convolution;
pub(crate) mod dropout;
#[cfg_attr(not(any(test, feature = "cuda")), allow(dead_code, reason = "only a GPU has fused operations"))]
pub(crate) mod fused;
#[cfg(any(test, feature = "cuda"))]
pub(crate) mod gpu;
pub(crate) mod host;
mod modulation;
mod optimizer;
pub(crate) mod reference;
pub(crate) mod strided;
#[cfg(test)]
mod tests;
pub(crate) mod totals;

pub use host::{empty_cache, peak_flops};
pub use modulation::{Modulation, Runs};
pub use optimizer::{AdamState, AdamStep, CHUNK};

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use attention::Attention;
use convolution::Convolution;
use dropout::DropoutMask;
use fused::Fused;
use optimizer::Optimizer;

/// The epsilon inside the root of a norm that is given no other.
pub(crate) const NORM_EPS: f32 = 1e-6;

/// The kernels that this process's GPU runs, once they have been checked. `Ok(None)` stands for the reference kernels.
#[cfg(feature = "cuda")]
pub(crate) static ON_GPU: std::sync::OnceLock<Result<Option<Kernels>, String>> = std::sync::OnceLock::new();

/// Cuts a range into pieces of `size`, of which the last may be shorter.
fn pieces(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(size).map(move |start| start..whole.end.min(start + size))
}

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    pub gemm: &'static dyn Gemm,
    pub rows: &'static dyn Rows,
    pub attention: &'static dyn Attention,
    pub convolution: &'static dyn Convolution,
    pub optimizer: &'static dyn Optimizer,
}

impl Kernels {
    pub const REFERENCE: Kernels = Kernels::all(&reference::Reference);

    const fn all<K: Gemm + Rows + Attention + Convolution + Optimizer>(kernels: &'static K) -> Kernels {
        Kernels { gemm: kernels, rows: kernels, attention: kernels, convolution: kernels, optimizer: kernels }
    }

    /// The fastest kernels for `x`'s device that work in `dtype`.
    pub fn of<const D: usize>(x: &Tensor<D>, dtype: DType) -> Kernels {
        match (x.device().without_autodiff() == Device::flex(), dtype) {
            (true, DType::F32) => Kernels::all(&host::Host),
            #[cfg(feature = "cuda")]
            (false, _) => ON_GPU.get().and_then(|chosen| *chosen.as_ref().ok()?).unwrap_or(Kernels::REFERENCE),
            _ => Kernels::REFERENCE,
        }
    }

    /// `None` unless `x` is on a GPU that runs our kernels.
    pub fn fused_for<const D: usize>(x: &Tensor<D>) -> Option<&'static dyn Fused> {
        Kernels::of(x, DType::F32).rows.fused()
    }
}

/// Which operand of a matmul is transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transpose {
    /// `a · b`
    Neither,
    /// `aᵀ · b`
    Left,
    /// `a · bᵀ`
    Right,
}

/// Matmuls. Operands have one type, and sums are in f32. A matmul of f32 operands is true f32, and not TF32.
pub(crate) trait Gemm: Send + Sync {
    fn matmul(&self, a: Tensor<2>, b: Tensor<2>, transpose: Transpose, output: DType) -> Tensor<2>;

    /// A matmul in `buffer`'s type. The result may be `buffer` itself, overwritten.
    fn matmul_into(&self, a: Tensor<2>, b: Tensor<2>, transpose: Transpose, buffer: Tensor<2>) -> Tensor<2> {
        self.matmul(a, b, transpose, buffer.dtype())
    }

    /// `x · weightᵀ + bias`
    fn linear(&self, x: Tensor<2>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<2>;

    /// GELU of a linear layer, for when no backward pass follows.
    fn linear_gelu(&self, x: Tensor<2>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<2> {
        let y = self.linear(x, weight, bias);
        Kernels::of(&y, y.dtype()).rows.gelu(y)
    }
}

/// Kernels that treat each row alike. `x` is the f32 residual stream, and `y` is in the type of the matmuls.
pub(crate) trait Rows: Send + Sync {
    /// Without these, the same results are composed from the other operations and from Burn's.
    fn fused(&'static self) -> Option<&'static dyn Fused> {
        None
    }

    /// Each column's sum, in f32.
    fn column_sums(&self, y: Tensor<2>) -> Tensor<1>;

    /// GELU in its exact, erf form.
    fn gelu(&self, y: Tensor<2>) -> Tensor<2>;

    fn gelu_backward(&self, y: Tensor<2>, gradient: Tensor<2>) -> Tensor<2>;

    /// LayerNorm whose bias is the part that `by` names, and whose gain is the part after that.
    fn norm(&self, x: Tensor<2>, by: &Modulation, eps: f32, output: DType) -> Tensor<2>;

    /// The gradients of `x` and of the whole table.
    fn norm_backward(&self, x: Tensor<2>, by: &Modulation, eps: f32, gradient: Tensor<2>) -> [Tensor<2>; 2];

    /// `x` times the mask's factors, which is also its own backward pass.
    fn dropout(&self, x: Tensor<2>, mask: &DropoutMask) -> Tensor<2> {
        reference::dropout::apply(x, mask)
    }

    /// `x + gate · y`
    fn gated_add(&self, x: Tensor<2>, y: Tensor<2>, gate: &Modulation) -> Tensor<2>;

    /// The gradients of `y` and of the whole table.
    fn gated_add_backward(&self, y: Tensor<2>, gate: &Modulation, gradient: Tensor<2>) -> [Tensor<2>; 2];
}
