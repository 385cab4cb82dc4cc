//! ACT's keys, and the sizes that follow from them.

use burn::tensor::DType;
use lockstep_dataset::{ImageInput, MAX_HISTORY, MAX_HORIZON};
use lockstep_encoders::resnet::{self, ResNet18};
use lockstep_policy::features::{check_image_mean, check_image_size, check_image_std};
use serde::{Deserialize, Serialize};
use validator::Validate;

const MAX_COLUMNS: usize = 65_536;

/// The `model.*` keys. The defaults are LeRobot's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Validate)]
#[serde(default, deny_unknown_fields)]
pub struct ActConfig {
    /// The width of a token.
    #[validate(range(min = 4, max = 8192))]
    pub dim: usize,
    /// Attention heads.
    #[validate(range(min = 1, max = 256))]
    pub heads: usize,
    /// The width of the feed-forward layers.
    #[validate(range(min = 1, max = 32_768))]
    pub ffn: usize,
    /// Their activation function.
    pub activation: Activation,
    /// Whether LayerNorm comes before each sublayer, and not after its residual sum.
    pub pre_norm: bool,
    /// Layers of the encoder, which reads the observations.
    #[validate(range(min = 1, max = 64))]
    pub encoder_layers: usize,
    /// Layers of the decoder, which has a token for each row of the chunk.
    #[validate(range(min = 1, max = 64))]
    pub decoder_layers: usize,
    /// Whether it trains as a conditional VAE. If not, the latent is always zero.
    pub use_vae: bool,
    /// Layers of the VAE's encoder, which reads the recorded chunk.
    #[validate(range(min = 1, max = 64))]
    pub vae_layers: usize,
    /// Numbers in the VAE's latent.
    #[validate(range(min = 1, max = 4096))]
    pub latent_dim: usize,
    /// Rows in a chunk.
    #[validate(range(min = 1, max = MAX_HORIZON))]
    pub horizon: usize,
    /// Observations that a chunk is made from. LeRobot has only 1.
    #[validate(range(min = 1, max = MAX_HISTORY))]
    pub history: usize,
    /// The share of the values that the transformers drop in training.
    #[validate(range(min = 0.0, max = 0.9))]
    pub dropout: f64,
    /// The weight of the KL divergence in the loss.
    #[validate(range(min = 0.0, max = 1e6))]
    pub kl_weight: f64,
    /// The backbone's first weights: `hf://OWNER/NAME`, a folder, or "" for random ones.
    pub backbone_weights: String,
    /// Columns of the robot's own state.
    #[validate(range(max = MAX_COLUMNS))]
    pub state: usize,
    /// Columns of the environment's state.
    #[validate(range(max = MAX_COLUMNS))]
    pub environment: usize,
    /// Columns of an action.
    #[validate(range(min = 1, max = MAX_COLUMNS))]
    pub action: usize,
    /// The cameras that it reads, or 0 for none.
    #[validate(range(max = 32))]
    pub cameras: usize,
    /// The height and the width of their images.
    #[validate(custom(function = check_image_size))]
    pub image_size: [usize; 2],
    /// What is subtracted from each colour, on a scale from 0 to 1.
    #[validate(custom(function = check_image_mean))]
    pub image_mean: [f32; 3],
    /// What each colour is then divided by.
    #[validate(custom(function = check_image_std))]
    pub image_std: [f32; 3],
}

/// The function between a feed-forward layer's two matmuls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// ReLU.
    Relu,
    /// GELU, in its exact form.
    Gelu,
}

impl Default for ActConfig {
    fn default() -> Self {
        Self {
            dim: 512,
            heads: 8,
            ffn: 3200,
            activation: Activation::Relu,
            pre_norm: false,
            encoder_layers: 4,
            decoder_layers: 1,
            use_vae: true,
            vae_layers: 4,
            latent_dim: 32,
            horizon: 100,
            history: 1,
            dropout: 0.1,
            kl_weight: 10.0,
            backbone_weights: resnet::PUBLISHED.into(),
            state: 1,
            environment: 0,
            action: 1,
            cameras: 0,
            image_size: [240, 320],
            image_mean: resnet::MEAN,
            image_std: resnet::STD,
        }
    }
}

impl ActConfig {
    /// A sample's states and actions are padded to this many columns.
    pub(crate) fn width(&self) -> usize {
        self.action.max(self.state + self.environment)
    }

    pub(crate) fn images(&self) -> Option<ImageInput> {
        (self.cameras > 0).then_some(ImageInput { cameras: self.cameras, size: self.image_size, is_tiled: false })
    }

    pub(crate) fn images_per_sample(&self) -> usize {
        self.history * self.cameras
    }

    /// The encoder's tokens that are no part of an image: the latent, the states and the environment's states.
    pub(crate) fn vector_tokens(&self) -> usize {
        1 + self.history * (usize::from(self.state > 0) + usize::from(self.environment > 0))
    }

    pub(crate) fn image_tokens(&self) -> usize {
        self.images_per_sample() * ResNet18::map_size(self.image_size).iter().product::<usize>()
    }

    pub(crate) fn encoder_tokens(&self) -> usize {
        self.vector_tokens() + self.image_tokens()
    }

    /// The tokens of the VAE's encoder: its class token, the state and the chunk.
    pub(crate) fn vae_tokens(&self) -> usize {
        1 + usize::from(self.state > 0) + self.horizon
    }

    /// The queries and the keys of each attention in training, and whether a feed-forward layer follows it.
    fn attentions(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let (vae, encoder, rows) = (self.vae_tokens(), self.encoder_tokens(), self.horizon);
        let counted = [
            (usize::from(self.use_vae) * (self.vae_layers - 1), (vae, vae, true)),
            (usize::from(self.use_vae), (1, vae, true)),
            (self.encoder_layers, (encoder, encoder, true)),
            (self.decoder_layers, (rows, rows, false)),
            (self.decoder_layers, (rows, encoder, true)),
        ];
        counted.into_iter().flat_map(|(count, sizes)| std::iter::repeat_n(sizes, count))
    }

    /// The FLOPs of one sample's forward and backward pass.
    pub(crate) fn flops_per_sample(&self) -> f64 {
        let Self { dim, ffn, .. } = *self;
        let multiply_adds = |(queries, keys, feeds): (usize, usize, bool)| {
            2 * dim * ((queries + keys) * dim + queries * keys + usize::from(feeds) * queries * ffn)
        };
        let projection = self.image_tokens() * ResNet18::CHANNELS * dim;
        let transformers = 2.0 * (projection + self.attentions().map(multiply_adds).sum::<usize>()) as f64;
        3.0 * (transformers + self.images_per_sample() as f64 * ResNet18::flops(self.image_size))
    }

    /// An estimate of the bytes that one sample's pass keeps.
    pub(crate) fn activation_bytes(&self, compute: DType) -> usize {
        // A CPU redoes the attention's weights, and has only f32. A GPU keeps a few copies of them.
        let score_copies = if compute == DType::F32 { 0 } else { 4 };
        let kept = |(queries, keys, feeds): (usize, usize, bool)| {
            let in_f32 = (8 * queries + 4 * keys) * self.dim + score_copies * self.heads * queries * keys;
            size_of::<f32>() * in_f32 + compute.size() * usize::from(feeds) * 2 * queries * self.ffn
        };
        self.attentions().map(kept).sum::<usize>()
            + self.images_per_sample() * ResNet18::activation_bytes(self.image_size)
    }
}
