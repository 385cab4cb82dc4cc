//! Which values dropout keeps. That is a hash of a key and of the value's place, so no mask is ever stored.
//!
//! With wrapping 32-bit arithmetic, and rows counted within their sample, the value in `row` and `column` is kept if
//! `mix(mix(mix(mix(key) + site) + row) + column) >> 8` is at least [`DropoutParams::threshold`].

use burn::tensor::Tensor;

use crate::tensors::values;

/// The bits of a key and of a draw, all of which an f32 holds.
pub const BITS: u32 = 24;
/// The rounds of the hash `mix`: each shifts, xors and multiplies.
pub const ROUNDS: [(u32, u32); 2] = [(16, 0x21f0_aaad), (15, 0x735a_2d97)];
/// The shift of one more xor, which ends it.
pub const LAST_SHIFT: u32 = 15;

/// One use of dropout, on a matrix in which each sample has as many consecutive rows.
#[derive(Clone)]
pub struct DropoutMask {
    /// `[samples]`: whole numbers of [`BITS`] bits, in f32.
    pub keys: Tensor<1>,
    /// Which of a pass's uses this is.
    pub site: u32,
    /// The share of the values that are dropped.
    pub rate: f32,
}

/// A rate as the kernels use it.
#[derive(Clone, Copy)]
pub struct DropoutParams {
    /// The smallest draw that keeps a value.
    pub threshold: u32,
    /// The factor of a kept value.
    pub scale: f32,
}

#[inline(always)]
fn mix(x: u32) -> u32 {
    let x = ROUNDS.iter().fold(x, |x, &(shift, factor)| (x ^ x >> shift).wrapping_mul(factor));
    x ^ x >> LAST_SHIFT
}

impl DropoutMask {
    pub fn params(&self) -> DropoutParams {
        DropoutParams { threshold: (self.rate * (1 << BITS) as f32) as u32, scale: 1.0 / (1.0 - self.rate) }
    }

    /// What [`DropoutParams::factor`] needs for each of the matrix's rows. It reads the keys, so it is for a CPU.
    pub fn row_seeds(&self, rows: usize) -> Vec<u32> {
        let keys = values(self.keys.clone());
        let each = (rows / keys.len()) as u32;
        let seeds = keys.into_iter().map(|key| mix(mix(key as u32).wrapping_add(self.site)));
        seeds.flat_map(|seed| (0..each).map(move |row| mix(seed.wrapping_add(row)))).collect()
    }
}

impl DropoutParams {
    /// What a value is multiplied by.
    #[inline(always)]
    pub fn factor(self, row_seed: u32, column: u32) -> f32 {
        if mix(row_seed.wrapping_add(column)) >> (32 - BITS) >= self.threshold { self.scale } else { 0.0 }
    }
}
