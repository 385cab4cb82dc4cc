//! `--from RUN@STEP`: a run that begins with a copy of another's checkpoint, and needs that run no more afterwards.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use lockstep_policy::family::Families;
use lockstep_run::checkpoint::{Checkpoint, CheckpointKind, Progress};
use lockstep_run::choice::Choice;
use lockstep_run::data::Data;
use lockstep_run::description::{Description, Origin, Recipe};
use lockstep_run::kernels::Kernels;
use lockstep_run::resume::has_checkpoint;
use lockstep_run::writer::Writer;
use lockstep_run::{Error, Result, Run, require};
use lockstep_store::Store;

use crate::config_source::{ConfigSource, bring_up_to_date};
use crate::history::record_source;
use crate::trained::Trained;

/// `RUN@STEP`: a checkpoint of another run.
#[derive(Clone)]
pub struct BranchPoint {
    /// The run's URL.
    pub run: String,
    /// Which of its checkpoints.
    pub checkpoint: Choice,
}

/// What a branch point leads to.
pub(super) struct Parent {
    run: Run,
    checkpoint: Checkpoint,
    kernels: Kernels,
}

/// The config, with `settings`, and the data of the run at `run`, or else of the one that it is to branch from.
/// `has_other_data` is whether that data is to be replaced.
pub fn stored_recipe(
    families: Families,
    run: Option<&str>,
    from: Option<&BranchPoint>,
    settings: &[String],
    has_other_data: bool,
) -> Result<(ConfigSource, Data)> {
    let own = match run.map(Store::open).transpose()? {
        Some(store) if from.is_none() || has_checkpoint(&store)? => Description::read(&store)?,
        _ => None,
    };
    let (url, Recipe { config, datasets, .. }) = match (run.zip(own), from) {
        (Some((run, own)), _) => (run, own.recipe()),
        (None, Some(from)) => (&*from.run, from.parent()?.recipe()),
        (None, None) => {
            let absent = run.map_or(String::new(), |run| format!("there is no run at {run} to resume; "));
            return Err(Error::BadInput(format!("{absent}give CONFIG and --data")));
        }
    };
    let urls = datasets.iter().map(|dataset| dataset.url.clone()).collect();
    let weights = (datasets.len() > 1).then(|| datasets.iter().map(|dataset| dataset.share).collect());
    // Without a checkpoint, nothing else would tell what the user had set from what the data had implied.
    let is_exact = from.is_none() && !has_other_data && !has_checkpoint(&Store::open(url)?)?;
    Ok((ConfigSource::of_run(families, url, &config, settings, is_exact)?, Data { urls, weights, ..Data::default() }))
}

impl BranchPoint {
    pub(super) fn parent(&self) -> Result<Parent> {
        let run = Run::open(&self.run)?;
        let checkpoint = run.chosen(self.checkpoint)?;
        Ok(Parent { kernels: run.kernels_at(checkpoint.step())?, checkpoint, run })
    }

    /// A run that has begun may be given its branch point again, but no other.
    pub(super) fn check_is(&self, origin: Option<&Origin>, run: &str) -> Result<()> {
        let url = Store::open(&self.run)?.url("");
        require!(
            origin.is_some_and(|origin| origin.run == url && self.checkpoint.allows(origin.step)),
            "{run} has already begun, and not from {self}; give a new --run, or leave out --from to resume it"
        );
        Ok(())
    }
}

impl Parent {
    pub fn recipe(&self) -> Recipe {
        Recipe { kernels: Some(self.kernels.clone()), ..self.run.description.recipe_at(self.checkpoint.step()) }
    }

    pub fn origin(&self, families: Families, branch: &Recipe) -> Origin {
        let changes = branch.changes_since(&completed(families, self.recipe()));
        let weights_digest = self.checkpoint.weights_digest.clone();
        Origin { run: self.run.url(), step: self.checkpoint.step(), weights_digest, changes }
    }

    /// The checkpoint as the branch has it. The branch finds its own best one.
    pub fn copy(&self) -> Checkpoint {
        let progress = Progress { best_loss: None, score: None, ..self.checkpoint.progress.clone() };
        Checkpoint { progress, run: None, kind: CheckpointKind::Recent, ..self.checkpoint.clone() }
    }

    pub fn copy_into(&self, families: Families, store: &Store, writer: &mut Writer) -> Result<()> {
        let copy = self.copy();
        tracing::info!("copying step {} of {}", copy.step(), self.run.url());
        for file in &copy.files {
            let bytes = file.download(&self.run.store, &self.checkpoint)?;
            let bytes =
                bytes.map_err(|problem| Error::BadInput(format!("{problem}; give --from another checkpoint")))?;
            store.put(&copy.key(&file.name), bytes)?;
            writer.tend()?;
        }
        record_source(store, &Trained::of_run(families, self.run.clone(), self.checkpoint.clone()))?;
        writer.seal(&copy)
    }
}

/// With the model's keys that the run is too old to have stored, so that they do not count as changes.
pub(super) fn completed(families: Families, mut recipe: Recipe) -> Recipe {
    bring_up_to_date(families, &mut recipe.config);
    recipe
}

impl FromStr for BranchPoint {
    type Err = Infallible;

    /// A URL may have an @ of its own.
    fn from_str(text: &str) -> std::result::Result<BranchPoint, Infallible> {
        let parts = text.rsplit_once('@').and_then(|(run, step)| Some((run, step.parse().ok()?)));
        let (run, checkpoint) = parts.unwrap_or((text, Choice::Newest));
        Ok(BranchPoint { run: run.into(), checkpoint })
    }
}

impl fmt::Display for BranchPoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.run, self.checkpoint)
    }
}
