//! The trained weights that `--init` leads to, and how they become a new model's first ones.

use std::collections::{HashMap, HashSet};

use lockstep_dataset::{Dataset, Mixture, Slots, Units};
use lockstep_nn::Parameter;
use lockstep_policy::family::{Families, family_name};
use lockstep_policy::features::Features;
use lockstep_policy::lerobot::with_names_of;
use lockstep_policy::model::{InputLayers, Model};
use lockstep_run::checkpoint::CheckpointKind;
use lockstep_run::config::Config;
use lockstep_run::description::{Description, Transfer};
use lockstep_run::writer::Writer;
use lockstep_run::{Error, Result, Run, require};
use lockstep_store::Store;
use serde_json::Value;

use super::backbone::Backbone;
use super::init::Init;
use crate::checkpoint::save::save_first_weights;
use crate::history::record_source;
use crate::module::initial_values;
use crate::replica::Layout;
use crate::trained::{Place, Trained};

pub(super) struct Pretrained {
    pub trained: Trained,
    pub units: Vec<Units>,
    keeps_statistics: Option<bool>,
    /// Where the weights came from, if these are the run's own copy of them.
    pub recorded: Option<Transfer>,
}

impl Pretrained {
    pub fn open(families: Families, init: &Init) -> Result<Pretrained> {
        let trained = Trained::open(families, &init.source.run, init.source.checkpoint)?;
        Ok(Pretrained { units: trained.units()?, trained, keeps_statistics: init.keeps_statistics, recorded: None })
    }

    /// The first weights that an earlier job has left in the run.
    pub fn own_copy(families: Families, store: &Store) -> Result<Option<Pretrained>> {
        let Some(description) = Description::read(store)?.filter(|own| own.init.is_some()) else { return Ok(None) };
        let run = Run { store: store.clone(), description };
        let lost = format!("{} has lost the weights that it was to begin with; give its --init again", run.url());
        let first = run.newest(CheckpointKind::Init, |_| true)?.ok_or(Error::BadInput(lost))?;
        let recorded = run.description.init.clone();
        let trained = Trained::of_run(families, run, first);
        Ok(Some(Pretrained { units: trained.units()?, trained, keeps_statistics: None, recorded }))
    }

    /// A policy that LeRobot has saved is taken to be for the first dataset's robot, if it has as many columns.
    pub fn for_robot_of(self, mixture: &Mixture) -> Pretrained {
        let units = self.units.iter().map(|units| with_names_of(mixture.datasets()[0].robot(), units)).collect();
        Pretrained { units, ..self }
    }

    /// The dataset with the statistics that the user asked for.
    pub fn normalising(&self, dataset: Dataset) -> Result<Dataset> {
        require!(
            self.keeps_statistics != Some(true) || self.units.iter().any(|units| dataset.robot().is_like(&units.robot)),
            "{} has other columns or another kind of action than the robot of {}, so not all statistics can be kept; \
             leave out --statistics keep",
            dataset.url(),
            self.trained.url()
        );
        Ok(match self.keeps_statistics {
            Some(false) => dataset,
            asked => on_scale_of(dataset, &self.units, asked.is_some()),
        })
    }

    /// What the run is to record.
    pub fn transfer(&self, config: &Config, mixture: &Mixture) -> Result<Transfer> {
        self.match_tensors(config, mixture).map(|found| self.recorded.clone().unwrap_or(found))
    }

