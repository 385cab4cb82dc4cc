//! The `model.*` keys, and the sizes that follow from them.

use lockstep_dataset::{HORIZON, ImageInput, MAX_HISTORY, MAX_HORIZON};
use lockstep_policy::features::{MAX_SIDE, check_image_size};
use serde::{Deserialize, Serialize};
use validator::Validate;

/// The numbers in which the network is told the noise level.
pub const LEVEL_FEATURES: usize = 7;

/// The flow MLP's hyperparameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
#[serde(default, deny_unknown_fields)]
pub struct FlowConfig {
    /// The width of the residual stream.
    #[validate(range(min = 1, max = 8192))]
    pub dim: usize,
    /// The hidden width of a block.
    #[validate(range(min = 1, max = 32_768))]
    pub ffn: usize,
    /// The blocks that read the observation alone.
    #[validate(range(max = 128))]
    pub encoder_layers: usize,
    /// The blocks that also read the noisy chunk.
    #[validate(range(min = 1, max = 128))]
    pub layers: usize,
    /// Rows in a chunk.
    #[validate(range(min = 1, max = MAX_HORIZON))]
    pub horizon: usize,
    /// Observations that a chunk is made from, the newest included.
    #[validate(range(min = 1, max = MAX_HISTORY))]
    pub history: usize,
    /// Networks that are trained side by side. Sampling follows their mean.
    #[validate(range(min = 1, max = 64))]
    pub members: usize,
    /// Noisy chunks for each observation in training. They share the encoder's pass.
    #[validate(range(min = 1, max = 256))]
    pub draws: usize,
    /// The share of each block's outputs that is dropped in training.
    #[validate(range(min = 0.0, max = 0.99))]
    pub dropout: f64,
    /// Whether rows past an episode's end are left out of the loss. Otherwise they repeat its last action.
    pub mask_padding: bool,
    /// Half of the samples train with 1 to this many first rows given, for real-time chunking.
    #[validate(range(max = MAX_HORIZON))]
    pub max_delay: usize,
    /// Euler steps from noise to actions.
    #[validate(range(min = 1, max = 1000))]
    pub sampler_steps: usize,
    /// Sampling begins with this multiple of the training noise. Less gives more typical actions.
    #[validate(range(min = 0.0, max = 10.0))]
    pub temperature: f64,
    /// The outputs of the image encoder's convolutions, each of which halves the image.
    pub channels: Vec<usize>,
    /// Unless `image_size` is set, images are scaled down until their longer side is at most this.
    #[validate(range(min = 1, max = MAX_SIDE))]
    pub max_image_side: usize,
    /// The height and the width of an image.
    #[validate(custom(function = check_image_size))]
    pub image_size: [usize; 2],
    /// The first so many cameras are read.
    #[validate(range(max = 32))]
    pub cameras: usize,
    /// The columns of a state, the environment's included.
    #[validate(range(max = 4096))]
    pub state: usize,
    /// The columns of an action.
    #[validate(range(min = 1, max = 4096))]
    pub action: usize,
    /// The width of a prompt's tokens, or 0 to read no prompt.
    #[validate(range(max = 16_384))]
    pub text_dim: usize,
}

impl Default for FlowConfig {
    fn default() -> Self {
        Self {
            dim: 192,
            ffn: 256,
            encoder_layers: 0,
            layers: 4,
            horizon: HORIZON,
            history: 1,
            members: 1,
            draws: 1,
            dropout: 0.0,
            mask_padding: false,
            max_delay: 4,
            sampler_steps: 4,
            temperature: 0.5,
            channels: vec![32, 64, 64],
            max_image_side: 96,
            image_size: [96, 96],
            cameras: 0,
            state: 0,
            action: 1,
            text_dim: 0,
        }
    }
}

impl FlowConfig {
    /// A sample's states and actions are padded to this many columns.
    pub(crate) fn width(&self) -> usize {
        self.state.max(self.action)
    }

    /// The values of a chunk.
    pub(crate) fn chunk(&self) -> usize {
        self.horizon * self.action
    }

    /// The numbers that are made of a sample's states.
    pub(crate) fn state_features(&self) -> usize {
        self.state * self.history
    }

    /// The numbers that come with a noisy chunk: its noise level, and which of its rows are given.
    pub(crate) fn tags(&self) -> usize {
        LEVEL_FEATURES + self.max_delay
    }

    /// The longest prefix. One row at least is left to make.
    pub(crate) fn longest_prefix(&self) -> usize {
        self.max_delay.min(self.horizon - 1)
    }

    pub(crate) fn images(&self) -> Option<ImageInput> {
        (self.cameras > 0).then_some(ImageInput { cameras: self.cameras, size: self.image_size, is_tiled: false })
    }

    pub(crate) fn images_per_sample(&self) -> usize {
        self.history * self.cameras
    }
}
