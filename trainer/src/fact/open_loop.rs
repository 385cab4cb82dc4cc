//! Predictions from recorded observations, one block at a time as on a robot, with fixed noise.

use lockstep_dataset::{HORIZON, HeldOutEpisode, Sample};
use lockstep_models::{Weights, tensor, values};
use lockstep_serving::noise;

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
        let (model, device) = (self.model.config(), weights.device());
        let chunk = HORIZON * model.width;
        let noise = samples.iter().flat_map(|sample| noise([sample.episode, sample.frame], model.width));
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
        let [actions, states] = [forecast.action_columns, forecast.state_columns].map(|real| Vec::from_iter(0..real));
        let of_states = self.error(&forecast.predicted_states, &forecast.future_states, &states, adjust);
        let mut errors = self.action_errors(forecast, &actions, adjust);
        errors.insert(3, ("eval/future_state_mse", of_states));
        errors
    }

    pub(super) fn action_errors(
        &self,
        forecast: &Forecast,
        columns: &[usize],
        adjust: fn(f32) -> f32,
    ) -> Vec<(&'static str, f64)> {
        let predictions = [
            ("eval/openloop_cascade_mse", Some(&forecast.cascade)),
            ("eval/openloop_coarse_only_mse", Some(&forecast.coarse_only)),
            ("eval/openloop_coarse_to_zero_mse", Some(&forecast.coarse_to_zero)),
            ("eval/baseline_mean_mse", Some(&forecast.mean_baseline)),
            ("eval/baseline_repeat_mse", forecast.repeat_baseline.as_ref()),
        ];
        let error = |predicted: &Vec<f32>| self.error(predicted, &forecast.actions, columns, adjust);
        predictions.into_iter().filter_map(|(key, predicted)| Some((key, error(predicted?)))).collect()
    }

    fn error(&self, predicted: &[f32], truth: &[f32], columns: &[usize], adjust: fn(f32) -> f32) -> f64 {
        let rows = (0..truth.len()).step_by(self.model.config().width);
        let cells = rows.clone().flat_map(|row| columns.iter().map(move |column| row + column));
        let sum: f64 = cells.map(|cell| f64::from(adjust(predicted[cell]) - truth[cell]).powi(2)).sum();
        sum / (rows.len() * columns.len()) as f64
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
            rows[column..].iter().step_by(self.model.config().width).take(frames).copied().collect()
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
