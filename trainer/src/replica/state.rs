//! Reading and writing a replica's weights and optimizer state between steps.

use std::collections::HashMap;
use std::ops::Range;

use burn::tensor::{DType, Tensor};
use lockstep_nn::{Buffer, Parameter, Weights, flat, values};
use lockstep_run::Result;
use lockstep_run::checkpoint::OptimizerState;

use super::Replica;
use super::layout::{Segment, cut};
use super::shard::overlap;
use crate::process_group::Pending;

/// The part of a parameter that lies in one rank's slice of a bucket.
pub(crate) struct Piece {
    pub parameter: usize,
    /// Where in the parameter it begins.
    pub start: usize,
    /// Its elements among those of the slice.
    pub range: Range<usize>,
}

impl Replica {
    /// Must be called before the weights are set.
    pub(crate) fn keep_ema(&mut self) {
        for shard in &mut self.shards {
            shard.adam.average = Some(Buffer::zeros(shard.own.len(), DType::F32, &self.device));
        }
    }

    /// The states that it keeps, in the order in which they must be set.
    pub(crate) fn states(&self) -> Vec<OptimizerState> {
        let average = self.keeps_ema().then_some(OptimizerState::Ema);
        [OptimizerState::Weights, OptimizerState::AdamM, OptimizerState::AdamV].into_iter().chain(average).collect()
    }

    fn keeps_ema(&self) -> bool {
        self.shards[0].adam.average.is_some()
    }

    /// Sets all weights. Every rank must give the same values.
    pub fn set_weights(&mut self, values: impl Fn(&Parameter) -> Vec<f32>) {
        for index in 0..self.layout.parameters.len() {
            self.set(OptimizerState::Weights, index, &flat(values(&self.layout.parameters[index]), &self.device));
        }
    }

    /// Sets one state of a parameter. The EMA begins at the weights.
    pub(crate) fn set(&mut self, state: OptimizerState, parameter: usize, values: &Tensor<1>) {
        self.set_from(state, parameter, 0, values);
    }

    /// The same for the parameter's elements from `start` on, as many as there are values.
    pub(crate) fn set_from(&mut self, state: OptimizerState, parameter: usize, start: usize, values: &Tensor<1>) {
        let (bucket, whole) = self.layout.place(parameter);
        let range = whole.start + start..whole.start + start + values.dims()[0];
        self.shards[bucket].set(state, &range, values);
        if state == OptimizerState::Weights && self.keeps_ema() {
            self.shards[bucket].set(OptimizerState::Ema, &range, values);
        }
    }

    /// Each parameter's index, by its name.
    pub(crate) fn indices(&self) -> HashMap<String, usize> {
        self.layout.parameters.iter().map(|parameter| parameter.name.clone()).zip(0..).collect()
    }

    /// Goes on from `other`, which is of the same model. All ranks must call this together.
    pub(crate) fn take_over(&mut self, other: &Replica) -> Result<()> {
        let indices = self.indices();
        for state in self.states().into_iter().filter(|state| other.states().contains(state)) {
            for (parameter, values) in other.layout.parameters.iter().zip(other.all_of(state)?) {
                self.set(state, indices[&parameter.name], &values);
            }
        }
        self.updates = other.updates;
        Ok(())
    }

    /// A parameter's f32 weights, flat. All ranks must ask together.
    pub fn master(&self, parameter: usize) -> Result<Tensor<1>> {
        let (bucket, range) = self.layout.place(parameter);
        self.whole(OptimizerState::Weights, bucket, &range)
    }

    /// As [`Replica::weights`], but the EMA if there is one. All ranks must ask together.
    pub(crate) fn weights_to_evaluate(&self, compute: DType) -> Result<Weights> {
        match self.keeps_ema() {
            true => Ok(Weights::new(&self.layout.parameters, self.all_of(OptimizerState::Ema)?, compute)),
            false => Ok(self.weights(compute)),
        }
    }

    /// Changes one parameter on the host, unless it is frozen. Every rank must make the same change.
    pub(crate) fn edit(&mut self, parameter: usize, change: impl FnOnce(&mut [f32])) -> Result<()> {
        if !self.layout.frozen[parameter] {
            let (bucket, range) = self.layout.place(parameter);
            let mut edited = values(self.master(parameter)?);
            change(&mut edited);
            self.shards[bucket].set(OptimizerState::Weights, &range, &flat(edited, &self.device));
        }
        Ok(())
    }

    /// This rank's copy of a segment's weights as the passes read them now, and whether those are the f32 ones.
    pub(crate) fn snapshot(&self, segment: &Segment) -> (Tensor<1>, bool) {
        let shard = &self.shards[segment.bucket];
        (shard.weights.slice(segment.range.clone()).snapshot(), shard.is_replicated(OptimizerState::Weights))
    }

    /// This rank's slices of a state in f32, but for those that are only padding.
    pub(crate) fn own_slices(&self, state: OptimizerState) -> impl Iterator<Item = (Buffer, Vec<Piece>)> {
        let slices = self.shards.iter().zip(&self.layout.buckets).map(move |(shard, bucket)| {
            let piece = |&parameter: &usize| {
                let (_, whole) = self.layout.place(parameter);
                let own = Some(overlap(&whole, &shard.own)).filter(|own| !own.is_empty())?;
                let range = own.start - shard.own.start..own.end - shard.own.start;
                Some(Piece { parameter, start: own.start - whole.start, range })
            };
            (shard.own_of(state, &shard.own), Vec::from_iter(bucket.members.iter().filter_map(piece)))
        });
        slices.filter(|(_, pieces)| !pieces.is_empty())
    }

    /// A segment of a state as it is now, on rank `to` alone. All ranks must ask together.
    pub(crate) fn gather(&self, state: OptimizerState, Segment { bucket, range, .. }: &Segment, to: usize) -> Pending {
        self.group.gather(self.shards[*bucket].own_of(state, range), &self.lengths(*bucket, range), to)
    }

    /// Each parameter's values.
    fn all_of(&self, state: OptimizerState) -> Result<Vec<Tensor<1>>> {
        let mut all = vec![None; self.layout.parameters.len()];
        for segment in &self.layout.segments {
            let whole = self.whole(state, segment.bucket, &segment.range)?;
            for &member in &segment.members {
                all[member] = Some(cut(&whole, self.layout.place_in(segment, member)));
            }
        }
        Ok(all.into_iter().flatten().collect())
    }

    fn whole(&self, state: OptimizerState, bucket: usize, range: &Range<usize>) -> Result<Tensor<1>> {
        let shard = &self.shards[bucket];
        if shard.is_replicated(state) {
            return Ok(shard.weights.slice(range.clone()).snapshot());
        }
        let own = Some(shard.own_of(state, range)).filter(|own| own.length() > 0);
        self.group.joined(own.map(|own| own.view()), &self.lengths(bucket, range))
    }

    /// How much of a bucket's `range` each rank has.
    fn lengths(&self, bucket: usize, range: &Range<usize>) -> Vec<usize> {
        let (bucket, ranks) = (&self.layout.buckets[bucket], self.group.ranks);
        (0..ranks).map(|rank| overlap(range, &bucket.slice(rank, ranks)).len()).collect()
    }
}
