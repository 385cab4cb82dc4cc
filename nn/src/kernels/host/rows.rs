//! Operations that treat each row alike, in one pass over memory.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::Host;
use super::functions::{add_to, gelu, gelu_backward, moments, sum};
use super::matrix::Matrix;
use super::threads::spread;
use super::values::Values;
use crate::kernels::dropout::{DropoutMask, DropoutParams};
use crate::kernels::{Modulation, Rows, Runs};

/// What a value costs, in multiply-adds of a matmul.
const COST: usize = 32;

impl Rows for Host {
    fn column_sums(&self, y: Tensor<2>) -> Tensor<1> {
        let y = Values::of(y);
        let mut sums = Values::zeros([y.width]);
        let total = sums.all_mut();
        y.all().chunks_exact(y.width).for_each(|row| add_to(total, row));
        sums.into_tensor()
    }

    fn gelu(&self, y: Tensor<2>) -> Tensor<2> {
        let mut out = Values::unset(y.dims());
        let y = Values::of(y);
        each_tile(&mut out, Runs::uniform(y.matrix().rows), 0, |rows, out, _| gelu(out, y.rows(rows)));
        out.into_tensor()
    }

    fn gelu_backward(&self, y: Tensor<2>, gradient: Tensor<2>) -> Tensor<2> {
        let mut dy = Values::unset(y.dims());
        let y = Values::of(y);
        let gradient = Values::of(gradient);
        each_tile(&mut dy, Runs::uniform(y.matrix().rows), 0, |rows, dy, _| {
            gelu_backward(dy, y.rows(rows.clone()), gradient.rows(rows));
        });
        dy.into_tensor()
    }

    fn norm(&self, x: Tensor<2>, by: &Modulation, eps: f32, _: DType) -> Tensor<2> {
        let mut y = Values::unset(x.dims());
        let x = Values::of(x);
        let table = Table::of(by);
        each_tile(&mut y, by.runs, 0, |rows, y, _| norm(y, x.rows(rows.clone()), table.parts(rows, x.width), eps));
        y.into_tensor()
    }

    fn norm_backward(&self, x: Tensor<2>, by: &Modulation, eps: f32, gradient: Tensor<2>) -> [Tensor<2>; 2] {
        let mut dx = Values::unset(x.dims());
        let x = Values::of(x);
        let dy = Values::of(gradient);
        let table = Table::of(by);
        let sums = each_tile(&mut dx, by.runs, 2 * x.width, |rows, dx, sums| {
            let [_, gain] = table.parts(rows.clone(), x.width);
            dx.copy_from_slice(dy.rows(rows.clone()));
            norm_backward(dx, sums, x.rows(rows), gain, eps);
        });
        [dx.into_tensor(), table.gradient(x.matrix(), &sums)]
    }

    fn dropout(&self, x: Tensor<2>, mask: &DropoutMask) -> Tensor<2> {
        let [rows, _] = x.dims();
        let mut y = Values::unset(x.dims());
        let x = Values::of(x);
        let seeds = mask.row_seeds(rows);
        let params = mask.params();
        each_tile(&mut y, Runs::uniform(rows), 0, |rows, y, _| dropout(y, x.rows(rows.clone()), &seeds[rows], params));
        y.into_tensor()
    }

    fn gated_add(&self, x: Tensor<2>, y: Tensor<2>, gate: &Modulation) -> Tensor<2> {
        let mut sum = Values::unset(x.dims());
        let x = Values::of(x);
        let y = Values::of(y);
        let table = Table::of(gate);
        each_tile(&mut sum, gate.runs, 0, |rows, sum, _| {
            let [gate] = table.parts(rows.clone(), x.width);
            gated_add(sum, x.rows(rows.clone()), y.rows(rows), gate);
        });
        sum.into_tensor()
    }

    fn gated_add_backward(&self, y: Tensor<2>, gate: &Modulation, gradient: Tensor<2>) -> [Tensor<2>; 2] {
        let mut dy = Values::unset(y.dims());
        let y = Values::of(y);
        let dx = Values::of(gradient);
        let table = Table::of(gate);
        let sums = each_tile(&mut dy, gate.runs, y.width, |rows, dy, sums| {
            let [gate] = table.parts(rows.clone(), y.width);
            gated_add_backward(dy, sums, y.rows(rows.clone()), dx.rows(rows), gate);
        });
        [dy.into_tensor(), table.gradient(y.matrix(), &sums)]
    }
}

