//! Dense attention: copies out a head's tokens, and redoes the softmax in the backward pass.

use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::softmax::{drop_keys, softmax};
use super::tiles::Tiles;
use crate::kernels::attention::{DenseInputs, MASKED, Mask, rotary_tables};
use crate::kernels::dropout::DropoutParams;
use crate::kernels::host::matrix::{Line, Matrix, PANEL};
use crate::kernels::host::threads::spread;
use crate::kernels::host::values::Values;
use crate::kernels::pieces;
use crate::tensors::tensor;

/// The layout of a matrix of queries, keys or values. A task is one head of one sequence.
#[derive(Clone, Copy)]
struct Shape {
    sequences: usize,
    heads: usize,
    length: usize,
    width: usize,
    is_time_major: bool,
}

struct Problem {
    qkv: [Values; 3],
    shapes: [Shape; 3],
    mask: HostMask,
    /// With a seed for each head of each query.
    dropout: Option<(DropoutParams, Vec<u32>)>,
}

/// A [`Mask`]'s values.
enum HostMask {
    Full,
    Padding(Values),
    Distance { positions: Box<Values>, sharpness: Values },
    Causal { rotary: [Vec<f32>; 2] },
}

pub fn forward(inputs: &DenseInputs) -> Tensor<2> {
    let problem = Problem::of(inputs);
    let shape = problem.output_shape();
    let mut staged = shape.staging();
    spread(staged.all_mut().chunks_exact_mut(shape.task_size()).enumerate(), 2 * problem.cost(), |(task, output)| {
        Tiles::for_forward(problem.matrices(&problem.load(task)), |tiles| {
            for queries in pieces(0..shape.length, PANEL) {
                let output = &mut output[queries.start * shape.width..];
                let mask = |scores: &mut [Line]| problem.mask(scores, task, &queries);
                let dropout = |powers: &mut [Line]| problem.dropout(powers, task, &queries);
                let (_, sums) = tiles.forward(&queries, &[problem.seen_by(&queries)], output, mask, dropout);
                let rows = output.chunks_exact_mut(shape.width).zip(&sums[..queries.len()]);
                rows.for_each(|(row, sum)| row.iter_mut().for_each(|value| *value /= sum));
            }
        });
    });
    shape.unstage(staged)
}

/// The gradients of the queries, keys and values, and that of the sharpness, which is zero if the mask has none.
pub fn backward(inputs: &DenseInputs, gradient: Tensor<2>) -> ([Tensor<2>; 3], Tensor<1>) {
    let problem = Problem::of(inputs);
    let gradient = Values::of(gradient);
    let mut staged = problem.shapes.map(|shape| (shape, shape.staging()));
    let mut sharpness = vec![0.0; inputs.sequences * inputs.heads];
    let [dq, dk, dv] = staged.each_mut().map(|(shape, part)| part.all_mut().chunks_exact_mut(shape.task_size()));
    let tasks = dq.zip(dk).zip(dv).zip(&mut sharpness).enumerate();
    spread(tasks, 5 * problem.cost(), |(task, (((dq, dk), dv), sharpness))| {
        *sharpness = problem.backward(task, &gradient, [dq, dk, dv]);
    });

    let of_head = |head: usize| sharpness[head..].iter().step_by(inputs.heads).sum::<f32>();
    let sharpness = tensor((0..inputs.heads).map(of_head).collect(), [inputs.heads], &Device::flex());
    (staged.map(|(shape, part)| shape.unstage(part)), sharpness)
}

impl Shape {
    fn task_size(self) -> usize {
        self.length * self.width
    }

    /// Room for one task's values after another's.
    fn staging(self) -> Values {
        Values::unset([self.sequences * self.length, self.heads * self.width])
    }

    /// Where a task's segment of each of its rows is in the matrix.
    fn segments(self, task: usize) -> impl Iterator<Item = Range<usize>> {
        let (sequence, head) = (task / self.heads, task % self.heads);
        let (first, step) = if self.is_time_major { (sequence, self.sequences) } else { (sequence * self.length, 1) };
        let starts = (0..self.length).map(move |at| ((first + at * step) * self.heads + head) * self.width);
        starts.map(move |start| start..start + self.width)
    }

    fn gather(self, matrix: &Values, task: usize) -> Vec<f32> {
        let all = matrix.all();
        let mut own = Vec::with_capacity(self.task_size());
        self.segments(task).for_each(|segment| own.extend_from_slice(&all[segment]));
        own
    }

