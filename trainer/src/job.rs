//! What passes between a supervisor and its ranks.

use std::fmt;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use lockstep_run::checkpoint::{Checkpoint, RankFiles, sha256};
use lockstep_run::config::Config;
use lockstep_run::data::DatasetIdentity;
use lockstep_run::kernels::Kernels;
use lockstep_run::{Error, Metrics, Result};
use serde::{Deserialize, Serialize};

use crate::hardware::Hardware;
use crate::snapshot::{CacheAddress, Copied, Snapshot};

/// What a job's ranks are to do. The supervisor has checked it, and it is the same for every rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The resolved config.
    pub config: Config,
    /// The leader's processors.
    pub hardware: Hardware,
    /// The size of the model, for the log.
    pub(crate) model_size: String,
    /// Whether a GPU must be able to compile Burn's own matmul.
    pub(crate) needs_matmul: bool,
    /// What the run records, and every rank must have. `None` in a plan for other machines.
    pub(crate) kernels: Option<Kernels>,
    /// How many ranks each machine has.
    pub nodes: Vec<usize>,
    /// Whether each rank is a process of the MPI job that started it.
    pub over_mpi: bool,
    /// Whether to describe and measure the allocation before the first step.
    pub preflight: bool,
    /// The step after which to save and stop.
    pub last_step: u64,
    pub(crate) data: Vec<DatasetIdentity>,
    pub(crate) run: String,
    /// The number of the attempt that these ranks are.
    pub attempt: u64,
    /// The checkpoints to resume from, newest first.
    pub checkpoints: Vec<Checkpoint>,
    /// The snapshot to resume from, which is no older than they are.
    pub snapshot: Option<Snapshot>,
    /// For how long the job has made no checkpoint.
    pub unsaved_for: Duration,
    /// The size of the weights and the optimizer's state, which a snapshot holds.
    pub state_bytes: usize,
    /// An estimate of the host's memory that a rank needs apart from snapshots.
    pub working_bytes: usize,
    /// Whether the run keeps the weights that it begins with, which are otherwise drawn from its seed.
    pub(crate) has_first_weights: bool,
    /// The step at which it began with weights that had been trained elsewhere.
    pub(crate) borrowed_at: Option<u64>,
    /// The step after which this job changes the run's recipe.
    pub(crate) changes_after: Option<u64>,
    pub(crate) run_id: Option<String>,
    /// The secret that ranks prove to one another.
    pub(crate) secret: String,
}

/// One rank's place in the job.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankInfo {
    /// Its rank in the job.
    pub rank: usize,
    /// Its number among the ranks that see the same GPUs.
    pub local_rank: usize,
    /// Its machine's processors.
    pub hardware: Hardware,
    /// Its machine's name.
    pub node: String,
    /// The address at which the other ranks reach it.
    pub address: IpAddr,
    /// Where its shares of snapshots go. There are none in a job that takes no snapshots.
    pub caches: Vec<CacheAddress>,
    /// Whether it calls [`Supervisor::reached`].
    pub tells_steps: bool,
}

impl RankInfo {
    /// The index of its GPU, or `None` on CPUs.
    pub fn gpu(&self) -> Option<usize> {
        self.local_rank.checked_rem(self.hardware.gpus)
    }
}

impl Job {
    /// The number of ranks on all machines.
    pub fn ranks(&self) -> usize {
        self.nodes.iter().sum()
    }

    /// The step of the newest checkpoint, or 0.
    pub fn stored_step(&self) -> u64 {
        self.checkpoints.first().map_or(0, Checkpoint::step)
    }

    /// Whether its ranks are started only to bring its snapshot into the store.
    pub fn only_saves(&self) -> bool {
        self.snapshot.as_ref().is_some_and(|snapshot| snapshot.id.step == self.last_step)
    }

    /// A hash of the run and of all that its weights are a function of.
    pub fn recipe(&self) -> String {
        sha256(serde_json::json!((&self.run_id, self.config.shaping_weights(), &self.data)).to_string().as_bytes())
    }

    /// The most of the host's memory that snapshots take for each rank, if each share goes to this many caches.
    pub fn snapshot_bytes(&self, caches: usize, on_gpu: bool) -> usize {
        // The rank has its files, and beside a GPU pinned memory too. A cache has one share while the next arrives.
        (1 + usize::from(on_gpu) + 2 * caches) * self.state_bytes / self.ranks()
    }

