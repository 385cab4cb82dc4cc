//! The folders of a run that hold checkpoints.

use std::collections::BTreeMap;

use lockstep_dataset::Store;
use serde::{Deserialize, Serialize};

use super::MANIFEST;
use crate::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Shelf {
    /// Those from which a job resumes.
    #[default]
    Recent,
    /// The one with the lowest validation loss.
    Best,
    /// The weights from which fine-tuning began, as step 0.
    Init,
}

impl Shelf {
    pub fn folder(self) -> &'static str {
        ["checkpoints", "best", "init"][self as usize]
    }

    pub fn key(self, step: u64, name: &str) -> String {
        format!("{}/step-{step:08}/{name}", self.folder())
    }

    /// Every step that has a folder, and whether it has a manifest.
    pub fn steps(self, store: &Store) -> Result<BTreeMap<u64, bool>> {
        let mut steps = BTreeMap::new();
        for object in store.list(self.folder())? {
            let place = object.key[self.folder().len()..].strip_prefix("/step-").and_then(|rest| rest.split_once('/'));
            if let Some((Ok(step), name)) = place.map(|(step, name)| (step.parse(), name)) {
                *steps.entry(step).or_default() |= name == MANIFEST;
            }
        }
        Ok(steps)
    }

    /// Ascending.
    pub fn committed(self, store: &Store) -> Result<Vec<u64>> {
        Ok(self.steps(store)?.into_iter().filter_map(|(step, committed)| committed.then_some(step)).collect())
    }

    pub fn delete(self, store: &Store, step: u64) -> Result<()> {
        // The manifest goes first, so that a kill here leaves nothing that looks whole.
        store.delete(&self.key(step, MANIFEST))?;
        Ok(store.delete_folder(self.key(step, "").trim_end_matches('/'))?)
    }
}
