//! The files of a Zarr hierarchy, in a folder or in a zip.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;

use bytes::Bytes;
use lockstep_store::{Error, Object, Result, Store, invalid};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::ENDS;
use super::metadata::DOCUMENTS;
use crate::import::arrays::ranged::{Cursor, Ranged};
use crate::import::recording::array::{MAX_BYTES, unsupported};
use crate::import::recording::refuse_lfs_pointer;

pub enum Objects {
    Folder(Store),
    Zip(Zip),
}

pub struct Zip {
    object: Object,
    start: Cursor,
    /// A clone shares its list of files, and reads on its own.
    archive: ZipArchive<Cursor>,
    /// The folder in it that holds the hierarchy: empty, or with a slash at its end.
    root: String,
}

impl Objects {
    /// The one replay buffer of a zip, in whichever folder.
    pub fn in_zip(store: &Store, object: Object) -> Result<Objects> {
        let key = &object.key;
        let start = Cursor { file: Ranged::open(store, &object)?, at: 0 };
        let unreadable = |error| invalid!("{key} is cut short, or is no zip ({error}); restore it");
        let archive = start.file.unless_failed(ZipArchive::new(start.clone()).map_err(unreadable))?;
        let ends = DOCUMENTS.map(|document| format!("{ENDS}/{document}"));
        let root_of = |name: &str| ends.iter().find_map(|end| name.strip_suffix(end)).map(String::from);
        let roots = BTreeSet::from_iter(archive.file_names().flatten().filter_map(|name| root_of(&name)));
        match Vec::from_iter(roots).as_slice() {
            [root] => Ok(Objects::Zip(Zip { root: root.clone(), object, start, archive })),
            [] => {
                Err(invalid!("{key} has no {ENDS}, so it is no Zarr replay buffer; unpack it, and give what it holds"))
            }
            roots => Err(invalid!("{key} has the replay buffers {}; unpack it, and give one", roots.join(", "))),
        }
    }

    pub fn zip(&self) -> Option<&Object> {
        match self {
            Objects::Folder(_) => None,
            Objects::Zip(zip) => Some(&zip.object),
        }
    }

    /// A key as errors give it.
    pub fn name(&self, key: &str) -> String {
        self.zip().map_or(key.into(), |zip| format!("{}:{key}", zip.key))
    }

    /// The keys of a folder's subfolders.
    pub fn folders(&self, key: &str) -> Result<BTreeSet<String>> {
        match self {
            Objects::Folder(store) => Ok(store.browse(key)?.folders),
            Objects::Zip(Zip { archive, root, .. }) => {
                let start = format!("{root}{key}/");
                let child = |name: &str| Some(format!("{key}/{}", name.strip_prefix(&start)?.split_once('/')?.0));
                Ok(archive.file_names().flatten().filter_map(|name| child(&name)).collect())
            }
        }
    }

    /// `None` if there is no such file, as for the next two.
    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        match self {
            Objects::Folder(store) => store.size(key),
            Objects::Zip(zip) => zip.with_file(key, |file| Ok(file.size())),
        }
    }

    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let bytes = match self {
            Objects::Folder(store) => store.get(key)?,
            Objects::Zip(zip) => zip.with_file(key, |file| read(file, MAX_BYTES as u64))?,
        };
        refuse_lfs_pointer(&self.name(key), bytes.as_deref().unwrap_or_default())?;
        Ok(bytes)
    }

    /// Returns fewer bytes if the file ends early.
    pub fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let zip = match self {
            Objects::Folder(store) => return store.get_range(key, range),
            Objects::Zip(zip) => zip,
        };
        zip.with_file(key, |mut file| {
            let length = range.end.min(file.size()).saturating_sub(range.start);
            match file.data_start().filter(|_| file.compression() == CompressionMethod::Stored) {
                Some(start) => read(Cursor { at: start.saturating_add(range.start), ..zip.start.clone() }, length),
                None => io::copy(&mut (&mut file).take(range.start), &mut io::sink()).and_then(|_| read(file, length)),
            }
        })
    }
}

fn read(from: impl Read, most: u64) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    from.take(most).read_to_end(&mut bytes).map(|_| bytes.into())
}

impl Zip {
    fn with_file<T>(
        &self,
        key: &str,
        read: impl FnOnce(zip::read::ZipFile<Cursor>) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let name = format!("{}:{key}", self.object.key);
        let damaged = |error: &dyn Display| -> Error { invalid!("{name} is damaged ({error}); restore it") };
        let outcome = match self.archive.clone().by_name(&format!("{}{key}", self.root)) {
            Ok(file) => read(file).map(Some).map_err(|error| damaged(&error)),
            Err(ZipError::FileNotFound) => Ok(None),
            Err(error @ (ZipError::Io(_) | ZipError::InvalidArchive(_))) => Err(damaged(&error)),
            Err(error) => Err(unsupported(&name, format!("a feature of zip ({error})"), "unpack the zip")),
        };
        self.start.file.unless_failed(outcome)
    }
}
