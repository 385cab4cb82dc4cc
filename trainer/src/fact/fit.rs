//! Which of the model's keys follow from the datasets, and whether the others suit them.

use lockstep_dataset::{Dataset, Mixture, Touch};
use lockstep_models::fact::FactConfig;

use crate::error::require;
use crate::{Error, Result};

/// The base model, with the datasets' encoders, and their touch sensor if all have the same.
pub fn implied_by(mixture: &Mixture) -> FactConfig {
    let (base, first) = (FactConfig::default(), &mixture.datasets()[0]);
    let touch = first.robot().touch.filter(|_| has_one_sensor(mixture));
    FactConfig {
        latent: first.encoder().latent,
        text_dim: first.text_encoding().map_or(base.text_dim, |text| text.width),
        use_force: touch.is_some(),
        fingers: touch.map_or(base.fingers, |touch| touch.fingers),
        tactile_channels: touch.map_or(base.tactile_channels, |touch| touch.channels),
        ..base
    }
}

fn has_one_sensor(mixture: &Mixture) -> bool {
    mixture.datasets().windows(2).all(|pair| pair[0].robot().touch == pair[1].robot().touch)
}

pub fn check_fits(model: &FactConfig, mixture: &Mixture) -> Result<()> {
    if model.use_text {
        mixture.check_text().map_err(|error| Error::BadInput(format!("the data does not fit the model: {error}")))?;
    }
    mixture.datasets().iter().try_for_each(|dataset| check_dataset(model, dataset))?;
    if !has_one_sensor(mixture) {
        tracing::warn!("the datasets do not all have the same touch sensor, so touch is not used");
    }
    let tasks: Vec<String> = mixture.datasets().iter().flat_map(Dataset::tasks).collect();
    if let Some(task) = tasks.iter().find(|task| model.use_text && !task.contains(char::is_alphanumeric)) {
        tracing::warn!("the task {task:?} has no words, so its instruction tells the model nothing");
    }
    Ok(())
}

fn check_dataset(model: &FactConfig, dataset: &Dataset) -> Result<()> {
    let (robot, latent) = (dataset.robot(), dataset.encoder().latent);
    let misfit = format!("the dataset {} does not fit the model", dataset.url());
    let (state, action) = (robot.state_names.len(), robot.action_names.len());
    require!(
        state.max(action) <= model.width,
        "{misfit}: it has {state} state and {action} action columns, but `model.width` is {}; raise that to {}",
        model.width,
        state.max(action)
    );
    require!(
        model.latent == latent,
        "{misfit}: its latents are {latent:?}, but `model.latent` is {:?}; leave that key out",
        model.latent
    );
    if let Some(text) = dataset.text_encoding().filter(|_| model.use_text) {
        let (width, wanted) = (text.width, model.text_dim);
        require!(width == wanted, "{misfit}: its tokens are {width} wide, not {wanted}; leave out `model.text_dim`");
    }
    if model.use_force {
        require!(robot.touch.is_some(), "{misfit}: it has no touch, which `model.use_force` needs; leave that key out");
    }
    if let Some(Touch { fingers, channels }) = robot.touch.filter(|_| model.use_force) {
        require!(
            (model.fingers, model.tactile_channels) == (fingers, channels),
            "{misfit}: it has {fingers} fingers of {channels} channels; \
             leave out `model.fingers` and `model.tactile_channels`"
        );
    }
    Ok(())
}
