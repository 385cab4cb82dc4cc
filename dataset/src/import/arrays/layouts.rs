//! What each convention's arrays mean: which are the state and the action, and what their columns are called.

use std::collections::BTreeMap;

use super::pusht;
use crate::import::recording::array_episode::Attributes;
use crate::import::recording::{ENVIRONMENT, Feature, Layout, Pick};

/// Where robosuite's environments state their rate.
pub const RATE: &str = "env_args.env_kwargs.control_freq";
/// LIBERO's is `opengl`, whose rows run upwards.
pub const IMAGE_CONVENTION: &str = "macros_image_convention";
pub const LIBERO: &str = "LIBERO's HDF5";
/// RoboCasa's instruction for each episode, and LIBERO's for each file.
const TASKS: [&str; 2] = ["ep_meta.lang", "problem_info.language_instruction"];
const ALOHA_JOINTS: [&str; 7] =
    ["waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper"];

#[derive(Clone, Copy, PartialEq)]
pub enum Convention {
    Aloha,
    /// Also LIBERO, MimicGen and RoboCasa.
    Robomimic,
    DiffusionPolicy,
    PushT,
}

impl Convention {
    /// Whether an array is about the others, or repeats them.
    pub fn ignores(self, path: &str) -> bool {
        path == "compress_len" || path.starts_with("next_obs/")
    }

    pub fn robot(self) -> Option<&'static str> {
        match self {
            Convention::Aloha => Some("aloha"),
            Convention::PushT => Some("pusht"),
            Convention::Robomimic | Convention::DiffusionPolicy => None,
        }
    }

    /// The rate of its own recorder, as a suggestion.
    pub fn usual_rate(self) -> &'static str {
        match self {
            Convention::Aloha => "50",
            Convention::PushT => "10",
            Convention::Robomimic | Convention::DiffusionPolicy => "HZ",
        }
    }

    /// The names of an array's columns, if they are known.
    pub fn names(self, path: &str, width: usize) -> Vec<String> {
        let listed = |names: &[&str]| Vec::from_iter(names.iter().map(|name| name.to_string()));
        let arm = |side: &str| ALOHA_JOINTS.map(|joint| format!("{side}_{joint}"));
        match (self, path, width) {
            (Convention::Aloha, "action" | "observations/qpos" | "observations/qvel" | "observations/effort", 14) => {
                [arm("left"), arm("right")].concat()
            }
            (Convention::Aloha, "base_action", 2) => listed(&["linear_vel", "angular_vel"]),
            (Convention::PushT, "state", _) => listed(&["x", "y", "block_x", "block_y", "block_angle"]),
            (Convention::PushT, "action", _) => listed(&["x", "y"]),
            (Convention::PushT, ENVIRONMENT, _) => pusht::names(),
            _ => Vec::new(),
        }
    }

    /// What the convention's own policies read and command. They see either the cameras or the state of the world.
    pub fn layout(self, features: &BTreeMap<String, Feature>, attributes: &Attributes, has_cameras: bool) -> Layout {
        let has = |path: &&str| features.get(*path).is_some_and(Feature::is_numeric);
        let present = |paths: &[&str]| Vec::from_iter(paths.iter().copied().filter(has).map(Pick::whole));
        let first = |paths: &[&str]| Vec::from_iter(present(paths).into_iter().take(1));
        let arm = |arm| ["eef_pos", "eef_quat", "gripper_qpos"].map(|part| format!("obs/robot{arm}_{part}"));
        let arms = [arm(0), arm(1)].concat();
        let (name, state, action, environment) = match self {
            Convention::Aloha => {
                ("ALOHA's HDF5", present(&["observations/qpos"]), present(&["action", "base_action"]), None)
            }
            Convention::Robomimic if has(&"obs/ee_states") => {
                (LIBERO, present(&["obs/ee_states", "obs/gripper_states"]), present(&["actions"]), None)
            }
            Convention::Robomimic => {
                let state = present(&Vec::from_iter(arms.iter().map(String::as_str)));
                ("robomimic's HDF5", state, present(&["actions"]), Some("obs/object"))
            }
            Convention::DiffusionPolicy => {
                ("a replay buffer", first(&["state", "agent_pos", "obs"]), first(&["action"]), None)
            }
            Convention::PushT => {
                let agent = Pick { columns: 0..2, ..Pick::whole("state") };
                ("Push-T's replay buffer", vec![agent], present(&["action"]), Some(ENVIRONMENT))
            }
        };
        let is_text = |name: &&str| attributes.get(*name).is_some_and(|value| value.is_string());
        let environment = environment.filter(|path| !has_cameras && has(path));
        Layout { name, state, action, environment, task: TASKS.into_iter().find(is_text) }
    }
}
