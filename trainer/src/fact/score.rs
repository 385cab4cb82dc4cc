//! A checkpoint's open-loop errors over all held-out episodes.

use std::collections::BTreeMap;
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
    /// Those of the run's datasets to score on, wherever they are now. Empty for all.
    pub data: Vec<String>,
    /// Gives each chunk the touch of a random frame of its episode, to show what the policy gets from touch.
    pub shuffle_touch: bool,
}

#[derive(Serialize)]
pub struct Scores {
    pub step: u64,
    #[serde(flatten)]
    pub all: Score,
    /// By URL, if there are several.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub datasets: BTreeMap<String, Score>,
}

#[derive(Serialize)]
pub struct Score {
    pub episodes: usize,
    pub chunks: usize,
    #[serde(flatten)]
    pub errors: Metrics,
}

/// Scores every chunk that fits in its episode. Predictions are clipped to the targets' range of -1 to 1.
/// Progress is counted in episodes.
pub fn score_run(run: &Run, options: &ScoreOptions, progress: Progress) -> Result<Scores> {
    let (config, url, datasets) = (&run.description.config, run.store.url(""), datasets(run, &options.data)?);
    require!(config.model.use_force || !options.shuffle_touch, "{url} uses no touch; leave out --shuffle-touch");
    let Some(checkpoint) = run.checkpoint(options.step)? else {
        let which = options.step.map_or("yet".into(), |step| format!("of step {step}; look in its checkpoints folder"));
        return Err(Error::BadInput(format!("{url} has no checkpoint {which}")));
    };

    if let Some(dataset) = datasets.iter().find(|dataset| !checkpoint.knows(dataset)) {
        let (step, data) = (checkpoint.step(), dataset.url());
        return Err(Error::BadInput(format!(
            "step {step} of {url} was trained with other statistics than those of {data}; score a later --step"
        )));
    }

    let hardware = if config.may_use_gpu() { Hardware::best() } else { Hardware { gpus: 0 } };
    hardware.check_libraries(1)?;
    let (family, device) = (FactFamily::new(config), hardware.device(0));
    if config.cuda.fused {
        hardware.check_kernels(&device, &family.model.stages(config.precision.compute_type()), config.cuda.tf32);
    }
    let parameters = family.model.parameters();
    checkpoint.check_fits(parameters, &url)?;
    let mut stored = read_weights(&run.store, &checkpoint, &device)?;
    let masters = parameters.iter().filter_map(|parameter| stored.remove(&parameter.name)).collect();
    let weights = Weights::new(parameters, masters, config.precision.compute_type());

    let (total, mut done) = (datasets.iter().map(|dataset| dataset.held_out().len() as u64).sum(), 0);
    let (mut all, mut each) = (Sums::default(), BTreeMap::new());
    for dataset in &datasets {
        let (ids, mut sums) = (dataset.held_out(), Sums::default());
        for (at, &id) in ids.iter().enumerate() {
            progress(done, total);
            let donor = options.shuffle_touch.then_some(ids[(at + 1) % ids.len()]);
            sums.add(&family.score_episode(&weights, dataset, id, donor)?);
            done += 1;
        }
        all.add(&sums);
        each.extend((datasets.len() > 1).then(|| (dataset.url(), sums.mean())));
    }
    require!(all.chunks > 0, "no held-out episode of {url}'s data has the {HORIZON} frames of one chunk");
    Ok(Scores { step: checkpoint.progress.step, all: all.mean(), datasets: each })
}

/// Those that hold out episodes, each as it was when the run took it.
fn datasets(run: &Run, wanted: &[String]) -> Result<Vec<Dataset>> {
    let trained_on = run.description.datasets();
    let urls =
        if wanted.is_empty() { trained_on.iter().map(|then| then.url.clone()).collect() } else { wanted.to_vec() };
    let open = |data: &String| {
        let dataset = Dataset::open(data)?;
        let then = trained_on.iter().find_map(|then| dataset.as_of(then.version, &then.fingerprint).transpose());
        let foreign =
            || Error::BadInput(format!("{} was not trained on {data}; give --data a copy", run.store.url("")));
        Ok(then.ok_or_else(foreign)??)
    };
    let mut datasets = urls.iter().map(open).collect::<Result<Vec<_>>>()?;
    datasets.retain(|dataset| !dataset.held_out().is_empty());
    require!(!datasets.is_empty(), "{} holds out no episodes; make it again with --holdout", urls.join(", "));
    Ok(datasets)
}

impl FactFamily {
    /// With the touch of random frames of the episode `donor`, if one is given.
    fn score_episode(&self, weights: &Weights, dataset: &Dataset, id: u64, donor: Option<u64>) -> Result<Sums> {
        let read = |id| dataset.held_out_episode(id, self.config.model.width);
        let (episode, donor, mut random) =
            (read(id)?, donor.map(read).transpose()?, Random::new(0, id, 0, "shuffled touch"));
        let mut sample = |start: &usize| match &donor {
            Some(donor) => Sample {
                touch: donor.sample(random.below(donor.frames() as u64) as usize).touch,
                ..episode.sample(*start)
            },
            None => episode.sample(*start),
        };
        let mut sums = Sums { episodes: 1, ..Sums::default() };
        for starts in Vec::from_iter(0..(episode.frames() + 1).saturating_sub(HORIZON)).chunks(CHUNKS_AT_ONCE) {
            let forecast = self.forecast(weights, &episode, &starts.iter().map(&mut sample).collect::<Vec<_>>());
            Hardware::check_launches()?;
            let (errors, chunks) = (self.errors(&forecast, |value| value.clamp(-1.0, 1.0)), starts.len());
            let errors = errors.into_iter().map(|(key, error)| (key, error * chunks as f64)).collect();
            sums.add(&Sums { episodes: 0, chunks, errors });
        }
        Ok(sums)
    }
}

#[derive(Default)]
struct Sums {
    episodes: usize,
    chunks: usize,
    errors: Vec<(&'static str, f64)>,
}

impl Sums {
    /// The last error, that of repeating the state, goes unless every robot has it.
    fn add(&mut self, other: &Sums) {
        if self.chunks == 0 {
            self.errors.clone_from(&other.errors);
        } else if other.chunks > 0 {
            self.errors = self.errors.iter().zip(&other.errors).map(|(own, other)| (own.0, own.1 + other.1)).collect();
        }
        (self.episodes, self.chunks) = (self.episodes + other.episodes, self.chunks + other.chunks);
    }

    fn mean(&self) -> Score {
        let errors = self.errors.iter().map(|&(key, sum)| (key.into(), (sum / self.chunks as f64).into())).collect();
        Score { episodes: self.episodes, chunks: self.chunks, errors }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "step {}, {}", self.step, self.all)?;
        self.datasets.iter().try_for_each(|(url, score)| write!(f, "\n\n{url}, {score}"))
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "on {} chunks of {} held-out episodes", self.chunks, self.episodes)?;
        self.errors
            .iter()
            .try_for_each(|(key, error)| write!(f, "\n{key:<34} {:.6}", error.as_f64().unwrap_or(f64::NAN)))
    }
}
