//! Diffusion Policy's replay buffer: Zarr arrays under `data/` that hold all episodes one after another, and the row
//! at which each ends.

mod blosc;
mod chunks;
mod codecs;
mod fields;
mod metadata;
mod objects;

pub use objects::Objects;

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_store::{Object, Result, Store, invalid, require};

use super::layouts::Convention;
use super::{Container, pusht};
use crate::import::recording::ENVIRONMENT;
use crate::import::recording::array::Array;
use crate::import::recording::array_episode::{Attributes, Episode, Group};
use crate::writer::MAX_EPISODES;
use metadata::DOCUMENTS;

const DATA: &str = "data";
const ENDS: &str = "meta/episode_ends";
const MAX_DEPTH: usize = 4;

pub struct ReplayBuffer {
    objects: Arc<Objects>,
    convention: Convention,
    data: Arc<ZarrGroup>,
    /// The first row of each episode, and then the end of the last.
    starts: Vec<usize>,
}

struct ZarrGroup(BTreeMap<String, Arc<Array>>);

/// Whether a folder is the root of one.
pub fn is_replay_buffer(store: &Store) -> Result<bool> {
    for document in DOCUMENTS {
        if store.get(&format!("{ENDS}/{document}"))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

impl ReplayBuffer {
    /// With `fills`, a chunk that is not there holds the array's fill value.
    pub fn open(objects: Objects, fills: bool) -> Result<ReplayBuffer> {
        let objects = Arc::new(objects);
        let name = objects.name(ENDS);
        let ends = chunks::open(&objects, ENDS, fills)?.ok_or_else(|| invalid!("{name} is no array; restore it"))?;
        require!(
            matches!(ends.shape[..], [1..=MAX_EPISODES]),
            "{name} has the shape {:?}; import takes 1 to {MAX_EPISODES} episodes",
            ends.shape
        );
        let mut starts = vec![0];
        for (episode, end) in ends.numbers(0..ends.rows())?.into_iter().enumerate() {
            let start = starts[episode];
            require!(
                (start as f64..=f64::from(u32::MAX)).contains(&end),
                "{name} ends episode {episode} at row {end}, but it starts at {start}; correct it"
            );
            starts.push(end as usize);
        }

        let mut arrays = BTreeMap::new();
        let mut folders = Vec::from_iter(objects.folders(DATA)?);
        while let Some(key) = folders.pop() {
            match chunks::open(&objects, &key, fills)? {
                Some(array) => drop(arrays.insert(key[DATA.len() + 1..].into(), Arc::new(array))),
                None if key.matches('/').count() < MAX_DEPTH => folders.extend(objects.folders(&key)?),
                None => {}
            }
        }
        let corners = pusht::corners(&arrays);
        let convention = if corners.is_some() { Convention::PushT } else { Convention::DiffusionPolicy };
        arrays.extend(corners.map(|corners| (ENVIRONMENT.into(), Arc::new(corners))));
        Ok(ReplayBuffer { objects, convention, data: Arc::new(ZarrGroup(arrays)), starts })
    }
}

impl Container for ReplayBuffer {
    fn convention(&self) -> Convention {
        self.convention
    }

    fn ids(&self) -> Vec<u64> {
        (0..self.starts.len() as u64 - 1).collect()
    }

    fn file(&self, _: u64) -> Option<&Object> {
        self.objects.zip()
    }

    fn episode(&self, id: u64) -> Result<Episode> {
        let span = self.starts[id as usize]..self.starts[id as usize + 1];
        let key = format!("{}[{}:{}]", self.objects.name(DATA), span.start, span.end);
        let span = Some((span, self.starts[self.starts.len() - 1]));
        Ok(Episode { key, group: self.data.clone(), attributes: Attributes::new(), span })
    }
}

impl Group for ZarrGroup {
    fn paths(&self) -> Result<Vec<String>> {
        Ok(self.0.keys().cloned().collect())
    }

    fn array(&self, path: &str) -> Result<Option<Arc<Array>>> {
        Ok(self.0.get(path).cloned())
    }
}
