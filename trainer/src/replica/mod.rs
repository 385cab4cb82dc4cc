//! One rank's copy of the weights and its share of the optimizer.

mod adamw;
mod gradients;
mod layout;
mod link;
mod packer;
mod tally;

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};
use lockstep_collective::share;
use lockstep_models::{Parameter, Weights, tensor, values};
use serde::{Deserialize, Serialize};

pub use gradients::Gradients;
#[cfg(feature = "cuda")]
pub use layout::CHUNK;
pub use layout::{Bucket, Layout, by_chunk, cut};
pub use link::{Flat, Link, Pending};
pub use packer::Packer;
pub use tally::{Report, Totals};

use crate::stopwatch::{Phase, Stopwatch};
use crate::{Hardware, OptimizerConfig, Result};
use adamw::{Slice, adam_step, average_pull};

/// One of the numbers that are kept for each element of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Weights,
    AdamM,
    AdamV,
    Average,
}

impl Part {
    pub fn name(self) -> &'static str {
        ["weights", "adam_m", "adam_v", "average"][self as usize]
    }
}

pub struct Replica {
    pub(crate) layout: Arc<Layout>,
    pub(crate) link: Link,
    pub(crate) device: Device,
    /// Steps that were not skipped.
    pub(crate) updates: u64,
    /// Must be set before the weights are.
    pub(crate) keeps_average: bool,
    pub(crate) stopwatch: Stopwatch,
    /// Whole buckets of f32 weights.
    pub(crate) masters: Vec<Tensor<1>>,
    /// This rank's part of each bucket, if it has one.
    slices: Vec<Option<Slice>>,
    gradient: Vec<Option<Tensor<1>>>,
}

impl Replica {
    /// All weights are zero until they are set. `lr_ratio` gives a parameter's multiple of the learning rate.
    pub fn new(layout: Layout, link: Link, device: &Device, lr_ratio: impl Fn(&Parameter) -> f64) -> Self {
        let (mut masters, mut slices) = (Vec::new(), Vec::new());
        for bucket in &layout.buckets {
            let rate = |at: usize| if layout.frozen[at] { 0.0 } else { lr_ratio(&layout.parameters[at]) as f32 };
            let chunks: Vec<_> = layout.owners(bucket).map(|at| (rate(at), layout.parameters[at].decays)).collect();
            let own = &chunks[bucket.chunks_of(link.rank, link.ranks)];
            masters.push(Tensor::zeros([chunks.len() * layout::CHUNK], device));
            slices.push((!own.is_empty()).then(|| Slice::new(own, device)));
        }
        Self {
            layout: layout.into(),
            link,
            device: device.clone(),
            updates: 0,
            keeps_average: false,
            stopwatch: Stopwatch::new(device),
            masters,
            slices,
            gradient: Vec::new(),
        }
    }

    /// Every rank must give the same values.
    pub fn set_weights(&mut self, values: impl Fn(&Parameter) -> Vec<f32>) {
        let device = self.device.clone();
        self.set(Part::Weights, |parameter| tensor(values(parameter), [parameter.elements()], &device));
    }

    pub(crate) fn set(&mut self, part: Part, mut values: impl FnMut(&Parameter) -> Tensor<1>) {
        for (index, bucket) in self.layout.buckets.iter().enumerate() {
            let whole = self.layout.pack(bucket, &self.device, |member| Some(values(&self.layout.parameters[member])));
            let own = || cut(&whole, bucket.slices(self.link.ranks).swap_remove(self.link.rank));
            match (part, &mut self.slices[index]) {
                (Part::AdamM, Some(slice)) => slice.moments[0] = own(),
                (Part::AdamV, Some(slice)) => slice.moments[1] = own(),
                // The average begins at the weights.
                (Part::Weights | Part::Average, Some(slice)) => slice.average = self.keeps_average.then(own),
                (_, None) => {}
            }
            if part == Part::Weights {
                self.masters[index] = whole;
            }
        }
    }

    /// Those that it keeps, in the order in which they must be set.
    pub(crate) fn parts(&self) -> Vec<Part> {
        [Part::Weights, Part::AdamM, Part::AdamV]
            .into_iter()
            .chain(self.keeps_average.then_some(Part::Average))
            .collect()
    }

    /// Goes on from `other`, which is of the same model. All ranks must call this together.
    pub(crate) fn take_over(&mut self, other: &Replica) -> Result<()> {
        for part in self.parts().into_iter().filter(|part| other.parts().contains(part)) {
            let (whole, names) = (other.whole(part)?, other.layout.parameters.iter().map(|parameter| &parameter.name));
            let places: HashMap<_, _> = names.zip(0..).collect();
            self.set(part, |parameter| other.layout.values_of(places[&parameter.name], &whole));
        }
        self.updates = other.updates;
        Ok(())
    }

