//! Winograd's minimal filtering (Lavin and Gray, arXiv 1509.09308), for 3 × 3 kernels and for those of 5 in 1-D.
//!
//! A tile of 4 × 4 outputs takes 36 multiplications for each pair of channels in place of 144, and one of 4 outputs
//! takes 8 in place of 20. Tiles and weights are transformed to that many *points*, each point is one matmul, and the
//! results are transformed back. All this happens a cache-sized block at a time. That includes the weights, since
//! transforming them again is quicker than reading a larger copy from memory.

mod convolve;
mod gradient;
mod tiling;
mod transforms;
mod weights;

use super::channels::HostEpilogue;
use crate::kernels::convolution::Geometry;
use crate::kernels::host::matrix::Matrix;
use crate::kernels::host::threads::threads_for;
use tiling::Tiling;

/// Channels come in multiples of this, which are whole vectors on any CPU.
const LANES: usize = 16;

/// The three passes for one size of kernel.
pub struct Winograd {
    pub convolve: fn(&mut [f32], &[f32], Matrix, &Geometry, HostEpilogue),
    pub input_gradient: fn(&mut [f32], Matrix, Matrix, &Geometry),
    pub weight_gradient: fn(&mut [f32], &[f32], Matrix, &Geometry),
}

impl Winograd {
    /// `None` if the convolution has another shape, or if its images are too small to gain.
    pub fn suiting(geometry: &Geometry, outputs: usize) -> Option<Self> {
        let keeps_size = geometry.stride == 1 && geometry.padding == geometry.kernel.map(|side| side / 2);
        let has_whole_vectors = geometry.input[3].is_multiple_of(LANES) && outputs.is_multiple_of(LANES);
        match geometry.kernel {
            _ if !keeps_size || !has_whole_vectors => None,
            [3, 3] => Self::if_it_gains::<3, 3>(geometry),
            [1, 5] => Self::if_it_gains::<1, 5>(geometry),
            _ => None,
        }
    }

    fn if_it_gains<const H: usize, const W: usize>(geometry: &Geometry) -> Option<Self> {
        let multiplications = Tiling::<H, W>::of(geometry).count() * Tiling::<H, W>::POINTS;
        (2 * multiplications <= geometry.unfolded()[0] * H * W).then_some(Self {
            convolve: convolve::forward::<H, W>,
            input_gradient: convolve::input_gradient::<H, W>,
            weight_gradient: gradient::weight_gradient::<H, W>,
        })
    }
}

/// How many of the outputs a task takes. Tasks that share tiles each transform them, so the outputs are cut no more
/// than it takes to keep all threads busy. No result depends on it.
fn share(outputs: usize, blocks: usize, cost: usize) -> usize {
    let threads = threads_for(cost);
    let is_even = |tasks: usize| 8 * tasks.next_multiple_of(threads) <= 9 * tasks;
    let cuts = (1..threads).find(|cuts| is_even(blocks * cuts)).unwrap_or(threads);
    outputs.div_ceil(cuts).next_multiple_of(LANES)
}