/// Gives `work` each tile's rows, its part of `output`, and `span` zeros to sum into. Returns those sums.
fn each_tile(
    output: &mut Values,
    runs: Runs,
    span: usize,
    work: impl Fn(Range<usize>, &mut [f32], &mut [f32]) + Send + Sync,
) -> Vec<f32> {
    let width = output.width;
    let mut output = output.all_mut();
    let rows = output.len() / width;
    let cost = COST * output.len();
    let mut sums = vec![0.0; runs.tiles(rows).count() * span];
    let mut rest = sums.as_mut_slice();
    let tiles = runs
        .tiles(rows)
        .filter_map(|tile| Some((output.split_off_mut(..tile.len() * width)?, rest.split_off_mut(..span)?, tile)));
    spread(tiles, cost, |(output, sums, tile)| work(tile, output, sums));
    sums
}

struct Table<'a> {
    values: Values,
    by: &'a Modulation,
}

impl<'a> Table<'a> {
    fn of(by: &'a Modulation) -> Self {
        Self { values: Values::of(by.table.clone()), by }
    }

    fn parts<const N: usize>(&self, tile: Range<usize>, width: usize) -> [&[f32]; N] {
        let table = self.values.matrix();
        let level = table.line(self.by.runs.level(tile.start, table.rows));
        std::array::from_fn(|index| &level[(self.by.part + index) * width..][..width])
    }

    /// From the `sums` of each tile of `modulated`.
    fn gradient(&self, modulated: Matrix, sums: &[f32]) -> Tensor<2> {
        let [levels, width] = self.by.table.dims();
        let runs = self.by.runs;
        let mut gradient = Values::zeros([levels, width]);
        let span = sums.len() / runs.tiles(modulated.rows).count();
        let parts = &mut gradient.all_mut()[self.by.part * modulated.columns..];
        for (tile, sums) in runs.tiles(modulated.rows).zip(sums.chunks_exact(span)) {
            add_to(&mut parts[runs.level(tile.start, levels) * width..], sums);
        }
        gradient.into_tensor()
    }
}

vectorised! {
    fn norm(y: &mut [f32], x: &[f32], parts: [&[f32]; 2], eps: f32) {
        let [bias, gain] = parts;
        for (y, x) in y.chunks_exact_mut(gain.len()).zip(x.chunks_exact(gain.len())) {
            let (mean, scale) = moments(x, true, eps);
            for ((y, x), (&gain, &bias)) in y.iter_mut().zip(x).zip(gain.iter().zip(bias)) {
                *y = ((x - mean) * scale).mul_add(gain, bias);
            }
        }
    }

    /// `gradient` comes as that of the output, and leaves as that of `x`.
    fn norm_backward(gradient: &mut [f32], sums: &mut [f32], x: &[f32], gain: &[f32], eps: f32) {
        let (dbias, dgain) = sums.split_at_mut(gain.len());
        for (dy, x) in gradient.chunks_exact_mut(gain.len()).zip(x.chunks_exact(gain.len())) {
            let (mean, scale) = moments(x, true, eps);
            let width = gain.len() as f32;
            for (((dy, x), gain), (dbias, dgain)) in dy.iter_mut().zip(x).zip(gain).zip(dbias.iter_mut().zip(&mut *dgain)) {
                *dbias += *dy;
                *dgain += *dy * (x - mean) * scale;
                *dy *= gain;
            }
            let along = sum(x, dy, |x, dy| (x - mean) * dy) * scale / width;
            let offset = sum(dy, dy, |dy, _| dy) / width;
            for (dy, x) in dy.iter_mut().zip(x) {
                *dy = (*dy - offset - (x - mean) * scale * along) * scale;
            }
        }
    }

    fn dropout(y: &mut [f32], x: &[f32], seeds: &[u32], params: DropoutParams) {
        let width = x.len() / seeds.len();
        for ((y, x), &seed) in y.chunks_exact_mut(width).zip(x.chunks_exact(width)).zip(seeds) {
            for (column, (y, x)) in y.iter_mut().zip(x).enumerate() {
                *y = x * params.factor(seed, column as u32);
            }
        }
    }

    fn gated_add(sum: &mut [f32], x: &[f32], y: &[f32], gate: &[f32]) {
        let width = gate.len();
        for ((sum, x), y) in sum.chunks_exact_mut(width).zip(x.chunks_exact(width)).zip(y.chunks_exact(width)) {
            for (((sum, &x), y), &gate) in sum.iter_mut().zip(x).zip(y).zip(gate) {
                *sum = y.mul_add(gate, x);
            }
        }
    }

    fn gated_add_backward(dy: &mut [f32], dgate: &mut [f32], y: &[f32], dx: &[f32], gate: &[f32]) {
        let width = gate.len();
        for ((dy, y), dx) in dy.chunks_exact_mut(width).zip(y.chunks_exact(width)).zip(dx.chunks_exact(width)) {
            for (((dy, y), dx), (gate, dgate)) in dy.iter_mut().zip(y).zip(dx).zip(gate.iter().zip(&mut *dgate)) {
                *dy = dx * gate;
                *dgate += dx * y;
            }
        }
    }
}
