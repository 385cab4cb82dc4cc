//! The one file that makes a folder of shards a dataset.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use lockstep_store::{Error, Result, Store, require};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::file::{File, sha256};
use crate::robot::Robot;
use crate::statistics::{ChunkStatistics, Statistics};
use crate::{HORIZON, TOUCH_FRAMES};

/// The column `state`, which follows `episode`, `frame` and `latent`.
pub(crate) const FIRST_LIST: usize = 3;
/// Raised whenever an older program would misread a dataset.
pub(crate) const FORMAT: u32 = 5;
const FOLDER: &str = "manifests";

/// The fingerprint is the hash of this as compact JSON, so a field added later must not be written when it is unset.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub robot: Robot,
    pub encoder: Encoder,
    pub statistics: Statistics,
    /// The episodes that were left out, in order of id.
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
    /// One shard for each episode, in order of id.
    pub shards: Vec<Shard>,
    /// The stored tally, from which the statistics come and to which an append adds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sketches: Option<File>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Text>,
    /// Each id from which episodes are of another recording, and its number. The first recording is 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_recordings: Vec<(u64, usize)>,
    /// Whether a row is a node, and not a block.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nodes: bool,
    /// The statistics for other lengths of chunk, in order of horizon.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chunk_statistics: Vec<ChunkStatistics>,
}

/// What turned the tiled views into latents. Latents of different identities must never be mixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoder {
    /// The kind of encoder, such as `pixels`.
    pub name: String,
    /// The kind together with what tells its weights from others.
    pub identity: String,
    /// The shape of a latent: channels, height, width.
    pub latent: [usize; 3],
}

impl Encoder {
    /// The encoder of a robot without cameras.
    pub fn none() -> Encoder {
        Encoder { name: "none".into(), identity: "none".into(), latent: [0; 3] }
    }

    /// Whether there are no latents, as the robot has no cameras.
    pub fn is_none(&self) -> bool {
        *self == Encoder::none()
    }

    /// Whether the latents came with the recording, which need not have had its cameras.
    pub fn is_precomputed(&self) -> bool {
        self.name == "precomputed"
    }
}

/// An episode of the source that was left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    /// The episode's id.
    pub episode: u64,
    /// What is wrong with it.
    pub reason: String,
}

/// One episode's Parquet file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shard {
    /// The episode's id.
    pub episode: u64,
    /// The task at the first frame.
    pub task: String,
    /// The episode's length.
    pub frames: usize,
    /// Frames between the starts of samples.
    pub(crate) stride: usize,
    /// Whether it is kept for evaluation.
    pub held_out: bool,
    pub(crate) file: File,
    pub(crate) head_camera: Option<Video>,
    pub(crate) groups: Vec<Group>,
    /// Each frame at which the task changes, and the new task.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) later_tasks: Vec<(usize, String)>,
    /// A hash of the recorded values, by which an append knows it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<String>,
    /// The phrases with which its nodes are labelled.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub phrases: BTreeSet<String>,
}

/// JPEGs, one after another.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Video {
    pub file: File,
    pub frame_sizes: Vec<usize>,
}

/// A row group: enough to fetch, check and decode it without the file's footer.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    /// The anchor of the first row, where the first sample starts.
    pub frame: usize,
    /// The number of rows.
    pub rows: usize,
    pub(crate) samples: u32,
    pub(crate) offset: u64,
    /// The sizes of the column chunks, which follow one another from `offset`. That of the images is not among them.
    pub(crate) columns: Vec<u32>,
    pub(crate) crc32: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) images: Option<GroupImages>,
}

/// What a row group with images has besides.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct GroupImages {
    /// The size of their column chunk, which follows the others.
    pub size: u32,
    /// The checksum of the column chunks between the latents and the images.
    pub crc32_without_latents: u32,
}

/// What encoded a dataset's instructions. Those of different identities must never be mixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TextEncoding {
    /// The kind of encoder, and what tells its weights from others.
    pub identity: String,
    /// Numbers in a token.
    pub width: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Text {
    pub encoding: TextEncoding,
    pub files: Vec<TextFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TextFile {
    pub file: File,
    /// The tasks, in the order of the file.
    pub tasks: Vec<EncodedTask>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct EncodedTask {
    pub task: String,
    pub tokens: usize,
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    fingerprint: String,
    dataset: T,
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "episode {}: {}", self.episode, self.reason)
    }
}

impl Shard {
    pub(crate) fn files(&self) -> impl Iterator<Item = &File> {
        std::iter::once(&self.file).chain(self.head_camera.as_ref().map(|video| &video.file))
    }

    pub(crate) fn has_images(&self) -> bool {
        self.groups.first().is_some_and(|group| group.images.is_some())
    }

    pub(crate) fn tasks(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.task).chain(self.later_tasks.iter().map(|(_, task)| task))
    }

    pub(crate) fn task_at(&self, frame: usize) -> &str {
        self.later_tasks.iter().rfind(|(from, _)| *from <= frame).map_or(&self.task, |(_, task)| task)
    }
}

impl Group {
    /// A group that has not been written yet.
    pub fn new(frame: usize, rows: usize, samples: usize) -> Group {
        Group { frame, rows, samples: samples as u32, offset: 0, columns: Vec::new(), crc32: 0, images: None }
    }

