//! Block-sparse attention with QK norm: gathers a head's tokens, and saves log-sum-exps for the backward pass.

use std::cell::RefCell;
use std::mem::take;
use std::ops::Range;

use burn::tensor::Tensor;

use super::softmax::{normalise, normalise_backward, scaled, score_gradients};
use super::tiles::Tiles;
use crate::kernels::attention::{
    Attention, BlockMask, MASKED, QueryGroup, SparseGradients, SparseInputs, SparseOutput,
};
use crate::kernels::host::Host;
use crate::kernels::host::functions::{add_to, sum};
use crate::kernels::host::matrix::{Line, Matrix, PANEL};
use crate::kernels::host::prefetch::{CACHE_LINE, needed_later};
use crate::kernels::host::threads::spread;
use crate::kernels::host::values::Values;
use crate::kernels::pieces;
use crate::kernels::reference::Reference;

/// How many places ahead a token is requested from memory.
const LEAD: usize = 8;

/// For each place in the sequence, where to write. It is empty for a token that has nothing there.
type Places<'a> = Vec<&'a mut [f32]>;

impl Attention for Host {
    fn forward(&self, sparse: &SparseInputs) -> SparseOutput {
        if sparse.width() > SparseInputs::WIDEST_HEAD {
            return Reference.forward(sparse);
        }
        let inputs = Inputs::of(sparse);
        let [rows, _] = sparse.own.dims();
        let (mut output, mut log_sum_exp) =
            (Values::unset([rows, sparse.dim()]), Values::unset([rows, sparse.heads()]));
        let mut parts = [Parts::of(&mut output, inputs.width), Parts::of(&mut log_sum_exp, 1)];
        let tasks = inputs.each_head().map(|head| (parts.each_mut().map(|parts| head.take_own(parts, 1, 0)), head));
        spread(tasks, 2 * inputs.cost(), |([output, log_sum_exp], head)| head.forward(output, log_sum_exp));
        SparseOutput { values: output.into_tensor(), log_sum_exp: log_sum_exp.into_tensor() }
    }

    fn backward(&self, sparse: &SparseInputs, forward: &SparseOutput, gradient: Tensor<2>) -> SparseGradients {
        if sparse.width() > SparseInputs::WIDEST_HEAD {
            return Reference.backward(sparse, forward, gradient);
        }
        let inputs = Inputs::of(sparse);
        let width = sparse.width();
        let outputs = [forward.values.clone(), forward.log_sum_exp.clone(), gradient].map(Values::of);
        let mut own = Values::unset(sparse.own.dims());
        let mut memory = sparse.memory.as_ref().map(|memory| Values::unset(memory.dims()));
        let mut gains = vec![0.0; sparse.mask.samples() * sparse.dim()];

        let mut own_parts = Parts::of(&mut own, width);
        let mut memory_parts = memory.as_mut().map_or(Parts(Vec::new()), |memory| Parts::of(memory, width));
        let tasks = inputs.each_head().zip(gains.chunks_exact_mut(width)).map(|(head, gain)| {
            let mut parts = [0, 1, 2].map(|part| head.take_own(&mut own_parts, 3, part));
            (1..3).for_each(|part| head.take_memory(&mut memory_parts, part - 1, &mut parts[part]));
            (head, parts, gain)
        });
        let outputs = outputs.each_ref().map(Values::matrix);
        spread(tasks, 5 * inputs.cost(), |(head, parts, gain)| head.backward(outputs, parts, gain));

        let mut gain = Values::zeros([width]);
        gains.chunks_exact(width).for_each(|part| add_to(gain.all_mut(), part));
        SparseGradients { own: own.into_tensor(), memory: memory.map(Values::into_tensor), gain: gain.into_tensor() }
    }
}

struct Inputs<'a> {
    mask: &'a BlockMask,
    own: Values,
    memory: Option<Values>,
    memory_rows: usize,
    heads: usize,
    width: usize,
    /// Both gains and the scale, all applied to the queries.
    gain: Vec<f32>,
    /// What is added to the scores of the first rows' keys.
    padding: Vec<f32>,
}

