//! `export --format lerobot`.

use lockstep_dataset::names::short_name;
use lockstep_dataset::{ActionKind, Scale, Units};
use lockstep_store::{Result, Store, require};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::files::*;
use super::normalisation::{EPS, add_statistics};
use crate::export::Export;
use crate::export::folder::Tensors;
use crate::family::family_name;
use crate::features::Features;

const OWN_FORMAT: &str = "leave out --format";

/// Writes a folder that LeRobot's `from_pretrained` and `make_pre_post_processors` load. Its config comes last.
pub fn write(export: &Export, store: &Store) -> Result<()> {
    let Export { about, model, .. } = export;
    let family = family_name(&about.model);
    let convertible = model.lerobot().ok_or_else(|| {
        lockstep_store::invalid!("LeRobot has no model like this one of the family {family}; {OWN_FORMAT}")
    })?;
    let features = convertible.features();
    let cameras = check_robot(&about.units, features)?;
    require!(store.list("")?.is_empty(), "{} is not empty; give --out a new folder, or delete that one", store.url(""));

    let mut weights = Tensors::default();
    for (parameter, values) in export.finite_weights()? {
        weights.add(&convertible.tensor_name(&parameter.name), &parameter.shape, values);
    }
    convertible.buffers().into_iter().for_each(|(name, shape, values)| weights.add(&name, &shape, values));
    store.put(WEIGHTS, weights.serialise())?;

    let mode = if model.scale() == Scale::Extremes { Mode::MinMax } else { Mode::MeanStd };
    let modes = [("VISUAL", Mode::MeanStd), ("STATE", mode), ("ENV", mode), ("ACTION", mode)];
    let config = Config {
        policy_type: String::new(),
        input_features: inputs(features, &cameras),
        output_features: Map::from_iter([feature(ACTION, Kind::Action, &[features.action])]),
        normalization_mapping: modes.map(|(kind, mode)| (kind.into(), mode)).into(),
    };
    let scaling = convertible.scaling_keys();
    let resize = features.images.map(|images| images.size).filter(|_| scaling.is_empty());
    write_processors(store, &config, &about.units, features, &cameras, resize)?;
    put_json(store, ROBOT, &about.units.robot)?;
    let mut keys = json!(config).as_object().cloned().unwrap_or_default();
    keys.extend(convertible.config().into_iter().chain(scaling));
    // Its default is to upload the model at the end of any further training.
    keys.insert("push_to_hub".into(), false.into());
    // Else it would put the model on any GPU, and the processors its inputs on the CPU.
    keys.insert("device".into(), "cpu".into());
    put_json(store, CONFIG, &keys)
}

/// LeRobot gives a model a robot's columns as they are, in their order. Returns its key for each of the model's cameras.
fn check_robot(units: &Units, features: Features) -> Result<Vec<String>> {
    let robot = &units.robot;
    require!(
        matches!(robot.actions, ActionKind::Absolute | ActionKind::Velocity),
        "the policy predicts actions relative to the state, and LeRobot would take them for absolute ones; \
         {OWN_FORMAT}, or import with --actions absolute and train again"
    );
    let angles = robot.state_angles.iter().map(|angle| &*robot.state_names[angle.column]);
    let angles =
        Vec::from_iter(angles.chain(robot.action_angles.iter().map(|angle| &*robot.action_names[angle.column])));
    require!(
        angles.is_empty(),
        "the policy has learnt {} on the circle, which LeRobot cannot do; {OWN_FORMAT}",
        angles.join(", ")
    );
    let slots = units.slots();
    let count = features.images.map_or(0, |images| images.cameras);
    let cameras = Vec::from_iter(units.camera_names().into_iter().take(count).flatten());
    require!(
        slots.state.into_iter().eq(0..features.state + features.environment)
            && slots.action.into_iter().eq(0..features.action)
            && (cameras.len(), robot.environment_columns) == (count, features.environment),
        "the model also has the columns or cameras of another robot, or has them in another order than {:?}, \
         which LeRobot cannot express; {OWN_FORMAT}",
        robot.name
    );
    let key = |name: String| {
        if name.starts_with("observation.") { name } else { format!("observation.images.{}", short_name(&name)) }
    };
    Ok(cameras.into_iter().map(key).collect())
}

fn feature(key: &str, kind: Kind, shape: &[usize]) -> (String, Value) {
    (key.into(), json!(Feature { kind, shape: shape.into() }))
}

fn inputs(features: Features, cameras: &[String]) -> Map<String, Value> {
    let states = [(STATE, Kind::State, features.state), (ENVIRONMENT, Kind::Env, features.environment)];
    let states =
        states.into_iter().filter(|state| state.2 > 0).map(|(key, kind, columns)| feature(key, kind, &[columns]));
    let [height, width] = features.images.map_or([0; 2], |images| images.size);
    states.chain(cameras.iter().map(|key| feature(key, Kind::Visual, &[3, height, width]))).collect()
}

fn write_processors(
    store: &Store,
    config: &Config,
    units: &Units,
    features: Features,
    cameras: &[String],
    resize: Option<[usize; 2]>,
) -> Result<()> {
    let (mut way_in, mut way_out) = (Tensors::default(), Tensors::default());
    let (state, environment) = units.statistics.state.ranges.split_at(features.state);
    let action = &units.statistics.action.ranges[..];
    for (key, ranges) in [(STATE, state), (ENVIRONMENT, environment), (ACTION, action)] {
        if !ranges.is_empty() {
            add_statistics(&mut way_in, key, ranges, false);
        }
    }
    for key in cameras {
        way_in.add(&format!("{key}.mean"), &[3, 1, 1], features.image_mean.to_vec());
        way_in.add(&format!("{key}.std"), &[3, 1, 1], features.image_std.to_vec());
    }
    add_statistics(&mut way_out, ACTION, action, true);

    let step = |name: &str, config| Step { registry_name: name.into(), config, state_file: None };
    let to_cpu = || step(TO_DEVICE, json!({ "device": "cpu", "float_dtype": null }));
    let scaling = |name: &str, features: &Map<String, Value>, tensors: Tensors| {
        let file = format!("{name}.safetensors");
        store.put(&file, tensors.serialise())?;
        let config = json!({ "eps": EPS, "features": features, "norm_map": config.normalization_mapping });
        Result::Ok(Step { state_file: Some(file), ..step(name, config) })
    };
    let mut before = vec![step(RENAME, json!({ "rename_map": {} })), step(TO_BATCH, json!({})), to_cpu()];
    // A robot's frames are larger than those that the model has learnt from.
    before.extend(resize.map(|size| step(RESIZE, json!({ "resize_size": size }))));
    let all = Map::from_iter(config.input_features.clone().into_iter().chain(config.output_features.clone()));
    before.push(scaling(NORMALISE, &all, way_in)?);
    let after = vec![scaling(DENORMALISE, &config.output_features, way_out)?, to_cpu()];
    [(PREPROCESSOR, before), (POSTPROCESSOR, after)]
        .into_iter()
        .try_for_each(|(name, steps)| put_json(store, &format!("{name}.json"), &Pipeline { name: name.into(), steps }))
}

fn put_json(store: &Store, name: &str, content: &impl Serialize) -> Result<()> {
    store.put(name, format!("{:#}\n", json!(content)).into())
}
