//! `lockstep export`: from a run's checkpoint to a folder that a robot can run.

use std::collections::BTreeMap;

use lockstep_dataset::Robot;
use lockstep_policy::export::{About, Export, MAX_INSTRUCTIONS, Source};
use lockstep_policy::family::Families;
use lockstep_policy::lerobot;
use lockstep_run::checkpoint::{Checkpoint, CheckpointKind, OptimizerState};
use lockstep_run::choice::Choice;
use lockstep_run::data::DatasetIdentity;
use lockstep_run::success::Success;
use lockstep_run::{Error, Result, Run, require};
use lockstep_store::Store;

use crate::trained::{Place, Trained};

/// Which weights of a run to take.
pub struct ExportOptions {
    /// Which checkpoint.
    pub checkpoint: Choice,
    /// Takes the weights themselves, although the checkpoint has an EMA of them.
    pub raw_weights: bool,
    /// Whose robot and statistics to take, counted from 1. It is needed only if the run has several.
    pub dataset: Option<usize>,
    /// Where the run's datasets are, if they have moved.
    pub data: Vec<String>,
}

/// `--format`: who is to read an export.
#[derive(Clone, Copy)]
pub enum Format {
    /// `lockstep serve`, and the crate `lockstep-serving`.
    Lockstep,
    /// LeRobot's `from_pretrained`.
    Lerobot,
}

/// Exports a checkpoint of `run` to `out`. Returns what it has written, for people.
pub fn export(families: Families, run: &str, options: &ExportOptions, format: Format, out: &str) -> Result<String> {
    let trained = Trained::open(families, run, options.checkpoint)?;
    let store = Store::open(out)?;
    Export::check_place(&store)?;
    let units = trained.units()?;
    let number =
        options.dataset.or((units.len() == 1).then_some(1)).filter(|number| (1..=units.len()).contains(number));
    let Some(number) = number else {
        let robots = units.iter().zip(1..).map(|(units, number)| format!("{number} ({})", units.robot.name));
        let robots = robots.collect::<Vec<_>>().join(", ");
        return Err(Error::BadInput(format!("an export is for one dataset's robot; give --dataset one of {robots}")));
    };
    let export = trained.to_export(options, number - 1)?;
    let Source { step, averaged, .. } = export.about.source;
    match format {
        Format::Lockstep => {
            let scores = trained.scores(&export.about.source)?;
            export.write(&store, &trained.trained_on(&options.data)?, &scores)?
        }
        Format::Lerobot => lerobot::write(&export, &store)?,
    }
    let done = format!("step {step}{} is in {}", if averaged { " (EMA)" } else { "" }, store.url(""));
    match &trained.place {
        Place::Checkpoint(_, checkpoint) if checkpoint.has(OptimizerState::Ema) && !averaged => {
            Ok(format!("{done}\nonly its EMA has been compared with the other checkpoints"))
        }
        Place::Checkpoint(run, checkpoint) => Ok(format!("{done}\n{}", standing(run, checkpoint)?)),
        Place::Export(..) => Ok(done),
    }
}

/// How a checkpoint compares with the run's best.
fn standing(run: &Run, taken: &Checkpoint) -> Result<String> {
    if let Some((_, best)) = run.most_successful()? {
        return standing_by_success(run, taken, &best);
    }
    let Some(best) = run.lowest_scoring()? else {
        return Ok("no checkpoint of the run has been scored".into());
    };
    let step = best.step();
    let cure = "--step best takes that one";
    let with = best.progress.score.as_ref().map_or(String::new(), |score| format!(", with {score}"));
    let datasets = |step| run.description.recipe_at(step).datasets;
    let is_stale = DatasetIdentity::change(&datasets(step), &run.description.datasets()).is_some();
    let stale = if is_stale { ", from before the run's data changed" } else { "" };
    Ok(match taken.progress.score.as_ref().zip(best.progress.score.as_ref()) {
        _ if step == taken.step() => format!("it is the best{with}{stale}"),
        Some((own, best)) if own.basis != best.basis => {
            format!("it has {own}, which cannot be compared with the best: step {step}")
        }
        Some((own, best)) if own.value <= best.value => format!("it has {own}, and no other scored better"),
        Some((own, _)) => format!("it has {own}, and step {step} scored better{with}; {cure}"),
        None => format!("it has no score, and the best is step {step}{with}{stale}; {cure}"),
    })
}

