//! Convolutions, pooling and GroupNorm on CPUs.
//!
//! A convolution's method follows from its channels and from the size of one image, so a sample's result does not
//! depend on its batch.

mod blocked;
mod channels;
mod group_norm;
mod parts;
#[cfg(test)]
mod tests;
mod windows;
mod winograd;

use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::Host;
use super::threads::spread;
use super::values::Values;
use crate::kernels::Gemm;
use crate::kernels::convolution::{
    Convolution, Epilogue, Geometry, im2col_convolve, im2col_input_gradient, im2col_weight_gradient, is_pointwise,
};
use crate::tensors::flat;
use channels::HostEpilogue;
use winograd::Winograd;

/// What a value of an element-wise pass costs, in multiply-adds of a matmul.
const COST: usize = 32;
/// About this many values of an element-wise pass make a task, and stay in the nearest cache.
const TASK: usize = 4096;
/// From this many outputs on, unfolding costs little beside the matmul, and the weight is too large to lay out anew.
const WIDE: usize = 256;

enum Method {
    Winograd(Winograd),
    Blocked,
    Unfolded,
}

impl Method {
    fn of(geometry: &Geometry, outputs: usize) -> Self {
        match Winograd::suiting(geometry, outputs) {
            Some(winograd) => Self::Winograd(winograd),
            None if outputs >= WIDE || is_pointwise(geometry) => Self::Unfolded,
            None => Self::Blocked,
        }
    }
}

impl Convolution for Host {
    fn unfold(&self, x: Tensor<4>, geometry: &Geometry) -> Tensor<2> {
        let x = Values::of(x);
        by_rows(geometry.unfolded(), |first, columns| windows::unfold(columns, first, x.all(), geometry))
    }

    fn fold(&self, columns: Tensor<2>, geometry: &Geometry) -> Tensor<4> {
        let columns = Values::of(columns);
        by_images(geometry, |places, image| windows::fold(image, columns.rows(places), geometry))
    }

    fn epilogue(&self, y: Tensor<2>, epilogue: &Epilogue) -> Tensor<2> {
        if matches!(epilogue, Epilogue { scale: None, shift: None, residual: None, relu: false }) {
            return y;
        }
        let (shape, y) = (y.dims(), Values::of(y));
        with_finish(epilogue, y.width, |finish| {
            by_rows(shape, |first, output| {
                output.copy_from_slice(part(&y, first, output));
                channels::finish(output, first, finish);
            })
        })
    }

    fn epilogue_backward(&self, gradient: Tensor<2>, output: Option<Tensor<2>>, scale: Option<Tensor<1>>) -> Tensor<2> {
        let (shape, gradient) = (gradient.dims(), Values::of(gradient));
        let (output, scale) = (output.map(Values::of), per_channel(&scale, 1.0, gradient.width));
        by_rows(shape, |first, dy| {
            let output = output.as_ref().map(|output| part(output, first, dy));
            channels::finish_backward(dy, part(&gradient, first, dy), output, scale.all());
        })
    }

    fn max_pool(&self, x: Tensor<4>, geometry: &Geometry) -> [Tensor<4>; 2] {
        let x = Values::of(x);
        let shape = geometry.output(x.width);
        let (mut y, mut taps) = (Values::unset(shape), Values::unset(shape));
        let line = shape[2] * x.width;
        let lines = y.all_mut().chunks_mut(line).zip(taps.all_mut().chunks_mut(line)).enumerate();
        spread(lines, COST * x.all().len(), |(index, (y, taps))| {
            windows::max_pool(y, taps, index * shape[2], x.all(), geometry);
        });
        [y.into_tensor(), taps.into_tensor()]
    }

    fn max_pool_backward(&self, gradient: Tensor<4>, taps: Tensor<4>, geometry: &Geometry) -> Tensor<4> {
        let (gradient, taps) = (Values::of(gradient), Values::of(taps));
        by_images(geometry, |places, image| {
            windows::max_pool_backward(image, gradient.rows(places.clone()), taps.rows(places), geometry);
        })
    }

    fn group_norm(&self, x: Tensor<3>, groups: usize, epilogue: &Epilogue) -> [Tensor<3>; 2] {
        let [samples, pixels, channels] = x.dims();
        let (mut y, mut moments) = (Values::unset(x.dims()), Values::zeros([samples, groups, 2]));
        let x = Values::of(x);
        let tasks = y.all_mut().chunks_mut(pixels * channels).zip(moments.all_mut().chunks_mut(2 * groups));
        with_finish(epilogue, channels, |finish| {
            spread(tasks.enumerate(), COST * x.all().len(), |(sample, (y, moments))| {
                let first = sample * pixels;
                group_norm::forward(y, moments.as_chunks_mut().0, part(&x, first, y), first, finish);
            });
        });
        [y.into_tensor(), moments.into_tensor()]
    }

