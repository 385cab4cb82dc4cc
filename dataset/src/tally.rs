//! Sketches of all that [`Statistics`] describes, for one episode or for many.

use rayon::prelude::*;

use crate::episode::Episode;
use crate::sketch::Sketch;
use crate::{ActionKind, Error, HORIZON, Quantiles, Result, Robot, Statistics};

/// The columns of the state, the action, and then the future state and touch if they have statistics of their own.
#[derive(Default)]
pub(crate) struct Tally(Vec<Sketch>);

impl Tally {
    pub fn of(robot: &Robot, episode: &Episode) -> Tally {
        let (state, action, mut tally) = (&episode.state, &episode.action, Tally::default());
        tally.add_columns(&state.values, state.width);
        match robot.actions {
            ActionKind::Absolute | ActionKind::Velocity => tally.add_columns(&action.values, action.width),
            ActionKind::Delta | ActionKind::Eef62 => {
                let chunk = |anchor| action.window(anchor, 0, HORIZON);
                let targets = targets(episode, chunk, |state, rows| robot.actions_to_targets(state, rows));
                tally.add_columns(&targets, action.width);
            }
        }
        if !robot.actions_match_state() {
            let chunk = |anchor| state.window(anchor, 1, HORIZON);
            let targets = targets(episode, chunk, |state, rows| robot.future_states_to_targets(state, rows));
            tally.add_columns(&targets, state.width);
        }
        episode.touch.iter().for_each(|touch| tally.add_columns(&touch.values, touch.width));
        tally
    }

    fn add_columns(&mut self, rows: &[f32], width: usize) {
        self.0.extend((0..width).map(|column| Sketch::of(rows[column..].iter().step_by(width).copied().collect())));
    }

    pub fn merge(&mut self, other: &Tally) {
        self.0.resize(other.0.len(), Sketch::default());
        self.0.par_iter_mut().zip(&other.0).for_each(|(own, other)| own.merge(other));
    }

    /// The tally must be of this robot, and of at least one episode.
    pub fn statistics(&self, robot: &Robot) -> Statistics {
        let mut rest = &self.0[..];
        let mut next = |width: usize| {
            let columns;
            (columns, rest) = rest.split_at(width);
            let quantile = |fraction| columns.par_iter().map(|sketch| sketch.quantile(fraction)).collect();
            Quantiles { q01: quantile(0.01), q99: quantile(0.99), mean: columns.iter().map(Sketch::mean).collect() }
        };
        Statistics {
            state: next(robot.state_names.len()),
            action: next(robot.action_names.len()),
            future_state: (!robot.actions_match_state()).then(|| next(robot.state_names.len())),
            touch: robot.touch.map(|_| next(robot.touch_width())),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.iter().for_each(|sketch| sketch.write(&mut bytes));
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8], url: String) -> Result<Tally> {
        let sketches = std::iter::from_fn(|| (!bytes.is_empty()).then(|| Sketch::read(&mut bytes)));
        let sketches = sketches.collect::<std::result::Result<_, _>>();
        sketches.map(Tally).map_err(|_| Error::Damaged { url, problem: "is cut short".into() })
    }
}

/// The transformed rows of every chunk that fits in the episode, or of its first chunk if none does.
fn targets(episode: &Episode, chunk: impl Fn(usize) -> Vec<f32>, transform: impl Fn(&[f32], &mut [f32])) -> Vec<f32> {
    let mut all = Vec::new();
    for anchor in 0..=episode.frames().saturating_sub(HORIZON) {
        let mut rows = chunk(anchor);
        transform(episode.state.row(anchor), &mut rows);
        all.append(&mut rows);
    }
    all
}
