//! Metrics as JSON lines. A store cannot append, so an attempt writes its newest segment again as it grows.

use std::ops::Range;

use lockstep_store::Store;

use crate::Metrics;
use crate::error::{Error, Result};

const FOLDER: &str = "metrics";
/// A segment that has this many steps at a flush is not added to.
const SEGMENT_STEPS: usize = 500;

pub struct Journal {
    attempt: u64,
    first_step: u64,
    lines: Vec<String>,
    unsaved: bool,
}

impl Journal {
    /// Even the first, empty segment is written: it voids what earlier attempts logged from `first_step` on.
    pub fn new(attempt: u64, first_step: u64) -> Self {
        Self { attempt, first_step, lines: Vec::new(), unsaved: true }
    }

    pub fn append(&mut self, metrics: Metrics) {
        self.lines.push(format!("{}\n", serde_json::Value::Object(metrics)));
        self.unsaved = true;
    }

    /// One write, however many steps there have been.
    pub fn flush(&mut self, store: &Store) -> Result<()> {
        if self.unsaved {
            let key = format!("{FOLDER}/{:06}-{:08}.jsonl", self.attempt, self.first_step);
            store.put(&key, self.lines.concat().into())?;
            self.unsaved = false;
        }
        if self.lines.len() >= SEGMENT_STEPS {
            self.first_step += std::mem::take(&mut self.lines).len() as u64;
        }
        Ok(())
    }
}

/// The last step that is stored, or 0.
pub fn last_step(store: &Store) -> Result<u64> {
    let Some(newest) = crate::files::own_files(store, FOLDER)?.pop() else { return Ok(0) };
    let lines = store.get(&newest.key)?.unwrap_or_default().split_inclusive(|&byte| byte == b'\n').count();
    Ok((begins(&newest.key).unwrap_or(0) + lines as u64).saturating_sub(1))
}

fn begins(key: &str) -> Option<u64> {
    key.strip_suffix(".jsonl")?.rsplit_once('-')?.1.parse().ok()
}

/// The steps from `first_step` on. One segment is in memory at a time.
pub fn read(store: &Store, first_step: u64) -> Result<impl Iterator<Item = Result<Metrics>>> {
    // Keys sort by attempt and then by step. A segment counts up to where any later one begins.
    let (mut segments, mut end) = (Vec::new(), u64::MAX);
    for object in crate::files::own_files(store, FOLDER)?.into_iter().rev() {
        if let Some(first) = begins(&object.key).filter(|&first| first < end && first_step < end) {
            segments.push((object.key, first_step.saturating_sub(first) as usize..(end - first) as usize));
            end = first;
        }
    }
    Ok(segments.into_iter().rev().flat_map(move |(key, lines)| match read_segment(store, &key, lines) {
        Ok(rows) => rows.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    }))
}

fn read_segment(store: &Store, key: &str, lines: Range<usize>) -> Result<Vec<Metrics>> {
    let bytes = store.get(key)?.unwrap_or_default();
    let damaged =
        |error| Error::BadInput(format!("{} is damaged ({error}); delete it to read the rest", store.url(key)));
    let wanted = bytes.split_inclusive(|&byte| byte == b'\n').take(lines.end).skip(lines.start);
    wanted.map(|line| serde_json::from_slice(line).map_err(damaged)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_step_is_read_once_from_the_last_attempt_that_counts() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().to_str().unwrap()).unwrap();
        for (attempt, steps) in [(1, 1..1300), (2, 1001..1100), (3, 401..1051), (4, 1001..1001)] {
            let mut journal = Journal::new(attempt, steps.start);
            let end = steps.end;
            for step in steps {
                let line = [("step".into(), step.into()), ("attempt".into(), attempt.into())];
                journal.append(Metrics::from_iter(line));
                if step % 300 == 0 {
                    journal.flush(&store).unwrap();
                }
            }
            journal.flush(&store).unwrap();
            assert_eq!(last_step(&store).unwrap(), end - 1);
        }
        for first in [1, 400, 401, 601, 1000, 1001] {
            let found = read(&store, first).unwrap().map(Result::unwrap);
            let found = found.map(|line| (line["step"].as_u64().unwrap(), line["attempt"].as_u64().unwrap()));
            assert!(found.eq((first..=1000).map(|step| (step, if step <= 400 { 1 } else { 3 }))), "from {first}");
        }
    }
}
