//! Convolutions with small weights, unfolded a block of places at a time so that the copies never leave the cache.
//!
//! A window's values keep the order that they have in the image, tap by tap, and the weight is laid out to match.

use std::cell::RefCell;

use super::channels::{HostEpilogue, finish};
use super::parts::sum_in_parts;
use super::windows::{each_image, runs};
use crate::kernels::convolution::Geometry;
use crate::kernels::host::functions::add_to;
use crate::kernels::host::matmul::{Bands, matmul};
use crate::kernels::host::matrix::{Matrix, PANEL};
use crate::kernels::host::prefetch::CACHE_LINE;
use crate::kernels::host::threads::spread;
use crate::kernels::pieces;

/// The places in a block.
const BLOCK: usize = 4 * PANEL;

thread_local! {
    static COLUMNS: RefCell<Vec<f32>> = RefCell::default();
}

pub fn convolve(y: &mut [f32], x: &[f32], weight: Matrix, geometry: &Geometry, ending: HostEpilogue) {
    let ([places, depth], outputs) = (geometry.unfolded(), weight.rows);
    let mut right = vec![0.0; depth * outputs];
    pairs(geometry, outputs)
        .for_each(|(output, ours, theirs)| right[ours * outputs + output] = weight.line(output)[theirs]);
    let right = Matrix::new(&right, depth, outputs, outputs);
    spread(y.chunks_mut(BLOCK * outputs).enumerate(), places * depth * outputs, |(block, y)| {
        with_columns(y.len() / outputs * depth, |columns| {
            unfold(columns, block * BLOCK, x, geometry);
            matmul_into(y, in_rows(columns, depth), right);
        });
        finish(y, block * BLOCK, ending);
    });
}

pub fn input_gradient(dx: &mut [f32], dy: Matrix, weight: Matrix, geometry: &Geometry) {
    let ([_, depth], outputs) = (geometry.unfolded(), weight.rows);
    let mut right = vec![0.0; outputs * depth];
    pairs(geometry, outputs)
        .for_each(|(output, ours, theirs)| right[output * depth + ours] = weight.line(output)[theirs]);
    each_image(dx, geometry, outputs, |places, image| {
        for block in pieces(places.clone(), BLOCK) {
            with_columns(block.len() * depth, |columns| {
                matmul_into(columns, dy.block(block.clone(), 0..outputs), in_rows(&right, depth));
                fold(image, block.start - places.start, columns, geometry);
            });
        }
    });
}

pub fn weight_gradient(dweight: &mut [f32], x: &[f32], dy: Matrix, geometry: &Geometry) {
    let ([places, depth], outputs) = (geometry.unfolded(), dy.columns);
    let mut total = vec![0.0; outputs * depth];
    sum_in_parts(&mut total, places, BLOCK, |parts| {
        spread(parts.into_iter(), places * depth * outputs, |(places, sum)| {
            let mut term = vec![0.0; sum.len()];
            sum.fill(0.0);
            for block in pieces(places, BLOCK) {
                with_columns(block.len() * depth, |columns| {
                    unfold(columns, block.start, x, geometry);
                    matmul_into(&mut term, dy.block(block, 0..outputs).transpose(), in_rows(columns, depth));
                });
                add_to(sum, &term);
            }
        });
    });
    pairs(geometry, outputs)
        .for_each(|(output, ours, theirs)| dweight[output * depth + theirs] = total[output * depth + ours]);
}

/// For each of the weight's values: its row, its column in our order, and its column in PyTorch's.
fn pairs(geometry: &Geometry, outputs: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let (taps, channels) = (geometry.taps(), geometry.input[3]);
    let of_tap = move |output, tap| (0..channels).map(move |at| (output, tap * channels + at, at * taps + tap));
    (0..outputs).flat_map(move |output| (0..taps).flat_map(move |tap| of_tap(output, tap)))
}

fn in_rows(values: &[f32], width: usize) -> Matrix<'_> {
    Matrix::new(values, values.len() / width, width, width)
}

fn matmul_into(output: &mut [f32], a: Matrix, b: Matrix) {
    matmul(output, a, b, None, |_| {}, Bands::InTurn);
}

fn with_columns(length: usize, work: impl FnOnce(&mut [f32])) {
    COLUMNS.with_borrow_mut(|columns| {
        columns.resize(columns.len().max(length), 0.0);
        work(&mut columns[..length]);
    });
}

vectorised! {
    fn unfold(columns: &mut [f32], first: usize, x: &[f32], geometry: &Geometry) {
        let channels = geometry.input[3];
        for (row, runs) in columns.chunks_exact_mut(channels * geometry.taps()).zip(runs(geometry, first)) {
            let mut filled = 0;
            for run in runs {
                let (start, values) = (run.tap * channels, &x[run.values]);
                zero(&mut row[filled..start]);
                filled = start + values.len();
                copy(&mut row[start..filled], values);
            }
            zero(&mut row[filled..]);
        }
    }

    /// `first` counts from the image's first place.
    fn fold(image: &mut [f32], first: usize, columns: &[f32], geometry: &Geometry) {
        let channels = geometry.input[3];
        for (row, runs) in columns.chunks_exact(channels * geometry.taps()).zip(runs(geometry, first)) {
            for run in runs {
                image[run.values].iter_mut().zip(&row[run.tap * channels..]).for_each(|(sum, term)| *sum += term);
            }
        }
    }
}

/// Most gaps are empty, and not worth a call.
#[inline(always)]
fn zero(gap: &mut [f32]) {
    if !gap.is_empty() {
        gap.fill(0.0);
    }
}

/// A run of RGB pixels is too short for a call as well. Two moves that overlap cover it.
#[inline(always)]
fn copy(to: &mut [f32], from: &[f32]) {
    if (CACHE_LINE..=2 * CACHE_LINE).contains(&from.len()) {
        for start in [0, from.len() - CACHE_LINE] {
            to[start..][..CACHE_LINE].copy_from_slice(&from[start..][..CACHE_LINE]);
        }
    } else {
        to.copy_from_slice(from);
    }
}