impl<'a> Inputs<'a> {
    fn of(sparse: &'a SparseInputs) -> Self {
        let [q_gain, k_gain] = sparse.gains.clone().map(Values::of);
        let real = sparse.mask.real.clone().map(Values::of);
        Inputs {
            mask: &sparse.mask,
            own: Values::of(sparse.own.clone()),
            memory: sparse.memory.clone().map(Values::of),
            memory_rows: sparse.memory_rows(),
            heads: sparse.heads(),
            width: sparse.width(),
            gain: q_gain.all().iter().zip(k_gain.all()).map(|(q, k)| q * k * sparse.scale()).collect(),
            padding: real.iter().flat_map(Values::all).map(|real| (1.0 - real) * MASKED).collect(),
        }
    }

    fn each_head(&self) -> impl Iterator<Item = Head<'_>> {
        let samples = self.mask.rows.chunks_exact(self.mask.length);
        samples.flat_map(move |rows| (0..self.heads).map(move |index| Head::new(self, rows, index)))
    }

    /// The multiply-adds of all scores.
    fn cost(&self) -> usize {
        self.mask.samples() * self.mask.pairs() * self.heads * self.width
    }
}

/// An output, cut into the segments that single heads write. One that has been handed out is empty.
struct Parts<'a>(Vec<&'a mut [f32]>);

impl<'a> Parts<'a> {
    fn of(output: &'a mut Values, width: usize) -> Self {
        Parts(output.all_mut().chunks_exact_mut(width).collect())
    }
}

/// One head of one sample.
struct Head<'a> {
    inputs: &'a Inputs<'a>,
    own: Matrix<'a>,
    memory: Option<Matrix<'a>>,
    rows: &'a [u32],
    index: usize,
}

thread_local! {
    /// A head's queries, keys, values, output and gradients, in the order of its sequence.
    static BY_PLACE: RefCell<[Vec<f32>; 7]> = RefCell::default();
}

impl<'a> Head<'a> {
    fn new(inputs: &'a Inputs<'a>, rows: &'a [u32], index: usize) -> Self {
        Self { inputs, own: inputs.own.matrix(), memory: inputs.memory.as_ref().map(|rows| rows.matrix()), rows, index }
    }

