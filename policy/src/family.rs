//! A model family as the command line sees it: its name, its presets and its keys.
//!
//! Outside its own crate, a family's config is the JSON object of its `model.*` keys, as runs and exports store it.

use std::sync::Arc;

use figment::Figment;
use lockstep_dataset::Mixture;
use lockstep_store::{Error, Result, require};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use validator::{Validate, ValidationErrors};

use crate::features::Features;
use crate::model::Model;

/// The key of a stored config that names its family.
pub const FAMILY_KEY: &str = "family";
/// The family of a stored config that names none.
const UNNAMED: &str = "fact";

/// A dotted key, and what is wrong with its value.
pub type Problem = (&'static str, String);

/// A number that a family adds to the table `optimizer`.
pub struct OptimizerKey {
    /// Without its `optimizer.`.
    pub name: &'static str,
    /// Its value unless the user sets it.
    pub default: f64,
    /// Its largest value. The smallest is 0.
    pub max: f64,
    /// Whether it is a count.
    pub is_whole: bool,
}

/// A family's `model.*` keys. The fields are the keys, [`Default`] gives their defaults, and [`Validate`] their ranges.
pub trait ModelConfig: Default + Serialize + DeserializeOwned + Validate {
    /// The value of `model.family` that chooses it.
    const FAMILY: &str;
    /// Each preset's name and TOML.
    const PRESETS: &[(&str, &str)] = &[];
    /// The fields that [`ModelConfig::for_data`] sets.
    const FROM_DATA: &[&str] = &[];
    /// The fields that matter only during training, so that `--init` does not take them from its source.
    const OF_TRAINING: &[&str] = &[];
    /// Numbers of its own in the table `optimizer`.
    const OPTIMIZER_KEYS: &[OptimizerKey] = &[];
    /// The `type` in the `config.json` of LeRobot's models of this family, if it has any.
    const LEROBOT_TYPE: Option<&str> = None;

    /// Fills in what follows from the datasets. The keys that the user has set are applied again afterwards.
    fn for_data(self, mixture: &Mixture, earlier: Option<Earlier<Self>>) -> Self;

    /// The model that these keys describe.
    fn build(self) -> Arc<dyn Model>;

    /// Refuses values that are each within their range, but do not go together.
    fn check(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// Changes the finished config of a run that begins with weights that were trained under `earlier`.
    fn follow(&mut self, _earlier: &Self) {}

    /// The keys that mean what LeRobot's `config.json` does. It refuses, by name, an option that it cannot compute.
    fn from_lerobot(_config: &Value, _features: Features) -> Result<Self> {
        Err(Error::Invalid(format!("LeRobot has no model of the family {}", Self::FAMILY)))
    }
}

/// The config of the weights that a run begins with, where they have been trained.
#[derive(Clone, Copy)]
pub struct Earlier<C> {
    /// The `model.*` keys under which they were trained.
    pub config: C,
    /// Whether they come with their optimizer, so that the model must stay as it is.
    pub is_resume: bool,
}

/// Refuses the first key's value unless it is a multiple of the second's.
pub fn check_multiple((key, whole): (&'static str, usize), (divisor, part): (&str, usize)) -> Result<(), Problem> {
    match whole.is_multiple_of(part) {
        true => Ok(()),
        false => Err((key, format!("is {whole}, which cannot be split by `{divisor}` = {part}; change one of them"))),
    }
}

/// A [`ModelConfig`] without its type.
#[derive(Clone, Copy)]
pub struct Family {
    /// [`ModelConfig::FAMILY`]
    pub name: &'static str,
    /// [`ModelConfig::PRESETS`]
    pub presets: &'static [(&'static str, &'static str)],
    /// [`ModelConfig::FROM_DATA`]
    pub from_data: &'static [&'static str],
    /// [`ModelConfig::OF_TRAINING`]
    pub of_training: &'static [&'static str],
    /// [`ModelConfig::OPTIMIZER_KEYS`]
    pub optimizer_keys: &'static [OptimizerKey],
    /// [`ModelConfig::LEROBOT_TYPE`]
    pub lerobot_type: Option<&'static str>,
    /// [`ModelConfig::from_lerobot`]
    pub from_lerobot: fn(&Value, Features) -> Result<Value>,
    /// Every key with its default.
    pub defaults: fn() -> Value,
    /// Reads the keys as users type them.
    pub parse: fn(&Figment) -> Result<Value, Box<figment::Error>>,
    /// Adds the keys that a stored config is too old to have.
    pub complete: fn(&Value) -> Result<Value>,
    /// [`Validate::validate`]
    pub validate: fn(&Value) -> Result<Option<ValidationErrors>>,
    /// [`ModelConfig::check`]
    pub check: fn(&Value) -> Result<Option<Problem>>,
    /// [`ModelConfig::for_data`]. An earlier config of another family counts as none.
    pub for_data: fn(&Value, &Mixture, Option<Earlier<&Value>>) -> Result<Value>,
    /// [`ModelConfig::follow`]
    pub follow: fn(&Value, &Value) -> Result<Value>,
    /// [`ModelConfig::build`]
    pub build: fn(&Value) -> Result<Arc<dyn Model>>,
}

impl Family {
    /// The family whose config is `C`.
    pub const fn of<C: ModelConfig>() -> Family {
        Family {
            name: C::FAMILY,
            presets: C::PRESETS,
            from_data: C::FROM_DATA,
            of_training: C::OF_TRAINING,
            optimizer_keys: C::OPTIMIZER_KEYS,
            lerobot_type: C::LEROBOT_TYPE,
            from_lerobot: |config, features| Ok(stored(&C::from_lerobot(config, features)?)),
            defaults: || stored(&C::default()),
            parse: |keys| Ok(stored(&keys.extract_lossy::<C>()?)),
            complete: |keys| Ok(stored(&typed::<C>(keys)?)),
            validate: |keys| Ok(typed::<C>(keys)?.validate().err()),
            check: |keys| Ok(typed::<C>(keys)?.check().err()),
            for_data: |keys, mixture, earlier| {
                let earlier = earlier
                    .and_then(|Earlier { config, is_resume }| Some(Earlier { config: typed(config).ok()?, is_resume }));
                Ok(stored(&typed::<C>(keys)?.for_data(mixture, earlier)))
            },
            follow: |keys, earlier| {
                let mut config = typed::<C>(keys)?;
                typed(earlier).iter().for_each(|earlier| config.follow(earlier));
                Ok(stored(&config))
            },
            build: |keys| Ok(typed::<C>(keys)?.build()),
        }
    }
}

/// The families that a program knows.
#[derive(Clone, Copy)]
pub struct Families(&'static [Family]);

impl Families {
    /// Wraps a list of families. Panics if it is empty.
    pub const fn new(families: &'static [Family]) -> Families {
        assert!(!families.is_empty(), "a program needs a model family");
        Families(families)
    }

    /// The families, in the order in which they were given.
    pub fn iter(self) -> impl Iterator<Item = &'static Family> {
        self.0.iter()
    }

    /// The family of a config file that names none.
    pub fn by_default(self) -> &'static Family {
        self.named(UNNAMED).unwrap_or(&self.0[0])
    }

    /// The family of this name.
    pub fn named(self, name: &str) -> Option<&'static Family> {
        self.iter().find(|family| family.name == name)
    }

    /// The names, for a message.
    pub fn listed(self) -> String {
        Vec::from_iter(self.iter().map(|family| family.name)).join(", ")
    }

    /// The family of a stored config.
    pub fn of(self, keys: &Value) -> Result<&'static Family> {
        let name = family_name(keys);
        self.named(name).ok_or_else(|| {
            let known = self.listed();
            Error::Invalid(format!(
                "the model is of the family {name}, and this program has only {known}; use the one that trained it"
            ))
        })
    }

    /// The model of a stored config.
    pub fn build(self, keys: &Value) -> Result<Arc<dyn Model>> {
        (self.of(keys)?.build)(keys)
    }
}

/// The name of a stored config's family.
pub fn family_name(keys: &Value) -> &str {
    keys[FAMILY_KEY].as_str().unwrap_or(UNNAMED)
}

/// A config as runs and exports store it.
pub fn stored<C: ModelConfig>(config: &C) -> Value {
    let mut keys = Map::new();
    if C::FAMILY != UNNAMED {
        keys.insert(FAMILY_KEY.into(), C::FAMILY.into());
    }
    keys.extend(json!(config).as_object().cloned().unwrap_or_default());
    keys.into()
}

/// Reads a stored config, which must be of this family.
pub fn typed<C: ModelConfig>(keys: &Value) -> Result<C> {
    let name = family_name(keys);
    require!(name == C::FAMILY, "the model is of the family {name}, and this needs one of {}", C::FAMILY);
    let mut fields = keys.as_object().cloned().unwrap_or_default();
    fields.remove(FAMILY_KEY);
    serde_json::from_value(fields.into()).map_err(|error| {
        Error::Invalid(format!(
            "the stored keys of the {name} model do not fit this program ({error}); use the one that trained it"
        ))
    })
}
