//! How a job gets over faults.

use serde::{Deserialize, Serialize};
use validator::Validate;

/// The table `recovery`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, Validate)]
pub struct RecoveryConfig {
    /// How many restarts without a new checkpoint or snapshot end the job.
    #[validate(range(min = 0, max = 1_000_000))]
    pub max_restarts: usize,
    /// Whether the ranks keep their state in the supervisors' memory.
    #[serde(default = "on")]
    pub snapshots: bool,
    /// The fewest nodes with which the job goes on, or 0 for half.
    #[serde(default)]
    #[validate(range(min = 0, max = 65_535))]
    pub min_nodes: usize,
    /// How long a job waits for a lost node's replacement.
    #[serde(default = "three_seconds")]
    #[validate(range(min = 0, max = 86_400))]
    pub replace_seconds: u64,
    /// How long a process may be silent before it counts as dead.
    #[validate(range(min = 2, max = 86_400))]
    pub silence_seconds: u64,
    /// How long a rank may make no progress.
    #[validate(range(min = 1, max = 86_400))]
    pub hang_seconds: u64,
    /// How long a job with too few nodes waits for more.
    #[validate(range(min = 1, max = 604_800))]
    pub join_seconds: u64,
    /// How long saving may take after a stop signal. Slurm warns at most 65,535 s before the time limit.
    #[validate(range(min = 1, max = 65_535))]
    pub grace_seconds: u64,
}

// Run format 1 has neither key.
fn on() -> bool {
    true
}

fn three_seconds() -> u64 {
    3
}

impl RecoveryConfig {
    /// The fewest nodes with which a job of `nodes` goes on.
    pub fn fewest_of(&self, nodes: usize) -> usize {
        if self.min_nodes == 0 { nodes.div_ceil(2) } else { self.min_nodes.min(nodes) }
    }
}