    /// A parameter's f32 weights, flat.
    pub fn master(&self, parameter: usize) -> Tensor<1> {
        self.layout.values_of(parameter, &self.masters)
    }

    /// The weights for passes whose products are in `compute`.
    pub fn weights(&self, compute: DType) -> Weights {
        self.layout.weights(&self.masters, compute)
    }

    /// As [`Replica::weights`], but the average if there is one. All ranks must ask together.
    pub(crate) fn weights_to_evaluate(&self, compute: DType) -> Result<Weights> {
        Ok(self.layout.weights(&self.whole(if self.keeps_average { Part::Average } else { Part::Weights })?, compute))
    }

    fn whole(&self, part: Part) -> Result<Vec<Tensor<1>>> {
        if part == Part::Weights {
            return Ok(self.masters.clone());
        }
        (0..self.masters.len()).map(|bucket| self.gather(bucket, self.own(part, bucket)).wait()).collect()
    }

    fn own(&self, part: Part, bucket: usize) -> Option<Tensor<1>> {
        self.slices[bucket].as_ref()?.part(part)
    }

    /// Changes one parameter on the host, unless it is frozen. Every rank must make the same change.
    pub(crate) fn edit(&mut self, parameter: usize, change: impl FnOnce(&mut [f32])) {
        if self.layout.frozen[parameter] {
            return;
        }
        let ((bucket, range), mut edited) = (self.layout.place(parameter), values(self.master(parameter)));
        change(&mut edited);
        let edited = tensor(edited, [range.len()], &self.device);
        self.masters[bucket] = self.masters[bucket].clone().slice_assign([range], edited);
    }

    /// A whole bucket of a part that the ranks divide, on rank `to` alone. All ranks must ask together.
    pub(crate) fn gather_part(&self, part: Part, bucket: usize, to: usize) -> Pending<Option<Tensor<1>>> {
        self.link.gather(self.own(part, bucket), self.lengths(bucket), to)
    }

    /// Runs `backward` on this rank's share of the micro-batches, by their index, and sums the gradients of all ranks.
    /// `stop` is asked after the last pass.
    pub fn backward(
        &mut self,
        micro_batches: usize,
        mut backward: impl FnMut(usize, &Gradients) -> Report,
        stop: impl FnOnce() -> bool,
    ) -> Result<Totals> {
        let mine = share(micro_batches, self.link.ranks, self.link.rank);
        let gradients = Gradients::new(&self.layout, &self.link, &self.device, mine.clone(), micro_batches);
        let reports = mine.map(|index| backward(index, &gradients)).collect();
        self.stopwatch.lap(Phase::Compute);
        self.gradient = gradients.reduced()?;
        self.stopwatch.lap(Phase::Communication);
        let totals = self.tally(reports, micro_batches, stop())?;
        Hardware::check_launches().map(|()| totals)
    }

    /// Clips and applies the gradient of the last [`Replica::backward`]. Returns false if it is skipped instead.
    pub fn update(&mut self, config: &OptimizerConfig, lr: f64, grad_norm: f64) -> Result<bool> {
        let gradient = std::mem::take(&mut self.gradient);
        if grad_norm.is_nan() || grad_norm > config.skip_grad_norm {
            return Ok(false);
        }
        self.updates += 1;
        let (step, pull) = (adam_step(config, lr, self.updates, grad_norm), average_pull(config, self.updates));
        let mut gathers = Vec::new();
        for (bucket, (master, gradient)) in std::mem::take(&mut self.masters).into_iter().zip(gradient).enumerate() {
            let own = self.layout.buckets[bucket].slices(self.link.ranks).swap_remove(self.link.rank);
            let inputs = self.slices[bucket].take().zip(gradient);
            let (slice, weights) = inputs
                .map(|(slice, gradient)| slice.update(master.narrow(0, own.start, own.len()), gradient, step, pull))
                .unzip();
            self.slices[bucket] = slice;
            gathers.push(self.gather(bucket, weights));
        }
        self.stopwatch.lap(Phase::Optimizer);
        self.masters = gathers.into_iter().map(Pending::wait).collect::<Result<_>>()?;
        self.stopwatch.lap(Phase::Communication);
        Hardware::check_launches().map(|()| true)
    }

    fn gather(&self, bucket: usize, mine: Option<Tensor<1>>) -> Pending<Tensor<1>> {
        self.link.all_gather(mine, self.lengths(bucket))
    }

    fn lengths(&self, bucket: usize) -> Vec<usize> {
        self.layout.buckets[bucket].slices(self.link.ranks).iter().map(ExactSizeIterator::len).collect()
    }
}
