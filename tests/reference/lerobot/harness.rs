//! Compares a family with what LeRobot computed. `oracle.py` wrote the vectors, and has the same formulas.
//!
//! A family's test includes this file with `#[path]`, and calls [`check`] for each of its cases.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device};
use lockstep_dataset::{ImageInput, Random, Sample};
use lockstep_nn::{GradientSink, Parameter, Weights, flat, values};
use lockstep_policy::convertible::Convertible;
use lockstep_policy::family::ModelConfig;
use lockstep_policy::features::Features;
use lockstep_policy::model::{MicroBatch, Model, Report};
use safetensors::SafeTensors;
use serde_json::Value;

/// Of the largest entry.
const TOLERANCE: f32 = 1e-4;
/// A gradient below this share of the model's largest is zero but for rounding, such as that of a key's bias.
const VANISHING: f32 = 1e-6;
const ENTRIES: usize = 128;
const PROJECTIONS: usize = 4;

/// What LeRobot was given, and what it computed.
pub struct Case {
    name: String,
    description: Value,
    tensors: Vec<u8>,
}

/// Builds the model from LeRobot's config, and compares its tensors' names and shapes, its losses, every gradient and
/// its actions.
pub fn check<C: ModelConfig>(name: &str) {
    let case = Case::open(name);
    let model = C::from_lerobot(case.config(), case.features()).unwrap().build();
    let convertible = model.lerobot().expect("the model converts");
    case.check_conversion(model.parameters(), convertible);
    let names = Vec::from_iter(model.parameters().iter().map(|parameter| convertible.tensor_name(&parameter.name)));
    let masters = model.parameters().iter().zip(&names).map(|(of, name)| flat(drawn(name, of), &Device::flex()));
    let weights = Weights::new(model.parameters(), masters.collect(), DType::F32);
    case.check_training(&*model, &weights, &names);
    case.check_actions(&*model, &weights);
}

