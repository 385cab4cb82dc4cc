//! The folders of a run that hold checkpoints.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use lockstep_store::{Object, Store};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::MANIFEST;
use crate::error::Result;

/// The keys of all files that we write for checkpoints. Whatever else is there is the user's.
static KEYS: LazyLock<Regex> = LazyLock::new(|| {
    let tensors = r"(?:weights|adam_m|adam_v|average)-[0-9]{3,}-[0-9a-f]{8}\.safetensors";
    let pattern = format!(r"^[a-z]+/step-([0-9]{{8}})/(?:{tensors}|manifest\.json(?:\.damaged|\.diverged)?)$");
    Regex::new(&pattern).expect("the pattern is valid")
});

/// What a checkpoint is kept for, which decides its folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum CheckpointKind {
    /// The checkpoints from which a job resumes.
    #[default]
    Recent,
    /// The one with the lowest score. Earlier ones are there if theirs cannot be compared with it.
    Best,
    /// The weights from which fine-tuning began, as step 0.
    Init,
    /// Copies of those that are being tried in a simulator, or have had the most success there.
    Tried,
}

impl CheckpointKind {
    /// The run's folder for checkpoints of this kind.
    pub fn folder(self) -> &'static str {
        ["checkpoints", "best", "init", "tried"][self as usize]
    }

    /// The key of a file of a step's checkpoint.
    pub fn key(self, step: u64, name: &str) -> String {
        format!("{}/step-{step:08}/{name}", self.folder())
    }

    /// Our files, by their step.
    pub fn files(self, store: &Store) -> Result<BTreeMap<u64, Vec<Object>>> {
        let mut steps = BTreeMap::<_, Vec<_>>::new();
        for object in store.list(self.folder())? {
            if let Some(step) = KEYS.captures(&object.key).and_then(|found| found[1].parse().ok()) {
                steps.entry(step).or_default().push(object);
            }
        }
        Ok(steps)
    }

    /// Every step that has files, and whether it has a manifest.
    pub fn steps(self, store: &Store) -> Result<BTreeMap<u64, bool>> {
        let is_committed = |step, files: Vec<Object>| files.iter().any(|file| file.key == self.key(step, MANIFEST));
        Ok(self.files(store)?.into_iter().map(|(step, files)| (step, is_committed(step, files))).collect())
    }

    /// The steps that have a manifest, ascending.
    pub fn committed(self, store: &Store) -> Result<Vec<u64>> {
        Ok(self.steps(store)?.into_iter().filter_map(|(step, committed)| committed.then_some(step)).collect())
    }

    /// Deletes our files of a step's checkpoint.
    pub fn delete(self, store: &Store, step: u64) -> Result<()> {
        // The manifest goes first, so that a kill here leaves nothing that looks whole.
        store.delete(&self.key(step, MANIFEST))?;
        Ok(store.delete_below(self.key(step, "").trim_end_matches('/'), |key| KEYS.is_match(key))?)
    }

    /// Makes it count no more, and leaves its files. `why` is `damaged` or `diverged`.
    pub(crate) fn withdraw(self, store: &Store, step: u64, why: &str) -> Result<()> {
        let manifest = self.key(step, MANIFEST);
        store.put(&format!("{manifest}.{why}"), store.get(&manifest)?.unwrap_or_default())?;
        Ok(store.delete(&manifest)?)
    }
}
