//! From a request to a job. Whatever can be refused is refused here, once, before any rank starts.

use lockstep_collective::Secret;
use lockstep_dataset::{Mixture, Store};
use lockstep_models::fact::Fact;

use super::lease::Lease;
use super::{Change, DESCRIPTION, Data, DatasetIdentity, Description, Meeting, Rendezvous, Units, Writer, format};
use crate::checkpoint::{self, Checkpoint};
use crate::config::Precision;
use crate::error::require;
use crate::{Config, ConfigSource, Hardware, Job, Result};

pub struct Request {
    pub config: ConfigSource,
    pub data: Data,
    pub run: String,
    pub stop_at: Option<u64>,
    /// Whether to resume although the config or the dataset would change the weights.
    pub accept_changes: bool,
}

/// A request that has passed every check which needs only reading.
pub struct Plan<'a> {
    request: &'a Request,
    pub(super) store: Store,
    pub(super) mixture: Mixture,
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
        let Plan { request, store, mixture, job } = self;
        let lease = Lease::take(&store, job.ranks(), rendezvous)?;
        // What was read before the lease may be stale after it.
        let Start { description, checkpoints, has_changed } = request.start(&store, &job.config, &mixture)?;
        let newest = checkpoints.first().map_or(0, Checkpoint::step);
        if let Some((step, false)) = checkpoint::steps(&store)?.pop_last().filter(|&(step, _)| step > newest) {
            tracing::warn!("the checkpoint of step {step} has no manifest, so it is incomplete and is passed over");
        }
        if job.config.eval.video_steps > 0 && mixture.datasets().iter().all(|dataset| dataset.held_out().is_empty()) {
            let data = DatasetIdentity::listed(&job.data);
            tracing::info!("{data} holds out no episodes, so there is no evaluation and no video");
        }
        let job = Job { checkpoints: for_ranks(checkpoints), ..job };
        let mut writer = Writer::new(store.clone(), lease, &job, format::encode(&description), Units::all_of(&mixture));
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
        let store = Store::open(&self.run)?;
        let earlier = Description::read(&store)?;
        let mixture = self.data.open(&earlier.as_ref().map_or(Vec::new(), Description::datasets))?;
        let mut config = self.config.resolve_for(&mixture)?;
        for dataset in mixture.datasets() {
            dataset.check_shards()?;
            let run = &self.run;
            require!(store.url("") != dataset.url(), "--run and --data are both {run}; give the run its own place");
        }

        // The precision is fixed here, so that a resume on other hardware is seen to be a change.
        if config.precision == Precision::Auto {
            config.precision = match hardware {
                Some(hardware) => hardware.precision(),
                None => earlier.map_or(Precision::Bf16, |earlier| earlier.config.precision),
            };
        }
        let job = Job {
            checkpoints: self.start(&store, &config, &mixture)?.checkpoints,
            last_step: self.stop_at.unwrap_or(u64::MAX).min(config.steps),
            config,
            hardware: hardware.unwrap_or(Hardware { gpus: 0 }),
            nodes: vec![ranks],
            over_mpi: false,
            preflight: false,
            data: DatasetIdentity::all_of(&mixture),
            run: store.url(""),
            secret: Secret::generate(),
        };
        Ok(Plan { request: self, store, mixture, job })
    }

    fn start(&self, store: &Store, config: &Config, mixture: &Mixture) -> Result<Start> {
        let (run, earlier, checkpoints) = (store.url(""), Description::read(store)?, readable_checkpoints(store)?);
        let mut description = Description::new(config, mixture);
        // Until there is a checkpoint there is nothing to continue, so anything may change.
        let Some(newest) = checkpoints.first() else {
            return Ok(Start { description, checkpoints, has_changed: false });
        };

        let mut what = vec![format!("its {DESCRIPTION} is missing")];
        if let Some(earlier) = earlier {
            what = config.changes_since(&earlier.config);
            let foreign = || format!("its checkpoint of step {} was made with other statistics", newest.step());
            let change = DatasetIdentity::change(&earlier.datasets(), &description.datasets());
            what.extend(change.or_else(|| (!mixture.datasets().iter().all(|d| newest.knows(d))).then(foreign)));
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

/// Ranks have the datasets themselves, and hundreds of statistics would not fit in their message.
pub(super) fn for_ranks(checkpoints: Vec<Checkpoint>) -> Vec<Checkpoint> {
    checkpoints.into_iter().map(|checkpoint| Checkpoint { datasets: Vec::new(), ..checkpoint }).collect()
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
