//! Data-parallel training of any model family: the step loop, the sharded optimizer, validation and replay.
//!
//! A job has two sides. Each rank runs [`train`](train::train), which computes and uploads, and tells its
//! [`Supervisor`](job::Supervisor) what happened. One supervisor holds the run's writer, and is the only one to record
//! metrics and commit checkpoints.
//!
//! ```
//! use lockstep_policy::family::Families;
//! use lockstep_trainer::config_source::ConfigSource;
//!
//! fn micro_batches(families: Families) -> lockstep_run::Result<usize> {
//!     let config = ConfigSource::read(families, "fact_base", &["batch.micro=8".into()])?.resolve()?;
//!     Ok(config.batch.micro_batches())
//! }
//! ```

mod agreement;
pub mod bench;
mod blame;
mod checkpoint;
pub mod config_source;
mod evaluation;
pub mod export;
pub mod hardware;
mod history;
pub mod job;
mod join;
mod module;
mod passes;
pub mod plan;
mod prefetcher;
pub mod process_group;
pub mod replay;
pub mod replica;
pub mod scoring;
pub mod snapshot;
mod snapshotter;
mod speed;
mod stepper;
pub mod train;
pub mod trained;
