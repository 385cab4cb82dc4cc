//! The `model.*` keys, and the sizes that follow from them.

use lockstep_dataset::{ImageInput, MAX_HISTORY, MAX_HORIZON};
use lockstep_encoders::resnet;
use lockstep_policy::features::{Features, MAX_SIDE, check_image_mean, check_image_std};
use serde::{Deserialize, Serialize};
use validator::Validate;

/// A size that is not given.
pub(crate) const NO_SIZE: [usize; 2] = [0, 0];
const MAX_COLUMNS: usize = 4096;
const MAX_TIMESTEPS: usize = 1000;

/// The `model.*` keys. The defaults are LeRobot's. A size is a height and a width, or `[0, 0]` for none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
#[serde(default, deny_unknown_fields)]
pub struct DiffusionConfig {
    /// Rows in a chunk, of which the first is the action for now.
    #[validate(range(min = 1, max = MAX_HORIZON))]
    pub horizon: usize,
    /// Observations that a chunk is made from, the newest included.
    #[validate(range(min = 1, max = MAX_HISTORY))]
    pub history: usize,
    /// The fewest rows that the U-Net denoises, from the oldest observation on. See [`DiffusionConfig::length`].
    #[validate(range(min = 1, max = MAX_HORIZON))]
    pub trajectory: usize,

    /// The columns of the robot's own state.
    #[validate(range(max = MAX_COLUMNS))]
    pub state: usize,
    /// The columns of the environment's state.
    #[validate(range(max = MAX_COLUMNS))]
    pub environment: usize,
    /// The columns of an action.
    #[validate(range(min = 1, max = MAX_COLUMNS))]
    pub action: usize,
    /// The number of cameras.
    #[validate(range(max = 32))]
    pub cameras: usize,

    /// The size at which the loader and the server give it the images.
    pub image_size: [usize; 2],
    /// Where `image_size` follows from the data, its longer side is at most this.
    #[validate(range(min = 1, max = MAX_SIDE))]
    pub max_image_side: usize,
    /// What is subtracted from each colour, on a scale from 0 to 1.
    #[validate(custom(function = check_image_mean))]
    pub image_mean: [f32; 3],
    /// What each colour is then divided by.
    #[validate(custom(function = check_image_std))]
    pub image_std: [f32; 3],
    /// The size to which the model itself resizes the images, as torchvision would.
    pub resize: [usize; 2],
    /// The share of each side that the crop keeps after that.
    #[validate(range(min = 0.1, max = 1.0))]
    pub crop_ratio: f64,
    /// The crop's size, in place of `resize` and `crop_ratio`.
    pub crop_size: [usize; 2],
    /// Whether training places the crop at random. Otherwise it is always centred.
    pub random_crop: bool,

    /// ResNet-18's first weights: `hf://OWNER/NAME`, a folder, or "" for random ones.
    pub backbone_weights: String,
    /// ResNet-18's norms.
    pub backbone_norm: BackboneNorm,
    /// Whether each camera has an encoder of its own.
    pub encoder_per_camera: bool,
    /// The points that the spatial softmax finds in an image.
    #[validate(range(min = 1, max = 512))]
    pub keypoints: usize,

    /// The channels at each level of the U-Net. Each level has half the rows of the one before.
    pub channels: Vec<usize>,
    /// The length of the U-Net's kernels, which is odd.
    #[validate(range(min = 1, max = 15))]
    pub kernel: usize,
    /// The groups of the U-Net's norms, but for the last.
    #[validate(range(min = 1, max = 1024))]
    pub groups: usize,
    /// The width of a timestep's embedding.
    #[validate(range(min = 4, max = 4096))]
    pub step_dim: usize,
    /// Whether FiLM scales each channel as well as shifting it.
    pub film_scale: bool,

    /// The number of noise levels in training.
    #[validate(range(min = 2, max = MAX_TIMESTEPS))]
    pub timesteps: usize,
    /// How the noise grows with the timestep.
    pub beta_schedule: BetaSchedule,
    /// The first timestep's beta, unless the schedule is the cosine.
    #[validate(range(min = 1e-6, max = 0.999))]
    pub beta_start: f64,
    /// The last timestep's beta, unless the schedule is the cosine.
    #[validate(range(min = 1e-6, max = 0.999))]
    pub beta_end: f64,
    /// What the U-Net predicts.
    pub prediction: Prediction,
    /// Whether the loss leaves out the rows that lie outside the episode.
    pub mask_padding: bool,

    /// How the noise is undone.
    pub sampler: Sampler,
    /// The sampler's steps, or 0 for one at every timestep.
    #[validate(range(max = MAX_TIMESTEPS))]
    pub sampler_steps: usize,
    /// Whether each of the sampler's estimates of the actions is clipped.
    pub clip: bool,
    /// How far from 0 they may then lie. It follows from the data, so that every demonstrated action is within it.
    #[validate(range(min = 1e-3))]
    pub clip_range: f64,
}

