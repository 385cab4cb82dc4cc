//! A policy that LeRobot has saved, as an export.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use lockstep_dataset::{ActionKind, Bytes, Camera, Encoder, ImageInput, Quantiles, Robot, Statistics, Units, View};
use lockstep_store::{Result, Store, invalid, require};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::files::*;
use super::normalisation::{EPS, Normaliser};
use crate::export::folder::{TensorFile, parse, sha256};
use crate::export::{About, Export, Source};
use crate::family::Families;
use crate::features::{Features, IMAGE_MEAN, IMAGE_STD};

/// The rate of a robot that LeRobot has trained for, since its folder has none.
pub const UNKNOWN_RATE: f64 = 0.0;
const CURE: &str = "copy all of LeRobot's `pretrained_model` folder";
const MAX_COLUMNS: usize = 4096;

/// A folder with LeRobot's config.
pub struct Saved<'a> {
    store: &'a Store,
    keys: Value,
    config: Config,
    /// The files of tensors that have been read, since an older folder has all in one.
    files: RefCell<HashMap<String, Bytes>>,
}

impl<'a> Saved<'a> {
    pub fn find(store: &'a Store) -> Result<Option<Saved<'a>>> {
        // A run has a file of the same name, and says itself when that is damaged.
        let Some(bytes) = store.get(CONFIG)? else { return Ok(None) };
        let url = store.url(CONFIG);
        let keys = parse::<Value>(&url, &bytes, CURE).ok().filter(|keys| keys.get("input_features").is_some());
        keys.map(|keys| Ok(Saved { store, keys, config: parse(&url, &bytes, CURE)?, files: RefCell::default() }))
            .transpose()
    }

    /// Reads the weights too.
    pub fn export(&self, families: Families) -> Result<Export> {
        let mut about = self.about(families)?;
        let model = families.build(&about.model)?;
        let convertible = model.lerobot().expect("it was made from LeRobot's config");
        let file = self.tensors(WEIGHTS)?;
        about.source.weights_digest = sha256(file.bytes());
        let weights = model.parameters().iter().map(|own| file.shaped(&convertible.tensor_name(&own.name), &own.shape));
        Ok(Export { about, weights: weights.collect::<Result<_>>()?, model, instructions: BTreeMap::new() })
    }

    pub fn about(&self, families: Families) -> Result<About> {
        let (url, wanted) = (self.store.url(CONFIG), &*self.config.policy_type);
        let family = families.iter().find(|family| family.lerobot_type == Some(wanted)).ok_or_else(|| {
            let known = Vec::from_iter(families.iter().filter_map(|family| family.lerobot_type)).join(", ");
            invalid!("{url} is of LeRobot's type {wanted:?}, and this program has only these: {known}")
        })?;
        let (before, way_in) = self.processor(PREPROCESSOR, NORMALISE, "normalize_inputs")?;
        let (_, way_out) = self.processor(POSTPROCESSOR, DENORMALISE, "unnormalize_outputs")?;
        let inputs = self.features(&self.config.input_features)?;
        let outputs = self.features(&self.config.output_features)?;
        let columns = |features: &[(String, Feature)], key: &str| {
            features.iter().find(|(own, _)| own == key).map_or(0, |(_, feature)| feature.shape[0])
        };
        let (state, environment, action) =
            (columns(&inputs, STATE), columns(&inputs, ENVIRONMENT), columns(&outputs, ACTION));
        require!(action > 0, "{url} has no `action` among its `output_features`; {CURE}");
        let cameras = Vec::from_iter(inputs.into_iter().filter(|(_, feature)| feature.kind == Kind::Visual));
        let (images, [image_mean, image_std]) = self.images(&cameras, &before, &way_in)?;
        let features = Features { state, environment, action, images, image_mean, image_std };
        let model = (family.from_lerobot)(&self.keys, features).map_err(|error| invalid!("{url}: {error}"))?;
        if let Some(errors) = (family.validate)(&model)? {
            return Err(invalid!("{url} has a value that is out of range: {errors}"));
        }
        if let Some((key, problem)) = (family.check)(&model)? {
            return Err(invalid!("{url} describes no model: `{key}` {problem}"));
        }

        let states = [(STATE, Kind::State, state), (ENVIRONMENT, Kind::Env, environment)];
        let states =
            states.into_iter().filter(|state| state.2 > 0).map(|(key, kind, count)| way_in.ranges(key, kind, count));
        let statistics = Statistics {
            state: Quantiles::linear(states.collect::<Result<Vec<_>>>()?.concat()),
            action: Quantiles::linear(way_out.ranges(ACTION, Kind::Action, action)?),
            future_state: None,
            touch: None,
        };
        let robot = self.robot(features, &cameras, &before)?;
        let units = Units { robot, statistics, encoder: Encoder::none(), text_encoder: None, slots: None };
        let run = self.store.url("").rsplit('/').next().unwrap_or_default().into();
        Ok(About {
            model,
            units,
            source: Source { run, version: env!("CARGO_PKG_VERSION").into(), ..Source::default() },
        })
    }

    /// A pipeline's steps, and its statistics. It is refused if it does anything else to the values.
    fn processor(&self, name: &str, scaling: &str, prefix: &'static str) -> Result<(Vec<Step>, Normaliser)> {
        let name = format!("{name}.json");
        let Some(Pipeline { steps, .. }) = self.json(&name)? else {
            let file = self.tensors(WEIGHTS)?;
            require!(
                file.has_prefix(prefix),
                "{} is missing, and with it the normalisation; {CURE}",
                self.store.url(&name)
            );
            let modes = self.config.normalization_mapping.clone();
            return Ok((Vec::new(), Normaliser { modes, eps: EPS, file, prefix: Some(prefix) }));
        };
        let url = self.store.url(&name);
        let is_plain = |step: &&Step| match &*step.registry_name {
            RESIZE => step.config["crop_params_dict"].as_object().is_none_or(Map::is_empty),
            name => [RENAME, TO_BATCH, TO_DEVICE, scaling].contains(&name) || step.config["enabled"] == false,
        };
        if let Some(step) = steps.iter().find(|step| !is_plain(step)) {
            return Err(invalid!(
                "{url} has the step {}, which lockstep cannot do; run this model in LeRobot",
                step.registry_name
            ));
        }
        let found = steps.iter().find(|step| step.registry_name == scaling);
        let (config, file) =
            found.and_then(|step| Some((&step.config, step.state_file.as_ref()?))).ok_or_else(|| {
                invalid!("{url} has no statistics; save the model's processors with those of its dataset")
            })?;
        require!(
            config["normalize_observation_keys"].is_null(),
            "{url} has `normalize_observation_keys`, which lockstep cannot do; run this model in LeRobot"
        );
        let modes = parse(&url, config["norm_map"].to_string().as_bytes(), CURE)?;
        let normaliser =
            Normaliser { modes, eps: config["eps"].as_f64().unwrap_or(EPS), file: self.tensors(file)?, prefix: None };
        Ok((steps, normaliser))
    }

    fn features(&self, listed: &Map<String, Value>) -> Result<Vec<(String, Feature)>> {
        let url = self.store.url(CONFIG);
        let typed = |(key, feature): (&String, &Value)| {
            let feature: Feature = parse(&url, feature.to_string().as_bytes(), CURE)?;
            let is_sound = match feature.kind {
                Kind::Visual => feature.shape.len() == 3 && feature.shape[0] == 3,
                _ => feature.shape.len() == 1 || ![STATE, ENVIRONMENT, ACTION].contains(&&**key),
            };
            require!(
                is_sound && feature.shape.iter().all(|side| (1..=MAX_COLUMNS).contains(side)),
                "{url} gives {key} the shape {:?}, and lockstep takes only vectors and colour images, of up to {MAX_COLUMNS} a side",
                feature.shape
            );
            Ok((key.clone(), feature))
        };
        listed.iter().map(typed).collect()
    }

    /// With the mean and the deviation of each colour.
    fn images(
        &self,
        cameras: &[(String, Feature)],
        before: &[Step],
        way_in: &Normaliser,
    ) -> Result<(Option<ImageInput>, [[f32; 3]; 2])> {
        let resized = before.iter().find(|step| step.registry_name == RESIZE);
        let resized: Option<[usize; 2]> =
            resized.and_then(|step| serde_json::from_value(step.config["resize_size"].clone()).ok());
        require!(
            resized.iter().flatten().all(|side| (1..=MAX_COLUMNS).contains(side)),
            "the preprocessor of {} has a `resize_size` whose sides are not from 1 to {MAX_COLUMNS}; {CURE}",
            self.store.url("")
        );
        let input = |(key, feature): &(String, Feature)| {
            let scales =
                Vec::from_iter(way_in.ranges(key, Kind::Visual, 3)?.iter().map(|range| range.centre_and_unit()));
            let colours = [[0, 1, 2].map(|at| scales[at].0 as f32), [0, 1, 2].map(|at| scales[at].1 as f32)];
            Ok((resized.unwrap_or([feature.shape[1], feature.shape[2]]), colours))
        };
        let mut inputs = cameras.iter().map(input).collect::<Result<Vec<_>>>()?;
        inputs.dedup();
        require!(
            inputs.len() <= 1,
            "the cameras of {} differ in size or in their statistics, and lockstep's models have one for all; run this model in LeRobot",
            self.store.url("")
        );
        Ok(match inputs.pop() {
            Some((size, colours)) => (Some(ImageInput { cameras: cameras.len(), size, is_tiled: false }), colours),
            None => (None, [IMAGE_MEAN, IMAGE_STD]),
        })
    }

    fn robot(&self, features: Features, cameras: &[(String, Feature)], before: &[Step]) -> Result<Robot> {
        let Features { state, environment, action, .. } = features;
        let places = |key: &'static str, count| (0..count).map(move |at| format!("{key}[{at}]"));
        let state_names = places(STATE, state).chain(places(ENVIRONMENT, environment)).collect();
        let unnamed = Robot::new("unknown", state_names, places(ACTION, action).collect(), ActionKind::Absolute);
        let renames = before.iter().filter_map(|step| step.config["rename_map"].as_object()).flatten();
        let as_sent = |key: &String| renames.clone().find(|(_, to)| *to == key).map_or(key, |(from, _)| from).clone();
        let camera = |(at, (key, feature)): (usize, &(String, Feature))| {
            let size = Some([feature.shape[1], feature.shape[2]]);
            Camera { name: as_sent(key), view: View::ALL.get(at).copied(), size, stored: None }
        };
        let cameras = cameras.iter().enumerate().map(camera).collect();
        let robot = Robot { cameras, rate_hz: UNKNOWN_RATE, environment_columns: environment, ..unnamed };
        Ok(self.json::<Robot>(ROBOT)?.map_or(robot.clone(), |ours| named_like(&robot, &ours)))
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.store.get(name)?.map(|bytes| parse(&self.store.url(name), &bytes, CURE)).transpose()
    }

    fn tensors(&self, name: &str) -> Result<TensorFile> {
        let url = self.store.url(name);
        let mut files = self.files.borrow_mut();
        if !files.contains_key(name) {
            files.insert(name.into(), self.store.get(name)?.ok_or_else(|| invalid!("{url} is missing; {CURE}"))?);
        }
        TensorFile::parse(url, files[name].clone(), CURE)
    }
}

/// LeRobot knows columns by their places alone, so the units of a model of its own take the names and the rate of a
/// robot that has as many. Other units stay as they are.
pub fn with_names_of(robot: &Robot, units: &Units) -> Units {
    let is_unnamed = units.robot.rate_hz == UNKNOWN_RATE;
    Units { robot: if is_unnamed { named_like(&units.robot, robot) } else { units.robot.clone() }, ..units.clone() }
}

fn named_like(unnamed: &Robot, other: &Robot) -> Robot {
    let sizes = |robot: &Robot| (robot.state_names.len(), robot.environment_columns, robot.action_names.len());
    if sizes(unnamed) != sizes(other) {
        return unnamed.clone();
    }
    let Robot { name, state_names, action_names, grippers, rate_hz, pairs, .. } = other.clone();
    let actions = if other.actions == ActionKind::Velocity { other.actions } else { unnamed.actions };
    Robot { name, state_names, action_names, actions, grippers, rate_hz, pairs, ..unnamed.clone() }
}
