//! Converts RoboMME's episodes into nodes. As in any import, each finished episode leaves a receipt, so the work can be
//! shared and taken up again.

mod cached;
mod hdf5;
mod lerobot;

use std::sync::Arc;

use lockstep_dataset::import::NodeImport;
use lockstep_dataset::manifest::hash_of;
use lockstep_dataset::nodes::STRIDE;
use lockstep_dataset::writer::{Writer, check_vacant};
use lockstep_dataset::{Dataset, ImportOptions, Part, Progress, TextEncoder};
use lockstep_store::{Result, Store, require};

use crate::nodes::episode::{Extract, Trajectory, extractor, robot};
use crate::nodes::{Node, PatchEncoder, describe};
use cached::Cache;

const JOINTS: [&str; 8] = ["joint_1", "joint_2", "joint_3", "joint_4", "joint_5", "joint_6", "joint_7", "gripper"];

/// The flags of an import of nodes.
pub struct NodeOptions {
    /// The common flags, of which the choice of episodes, `skip_bad`, `cameras` and the columns apply.
    pub import: ImportOptions,
    /// This process's share, if several import together.
    pub part: Option<Part>,
}

/// Where the nodes' features and the instruction tokens come from.
pub enum Features {
    /// These encoders, and the built-in tracker.
    Encoded(Arc<dyn PatchEncoder>, Arc<dyn TextEncoder>),
    /// A folder or a URL with one safetensors file for each episode.
    Precomputed(String),
}

/// Episodes are named by their ids. An `Error::Invalid` makes one unusable.
trait Recording: Sync {
    /// Its URL, and the ids of its episodes in ascending order.
    fn episodes(&self) -> (String, Vec<u64>);

    fn trajectory(&self, id: u64) -> Result<Trajectory>;

    fn nodes(&self, id: u64, trajectory: &Trajectory, extract: Extract, held_out: bool) -> Result<Vec<Node>>;
}

/// Imports RoboMME's HDF5 files or its LeRobot dataset. Returns `None` while other parts have yet to finish.
/// `features` is called once the recording is known to be usable, as it may download weights.
pub fn import(
    source: &str,
    out: &str,
    options: &NodeOptions,
    features: impl FnOnce() -> Result<Features>,
    progress: Progress,
) -> Result<Option<Dataset>> {
    let store = Store::open(out)?;
    check_vacant(&store)?;
    let part = options.part.unwrap_or(Part::WHOLE);
    let recording = open(&lockstep_dataset::import::at_one_commit(source, &store, part)?, &options.import)?;
    let import = NodeImport::survey(recording.episodes(), &options.import, part, |id| recording.trajectory(id))?;
    import.check()?;
    let writer = |encoder| Writer::new(store, robot("panda", JOINTS), encoder, STRIDE);
    match features()? {
        Features::Encoded(patches, text) => {
            let writer = writer(describe(&*patches))?;
            let contents = |_, trajectory: &Trajectory| hash_of(&(trajectory.hash(), None::<String>));
            import.convert(&writer, progress, contents, |id, trajectory, held_out| {
                let extract = &mut extractor(patches.clone());
                trajectory.write(&writer, id, &recording.nodes(id, trajectory, extract, held_out)?, held_out)
            })?;
            import.finish(&writer, |_| text)
        }
        Features::Precomputed(url) => {
            let cache = Cache::open(&url)?;
            let writer = writer(cache.encoder())?;
            let read = |id, trajectory: &Trajectory| cache.episode(id, trajectory.node_count());
            let contents = |id, of: &Trajectory| hash_of(&(of.hash(), read(id, of).ok().map(|cached| cached.hash())));
            import.convert(&writer, progress, contents, |id, trajectory, held_out| {
                let cached = read(id, trajectory)?;
                let extract: Extract = &mut |first, frames| {
                    let nodes = (first..).zip(frames.iter().step_by(STRIDE));
                    nodes.map(|(node, [front, _])| cached.features(node, front.clone())).collect()
                };
                trajectory.write(&writer, id, &recording.nodes(id, trajectory, extract, held_out)?, held_out)
            })?;
            import.finish(&writer, |shards| Arc::new(cache.instruction_tokens(shards)))
        }
    }
}

/// What an import would find, without decoding an image.
pub fn dry_run(source: &str, options: &NodeOptions) -> Result<String> {
    let recording = open(source, &options.import)?;
    let import = NodeImport::survey(recording.episodes(), &options.import, Part::WHOLE, |id| recording.trajectory(id))?;
    Ok(import.dry_run(Trajectory::node_count))
}

fn open(source: &str, options: &ImportOptions) -> Result<Box<dyn Recording>> {
    let foreign = [
        ("--append", options.append),
        ("--stride", options.stride != 1),
        ("--actions", options.actions.is_some()),
        ("--image-size", options.image_size.is_some()),
        ("--rate", options.rate.is_some()),
        ("--step-columns", options.step_columns.is_some()),
        ("--trim-idle", options.trim_idle),
        ("--environment-column", options.environment_column.is_some()),
        ("--touch-column", options.touch_column.is_some()),
    ];
    for (flag, is_given) in foreign {
        require!(!is_given, "{flag} does not apply to a dataset of nodes; leave it out");
    }
    let Some(files) = hdf5::Files::find(source)? else { return Ok(Box::new(lerobot::open(source, options)?)) };
    let chosen = [&options.cameras, &options.state_columns, &options.action_columns];
    require!(chosen.iter().all(|names| names.is_none()), "HDF5 has fixed cameras and columns; leave those flags out");
    Ok(Box::new(files))
}
