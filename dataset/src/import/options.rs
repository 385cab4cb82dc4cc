//! What a user may choose about an import.

use std::sync::Arc;

use crate::error::require;
use crate::{ActionKind, Encoder, Result, TextEncoder};

const MAX_PARTS: usize = 10_000;
/// Evaluation needs few episodes, and each one that is held out keeps its video.
const MOST_HELD_OUT_BY_DEFAULT: usize = 10;

#[derive(Clone)]
pub struct ImportOptions {
    /// Keeps the last usable episodes for evaluation. By default a tenth: at most 10, and at least 1 if there are 2.
    /// An append keeps the earlier ones, and by default adds none.
    pub holdout: Option<usize>,
    pub stride: usize,
    /// Lists unusable episodes in the manifest and leaves them out, instead of failing.
    pub skip_bad: bool,
    /// Adds the episodes that the dataset lacks, as a new version of it.
    pub append: bool,
    /// Head, left wrist and right wrist, with `none` for a place that stays black. `None` chooses by name.
    pub cameras: Option<Vec<String>>,
    /// Features to put side by side. `None` takes the standard one.
    pub state_columns: Option<Vec<String>>,
    pub action_columns: Option<Vec<String>>,
    /// A feature, or `none`.
    pub touch_column: Option<String>,
    /// By default EEF62 becomes deltas, and other actions stay as recorded.
    pub actions: Option<ActionKind>,
    /// By default the recording's own if it has any, else `pixels`.
    pub latents: Option<Latents>,
    /// By default the recording's own if they can be understood, else none.
    pub instructions: Option<Instructions>,
}

#[derive(Clone)]
pub enum Latents {
    Pixels,
    /// From the recording, which does not tell what made them. The user may, by a name.
    Precomputed(Option<String>),
    Encoded(Arc<dyn FrameEncoder>),
}

#[derive(Clone)]
pub enum Instructions {
    None,
    Precomputed,
    Encoded(Arc<dyn TextEncoder>),
}

pub trait FrameEncoder: Send + Sync {
    fn describe(&self) -> Encoder;

    /// From tiles of 160 rows of 320 RGB pixels, one after another, to their latents.
    fn encode(&self, tiles: &[u8]) -> Vec<f32>;
}

/// One of several processes that share an import.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl Default for ImportOptions {
    fn default() -> ImportOptions {
        ImportOptions {
            holdout: None,
            stride: 1,
            skip_bad: false,
            append: false,
            cameras: None,
            state_columns: None,
            action_columns: None,
            touch_column: None,
            actions: None,
            latents: None,
            instructions: None,
        }
    }
}

impl ImportOptions {
    /// How many of this many new episodes to hold out.
    pub(super) fn held_out_of(&self, usable: usize) -> usize {
        let tenth = (usable / 10).clamp(1, MOST_HELD_OUT_BY_DEFAULT).min(usable.saturating_sub(1));
        self.holdout.unwrap_or(if self.append { 0 } else { tenth })
    }
}

impl Part {
    pub(super) const WHOLE: Part = Part { index: 0, count: 1 };

    /// Parts may be numbered from 0 or from 1.
    pub fn new(number: usize, count: usize) -> Result<Part> {
        require!((1..=MAX_PARTS).contains(&count), "--parts is {count}, but must be from 1 to {MAX_PARTS}");
        require!(number <= count, "there is no part {number} of --parts {count}; number them from 0 or from 1");
        Ok(Part { index: number % count, count })
    }

    /// Neighbours stay together, as they may share files.
    pub(super) fn of<T>(self, all: &[T]) -> &[T] {
        &all[all.len() * self.index / self.count..all.len() * (self.index + 1) / self.count]
    }
}
