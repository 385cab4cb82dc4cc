//! The one exchange of a step that reaches the host: the gradient's norm, the losses, and the decision to save or stop.

use burn::tensor::{DType, Device};
use lockstep_collective::share;
#[cfg(feature = "cuda")]
use lockstep_nn::cuda::{Pinned, Queue};
use lockstep_nn::kernels::CHUNK;
use lockstep_nn::optimizer::chunk_squares;
use lockstep_nn::{Buffer, Source};
use lockstep_policy::model::Report;
use lockstep_run::Result;

use super::layout::Layout;
use crate::process_group::ProcessGroup;

/// In values. NCCL moves rows that begin at multiples of 16 bytes faster.
const ALIGNMENT: usize = 4;

/// What a rank would like to follow its step. Clocks and signals differ between ranks, so the strongest vote counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Vote {
    /// Just the next step.
    Continue,
    /// A snapshot.
    Snapshot,
    /// A checkpoint.
    Save,
    /// A checkpoint, and no further step.
    Stop,
}

/// A step's totals over all ranks. They are the same, to the bit, on every rank.
pub struct Totals {
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// Each term's mean over the global batch.
    pub losses: Vec<f64>,
    /// The sums of the model's own counters.
    pub counts: Vec<u64>,
    /// The strongest vote of any rank.
    pub vote: Vote,
}

/// A row for each rank: its vote, the sums of squares of its chunks, and its micro-batches' reports.
pub(super) struct StepStats {
    pub rows: Buffer,
    own_row: Buffer,
    /// Where in a row each bucket's chunks begin, and then the reports.
    starts: Vec<usize>,
    /// The place among the rows of each chunk, from the last parameter to the first, whichever bucket and rank have it.
    chunks: Vec<usize>,
    /// How many reports each rank has.
    reports: Vec<usize>,
    /// The numbers of a report's samples, terms and counters.
    shape: [usize; 3],
    #[cfg(feature = "cuda")]
    pinned: Option<Pinned>,
}

impl StepStats {
    /// For steps of this many micro-batches, with reports like `example`.
    pub fn new(
        layout: &Layout,
        group: &ProcessGroup,
        device: &Device,
        micro_batches: usize,
        example: &Report,
    ) -> Result<StepStats> {
        let [samples, terms] = example.losses.dims();
        let counters = example.counts.as_ref().map_or(0, |counts| counts.dims()[0]);
        let mut starts = vec![1];
        for bucket in &layout.buckets {
            starts.push(starts[starts.len() - 1] + bucket.length(group.ranks) / group.ranks / CHUNK);
        }
        let row = starts[starts.len() - 1] + micro_batches.div_ceil(group.ranks) * (samples * terms + counters);
        let row = row.next_multiple_of(ALIGNMENT);

        let mut chunks = Vec::new();
        for (bucket, elements) in (0..layout.parameters.len()).rev().map(|parameter| layout.place(parameter)) {
            let each = starts[bucket + 1] - starts[bucket];
            let own = elements.start / CHUNK..elements.end.div_ceil(CHUNK);
            chunks.extend(own.map(|chunk| chunk / each * row + starts[bucket] + chunk % each));
        }
        let rows = Buffer::zeros(group.ranks * row, DType::F32, device);
        Ok(StepStats {
            own_row: rows.slice(group.rank * row..(group.rank + 1) * row),
            #[cfg(feature = "cuda")]
            pinned: (*device != Device::flex())
                .then(|| Pinned::new(&Queue::of(device), rows.length()).map_err(lockstep_run::Error::of_gpu))
                .transpose()?,
            rows,
            starts,
            chunks,
            reports: (0..group.ranks).map(|rank| share(micro_batches, group.ranks, rank).len()).collect(),
            shape: [samples, terms, counters],
        })
    }

    /// Adds the report of this rank's micro-batch number `index`, counted from 0.
    pub fn add_report(&self, index: usize, report: Report) {
        let [samples, terms, counters] = self.shape;
        let start = self.starts[self.starts.len() - 1] + index * (samples * terms + counters);
        let middle = start + samples * terms;
        let mut pieces = vec![(self.own_row.slice(start..middle), report.losses.flatten::<1>(0, 1).into())];
        pieces.extend(report.counts.map(|counts| (self.own_row.slice(middle..middle + counters), counts.into())));
        Buffer::write_all(pieces);
    }

    /// `slices` has this rank's part of each bucket of the global gradient.
    pub fn complete(&self, slices: &[Buffer], vote: Vote) {
        for (slice, ends) in slices.iter().zip(self.starts.windows(2)) {
            chunk_squares(&self.own_row.slice(ends[0]..ends[1]), slice);
        }
        Buffer::write_all(vec![(self.own_row.slice(0..1), Source::Constant((vote as u8).into()))]);
    }

    /// Once the rows are gathered. On a GPU this is the step's wait, and `meanwhile` is called when all is queued.
    pub fn read(&mut self, meanwhile: impl FnOnce()) -> Result<Totals> {
        #[cfg(feature = "cuda")]
        if let Some(mut pinned) = self.pinned.take() {
            let totals = pinned.download(&self.rows, meanwhile).map(|rows| self.totals(rows));
            self.pinned = Some(pinned);
            return totals.map_err(lockstep_run::Error::of_gpu);
        }
        meanwhile();
        Ok(self.totals(&self.rows.lock()))
    }

    fn totals(&self, all: &[f32]) -> Totals {
        let [samples, terms, counters] = self.shape;
        let rows = || all.chunks_exact(self.own_row.length());
        let squares = self.chunks.iter().fold(0.0, |sum, &chunk| sum + f64::from(all[chunk]));

        // Losses are added in the order of slots, whichever rank had them.
        let (mut losses, mut counts) = (vec![0.0; terms], vec![0; counters]);
        for (row, &reports) in rows().zip(&self.reports) {
            for report in row[self.starts[self.starts.len() - 1]..].chunks(samples * terms + counters).take(reports) {
                let (own_losses, own_counts) = report.split_at(samples * terms);
                for sample in own_losses.chunks_exact(terms) {
                    losses.iter_mut().zip(sample).for_each(|(sum, &loss)| *sum += f64::from(loss));
                }
                counts.iter_mut().zip(own_counts).for_each(|(sum, &count)| *sum += count as u64);
            }
        }
        let all_samples = self.reports.iter().sum::<usize>() * samples;
        losses.iter_mut().for_each(|sum| *sum /= all_samples as f64);
        let is_cast = |vote: &Vote| rows().any(|row| row[0] == f32::from(*vote as u8));
        let vote = [Vote::Stop, Vote::Save, Vote::Snapshot].into_iter().find(is_cast).unwrap_or(Vote::Continue);
        Totals { grad_norm: f64::sqrt(squares), losses, counts, vote }
    }
}
