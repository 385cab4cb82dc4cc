//! What passes between a supervisor and its ranks.

use std::fmt;

use lockstep_models::Parameter;
use lockstep_models::fact::Fact;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, Share};
use crate::{Config, Error, Hardware, Result};

/// One step's values by key. A number that is not finite is null.
pub type Metrics = serde_json::Map<String, serde_json::Value>;

/// Checked by the supervisor, and the same for every rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub config: Config,
    pub hardware: Hardware,
    pub ranks: usize,
    /// The step after which to save and stop.
    pub last_step: u64,
    pub(crate) data: String,
    pub(crate) fingerprint: String,
    pub(crate) run: String,
    /// To resume from, newest first.
    pub(crate) checkpoints: Vec<Checkpoint>,
    /// Ranks prove it to one another.
    pub(crate) secret: String,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Job { config, ranks, data, run, .. } = self;
        let parameters: usize = Fact::new(config.model.clone()).parameters().iter().map(Parameter::elements).sum();
        let touch = if config.model.use_force { "" } else { " (no force stage)" };
        let place = if self.hardware.gpus > 0 { "CUDA" } else { "CPU" };
        let (millions, batch, plural) =
            (parameters as f64 / 1e6, config.batch.global, if *ranks > 1 { "s" } else { "" });
        write!(f, "training {millions:.1} M parameters{touch} on {ranks} {place} rank{plural}, batch {batch}, ")?;
        write!(f, "from {data} into {run}")
    }
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// From rank 0: this many steps were done before.
    Started {
        step: u64,
    },
    /// From rank 0.
    Stepped {
        step: u64,
        metrics: Metrics,
    },
    /// From every rank, once its files of a checkpoint are in the store.
    Saved(Share),
    /// From rank 0.
    Filmed {
        url: String,
    },
    Failed(Fault),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub message: String,
    pub bad_input: bool,
    /// Whether it may be only the result of another rank's failure.
    pub knock_on: bool,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        let knock_on = matches!(error, Error::Collective(_));
        Fault { message: error.to_string(), bad_input: error.is_bad_input(), knock_on }
    }
}

/// A rank's view of its supervisor.
pub trait Supervisor: Send + Sync {
    fn report(&self, event: Event);

    /// Whether the job should save and stop after this step.
    fn wants_to_stop(&self) -> bool;

    /// Waits until every rank has called this, and returns what each gave.
    fn meet(&self, mine: String) -> Result<Vec<String>>;
}
