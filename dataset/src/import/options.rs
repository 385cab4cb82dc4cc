//! What a user may choose about an import.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use lockstep_store::{Error, Result, invalid, require};
use serde::Serialize;

use crate::robot::ActionKind;
use crate::text::TextEncoder;
use crate::views::FrameEncoder;

/// The rows a second that a recording may have.
pub(super) const RATES: RangeInclusive<f64> = 1.0..=1000.0;
const MAX_PARTS: usize = 10_000;

/// The flags of `lockstep data import`.
#[derive(Clone)]
pub struct ImportOptions {
    /// Keeps this many episodes for evaluation, spread over the tasks. By default a tenth or one of each task, and at
    /// most 10. An append keeps the earlier ones, and by default adds none.
    pub holdout: Option<usize>,
    /// The episodes to keep for evaluation, in place of that.
    pub holdout_ids: Option<EpisodeList>,
    /// The episodes to import. `None` takes all.
    pub episodes: Option<EpisodeList>,
    /// Frames a second. By default the recording's, but 20 for EEF62, and the dataset's for an append.
    pub rate: Option<f64>,
    /// The action columns that add up when the rate changes, or `none`. By default values and names tell.
    pub step_columns: Option<Vec<String>>,
    /// Leaves out the frames before the robot first moves and after it last does.
    pub trim_idle: bool,
    /// Frames between the starts of training samples.
    pub stride: usize,
    /// Lists unusable episodes in the manifest and leaves them out, instead of failing.
    pub skip_bad: bool,
    /// Adds the episodes that the dataset lacks, as a new version of it.
    pub append: bool,
    /// Head, left wrist and right wrist, with `none` for a place that stays black, and then any cameras outside the tile.
    /// `None` takes all, and places them by name.
    pub cameras: Option<Vec<String>>,
    /// The longer side of the stored images, or 0 for none. By default 320, and the dataset's for an append.
    pub image_size: Option<usize>,
    /// The features, or columns of them, that make up the state. `None` takes the standard one.
    pub state_columns: Option<Vec<String>>,
    /// The same for the action.
    pub action_columns: Option<Vec<String>>,
    /// The feature that holds the environment's state, or `none`.
    pub environment_column: Option<String>,
    /// The feature that holds touch, or `none`.
    pub touch_column: Option<String>,
    /// The task of all episodes, in place of the recording's.
    pub task: Option<String>,
    /// The column or the attribute that holds the task.
    pub task_column: Option<String>,
    /// Rows a second of HDF5 or Zarr. By default what the recording states.
    pub fps: Option<f64>,
    /// How the images of HDF5 or Zarr are flipped. By default LIBERO's are turned upright, and others stay.
    pub flip: Option<Flip>,
    /// The order of their colours. By default ALOHA's JPEGs have blue first, and others red.
    pub channels: Option<Channels>,
    /// Takes a chunk that an array of HDF5 or Zarr lacks to hold its fill value, instead of failing.
    pub fill_missing_chunks: bool,
    /// How actions are learnt. By default EEF62 becomes deltas, and other actions stay as recorded.
    pub actions: Option<ActionKind>,
    /// Where latents come from. By default the recording's own if it has any, else `pixels`.
    pub latents: Option<Latents>,
    /// Where instruction tokens come from. By default the recording's own if they can be understood, else none.
    pub instructions: Option<Instructions>,
}

/// How images are flipped on their way into a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Flip {
    /// They stay as they are.
    None,
    /// Top and bottom change places.
    Vertical,
    /// So do left and right, which is a turn by 180°.
    Both,
}

/// The order in which a recording holds the colours of a pixel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Channels {
    /// Red, green and blue.
    Rgb,
    /// Blue, green and red, as OpenCV has them.
    Bgr,
}

impl FromStr for Flip {
    type Err = Error;

    fn from_str(text: &str) -> Result<Flip> {
        match text.to_lowercase().as_str() {
            "none" => Ok(Flip::None),
            "vertical" => Ok(Flip::Vertical),
            "both" => Ok(Flip::Both),
            _ => Err(invalid!("use none, vertical or both")),
        }
    }
}

impl FromStr for Channels {
    type Err = Error;

    fn from_str(text: &str) -> Result<Channels> {
        match text.to_lowercase().as_str() {
            "rgb" => Ok(Channels::Rgb),
            "bgr" => Ok(Channels::Bgr),
            _ => Err(invalid!("use rgb or bgr")),
        }
    }
}

/// Where a dataset's latents come from.
#[derive(Clone)]
pub enum Latents {
    /// What a robot without cameras gets, whatever was asked for.
    None,
    /// The images themselves, scaled down.
    Pixels,
    /// The recording's own, with the user's name for what made them.
    Precomputed(Option<String>),
    /// A network's encoding of the images.
    Encoded(Arc<dyn FrameEncoder>),
}

