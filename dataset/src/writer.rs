//! Writes a dataset: shards from any thread and in any order, then the manifest.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::episode::{Episode, MAX_FRAMES};
use crate::error::require;
use crate::manifest::{self, File, Film, Manifest, Shard};
use crate::pool::Pools;
use crate::shard::Layout;
use crate::store::Object;
use crate::{Dataset, Encoder, Error, Result, Robot, Skipped, Store};

pub(crate) const SHARDS: &str = "shards";
pub(crate) const CAMERAS: &str = "cameras";

/// Every rank holds the index in memory, at about 100 bytes a row group.
const MAX_GROUPS: usize = 2_000_000;
pub(crate) const MAX_EPISODES: usize = 100_000;

pub(crate) struct Writer {
    store: Store,
    robot: Robot,
    encoder: Encoder,
    layout: Layout,
    stride: usize,
    pools: Pools,
    written: Mutex<Written>,
}

#[derive(Default)]
struct Written {
    shards: Vec<Shard>,
    groups: usize,
}

/// What the manifest records about the source.
#[derive(Default)]
pub(crate) struct Notes {
    pub skipped: Vec<Skipped>,
    pub warnings: Vec<String>,
}

/// Opens the place for a new dataset, so that a wrong one shows before any work.
pub(crate) fn open_target(out: &str, stride: usize) -> Result<Store> {
    require!((1..=MAX_FRAMES).contains(&stride), "--stride is {stride}, but must be from 1 to {MAX_FRAMES}");
    let store = Store::open(out)?;
    if manifest::newest(&store)?.is_some() {
        return Err(occupied(&store));
    }
    Ok(store)
}

/// Makes a dataset of the episodes that `fill` adds. If that fails, what it wrote is removed.
pub(crate) fn write_dataset(
    store: Store,
    robot: Robot,
    encoder: Encoder,
    stride: usize,
    fill: impl FnOnce(&Writer) -> Result<Notes>,
) -> Result<Dataset> {
    let (layout, pools) = (Layout::new(&robot, &encoder)?, Pools::new(&robot));
    let writer = Writer { store, robot, encoder, layout, stride, pools, written: Mutex::default() };
    match fill(&writer) {
        Ok(notes) => writer.commit(notes),
        Err(error) => {
            // A store that has just failed would only make us wait again.
            if !matches!(error, Error::Unavailable { .. }) {
                writer.discard().ok();
            }
            Err(error)
        }
    }
}

fn occupied(store: &Store) -> Error {
    Error::Invalid(format!("{} already holds a dataset; choose another --out, or delete it first", store.url("")))
}

impl Writer {
    pub fn add(&self, episode: Episode, held_out: bool) -> Result<()> {
        // Evaluation may start at any frame.
        let stride = if held_out { 1 } else { self.stride };
        let encoded = self.layout.encode(&episode, stride);
        let (bytes, groups) =
            encoded.map_err(|error| Error::System(format!("cannot encode episode {}: {error}", episode.id)))?;
        let file = self.put(SHARDS, episode.id, "parquet", bytes)?;
        let mut head_camera = None;
        if !episode.head_camera.is_empty() {
            let file = self.put(CAMERAS, episode.id, "mjpeg", episode.head_camera.concat())?;
            head_camera = Some(Film { file, frame_sizes: episode.head_camera.iter().map(Vec::len).collect() });
        }
        if !held_out {
            self.pools.add(&self.robot, &episode);
        }
        let (frames, mut written) = (episode.frames(), self.written());
        written.groups += groups.len();
        let task = episode.task;
        written.shards.push(Shard { episode: episode.id, task, frames, stride, held_out, file, head_camera, groups });
        require!(
            written.groups <= MAX_GROUPS,
            "the dataset would have more than {MAX_GROUPS} row groups; use a larger --stride or fewer episodes"
        );
        Ok(())
    }

    /// The name includes a hash, so that two writers at one URL cannot replace each other's files.
    fn put(&self, folder: &str, episode: u64, extension: &str, bytes: Vec<u8>) -> Result<File> {
        let sha256 = manifest::sha256(&bytes);
        let key = format!("{folder}/episode-{episode:06}-{}.{extension}", &sha256[..8]);
        let file = File { key, size: bytes.len() as u64, sha256 };
        self.store.put(&file.key, bytes.into())?;
        Ok(file)
    }

    fn commit(self, notes: Notes) -> Result<Dataset> {
        let mut shards = std::mem::take(&mut self.written().shards);
        require!(shards.iter().any(|shard| !shard.held_out), "no episode is left to train on; lower --holdout");
        shards.sort_by_key(|shard| shard.episode);
        let (statistics, Notes { skipped, warnings }) = (self.pools.statistics(), notes);
        let manifest = Manifest { robot: self.robot, encoder: self.encoder, statistics, skipped, warnings, shards };
        if !manifest.commit(&self.store)? {
            return Err(occupied(&self.store));
        }
        // Shards of an interrupted try would be read along by whoever globs the folder.
        let own: HashSet<_> = manifest.shards.iter().map(|shard| &shard.file.key).collect();
        for Object { key, .. } in self.store.list(SHARDS)? {
            if key.starts_with("shards/episode-") && !own.contains(&key) {
                self.store.delete(&key)?;
            }
        }
        Dataset::open_in(self.store)
    }

    fn discard(&self) -> Result<()> {
        // Another writer may have committed the same files meanwhile.
        if manifest::newest(&self.store)?.is_some() {
            return Ok(());
        }
        self.written().shards.iter().flat_map(Shard::files).try_for_each(|file| self.store.delete(&file.key))
    }

    fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
