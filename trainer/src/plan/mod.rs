//! From a request to a job. Whatever can be refused is refused here, once, before any rank starts.

mod adapting;
mod backbone;
pub mod branch;
mod check;
pub mod init;
mod pretrained;
mod start;

use std::sync::Arc;
use std::time::Duration;

use lockstep_collective::Secret;
use lockstep_dataset::{Dataset, Mixture};
use lockstep_policy::family::Earlier;
use lockstep_run::attempt::Attempt;
use lockstep_run::checkpoint::{Checkpoint, CheckpointKind};
use lockstep_run::config::{Config, NormLimit, Precision};
use lockstep_run::copying::note_copy;
use lockstep_run::data::{Data, DatasetIdentity};
use lockstep_run::description::Description;
use lockstep_run::files::is_ours;
use lockstep_run::kernels::Kernels;
use lockstep_run::lease::Lease;
use lockstep_run::rendezvous::{Rendezvous, RendezvousStore};
use lockstep_run::resume::{check_nothing_is_lost, for_ranks, has_checkpoint, readable_checkpoints};
use lockstep_run::writer::Writer;
use lockstep_run::{Result, Run, require};
use lockstep_store::Store;

use crate::config_source::{ConfigSource, USE_TEXT};
use crate::hardware::Hardware;
use crate::history::record_datasets;
use crate::job::Job;
use crate::module::TrainModule;
use adapting::{FirstWeights, adapt, check_no_task_is_added};
use backbone::Backbone;
use branch::BranchPoint;
use init::Init;
use pretrained::Pretrained;
use start::Start;

/// What the user has asked `lockstep train` for.
#[derive(Clone)]
pub struct Request {
    /// The config as it was given.
    pub config: ConfigSource,
    /// The datasets.
    pub data: Data,
    /// The run's URL.
    pub run: String,
    /// The checkpoint to branch from.
    pub from: Option<BranchPoint>,
    /// The weights to fine-tune.
    pub init: Option<Init>,
    /// The step after which to save and stop.
    pub stop_at: Option<u64>,
    /// Whether to resume although the config, the dataset or the kernels would change the weights.
    pub accept_changes: bool,
}

/// A request that has passed every check which needs only reading.
pub struct Plan<'a> {
    request: &'a Request,
    store: Store,
    mixture: Mixture,
    /// The model, with the config as requested: the run's own history is not yet applied.
    module: Arc<TrainModule>,
    pretrained: Option<Pretrained>,
    /// What the datasets bring that is new to the model.
    notes: Vec<String>,
    job: Job,
}

