//! An export: one folder with all that a robot needs of a run.

pub(crate) mod card;
pub mod checks;
pub(crate) mod folder;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lockstep_dataset::{Encoder, Slots, TextEncoding, Units};
use lockstep_nn::Parameter;
use lockstep_store::{Error, Result, Store, require};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::family::{Families, family_name};
use crate::model::Model;
use folder::{CARD, CONFIG, EPISODES, Folder, INSTRUCTIONS, ROBOT, STATISTICS, Tensors, WEIGHTS};

/// The most instructions in an export. At umT5's width they take up to 1 GB.
pub const MAX_INSTRUCTIONS: usize = 1024;

/// An export in memory.
pub struct Export {
    /// All but the tensors.
    pub about: About,
    /// What `about.model` describes.
    pub model: Arc<dyn Model>,
    /// Each parameter's values, in the model's order.
    pub weights: Vec<Vec<f32>>,
    /// `[tokens, text_dim]` for each instruction of the training data.
    pub instructions: BTreeMap<String, Vec<f32>>,
}

/// An export's config, units and origin.
#[derive(Clone)]
pub struct About {
    /// The `model.*` keys.
    pub model: Value,
    /// The robot, the normalisation and the encoders.
    pub units: Units,
    /// Where the weights are from.
    pub source: Source,
}

/// The checkpoint that an export was made from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Source {
    /// The last part of the run's URL.
    pub run: String,
    /// The checkpoint's step.
    pub step: u64,
    /// Whether the weights are the EMA.
    pub averaged: bool,
    /// The checkpoint's digest of its weights.
    pub weights_digest: String,
    /// The fingerprint of the dataset whose robot it is for.
    pub dataset_fingerprint: String,
    /// The version of the program that exported it.
    pub version: String,
}

/// The episodes that some weights have learnt from, by their [hashes](lockstep_dataset::EpisodeEntry::hash).
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TrainedOn {
    /// Those of their own run.
    pub own: BTreeSet<String>,
    /// Those of the runs that it began from.
    pub source: BTreeSet<String>,
    /// Whether there can be no others.
    pub is_complete: bool,
}

impl TrainedOn {
    /// Reads an export's list. `None` for one of format 1, or one of LeRobot's, which have none.
    pub fn read(store: &Store) -> Result<Option<TrainedOn>> {
        Folder::find(store)?.filter(|folder| folder.has(EPISODES)).map(|folder| folder.json(EPISODES)).transpose()
    }
}

#[derive(Serialize, Deserialize)]
struct ConfigFile {
    model: Value,
    encoder: Encoder,
    text_encoder: Option<TextEncoding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    slots: Option<Slots>,
    source: Source,
}

impl About {
    /// The error for a command that needs another kind of model.
    pub fn is_not(&self, wanted: &str) -> Error {
        let family = family_name(&self.model);
        Error::Invalid(format!("{:?} is of the family {family}, and {wanted} is needed here", self.source.run))
    }

    pub(crate) fn of(folder: &Folder) -> Result<Self> {
        let ConfigFile { model, encoder, text_encoder, slots, source } = folder.json(CONFIG)?;
        let units =
            Units { robot: folder.json(ROBOT)?, statistics: folder.json(STATISTICS)?, encoder, text_encoder, slots };
        Ok(About { model, units, source })
    }
}

impl Export {
    /// Refuses a place where [`Export::write`] would overwrite something.
    pub fn check_place(store: &Store) -> Result<()> {
        Folder::create(store).map(drop)
    }

    /// Writes all files but the checks, the card and the manifest.
    pub(crate) fn put(&self, folder: &mut Folder, trained_on: &TrainedOn) -> Result<()> {
        let mut weights = Tensors::default();
        for (parameter, values) in self.finite_weights()? {
            weights.add(&parameter.name, &parameter.shape, values);
        }
        folder.put_tensors(WEIGHTS, weights)?;
        if let Some(width) = self.model.text_dim() {
            let mut instructions = Tensors::default();
            for (at, tokens) in self.instructions.values().enumerate() {
                instructions.add(&at.to_string(), &[tokens.len() / width, width], &tokens[..]);
            }
            folder.put_tensors(INSTRUCTIONS[0], instructions)?;
            folder.put_json(INSTRUCTIONS[1], &Vec::from_iter(self.instructions.keys()))?;
        }
        folder.put_json(EPISODES, trained_on)?;
        let About { model, units, source } = self.about.clone();
        folder.put_json(ROBOT, &units.robot)?;
        folder.put_json(STATISTICS, &units.statistics)?;
        let Units { encoder, text_encoder, slots, .. } = units;
        folder.put_json(CONFIG, &ConfigFile { model, encoder, text_encoder, slots, source })
    }

    pub(crate) fn finite_weights(&self) -> Result<Vec<(&Parameter, &[f32])>> {
        let weights = Vec::from_iter(self.model.parameters().iter().zip(self.weights.iter().map(Vec::as_slice)));
        for (Parameter { name, .. }, values) in &weights {
            require!(values.iter().all(|x| x.is_finite()), "{name} is not finite; export an earlier --step");
        }
        Ok(weights)
    }

    /// Adds a score to the end of the card, unless that has it already or was deleted.
    pub fn add_score(store: &Store, score: &str) -> Result<()> {
        // In a folder of LeRobot's that file is not ours.
        if store.is_read_only() || Folder::find(store)?.is_none() {
            return Ok(());
        }
        let Some(card) = store.get(CARD)?.and_then(|card| String::from_utf8(card.into()).ok()) else { return Ok(()) };
        store.put(CARD, card::with_scores(card, &[score.into()]).into())
    }

    pub(crate) fn of(families: Families, folder: &Folder) -> Result<Self> {
        let about = About::of(folder)?;
        let model = families.build(&about.model)?;
        let file = folder.tensors(WEIGHTS)?;
        let weights = model.parameters().iter().map(|parameter| file.shaped(&parameter.name, &parameter.shape));
        let weights = weights.collect::<Result<_>>()?;
        let mut instructions = BTreeMap::new();
        folder.has(EPISODES).then(|| folder.json::<TrainedOn>(EPISODES)).transpose()?;
        if model.text_dim().is_some() {
            let tokens = folder.tensors(INSTRUCTIONS[0])?;
            for (at, text) in folder.json::<Vec<String>>(INSTRUCTIONS[1])?.into_iter().enumerate() {
                instructions.insert(text, tokens.values(&at.to_string())?);
            }
        }
        Ok(Export { about, model, weights, instructions })
    }
}
