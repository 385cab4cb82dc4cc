//! From the receipts of all episodes to the manifest. Whichever part finds them complete does this, to the same bytes.

use super::job::Job;
use super::receipts::{Outcome, Written, remove_all};
use super::recording::Entry;
use super::unusable;
use crate::error::require;
use crate::manifest::{File, Manifest};
use crate::tally::Tally;
use crate::text::Text;
use crate::workers::{in_parallel, workers};
use crate::{Dataset, Result, Skipped};

type Outcomes<'a> = Vec<(&'a Entry, Outcome)>;

impl<'a> Job<'a> {
    /// `None` while some episodes have no receipt.
    pub fn finish(&self) -> Result<Option<Dataset>> {
        let Some(mut outcomes) = self.outcomes()? else { return Ok(None) };
        self.settle_split(&mut outcomes)?;
        let (mut written, mut skipped) = (Vec::new(), Vec::new());
        for (entry, outcome) in outcomes {
            match outcome {
                Outcome::Written(episode) => written.push(*episode),
                Outcome::Skipped(reason) => skipped.push(Skipped { episode: entry.id, reason }),
                Outcome::Known => {}
            }
        }
        if !skipped.is_empty() && !self.options.skip_bad {
            return Err(unusable(self.source, &skipped, true));
        }
        let base = self.base.as_ref().map(|base| &base.dataset);
        require!(
            base.is_some() || written.iter().any(|episode| !episode.shard.held_out),
            "no episode is left to train on; lower --holdout{}",
            if skipped.is_empty() { String::new() } else { format!(": {}", unusable(self.source, &skipped, false)) }
        );
        let dataset = match base {
            Some(base) if written.is_empty() && base.text_encoding().is_some() == self.text.is_some() => {
                skipped.iter().for_each(|skip| tracing::warn!("episode {} is left out: {}", skip.episode, skip.reason));
                tracing::info!("{} has all usable episodes already, so it stays as it is", base.url());
                base.clone()
            }
            _ => self.writer.commit(self.manifest(written, skipped)?, base.map_or(0, Dataset::version) + 1)?,
        };
        remove_all(&self.writer.store);
        Ok(Some(dataset))
    }

    fn outcomes(&self) -> Result<Option<Outcomes<'a>>> {
        let (listing, entries) = (self.receipts.list()?, &self.source.entries);
        let mut done = entries.iter().filter(|entry| listing.has(entry.id)).count();
        if done == entries.len() {
            let receipts = in_parallel(entries, |entry| listing.get(entry.id, &self.files_of(entry)))?;
            done = receipts.iter().flatten().count();
            if done == entries.len() {
                return Ok(Some(entries.iter().zip(receipts.into_iter().flatten().map(|r| r.outcome)).collect()));
            }
        }
        tracing::info!("{done} of the {} episodes are done in all", entries.len());
        Ok(None)
    }

    /// Converts those episodes again that were wrongly taken to be held out, or not to be.
    fn settle_split(&self, outcomes: &mut Outcomes) -> Result<()> {
        loop {
            let written = outcomes.iter().enumerate().filter_map(|(at, (_, outcome))| match outcome {
                Outcome::Written(written) => Some((at, written)),
                Outcome::Skipped(_) | Outcome::Known => None,
            });
            let written: Vec<_> = written.collect();
            let trained_on = written.len().saturating_sub(self.options.held_out_of(written.len()));
            let wrong = written.iter().enumerate().filter(|(rank, (_, e))| e.shard.held_out != (*rank >= trained_on));
            let wrong: Vec<_> = wrong.map(|(_, episode)| episode).collect();
            if wrong.is_empty() {
                return Ok(());
            }
            let again = in_parallel(&wrong, |&&(at, episode)| {
                Ok((at, self.convert(outcomes[at].0, &episode.timing, !episode.shard.held_out, wrong.len())?))
            })?;
            again.into_iter().for_each(|(at, outcome)| outcomes[at].1 = outcome);
        }
    }

    fn manifest(&self, written: Vec<Written>, mut skipped: Vec<Skipped>) -> Result<Manifest> {
        let (earlier, offset) = (self.base.as_ref().map(|base| base.dataset.manifest()), self.offset());
        let tallies = earlier.and_then(|earlier| earlier.sketches.as_ref()).into_iter();
        let tally = self.merge(tallies.chain(written.iter().filter_map(|episode| episode.tally.as_ref())).collect())?;

        let mut shards = earlier.map_or(Vec::new(), |earlier| earlier.shards.clone());
        let mut warnings = earlier.map_or(Vec::new(), |earlier| earlier.warnings.clone());
        warnings
            .extend((offset > 0).then(|| format!("the ids of an appended recording's episodes are {offset} higher")));
        warnings.extend(self.warnings.iter().cloned());
        for Written { shard, warnings: own, .. } in written {
            warnings.extend(own.iter().map(|warning| format!("episode {}: {warning}", shard.episode)));
            shards.push(shard);
        }
        let mut manifest = self.writer.manifest(shards, &tally)?;
        let mut seen = std::collections::HashSet::new();
        manifest.warnings = warnings.into_iter().filter(|warning| seen.insert(warning.clone())).collect();

        skipped.iter_mut().for_each(|skipped| skipped.episode += offset);
        skipped.extend(earlier.iter().flat_map(|earlier| &earlier.skipped).cloned());
        skipped.sort_by_key(|skipped| skipped.episode);
        skipped.dedup_by_key(|skipped| skipped.episode);
        skipped.retain(|skip| manifest.shards.binary_search_by_key(&skip.episode, |shard| shard.episode).is_err());
        manifest.skipped = skipped;

        if let Some(encoder) = &self.text {
            let text = earlier.and_then(|earlier| earlier.text.clone());
            let mut text = text.unwrap_or(Text { encoding: encoder.encoding(), files: Vec::new() });
            text.extend(manifest.tasks(), &**encoder, &self.writer)?;
            manifest.text = Some(text);
        }
        Ok(manifest)
    }

    fn merge(&self, files: Vec<&File>) -> Result<Tally> {
        let (store, mut all) = (&self.writer.store, Tally::default());
        for files in files.chunks(2 * workers()) {
            let tallies = in_parallel(files, |file| Tally::from_bytes(&file.read(store)?, store.url(&file.key)))?;
            tallies.iter().for_each(|tally| all.merge(tally));
        }
        Ok(all)
    }
}
