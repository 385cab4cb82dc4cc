//! The ranks take turns to upload a checkpoint's files, in the background.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use burn::tensor::{StreamId, Tensor};
use bytes::Bytes;
use lockstep_nn::{Parameter, values};
use lockstep_run::checkpoint::{
    Checkpoint, CheckpointKind, Entry, File, OptimizerState, Progress, RankFiles, assemble, sha256,
};
use lockstep_run::lease::Claim;
use lockstep_run::{Error, Result};
use lockstep_store::Store;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::job::{Activity, Event, Supervisor};
use crate::process_group::Pending;
use crate::replica::{Layout, Replica, Segment};

const POLL: Duration = Duration::from_millis(2);

pub struct Saver {
    claim: Claim,
    supervisor: Arc<dyn Supervisor>,
    upload: Option<JoinHandle<()>>,
    /// The GPU stream on which all uploads read.
    stream: StreamId,
}

/// A segment as it was when the save began, still on its device.
struct Held {
    /// This rank's copy of its weights, by whose checksum the ranks' copies are compared.
    replicated: Tensor<1>,
    /// Whether this rank uploads that copy as the weights.
    is_uploaded: bool,
    /// The sharded states, each on its way to the rank that uploads it.
    divided: Vec<(OptimizerState, Pending)>,
}

/// One optimizer state of one segment, on the host. It becomes one file.
struct OnHost {
    state: OptimizerState,
    segment: usize,
    values: Vec<f32>,
}

impl Saver {
    pub fn new(claim: &Claim, supervisor: &Arc<dyn Supervisor>) -> Self {
        Self { claim: claim.clone(), supervisor: supervisor.clone(), upload: None, stream: StreamId::allocate() }
    }

    /// All ranks must call this together. It only queues copies on the device, and the thread that it starts does the
    /// rest. It first waits for the upload before, so that memory stays bounded.
    pub fn save(&mut self, replica: &Replica, progress: &Progress, kinds: Vec<CheckpointKind>) {
        self.finish();
        let mut uploaders = (0..replica.group.ranks).cycle();
        let hold = |segment: &Segment| {
            let (replicated, is_exact) = replica.snapshot(segment);
            let mut held = Held { replicated, is_uploaded: false, divided: Vec::new() };
            for (state, uploader) in replica.states().into_iter().zip(&mut uploaders) {
                if state == OptimizerState::Weights && is_exact {
                    held.is_uploaded = uploader == replica.group.rank;
                } else {
                    held.divided.push((state, replica.gather(state, segment, uploader)));
                }
            }
            held
        };
        let held: Vec<Held> = replica.layout.segments.iter().map(hold).collect();
        let (claim, supervisor) = (self.claim.clone(), self.supervisor.clone());
        let layout = replica.layout.clone();
        let progress = progress.clone();
        let stream = self.stream;
        let upload = move || {
            let mut files = Vec::new();
            let mut weights = crc32fast::Hasher::new();
            let mut store = None;
            let outcome = held.into_iter().enumerate().try_for_each(|(segment, held)| {
                let mut upload = |state, values| {
                    let claimed = store.take().map_or_else(|| claim.store(), Ok)?;
                    let store = store.insert(claimed);
                    files.push(OnHost { state, segment, values }.upload(&layout, store, &kinds, progress.step)?);
                    supervisor.progressed();
                    Ok::<(), Error>(())
                };
                // The gathers began after the copy of the weights was made, so once they are over, that is whole too.
                for (state, gathered) in held.divided {
                    gathered.wait()?.map_or(Ok(()), |gathered| upload(state, values(gathered)))?;
                }
                let replicated = values(held.replicated);
                weights.update(bytemuck::cast_slice(&replicated));
                if held.is_uploaded { upload(OptimizerState::Weights, replicated) } else { Ok(()) }
            });
            supervisor.report(match outcome {
                Ok(()) => Event::Saved(RankFiles { progress, replica: weights.finalize(), files, kinds }.into()),
                Err(error) => Event::Failed(Error::into(error)),
            });
        };
        self.upload = Some(std::thread::spawn(move || stream.executes(upload)));
    }

    /// Waits until the upload in flight has ended, or has found the store away. All ranks must call this together, and
    /// all learn whether any has such an upload, for which another save would have to wait.
    pub fn is_held_up(&self) -> Result<bool> {
        // All ranks save together, so either all have had an upload or none has.
        let Some(upload) = &self.upload else { return Ok(false) };
        self.supervisor.begin(Activity::Saving);
        while !upload.is_finished() && !self.claim.is_away() {
            std::thread::sleep(POLL);
        }
        self.supervisor.begin(Activity::Waiting);
        let offer = if upload.is_finished() { "" } else { "away" };
        Ok(self.supervisor.barrier(offer.into())?.iter().any(|offer| !offer.is_empty()))
    }

    /// Waits for the upload in flight, whose outcome goes to the supervisor.
    pub fn finish(&mut self) {
        self.supervisor.begin(Activity::Saving);
        if let Some(Err(panic)) = self.upload.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

/// For the supervisor, before any rank starts. It asks for each parameter's values once, and commits nothing.
pub fn save_first_weights(
    store: &Store,
    layout: &Layout,
    mut values_of: impl FnMut(&Parameter) -> Result<Vec<f32>>,
) -> Result<Checkpoint> {
    let mut files = Vec::new();
    let kinds = vec![CheckpointKind::Init];
    for (index, segment) in layout.segments.iter().enumerate() {
        let mut values = Vec::new();
        for &member in &segment.members {
            values.resize(layout.place_in(segment, member).start, 0.0);
            values.extend(values_of(&layout.parameters[member])?);
        }
        files.push(OnHost { state: OptimizerState::Weights, segment: index, values }.upload(layout, store, &kinds, 0)?);
    }
    Ok(assemble(vec![RankFiles { progress: Progress::default(), replica: 0, files, kinds }]).remove(0))
}

impl OnHost {
    fn upload(self, layout: &Layout, store: &Store, kinds: &[CheckpointKind], step: u64) -> Result<File> {
        let (mut views, mut tensors) = (Vec::new(), Vec::new());
        let segment = &layout.segments[self.segment];
        for &member in &segment.members {
            let (name, shape) = (&layout.parameters[member].name, &layout.parameters[member].shape);
            let bytes = bytemuck::cast_slice(&self.values[layout.place_in(segment, member)]);
            views.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes).expect("the layout has the shape")));
            let sha256 = (self.state == OptimizerState::Weights).then(|| sha256(bytes));
            tensors.push(Entry { name: name.clone(), shape: shape.clone(), start: None, sha256 });
        }
        let bytes = Bytes::from(safetensors::serialize(views, None).expect("the views are whole"));
        let (size, sha256) = (bytes.len() as u64, sha256(&bytes));
        // With the hash in the name, a job that has lost the run cannot overwrite its successor's files.
        let name = format!("{}-{:03}-{}.safetensors", self.state.name(), self.segment, &sha256[..8]);
        kinds.iter().try_for_each(|kind| store.put(&kind.key(step, &name), bytes.clone()))?;
        Ok(File { name, state: self.state, size, sha256, tensors })
    }
}
