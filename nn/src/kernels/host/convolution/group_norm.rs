//! GroupNorm of one sample, whose rows are pixels.

use std::iter::repeat_n;

use super::channels::{HostEpilogue, finish};
use crate::kernels::convolution::CHANNEL_NORM_EPS;

/// This many pixels are summed in f32, and those sums in f64.
const RUN: usize = 64;

vectorised! {
    /// `first` is the sample's first row in the batch.
    pub fn forward<'a>(y: &mut [f32], moments: &mut [[f32; 2]], x: &[f32], first: usize, ending: HostEpilogue<'a>) {
        let channels = ending.scale.len();
        let (size, count) = (channels / moments.len(), x.len() / moments.len());
        let mean = group_means(&column_sums(x, x, ending.scale, |x, _, _| x), size, count);
        let variance = group_means(&column_sums(x, x, &mean, |x, _, mean| (x - mean) * (x - mean)), size, count);
        let inverse = Vec::from_iter(variance.iter().map(|variance| 1.0 / (variance + CHANNEL_NORM_EPS).sqrt()));
        for (group, moments) in moments.iter_mut().enumerate() {
            *moments = [mean[group * size], inverse[group * size]];
        }
        for (pixel, (y, x)) in y.chunks_exact_mut(channels).zip(x.chunks_exact(channels)).enumerate() {
            for ((y, x), (mean, inverse)) in y.iter_mut().zip(x).zip(mean.iter().zip(&inverse)) {
                *y = (x - mean) * inverse;
            }
            finish(y, first + pixel, ending);
        }
    }

    /// `sums` gets the sample's part of the gradients of each channel's scale and shift.
    pub fn backward(dx: &mut [f32], sums: &mut [[f32; 2]], x: &[f32], dy: &[f32], moments: &[[f32; 2]], scale: &[f32]) {
        let channels = scale.len();
        let (size, count) = (channels / moments.len(), x.len() / moments.len());
        let [mean, inverse] =
            [0, 1].map(|which| Vec::from_iter(moments.iter().flat_map(|moments| repeat_n(moments[which], size))));
        let dscale = times(&column_sums(x, dy, &mean, |x, dy, mean| (x - mean) * dy), &inverse);
        let dshift = column_sums(x, dy, &mean, |_, dy, _| dy);
        for (channel, sums) in sums.iter_mut().enumerate() {
            *sums = [dscale[channel] as f32, dshift[channel] as f32];
        }
        let slope = group_means(&times(&times(&dscale, scale), &inverse), size, count);
        let offset = group_means(&times(&dshift, scale), size, count);
        for ((dx, x), dy) in dx.chunks_exact_mut(channels).zip(x.chunks_exact(channels)).zip(dy.chunks_exact(channels)) {
            let each = scale.iter().zip(&offset).zip(mean.iter().zip(&slope)).zip(&inverse);
            for ((dx, (x, dy)), (((scale, offset), (mean, slope)), inverse)) in dx.iter_mut().zip(x.iter().zip(dy)).zip(each) {
                *dx = (dy * scale - offset - (x - mean) * slope) * inverse;
            }
        }
    }
}

/// For each channel, the sum over the pixels of `term` of `a`, `b` and that channel's value in `each`.
#[inline(always)]
fn column_sums(a: &[f32], b: &[f32], each: &[f32], term: impl Fn(f32, f32, f32) -> f32) -> Vec<f64> {
    let channels = each.len();
    let (mut totals, mut sums) = (vec![0.0; channels], vec![0.0; channels]);
    for (a, b) in a.chunks(RUN * channels).zip(b.chunks(RUN * channels)) {
        for (a, b) in a.chunks_exact(channels).zip(b.chunks_exact(channels)) {
            for ((sum, &each), (&a, &b)) in sums.iter_mut().zip(each).zip(a.iter().zip(b)) {
                *sum += term(a, b, each);
            }
        }
        for (total, sum) in totals.iter_mut().zip(&mut sums) {
            *total += f64::from(std::mem::take::<f32>(sum));
        }
    }
    totals
}

/// For each channel, the mean of its group, which has `size` channels and `count` values.
fn group_means(sums: &[f64], size: usize, count: usize) -> Vec<f32> {
    sums.chunks(size).flat_map(|group| repeat_n((group.iter().sum::<f64>() / count as f64) as f32, size)).collect()
}

fn times(sums: &[f64], factors: &[f32]) -> Vec<f64> {
    sums.iter().zip(factors).map(|(sum, &factor)| sum * f64::from(factor)).collect()
}
