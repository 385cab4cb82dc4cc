//! From row groups in physical units to samples.
//!
//! A row group holds all that its samples need at the default horizon and without history. Others also read the
//! groups that hold the frames before and after.

use std::ops::Range;
use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::HORIZON;
use crate::dataset::Dataset;
use crate::episode::Series;
use crate::image_columns::Located;
use crate::manifest::{Group, Shard};
use crate::sample::{Sample, Sampling};
use crate::shard::{Rows, rows_between_samples};
use crate::slots::{Slots, scatter};
use crate::text::Tokens;

/// The blocks of one chain, normalised. Up to four samples share a block, so it is transformed only once.
pub(crate) struct Blocks {
    dataset: Dataset,
    sampling: Sampling,
    slots: Slots,
    episode: u64,
    /// The episode's length.
    frames: usize,
    first_frame: usize,
    blocks: Vec<Block>,
    /// The instruction of each row of the chain's own group, or empty.
    text: Vec<Tokens>,
}

struct Block {
    /// The state at the anchor, as recorded.
    physical_state: Vec<f32>,
    /// A group's latents and a row of them, for each observation. Empty if there are none.
    latents: Vec<(Arc<Series<f16>>, usize)>,
    /// Where each observation's images are. Empty if none are read.
    images: Vec<Located>,
    states: Vec<f32>,
    actions: Vec<f32>,
    future_states: Vec<f32>,
    touch: Vec<f32>,
}

/// The anchors that the samples of a group reach, whether or not the episode is that long.
fn anchors(shard: &Shard, group: &Group, sampling: &Sampling) -> impl DoubleEndedIterator<Item = usize> + use<> {
    let last_start = (group.samples as usize - 1) * rows_between_samples(shard.stride);
    let rows = last_start + (sampling.blocks - 1) * sampling.rows_between_blocks() + 1;
    let first = group.frame;
    (0..rows).map(move |row| first + row * HORIZON)
}

/// The places in its shard of all groups that a group's samples read, its own first.
pub(crate) fn groups_needed(dataset: &Dataset, shard: &Shard, own: usize, sampling: &Sampling) -> Vec<usize> {
    let mut needed = vec![own];
    let mut need = |frame: usize, holds: fn(&Group, usize) -> bool| {
        if frame < shard.frames && !needed.iter().any(|&at| holds(&shard.groups[at], frame)) {
            // Of those that would do, the one that goes furthest is likeliest to do for later frames too.
            let candidates = (0..shard.groups.len()).filter(|&at| holds(&shard.groups[at], frame));
            needed.extend(candidates.max_by_key(|&at| shard.groups[at].frames().end));
        }
    };
    let sees = (sampling.latent > 0 && dataset.has_latents()) || (sampling.images.is_some() && shard.has_images());
    let anchors = Vec::from_iter(anchors(shard, &shard.groups[own], sampling));
    for &anchor in &anchors {
        need(anchor, Group::has_anchor);
        for lag in 1..sampling.history {
            need(anchor.saturating_sub(lag), if sees { Group::has_anchor } else { Group::has_frame });
        }
        (anchor.saturating_sub(sampling.lead)..anchor).rev().for_each(|frame| need(frame, Group::has_frame));
    }
    let last = anchors.into_iter().rfind(|&anchor| anchor < shard.frames).unwrap_or(0);
    (last..last + sampling.horizon).for_each(|frame| need(frame, Group::has_frame));
    if dataset.robot().touch.is_some() {
        (last + 1..=(last + sampling.touch_frames).saturating_sub(HORIZON))
            .for_each(|frame| need(frame, Group::has_touch));
    }
    needed
}

impl Blocks {
    /// `groups` are those of [`groups_needed`], decoded.
    pub fn of(dataset: &Dataset, shard: &Shard, own: &Group, groups: &[&Rows], sampling: Sampling) -> Blocks {
        let (robot, statistics) = (dataset.robot(), dataset.statistics());
        let frames = Frames { groups, last: shard.frames - 1 };
        let block = |anchor: usize| {
            let physical_state = frames.anchored(anchor).map(|(rows, row)| rows.state.row(row).to_vec())?;
            let seen = || (0..sampling.history).rev().map(move |lag| anchor.saturating_sub(lag));

            let latents = seen().filter_map(|frame| frames.anchored(frame));
            let latents = latents.filter_map(|(rows, row)| Some((rows.latent.clone()?, row))).collect();
            let images = seen().filter(|_| sampling.images.is_some()).filter_map(|frame| frames.anchored(frame));
            let images = images.filter_map(|(rows, row)| rows.images.get(row).cloned()).collect();
            let mut states = frames.read(seen(), Rows::state_at);
            robot.states_to_inputs(&mut states);
            statistics.state.normalise(&mut states);

            let chunk = |from: usize| (from..from + sampling.horizon).map(|frame| frame.saturating_sub(sampling.lead));
            let mut actions = frames.read(chunk(anchor), Rows::action_at);
            robot.actions_to_targets(&physical_state, &mut actions);
            statistics.action.normalise(&mut actions);

            let mut future_states = Vec::new();
            if sampling.future_states {
                future_states = frames.read(chunk(anchor + 1), Rows::state_at);
                robot.future_states_to_targets(&physical_state, &mut future_states);
                statistics.future_state.as_ref().unwrap_or(&statistics.action).normalise(&mut future_states);
            }

            let mut touch = Vec::new();
            if let Some(quantiles) = &statistics.touch {
                let felt = (0..sampling.touch_frames).map(|frame| (anchor + frame).saturating_sub(HORIZON - 1));
                touch = frames.read(felt, Rows::touch_at);
                quantiles.normalise(&mut touch);
            }
            Some(Block { physical_state, latents, images, states, actions, future_states, touch })
        };
        Blocks {
            dataset: dataset.clone(),
            sampling,
            slots: dataset.slots(),
            episode: shard.episode,
            frames: shard.frames,
            first_frame: own.frame,
            blocks: anchors(shard, own, &sampling).map_while(block).collect(),
            text: Vec::new(),
        }
    }

