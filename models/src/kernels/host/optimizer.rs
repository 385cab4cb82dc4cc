//! The gradient's norm, and clipping and AdamW in one pass.

use burn::tensor::{Device, Tensor};

use super::Host;
use super::functions::{add_to, sum};
use super::threads::spread;
use super::values::Values;
use crate::kernels::{AdamStep, Optimizer};

/// What reading a value from memory costs, in multiply-adds of a product.
const COST: usize = 16;

impl Optimizer for Host {
    /// Burn's own is slow unless it can work in place.
    fn add(&self, a: Tensor<1>, b: Tensor<1>) -> Tensor<1> {
        let ([length], a, b) = (a.dims(), Values::of(a), Values::of(b));
        if a.is_sole_owner() {
            let mut sums = a;
            add_to(sums.all_mut(), b.all());
            return sums.into_tensor();
        }
        crate::tensor(a.all().iter().zip(b.all()).map(|(a, b)| a + b).collect(), [length], &Device::flex())
    }

    fn squares(&self, gradient: Tensor<2>) -> Tensor<1> {
        let (mut sums, gradient) = (Values::unset([gradient.dims()[0]]), Values::of(gradient));
        let chunks = sums.all_mut().iter_mut().zip(gradient.all().chunks_exact(gradient.width));
        spread(chunks, COST * gradient.all().len(), |(sum, chunk)| *sum = squares(chunk));
        sums.into_tensor()
    }

    fn adamw(&self, state: [Tensor<2>; 3], gradient: Tensor<2>, rates: Tensor<2>, step: AdamStep) -> [Tensor<2>; 3] {
        let (mut state, gradient, rates) = (state.map(Values::owned), Values::of(gradient), Values::of(rates));
        let [weights, first, second] = state.each_mut().map(|part| part.all_mut().chunks_exact_mut(gradient.width));
        let inputs = gradient.all().chunks_exact(gradient.width).zip(rates.all().as_chunks().0);
        let chunks = weights.zip(first).zip(second).zip(inputs);
        spread(chunks, 4 * COST * gradient.all().len(), |(((weights, first), second), (gradient, &rates))| {
            adamw(weights, first, second, gradient, rates, step);
        });
        state.map(Values::into_tensor)
    }
}

vectorised! {
    fn squares(chunk: &[f32]) -> f32 {
        sum(chunk, chunk, |x, _| x * x)
    }

    fn adamw(weights: &mut [f32], first: &mut [f32], second: &mut [f32], gradient: &[f32], rates: [f32; 2], step: AdamStep) {
        let (stride, kept) = (rates[0] * step.stride, 1.0 - rates[1] * step.decay);
        for (((weight, first), second), gradient) in weights.iter_mut().zip(first).zip(second).zip(gradient) {
            let gradient = gradient * step.clip;
            *first = *first * step.betas[0] + gradient * step.news[0];
            *second = *second * step.betas[1] + gradient * gradient * step.news[1];
            *weight = *weight * kept - *first / (second.sqrt() * step.unbias + step.eps) * stride;
        }
    }
}
