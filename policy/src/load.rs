//! Reads a policy from its folder, which is an export or one that LeRobot has saved.

use lockstep_store::{Result, Store};

use crate::export::folder::Folder;
use crate::export::{About, Export};
use crate::family::Families;
use crate::lerobot::Saved;

impl About {
    /// Reads it from an export, or from a policy that LeRobot has saved. `None` if neither is there.
    pub fn read(families: Families, store: &Store) -> Result<Option<Self>> {
        match Folder::find(store)? {
            Some(folder) => About::of(&folder).map(Some),
            None => Saved::find(store)?.map(|saved| saved.about(families)).transpose(),
        }
    }
}

impl Export {
    /// Reads an export and checks the files' checksums, but runs nothing. It also reads a policy that LeRobot has saved.
    pub fn read(families: Families, store: &Store) -> Result<Self> {
        match Saved::find(store)? {
            Some(saved) => saved.export(families),
            None => Export::of(families, &Folder::open(store)?),
        }
    }
}
