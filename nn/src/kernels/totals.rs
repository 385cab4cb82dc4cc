//! Adds up the pieces of many tensors together, in as few launches as their overlaps allow.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor};

use super::fused::{Fused, Job};
use super::strided::{Factor, Piece, Sum, merged};

/// A flat tensor that is the sum of its pieces, and zero where there is none.
pub struct Total {
    pub length: usize,
    pub dtype: DType,
    pub output: Output,
    pub pieces: Vec<Piece>,
}

pub enum Output {
    New,
    Overwrite(Tensor<1>),
    /// Adds to these values, in place.
    AddTo(Tensor<1>),
}

/// Evaluates `totals`. The order of all additions follows from that of the pieces.
pub fn add_up(fused: &dyn Fused, device: &Device, totals: Vec<Total>) -> Vec<Tensor<1>> {
    let mut rounds: Vec<Vec<Job>> = Vec::new();
    let mut outputs = Vec::new();
    for total in totals {
        let (output, own_rounds) = total.plan(fused, device);
        rounds.resize_with(rounds.len().max(own_rounds.len()), Vec::new);
        for (round, pieces) in rounds.iter_mut().zip(own_rounds) {
            round.extend(pieces.into_iter().map(|piece| Job { output: output.clone(), piece }));
        }
        outputs.push(output);
    }
    rounds.into_iter().for_each(|jobs| fused.write(jobs));
    outputs
}

impl Total {
    pub fn new(length: usize, dtype: DType, pieces: Vec<Piece>) -> Total {
        Total { length, dtype, output: Output::New, pieces }
    }

    pub fn add_up(self, fused: &dyn Fused, device: &Device) -> Tensor<1> {
        add_up(fused, device, vec![self]).remove(0)
    }

    /// The output, and what to write to it in each round. The pieces of a round do not overlap.
    fn plan(self, fused: &dyn Fused, device: &Device) -> (Tensor<1>, Vec<Vec<Piece>>) {
        let Total { length, dtype, output, pieces } = self;
        let mut pieces = joined_by_place(pieces);
        let (output, has_values) = match output {
            Output::New => match unchanged(&pieces, length, dtype) {
                Some(values) => return (values, Vec::new()),
                None => (fused.empty(length, dtype, device), false),
            },
            Output::Overwrite(output) => (output, false),
            Output::AddTo(output) => (output, true),
        };
        let mut rounds = Vec::new();
        if !has_values {
            if cover_once(&pieces, length) {
                return (output, vec![pieces]);
            }
            let whole = pieces.iter().position(|piece| piece.elements() == length);
            let zeros = || Piece::at(0, Sum { shape: vec![length], terms: Vec::new() });
            rounds.push(vec![whole.map_or_else(zeros, |whole| pieces.remove(whole))]);
        }
        for mut piece in pieces {
            let so_far = Factor::new(&output, piece.start, piece.strides.clone());
            piece.sum = Sum::product(&piece.sum.shape, &[], vec![so_far]).plus(piece.sum);
            rounds.push(vec![piece]);
        }
        (output, rounds)
    }
}

fn joined_by_place(pieces: Vec<Piece>) -> Vec<Piece> {
    let mut joined: Vec<Piece> = Vec::new();
    for piece in pieces.into_iter().filter(|piece| piece.elements() > 0) {
        let is_same = |other: &&mut Piece| {
            other.start == piece.start && other.strides == piece.strides && other.sum.shape == piece.sum.shape
        };
        match joined.iter_mut().find(is_same) {
            Some(same) => same.sum.terms.extend(piece.sum.terms),
            None => joined.push(piece),
        }
    }
    joined
}

/// The tensor that `pieces` would only copy, if there is one.
fn unchanged(pieces: &[Piece], length: usize, dtype: DType) -> Option<Tensor<1>> {
    let [piece] = pieces else { return None };
    let Factor { values, strides, .. } = piece.sum.factors().next().filter(|_| piece.sum.is_view())?;
    let is_whole = piece.elements() == length && values.dims() == [length] && values.dtype() == dtype;
    (is_whole && strides.starts_with(&piece.strides)).then(|| Tensor::clone(values))
}

fn cover_once(pieces: &[Piece], length: usize) -> bool {
    let mut spans = Vec::from_iter(pieces.iter().flat_map(Piece::spans));
    spans.sort_by_key(|span| span.start);
    spans.into_iter().try_fold(0, |end, span| (span.start == end).then_some(span.end)) == Some(length)
}

impl Piece {
    fn elements(&self) -> usize {
        self.sum.shape.iter().product()
    }

    /// The consecutive segments of its place.
    fn spans(&self) -> Vec<Range<usize>> {
        let mut axes = merged(&self.sum.shape, &self.strides);
        let span = axes.pop_if(|(_, stride)| *stride == 1).map_or(1, |(length, _)| length);
        let mut starts = vec![self.start];
        for (length, stride) in axes {
            starts = starts.into_iter().flat_map(|start| (0..length).map(move |at| start + at * stride)).collect();
        }
        starts.into_iter().map(|start| start..start + span).collect()
    }
}