    /// How long a rank waits for a cache: until the leader has surely noticed that its node is lost.
    pub(crate) fn cache_patience(&self) -> Duration {
        Duration::from_secs(2 * self.config.recovery.silence_seconds)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Job { config, nodes, data, run, model_size, .. } = self;
        let ranks = self.ranks();
        let place = if self.hardware.gpus > 0 { "CUDA" } else { "CPU" };
        let plural = if ranks > 1 { "s" } else { "" };
        let spread = if nodes.len() > 1 { format!(" on {} nodes", nodes.len()) } else { String::new() };
        write!(f, "training {model_size} on {ranks} {place} rank{plural}{spread}, batch {}, ", config.batch.global)?;
        write!(f, "from {} into {run}", DatasetIdentity::listed(data))
    }
}

/// What a rank reports to its supervisor.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// A line of the preflight, or of the checks of a GPU's fast paths.
    Measured(String),
    /// From rank 0: this many steps were done before, and this many of them skipped.
    Started {
        /// The step from which the ranks go on.
        step: u64,
        /// How many steps were skipped so far.
        skipped: u64,
    },
    /// From rank 0: a step is done.
    Stepped {
        /// The step, counted from 1.
        step: u64,
        /// The step's metrics.
        metrics: Metrics,
    },
    /// From every rank, once its files of a checkpoint are in the store.
    Saved(Box<RankFiles>),
    /// From rank 0: the ranks are beginning the snapshot that was asked for.
    Snapshotting,
    /// From every rank, once it has sent its share of a snapshot.
    Copied(Copied),
    /// From rank 0: a monitoring video is stored.
    VideoSaved {
        /// Where the video is.
        url: String,
    },
    /// From rank 0, before it fails: the weights of this step and of the later ones have blown up.
    Diverged {
        /// The first step whose weights are unsound.
        from_step: u64,
    },
    /// The rank has failed.
    Failed(Fault),
}

/// An error as it passes between processes.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    /// The error's whole message.
    pub message: String,
    /// Whether the user must change something.
    pub bad_input: bool,
    /// Whether a restart is pointless.
    pub lasting: bool,
    /// Whether it may be only the result of another rank's failure.
    pub knock_on: bool,
}

impl Fault {
    /// A fault that a restart may cure.
    pub fn passing(message: String) -> Fault {
        Fault { message, bad_input: false, lasting: false, knock_on: false }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        let knock_on =
            matches!(&error, Error::Collective(cause) if !matches!(cause, lockstep_collective::Error::Gpu(_)));
        Fault { message: error.to_string(), bad_input: error.is_bad_input(), lasting: error.is_lasting(), knock_on }
    }
}

/// What a rank is doing, by which its supervisor tells a hang from slow work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    /// Joining the others and loading a checkpoint.
    #[default]
    Starting,
    /// Waiting for the loader.
    Reading,
    /// A pass of the first step, which compiles the kernels.
    WarmingUp,
    /// One micro-batch's pass.
    Computing,
    /// Waiting for the other ranks.
    Waiting,
    /// Validating, or finding the samples to blame for a skipped step.
    Evaluating,
    /// Waiting for an upload.
    Saving,
}

/// A rank's view of its supervisor.
pub trait Supervisor: Send + Sync {
    /// Tells the supervisor what has happened.
    fn report(&self, event: Event);

    /// Tells the supervisor what the rank does from now on.
    fn begin(&self, activity: Activity);

    /// A part of a long activity is done.
    fn progressed(&self);

    /// This step is done.
    fn reached(&self, step: u64);

    /// Whether the job should save and stop after this step.
    fn wants_to_stop(&self) -> bool;

    /// Whether a snapshot should follow this step. That holds until [`Event::Snapshotting`].
    fn wants_snapshot(&self) -> bool;

    /// Waits until every rank has called this, and returns what each gave.
    fn barrier(&self, mine: String) -> Result<Vec<String>>;
}

#[derive(Default)]
pub(crate) struct Unsupervised {
    pub saved: OnceLock<Instant>,
    pub fault: OnceLock<String>,
}

impl Supervisor for Unsupervised {
    fn report(&self, event: Event) {
        match event {
            Event::Measured(line) => tracing::info!("{line}"),
            Event::Saved(_) => _ = self.saved.set(Instant::now()),
            Event::Failed(fault) => drop(self.fault.set(fault.message)),
            _ => {}
        }
    }

    fn begin(&self, _: Activity) {}

    fn progressed(&self) {}

    fn reached(&self, _: u64) {}

    fn wants_to_stop(&self) -> bool {
        false
    }

    fn wants_snapshot(&self) -> bool {
        false
    }

    fn barrier(&self, mine: String) -> Result<Vec<String>> {
        Ok(vec![mine])
    }
}
