//! The presets, which keys follow from the datasets, and which values go together.

use std::sync::Arc;

use lockstep_dataset::{ImageInput, MAX_HORIZON, Mixture};
use lockstep_encoders::resnet::ResNet18;
use lockstep_policy::family::{Earlier, ModelConfig, Problem, check_multiple};
use lockstep_policy::features::{Features, MAX_SIDE};
use lockstep_policy::model::Model;
use lockstep_store::{Result, require};
use serde_json::Value;

use crate::config::{BackboneNorm, BetaSchedule, DiffusionConfig, NO_SIZE, Sampler};
use crate::model::DiffusionModel;
use crate::network::LAST_GROUPS;
use crate::schedule::Schedule;

const MAX_LEVELS: usize = 6;
const MAX_CHANNELS: usize = 8192;
/// How far past its nominal range rounding may put a normalised action.
const ROUNDING: f64 = 1e-5;

impl ModelConfig for DiffusionConfig {
    const FAMILY: &str = "diffusion";
    const PRESETS: &[(&str, &str)] =
        &[("diffusion", include_str!("../diffusion.toml")), ("diffusion_tiny", include_str!("../diffusion_tiny.toml"))];
    const FROM_DATA: &[&str] = &["state", "environment", "action", "cameras", "image_size", "clip_range"];
    const OF_TRAINING: &[&str] = &["random_crop", "mask_padding"];
    const LEROBOT_TYPE: Option<&str> = Some(crate::lerobot::TYPE);

    fn for_data(self, mixture: &Mixture, earlier: Option<Earlier<Self>>) -> Self {
        let found = Features::of(mixture);
        let images = found.images.map(|images| images.within(self.max_image_side));
        let mut features = Features { images, image_mean: self.image_mean, image_std: self.image_std, ..found };
        let mut clip_range = 1.0;
        if let Some(Earlier { config: then, is_resume }) = earlier {
            features = if is_resume { then.features() } else { grown(then.features(), features) };
            clip_range = then.clip_range;
        }
        let reach = reach(mixture);
        Self { clip_range: if reach > clip_range + ROUNDING { reach } else { clip_range }, ..self }
            .with_features(features)
    }

    fn build(self) -> Arc<dyn Model> {
        Arc::new(DiffusionModel::new(self))
    }

    fn check(&self) -> Result<(), Problem> {
        self.check_unet()?;
        self.check_images()?;
        let DiffusionConfig { timesteps, sampler_steps, .. } = *self;
        if sampler_steps > timesteps {
            return Err(("model.sampler_steps", format!("is {sampler_steps}, but there are {timesteps} timesteps")));
        }
        if (self.beta_schedule, self.sampler) == (BetaSchedule::Sigmoid, Sampler::Ddim) {
            return Err(("model.sampler", "is \"ddim\", which LeRobot lacks for the sigmoid; use \"ddpm\"".into()));
        }
        if !Schedule::new(self).is_invertible() {
            return Err(("model.beta_end", format!("leaves no signal after {timesteps} timesteps; lower it")));
        }
        Ok(())
    }

    fn from_lerobot(config: &Value, features: Features) -> Result<Self> {
        crate::lerobot::read(config, features)
    }
}

impl DiffusionConfig {
    fn check_unet(&self) -> Result<(), Problem> {
        let DiffusionConfig { ref channels, horizon, history, trajectory, kernel, step_dim, .. } = *self;
        if !(1..=MAX_LEVELS).contains(&channels.len()) || channels.iter().any(|of| !(1..=MAX_CHANNELS).contains(of)) {
            let limits = format!("1 to {MAX_LEVELS} numbers from 1 to {MAX_CHANNELS}");
            return Err(("model.channels", format!("is {channels:?}, but must be {limits}")));
        }
        channels.iter().try_for_each(|&of| check_multiple(("model.channels", of), ("model.groups", self.groups)))?;
        if !channels[0].is_multiple_of(LAST_GROUPS) {
            return Err((
                "model.channels",
                format!("is {channels:?}, but must begin with a multiple of {LAST_GROUPS}"),
            ));
        }
        if kernel.is_multiple_of(2) {
            return Err(("model.kernel", format!("is {kernel}, but must be odd")));
        }
        if !step_dim.is_multiple_of(2) {
            return Err(("model.step_dim", format!("is {step_dim}, but must be even")));
        }
        if trajectory.max(self.lead() + horizon) > MAX_HORIZON {
            let most = MAX_HORIZON - self.lead();
            return Err((
                "model.horizon",
                format!("is {horizon}, but with `model.history` = {history} at most {most}"),
            ));
        }
        if self.input_dim() + self.cameras == 0 {
            return Err(("model.state", "is 0, so the model would read nothing; leave that key out".into()));
        }
        Ok(())
    }

