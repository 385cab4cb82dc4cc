//! Converts a LeRobot recording into a dataset.
//!
//! A survey reads every table and looks at every video without decoding it, so that most faults show before the long
//! work. Then each thread converts one episode at a time. Inside this module, an [`Error::Invalid`] about an episode
//! makes it unusable, and any other error ends the import.

mod cameras;
mod columns;
mod convert;
mod ffmpeg;
mod meta;
mod source;
mod survey;
mod table;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use crate::error::require;
use crate::writer::{Notes, Writer, open_target, write_dataset};
use crate::{ActionKind, Dataset, Error, Progress, Result, Skipped, pixels};
use meta::Entry;
use source::Source;
use survey::Survey;

/// An error names this many unusable episodes.
const NAMED: usize = 3;
/// Evaluation needs few episodes, and each one that is held out keeps its video.
const MOST_HELD_OUT_BY_DEFAULT: usize = 10;

#[derive(Clone, Debug)]
pub struct ImportOptions {
    /// Keeps the last usable episodes for evaluation. By default a tenth: at most 10, and at least 1 if there are 2.
    pub holdout: Option<usize>,
    pub stride: usize,
    /// Lists unusable episodes in the manifest and leaves them out, instead of failing.
    pub skip_bad: bool,
    /// Head, left wrist and right wrist, in that order. `None` chooses by name, and an empty list means no cameras.
    pub cameras: Option<Vec<String>>,
    /// By default EEF62 becomes deltas, and other actions stay as recorded.
    pub actions: Option<ActionKind>,
    /// By default `pixels`.
    pub encoder: Option<String>,
}

impl Default for ImportOptions {
    fn default() -> ImportOptions {
        ImportOptions { holdout: None, stride: 1, skip_bad: false, cameras: None, actions: None, encoder: None }
    }
}

/// Imports LeRobot v2.0 or v2.1 from a folder or a bucket. Progress is counted in episodes.
pub fn import(source: &str, out: &str, options: &ImportOptions, progress: Progress) -> Result<Dataset> {
    let encoder = pixels::encoder();
    let wanted = options.encoder.as_ref().unwrap_or(&encoder.name);
    require!(*wanted == encoder.name, "this version has no encoder {wanted:?}; use --encoder pixels");
    let target = open_target(out, options.stride)?;

    let mut notes = Notes::default();
    let source = Source::open(source, options.cameras.as_deref(), &mut notes.warnings)?;
    progress(0, source.meta.episodes.len() as u64);
    let Survey { robot, usable, skipped } = survey::survey(&source, options.actions, &mut notes.warnings)?;
    notes.skipped = skipped;
    let Some(robot) = robot.filter(|_| !usable.is_empty()) else {
        return Err(unusable(&source, &notes.skipped, false));
    };
    if !options.skip_bad && !notes.skipped.is_empty() {
        return Err(unusable(&source, &notes.skipped, true));
    }
    let count = usable.len();
    let holdout = options.holdout.unwrap_or((count / 10).clamp(1, MOST_HELD_OUT_BY_DEFAULT).min(count - 1));
    require!(holdout < count, "--holdout {holdout} leaves none of the {count} usable episodes to train on");

    write_dataset(target, robot, encoder, options.stride, |writer| {
        let (done, total) = (AtomicU64::new(0), count as u64);
        let tick = || progress(done.fetch_add(1, Relaxed) + 1, total);
        let job = Job { source: &source, writer, skip_bad: options.skip_bad, tick: &tick };
        // A video can still fail to decode, and then the episode before it is held out in its place.
        let (mut rest, mut lacking) = (&usable[..], holdout);
        while lacking > 0 && lacking < rest.len() {
            let (before, last) = rest.split_at(rest.len() - lacking);
            lacking -= job.add_all(last, true, &mut notes)?;
            rest = before;
        }
        let trained_on = if lacking == 0 { job.add_all(rest, false, &mut notes)? } else { 0 };
        notes.skipped.sort_by_key(|skipped| skipped.episode);
        require!(
            trained_on > 0,
            "with --holdout {holdout}, no episode is left to train on: {}",
            unusable(&source, &notes.skipped, false)
        );
        Ok(notes)
    })
}

struct Job<'a> {
    source: &'a Source,
    writer: &'a Writer,
    skip_bad: bool,
    tick: &'a (dyn Fn() + Sync),
}

impl Job<'_> {
    /// Converts and writes episodes in parallel. Returns how many of them were usable.
    fn add_all(&self, entries: &[&Entry], held_out: bool, notes: &mut Notes) -> Result<usize> {
        let outcomes: Vec<Notes> = entries.par_iter().map(|entry| self.add(entry, held_out)).collect::<Result<_>>()?;
        let usable = outcomes.iter().filter(|outcome| outcome.skipped.is_empty()).count();
        for outcome in outcomes {
            notes.skipped.extend(outcome.skipped);
            notes.warnings.extend(outcome.warnings);
        }
        Ok(usable)
    }

    fn add(&self, entry: &Entry, held_out: bool) -> Result<Notes> {
        let mut notes = Notes::default();
        match or_skipped(entry, convert::convert(self.source, entry, held_out))? {
            Ok((episode, warnings)) => {
                notes.warnings = warnings.iter().map(|text| format!("episode {}: {text}", entry.id)).collect();
                self.writer.add(episode, held_out)?;
            }
            Err(skipped) if self.skip_bad => notes.skipped.push(skipped),
            Err(skipped) => return Err(unusable(self.source, &[skipped], true)),
        }
        (self.tick)();
        Ok(notes)
    }
}

/// Tells a fault of the episode from one of the store or the machine, which skipping would only hide.
fn or_skipped<T>(entry: &Entry, outcome: Result<T>) -> Result<std::result::Result<T, Skipped>> {
    match outcome {
        Err(Error::Invalid(reason)) => Ok(Err(Skipped { episode: entry.id, reason })),
        other => other.map(Ok),
    }
}

fn unusable(source: &Source, skipped: &[Skipped], could_skip: bool) -> Error {
    let (url, total) = (source.store.url(""), source.meta.episodes.len());
    let mut message = format!("cannot use {} of the {total} episodes of {url}:", skipped.len());
    for Skipped { episode, reason } in skipped.iter().take(NAMED) {
        message += &format!("\n  episode {episode}: {reason}");
    }
    if skipped.len() > NAMED {
        message += &format!("\n  and {} more", skipped.len() - NAMED);
    }
    if could_skip {
        message += "\n--skip-bad leaves out unusable episodes and lists them";
    }
    Error::Invalid(message)
}
