//! The episodes of some HDF5 files: one in each, as ALOHA writes them, or many, as robomimic and LIBERO do.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_store::{Error, Object, Result, Store, invalid, require};

use super::Container;
use super::hdf5::Hdf5Group;
use super::layouts::Convention;
use crate::import::recording::Cache;
use crate::import::recording::array_episode::{Attributes, Episode};

const FILES_KEPT: usize = 2;

pub struct Hdf5Files {
    store: Store,
    convention: Convention,
    files: Vec<Object>,
    /// Each episode's place among the files, and its number there.
    episodes: BTreeMap<u64, (usize, u32)>,
    open: Cache<Demos>,
    fills: bool,
}

/// One of robomimic's files.
struct Demos {
    groups: BTreeMap<u32, Arc<Hdf5Group>>,
    attributes: Attributes,
    has_filter_keys: bool,
}

impl Hdf5Files {
    /// `files` are in order of name. With `fills`, what was never written holds its array's fill value.
    pub fn open(store: Store, mut files: Vec<Object>, fills: bool, warnings: &mut Vec<String>) -> Result<Hdf5Files> {
        if files.iter().any(|file| episode_number(file).is_some()) {
            let others = Vec::from_iter(files.extract_if(.., |file| episode_number(file).is_none()));
            if let Some(Object { key, .. }) = others.first() {
                warnings
                    .push(format!("files that are not named episode_N are left out: {}, such as {key}", others.len()));
            }
            files.sort_by_key(episode_number);
        }
        let convention = convention(&store, &files)?;
        let mut all =
            Hdf5Files { store, convention, files, episodes: BTreeMap::new(), open: Cache::new(FILES_KEPT), fills };
        let mut places = Vec::new();
        let mut with_filter_keys = None;
        for (at, file) in all.files.iter().enumerate() {
            if convention == Convention::Aloha {
                places.push((at, episode_number(file).unwrap_or(at as u32)));
                continue;
            }
            // Without it, the other files' episodes would get other ids.
            let demos = all.demos(at)?;
            places.extend(demos.groups.keys().map(|&number| (at, number)));
            with_filter_keys = with_filter_keys.or(demos.has_filter_keys.then_some(&file.key));
        }
        warnings
            .extend(with_filter_keys.map(|key| format!("{key} has filter keys, which are ignored: --holdout decides")));
        all.episodes = places.iter().map(|&place| (place.1.into(), place)).collect();
        if all.episodes.len() < places.len() {
            all.episodes = (0..).zip(places).collect();
        }
        Ok(all)
    }

    fn demos(&self, at: usize) -> Result<Arc<Demos>> {
        let file = &self.files[at];
        self.open.get(&file.key, || {
            let mut top = BTreeMap::from_iter(Hdf5Group::open(&self.store, file, self.fills)?.groups()?);
            let none = || invalid!("{} has no groups data/demo_N; move it out of the folder", file.key);
            let data = top.remove("data").ok_or_else(none)?;
            let numbered =
                |(name, group): (String, _)| Some((name.strip_prefix("demo_")?.parse().ok()?, Arc::new(group)));
            let groups = BTreeMap::from_iter(data.groups()?.into_iter().filter_map(numbered));
            require!(!groups.is_empty(), "{}", none());
            Ok(Demos { groups, attributes: data.attributes()?, has_filter_keys: top.contains_key("mask") })
        })
    }
}

fn episode_number(file: &Object) -> Option<u32> {
    file.key.strip_prefix("episode")?.trim_start_matches('_').rsplit_once('.')?.0.parse().ok()
}

/// The first file of a known layout tells.
fn convention(store: &Store, files: &[Object]) -> Result<Convention> {
    let mut first_error = None;
    for file in files {
        match maker_of(store, file) {
            Err(error @ Error::Invalid(_)) => first_error = first_error.or(Some(error)),
            outcome => return outcome,
        }
    }
    Err(first_error.expect("there is a file"))
}

fn maker_of(store: &Store, file: &Object) -> Result<Convention> {
    let key = &file.key;
    let names = Vec::from_iter(Hdf5Group::open(store, file, false)?.groups()?.into_iter().map(|(name, _)| name));
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    require!(
        has("observations") || has("data") || !names.iter().any(|name| name.starts_with("episode_")),
        "{key} has groups episode_N; RoboMME's HDF5 needs --for, which `lockstep data import --help` explains"
    );
    require!(
        has("observations") || has("data"),
        "{key} has the groups {:?}, but import reads ALOHA's HDF5, with `observations`, and robomimic's or LIBERO's, \
         with `data/demo_N`",
        &names[..names.len().min(8)]
    );
    Ok(if has("observations") { Convention::Aloha } else { Convention::Robomimic })
}

impl Container for Hdf5Files {
    fn convention(&self) -> Convention {
        self.convention
    }

    fn ids(&self) -> Vec<u64> {
        self.episodes.keys().copied().collect()
    }

    fn file(&self, id: u64) -> Option<&Object> {
        Some(&self.files[self.episodes[&id].0])
    }

    fn episode(&self, id: u64) -> Result<Episode> {
        let (at, number) = self.episodes[&id];
        let (group, mut attributes) = match self.convention {
            Convention::Aloha => {
                (Arc::new(Hdf5Group::open(&self.store, &self.files[at], self.fills)?), Attributes::new())
            }
            _ => {
                let demos = self.demos(at)?;
                let changed = || Error::System(format!("{} has changed during the import", self.files[at].key));
                (demos.groups.get(&number).ok_or_else(changed)?.clone(), demos.attributes.clone())
            }
        };
        attributes.extend(group.attributes()?);
        Ok(Episode { key: group.name(), group, attributes, span: None })
    }
}
