//! A recording's `meta/` folder.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use crate::error::require;
use crate::writer::MAX_EPISODES;
use crate::{Error, Result, Store};

const INFO: &str = "meta/info.json";
const EPISODES: &str = "meta/episodes.jsonl";
const DATA_PATH: &str = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet";
const VIDEO_PATH: &str = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4";
const CHUNK_EPISODES: u64 = 1000;

pub(super) struct Meta {
    pub info: Info,
    /// In order of id.
    pub episodes: Vec<Entry>,
}

#[derive(Deserialize)]
pub(super) struct Info {
    pub robot_type: Option<String>,
    pub fps: f64,
    pub features: BTreeMap<String, Feature>,
    total_episodes: Option<usize>,
    chunks_size: Option<u64>,
    data_path: Option<String>,
    video_path: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Feature {
    pub dtype: String,
    #[serde(default)]
    pub shape: Vec<u32>,
    #[serde(default)]
    names: Value,
    #[serde(default)]
    info: Value,
    #[serde(default)]
    video_info: Value,
}

#[derive(Deserialize)]
pub(super) struct Entry {
    #[serde(rename = "episode_index")]
    pub id: u64,
    pub length: Option<usize>,
    #[serde(default)]
    tasks: Value,
}

impl Meta {
    pub fn read(store: &Store, warnings: &mut Vec<String>) -> Result<Meta> {
        let info = read_info(store)?;
        let (bytes, url) = (read(store, EPISODES, "restore it")?, store.url(EPISODES));
        let lines = serde_json::Deserializer::from_slice(&bytes).into_iter::<Entry>();
        let mut episodes = lines.collect::<serde_json::Result<Vec<_>>>().map_err(|error| unreadable(&url, error))?;
        let count = episodes.len();
        require!((1..=MAX_EPISODES).contains(&count), "{url} lists {count} episodes; import takes 1 to {MAX_EPISODES}");
        episodes.sort_by_key(|entry| entry.id);
        for pair in episodes.windows(2) {
            require!(pair[0].id != pair[1].id, "{url} lists episode {} twice; remove one of the lines", pair[0].id);
        }
        if let Some(total) = info.total_episodes.filter(|&total| total != count) {
            warnings.push(format!("{INFO} counts {total} episodes, but only the {count} of {EPISODES} were read"));
        }
        Ok(Meta { info, episodes })
    }
}

fn read_info(store: &Store) -> Result<Info> {
    #[derive(Deserialize)]
    struct Version {
        codebase_version: String,
    }
    let (bytes, url) = (read(store, INFO, "give the root folder of a LeRobot recording")?, store.url(INFO));
    let Version { codebase_version } = serde_json::from_slice(&bytes).map_err(|error| unreadable(&url, error))?;
    require!(
        matches!(codebase_version.as_str(), "v2.0" | "v2.1"),
        "{url} describes a LeRobot {codebase_version} recording, but this version imports only v2.0 and v2.1"
    );
    let info: Info = serde_json::from_slice(&bytes).map_err(|error| unreadable(&url, error))?;
    require!((1.0..=1000.0).contains(&info.fps), "{url} gives an fps of {}, which must be from 1 to 1000", info.fps);
    require!(info.chunks_size != Some(0), "{url} gives a chunks_size of 0; LeRobot's own is {CHUNK_EPISODES}");
    for path in info.data_path.iter().chain(&info.video_path).chain(info.features.keys()) {
        require!(
            !path.starts_with('/') && !path.split('/').any(|part| part == ".."),
            "{url} names {path:?}, which leads outside the recording; make it relative to the recording's root"
        );
    }
    Ok(info)
}

fn read(store: &Store, key: &str, cure: &str) -> Result<Bytes> {
    let bytes = store.get(key)?.ok_or_else(|| Error::Invalid(format!("{} is missing; {cure}", store.url(key))))?;
    refuse_lfs_pointer(&store.url(key), &bytes)?;
    Ok(bytes.slice_ref(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)))
}

fn unreadable(url: &str, error: serde_json::Error) -> Error {
    Error::Invalid(format!("cannot read {url}: {error}; correct it, and save it as JSON in UTF-8"))
}

pub(super) fn refuse_lfs_pointer(name: &str, start: &[u8]) -> Result<()> {
    let is_pointer = start.starts_with(b"version https://git-lfs");
    require!(!is_pointer, "{name} is a Git LFS pointer, not the file itself; run `git lfs pull`");
    Ok(())
}

impl Info {
    /// Where an episode's table may be.
    pub fn table_keys(&self, episode: u64) -> Vec<String> {
        self.keys(self.data_path.as_deref(), DATA_PATH, episode, "")
    }

    pub fn video_keys(&self, episode: u64, camera: &str) -> Vec<String> {
        self.keys(self.video_path.as_deref(), VIDEO_PATH, episode, camera)
    }

    /// Converters leave templates that match no file, so the standard one is the second choice.
    fn keys(&self, declared: Option<&str>, standard: &str, episode: u64, camera: &str) -> Vec<String> {
        let chunk = episode / self.chunks_size.unwrap_or(CHUNK_EPISODES);
        let value = |name: &str| match name {
            "episode_index" => Some(episode.to_string()),
            "episode_chunk" => Some(chunk.to_string()),
            "video_key" => Some(camera.to_string()),
            _ => None,
        };
        let mut keys: Vec<_> = declared.into_iter().chain([standard]).filter_map(|path| fill(path, value)).collect();
        keys.dedup();
        keys
    }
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
    /// The names of its columns, which recordings write as a list, a list in a list, or lists in an object.
    pub fn names(&self) -> Vec<String> {
        strings(&self.names)
    }

    pub fn is_depth(&self) -> bool {
        let flagged = |info: &Value| info["video.is_depth_map"] == true || info["is_depth_map"] == true;
        flagged(&self.info) || flagged(&self.video_info)
    }
}

impl Entry {
    pub fn task(&self) -> String {
        strings(&self.tasks).join("; ")
    }
}

fn strings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}
