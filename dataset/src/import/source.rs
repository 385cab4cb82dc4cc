//! An open recording: what to take from it, and where its files are.

use std::collections::HashSet;

use super::cameras;
use super::columns::Columns;
use super::frames::{Videos, check_installed};
use super::mapping::Doubts;
use super::options::{ImportOptions, Latents};
use super::precomputed::{self, LATENTS};
use super::recording::{Entry, Files, Info, Table, Tables, Tasks, read_episodes, read_tasks, table_files};
use crate::{Camera, Encoder, Result, Store, pixels};

pub(super) struct Source {
    pub files: Files,
    pub info: Info,
    /// In order of id.
    pub entries: Vec<Entry>,
    pub tasks: Tasks,
    pub columns: Columns,
    pub cameras: Vec<Camera>,
    pub latents: Latents,
    pub videos: Videos,
    /// About the whole recording.
    pub warnings: Vec<String>,
    tables: Tables,
}

impl Source {
    pub fn open(url: &str, options: &ImportOptions) -> Result<Source> {
        let store = Store::open_source(url)?;
        let info = Info::read(&store)?;
        let files = Files::list(store, info.folders())?;
        let has_latents = files.keys().any(|key| key.starts_with(LATENTS) && key.ends_with(".npy"));
        let usual = if has_latents { Latents::Precomputed(None) } else { Latents::Pixels };
        let latents = options.latents.clone().unwrap_or(usual);
        let needs_video = !matches!(latents, Latents::Precomputed(_));

        let (mut doubts, mut warnings) = (Doubts::default(), Vec::new());
        let columns = Columns::choose(&info, options, &mut doubts, &mut warnings)?;
        let (needed, wanted) = (needs_video.then_some(&files), options.cameras.as_deref());
        let cameras = cameras::choose(&info, needed, wanted, &mut doubts, &mut warnings)?;
        doubts.settle(&files.store.url(""))?;
        if needs_video && cameras.iter().any(|camera| !info.features[&camera.name].is_in_tables()) {
            check_installed()?;
        }

        let (entries, tasks) = (read_episodes(&info, &files, &cameras)?, read_tasks(&files)?);
        warnings.extend(info.wrong_totals(entries.len(), entries.iter().map(|entry| entry.length).sum()));
        warnings.extend(unlisted_tables(&info, &files, &entries));
        let keys = info.table_keys(entries[0].id, entries[0].file);
        if let Some(found) = files.find(&keys).filter(|found| *found != keys[0]) {
            tracing::warn!("meta/info.json leads to {}, which is not there; reading {found} and its like", keys[0]);
        }
        let (videos, tables) = (Videos::new(), Tables::new());
        Ok(Source { files, info, entries, tasks, columns, cameras, latents, videos, warnings, tables })
    }

    pub fn url(&self) -> String {
        self.files.store.url("")
    }

    pub fn encoder(&self) -> Encoder {
        match &self.latents {
            Latents::Pixels => pixels::encoder(),
            Latents::Precomputed(name) => precomputed::encoder(name.as_deref()),
            Latents::Encoded(encoder) => encoder.describe(),
        }
    }

    pub fn table(&self, entry: &Entry) -> Result<Table> {
        let rows = self.tables.rows_of(entry, &self.info, &self.files, &self.entries)?;
        Table::read(rows, entry, &self.columns, self.info.fps, &self.tasks)
    }

    /// The cameras whose videos an episode cannot do without, each with its place among the cameras.
    pub fn needed_videos(&self) -> impl Iterator<Item = usize> {
        let is_needed = !matches!(self.latents, Latents::Precomputed(_));
        (0..self.cameras.len())
            .filter(move |&at| is_needed && !self.info.features[&self.cameras[at].name].is_in_tables())
    }
}

fn unlisted_tables(info: &Info, files: &Files, entries: &[Entry]) -> Option<String> {
    if info.shares_files() && entries.iter().any(|entry| entry.file.is_none()) {
        return None;
    }
    let listed: HashSet<_> = entries.iter().flat_map(|entry| info.table_keys(entry.id, entry.file)).collect();
    let mut unlisted = table_files(files).filter(|key| !listed.contains(*key));
    let first = unlisted.next()?;
    Some(format!("tables that no listed episode names: {}, such as {first}", 1 + unlisted.count()))
}