fn drawn(name: &str, parameter: &Parameter) -> Vec<f32> {
    let (middle, spread) = match &parameter.shape[1..] {
        [] if name.ends_with("weight") || name.ends_with("running_var") => (1.0, 0.25),
        [] => (0.0, 0.25),
        inputs => (0.0, (3.0 / inputs.iter().product::<usize>() as f64).sqrt() as f32),
    };
    let mut random = Random::new(0, 0, 0, name);
    (0..parameter.elements()).map(|_| middle + spread * (2.0 * random.uniform() - 1.0)).collect()
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

fn summary(gradient: &[f32]) -> Vec<f32> {
    let mut random = Random::new(0, 0, 0, "signs");
    let mut sums = [0.0; PROJECTIONS];
    for &value in gradient {
        let bits = (random.uniform() * (1 << 24) as f32) as i32;
        (0..PROJECTIONS).for_each(|bit| sums[bit] += f64::from(value) * f64::from(2 * (bits >> bit & 1) - 1));
    }
    let entries = gradient.iter().copied().step_by(gradient.len().div_ceil(ENTRIES) | 1);
    let projections = sums.map(|sum| (sum / (gradient.len() as f64).sqrt()) as f32);
    [largest(gradient)].into_iter().chain(entries).chain(projections).collect()
}

impl Case {
    /// Reads a case's two files.
    pub fn open(name: &str) -> Case {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/reference/lerobot/vectors");
        let read = |ending: &str| std::fs::read(format!("{folder}/{name}.{ending}")).unwrap();
        Case {
            name: name.into(),
            description: serde_json::from_slice(&read("json")).unwrap(),
            tensors: read("safetensors"),
        }
    }

    /// LeRobot's `config.json`.
    pub fn config(&self) -> &Value {
        &self.description["config"]
    }

    /// The sizes of the inputs and outputs.
    pub fn features(&self) -> Features {
        let features = &self.description["features"];
        let count = |key: &str| features[key].as_u64().unwrap() as usize;
        let size = serde_json::from_value(features["size"].clone()).unwrap();
        Features {
            state: count("state"),
            environment: count("environment"),
            action: count("action"),
            images: (count("cameras") > 0).then(|| ImageInput { cameras: count("cameras"), size, is_tiled: false }),
            image_mean: [0.485, 0.456, 0.406],
            image_std: [0.229, 0.224, 0.225],
        }
    }

    fn bytes(&self, name: &str) -> Option<&[u8]> {
        Some(SafeTensors::deserialize(&self.tensors).unwrap().tensor(name).ok()?.data())
    }

    fn values(&self, name: &str) -> Option<Vec<f32>> {
        Some(self.bytes(name)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }

    /// The inputs, with rows of `width` columns.
    pub fn samples(&self, width: usize) -> Vec<Sample> {
        let Features { state, environment, action, .. } = self.features();
        let [states, targets, real_rows] = ["state", "target", "real_rows"].map(|name| self.values(name).unwrap());
        let images = self.bytes("images").unwrap();
        let padded = |rows: &[f32], columns: usize| {
            Vec::from_iter(rows.chunks(columns).flat_map(|row| [row, &vec![0.0; width - columns]].concat()))
        };
        let sample = |slot: usize| {
            let own = |all: usize| slot * all / real_rows.len()..(slot + 1) * all / real_rows.len();
            let actions = padded(&targets[own(targets.len())], action);
            Sample {
                state: padded(&states[own(states.len())], state + environment),
                target: [&actions[..], &vec![0.0; actions.len()]].concat(),
                images: images[own(images.len())].into(),
                state_mask: padded(&vec![1.0; state + environment], state + environment),
                action_mask: padded(&vec![1.0; action], action),
                real_blocks: 1,
                real_rows: real_rows[slot] as usize,
                ..Sample::default()
            }
        };
        (0..real_rows.len()).map(sample).collect()
    }

    #[track_caller]
    fn assert_close(&self, what: &str, ours: &[f32], theirs: &[f32], allowed: f32) {
        assert_eq!(ours.len(), theirs.len(), "{}: {what}", self.name);
        for (at, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
            assert!(
                (ours - theirs).abs() <= allowed,
                "{}: {what}[{at}] is {ours}, not {theirs} ± {allowed}",
                self.name
            );
        }
    }

    #[track_caller]
    fn assert_agrees(&self, what: &str, ours: &[f32], theirs: &[f32]) {
        self.assert_close(what, ours, theirs, TOLERANCE * largest(theirs));
    }

    fn check_conversion(&self, parameters: &[Parameter], convertible: &dyn Convertible) {
        let mut shapes =
            BTreeMap::from_iter(parameters.iter().map(|of| (convertible.tensor_name(&of.name), of.shape.clone())));
        for (name, shape, values) in convertible.buffers() {
            self.assert_agrees(&name, &values, &self.values(&format!("buffer.{name}")).expect(&name));
            shapes.insert(name, shape);
        }
        let theirs: BTreeMap<String, Vec<usize>> = serde_json::from_value(self.description["shapes"].clone()).unwrap();
        for name in shapes.keys().chain(theirs.keys()) {
            assert_eq!(shapes.get(name), theirs.get(name), "{}: the shape of {name}", self.name);
        }
        for (key, value) in convertible.config() {
            assert_eq!(Some(&value), self.config().get(&key), "{}: the key {key}", self.name);
        }
    }

    fn check_training(&self, model: &dyn Model, weights: &Weights, names: &[String]) {
        let samples = self.samples(model.sampling().width);
        let batch =
            model.batch(MicroBatch { samples: &samples, seed: 0, step: 1, first_slot: 0 }).upload(&Device::flex());
        let arrived = Arc::new(Mutex::new(BTreeMap::new()));
        let list = arrived.clone();
        let sink: GradientSink = Arc::new(move |index, gradient| {
            assert!(list.lock().unwrap().insert(index, summary(&values(gradient))).is_none(), "{index} came twice");
        });
        let scale = 1.0 / samples.len() as f64;
        let stages = 0..model.stages(DType::F32).len();
        let losses =
            values(Report::sum(stages.map(|stage| model.backward(stage, weights, &batch, scale, &sink))).losses);

        let theirs = self.values("losses").unwrap();
        let keys = model.loss_keys();
        for (term, key) in keys.iter().enumerate() {
            let column = |all: &[f32]| Vec::from_iter(all[term..].iter().copied().step_by(keys.len()));
            self.assert_agrees(key, &column(&losses), &column(&theirs));
        }

        let arrived = arrived.lock().unwrap();
        let gradients = Vec::from_iter(names.iter().map(|name| self.values(&format!("grad.{name}"))));
        let floor = VANISHING * gradients.iter().flatten().map(|summary| summary[0]).fold(0.0, f32::max);
        for (index, (name, theirs)) in names.iter().zip(gradients).enumerate() {
            assert_eq!(arrived.contains_key(&index), theirs.is_some(), "{}: whether {name} learns", self.name);
            let Some(theirs) = theirs else { continue };
            let allowed = if theirs[0] < floor { floor } else { TOLERANCE * theirs[0] };
            self.assert_close(&format!("the gradient of {name}"), &arrived[&index], &theirs, allowed);
        }
    }

    fn check_actions(&self, model: &dyn Model, weights: &Weights) {
        let actor = model.actor().expect("the model acts");
        let width = actor.signature().width;
        let samples = self.samples(width);
        let noise = (0..samples.len()).flat_map(|slot| {
            let mut random = Random::new(0, 0, slot as u64, "noise");
            (0..actor.noise_length()).map(move |_| random.normal())
        });
        let rows = actor.act(weights, &samples, noise.collect());
        let ours = Vec::from_iter(rows.chunks(width).flat_map(|row| &row[..self.features().action]).copied());
        self.assert_agrees("actions", &ours, &self.values("actions").unwrap());
    }
}
