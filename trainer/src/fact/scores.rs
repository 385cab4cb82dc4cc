//! What `lockstep eval` shows, and the sums that it comes from.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::Metrics;

const COLUMNS: [(&str, &str); 4] = [
    ("cascade", "eval/openloop_cascade_mse"),
    ("coarse", "eval/openloop_coarse_to_zero_mse"),
    ("repeat", "eval/baseline_repeat_mse"),
    ("mean", "eval/baseline_mean_mse"),
];

#[derive(Serialize)]
pub struct Scores {
    pub step: u64,
    /// Whether the moving average of the weights was scored.
    pub averaged: bool,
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
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tasks: BTreeMap<String, Score>,
    /// For each group of action columns.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub joints: BTreeMap<String, Score>,
}

#[derive(Default)]
pub struct Sums {
    pub episodes: usize,
    pub chunks: usize,
    errors: Vec<(&'static str, f64)>,
    pub tasks: BTreeMap<String, Sums>,
    pub joints: BTreeMap<String, Sums>,
}

impl Sums {
    /// From the mean errors of some chunks of one episode, which is not counted yet.
    pub fn of(errors: Vec<(&'static str, f64)>, chunks: usize) -> Sums {
        let errors = errors.into_iter().map(|(key, error)| (key, error * chunks as f64)).collect();
        Sums { chunks, errors, ..Sums::default() }
    }

    /// All its chunks are of one episode.
    pub fn count_episode(&mut self) {
        self.episodes = 1;
        self.tasks.values_mut().chain(self.joints.values_mut()).for_each(Sums::count_episode);
    }

    /// The last error, that of repeating the state, goes unless every robot has it.
    pub fn add(&mut self, other: &Sums) {
        if self.chunks == 0 {
            self.errors.clone_from(&other.errors);
        } else if other.chunks > 0 {
            self.errors = self.errors.iter().zip(&other.errors).map(|(own, other)| (own.0, own.1 + other.1)).collect();
        }
        (self.episodes, self.chunks) = (self.episodes + other.episodes, self.chunks + other.chunks);
        for (own, others) in [(&mut self.tasks, &other.tasks), (&mut self.joints, &other.joints)] {
            others.iter().for_each(|(name, sums)| own.entry(name.clone()).or_default().add(sums));
        }
    }

    pub fn mean(&self) -> Score {
        let errors = self.errors.iter().map(|&(key, sum)| (key.into(), (sum / self.chunks as f64).into())).collect();
        let means = |parts: &BTreeMap<String, Sums>| parts.iter().map(|(name, of)| (name.clone(), of.mean())).collect();
        let (tasks, joints) = (means(&self.tasks), means(&self.joints));
        Score { episodes: self.episodes, chunks: self.chunks, errors, tasks, joints }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "step {}{}, {}", self.step, if self.averaged { " (moving average)" } else { "" }, self.all)?;
        self.datasets.iter().try_for_each(|(url, score)| write!(f, "\n\n{url}, {score}"))
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "on {} chunks of {} held-out episodes", self.chunks, self.episodes)?;
        for (key, error) in &self.errors {
            write!(f, "\n{key:<34} {:.6}", error.as_f64().unwrap_or(f64::NAN))?;
        }
        for (heading, parts) in [("task", &self.tasks), ("joints", &self.joints)] {
            write!(f, "\n\n{:>8}{}  {heading}", "chunks", COLUMNS.map(|(name, _)| format!("{name:>10}")).concat())?;
            for (name, Score { chunks, errors, .. }) in parts {
                let error =
                    |key| errors.get(key).map_or("-".into(), |x| format!("{:.6}", x.as_f64().unwrap_or(f64::NAN)));
                write!(f, "\n{chunks:>8}{}  {name}", COLUMNS.map(|(_, key)| format!("{:>10}", error(key))).concat())?;
            }
        }
        Ok(())
    }
}
