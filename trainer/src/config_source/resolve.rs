//! Merges the layers into a config, over what the family and the datasets imply.

use figment::Figment;
use lockstep_dataset::Mixture;
use lockstep_policy::actor::TextInput;
use lockstep_policy::family::{Earlier, Family};
use lockstep_run::config::Config;
use lockstep_run::{Error, Result, require};
use serde_json::Value;

use super::check::check_freeze;
use super::{ConfigSource, FAMILY, USE_TEXT};
use crate::module::TrainModule;

impl ConfigSource {
    /// The config where no dataset has a say.
    pub fn resolve(&self) -> Result<Config> {
        self.over((self.family.defaults)())
    }

    /// The config for training on a mixture, whose sensors and encoders set the model's keys that the user did not.
    /// `earlier` is for a run that begins with trained weights.
    pub(crate) fn resolve_for(&self, mixture: &Mixture, earlier: Option<Earlier<&Value>>) -> Result<Config> {
        let mut config = self.over(self.implied_by(mixture, earlier)?)?;
        if let Some(earlier) = earlier {
            config.model = (self.family.follow)(&config.model, earlier.config)?;
        }
        let module = TrainModule::new(self.families, &config)?;
        let is_fine_tuning = earlier.is_some_and(|earlier| !earlier.is_resume);
        config.optimizer.skip_grad_norm.settle(!is_fine_tuning && module.model.is_published_recipe(mixture));
        module.best_key()?;
        module.model.check_fits(mixture)?;
        match module.model.sampling().images {
            Some(_) => mixture.check_has_cameras()?,
            // It has no effect then, and so is no part of the recipe.
            None => config.augmentation = Default::default(),
        }
        check_freeze(&config.optimizer, module.model.parameters())?;
        Ok(config)
    }

    /// The model's keys, with those that follow from the datasets.
    pub(super) fn implied_by(&self, mixture: &Mixture, earlier: Option<Earlier<&Value>>) -> Result<Value> {
        let keys = self.resolve()?.model;
        let reads_nodes = self.families.build(&keys)?.reads_nodes();
        let dataset = &mixture.datasets()[0];
        let Family { name, presets, .. } = self.family;
        let preset = presets.first().map_or("CONFIG", |(preset, _)| preset);
        let cure = if reads_nodes { format!("with --for {preset}") } else { "without --for".into() };
        require!(
            dataset.has_nodes() == reads_nodes,
            "the dataset {} is not for the family {name}; import or generate it {cure}",
            dataset.url()
        );
        Ok((self.family.for_data)(&keys, mixture, earlier)?)
    }

    /// With instructions at the size of the method's, whatever the datasets have.
    pub(crate) fn for_benchmark(&self, mixture: &Mixture) -> Result<Config> {
        let mut model = self.implied_by(mixture, None)?;
        if model.get(USE_TEXT).is_some() {
            let defaults = (self.family.defaults)();
            ["text_len", "text_dim"].into_iter().for_each(|key| model[key] = defaults[key].clone());
        }
        self.over(model)
    }

    /// Refuses data that the model could not read even without its instruction. Returns the size of that instruction.
    pub(crate) fn check_fits_without_text(&self, config: &Config, mixture: &Mixture) -> Result<Option<TextInput>> {
        let mut keys = config.model.clone();
        if let Some(use_text) = keys.get_mut(USE_TEXT) {
            *use_text = false.into();
        }
        self.families.build(&keys)?.check_fits(mixture)?;
        Ok(self.families.build(&config.model)?.actor().and_then(|actor| actor.signature().text))
    }

    /// The checked config that the layers give on top of these `model.*` keys.
    fn over(&self, keys: Value) -> Result<Config> {
        self.checked(self.merged(keys)?)
    }

    /// The layers over these keys of the model, with no check but of their types.
    pub(super) fn merged(&self, mut keys: Value) -> Result<Config> {
        keys.as_object_mut().map(|keys| keys.remove("family"));
        let values = self.layers.iter().flat_map(|layer| &layer.values).filter(|(key, _)| *key != FAMILY);
        let merged = values.fold(Figment::from(("model", keys)), |merged, value| merged.merge(value));
        let wrong = |path: Vec<String>, kind| {
            let path = path.join(".");
            let names_it = |key: &&String| path == **key || path.starts_with(&format!("{key}."));
            let (origin, key) = self.last_to_set(names_it).unwrap_or(("the config", &path));
            Error::BadInput(format!("{origin}: `{key}` has the wrong kind of value: {kind}"))
        };
        let model = (self.family.parse)(&merged.focus("model"));
        let model = model.map_err(|error| wrong([vec!["model".into()], error.path].concat(), error.kind))?;
        let config = merged.extract_lossy::<Config>().map_err(|error| wrong(error.path, error.kind))?;
        Ok(Config { model, ..config })
    }
}
