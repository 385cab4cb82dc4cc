//! The folder in which LeRobot saves a policy, written and read.

mod files;
mod normalisation;
mod read;
mod write;

pub(crate) use read::Saved;
pub use read::{UNKNOWN_RATE, with_names_of};
pub use write::write;
