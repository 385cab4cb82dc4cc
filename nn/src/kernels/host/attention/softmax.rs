//! What attention does between its matmuls.

use crate::kernels::NORM_EPS;
use crate::kernels::dropout::DropoutParams;
use crate::kernels::host::functions::{exp, moments, sum};
use crate::kernels::host::matrix::{Line, PANEL};
use crate::kernels::host::prefetch::CACHE_LINE;

vectorised! {
    /// Turns each of the first `columns` into powers, not yet divided. Returns their largest scores and their sums.
    pub fn softmax(scores: &mut [Line], columns: usize) -> (Line, Line) {
        let (mut largest, mut sums) = ([f32::MIN; PANEL], [0.0; PANEL]);
        for line in scores.iter() {
            for (largest, &score) in largest.iter_mut().zip(line) {
                *largest = if *largest > score { *largest } else { score };
            }
        }
        let vectors = largest.as_chunks::<CACHE_LINE>().0.iter().zip(sums.as_chunks_mut::<CACHE_LINE>().0);
        for (index, (largest, sums)) in vectors.enumerate().take(columns.div_ceil(CACHE_LINE)) {
            for line in scores.iter_mut() {
                let scores = &mut line.as_chunks_mut::<CACHE_LINE>().0[index];
                for lane in 0..CACHE_LINE {
                    scores[lane] = exp(scores[lane] - largest[lane]);
                    sums[lane] += scores[lane];
                }
            }
        }
        (largest, sums)
    }

    /// Turns `scores` into weights, and the weights' `gradients` into those of the scores.
    pub fn score_gradients(scores: &mut [Line], gradients: &mut [Line], log_sum_exp: &Line, along: &Line, columns: usize) {
        let vectors = log_sum_exp.as_chunks::<CACHE_LINE>().0.iter().zip(along.as_chunks::<CACHE_LINE>().0);
        for (index, (log_sum_exp, along)) in vectors.enumerate().take(columns.div_ceil(CACHE_LINE)) {
            for (scores, gradients) in scores.iter_mut().zip(gradients.iter_mut()) {
                let scores = &mut scores.as_chunks_mut::<CACHE_LINE>().0[index];
                let gradients = &mut gradients.as_chunks_mut::<CACHE_LINE>().0[index];
                for lane in 0..CACHE_LINE {
                    scores[lane] = exp(scores[lane] - log_sum_exp[lane]);
                    gradients[lane] = (gradients[lane] - along[lane]) * scores[lane];
                }
            }
        }
    }

    /// Dropout of weights that have a line for each key, and a column for each of the `seeds`.
    pub fn drop_keys(lines: &mut [Line], seeds: &[u32; PANEL], params: DropoutParams) {
        for (key, line) in lines.iter_mut().enumerate() {
            (0..PANEL).for_each(|column| line[column] *= params.factor(seeds[column], key as u32));
        }
    }

    pub fn scaled(output: &mut [f32], x: &[f32], factor: f32) {
        for (output, x) in output.iter_mut().zip(x) {
            *output = x * factor;
        }
    }

    /// RMSNorm.
    pub fn normalise(output: &mut [f32], x: &[f32], gain: Option<&[f32]>) {
        let (_, scale) = moments(x, false, NORM_EPS);
        match gain {
            Some(gain) => output.iter_mut().zip(x).zip(gain).for_each(|((output, x), gain)| *output = x * scale * gain),
            None => output.iter_mut().zip(x).for_each(|(output, x)| *output = x * scale),
        }
    }

    /// The gain comes with the sum of its gradients so far.
    pub fn normalise_backward(dx: &mut [f32], x: &[f32], dy: &[f32], gain: Option<(&[f32], &mut [f32])>) {
        let (_, scale) = moments(x, false, NORM_EPS);
        dx.copy_from_slice(dy);
        if let Some((gain, dgain)) = gain {
            for ((dx, x), (gain, dgain)) in dx.iter_mut().zip(x).zip(gain.iter().zip(dgain)) {
                *dgain += *dx * x * scale;
                *dx *= gain;
            }
        }
        let along = sum(x, dx, |x, dx| x * dx) * scale * scale / x.len() as f32;
        for (dx, x) in dx.iter_mut().zip(x) {
            *dx = (*dx - x * along) * scale;
        }
    }
}
