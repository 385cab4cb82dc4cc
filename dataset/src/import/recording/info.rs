//! `meta/info.json`: the features, and the templates of the other files' paths. Arrays are described in the same way.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_store::{Result, Store, require};
use serde::Deserialize;
use serde_json::Value;

use super::files::{read_text, unreadable_json};
use super::pick::Pick;
use crate::import::options::RATES;
use crate::names::tidy;

pub const INFO: &str = "meta/info.json";
const BOOKKEEPING: [&str; 5] = ["timestamp", "frame_index", "episode_index", "index", "task_index"];
const CHUNK_EPISODES: u64 = 1000;
/// The standard templates before version 3, and since.
const DATA_PATHS: [&str; 2] = [
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
];
const VIDEO_PATHS: [&str; 2] = [
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
];

#[derive(Default, Deserialize)]
pub struct Info {
    pub codebase_version: String,
    pub robot_type: Option<String>,
    pub fps: f64,
    pub features: BTreeMap<String, Feature>,
    chunks_size: Option<Whole>,
    data_path: Option<String>,
    video_path: Option<String>,
    /// Nothing depends on these three, so they may hold anything.
    #[serde(default)]
    total_episodes: Value,
    #[serde(default)]
    total_frames: Value,
    #[serde(default)]
    splits: Value,
    /// `None` for LeRobot's.
    #[serde(skip)]
    pub layout: Option<Layout>,
}

/// What is taken of a recording in HDF5 or Zarr unless the user chooses.
pub struct Layout {
    /// The format, for people.
    pub name: &'static str,
    pub state: Vec<Pick>,
    pub action: Vec<Pick>,
    pub environment: Option<&'static str>,
    /// The attribute that holds the task.
    pub task: Option<&'static str>,
}

#[derive(Default, Deserialize)]
pub struct Feature {
    pub dtype: String,
    #[serde(default)]
    shape: Value,
    #[serde(default)]
    names: Value,
    #[serde(default)]
    info: Value,
    #[serde(default)]
    video_info: Value,
}

/// A chunk, and a file in it.
pub type FileNumber = [u64; 2];

impl Info {
    pub fn read(store: &Store) -> Result<Info> {
        #[derive(Deserialize)]
        struct Version {
            codebase_version: String,
        }
        let cure = "give the root folder of a LeRobot recording, HDF5 files, or a Zarr replay buffer";
        let bytes = read_text(store, INFO, cure)?;
        let url = store.url(INFO);
        let Version { codebase_version } = serde_json::from_slice(&bytes).map_err(|e| unreadable_json(&url, e))?;
        require!(
            matches!(codebase_version.as_str(), "v2.0" | "v2.1" | "v3.0"),
            "{url} describes a LeRobot {codebase_version} recording, but import reads only v2.0, v2.1 and v3.0"
        );
        let info: Info = serde_json::from_slice(&bytes).map_err(|error| unreadable_json(&url, error))?;
        require!(RATES.contains(&info.fps), "{url} gives an fps of {}, which must be 1 to 1000", info.fps);
        require!(
            info.chunks_size != Some(Whole(0)),
            "{url} gives a chunks_size of 0; LeRobot's own is {CHUNK_EPISODES}"
        );
        for path in info.data_path.iter().chain(&info.video_path).chain(info.features.keys()) {
            check_inside(&url, path)?;
        }
        Ok(info)
    }

    pub fn of_arrays(robot: Option<&str>, fps: f64, features: BTreeMap<String, Feature>, layout: Layout) -> Info {
        Info { robot_type: robot.map(String::from), fps, features, layout: Some(layout), ..Info::default() }
    }

    /// The format, for people.
    pub fn format(&self) -> String {
        self.layout.as_ref().map_or_else(|| format!("LeRobot {}", self.codebase_version), |layout| layout.name.into())
    }

