//! The columns and cameras that a model reads, and the columns that it predicts.

use lockstep_dataset::{ImageInput, Mixture};
use validator::ValidationError;

/// The most pixels on a side of an image that a model reads.
pub const MAX_SIDE: usize = 2048;
/// ImageNet's, which LeRobot also takes unless it is told otherwise.
pub(crate) const IMAGE_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub(crate) const IMAGE_STD: [f32; 3] = [0.229, 0.224, 0.225];

/// What a model reads and predicts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Features {
    /// The columns of the robot's own state.
    pub state: usize,
    /// The columns of the environment's state, which follow those in a sample.
    pub environment: usize,
    /// The columns of an action.
    pub action: usize,
    /// The cameras, if there are any.
    pub images: Option<ImageInput>,
    /// What is subtracted from each colour, on a scale from 0 to 1.
    pub image_mean: [f32; 3],
    /// What each colour is then divided by.
    pub image_std: [f32; 3],
}

impl Features {
    /// All that the datasets' robots have.
    pub fn of(mixture: &Mixture) -> Features {
        let (mut inputs, mut environment, mut action) = (0, 0, 0);
        for dataset in mixture.datasets() {
            let slots = dataset.slots();
            inputs = slots.state.iter().fold(inputs, |count, slot| count.max(slot + 1));
            action = slots.action.iter().fold(action, |count, slot| count.max(slot + 1));
            environment = dataset.robot().environment_columns.max(environment);
        }
        let images = mixture.image_input();
        Features {
            state: inputs - environment,
            environment,
            action,
            images,
            image_mean: IMAGE_MEAN,
            image_std: IMAGE_STD,
        }
    }
}

/// For `#[validate(custom(...))]` on a height and a width.
pub fn check_image_size(size: &[usize; 2]) -> Result<(), ValidationError> {
    require(size.iter().all(|side| (1..=MAX_SIDE).contains(side)), format!("each side must be from 1 to {MAX_SIDE}"))
}

/// The same for [`Features::image_mean`].
pub fn check_image_mean(mean: &[f32; 3]) -> Result<(), ValidationError> {
    require(mean.iter().all(|mean| mean.is_finite()), "must be finite".into())
}

/// The same for [`Features::image_std`].
pub fn check_image_std(std: &[f32; 3]) -> Result<(), ValidationError> {
    require(std.iter().all(|&std| std.is_normal() && std > 0.0), "each must be above 0".into())
}

fn require(holds: bool, limits: String) -> Result<(), ValidationError> {
    if holds { Ok(()) } else { Err(ValidationError::new("range").with_message(limits.into())) }
}
