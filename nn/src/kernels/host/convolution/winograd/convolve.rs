//! The convolution, and its input's gradient, which is a convolution with the weight transposed and flipped.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::tiling::{Planes, ROOMS, Tiling};
use super::transforms::transform;
use super::weights::split_flipped;
use crate::kernels::convolution::Geometry;
use crate::kernels::host::convolution::channels::HostEpilogue;
use crate::kernels::host::matrix::{Line, Lines, Matrix, PANEL, fill};
use crate::kernels::host::prefetch::{CACHE_LINE, needed_later};
use crate::kernels::host::threads::spread;
use crate::kernels::host::tiles::{Left, Start, in_widest_vectors, multiply};
use crate::kernels::pieces;

/// The inputs and the outputs of a block of the weight.
const DEPTH: usize = 64;
const BREADTH: usize = 2 * PANEL;

pub fn forward<const H: usize, const W: usize>(
    y: &mut [f32],
    x: &[f32],
    weight: Matrix,
    geometry: &Geometry,
    finish: HostEpilogue,
) {
    let channels = geometry.input[3];
    let x = Matrix::new(x, x.len() / channels, channels, channels);
    Pass::<H, W> { tiling: Tiling::of(geometry), x, weight, is_backward: false, finish }.run(y);
}

pub fn input_gradient<const H: usize, const W: usize>(dx: &mut [f32], dy: Matrix, weight: Matrix, geometry: &Geometry) {
    let [ones, zeros] = [1.0, 0.0].map(|value| vec![value; geometry.input[3]]);
    let finish = HostEpilogue { scale: &ones, shift: &zeros, residual: None, relu: false };
    Pass::<H, W> { tiling: Tiling::of(geometry), x: dy, weight, is_backward: true, finish }.run(dx);
}

#[derive(Clone, Copy)]
struct Pass<'a, const H: usize, const W: usize> {
    tiling: Tiling<H, W>,
    /// A row for each pixel.
    x: Matrix<'a>,
    weight: Matrix<'a>,
    is_backward: bool,
    finish: HostEpilogue<'a>,
}

/// Some outputs of one block of tiles.
struct Task<'a, 'b> {
    tiles: Range<usize>,
    outputs: Range<usize>,
    /// Those outputs of each pixel of each tile. Outside the image there are none.
    pixels: &'b mut [&'a mut [f32]],
}

