//! An open dataset, and checked reads of its parts.

use std::sync::Arc;

use bytes::Bytes;

use crate::manifest::{self, File, Group, Manifest, Shard};
use crate::shard::{Layout, Rows};
use crate::{Encoder, Error, Result, Robot, Statistics, Store};

/// Bytes that are wrong this many times are wrong in the store, not on the wire.
const DOWNLOADS: usize = 4;

/// One version of a dataset. Cheap to clone.
#[derive(Clone)]
pub struct Dataset(Arc<Opened>);

struct Opened {
    store: Store,
    manifest: Manifest,
    fingerprint: String,
    layout: Layout,
}

impl Dataset {
    pub fn open(url: &str) -> Result<Dataset> {
        Dataset::open_in(Store::open(url)?)
    }

    pub fn open_in(store: Store) -> Result<Dataset> {
        let Some(key) = manifest::newest(&store)? else { return Err(no_dataset(&store)) };
        let (manifest, fingerprint) = download(&store, &key, |bytes| Manifest::parse(&bytes, &store.url(&key)))?;
        let layout = Layout::new(&manifest.robot, &manifest.encoder)?;
        Ok(Dataset(Arc::new(Opened { store, manifest, fingerprint, layout })))
    }

    pub fn url(&self) -> String {
        self.0.store.url("")
    }

    /// A hash of the content, in hex. It does not depend on where the dataset is stored.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }

    pub fn robot(&self) -> &Robot {
        &self.0.manifest.robot
    }

    pub fn encoder(&self) -> &Encoder {
        &self.0.manifest.encoder
    }

    pub fn statistics(&self) -> &Statistics {
        &self.0.manifest.statistics
    }

    /// Training samples in an epoch.
    pub fn samples(&self) -> u64 {
        let training = self.0.manifest.shards.iter().filter(|shard| !shard.held_out);
        training.flat_map(|shard| &shard.groups).map(|group| u64::from(group.samples)).sum()
    }

    /// The ids of the held-out episodes, ascending.
    pub fn held_out(&self) -> Vec<u64> {
        self.0.manifest.shards.iter().filter(|shard| shard.held_out).map(|shard| shard.episode).collect()
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.store
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub(crate) fn read_file(&self, file: &File) -> Result<Bytes> {
        download(self.store(), &file.key, |bytes| {
            self.check_size(file, bytes.len() as u64)?;
            if manifest::sha256(&bytes) != file.sha256 {
                return Err(self.damaged(file, "is corrupt: its checksum is wrong".into()));
            }
            Ok(bytes)
        })
    }

    /// Reads and decodes every group of a shard.
    pub(crate) fn read_shard(&self, shard: &Shard) -> Result<impl Iterator<Item = Result<Rows>>> {
        let bytes = self.read_file(&shard.file)?;
        Ok(shard.groups.iter().map(move |group| {
            let bytes = bytes.slice(group.range().start as usize..group.range().end as usize);
            self.decode(shard, group, &bytes)
        }))
    }

    /// One ranged read, repeated if what arrives is damaged.
    pub(crate) async fn fetch_group(&self, shard: &Shard, group: &Group) -> Result<Bytes> {
        let mut problem = "";
        for _ in 0..DOWNLOADS {
            let bytes = self.store().fetch_range(&shard.file.key, group.range()).await?;
            let bytes = bytes.ok_or_else(|| missing(self.store(), &shard.file.key))?;
            let whole = bytes.len() as u64 == group.range().end - group.offset;
            if whole && crc32fast::hash(&bytes) == group.crc32 {
                return Ok(bytes);
            }
            problem = if whole { "has a wrong checksum" } else { "is cut short" };
        }
        Err(self.damaged(&shard.file, format!("is corrupt: the row group at byte {} {problem}", group.offset)))
    }

    pub(crate) fn decode(&self, shard: &Shard, group: &Group, bytes: &Bytes) -> Result<Rows> {
        self.0.layout.decode(shard.episode, group, bytes).map_err(|error| {
            self.damaged(&shard.file, format!("has an unreadable row group at byte {} ({error})", group.offset))
        })
    }

    pub(crate) fn check_size(&self, file: &File, size: u64) -> Result<()> {
        if size != file.size {
            return Err(self.damaged(file, format!("is corrupt: it has {size} bytes instead of {}", file.size)));
        }
        Ok(())
    }

    fn damaged(&self, file: &File, problem: String) -> Error {
        Error::Damaged { url: self.store().url(&file.key), problem }
    }
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Dataset").field(&self.url()).finish()
    }
}

/// Reads a whole object, and again if `check` finds it damaged.
fn download<T>(store: &Store, key: &str, check: impl Fn(Bytes) -> Result<T>) -> Result<T> {
    let mut downloads = 0;
    loop {
        downloads += 1;
        match check(store.get(key)?.ok_or_else(|| missing(store, key))?) {
            Err(Error::Damaged { .. }) if downloads < DOWNLOADS => {}
            outcome => return outcome,
        }
    }
}

pub(crate) fn missing(store: &Store, key: &str) -> Error {
    Error::Damaged { url: store.url(key), problem: "is missing".into() }
}

fn no_dataset(store: &Store) -> Error {
    let advice = if store.get("meta/info.json").is_ok_and(|info| info.is_some()) {
        "it looks like a LeRobot recording, which `lockstep data import` converts"
    } else if store.list("shards").is_ok_and(|shards| !shards.is_empty()) {
        "it has shards but no manifest, so its import has not finished; run that again"
    } else {
        "check the location, or make one with `lockstep data import` or `lockstep data synth`"
    };
    Error::Invalid(format!("there is no dataset at {}: {advice}", store.url("")))
}
