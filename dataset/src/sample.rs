//! From rows in physical units to what the model is fed.

use half::slice::HalfFloatSliceExt;

use crate::shard::Rows;
use crate::{Dataset, HORIZON};

/// Consecutive blocks of one episode: normalised, padded with zeros to `width` columns, and finite everywhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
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
    /// How many blocks are anchored inside the episode. The others are zeros.
    pub real_blocks: usize,
}

impl Sample {
    pub(crate) fn assemble(dataset: &Dataset, rows: &Rows, first_row: usize, blocks: usize, width: usize) -> Sample {
        let (robot, statistics) = (dataset.robot(), dataset.statistics());
        let mut sample = Sample {
            episode: rows.episode,
            frame: (rows.first_frame + first_row * HORIZON) as u64,
            latent: vec![0.0; blocks * rows.latent.width],
            state: Vec::with_capacity(blocks * width),
            target: Vec::with_capacity(blocks * 2 * HORIZON * width),
            touch: Vec::new(),
            real_blocks: blocks.min(rows.state.len() - first_row),
        };
        let real_rows = first_row..first_row + sample.real_blocks;
        for (row, latent) in real_rows.clone().zip(sample.latent.chunks_exact_mut(rows.latent.width)) {
            rows.latent.row(row).convert_to_f32_slice(latent);
            let mut state = rows.state.row(row).to_vec();

            let mut actions = rows.action.row(row).to_vec();
            robot.actions_to_targets(&state, &mut actions);
            statistics.action.normalise(&mut actions);
            append_padded(&mut sample.target, &actions, robot.action_names.len(), width);

            let mut future = rows.future_state.row(row).to_vec();
            robot.future_states_to_targets(&state, &mut future);
            statistics.future_state.as_ref().unwrap_or(&statistics.action).normalise(&mut future);
            append_padded(&mut sample.target, &future, state.len(), width);

            statistics.state.normalise(&mut state);
            append_padded(&mut sample.state, &state, state.len(), width);
        }
        sample.state.resize(blocks * width, 0.0);
        sample.target.resize(blocks * 2 * HORIZON * width, 0.0);
        if let (Some(touch), Some(quantiles)) = (&rows.touch, &statistics.touch) {
            sample.touch = touch.select(real_rows).values;
            quantiles.normalise(&mut sample.touch);
            sample.touch.resize(blocks * touch.width, 0.0);
        }
        sample
    }
}

fn append_padded(out: &mut Vec<f32>, rows: &[f32], real_width: usize, width: usize) {
    for row in rows.chunks_exact(real_width) {
        out.extend_from_slice(row);
        out.resize(out.len() + width - real_width, 0.0);
    }
}
