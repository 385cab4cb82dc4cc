//! Objects under one prefix of a folder, a bucket or a repository of the Hub, with retries. Every call blocks, and
//! must come from a plain thread rather than an async task.
//!
//! ```
//! let folder = tempfile::tempdir()?;
//! let store = lockstep_store::Store::open(&folder.path().to_string_lossy())?;
//! store.put("notes/today", "hello".into())?;
//! assert_eq!(store.get("notes/today")?, Some("hello".into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod aws;
mod browse;
mod connect;
mod create;
mod error;
mod hub;
mod models;
mod pin;
mod probe;
mod retry;
mod settings;

pub use browse::Folder;
pub use error::{Error, Result};
pub use models::{cached_model, fetch_model};

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;
use tokio::sync::OnceCell;
use walkdir::WalkDir;

/// An object larger than two parts is uploaded in parts.
const PART_BYTES: usize = 8 << 20;
const MAX_PARTS: usize = 10_000;
const PARTS_IN_FLIGHT: usize = 4;
const DELETES_IN_FLIGHT: usize = 8;

/// A prefix in a local folder or in `s3://`, `gs://` or `az://`. Keys are relative to it, with `/` between parts.
#[derive(Clone)]
pub struct Store(Arc<Connection>, Option<Arc<pin::Pin>>);

struct Connection {
    objects: Box<dyn ObjectStore>,
    prefix: Path,
    place: Place,
    /// How long a store that has answered before may fail.
    patience: Duration,
    /// Whether the endpoint is known to be right.
    answered: AtomicBool,
    /// Whether the store has taken the credentials.
    accepted: AtomicBool,
    /// Whether the latest request has failed, and is being tried again.
    is_away: AtomicBool,
    has_conditional_writes: OnceCell<bool>,
}

type Variables = BTreeMap<String, String>;
/// A client, the prefix within it, and where they lead.
type Parts = (Box<dyn ObjectStore>, Path, Place);

enum Place {
    Folder(PathBuf),
    Bucket(Box<Bucket>),
}

struct Bucket {
    url: String,
    /// The part of a custom endpoint that is safe to show.
    endpoint: Option<String>,
    /// What to check when access is denied.
    credentials: &'static str,
    renewal: Renewal,
    hub: Option<hub::Repository>,
}

/// Who replaces credentials that have expired.
enum Renewal {
    /// They are in variables, which a process gets only once.
    Never {
        expires: bool,
    },
    Chain(Arc<aws::Chain>),
    ByLibrary,
}

/// An entry of a listing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    /// Its key, relative to the store's root.
    pub key: String,
    /// Its length in bytes.
    pub size: u64,
}

/// The Tokio runtime of all stores. It is small, since many ranks may share a machine.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(2).max_blocking_threads(8).thread_name("store").enable_all().build()
    });
    RUNTIME.as_ref().map_err(|error| Error::System(format!("cannot start the storage threads: {error}")))
}

fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

impl Store {
    /// Opens a path or a URL, set up by the provider's environment variables. Creates and contacts nothing.
    pub fn open(url: &str) -> Result<Store> {
        Store::with_variables(url, environment())
    }

    /// Like [`Store::open`], but also for `hf://`, which can only be read.
    pub fn open_source(url: &str) -> Result<Store> {
        Ok(Store(Arc::new(connect::connect(url, &environment().collect(), true)?), None))
    }

    /// Like [`Store::open_source`], where `hf://OWNER/NAME` is a model.
    pub fn open_model(url: &str) -> Result<Store> {
        let model =
            url.strip_prefix("hf://").filter(|rest| !rest.starts_with("models/") && !rest.starts_with("datasets/"));
        Store::open_source(&model.map_or(url.into(), |rest| format!("hf://models/{rest}")))
    }

