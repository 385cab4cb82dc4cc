//! What a model implements so that its policies go both ways with LeRobot.

use serde_json::{Map, Value};

use crate::features::Features;

/// A model that LeRobot has too.
pub trait Convertible {
    /// What it reads and predicts.
    fn features(&self) -> Features;

    /// The keys of LeRobot's `config.json`, with `type`, but without the features and their normalisation.
    fn config(&self) -> Map<String, Value>;

    /// Keys with which LeRobot's model scales frames of any size itself. Without them a processor does, on which LeRobot's
    /// trainer fails if frames have an axis of time.
    fn scaling_keys(&self) -> Map<String, Value> {
        Map::new()
    }

    /// A parameter's name in LeRobot's `model.safetensors`, where it has the same shape.
    fn tensor_name(&self, parameter: &str) -> String;

    /// The name, the shape and the values of each tensor there that is no parameter here.
    fn buffers(&self) -> Vec<(String, Vec<usize>, Vec<f32>)>;
}
