//! Which of the model's keys follow from the datasets, and whether the others suit them.

use lockstep_dataset::{Dataset, HASHED_WIDTH, ImageInput, Mixture, Sampling, Touch, hashed_tokens};
use lockstep_policy::actor::{Output, Signature, TextInput, TouchInput};
use lockstep_policy::family::Earlier;
use lockstep_store::{Error, Result, require};

use crate::network::{FactConfig, TILE};

/// The base model, with the datasets' encoders, a prompt if they have several tasks, and their touch sensor if all
/// have the same.
pub fn implied_by(given: &FactConfig, mixture: &Mixture, earlier: Option<Earlier<FactConfig>>) -> FactConfig {
    let base = FactConfig::default();
    let datasets = mixture.datasets();
    let tasks = mixture.tasks();
    let widest = |least| datasets.iter().map(|dataset| dataset.slots().width()).fold(least, usize::max);
    let touch = datasets[0].robot().touch.filter(|_| has_one_sensor(mixture));
    let longest = || tasks.iter().map(|task| hashed_tokens(task).len() / HASHED_WIDTH).fold(1, usize::max);
    let (text_len, text_dim) =
        datasets[0].text_encoding().map_or_else(|| (longest(), HASHED_WIDTH), |text| (base.text_len, text.width));
    // The synthetic task is drawn so that `pixels` shows all that matters.
    let is_filmed = |dataset: &Dataset| dataset.has_views() && !dataset.is_synthetic();
    let lacks_latents = mixture.encoder().name == "pixels" && datasets.iter().any(is_filmed);
    let reads_images = given.use_backbone
        && match &earlier {
            Some(Earlier { config, is_resume }) => config.reads_images || (lacks_latents && !is_resume),
            None => lacks_latents,
        };
    let reads_latents = !reads_images && datasets.iter().any(Dataset::has_views);
    let implied = FactConfig {
        latent: if reads_latents { mixture.encoder().latent } else { [0; 3] },
        reads_images,
        width: widest(base.width),
        use_text: tasks.len() > 1,
        text_len,
        text_dim,
        use_force: touch.is_some(),
        fingers: touch.map_or(base.fingers, |touch| touch.fingers),
        tactile_channels: touch.map_or(base.tactile_channels, |touch| touch.channels),
        ..base
    };
    let Some(Earlier { config: then, is_resume }) = earlier else { return implied };
    // Trained weights keep their shapes. Fine-tuning adds only what the new data needs.
    let latent = if is_resume || !(reads_images || reads_latents) { then.latent } else { implied.latent };
    let use_text =
        if is_resume { then.use_text } else { implied.use_text || (then.use_text && then.text_dim == text_dim) };
    let FactConfig { text_len, text_dim, .. } = *if is_resume { &then } else { &implied };
    FactConfig { latent, width: widest(then.width), use_text, text_len, text_dim, ..implied }
}

pub fn signature(model: &FactConfig) -> Signature {
    const OUTPUTS: [Output; 3] = [
        Output { key: "openloop_cascade_mse", heading: Some("cascade"), legend: Some("cascade") },
        Output { key: "openloop_coarse_only_mse", heading: None, legend: Some("coarse (τ = 0.4)") },
        Output { key: "openloop_coarse_to_zero_mse", heading: Some("coarse"), legend: None },
    ];
    Signature {
        text: model.use_text.then_some(TextInput { tokens: model.text_len, width: model.text_dim }),
        touch: model
            .use_force
            .then(|| TouchInput { frames: model.tactile_frames, refine_at: model.offsets().skip(1).collect() }),
        images: model.reads_images.then_some(ImageInput { cameras: 1, size: TILE, is_tiled: true }),
        outputs: &OUTPUTS,
        predicts_states: true,
        ..Signature::new(model.horizon, model.history, model.width, model.latent_length())
    }
}

pub fn sampling(model: &FactConfig) -> Sampling {
    Sampling { blocks: model.blocks, ..signature(model).sampling() }
}

fn has_one_sensor(mixture: &Mixture) -> bool {
    mixture.datasets().windows(2).all(|pair| pair[0].robot().touch == pair[1].robot().touch)
}

pub fn check_fits(model: &FactConfig, mixture: &Mixture) -> Result<()> {
    if model.use_text {
        mixture.check_text().map_err(|error| Error::Invalid(format!("the data does not fit the model: {error}")))?;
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
    let latent = dataset.encoder().latent;
    let misfit = format!("the dataset {} does not fit the model", dataset.url());
    let unseen = Sampling { images: None, ..sampling(model) };
    unseen.check(dataset).map_err(|error| Error::Invalid(format!("{misfit}: {error}")))?;
    let cure = "or give --set model.use_backbone=false in a new run, to train on 20 × 40 pixels of each camera";
    sampling(model).check(dataset).map_err(|error| Error::Invalid(format!("{misfit}: {error}; {cure}")))?;
    require!(
        model.reads_images
            || model.latent == latent
            || !dataset.has_views() && (model.latent_length() == 0 || dataset.encoder().is_none()),
        "{misfit}: its latents are {latent:?}, but `model.latent` is {:?}; leave that key out, in a new run",
        model.latent
    );
    let width = dataset.text_encoding().map_or(HASHED_WIDTH, |text| text.width);
    let wanted = model.text_dim;
    require!(
        width == wanted || !model.use_text,
        "{misfit}: its tokens are {width} wide, not {wanted}; leave out `model.text_dim`"
    );
    if model.use_force {
        let no_touch = || format!("{misfit}: it has no touch, which `model.use_force` needs; leave that key out");
        let Touch { fingers, channels } = dataset.robot().touch.ok_or_else(|| Error::Invalid(no_touch()))?;
        require!(
            (model.fingers, model.tactile_channels) == (fingers, channels),
            "{misfit}: it has {fingers} fingers of {channels} channels; \
             leave out `model.fingers` and `model.tactile_channels`"
        );
    }
    Ok(())
}