    fn unstage(self, staged: Values) -> Tensor<2> {
        let mut matrix = self.staging();
        let all = matrix.all_mut();
        for (task, own) in staged.all().chunks_exact(self.task_size()).enumerate() {
            self.segments(task).zip(own.chunks_exact(self.width)).for_each(|(to, from)| all[to].copy_from_slice(from));
        }
        // This gives its memory back to the pool.
        staged.into_tensor::<2>();
        matrix.into_tensor()
    }
}

impl Problem {
    fn of(&DenseInputs { ref qkv, heads, sequences, ref mask, ref dropout }: &DenseInputs) -> Problem {
        let is_time_major = matches!(mask, Mask::Causal);
        let shape = |[rows, dim]: [usize; 2]| Shape {
            sequences,
            heads,
            length: rows / sequences,
            width: dim / heads,
            is_time_major,
        };
        let shapes = qkv.each_ref().map(Tensor::dims).map(shape);
        let mask = match mask.clone() {
            Mask::Full => HostMask::Full,
            Mask::Padding(real) => HostMask::Padding(Values::of(real)),
            Mask::Distance { positions, sharpness } => {
                HostMask::Distance { positions: Values::of(*positions).into(), sharpness: Values::of(sharpness) }
            }
            Mask::Causal => HostMask::Causal { rotary: rotary_tables(0..shapes[1].length, shapes[1].width) },
        };
        let dropout = dropout.as_ref().map(|mask| (mask.params(), mask.row_seeds(qkv[0].dims()[0] * heads)));
        Problem { qkv: qkv.clone().map(Values::of), shapes, mask, dropout }
    }

    fn output_shape(&self) -> Shape {
        Shape { width: self.shapes[2].width, ..self.shapes[0] }
    }

    /// The multiply-adds of all scores.
    fn cost(&self) -> usize {
        self.qkv[2].all().len() * self.shapes[0].length
    }

    /// Rotates the last time steps' queries or keys, forwards for a `direction` of 1 and back for -1.
    fn rotate(&self, rows: &mut [f32], direction: f32) {
        let HostMask::Causal { rotary: [cos, sin] } = &self.mask else { return };
        let half = self.shapes[0].width / 2;
        let skipped = cos.len() - rows.len() / 2;
        let angles = cos[skipped..].chunks_exact(half).zip(sin[skipped..].chunks_exact(half));
        for (row, (cos, sin)) in rows.chunks_exact_mut(self.shapes[0].width).zip(angles) {
            let (first, second) = row.split_at_mut(half);
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - direction * *b * sin, direction * *a * sin + *b * cos);
            }
        }
    }

    fn scale(&self, queries: &mut [f32]) {
        let scale = 1.0 / (self.shapes[0].width as f32).sqrt();
        queries.iter_mut().for_each(|value| *value *= scale);
    }

    /// A task's scaled queries, its keys and its values.
    fn load(&self, task: usize) -> [Vec<f32>; 3] {
        let mut qkv = [0, 1, 2].map(|part| self.shapes[part].gather(&self.qkv[part], task));
        qkv[..2].iter_mut().for_each(|part| self.rotate(part, 1.0));
        self.scale(&mut qkv[0]);
        qkv
    }

    fn matrices<'a>(&self, qkv: &'a [Vec<f32>; 3]) -> [Matrix<'a>; 3] {
        std::array::from_fn(|part| {
            let Shape { length, width, .. } = self.shapes[part];
            Matrix::new(&qkv[part], length, width, width)
        })
    }

    /// The part of a mask's values that belongs to a task's sequence.
    fn of_sequence<'a>(&self, all: &'a Values, task: usize) -> &'a [f32] {
        let length = all.all().len() / self.shapes[1].sequences;
        &all.all()[task / self.shapes[1].heads * length..][..length]
    }

    /// The keys that any of these queries sees.
    fn seen_by(&self, queries: &Range<usize>) -> Range<usize> {
        let later = if matches!(self.mask, HostMask::Causal { .. }) { self.shapes[0].length - queries.end } else { 0 };
        0..self.shapes[1].length - later
    }

    fn mask(&self, scores: &mut [Line], task: usize, queries: &Range<usize>) {
        match &self.mask {
            HostMask::Full => {}
            HostMask::Padding(real) => {
                let padded = scores.iter_mut().zip(self.of_sequence(real, task)).filter(|(_, real)| **real == 0.0);
                padded.for_each(|(line, _)| line.fill(MASKED));
            }
            HostMask::Distance { positions, sharpness } => {
                let positions = self.of_sequence(positions, task).as_chunks().0;
                let sharpness = sharpness.all()[task % self.shapes[1].heads];
                less_for_distance(scores, positions, &by_axis(&positions[queries.clone()]), sharpness);
            }
            HostMask::Causal { .. } => {
                let first = scores.len() - queries.len();
                scores[first..].iter_mut().zip(0..).for_each(|(line, later)| line[..later].fill(MASKED));
            }
        }
    }

    fn dropout(&self, lines: &mut [Line], task: usize, queries: &Range<usize>) {
        let Some((params, seeds)) = &self.dropout else { return };
        let Shape { heads, length, .. } = self.shapes[0];
        let seed = |query: usize| seeds[(task / heads * length + query) * heads + task % heads];
        drop_keys(lines, &std::array::from_fn(|at| seed((queries.start + at).min(length - 1))), *params);
    }

    /// Writes one task's gradients, and returns that of its sharpness.
    fn backward(&self, task: usize, gradient: &Values, [dq, dk, dv]: [&mut [f32]; 3]) -> f32 {
        let shape = self.output_shape();
        let gradient = shape.gather(gradient, task);
        let mut dsharpness = 0.0;
        dk.fill(0.0);
        dv.fill(0.0);
        Tiles::for_backward(self.matrices(&self.load(task)), |tiles| {
            for queries in pieces(0..shape.length, PANEL) {
                let dy = &gradient[queries.start * shape.width..];
                tiles.backward(&queries, &[self.seen_by(&queries)], dy, [dq, dk, dv], |scores, dweights| {
                    self.mask(scores, task, &queries);
                    let (_, sums) = softmax(scores, queries.len());
                    self.dropout(dweights, task, &queries);
                    through_softmax(scores, dweights, &sums, queries.len());
                    self.dropout(scores, task, &queries);
                    if let HostMask::Distance { positions, .. } = &self.mask {
                        let positions = self.of_sequence(positions, task).as_chunks().0;
                        let sums = by_distance(dweights, positions, &by_axis(&positions[queries.clone()]));
                        dsharpness -= sums[..queries.len()].iter().sum::<f32>();
                    }
                });
            }
        });
        self.scale(dq);
        [dq, dk].into_iter().for_each(|part| self.rotate(part, -1.0));
        dsharpness
    }
}

