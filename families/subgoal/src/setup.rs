//! A trained planner or controller, with the held-out episodes to try it on.

use lockstep_dataset::{Adaptation, Dataset, HeldOutEpisode, Units};
use lockstep_store::{Result, require};

use crate::encoders::{Folders, InstructionTokens};
use crate::loaded::Loaded;
use crate::nodes::sampling;

/// A trained model, and the datasets whose held-out episodes it is tried on.
pub struct EvalSetup {
    pub(crate) loaded: Loaded,
    /// They are normalised with the statistics of training.
    datasets: Vec<Dataset>,
    instructions: InstructionTokens,
}

/// A dataset that a model was trained on.
pub struct TrainingSet {
    /// Where it is.
    pub url: String,
    /// Its fingerprint at the time.
    pub fingerprint: String,
    /// The robot, the normalisation and the encoders with which it was read.
    pub units: Units,
}

impl EvalSetup {
    /// Opens the datasets. `url` is the run or the export, and `known` are the run's datasets. `data` may name any
    /// others with the same encoders.
    pub fn new(url: &str, loaded: Loaded, known: &[TrainingSet], data: &[String], folders: &Folders) -> Result<Self> {
        let own = Vec::from_iter(known.iter().map(|dataset| dataset.url.clone()));
        let urls = if data.is_empty() { &own } else { data };
        require!(!urls.is_empty(), "{url} is an export, which has no episodes; give --data");
        let open = |data: &String| {
            let dataset = Dataset::open(data)?;
            let then = known.iter().find(|then| then.fingerprint == dataset.fingerprint());
            let units = then.map_or(&loaded.about.units, |then| &then.units);
            require!(
                (dataset.encoder(), dataset.text_encoding()) == (&units.encoder, units.text_encoder.as_ref()),
                "{data} has other encoders than {url}, whose features are {}; import it with the same --encoder ({}) and --text-encoder",
                units.encoder.identity,
                units.encoder.name
            );
            // The model's scale, but the dataset's own mean as the baseline.
            let mut statistics = units.statistics.clone();
            statistics.action.mean.clone_from(&dataset.statistics().action.mean);
            Ok(dataset.adapted(Adaptation { statistics: Some(statistics), ..Adaptation::default() }))
        };
        let datasets = urls.iter().map(open).collect::<Result<Vec<_>>>()?;
        let has_any = datasets.iter().any(|dataset| !dataset.held_out().is_empty());
        require!(has_any, "{} holds out no episodes; make it again with --holdout", urls.join(", "));
        let instructions =
            InstructionTokens::new(loaded.about.units.text_encoder.as_ref(), loaded.instructions.clone(), folders)?;
        Ok(EvalSetup { loaded, datasets, instructions })
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        self.datasets.iter().flat_map(Dataset::held_out).collect()
    }

    /// The held-out episodes whose ids are wanted, each read when its turn comes.
    pub(crate) fn episodes(&self, is_wanted: impl Fn(u64) -> bool) -> impl Iterator<Item = Result<HeldOutEpisode>> {
        let all = self.datasets.iter().flat_map(|dataset| dataset.held_out().into_iter().map(move |id| (dataset, id)));
        all.filter(move |&(_, id)| is_wanted(id)).map(|(dataset, id)| dataset.held_out_episode(id, sampling(1)))
    }

    /// An instruction's tokens, from a dataset that has it or else from the encoder.
    pub(crate) fn tokens(&self, instruction: &String) -> Result<Vec<f32>> {
        let holder = self.datasets.iter().find(|dataset| dataset.tasks().contains(instruction));
        holder.map_or_else(|| self.instructions.tokens(instruction), |dataset| dataset.tokens(instruction))
    }
}