fn standing_by_success(run: &Run, taken: &Checkpoint, best: &Success) -> Result<String> {
    let (label, step, rate) = (best.label(), best.step, &best.rate);
    let mut alike = run.successes()?;
    alike.retain(|result| result.label() == label);
    if best.is_of(taken) {
        let last_tried = alike.last().map_or(step, |last| last.step);
        let later = run.newest(CheckpointKind::Recent, |step| step > last_tried)?;
        let untried = later.map_or(String::new(), |later| format!("; step {} has not been tried", later.step()));
        return Ok(format!("it is the best of {} tried in {label}, with {rate}{untried}", alike.len()));
    }
    let own = alike.iter().find(|result| result.is_of(taken));
    let own = own.map_or("has not been tried".into(), |own| format!("has {}", own.rate));
    Ok(format!("it {own} in {label}, and step {step} has {rate}; --step best takes that one"))
}

impl Trained {
    /// Paragraphs for the card: what validation, `lockstep eval` and simulators have found of those weights.
    fn scores(&self, source: &Source) -> Result<Vec<String>> {
        let Place::Checkpoint(run, checkpoint) = &self.place else { return Ok(Vec::new()) };
        let was_validated = source.averaged == checkpoint.has(OptimizerState::Ema);
        let validation = checkpoint.progress.score.iter().filter(|_| was_validated);
        let stored = run.scores()?.into_iter();
        let stored = stored.filter(|own| {
            (own.step, own.averaged, &own.weights_digest) == (source.step, source.averaged, &source.weights_digest)
        });
        let successes = run.successes()?;
        let successes = successes.iter().filter(|own| own.is_of(checkpoint) && own.averaged == source.averaged);
        let validation = validation.map(|score| format!("validation: {score}"));
        Ok(validation.chain(stored.map(|own| own.summary)).chain(successes.map(Success::summary)).collect())
    }

    /// The export for the robot of the dataset at that place, with its instructions.
    pub fn to_export(&self, options: &ExportOptions, place: usize) -> Result<Export> {
        let mut export = self.without_instructions(options, place)?;
        if let (Place::Checkpoint(..), Some(_)) = (&self.place, export.model.text_dim()) {
            export.instructions = instructions(&self.datasets()[place], &options.data)?;
            let units = self.units()?;
            let robot = &units[place].robot;
            // The same robot's other datasets have taught the same policy.
            let is_alike = |other: &Robot| other.is_like(robot) && other.rate_hz == robot.rate_hz;
            for (other, dataset) in self.datasets().iter().enumerate() {
                if other != place && is_alike(&units[other].robot) {
                    let room = MAX_INSTRUCTIONS.saturating_sub(export.instructions.len());
                    export.instructions.extend(instructions(dataset, &options.data)?.into_iter().take(room));
                }
            }
        }
        Ok(export)
    }

    /// As [`Trained::to_export`], but opens no dataset. An export keeps the instructions that it has.
    pub fn without_instructions(&self, options: &ExportOptions, place: usize) -> Result<Export> {
        let (run, checkpoint) = match &self.place {
            Place::Checkpoint(run, checkpoint) => (run, checkpoint),
            Place::Export(store, about) => {
                let is_there = !options.raw_weights || !about.source.averaged;
                require!(is_there, "{} has only the EMA; give its run", store.url(""));
                return Ok(Export::read(self.families, store)?);
            }
        };
        let mut units = self.units()?;
        let datasets = self.datasets();
        require!(datasets.len() == units.len(), "{} had other datasets at that step; give a later --step", run.url());
        let source = Source {
            run: run.name(),
            step: checkpoint.step(),
            averaged: checkpoint.weights_to_use(options.raw_weights) == OptimizerState::Ema,
            weights_digest: checkpoint.weights_digest.clone(),
            dataset_fingerprint: datasets[place].fingerprint.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
        };
        let about = About { model: self.keys(), units: units.swap_remove(place), source };
        let weights = self.weights(options.raw_weights)?;
        Ok(Export { about, model: self.model()?, weights, instructions: BTreeMap::new() })
    }
}

/// A checkpoint does not have them, and a policy can do without if it is given its text encoder.
fn instructions(identity: &DatasetIdentity, elsewhere: &[String]) -> Result<BTreeMap<String, Vec<f32>>> {
    let needs = "serving then needs --text-encoder";
    let dataset = match identity.find(elsewhere) {
        Err(error) if error.is_bad_input() && elsewhere.is_empty() => {
            tracing::warn!("{error}. Without it the export has no instructions, and {needs}");
            return Ok(BTreeMap::new());
        }
        found => found?,
    };
    let tasks = dataset.texts();
    let count = tasks.len();
    if count > MAX_INSTRUCTIONS {
        tracing::warn!("the export has the first {MAX_INSTRUCTIONS} of {count} instructions; for others {needs}");
    }
    tasks.into_iter().take(MAX_INSTRUCTIONS).map(|task| Ok((task.clone(), dataset.tokens(&task)?))).collect()
}
