//! The one exchange of a step that reaches the host: the gradient's norm, the losses, and the decision to stop.

use burn::tensor::Tensor;
use lockstep_collective::share;
use lockstep_models::optimizer::chunk_squares;
use lockstep_models::{tensor, values};

use super::Replica;
use super::layout::by_chunk;
use crate::Result;
use crate::stopwatch::Phase;

/// What one micro-batch tells the whole job. All micro-batches have the same shapes.
#[derive(Clone)]
pub struct Report {
    /// `[samples, terms]`
    pub losses: Tensor<2>,
    /// Whole numbers.
    pub counts: Option<Tensor<1>>,
}

impl Report {
    /// Of a micro-batch's stages.
    pub(crate) fn sum(stages: impl Iterator<Item = Report>) -> Report {
        let add = |a: Report, b: Report| Report {
            losses: a.losses + b.losses,
            counts: a.counts.into_iter().chain(b.counts).reduce(|a, b| a + b),
        };
        stages.reduce(add).expect("a model has a stage")
    }
}

/// The same, to the bit, on every rank.
pub struct Totals {
    /// Before clipping.
    pub grad_norm: f64,
    /// Each term's mean over the global batch.
    pub losses: Vec<f64>,
    pub counts: Vec<u64>,
    /// Whether any rank wants to stop.
    pub stop: bool,
}

impl Replica {
    pub(super) fn tally(&mut self, reports: Vec<Report>, micro_batches: usize, stop: bool) -> Result<Totals> {
        let (ranks, buckets) = (self.link.ranks, &self.layout.buckets);
        let [samples, terms] = reports[0].losses.dims();
        let counters = reports[0].counts.as_ref().map_or(0, |counts| counts.dims()[0]);
        let reports_of = |rank| share(micro_batches, ranks, rank).len();

        let mut mine = vec![tensor(vec![f32::from(stop)], [1], &self.device)];
        mine.extend(self.gradient.iter().flatten().cloned().map(by_chunk).map(chunk_squares));
        for report in reports {
            mine.push(report.losses.flatten(0, 1));
            mine.extend(report.counts);
        }
        self.stopwatch.lap(Phase::Optimizer);
        let length = |rank| {
            let chunks: usize = buckets.iter().map(|bucket| bucket.chunks_of(rank, ranks).len()).sum();
            1 + chunks + reports_of(rank) * (samples * terms + counters)
        };
        let all = values(self.link.all_gather(Some(Tensor::cat(mine, 0)), (0..ranks).map(length).collect()).wait()?);
        self.stopwatch.lap(Phase::Communication);

        let mut rest = all.as_slice();
        let mut messages: Vec<&[f32]> = (0..ranks).filter_map(|rank| rest.split_off(..length(rank))).collect();
        let mut read = |rank: usize, count: usize| messages[rank].split_off(..count).unwrap_or_default();
        let stop = (0..ranks).map(|rank| read(rank, 1)[0]).sum::<f32>() > 0.0;
        // Chunks are added in the order of the layout, and losses in the order of slots, whichever rank had them.
        let mut squares = 0.0;
        for (bucket, rank) in buckets.iter().flat_map(|bucket| (0..ranks).map(move |rank| (bucket, rank))) {
            read(rank, bucket.chunks_of(rank, ranks).len()).iter().for_each(|&chunk| squares += f64::from(chunk));
        }
        let (mut losses, mut counts) = (vec![0.0; terms], vec![0; counters]);
        for rank in (0..ranks).flat_map(|rank| std::iter::repeat_n(rank, reports_of(rank))) {
            for sample in read(rank, samples * terms).chunks_exact(terms) {
                losses.iter_mut().zip(sample).for_each(|(sum, &loss)| *sum += f64::from(loss));
            }
            counts.iter_mut().zip(read(rank, counters)).for_each(|(sum, &count)| *sum += count as u64);
        }
        losses.iter_mut().for_each(|sum| *sum /= (micro_batches * samples) as f64);
        Ok(Totals { grad_norm: f64::sqrt(squares), losses, counts, stop })
    }
}
