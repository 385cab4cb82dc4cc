//! The functions of `plain` as one-pass loops for CPUs.
//!
//! Sums run in a fixed number of lanes and nothing is fused into a multiply-add, so the result depends neither on the
//! vector width picked at run time nor on the number of threads.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{Device, Tensor};
use multiversion::multiversion;
use rayon::prelude::*;

use super::NORM_EPS;

const LANES: usize = 16;
/// Less work than this is not worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 15;

pub fn holds<const D: usize>(x: &Tensor<D>) -> bool {
    x.device() == Device::flex()
}

pub fn gelu(x: Tensor<2>) -> Tensor<2> {
    update_rows(x, |_, row| gelu_row(row))
}

pub fn gelu_backward(x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
    let x = Rows::of(x);
    update_rows(dy, |index, row| gelu_backward_row(x.row(index), row))
}

pub fn norm(x: Tensor<2>, centred: bool) -> Tensor<2> {
    update_rows(x, |_, row| norm_row(row, centred))
}

pub fn norm_backward(x: Tensor<2>, dy: Tensor<2>, centred: bool) -> Tensor<2> {
    let x = Rows::of(x);
    update_rows(dy, |index, row| norm_backward_row(x.row(index), row, centred))
}

pub fn softmax(scores: Tensor<4>, mask: Tensor<4>) -> Tensor<4> {
    let ([_, heads, queries, _], [masks, ..]) = (scores.dims(), mask.dims());
    let mask = Rows::of(mask);
    update_rows(scores, |index, row| {
        let sample = index / (heads * queries);
        softmax_row(mask.row(sample % masks * queries + index % queries), row);
    })
}

pub fn softmax_backward(dy: Tensor<4>, y: Tensor<4>) -> Tensor<4> {
    let y = Rows::of(y);
    update_rows(dy, |index, row| softmax_backward_row(y.row(index), row))
}

struct Rows {
    tensor: FloatTensor<Flex>,
    width: usize,
}

impl Rows {
    fn of<const D: usize>(x: Tensor<D>) -> Self {
        let width = x.dims()[D - 1];
        let tensor = x.try_into_primitive::<Flex>().expect("a constant on the CPU").to_contiguous();
        Self { tensor, width }
    }

    fn row(&self, index: usize) -> &[f32] {
        &self.tensor.storage()[index * self.width..][..self.width]
    }
}

/// Changes each row in place; `x` is copied first if anything else still reads it.
fn update_rows<const D: usize>(x: Tensor<D>, update: impl Fn(usize, &mut [f32]) + Sync) -> Tensor<D> {
    let elements = x.shape().num_elements();
    let Rows { mut tensor, width } = Rows::of(x);
    let rows = tensor.storage_mut()[..elements].par_chunks_mut(width).enumerate();
    rows.with_min_len(TASK_ELEMENTS.div_ceil(width)).for_each(|(index, row)| update(index, row));
    Tensor::from_primitive::<Flex>(tensor)
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn gelu_row(row: &mut [f32]) {
    for x in row {
        *x *= normal(*x).0;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn gelu_backward_row(x: &[f32], dy: &mut [f32]) {
    for (&x, dy) in x.iter().zip(dy) {
        let (cdf, density) = normal(x);
        *dy *= cdf + x * density;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn norm_row(row: &mut [f32], centred: bool) {
    let (mean, scale) = moments(row, centred);
    for x in row {
        *x = (*x - mean) * scale;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn norm_backward_row(x: &[f32], dy: &mut [f32], centred: bool) {
    let ((mean, scale), width) = (moments(x, centred), x.len() as f32);
    let along = sum(x, dy, |x, dy| (x - mean) * dy) * scale / width;
    let offset = if centred { sum(dy, dy, |dy, _| dy) / width } else { 0.0 };
    for (&x, dy) in x.iter().zip(dy) {
        *dy = (*dy - offset - (x - mean) * scale * along) * scale;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn softmax_row(mask: &[f32], row: &mut [f32]) {
    let largest = fold(row, mask, f32::MIN, |x, mask| x + mask, |a, b| if a > b { a } else { b });
    for (x, mask) in row.iter_mut().zip(mask) {
        *x = exp(*x + mask - largest);
    }
    let scale = 1.0 / sum(row, row, |x, _| x);
    for x in row {
        *x *= scale;
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn softmax_backward_row(y: &[f32], dy: &mut [f32]) {
    let along = sum(y, dy, |y, dy| y * dy);
    for (y, dy) in y.iter().zip(dy) {
        *dy = (*dy - along) * y;
    }
}

/// What to subtract from a row, and what to multiply it by, to normalise it.
#[inline(always)]
fn moments(row: &[f32], centred: bool) -> (f32, f32) {
    let width = row.len() as f32;
    let mean = if centred { sum(row, row, |x, _| x) / width } else { 0.0 };
    let variance = sum(row, row, |x, _| (x - mean) * (x - mean)) / width;
    (mean, 1.0 / (variance + NORM_EPS).sqrt())
}

#[inline(always)]
fn sum(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    fold(a, b, 0.0, term, |a, b| a + b)
}

#[inline(always)]
fn fold(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        lanes = std::array::from_fn(|lane| join(lanes[lane], term(a[lane], b[lane])));
    }
    let rest = a_rest.iter().zip(b_rest).fold(start, |total, (&a, &b)| join(total, term(a, b)));
    lanes.into_iter().fold(rest, join)
}

/// The standard normal distribution function and density, the former by Abramowitz and Stegun's formula 7.1.26,
/// which is good to 1e-7.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let bell = exp(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * bell;
    (if x < 0.0 { tail } else { 1.0 - tail }, bell * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI))
}

/// `e^x` for `x <= 0`, as `2^n · e^r`. Unlike a call to libm it vectorises. Tiny results are exactly zero, which
/// keeps hidden keys out of attention and slow subnormal numbers out of the products that follow.
#[inline(always)]
fn exp(x: f32) -> f32 {
    const SMALLEST: f32 = -50.0;
    // Adding 1.5 · 2^23 leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, of which the first times `n` is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let bounded = if x < SMALLEST { SMALLEST } else { x };
    let shifted = bounded * LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = bounded - n * LN_2.0 - n * LN_2.1;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < SMALLEST { 0.0 } else { power }
}
