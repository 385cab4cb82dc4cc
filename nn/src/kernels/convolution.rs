//! The kernels of convolutional networks. Images are channels-last, `[N, H, W, C]`, and a sequence is an image of one
//! row. Weights are as PyTorch lays them out, `[outputs, C · kernel height · kernel width]`.

use burn::tensor::{DType, Tensor};

use super::{Gemm, Transpose};
use crate::tensors::rows;

/// The epsilon inside the root of GroupNorm and of batch norm.
pub(crate) const CHANNEL_NORM_EPS: f32 = 1e-5;

/// A window that slides over a batch of images. Pairs are height, then width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// `[N, H, W, C]`
    pub input: [usize; 4],
    pub kernel: [usize; 2],
    pub stride: usize,
    pub padding: [usize; 2],
}

impl Geometry {
    /// The shape of a result with this many channels at each of the window's places.
    pub fn output(&self, channels: usize) -> [usize; 4] {
        let places =
            |axis: usize| (self.input[1 + axis] + 2 * self.padding[axis] - self.kernel[axis]) / self.stride + 1;
        [self.input[0], places(0), places(1), channels]
    }

    /// The pixels in a window.
    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The pixel of its image, in row-major order, that `tap` reads at `place`. `None` stands for padding.
    pub fn pixel(&self, place: [usize; 2], tap: usize) -> Option<usize> {
        let tap = [tap / self.kernel[1], tap % self.kernel[1]];
        let along = |axis: usize| {
            (place[axis] * self.stride + tap[axis])
                .checked_sub(self.padding[axis])
                .filter(|&at| at < self.input[1 + axis])
        };
        Some(along(0)? * self.input[2] + along(1)?)
    }

    /// The place in its image, in row-major order, at which `tap` reads `pixel`.
    pub fn place(&self, pixel: [usize; 2], tap: usize) -> Option<usize> {
        let (tap, output) = ([tap / self.kernel[1], tap % self.kernel[1]], self.output(1));
        let along = |axis: usize| {
            let start = (pixel[axis] + self.padding[axis]).checked_sub(tap[axis])?;
            Some(start / self.stride).filter(|&at| at * self.stride == start && at < output[1 + axis])
        };
        Some(along(0)? * output[2] + along(1)?)
    }

    /// The shape of the unfolded input: a row for each place, and a column for each channel and tap.
    pub fn unfolded(&self) -> [usize; 2] {
        [self.output(1).iter().product(), self.input[3] * self.taps()]
    }
}

/// `relu(y · scale + shift + residual)` in f32, each part of which may be absent.
#[derive(Clone, Default)]
pub(crate) struct Epilogue {
    /// One f32 value for each channel.
    pub scale: Option<Tensor<1>>,
    /// One f32 value for each channel.
    pub shift: Option<Tensor<1>>,
    /// A row for each pixel, in the type of `y`.
    pub residual: Option<Tensor<2>>,
    pub relu: bool,
}

/// Results have the type of the first tensor unless they are said to be f32. Arithmetic is f32.
pub(crate) trait Convolution: Send + Sync {
    /// Each window as a row, in which channel `c` of tap `t` is column `c · taps + t`. Padding is zero.
    fn unfold(&self, x: Tensor<4>, geometry: &Geometry) -> Tensor<2>;

    /// The transpose of `unfold`: each pixel is the sum of its copies.
    fn fold(&self, columns: Tensor<2>, geometry: &Geometry) -> Tensor<4>;

    /// `y` has a column for each channel.
    fn epilogue(&self, y: Tensor<2>, epilogue: &Epilogue) -> Tensor<2>;

    /// `gradient · scale`, and zero where the ReLU's `output` is not above zero.
    fn epilogue_backward(&self, gradient: Tensor<2>, output: Option<Tensor<2>>, scale: Option<Tensor<1>>) -> Tensor<2>;

    /// Each window's maximum, padding aside, and the number of the first tap that has it.
    fn max_pool(&self, x: Tensor<4>, geometry: &Geometry) -> [Tensor<4>; 2];

    fn max_pool_backward(&self, gradient: Tensor<4>, taps: Tensor<4>, geometry: &Geometry) -> Tensor<4>;

    /// Normalises each group of channels in each sample of `[N, pixels, C]`, and applies `epilogue`, which has a scale
    /// and a shift. Also returns each group's mean and reciprocal deviation, as f32 `[N, groups, 2]`.
    fn group_norm(&self, x: Tensor<3>, groups: usize, epilogue: &Epilogue) -> [Tensor<3>; 2];

