//! Row-wise functions and their derivatives as plain Burn operations on f32, for any device.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::tensor::Tensor;

use super::NORM_EPS;

fn normal_cdf(x: Tensor<2>) -> Tensor<2> {
    ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5
}

pub fn gelu(x: Tensor<2>) -> Tensor<2> {
    normal_cdf(x.clone()) * x
}

pub fn gelu_backward(x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
    let density = (x.clone().square() * -0.5).exp() * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI);
    (normal_cdf(x.clone()) + density * x) * dy
}

/// The normalised rows, and the factor that each was scaled by.
fn normalise(x: Tensor<2>, centred: bool) -> (Tensor<2>, Tensor<2>) {
    let x = if centred { x.clone() - x.mean_dim(1) } else { x };
    let scale = (x.clone().square().mean_dim(1) + NORM_EPS).sqrt().recip();
    (x * scale.clone(), scale)
}

pub fn norm(x: Tensor<2>, centred: bool) -> Tensor<2> {
    normalise(x, centred).0
}

pub fn norm_backward(x: Tensor<2>, dy: Tensor<2>, centred: bool) -> Tensor<2> {
    let (y, scale) = normalise(x, centred);
    let along = (dy.clone() * y.clone()).mean_dim(1);
    let dy = if centred { dy.clone() - dy.mean_dim(1) } else { dy };
    (dy - y * along) * scale
}

pub fn softmax(scores: Tensor<4>, mask: Tensor<4>) -> Tensor<4> {
    let scores = scores + mask;
    let powers = (scores.clone() - scores.max_dim(3)).exp();
    powers.clone() / powers.sum_dim(3)
}

pub fn softmax_backward(dy: Tensor<4>, y: Tensor<4>) -> Tensor<4> {
    let along = (dy.clone() * y.clone()).sum_dim(3);
    (dy - along) * y
}