    fn check_images(&self) -> Result<(), Problem> {
        let DiffusionConfig { image_size, resize, crop_size, crop_ratio, .. } = *self;
        for (key, size) in [("model.image_size", image_size), ("model.resize", resize), ("model.crop_size", crop_size)]
        {
            if size != NO_SIZE && size.iter().any(|side| !(1..=MAX_SIDE).contains(side)) {
                return Err((key, format!("is {size:?}, but must be a height and a width from 1 to {MAX_SIDE}")));
            }
        }
        if crop_size != NO_SIZE && (resize != NO_SIZE || crop_ratio < 1.0) {
            let cure = "set it to [0, 0], or `model.resize` to [0, 0] and `model.crop_ratio` to 1";
            return Err(("model.crop_size", format!("does not go with a resize or a ratio; {cure}")));
        }
        let (whole, crop) = (self.resized_size(), self.cropped_size());
        if image_size != NO_SIZE && (0..2).any(|axis| !(1..=whole[axis]).contains(&crop[axis])) {
            let key = if crop_size == NO_SIZE { "model.crop_ratio" } else { "model.crop_size" };
            return Err((key, format!("gives a crop of {crop:?}, which images of {whole:?} do not have; change it")));
        }
        if self.cameras > 0 && image_size != NO_SIZE && ResNet18::map_size(crop) == [1, 1] {
            let problem =
                format!("leaves {crop:?} after any resize and crop, which is one place of the backbone's map");
            return Err(("model.image_size", format!("{problem}, so no keypoint could move; keep a side above 32")));
        }
        if self.backbone_norm == BackboneNorm::Group && !self.backbone_weights.is_empty() {
            let cure = "also set `model.backbone_weights` to \"\"";
            return Err(("model.backbone_norm", format!("is \"group\", which pretrained weights do not have; {cure}")));
        }
        Ok(())
    }

    /// Refuses datasets with columns that the model lacks, or with actions that its sampler could not give.
    pub(crate) fn check_fits(&self, mixture: &Mixture) -> Result<()> {
        let Features { state, environment, action, .. } = Features::of(mixture);
        require!(
            state + environment <= self.input_dim() && action <= self.action,
            "the data needs {} state and {action} action columns, and the model has {} and {}; leave out \
             `model.state`, `model.environment` and `model.action`, in a new run or with --init",
            state + environment,
            self.input_dim(),
            self.action
        );
        require!(
            self.cameras == 0 || self.image_size != NO_SIZE,
            "`model.cameras` is {}, but `model.image_size` is [0, 0], as for data without cameras; leave both out",
            self.cameras
        );
        let reach = reach(mixture);
        require!(
            !self.clip || reach <= self.clip_range + ROUNDING,
            "the data has normalised actions as large as {reach}, which `model.clip_range` = {} would cut off; \
             give --set model.clip_range={reach}",
            self.clip_range
        );
        Ok(())
    }
}

/// Trained weights keep their shapes and their size of images. Fine-tuning adds only what the new data needs.
fn grown(then: Features, now: Features) -> Features {
    let has_room = now.state + now.environment <= then.state + then.environment;
    let Features { state, environment, .. } = if has_room { then } else { now };
    let cameras = now.images.map_or(0, |images| images.cameras);
    let kept = then.images.map(|images| ImageInput { cameras: images.cameras.max(cameras), ..images });
    Features { state, environment, action: then.action.max(now.action), images: kept.or(now.images), ..now }
}

/// The largest magnitude of a demonstrated action, normalised.
fn reach(mixture: &Mixture) -> f64 {
    let extremes = mixture.datasets().iter().flat_map(|dataset| dataset.statistics().action.normalised_extremes());
    extremes.fold(0.0, |most, (low, high)| f64::from(high.max(-low)).max(most))
}
