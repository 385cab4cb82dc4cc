//! What turns a robot's readings into a model's inputs, and the model's outputs into its actions.

use serde::{Deserialize, Serialize};

use crate::{Dataset, Encoder, Robot, Statistics, TextEncoding};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Units {
    pub robot: Robot,
    pub statistics: Statistics,
    pub encoder: Encoder,
    pub text_encoder: Option<TextEncoding>,
}

impl Dataset {
    pub fn units(&self) -> Units {
        Units {
            robot: self.robot().clone(),
            statistics: self.statistics().clone(),
            encoder: self.encoder().clone(),
            text_encoder: self.text_encoding().cloned(),
        }
    }
}

impl Units {
    /// From predicted rows of `width` values to the robot's actions, given its state at their anchor. Training's
    /// targets are clipped to the quantiles, and so are these.
    pub fn actions(&self, state: &[f32], predicted: &[f32], width: usize) -> Vec<f32> {
        let real = predicted.chunks_exact(width).flat_map(|row| &row[..self.robot.action_names.len()]);
        let mut rows: Vec<f32> = real.map(|value| value.clamp(-1.0, 1.0)).collect();
        self.statistics.action.denormalise(&mut rows);
        self.robot.targets_to_actions(state, &mut rows);
        rows
    }
}
