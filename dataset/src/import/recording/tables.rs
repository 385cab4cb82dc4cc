//! Finds an episode's rows.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow_array::RecordBatch;
use lockstep_store::{Error, Result, invalid, require};

use super::array_episode::Episode;
use super::cache::Cache;
use super::episodes::Entry;
use super::files::{Files, missing};
use super::info::Info;
use super::parquet_table::{ParquetTable, scalars};

const EPISODE: &str = "episode_index";
const FILES_KEPT: usize = 4;

pub struct Tables {
    open: Cache<TableFile>,
    /// The file that holds each episode. It is made when the metadata first misleads.
    search: OnceLock<Result<HashMap<u64, String>>>,
}

pub struct TableFile {
    pub parquet: ParquetTable,
    /// Rows that follow one another and name the same episode. Empty without that column.
    runs: Vec<(f64, Range<usize>)>,
}

pub struct Rows {
    pub file: TableSource,
    pub range: Range<usize>,
    pub warnings: Vec<String>,
}

/// What holds an episode's rows.
pub enum TableSource {
    Parquet(Arc<TableFile>),
    Arrays(Box<Episode>),
}

impl TableSource {
    /// Its name, for errors.
    pub fn key(&self) -> &str {
        match self {
            TableSource::Parquet(file) => &file.parquet.key,
            TableSource::Arrays(episode) => &episode.key,
        }
    }

    pub fn has(&self, column: &str) -> bool {
        match self {
            TableSource::Parquet(file) => file.parquet.has(column),
            TableSource::Arrays(episode) => episode.has(column),
        }
    }

    /// Reads those of the columns that it has.
    pub fn read(&self, columns: &[&str], rows: Range<usize>) -> Result<RecordBatch> {
        match self {
            TableSource::Parquet(file) => file.parquet.read(columns, rows),
            TableSource::Arrays(episode) => episode.read(columns, rows),
        }
    }
}

impl Tables {
    pub fn new() -> Tables {
        Tables { open: Cache::new(FILES_KEPT), search: OnceLock::new() }
    }

    /// `entries` are all the recording's.
    pub fn rows_of(&self, entry: &Entry, info: &Info, files: &Files, entries: &[Entry]) -> Result<Rows> {
        let keys = info.table_keys(entry.id, entry.file);
        let named = files.find(&keys).map(|key| self.file(files, &key)).transpose()?;
        if !info.shares_files() {
            return whole(named.ok_or_else(|| missing(&keys[0]))?, entry);
        }
        let mut warnings = Vec::new();
        let holds_it = |file: &&Arc<TableFile>| file.runs.is_empty() || file.runs_of(entry).next().is_some();
        let file = match named.as_ref().filter(holds_it) {
            Some(file) => file.clone(),
            None => {
                let only = table_files(files).next().filter(|_| entries.len() == 1 && table_files(files).count() == 1);
                let found = self.search(files)?.get(&entry.id).map(String::as_str).or(only);
                let key = found.ok_or_else(|| match (&named, keys.first()) {
                    (None, Some(key)) => missing(key),
                    (_, key) => invalid!(
                        "neither {} nor any other readable table has rows with its {EPISODE}; restore them",
                        key.map_or("data/", String::as_str)
                    ),
                })?;
                if let Some(named) = keys.first() {
                    warnings.push(format!("its rows are in {key}, not in {named}"));
                }
                self.file(files, key)?
            }
        };
        let key = &file.parquet.key;
        if file.runs.is_empty() {
            require!(entries.len() == 1, "{key} has no column {EPISODE} to tell its episodes apart by; add it");
            return whole(file, entry);
        }
        let [at] = file.runs_of(entry).collect::<Vec<_>>()[..] else {
            return Err(invalid!("in {key}, its rows are not together; correct the {EPISODE} column"));
        };
        // Each unlisted run is told of once, by the listed episode before it, or at the file's start by that after it.
        let is_unlisted =
            |run: &&(f64, _)| entries.binary_search_by(|entry| (entry.id as f64).total_cmp(&run.0)).is_err();
        let before = if file.runs[..at].iter().all(|run| is_unlisted(&run)) { &file.runs[..at] } else { &[] };
        for (id, rows) in before.iter().chain(file.runs[at + 1..].iter().take_while(is_unlisted)) {
            let rows = rows.len();
            warnings.push(format!("{key} also has {rows} rows of episode {id}, which is not listed and is left out"));
        }
        Ok(Rows { range: file.runs[at].1.clone(), file: TableSource::Parquet(file), warnings })
    }

    /// Whether any readable table has rows of an episode.
    pub fn has_rows_of(&self, episode: u64, files: &Files) -> Result<bool> {
        Ok(self.search(files)?.contains_key(&episode))
    }

    fn file(&self, files: &Files, key: &str) -> Result<Arc<TableFile>> {
        self.open.get(key, || TableFile::open(files, key))
    }

    fn search(&self, files: &Files) -> Result<&HashMap<u64, String>> {
        let search = || {
            let mut places = HashMap::new();
            for key in table_files(files) {
                match self.file(files, key) {
                    Ok(file) => places.extend(file.runs.iter().map(|&(id, _)| (id as u64, key.into()))),
                    Err(Error::Invalid(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(places)
        };
        self.search.get_or_init(search).as_ref().map_err(Clone::clone)
    }
}

pub fn table_files(files: &Files) -> impl Iterator<Item = &str> {
    files.keys().filter(|key| key.ends_with(".parquet") && !key.starts_with("meta/"))
}

fn whole(file: Arc<TableFile>, entry: &Entry) -> Result<Rows> {
    let (key, range) = (&file.parquet.key, 0..file.parquet.rows());
    require!(!range.is_empty(), "{key} has no rows; remove the episode from the list in meta/");
    if let Some((other, _)) = file.runs.iter().find(|&&(id, _)| id != entry.id as f64) {
        return Err(invalid!("{key} holds rows of episode {other}; correct its {EPISODE} column"));
    }
    Ok(Rows { file: TableSource::Parquet(file), range, warnings: Vec::new() })
}

impl TableFile {
    fn open(files: &Files, key: &str) -> Result<TableFile> {
        let parquet = ParquetTable::open(files, key)?;
        let mut runs = Vec::<(f64, Range<usize>)>::new();
        let mut row = 0;
        if parquet.has(EPISODE) {
            for batch in parquet.batches(&[EPISODE], 0..parquet.rows(), 1 << 14)? {
                for id in scalars(key, &batch?, EPISODE)?.unwrap_or_default() {
                    row += 1;
                    match runs.last_mut() {
                        Some((last, rows)) if last.total_cmp(&id).is_eq() => rows.end = row,
                        _ => runs.push((id, row - 1..row)),
                    }
                }
            }
            if row != parquet.rows() {
                return Err(parquet.lacks_rows());
            }
        }
        Ok(TableFile { parquet, runs })
    }

    fn runs_of(&self, entry: &Entry) -> impl Iterator<Item = usize> {
        (0..self.runs.len()).filter(|&at| self.runs[at].0 == entry.id as f64)
    }
}