impl Plan<'_> {
    /// Where the job's supervisors find one another.
    pub fn rendezvous_store(&self) -> RendezvousStore {
        RendezvousStore::new(&self.store, self.job.last_step)
    }

    /// The resolved config.
    pub fn config(&self) -> &Config {
        &self.job.config
    }

    /// `None` for a job that goes on from a checkpoint.
    fn backbone(&self) -> Result<Option<Backbone>> {
        if !self.job.checkpoints.is_empty() {
            return Ok(None);
        }
        let init =
            self.pretrained.as_ref().map(|pretrained| pretrained.match_tensors(&self.module.config, &self.mixture));
        Backbone::read(&*self.module.model, init.transpose()?.as_ref()).map(Some)
    }

    /// Takes the run over, [after](Lease::take) that attempt. The job's ranks may start when this returns.
    pub fn begin(self, rendezvous: Option<Rendezvous>, after: Option<u64>) -> Result<(Job, Writer)> {
        // A download may outlast the lease's term, and one that fails must leave no run behind.
        let backbone = self.backbone()?;
        let working_bytes = self.working_bytes();
        let Plan { request, store, mixture, module, pretrained, notes, job } = self;
        let program = job.hardware.program(job.kernels.clone());
        let mut attempt = Attempt::new(job.run.clone(), job.ranks(), job.last_step, program);
        let data_versions = mixture.datasets().iter().map(Dataset::version).collect();
        attempt.rendezvous = rendezvous.map(|rendezvous| Rendezvous { data_versions, ..rendezvous });
        attempt.run_id = job.run_id.clone();
        let lease = Lease::take(&store, attempt, after)?;
        let store = lease.store().clone();
        note_copy(&store, &lease)?;
        // What was read before the lease may be stale after it.
        check_nothing_is_lost(&store)?;
        let Start { mut description, checkpoints, has_changed, parent } =
            request.start(&store, &module, &mixture, pretrained.as_ref(), job.kernels.as_ref())?;
        let backbone = backbone.filter(|_| checkpoints.is_empty());
        if let Some(backbone) = &backbone {
            description.backbone = backbone.source(&description.config);
        }
        let newest = checkpoints.first().map_or(0, Checkpoint::step);
        if let Some((step, false)) = CheckpointKind::Recent.steps(&store)?.pop_last().filter(|&(step, _)| step > newest)
        {
            tracing::warn!("the checkpoint of step {step} has no manifest, so it is incomplete and is passed over");
        }
        if job.config.eval.is_on() && mixture.datasets().iter().all(|dataset| dataset.held_out().is_empty()) {
            let data = DatasetIdentity::listed(&job.data);
            tracing::info!("{data} holds out no episodes, so there is no evaluation and no video");
        }
        module.model.sampling().images.into_iter().for_each(|images| mixture.warn_of_enlarging(images));
        if checkpoints.is_empty() && !job.has_first_weights && !module.config.optimizer.freeze.is_empty() {
            tracing::warn!("without --init, what `optimizer.freeze` names stays at its random first values");
        }
        if let Some(change) = description.changes.last().filter(|_| has_changed) {
            tracing::warn!("the run changes its recipe after step {newest}: {}", change.what.join(", "));
        }
        // A job that has only changed its leader may go on from a snapshot.
        let is_resume =
            after.is_some() && Description::read(&store)?.is_some_and(|earlier| earlier.id == description.id);
        if (checkpoints.is_empty() || parent.is_some()) && !is_resume {
            // They are of an earlier try, which may have had another config.
            CheckpointKind::Best.delete(&store, 0)?;
            store.delete_below("videos", is_ours).ok();
        }
        let job = Job {
            checkpoints: for_ranks(checkpoints),
            config: description.config.clone(),
            changes_after: has_changed.then_some(newest),
            run_id: description.id.clone(),
            working_bytes,
            ..job
        };
        let units = mixture.datasets().iter().map(Dataset::units).collect();
        let mut writer = Writer::new(Run { store: store.clone(), description }, lease, newest, has_changed, units);
        match (backbone, pretrained) {
            (Some(backbone), Some(pretrained)) => pretrained.give(&store, &mixture, backbone, &mut writer)?,
            (Some(backbone), None) if job.has_first_weights => backbone.give(&*module.model, &mut writer)?,
            _ => {}
        }
        record_datasets(&store, mixture.datasets())?;
        notes.iter().for_each(|line| tracing::info!("{line}"));
        // An accepted change is no part of the run until a checkpoint has been made with it.
        if !has_changed || Description::read(&store)?.is_none() {
            writer.describe()?;
        }
        parent.iter().try_for_each(|parent| parent.copy_into(request.config.families(), &store, &mut writer))?;
        Ok((job, writer))
    }
}

