//! Where a job begins: afresh, at another run's checkpoint, or at its own.

use lockstep_dataset::Mixture;
use lockstep_policy::family::Families;
use lockstep_run::checkpoint::Checkpoint;
use lockstep_run::choice::Choice;
use lockstep_run::config::DataConfig;
use lockstep_run::data::DatasetIdentity;
use lockstep_run::description::{Change, Description};
use lockstep_run::kernels::Kernels;
use lockstep_run::resume::{has_checkpoint, readable_checkpoints};
use lockstep_run::{Result, Run, description, require};
use lockstep_store::Store;

use super::Request;
use super::branch::{BranchPoint, Parent, completed};
use super::pretrained::Pretrained;
use crate::module::{TrainModule, shapes};

/// How a job continues what is in the store.
pub(super) struct Start {
    pub description: Description,
    pub checkpoints: Vec<Checkpoint>,
    pub has_changed: bool,
    /// The parent run, if the only checkpoint has yet to be copied from it.
    pub parent: Option<Parent>,
}

impl Request {
    /// Completes a request that names only its run: until it has a checkpoint, a branch needs its `--from` again.
    pub fn with_own_start(self) -> Result<Request> {
        let store = Store::open(&self.run)?;
        let is_needed = self.from.is_none() && self.init.is_none() && !has_checkpoint(&store)?;
        let origin = Description::read(&store)?.and_then(|own| own.origin).filter(|_| is_needed);
        let from = origin.map(|origin| BranchPoint { run: origin.run, checkpoint: Choice::Step(origin.step) });
        Ok(Request { from: from.or(self.from), ..self })
    }

    /// For a supervisor that takes over a running job. Its datasets may have grown since that began, and the source of
    /// `--init` may have trained on, so it takes these versions and the run's own copy of the first weights.
    pub fn going_on(&self, data_versions: Vec<u32>) -> Result<Request> {
        let mut request = self.clone();
        request.data.versions = data_versions;
        let store = Store::open(&self.run)?;
        if self.init.is_some() && Pretrained::own_copy(self.config.families(), &store)?.is_some() {
            request.init = None;
        }
        Ok(request)
    }

    /// What `--from` leads to, until the run has a checkpoint of its own.
    pub(super) fn parent(&self, store: &Store) -> Result<Option<Parent>> {
        match &self.from {
            Some(from) if !has_checkpoint(store)? => from.parent().map(Some),
            _ => Ok(None),
        }
    }

    /// What `--init` leads to, until the run has a checkpoint of its own. Its copy stands in for a source that is not
    /// given again, or is gone.
    pub(super) fn pretrained(&self, store: &Store) -> Result<Option<Pretrained>> {
        if self.from.is_some() || has_checkpoint(store)? {
            return Ok(None);
        }
        let Some(init) = &self.init else { return Pretrained::own_copy(self.config.families(), store) };
        Pretrained::open(self.config.families(), init).map(Some).or_else(|error| {
            let is_same = |copy: &Pretrained| init.check_is(copy.recorded.as_ref(), &self.run).is_ok();
            Pretrained::own_copy(self.config.families(), store)?.filter(is_same).map(Some).ok_or(error)
        })
    }

    pub(super) fn start(
        &self,
        store: &Store,
        module: &TrainModule,
        mixture: &Mixture,
        pretrained: Option<&Pretrained>,
        kernels: Option<&Kernels>,
    ) -> Result<Start> {
        let config = &module.config;
        let families = self.config.families();
        let mut earlier = Description::read(store)?;
        let checkpoints = readable_checkpoints(store, earlier.as_ref().and_then(|earlier| earlier.id.as_ref()))?;
        if let Some((earlier, newest)) = earlier.as_mut().zip(checkpoints.first())
            && earlier.kernels.is_none()
        {
            let run = Run { store: store.clone(), description: earlier.clone() };
            earlier.kernels = Some(run.kernels_at(newest.step())?);
        }
        let mut description = Description::new(config, module.best_key()?, mixture, kernels.cloned());
        if let Some(earlier) = &earlier {
            description.config.wandb = config.wandb.clone().or(&earlier.config.wandb);
            description.copied.clone_from(&earlier.copied);
        }
        description.init = pretrained.map(|pretrained| pretrained.transfer(config, mixture)).transpose()?;
        let mut start = Start { description, checkpoints, has_changed: false, parent: None };
        // Another rate is the cure for weights that have blown up, so it goes on from before that.
        let has_changed = earlier.as_ref().is_some_and(|then| config.optimizer.lr != then.config.optimizer.lr);
        if let Some(from) =
            start.checkpoints.first().and_then(|newest| newest.progress.unsound_from()).filter(|_| has_changed)
            && start.checkpoints.iter().any(|checkpoint| checkpoint.step() < from)
        {
            start.checkpoints.retain(|checkpoint| checkpoint.step() < from);
        }
        match start.checkpoints.is_empty() {
            true => start.afresh(families, earlier, self.parent(store)?)?,
            false => start.resume(earlier, self, mixture, &store.url(""))?,
        }
        Ok(start)
    }
}

