//! The presets, which keys follow from the datasets, and which values go together.

use std::sync::Arc;

use lockstep_dataset::{HASHED_WIDTH, Mixture};
use lockstep_policy::family::{Earlier, ModelConfig, Problem};
use lockstep_policy::features::Features;
use lockstep_policy::model::Model;
use lockstep_store::{Result, require};

use crate::config::FlowConfig;
use crate::model::FlowModel;
use crate::vision::GROUPS;

const MAX_CONVOLUTIONS: usize = 8;
const MAX_CHANNELS: usize = 2048;

impl ModelConfig for FlowConfig {
    const FAMILY: &str = "flow";
    const PRESETS: &[(&str, &str)] = &[
        ("flow", include_str!("../flow.toml")),
        ("metaworld_mt10", include_str!("../metaworld_mt10.toml")),
        ("pusht_keypoints", include_str!("../pusht_keypoints.toml")),
        ("pusht_pixels", include_str!("../pusht_pixels.toml")),
        ("pusht_quick", include_str!("../pusht_quick.toml")),
    ];
    const FROM_DATA: &[&str] = &["state", "action", "cameras", "image_size", "text_dim"];
    const OF_TRAINING: &[&str] = &["draws", "dropout", "mask_padding"];

    fn for_data(self, mixture: &Mixture, earlier: Option<Earlier<Self>>) -> Self {
        let Features { state, environment, action, images, .. } = Features::of(mixture);
        let images = images.map(|images| images.within(self.max_image_side));
        let implied = Self {
            state: state + environment,
            action,
            cameras: images.map_or(0, |images| images.cameras),
            image_size: images.map_or(self.image_size, |images| images.size),
            text_dim: if mixture.tasks().len() > 1 { token_width(mixture) } else { 0 },
            ..self
        };
        let Some(Earlier { config: then, is_resume }) = earlier else { return implied };
        let FlowConfig { state, action, cameras, image_size, text_dim, .. } = then;
        if is_resume {
            return Self { state, action, cameras, image_size, text_dim, ..implied };
        }
        // Trained weights keep their shapes. Fine-tuning adds only what the new data needs.
        Self {
            state: state.max(implied.state),
            action: action.max(implied.action),
            cameras: cameras.max(implied.cameras),
            image_size: if cameras > 0 { image_size } else { implied.image_size },
            text_dim: if text_dim == token_width(mixture) { text_dim } else { implied.text_dim },
            ..implied
        }
    }

    fn build(self) -> Arc<dyn Model> {
        Arc::new(FlowModel::new(self))
    }

    fn check(&self) -> Result<(), Problem> {
        let FlowConfig { ref channels, image_size, .. } = *self;
        let is_size = |of: &usize| (1..=MAX_CHANNELS).contains(of) && of.is_multiple_of(GROUPS);
        if !(1..=MAX_CONVOLUTIONS).contains(&channels.len()) || !channels.iter().all(is_size) {
            let limits = format!("1 to {MAX_CONVOLUTIONS} multiples of {GROUPS}, up to {MAX_CHANNELS}");
            return Err(("model.channels", format!("is {channels:?}, but must be {limits}")));
        }
        if self.cameras > 0 && image_size.iter().all(|&side| side <= 1 << channels.len()) {
            let cure = "raise it, or give `model.channels` fewer entries";
            return Err(("model.image_size", format!("is {image_size:?}, in which no keypoint could move; {cure}")));
        }
        Ok(())
    }
}

impl FlowConfig {
    /// Refuses datasets with columns that the model lacks, or with tokens of another width.
    pub(crate) fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        let Features { state, environment, action, .. } = Features::of(mixture);
        require!(
            state + environment <= self.state && action <= self.action,
            "the data has {} state and {action} action columns, and the model only {} and {}; leave out \
             `model.state` and `model.action`, in a new run or with --init",
            state + environment,
            self.state,
            self.action
        );
        require!(self.state + self.cameras > 0, "the model would read no state and no camera; import either");
        if self.text_dim > 0 {
            mixture.check_text()?;
            let width = token_width(mixture);
            require!(width == self.text_dim, "the data's tokens are {width} wide; leave out `model.text_dim`");
        }
        Ok(())
    }
}

fn token_width(mixture: &Mixture) -> usize {
    mixture.datasets()[0].text_encoding().map_or(HASHED_WIDTH, |text| text.width)
}
