//! Checks of a dataset's files against its manifest.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use crate::dataset::missing;
use crate::manifest::Shard;
use crate::writer::{CAMERAS, SHARDS};
use crate::{Dataset, Error, Progress, Result};

/// The quick check names this many files. [`Dataset::verify`] names them all.
const NAMED_BY_QUICK_CHECK: usize = 5;

impl Dataset {
    /// Checks, from one listing, that every file is there with its size.
    pub fn check_shards(&self) -> Result<()> {
        let listed = [self.store().list(SHARDS)?, self.store().list(CAMERAS)?];
        let sizes: HashMap<_, _> = listed.into_iter().flatten().map(|object| (object.key, object.size)).collect();
        let files = self.manifest().shards.iter().flat_map(Shard::files);
        let checks = files.map(|file| match sizes.get(&file.key) {
            Some(&size) => self.check_size(file, size),
            None => Err(missing(self.store(), &file.key)),
        });
        self.report(checks.filter_map(Result::err).collect(), NAMED_BY_QUICK_CHECK)
    }

    /// Reads, checksums and decodes everything. Progress is counted in episodes.
    pub fn verify(&self, progress: Progress) -> Result<()> {
        let (shards, done) = (&self.manifest().shards, AtomicU64::new(0));
        let damage_of = |shard: &Shard| {
            let rows = self.read_shard(shard).and_then(|mut groups| groups.try_for_each(|rows| rows.map(drop)));
            let film = shard.head_camera.iter().try_for_each(|film| self.read_file(&film.file).map(drop));
            progress(done.fetch_add(1, Relaxed) + 1, shards.len() as u64);
            // Damage is collected, but a store that fails ends the check.
            let errors = [rows, film].into_iter().filter_map(Result::err);
            errors.map(|error| if matches!(error, Error::Damaged { .. }) { Ok(error) } else { Err(error) }).collect()
        };
        let damage: Vec<Vec<Error>> = shards.par_iter().map(damage_of).collect::<Result<_>>()?;
        self.report(damage.concat(), usize::MAX)
    }

    fn report(&self, mut damage: Vec<Error>, most_named: usize) -> Result<()> {
        if damage.len() <= 1 {
            return damage.pop().map_or(Ok(()), Err);
        }
        let mut problem = format!("has {} bad files:", damage.len());
        for error in damage.iter().take(most_named) {
            if let Error::Damaged { url, problem: cause } = error {
                problem += &format!("\n  {url} {cause}");
            }
        }
        if damage.len() > most_named {
            problem += "\n  and more, which `lockstep data verify` lists";
        }
        Err(Error::Damaged { url: self.url(), problem })
    }
}