    /// Like [`Store::open`], with these variables in place of the environment's. If they hold no keys, the cloud's
    /// chain of credentials still reads the environment.
    pub fn with_variables(url: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Store> {
        Ok(Store(Arc::new(connect::connect(url, &variables.into_iter().collect(), false)?), None))
    }

    /// Marks a store that another process has reached: silence is an outage to wait out, not a wrong endpoint.
    pub fn known_to_answer(self) -> Store {
        self.0.answered.store(true, Relaxed);
        self.0.accepted.store(true, Relaxed);
        self
    }

    /// Whether requests are failing now, and are being tried again.
    pub fn is_away(&self) -> bool {
        self.0.is_away.load(Relaxed)
    }

    /// Whether the store refuses every write, as the Hub does.
    pub fn is_read_only(&self) -> bool {
        self.repository().is_some()
    }

    /// The absolute path or URL of a key, for people. The key `""` is the root.
    pub fn url(&self, key: &str) -> String {
        match &self.0.place {
            Place::Folder(_) => self.local_path(key).unwrap_or_default().display().to_string(),
            Place::Bucket(bucket) if key.is_empty() => bucket.url.clone(),
            Place::Bucket(bucket) => format!("{}/{key}", bucket.url),
        }
    }

    /// The file of a key, if the store is a local folder.
    pub fn local_path(&self, key: &str) -> Option<PathBuf> {
        let Place::Folder(root) = &self.0.place else { return None };
        Some(if key.is_empty() { root.clone() } else { root.join(key) })
    }

    /// Reads an object. `None` if it is absent, but a missing bucket is an error.
    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        runtime()?.block_on(async {
            let path = self.path_to_read(key).await?;
            self.retry("read", key, || self.read(&path)).await
        })
    }

    async fn read(&self, path: &Path) -> object_store::Result<Option<Bytes>> {
        retry::found(async { self.0.objects.get(path).await?.bytes().await }.await)
    }

