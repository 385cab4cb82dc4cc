//! One process's share of an import: from surveyed episodes to shards and receipts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::base::Base;
use super::convert::convert;
use super::options::{ImportOptions, Instructions, Part};
use super::precomputed::latents_key;
use super::probe::Probe;
use super::receipts::{Outcome, Receipt, Receipts, Written};
use super::recording::Entry;
use super::source::Source;
use super::survey::{Survey, Usable};
use super::text_cache::TextCache;
use super::{or_skipped, unusable};
use crate::error::require;
use crate::tally::Tally;
use crate::workers::{in_parallel, workers};
use crate::writer::Writer;
use crate::{Dataset, Error, Progress, Result, Skipped, Store, TextEncoder, manifest};

/// Where there are fewer episodes than cores, the decoders take the rest.
const MOST_DECODER_THREADS: usize = 8;

pub(super) struct Job<'a> {
    pub source: &'a Source,
    pub options: &'a ImportOptions,
    pub base: Option<Base>,
    pub writer: Writer,
    pub receipts: Receipts,
    pub text: Option<Arc<dyn TextEncoder>>,
    /// About the whole recording.
    pub warnings: Vec<String>,
}

impl<'a> Job<'a> {
    /// `base` is the dataset to append to.
    pub fn new(
        source: &'a Source,
        probe: &Probe,
        options: &'a ImportOptions,
        store: Store,
        base: Option<Dataset>,
    ) -> Result<Job<'a>> {
        let (robot, encoder) = (probe.robot.clone(), source.encoder());
        let base = base.map(|dataset| Base::new(dataset, source, &robot, &encoder)).transpose()?;
        let mut warnings = [&source.warnings[..], &probe.warnings].concat();
        let text = text_encoder(source, options, base.as_ref().map(|base| &base.dataset), &mut warnings)?;
        let (program, columns) = (env!("CARGO_PKG_VERSION"), Vec::from_iter(source.columns.all()));
        let earlier = base.as_ref().map(|base| (base.dataset.fingerprint(), base.offset));
        let settings = (program, &robot, &encoder, columns, source.info.fps, options.stride, earlier);
        let receipts = Receipts::new(&store, &manifest::hash_of(&settings));
        let writer = Writer::new(store, robot, encoder, options.stride)?;
        Ok(Job { source, options, base, writer, receipts, text, warnings })
    }

    /// An episode's id in the dataset.
    pub fn id(&self, entry: &Entry) -> u64 {
        entry.id + self.offset()
    }

    pub fn offset(&self) -> u64 {
        self.base.as_ref().map_or(0, |base| base.offset)
    }

    /// Leaves a receipt for each surveyed episode. What an earlier try has finished is not done again.
    pub fn convert_all(&self, survey: &Survey, part: Part, progress: Progress) -> Result<()> {
        let (mut new, mut settled) = (Vec::new(), Vec::new());
        for episode in &survey.usable {
            match self.base.as_ref().map_or(Ok(false), |base| base.has(episode))? {
                true => settled.push((episode.entry, None)),
                false => new.push(episode),
            }
        }
        // Only a guess, as videos can yet fail and other parts are not in view. The last step puts it right.
        let held_out = if part.index + 1 == part.count { self.options.held_out_of(new.len() * part.count) } else { 0 };
        if part.count == 1 {
            self.check_split(new.len())?;
        }
        self.writer.check_room(new.iter().map(|episode| episode.steps))?;
        let first_held_out = new.get(new.len().saturating_sub(held_out)).map_or(u64::MAX, |episode| episode.entry.id);

        let (listing, done, reused) = (self.receipts.list()?, AtomicU64::new(0), AtomicU64::new(0));
        progress(0, new.len() as u64);
        in_parallel(&new, |episode| {
            let earlier = listing.get(episode.entry.id, &self.files_of(episode.entry))?;
            if earlier.is_some_and(|receipt| is_of(&receipt.outcome, episode)) {
                reused.fetch_add(1, Relaxed);
            } else {
                self.convert(episode.entry, &episode.timing, episode.entry.id >= first_held_out, new.len())?;
            }
            progress(done.fetch_add(1, Relaxed) + 1, new.len() as u64);
            Ok(())
        })?;
        if let reused @ 1.. = reused.into_inner() {
            tracing::info!("an earlier try had converted {reused} of the {} episodes", new.len());
        }

        let entry = |id| &self.source.entries[self.source.entries.partition_point(|entry| entry.id < id)];
        settled.extend(survey.skipped.iter().map(|skipped| (entry(skipped.episode), Some(skipped.reason.clone()))));
        let record = |(entry, reason): &(&Entry, Option<String>)| {
            self.record(entry, reason.clone().map_or(Outcome::Known, Outcome::Skipped)).map(drop)
        };
        in_parallel(&settled, record).map(drop)
    }

    pub fn check_split(&self, usable: usize) -> Result<()> {
        let holdout = self.options.held_out_of(usable);
        require!(
            holdout < usable || self.base.is_some(),
            "--holdout {holdout} leaves none of the {usable} usable episodes to train on"
        );
        Ok(())
    }

    /// Converts one of `among` episodes, and records the outcome.
    pub fn convert(&self, entry: &Entry, timing: &str, held_out: bool, among: usize) -> Result<Outcome> {
        let threads = (workers() / among).clamp(1, MOST_DECODER_THREADS);
        let outcome = match or_skipped(entry, convert(self.source, entry, self.id(entry), held_out, threads))? {
            Ok((episode, warnings)) => {
                let tally = (!held_out).then(|| Tally::of(&self.writer.robot, &episode));
                let tally = tally.map(|tally| self.receipts.put_tally(&self.writer, entry.id, &tally)).transpose()?;
                let shard = self.writer.write(episode, held_out)?;
                Outcome::Written(Box::new(Written { shard, timing: timing.into(), tally, warnings }))
            }
            Err(Skipped { reason, .. }) if self.options.skip_bad => Outcome::Skipped(reason),
            Err(skipped) => return Err(unusable(self.source, &[skipped], true)),
        };
        self.record(entry, outcome)
    }

    fn record(&self, entry: &Entry, outcome: Outcome) -> Result<Outcome> {
        let receipt = Receipt { files: self.files_of(entry), outcome };
        self.receipts.put(entry.id, &receipt).map(|()| receipt.outcome)
    }

    /// Changes when a file of the episode is added, removed or replaced.
    pub fn files_of(&self, entry: &Entry) -> String {
        let Source { info, files, cameras, .. } = self.source;
        let file_of = |camera: usize| entry.clips.get(camera).and_then(|clip| clip.file);
        let videos =
            cameras.iter().enumerate().flat_map(|(at, camera)| info.video_keys(entry.id, file_of(at), &camera.name));
        let keys = info.table_keys(entry.id, entry.file).into_iter().chain(videos).chain([latents_key(entry)]);
        manifest::hash_of(&(entry, Vec::from_iter(keys.map(|key| (files.size(&key), key)))))
    }
}