impl Request {
    /// Checks the request for a job of `ranks` ranks. `hardware` is `None` if it will run on other machines.
    pub fn plan(&self, hardware: Option<Hardware>, ranks: usize) -> Result<Plan<'_>> {
        let config = self.config.resolve()?;
        config.check_ranks(ranks)?;
        let kernels = hardware.map(|hardware| hardware.kernels(0, &config, ranks)).transpose()?;
        self.plan_with(hardware, kernels, ranks).inspect(|plan| plan.store.warn_of_expiry())
    }

    /// Checks it for a supervisor that follows. Its kernels are left to its ranks, whose verdict reaches the log.
    pub fn rendezvous_store(&self, hardware: Hardware, ranks: usize) -> Result<RendezvousStore> {
        self.config.resolve()?.check_ranks(ranks)?;
        Ok(self.plan_with(Some(hardware), None, ranks)?.rendezvous_store())
    }

    fn plan_with(&self, hardware: Option<Hardware>, kernels: Option<Kernels>, ranks: usize) -> Result<Plan<'_>> {
        let store = Store::open(&self.run)?;
        let earlier = Description::read(&store)?;
        check_nothing_is_lost(&store)?;
        let parent = self.parent(&store)?;
        let pretrained = self.pretrained(&store)?;
        let is_resume = parent.is_some() || has_checkpoint(&store)?;
        let newest = match &parent {
            Some(parent) => Some(parent.copy()),
            None => readable_checkpoints(&store, earlier.as_ref().and_then(|own| own.id.as_ref()))?.into_iter().next(),
        };
        let was_fine_tuned = earlier.as_ref().filter(|own| is_resume && parent.is_none() && own.init.is_some());
        let source = match (&pretrained, was_fine_tuned) {
            (Some(pretrained), _) => self.config.with_shape_of(&pretrained.trained.keys(), &pretrained.trained.url()),
            (None, Some(own)) => self.config.with_shape_of(&own.config.model, &self.run),
            (None, None) => self.config.clone(),
        };
        let earlier = parent.map(|parent| parent.recipe()).or(earlier.map(|earlier| earlier.recipe()));
        let opened = self.data.open(earlier.as_ref().map_or(&[], |earlier| &earlier.datasets))?;
        let pretrained = pretrained.map(|pretrained| pretrained.for_robot_of(&opened));
        let first_weights = match (&pretrained, earlier.as_ref().filter(|_| is_resume)) {
            (Some(pretrained), _) => FirstWeights::FineTuning(pretrained),
            (None, Some(recipe)) => FirstWeights::Resumed {
                model: &recipe.config.model,
                datasets: &recipe.datasets,
                units: newest.as_ref().map_or(&[], |newest| &newest.datasets),
            },
            (None, None) => FirstWeights::Random,
        };

        let (mixture, notes) = adapt(source.families(), &opened, &source.resolve()?, &first_weights)?;
        let trained = first_weights.model();
        let trained = trained.as_ref().map(|config| Earlier { config, is_resume: pretrained.is_none() });
        let mut config = source.resolve_for(&mixture, trained)?;
        if let FirstWeights::Resumed { datasets, .. } = first_weights
            && config.model[USE_TEXT] == false
            && !self.config.sets("model.use_text")
        {
            check_no_task_is_added(&mixture, datasets, &self.run)?;
        }
        // A limit that "auto" has come to stays for as long as the data does.
        if let Some(recipe) = earlier.as_ref().filter(|_| is_resume)
            && recipe.config.optimizer.skip_grad_norm.may_be_auto()
            && source.resolve()?.optimizer.skip_grad_norm == NormLimit::Auto
            && DatasetIdentity::change(&recipe.datasets, &DatasetIdentity::all_of(&mixture)).is_none()
        {
            config.optimizer.skip_grad_norm = recipe.config.optimizer.skip_grad_norm;
        }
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
        let module = TrainModule::new(source.families(), &config)?;
        let parameters = module.model.parameter_count();
        let millions = parameters as f64 / 1e6;
        let remark = module.model.remark().map_or(String::new(), |remark| format!(" ({remark})"));
        let Start { description, checkpoints, .. } =
            self.start(&store, &module, &mixture, pretrained.as_ref(), kernels.as_ref())?;
        mixture.clone().excluding(description.config.data.exclusions())?;
        let job = Job {
            model_size: format!("{millions:.1} M parameters{remark}"),
            needs_matmul: !config.cuda.fused || module.model.needs_burn_matmul(),
            attempt: 0,
            checkpoints,
            snapshot: None,
            unsaved_for: Duration::ZERO,
            state_bytes: (3 + usize::from(config.optimizer.ema_decay > 0.0)) * size_of::<f32>() * parameters,
            working_bytes: 0,
            has_first_weights: description.init.is_some() || module.model.has_pretrained(),
            borrowed_at: description.borrowed_at(),
            changes_after: None,
            run_id: description.id,
            last_step: self.stop_at.unwrap_or(u64::MAX).min(config.steps),
            config: description.config,
            hardware: hardware.unwrap_or(Hardware { gpus: 0 }),
            kernels,
            nodes: vec![ranks],
            over_mpi: false,
            preflight: false,
            data: DatasetIdentity::all_of(&mixture),
            run: store.url(""),
            secret: Secret::generate(),
        };
        Ok(Plan { request: self, store, mixture, module, pretrained, notes, job })
    }
}
