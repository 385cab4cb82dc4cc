//! What `lockstep eval` shows.

use std::collections::BTreeMap;
use std::fmt;

use lockstep_viz::number::shown;
use serde::Serialize;

use super::{MEAN_BASELINE, REPEAT_BASELINE};
use crate::model::Metrics;

/// The most rows of a chunk that are shown. They are spread evenly.
const SHOWN_ROWS: usize = 16;
/// What a policy must beat: each baseline's metric key, and what it does.
const BASELINES: [(&str, &str); 2] = [(REPEAT_BASELINE, "standing still"), (MEAN_BASELINE, "the mean action")];

/// The open-loop scores of one checkpoint.
#[derive(Serialize)]
pub struct Scores {
    /// The checkpoint's step.
    pub step: u64,
    /// Whether the EMA of the weights was scored.
    pub averaged: bool,
    /// The steps from noise to actions, if the policy takes any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampler_steps: Option<usize>,
    /// The score over all datasets.
    #[serde(flatten)]
    pub all: Score,
    /// Each dataset's score by its URL, if there are several. Columns and episodes are then only in these.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub datasets: BTreeMap<String, Score>,
}

/// Mean errors over some chunks.
#[derive(Default, Serialize)]
pub struct Score {
    /// The number of episodes that they are from.
    pub episodes: usize,
    /// The number of chunks.
    pub chunks: usize,
    /// The mean squared errors in normalised units, by metric key.
    #[serde(flatten)]
    pub errors: Metrics,
    /// The heading and the metric key of each column of the tables. The first is the main error.
    #[serde(skip)]
    pub headings: Vec<(&'static str, String)>,
    /// The 95 % interval of the main error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<[f64; 2]>,
    /// The better baseline, unless the policy beats it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_better_than: Option<&'static str>,
    /// The score of each row of a chunk.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<RowScore>,
    /// The score of each task.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tasks: BTreeMap<String, Score>,
    /// The score of each group of action columns.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub joints: BTreeMap<String, Score>,
    /// The score of each action column.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<ColumnScore>,
    /// The score of each episode.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_episode: Vec<EpisodeScore>,
}

/// The mean squared errors of one row of the chunks, in normalised units.
#[derive(Serialize)]
pub struct RowScore {
    /// The error of the actions that a robot gets.
    pub error: f64,
    /// The error of a robot that stays where it is, if its state says where that is.
    pub error_standing_still: Option<f64>,
}

/// The errors of one action column, in the robot's units.
#[derive(Serialize)]
pub struct ColumnScore {
    /// The column's name.
    pub name: String,
    /// The root mean square error.
    pub rms_error: f64,
    /// Its 95 % interval.
    pub interval: Option<[f64; 2]>,
    /// The error of a robot that stays where it is, if its state says where that is.
    pub rms_error_standing_still: Option<f64>,
    /// The largest change between two rows of a predicted chunk.
    pub largest_step: f64,
    /// The largest change between two rows of a recorded chunk.
    pub demonstrated_largest_step: f64,
}

/// The errors on one episode.
#[derive(Serialize)]
pub struct EpisodeScore {
    /// The episode's number.
    pub episode: u64,
    /// Who was trained on it.
    pub trained_on: Learner,
    /// The number of chunks that were scored.
    pub chunks: usize,
    /// The mean squared errors in normalised units, by metric key.
    #[serde(flatten)]
    pub errors: Metrics,
    /// Each action column's root mean square error, in the robot's units.
    pub rms_errors: Vec<f64>,
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "step {}{}, {}", self.step, if self.averaged { " (EMA)" } else { "" }, self.all)?;
        self.datasets.iter().try_for_each(|(url, score)| write!(f, "\n\n{url}, {score}"))
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.summary())?;
        if !self.rows.is_empty() {
            write!(f, "\n\n{:>10}{:>16}  row of the chunk", "error", "standing still")?;
        }
        for (row, score) in self.rows.iter().enumerate().step_by(self.rows.len().div_ceil(SHOWN_ROWS).max(1)) {
            let still = score.error_standing_still.map_or("-".into(), |still| format!("{still:.6}"));
            write!(f, "\n{:>10.6}{still:>16}  {row}{}", score.error, remark(score.error, score.error_standing_still))?;
        }
        let [tasks, joints] = [&self.tasks, &self.joints]
            .map(|parts| Vec::from_iter(parts.iter().map(|(name, part)| (name.clone(), part.chunks, &part.errors))));
        let episodes = self.by_episode.iter();
        let episodes =
            episodes.map(|own| (format!("{}{}", own.episode, own.trained_on.remark()), own.chunks, &own.errors));
        let names = String::from_iter(self.headings.iter().map(|(name, _)| format!("{name:>10}")));
        for (heading, rows) in [("task", tasks), ("joints", joints), ("episode", episodes.collect())] {
            if !rows.is_empty() {
                write!(f, "\n\n{:>8}{names}  {heading}", "chunks")?;
            }
            for (name, chunks, errors) in rows {
                let error = |key| errors.get(key).map(|x| format!("{:.6}", x.as_f64().unwrap_or(f64::NAN)));
                let cells = self.headings.iter().map(|(_, key)| format!("{:>10}", error(key).unwrap_or("-".into())));
                write!(f, "\n{chunks:>8}{}  {name}", String::from_iter(cells))?;
            }
        }
        Ok(())
    }
}