    /// What tells of the features, for errors.
    pub fn origin(&self) -> &'static str {
        if self.layout.is_some() { "the recording" } else { INFO }
    }

    /// The features that could be measurements.
    pub fn numeric_features(&self) -> Vec<&str> {
        let names = self.features.iter().filter(|(_, feature)| feature.is_numeric()).map(|(name, _)| name.as_str());
        names.filter(|name| !BOOKKEEPING.contains(name)).collect()
    }

    /// Whether a file may hold many episodes, as in version 3.
    pub fn shares_files(&self) -> bool {
        self.codebase_version == "v3.0"
    }

    /// The folders that the templates can lead to. `""` is the root.
    pub fn folders(&self) -> BTreeSet<&str> {
        let declared = self.data_path.iter().chain(&self.video_path).map(|template| {
            let top = template.trim_start_matches("./").split_once('/').map_or("", |(top, _)| top);
            if top.contains('{') { "" } else { top }
        });
        declared.chain(["meta", "data", "videos", "latents"]).collect()
    }

    /// Where an episode's table may be.
    pub fn table_keys(&self, episode: u64, file: Option<FileNumber>) -> Vec<String> {
        self.keys(episode, file, None)
    }

    pub fn video_keys(&self, episode: u64, file: Option<FileNumber>, camera: &str) -> Vec<String> {
        self.keys(episode, file, Some(camera))
    }

    /// Converters leave templates that match no file, so the version's standard one is the second choice.
    fn keys(&self, episode: u64, file: Option<FileNumber>, camera: Option<&str>) -> Vec<String> {
        let (declared, standard) = camera.map_or((&self.data_path, DATA_PATHS), |_| (&self.video_path, VIDEO_PATHS));
        let chunk_size = self.chunks_size.map_or(CHUNK_EPISODES, |size| size.0);
        let own_chunk = (!self.shares_files()).then(|| episode / chunk_size);
        let value = |name: &str| match name {
            "episode_index" => Some(episode.to_string()),
            "chunk_index" | "episode_chunk" => own_chunk.or(file.map(|[chunk, _]| chunk)).map(|n| n.to_string()),
            "file_index" | "episode_file" => file.map(|[_, file]| file.to_string()),
            "video_key" => Some(camera.unwrap_or("").to_string()),
            _ => None,
        };
        let templates = declared.as_deref().into_iter().chain([standard[usize::from(self.shares_files())]]);
        let mut keys: Vec<_> = templates.filter_map(|template| fill(template, value)).collect();
        keys.dedup();
        keys
    }

    /// Where it disagrees with the list of episodes. `rows` is `None` if that lacks a length.
    pub fn wrong_totals(&self, episodes: usize, rows: Option<usize>) -> Vec<String> {
        let mut warnings = Vec::new();
        let totals = [("episodes", &self.total_episodes, Some(episodes)), ("frames", &self.total_frames, rows)];
        for (what, total, listed) in totals {
            if let Some((total, listed)) = total.as_f64().zip(listed).filter(|&(total, n)| total != n as f64) {
                warnings.push(format!("{INFO} counts {total} {what}, but {listed} are listed, and only they are read"));
            }
        }
        if let Some(splits) = self.splits.as_object().filter(|splits| !splits.is_empty())
            && !splits.values().all(|range| *range == format!("0:{episodes}"))
        {
            warnings.push(format!("{INFO} has the splits {}, which are ignored: --holdout decides", self.splits));
        }
        warnings
    }
}

pub fn check_inside(file: &str, path: &str) -> Result<()> {
    let is_inside = !path.starts_with('/') && path.split(['/', '\\']).all(|part| part != "..");
    let cure = "make it relative to the recording's root";
    require!(is_inside, "{file} names {path:?}, which leads outside the recording; {cure}");
    Ok(())
}

/// Fills `{name}` and `{name:06d}` as Python does. `None` if the template has anything else.
fn fill(template: &str, value: impl Fn(&str) -> Option<String>) -> Option<String> {
    let mut parts = template.trim_start_matches("./").split('{');
    let mut key = parts.next()?.to_string();
    for part in parts {
        let (field, after) = part.split_once('}')?;
        let (name, format) = field.split_once(':').unwrap_or((field, ""));
        let digits = format.trim_end_matches('d');
        let width = if digits.is_empty() { 0 } else { usize::from(digits.parse::<u8>().ok()?) };
        key += &format!("{:0>width$}{after}", value(name)?);
    }
    Some(key)
}

impl Feature {
    pub fn new(dtype: &str, shape: &[usize], names: &[String]) -> Feature {
        Feature { dtype: dtype.into(), shape: shape.into(), names: names.into(), ..Feature::default() }
    }

    /// The names of its columns, which recordings write as a list, a list in a list, or lists in an object.
    pub fn names(&self) -> Vec<String> {
        strings(&self.names).iter().map(|name| tidy(name)).collect()
    }

    pub fn shape(&self) -> Vec<usize> {
        self.shape.as_array().into_iter().flatten().filter_map(Value::as_f64).map(|length| length as usize).collect()
    }

    /// The declared width. The tables may know better.
    pub fn width(&self) -> usize {
        self.shape().into_iter().fold(1, usize::saturating_mul)
    }

    pub fn is_numeric(&self) -> bool {
        !matches!(self.dtype.as_str(), "video" | "image" | "string" | "other")
    }

    pub fn is_colour_camera(&self) -> bool {
        let is_depth = |info: &Value| info["video.is_depth_map"] == true || info["is_depth_map"] == true;
        matches!(self.dtype.as_str(), "video" | "image") && !is_depth(&self.info) && !is_depth(&self.video_info)
    }

    /// Whether it is declared to have one channel.
    pub fn is_grey(&self) -> bool {
        let is_grey = |info: &Value| {
            info["video.channels"] == 1
                || info["video.pix_fmt"].as_str().is_some_and(|format| format.starts_with("gray"))
        };
        matches!(self.shape()[..], [_, _, 1] | [1, _, _] | [_, _]) || is_grey(&self.info) || is_grey(&self.video_info)
    }

    pub fn is_in_tables(&self) -> bool {
        self.dtype != "video"
    }
}

pub fn strings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

/// An index or a count in JSON, which pandas may have written as `3.0`.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Whole(pub u64);

impl TryFrom<f64> for Whole {
    type Error = String;

    fn try_from(number: f64) -> Result<Whole, String> {
        match f64::from(number as u32) == number {
            true => Ok(Whole(number as u64)),
            false => Err(format!("{number} is not a whole number from 0 to {}", u32::MAX)),
        }
    }
}
