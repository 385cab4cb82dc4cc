//! Episodes for evaluation. A long one is read a segment at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lockstep_store::{Result, invalid, runtime};

use crate::HORIZON;
use crate::blocks::{Blocks, groups_needed, recorded_actions};
use crate::dataset::Dataset;
use crate::image_columns::Located;
use crate::images::stored::Jpegs;
use crate::images::{Draw, ImageInput};
use crate::manifest::{Group, Shard};
use crate::nodes::{Nodes, STRIDE};
use crate::robot::Robot;
use crate::sample::{Sample, Sampling};
use crate::shard::{Rows, rows_between_samples};
use crate::slots::padded;
use crate::units::Units;
use crate::workers::in_parallel;

/// An excerpt has samples from at most this many frames.
const EXCERPT_FRAMES: usize = 1024;
const IMAGE_REQUESTS: usize = 32;

/// An episode in memory, or an excerpt of one. If it is held out, a sample starts at every frame, whatever the
/// dataset's stride, or at every node.
pub struct HeldOutEpisode {
    dataset: Dataset,
    shard: usize,
    sampling: Sampling,
    rows: Vec<Rows>,
    groups: Vec<Blocks>,
    /// The group and the row that is anchored at each frame.
    anchors: BTreeMap<usize, (usize, usize)>,
    /// The images that its samples show, by frame. They are decoded for each sample.
    jpegs: BTreeMap<usize, Jpegs>,
    /// The nodes, which replace `rows`, `groups` and `anchors` in a dataset of nodes.
    nodes: Option<Box<dyn Nodes>>,
}

/// The frame and the row at which each of a group's samples starts.
fn starts_in(shard: &Shard, group: &Group) -> impl Iterator<Item = (usize, usize)> + use<> {
    group.anchors().zip(0..).step_by(rows_between_samples(shard.stride)).take(group.samples as usize)
}

/// The frames of the nodes at which a sample starts.
fn acting_nodes(shard: &Shard) -> Vec<usize> {
    let acting = shard.groups.iter().filter(|group| group.samples > 0);
    acting.flat_map(|group| (group.frame..).step_by(STRIDE).take(group.rows)).collect()
}

impl Dataset {
    /// The id and the number of frames of each held-out episode.
    pub fn held_out_frames(&self) -> Vec<(u64, usize)> {
        self.manifest().held_out().map(|shard| (shard.episode, shard.frames)).collect()
    }

    /// The episodes and frames at which such samples start, if they are to cover all that is held out.
    pub fn held_out_starts(&self, sampling: &Sampling) -> Vec<(u64, usize)> {
        let step = || sampling.blocks * sampling.rows_between_blocks() * HORIZON;
        let starts = |shard: &Shard| match (self.has_nodes(), sampling.blocks) {
            (true, Sampling::WHOLE_EPISODE) => vec![0],
            (true, _) => acting_nodes(shard),
            (false, _) => (0..shard.frames).step_by(step()).collect(),
        };
        let held_out = self.manifest().held_out();
        held_out.flat_map(|shard| starts(shard).into_iter().map(|frame| (shard.episode, frame))).collect()
    }

    /// The frames of an episode at which a chunk is scored: those from which it fits, or else the first.
    pub fn chunk_starts(&self, id: u64, horizon: usize) -> Vec<usize> {
        let Some(shard) = self.manifest().shard(id) else { return Vec::new() };
        if self.has_nodes() {
            return acting_nodes(shard);
        }
        let all = shard.groups.iter().flat_map(|group| starts_in(shard, group).map(|(frame, _)| frame));
        BTreeSet::from_iter(all.filter(|&frame| frame == 0 || frame + horizon <= shard.frames)).into_iter().collect()
    }

    /// Reads all of one of [`Dataset::held_out`].
    pub fn held_out_episode(&self, id: u64, sampling: Sampling) -> Result<HeldOutEpisode> {
        let absent = || invalid!("{} holds out episodes {:?}, not {id}", self.url(), self.held_out());
        let shard = self.manifest().shard(id).filter(|shard| shard.held_out).ok_or_else(absent)?;
        self.excerpt(id, &Vec::from_iter(0..shard.frames), sampling)
    }

