//! The optimizer's passes over f32 values. Those that are not flat are `[chunks, chunk]` with a power of two in a chunk.
//!
//! A chunk's result does not depend on the other chunks or on their number, so it does not matter where ranks' slices
//! are cut.

use burn::tensor::{DType, Tensor};

pub use crate::kernels::AdamStep;
use crate::kernels::Kernels;

/// Element by element.
pub fn add(a: Tensor<1>, b: Tensor<1>) -> Tensor<1> {
    Kernels::of(&a, DType::F32).optimizer.add(a, b)
}

/// Each chunk's sum of squares.
pub fn chunk_squares(gradient: Tensor<2>) -> Tensor<1> {
    Kernels::of(&gradient, DType::F32).optimizer.squares(gradient)
}

/// Clipping and AdamW, as PyTorch has it, on the weights and both moments. `rates` is `[chunks, 2]`: each chunk's
/// multiples of the step's stride and of its decay.
pub fn adamw(state: [Tensor<2>; 3], gradient: Tensor<2>, rates: Tensor<2>, step: AdamStep) -> [Tensor<2>; 3] {
    Kernels::of(&gradient, DType::F32).optimizer.adamw(state, gradient, rates, step)
}
