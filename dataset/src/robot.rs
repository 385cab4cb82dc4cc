//! What a robot measures and is told, and how its actions become training targets.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::eef62::{self, Pose};
use crate::error::require;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Robot {
    pub name: String,
    /// One for each column of the state.
    pub state_names: Vec<String>,
    /// One for each column of an action.
    pub action_names: Vec<String>,
    pub actions: ActionKind,
    /// The columns that stay absolute under [`ActionKind::Delta`].
    pub grippers: Vec<usize>,
    pub touch: Option<Touch>,
    /// The first one is shown in the monitoring video.
    pub cameras: Vec<Camera>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Touch {
    pub fingers: usize,
    pub channels: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Camera {
    pub name: String,
    pub view: View,
    /// The height and the width that the recording declares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<[usize; 2]>,
}

/// A camera's place in the tiled image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    Head,
    LeftWrist,
    RightWrist,
}

/// What the model learns to predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    /// The actions as recorded, taken for position targets if they are as wide as the state.
    Absolute,
    /// Recorded position targets less the state at the block's anchor. Grippers stay absolute.
    Delta,
    /// The actions as recorded, being velocities or steps that cannot be compared with the state.
    Velocity,
    /// Recorded EEF62 poses, each seen from that arm's pose at the block's anchor. Hand joints stay absolute.
    Eef62,
}

impl View {
    pub const ALL: [View; 3] = [View::Head, View::LeftWrist, View::RightWrist];

    /// The top and the left of its quarter of the tile, given a quarter's size.
    pub(crate) fn corner(self, height: usize, width: usize) -> (usize, usize) {
        match self {
            View::Head => (0, 0),
            View::RightWrist => (0, width),
            View::LeftWrist => (height, 0),
        }
    }
}

impl Robot {
    /// Whether an action is a target for the state, column by column.
    pub fn actions_match_state(&self) -> bool {
        self.actions != ActionKind::Velocity && self.state_names.len() == self.action_names.len()
    }

    /// Turns rows of recorded actions into what the model predicts, given the state at the block's anchor.
    pub fn actions_to_targets(&self, state: &[f32], rows: &mut [f32]) {
        match self.actions {
            ActionKind::Absolute | ActionKind::Velocity => {}
            ActionKind::Delta => shift(rows, state, -1.0, &self.grippers),
            ActionKind::Eef62 => eef62::change_poses(state, rows, Pose::relative),
        }
    }

    /// The inverse of [`Robot::actions_to_targets`].
    pub fn targets_to_actions(&self, state: &[f32], rows: &mut [f32]) {
        match self.actions {
            ActionKind::Absolute | ActionKind::Velocity => {}
            ActionKind::Delta => shift(rows, state, 1.0, &self.grippers),
            ActionKind::Eef62 => eef62::change_poses(state, rows, Pose::absolute),
        }
    }

    /// Whether actions can be relative to this state. An EEF62 state must hold two rotations.
    pub fn can_be_in(&self, state: &[f32]) -> bool {
        self.actions != ActionKind::Eef62 || state.chunks_exact(eef62::ARM).all(|arm| Pose::read(arm).is_rotation())
    }

    pub(crate) fn future_states_to_targets(&self, state: &[f32], rows: &mut [f32]) {
        if self.actions_match_state() { self.actions_to_targets(state, rows) } else { shift(rows, state, -1.0, &[]) }
    }

    /// Numbers in one frame of touch.
    pub fn touch_width(&self) -> usize {
        self.touch.map_or(0, |touch| touch.fingers * touch.channels)
    }

    pub(crate) fn touch_names(&self) -> Vec<String> {
        let channels = self.touch.map_or(1, |touch| touch.channels);
        (0..self.touch_width()).map(|column| format!("finger {}[{}]", column / channels, column % channels)).collect()
    }

    pub(crate) fn check_fits(&self, width: usize) -> Result<()> {
        let (state, action) = (self.state_names.len(), self.action_names.len());
        require!(
            state.max(action) <= width,
            "the dataset has {state} state and {action} action columns, but the model takes at most {width}; \
             use a wider model"
        );
        Ok(())
    }
}

fn shift(rows: &mut [f32], state: &[f32], sign: f32, except: &[usize]) {
    let offsets: Vec<f32> = (0..state.len()).map(|i| if except.contains(&i) { 0.0 } else { sign * state[i] }).collect();
    for row in rows.chunks_exact_mut(state.len()) {
        row.iter_mut().zip(&offsets).for_each(|(value, offset)| *value += offset);
    }
}

impl FromStr for ActionKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<ActionKind> {
        let kinds = [ActionKind::Absolute, ActionKind::Delta, ActionKind::Velocity, ActionKind::Eef62];
        kinds.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is not a kind of action; use absolute (position targets, learnt as recorded), \
                 delta (position targets, learnt relative to the current state), \
                 velocity (velocities or steps, learnt as recorded) or eef62 (two-arm poses, learnt as deltas)"
            ))
        })
    }
}

impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            ActionKind::Absolute => "absolute",
            ActionKind::Delta => "delta",
            ActionKind::Velocity => "velocity",
            ActionKind::Eef62 => "eef62",
        })
    }
}
