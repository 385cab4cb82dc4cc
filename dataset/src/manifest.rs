//! The one file that makes a folder of shards a dataset.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::require;
use crate::{Error, Result, Robot, Statistics, Store};

/// Raised whenever an older program would misread a dataset.
pub(crate) const FORMAT: u32 = 1;
const FOLDER: &str = "manifests";
/// Versions are numbered, and the highest one is current.
const FIRST_VERSION: &str = "manifests/00000001.json";

/// The fingerprint is the hash of this as compact JSON, so a field added later must not be written when it is unset.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub robot: Robot,
    pub encoder: Encoder,
    pub statistics: Statistics,
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
    /// In order of episode.
    pub shards: Vec<Shard>,
}

/// What turned the tiled views into latents. Latents of different identities must never be mixed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoder {
    pub name: String,
    pub identity: String,
    /// Channels, height, width.
    pub latent: [usize; 3],
}

/// An episode of the source that was left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub episode: u64,
    pub reason: String,
}

/// One episode's Parquet file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Shard {
    pub episode: u64,
    pub task: String,
    pub frames: usize,
    /// Frames between the starts of samples.
    pub stride: usize,
    pub held_out: bool,
    pub file: File,
    pub head_camera: Option<Film>,
    pub groups: Vec<Group>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct File {
    pub key: String,
    pub size: u64,
    pub sha256: String,
}

/// JPEGs, one after another.
#[derive(Serialize, Deserialize)]
pub(crate) struct Film {
    pub file: File,
    pub frame_sizes: Vec<usize>,
}

/// A row group: enough to fetch, check and decode it without the file's footer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Group {
    /// The anchor of the first row, where the first sample starts.
    pub frame: usize,
    pub rows: usize,
    pub samples: u32,
    pub offset: u64,
    /// The sizes of the column chunks, which follow one another from `offset`.
    pub columns: Vec<u32>,
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    fingerprint: String,
    dataset: T,
}

impl Shard {
    pub fn files(&self) -> impl Iterator<Item = &File> {
        std::iter::once(&self.file).chain(self.head_camera.as_ref().map(|film| &film.file))
    }
}

impl Group {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.columns.iter().copied().map(u64::from).sum::<u64>()
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The key of the current manifest, if the store holds a dataset.
pub(crate) fn newest(store: &Store) -> Result<Option<String>> {
    let is_version = |key: &String| {
        let number = key[FOLDER.len()..].strip_prefix('/').and_then(|name| name.strip_suffix(".json"));
        number.is_some_and(|number| number.len() == 8 && number.bytes().all(|digit| digit.is_ascii_digit()))
    };
    Ok(store.list(FOLDER)?.into_iter().map(|object| object.key).rfind(is_version))
}

impl Manifest {
    pub fn fingerprint(&self) -> Result<String> {
        let mut hash = Sha256::new();
        serde_json::to_writer(&mut hash, self).map_err(unwritable)?;
        Ok(hex::encode(hash.finalize()))
    }

    /// Returns false if another dataset got there first.
    pub fn commit(&self, store: &Store) -> Result<bool> {
        let envelope = Envelope { format: FORMAT, fingerprint: self.fingerprint()?, dataset: self };
        store.create(FIRST_VERSION, serde_json::to_vec(&envelope).map_err(unwritable)?.into())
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
        if dataset.fingerprint()? != fingerprint {
            return Err(damaged("does not match its own fingerprint, so it is corrupt or was edited".into()));
        }
        Ok((dataset, fingerprint))
    }
}

fn unwritable(error: serde_json::Error) -> Error {
    Error::System(format!("cannot write the manifest as JSON: {error}"))
}
