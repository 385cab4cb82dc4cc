//! ACT's keys and tensors under LeRobot's names.

use lockstep_policy::convertible::Convertible;
use lockstep_policy::features::Features;
use lockstep_store::{Error, Result, require};
use serde_json::{Map, Value, json};
use validator::Validate;

use crate::config::ActConfig;
use crate::network::positions;

pub const TYPE: &str = "act";

/// Each key's name here, and in LeRobot's `config.json`.
const KEYS: [(&str, &str); 13] = [
    ("horizon", "chunk_size"),
    ("dim", "dim_model"),
    ("heads", "n_heads"),
    ("ffn", "dim_feedforward"),
    ("activation", "feedforward_activation"),
    ("pre_norm", "pre_norm"),
    ("encoder_layers", "n_encoder_layers"),
    ("decoder_layers", "n_decoder_layers"),
    ("use_vae", "use_vae"),
    ("vae_layers", "n_vae_encoder_layers"),
    ("latent_dim", "latent_dim"),
    ("dropout", "dropout"),
    ("kl_weight", "kl_weight"),
];

/// LeRobot's options of which only the default can be computed.
fn fixed_keys() -> [(&'static str, Value); 3] {
    [("n_obs_steps", 1.into()), ("vision_backbone", "resnet18".into()), (DILATION, false.into())]
}

const DILATION: &str = "replace_final_stride_with_dilation";

/// A key that LeRobot's config lacks has its default, which is the same here.
pub fn read_config(theirs: &Value, features: Features) -> Result<ActConfig> {
    for (key, only) in fixed_keys() {
        let is_unused = key != "n_obs_steps" && features.images.is_none();
        let value = theirs.get(key).unwrap_or(&only);
        // LeRobot declares its flag for dilation as a number.
        let is_same = *value == only || (key == DILATION && *value == 0);
        require!(is_same || is_unused, "its `{key}` is {value}, and lockstep's ACT has only {only}");
    }
    let mut ours = json!(ActConfig::default().with_features(features));
    let mut config = ActConfig::default();
    for (own, key) in KEYS {
        ours[own] = theirs.get(key).unwrap_or(&ours[own]).clone();
        let refusal = |cause: String| Error::Invalid(format!("its `{key}` is {}: {cause}", ours[own]));
        config = serde_json::from_value(ours.clone()).map_err(|error| refusal(error.to_string()))?;
        if config.validate().is_err_and(|errors| errors.errors().contains_key(own)) {
            return Err(refusal(format!("that is out of the range of `model.{own}`")));
        }
    }
    let config = ActConfig { image_mean: features.image_mean, image_std: features.image_std, ..config };
    require!(
        config.is_in_lerobot(),
        "it has neither a camera nor an environment's state, one of which ACT needs there"
    );
    if !theirs["temporal_ensemble_coeff"].is_null() {
        tracing::warn!(
            "`temporal_ensemble_coeff` is not used: each reply is one whole chunk, which a client may average"
        );
    }
    Ok(config)
}

impl ActConfig {
    /// Whether LeRobot can build such a model.
    pub(crate) fn is_in_lerobot(&self) -> bool {
        self.history == 1 && (self.cameras > 0 || self.environment > 0)
    }
}

impl Convertible for ActConfig {
    fn features(&self) -> Features {
        let ActConfig { state, environment, action, image_mean, image_std, .. } = *self;
        Features { state, environment, action, images: self.images(), image_mean, image_std }
    }

    fn config(&self) -> Map<String, Value> {
        let ours = json!(self);
        let others = [
            ("n_action_steps", self.horizon.into()),
            // The folder has the backbone's weights, so LeRobot need not download any.
            ("pretrained_backbone_weights", Value::Null),
        ];
        let keys = [("type", TYPE.into())].into_iter().chain(KEYS.map(|(own, key)| (key, ours[own].clone())));
        keys.chain(fixed_keys()).chain(others).map(|(key, value)| (key.into(), value)).collect()
    }

    fn tensor_name(&self, parameter: &str) -> String {
        format!("model.{}", parameter.replace(".in_proj.", ".in_proj_"))
    }

    fn buffers(&self) -> Vec<(String, Vec<usize>, Vec<f32>)> {
        let (tokens, dim) = (self.vae_tokens(), self.dim);
        let table = || ("model.vae_encoder_pos_enc".into(), vec![1, tokens, dim], positions::in_sequence(tokens, dim));
        self.use_vae.then(table).into_iter().collect()
    }
}