/// The norms of the image encoder.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackboneNorm {
    /// Batch norm with fixed statistics, for pretrained weights.
    Frozen,
    /// GroupNorm, for training from random weights, as in the paper.
    Group,
}

/// How the variance that each timestep adds grows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BetaSchedule {
    /// So that the signal falls as a squared cosine (Nichol and Dhariwal, arXiv 2102.09672).
    #[serde(alias = "squaredcos_cap_v2")]
    Cosine,
    /// In a straight line.
    Linear,
    /// So that its root goes in a straight line.
    ScaledLinear,
    /// Along a sigmoid.
    Sigmoid,
}

/// What the U-Net predicts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prediction {
    /// The noise.
    Epsilon,
    /// The clean actions.
    Sample,
}

/// How noise becomes actions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sampler {
    /// With fresh noise at each step.
    #[serde(alias = "DDPM")]
    Ddpm,
    /// Without, which suits fewer steps.
    #[serde(alias = "DDIM")]
    Ddim,
}

impl Default for DiffusionConfig {
    fn default() -> Self {
        Self {
            horizon: 32,
            history: 2,
            trajectory: 64,
            state: 1,
            environment: 0,
            action: 1,
            cameras: 0,
            image_size: NO_SIZE,
            max_image_side: MAX_SIDE,
            image_mean: resnet::MEAN,
            image_std: resnet::STD,
            resize: NO_SIZE,
            crop_ratio: 1.0,
            crop_size: NO_SIZE,
            random_crop: true,
            backbone_weights: resnet::PUBLISHED.into(),
            backbone_norm: BackboneNorm::Frozen,
            encoder_per_camera: true,
            keypoints: 32,
            channels: vec![512, 1024, 2048],
            kernel: 5,
            groups: 8,
            step_dim: 128,
            film_scale: true,
            timesteps: 100,
            beta_schedule: BetaSchedule::Cosine,
            beta_start: 1e-4,
            beta_end: 0.02,
            prediction: Prediction::Epsilon,
            mask_padding: false,
            sampler: Sampler::Ddpm,
            sampler_steps: 0,
            clip: true,
            clip_range: 1.0,
        }
    }
}

impl DiffusionConfig {
    /// The rows that the U-Net denoises: `trajectory`, or more if the chunk would not fit, rounded up so that every
    /// level can halve them.
    pub fn length(&self) -> usize {
        self.trajectory.max(self.lead() + self.horizon).next_multiple_of(1 << self.channels.len())
    }

    /// The rows of a trajectory that lie before now.
    pub(crate) fn lead(&self) -> usize {
        self.history - 1
    }

    /// The number of the sampler's steps.
    pub(crate) fn steps(&self) -> usize {
        if self.sampler_steps == 0 { self.timesteps } else { self.sampler_steps }
    }

    pub(crate) fn input_dim(&self) -> usize {
        self.state + self.environment
    }

    /// The columns to which a sample's states and actions are padded.
    pub(crate) fn width(&self) -> usize {
        self.input_dim().max(self.action)
    }

    /// What FiLM reads: the timestep's embedding, and the features of each observation.
    pub(crate) fn condition_dim(&self) -> usize {
        self.step_dim + self.history * (self.input_dim() + self.cameras * 2 * self.keypoints)
    }

    pub(crate) fn film_dim(&self, channels: usize) -> usize {
        if self.film_scale { 2 * channels } else { channels }
    }

    pub(crate) fn resized_size(&self) -> [usize; 2] {
        if self.resize == NO_SIZE { self.image_size } else { self.resize }
    }

    /// The size of what ResNet-18 reads.
    pub(crate) fn cropped_size(&self) -> [usize; 2] {
        match self.crop_size {
            NO_SIZE => self.resized_size().map(|side| (side as f64 * self.crop_ratio) as usize),
            size => size,
        }
    }

    pub(crate) fn features(&self) -> Features {
        let images = ImageInput { cameras: self.cameras, size: self.image_size, is_tiled: false };
        Features {
            state: self.state,
            environment: self.environment,
            action: self.action,
            images: (self.cameras > 0).then_some(images),
            image_mean: self.image_mean,
            image_std: self.image_std,
        }
    }

    pub(crate) fn with_features(self, features: Features) -> Self {
        let Features { state, environment, action, images, image_mean, image_std } = features;
        let (cameras, image_size) = images.map_or((0, NO_SIZE), |images| (images.cameras, images.size));
        Self { state, environment, action, cameras, image_size, image_mean, image_std, ..self }
    }
}