    /// The gradient of `x`, and in f32 those of the scale and the shift. `gradient` is that of the ReLU's input.
    fn group_norm_backward(
        &self,
        x: Tensor<3>,
        moments: Tensor<3>,
        scale: Tensor<1>,
        gradient: Tensor<3>,
    ) -> (Tensor<3>, [Tensor<1>; 2]);

    /// `x · tanh(softplus(x))`
    fn mish(&self, x: Tensor<2>) -> Tensor<2>;

    fn mish_backward(&self, x: Tensor<2>, gradient: Tensor<2>) -> Tensor<2>;

    /// The scale and the shift that a frozen batch norm amounts to. All are f32.
    fn batch_norm_affine(&self, [weight, bias, mean, variance]: [Tensor<1>; 4]) -> [Tensor<1>; 2] {
        let scale = weight / (variance + CHANNEL_NORM_EPS).sqrt();
        [scale.clone(), bias - mean * scale]
    }

    /// A row for each of the window's places, and a column for each output.
    fn convolve(
        &self,
        gemm: &dyn Gemm,
        x: Tensor<4>,
        weight: Tensor<2>,
        geometry: &Geometry,
        epilogue: &Epilogue,
    ) -> Tensor<2> {
        im2col_convolve(self, gemm, x, weight, geometry, epilogue)
    }

    /// `gradient` is that of the epilogue's input. This is also the transposed convolution.
    fn input_gradient(
        &self,
        gemm: &dyn Gemm,
        gradient: Tensor<2>,
        weight: Tensor<2>,
        geometry: &Geometry,
    ) -> Tensor<4> {
        im2col_input_gradient(self, gemm, gradient, weight, geometry)
    }

    /// In f32. The result may be `buffer` itself, overwritten.
    fn weight_gradient(
        &self,
        gemm: &dyn Gemm,
        x: Tensor<4>,
        gradient: Tensor<2>,
        geometry: &Geometry,
        buffer: Option<Tensor<2>>,
    ) -> Tensor<2> {
        im2col_weight_gradient(self, gemm, x, gradient, geometry, buffer)
    }
}

/// Whether unfolding would only copy.
pub(crate) fn is_pointwise(geometry: &Geometry) -> bool {
    geometry.taps() == 1 && geometry.stride == 1 && geometry.padding == [0, 0]
}

/// A convolution as one matmul with the unfolded input (im2col). The weight is read as it lies.
pub(crate) fn im2col_convolve(
    kernels: &(impl Convolution + ?Sized),
    gemm: &dyn Gemm,
    x: Tensor<4>,
    weight: Tensor<2>,
    geometry: &Geometry,
    epilogue: &Epilogue,
) -> Tensor<2> {
    let dtype = x.dtype();
    kernels.epilogue(gemm.matmul(windows(kernels, x, geometry), weight, Transpose::Right, dtype), epilogue)
}

pub(crate) fn im2col_input_gradient(
    kernels: &(impl Convolution + ?Sized),
    gemm: &dyn Gemm,
    gradient: Tensor<2>,
    weight: Tensor<2>,
    geometry: &Geometry,
) -> Tensor<4> {
    let dtype = gradient.dtype();
    let columns = gemm.matmul(gradient, weight, Transpose::Neither, dtype);
    if is_pointwise(geometry) { columns.reshape(geometry.input) } else { kernels.fold(columns, geometry) }
}

pub(crate) fn im2col_weight_gradient(
    kernels: &(impl Convolution + ?Sized),
    gemm: &dyn Gemm,
    x: Tensor<4>,
    gradient: Tensor<2>,
    geometry: &Geometry,
    buffer: Option<Tensor<2>>,
) -> Tensor<2> {
    let columns = windows(kernels, x, geometry);
    match buffer {
        Some(buffer) => gemm.matmul_into(gradient, columns, Transpose::Left, buffer),
        None => gemm.matmul(gradient, columns, Transpose::Left, DType::F32),
    }
}

fn windows(kernels: &(impl Convolution + ?Sized), x: Tensor<4>, geometry: &Geometry) -> Tensor<2> {
    if is_pointwise(geometry) { rows(x) } else { kernels.unfold(x, geometry) }
}