    /// About the bytes that one block takes, without latents.
    pub fn bytes_of_one(dataset: &Dataset, sampling: &Sampling) -> usize {
        let robot = dataset.robot();
        let future_width = usize::from(sampling.future_states) * robot.state_names.len();
        let values = (1 + sampling.history) * robot.input_width()
            + sampling.horizon * (robot.target_width() + future_width)
            + sampling.touch_frames * robot.touch_width();
        size_of::<Block>() + size_of::<f32>() * values
    }

    pub fn with_text(self, text: Vec<Tokens>) -> Blocks {
        Blocks { text, ..self }
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn physical_state(&self, row: usize) -> &[f32] {
        &self.blocks[row].physical_state
    }

    /// Those of a sample's `count` blocks that are anchored inside the episode.
    fn real(&self, first_row: usize, count: usize) -> impl Iterator<Item = &Block> {
        self.blocks[first_row..].iter().step_by(self.sampling.rows_between_blocks()).take(count)
    }

    /// Where the images of a sample's observations are, block by block.
    pub fn images(&self, first_row: usize, count: usize) -> impl Iterator<Item = &Located> {
        self.real(first_row, count).flat_map(|block| &block.images)
    }

    /// A sample without its images. `count` is at most the sampling's number of blocks.
    pub fn sample(&self, first_row: usize, count: usize) -> Sample {
        let Sampling { horizon, history, width, lead, .. } = self.sampling;
        let robot = self.dataset.robot();
        let slots = &self.slots;
        let real = Vec::from_iter(self.real(first_row, count));

        let mut state = vec![0.0; count * history * width];
        let target_length = self.sampling.targets() * horizon * width;
        let mut target = vec![0.0; count * target_length];
        let mut touch = Vec::with_capacity(count * real[0].touch.len());
        for (at, block) in real.iter().enumerate() {
            scatter(&block.states, &slots.state, &mut state[at * history * width..], width);
            let (actions, future_states) = target[at * target_length..].split_at_mut(horizon * width);
            scatter(&block.actions, &slots.action, actions, width);
            scatter(&block.future_states, &slots.state[..robot.state_names.len()], future_states, width);
            touch.extend_from_slice(&block.touch);
        }
        touch.resize(count * real[0].touch.len(), 0.0);

        let frame = self.first_frame + first_row * HORIZON;
        Sample {
            episode: self.episode,
            frame: frame as u64,
            seconds: frame as f64 / robot.rate_hz,
            latent: self.latents(&real, count),
            state,
            target,
            touch,
            text: self.text.get(first_row).map_or(Vec::new(), |tokens| tokens.to_f32_vec()),
            state_mask: slots.state_mask(width),
            action_mask: slots.action_mask(width),
            real_blocks: real.len(),
            real_rows: horizon.min(self.frames - frame + lead),
            ..Sample::default()
        }
    }

    fn latents(&self, real: &[&Block], count: usize) -> Vec<f32> {
        let Sampling { history, latent: wanted, .. } = self.sampling;
        if wanted == 0 || !self.dataset.has_latents() {
            return vec![crate::views::BLACK; count * history * wanted];
        }
        let shape = self.dataset.encoder().latent;
        let length = count * history * shape.iter().product::<usize>();
        let mut latents = Vec::with_capacity(length);
        for (rows, row) in real.iter().flat_map(|block| &block.latents) {
            let start = latents.len();
            append_widened(&mut latents, rows.row(*row));
            self.slots.move_views(&mut latents[start..], shape);
        }
        latents.resize(length, 0.0);
        latents
    }
}

/// `groups` hold those frames, as far as the episode has them.
pub(crate) fn recorded_actions(groups: &[&Rows], shard: &Shard, frames: Range<usize>) -> Vec<f32> {
    Frames { groups, last: shard.frames - 1 }.read(frames, Rows::action_at)
}

/// An episode's frames, as far as some decoded groups hold them.
struct Frames<'a> {
    groups: &'a [&'a Rows],
    last: usize,
}

impl<'a> Frames<'a> {
    fn anchored(&self, frame: usize) -> Option<(&'a Rows, usize)> {
        self.groups.iter().find_map(|&rows| Some((rows, rows.row_at(frame)?)))
    }

    /// A frame that none of the groups holds repeats the last one that they do.
    fn read(&self, frames: impl Iterator<Item = usize>, value: fn(&Rows, usize) -> Option<&[f32]>) -> Vec<f32> {
        let held = |frame| self.groups.iter().find_map(|rows| value(rows, frame));
        let rows = frames.map(|frame| (0..=frame.min(self.last)).rev().find_map(held).expect("the anchor is held"));
        rows.collect::<Vec<_>>().concat()
    }
}

/// Of finite values. The library's conversion is a call for every eight, into memory that must be filled first.
fn append_widened(out: &mut Vec<f32>, values: &[f16]) {
    // The exponents' biases differ by 112.
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let widened = |bits: u32| f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * REBIAS;
    out.extend(values.iter().map(|value| widened(value.to_bits().into())));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_half_is_widened_exactly() {
        let halves = Vec::from_iter((0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite()));
        let mut wide = Vec::new();
        append_widened(&mut wide, &halves);
        assert!(wide.iter().map(|x| x.to_bits()).eq(halves.iter().map(|x| x.to_f32().to_bits())));
    }
}