    /// Reads part of an object. Returns fewer bytes than asked, or none, if the object ends early.
    pub fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        runtime()?.block_on(self.fetch_range(key, range))
    }

    /// The async form of [`Store::get_range`], for tasks of [`runtime`].
    pub async fn fetch_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let path = self.path_to_read(key).await?;
        let read = || async {
            if range.is_empty() {
                return self.0.objects.head(&path).await.map(|_| Bytes::new());
            }
            match self.0.objects.get_range(&path, range.clone()).await {
                // A range that starts past the end is an error, and each kind of store words it differently.
                Err(error) if retry::may_be_out_of_range(&error) => match self.0.objects.head(&path).await {
                    Ok(object) if object.size <= range.start => Ok(Bytes::new()),
                    _ => Err(error),
                },
                other => other,
            }
        };
        self.retry("read", key, || async { retry::found(read().await) }).await
    }

    /// Writes an object atomically. A local file is on the disk when this returns.
    pub fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        let path = self.path_to_write("write", key)?;
        if let Some(pin) = self.1.as_ref().filter(|_| !key.contains('/')) {
            return pin.put(key, &bytes).map_err(|error| retry::local_failure("write", self.url(key), &error));
        }
        let in_parts = bytes.len() > 2 * PART_BYTES && matches!(self.0.place, Place::Bucket(_));
        runtime()?.block_on(self.retry("write", key, || async {
            if in_parts {
                self.put_parts(&path, &bytes).await
            } else {
                self.0.objects.put(&path, bytes.clone().into()).await.map(drop)
            }
        }))
    }

    /// For an object that only grows: `bytes` begin with what it holds. A local file is added to in place, so that a
    /// program that has it open sees the rest.
    pub fn grow(&self, key: &str, bytes: Bytes) -> Result<()> {
        let Some(path) = self.written().local_path(key).filter(|path| path.exists()) else {
            return self.put(key, bytes);
        };
        let appended = std::fs::File::options().append(true).open(path).and_then(|mut file| {
            let stored = file.metadata()?.len() as usize;
            file.write_all(bytes.get(stored..).unwrap_or_default())
        });
        appended.map_err(|error| retry::local_failure("write", self.url(key), &error))
    }

    async fn put_parts(&self, path: &Path, bytes: &Bytes) -> object_store::Result<()> {
        let mut upload = self.0.objects.put_multipart(path).await?;
        let parts = bytes.chunks(PART_BYTES.max(bytes.len().div_ceil(MAX_PARTS)));
        let sent = stream::iter(parts)
            .map(|part| upload.put_part(bytes.slice_ref(part).into()))
            .buffer_unordered(PARTS_IN_FLIGHT)
            .try_collect::<()>()
            .await;
        let outcome = match sent {
            Ok(()) => upload.complete().await.map(drop),
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            // Abandoned parts are billed. The first error is the one worth reporting.
            upload.abort().await.ok();
        }
        outcome
    }

    /// Every object below a folder, at any depth, sorted by key. `prefix` matches whole parts of a key.
    pub fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        runtime()?.block_on(self.listing(prefix))
    }

    async fn listing(&self, prefix: &str) -> Result<Vec<Object>> {
        let path = self.path(prefix)?;
        let mut objects = match self.repository() {
            Some(repository) => self.list_repository(repository, prefix).await?,
            None => {
                let list = || self.0.objects.list(Some(&path)).try_collect::<Vec<_>>();
                let listing = self.retry("list", prefix, list).await?;
                listing.into_iter().filter_map(|object| self.object(&object.location, object.size)).collect()
            }
        };
        objects.sort();
        Ok(objects)
    }

    /// Deletes an object, which may be absent.
    pub fn delete(&self, key: &str) -> Result<()> {
        runtime()?.block_on(self.remove(key))
    }

    async fn remove(&self, key: &str) -> Result<()> {
        let path = self.path_to_write("delete", key)?;
        self.retry("delete", key, || async { retry::found(self.0.objects.delete(&path).await) }).await.map(drop)
    }

    /// Deletes the objects below a folder whose keys `is_ours` accepts, since a user's files may lie beside ours.
    /// Locally, what interrupted writes of those keys have left goes too, and so does each folder that is emptied.
    pub fn delete_below(&self, prefix: &str, is_ours: impl Fn(&str) -> bool) -> Result<()> {
        self.path_to_write("delete", prefix)?;
        if let Some(folder) = self.written().local_path(prefix) {
            let failed = |error| retry::local_failure("delete", self.url(prefix), &error);
            return delete_files(&folder, |name| is_ours(&format!("{prefix}/{name}"))).map_err(failed);
        }
        let objects = self.list(prefix)?.into_iter().filter(|object| is_ours(&object.key));
        let deletes = stream::iter(objects).map(|object| async move { self.remove(&object.key).await });
        runtime()?.block_on(deletes.buffer_unordered(DELETES_IN_FLIGHT).try_collect())
    }

    fn object(&self, location: &Path, size: u64) -> Option<Object> {
        Some(Object { key: location.prefix_match(&self.0.prefix)?.collect::<Path>().into(), size })
    }

    async fn path_to_read(&self, key: &str) -> Result<Path> {
        let path = self.path(key)?;
        let Some(repository) = self.repository() else { return Ok(path) };
        Ok(Path::from(self.commit_of(repository).await?).parts().chain(path.parts()).collect())
    }

    fn path_to_write(&self, verb: &'static str, key: &str) -> Result<Path> {
        if self.is_read_only() {
            return Err(Error::Refused { verb, url: self.url(key), cause: "the Hub can only be read".into() });
        }
        self.written().path(key)
    }

    fn path(&self, key: &str) -> Result<Path> {
        match Path::parse(key) {
            Ok(path) if !key.starts_with('/') => Ok(self.0.prefix.parts().chain(path.parts()).collect()),
            _ => Err(crate::invalid!("{key:?} is not the name of an object inside {}", self.url(""))),
        }
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.url("")).finish()
    }
}

fn delete_files(folder: &std::path::Path, is_ours: impl Fn(&str) -> bool) -> std::io::Result<()> {
    let files = WalkDir::new(folder).into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
    for file in Vec::from_iter(files.map(walkdir::DirEntry::into_path)) {
        let name = file.strip_prefix(folder).ok().and_then(|name| name.to_str()).unwrap_or_default();
        // A write goes to `KEY#NUMBER` first.
        let staged = name.rsplit_once('#').filter(|(_, number)| number.parse::<u64>().is_ok());
        if !is_ours(staged.map_or(name, |(key, _)| key)) {
            continue;
        }
        std::fs::remove_file(&file)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        let mut parents = file.ancestors().skip(1).take_while(|parent| parent.starts_with(folder));
        parents.try_for_each(std::fs::remove_dir).ok();
    }
    Ok(())
}
