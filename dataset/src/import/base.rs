//! The dataset that an append adds to.

use std::collections::HashSet;

use super::or_skipped;
use super::source::Source;
use super::survey::Usable;
use crate::error::require;
use crate::{Dataset, Encoder, Error, Result, Robot};

pub(super) struct Base {
    pub dataset: Dataset,
    /// Added to the recording's ids, so that they are not those of other episodes.
    pub offset: u64,
    origins: HashSet<String>,
}

impl Base {
    pub fn new(dataset: Dataset, source: &Source, robot: &Robot, encoder: &Encoder) -> Result<Base> {
        let (url, manifest) = (dataset.url(), dataset.manifest());
        require!(manifest.sketches.is_some(), "{url} has format 1, which cannot grow; import it again to a new --out");
        if let Some(difference) = difference(&dataset, robot, encoder) {
            return Err(Error::Invalid(format!(
                "cannot append {} to {url}, as {difference}; \
                 give the flags of the first import, or make it a dataset of its own and train on both",
                source.url()
            )));
        }
        let last = manifest.shards.last().expect("a dataset has episodes");
        // A recording that has grown keeps its ids. It is known by the last episode that the dataset has.
        let same_id = source.entries.iter().find(|entry| entry.id == last.episode);
        let origin = same_id.map(|entry| or_skipped(entry, source.table(entry).map(|table| table.origin(entry))));
        let has_grown = origin.transpose()?.is_some_and(|origin| origin.ok() == last.origin);
        let next = manifest.skipped.iter().map(|skipped| skipped.episode).fold(last.episode, u64::max) + 1;
        let offset = if has_grown || source.entries[0].id >= next { 0 } else { next };
        Ok(Base { offset, origins: origins(&dataset), dataset })
    }

    /// Whether the dataset has this episode. It may not have another one under its id.
    pub fn has(&self, episode: &Usable) -> Result<bool> {
        let (is_known, id) = (self.origins.contains(&episode.origin), episode.entry.id + self.offset);
        require!(
            is_known || self.dataset.manifest().shards.binary_search_by_key(&id, |shard| shard.episode).is_err(),
            "episode {id} has changed since it went into {}, and an append replaces nothing; import to a new --out",
            self.dataset.url()
        );
        Ok(is_known)
    }
}

pub(super) fn origins(dataset: &Dataset) -> HashSet<String> {
    dataset.manifest().shards.iter().filter_map(|shard| shard.origin.clone()).collect()
}

/// What keeps episodes of this robot and encoder out of a dataset.
pub(super) fn difference(dataset: &Dataset, robot: &Robot, encoder: &Encoder) -> Option<String> {
    let describe = |robot: &Robot, encoder: &Encoder| {
        [
            ("encoder is", encoder.identity.clone()),
            ("state is", robot.state_names.join(", ")),
            ("action is", robot.action_names.join(", ")),
            ("actions are", robot.actions.to_string()),
            ("touch is", robot.touch.map_or("none".into(), |touch| format!("{} × {}", touch.fingers, touch.channels))),
            ("views are", format!("{:?}", Vec::from_iter(robot.cameras.iter().map(|camera| camera.view)))),
        ]
    };
    let mut pairs = describe(robot, encoder).into_iter().zip(describe(dataset.robot(), dataset.encoder()));
    pairs
        .find(|(new, old)| new != old)
        .map(|((what, new), (_, old))| format!("its {what} {new}, and the dataset's {old}"))
}
