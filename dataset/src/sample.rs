//! From rows in physical units to what the model is fed.

use std::sync::Arc;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::episode::Series;
use crate::nodes::Node;
use crate::shard::Rows;
use crate::text::Tokens;
use crate::{Dataset, HORIZON};

/// Consecutive blocks of one episode: normalised, padded with zeros to `width` columns, and finite everywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Its dataset's place in the mixture. 0 for a held-out episode's.
    pub dataset: usize,
    pub episode: u64,
    /// The anchor of the first block.
    pub frame: u64,
    /// `[blocks, channels, height, width]` of the encoder.
    pub latent: Vec<f32>,
    /// `[blocks, width]`
    pub state: Vec<f32>,
    /// `[blocks, 2, HORIZON, width]`: the actions, then the future states.
    pub target: Vec<f32>,
    /// `[blocks, TOUCH_FRAMES, fingers, channels]`, or empty without a sensor.
    pub touch: Vec<f32>,
    /// `[tokens, token width]`: the instruction at the first anchor, or empty if text is not loaded.
    pub text: Vec<f32>,
    /// How many columns of a state, and of an action, are the robot's.
    pub state_columns: usize,
    pub action_columns: usize,
    /// How many blocks are anchored inside the episode. The others are zeros.
    pub real_blocks: usize,
    /// From a dataset of nodes: one, or a whole episode. There are then no latents, and the target has only actions.
    pub nodes: Vec<Arc<Node>>,
    /// `[tokens, token width]`: the phrase of the first node's subgoal.
    pub phrase: Vec<f32>,
}

/// A row group as the model wants it. Up to four samples share a row, so it is transformed only once.
pub(crate) struct Blocks {
    /// Actions, future states and touch are normalised targets. The state is still physical.
    rows: Rows,
    normalised_state: Series<f32>,
    action_width: usize,
    /// For each row, or empty.
    text: Vec<Tokens>,
}

impl Blocks {
    pub fn of(dataset: &Dataset, mut rows: Rows, text: Vec<Tokens>) -> Blocks {
        let (robot, statistics) = (dataset.robot(), dataset.statistics());
        let (actions, futures) = (rows.action.rows_mut(), rows.future_state.rows_mut());
        for ((state, actions), future) in rows.state.values.chunks_exact(rows.state.width).zip(actions).zip(futures) {
            robot.actions_to_targets(state, actions);
            robot.future_states_to_targets(state, future);
        }
        statistics.action.normalise(&mut rows.action.values);
        statistics.future_state.as_ref().unwrap_or(&statistics.action).normalise(&mut rows.future_state.values);
        if let (Some(touch), Some(quantiles)) = (&mut rows.touch, &statistics.touch) {
            quantiles.normalise(&mut touch.values);
        }
        let mut normalised_state = Series { width: rows.state.width, values: rows.state.values.clone() };
        statistics.state.normalise(&mut normalised_state.values);
        Blocks { rows, normalised_state, action_width: robot.action_names.len(), text }
    }

    pub fn physical_state(&self, row: usize) -> &[f32] {
        self.rows.state.row(row)
    }

    pub fn sample(&self, first_row: usize, blocks: usize, width: usize) -> Sample {
        let (rows, state_width) = (&self.rows, self.rows.state.width);
        let touch_width = rows.touch.as_ref().map_or(0, |touch| touch.width);
        let lengths = [rows.latent.width, width, 2 * HORIZON * width, touch_width].map(|length| blocks * length);
        let mut parts = lengths.map(Vec::with_capacity);
        let ([latent, state, target, touch], real_blocks) = (&mut parts, blocks.min(rows.state.len() - first_row));
        for row in first_row..first_row + real_blocks {
            append_widened(latent, rows.latent.row(row));
            append_padded(state, self.normalised_state.row(row), state_width, width);
            append_padded(target, rows.action.row(row), self.action_width, width);
            append_padded(target, rows.future_state.row(row), state_width, width);
            rows.touch.iter().for_each(|all| touch.extend_from_slice(all.row(row)));
        }
        parts.iter_mut().zip(lengths).for_each(|(part, length)| part.resize(length, 0.0));
        let ([latent, state, target, touch], frame) = (parts, (rows.first_frame + first_row * HORIZON) as u64);
        Sample {
            dataset: 0,
            episode: rows.episode,
            frame,
            latent,
            state,
            target,
            touch,
            text: self.text.get(first_row).map_or(Vec::new(), |tokens| tokens.to_f32_vec()),
            state_columns: state_width,
            action_columns: self.action_width,
            real_blocks,
            nodes: Vec::new(),
            phrase: Vec::new(),
        }
    }
}

/// In pieces, so that `out` need not be filled with zeros first.
fn append_widened(out: &mut Vec<f32>, values: &[f16]) {
    let mut wide = [0.0; 1024];
    for piece in values.chunks(wide.len()) {
        piece.convert_to_f32_slice(&mut wide[..piece.len()]);
        out.extend_from_slice(&wide[..piece.len()]);
    }
}

fn append_padded(out: &mut Vec<f32>, rows: &[f32], real_width: usize, width: usize) {
    for row in rows.chunks_exact(real_width) {
        out.extend_from_slice(row);
        out.resize(out.len() + width - real_width, 0.0);
    }
}
