//! An open recording: what to take from it, and where its files are.

use std::io::Write;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::cameras;
use super::columns::Columns;
use super::ffmpeg::Ffmpeg;
use super::meta::{Meta, refuse_lfs_pointer};
use super::table::Table;
use crate::{Camera, Error, Result, Store};

/// Enough to recognise a Git LFS pointer.
const START_BYTES: u64 = 64;

pub(super) struct Source {
    pub store: Store,
    pub meta: Meta,
    pub columns: Columns,
    pub cameras: Vec<Camera>,
    pub ffmpeg: Ffmpeg,
}

/// A video where ffmpeg can read it.
pub(super) enum Video {
    InPlace(PathBuf),
    Downloaded(NamedTempFile),
}

impl Source {
    pub fn open(url: &str, cameras: Option<&[String]>, warnings: &mut Vec<String>) -> Result<Source> {
        let store = Store::open(url)?;
        let meta = Meta::read(&store, warnings)?;
        let columns = Columns::choose(&meta.info, warnings)?;
        let cameras = cameras::choose(&meta.info, cameras, warnings)?;
        let ffmpeg = if cameras.is_empty() { Ffmpeg::default() } else { Ffmpeg::find()? };
        Ok(Source { store, meta, columns, cameras, ffmpeg })
    }

    pub fn table(&self, episode: u64) -> Result<Table> {
        let keys = self.meta.info.table_keys(episode);
        for key in &keys {
            if let Some(bytes) = self.store.get(key)? {
                refuse_lfs_pointer(key, &bytes)?;
                return Table::read(key, bytes, episode, &self.columns, self.meta.info.fps);
            }
        }
        Err(Error::Invalid(format!("{} is missing; restore it", keys[0])))
    }

    /// The key of a video that exists.
    pub fn find_video(&self, episode: u64, camera: &Camera) -> Result<String> {
        let keys = self.meta.info.video_keys(episode, &camera.name);
        for key in &keys {
            if let Some(start) = self.store.get_range(key, 0..START_BYTES)? {
                refuse_lfs_pointer(key, &start)?;
                return Ok(key.clone());
            }
        }
        Err(missing_video(&keys[0]))
    }

    /// MP4 needs seeking, so a video in a bucket cannot simply be piped.
    pub fn fetch_video(&self, key: &str) -> Result<Video> {
        if let Some(path) = self.store.local_path(key) {
            return Ok(Video::InPlace(path));
        }
        let bytes = self.store.get(key)?.ok_or_else(|| missing_video(key))?;
        let copy = NamedTempFile::new().and_then(|mut file| file.write_all(&bytes).map(|()| Video::Downloaded(file)));
        copy.map_err(|error| Error::System(format!("cannot copy {key} to a temporary file: {error}; check TMPDIR")))
    }
}

impl Video {
    pub fn path(&self) -> &Path {
        match self {
            Video::InPlace(path) => path,
            Video::Downloaded(file) => file.path(),
        }
    }
}

fn missing_video(key: &str) -> Error {
    Error::Invalid(format!("{key} is missing; restore it, or import without video by --cameras none"))
}
