//! A quick look at episodes, without decoding video, so that most faults show before the long work, and the
//! choice of those that are kept for evaluation.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use lockstep_store::{Result, require};

use super::clips::{Stream, check_count};
use super::frames::stills;
use super::options::{ImportOptions, Latents};
use super::or_skipped;
use super::precomputed::latents_key;
use super::probe::Probe;
use super::recording::{Entry, Usable};
use super::source::Source;
use super::video::{DecodeOptions, self_test};
use crate::dataset::Dataset;
use crate::episode::MAX_FRAMES;
use crate::manifest::Skipped;
use crate::names::canonical;
use crate::workers::{in_parallel, workers};

/// Videos for one ffmpeg, which opens them all at once.
const MOST_VIDEOS_AT_ONCE: usize = 32;
/// Evaluation needs few episodes, and each one that is held out keeps its video.
const MOST_HELD_OUT_BY_DEFAULT: usize = 10;

pub(super) struct Survey<'a> {
    pub usable: Vec<Usable<'a>>,
    pub skipped: Vec<Skipped>,
}

impl Survey<'_> {
    pub fn candidates(&self) -> Vec<Candidate> {
        self.usable.iter().map(|episode| (episode.entry.id, episode.tasks.clone())).collect()
    }
}

pub(super) fn survey<'a>(source: &Source, probe: &Probe, entries: &[&'a Entry]) -> Result<Survey<'a>> {
    let looks = in_parallel(entries, |&entry| or_skipped(entry.id, look_at(source, probe, entry)))?;
    let counts = count_frames(source, looks.iter().flatten())?;
    let bad_tables = looks.iter().filter(|look| look.is_err()).count();
    let mut survey = Survey { usable: Vec::new(), skipped: Vec::new() };
    for look in looks {
        let verdict = match look {
            Ok(usable) => or_skipped(usable.entry.id, check_videos(source, usable, &counts))?,
            Err(skipped) => Err(skipped),
        };
        match verdict {
            Ok(usable) => survey.usable.push(usable),
            Err(skipped) => survey.skipped.push(skipped),
        }
    }
    if survey.skipped.len() > bad_tables {
        self_test()?;
    }
    Ok(survey)
}

fn look_at<'a>(source: &Source, probe: &Probe, entry: &'a Entry) -> Result<Usable<'a>> {
    let table = source.table(entry)?;
    probe.check(&table)?;
    let (key, frames) = (table.key(), table.grid.len());
    require!(
        frames <= MAX_FRAMES,
        "{key} has {frames} frames at {} Hz, and an episode may have {MAX_FRAMES}; split it, or lower --rate",
        source.timing.rate_hz
    );
    if let Latents::Precomputed(_) = source.latents {
        source.files.check(&latents_key(entry))?;
    }
    if source.arrays.is_some() {
        for camera in 0..source.cameras.len() {
            stills(Stream { source, entry, camera }, &table, DecodeOptions::PLAIN)?;
        }
    }
    let videos = source.needed_videos().map(|camera| Ok((camera, Stream { source, entry, camera }.video_key()?)));
    Ok(Usable {
        entry,
        tasks: table.texts(),
        steps: table.grid.len(),
        row_count: table.row_count(),
        videos: videos.collect::<Result<_>>()?,
        warnings: table.warnings,
    })
}

type Counts = HashMap<String, Result<usize>>;

fn count_frames<'a>(source: &Source, episodes: impl Iterator<Item = &'a Usable<'a>>) -> Result<Counts> {
    // A video in a bucket is not worth downloading twice.
    let is_local = source.files.store.local_path("").is_some();
    let mut keys: Vec<_> = episodes.filter(|_| is_local).flat_map(|e| &e.videos).map(|(_, key)| key.clone()).collect();
    keys.sort();
    keys.dedup();
    let at_once =
        if source.info.shares_files() { 1 } else { keys.len().div_ceil(workers()).clamp(1, MOST_VIDEOS_AT_ONCE) };
    let groups: Vec<_> = keys.chunks(at_once).collect();
    let counts = in_parallel(&groups, |keys| Ok(source.videos.count_frames(&source.files, keys)))?;
    Ok(keys.into_iter().zip(counts.into_iter().flatten()).collect())
}

fn check_videos<'a>(source: &Source, mut episode: Usable<'a>, counts: &Counts) -> Result<Usable<'a>> {
    for (camera, key) in &episode.videos {
        if let Some(frames) = counts.get(key) {
            let stream = Stream { source, entry: episode.entry, camera: *camera };
            let frames = frames.clone()?;
            episode.warnings.extend(check_count(source, key, stream.clip(), episode.row_count, frames)?.1);
            stream.check_clip(key, episode.row_count, frames)?;
        }
    }
    Ok(episode)
}

/// A usable episode, by the recording's id, and its tasks.
pub(super) type Candidate = (u64, Vec<String>);

/// The ids to hold out of `episodes`, which are in order of id. `base` is the dataset that they are added to.
///
/// Tasks take turns to give their last episode, the largest first, and none gives the only one that it could train on.
/// Only a number that the user gave goes further than that.
pub fn held_out(options: &ImportOptions, episodes: &[Candidate], base: Option<&Dataset>) -> BTreeSet<u64> {
    if let Some(ids) = &options.holdout_ids {
        return episodes.iter().map(|&(id, _)| id).filter(|&id| ids.contains(id)).collect();
    }
    let distinct = |tasks: &[String]| BTreeSet::from_iter(tasks.iter().map(|task| canonical(task)));
    let tasks = Vec::from_iter(episodes.iter().map(|(_, tasks)| distinct(tasks)));
    let earlier = base.iter().flat_map(|base| base.manifest().training());
    let earlier = earlier.map(|shard| distinct(&Vec::from_iter(shard.tasks().cloned())));
    let mut left_to_train = HashMap::<String, usize>::new();
    tasks.iter().cloned().chain(earlier).flatten().for_each(|task| *left_to_train.entry(task).or_default() += 1);

    let mut by_task = BTreeMap::<_, Vec<usize>>::new();
    tasks.iter().enumerate().for_each(|(at, own)| by_task.entry(own).or_default().push(at));
    let mut queues = Vec::from_iter(by_task.into_values());
    queues.sort_by_key(|queue| std::cmp::Reverse((queue.len(), queue.last().copied())));

    let repeated = queues.iter().filter(|queue| queue.len() > 1).count();
    let usual = (episodes.len() / 10).max(repeated).clamp(1, MOST_HELD_OUT_BY_DEFAULT);
    let wanted = options.holdout.unwrap_or(if options.append { 0 } else { usual });
    let mut held = BTreeSet::new();
    while held.len() < wanted && !queues.is_empty() {
        for at in queues.iter_mut().filter_map(Vec::pop) {
            if held.len() < wanted && tasks[at].iter().all(|task| left_to_train[task] > 1) {
                tasks[at].iter().for_each(|task| *left_to_train.get_mut(task).expect("it was counted") -= 1);
                held.insert(episodes[at].0);
            }
        }
        queues.retain(|queue| !queue.is_empty());
    }
    for (id, _) in episodes.iter().rev().filter(|_| options.holdout.is_some()) {
        if held.len() < wanted {
            held.insert(*id);
        }
    }
    held
}