fn by_axis(positions: &[[f32; 2]]) -> [Line; 2] {
    [0, 1].map(|axis| std::array::from_fn(|at| positions.get(at).map_or(0.0, |position| position[axis])))
}

#[inline(always)]
fn squared_distance(key: &[f32; 2], queries: &[Line; 2], column: usize) -> f32 {
    let [down, across] = [queries[0][column] - key[0], queries[1][column] - key[1]];
    down * down + across * across
}

vectorised! {
    fn less_for_distance(scores: &mut [Line], keys: &[[f32; 2]], queries: &[Line; 2], sharpness: f32) {
        for (line, key) in scores.iter_mut().zip(keys) {
            (0..PANEL).for_each(|column| line[column] -= sharpness * squared_distance(key, queries, column));
        }
    }

    /// Each column's sum, with the squared distances as weights.
    fn by_distance(lines: &[Line], keys: &[[f32; 2]], queries: &[Line; 2]) -> Line {
        let mut sums = [0.0; PANEL];
        for (line, key) in lines.iter().zip(keys) {
            (0..PANEL).for_each(|column| sums[column] += line[column] * squared_distance(key, queries, column));
        }
        sums
    }

    /// Turns `powers` into weights, and the weights' `gradients` into those of the scores.
    fn through_softmax(powers: &mut [Line], gradients: &mut [Line], sums: &Line, columns: usize) {
        let shares: Line = std::array::from_fn(|column| if column < columns { 1.0 / sums[column] } else { 0.0 });
        let mut along = [0.0; PANEL];
        for (powers, gradients) in powers.iter_mut().zip(gradients.iter()) {
            for column in 0..PANEL {
                powers[column] *= shares[column];
                along[column] += powers[column] * gradients[column];
            }
        }
        for (weights, gradients) in powers.iter().zip(gradients) {
            (0..PANEL).for_each(|column| gradients[column] = weights[column] * (gradients[column] - along[column]));
        }
    }
}