    /// Cuts the ascending `starts` into segments, and lazily reads what the samples of each need.
    pub fn excerpts<'a>(
        &'a self,
        id: u64,
        starts: &'a [usize],
        sampling: Sampling,
    ) -> impl Iterator<Item = Result<(&'a [usize], HeldOutEpisode)>> {
        let segments = starts.chunk_by(|a, b| self.has_nodes() || a / EXCERPT_FRAMES == b / EXCERPT_FRAMES);
        segments.map(move |starts| Ok((starts, self.excerpt(id, starts, sampling)?)))
    }

    /// What the samples at `starts`, which ascend, need of any episode. One of nodes is read whole.
    pub fn excerpt(&self, id: u64, starts: &[usize], sampling: Sampling) -> Result<HeldOutEpisode> {
        sampling.check(self)?;
        let shards = &self.manifest().shards;
        let absent = |_| invalid!("{} has no episode {id}", self.url());
        let place = shards.binary_search_by_key(&id, |shard| shard.episode).map_err(absent)?;
        let shard = &shards[place];
        let mut groups = Vec::new();
        let mut anchors = BTreeMap::new();
        let decoder = sampling.nodes.filter(|_| self.has_nodes());
        let nodes = decoder.map(|decode| self.read_nodes(shard, decode)).transpose()?;
        let mut rows = BTreeMap::new();
        for (at, group) in shard.groups.iter().enumerate().filter(|_| nodes.is_none()) {
            let wanted: Vec<_> = starts_in(shard, group).filter(|(at, _)| starts.binary_search(at).is_ok()).collect();
            if wanted.is_empty() {
                continue;
            }
            let needed = groups_needed(self, shard, at, &sampling);
            for at in Vec::from_iter(needed.iter().copied().filter(|at| !rows.contains_key(at))) {
                let bytes = runtime()?.block_on(self.fetch_group(shard, &shard.groups[at], sampling.latent > 0))?;
                rows.insert(at, self.decode(shard, &shard.groups[at], &bytes, sampling.latent > 0)?);
            }
            let text = sampling.text.then(|| runtime()?.block_on(self.fetch_text(shard, group))).transpose()?;
            let needed = Vec::from_iter(needed.iter().map(|at| &rows[at]));
            anchors.extend(wanted.into_iter().map(|(frame, row)| (frame, (groups.len(), row))));
            groups.push(Blocks::of(self, shard, group, &needed, sampling).with_text(text.unwrap_or_default()));
        }
        let rows = rows.into_values().collect();
        let shown = anchors.values().flat_map(|&(group, row)| groups[group].images(row, sampling.blocks));
        let shown = BTreeMap::from_iter(shown.map(|located| (located.frame, located)));
        let jpegs = sampling.images.map_or(Ok(Vec::new()), |input| self.read_images(shard, &shown, input))?;
        let jpegs = shown.into_keys().zip(jpegs).collect();
        Ok(HeldOutEpisode { dataset: self.clone(), shard: place, sampling, rows, groups, anchors, jpegs, nodes })
    }

    /// Fetches the images of some frames. Each is decoded once here, so that making a sample cannot fail.
    fn read_images(&self, shard: &Shard, shown: &BTreeMap<usize, &Located>, input: ImageInput) -> Result<Vec<Jpegs>> {
        let requests = stream::iter(shown.values()).map(|located| self.fetch_images(shard, located, input));
        let all: Vec<Jpegs> = runtime()?.block_on(requests.buffered(IMAGE_REQUESTS).try_collect())?;
        in_parallel(&all, |jpegs| self.check_decodes(shard, jpegs))?;
        Ok(all)
    }

    /// `[width]`: the prediction that is always the mean of the training targets.
    pub fn mean_baseline(&self, width: usize) -> Vec<f32> {
        self.normalised(self.statistics().action.mean.iter().map(|&mean| mean as f32).collect(), width)
    }

    /// `[width]`: the prediction that the robot stays in that state. `None` if actions are not positions.
    pub fn repeat_baseline(&self, state: &[f32], width: usize) -> Option<Vec<f32>> {
        let mut action = self.robot().standing_still(state)?;
        self.robot().actions_to_targets(state, &mut action);
        Some(self.normalised(action, width))
    }

    fn normalised(&self, mut action: Vec<f32>, width: usize) -> Vec<f32> {
        self.statistics().action.normalise(&mut action);
        padded(&action, &self.slots().action, width)
    }
}

