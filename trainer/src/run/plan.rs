//! From a request to a job. Whatever can be refused is refused here, once, before any rank starts.

use lockstep_collective::Secret;
use lockstep_dataset::{Dataset, Store};
use lockstep_models::fact::Fact;

use super::lease::Lease;
use super::{Change, DESCRIPTION, DatasetIdentity, Description, Meeting, Rendezvous, Writer, format};
use crate::checkpoint::{self, Checkpoint};
use crate::config::Precision;
use crate::error::require;
use crate::{Config, ConfigSource, Hardware, Job, Result};

pub struct Request {
    pub config: ConfigSource,
    pub data: String,
    pub run: String,
    pub stop_at: Option<u64>,
    /// Whether to resume although the config or the dataset would change the weights.
    pub accept_changes: bool,
}

/// A request that has passed every check which needs only reading.
pub struct Plan<'a> {
    request: &'a Request,
    pub(super) store: Store,
    pub(super) dataset: Dataset,
    pub(super) job: Job,
}

/// How a job continues what is in the store.
struct Start {
    description: Description,
    checkpoints: Vec<Checkpoint>,
    has_changed: bool,
}

impl Plan<'_> {
    pub fn meeting(&self) -> Meeting {
        Meeting::new(&self.store, self.job.last_step)
    }

    /// Takes the run over. The job's ranks may start when this returns.
    pub fn begin(self, rendezvous: Option<Rendezvous>) -> Result<(Job, Writer)> {
        let Plan { request, store, dataset, job } = self;
        let lease = Lease::take(&store, job.ranks(), rendezvous)?;
        // What was read before the lease may be stale after it.
        let Start { description, checkpoints, has_changed } = request.start(&store, &job.config, &dataset)?;
        let newest = checkpoints.first().map_or(0, Checkpoint::step);
        if let Some((step, false)) = checkpoint::steps(&store)?.pop_last().filter(|&(step, _)| step > newest) {
            tracing::warn!("the checkpoint of step {step} has no manifest, so it is incomplete and is passed over");
        }
        if job.config.eval.video_steps > 0 && dataset.held_out().is_empty() {
            tracing::info!("{} holds out no episodes, so there is no evaluation and no video", job.data);
        }
        let job = Job { checkpoints, ..job };
        let mut writer = Writer::new(store.clone(), lease, &job, format::encode(&description));
        // An accepted change is no part of the run until a checkpoint has been made with it.
        if !has_changed || Description::read(&store)?.is_none() {
            writer.describe()?;
        }
        Ok((job, writer))
    }
}

impl Request {
    /// For `ranks` ranks in all. `hardware` is `None` if the job will run on other machines.
    pub fn plan(&self, hardware: Option<Hardware>, ranks: usize) -> Result<Plan<'_>> {
        self.config.resolve()?.check_ranks(ranks)?;
        hardware.iter().try_for_each(|hardware| hardware.check_libraries(ranks))?;
        let (store, dataset) = (Store::open(&self.run)?, Dataset::open(&self.data)?);
        let mut config = self.config.resolve_for(&dataset)?;
        dataset.check_shards()?;
        require!(store.url("") != dataset.url(), "--run and --data are both {}; give the run its own place", self.run);

        // The precision is fixed here, so that a resume on other hardware is seen to be a change.
        if config.precision == Precision::Auto {
            config.precision = match hardware {
                Some(hardware) => hardware.precision(),
                None => Description::read(&store)?.map_or(Precision::Bf16, |earlier| earlier.config.precision),
            };
        }
        let job = Job {
            checkpoints: self.start(&store, &config, &dataset)?.checkpoints,
            last_step: self.stop_at.unwrap_or(u64::MAX).min(config.steps),
            config,
            hardware: hardware.unwrap_or(Hardware { gpus: 0 }),
            nodes: vec![ranks],
            over_mpi: false,
            preflight: false,
            data: dataset.url(),
            fingerprint: dataset.fingerprint().into(),
            run: store.url(""),
            secret: Secret::generate(),
        };
        Ok(Plan { request: self, store, dataset, job })
    }

    fn start(&self, store: &Store, config: &Config, dataset: &Dataset) -> Result<Start> {
        let (run, earlier, checkpoints) = (store.url(""), Description::read(store)?, readable_checkpoints(store)?);
        let dataset = DatasetIdentity { url: dataset.url(), fingerprint: dataset.fingerprint().into() };
        let version = env!("CARGO_PKG_VERSION").into();
        let mut description = Description { version, dataset, config: config.clone(), changes: Vec::new() };
        // Until there is a checkpoint there is nothing to continue, so anything may change.
        let Some(newest) = checkpoints.first() else {
            return Ok(Start { description, checkpoints, has_changed: false });
        };

        let mut what = vec![format!("its {DESCRIPTION} is missing")];
        if let Some(earlier) = earlier {
            what = config.changes_since(&earlier.config);
            if earlier.dataset.fingerprint != description.dataset.fingerprint {
                what.push(format!("the dataset is not the one that was at {}", earlier.dataset.url));
            }
            (description.version, description.changes) = (earlier.version, earlier.changes);
        }
        require!(
            what.is_empty() || self.accept_changes,
            "resuming {run} would change its course: {}; \
             use the same settings as before or a new --run, or add --accept-changes if it is meant",
            what.join(", ")
        );
        newest.check_fits(Fact::new(config.model.clone()).parameters(), &run)?;
        let has_changed = !what.is_empty();
        if has_changed {
            description.changes.push(Change { after_step: newest.progress.step, what });
        }
        Ok(Start { description, checkpoints, has_changed })
    }
}

/// A job can fall back over this many. Every rank is sent their manifests.
const CANDIDATES: usize = 16;

/// Newest first. [`Writer`] tells of those that are passed over.
pub(super) fn readable_checkpoints(store: &Store) -> Result<Vec<Checkpoint>> {
    let committed = checkpoint::steps(store)?.into_iter().rev().filter(|&(_, committed)| committed);
    let manifests = committed.take(CANDIDATES).map(|(step, _)| Checkpoint::read(store, step));
    let manifests: Vec<_> = manifests.collect::<Result<_>>()?;
    if !manifests.is_empty() && manifests.iter().all(std::result::Result::is_err) {
        manifests.iter().filter_map(|manifest| manifest.as_ref().err()).for_each(|problem| tracing::warn!("{problem}"));
        return Err(checkpoint::all_damaged(store));
    }
    Ok(manifests.into_iter().flatten().collect())
}