impl<const H: usize, const W: usize> Pass<'_, H, W> {
    const AREA: usize = Tiling::<H, W>::TILE[0] * Tiling::<H, W>::TILE[1];

    fn run(self, y: &mut [f32]) {
        let (tiles, block, outputs) = (self.tiling.count(), self.tiling.block(), self.finish.scale.len());
        let cost = tiles.max(PANEL) * Tiling::<H, W>::POINTS * self.x.columns * outputs;
        let share = super::share(outputs, tiles.div_ceil(block), cost);

        let mut rows = Vec::from_iter(y.chunks_exact_mut(outputs));
        let mut shares = Vec::from_iter(pieces(0..outputs, share).map(|outputs| {
            let mut pixels = Vec::with_capacity(tiles * Self::AREA);
            for place in (0..tiles).map(|tile| self.tiling.pixels(tile, Tiling::<H, W>::TILE)) {
                let mut take = |index| rows[place(index)?].split_off_mut(..outputs.len());
                pixels.extend((0..Self::AREA).map(|index| take(index).unwrap_or_default()));
            }
            (outputs, pixels)
        }));
        let tasks = shares.iter_mut().flat_map(|(outputs, pixels)| {
            let blocks = pieces(0..tiles, block).zip(pixels.chunks_mut(block * Self::AREA));
            blocks.map(|(tiles, pixels)| Task { tiles, outputs: outputs.clone(), pixels })
        });
        spread(tasks, cost, |task| ROOMS.with_borrow_mut(|rooms| in_widest_vectors(Work(self, task, rooms))));
    }

    #[inline(always)]
    fn compute<S: Simd>(self, simd: S, mut task: Task, [left, right, results, taps]: &mut [Lines; 4]) {
        let (points, tiles, inputs) = (Tiling::<H, W>::POINTS, task.tiles.len(), self.x.columns);
        let mut left = Planes::new(left, points, [tiles, inputs], DEPTH);
        self.tiling.transform_tiles(simd, &Tiling::<H, W>::INPUT, self.x, task.tiles.clone(), &mut left);
        for outputs in pieces(task.outputs.clone(), BREADTH) {
            let mut results = Planes::new(results, points, [tiles, BREADTH], BREADTH);
            for (chunk, inputs) in pieces(0..inputs, DEPTH).enumerate() {
                let mut right = Planes::new(right, points, [inputs.len(), outputs.len()], PANEL);
                for (panel, outputs) in pieces(outputs.clone(), PANEL).enumerate() {
                    let taps = taps.take(inputs.len() * H * W);
                    self.read_taps(taps, inputs.clone(), outputs.clone());
                    Self::transform_taps(simd, taps, outputs.len(), &mut right, panel);
                }
                let start = if chunk == 0 { Start::Zero } else { Start::Output };
                for point in 0..points {
                    let left = Left::Rows(Matrix::new(left.starting_at(chunk, point, 0), tiles, inputs.len(), DEPTH));
                    let right = right.panels(0, point, outputs.len());
                    multiply(results.starting_at_mut(0, point, 0), BREADTH, start, left, right);
                }
            }
            self.write(simd, &results, outputs, &mut task);
        }
    }

    /// Fills a line with `outputs` for each of `inputs` and each tap.
    #[inline(always)]
    fn read_taps(self, lines: &mut [Line], inputs: Range<usize>, outputs: Range<usize>) {
        let of_taps = |channels: Range<usize>| channels.start * H * W..channels.end * H * W;
        if !self.is_backward {
            return fill(lines, self.weight.block(outputs, of_taps(inputs)).transpose());
        }
        let block = self.weight.block(inputs, of_taps(outputs));
        for (row, lines) in lines.chunks_exact_mut(H * W).enumerate() {
            // The CPU does not guess addresses that lie pages apart.
            for offset in (0..=block.columns).step_by(CACHE_LINE) {
                needed_later(block.line(row).as_ptr().wrapping_add(4 * block.stride + offset));
            }
            split_flipped::<H, W>(lines, block.line(row));
        }
    }

    #[inline(always)]
    fn transform_taps<S: Simd>(simd: S, lines: &[Line], outputs: usize, planes: &mut Planes, panel: usize) {
        let stride = planes.stride() / S::F32_LANES;
        for (row, taps) in lines.chunks_exact(H * W).enumerate() {
            let points = S::as_mut_simd_f32s(planes.starting_at_mut(panel, 0, row)).0;
            for vector in 0..outputs.min(PANEL) / S::F32_LANES {
                transform(
                    simd,
                    &Tiling::<H, W>::KERNEL,
                    #[inline(always)]
                    |tap| S::as_simd_f32s(&taps[tap]).0[vector],
                    #[inline(always)]
                    |point, value| points[point * stride + vector] = value,
                );
            }
        }
    }

    /// Transforms `results` back into `outputs` of the task's pixels, through the epilogue.
    #[inline(always)]
    fn write<S: Simd>(self, simd: S, results: &Planes, outputs: Range<usize>, task: &mut Task) {
        let HostEpilogue { scale, shift, residual, .. } = self.finish;
        let width = scale.len();
        let [scale, shift] = [scale, shift].map(|values| S::as_simd_f32s(&values[outputs.clone()]).0);
        let (floor, stride) = (simd.splat_f32s(self.finish.floor()), results.stride() / S::F32_LANES);
        let first = (outputs.start - task.outputs.start) / S::F32_LANES;
        let ahead = 2 * Tiling::<H, W>::TILE[1] * width;
        for (row, (tile, pixels)) in task.tiles.clone().zip(task.pixels.chunks_exact_mut(Self::AREA)).enumerate() {
            let place = self.tiling.pixels(tile, Tiling::<H, W>::TILE);
            let mut added = [&[][..]; 16];
            for (index, added) in added[..Self::AREA].iter_mut().enumerate() {
                if let (Some(residual), Some(pixel)) = (residual, place(index)) {
                    *added = S::as_simd_f32s(&residual[pixel * width..][outputs.clone()]).0;
                }
            }
            let points = S::as_simd_f32s(results.starting_at(0, 0, row)).0;
            for (vector, (&scale, &shift)) in scale.iter().zip(shift).enumerate() {
                transform(
                    simd,
                    &const { [Tiling::<H, W>::OUTPUT[0].transposed(), Tiling::<H, W>::OUTPUT[1].transposed()] },
                    #[inline(always)]
                    |point| points[point * stride + vector],
                    #[inline(always)]
                    |index, value| {
                        let Some(output) = S::as_mut_simd_f32s(pixels[index]).0.get_mut(first + vector) else { return };
                        needed_later(std::ptr::from_ref(output).cast::<f32>().wrapping_add(ahead));
                        let mut value = simd.mul_add_f32s(value, scale, shift);
                        if let Some(added) = added[index].get(vector) {
                            needed_later(std::ptr::from_ref(added).cast::<f32>().wrapping_add(ahead));
                            value = simd.add_f32s(value, *added);
                        }
                        *output = simd.select_f32s(simd.less_than_f32s(value, floor), floor, value);
                    },
                );
            }
        }
    }
}

struct Work<'a, 'b, const H: usize, const W: usize>(Pass<'b, H, W>, Task<'a, 'b>, &'b mut [Lines; 4]);

impl<const H: usize, const W: usize> WithSimd for Work<'_, '_, H, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.0.compute(simd, self.1, self.2);
    }
}
