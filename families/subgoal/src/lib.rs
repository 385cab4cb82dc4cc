//! Two families for tasks that need memory. A planner reads a whole episode and names the next subgoal, and a
//! controller acts on it. `docs/planner.md` describes them, their importer, their simulator and their figures.
//!
//! ```
//! use lockstep_policy::family::ModelConfig;
//! use lockstep_subgoal::PlannerConfig;
//!
//! assert_eq!(PlannerConfig::default().build().parameter_count(), 7_715_030);
//! ```

pub mod agent;
mod checks;
pub mod closed_loop;
mod controller;
pub mod encoders;
pub mod evaluation;
mod family;
pub mod figures;
pub mod loaded;
pub mod log;
mod metrics;
pub mod nodes;
mod overlay;
pub mod place_in_order;
mod planner;
pub mod robomme;
pub mod setup;
#[cfg(test)]
#[path = "../../../nn/src/testing.rs"]
mod testing;
mod widths;

pub use controller::network::{ControllerConfig, PredictionType};
pub use planner::network::PlannerConfig;
