//! A run in its store. `docs/runs.md` describes the files.

mod attempt;
mod check;
mod data;
pub mod format;
mod journal;
mod lease;
mod meeting;
mod plan;
mod status;
mod writer;

use lockstep_dataset::{Mixture, Store};
use serde::{Deserialize, Serialize};

pub use attempt::State;
pub use data::Data;
pub(crate) use data::{DatasetIdentity, Units};
pub use meeting::{Meeting, Rendezvous, Sighting};
pub use plan::{Plan, Request};
pub use status::Status;
pub use writer::Writer;

use crate::checkpoint::{self, Checkpoint};
use crate::{Config, Error, Metrics, Result};

const DESCRIPTION: &str = "config.json";

/// A run that has been started, for reading.
pub struct Run {
    pub(crate) store: Store,
    pub(crate) description: Description,
}

/// What determines the weights.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    /// Of the program that began the run.
    version: String,
    dataset: DatasetIdentity,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    further_datasets: Vec<DatasetIdentity>,
    pub config: Config,
    /// Changes that the user accepted on the way.
    changes: Vec<Change>,
}

#[derive(Serialize, Deserialize)]
struct Change {
    after_step: u64,
    what: Vec<String>,
}

pub fn video_key(step: u64) -> String {
    format!("videos/step-{step:08}.mp4")
}

impl Description {
    fn new(config: &Config, mixture: &Mixture) -> Self {
        let mut further_datasets = DatasetIdentity::all_of(mixture);
        let (version, dataset) = (env!("CARGO_PKG_VERSION").into(), further_datasets.remove(0));
        Description { version, dataset, further_datasets, config: config.clone(), changes: Vec::new() }
    }

    pub fn datasets(&self) -> Vec<DatasetIdentity> {
        std::iter::once(&self.dataset).chain(&self.further_datasets).cloned().collect()
    }

    fn read(store: &Store) -> Result<Option<Self>> {
        let (url, Some(bytes)) = (store.url(DESCRIPTION), store.get(DESCRIPTION)?) else { return Ok(None) };
        let cure = "restore it from a copy, or choose another location for the run";
        let unreadable = |error| Error::BadInput(format!("{url} does not describe a lockstep run ({error}); {cure}"));
        format::decode(&bytes, &url)?.map(Some).map_err(unreadable)
    }
}

impl Run {
    pub fn open(url: &str) -> Result<Run> {
        let store = Store::open(url)?;
        let absent = || Error::BadInput(format!("there is no run at {}; give what was --run to train", store.url("")));
        Ok(Run { description: Description::read(&store)?.ok_or_else(absent)?, store })
    }

    /// Calls `each` once for every step, in order. Where steps were redone, the last time counts.
    pub fn metrics<E: From<Error>>(
        &self,
        each: impl FnMut(Metrics) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        journal::read(&self.store, each)
    }

    /// Where the monitoring video of a step is, if there is one.
    pub fn video(&self, step: u64) -> Result<Option<String>> {
        let key = video_key(step);
        Ok(self.store.get_range(&key, 0..0)?.map(|_| self.store.url(&key)))
    }

    /// The checkpoint of a step, or the newest one whose manifest is whole.
    pub(crate) fn checkpoint(&self, step: Option<u64>) -> Result<Option<Checkpoint>> {
        let wanted = |&(number, committed): &(u64, bool)| committed && step.is_none_or(|step| step == number);
        for (number, _) in checkpoint::steps(&self.store)?.into_iter().rev().filter(wanted) {
            match Checkpoint::read(&self.store, number)? {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(problem) => tracing::warn!("passing over the damaged checkpoint of step {number}: {problem}"),
            }
        }
        Ok(None)
    }
}
