//! A checkpoint's open-loop errors over all held-out episodes.

use std::fmt;

use lockstep_dataset::{Dataset, HORIZON, Progress, Random, Sample};
use lockstep_models::Weights;
use serde::Serialize;

use super::FactFamily;
use crate::checkpoint::read_weights;
use crate::error::require;
use crate::{Error, Hardware, Metrics, Result, Run};

const CHUNKS_AT_ONCE: usize = 16;

pub struct ScoreOptions {
    /// By default the newest checkpoint.
    pub step: Option<u64>,
    /// Where the dataset is now, if it has moved.
    pub data: Option<String>,
    /// Gives each chunk the touch of a random frame of its episode, to show what the policy gets from touch.
    pub shuffle_touch: bool,
}

#[derive(Serialize)]
pub struct Scores {
    pub step: u64,
    pub episodes: usize,
    pub chunks: usize,
    #[serde(flatten)]
    pub errors: Metrics,
}

/// Scores every chunk that fits in its episode. Predictions are clipped to the targets' range of -1 to 1.
/// Progress is counted in episodes.
pub fn score_run(run: &Run, options: &ScoreOptions, progress: Progress) -> Result<Scores> {
    let (config, trained_on, url) = (&run.description.config, &run.description.dataset, run.store.url(""));
    let dataset = Dataset::open(options.data.as_ref().unwrap_or(&trained_on.url))?;
    let (data, episodes) = (dataset.url(), dataset.held_out());
    require!(dataset.fingerprint() == trained_on.fingerprint, "{url} was not trained on {data}; give --data a copy");
    require!(!episodes.is_empty(), "{data} holds out no episodes; make it again with --holdout");
    require!(config.model.use_force || !options.shuffle_touch, "{url} uses no touch; leave out --shuffle-touch");
    let Some(checkpoint) = run.checkpoint(options.step)? else {
        let which = options.step.map_or("yet".into(), |step| format!("of step {step}; look in its checkpoints folder"));
        return Err(Error::BadInput(format!("{url} has no checkpoint {which}")));
    };

    let hardware = if config.may_use_gpu() { Hardware::best() } else { Hardware { gpus: 0 } };
    hardware.check_libraries(1)?;
    let (family, device) = (FactFamily::new(config, &dataset), hardware.device(0));
    if config.cuda.fused {
        hardware.check_kernels(&device, &family.model.stages(config.precision.compute_type()), config.cuda.tf32);
    }
    let parameters = family.model.parameters();
    checkpoint.check_fits(parameters, &url)?;
    let mut stored = read_weights(&run.store, &checkpoint, &device)?;
    let masters = parameters.iter().filter_map(|parameter| stored.remove(&parameter.name)).collect();
    let weights = Weights::new(parameters, masters, config.precision.compute_type());

    let (mut sums, mut chunks) = (Vec::new(), 0);
    for (done, &id) in episodes.iter().enumerate() {
        progress(done as u64, episodes.len() as u64);
        let episode = dataset.held_out_episode(id, config.model.width)?;
        let starts: Vec<usize> = (0..(episode.frames() + 1).saturating_sub(HORIZON)).collect();
        let (next, mut random) = (episodes[(done + 1) % episodes.len()], Random::new(0, id, 0, "shuffled touch"));
        let donor = options.shuffle_touch.then(|| dataset.held_out_episode(next, config.model.width)).transpose()?;
        let mut sample = |start: &usize| match &donor {
            Some(donor) => Sample {
                touch: donor.sample(random.below(donor.frames() as u64) as usize).touch,
                ..episode.sample(*start)
            },
            None => episode.sample(*start),
        };
        for starts in starts.chunks(CHUNKS_AT_ONCE) {
            let forecast = family.forecast(&weights, &episode, &starts.iter().map(&mut sample).collect::<Vec<_>>());
            Hardware::check_launches()?;
            let errors = family.errors(&forecast, |value| value.clamp(-1.0, 1.0));
            sums.resize(errors.len(), ("", 0.0));
            for (sum, (key, error)) in sums.iter_mut().zip(errors) {
                *sum = (key, sum.1 + error * starts.len() as f64);
            }
            chunks += starts.len();
        }
    }
    require!(chunks > 0, "no held-out episode of {data} has the {HORIZON} frames of one chunk");
    let errors = sums.into_iter().map(|(key, sum)| (key.into(), (sum / chunks as f64).into())).collect();
    Ok(Scores { step: checkpoint.progress.step, episodes: episodes.len(), chunks, errors })
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "step {}, on {} chunks of {} held-out episodes", self.step, self.chunks, self.episodes)?;
        self.errors
            .iter()
            .try_for_each(|(key, error)| write!(f, "\n{key:<34} {:.6}", error.as_f64().unwrap_or(f64::NAN)))
    }
}