    fn group_norm_backward(
        &self,
        x: Tensor<3>,
        moments: Tensor<3>,
        scale: Tensor<1>,
        gradient: Tensor<3>,
    ) -> (Tensor<3>, [Tensor<1>; 2]) {
        let ([samples, pixels, channels], groups) = (x.dims(), moments.dims()[1]);
        let (mut dx, mut sums) = (Values::unset(x.dims()), vec![[0.0; 2]; samples * channels]);
        let (x, moments, scale, dy) = (Values::of(x), Values::of(moments), Values::of(scale), Values::of(gradient));
        let tasks = dx.all_mut().chunks_mut(pixels * channels).zip(sums.chunks_mut(channels));
        spread(tasks.enumerate(), COST * x.all().len(), |(sample, (dx, sums))| {
            let moments = moments.rows(sample * groups..(sample + 1) * groups).as_chunks().0;
            let [x, dy] = [&x, &dy].map(|values| part(values, sample * pixels, dx));
            group_norm::backward(dx, sums, x, dy, moments, scale.all());
        });
        let totals = [0, 1].map(|which| {
            let mut total = Values::zeros([channels]);
            for sums in sums.chunks(channels) {
                total.all_mut().iter_mut().zip(sums).for_each(|(total, sum)| *total += sum[which]);
            }
            total.into_tensor()
        });
        (dx.into_tensor(), totals)
    }

    fn mish(&self, x: Tensor<2>) -> Tensor<2> {
        let (shape, x) = (x.dims(), Values::of(x));
        by_rows(shape, |first, y| channels::mish(y, part(&x, first, y)))
    }

    fn mish_backward(&self, x: Tensor<2>, gradient: Tensor<2>) -> Tensor<2> {
        let (shape, x, dy) = (x.dims(), Values::of(x), Values::of(gradient));
        by_rows(shape, |first, dx| channels::mish_backward(dx, part(&x, first, dx), part(&dy, first, dx)))
    }

    fn convolve(
        &self,
        gemm: &dyn Gemm,
        x: Tensor<4>,
        weight: Tensor<2>,
        geometry: &Geometry,
        epilogue: &Epilogue,
    ) -> Tensor<2> {
        let [outputs, _] = weight.dims();
        let convolve = match Method::of(geometry, outputs) {
            Method::Winograd(winograd) => winograd.convolve,
            Method::Blocked => blocked::convolve,
            Method::Unfolded => return im2col_convolve(self, gemm, x, weight, geometry, epilogue),
        };
        let (mut y, x, weight) = (Values::unset([geometry.unfolded()[0], outputs]), Values::of(x), Values::of(weight));
        with_finish(epilogue, outputs, |finish| convolve(y.all_mut(), x.all(), weight.matrix(), geometry, finish));
        y.into_tensor()
    }

    fn input_gradient(
        &self,
        gemm: &dyn Gemm,
        gradient: Tensor<2>,
        weight: Tensor<2>,
        geometry: &Geometry,
    ) -> Tensor<4> {
        let input_gradient = match Method::of(geometry, weight.dims()[0]) {
            Method::Winograd(winograd) => winograd.input_gradient,
            Method::Blocked => blocked::input_gradient,
            Method::Unfolded => return im2col_input_gradient(self, gemm, gradient, weight, geometry),
        };
        let mut dx = Values::unset(geometry.input);
        input_gradient(dx.all_mut(), Values::of(gradient).matrix(), Values::of(weight).matrix(), geometry);
        dx.into_tensor()
    }

    fn weight_gradient(
        &self,
        gemm: &dyn Gemm,
        x: Tensor<4>,
        gradient: Tensor<2>,
        geometry: &Geometry,
        buffer: Option<Tensor<2>>,
    ) -> Tensor<2> {
        let [_, outputs] = gradient.dims();
        let weight_gradient = match Method::of(geometry, outputs) {
            Method::Winograd(winograd) => winograd.weight_gradient,
            Method::Blocked => blocked::weight_gradient,
            Method::Unfolded => return im2col_weight_gradient(self, gemm, x, gradient, geometry, buffer),
        };
        let mut dweight = Values::unset([outputs, geometry.unfolded()[1]]);
        weight_gradient(dweight.all_mut(), Values::of(x).all(), Values::of(gradient).matrix(), geometry);
        dweight.into_tensor()
    }
}

/// A new matrix. `work` gets a few rows at a time, and the number of the first.
fn by_rows(shape: [usize; 2], work: impl Fn(usize, &mut [f32]) + Send + Sync) -> Tensor<2> {
    let (mut output, rows) = (Values::unset(shape), TASK.div_ceil(shape[1]));
    let tasks = output.all_mut().chunks_mut(rows * shape[1]).enumerate();
    spread(tasks, COST * shape[0] * shape[1], |(index, output)| work(index * rows, output));
    output.into_tensor()
}

/// A new tensor of the input's shape. `work` gets each image as zeros, after the range of the window's places on it.
fn by_images(geometry: &Geometry, work: impl Fn(Range<usize>, &mut [f32]) + Send + Sync) -> Tensor<4> {
    let mut output = Values::unset(geometry.input);
    windows::each_image(output.all_mut(), geometry, COST, work);
    output.into_tensor()
}

/// As many values as `like` has, from the row `first` on.
fn part<'a>(values: &'a Values, first: usize, like: &[f32]) -> &'a [f32] {
    &values.all()[first * values.width..][..like.len()]
}

fn per_channel(values: &Option<Tensor<1>>, default: f32, channels: usize) -> Values {
    let filled = || flat(vec![default; channels], &Device::flex());
    Values::of(values.clone().unwrap_or_else(filled))
}

fn with_finish<T>(epilogue: &Epilogue, channels: usize, work: impl FnOnce(HostEpilogue) -> T) -> T {
    let (scale, shift) = (per_channel(&epilogue.scale, 1.0, channels), per_channel(&epilogue.shift, 0.0, channels));
    let residual = epilogue.residual.clone().map(Values::of);
    let residual = residual.as_ref().map(Values::all);
    work(HostEpilogue { scale: scale.all(), shift: shift.all(), residual, relu: epilogue.relu })
}
