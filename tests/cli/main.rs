//! The binary as a user runs it, on folders and loopback.

use lockstep_fact::FactConfig;
use lockstep_policy::family::{Families, Family};
use lockstep_subgoal::{ControllerConfig, PlannerConfig};

mod backbone;
mod bad_input;
mod baselines;
mod batching;
mod blame;
mod branching;
mod challenge;
mod check;
mod checkpoints;
mod chunking;
mod config;
mod datasets;
mod determinism;
mod drill;
mod elastic;
mod evaluation;
mod exporting;
mod file_systems;
mod fine_tuning;
mod flow;
mod formats;
mod images;
mod importing;
mod job_files;
mod judging;
mod kernels;
mod lab;
mod lerobot;
mod lifetime;
mod looking;
mod nodes;
mod oracle;
mod own_model;
mod ownership;
mod planning;
mod recipe;
mod recordings;
mod restarts;
mod robomme;
mod robots;
mod serving;
mod simulated;
mod snapshots;
mod socket;
mod speed;
mod stock_clients;
mod stopping;
mod success;
mod sweeps;
mod training_on;

const FAMILIES: Families = Families::new(&[
    Family::of::<FactConfig>(),
    Family::of::<PlannerConfig>(),
    Family::of::<ControllerConfig>(),
    Family::of::<own_family::MlpConfig>(),
]);
