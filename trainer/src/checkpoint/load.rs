//! Each file is read by one rank and passed to the others, so a resume downloads the checkpoint once.

use std::collections::HashMap;

use burn::tensor::{Device, Tensor};
use lockstep_nn::{tensor, values};
use lockstep_run::checkpoint::{
    Checkpoint, CheckpointKind, Entry, File, Intact, OptimizerState, Progress, all_damaged,
};
use lockstep_run::{Error, Result};
use lockstep_store::Store;
use safetensors::{SafeTensorError, SafeTensors};

use crate::job::{Job, Supervisor};
use crate::module::initial_values;
use crate::replica::{Replica, cut};

/// Loads the first of `checkpoints` that is whole. All ranks must call this together.
pub fn resume(
    store: &Store,
    checkpoints: &[Checkpoint],
    replica: &mut Replica,
    supervisor: &dyn Supervisor,
) -> Result<Option<Progress>> {
    for checkpoint in checkpoints {
        if load(store, checkpoint, replica, supervisor)? {
            return Ok(Some(checkpoint.progress.clone()));
        }
    }
    if checkpoints.is_empty() { Ok(None) } else { Err(all_damaged(store)) }
}

/// Loads the job's snapshot, if it has one that is whole. All ranks must call this together.
pub fn resume_from_snapshot(job: &Job, replica: &mut Replica, supervisor: &dyn Supervisor) -> Result<Option<Progress>> {
    let Some(snapshot) = &job.snapshot else { return Ok(None) };
    let device = replica.device.clone();
    let read = |file: &File| {
        let unreadable = |error| format!("{} is unreadable ({error})", file.name);
        let bytes = snapshot.fetch(file, job.cache_patience());
        Ok(bytes.and_then(|bytes| decode(file, &bytes, &device).map_err(unreadable)))
    };
    let is_whole = load_files("snapshot", &snapshot.progress, &snapshot.files, read, replica, supervisor)?;
    Ok(is_whole.then(|| snapshot.progress.clone()))
}

/// For a run that has no checkpoint: those that `--init` or a backbone left in it, or else fresh ones from the seed. All ranks must
/// call this together.
pub fn set_first_weights(
    store: &Store,
    are_stored: bool,
    seed: u64,
    replica: &mut Replica,
    supervisor: &dyn Supervisor,
) -> Result<()> {
    if !are_stored {
        replica.set_weights(|parameter| initial_values(seed, parameter));
        return Ok(());
    }
    let damaged = |problem| Error::BadInput(format!("{problem}; restore it, or begin a new --run"));
    match load(store, &Checkpoint::read(store, CheckpointKind::Init, 0)?.map_err(damaged)?, replica, supervisor)? {
        true => Ok(()),
        false => Err(damaged(format!("{} is damaged", store.url(CheckpointKind::Init.folder())))),
    }
}

fn load(store: &Store, checkpoint: &Checkpoint, replica: &mut Replica, supervisor: &dyn Supervisor) -> Result<bool> {
    let device = replica.device.clone();
    let read = |file: &File| read(file, store, checkpoint, &device);
    load_files("checkpoint", &checkpoint.progress, &checkpoint.files, read, replica, supervisor)
}

/// Returns false, and changes nothing, if any file is damaged. `what` is for the warning.
fn load_files(
    what: &str,
    progress: &Progress,
    files: &[File],
    read: impl Fn(&File) -> Result<Intact<Tensor<1>>>,
    replica: &mut Replica,
    supervisor: &dyn Supervisor,
) -> Result<bool> {
    let group = replica.group.clone();
    let device = replica.device.clone();
    let step = progress.step;
    let mut mine = HashMap::new();
    let mut damaged = 0.0;
    for (index, file) in files.iter().enumerate().skip(group.rank).step_by(group.ranks) {
        supervisor.progressed();
        match read(file)? {
            Ok(flat) => drop(mine.insert(index, flat)),
            Err(problem) => {
                tracing::warn!("passing over the damaged {what} of step {step}: {problem}");
                damaged = 1.0;
                break;
            }
        }
    }
    let verdicts = group.joined(Some(tensor(vec![damaged], [1], &device)), &vec![1; group.ranks])?;
    if values(verdicts).contains(&1.0) {
        return Ok(false);
    }
    let parameters = replica.indices();
    for state in replica.states() {
        for (index, file) in files.iter().enumerate().filter(|(_, file)| file.state == state) {
            let length = file.tensors.iter().map(Entry::elements).sum();
            for (entry, values) in split(file, group.broadcast(mine.remove(&index), index % group.ranks, length)?) {
                let parameter = *parameters.get(&entry.name).expect("the supervisor checked that it fits");
                replica.set_from(state, parameter, entry.start.unwrap_or(0), &values);
            }
            // This lets go of the file's memory.
            group.join()?;
        }
    }
    replica.updates = progress.updates;
    Ok(true)
}

/// Only the weights or their EMA, flat and by name, for one process alone.
pub fn read_weights(
    store: &Store,
    checkpoint: &Checkpoint,
    state: OptimizerState,
    device: &Device,
) -> Result<HashMap<String, Tensor<1>>> {
    let mut weights = HashMap::new();
    for file in checkpoint.files.iter().filter(|file| file.state == state) {
        let flat = read(file, store, checkpoint, device)?;
        let flat = flat.map_err(|problem| Error::BadInput(format!("{problem}; choose another checkpoint with --step")));
        weights.extend(split(file, flat?).map(|(entry, values)| (entry.name.clone(), values)));
    }
    Ok(weights)
}

/// The file's tensors, one after another.
fn read(file: &File, store: &Store, of: &Checkpoint, device: &Device) -> Result<Intact<Tensor<1>>> {
    let unreadable = |error| format!("{} is unreadable ({error})", store.url(&of.key(&file.name)));
    Ok(file.download(store, of)?.and_then(|bytes| decode(file, &bytes, device).map_err(unreadable)))
}

fn decode(listed: &File, bytes: &[u8], device: &Device) -> std::result::Result<Tensor<1>, SafeTensorError> {
    let file = SafeTensors::deserialize(bytes)?;
    let mut flat = Vec::with_capacity(bytes.len() / size_of::<f32>());
    for entry in &listed.tensors {
        flat.extend(file.tensor(&entry.name)?.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
    }
    let length = flat.len();
    Ok(tensor(flat, [length], device))
}

fn split(file: &File, flat: Tensor<1>) -> impl Iterator<Item = (&Entry, Tensor<1>)> {
    let mut end = 0;
    file.tensors.iter().map(move |entry| {
        end += entry.elements();
        (entry, cut(&flat, end - entry.elements()..end))
    })
}
