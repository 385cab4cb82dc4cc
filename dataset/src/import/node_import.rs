//! What a family's importer shares with the built-in one: choosing episodes, the split, receipts and the manifest.

use std::collections::BTreeSet;
use std::sync::Arc;

use lockstep_store::{Error, Result, require};

use super::finish::log_warnings;
use super::options::{ImportOptions, Part};
use super::receipts::{Outcome, PROGRAM, Receipt, Receipts, Written, remove_all};
use super::survey::held_out;
use super::{OrSkipped, or_skipped, unusable_of};
use crate::Progress;
use crate::dataset::Dataset;
use crate::manifest::{Shard, Skipped, hash_of};
use crate::summary::labelled;
use crate::tally::Tally;
use crate::text::TextEncoder;
use crate::workers::{counter, in_parallel};
use crate::writer::Writer;

/// One part of an import of [nodes](crate::nodes). `E` is what the family reads of an episode before its images.
///
/// An [`Error::Invalid`] from one of the family's functions makes that episode unusable.
pub struct NodeImport<'a, E> {
    url: String,
    options: &'a ImportOptions,
    /// The chosen episodes of all parts.
    ids: Vec<u64>,
    held_out: BTreeSet<u64>,
    own: Vec<(u64, OrSkipped<E>)>,
}

impl<'a, E: Send + Sync> NodeImport<'a, E> {
    /// Chooses among the ascending `ids` of the recording at `url`, and reads the part's episodes in parallel.
    pub fn survey(
        (url, ids): (String, Vec<u64>),
        options: &'a ImportOptions,
        part: Part,
        read: impl Fn(u64) -> Result<E> + Sync,
    ) -> Result<Self> {
        let ids = options.choose_episodes(ids, &url)?;
        // Each episode has an instruction of its own, so the last ones are taken, as if all had one task.
        let held_out = held_out(options, &Vec::from_iter(ids.iter().map(|&id| (id, vec![String::new()]))), None);
        require!(held_out.len() < ids.len(), "none of {url}'s episodes is left to train on; hold out fewer");
        let own = in_parallel(part.of(&ids), |&id| Ok((id, or_skipped(id, read(id))?)))?;
        Ok(NodeImport { url, options, ids, held_out, own })
    }

    fn skipped(&self) -> Vec<Skipped> {
        self.own.iter().filter_map(|(_, episode)| episode.as_ref().err().cloned()).collect()
    }

    fn unusable(&self, skipped: &[Skipped], could_skip: bool) -> Error {
        unusable_of(&self.url, self.ids.len(), skipped, could_skip)
    }

    /// Refuses unusable episodes, unless the options skip them and others are left.
    pub fn check(&self) -> Result<()> {
        let skipped = self.skipped();
        let could_skip = skipped.len() < self.ids.len();
        if skipped.is_empty() || (self.options.skip_bad && could_skip) {
            Ok(())
        } else {
            Err(self.unusable(&skipped, could_skip))
        }
    }

    /// What the survey has found. `nodes` counts those of an episode.
    pub fn dry_run(&self, nodes: impl Fn(&E) -> usize) -> String {
        let nodes = Vec::from_iter(self.own.iter().flat_map(|(_, episode)| episode).map(nodes));
        let mut lines = vec![
            labelled("usable", format!("{} episodes, {} nodes", nodes.len(), nodes.iter().sum::<usize>())),
            labelled("held out", format!("{:?}", Vec::from_iter(&self.held_out))),
        ];
        lines.extend(self.skipped().iter().map(|skip| labelled("unusable", skip)));
        lines.join("\n")
    }

    fn receipts(&self, writer: &Writer) -> Receipts {
        let ImportOptions { cameras, state_columns, action_columns, .. } = self.options;
        Receipts::new(
            &writer.store,
            &(PROGRAM, &writer.encoder, &self.url, &self.ids, cameras, [state_columns, action_columns]),
        )
    }

    /// What a receipt must agree on.
    fn place(&self, id: u64) -> String {
        hash_of(&(id, self.held_out.contains(&id)))
    }

    /// Calls `write` for each episode that no earlier try has finished, with its id and whether it is held out.
    /// `contents` is a hash that changes whenever the episode does.
    pub fn convert(
        &self,
        writer: &Writer,
        progress: Progress,
        contents: impl Fn(u64, &E) -> String + Sync,
        write: impl Fn(u64, &E, bool) -> Result<(Shard, Tally)> + Sync,
    ) -> Result<()> {
        let receipts = self.receipts(writer);
        let listing = receipts.list()?;
        let convert = |&(id, ref episode): &(u64, OrSkipped<E>)| {
            let files = self.place(id);
            let contents = episode.as_ref().ok().map(|episode| contents(id, episode));
            let is_done = |then: Receipt| then.contents == contents && matches!(then.outcome, Outcome::Written(_));
            if listing.get(id, &files)?.is_some_and(is_done) {
                return Ok(());
            }
            let written = match episode {
                Ok(episode) => or_skipped(id, write(id, episode, self.held_out.contains(&id)))?,
                Err(skipped) => Err(skipped.clone()),
            };
            let outcome = match written {
                Ok((shard, tally)) => {
                    let tally = receipts.put_tally(writer, id, &tally.held_out(shard.held_out))?;
                    Outcome::Written(Written { shard, tally, warnings: Vec::new() }.into())
                }
                Err(Skipped { reason, .. }) if self.options.skip_bad => Outcome::Skipped(reason),
                Err(skipped) => return Err(self.unusable(&[skipped], true)),
            };
            receipts.put(id, &Receipt { files, contents, outcome })
        };
        progress(0, self.own.len() as u64);
        let count_one = counter(progress, self.own.len());
        in_parallel(&self.own, |episode| convert(episode).map(|()| count_one())).map(drop)
    }

    /// Writes the manifest, with the text encoder that `text` gives for the shards. `None` until all parts are done.
    pub fn finish<'t>(
        &self,
        writer: &Writer,
        text: impl FnOnce(&[Shard]) -> Arc<dyn TextEncoder + 't>,
    ) -> Result<Option<Dataset>> {
        let receipts = self.receipts(writer);
        let listing = receipts.list()?;
        let (mut shards, mut skipped) = (Vec::new(), Vec::new());
        let mut tally = Tally::default();
        for &id in &self.ids {
            match listing.get(id, &self.place(id))?.map(|receipt| receipt.outcome) {
                None => return receipts.warn_of_other_settings().map(|()| None),
                Some(Outcome::Skipped(reason)) => skipped.push(Skipped { episode: id, reason }),
                Some(Outcome::Written(written)) => {
                    tally.merge(&Tally::read(&written.tally, &writer.store)?);
                    shards.push(written.shard);
                }
            }
        }
        if shards.iter().all(|shard| shard.held_out) {
            return Err(self.unusable(&skipped, false));
        }
        let text = text(&shards);
        // Parts that finish together write the same manifest.
        let dataset = writer.commit_nodes(shards, skipped, &tally, &*text)?;
        super::revision::record(&writer.store, dataset.version(), &self.url)?;
        log_warnings(&dataset, None);
        remove_all(&writer.store);
        Ok(Some(dataset))
    }
}