    pub fn match_tensors(&self, config: &Config, mixture: &Mixture) -> Result<Transfer> {
        let source = self.trained.url();
        let then = self.trained.model()?;
        let now = self.trained.families.build(&config.model)?;
        let (before, after) = (&self.units[0], mixture.datasets()[0].units());
        check_alike([&self.trained.keys(), &config.model], [&*then, &*now], &source)?;
        require!(
            !now.reads_nodes() || (&before.encoder, &before.text_encoder) == (&after.encoder, &after.text_encoder),
            "{source} was trained with other encoders, of which the first is {}; import the data with the same \
             --encoder ({}) and --text-encoder",
            before.encoder.identity,
            before.encoder.name
        );
        // What reads another encoder's values has the right shape, but no use.
        let saw_with = self.units.iter().map(|units| &units.encoder).find(|encoder| !encoder.is_none());
        let is_other_encoder = match [&then, &now].map(|model| model.sampling().images.is_some()) {
            [false, false] => !mixture.encoder().is_none() && saw_with != Some(mixture.encoder()),
            [then, now] => then != now,
        };
        let layers = now.input_layers();
        let is_stale = |name: &str| {
            let is_of = |beginnings: &[&str]| beginnings.iter().any(|beginning| name.starts_with(beginning));
            (is_of(layers.frames) && is_other_encoder)
                || (is_of(layers.text) && before.text_encoder != after.text_encoder)
        };
        let (theirs, ours) = (then.parameters(), now.parameters());
        let shapes: HashMap<_, _> = theirs.iter().map(|of| (&of.name, &of.shape)).collect();
        // A model pads all columns to one width, or has layers with just the state's or the actions'.
        let [state, action] = self.known_slots().map(|slots| slots.into_iter().max().map_or(0, |last| last + 1));
        let environment = before.robot.environment_columns;
        let data = Features::of(mixture);
        let widths = [
            [&then, &now].map(|model| model.sampling().width),
            [state.saturating_sub(environment), data.state],
            [environment, data.environment],
            [action, data.action],
        ];

        let has_room = |theirs: &&Vec<usize>, ours: &[usize]| {
            let fits = |(&theirs, &ours): (&usize, &usize)| {
                theirs == ours || (widths.contains(&[theirs, ours]) && theirs < ours)
            };
            theirs.len() == ours.len() && theirs.iter().zip(ours).all(fits) && theirs.get(2..) == ours.get(2..)
        };
        let fits = |of: &&Parameter| {
            shapes.get(&of.name).is_some_and(|theirs| has_room(theirs, &of.shape)) && !is_stale(&of.name)
        };
        let names = |parameters: Vec<&Parameter>| parameters.into_iter().map(|of| of.name.clone()).collect::<Vec<_>>();
        let (loaded, new) = ours.iter().partition(fits);
        let (loaded, new) = (names(loaded), names(new));
        let is_unused = |of: &&Parameter| !loaded.contains(&of.name) && !new.contains(&of.name);
        let unused = names(theirs.iter().filter(is_unused).collect());
        if let Some(name) = new.iter().find(|name| config.optimizer.freezes(name)) {
            return Err(Error::BadInput(format!(
                "{name} is new, as {source} has none that fits, and would stay random; take it out of `optimizer.freeze`"
            )));
        }
        let is_known =
            |dataset: &Dataset| self.units.iter().any(|units| dataset.robot().shares_columns_with(&units.robot));
        let kept_statistics = self.keeps_statistics != Some(false) && mixture.datasets().iter().any(is_known);
        let (step, digest) = self.trained.identity();
        let commit = match &self.trained.place {
            Place::Export(store, _) => store.commit()?,
            Place::Checkpoint(..) => None,
        };
        Ok(Transfer { source, commit, step, weights_digest: digest.into(), kept_statistics, loaded, new, unused })
    }

    /// Writes the weights with which the run begins into it.
    pub fn give(&self, store: &Store, mixture: &Mixture, mut backbone: Backbone, writer: &mut Writer) -> Result<()> {
        let config = writer.run().description.config.clone();
        let transfer = self.match_tensors(&config, mixture)?;
        if self.recorded.is_none() {
            CheckpointKind::Init.delete(store, 0)?;
            record_source(store, &self.trained)?;
        }
        let (then, now) = (self.trained.model()?, self.trained.families.build(&config.model)?);
        let (theirs, ours) = (then.parameters(), now.parameters());
        super::init::lines(&transfer, ours, &config).iter().for_each(|line| tracing::info!("{line}"));
        let trained = theirs.iter().zip(self.trained.weights(false)?);
        let mut weights: HashMap<_, _> =
            trained.map(|(parameter, values)| (&parameter.name, (parameter, values))).collect();
        weights.retain(|name, _| transfer.loaded.contains(name));
        let known = self.known_slots();
        let adds_columns = |Slots { state, action, .. }| {
            [state, action].iter().zip(&known).any(|(own, known)| own.iter().any(|slot| !known.contains(slot)))
        };
        let is_extended = transfer.kept_statistics && mixture.datasets().iter().map(Dataset::slots).any(adds_columns);
        let first = save_first_weights(store, &Layout::new(ours, config.collective.bucket_mb), |parameter| {
            writer.tend()?;
            let mut values = match weights.remove(&parameter.name) {
                Some((theirs, values)) if theirs.shape == parameter.shape => values,
                Some((theirs, values)) if now.input_layers().environment.contains(&&*parameter.name) => {
                    widened(&values, theirs, vec![0.0; parameter.elements()], parameter)
                }
                Some((theirs, values)) => widened(&values, theirs, initial_values(config.seed, parameter), parameter),
                None => backbone.take(config.seed, parameter),
            };
            if is_extended {
                silence_unknown_inputs(now.input_layers(), parameter, &mut values, &known);
            }
            Ok(values)
        })?;
        writer.seal(&first)
    }

