//! Robot datasets for `lockstep`: the shard format, import, the sample order and a streaming loader.
//!
//! A dataset is immutable Parquet shards and a manifest in a [`Store`]. Which sample a (step, slot) gets depends on
//! the seed and the dataset alone, so a loader has no state to save. Every call blocks, and must come from a plain
//! thread rather than an async task.
//!
//! ```
//! use lockstep_dataset::{Loader, LoaderConfig, SynthOptions, synth};
//!
//! let folder = tempfile::tempdir()?;
//! let options = SynthOptions { episodes: 1, seed: 0, holdout: None, stride: 16 };
//! let dataset = synth(&folder.path().to_string_lossy(), &options, &|_, _| {})?;
//!
//! let (slots, first_step) = (4..8, 90_000);
//! let config = LoaderConfig { seed: 0, global_batch: 8, slots, first_step, blocks: 4, width: 64, text: false };
//! assert_eq!(Loader::start(&dataset, config)?.next_batch()?.len(), 4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod dataset;
mod eef62;
mod episode;
mod error;
mod held_out;
mod import;
mod lanes;
mod loader;
mod manifest;
mod mixture;
pub mod nodes;
mod order;
mod page;
mod pixels;
mod random;
mod robot;
mod row_groups;
mod sample;
mod shard;
mod sketch;
mod statistics;
mod store;
mod summary;
mod synth;
mod tally;
mod text;
mod units;
mod verify;
mod views;
mod workers;
mod writer;

pub use bytes::Bytes;
pub use dataset::Dataset;
pub use error::{Error, Result};
pub use held_out::HeldOutEpisode;
pub use image::RgbImage;
pub use import::{DryRun, FrameEncoder, ImportOptions, Instructions, Latents, Part, dry_run, import, import_part};
pub use loader::{Loader, LoaderConfig};
pub use manifest::{Encoder, Skipped};
pub use mixture::{Exclusion, Mixture};
pub use order::{Order, Pick};
pub use random::Random;
pub use robot::{ActionKind, Camera, Robot, Touch, View};
pub use sample::Sample;
pub use statistics::{Quantiles, Statistics};
pub use store::{Object, Store};
pub use summary::Summary;
pub use synth::{Outcome, Simulator, SynthOptions, synth, synth_with_recoveries};
pub use text::{MAX_TOKENS, TextEncoder, TextEncoding};
pub use units::Units;
pub use views::latent_of;

/// Frames in a block, which is also the distance between the anchors of a sample's blocks.
pub const HORIZON: usize = 16;
/// Frames a second, in every dataset.
pub const RATE_HZ: u32 = 20;
/// The most blocks that a sample can have.
pub const MAX_BLOCKS: usize = 4;
/// A block anchored at t holds touch for frames t-15 ..= t+12, so its window at offset o is frames o..o+16 of these.
pub const TOUCH_FRAMES: usize = 28;

/// Told how many units of work are done, and how many there are. Called from several threads.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);