impl Start {
    /// Until there is a checkpoint there is nothing to continue, so anything may change.
    fn afresh(&mut self, families: Families, earlier: Option<Description>, parent: Option<Parent>) -> Result<()> {
        let description = &mut self.description;
        let inherited = parent.as_ref().map_or(DataConfig::default(), |parent| parent.recipe().config.data);
        self.checkpoints.extend(parent.as_ref().map(Parent::copy));
        description.config.data.settle(&inherited, self.checkpoints.first().map_or(0, Checkpoint::step))?;
        if let Some(parent) = &parent {
            description.config.continue_schedule(&parent.recipe().config, self.checkpoints[0].step());
        }
        description.origin = parent.as_ref().map(|parent| parent.origin(families, &description.recipe()));
        if let Some((origin, checkpoint)) = description.origin.as_ref().zip(self.checkpoints.first()) {
            checkpoint.check_fits(shapes(&*families.build(&description.config.model)?), &origin.run)?;
            let (steps, step) = (description.config.steps, origin.step);
            require!(steps > step, "--from is at step {step}, and the schedule ends at {steps}; give more --steps");
        }
        let repeats = |earlier: &Description| {
            (&earlier.origin, &earlier.init) == (&description.origin, &description.init)
                && description.recipe().changes_since(&completed(families, earlier.recipe())).is_empty()
        };
        if let Some(earlier) = earlier.filter(repeats) {
            description.id = earlier.id;
        }
        self.parent = parent;
        Ok(())
    }

    fn resume(&mut self, earlier: Option<Description>, request: &Request, mixture: &Mixture, run: &str) -> Result<()> {
        let description = &mut self.description;
        let newest = &self.checkpoints[0];
        let families = request.config.families();
        let before = earlier.as_ref().map(Description::recipe);
        let excluded = before.as_ref().map_or(DataConfig::default(), |before| before.config.data.clone());
        description.config.data.settle(&excluded, newest.step())?;

        let mut what = vec![format!("its {} is missing", description::KEY)];
        description.id = newest.run.clone().or(description.id.take());
        if let Some(earlier) = earlier {
            request.from.iter().try_for_each(|from| from.check_is(earlier.origin.as_ref(), run))?;
            request.init.iter().try_for_each(|init| init.check_is(earlier.init.as_ref(), run))?;
            let mut then = completed(families, earlier.recipe());
            description.config.continue_schedule(&then.config, newest.step());
            if then.config.may_end_at(description.config.steps, newest.step()) {
                then.config.steps = description.config.steps;
            }
            what = description.recipe().changes_since(&then);
            let is_same_data = DatasetIdentity::change(&earlier.datasets(), &description.datasets()).is_none();
            let is_own = earlier.origin.as_ref().is_none_or(|origin| origin.step < newest.step());
            if is_same_data
                && is_own
                && !mixture.datasets().iter().all(|dataset| newest.datasets.contains(&dataset.units()))
            {
                what.push(format!("its checkpoint of step {} was made with other statistics", newest.step()));
            }
            description.version = earlier.version;
            description.id = earlier.id;
            description.changes = earlier.changes;
            description.origin = earlier.origin;
            description.init = earlier.init;
            description.backbone = earlier.backbone;
        }
        require!(
            what.is_empty() || request.accept_changes,
            "resuming {run} would change its recipe: {}; \
             use the same settings, data and hardware as before or a new --run, or add --accept-changes if it is meant",
            what.join(", ")
        );
        newest.check_fits(shapes(&*families.build(&description.config.model)?), run)?;
        self.has_changed = !what.is_empty();
        if self.has_changed {
            description.changes.push(Change { after_step: newest.step(), what, before });
        }
        Ok(())
    }
}
