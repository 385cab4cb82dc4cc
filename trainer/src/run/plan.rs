//! From a request to a job. Whatever can be refused is refused here, once, before any rank starts.

use lockstep_collective::Secret;
use lockstep_dataset::{Dataset, Store};
use lockstep_models::fact::Fact;

use super::lease::Lease;
use super::{Change, DESCRIPTION, DatasetIdentity, Description, Writer, format};
use crate::checkpoint::{self, Checkpoint};
use crate::error::require;
use crate::{Config, ConfigSource, Hardware, Job, Result};

pub struct Request {
    pub config: ConfigSource,
    pub data: String,
    pub run: String,
    /// By default one for each GPU, else one.
    pub ranks: Option<usize>,
    pub stop_at: Option<u64>,
    /// Whether to resume although the config or the dataset would change the weights.
    pub accept_changes: bool,
}

/// How a job continues what is in the store.
struct Start {
    description: Description,
    checkpoints: Vec<Checkpoint>,
}

impl Request {
    /// Checks everything, then takes the run over. The job's ranks may start when this returns.
    pub fn begin(&self) -> Result<(Job, Writer)> {
        let typed = self.config.resolve()?;
        let hardware = Hardware::choose(&typed)?;
        let ranks = self.ranks.unwrap_or(hardware.gpus.max(1));
        typed.check_ranks(ranks)?;
        hardware.check_libraries(ranks)?;

        let (store, dataset) = (Store::open(&self.run)?, Dataset::open(&self.data)?);
        let config = hardware.settle(self.config.resolve_for(&dataset)?);
        dataset.check_shards()?;
        require!(store.url("") != dataset.url(), "--run and --data are both {}; give the run its own place", self.run);

        // A refused job should leave no trace, and what was read before the lease may be stale after it.
        self.start(&store, &config, &dataset)?;
        let lease = Lease::take(&store, ranks)?;
        let Start { description, checkpoints } = self.start(&store, &config, &dataset)?;
        store.put(DESCRIPTION, format::encode(&description))?;

        let job = Job {
            last_step: self.stop_at.unwrap_or(u64::MAX).min(config.steps),
            config,
            hardware,
            ranks,
            data: dataset.url(),
            fingerprint: dataset.fingerprint().into(),
            run: store.url(""),
            checkpoints,
            secret: Secret::generate(),
        };
        let writer = Writer::new(store, lease, &job);
        Ok((job, writer))
    }

    fn start(&self, store: &Store, config: &Config, dataset: &Dataset) -> Result<Start> {
        let (run, earlier, checkpoints) = (store.url(""), Description::read(store)?, readable_checkpoints(store)?);
        let dataset = DatasetIdentity { url: dataset.url(), fingerprint: dataset.fingerprint().into() };
        let version = env!("CARGO_PKG_VERSION").into();
        let mut description = Description { version, dataset, config: config.clone(), changes: Vec::new() };
        // Until there is a checkpoint there is nothing to continue, so anything may change.
        let Some(newest) = checkpoints.first() else { return Ok(Start { description, checkpoints }) };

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
        if !what.is_empty() {
            description.changes.push(Change { after_step: newest.progress.step, what });
        }
        Ok(Start { description, checkpoints })
    }
}

/// A job can fall back over this many. Every rank is sent their manifests.
const CANDIDATES: usize = 16;

/// Newest first. [`Writer`] tells of those that are passed over.
fn readable_checkpoints(store: &Store) -> Result<Vec<Checkpoint>> {
    let committed = checkpoint::steps(store)?.into_iter().rev().filter(|&(_, committed)| committed);
    let manifests = committed.take(CANDIDATES).map(|(step, _)| Checkpoint::read(store, step));
    let manifests: Vec<_> = manifests.collect::<Result<_>>()?;
    if !manifests.is_empty() && manifests.iter().all(std::result::Result::is_err) {
        manifests.iter().filter_map(|manifest| manifest.as_ref().err()).for_each(|problem| tracing::warn!("{problem}"));
        return Err(checkpoint::all_damaged(store));
    }
    Ok(manifests.into_iter().flatten().collect())
}
