//! Checkpoints in memory. Each rank copies its share of the weights and the optimizer's state into safetensors files,
//! and gives them to two supervisors' caches. No rank waits for another to do so.

mod cache;

pub use cache::{Cache, CacheAddress, Inventory, Keep, Kept};

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lockstep_run::checkpoint::{File, Intact, Progress};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);

/// Tells a snapshot from all others of its run. Later ones are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SnapshotId {
    /// The attempt whose ranks took it.
    pub attempt: u64,
    /// The step after which they did.
    pub step: u64,
}

/// The manifest of one rank's part of a snapshot.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) id: SnapshotId,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) progress: Progress,
    pub(crate) files: Vec<File>,
}

/// What a rank reports once its share has reached the caches, or has failed to.
#[derive(Serialize, Deserialize)]
pub struct Copied {
    /// The snapshot's step.
    pub step: u64,
    /// The time that it may have taken from the steps.
    pub cost: Duration,
    /// The step of a checkpoint that ranks which resume from this snapshot would never make. It must be committed first.
    pub waits_for: Option<u64>,
    /// Why a cache has not got it.
    pub failure: Option<String>,
}

/// A snapshot of which every share is in some cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// Which one it is.
    pub id: SnapshotId,
    pub(crate) progress: Progress,
    pub(crate) files: Vec<File>,
    /// The caches that hold each file, by its name.
    holders: BTreeMap<String, Vec<CacheAddress>>,
}

/// What the caches of a job's supervisors hold together.
pub enum Found {
    /// No snapshot of the job's recipe.
    Nothing,
    /// Only some shares of the snapshot of this step.
    Part(u64),
    /// A snapshot, and the last steps' metrics up to it as lines of JSON.
    Whole(Box<Snapshot>, BTreeMap<u64, String>),
}

impl Found {
    /// Only the newest word of a leader counts. A cache that has missed it may hold what has been given up since.
    pub fn among(caches: &[(CacheAddress, &Inventory)], recipe: &str) -> Found {
        let newest = caches.iter().map(|(_, inventory)| &inventory.keep).max_by_key(|keep| keep.through);
        let Some(&Kept { id, .. }) = newest.and_then(|keep| keep.kept.as_ref()).filter(|kept| kept.recipe == recipe)
        else {
            return Found::Nothing;
        };
        let (mut shares, mut holders, mut rows) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (address, Inventory { keep, shares: held }) in caches {
            for share in held.iter().filter(|share| share.id == id) {
                shares.insert(share.rank, share);
                share.files.iter().for_each(|file| holders.entry(file.name.clone()).or_default().push(address.clone()));
            }
            if keep.kept.as_ref().is_some_and(|kept| kept.id == id) {
                rows.extend(keep.rows.clone());
            }
        }
        let Some(first) = shares.values().next().filter(|first| first.ranks == shares.len()) else {
            return Found::Part(id.step);
        };
        let files = shares.values().flat_map(|share| share.files.clone()).collect();
        Found::Whole(Snapshot { id, progress: first.progress.clone(), files, holders }.into(), rows)
    }
}

impl Snapshot {
    /// Fetches and verifies a file. Caches that do not answer are tried for as long as `patience`, within which the
    /// leader notices a lost one and starts over.
    pub(crate) fn fetch(&self, file: &File, patience: Duration) -> Intact<Bytes> {
        let began = Instant::now();
        loop {
            let (mut problem, mut all_answered) = (String::new(), true);
            for holder in &self.holders[&file.name] {
                let answer = holder.get(file, patience).map_err(|error| format!("cannot be fetched: {error}"));
                all_answered &= answer.is_ok();
                match answer.and_then(|bytes| file.verified(bytes)) {
                    Ok(bytes) => return Ok(bytes),
                    Err(found) => problem = format!("{} at {} {found}", file.name, holder.address),
                }
            }
            if all_answered || began.elapsed() > patience {
                return Err(problem);
            }
            std::thread::sleep(BETWEEN_TRIES);
        }
    }
}

/// The processor time that the calling thread has used.
pub(crate) fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests;
