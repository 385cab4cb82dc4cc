//! LeRobot's names for the keys and the tensors.

use lockstep_encoders::resnet::{self, ResNet18};
use lockstep_nn::conv::keypoint_grid;
use lockstep_policy::convertible::Convertible;
use lockstep_policy::family::ModelConfig;
use lockstep_policy::features::Features;
use lockstep_policy::model::Model;
use lockstep_store::{Error, Result, require};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use validator::Validate;

use crate::config::{BackboneNorm, BetaSchedule, DiffusionConfig, NO_SIZE, Sampler};
use crate::model::DiffusionModel;
use crate::network::{BACKBONE, encoder_names};

pub const TYPE: &str = "diffusion";
const RESNET: &str = "resnet18";
/// LeRobot keeps ResNet-18's children in a list, in which the ReLU and the pooling are 2 and 3.
const CHILDREN: [(&str, usize); 6] =
    [("conv1", 0), ("bn1", 1), ("layer1", 4), ("layer2", 5), ("layer3", 6), ("layer4", 7)];

impl Convertible for DiffusionModel {
    fn features(&self) -> Features {
        self.config.features()
    }

    fn config(&self) -> Map<String, Value> {
        let config = &self.config;
        let is_resized = config.resize != NO_SIZE;
        let is_cropped = config.cropped_size() != config.resized_size();
        let keys = [
            ("type", json!(TYPE)),
            ("n_obs_steps", json!(config.history)),
            ("horizon", json!(config.length())),
            ("n_action_steps", json!(config.horizon)),
            ("vision_backbone", json!(RESNET)),
            ("resize_shape", json!(is_resized.then_some(config.resize))),
            // LeRobot heeds a ratio only after a resize.
            ("crop_ratio", json!(if is_resized { config.crop_ratio } else { 1.0 })),
            ("crop_shape", json!((config.cameras > 0 && is_cropped).then(|| config.cropped_size()))),
            ("crop_is_random", json!(config.random_crop)),
            // Otherwise it would download weights, only to replace them.
            ("pretrained_backbone_weights", Value::Null),
            ("use_group_norm", json!(config.backbone_norm == BackboneNorm::Group)),
            ("spatial_softmax_num_keypoints", json!(config.keypoints)),
            ("use_separate_rgb_encoder_per_camera", json!(config.encoder_per_camera)),
            ("down_dims", json!(config.channels)),
            ("kernel_size", json!(config.kernel)),
            ("n_groups", json!(config.groups)),
            ("diffusion_step_embed_dim", json!(config.step_dim)),
            ("use_film_scale_modulation", json!(config.film_scale)),
            ("noise_scheduler_type", json!(if config.sampler == Sampler::Ddpm { "DDPM" } else { "DDIM" })),
            ("num_train_timesteps", json!(config.timesteps)),
            ("beta_schedule", schedule_name(config.beta_schedule)),
            ("beta_start", json!(config.beta_start)),
            ("beta_end", json!(config.beta_end)),
            ("prediction_type", json!(config.prediction)),
            ("clip_sample", json!(config.clip)),
            ("clip_sample_range", json!(config.clip_range)),
            ("num_inference_steps", json!((config.sampler_steps > 0).then_some(config.sampler_steps))),
            ("do_mask_loss_for_padding", json!(config.mask_padding)),
        ];
        keys.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }

    /// After a resize, LeRobot takes a crop only as a ratio.
    fn scaling_keys(&self) -> Map<String, Value> {
        let config = &self.config;
        let keys = [("resize_shape", json!(config.resized_size())), ("crop_ratio", json!(config.crop_ratio))];
        let can_scale = config.cameras > 0 && config.crop_size == NO_SIZE;
        keys.into_iter().filter(|_| can_scale).map(|(key, value)| (key.into(), value)).collect()
    }

    fn tensor_name(&self, parameter: &str) -> String {
        let rename = |name: String, (child, place): &(&str, usize)| {
            name.replacen(&format!(".{BACKBONE}.{child}."), &format!(".{BACKBONE}.{place}."), 1)
        };
        CHILDREN.iter().fold(format!("diffusion.{parameter}"), rename)
    }

