//! One process's share of an import: from surveyed episodes to shards and receipts.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_store::{Result, Store, require};

use super::base::Base;
use super::frames::{Decoding, runs};
use super::identity::read_contents;
use super::instructions::InstructionTokens;
use super::mapping;
use super::options::{ImportOptions, Part};
use super::precomputed::latents_key;
use super::probe::Probe;
use super::receipts::{Listing, Outcome, PROGRAM, Receipts};
use super::recording::{Entry, Usable};
use super::revision::is_on_hub;
use super::source::Source;
use super::survey::{Candidate, Survey, held_out, survey};
use crate::Progress;
use crate::dataset::Dataset;
use crate::manifest::{Skipped, hash_of};
use crate::workers::{counter, in_parallel};
use crate::writer::Writer;

/// Of the episodes that were skipped before, a part tries this many without the others.
const MOST_RETRIED_ALONE: usize = 16;

pub(super) struct Job<'a> {
    pub source: &'a Source,
    pub options: &'a ImportOptions,
    pub base: Option<Base>,
    /// The episodes that the dataset lacks, which the parts share.
    pub entries: Vec<&'a Entry>,
    pub writer: Writer,
    pub receipts: Receipts,
    pub text: Option<InstructionTokens>,
    /// Warnings about the whole recording.
    pub warnings: Vec<String>,
}

impl<'a> Job<'a> {
    /// Logs the mapping. `base` is the dataset to append to.
    pub fn new(
        source: &'a Source,
        probe: &Probe,
        options: &'a ImportOptions,
        store: Store,
        base: Option<Dataset>,
    ) -> Result<Job<'a>> {
        let mut warnings = source.warnings.clone();
        let text = InstructionTokens::choose(source, options, base.as_ref(), &mut warnings)?;
        mapping::describe(source, &probe.robot, text.as_ref()).iter().for_each(|line| tracing::info!("{line}"));

        let writer = Writer::new(store, probe.robot.clone(), source.encoder(), options.stride)?;
        let earlier = base.as_ref().map(Dataset::fingerprint);
        let corrections = source.arrays.as_ref().map(|arrays| (arrays.corrections, options.fill_missing_chunks));
        let of_source = (&source.columns, &source.timing, corrections);
        let settings = (PROGRAM, &writer.robot, &writer.encoder, of_source, options.stride, earlier);
        let receipts = Receipts::new(&writer.store, &(settings, Some(source.url()).filter(|url| is_on_hub(url))));

