//! Metrics as JSON lines. A store cannot append, so an attempt writes its newest segment again as it grows.

use lockstep_dataset::Store;

use crate::{Error, Metrics, Result};

const FOLDER: &str = "metrics";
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

    pub fn append(&mut self, store: &Store, metrics: Metrics) -> Result<()> {
        if self.lines.len() == SEGMENT_STEPS {
            self.flush(store)?;
            *self = Journal::new(self.attempt, self.first_step + SEGMENT_STEPS as u64);
        }
        self.lines.push(format!("{}\n", serde_json::Value::Object(metrics)));
        self.unsaved = true;
        Ok(())
    }

    pub fn flush(&mut self, store: &Store) -> Result<()> {
        if self.unsaved {
            let key = format!("{FOLDER}/{:06}-{:08}.jsonl", self.attempt, self.first_step);
            store.put(&key, self.lines.concat().into())?;
            self.unsaved = false;
        }
        Ok(())
    }
}

pub fn read<E: From<Error>>(
    store: &Store,
    mut each: impl FnMut(Metrics) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let first_step = |key: &str| key.strip_suffix(".jsonl")?.rsplit_once('-')?.1.parse::<u64>().ok();
    // Keys sort by attempt and then by step. A segment counts up to where any later one begins.
    let (mut segments, mut end) = (Vec::new(), u64::MAX);
    for object in store.list(FOLDER).map_err(Error::from)?.into_iter().rev() {
        if let Some(first) = first_step(&object.key).filter(|&first| first < end) {
            segments.push((object.key, (end - first) as usize));
            end = first;
        }
    }
    for (key, steps) in segments.into_iter().rev() {
        let bytes = store.get(&key).map_err(Error::from)?.unwrap_or_default();
        for metrics in serde_json::Deserializer::from_slice(&bytes).into_iter().take(steps) {
            let damaged = |error| format!("{} is damaged ({error}); delete it to read the rest", store.url(&key));
            each(metrics.map_err(|error| Error::BadInput(damaged(error)))?)?;
        }
    }
    Ok(())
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
            for step in steps {
                let line = [("step".into(), step.into()), ("attempt".into(), attempt.into())];
                journal.append(&store, Metrics::from_iter(line)).unwrap();
            }
            journal.flush(&store).unwrap();
        }
        let mut found = Vec::new();
        let keep = |line: Metrics| -> Result<()> {
            found.push((line["step"].as_u64().unwrap(), line["attempt"].as_u64().unwrap()));
            Ok(())
        };
        read(&store, keep).unwrap();
        assert_eq!(found, (1..=1000).map(|step| (step, if step <= 400 { 1 } else { 3 })).collect::<Vec<_>>());
    }
}