    /// This head's segments of number `part` of the `of` parts that each own row has.
    fn take_own<'b>(&self, parts: &mut Parts<'b>, of: usize, part: usize) -> Places<'b> {
        let mut segment = |row| take(&mut parts.0[(row * of + part) * self.inputs.heads + self.index]);
        (0..self.rows.len()).map(|place| self.own_row(place).map(&mut segment).unwrap_or_default()).collect()
    }

    fn take_memory<'b>(&self, parts: &mut Parts<'b>, part: usize, places: &mut Places<'b>) {
        for place in (0..self.rows.len()).filter(|&place| self.own_row(place).is_none()) {
            places[place] = take(&mut parts.0[(self.rows[place] as usize * 2 + part) * self.inputs.heads + self.index]);
        }
    }

    fn forward(&self, mut output: Places, mut log_sum_exp: Places) {
        BY_PLACE.with_borrow_mut(|[q, k, v, out, ..]| {
            let out = self.sized(out);
            Tiles::for_forward(self.load([q, k, v]), |tiles| {
                for (group, queries) in self.tiles() {
                    let mask = |scores: &mut [Line]| {
                        self.hide_padding(scores, group);
                        output[queries.clone()].iter().for_each(|segment| fetch(segment));
                    };
                    let (largest, sums) = tiles.forward(&queries, &group.keys, out, mask, |_| {});
                    for (column, (place, out)) in queries.zip(out.chunks_exact(self.inputs.width)).enumerate() {
                        scaled(output[place], out, 1.0 / sums[column]);
                        log_sum_exp[place][0] = largest[column] + libm::logf(sums[column]);
                    }
                }
            });
        });
    }

    /// Writes the gradients of the queries, keys and values to `parts`, and adds that of the gain to `dgain`.
    fn backward(&self, [output, log_sum_exp, gradient]: [Matrix; 3], mut parts: [Places; 3], dgain: &mut [f32]) {
        BY_PLACE.with_borrow_mut(|[q, k, v, dy, dq, dk, dv]| {
            let width = self.inputs.width;
            let [dy, dq, dk, dv] = [dy, dq, dk, dv].map(|room| self.sized(room));
            dk.fill(0.0);
            dv.fill(0.0);
            Tiles::for_backward(self.load([q, k, v]), |tiles| {
                for (group, queries) in self.tiles() {
                    let (mut logs, mut along) = ([0.0; PANEL], [0.0; PANEL]);
                    for (column, row) in queries.clone().filter_map(|place| self.own_row(place)).enumerate() {
                        for all in [gradient, output] {
                            fetch(self.segment(all, (row + LEAD).min(all.rows - 1), 0));
                        }
                        let gradient = self.segment(gradient, row, 0);
                        dy[column * width..][..width].copy_from_slice(gradient);
                        logs[column] = log_sum_exp.line(row)[self.index];
                        along[column] = sum(gradient, self.segment(output, row, 0), |a, b| a * b);
                    }
                    tiles.backward(&queries, &group.keys, dy, [dq, dk, dv], |scores, dweights| {
                        self.hide_padding(scores, group);
                        score_gradients(scores, dweights, &logs, &along, queries.len());
                    });
                }
            });

            for place in 0..self.rows.len() {
                parts.iter().filter_map(|places| places.get(place + LEAD)).for_each(|segment| fetch(segment));
                let [q_out, k_out, v_out] = parts.each_mut().map(|places| take(&mut places[place]));
                let [dq, dk, dv] = [&*dq, dk, dv].map(|all| &all[place * width..][..width]);
                if !q_out.is_empty() {
                    normalise_backward(q_out, self.token(place, 0), dq, Some((&self.inputs.gain, dgain)));
                }
                normalise_backward(k_out, self.token(place, 1), dk, None);
                v_out.copy_from_slice(dv);
            }
        });
    }

    /// The sequence's normalised queries with their gain, its normalised keys, and its values.
    fn load<'b>(&self, rooms: [&'b mut Vec<f32>; 3]) -> [Matrix<'b>; 3] {
        let width = self.inputs.width;
        let [q, k, v] = rooms.map(|room| self.sized(room));
        for place in 0..self.rows.len() {
            let segment = place * width..(place + 1) * width;
            let later = (place + LEAD).min(self.rows.len() - 1);
            (usize::from(self.own_row(later).is_none())..3).for_each(|part| fetch(self.token(later, part)));
            if self.own_row(place).is_some() {
                normalise(&mut q[segment.clone()], self.token(place, 0), Some(&self.inputs.gain));
            }
            normalise(&mut k[segment.clone()], self.token(place, 1), None);
            scaled(&mut v[segment], self.token(place, 2), 1.0);
        }
        [q, k, v].map(|values| Matrix::new(values, self.rows.len(), width, width))
    }

    /// As many queries of one group as a line holds.
    fn tiles(&self) -> impl Iterator<Item = (&QueryGroup, Range<usize>)> {
        let groups = self.inputs.mask.groups.iter();
        groups.flat_map(|group| pieces(group.queries.clone(), PANEL).map(move |queries| (group, queries)))
    }

    fn hide_padding(&self, scores: &mut [Line], group: &QueryGroup) {
        let places = group.keys.iter().filter(|_| !self.inputs.padding.is_empty()).cloned().flatten();
        for (line, place) in scores.iter_mut().zip(places) {
            if let Some(padding) = self.inputs.padding.get(self.rows[place] as usize) {
                line.iter_mut().for_each(|score| *score += padding);
            }
        }
    }

    fn own_row(&self, place: usize) -> Option<usize> {
        (self.rows[place] as usize).checked_sub(self.inputs.memory_rows)
    }

    /// A token's query, key or value, for `part` 0, 1 or 2.
    #[inline]
    fn token(&self, place: usize, part: usize) -> &'a [f32] {
        match (self.own_row(place), self.memory) {
            (None, Some(memory)) => self.segment(memory, self.rows[place] as usize, part - 1),
            (row, _) => self.segment(self.own, row.unwrap_or_default(), part),
        }
    }

    #[inline]
    fn segment<'b>(&self, matrix: Matrix<'b>, row: usize, part: usize) -> &'b [f32] {
        &matrix.line(row)[(part * self.inputs.heads + self.index) * self.inputs.width..][..self.inputs.width]
    }

    /// A head's width for each place.
    fn sized<'b>(&self, room: &'b mut Vec<f32>) -> &'b mut [f32] {
        let length = self.rows.len() * self.inputs.width;
        room.resize(length.max(room.len()), 0.0);
        &mut room[..length]
    }
}

/// The CPU does not foresee reads of one head's segments, which lie a row apart.
fn fetch(segment: &[f32]) {
    segment.chunks(CACHE_LINE).for_each(|line| needed_later(line.as_ptr()));
}
