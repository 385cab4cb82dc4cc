//! Element-wise passes over rows of channels.

use crate::kernels::host::functions::exp;

/// An epilogue in host memory.
#[derive(Clone, Copy)]
pub struct HostEpilogue<'a> {
    pub scale: &'a [f32],
    pub shift: &'a [f32],
    pub residual: Option<&'a [f32]>,
    pub relu: bool,
}

impl HostEpilogue<'_> {
    /// Results below this become it. Unlike `max`, the comparison lets a NaN through.
    pub fn floor(&self) -> f32 {
        if self.relu { 0.0 } else { f32::NEG_INFINITY }
    }
}

vectorised! {
    /// `y` begins at the row `first`.
    pub fn finish<'a>(y: &mut [f32], first: usize, finish: HostEpilogue<'a>) {
        let (width, floor) = (finish.scale.len(), finish.floor());
        let bounded = |y: f32| if y < floor { floor } else { y };
        for (row, y) in y.chunks_exact_mut(width).enumerate() {
            let terms = y.iter_mut().zip(finish.scale.iter().zip(finish.shift));
            match finish.residual {
                None => terms.for_each(|(y, (&scale, &shift))| *y = bounded(y.mul_add(scale, shift))),
                Some(residual) => {
                    for ((y, (&scale, &shift)), residual) in terms.zip(&residual[(first + row) * width..]) {
                        *y = bounded(y.mul_add(scale, shift) + residual);
                    }
                }
            }
        }
    }

    pub fn finish_backward(dy: &mut [f32], gradient: &[f32], output: Option<&[f32]>, scale: &[f32]) {
        let width = scale.len();
        for (row, (dy, gradient)) in dy.chunks_exact_mut(width).zip(gradient.chunks_exact(width)).enumerate() {
            let terms = dy.iter_mut().zip(gradient.iter().zip(scale));
            match output {
                None => terms.for_each(|(dy, (gradient, scale))| *dy = gradient * scale),
                Some(output) => {
                    for ((dy, (&gradient, &scale)), &output) in terms.zip(&output[row * width..]) {
                        *dy = if output <= 0.0 { 0.0 } else { gradient * scale };
                    }
                }
            }
        }
    }

    pub fn mish(y: &mut [f32], x: &[f32]) {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = x * mish_gate(x).0;
        }
    }

    pub fn mish_backward(dx: &mut [f32], x: &[f32], dy: &[f32]) {
        for ((dx, &x), dy) in dx.iter_mut().zip(x).zip(dy) {
            let (gate, slope) = mish_gate(x);
            *dx = dy * x.mul_add(slope, gate);
        }
    }
}

/// `tanh(softplus(x))` and its derivative, both of which are rational in `e^x`. Past 20 they are 1 and 0 in f32.
#[inline(always)]
fn mish_gate(x: f32) -> (f32, f32) {
    let power = exp(x.min(20.0));
    let numerator = power * (power + 2.0);
    let inverse = 1.0 / (numerator + 2.0);
    (numerator * inverse, 4.0 * power * (power + 1.0) * inverse * inverse)
}