impl HeldOutEpisode {
    /// The length of the whole episode.
    pub fn frames(&self) -> usize {
        self.shard().frames
    }

    /// The episode's id in its dataset.
    pub fn id(&self) -> u64 {
        self.shard().episode
    }

    /// The nodes, if the dataset has those and its decoder gives this type.
    pub fn decoded<T: Nodes>(&self) -> Option<&T> {
        (self.nodes.as_deref()? as &dyn std::any::Any).downcast_ref()
    }

    /// The dataset that it is from.
    pub fn dataset(&self) -> &Dataset {
        &self.dataset
    }

    /// Its dataset's robot.
    pub fn robot(&self) -> &Robot {
        self.dataset.robot()
    }

    /// Its dataset's units.
    pub fn units(&self) -> Units {
        self.dataset.units()
    }

    /// The task at the first frame.
    pub fn task(&self) -> &str {
        &self.shard().task
    }

    /// The task at a frame.
    pub fn task_at(&self, frame: usize) -> &str {
        self.shard().task_at(frame)
    }

    /// The frames at which a sample starts.
    pub fn starts(&self) -> Vec<usize> {
        match self.nodes {
            Some(_) => (0..self.frames()).step_by(STRIDE).collect(),
            None => self.anchors.keys().copied().collect(),
        }
    }

    /// The sample of one block anchored at `start`. Panics unless that is one of [`HeldOutEpisode::starts`].
    pub fn sample(&self, start: usize) -> Sample {
        self.sample_of(1, start)
    }

    /// The sample of `blocks` blocks at `start`. There may be as many as its sampling has.
    pub fn sample_of(&self, blocks: usize, start: usize) -> Sample {
        if let Some(nodes) = &self.nodes {
            return nodes.sample(start / STRIDE, blocks);
        }
        let (group, row) = self.anchors[&start];
        let group = &self.groups[group];
        let images = self.sampling.images.map(|input| {
            let jpegs = Vec::from_iter(group.images(row, blocks).map(|located| self.jpegs[&located.frame].clone()));
            let images =
                self.dataset.render(self.shard(), input, &jpegs, blocks * self.sampling.history, |_| Draw::NONE);
            images.expect("they decoded when they were fetched")
        });
        Sample { images: images.unwrap_or_default(), ..group.sample(row, blocks) }
    }

    /// The state at one of [`HeldOutEpisode::starts`], in physical units.
    pub fn state(&self, frame: usize) -> &[f32] {
        if let Some(nodes) = &self.nodes {
            return nodes.state(frame / STRIDE);
        }
        let (group, row) = self.anchors[&frame];
        self.groups[group].physical_state(row)
    }

    /// `[horizon, action columns]`, as they were recorded. It is for a dataset of blocks.
    pub fn actions(&self, start: usize) -> Vec<f32> {
        recorded_actions(&Vec::from_iter(&self.rows), self.shard(), start..start + self.sampling.horizon)
    }

    /// Fetches one JPEG for each frame, or none if the robot has no camera.
    pub fn head_camera(&self) -> Result<Vec<Bytes>> {
        let Some(video) = &self.shard().head_camera else { return Ok(Vec::new()) };
        let mut bytes = video.file.read(self.dataset.store())?;
        Ok(video.frame_sizes.iter().map(|&size| bytes.split_to(size)).collect())
    }

    /// Fetches the head camera's JPEGs of some frames. They are not checked, as the checksum is of the whole file.
    pub fn head_camera_at(&self, frames: Range<usize>) -> Result<Vec<Bytes>> {
        let Some(video) = &self.shard().head_camera else { return Ok(Vec::new()) };
        let store = self.dataset.store();
        let sizes = video.frame_sizes.iter().copied();
        let [from, to] = [frames.start, frames.end].map(|frame| sizes.clone().take(frame).sum::<usize>() as u64);
        let bytes = store.get_range(&video.file.key, from..to)?.filter(|bytes| bytes.len() as u64 == to - from);
        let mut bytes = bytes.ok_or_else(|| video.file.damaged(store, "is missing or cut short".into()))?;
        Ok(sizes.take(frames.end).skip(frames.start).map(|size| bytes.split_to(size)).collect())
    }

    fn shard(&self) -> &Shard {
        &self.dataset.manifest().shards[self.shard]
    }
}