    fn buffers(&self) -> Vec<(String, Vec<usize>, Vec<f32>)> {
        let [height, width] = ResNet18::map_size(self.config.cropped_size());
        let grids = encoder_names(&self.config).into_iter().map(|encoder| {
            (
                self.tensor_name(&format!("{encoder}.pool.pos_grid")),
                vec![height * width, 2],
                keypoint_grid([height, width]),
            )
        });
        let norms = self.parameters().iter().filter_map(|parameter| parameter.name.strip_suffix(".running_mean"));
        let counts =
            norms.map(|norm| (self.tensor_name(&format!("{norm}.num_batches_tracked")), Vec::new(), vec![0.0]));
        grids.chain(counts).collect()
    }
}

fn schedule_name(schedule: BetaSchedule) -> Value {
    if schedule == BetaSchedule::Cosine { json!("squaredcos_cap_v2") } else { json!(schedule) }
}

/// The config of a policy that LeRobot saved. A key that is missing has the value from before there was such a key.
pub fn read(theirs: &Value, features: Features) -> Result<DiffusionConfig> {
    let backbone: String = needed(theirs, "vision_backbone")?;
    require!(
        backbone == RESNET || features.images.is_none(),
        "its `vision_backbone` is {backbone:?}, and only {RESNET:?} can be computed"
    );
    let resize: Option<[usize; 2]> = optional(theirs, "resize_shape")?;
    let is_pretrained = optional::<String>(theirs, "pretrained_backbone_weights")?.is_some();
    let has_groups: bool = needed(theirs, "use_group_norm")?;
    let config = DiffusionConfig {
        horizon: needed(theirs, "n_action_steps")?,
        history: needed(theirs, "n_obs_steps")?,
        trajectory: needed(theirs, "horizon")?,
        resize: resize.unwrap_or(NO_SIZE),
        crop_ratio: optional(theirs, "crop_ratio")?.filter(|_| resize.is_some()).unwrap_or(1.0),
        crop_size: optional(theirs, "crop_shape")?.filter(|_| resize.is_none()).unwrap_or(NO_SIZE),
        random_crop: needed(theirs, "crop_is_random")?,
        backbone_weights: if is_pretrained && !has_groups { resnet::PUBLISHED.into() } else { String::new() },
        backbone_norm: if has_groups { BackboneNorm::Group } else { BackboneNorm::Frozen },
        encoder_per_camera: optional(theirs, "use_separate_rgb_encoder_per_camera")?.unwrap_or(false),
        keypoints: needed(theirs, "spatial_softmax_num_keypoints")?,
        channels: needed(theirs, "down_dims")?,
        kernel: needed(theirs, "kernel_size")?,
        groups: needed(theirs, "n_groups")?,
        step_dim: needed(theirs, "diffusion_step_embed_dim")?,
        film_scale: needed(theirs, "use_film_scale_modulation")?,
        timesteps: needed(theirs, "num_train_timesteps")?,
        beta_schedule: needed(theirs, "beta_schedule")?,
        beta_start: needed(theirs, "beta_start")?,
        beta_end: needed(theirs, "beta_end")?,
        prediction: needed(theirs, "prediction_type")?,
        mask_padding: optional(theirs, "do_mask_loss_for_padding")?.unwrap_or(false),
        sampler: optional(theirs, "noise_scheduler_type")?.unwrap_or(Sampler::Ddpm),
        sampler_steps: optional(theirs, "num_inference_steps")?.unwrap_or(0),
        clip: needed(theirs, "clip_sample")?,
        clip_range: needed(theirs, "clip_sample_range")?,
        ..DiffusionConfig::default().with_features(features)
    };
    if let Some(key) = config.validate().err().and_then(|errors| errors.errors().keys().min().cloned()) {
        return Err(Error::Invalid(format!(
            "it needs `model.{key}` = {}, which is out of range",
            json!(config)[&*key]
        )));
    }
    config.check().map_err(|(key, problem)| Error::Invalid(format!("as a config of ours, its `{key}` {problem}")))?;
    require!(
        config.length() == config.trajectory,
        "its `horizon` is {}, but its `n_action_steps`, `n_obs_steps` and `down_dims` need {}",
        config.trajectory,
        config.length()
    );
    Ok(config)
}

fn optional<T: DeserializeOwned>(config: &Value, key: &str) -> Result<Option<T>> {
    let refused = |error| Error::Invalid(format!("its `{key}` is {}, which cannot be computed: {error}", config[key]));
    serde_json::from_value(config[key].clone()).map_err(refused)
}

fn needed<T: DeserializeOwned>(config: &Value, key: &str) -> Result<T> {
    optional(config, key)?.ok_or_else(|| Error::Invalid(format!("it has no `{key}`")))
}
