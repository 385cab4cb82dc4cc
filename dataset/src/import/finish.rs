//! From the receipts of all episodes to the manifest. Whichever part finds them complete does this, to the same bytes.

use std::collections::{HashMap, HashSet};

use lockstep_store::{Result, require};

use super::base::difference;
use super::frames::Decoding;
use super::identity::Identity;
use super::instructions::InstructionTokens;
use super::job::Job;
use super::receipts::{Outcome, Written, remove_all};
use super::recording::Entry;
use super::unusable;
use crate::dataset::Dataset;
use crate::file::File;
use crate::manifest;
use crate::manifest::{Manifest, Skipped};
use crate::tally::Tally;
use crate::workers::{in_parallel, workers};

const WARNINGS_LOGGED: usize = 100;

type Outcomes<'a> = Vec<(&'a Entry, Outcome)>;

impl<'a> Job<'a> {
    /// `own` are this part's outcomes. `None` while some other episodes have no receipt.
    pub fn finish(&self, own: HashMap<u64, Outcome>) -> Result<Option<Dataset>> {
        let Some(mut outcomes) = self.outcomes(own)? else { return Ok(None) };
        self.settle_split(&mut outcomes)?;
        let (mut written, mut skipped) = (Vec::new(), Vec::new());
        for (entry, outcome) in outcomes {
            match outcome {
                Outcome::Written(episode) => written.push((entry, *episode)),
                Outcome::Skipped(reason) => skipped.push(Skipped { episode: entry.id, reason }),
            }
        }
        if !skipped.is_empty() && !self.options.skip_bad {
            return Err(unusable(self.source, &skipped, true));
        }
        let base = self.earlier();
        require!(
            base.is_some() || written.iter().any(|(_, episode)| !episode.shard.held_out),
            "no episode is left to train on; lower --holdout{}",
            if skipped.is_empty() { String::new() } else { format!(": {}", unusable(self.source, &skipped, false)) }
        );
        let dataset = match base {
            Some(base) if written.is_empty() && base.text_encoding().is_some() == self.text.is_some() => {
                skipped.iter().for_each(|skip| tracing::warn!("episode {} is left out: {}", skip.episode, skip.reason));
                self.base.iter().flat_map(|base| &base.warning).for_each(|warning| tracing::warn!("{warning}"));
                tracing::info!("{} has all usable episodes already, so it stays as it is", base.url());
                base.clone()
            }
            _ => {
                let dataset = self.writer.commit(self.manifest(written, skipped)?, self.version())?;
                super::revision::record(&self.writer.store, dataset.version(), &self.source.url())?;
                log_warnings(&dataset, base);
                dataset
            }
        };
        remove_all(&self.writer.store);
        Ok(Some(dataset))
    }

    /// The dataset, if another process has committed the one that this import would make. Our receipts are then removed.
    pub fn finished_by_another(&self) -> Result<Option<Dataset>> {
        let store = &self.writer.store;
        let version = self.version();
        if manifest::newest(store)? < Some(version) {
            return Ok(None);
        }
        let dataset = Dataset::open_version(store.clone(), version)?;
        let is_ours = difference(&dataset, &self.writer).is_none()
            && dataset.text_encoding() == self.text.as_ref().map(|text| text.encoder.encoding()).as_ref()
            && self.has_our_episodes(&dataset)?;
        if is_ours {
            self.receipts.remove();
        }
        Ok(is_ours.then_some(dataset))
    }

    /// Whether a dataset has the episodes of all parts, and no others, with our split.
    fn has_our_episodes(&self, dataset: &Dataset) -> Result<bool> {
        let (manifest, earlier) = (dataset.manifest(), self.earlier().map(Dataset::manifest));
        let identities = in_parallel(&self.entries, |entry| Identity::read(self.source, entry))?;
        let mut added = Vec::new();
        for (entry, identity) in self.entries.iter().zip(identities) {
            let id = self.id(entry);
            match (manifest.shard(id), identity) {
                (Some(shard), Some(identity)) if identity.is_of(shard) => added.push((entry.id, shard)),
                (None, _) if self.options.skip_bad && manifest.has_skipped(id) => {}
                // The table of an episode that went in earlier has become unusable.
                (Some(_), None) if earlier.is_some_and(|earlier| earlier.shard(id).is_some()) => {}
                _ => return Ok(false),
            }
        }
        let candidates = Vec::from_iter(added.iter().map(|&(id, shard)| (id, shard.tasks().cloned().collect())));
        let held_out = self.held_out(&candidates);
        Ok(manifest.shards.len() == added.len() + earlier.map_or(0, |earlier| earlier.shards.len())
            && added.iter().all(|(id, shard)| shard.held_out == held_out.contains(id)))
    }

