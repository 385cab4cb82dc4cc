//! What has been converted so far. It is kept in the dataset's store until the manifest is written, so that an import
//! can go on after a kill, and so that its parts need nothing else in common.

use std::collections::HashMap;
use std::sync::LazyLock;

use lockstep_store::{Result, Store};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::file::File;
use crate::manifest::{FORMAT, Shard, hash_of, json};
use crate::tally::Tally;
use crate::writer::{Writer, stored_files};

/// Receipts of another version or format are not used.
pub const PROGRAM: (&str, u32) = (env!("CARGO_PKG_VERSION"), FORMAT);
const FOLDER: &str = "importing";
/// The keys of receipts and of tallies.
static KEYS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"^{FOLDER}/[0-9a-f]+/episode-[0-9]{{6,}}(\.json|-[0-9a-f]{{8}}\.bin)$")).expect("it is valid")
});
static REVISIONS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"^{FOLDER}/revision-[0-9a-f]+\.txt$")).expect("it is valid"));

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    /// A hash of the episode's entry, and of its files' names and sizes, and of its id in the dataset.
    pub files: String,
    /// A hash of its rows and latents, if they could be read.
    pub contents: Option<String>,
    pub outcome: Outcome,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Written(Box<Written>),
    Skipped(String),
}

#[derive(Serialize, Deserialize)]
pub struct Written {
    pub shard: Shard,
    pub tally: File,
    pub warnings: Vec<String>,
}

/// The receipts of one import. Imports that would write different shards do not see each other's.
pub struct Receipts {
    store: Store,
    folder: String,
}

/// The receipts and the dataset's files at one moment.
pub struct Listing<'a> {
    receipts: &'a Receipts,
    sizes: HashMap<String, u64>,
}

pub(super) fn any_left(store: &Store) -> Result<bool> {
    Ok(store.list(FOLDER)?.iter().any(|object| KEYS.is_match(&object.key)))
}

pub fn remove_all(store: &Store) {
    // Two parts that finish together trip over each other here, and what is left does no harm.
    store.delete_below(FOLDER, |key| KEYS.is_match(key) || REVISIONS.is_match(key)).ok();
}

/// Where the parts of the import with these `settings` agree on a commit.
pub(super) fn revision_key(settings: &impl Serialize) -> String {
    format!("{FOLDER}/revision-{}.txt", hash_of(settings))
}

impl Receipts {
    /// `settings` are all that shapes a shard apart from its episode, [`PROGRAM`] included.
    pub fn new(store: &Store, settings: &impl Serialize) -> Receipts {
        Receipts { store: store.clone(), folder: format!("{FOLDER}/{}", hash_of(settings)) }
    }

    fn key(&self, episode: u64) -> String {
        format!("{}/episode-{episode:06}.json", self.folder)
    }

    pub fn put(&self, episode: u64, receipt: &Receipt) -> Result<()> {
        self.store.put(&self.key(episode), json(receipt).into())
    }

    pub fn put_tally(&self, writer: &Writer, episode: u64, tally: &Tally) -> Result<File> {
        writer.put(&self.folder, &format!("episode-{episode:06}"), "bin", tally.to_bytes())
    }

    /// Spares those of an append that is under way.
    pub fn remove(&self) {
        self.store.delete_below(FOLDER, |key| key.starts_with(&self.folder) && KEYS.is_match(key)).ok();
    }

    /// For a part that is done while others are not. Parts that were given other flags would never complete it.
    pub fn warn_of_other_settings(&self) -> Result<()> {
        let is_foreign = |key: &str| KEYS.is_match(key) && !key.starts_with(&self.folder);
        if self.store.list(FOLDER)?.iter().any(|object| is_foreign(&object.key)) {
            let url = self.store.url("");
            tracing::warn!(
                "{url} also has episodes that were imported with other flags; give every part the same ones"
            );
        }
        Ok(())
    }

    pub fn list(&self) -> Result<Listing<'_>> {
        // A receipt is written after its files, so it is listed before them.
        let own = self.store.list(&self.folder)?.into_iter().map(|object| (object.key, object.size));
        Ok(Listing { receipts: self, sizes: own.chain(stored_files(&self.store)?).collect() })
    }
}

impl Listing<'_> {
    pub fn has(&self, episode: u64) -> bool {
        self.sizes.contains_key(&self.receipts.key(episode))
    }

    /// `None` unless it is there, is about these `files`, and all that it refers to is there too.
    pub fn get(&self, episode: u64, files: &str) -> Result<Option<Receipt>> {
        let bytes = if self.has(episode) { self.receipts.store.get(&self.receipts.key(episode))? } else { None };
        let is_whole = |receipt: &Receipt| match &receipt.outcome {
            Outcome::Written(written) => {
                written.shard.files().chain([&written.tally]).all(|file| self.sizes.get(&file.key) == Some(&file.size))
            }
            Outcome::Skipped(_) => true,
        };
        let receipt = bytes.and_then(|bytes| serde_json::from_slice::<Receipt>(&bytes).ok());
        Ok(receipt.filter(|receipt| receipt.files == files && is_whole(receipt)))
    }
}