/// Where a dataset's instruction tokens come from.
#[derive(Clone)]
pub enum Instructions {
    /// None are stored, so a model gets the built-in ones.
    None,
    /// The recording's `text_cache.npz`.
    Precomputed,
    /// A network's encoding of the tasks.
    Encoded(Arc<dyn TextEncoder>),
}

/// One of several processes that share an import.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub(super) index: usize,
    pub(super) count: usize,
}

impl ImportOptions {
    /// The first flag that is given of those for HDF5 and Zarr.
    pub fn flag_for_arrays(&self) -> Option<&'static str> {
        let given = [self.fps.is_some(), self.flip.is_some(), self.channels.is_some(), self.fill_missing_chunks];
        let mut flags = ["--fps", "--flip", "--channels", "--fill-missing-chunks"].into_iter().zip(given);
        flags.find(|&(_, is_given)| is_given).map(|(flag, _)| flag)
    }

    /// Refuses what is wrong for any recording.
    pub(super) fn check(&self) -> Result<()> {
        if let Some(fps) = self.fps {
            require!(RATES.contains(&fps), "--fps is {fps}, but must be from 1 to 1000");
        }
        require!(self.task.is_none() || self.task_column.is_none(), "give --task or --task-column, not both");
        Ok(())
    }

    /// Those of a recording's episodes that are to be imported. Refuses lists that name others.
    pub(super) fn choose_episodes(&self, mut ids: Vec<u64>, url: &str) -> Result<Vec<u64>> {
        if let Some(wanted) = &self.episodes {
            wanted.check("--episodes", &ids, url)?;
            ids.retain(|&id| wanted.contains(id));
        }
        self.holdout_ids.iter().try_for_each(|held_out| held_out.check("--holdout-ids", &ids, url))?;
        Ok(ids)
    }
}

impl Default for ImportOptions {
    fn default() -> ImportOptions {
        ImportOptions {
            holdout: None,
            holdout_ids: None,
            episodes: None,
            rate: None,
            step_columns: None,
            trim_idle: false,
            environment_column: None,
            stride: 1,
            skip_bad: false,
            append: false,
            cameras: None,
            image_size: None,
            state_columns: None,
            action_columns: None,
            touch_column: None,
            task: None,
            task_column: None,
            fps: None,
            flip: None,
            channels: None,
            fill_missing_chunks: false,
            actions: None,
            latents: None,
            instructions: None,
        }
    }
}

impl Part {
    /// The only part of an import that is not shared.
    pub const WHOLE: Part = Part { index: 0, count: 1 };

    /// Part `number` of `count`, which may be numbered from 0 or from 1.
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

/// Episodes as a user lists them: `0-9,12`.
#[derive(Clone, Debug)]
pub struct EpisodeList(Vec<RangeInclusive<u64>>);

impl EpisodeList {
    /// Whether the list has this episode.
    pub fn contains(&self, id: u64) -> bool {
        self.0.iter().any(|range| range.contains(&id))
    }

    /// Refuses what names none of `ids`, or reaches past them. Those are ascending, and are the episodes of `url`.
    pub fn check(&self, flag: &str, ids: &[u64], url: &str) -> Result<()> {
        let (first, last) = (ids[0], ids[ids.len() - 1]);
        for range in &self.0 {
            let next = ids.get(ids.partition_point(|id| id < range.start()));
            let (from, to) = (range.start(), range.end());
            let given = if from == to { from.to_string() } else { format!("{from}-{to}") };
            require!(
                next.is_some_and(|id| id <= to) && *to <= last,
                "{flag} has {given}, but {url} has only {} episodes from {first} to {last}; a range includes its end",
                ids.len()
            );
        }
        Ok(())
    }
}

impl FromStr for EpisodeList {
    type Err = Error;

    /// Brackets, spaces and dashes may be those of a list that was pasted.
    fn from_str(text: &str) -> Result<EpisodeList> {
        let range = |item: &str| {
            let (from, to) = item.split_once(['-', '–']).unwrap_or((item, item));
            let range = from.trim().parse().ok()?..=to.trim().parse().ok()?;
            Some(range).filter(|range| !range.is_empty())
        };
        let wrong = |item: &str| invalid!("{item:?} is not an episode or a range of them; write a list such as 0-9,12");
        let items = text.trim().trim_start_matches('[').trim_end_matches([']', ',']).split(',');
        items.map(|item| range(item).ok_or_else(|| wrong(item.trim()))).collect::<Result<_>>().map(EpisodeList)
    }
}