    fn outcomes(&self, mut outcomes: HashMap<u64, Outcome>) -> Result<Option<Outcomes<'a>>> {
        let listing = self.receipts.list()?;
        let all = self.entries.len();
        let others: Vec<_> = self.entries.iter().filter(|entry| !outcomes.contains_key(&entry.id)).collect();
        if let missing @ 1.. = others.iter().filter(|entry| !listing.has(entry.id)).count() {
            tracing::info!("{} of the {all} episodes are done in all", all - missing);
            self.receipts.warn_of_other_settings()?;
            return Ok(None);
        }
        let earlier = in_parallel(&others, |entry| self.earlier_outcome(&listing, entry))?;
        for (entry, outcome) in others.iter().zip(earlier) {
            let Some(outcome) = outcome else {
                tracing::info!("episode {} has changed or is lost since its part ran; run that again", entry.id);
                return Ok(None);
            };
            outcomes.insert(entry.id, outcome);
        }
        Ok(self.entries.iter().map(|&entry| Some((entry, outcomes.remove(&entry.id)?))).collect())
    }

    /// Converts those episodes again that were wrongly taken to be held out, or not to be.
    fn settle_split(&self, outcomes: &mut Outcomes) -> Result<()> {
        loop {
            let written = outcomes.iter().enumerate().filter_map(|(at, (entry, outcome))| match outcome {
                Outcome::Written(written) => Some((at, *entry, &written.shard)),
                Outcome::Skipped(_) => None,
            });
            let mut wrong: Vec<_> = written.collect();
            let candidates = wrong.iter().map(|(_, entry, shard)| (entry.id, shard.tasks().cloned().collect()));
            let held_out = self.held_out(&Vec::from_iter(candidates));
            wrong.retain(|(_, entry, shard)| shard.held_out != held_out.contains(&entry.id));
            if wrong.is_empty() {
                return Ok(());
            }
            let decoding = Decoding::alone(wrong.len());
            let again =
                in_parallel(&wrong, |&(at, entry, shard)| Ok((at, self.convert(entry, !shard.held_out, &decoding)?)))?;
            again.into_iter().for_each(|(at, outcome)| outcomes[at].1 = outcome);
        }
    }

    /// `skipped` have the recording's ids.
    fn manifest(&self, written: Vec<(&Entry, Written)>, skipped: Vec<Skipped>) -> Result<Manifest> {
        let earlier = self.earlier().map(Dataset::manifest);
        let mut shards = earlier.map_or(Vec::new(), |earlier| earlier.shards.clone());
        let tally = self.merge(self.earlier_tally()?, written.iter().map(|(_, new)| &new.tally).collect())?;

        let mut warnings = earlier.map_or(Vec::new(), |earlier| earlier.warnings.clone());
        warnings.extend(written.iter().filter_map(|(entry, new)| renumbered(entry.id, new.shard.episode)));
        warnings.extend(self.base.iter().flat_map(|base| &base.warning).chain(&self.warnings).cloned());
        for (_, Written { shard, warnings: own, .. }) in written {
            warnings.extend(own.iter().map(|warning| format!("episode {}: {warning}", shard.episode)));
            shards.push(shard);
        }
        let robot = tally.with_angles(&self.writer.robot);
        let tally = if robot == self.writer.robot { tally } else { self.writer.tally_shards(&robot, &shards)? };
        let mut manifest = self.writer.manifest(robot, shards, &tally)?;
        let mut seen = HashSet::new();
        manifest.warnings = warnings.into_iter().filter(|warning| seen.insert(warning.clone())).collect();
        manifest.skipped = skipped;
        self.base.iter().for_each(|base| base.carry_over(&mut manifest));

        if let Some(InstructionTokens { encoder, .. }) = &self.text {
            let text = earlier.and_then(|earlier| earlier.text.clone());
            manifest.text = Some(self.writer.write_text(text, manifest.tasks(), &**encoder)?);
        }
        Ok(manifest)
    }

    /// The tally of the dataset that is added to. Its sketches serve if they are of this format and this robot.
    fn earlier_tally(&self) -> Result<Tally> {
        let Some(earlier) = self.earlier().map(Dataset::manifest) else { return Ok(Tally::default()) };
        let is_current = !earlier.statistics.action.ranges.is_empty() || !earlier.chunk_statistics.is_empty();
        match earlier.sketches.as_ref().filter(|_| is_current && earlier.robot == self.writer.robot) {
            Some(sketches) => self.merge(Tally::default(), vec![sketches]),
            None => self.writer.tally_shards(&self.writer.robot, &earlier.shards),
        }
    }

    fn merge(&self, mut all: Tally, files: Vec<&File>) -> Result<Tally> {
        for files in files.chunks(2 * workers()) {
            let tallies = in_parallel(files, |file| Tally::read(file, &self.writer.store))?;
            tallies.iter().for_each(|tally| all.merge(tally));
        }
        Ok(all)
    }
}

/// Logs the warnings that this import has added.
pub fn log_warnings(dataset: &Dataset, base: Option<&Dataset>) {
    let known: HashSet<String> = base.iter().flat_map(|base| base.summary().warnings).collect();
    let new = Vec::from_iter(dataset.summary().warnings.into_iter().filter(|warning| !known.contains(warning)));
    new.iter().take(WARNINGS_LOGGED).for_each(|warning| tracing::warn!("{warning}"));
    if new.len() > WARNINGS_LOGGED {
        tracing::warn!("and {} more warnings, which `data inspect --json` lists", new.len() - WARNINGS_LOGGED);
    }
}

fn renumbered(recorded: u64, id: u64) -> Option<String> {
    let (by, way) = (id.abs_diff(recorded), if id > recorded { "higher" } else { "lower" });
    (by > 0).then(|| format!("the ids of an appended recording's episodes are {by} {way}"))
}
