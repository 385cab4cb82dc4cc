//! Dropout's hash in Burn's own operations.

use burn::tensor::{DType, Int, Tensor};

use crate::constants::cached;
use crate::kernels::dropout::{BITS, DropoutMask, DropoutParams, LAST_SHIFT, ROUNDS};
use crate::tensors::{cast, to_f32};

type Words = Tensor<3, Int>;

pub fn apply(x: Tensor<2>, mask: &DropoutMask) -> Tensor<2> {
    let dtype = x.dtype();
    cast(factors(mask, x.dims()) * to_f32(x), dtype)
}

/// What each value of a matrix of this shape is multiplied by.
pub fn factors(mask: &DropoutMask, [rows, columns]: [usize; 2]) -> Tensor<2> {
    let [samples] = mask.keys.dims();
    let words = |x: Tensor<3>| x.int().cast(DType::U32);
    let places =
        |count: usize, shape| words(cached((0..count).map(|at| at as f32).collect(), shape, &mask.keys.device()));
    let seeds = mix(mix(words(mask.keys.clone().reshape([samples, 1, 1]))).add_scalar(mask.site));
    let seeds = mix(seeds + places(rows / samples, [1, rows / samples, 1]));
    let draws = mix(seeds + places(columns, [1, 1, columns])).bitwise_right_shift_scalar(32 - BITS);
    let DropoutParams { threshold, scale } = mask.params();
    (draws.greater_equal_elem(threshold).float() * scale).reshape([rows, columns])
}

fn mix(x: Words) -> Words {
    let folded = |x: Words, shift: u32| x.clone().bitwise_xor(x.bitwise_right_shift_scalar(shift));
    folded(ROUNDS.iter().fold(x, |x, &(shift, factor)| folded(x, shift).mul_scalar(factor)), LAST_SHIFT)
}
