//! What a model family implements, and all that is written once over it.
//!
//! A family's [`ModelConfig`](family::ModelConfig) is its `model.*` keys, and builds a [`Model`](model::Model), which
//! the trainer steps. A model that is also an [`Actor`](actor::Actor) gets open-loop scores, a monitoring video, an
//! [export](export::Export) that checks itself, and a [`Policy`](policy::Policy) for a robot.
//! `docs/your-model.md` walks through one.
//!
//! ```
//! use burn::tensor::Device;
//! use lockstep_policy::batch::Batch;
//!
//! let mut batch = Batch::default();
//! batch.add("state", [[1.0, 2.0], [3.0, 4.0]]);
//! assert_eq!(batch.upload(&Device::flex()).rows("state", 2).dims(), [2, 2]);
//! ```

pub mod actor;
pub mod batch;
pub mod convertible;
pub mod export;
mod exporter;
pub mod family;
pub mod features;
pub mod lerobot;
mod load;
pub mod model;
pub mod observation;
pub mod open_loop;
pub mod output;
pub mod policy;
pub mod prefix;
pub mod success;

pub use lockstep_store::{Error, Result, require};