        let base = base.map(|dataset| Base::new(dataset, source, &writer)).transpose()?;
        let is_new = |entry: &&Entry| base.as_ref().is_none_or(|base| base.new_ids.contains_key(&entry.id));
        let entries = source.chosen().filter(is_new).collect();
        Ok(Job { source, options, base, entries, writer, receipts, text, warnings })
    }

    /// The id that an episode gets in the dataset.
    pub fn id(&self, entry: &Entry) -> u64 {
        self.base.as_ref().map_or(entry.id, |base| base.new_ids[&entry.id])
    }

    /// The dataset that is appended to.
    pub fn earlier(&self) -> Option<&Dataset> {
        self.base.as_ref().map(|base| &base.dataset)
    }

    /// The one that this import writes.
    pub fn version(&self) -> u32 {
        self.earlier().map_or(0, Dataset::version) + 1
    }

    /// Surveys a part's share, and returns the part that it turns out to be.
    pub fn share(&self, probe: &Probe, part: Part) -> Result<(Part, Survey<'a>)> {
        // A task may be run again after its append has finished, and would wait for the others in vain.
        if part.count > 1 && self.base.as_ref().is_some_and(Base::has_seen_all) {
            let all = survey(self.source, probe, &self.entries)?;
            if all.usable.len() <= MOST_RETRIED_ALONE {
                return Ok((Part::WHOLE, all));
            }
        }
        Ok((part, survey(self.source, probe, part.of(&self.entries))?))
    }

    /// The outcome of each surveyed episode, by the recording's id. What an earlier try has finished is not done again.
    pub fn convert_all(&self, survey: &Survey, part: Part, progress: Progress) -> Result<HashMap<u64, Outcome>> {
        let new = &survey.usable;
        // Only a guess, as videos can yet fail and other parts are not in view. The last step puts it right.
        let guesses = part.index + 1 == part.count || self.options.holdout_ids.is_some();
        let held_out = if guesses { self.held_out(&survey.candidates()) } else { BTreeSet::new() };
        let flag = self.options.holdout.map_or("--holdout-ids".into(), |count| format!("--holdout {count}"));
        let can_train = part.count > 1 || held_out.len() < new.len() || self.base.is_some();
        require!(can_train, "{flag} leaves none of the {} usable episodes to train on", new.len());
        self.writer.check_room(new.iter().map(|episode| episode.steps))?;
        self.text.iter().try_for_each(|text| text.check(survey, self.earlier()))?;
        let is_held_out = |episode: &Usable| held_out.contains(&episode.entry.id);
        // A held-out episode needs an ffmpeg of its own for its JPEGs. It takes the longest, and so starts first.
        let with_video = new.chunks(1).filter(|run| is_held_out(&run[0])).map(|run| (run, true));
        let runs = Vec::from_iter(with_video.chain(runs(new, is_held_out).into_iter().map(|run| (run, false))));

        let listing = self.receipts.list()?;
        let reused = AtomicU64::new(0);
        let count_one = counter(progress, new.len());
        progress(0, new.len() as u64);
        let converted = in_parallel(&runs, |&(run, held_out)| {
            let (mut outcomes, mut to_do) = (Vec::new(), Vec::new());
            let mut note = |episode: &Usable, outcome| {
                count_one();
                outcomes.push((episode.entry.id, outcome));
            };
            for episode in run {
                match self.earlier_outcome(&listing, episode.entry)? {
                    Some(written @ Outcome::Written(_)) => note(episode, written),
                    _ => to_do.push(episode),
                }
            }
            reused.fetch_add((run.len() - to_do.len()) as u64, Relaxed);
            let decoding = Decoding::together(self.source, &to_do, new.len());
            for episode in to_do {
                note(episode, self.convert(episode.entry, held_out, &decoding)?);
            }
            Ok(outcomes)
        })?;
        if let reused @ 1.. = reused.into_inner() {
            tracing::info!("an earlier try had converted {reused} of the {} episodes", new.len());
        }

        let skipped = in_parallel(&survey.skipped, |Skipped { episode, reason }| {
            let entry = self.entries[self.entries.partition_point(|entry| entry.id < *episode)];
            // Only another part would read this receipt.
            let outcome =
                if part.count > 1 { self.skip(entry, reason.clone())? } else { Outcome::Skipped(reason.clone()) };
            Ok((entry.id, outcome))
        })?;
        Ok(converted.into_iter().flatten().chain(skipped).collect())
    }

    /// `None` unless there is a receipt, and the episode is still as it was then.
    pub fn earlier_outcome(&self, listing: &Listing, entry: &Entry) -> Result<Option<Outcome>> {
        let Some(receipt) = listing.get(entry.id, &self.files_of(entry))? else { return Ok(None) };
        Ok((receipt.contents == read_contents(self.source, entry)?).then_some(receipt.outcome))
    }

    /// The recording's ids of the episodes to hold out.
    pub fn held_out(&self, episodes: &[Candidate]) -> BTreeSet<u64> {
        held_out(self.options, episodes, self.earlier())
    }

    /// Changes when a file of the episode is added, removed or replaced.
    pub fn files_of(&self, entry: &Entry) -> String {
        let Source { info, files, cameras, arrays, .. } = self.source;
        if let Some(arrays) = arrays {
            return hash_of(&(
                entry,
                self.id(entry),
                arrays.container.file(entry.id).map(|file| (&file.key, file.size)),
            ));
        }
        let file_of = |camera: usize| entry.clips.get(camera).and_then(|clip| clip.file);
        let videos =
            cameras.iter().enumerate().flat_map(|(at, camera)| info.video_keys(entry.id, file_of(at), &camera.name));
        let keys = info.table_keys(entry.id, entry.file).into_iter().chain(videos).chain([latents_key(entry)]);
        hash_of(&(entry, self.id(entry), Vec::from_iter(keys.map(|key| (files.size(&key), key)))))
    }
}