    pub(crate) fn anchors(&self) -> impl Iterator<Item = usize> + use<> {
        (self.frame..).step_by(HORIZON).take(self.rows)
    }

    pub(crate) fn has_anchor(&self, frame: usize) -> bool {
        self.has_frame(frame) && (frame - self.frame).is_multiple_of(HORIZON)
    }

    /// The frames whose states and actions its rows hold. They may reach past the episode's end.
    pub(crate) fn frames(&self) -> Range<usize> {
        self.frame..self.frame + self.rows * HORIZON
    }

    pub(crate) fn has_frame(&self, frame: usize) -> bool {
        self.frames().contains(&frame)
    }

    pub(crate) fn has_touch(&self, frame: usize) -> bool {
        (self.frame..self.frames().end - HORIZON + TOUCH_FRAMES).contains(&(frame + HORIZON - 1))
    }

    /// The group as it is fetched. One with images can do without its columns up to the latents, which then are empty.
    pub(crate) fn part(&self, with_latents: bool) -> Cow<'_, Group> {
        let Some(images) = self.images.filter(|_| !with_latents) else { return Cow::Borrowed(self) };
        let mut part = Group { crc32: images.crc32_without_latents, ..self.clone() };
        for size in part.columns.iter_mut().take(FIRST_LIST) {
            part.offset += u64::from(std::mem::take(size));
        }
        Cow::Owned(part)
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.columns.iter().copied().map(u64::from).sum::<u64>()
    }
}

/// A short hash of plain data.
pub fn hash_of(value: &impl Serialize) -> String {
    sha256(&json(value))[..16].into()
}

pub(crate) fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data is JSON")
}

pub(crate) fn key(version: u32) -> String {
    format!("{FOLDER}/{version:08}.json")
}

/// The current version, if the store holds a dataset. Versions count from 1.
pub(crate) fn newest(store: &Store) -> Result<Option<u32>> {
    let version = |listed: &str| {
        let number = listed[FOLDER.len()..].strip_prefix('/')?.strip_suffix(".json")?.parse().ok();
        number.filter(|&version| key(version) == listed)
    };
    Ok(store.list(FOLDER)?.iter().filter_map(|object| version(&object.key)).max())
}

impl Manifest {
    pub fn training(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().filter(|shard| !shard.held_out)
    }

    pub fn held_out(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter().filter(|shard| shard.held_out)
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.shards.iter().flat_map(Shard::files).chain(self.shared_files())
    }

    /// The files that belong to no one episode.
    pub fn shared_files(&self) -> impl Iterator<Item = &File> {
        self.text.iter().flat_map(|text| &text.files).map(|text| &text.file).chain(&self.sketches)
    }

    pub fn shard(&self, episode: u64) -> Option<&Shard> {
        self.shards.binary_search_by_key(&episode, |shard| shard.episode).ok().map(|at| &self.shards[at])
    }

    pub fn has_skipped(&self, episode: u64) -> bool {
        self.skipped.binary_search_by_key(&episode, |skipped| skipped.episode).is_ok()
    }

    /// The id after all that are taken or skipped.
    pub fn next_id(&self) -> u64 {
        let last = self.shards.last().map(|shard| shard.episode);
        last.max(self.skipped.last().map(|skipped| skipped.episode)).map_or(0, |last| last + 1)
    }

    pub fn recording_of(&self, episode: u64) -> usize {
        self.later_recordings.iter().rfind(|(from, _)| *from <= episode).map_or(0, |&(_, number)| number)
    }

    /// The distinct tasks, sorted.
    pub fn tasks(&self) -> Vec<String> {
        self.shards.iter().flat_map(Shard::tasks).collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// The tasks and the phrases, each once.
    pub fn texts(&self) -> Vec<String> {
        let texts = self.shards.iter().flat_map(|shard| shard.tasks().chain(&shard.phrases));
        texts.collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }

    fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        serde_json::to_writer(&mut hash, self).expect("plain data is JSON");
        hex::encode(hash.finalize())
    }

    /// Returns the fingerprint, or `None` if another manifest got there first.
    pub fn commit(&self, store: &Store, version: u32) -> Result<Option<String>> {
        let envelope = Envelope { format: FORMAT, fingerprint: self.fingerprint(), dataset: self };
        let created = store.create(&key(version), json(&envelope).into())?;
        Ok(created.then_some(envelope.fingerprint))
    }

    /// Returns the manifest and its fingerprint.
    pub fn parse(bytes: &Bytes, url: &str) -> Result<(Manifest, String)> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let damaged = |problem: String| Error::Damaged { url: url.into(), problem };
        let unreadable = |error| damaged(format!("is not a readable manifest ({error})"));
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Version { format } = serde_json::from_slice(bytes).map_err(unreadable)?;
        require!(
            format <= FORMAT,
            "{url} has dataset format {format}, but this lockstep reads only up to {FORMAT}; upgrade lockstep"
        );
        let Envelope::<Manifest> { fingerprint, dataset, .. } = serde_json::from_slice(bytes).map_err(unreadable)?;
        if dataset.fingerprint() != fingerprint {
            return Err(damaged("does not match its own fingerprint, so it is corrupt or was edited".into()));
        }
        Ok((dataset, fingerprint))
    }
}