    /// The model's columns of the state, and of the actions, that the source has been trained on.
    fn known_slots(&self) -> [HashSet<usize>; 2] {
        let slots = || self.units.iter().map(Units::slots);
        [slots().flat_map(|slots| slots.state).collect(), slots().flat_map(|slots| slots.action).collect()]
    }
}

/// The weights that read a column without a meaning are still random, so a new one would disturb those that are known.
fn silence_unknown_inputs(
    layers: InputLayers,
    parameter: &Parameter,
    values: &mut [f32],
    [state, action]: &[HashSet<usize>; 2],
) {
    let known = match &*parameter.name {
        name if layers.state.contains(&name) => state,
        name if layers.action.contains(&name) => action,
        _ => return,
    };
    // A convolution has a whole kernel for each column.
    let kernels = values.chunks_exact_mut(parameter.shape[2..].iter().product());
    for (kernel, _) in kernels.zip((0..parameter.shape[1]).cycle()).filter(|(_, slot)| !known.contains(slot)) {
        kernel.fill(0.0);
    }
}

/// The values of a tensor, in the first rows and columns of a larger one. A convolution's kernels keep their size.
fn widened(values: &[f32], narrow: &Parameter, mut all: Vec<f32>, wide: &Parameter) -> Vec<f32> {
    let [narrow, wide] = [narrow, wide].map(|parameter| parameter.shape[1..].iter().product());
    for (to, from) in all.chunks_exact_mut(wide).zip(values.chunks_exact(narrow)) {
        to[..narrow].copy_from_slice(from);
    }
    all
}

/// Depth may differ, and so may the size of a part that only one of them has.
fn check_alike([then, now]: [&Value; 2], models: [&dyn Model; 2], source: &str) -> Result<()> {
    let family = family_name(then);
    require!(family == family_name(now), "{source} is of the family {family}; use a config of that");
    let others = models[0].size_keys().iter().copied().filter(|key| models[1].size_keys().contains(key));
    let others = others.filter(|key| then[key] != now[key]).map(|key| format!("model.{key} = {}", then[key]));
    let others = others.collect::<Vec<_>>().join(", ");
    require!(
        others.is_empty(),
        "{source} is a model of another size; leave those keys out of your config, or give it {others}"
    );
    Ok(())
}

/// Each column that trained weights know keeps its scale, so that they mean what they did.
pub(super) fn on_scale_of(dataset: Dataset, trained: &[Units], always: bool) -> Dataset {
    let robot = dataset.robot().clone();
    // The last has the last word: the first of those at this rate and of this robot.
    let mut trained = Vec::from_iter(trained.iter().rev());
    trained.sort_by_key(|units| (units.robot.rate_hz == robot.rate_hz, units.robot.is_like(&robot)));
    let from = trained.iter().rposition(|units| units.robot.is_like(&robot)).unwrap_or(0);
    trained[from..].iter().fold(dataset, |dataset, units| dataset.scaled_as(units, always))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_widened_convolution_keeps_its_kernels_and_starts_deaf_to_the_new_column() {
        let init = lockstep_nn::Init::Constant(0.0);
        let of =
            |shape: &[usize]| Parameter { name: "w".into(), shape: shape.into(), init, decays: true, rounds: true };
        let (narrow, wide) = (of(&[2, 1, 2]), of(&[2, 2, 2]));
        let mut values = widened(&[1.0, 2.0, 3.0, 4.0], &narrow, vec![9.0; 8], &wide);
        assert_eq!(values, [1.0, 2.0, 9.0, 9.0, 3.0, 4.0, 9.0, 9.0]);
        let layers = InputLayers { action: &["w"], ..InputLayers::default() };
        silence_unknown_inputs(layers, &wide, &mut values, &[[].into(), [0].into()]);
        assert_eq!(values, [1.0, 2.0, 0.0, 0.0, 3.0, 4.0, 0.0, 0.0]);
        assert_eq!(widened(&[1.0, 2.0], &of(&[2]), vec![9.0; 3], &of(&[3])), [1.0, 2.0, 9.0]);
    }
}
