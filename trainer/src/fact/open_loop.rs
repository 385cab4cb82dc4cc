//! Predictions from recorded observations, one block at a time as on a robot, with fixed noise.

use lockstep_dataset::{HORIZON, HeldOutEpisode, Random, Sample};
use lockstep_models::{Weights, tensor, values};

use super::FactFamily;
use crate::Metrics;
use crate::video::{ActionChannel, Clip, StateChannel};

const MONITORED_CHUNKS: usize = 4;

/// Consecutive rows of `model.width` normalised values.
pub struct Forecast {
    pub actions: Vec<f32>,
    pub future_states: Vec<f32>,
    pub cascade: Vec<f32>,
    pub coarse_only: Vec<f32>,
    pub coarse_to_zero: Vec<f32>,
    pub predicted_states: Vec<f32>,
    pub mean_baseline: Vec<f32>,
    pub repeat_baseline: Option<Vec<f32>>,
    /// How many of a row's values are the robot's.
    action_columns: usize,
    state_columns: usize,
}

impl FactFamily {
    /// `samples` are of `episode`, and have one block each.
    pub(super) fn forecast(&self, weights: &Weights, episode: &HeldOutEpisode, samples: &[Sample]) -> Forecast {
        let (model, device) = (&self.config.model, weights.device());
        let chunk = HORIZON * model.width;
        let noise = samples.iter().flat_map(|sample| {
            let mut random = Random::new(0, sample.episode, sample.frame, "evaluation");
            (0..2 * chunk).map(move |_| random.normal())
        });
        let noise = tensor(noise.collect(), [samples.len(), 1, 2, HORIZON, model.width], &device);
        let touch = model.offsets().filter(|_| model.use_force).map(|at| self.touch(samples, at, &device));
        let predicted = self.model.predict(weights, &self.observation(samples, &device), noise, touch.collect());

        let repeats =
            samples.iter().map(|sample| Some(episode.repeat_baseline(sample.frame as usize)?.repeat(HORIZON)));
        Forecast {
            actions: samples.iter().flat_map(|sample| &sample.target[..chunk]).copied().collect(),
            future_states: samples.iter().flat_map(|sample| &sample.target[chunk..]).copied().collect(),
            cascade: values(predicted.cascade),
            coarse_only: values(predicted.coarse_only),
            coarse_to_zero: values(predicted.coarse_to_zero),
            predicted_states: values(predicted.future_state),
            mean_baseline: episode.mean_baseline().repeat(samples.len() * HORIZON),
            repeat_baseline: repeats.collect::<Option<Vec<_>>>().map(|chunks| chunks.concat()),
            action_columns: samples[0].action_columns,
            state_columns: samples[0].state_columns,
        }
    }

    /// Mean squared errors over the robot's real columns, after `adjust` has had each predicted value.
    pub(super) fn errors(&self, forecast: &Forecast, adjust: fn(f32) -> f32) -> Vec<(&'static str, f64)> {
        let width = self.config.model.width;
        let error = |predicted: &[f32], truth: &[f32], columns: usize| {
            let real = predicted.iter().zip(truth).enumerate().filter(|(index, _)| index % width < columns);
            let sum: f64 = real.map(|(_, (&predicted, truth))| f64::from(adjust(predicted) - truth).powi(2)).sum();
            sum / (truth.len() / width * columns) as f64
        };
        let of_actions = |predicted: &Vec<f32>| error(predicted, &forecast.actions, forecast.action_columns);
        let of_states = error(&forecast.predicted_states, &forecast.future_states, forecast.state_columns);
        let mut errors = vec![
            ("eval/openloop_cascade_mse", of_actions(&forecast.cascade)),
            ("eval/openloop_coarse_only_mse", of_actions(&forecast.coarse_only)),
            ("eval/openloop_coarse_to_zero_mse", of_actions(&forecast.coarse_to_zero)),
            ("eval/future_state_mse", of_states),
            ("eval/baseline_mean_mse", of_actions(&forecast.mean_baseline)),
        ];
        errors.extend(forecast.repeat_baseline.iter().map(|repeat| ("eval/baseline_repeat_mse", of_actions(repeat))));
        errors
    }

    pub(super) fn consecutive_chunks(&self, weights: &Weights, episode: &HeldOutEpisode) -> (Metrics, Clip, usize) {
        // Recordings tend to begin at rest, so the chunks start a little way in.
        let first = episode.frames().saturating_sub(MONITORED_CHUNKS * HORIZON) / 4;
        let starts = (first..episode.frames()).step_by(HORIZON).take(MONITORED_CHUNKS);
        let samples: Vec<Sample> = starts.map(|start| episode.sample(start)).collect();
        let forecast = self.forecast(weights, episode, &samples);
        let metrics = self.errors(&forecast, |value| value).into_iter().map(|(key, error)| (key.into(), error.into()));

        let (robot, frames) = (episode.robot(), episode.frames() - first);
        let column = |rows: &[f32], column: usize| {
            rows[column..].iter().step_by(self.config.model.width).take(frames).copied().collect()
        };
        let actions = robot.action_names.iter().enumerate().map(|(index, name)| ActionChannel {
            name: name.clone(),
            truth: column(&forecast.actions, index),
            cascade: column(&forecast.cascade, index),
            coarse: column(&forecast.coarse_only, index),
        });
        let states = robot.state_names.iter().enumerate().map(|(index, name)| StateChannel {
            name: name.clone(),
            truth: column(&forecast.future_states, index),
            predicted: column(&forecast.predicted_states, index),
        });
        let title = format!("episode {} · {}", samples[0].episode, episode.task());
        let (actions, states) = (actions.collect(), states.collect());
        (metrics.collect(), Clip { title, camera: Vec::new(), chunk: HORIZON, actions, states }, first)
    }
}
