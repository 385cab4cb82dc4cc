//! Robot datasets for `lockstep`: the shard format, import, the sample order and a streaming loader.
//!
//! A dataset is immutable Parquet shards and a manifest in a [`Store`](lockstep_store::Store). Which sample a (step, slot) gets depends on
//! the seed and the dataset alone, so a loader has no state to save. Every call blocks, and must come from a plain
//! thread rather than an async task.
//!
//! ```
//! use lockstep_dataset::{Augmentation, Loader, LoaderConfig, Sampling, SynthOptions, synth};
//!
//! let folder = tempfile::tempdir()?;
//! let options = SynthOptions { episodes: 1, seed: 0, holdout: None, stride: 16 };
//! let dataset = synth(&folder.path().to_string_lossy(), &options, &|_, _| {})?;
//!
//! let (slots, first_step) = (4..8, 90_000);
//! let (sampling, augmentation) = (Sampling::default(), Augmentation::OFF);
//! let config = LoaderConfig { seed: 0, global_batch: 8, slots, first_step, sampling, augmentation };
//! assert_eq!(Loader::start(&dataset, config)?.next_batch()?.len(), 4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod angles;
mod blocks;
mod dataset;
mod eef62;
pub mod episode;
mod file;
mod held_out;
mod image_columns;
mod images;
pub mod import;
mod lanes;
mod loader;
pub mod manifest;
mod matching;
mod mixture;
pub mod names;
pub mod nodes;
mod order;
mod page;
pub mod pixels;
mod random;
mod ranges;
mod robot;
pub mod row_groups;
mod sample;
mod shard;
mod sketch;
mod slots;
mod statistics;
mod summary;
pub mod synth;
pub mod tally;
mod targets;
mod text;
mod units;
mod verify;
mod views;
mod workers;
pub mod writer;

pub use angles::Angle;
pub use bytes::Bytes;
pub use dataset::{Adaptation, Dataset, EpisodeEntry};
pub use held_out::HeldOutEpisode;
pub use image::RgbImage;
pub use images::{Augmentation, IMAGE_SIZE, ImageInput};
pub use import::{
    Channels, EpisodeList, Flip, ImportOptions, Instructions, Latents, Part, dry_run, import, import_part,
};
pub use loader::{Loader, LoaderConfig};
pub use manifest::{Encoder, Skipped, TextEncoding};
pub use matching::{Matching, Member};
pub use mixture::{Exclusion, Mixture};
pub use order::{Order, Pick};
pub use random::Random;
pub use robot::{ActionKind, Camera, Robot, Touch, View};
pub use sample::{Extra, Sample, Sampling};
pub use slots::Slots;
pub use statistics::{ColumnRange, Quantiles, Scale, Statistics};
pub use summary::Summary;
pub use synth::{Outcome, Simulator, SynthOptions, synth, synth_with_recoveries};
pub use text::{HASHED_WIDTH, MAX_TOKENS, TextEncoder, Tokens, hashed_tokens};
pub use units::Units;
pub use views::{BLACK, FrameEncoder, latent_of};

/// The default number of rows in an action chunk. It is also the number of frames in a shard's row.
pub const HORIZON: usize = 16;
/// The default frames a second, and those of EEF62 data.
pub const RATE_HZ: u32 = 20;
/// The most rows that a chunk can have.
pub const MAX_HORIZON: usize = 256;
/// The most observations that a block can have.
pub const MAX_HISTORY: usize = 32;
/// The most blocks that a sample can have.
pub const MAX_BLOCKS: usize = 4;
/// Frames of touch in a shard's row: t-15 ..= t+12 for the anchor t. The window at offset o is o..o+16 of these.
pub const TOUCH_FRAMES: usize = 28;

/// A callback that is told how many units of work are done, and how many there are, from several threads.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);