fn is_of(outcome: &Outcome, episode: &Usable) -> bool {
    let Outcome::Written(written) = outcome else { return false };
    written.shard.origin.as_ref() == Some(&episode.origin) && written.timing == episode.timing
}

fn text_encoder(
    source: &Source,
    options: &ImportOptions,
    base: Option<&Dataset>,
    warnings: &mut Vec<String>,
) -> Result<Option<Arc<dyn TextEncoder>>> {
    let cached = || Ok(TextCache::read(source)?.map(|cache| Arc::new(cache) as Arc<dyn TextEncoder>));
    let encoder = match &options.instructions {
        Some(Instructions::None) => None,
        Some(Instructions::Encoded(encoder)) => Some(encoder.clone()),
        Some(Instructions::Precomputed) => {
            let missing =
                || Error::Invalid(format!("{} has no text_cache.npz; give --text-encoder umt5:PATH", source.url()));
            Some(cached()?.ok_or_else(missing)?)
        }
        None if base.is_some_and(|base| base.text_encoding().is_none()) => None,
        None => match cached() {
            Err(Error::Invalid(cause)) => {
                warnings.push(format!("the instructions are not encoded: {cause}"));
                None
            }
            outcome => outcome?,
        },
    };
    if let Some((base, earlier)) = base.and_then(|base| Some((base, base.text_encoding()?))) {
        require!(
            encoder.as_ref().is_some_and(|encoder| encoder.encoding() == *earlier),
            "the instructions of {} are by {}; give that as --text-encoder",
            base.url(),
            earlier.identity
        );
    }
    Ok(encoder)
}
