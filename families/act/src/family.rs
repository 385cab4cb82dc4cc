//! ACT's presets, and which of its keys follow from the datasets.

use std::sync::Arc;

use lockstep_dataset::Mixture;
use lockstep_policy::family::{Earlier, ModelConfig, OptimizerKey, Problem, check_multiple};
use lockstep_policy::features::Features;
use lockstep_policy::model::Model;
use lockstep_store::Result;
use serde_json::Value;

use crate::config::ActConfig;
use crate::lerobot;
use crate::model::{ActModel, BACKBONE_LR_RATIO};

/// Attention takes time, and on a GPU memory, by the square of this.
const MAX_TOKENS: usize = 16_384;

impl ModelConfig for ActConfig {
    const FAMILY: &str = "act";
    const PRESETS: &[(&str, &str)] =
        &[("act", include_str!("../act.toml")), ("act_tiny", include_str!("../act_tiny.toml"))];
    const FROM_DATA: &[&str] = &["state", "environment", "action", "cameras", "image_size"];
    const OF_TRAINING: &[&str] = &["dropout", "kl_weight", "backbone_weights"];
    const OPTIMIZER_KEYS: &[OptimizerKey] =
        &[OptimizerKey { name: BACKBONE_LR_RATIO, default: 1.0, max: 1e3, is_whole: false }];
    const LEROBOT_TYPE: Option<&str> = Some(lerobot::TYPE);

    fn for_data(self, mixture: &Mixture, earlier: Option<Earlier<Self>>) -> Self {
        let implied = self.with_features(Features::of(mixture));
        match earlier {
            None => implied,
            Some(Earlier { config, is_resume: true }) => {
                let ActConfig { state, environment, action, cameras, image_size, .. } = config;
                ActConfig { state, environment, action, cameras, image_size, ..implied }
            }
            Some(Earlier { config, is_resume: false }) => implied.with_room_for(&config),
        }
    }

    fn build(self) -> Arc<dyn Model> {
        Arc::new(ActModel::new(self))
    }

    fn check(&self) -> Result<(), Problem> {
        check_multiple(("model.dim", self.dim), ("model.heads", self.heads))?;
        let refuse = |key, problem: String| Err((key, problem));
        if self.cameras > 0 && !self.dim.is_multiple_of(4) {
            let dim = self.dim;
            return refuse("model.dim", format!("is {dim}, but positions in an image need a multiple of 4"));
        }
        if self.encoder_tokens() > MAX_TOKENS {
            let (images, tokens) = (self.images_per_sample(), self.encoder_tokens());
            let problem = format!("makes {tokens} tokens of {images} images, and the most is {MAX_TOKENS}; lower it");
            return refuse("model.image_size", problem);
        }
        Ok(())
    }

    fn from_lerobot(config: &Value, features: Features) -> Result<Self> {
        lerobot::read_config(config, features)
    }
}

impl ActConfig {
    /// With the columns and the cameras of `features`.
    pub(crate) fn with_features(self, Features { state, environment, action, images, .. }: Features) -> Self {
        let cameras = images.map_or(0, |images| images.cameras);
        let image_size = images.map_or(self.image_size, |images| images.size);
        Self { state, environment, action, cameras, image_size, ..self }
    }

    /// With the inputs and outputs of trained weights, and no more beside them than its own need.
    fn with_room_for(self, trained: &Self) -> Self {
        // The environment's columns follow the state's, and would change places if that grew.
        let state = if trained.environment > 0 { trained.state } else { trained.state.max(self.state) };
        Self {
            state,
            environment: trained.environment.max((self.state + self.environment).saturating_sub(state)),
            action: trained.action.max(self.action),
            cameras: trained.cameras.max(self.cameras),
            image_size: if trained.cameras > 0 { trained.image_size } else { self.image_size },
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use validator::Validate;

    use super::*;

    #[test]
    fn fine_tuning_keeps_the_trained_sizes_and_adds_what_the_data_needs() {
        let sized = |[state, environment, action, cameras, side]: [usize; 5]| ActConfig {
            state,
            environment,
            action,
            cameras,
            image_size: [side; 2],
            ..ActConfig::default()
        };
        for (data, trained, expected) in [
            ([3, 0, 2, 1, 96], [7, 0, 6, 2, 64], [7, 0, 6, 2, 64]),
            ([9, 2, 8, 1, 96], [7, 0, 6, 0, 64], [9, 2, 8, 1, 96]),
            ([9, 2, 6, 3, 96], [7, 2, 6, 2, 64], [7, 4, 6, 3, 64]),
        ] {
            assert_eq!(sized(data).with_room_for(&sized(trained)), sized(expected));
        }
    }

    #[test]
    fn keys_that_do_not_go_together_are_named() {
        let seeing = || ActConfig { cameras: 1, ..ActConfig::default() };
        assert_eq!(seeing().check(), Ok(()));
        for (config, key) in [
            (ActConfig { heads: 7, ..seeing() }, "model.dim"),
            (ActConfig { dim: 6, heads: 1, ..seeing() }, "model.dim"),
            (ActConfig { image_size: [2048; 2], cameras: 4, ..seeing() }, "model.image_size"),
        ] {
            assert_eq!(config.check().unwrap_err().0, key);
        }
        for (config, key) in [
            (ActConfig { image_size: [0, 8], ..seeing() }, "image_size"),
            (ActConfig { image_mean: [f32::NAN; 3], ..seeing() }, "image_mean"),
            (ActConfig { image_std: [1.0, 0.0, 1.0], ..seeing() }, "image_std"),
        ] {
            assert_eq!(Vec::from_iter(config.validate().unwrap_err().errors().keys()), [key]);
        }
    }
}
