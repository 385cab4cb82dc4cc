//! Checkpoints: safetensors files of whole tensors, then a manifest that commits them.

mod kind;
mod progress;
mod shares;

pub use kind::CheckpointKind;
pub use progress::{Progress, Score};
pub use shares::{PendingCheckpoints, RankFiles, ReplicaMismatch, assemble};

use std::collections::BTreeMap;

use bytes::Bytes;
use lockstep_dataset::Units;
use lockstep_store::Store;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::{format, require};

/// Bytes that are wrong this many times are wrong in the store, not on the wire.
const DOWNLOADS: usize = 3;

pub(crate) const MANIFEST: &str = "manifest.json";

/// What was read from a checkpoint, or how it is damaged.
pub type Intact<T> = std::result::Result<T, String>;

/// A checkpoint's manifest. Its checksum is over this as JSON, so a new field must not be written when it is unset.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The step and the counters.
    pub progress: Progress,
    /// A hash of all weights, which is the same on any number of ranks.
    pub weights_digest: String,
    /// The safetensors files.
    pub files: Vec<File>,
    /// Each dataset's robot and statistics, so that the weights can be used without it. Ranks are not sent them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub datasets: Vec<Units>,
    /// The id of the run that it belongs to. Those of run format 1 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// The folder that it is in.
    #[serde(skip)]
    pub kind: CheckpointKind,
}

/// One of the numbers that the optimizer keeps for each element of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OptimizerState {
    /// The f32 master weights.
    Weights,
    /// Adam's first moment.
    AdamM,
    /// Adam's second moment.
    AdamV,
    /// The exponential moving average of the weights.
    #[serde(rename = "average")]
    Ema,
}

impl OptimizerState {
    /// How the names of its files begin.
    pub fn name(self) -> &'static str {
        ["weights", "adam_m", "adam_v", "average"][self as usize]
    }
}

/// One safetensors file of a checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    /// The name in the checkpoint's folder.
    pub name: String,
    /// What its tensors hold.
    #[serde(rename = "part")]
    pub state: OptimizerState,
    /// The size in bytes.
    pub size: u64,
    /// The hash of the whole file.
    pub sha256: String,
    /// The tensors, in order.
    pub tensors: Vec<Entry>,
}

/// One tensor in a checkpoint's file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The parameter's name.
    pub name: String,
    /// The parameter's shape, or in a snapshot the length of one rank's part of it.
    pub shape: Vec<usize>,
    /// Where in the flat parameter that part begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<usize>,
    /// The hash of the little-endian values. Only weights have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    checksum: String,
    #[serde(flatten)]
    checkpoint: Checkpoint,
}

/// The SHA-256 of these bytes, in hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

impl Checkpoint {
    /// The step after which it was saved.
    pub fn step(&self) -> u64 {
        self.progress.step
    }

    /// Whether it is the copy in `best`, from which no job resumes.
    pub fn is_best(&self) -> bool {
        self.kind == CheckpointKind::Best
    }

    /// The key of one of its files.
    pub fn key(&self, name: &str) -> String {
        self.kind.key(self.step(), name)
    }

    /// Whether it has files of this state.
    pub fn has(&self, state: OptimizerState) -> bool {
        self.files.iter().any(|file| file.state == state)
    }

    /// The EMA if it has one, unless `raw`.
    pub fn weights_to_use(&self, raw: bool) -> OptimizerState {
        if self.has(OptimizerState::Ema) && !raw { OptimizerState::Ema } else { OptimizerState::Weights }
    }

    pub(crate) fn commit(&self, store: &Store) -> Result<()> {
        let manifest = Manifest { checksum: self.checksum(), checkpoint: self.clone() };
        Ok(store.put(&self.key(MANIFEST), format::encode(&manifest))?)
    }

    /// Reads and verifies the manifest of a step.
    pub fn read(store: &Store, kind: CheckpointKind, step: u64) -> Result<Intact<Self>> {
        let key = kind.key(step, MANIFEST);
        let problem = match format::decode(&store.get(&key)?.unwrap_or_default(), &store.url(&key))? {
            Ok(Manifest { checksum, checkpoint }) if checksum != checkpoint.checksum() => "fails its checksum".into(),
            Ok(Manifest { checkpoint, .. }) if checkpoint.progress.step != step => "belongs to another step".into(),
            Ok(Manifest { checkpoint, .. }) => return Ok(Ok(Checkpoint { kind, ..checkpoint })),
            Err(error) => format!("is unreadable ({error})"),
        };
        Ok(Err(format!("{} {problem}", store.url(&key))))
    }

    pub(crate) fn is_of(&self, id: Option<&String>) -> bool {
        self.run.as_ref().zip(id).is_none_or(|(own, id)| own == id)
    }

    pub(crate) fn check_is_of(&self, id: Option<&String>, store: &Store) -> Result<()> {
        let folder = store.url(self.key("").trim_end_matches('/'));
        require!(self.is_of(id), "{folder} belongs to another run than the config.json beside it; move it away");
        Ok(())
    }

    fn checksum(&self) -> String {
        sha256(&serde_json::to_vec(self).expect("a manifest is plain data"))
    }

    /// Refuses it unless it has exactly these names and shapes.
    pub fn check_fits<'a>(
        &'a self,
        parameters: impl IntoIterator<Item = (&'a String, &'a Vec<usize>)>,
        run: &str,
    ) -> Result<()> {
        let stored: BTreeMap<_, _> = self.files.iter().flat_map(|f| &f.tensors).map(|e| (&e.name, &e.shape)).collect();
        let wanted = BTreeMap::from_iter(parameters);
        let describe = |shape: Option<&&Vec<usize>>| shape.map_or("absent".into(), |shape| format!("{shape:?}"));
        for name in stored.keys().chain(wanted.keys()) {
            require!(
                stored.get(name) == wanted.get(name),
                "the checkpoints of {run} are of another model: {name} is {} there and {} here; keep the model, or begin a new --run without them",
                describe(stored.get(name)),
                describe(wanted.get(name))
            );
        }
        Ok(())
    }
}

impl File {
    /// Downloads the file, and verifies its size and hash.
    pub fn download(&self, store: &Store, checkpoint: &Checkpoint) -> Result<Intact<Bytes>> {
        let key = checkpoint.key(&self.name);
        let mut problem = String::new();
        for _ in 0..DOWNLOADS {
            match store.get(&key)?.ok_or("is missing".into()).and_then(|bytes| self.verified(bytes)) {
                Ok(bytes) => return Ok(Ok(bytes)),
                Err(found) => problem = found,
            }
        }
        Ok(Err(format!("{} {problem}", store.url(&key))))
    }

    /// The bytes, if they have the file's size and hash. The problem is the end of a sentence about the file.
    pub fn verified(&self, bytes: Bytes) -> Intact<Bytes> {
        if bytes.len() as u64 != self.size {
            return Err(format!("has {} bytes, not {}", bytes.len(), self.size));
        }
        if sha256(&bytes) == self.sha256 { Ok(bytes) } else { Err("fails its checksum".into()) }
    }
}

impl Entry {
    /// The number of values.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The error for a run of which no checkpoint can be read.
pub fn all_damaged(store: &Store) -> Error {
    let folder = store.url(CheckpointKind::Recent.folder());
    Error::BadInput(format!(
        "every checkpoint in {folder} is damaged; restore one from a copy, or start again with a new --run"
    ))
}