impl Score {
    /// The error of the actions that a robot gets, if it is finite.
    pub fn main_error(&self) -> Option<f64> {
        self.errors.values().next()?.as_f64()
    }

    /// What the better of the baselines does, if the policy's error is not below that one's.
    pub(super) fn unbeaten_baseline(&self) -> Option<&'static str> {
        let scored = BASELINES
            .iter()
            .filter_map(|(key, name)| Some((self.errors.get(&format!("eval/{key}"))?.as_f64()?, *name)));
        let (lowest, name) = scored.min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.main_error().is_none_or(|error| error >= lowest).then_some(name)
    }

    /// The text that is shown, without the tables by row, task, joints and episode.
    pub fn summary(&self) -> String {
        let mut text = format!("on {} chunks of {} episodes", self.chunks, self.episodes);
        for learner in [Learner::Policy, Learner::Source, Learner::Unknown] {
            let count = self.by_episode.iter().filter(|episode| episode.trained_on == learner).count();
            if count > 0 {
                text += &format!("; {count}{}", learner.remark());
            }
        }
        if !self.by_episode.is_empty() && self.by_episode.iter().all(|episode| episode.trained_on == Learner::Nobody) {
            text += ", none of which it was trained on";
        }
        for (at, (key, error)) in self.errors.iter().enumerate() {
            text += &format!("\n{key:<34} {:.6}", error.as_f64().unwrap_or(f64::NAN));
            if let Some([low, high]) = self.interval.filter(|_| at == 0) {
                text += &format!("  (95 %: {low:.6} to {high:.6})");
            }
        }
        if let Some(baseline) = self.no_better_than {
            text += &format!("\nthe policy is no better than {baseline}");
        }
        let line = |[error, interval, still, step, demonstrated]: [String; 5], name: &str| {
            format!("\n{error:>10}{interval:>24}{still:>16}{step:>14}{demonstrated:>14}  {name}")
        };
        if !self.columns.is_empty() {
            let headings = ["RMS error", "95 %", "standing still", "largest step", "demonstrated"];
            text += &format!("\n{}", line(headings.map(String::from), "column, in the robot's units"));
        }
        for column in &self.columns {
            let cell = |value: f64| shown(Some(value));
            let interval = column.interval.map_or("-".into(), |ends| ends.map(cell).join(" to "));
            let still = column.rms_error_standing_still.map_or("-".into(), cell);
            let [step, demonstrated] = [column.largest_step, column.demonstrated_largest_step].map(cell);
            text += &line([cell(column.rms_error), interval, still, step, demonstrated], &column.name);
            text += remark(column.rms_error, column.rms_error_standing_still);
        }
        text
    }
}

/// A column that never moves is not held against a policy that also keeps it still.
fn remark(error: f64, standing_still: Option<f64>) -> &'static str {
    if error > 0.0 && standing_still.is_some_and(|still| error >= still) { " (no better)" } else { "" }
}

/// Who has been trained on an episode.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Learner {
    /// The episode is unseen.
    Nobody,
    /// The policy's own run.
    Policy,
    /// A run that the policy's began from.
    Source,
    /// The records do not say.
    Unknown,
}

impl Learner {
    fn remark(self) -> &'static str {
        match self {
            Learner::Nobody => "",
            Learner::Policy => " (trained on)",
            Learner::Source => " (its source was trained on)",
            Learner::Unknown => " (perhaps trained on)",
        }
    }
}
